"""Which colours a frame's values stand for, and bringing HDR and wide colours into those of BT.709."""

import struct
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

# The numbers are those of ITU-T H.273.
_RGB, _BT709, _BT601, _BT2020 = 0, 1, 6, 9
_UNTAGGED = (_RGB, 2, 3)
_PQ, _HLG = 16, 18
_USABLE_MATRICES = (_BT709, 4, 5, _BT601, 7, _BT2020)
_TO_BT709 = {
    _BT2020: [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]],
    12: [[1.2249, -0.2249, 0.0], [-0.0421, 1.0421, 0.0], [-0.0196, -0.0786, 1.0983]],  # Display P3
}
"""From linear light in wider primaries."""
_BT2020_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_WHITE = 203
"""In nits: HDR's reference white (BT.2408), which is taken as the brightest that an SDR screen shows."""
_HLG_PEAK, _USUAL_PQ_PEAK = 1000, 4000
_GAMMA = 2.4
_STEPS = 4095
_LARGEST_ROOT = 10
"""Of the brightest light that PQ can give in BT.709's primaries, where reference white is 1."""
_BLOCK = 1 << 14
"""So many pixels are converted at a time, so that they stay in the core's cache."""


def is_hd(width: Any, height: Any) -> Any:
    """Whether players take an untagged video of this size, either way up, for BT.709. Takes arrays too."""
    return (np.maximum(width, height) >= 1280) | (np.minimum(width, height) > 576)


def is_hdr(frame: Any) -> bool:
    return frame.color_trc in (_PQ, _HLG)


def matrix_of(frame: Any) -> int:
    """The matrix from the frame's YUV to RGB: the one that it is tagged with, or else a player's guess."""
    tag = frame.colorspace
    if tag in _USABLE_MATRICES or frame.format.is_rgb or frame.format.has_palette:
        return tag
    if tag not in _UNTAGGED or is_hdr(frame) or frame.color_primaries == _BT2020:
        return _BT2020  # also the nearest to the matrices that FFmpeg's scaler lacks
    return _BT709 if is_hd(frame.width, frame.height) else _BT601


class Light(NamedTuple):
    """How RGB values stand for light, in a video that an SDR screen cannot show as it is."""

    transfer: int
    primaries: int
    peak: float
    """In nits."""


def light_of(frame: Any) -> Light | None:
    """None for an ordinary video."""
    transfer, primaries = int(frame.color_trc), int(frame.color_primaries)
    if not is_hdr(frame):
        return Light(_BT709, primaries, _WHITE) if primaries in _TO_BT709 else None
    primaries = _BT2020 if primaries in _UNTAGGED else primaries
    return Light(transfer, primaries, _HLG_PEAK if transfer == _HLG else _stated_peak(frame))


def _stated_peak(frame: Any) -> float:
    """The brightest pixel of a PQ video or, failing that, the peak of the screen that it was made on."""
    peaks = []
    if (level := frame.side_data.get("CONTENT_LIGHT_LEVEL")) is not None:
        peaks.append(struct.unpack_from("I", bytes(level))[0])
    if (screen := frame.side_data.get("MASTERING_DISPLAY_METADATA")) is not None:
        nits, unit = struct.unpack_from("2i", bytes(screen), 72)
        peaks.append(nits / unit if unit else 0)
    return next((peak for peak in peaks if _WHITE <= peak <= 10000), _USUAL_PQ_PEAK)


def to_sdr(rgb: np.ndarray, light: Light) -> np.ndarray:
    """From uint16 [3,H,W] to uint8 in BT.709. Highlights are rolled off as in BT.2390, and keep their hue."""
    values, out = rgb.reshape(3, -1), np.empty((3, rgb[0].size), np.uint8)
    linear, gains, encoded = _linear(light.transfer), _gains(light.peak), _encoded()
    matrix = np.array(_TO_BT709.get(light.primaries, np.eye(3)), np.float32)
    for start in range(0, values.shape[1], _BLOCK):
        block = linear.take(values[:, start : start + _BLOCK], mode="clip")  # 1 is reference white
        if (
            light.transfer == _HLG
        ):  # its values are the scene's light, which a screen shows with more contrast
            block *= np.einsum("c,cn->n", _BT2020_LUMA, block) ** 0.2 * (_HLG_PEAK / _WHITE)
        # The tables go by the root of the light, so that their steps are fine enough in the dark.
        roots = np.sqrt(np.maximum(np.einsum("rc,cn->rn", matrix, block), 0))
        if light.transfer != _BT709:
            roots *= gains.take((roots.max(0) * (_STEPS / _LARGEST_ROOT)).astype(np.intp), mode="clip")
        encoded.take((roots * _STEPS + 0.5).astype(np.intp), mode="clip", out=out[:, start : start + _BLOCK])
    return out.reshape(rgb.shape)


@cache
def _linear(transfer: int) -> np.ndarray:
    """The light for each 16-bit value."""
    signal = np.linspace(0, 1, 1 << 16)
    if transfer == _PQ:
        light = _pq_to_nits(signal) / _WHITE
    elif transfer == _HLG:
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light = np.where(signal <= 0.5, signal**2 / 3, bright)
    else:
        light = signal**_GAMMA
    return light.astype(np.float32)


@lru_cache(16)
def _gains(peak: float) -> np.ndarray:
    """What the roots of a pixel's light are multiplied by, for each step of the largest of them."""
    nits = ((np.arange(_STEPS + 1) + 0.5) * (_LARGEST_ROOT / _STEPS)) ** 2 * _WHITE
    top = _nits_to_pq(peak)
    signal, white = np.minimum(_nits_to_pq(nits) / top, 1), _nits_to_pq(_WHITE) / top
    knee = min(1.5 * white - 0.5, 0.999)
    t = (signal - knee) / (1 - knee)
    curve = (2 * t**3 - 3 * t**2 + 1) * knee + (t**3 - 2 * t**2 + t) * (1 - knee) + (3 - 2 * t) * t**2 * white
    return np.sqrt(_pq_to_nits(np.where(signal > knee, curve, signal) * top) / nits).astype(np.float32)


@cache
def _encoded() -> np.ndarray:
    """The 8-bit value for each step of the root of the light."""
    return np.rint(255 * np.linspace(0, 1, _STEPS + 1) ** (2 / _GAMMA)).astype(np.uint8)


def _pq_to_nits(signal: Any) -> Any:
    power = signal ** (1 / 78.84375)
    return 10000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (
        1 / 0.1593017578125
    )


def _nits_to_pq(nits: Any) -> Any:
    power = (nits / 10000) ** 0.1593017578125
    return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
