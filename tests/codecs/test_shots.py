"""Shots are found in footage whose cuts, black and freezes are known from how it was made."""

import io
import tracemalloc
from functools import cache
from itertools import accumulate, chain, pairwise

import av
import numpy as np
import pytest
from PIL import Image, ImageOps

from benchmarks import pictures
from benchmarks.footage import edited, filmed, shot
from tests.videos import numbered_video
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.scan import scan_video
from wdsgen.codecs.video.shots import ShotFinder

SIZE = (160, 120)
BLACK = np.zeros((120, 160, 3), np.uint8)


@cache
def stills():
    return [Image.open(io.BytesIO(data)).convert("RGB") for data in pictures.encoded((480, 320), 6)]


def take(number, frames, size=SIZE, **moves):
    return list(shot(stills()[number], frames, size, **({"pan": 0.004} | moves)))


def lit(frames, gain, lift=0):
    return [(frame * float(gain) + lift).clip(0, 255).astype(np.uint8) for frame in frames]


def shots_of_file(data):
    finder = ShotFinder()
    return finder.finish(scan_video(data, Limits(), [], finder.watch).times)


def shots_of(frames, rate=24, **options):
    return shots_of_file(filmed(frames, rate, **options))


def shots_of_decoded(frames, times=None):
    finder = ShotFinder()
    for frame in frames:
        finder.watch(frame)
    return finder.finish(np.arange(len(frames)) / 24 if times is None else times)


def decoded(frames, format="yuv420p", **options):
    return [av.VideoFrame.from_ndarray(one, "rgb24").reformat(format=format, **options) for one in frames]


def ranges(lengths):
    return [range(start, stop) for start, stop in pairwise(accumulate(lengths, initial=0))]


def barred(frames, rows=0, columns=0):
    inner = np.s_[rows : 120 - rows, columns : 160 - columns]
    return [np.pad(frame[inner], ((rows, rows), (columns, columns), (0, 0))) for frame in frames]


def noisy(frames):
    random = np.random.default_rng(0)
    return lit([frame + random.normal(0, 12, frame.shape) for frame in frames], 1)


def flashed(frames, gain, lift, count):
    return frames[:6] + lit(frames[6 : 6 + count], gain, lift) + frames[6 + count :]


def tinted(number):
    grey = ImageOps.equalize(stills()[number].convert("L"))
    return list(shot(ImageOps.colorize(grey, (40, 30, 20), (190, 160, 120)), 15, SIZE, pan=0.004))


FOOTAGE = {
    "slow": lambda n: take(n, 15),
    "fast pans": lambda n: take(n, 15, pan=0.1),
    "shake": lambda n: take(n, 15, shake=0.05),
    "a few frames": lambda n: take(n, 2 + n % 3),
    "dark": lambda n: lit(take(n, 30), 0.12),
    "noise": lambda n: noisy(take(n, 15)),
    "the same colours": tinted,
    "on twos": lambda n: [frame for frame in take(n, 15, pan=0.08) for _ in range(2)],
    "24 in 60": lambda n: np.repeat(take(n, 12, pan=0.05), [2, 3] * 6, axis=0),
    "a letterbox": lambda n: barred(take(n, 15), rows=26),
    "upright between bars": lambda n: barred(take(n, 15), columns=54),
    "flashes": lambda n: flashed(take(n, 15), *[(1, 90, 1), (2, 20, 2), (1, 255, 3)][n % 3]),
}


@pytest.mark.parametrize("kind", FOOTAGE)
def test_cuts_are_exact_and_nothing_else_is_one(kind):
    takes = [FOOTAGE[kind](number) for number in range(6)]
    assert shots_of(chain(*takes))[:3] == (ranges(map(len, takes)), [], [])


def test_cuts_are_found_wherever_they_fall_in_a_long_video():
    lengths = [251, 4, 3, 3, 2, 3, 4, 240, 9, 7, 30]
    assert shots_of(edited(stills(), lengths, (96, 64))).usable == ranges(lengths)


def test_a_change_of_colour_alone_is_a_cut():
    frames = decoded(take(0, 20), "yuv444p")
    for frame in frames[10:]:
        colour = np.frombuffer(frame.planes[1], np.uint8)
        frame.planes[1].update(colour + 30)
    assert shots_of_decoded(frames).usable == ranges([10, 10])


def test_plain_colours_are_shots_and_a_plain_fade_is_one():
    tones = [(200, 0, 0), (0, 102, 0), (0, 0, 110), (90, 90, 90), (200, 200, 200)]
    assert shots_of(BLACK + np.uint8(tone) for tone in tones for _ in range(8)).usable == ranges([8] * 5)
    assert shots_of(BLACK + np.uint8(40 + number // 2 * 8) for number in range(40)).usable == [range(40)]


def test_a_counter_has_no_cuts():
    assert shots_of_file(numbered_video(500, first=1))[:3] == ([range(500)], [], [])


@pytest.mark.parametrize(
    "format",
    [
        *("yuvj420p", "yuv422p10le", "yuv444p12le", "yuv420p10be", "yuva420p", "yuv410p", "nv12", "p010le"),
        *("yuyv422", "rgb24", "bgra", "gbrp10le", "rgb48be", "gray", "gray16le", "full range", "pal8"),
    ],
)
def test_every_pixel_format_gives_the_same_shots_and_motion(format):
    frames = [*take(0, 8, pan=0.02), BLACK, BLACK, *take(1, 8, pan=0.02), *lit(take(2, 8, pan=0.02), 0.15)]
    if format == "pal8":
        images = [Image.fromarray(frame).quantize(256, Image.Quantize.MAXCOVERAGE) for frame in frames]
        palettes = [np.resize(np.uint8(image.getpalette("RGBA")), (256, 4)) for image in images]
        pairs = zip(map(np.asarray, images), (np.roll(one, 1, axis=1) for one in palettes), strict=True)
        given = [av.VideoFrame.from_ndarray(pair, "pal8") for pair in pairs]
    elif format == "full range":
        given = decoded(frames, dst_color_range=2)
    else:
        given = decoded(
            frames, format, dst_color_range=1 if format.startswith(("yuv4", "yuva", "yuy", "nv", "p0")) else 2
        )
    found, usual = shots_of_decoded(given), shots_of_decoded(decoded(frames, dst_color_range=1))
    assert found[:3] == ([range(8), range(10, 18), range(18, 26)], [range(8, 10)], [])
    assert found.motion.mean() == pytest.approx(usual.motion.mean(), rel=0.06)


def test_a_change_of_size_is_no_cut():
    frames = take(0, 20)[:10] + take(0, 20, (333, 251))[10:] + take(1, 5, (36, 28))
    assert shots_of_decoded(decoded(frames)).usable == ranges([20, 5])


def test_a_fade_through_black_ends_a_shot():
    gains = [1] * 10 + [0.8, 0.6, 0.4, 0.2]
    out, back = ([lit([f], g)[0] for f, g in zip(take(n, 14), gains, strict=True)] for n in (0, 1))
    found = shots_of([*out, BLACK, BLACK, BLACK, *back[::-1]])
    assert found[:3] == ([range(14), range(17, 31)], [range(14, 17)], [])


@pytest.mark.parametrize("length", [6, 12, 30])
def test_a_dissolve_is_in_no_shot(length):
    old, new = (np.array(take(number, 250 + length, (96, 64), pan=0.001)) for number in (0, 1))
    share = ((np.arange(len(old)) - 229) / (length + 1)).clip(0, 1)[:, None, None, None]
    first, second = shots_of((old * (1 - share) + new * share).astype(np.uint8)).usable
    assert (first.start, second.stop) == (0, len(old))
    assert abs(first.stop - 230) <= 1 + length / 4
    assert abs(second.start - 230 - length) <= 1 + length / 4


@pytest.mark.parametrize("options", [{}, {"g": "12", "crf": "27"}, {"g": "1"}])
def test_a_freeze_is_left_out_but_a_pause_is_not(options):
    moving = take(0, 30, pan=0.02)
    found = shots_of(
        moving[:10] + [moving[10]] * 12 + moving[11:20] + [moving[20]] * 300 + moving[21:], **options
    )
    [frozen] = found.frozen
    assert (frozen.start, frozen.stop) == (pytest.approx(31, abs=2), 331)
    assert found.usable == [range(frozen.start), range(331, 340)]


@pytest.mark.parametrize("options", [{"g": "12"}, {"g": "1"}])
def test_a_small_thing_that_moves_or_a_slow_drift_is_no_freeze(options):
    frames = np.array(take(0, 60, (320, 240), pan=0))
    for number, frame in enumerate(frames):
        frame[100:108, 50 + number : 58 + number] = 250
    assert shots_of(frames, **options).usable == [range(60)]
    assert shots_of(take(0, 60, pan=0.0005), **options).usable == [range(60)]


def test_a_frame_that_is_shown_for_seconds_is_a_freeze_unless_all_are():
    frames, times = decoded(take(0, 20)), np.arange(20) / 24
    assert shots_of_decoded(frames, times + 3 * (np.arange(20) > 7)).frozen == [range(7, 8)]
    assert shots_of_decoded(frames, times * 48).usable == [range(20)]


def test_motion_is_the_change_per_second_at_any_size_and_rate():
    def motion(speed, size, rate):
        return shots_of(take(0, rate, size, pan=speed / rate), rate).motion[1:].mean()

    grey = np.array([Image.fromarray(frame).convert("L").reduce(10) for frame in take(0, 24, pan=0.1 / 24)])
    wanted = np.abs(np.diff(grey / 255, axis=0)).mean() * 100 * 24
    for size, rate in ((SIZE, 24), ((640, 480), 24), (SIZE, 12), (SIZE, 60)):
        assert motion(0.1, size, rate) == pytest.approx(wanted, rel=0.3)
    assert motion(0, SIZE, 24) < 1
    assert motion(0.5, SIZE, 24) > 3 * wanted


def test_motion_is_zero_only_where_a_shot_starts():
    motion = shots_of(take(0, 9) + take(1, 9)).motion
    assert (motion.dtype, len(motion), np.flatnonzero(motion == 0).tolist()) == (np.float32, 18, [0, 9])


def test_one_frame_and_none():
    assert shots_of_decoded(decoded(take(0, 1)))[:3] == ([range(1)], [], [])
    assert shots_of_decoded(decoded([BLACK] * 30))[:3] == ([], [range(30)], [])
    assert shots_of_decoded([])[:3] == ([], [], [])


def test_a_few_bytes_are_kept_for_each_frame():
    frames, finder, held = decoded(take(0, 256, (64, 48))), ShotFinder(), []
    tracemalloc.start()
    try:
        for _ in range(20):
            for frame in frames:
                finder.watch(frame)
            held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert held[-1] - held[3] < 30 * 16 * 256
