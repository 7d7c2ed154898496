"""Which clips an earlier release read wrongly, so that the latents that it made of them can be made again.

That release took the frame on screen by the decoder's timestamps, from the file's first video stream, and had
FFmpeg turn it into RGB by its tags alone.
"""

from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from wdsgen.codecs.image.crops import View
from wdsgen.codecs.video import timing
from wdsgen.codecs.video.clips import opened_clip
from wdsgen.codecs.video.colour import is_hd, light_of, matrix_of
from wdsgen.codecs.video.container import VideoFile, opened_file
from wdsgen.codecs.video.facts import ROUNDING, Video
from wdsgen.codecs.video.frames import shown_frames, stamp_of
from wdsgen.codecs.video.pixels import Fitter, has_alpha, is_edge_skipped, skips_edge, turn_of

_LEVELS = 3
"""Pixels that differ by no more than this differ by rounding."""
_BT601 = (5, 6)


def was_misread(video: Video, frames: int, fps: float | None) -> bool:
    """Whether the release's pixels for the clip at the video's start differed by more than rounding.

    For an ordinary video this decodes one frame.
    """
    with opened_file(video.file) as file:
        if any(file.margins) or file.stream is not _first_stream(file):
            return True
        step = 1 / (fps or video.facts.fps)
        stamps = _stamps(file, video.facts.first_time + frames * step)
        if stamps is None:
            return True
        times = np.unique(stamps) * float(file.stream.time_base)
        times = times[times >= video.facts.first_time - ROUNDING]
        first = next(shown_frames(file.stream, file.packets(None)), None)
        if first is None or first.interlaced_frame:
            return True
        if skips_edge(first) and round(first.width * (file.stream.sample_aspect_ratio or 1)) == first.width:
            return True
        if file.stream.codec_context.reorder_depth and _is_scrambled(file, stamps):
            return True
        is_doubtful = (
            has_alpha(first) or light_of(first) or matrix_of(first) not in (first.colorspace, *_BT601)
        )
    with opened_clip(video, frames, fps, View()) as (file, window):
        if np.abs(window.moments - times[timing.by_the_clock(times, frames, step)]).max() > ROUNDING:
            return True
        # A grey picture has the same pixels by any matrix, and alpha is often opaque.
        return bool(is_doubtful) and _has_other_colours(file, video, window.frames)


def _first_stream(file: VideoFile) -> Any:
    streams = file.container.streams.video
    return next(one for one in streams if not one.disposition & type(one.disposition).attached_pic)


def _stamps(file: VideoFile, until: float) -> list[int] | None:
    """The packets' stamps in the order of the file, to a little after `until`. None if there are none."""
    stamps = []
    for packet in file.packets(None):
        if (stamp := stamp_of(packet)) is not None:
            stamps.append(stamp)
            if len(stamps) > 16 and packet.dts is not None and packet.dts * packet.time_base > until + 0.5:
                break
    return stamps or None


def _is_scrambled(file: VideoFile, stamps: list[int]) -> bool:
    """Whether the decoder gives frames whose stamps go back. Packets with true stamps go back instead."""
    if stamps != sorted(stamps):
        return False
    last = -np.inf
    for frame in chain.from_iterable(packet.decode() for packet in file.packets(None)):
        if frame.pts is None or frame.pts < last:
            return True
        if (last := frame.pts) >= stamps[-1]:
            break
    return False


def _has_other_colours(file: VideoFile, video: Video, frames: Any) -> bool:
    fit = Fitter(file, video.facts.size, View(), exact=True)
    for frame in frames:
        turn = turn_of(frame)
        width, height = video.facts.size[::-1] if turn.swaps else video.facts.size
        then = frame.reformat(width, height, "gbrp", interpolation="BICUBIC", threads=1).to_ndarray()
        then = (then.swapaxes(0, 1) if turn.swaps else then)[:: turn.rows, :: turn.columns]
        if np.abs(np.stack(fit(frame), -1).astype(np.int16) - then).max() > _LEVELS:
            return True
    return False


def may_be_misread(
    width: Any,
    height: Any,
    frames: Any,
    file_fps: Any,
    duration: Any,
    clip_frames: Any,
    clip_fps: float | None,
) -> np.ndarray:
    """From the index's columns alone, which rows the release read wrongly or is likely to have.

    Those are the videos of HD size, those of a width whose edge was lost, and those whose steps were uneven.
    The index does not tell of tags, rotation, alpha or a variable rate. A picture has no `file_fps`.

    Args:
        clip_frames: The length of each row's clip.
    """
    columns = (
        np.asarray(column, float) for column in (width, height, frames, file_fps, duration, clip_frames)
    )
    width, height, frames, file_fps, duration, clip_frames = np.broadcast_arrays(*columns)
    is_video = (file_fps > 0) & (duration > 0) & (frames > 0)
    is_wrong = is_hd(width, height) | (is_edge_skipped(width) & (height % 2 == 0))
    is_wrong = np.array(is_wrong & is_video)
    if clip_fps:
        is_open = is_video & ~is_wrong & (clip_frames > 1)
        was_uneven = cache(lambda rate, count: _was_uneven(rate, int(count), clip_fps))
        is_wrong[is_open] = list(map(was_uneven, file_fps[is_open].tolist(), clip_frames[is_open].tolist()))
    return is_wrong


def _was_uneven(rate: float, count: int, fps: float) -> bool:
    """Whether the clock chose other frames than even steps do, in a video of a steady rate."""
    times = np.arange(int(timing.reach(count, 1 / fps, rate) * rate) + 2) / rate
    chosen = timing.choose(times, 0, count, 1 / fps, rate).frames
    return not np.array_equal(chosen, timing.by_the_clock(times, count, 1 / fps))
