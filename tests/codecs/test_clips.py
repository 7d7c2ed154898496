import io
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.pictures import psnr, scene
from tests.videos import all_frames, numbered_video, numbers_in, video_of
from wdsgen import WdsgenError
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video import clips
from wdsgen.codecs.video.facts import Video, clip_lengths
from wdsgen.codecs.video.scan import measure_video, scan_video

SUFFIXES = ["mp4", "webm", "mov", "mkv"]


def checked(data):
    return scan_video(data, Limits(), []).facts


def read_clip(data, *arguments, facts=None, **options):
    return clips.read_clip(Video(data, facts or measure_video(data)), *arguments, **options)


def shown_at(data, times):
    stamps = [time for time, _ in all_frames(data)]
    return [max(i for i, stamp in enumerate(stamps) if stamp <= time + 0.0015) for time in times]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fps", [16, 24, Fraction(30000, 1001)])
def test_a_clip_at_the_videos_own_rate_has_consecutive_frames_from_any_start(suffix, fps):
    data = numbered_video(50, fps, suffix)
    facts = checked(data)
    assert facts == measure_video(data)
    assert (facts.size, facts.frames) == ((64, 48), 50)
    assert (facts.fps, facts.duration) == pytest.approx((float(fps), float(50 / fps)))
    starts = set()
    for start in [None, *np.linspace(0, 0.9999, 84)]:
        numbers = numbers_in(read_clip(data, 9, None, None, View(start=start), facts=facts))
        assert numbers == list(range(numbers[0], numbers[0] + 9))
        starts.add(numbers[0])
    assert starts == set(range(42))


@pytest.mark.parametrize("suffix", ["mp4", "webm"])
@pytest.mark.parametrize("start", [None, 0.2, 0.55, 0.9999])
def test_a_variable_rate_gives_the_frames_that_are_on_screen(suffix, start):
    times = np.cumsum([0, *np.random.default_rng(1).choice([10, 33, 40, 170], 59)]).tolist()
    data = numbered_video(60, 25, suffix, times=times)
    numbers = numbers_in(read_clip(data, 17, 12, None, View(start=start), facts=checked(data)))
    first = all_frames(data)[numbers[0]][0]
    assert numbers == shown_at(data, first + np.arange(17) / 12)
    assert (numbers[0] == 0) == (start is None)


def test_another_rate_drops_frames_by_time():
    assert numbers_in(read_clip(numbered_video(40, 24), 7, 16, None)) == [0, 1, 3, 4, 6, 7, 9]


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_metadata_is_applied(degrees, mirrored):
    picture = scene(96, 64)
    data = video_of(
        [np.asarray(picture)] * 2, prepare=lambda s: s.set_display_rotation(degrees, hflip=mirrored)
    )
    expected = picture.rotate(degrees, expand=True)
    expected = expected.transpose(Image.Transpose.FLIP_LEFT_RIGHT) if mirrored else expected
    assert checked(data).size == expected.size
    assert psnr(read_clip(data, 1, None, None)[:, 0].transpose(1, 2, 0), expected) > 28


def test_pixels_that_are_not_square_are_stretched():
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(3, 2)

    data = video_of([np.asarray(scene(64, 64))] * 2, prepare=stretch)
    assert psnr(read_clip(data, 1, None, None)[:, 0].transpose(1, 2, 0), scene(96, 64)) > 28


@pytest.mark.parametrize(
    ("tag", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114), (9, 0.2627, 0.0593)]
)
@pytest.mark.parametrize("is_full", [False, True])
def test_colours_follow_the_videos_matrix_and_range(tag, red, blue, is_full):
    colour = np.array([200, 40, 90]) / 255
    luma = colour @ [red, 1 - red - blue, blue]
    chroma = np.array([(colour[2] - luma) / (2 - 2 * blue), (colour[0] - luma) / (2 - 2 * red)])
    yuv = [luma * 255, *(128 + chroma * 255)] if is_full else [16 + luma * 219, *(128 + chroma * 224)]
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("libx264", 16, options={"qp": "0"}, width=32, height=32)
        frame = av.VideoFrame(32, 32, "yuv420p")
        for plane, value in zip(frame.planes, yuv, strict=True):
            plane.update(bytes([round(value)]) * plane.buffer_size)
        for tagged in (frame, stream.codec_context):
            tagged.colorspace, tagged.color_range = tag, 2 if is_full else 1
        output.mux([*stream.encode(frame), *stream.encode()])
    for size in (None, (16, 16)):
        assert read_clip(file.getvalue(), 1, None, size)[:, 0, 8, 8].tolist() == pytest.approx(
            [200, 40, 90], abs=2
        )


@pytest.mark.parametrize("exact", [False, True])
def test_a_crop_and_flip_match_pillows(exact):
    data = video_of([np.asarray(scene(160, 96, seed)) for seed in range(3)])
    clip = read_clip(data, 3, None, (48, 48), View(0.9999, True), exact)
    for i, (_, pixels) in enumerate(all_frames(data)):
        expected = Image.fromarray(pixels).crop((64, 0, 160, 96)).resize((48, 48), Image.Resampling.BICUBIC)
        assert psnr(clip[:, i].transpose(1, 2, 0), np.asarray(expected)[:, ::-1]) > 34


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_video_that_is_cut_anywhere_is_refused(suffix, tmp_path):
    data = numbered_video(30, 24, suffix)
    if suffix in ("mp4", "mov"):  # with its header first, as on the web, so that the rest would play
        path = tmp_path / f"web.{suffix}"
        with (
            av.open(io.BytesIO(data)) as source,
            av.open(path, "w", options={"movflags": "faststart"}) as web,
        ):
            stream = web.add_stream_from_template(source.streams.video[0])
            for packet in (one for one in source.demux() if one.size):
                packet.stream = stream
                web.mux(packet)
        data = path.read_bytes()
    assert checked(data).frames == 30
    with av.open(io.BytesIO(data)) as container:
        starts = [packet.pos for packet in container.demux() if packet.size]
    for end in [0, 20, *starts, *(start + 7 for start in starts)]:
        with pytest.raises(WdsgenError, match=r"cut|no frames"):
            checked(data[:end])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("number", [0, 12])
def test_a_damaged_key_frame_is_refused_also_if_it_is_the_first(suffix, number):
    data = bytearray(video_of([np.asarray(scene(96, 64, seed)) for seed in range(20)], 24, suffix))
    with av.open(io.BytesIO(data)) as container:
        packet = next(one for one in list(container.demux())[number:] if one.is_keyframe)
    data[packet.pos + packet.size - 200 : packet.pos + packet.size] = bytes(200)
    with pytest.raises(WdsgenError, match="damaged"):
        checked(bytes(data))


def test_a_file_without_frames_is_refused():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("aac", 8000)
        sound = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        sound.sample_rate = 8000
        output.mux([*stream.encode(sound), *stream.encode()])
    with pytest.raises(WdsgenError, match="has no frames"):
        checked(file.getvalue())


def test_a_playlist_named_as_a_video_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(numbered_video(3))
    with pytest.raises(WdsgenError, match="no known video container"):
        checked(b"ffconcat version 1.0\nfile other.mp4\n")


def test_a_video_takes_the_longest_length_that_it_fills_and_is_never_padded():
    frames = np.array([1, 2, 16, 17, 32, 33, 99])
    for fps in (None, 16):
        assert clip_lengths(frames, frames / 16, [1, 17, 33], fps).tolist() == [1, 0, 0, 17, 17, 33, 33]
    assert clip_lengths(frames, frames / 16, [1], 16).tolist() == [1] * 7
    assert clip_lengths([32, 33], [1, 33 / 32], [17], 16).tolist() == [0, 17]
    with pytest.raises(WdsgenError, match=r"16 frames in 1.00 s, too few for a clip of 17"):
        read_clip(numbered_video(16), 17, 16, None)


@pytest.mark.parametrize("width", [*range(16, 50, 2), 360, 854, 1080, 1366])
@pytest.mark.parametrize("degrees", [0, 90])
def test_a_frame_has_its_colour_up_to_its_edges(width, degrees):
    colour = np.array([200, 120, 40], np.uint8)
    pictures = [np.broadcast_to(colour, (32, width, 3))] * 2
    data = video_of(
        pictures, prepare=lambda stream: stream.set_display_rotation(degrees), colorspace="bt470bg"
    )
    shown = measure_video(data).size
    for size in (None, (shown[0] // 8 * 8, shown[1]), (shown[0] // 2, shown[1] // 2)):
        for exact in (False, True):
            clip = read_clip(data, 2, None, size, exact=exact)
            assert np.abs(clip.astype(int) - colour[:, None, None, None]).max() <= 5
