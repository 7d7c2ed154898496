"""Judging from their pixels which of two copies of a picture is nearer to the original.

A file's size and format can mislead: a copy may have been enlarged, or saved without loss after a heavy JPEG
compression.
"""

import numpy as np
from PIL import Image

_DCT = np.cos(np.pi * np.outer(np.arange(8), np.arange(8) + 0.5) / 8) / 2
_DCT[0] /= np.sqrt(2)
_SLOW_WAVES = ((0, 0), (0, 1), (1, 0), (1, 1))
_STEPS = np.arange(2, 161)
_WINDOW = 256
"""The side of the part of a picture in which its compression and its detail are measured."""
_THUMB = 64
_MARGINS = (0, 0.01, 0.02, 0.03, 0.045, 0.06, 0.08)
"""The shares of a side that are tried as cut off. A copy that has lost more has another hash."""


def declared_step(image: Image.Image) -> float:
    """The mean quantisation step of the slowest waves of brightness in a JPEG file, and 0 for other files.

    It is about 1 at quality 95, 6 at quality 75 and 30 at quality 20.
    """
    tables = getattr(image, "quantization", None)
    if not tables:
        return 0
    return float(np.mean([tables[min(tables)][8 * row + column] for row, column in _SLOW_WAVES]))


def measured_step(grey: Image.Image) -> float:
    """Like `declared_step`, for a JPEG compression that the pixels went through before they were saved again.

    Such a compression leaves each wave of each 8×8 block near a multiple of its step.
    """
    width, height = (min(side, 2 * _WINDOW) // 8 * 8 for side in grey.size)
    left, top = (grey.width - width) // 16 * 8, (grey.height - height) // 16 * 8
    pixels = np.asarray(grey.crop((left, top, left + width, top + height)), np.float64) - 128
    blocks = pixels.reshape(height // 8, 8, width // 8, 8).swapaxes(1, 2).reshape(-1, 8, 8)
    # Where a decoder has clipped the pixels to black or white, the waves have left the multiples.
    blocks = blocks[(blocks.min(axis=(1, 2)) > -126) & (blocks.max(axis=(1, 2)) < 125)]
    if len(blocks) < 32:
        return 0
    waves = _DCT[:2] @ blocks @ _DCT[:2].T  # [blocks, 2, 2]
    # Equal blocks, as in a plain background, would fit many steps by chance.
    waves = np.unique(waves.round(3), axis=0)
    return float(np.median([_step_of(waves[:, row, column]) for row, column in _SLOW_WAVES]))


def _step_of(values: np.ndarray) -> int:
    """The step whose multiples the values lie at, or 0."""
    values = values.astype(np.float32)[:: len(values) // 512 + 1]
    multiples = values / _STEPS[:, None].astype(np.float32)  # [steps, blocks]
    counts = (is_large := np.abs(multiples) > 0.5).sum(axis=1)  # 0 is a multiple of every step
    fits = (np.cos(2 * np.pi * multiples) * is_large).sum(axis=1) / np.maximum(counts, 1)
    fits[counts < 16] = 0
    # Values that lie at multiples of 12 lie at multiples of 6 too.
    good = np.flatnonzero(fits >= max(0.5, fits.max() - 0.05))
    return int(_STEPS[good[-1]]) if len(good) else 0


def is_enlarged(large: Image.Image, small: Image.Image, small_step: float) -> bool:
    """Whether a grey picture is a blurred or enlarged copy of another, which is no larger.

    Resizing weakens the finest detail, so the copy has less of it than its source. An enlarged copy also has
    next to no detail that is finer than its source can hold.
    """
    share = min(_WINDOW / max(small.size), 1)
    window, small = _middle(large, share), _middle(small, share)
    if min(small.size) < 16:
        return False
    scale = window.width / small.width
    if scale > 4:
        window = window.resize((4 * small.width, 4 * small.height), Image.Resampling.BOX)
    [source] = _band_energies(small, small.size, (0.7, 1))
    # The noise of rounding and of compression is no detail.
    if source < 0.15 + (small_step / 8) ** 2:
        return False
    copy, finer = _band_energies(
        window,
        small.size,
        (0.7, 1, 1.4),
    )
    if copy < 0.1 * source:
        return True
    # A sharpened copy has stronger detail than its original too. Only finer detail tells the two cases apart.
    return scale >= 1.1 and copy < 0.8 * source and (finer < 0.42 * copy or _repeats_pixels(window))


def _middle(image: Image.Image, share: float) -> Image.Image:
    width, height = (max(round(side * share), 1) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _band_energies(grey: Image.Image, size: tuple[int, int], edges: tuple[float, ...]) -> list[float]:
    """The variance between each two frequencies, of which 1 is the highest in a picture of this `size`."""
    pixels = np.asarray(grey, np.float64)
    taper = np.outer(np.hanning(grey.height), np.hanning(grey.width))
    power = np.abs(np.fft.rfft2((pixels - pixels.mean()) * taper)) ** 2
    power *= 2 / (pixels.size * (taper**2).sum())
    across = np.fft.rfftfreq(grey.width) * 2 * grey.width / size[0]
    down = np.abs(np.fft.fftfreq(grey.height)) * 2 * grey.height / size[1]
    return np.histogram(np.maximum.outer(down, across), edges, weights=power)[0].tolist()


def _repeats_pixels(grey: Image.Image) -> bool:
    """Whether many columns repeat their neighbour between columns that do not, as without interpolation."""
    changes = np.abs(np.diff(np.asarray(grey, np.float64), axis=1)).mean(axis=0)
    return bool(np.mean(3 * changes[1:] < changes[:-1]) > 0.15)


def is_cut_from(part: Image.Image, whole: Image.Image) -> bool:
    """Whether a grey picture is another without some of its edges. A plain border does not count."""
    wanted = np.asarray(part.resize((_THUMB, _THUMB), Image.Resampling.BILINEAR), np.float64)
    side = min(4 * _THUMB, max(whole.size))
    whole = whole.resize((side, side), Image.Resampling.BILINEAR)

    def box(margins: list[float]) -> tuple[float, float, float, float]:
        left, top, right, bottom = (side * margin for margin in margins)
        return left, top, side - right, side - bottom

    def error(margins: list[float]) -> float:
        inner = whole.resize((_THUMB, _THUMB), Image.Resampling.BILINEAR, box(margins))
        return float(np.std(np.asarray(inner) - wanted))

    uncut_error = error([0] * 4)
    if uncut_error < 1.5:  # as between any two copies
        return False
    best: list[float] = min(([margin] * 4 for margin in _MARGINS), key=error)
    for edge in (0, 1, 2, 3, 0, 1, 2, 3):
        best = min(([*best[:edge], margin, *best[edge + 1 :]] for margin in _MARGINS), key=error)
    if error(best) >= 0.6 * uncut_error:
        return False
    left, top, right, bottom = map(round, box(best))
    is_outside = np.ones((side, side), bool)
    is_outside[max(top - 2, 0) : bottom + 2, max(left - 2, 0) : right + 2] = False
    outside = np.asarray(whole)[is_outside]
    return not len(outside) or bool(np.median(np.abs(outside - np.median(outside))) > 1)
