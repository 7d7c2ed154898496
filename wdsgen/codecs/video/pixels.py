"""From a decoded frame to the RGB pixels that a player shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.runtime.arguments import Size


class Turn(NamedTuple):
    """How stored pixels are shown: rows and columns are swapped first, and then each is reversed."""

    swaps: bool = False
    rows: int = 1
    columns: int = 1


def turn_of(frame: Any) -> Turn:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Turn()
    # A stored point (x, y) is shown at (a·x + c·y, b·x + d·y).
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swaps = abs(b) > abs(a)
    down, across = (b, c) if swaps else (d, a)
    return Turn(swaps, -1 if down < 0 else 1, -1 if across < 0 else 1)


class Fitter:
    """Turns one video's frames upright, into RGB by their colour matrix, and crops them."""

    def __init__(self, shown: Size, target: Size, view: View, exact: bool) -> None:
        from av.video.reformatter import VideoReformatter

        self._reformat = VideoReformatter().reformat
        self._turn: Turn | None = None
        self._target, self._flip, self._exact = target, view.flip, exact
        self._box = left, top, right, bottom = crop_box(shown, target, view)
        self._whole = shown
        if not exact:
            # FFmpeg converts and scales a whole frame in one pass, and the crop is cut from that.
            across, down = target[0] / (right - left), target[1] / (bottom - top)
            self._whole = width, height = round(shown[0] * across), round(shown[1] * down)
            left, top = (
                min(round(left * across), width - target[0]),
                min(round(top * down), height - target[1]),
            )
            self._box = left, top, left + target[0], top + target[1]

    def __call__(self, frame: Any) -> list[np.ndarray]:
        """Red, green and blue, each uint8 [H,W]."""
        turn = self._turn = self._turn or turn_of(frame)
        width, height = self._whole[::-1] if turn.swaps else self._whole
        return [self._cropped(plane, turn) for plane in self._planes(frame, width, height)]

    def _planes(self, frame: Any, width: int, height: int) -> Sequence[np.ndarray]:
        # Where it need not scale, FFmpeg on x86 makes planar RGB 16 columns at a time, and can skip the rest.
        is_planar = width % 16 == 0 or (width, height) != (frame.width, frame.height)
        rgb = self._reformat(
            frame, width, height, "gbrp" if is_planar else "rgb24", interpolation="BICUBIC", threads=1
        )
        if not is_planar:
            return rgb.to_ndarray().transpose(2, 0, 1)
        green, blue, red = (np.frombuffer(plane, np.uint8).reshape(height, -1) for plane in rgb.planes)
        return red[:, :width], green[:, :width], blue[:, :width]

    def _cropped(self, plane: np.ndarray, turn: Turn) -> np.ndarray:
        left, top, right, bottom = self._box
        plane = (plane.T if turn.swaps else plane)[:: turn.rows, :: turn.columns][top:bottom, left:right]
        if self._exact:
            plane = np.asarray(Image.fromarray(plane).resize(self._target, Image.Resampling.BICUBIC))
        return plane[:, ::-1] if self._flip else plane
