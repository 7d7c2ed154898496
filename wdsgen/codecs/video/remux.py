"""Copying a video into a container in which a clip can be found quickly, without re-encoding its pictures."""

import io
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from fractions import Fraction
from functools import partial
from typing import IO, Any

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tags import matroska
from wdsgen.codecs.video.container import opened
from wdsgen.codecs.video.retiming import Timing, filter_for, packets_of, timing_of
from wdsgen.codecs.video.signatures import lacks_its_end, stored_suffix
from wdsgen.codecs.video.track_copy import SoundCopy, add_stream_like, sounds_beside
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.large import AnyBytes, temporary_file

REMUXED = "videos copied into a seekable container"
"""What a summary counts."""

_DEMUXERS = (
    "mov,matroska,avi,mpeg,mpegts,asf,flv,live_flv,ogg,mxf,dv,ivf,yuv4mpegpipe,h264,hevc,m4v,mpegvideo"
)
"""None of these opens another file or a URL, as playlists, concat scripts and image sequences do."""
_OPTIONS = {"format_whitelist": _DEMUXERS}
_PATIENT = _OPTIONS | {"analyzeduration": "30000000", "probesize": "64000000"}
"""For a recording whose first key frame comes late."""
_SHORT = 2 << 20
"""A Matroska file of up to this many bytes is searched quickly without an index."""
_CLOCK = 360_000
"""Ticks a second. A frame of every usual rate lasts a whole number of them."""


def playable(data: AnyBytes, limits: Limits, notes: list[str]) -> AnyBytes:
    """The video as an MP4, MOV or Matroska file that can be seeked: the same object if it is one already.

    A copy has only the pictures and the sound, and is noted in `notes`. It is `bytes` if `data` is.
    """
    is_matroska = data[:4] == matroska.START
    if data[4:8] == b"ftyp" or (is_matroska and (len(data) <= _SHORT or not matroska.lacks_cues(data))):
        return data
    with opened(data, _OPTIONS) as stream:
        demuxer, has_size = stream.container.format.name, stream.codec_context.width > 0
    if demuxer.startswith("mov"):
        return data
    if lacks_its_end(data, demuxer):
        raise WdsgenError(f"the video is cut: its container goes on after the file's {len(data):,} bytes")
    source = partial(opened, data, _OPTIONS if has_size else _PATIENT)
    with source() as stream:
        limits.check_pixels(stream.codec_context.width, stream.codec_context.height, "video")
        aspect, codec = stream.sample_aspect_ratio or Fraction(1), stream.codec_context.name
        has_own_aspect = aspect == (stream.codec_context.sample_aspect_ratio or 1)
        timing = timing_of(stream)
        _check_length(stream, timing)
        if (
            is_matroska
            and np.nanmax(timing.shown) + 1.75 * timing.step < (stream.container.duration or 0) / 1e6
        ):
            return data  # it may be cut, which a copy would hide
    if is_matroska:
        muxers = ["webm" if stored_suffix(data) == "webm" else "matroska", "matroska"]
    elif has_own_aspect and (codec in _codecs_of("matroska") or not _is_reordered(timing)):
        muxers = ["matroska", "mov"]
    else:
        # PyAV cannot give Matroska an aspect ratio, and Matroska has showing times only for its own codecs.
        muxers = ["mov", "matroska"]
    for muxer in muxers:
        copy = _written(partial(_write, source, timing, muxer), in_memory=isinstance(data, bytes))
        if copy is not None and _starts_alike(copy, timing.first, aspect):
            notes.append(REMUXED)
            return copy
    if is_matroska:
        return data
    raise WdsgenError(
        f"the video's codec, {codec}, cannot be copied from {demuxer} into Matroska or MOV; "
        "re-encode it with `ffmpeg -i IN OUT.mp4`"
    )


def _codecs_of(muxer: str) -> set[str]:
    import av

    with av.open(io.BytesIO(), "w", muxer) as output:
        return output.supported_codecs


def _is_reordered(timing: Timing) -> bool:
    return bool((timing.decoded < timing.shown).any())


def _check_length(stream: Any, timing: Timing) -> None:
    """An MXF file's header says how long its video is."""
    if stream.container.format.name == "mxf" and stream.duration:
        stated = float(stream.duration * stream.time_base)
        if len(timing.shown) * timing.step < stated - timing.step / 2:
            raise WdsgenError(
                f"the video is cut: it ends after {len(timing.shown):,} frames, short of {stated:.2f} s"
            )


def _written(write: Callable[[IO[bytes]], bool], in_memory: bool) -> AnyBytes | None:
    """What `write` puts in a file, or None if it returns False."""
    if in_memory:
        memory = io.BytesIO()
        return memory.getvalue() if write(memory) else None
    handle, path = tempfile.mkstemp(prefix="wdsgen-")
    copy = None
    try:
        with open(handle, "wb") as file:
            is_written = write(file)
        copy = temporary_file(path) if is_written else None
    finally:
        if copy is None:
            os.remove(path)
    return copy


def _write(
    source: Callable[[], AbstractContextManager[Any]], timing: Timing, muxer: str, file: IO[bytes]
) -> bool:
    """Returns False if the container cannot hold the video."""
    import av

    # "unofficial" lets a codec keep the tag that it had in the other container.
    options = {"fflags": "+bitexact", "avoid_negative_ts": "disabled", "strict": "unofficial"}
    with source() as stream:
        try:
            with av.open(file, "w", muxer, container_options=options) as output:
                for packet in _copied(stream, timing, output):
                    output.mux(packet)
        except (av.FFmpegError, ValueError):
            return False
    return True


def _copied(stream: Any, timing: Timing, output: Any) -> Iterator[Any]:
    """Add the streams to `output`, and give their packets with times that start from 0."""
    video, tracks = _video_like(stream, timing, output), sounds_beside(stream)
    starts = [float(one.start_time * one.time_base) for one in tracks if one.start_time is not None]
    origin = min([float(np.nanmin(timing.shown)), *starts])
    offsets = [offset - origin for offset in timing.offsets]
    sounds = {track.index: SoundCopy(track, output, offsets) for track in tracks}
    number, earlier = -1, -np.inf
    for packet in packets_of(stream, *tracks):
        if packet.stream_index in sounds:
            yield from sounds[packet.stream_index].packets(packet)
            continue
        number += 1
        if np.isnan(timing.shown[number]):
            continue
        earlier = max(round((timing.decoded[number] - origin) * _CLOCK), earlier + 1)
        packet.stream, packet.time_base, packet.dts = video, Fraction(1, _CLOCK), earlier
        packet.pts = max(round((timing.shown[number] - origin) * _CLOCK), earlier)
        packet.duration, packet.is_keyframe = round(timing.step * _CLOCK), timing.is_key[number]
        yield packet
    for sound in sounds.values():
        yield from sound.last_packets()


def _video_like(stream: Any, timing: Timing, output: Any) -> Any:
    video = add_stream_like(output, stream, filter_for(stream))
    video.time_base = Fraction(1, _CLOCK)
    video.codec_context.framerate = Fraction(1 / timing.step).limit_denominator(1001)
    video.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio or Fraction(0)
    # Matroska says by this tag that the packets carry transparency.
    video.metadata.update(
        {key: value for key, value in stream.metadata.items() if key.lower() == "alpha_mode"}
    )
    return video


def _starts_alike(copy: AnyBytes, first: Any, aspect: Fraction) -> bool:
    """A container can take a codec and yet lose what decoding needs, such as a palette or the row order."""
    with suppress(WdsgenError), opened(copy) as stream:
        frame = next(stream.container.decode(stream), None)
        if frame is not None and abs((stream.sample_aspect_ratio or 1) / aspect - 1) < 0.002:
            return np.array_equal(frame.to_ndarray(format="rgb24"), first.to_ndarray(format="rgb24"))
    return False
