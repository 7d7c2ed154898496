"""Finding a video's shots, its black and frozen stretches and its motion, while it is decoded."""

from array import array
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.video.cuts import REACH, find_cuts
from wdsgen.codecs.video.dissolves import DissolveFinder
from wdsgen.codecs.video.thumbnails import BLACK, CELLS, COLUMNS, ROWS, WHITE, Pictures, Sampler, difference

_BATCH = 256
_FROZEN_SECONDS = 1.0
_NOISE = 16
"""The most levels by which compression changes one point of a still picture, between key frames."""
_SURELY_MOVED = 3
"""A mean change of the cells, in levels, that no codec's noise reaches."""


class Shots(NamedTuple):
    """Ranges of frame numbers, of which no two overlap. Only the frames of a dissolve are in none."""

    usable: list[range]
    """In order. No range crosses a cut, or has a black or frozen stretch."""
    black: list[range]
    frozen: list[range]
    motion: np.ndarray
    """For each frame, its change from the frame before, as float32. It is 0 at the first frame and at cuts.

    The unit is percent of the range from black to white, per second: the mean change of brightness in a grid
    of 16×12 cells. A still scene has under 3, a talking head or a slow pan 5 to 25, and action 40 or more.
    """


class ShotFinder:
    """Is shown each frame of one video in order, and keeps a few bytes for each."""

    def __init__(self) -> None:
        self._sample = Sampler()
        size = _BATCH + 2 * REACH + 1
        self._points = np.empty((size, ROWS, COLUMNS), np.uint8)
        self._colour = np.empty((size, 2, *CELLS), np.uint8)
        self._slots = [
            (y.ravel(), u.ravel(), v.ravel()) for y, (u, v) in zip(self._points, self._colour, strict=True)
        ]
        self._is_key = np.zeros(size, bool)
        # Of the frames that are held, the first few are judged already, and stay as neighbours.
        self._held = self._judged = 0
        self._movement = _Movement()
        self._dissolves = DissolveFinder()
        self._change = array("f")
        self._is_cut, self._is_black, self._has_moved = bytearray(), bytearray(), bytearray()

    def watch(self, frame: Any) -> None:
        """Take the next frame, as PyAV decodes it."""
        self._sample(frame, *self._slots[self._held])
        self._is_key[self._held] = frame.key_frame
        self._held += 1
        if self._held == len(self._slots):
            self._judge(self._held - REACH)
            self._held, self._judged = 2 * REACH + 1, REACH + 1
            for values in (self._points, self._colour, self._is_key):
                values[: self._held] = values[-self._held :]

    def finish(self, times: np.ndarray) -> Shots:
        """`times` has the time in seconds of each frame that was watched."""
        if not self._held:
            return Shots([], [], [], np.zeros(0, np.float32))
        self._judge(self._held)
        is_cut, is_black, has_moved = (
            np.frombuffer(flags, bool) for flags in (self._is_cut, self._is_black, self._has_moved)
        )
        step = float(np.median(np.diff(times))) if len(times) > 1 else 0
        edges = np.append(times, times[-1] + step)

        starts = is_cut | _differs(is_black)
        bounds = _bounds(starts | has_moved)
        # At a very low frame rate, a frame that is shown for a second is no freeze.
        is_long = np.diff(edges[bounds]) >= max(_FROZEN_SECONDS, 3 * step) - step / 2
        is_frozen = np.repeat(is_long & (step > 0), np.diff(bounds)) & ~is_black
        is_usable = ~is_black & ~is_frozen
        for dissolve in self._dissolves.found:
            is_usable[dissolve.start : dissolve.stop] = False
        bounds = _bounds(starts | _differs(is_usable)).tolist()
        usable = [range(start, stop) for start, stop in pairwise(bounds) if is_usable[start]]

        motion = np.array(self._change, np.float32) * (100 / (WHITE - BLACK))
        motion[1:] /= np.maximum(np.diff(times), max(step / 2, 1e-3))
        motion[starts] = 0
        return Shots(usable, _stretches(is_black), _stretches(is_frozen), motion)

    def _judge(self, stop: int) -> None:
        """Record what is known of the frames that are held, from the first new one up to `stop`."""
        pictures = Pictures.of(self._points[: self._held], self._colour[: self._held])
        new, cells = slice(self._judged, stop), pictures.cells
        change = np.zeros((self._held, 3), np.float32)
        change[1:] = difference(cells[1:], cells[:-1])
        is_cut = np.zeros(self._held, bool)
        is_cut[find_cuts(pictures, change.sum(1), range(self._judged, stop))] = True
        self._dissolves.add(cells[new, 0])
        self._is_cut += is_cut[new].tobytes()
        self._change.frombytes(change[new, 0].tobytes())
        self._is_black += _are_black(cells[new]).tobytes()
        self._has_moved += self._movement.find(self._points, self._is_key, change.sum(1), new).tobytes()


class _Movement:
    """Compares each frame with the last one in which something moved, so that a slow drift adds up."""

    def __init__(self) -> None:
        self._hold(np.zeros((ROWS, COLUMNS), np.uint8))

    def find(self, points: np.ndarray, is_key: np.ndarray, change: np.ndarray, new: slice) -> np.ndarray:
        """Whether something moved in each of the new frames."""
        points, is_key = points[: new.stop], is_key[: new.stop]
        # A key frame has fresh errors of compression, unless key frames are all there is.
        is_fresh = is_key & (np.convolve(is_key, np.ones(REACH + 1))[: len(is_key)] == 1)
        has_moved = change[: new.stop] > _SURELY_MOVED
        has_moved[0] = True
        # Most frames are settled here, all at once.
        has_moved[1:] |= (_largest_changes(points) > _NOISE) & ~is_fresh[1:]
        for frame in (new.start + np.flatnonzero(~has_moved[new])).tolist():
            if has_moved[frame - 1]:
                self._hold(points[frame - 1])
            if is_fresh[frame]:
                self._hold(points[frame])
            else:
                has_moved[frame] = np.abs(points[frame] - self._still).max() > self._noise
        if has_moved[-1]:
            self._hold(points[-1])
        return has_moved[new]

    def _hold(self, points: np.ndarray) -> None:
        self._still = points.astype(np.int16)
        # The errors of compression are smaller in a dark or pale picture, and so are its changes.
        self._noise = min(4 + (int(points.max()) - int(points.min())) // 12, _NOISE)


def _largest_changes(points: np.ndarray) -> np.ndarray:
    """For each frame after the first, the most by which one point differs from the frame before."""
    largest = np.empty(len(points) - 1, np.uint8)
    # Larger temporary arrays would come fresh from the system each time, which costs more than the work.
    for start in range(0, len(largest), 32):
        some = points[start : start + 33]
        change = np.maximum(some[1:], some[:-1])
        change -= np.minimum(some[1:], some[:-1])
        largest[start : start + 32] = change.max((1, 2))
    return largest


def _are_black(cells: np.ndarray) -> np.ndarray:
    """Whether nothing can be seen in each frame. Black from a tape or a camera is a little above 0."""
    brightest, darkest = cells[:, 0].max((1, 2)), cells[:, 0].min((1, 2))
    is_dark = (brightest < 6) | ((brightest < 18) & (brightest - darkest < 4))
    is_dark[is_dark] = np.abs(cells[is_dark, 1:]).mean((1, 2, 3)) < 5
    return is_dark


def _differs(flags: np.ndarray) -> np.ndarray:
    """Whether each flag differs from the one before. The first one does."""
    return np.append(True, flags[1:] != flags[:-1])


def _bounds(starts: np.ndarray) -> np.ndarray:
    """The frames at which a stretch starts, and the end of the last."""
    return np.flatnonzero(np.append(starts, True))


def _stretches(flags: np.ndarray) -> list[range]:
    bounds = _bounds(_differs(flags)).tolist()
    return [range(a, b) for a, b in pairwise(bounds) if flags[a]]
