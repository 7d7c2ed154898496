"""Finding a clip in a file: its frames and the packets of its sound, in one pass."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.video import timing
from wdsgen.codecs.video.container import VideoFile
from wdsgen.codecs.video.facts import ROUNDING, VideoFacts
from wdsgen.codecs.video.frames import deinterlaced, shown_frames, stamp_of
from wdsgen.codecs.video.sound import RUN_UP
from wdsgen.codecs.video.structure import is_matroska
from wdsgen.runtime.errors import WdsgenError

_SAME_TIME = 1e-4
_MOST_APART = 10
"""In seconds. Muxers write sound at most this far from the pictures that it goes with."""
_MOST_HELD = 32 << 20
"""The bytes of packets that wait while the frames are chosen. If a clip has more, they are read again."""


class Window(NamedTuple):
    """The part of a file that a clip is."""

    moments: np.ndarray
    """When each frame of the clip appears in the file, in seconds."""
    step: float
    """How many of the file's seconds pass from one frame of the clip to the next."""
    frames: Iterator[Any]
    """The frame for each moment, decoded as it is asked for. A repeated frame is the same object."""
    sound: list[Any]
    """The sound track's packets, from a little before the clip to a little after it."""


def window_of(
    file: VideoFile,
    facts: VideoFacts,
    start: float,
    count: int,
    step: float,
    with_sound: bool = False,
    *,
    at: Sequence[float] = (),
) -> Window:
    """The clip that begins with the frame that is on screen at `start`, within the frames of `facts`.

    Args:
        at: Take the frames that are on screen at these times, and not those at even steps.
    """
    with_sound = with_sound and file.sound is not None
    end = facts.first_time + facts.duration - min(ROUNDING, 0.25 / facts.fps)
    reach = timing.reach(count, step, facts.fps)
    sound_until = start + reach + 2 * step if with_sound else None
    beginning = float((file.stream.start_time or 0) * file.stream.time_base)
    back = RUN_UP if with_sound else 0.0
    if count > 1 and start + reach > end and start > facts.first_time:
        back += 2 * step + 3 / facts.fps + timing.NEAR * reach  # even steps may have to begin earlier
    earliest, may_skip, awaits_sound = start - back, True, with_sound and is_matroska(file.stream)
    while True:
        place = None if start - back <= beginning and (back or not file.is_used) else start - back
        read = _Packets(file, place, min(start + reach, end), sound_until)
        if place is not None and awaits_sound and not read.has_sound_at(start - RUN_UP / 2):
            back, awaits_sound = back + _MOST_APART, False
            continue
        back = 2 * back + 0.25
        # Seeking goes by the time of decoding, so it can land on a key frame that is shown later.
        if place is not None and not np.any(read.times <= earliest + ROUNDING):
            continue
        times = read.times[(read.times > facts.first_time - _SAME_TIME) & (read.times < end)]
        times = times if len(times) else np.array([start])
        if at:
            choice = timing.Choice(np.maximum(np.searchsorted(times, at, "right") - 1, 0), step)
        else:
            choice = timing.choose(times, start, count, step, facts.fps)
        moments = times[choice.frames]
        frames = deinterlaced(shown_frames(file.stream, read.pictures(moments[0] if may_skip else None)))
        first, is_last_try = next(frames, None), place is None and not may_skip
        # The frames that follow a key frame in the file can need some that came before it.
        if first is not None and (first.time <= moments[0] + _SAME_TIME or is_last_try):
            return Window(moments, choice.step, _at(moments, first, frames), read.sound)
        if is_last_try:
            raise WdsgenError("the video has no frames")
        may_skip = False


class _Packets:
    """Reads on from `place` until the pictures have passed `until`, and the sound `sound_until`.

    Attributes:
        times: When the frames in these packets are shown, in seconds and in order.
    """

    def __init__(self, file: VideoFile, place: float | None, until: float, sound_until: float | None) -> None:
        self._file, self._place = file, place
        self._rest = file.packets(place, sound_until is not None)
        self._held: list[Any] = []
        self._size = 0
        self.sound: list[Any] = []
        stream, stamps, has_pictures = file.stream, [], False
        self._unit = unit = float(stream.time_base)
        # FFmpeg gives an MP4's streams within a second of each other, wherever they lie in the file.
        patience = _MOST_APART if is_matroska(stream) else 2
        for packet in self._rest:
            if packet.stream is stream:
                self._size += packet.size
                if self._size <= _MOST_HELD:
                    self._held.append(packet)
                if (stamp := stamp_of(packet)) is not None:
                    stamps.append(stamp)
                    time = -np.inf if packet.dts is None else packet.dts * unit
                    has_pictures = has_pictures or time > until
                    if sound_until is not None and time > sound_until + patience:
                        sound_until = None
            elif sound_until is not None and packet.size:
                self.sound.append(packet)
                if packet.pts is not None and packet.pts * packet.time_base > sound_until:
                    sound_until = None
            if has_pictures and sound_until is None:
                break
        self.times = np.unique(stamps) * unit

    def has_sound_at(self, time: float) -> bool:
        first = self.sound[0] if self.sound else None
        return first is not None and (first.pts is None or first.pts * first.time_base <= time)

    def pictures(self, since: float | None) -> Iterator[Any]:
        """The pictures' packets to the file's end, from the last key frame that is not after `since`."""
        stream, first = self._file.stream, 0
        if since is not None:
            for number, packet in enumerate(self._held):
                if packet.is_keyframe and (stamp := stamp_of(packet)) is not None:
                    first = number if stamp * self._unit <= since + _SAME_TIME else first
        if self._size > _MOST_HELD:
            self._held.clear()
            return islice(self._file.packets(self._place), first, None)
        return chain(self._held[first:], (packet for packet in self._rest if packet.stream is stream))


def _at(moments: np.ndarray, shown: Any, frames: Iterator[Any]) -> Iterator[Any]:
    """The frame that is on screen at each moment. No frame after the last moment's is decoded."""
    following = None
    for moment in moments.tolist():
        while shown.time < moment - _SAME_TIME:
            following = following or next(frames, None)
            if following is None or following.time > moment + _SAME_TIME:
                break
            shown, following = following, None
        yield shown
