"""Stored pictures and videos lose their position and owner tags, and nothing else."""

import io
import json
import random
import struct
import tarfile
import tracemalloc
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps, PngImagePlugin
from PIL.ExifTags import IFD, Base

import wdsgen
from tests.pictures import encoded, scene
from tests.videos import CODECS, all_frames, numbered_frame, numbered_video
from wdsgen.codecs.tags.strip import STRIPPED, strip_picture, strip_video
from wdsgen.storage.large import LargeBytes, joined

OWNER = "Ada Lovelace"
SECRET = OWNER.encode()
PLACE = "+48.8567+002.3508/"
XMP = b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><dc:creator>%b</dc:creator></x:xmpmeta>' % SECRET
SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
PICTURE = scene(48, 32)


def exif_block(orientation=1, is_personal=True):
    exif = Image.Exif()
    exif.update({Base.Orientation: orientation, Base.Make: "Canon"})
    exif[IFD.Exif] = {Base.ColorSpace: 1, Base.ExposureTime: 0.5}
    if is_personal:
        exif.update({Base.Artist: OWNER, Base.Copyright: OWNER, Base.ImageDescription: OWNER})
        exif[IFD.Exif] |= {Base.CameraOwnerName: OWNER, Base.BodySerialNumber: OWNER, Base.MakerNote: SECRET}
        exif[IFD.GPSInfo] = {1: "N", 2: (48.0, 51.0, 24.0)}
    return exif.tobytes()


def saved(format, **options):
    return encoded(PICTURE, format, **options)


def with_segment(marker, payload, before=b"\xff\xdb", **options):
    head, mark, tail = (
        saved("JPEG", **options).rpartition(before) if options else saved("JPEG").partition(before)
    )
    return head + struct.pack(">BBH", 0xFF, marker, len(payload) + 2) + payload + mark + tail


def with_text(keyword, text, **options):
    info = PngImagePlugin.PngInfo()
    info.add_text(keyword, text, **options)
    return saved("PNG", pnginfo=info)


def with_raw_profile(block):
    return with_text("Raw profile type exif", f"\nexif\n{len(block):8}\n{block.hex()}\n", zip=True)


TAGGED = {
    "exif.jpg": saved("JPEG", exif=exif_block(), icc_profile=SRGB),
    "unreferenced.jpg": saved("JPEG", exif=exif_block(is_personal=False) + SECRET),
    "xmp.jpg": with_segment(0xE1, b"http://ns.adobe.com/xap/1.0/\0" + XMP),
    "extended_xmp.jpg": with_segment(0xE1, b"http://ns.adobe.com/xmp/extension/\0" + XMP),
    "iptc.jpg": with_segment(0xED, b"Photoshop 3.0\0" + SECRET),
    "c2pa.jpg": with_segment(0xEB, b"JP" + SECRET),
    "thumbnail.jpg": with_segment(0xE0, b"JFXX\0\x10" + saved("JPEG", comment=SECRET)),
    "between_scans.jpg": with_segment(0xFE, SECRET, b"\xff\xda", progressive=True),
    "restarts.jpg": saved("JPEG", comment=SECRET, restart_marker_blocks=1),
    "further.jpg": saved("MPO", save_all=True, append_images=[PICTURE], exif=exif_block()),
    "motion.jpg": saved("JPEG") + b"\0\0\0\x18ftypmp42" + SECRET + b"\xff\xd9",
    "exif.png": saved("PNG", exif=exif_block(), icc_profile=SRGB),
    "text.png": with_text("Author", OWNER),
    "packed.png": with_text("Comment", OWNER, zip=True),
    "xmp.png": with_text("XML:com.adobe.xmp", PngImagePlugin.iTXt(XMP.decode())),
    "raw.png": with_raw_profile(exif_block()),
    "trailer.png": saved("PNG") + SECRET,
    "exif.webp": saved("WEBP", exif=exif_block(), icc_profile=SRGB),
    "xmp.webp": saved("WEBP", xmp=XMP, lossless=True),
}


def members(folder):
    """Each stored member's bytes, by its name after the key, for every sample in order."""
    found = {}
    for url in wdsgen.Dataset(folder).urls:
        with tarfile.open(url) as tar:
            for member in tar:
                found.setdefault(member.name.partition(".")[2], []).append(tar.extractfile(member).read())
    return found


def write(folder, sample, **options):
    with wdsgen.Writer(folder, **options) as writer:
        writer.write(sample)
    return {name: data for name, [data] in members(folder).items()}, writer.counts


def assert_impersonal(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    assert SECRET not in data and OWNER not in str(image.info) and "Raw profile type exif" not in image.info
    assert not image.getexif().get_ifd(IFD.GPSInfo) and getattr(image, "n_frames", 1) == 1


def upright(data):
    return np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))


@pytest.mark.parametrize("name", TAGGED)
def test_a_picture_loses_its_tags_and_keeps_its_pixels_and_profile(tmp_path, name):
    data, suffix = TAGGED[name], name.partition(".")[2]
    stored, counts = write(tmp_path, {suffix: data})
    assert_impersonal(stored[suffix])
    assert counts == {STRIPPED: 1}
    assert np.array_equal(upright(stored[suffix]), upright(data))
    before, after = (Image.open(io.BytesIO(one)).info.get("icc_profile") for one in (data, stored[suffix]))
    assert before == after
    assert strip_picture(stored[suffix], []) is stored[suffix]


def test_camera_settings_and_our_own_description_stay():
    exif = Image.Exif()
    exif.load(exif_block())
    exif[Base.ImageDescription] = "wdsgen: shrunk from 96x64"
    kept = Image.open(io.BytesIO(strip_picture(saved("JPEG", exif=exif), []))).getexif()
    assert (kept[Base.Make], kept[Base.ImageDescription]) == ("Canon", "wdsgen: shrunk from 96x64")
    assert kept.get_ifd(IFD.Exif) == {Base.ColorSpace: 1, Base.ExposureTime: 0.5}


@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("jpg", saved("JPEG", progressive=True, icc_profile=SRGB)),
        ("jpg", saved("JPEG", exif=exif_block(is_personal=False), comment=b"Lavc61.3.100\0") + bytes(9)),
        ("png", with_text("Software", "Matplotlib")),
        ("webp", saved("WEBP", exif=exif_block(is_personal=False))),
        *((suffix, numbered_video(3, suffix=suffix)) for suffix in CODECS),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_with_nothing_personal_is_stored_byte_for_byte(tmp_path, suffix, data):
    assert write(tmp_path, {suffix: data}) == ({suffix: data}, {})


def test_every_other_picture_of_a_sample_loses_its_tags_and_stays_upright(tmp_path):
    turned = exif_block(orientation=6)
    plain_fields = {
        "a.jpg": saved("JPEG", exif=turned),
        "b.png": with_raw_profile(turned),
        "c.webp": saved("WEBP", xmp=XMP.replace(b">", b' tiff:Orientation="6">', 1)),
    }
    sample = {
        "jpg": encoded(PICTURE.transpose(Image.Transpose.ROTATE_90), "JPEG", exif=turned, comment=SECRET),
        "source.png": TAGGED["text.png"],
        "style.jpg": [TAGGED["exif.jpg"], Image.open(io.BytesIO(TAGGED["restarts.jpg"]))],
        "loss_mask.png": TAGGED["exif.png"],
    }
    stored, _ = write(tmp_path, sample | plain_fields, images={"source": "aligned", "style": "reference"})
    assert len(stored) == 8
    for data in stored.values():
        assert_impersonal(data)
    for name, data in plain_fields.items():
        assert upright(data).shape == (48, 32, 3) and np.array_equal(upright(stored[name]), upright(data))


def test_the_option_keeps_tags_and_compact_merge_and_index_change_no_bytes(tmp_path):
    data = TAGGED["exif.jpg"]
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.jpg").write_bytes(data)
    (tmp_path / "photos/a.txt").write_text("a cat")
    report = wdsgen.convert(tmp_path / "photos", tmp_path / "plain", workers=1)
    assert report.counts[STRIPPED] == 1 and "images encoded" not in report.counts
    assert_impersonal(members(tmp_path / "plain")["jpg"][0])

    wdsgen.convert(tmp_path / "photos", tmp_path / "kept", workers=1, keep_metadata=True)
    wdsgen.compact(tmp_path / "kept", shard_size="1MB", workers=1)
    wdsgen.merge([tmp_path / "kept"], tmp_path / "merged", workers=1)
    assert members(tmp_path / "kept")["jpg"] == members(tmp_path / "merged")["jpg"] == [data]
    assert write(tmp_path / "written", {"jpg": data}, keep_metadata=True) == ({"jpg": data}, {})

    (tmp_path / "tars").mkdir()
    with tarfile.open(tmp_path / "tars/0.tar", "w") as tar:
        tar.add(tmp_path / "photos/a.jpg", "a.jpg")
    assert STRIPPED not in wdsgen.index(tmp_path / "tars", workers=1).counts
    assert members(tmp_path / "tars")["jpg"] == [data]


def test_the_exif_text_of_img2dataset_loses_position_and_owner(tmp_path):
    kept = {"Image Make": "Canon", "EXIF ExifImageLength": "32"}
    tags = kept | {"GPS GPSLatitude": "[48, 51, 24]", "Image Artist": OWNER, "MakerNote SerialNumber": "7"}
    stored, _ = write(tmp_path, {"jpg": saved("JPEG"), "json": {"width": 48, "exif": json.dumps(tags)}})
    assert json.loads(stored["json"]) == {"width": 48, "exif": json.dumps(kept)}


def box(kind, *parts):
    return struct.pack(">I4s", 8 + sum(map(len, parts)), kind) + b"".join(parts)


def tagged_video(suffix, audio, **options):
    """With sound, tags at each level, and a track that logs a position until after the last frame."""
    file = io.BytesIO()
    with av.open(file, "w", {"mkv": "matroska"}.get(suffix, suffix), container_options=options) as output:
        output.metadata.update(location=PLACE, artist=OWNER, title=OWNER, comment=OWNER)
        video = output.add_stream(CODECS[suffix], 8, width=64, height=48)
        video.metadata["title"] = OWNER
        sound = output.add_stream(audio, 48000, layout="mono")
        cues = f"WEBVTT\n\n00:00.100 --> 00:00.300\n{PLACE}\n\n00:00.500 --> 00:03.000\n{OWNER}\n"
        with av.open(io.BytesIO(cues.encode()), format="webvtt") as subtitles:
            if suffix in ("mkv", "webm"):
                log = output.add_stream_from_template(subtitles.streams[0])
            elif suffix == "mp4":
                log = output.add_data_stream("bin_data")
                log.time_base = Fraction(1, 1000)
            else:
                log = None
            if suffix == "mkv":
                output.add_attachment("notes.txt", "text/plain", SECRET)
            packets = [packet for packet in subtitles.demux() if packet.size and log]
        for number in range(8):
            frame = av.VideoFrame.from_ndarray(numbered_frame(number), "rgb24")
            wave = av.AudioFrame.from_ndarray(np.arange(6000, dtype=np.int16)[None] * number, "s16", "mono")
            frame.pts, wave.pts, wave.sample_rate = number, number * 6000, 48000
            output.mux([*video.encode(frame), *sound.encode(wave)])
        for packet in packets:
            packet.stream = log
            output.mux(packet)
        output.mux([*video.encode(), *sound.encode()])
    return file.getvalue()


def packets_of(data):
    with av.open(io.BytesIO(data)) as container:
        packets = container.demux(video=0, audio=0)
        return sorted((one.stream.type, one.pts, bytes(one)) for one in packets if one.size)


VIDEOS = [
    ("mp4", "aac", {}),
    ("mp4", "aac", {"movflags": "use_metadata_tags"}),
    ("mp4", "aac", {"movflags": "frag_keyframe+empty_moov"}),
    ("mp4", "aac", {"movflags": "frag_keyframe+omit_tfhd_offset", "frag_duration": "250000"}),
    ("mov", "pcm_s16le", {}),
    ("mkv", "flac", {}),
    ("webm", "libopus", {}),
    ("webm", "libopus", {"live": "1"}),
]


@pytest.mark.parametrize("is_checked", [True, False])
@pytest.mark.parametrize(("suffix", "audio", "options"), VIDEOS)
def test_a_video_loses_its_tags_and_keeps_every_packet(tmp_path, suffix, audio, options, is_checked):
    data = tagged_video(suffix, audio, **options)
    if suffix in ("mp4", "mov"):
        data += box(b"uuid", bytes.fromhex("be7acfcb97a942e89c71999491e3afac"), XMP) + b"trailer " + SECRET
    assert SECRET in data and PLACE.encode() in data
    stored, counts = write(tmp_path, {suffix: data}, video=is_checked)
    assert SECRET not in stored[suffix] and PLACE.encode() not in stored[suffix] and counts == {STRIPPED: 1}
    with av.open(io.BytesIO(stored[suffix])) as container:
        assert not {"location", "artist", "title"} & set(map(str.lower, container.metadata))
    assert packets_of(stored[suffix]) == packets_of(data) and len(all_frames(stored[suffix])) == 8
    assert strip_video(stored[suffix], []) is stored[suffix]


@pytest.mark.parametrize(("suffix", "audio", "options"), VIDEOS)
def test_large_bytes_lose_the_same_tags_in_few_reads(suffix, audio, options):
    data, reads, rng = tagged_video(suffix, audio, **options), [], random.Random(0)
    large = LargeBytes(len(data), lambda start, stop: reads.append(start) or data[start:stop])
    stripped, expected = strip_video(large, []), strip_video(data, [])
    assert isinstance(stripped, LargeBytes) and len(reads) < 10
    assert bytes(stripped) == expected and strip_video(stripped, []) is stripped
    for start in rng.sample(range(len(data)), 500):
        assert stripped[start : start + 300] == expected[start : start + 300]


def test_a_video_of_over_4_gib_loses_its_tags_in_little_memory():
    small = tagged_video("mp4", "aac")
    size = 5 << 30
    unused = LargeBytes(size, lambda start, stop: b"x" * (stop - start))
    data = joined([small, struct.pack(">I4sQ", 1, b"mdat", size + 16), unused, box(b"udta", SECRET)])
    tracemalloc.start()
    stripped = strip_video(data, [])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20 and len(stripped) == len(data) and stripped[: len(small)] == strip_video(small, [])
    assert stripped[-100:] == bytes(92 - len(SECRET)) + box(b"free", bytes(len(SECRET)))


def test_a_matroska_file_whose_clusters_have_no_size_loses_the_tags_after_them():
    data = numbered_video(4, suffix="webm")
    for element in (b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"):  # the segment and the cluster
        at = data.rindex(element) + 4
        length = 9 - data[at].bit_length()
        data = data[:at] + ((2 << 7 * length) - 1).to_bytes(length, "big") + data[at + length :]
    tag = b"\x45\xa3\x86ARTIST\x44\x87\x8c" + SECRET
    for element in (b"\x67\xc8", b"\x73\x73", b"\x12\x54\xc3\x67"):
        tag = element + bytes([0x80 | len(tag)]) + tag
    stripped = strip_video(data + tag, [])
    assert stripped.startswith(data) and SECRET not in stripped and len(all_frames(stripped)) == 4


def test_bytes_that_are_no_video_are_stored_as_they_are_without_the_check(tmp_path):
    assert write(tmp_path, {"mp4": b"not a video at all"})[0] == {"mp4": b"not a video at all"}


def test_damaged_files_raise_nothing_and_videos_keep_their_size():
    rng = random.Random(0)
    videos = [tagged_video(suffix, audio, **options) for suffix, audio, options in VIDEOS]
    for whole in [*TAGGED.values(), *videos]:
        for _ in range(60):
            data = bytearray(whole[: rng.choice([len(whole), rng.randrange(1, len(whole))])])
            for _ in range(rng.randrange(12)):
                data[rng.randrange(len(data))] = rng.choice([0, 1, 255, rng.randrange(256)])
            strip_picture(bytes(data), [])
            assert len(strip_video(bytes(data), []) or data) == len(data)
