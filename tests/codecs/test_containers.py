"""Videos in other containers, against what the ffmpeg program decodes from the original."""

import io
import json
import shutil
import subprocess
import tarfile
import tempfile
from fractions import Fraction

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.videos import all_frames, numbered_video, numbers_in, video_of
from wdsgen import WdsgenError
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.remux import REMUXED, playable
from wdsgen.codecs.video.scan import scan_video
from wdsgen.inputs.media import member_for
from wdsgen.storage.large import LargeBytes

pytestmark = [
    pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program"),
    pytest.mark.filterwarnings("ignore:No caption was found"),
]

FRAMES = 40
H264 = "-c:v libx264 -x264-params bframes=3:b-adapt=0:scenecut=0"
KINDS = {
    "h264.avi": f"{H264} -c:a ac3",
    "asp.avi": "-c:v mpeg4 -bf 2 -c:a pcm_s16le",
    "old.avi": "-c:v msmpeg4v2 -c:a adpcm_ms",
    "bottom_up.avi": "-c:v rawvideo -pix_fmt bgr24 -c:a pcm_u8",
    "cram.avi": "-c:v msvideo1 -c:a pcm_alaw",
    "wide.avi": "-c:v huffyuv -aspect 2:1 -c:a mp2",
    "a.mpg": "-bf 2",
    "a.vob": "-bf 2 -c:a pcm_dvd -aspect 16:9",
    "a.ts": f"{H264} -c:a aac",
    "wrapping.ts": f"{H264} -c:a aac -output_ts_offset 95441.5",
    "a.m2ts": f"{H264} -c:a pcm_bluray -mpegts_m2ts_mode 1",
    "a.wmv": "-c:v wmv2",
    "wide.wmv": "-c:v wmv2 -aspect 2:1",
    "a.flv": "-c:a nellymoser -ar 22050",
    "h264.flv": f"{H264} -c:a aac",
    "a.3gp": "-s 176x144 -c:a aac",
    "a.mxf": "-bf 2",
    "a.dv": "-s 720x576 -pix_fmt yuv420p -ac 2",
    "a.h264": H264,
    "a.hevc": "-x265-params log-level=none",
}


def ffmpeg(*arguments):
    return subprocess.run(["ffmpeg", "-v", "fatal", *arguments], check=True, capture_output=True).stdout


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """Makes a file of numbered frames, with a rising tone and a title."""
    folder = tmp_path_factory.mktemp("made")
    (folder / "source.mp4").write_bytes(numbered_video(FRAMES, 25))

    def make(name, options=None):
        if not (folder / name).exists():
            inputs = (
                "-i",
                folder / "source.mp4",
                "-f",
                "lavfi",
                "-i",
                "aevalsrc=sin(t*t*999)/2:d=1.6:s=48000",
            )
            settings = f"-g 12 -metadata title=private {options or KINDS[name]}".split()
            ffmpeg(*inputs, *settings, folder / name)
        return (folder / name).read_bytes()

    return make


def decoded_by_ffmpeg(data, options):
    with tempfile.NamedTemporaryFile() as file:
        file.write(data)
        file.flush()
        return ffmpeg("-i", file.name, *options.split(), "-")


def played(data):
    raw = decoded_by_ffmpeg(data, "-an -fps_mode passthrough -s 64x48 -pix_fmt rgb24 -f rawvideo")
    return numbers_in(np.frombuffer(raw, np.uint8).reshape(-1, 48, 64, 3).transpose(3, 0, 1, 2))


def sound(data):
    """The samples, and how long after the first picture they start."""
    with av.open(io.BytesIO(data)) as container:
        firsts = {type(frame): frame.time for frame in reversed(list(container.decode(video=0, audio=0)))}
    samples = np.frombuffer(decoded_by_ffmpeg(data, "-vn -f f32le"), np.float32)
    return samples, firsts[av.AudioFrame] - (firsts[av.VideoFrame] or 0)


def converted(tmp_path, files, **options):
    for name, data in files.items():
        (tmp_path / "in").mkdir(exist_ok=True)
        (tmp_path / "in" / name).write_bytes(data)
    wdsgen.convert(tmp_path / "in", tmp_path / "set", workers=1, **options)
    return tmp_path / "set"


def stored(folder):
    """Each video's suffix and bytes."""
    found = []
    for path in sorted(folder.rglob("*.tar")):
        with tarfile.open(path) as tar:
            found += [(one.name.partition(".")[2], tar.extractfile(one).read()) for one in tar]
    return [(suffix, data) for suffix, data in found if suffix in ("mp4", "mov", "mkv", "webm")]


def clips(folder, frames):
    loader = wdsgen.Loader(folder, wdsgen.bucket_batch(1), wdsgen.decode(frames=frames))
    return [numbers_in(batch["video"][0]) for batch in loader]


def copied(data):
    return playable(data, Limits(), [])


@pytest.mark.parametrize("name", KINDS)
def test_a_video_in_any_container_keeps_its_frames_shape_and_sound(made, tmp_path, name):
    data = made(name)
    folder = converted(tmp_path, {name: data})
    assert clips(folder, FRAMES) == [played(data)] == [list(range(FRAMES))]
    [(suffix, copy)] = stored(folder)
    assert suffix == member_for(copy) and b"private" not in copy and member_for(data) != "jpg"
    assert np.allclose(np.diff([time for time, _ in all_frames(copy)]), 0.04)
    with av.open(io.BytesIO(data)) as before, av.open(io.BytesIO(copy)) as after:
        aspects = [float(one.streams.video[0].sample_aspect_ratio or 1) for one in (before, after)]
        assert aspects[0] == pytest.approx(aspects[1])
        if not before.streams.audio:
            return
    (samples, delay), (expected, true_delay) = sound(copy), sound(data)
    assert np.allclose(samples, expected, atol=1e-4)
    # An AVI file has no showing times, and FFmpeg's guess is late by the frames that the decoder holds back.
    assert delay == pytest.approx(0 if name.endswith(".avi") else true_delay, abs=0.011)


@pytest.mark.parametrize("name", [name for name in KINDS if not name.endswith((".h264", ".hevc", ".3gp"))])
def test_a_cut_file_is_refused(made, name):
    data = made(name)
    with pytest.raises(WdsgenError, match="the video is cut"):
        copied(data[: len(data) * 3 // 4 + 1])


@pytest.mark.parametrize(
    "codec", ["mpeg2video -bf 2", "libx264 -x264-params open-gop=1:b-adapt=0:scenecut=0"]
)
def test_a_recording_can_start_and_stop_anywhere(made, codec):
    whole = made(f"{codec[:4]}.ts", f"-c:v {codec} -c:a mp2")
    packets = len(whole) // 188
    for start, stop in np.random.default_rng(0).uniform((0.02, 0.75), (0.3, 1), (6, 2)):
        part = whole[int(start * packets) * 188 : int(stop * packets) * 188]
        copy = copied(part)
        numbers, expected = played(copy), played(part)
        assert scan_video(copy, Limits(), []).facts.frames == len(numbers) >= len(expected) - 1
        assert numbers[:-3] == expected[: len(numbers) - 3] and set(numbers) <= set(range(FRAMES))


def test_joined_recordings_play_one_after_the_other(made):
    late = made("late.ts", f"{H264} -c:a aac -output_ts_offset 500")
    copy = copied(made("a.ts") + late + made("a.ts"))
    assert played(copy) == list(range(FRAMES)) * 3
    assert np.allclose(np.diff([time for time, _ in all_frames(copy)]), 0.04)
    assert len(sound(copy)[0]) / 48000 == pytest.approx(4.8, abs=0.05)


def test_frames_that_divx_packed_together_are_parted(made):
    file = io.BytesIO()
    with (
        av.open(io.BytesIO(made("b.avi", "-c:v mpeg4 -bf 1 -an"))) as source,
        av.open(file, "w", "avi") as out,
    ):
        stream = out.add_stream_from_template(source.streams.video[0])
        chunks = []
        for data in filter(None, map(bytes, source.demux())):
            if data[data.index(b"\0\0\1\xb6") + 4] >> 6 == 2:  # a B-frame joins the frame before it
                chunks[-1:] = chunks[-1] + data, b"\0\0\1\xb6\x50\x4f"
            else:
                chunks.append(data.replace(b"\0\0\1\xb2Lavc", b"\0\0\1\xb2DivX503b1393p\0\0\1\xb2"))
        for number, chunk in enumerate(chunks):
            packet = av.Packet(chunk)
            packet.stream, packet.time_base, packet.pts, packet.dts = stream, Fraction(1, 25), number, number
            packet.is_keyframe = chunk.startswith(b"\0\0\1\xb0")
            out.mux(packet)
    copy = copied(file.getvalue())
    assert played(copy) == played(file.getvalue()) == list(range(FRAMES))
    assert np.allclose(np.diff([time for time, _ in all_frames(copy)]), 0.04)


def test_field_order_and_colour_tags_stay(made):
    tags = "setparams=field_mode=tff:colorspace=bt709:color_primaries=bt709:color_trc=bt709"
    copy = copied(made("tagged.ts", f"-c:v mpeg2video -flags +ilme+ildct -vf {tags}"))
    with av.open(io.BytesIO(copy)) as container:
        frame = next(container.decode(video=0))
    assert frame.interlaced_frame and (frame.colorspace, frame.color_primaries, frame.color_trc) == (1, 1, 1)


def test_the_suffix_follows_the_content_and_typescript_is_no_video(made, tmp_path):
    files = {"hls.mp4": made("a.ts"), "b.avi": numbered_video(FRAMES), "view.ts": b"export const a = 1;\n"}
    folder = converted(tmp_path, files)
    assert sorted((suffix, member_for(data)) for suffix, data in stored(folder)) == [
        ("mkv",) * 2,
        ("mp4",) * 2,
    ]
    assert clips(folder, 9) == [list(range(9))] * 2


@pytest.mark.parametrize("layout", ["table", "parquet", "tar"])
def test_tables_parquet_cells_and_tars_can_have_them(made, tmp_path, layout):
    videos = {"a.avi": made("h264.avi"), "b.ts": made("a.ts"), "c.mp4": numbered_video(FRAMES)}
    file = io.BytesIO()
    if layout == "table":
        rows = (json.dumps({"video": name, "caption": name}) for name in videos)
        files = videos | {"metadata.jsonl": "\n".join(rows).encode()}
    elif layout == "parquet":
        pq.write_table(pa.table({"video": list(videos.values()), "caption": list(videos)}), file)
        files = {"0.parquet": file.getvalue()}
    else:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for name, data in sorted((videos | {f"{name[0]}.txt": b"text" for name in videos}).items()):
                member = tarfile.TarInfo(name)
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))
        files = {"0.tar": file.getvalue()}
    assert clips(converted(tmp_path, files), 17) == [list(range(17))] * 3


def test_spans_are_read_from_the_copy(made, tmp_path):
    rows = "video,start,end\na.ts,0.4,0.8\na.ts,1.2,1.6\n"
    folder = converted(tmp_path, {"a.ts": made("a.ts"), "metadata.csv": rows.encode()})
    assert sorted(clips(folder, 10)) == [list(range(10, 20)), list(range(30, 40))]
    assert len(list(folder.rglob("*.mkv"))) == 1


def test_a_control_video_is_stored_under_the_suffix_of_its_copy(made, tmp_path):
    (tmp_path / "depth").mkdir()
    (tmp_path / "depth" / "a.avi").write_bytes(made("wide.avi"))
    folder = converted(tmp_path, {"a.wmv": made("wide.wmv")}, images={"depth": tmp_path / "depth"})
    assert {"mov", "depth@aligned.mov"} <= wdsgen.Dataset(folder).fields.keys()
    [batch] = wdsgen.Loader(folder, wdsgen.bucket_batch(1), wdsgen.decode(frames=9))
    assert numbers_in(batch["depth"][0]) == numbers_in(batch["video"][0]) == list(range(9))


def test_a_large_file_goes_through_a_temporary_file_to_the_same_bytes(made, tmp_path, monkeypatch):
    data, notes = made("h264.avi"), []
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    copy = playable(LargeBytes(len(data), lambda start, stop: data[start:stop]), Limits(), notes)
    assert bytes(copy) == copied(data) and notes == [REMUXED] and list(tmp_path.iterdir())
    del copy
    assert not list(tmp_path.iterdir())


def test_only_a_long_matroska_file_without_cues_is_copied():
    noise = np.random.default_rng(0).integers(0, 256, (24, 240, 320, 3), np.uint8)
    indexed = video_of(noise, suffix="mkv", qp="0")
    live = decoded_by_ffmpeg(indexed, "-c copy -live 1 -f matroska")
    short = decoded_by_ffmpeg(indexed, "-c copy -frames 2 -live 1 -f matroska")
    for data in (indexed, indexed[:-200_000], short, numbered_video(4), numbered_video(4, suffix="mov")):
        assert copied(data) is data
    copy = copied(live)
    assert b"\x1c\x53\xbb\x6b" in copy[:200] and copied(copy) is copy
    assert np.array_equal(*([pixels for _, pixels in all_frames(one)] for one in (copy, indexed)))


def test_a_list_of_other_files_is_not_followed(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(made("a.ts"))
    playlist = b"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1.6,\na.ts\n#EXT-X-ENDLIST\n"
    for data in (playlist, b"ffconcat version 1.0\nfile a.ts\n"):
        with pytest.raises(WdsgenError, match="no known video container"):
            copied(data)
