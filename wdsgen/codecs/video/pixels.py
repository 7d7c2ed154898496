"""From a decoded frame to the RGB pixels that a player shows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from wdsgen.codecs.image.crops import View, crop_box
from wdsgen.codecs.video.colour import Light, light_of, matrix_of, to_sdr
from wdsgen.codecs.video.container import VideoFile
from wdsgen.runtime.arguments import Size

_QUICKLY_CONVERTED = ("yuv420p", "yuvj420p", "yuv422p", "yuvj422p", "yuva420p")
_BICUBIC, _PRECISE = 0x4, 0x42000
"""Flags of FFmpeg's scaler. The second asks for accurate rounding, and for chroma at every pixel."""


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


def shown_size(file: VideoFile, frame: Any, turn: Turn) -> Size:
    """The frame's width and height as a player shows it: cropped, with square pixels, and upright."""
    left, top, right, bottom = file.margins
    width, height = max(frame.width - left - right, 1), max(frame.height - top - bottom, 1)
    width = max(round(width * (file.stream.sample_aspect_ratio or 1)), 1)
    return (height, width) if turn.swaps else (width, height)


def has_alpha(frame: Any) -> bool:
    return frame.format.has_palette or any(part.is_alpha for part in frame.format.components)


def is_edge_skipped(width: Any) -> Any:
    """Whether FFmpeg on x86 skips the last columns when it makes planar RGB unscaled. Takes arrays too."""
    return (width - 1) % 16 < 8


def skips_edge(frame: Any) -> bool:
    """Whether FFmpeg skips this frame's last columns when it makes planar RGB unscaled."""
    return is_edge_skipped(frame.width) and frame.height % 2 == 0 and frame.format.name in _QUICKLY_CONVERTED


class Fitter:
    """Turns one video's frames upright and into the RGB of an SDR screen, and crops them to `target`.

    Args:
        shown: Stretch the frames to this size before they are cropped.
    """

    def __init__(
        self, file: VideoFile, target: Size, view: View, exact: bool, shown: Size | None = None
    ) -> None:
        from av.video.reformatter import VideoReformatter

        # Each is set up again whenever it is asked for something else, so each has one job.
        self._scaler, self._unscaled, self._alpha = (VideoReformatter() for _ in range(3))
        self._file, self._target, self._view, self._exact = file, target, view, exact
        self._shown = shown
        self._layout: tuple[Any, ...] = ()

    def __call__(self, frame: Any) -> list[np.ndarray]:
        """Red, green and blue, each uint8 [H,W]."""
        layout = frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_trc
        if layout != self._layout:
            self._prepare(frame)
            self._layout = layout
        tag, frame.colorspace = frame.colorspace, self._matrix
        planes = self._planes(frame)
        frame.colorspace = tag
        return [self._cropped(plane) for plane in planes]

    def _prepare(self, frame: Any) -> None:
        if not self._layout:  # a stream may state its rotation only once
            self._turn = turn_of(frame)
        self._matrix, self._has_alpha = matrix_of(frame), has_alpha(frame)
        self._light: Light | None = light_of(frame)
        shown, target = self._shown or shown_size(self._file, frame, self._turn), self._target
        self._box = left, top, right, bottom = crop_box(shown, target, self._view)
        width, height = shown
        if not self._exact:
            # FFmpeg converts and scales a whole frame in one pass, and the crop is cut from that.
            across, down = target[0] / (right - left), target[1] / (bottom - top)
            width, height = round(shown[0] * across), round(shown[1] * down)
            left, top = (
                min(round(left * across), width - target[0]),
                min(round(top * down), height - target[1]),
            )
            self._box = left, top, left + target[0], top + target[1]
        self._whole = (height, width) if self._turn.swaps else (width, height)

    def _planes(self, frame: Any) -> Sequence[np.ndarray]:
        """The whole visible picture, scaled, and not yet upright."""
        if not (self._has_alpha or any(self._file.margins)):
            return self._rgb(frame, self._whole, self._scaler)
        # What is transparent or hidden must go before scaling, or it would bleed into its neighbours.
        rgb = np.stack(self._rgb(frame, (frame.width, frame.height), self._unscaled))
        if self._has_alpha:
            rgba = self._alpha.reformat(frame, format="rgba", interpolation=_BICUBIC | _PRECISE, threads=1)
            alpha = rgba.to_ndarray()[..., 3]
            if alpha.min() < 255:
                rgb = (255 - ((255 - rgb) * alpha.astype(np.uint16) + 127) // 255).astype(np.uint8)
        left, top, right, bottom = self._file.margins
        rgb = rgb[:, top : max(frame.height - bottom, top + 1), left : max(frame.width - right, left + 1)]
        if rgb.shape[:0:-1] == self._whole:
            return list(rgb)
        visible = type(frame)(rgb.shape[2], rgb.shape[1], "gbrp")
        for plane, values in zip(_rgb_planes(visible, np.uint8), rgb, strict=True):
            plane[...] = values
        scaled = self._scaler.reformat(visible, *self._whole, interpolation=_BICUBIC, threads=1)
        return _rgb_planes(scaled, np.uint8)

    def _rgb(self, frame: Any, size: Size, scaler: Any) -> Sequence[np.ndarray]:
        if self._light:
            deep = scaler.reformat(frame, *size, "gbrp16le", interpolation=_BICUBIC | _PRECISE, threads=1)
            return list(to_sdr(np.stack(_rgb_planes(deep, np.uint16)), self._light))
        if size == (frame.width, frame.height) and skips_edge(frame):
            packed = scaler.reformat(frame, format="rgb24", interpolation=_BICUBIC, threads=1)
            return packed.to_ndarray().transpose(2, 0, 1)
        return _rgb_planes(scaler.reformat(frame, *size, "gbrp", interpolation=_BICUBIC, threads=1), np.uint8)

    def _cropped(self, plane: np.ndarray) -> np.ndarray:
        (left, top, right, bottom), turn = self._box, self._turn
        plane = (plane.T if turn.swaps else plane)[:: turn.rows, :: turn.columns][top:bottom, left:right]
        if self._exact:
            plane = np.asarray(Image.fromarray(plane).resize(self._target, Image.Resampling.BICUBIC))
        return plane[:, ::-1] if self._view.flip else plane


def _rgb_planes(frame: Any, dtype: type[np.integer]) -> list[np.ndarray]:
    """Views of the red, green and blue of a frame in planar RGB."""
    green, blue, red = (np.frombuffer(plane, dtype).reshape(frame.height, -1) for plane in frame.planes)
    return [plane[:, : frame.width] for plane in (red, green, blue)]
