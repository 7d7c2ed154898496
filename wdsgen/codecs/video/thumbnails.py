"""A few thousand pixels of a decoded frame, which stand for it when frames are compared."""

from typing import Any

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
        if not name.startswith("yuv") or "p" not in name or name.endswith("be"):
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
        # With the default mode, numpy would copy the result once more.
        if self._levels:
            for plane, places, levels, out in zip(
                planes, self._places, self._levels, (y, u, v), strict=False
            ):
                levels.take(np.frombuffer(plane, self._type).take(places), out=out, mode="clip")
        else:
            for plane, places, out in zip(planes, self._places, (y, u, v), strict=False):
                np.frombuffer(plane, self._type).take(places, out=out, mode="clip")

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


def halved(pictures: np.ndarray) -> np.ndarray:
    """The sums of each 2×2 values of pictures [T,H,W], as int16 [T,H/2,W/2]."""
    rows = np.add(pictures[:, ::2], pictures[:, 1::2], dtype=np.int16)
    return rows[:, :, ::2] + rows[:, :, 1::2]
