"""Files that the ffmpeg program makes, read by us and by it."""

from fractions import Fraction

import av
import numpy as np
import pytest

from tests.pictures import psnr, scene
from tests.videos import (
    encoded_by_ffmpeg,
    ffmpeg,
    needs_ffmpeg,
    numbered_frame,
    numbers_in,
    played_by_ffmpeg,
    time_in_sweep,
)
from wdsgen import WdsgenError
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.clips import Sound, read_clip, read_sound
from wdsgen.codecs.video.facts import Video
from wdsgen.codecs.video.scan import measure_video, scan_video

pytestmark = needs_ffmpeg

X264 = "-c:v libx264 -preset veryfast -crf 12 -g 12"
X265 = "-c:v libx265 -preset ultrafast -x265-params log-level=none:keyint=12:min-keyint=4:crf=12:pools=none"
VP9 = "-c:v libvpx-vp9 -deadline realtime -cpu-used 8 -crf 10 -g 12"
CODECS = [  # the encoder, its containers, and its pixel formats with what their sides must be multiples of
    (X264, "mp4 mov mkv", {"yuv420p": 2, "yuvj420p": 2, "yuv422p": 2, "yuv444p": 1, "yuv420p10le": 2}),
    (X264 + " -x264-params open-gop=1:scenecut=0", "mp4 mkv", {"yuv420p": 2, "gray": 1}),
    (X265, "mp4 mkv", {"yuv420p": 2, "yuv422p10le": 2}),
    (VP9, "webm mkv mp4", {"yuv420p": 1, "yuv444p": 1, "yuv420p10le": 1, "gbrp": 1}),
    ("-c:v libvpx -deadline realtime -b:v 4M -g 12", "webm", {"yuv420p": 1}),
    ("-c:v libaom-av1 -usage realtime -cpu-used 8 -crf 10 -g 12", "mp4 webm", {"yuv420p": 1}),
    ("-c:v mpeg4 -q:v 2 -bf 2", "mp4 mkv", {"yuv420p": 1}),
    ("-c:v mpeg2video -q:v 2 -bf 2 -strict -1", "mov mkv", {"yuv420p": 2, "yuv422p": 2}),
    ("-c:v mjpeg -q:v 2", "mov mkv", {"yuvj420p": 1, "yuvj422p": 1}),
    ("-c:v prores", "mov", {"yuv422p10le": 2}),
    ("-c:v ffv1", "mkv", {"yuv420p": 1, "yuv411p": 1, "gray16le": 1, "bgr0": 1}),
]
SOUNDS = {
    "mp4": ["aac", "libmp3lame", "libopus", "ac3"],
    "mov": ["aac", "pcm_s16le", "pcm_s24be", "alac"],
    "mkv": ["aac", "libmp3lame", "libopus", "flac", "pcm_s16le", "libvorbis"],
    "webm": ["libopus", "libvorbis"],
}
RATES = ["24000/1001", "24", "25", "30000/1001", "30", "60000/1001"]
SWEEP = "-f lavfi -i aevalsrc=0.5*sin(2*PI*(200*t+75*t*t)):s={rate}:d={seconds}"


def scanned(data):
    return Video(data, scan_video(data, Limits(), []).facts)


def whole(video, **options):
    return read_clip(video, video.facts.frames, None, None, **options)


def moving(count, width, height):
    wide = np.asarray(scene(width + 2 * count, height))
    return [wide[:, 2 * number : 2 * number + width] for number in range(count)]


def numbered(count):
    return map(numbered_frame, range(count))


def assert_alike(found, wanted, most=8):
    """Every row and column of every frame is near, so that a wrong edge does not vanish in the mean."""
    assert found.shape == wanted.shape
    errors = np.abs(found.astype(int) - wanted)
    assert max(errors.mean((0, 2)).max(), errors.mean((0, 3)).max()) < most
    assert errors.mean() < most / 3


@pytest.mark.parametrize("seed", range(22))
def test_a_drawn_file_has_ffmpegs_frames_and_sound_from_any_start(seed, tmp_path):
    draw = np.random.default_rng(seed)
    encoder, suffixes, formats = CODECS[seed % len(CODECS)]
    suffix, layout, rate = (str(draw.choice(list(some))) for some in (suffixes.split(), formats, RATES))
    size = [int(side) // formats[layout] * formats[layout] for side in draw.integers(66, 130, 2)]
    codec, path = draw.choice(SOUNDS[suffix]), tmp_path / f"a.{suffix}"
    source = SWEEP.format(rate=48000 if codec == "libopus" else draw.choice([32000, 44100, 48000]), seconds=2)
    output = f"{encoder} -pix_fmt {layout} -c:a {codec} -ac {draw.integers(1, 3)}"
    video = scanned(encoded_by_ffmpeg(path, moving(40, *size), rate, source, output))
    assert video.facts[:2] == measure_video(video.file)[:2] == (tuple(size), 40)
    every = whole(video)
    assert_alike(every, played_by_ffmpeg(path, size))
    heard = np.frombuffer(
        ffmpeg("-i", path, "-vn -af aresample=16000:first_pts=0 -ac 1 -f f32le -"), np.float32
    )
    own, stride = float(Fraction(rate)), int(draw.integers(1, 3))
    fps = round(own) / stride
    for start in (None, *draw.random(3), 0.9999):
        sound = Sound(16000, np.empty((2, round(9 / fps * 16000)), np.float32))
        clip = read_clip(video, 9, fps, None, View(start=start), sound=sound)
        first = next(i for i in range(40) if np.array_equal(every[:, i], clip[:, 0]))
        assert np.array_equal(clip, every[:, first::stride][:, :9])
        assert sound.is_present
        found = time_in_sweep(sound.samples[0], 16000, heard)
        assert found == pytest.approx(video.facts.first_time + first / own, abs=0.006)


@pytest.mark.parametrize(
    ("size", "tags", "matrix"),
    [
        ((1280, 34), "", "bt709"),
        ((34, 1280), "", "bt709"),
        ((592, 592), "", "bt709"),
        ((360, 640), "", "bt601"),
        ((1280, 34), "-colorspace bt470bg", "bt601"),
        ((72, 48), "-colorspace bt709 -color_range pc", "bt709"),
    ],
)
def test_a_video_without_a_matrix_takes_the_one_for_its_size(size, tags, matrix, tmp_path):
    path = tmp_path / "a.mp4"
    video = scanned(encoded_by_ffmpeg(path, moving(2, *size), 24, X264, "-pix_fmt yuv420p", tags))
    assert_alike(whole(video), played_by_ffmpeg(path, size, f"scale=in_color_matrix={matrix}"), most=3)


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("a.mov", "-c:v prores_ks -profile:v 4444 -pix_fmt yuva444p10le"),
        ("a.mov", "-c:v png"),
        ("a.mov", "-c:v qtrle"),
        ("a.mkv", "-c:v ffv1 -pix_fmt yuva420p"),
        ("a.webm", VP9 + " -pix_fmt yuva420p"),
        ("a.webm", "-c:v libvpx -b:v 4M -g 12 -auto-alt-ref 0 -pix_fmt yuva420p"),
    ],
)
def test_alpha_goes_on_white_and_what_it_hides_does_not_bleed(name, encoder, tmp_path):
    pixels = np.full((48, 68, 4), (0, 0, 0, 0), np.uint8)
    pixels[:, 22:46], pixels[:, 46:] = (255, 255, 255, 255), (200, 40, 40, 128)
    video = scanned(encoded_by_ffmpeg(tmp_path / name, [pixels] * 16, 24, encoder))
    for size in (None, (34, 24)):
        clip = read_clip(video, 2, None, size, View(start=0.99))
        assert clip[..., : clip.shape[-1] // 2].min() > 240
        assert np.abs(clip[..., -4:].T - np.array([227, 147, 147])).max() < 6


@pytest.mark.parametrize("suffix", ["mp4", "mov", "mkv"])
def test_a_containers_crop_is_applied_also_in_a_set_that_was_measured_without_it(suffix, tmp_path):
    data = encoded_by_ffmpeg(tmp_path / "a.mkv", moving(2, 96, 64), 24, X264, "-pix_fmt yuv420p")
    # ffmpeg cannot set a crop, but copies one. These four elements take the place of a long track name.
    ffmpeg(
        "-i", tmp_path / "a.mkv", "-c copy -write_crc32 0 -metadata:s:v title=" + "x" * 13, tmp_path / "b.mkv"
    )
    data = (tmp_path / "b.mkv").read_bytes().replace(b"\x53\x6e\x8d" + b"x" * 13, b"")
    at = data.index(b"\xb0\x81\x60\xba\x81\x40")
    crops = b"\x54\xcc\x81\x08\x54\xbb\x81\x02\x54\xdd\x81\x10\x54\xaa\x81\x06"
    (tmp_path / "b.mkv").write_bytes(data[: at - 1] + bytes([data[at - 1] + 16]) + crops + data[at:])
    ffmpeg("-i", tmp_path / "b.mkv", "-c copy", path := tmp_path / f"c.{suffix}")
    video, wanted = scanned(path.read_bytes()), played_by_ffmpeg(path, (72, 56))
    assert_alike(whole(video), wanted)
    earlier = Video(video.file, video.facts._replace(size=(96, 64)))
    halved = played_by_ffmpeg(path, (36, 28), "format=gbrp,scale=36:28")
    assert_alike(read_clip(earlier, 2, None, (36, 28)), halved)


@pytest.mark.parametrize("order", ["top", "bottom"])
@pytest.mark.parametrize("encoder", [X264, "-c:v mpeg2video -q:v 2"])
def test_an_interlaced_video_has_no_combs(order, encoder, tmp_path):
    path, weave = tmp_path / "a.mkv", f"-vf tinterlace=interleave_{order} -flags +ildct+ilme -pix_fmt yuv420p"
    video = scanned(encoded_by_ffmpeg(path, numbered(60), 50, weave, encoder))
    every = whole(video)
    assert_alike(every, played_by_ffmpeg(path, (64, 48), "bwdif=mode=send_frame"), most=3)
    assert psnr(every, played_by_ffmpeg(path, (64, 48))) < 30
    assert numbers_in(read_clip(video, 5, 25, None, View(start=0.9999))) == numbers_in(every)[-5:]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("encoder", [X264 + " -x264-params open-gop=1:scenecut=0:b-adapt=0", X265, VP9])
def test_a_part_that_was_copied_out_of_a_video_has_the_frames_that_play(suffix, encoder, tmp_path):
    encoded_by_ffmpeg(source := tmp_path / "a.mp4", numbered(60), 24, encoder, "-pix_fmt yuv420p")
    for before, after in (("-ss 0.7", "-t 1"), ("", "-ss 0.7"), ("", "-ss 0.7 -copyinkf")):
        ffmpeg(before, "-i", source, after, "-c copy", path := tmp_path / f"b.{suffix}")
        video = scanned(path.read_bytes())
        wanted = numbers_in(played_by_ffmpeg(path, (64, 48), before="-max_error_rate 1"))
        assert video.facts.frames == measure_video(video.file).frames == len(wanted)
        assert numbers_in(read_clip(video, 20, 24, None)) == wanted[:20]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize(
    "encoder", [X264, X264 + " -x264-params open-gop=1:scenecut=0:b-adapt=0", "-c:v mpeg4 -q:v 2 -bf 2"]
)
def test_a_stream_without_true_timestamps_is_read_in_order_from_any_start(suffix, encoder, tmp_path):
    encoded_by_ffmpeg(tmp_path / "a.mp4", numbered(60), 25, encoder, "-pix_fmt yuv420p")
    ffmpeg("-i", tmp_path / "a.mp4", "-c copy -bsf:v setts=ts=N*DURATION", path := tmp_path / f"b.{suffix}")
    video = scanned(path.read_bytes())
    starts = [numbers_in(read_clip(video, 9, 25, None, View(start=(i + 0.5) / 52))) for i in range(52)]
    assert starts == [list(range(i, i + 9)) for i in range(52)]


def test_a_video_that_changes_its_size_keeps_its_proportions(tmp_path):
    for name, size in (("a", (64, 48)), ("b", (128, 96))):
        frames = [numbered_frame(number + 10 * (name == "b"), *size) for number in range(10)]
        encoded_by_ffmpeg(tmp_path / f"{name}.webm", frames, 25, VP9, "-pix_fmt yuv420p")
    (tmp_path / "list").write_text("file a.webm\nfile b.webm\n")
    ffmpeg("-f concat -i", tmp_path / "list", "-c copy", tmp_path / "c.webm")
    video = scanned((tmp_path / "c.webm").read_bytes())
    for exact in (False, True):
        assert numbers_in(whole(video, exact=exact)) == list(range(20))


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_cover_or_a_preview_that_comes_first_is_passed_over(suffix, tmp_path):
    encoded_by_ffmpeg(tmp_path / "a.mp4", numbered(10), 24, X264)
    for other in (
        "-f lavfi -i color=s=32x32:d=0.04 -c:v:0 mjpeg",
        "-f lavfi -i color=s=32x32:d=1 -c:v:0 mpeg4",
    ):
        inputs, codec = other.split(" -c:v:0 ")
        streams = f"-map 0 -map 1 -c:v:0 {codec} -c:v:1 copy -disposition:v:0 0 -disposition:v:1 default"
        ffmpeg(inputs, "-i", tmp_path / "a.mp4", streams, path := tmp_path / f"b.{suffix}")
        assert numbers_in(whole(scanned(path.read_bytes()))) == list(range(10))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.mp4", "-c:a aac -movflags faststart"),
        ("a.mp4", "-c:a aac -movflags frag_keyframe+empty_moov"),
        ("a.mkv", "-c:a aac"),
        ("a.mkv", "-c:a libopus -reserve_index_space 2000"),
        ("a.mkv", "-c:a libmp3lame -live 1"),
    ],
)
@pytest.mark.parametrize("seconds", [0.4, 3])
def test_a_file_with_shorter_or_longer_sound_is_whole_until_it_is_cut(name, options, seconds, tmp_path):
    sound = SWEEP.format(rate=8000, seconds=seconds)
    data = encoded_by_ffmpeg(tmp_path / name, numbered(30), 24, sound, X264, options)
    assert scanned(data).facts.frames == 30
    with av.open(tmp_path / name) as container:
        last = max((packet.pos, packet.size) for packet in container.demux(video=0) if packet.size)
    for end in (last[0], last[0] + last[1] // 2):
        with pytest.raises(WdsgenError, match="cut"):
            scanned(data[:end])


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "aac"), ("a.mkv", "libopus"), ("a.mkv", "pcm_s16le")])
def test_sound_that_starts_late_has_a_gap_and_ends_early_stays_in_its_place(name, codec, tmp_path):
    gap = "" if name == "a.mp4" else "*not(between(t\\,2\\,2.5))"
    sound = SWEEP.format(rate=48000, seconds=5), f"-af aselect=between(t\\,1\\,4){gap} -c:a {codec}"
    video = scanned(encoded_by_ffmpeg(tmp_path / name, numbered(125), 25, *sound, X264))
    for start in (None, 0.1, 0.3, 0.45, 0.55, 0.8, 0.99):
        view = View(start=start)
        begin = numbers_in(read_clip(video, 25, 25, None, view))[0] / 25
        samples = read_sound(video, 25, 25, 8000, view).samples[1]
        for at, part in zip(begin + np.arange(10) / 10, samples.reshape(10, -1), strict=True):
            if 1.05 < at < 3.85 and not (gap and 1.85 < at < 2.55):
                assert time_in_sweep(part, 8000) == pytest.approx(at, abs=0.008)
            elif at < 0.85 or at > 4.1 or (gap and 2.05 < at < 2.38):
                assert not part.any()
