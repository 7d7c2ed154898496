"""Telling a cut from movement and from a change of light.

At a cut the picture changes more than it does in the frames around it, most of it changes, and neither a
shift nor another exposure makes the new picture of the old one. The first test is cheap, and few frames go
on to the others. Differences are in levels of 8-bit video.
"""

from typing import NamedTuple

import numpy as np

from wdsgen.codecs.video.thumbnails import BLACK, NO_COLOUR, WHITE, halved

REACH = 6
"""How many frames before and after a frame bear on whether it starts a shot."""


class Pictures(NamedTuple):
    """Consecutive frames."""

    points: np.ndarray
    """Brightness, uint8 [T,48,64]."""
    cells: np.ndarray
    """Brightness and colour, with 0 for black, float32 [T,3,12,16]."""

    @classmethod
    def of(cls, points: np.ndarray, colour: np.ndarray) -> "Pictures":
        cells = np.empty((len(points), 3, *colour.shape[2:]), np.float32)
        cells[:, 0], cells[:, 1:] = halved(halved(points)), colour
        cells[:, 0] /= 16
        cells -= np.array([BLACK, NO_COLOUR, NO_COLOUR], np.float32)[:, None, None]
        return cls(points, cells)


def find_cuts(pictures: Pictures, change: np.ndarray, among: range) -> list[int]:
    """The frames that start a shot. `change` is each frame's mean difference from the frame before."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(change, REACH), 2 * REACH + 1)
    calm = np.minimum(around[:, REACH - 1], around[:, REACH + 1])
    frames = np.flatnonzero((change > 1.5) & (change > 1.25 * calm))
    frames = frames[(frames >= among.start) & (frames < among.stop)]
    # The third largest of the neighbours is neither another cut nor a doubled frame.
    usual = np.sort(around[frames], axis=1)[:, -4]
    # The more a change stands out, the more alike the two shots may be.
    most = np.interp(change[frames] / (usual + 0.1), (1.2, 2, 5), (0.5, 0.7, 0.9))
    is_new = _are_unlike(pictures, frames - 1, frames, most)
    return [frame for frame in frames[is_new].tolist() if not _is_flash(pictures, frame)]


def _are_unlike(pictures: Pictures, old: np.ndarray, new: np.ndarray, most: np.ndarray) -> np.ndarray:
    """For pairs of frames, whether they show different things. `most` is the likeness that still counts."""
    before, after = pictures.cells[old], pictures.cells[new]
    is_recoloured = _is_recoloured(before, after)
    is_unlike = is_recoloured | (_likeness(before[:, 0], after[:, 0]) < most)
    for pair in np.flatnonzero(is_unlike):
        points = pictures.points[[old[pair], new[pair]]]
        is_unlike[pair] = (is_recoloured[pair] or _shifted_likeness(points) < most[pair]) and _is_widespread(
            points, before[pair], after[pair]
        )
    return is_unlike


def _likeness(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The correlation of pictures [...,H,W], which exposure does not change. It is 0 for a flat picture."""
    before, after = (one - one.mean((-2, -1), keepdims=True) for one in (before, after))
    both, first, second = (
        np.einsum("...ij,...ij", a, b) for a, b in ((before, after), (before, before), (after, after))
    )
    floor = 0.25 * before.shape[-2] * before.shape[-1]
    return both / np.sqrt((first + floor) * (second + floor))


def _shifted_likeness(points: np.ndarray) -> float:
    """The likeness of two pictures where they overlap, after the shift that fits best."""
    small = halved(points).astype(np.float32) / 4
    rows, columns = small.shape[1:]
    spectra = np.fft.rfft2(small - small.mean((1, 2), keepdims=True))
    cross = spectra[0] * spectra[1].conj()
    fit = np.fft.irfft2(cross / (np.sqrt(np.abs(cross)) + 1e-3))
    down, across = divmod(int(fit.argmax()), columns)
    down, across = (down + rows // 2) % rows - rows // 2, (across + columns // 2) % columns - columns // 2
    if abs(down) > rows // 4 or abs(across) > columns // 4:
        return 0
    before = small[0, max(down, 0) : rows + min(down, 0), max(across, 0) : columns + min(across, 0)]
    after = small[1, max(-down, 0) : rows + min(-down, 0), max(-across, 0) : columns + min(-across, 0)]
    return float(_likeness(before, after))


def _is_recoloured(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether colours changed far more than brightness did, which neither movement nor a flash brings about."""
    change = np.abs(after - before).mean((2, 3))
    return change[:, 1:].sum(1) > 4 + 2 * change[:, 0]


def _is_widespread(points: np.ndarray, before: np.ndarray, after: np.ndarray) -> bool:
    """Whether most of the picture changed, or most of its detail, as between bars or on a plain backdrop."""
    change = np.abs(after - before).sum(0)
    has_changed = change > max(1, 0.15 * change.mean())
    rows, columns = change.shape
    has_detail = (np.ptp(points.reshape(2, rows, 4, columns, 4), axis=(2, 4)) > 6).any(0)
    return bool(
        has_changed.mean() > 0.65 or (has_detail.mean() > 0.1 and has_changed[has_detail].mean() > 0.65)
    )


def _is_flash(pictures: Pictures, frame: int) -> bool:
    """Whether a burst of light starts or ends here, with the same picture on both sides of it."""
    first = max(frame - REACH, 0)
    light = pictures.cells[first : frame + REACH, 0].mean((1, 2)).tolist()
    here = frame - first
    for before in range(here):
        for after in range(max(here, before + 2), min(before + REACH + 1, len(light))):
            burst = light[before + 1 : after]
            is_brighter = min(burst) > max(light[before], light[after]) + 10
            if is_brighter and (len(burst) == 1 or max(burst) > 0.85 * (WHITE - BLACK)):
                pair = np.array([first + before]), np.array([first + after])
                if not _are_unlike(pictures, *pair, np.array([0.6]))[0]:
                    return True
    return False
