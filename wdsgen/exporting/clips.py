"""A span of a film as a file of its own. It rarely starts at a key frame, so it is encoded, losslessly."""

from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import chain, islice
from typing import Any

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.video.clips import opened_clip
from wdsgen.codecs.video.colour import light_of
from wdsgen.codecs.video.container import VideoFile, opened_file
from wdsgen.codecs.video.facts import Video
from wdsgen.codecs.video.frames import deinterlaced, shown_frames
from wdsgen.codecs.video.pairing import Pairing
from wdsgen.codecs.video.pixels import Fitter, Turn, turn_of
from wdsgen.codecs.video.sound import CHANNELS, decode_sound
from wdsgen.exporting.spool import Spool
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import LargeBytes

_CLOCK = 360_000
"""Ticks a second. A frame of every usual rate lasts a whole number of them."""
_SAME_TIME = 1e-4
_COLOUR_TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")


def clip_file(video: Video) -> LargeBytes:
    """An MP4 with the span's frames, and with its sound as a Loader gives it."""
    sound = _sound_of(video)
    with opened_file(video.file) as file:
        timed = ((frame.time, frame) for frame in _frames_of(file, video))
        return _encoded(_as_shown(timed, file, video), video, sound)


def control_file(control: Video, pairing: Pairing, target: Video) -> LargeBytes:
    """An MP4 with the control's frame for each frame of its target's span."""
    with opened_file(target.file) as file:
        times = [frame.time for frame in _frames_of(file, target)]
    with opened_file(control.file) as file:
        frames = _on_screen(_frames_of(file, control), pairing.moments(times))
        return _encoded(_as_shown(zip(times, frames, strict=True), file, control), target, None)


def _frames_of(file: VideoFile, video: Video) -> Iterator[Any]:
    start, back = video.facts.first_time, 0.0
    while True:
        place = start - back if start - back > 0 else None
        packets = file.packets(place)
        frames = deinterlaced(shown_frames(file.stream, packets))
        first = list(islice(frames, 1))
        if place is None or (first and first[0].time <= start + _SAME_TIME):
            break
        back = 2 * back + 0.5  # seeking can land on a key frame that is shown later
    own = (frame for frame in chain(first, frames) if frame.time > start - _SAME_TIME)
    for _ in range(video.facts.frames):
        if (frame := next(own, None)) is None:
            raise WdsgenError("its film ends before its span does. Check the set with `wdsgen verify`")
        yield frame


def _on_screen(frames: Iterator[Any], moments: Iterable[float]) -> Iterator[Any]:
    shown, following = next(frames), next(frames, None)
    for moment in moments:
        while following is not None and following.time <= moment:
            shown, following = following, next(frames, None)
        yield shown


def _as_shown(
    timed: Iterable[tuple[float, Any]], file: VideoFile, video: Video
) -> Iterator[tuple[float, Any]]:
    """Ordinary frames stay as they are. Others become upright SDR in RGB, since trainers ignore such tags."""
    import av

    fit, is_ordinary = None, None
    for time, frame in timed:
        if is_ordinary is None:
            is_ordinary = (
                frame.format.name in ("yuv420p", "yuvj420p")
                and (frame.width, frame.height) == video.facts.size
                and not (frame.width % 2 or frame.height % 2 or light_of(frame))
                and turn_of(frame) == Turn()
            )
        if is_ordinary:
            yield time, frame
        else:
            fit = fit or Fitter(file, video.facts.size, View(), exact=False)
            yield time, av.VideoFrame.from_ndarray(np.stack(fit(frame), axis=-1), "rgb24")


def _sound_of(video: Video) -> Any:
    """One frame with all of the span's sound, or None if the film is silent."""
    import av

    facts = video.facts
    with opened_clip(video, facts.frames, None, View(), with_sound=True) as (file, window):
        if file.sound is None or not (rate := file.sound.sample_rate):
            return None
        samples = np.empty((CHANNELS, max(round(facts.duration * rate), 1)), np.float32)
        decode_sound(file.sound, window.sound, facts.first_time, rate, samples)
    frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
    frame.sample_rate, frame.pts = rate, 0
    return frame


def _encoded(timed: Iterator[tuple[float, Any]], video: Video, sound: Any) -> LargeBytes:
    """`video` gives the rate, and the times at which the file starts and ends."""
    import av

    facts, spool, first = video.facts, Spool(), next(timed)
    codec = "libx264rgb" if first[1].format.is_rgb else "libx264"
    if codec not in av.codecs_available:
        raise WdsgenError(f"this PyAV has no {codec} to write a clip with. Install it with `pip install av`")
    with av.open(spool.file, "w", "mp4", container_options={"fflags": "+bitexact"}) as output:
        rate = Fraction(facts.fps).limit_denominator(1001)
        stream: Any = output.add_stream(codec, rate, {"qp": "0", "preset": "veryfast"})
        stream.width, stream.height, stream.pix_fmt = first[1].width, first[1].height, first[1].format.name
        stream.time_base = stream.codec_context.time_base = unit = Fraction(1, _CLOCK)
        stream.codec_context.thread_count = 4  # the bytes depend on it
        if codec == "libx264":
            for tag in _COLOUR_TAGS:
                setattr(stream.codec_context, tag, getattr(first[1], tag))
        track: Any = output.add_stream("alac", sound.sample_rate, layout="stereo") if sound else None
        end, last = round(facts.duration * _CLOCK), 0

        def write(packets: Iterable[Any]) -> None:
            for packet in packets:  # only the last packet's duration counts
                packet.duration = max(end - last if packet.pts == last else round(_CLOCK / facts.fps), 1)
                output.mux(packet)

        if track:
            output.mux([*track.encode(sound), *track.encode(None)])
        for time, frame in chain([first], timed):
            last = round((time - facts.first_time) * _CLOCK)
            frame.pts, frame.time_base, frame.pict_type = last, unit, 0
            write(stream.encode(frame))
        write(stream.encode(None))
    return spool.content()
