"""A few thousand pixels of a decoded frame, which stand for it when frames are compared."""

from typing import Any, NamedTuple, Self

import numpy as np

ROWS, COLUMNS = 48, 64
"""The grid on which brightness is sampled. Colour is sampled once in each cell of 4×4 points."""
CELLS = (ROWS // 4, COLUMNS // 4)
BLACK, WHITE, NO_COLOUR = 16, 235, 128
_FULL_RANGE = 2


class Sampler:
    """Reads the same places of every frame as 8-bit YUV of limited range, whatever its size and format."""

    def __init__(self) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformat = VideoReformatter().reformat
        self._layout: tuple[Any, ...] = ()
        self._places: list[np.ndarray] = []
        self._levels: list[np.ndarray] = []

    def __call__(self, frame: Any, y: np.ndarray, u: np.ndarray, v: np.ndarray) -> None:
        """Fill three flat uint8 arrays."""
        name = frame.format.name
        if not name.startswith("yuv") or "p" not in name or name.endswith(("be", "msble")):
            frame = self._reformat(
                frame, COLUMNS, ROWS, "yuv444p", interpolation="POINT", dst_color_range=1, threads=1
            )
        planes = frame.planes
        layout = (
            name,
            frame.width,
            frame.height,
            frame.color_range,
            planes[0].line_size,
            planes[1].line_size,
        )
        if layout != self._layout:
            self._layout = layout
            self._prepare(frame)
        if self._levels:
            for plane, places, levels, out in zip(
                planes, self._places, self._levels, (y, u, v), strict=False
            ):
                levels.take(np.frombuffer(plane, self._type).take(places), out=out, mode="clip")
        else:
            # This is most of the cost for a small frame. In the default mode, numpy would copy once more.
            np.frombuffer(planes[0], self._type).take(self._places[0], None, y, "wrap")
            np.frombuffer(planes[1], self._type).take(self._places[1], None, u, "wrap")
            np.frombuffer(planes[2], self._type).take(self._places[2], None, v, "wrap")

    def _prepare(self, frame: Any) -> None:
        bits = frame.format.components[0].bits
        self._type = np.dtype("<u2" if bits > 8 else "u1")
        self._places = []
        for plane, (rows, columns) in zip(frame.planes, ((ROWS, COLUMNS), CELLS, CELLS), strict=False):
            down, across = _spread(rows, plane.height), _spread(columns, plane.width)
            self._places.append((down[:, None] * (plane.line_size // self._type.itemsize) + across).ravel())
        is_full = frame.color_range == _FULL_RANGE or frame.format.name.startswith("yuvj")
        luma = chroma = np.arange(1 << bits) / (1 << bits - 8)
        if is_full:
            luma, chroma = BLACK + luma * 219 / 255, NO_COLOUR + (chroma - NO_COLOUR) * 224 / 255
        self._levels = []
        if is_full or bits > 8:
            self._levels = [levels.round().clip(0, 255).astype(np.uint8) for levels in (luma, chroma, chroma)]


def _spread(count: int, length: int) -> np.ndarray:
    """The middles of so many equal parts."""
    return (2 * np.arange(count) + 1) * length // (2 * count)


class Pictures(NamedTuple):
    """Consecutive frames, in levels of 8-bit video."""

    points: np.ndarray
    """Brightness, uint8 [T,48,64]."""
    cells: np.ndarray
    """Mean brightness and the two colour differences, all 0 for black, float32 [T,3,12,16]."""

    @classmethod
    def of(cls, points: np.ndarray, colour: np.ndarray) -> Self:
        cells = np.empty((len(points), 3, *CELLS), np.float32)
        cells[:, 0], cells[:, 1:] = shrunk(points, 4), colour
        cells -= np.array([BLACK, NO_COLOUR, NO_COLOUR], np.float32)[:, None, None]
        return cls(points, cells)


def shrunk(points: np.ndarray, factor: int) -> np.ndarray:
    """The means of squares in pictures [T,H,W], as float32. Adding slices is far quicker than `mean`."""
    rows = points[:, ::factor].astype(np.uint16)
    for row in range(1, factor):
        rows += points[:, row::factor]
    flat = rows.reshape(-1)
    sums = sum((flat[column::factor] for column in range(1, factor)), flat[::factor])
    return (sums * np.float32(1 / factor**2)).reshape(len(rows), rows.shape[1], rows.shape[2] // factor)


def difference(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The mean absolute difference of pairs of pictures [...,H,W]."""
    change = after - before
    return np.einsum("...ij->...", np.abs(change, out=change)) / (change.shape[-2] * change.shape[-1])


def likeness(before: np.ndarray, after: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The correlation of pairs of pictures [N,H,W] within a mask, which exposure does not change.

    Two flat pictures are alike, and a flat picture is like no other.
    """
    weights = mask.astype(np.float32)
    count = np.maximum(weights.sum((1, 2)), 1)

    def mean(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return np.einsum("nij,nij->n", first, second) / count

    before, after = ((one - mean(one, weights)[:, None, None]) * weights for one in (before, after))
    return (mean(before, after) + 1) / np.sqrt((mean(before, before) + 1) * (mean(after, after) + 1))


def inside_bars(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """For pairs of pictures [N,H,W], a mask without the bars that both have, and without the bars' edges."""
    has_changed = np.abs(after - before) > 2

    def inner(lines: np.ndarray) -> np.ndarray:
        kept = lines.copy()
        kept[:, 1:] &= lines[:, :-1]
        kept[:, :-1] &= lines[:, 1:]
        return kept

    return inner(has_changed.any(2))[:, :, None] & inner(has_changed.any(1))[:, None]


def contrast(points: np.ndarray) -> np.ndarray:
    """The range of brightness within each cell of pictures [T,48,64], as uint8 [T,12,16]."""
    by_cell = points.reshape(-1, CELLS[0], 4, CELLS[1], 4).transpose(2, 4, 0, 1, 3).reshape(16, -1, *CELLS)
    return by_cell.max(0) - by_cell.min(0)
