"""Which frames a clip has, and that its sound goes with them."""

import io
import os
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

from tests.videos import (
    numbered_frame,
    numbered_video,
    numbers_in,
    sweep,
    time_in_sweep,
    with_sound,
)
from wdsgen import WdsgenError
from wdsgen.codecs.image.crops import View
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video import container, window
from wdsgen.codecs.video.animations import Animation
from wdsgen.codecs.video.clips import read_clip, read_sound
from wdsgen.codecs.video.facts import Video, clip_lengths
from wdsgen.codecs.video.scan import scan_video
from wdsgen.codecs.video.timing import choose
from wdsgen.storage.large import LargeBytes

STARTS = [None, 0.13, 0.5, 0.77, 0.9999]


def scanned(data):
    return Video(data, scan_video(data, Limits(), []).facts)


def wandering(count, rate, share, seed=0):
    """In milliseconds."""
    times = (np.arange(count) + np.random.default_rng(seed).uniform(-share, share, count)) * 1000 / rate
    return np.rint(times - times[0]).astype(int).tolist()


@pytest.mark.parametrize("share", [0, 0.1, 0.25, 0.4])
@pytest.mark.parametrize(
    ("rate", "fps"),
    [(23.976, 24), (24, 23.976), (29.97, 15), (29.9, 30), (59.94, 20), (119.88, 30), (11.988, 24)],
)
def test_steps_are_even_near_a_whole_fraction_of_a_wandering_rate(share, rate, fps):
    for seed, count in enumerate([2, 5, 9, 17, 49, 121, 1200] * 2):
        times = np.array(wandering(int((count + 20) * rate / fps) + 20, rate, share, seed)) / 1000
        pace = round(rate / fps) or 0.5
        chosen = choose(times, seed / 20, count, 1 / fps, len(times) / (times[-1] + 1 / rate)).frames
        assert (chosen - chosen[0]).tolist() == [int(i * pace) for i in range(count)], (seed, count)


@pytest.mark.parametrize(
    ("rate", "fps"), [(25, 24), (24, 25), (30, 24), (24, 16), (30, 16), (24, 30), (50, 24)]
)
@pytest.mark.parametrize("count", [3, 17, 81])
def test_a_rate_that_is_not_near_goes_by_the_clock(rate, fps, count):
    chosen = choose(np.arange(300) / rate, 0, count, 1 / fps, rate).frames
    assert chosen.tolist() == [int((i / fps + 0.0015) * rate) for i in range(count)]


@pytest.mark.parametrize("lost", [1, 2, 15])
@pytest.mark.parametrize("share", [0, 0.1])
def test_a_gap_holds_a_frame_and_the_steps_around_it_are_even(lost, share):
    times = np.delete(wandering(100, 29.97, share), range(30, 30 + lost)) / 1000
    chosen = choose(times, 0, 61, 1 / 30, len(times) / times[-1]).frames
    assert chosen.tolist() == [*range(30), *[29] * lost, *range(30, 61 - lost)]


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
@pytest.mark.parametrize("times", [None, wandering(70, 29.97, 0.4)])
def test_a_span_gives_its_own_frames_and_fills_every_length_that_it_is_said_to(suffix, times):
    data = numbered_video(70, Fraction(30000, 1001), suffix, times=times)
    scan = scan_video(data, Limits(), [])
    for first, stop in ((0, 20), (11, 35), (24, 26), (37, 69)):
        duration = scan.times[stop] - scan.times[first]
        facts = scan.facts._replace(first_time=scan.times[first], duration=duration, frames=stop - first)
        for fps in (None, 30, 15, 16, 60):
            most = int(clip_lengths(facts.frames, duration, range(2, 99), fps))
            for length, start in ((n, start) for n in {most, most // 2, 1} - {0} for start in STARTS[::2]):
                numbers = numbers_in(read_clip(Video(data, facts), length, fps, None, View(start=start)))
                assert first <= numbers[0] <= numbers[-1] < stop and (start or numbers[0] == first)
                if fps in (None, 30) and length <= stop - first:
                    assert numbers == list(range(numbers[0], numbers[0] + length))


def test_a_clip_whose_packets_are_too_many_to_hold_is_read_again(monkeypatch):
    video = scanned(numbered_video(60, 24))
    wanted = [read_clip(video, 9, 12, None, View(start=start)) for start in STARTS]
    monkeypatch.setattr(window, "_MOST_HELD", 1200)
    assert np.array_equal([read_clip(video, 9, 12, None, View(start=start)) for start in STARTS], wanted)


def test_a_gif_whose_delays_are_rounded_has_even_steps():
    frames = [Image.fromarray(numbered_frame(number)) for number in range(30)]
    frames[0].save(
        file := io.BytesIO(), "GIF", save_all=True, append_images=frames[1:], duration=[40, 30, 30] * 10
    )
    assert numbers_in(Animation(file.getvalue(), Limits()).read_clip(25, 30, (64, 48))) == list(range(25))


@pytest.mark.parametrize("rate", [Fraction(2975, 100), Fraction(3025, 100)])
def test_the_sound_of_even_steps_is_with_their_first_and_last_frames(rate):
    video = scanned(with_sound(numbered_video(330, rate), sweep(np.arange(96000) / 8000)[None], 8000))
    numbers = numbers_in(read_clip(video, 300, 30, None, View(start=0.5)))
    samples = read_sound(video, 300, 30, 6000, View(start=0.5)).samples[0].reshape(300, -1)
    assert numbers[-1] - numbers[0] == 299
    for i in (0, 150, 299):
        # The sweep's pitch tells the time: a frame is 5 Hz.
        wanted = sweep(numbers[i] / float(rate) + np.arange(200) / 6000 * 30 / float(rate))
        assert np.abs(np.fft.rfft(samples[i], 6000)).argmax() == pytest.approx(
            np.abs(np.fft.rfft(wanted, 6000)).argmax(), abs=2
        )


def test_a_spans_sound_starts_with_it_and_has_nothing_of_what_follows():
    video = scanned(with_sound(numbered_video(75, 25), sweep(np.arange(24000) / 8000)[None], 8000))
    span = Video(video.file, video.facts._replace(first_time=1.2, duration=0.44, frames=11))
    samples = read_sound(span, 3, 5, 8000).samples
    assert time_in_sweep(samples[0], 8000) == pytest.approx(1.2, abs=0.001)
    assert samples[:, 3500:3520].any() and not samples[:, 3520:].any()


def test_mono_is_doubled_at_its_level_and_surround_is_mixed_down_without_clipping():
    pictures, tone = numbered_video(10, 10), sweep(np.arange(8000) / 8000)

    def heard(*channels):
        video = scanned(with_sound(pictures, np.array(channels), 8000, "pcm_f32le", "mov"))
        return read_sound(video, 10, 10, 8000).samples

    assert np.allclose(heard(tone), [tone, tone], atol=1e-6)
    assert np.allclose(heard(tone, tone / 2), [tone, tone / 2], atol=1e-6)
    left, right = heard(0 * tone, 0 * tone, tone, 0 * tone, tone, 0 * tone)  # the centre, and the left behind
    assert np.allclose(left, 2 * right, atol=1e-4) and np.corrcoef(left, tone)[0, 1] > 0.999
    assert np.corrcoef(heard(*[2 * tone] * 6)[0], tone)[0, 1] > 0.9999


def test_a_damaged_sound_track_costs_only_its_damaged_packets():
    data = bytearray(with_sound(numbered_video(75, 25), sweep(np.arange(48000) / 16000)[None], 16000))
    with av.open(io.BytesIO(data)) as source:
        for packet in list(source.demux(audio=0))[10:14]:
            data[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    samples = read_sound(scanned(bytes(data)), 50, 25, 8000).samples[0]
    assert not samples[5200:6000].any()
    assert time_in_sweep(samples[12000:], 8000) == pytest.approx(1.5, abs=0.001)


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_a_long_file_is_opened_once_gives_the_same_and_outlives_a_failed_read(suffix, monkeypatch):
    noise = np.random.default_rng(0).uniform(-0.3, 0.3, (1, 72 * 8000))
    data = with_sound(numbered_video(48, 8), noise, 8000, suffix=suffix, times=12)
    facts, starts, fault = scanned(data).facts, [], []
    monkeypatch.setattr(container, "_kept", {})

    def read(start, stop):
        starts.append(start)
        if fault:
            raise fault.pop()
        return data[start:stop]

    def clip(file, start):
        video, view = Video(file, facts), View(start=start)
        return numbers_in(read_clip(video, 5, 8, None, view)), read_sound(
            video, 5, 8, 8000, view
        ).samples.tobytes()

    def is_right(start):
        return clip(LargeBytes(len(data), read, "a"), start) == clip(data, start)

    assert is_right(0.9)
    starts.clear()
    assert is_right(0.5) and is_right(0.95) and 0 not in starts
    if not (child := os.fork()):
        os._exit(not is_right(0.3))
    assert not os.waitpid(child, 0)[1] and is_right(None)
    fault.append(WdsgenError("the network is down"))
    with pytest.raises(WdsgenError, match="network"):
        is_right(0.8)
    assert is_right(0.8)
    monkeypatch.setattr(container, "_KEPT_BYTES", 5 << 20)
    for name in "bcdef":
        clip(LargeBytes(len(data), read, name), 0.5)
    assert len(container._kept) == 2
