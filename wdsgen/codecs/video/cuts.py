"""Telling a cut from movement and from a change of light.

At a cut the picture changes more than it does in the frames around it, most of it changes, and neither a
shift nor another exposure makes the new picture of the old one. The first test is cheap, and few frames go
on to the others. Differences are in levels of 8-bit video.
"""

import numpy as np

from wdsgen.codecs.video.thumbnails import (
    BLACK,
    WHITE,
    Pictures,
    contrast,
    difference,
    inside_bars,
    likeness,
    shrunk,
)

REACH = 6
"""How many frames before and after a frame bear on whether it starts a shot."""
_GLARE = 0.75 * (WHITE - BLACK)


def find_cuts(pictures: Pictures, change: np.ndarray, among: range) -> list[int]:
    """The frames that start a shot. `change` is each frame's mean difference from the frame before."""
    around = np.lib.stride_tricks.sliding_window_view(np.pad(change, REACH), 2 * REACH + 1)
    calm = np.minimum(around[:, REACH - 1], around[:, REACH + 1])
    frames = np.flatnonzero((change > 1.5) & (change > 1.25 * calm))
    frames = frames[(frames >= among.start) & (frames < among.stop)]
    if not len(frames):
        return []
    # The fourth largest change nearby is seldom that of another cut, or of a doubled frame.
    usual = np.sort(around[frames], axis=1)[:, -4]
    # The more a change stands out, the more alike the two shots may be.
    most = np.interp(change[frames] / (usual + 0.1), (1.2, 2, 5), (0.5, 0.7, 0.9))
    is_new = _are_unlike(pictures, frames - 1, frames, most)
    return [frame for frame in frames[is_new].tolist() if not _is_flash(pictures, frame)]


def _are_unlike(pictures: Pictures, old: np.ndarray, new: np.ndarray, most: np.ndarray) -> np.ndarray:
    """For pairs of frames, whether they show different things. Their likeness must be below `most`."""
    before, after = pictures.cells[old], pictures.cells[new]
    is_recoloured = _are_recoloured(before, after)
    is_unlike = likeness(before[:, 0], after[:, 0], inside_bars(before[:, 0], after[:, 0])) < most
    if is_unlike.any():
        first, second = (shrunk(pictures.points[frames[is_unlike]], 2) for frames in (old, new))
        is_unlike[is_unlike] = _shifted_likeness(first, second) < most[is_unlike]
    is_unlike |= is_recoloured
    if is_unlike.any():
        is_unlike[is_unlike] = _are_widespread(pictures, old[is_unlike], new[is_unlike])
    return is_unlike


def _shifted_likeness(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The likeness of pairs of pictures [N,H,W] where they overlap, after the shift that fits best."""
    count, rows, columns = before.shape
    mask = inside_bars(before, after)
    size = np.maximum(mask.sum((1, 2), keepdims=True), 1).astype(np.float32)
    first, second = (
        np.fft.rfft2((one - (one * mask).sum((1, 2), keepdims=True) / size) * mask) for one in (before, after)
    )
    cross = first * second.conj()
    # Large shapes would blur the peak, so they are given less weight.
    fit = np.fft.irfft2(cross * (np.abs(cross) + 1e-3) ** -0.5)
    downs, acrosses = np.divmod(fit.reshape(count, -1).argmax(1), columns)
    moved, overlap = np.zeros_like(after), np.zeros_like(mask)
    for pair, (down, across) in enumerate(zip(downs.tolist(), acrosses.tolist(), strict=True)):
        (to_rows, from_rows), (to_columns, from_columns) = _shift(down, rows), _shift(across, columns)
        moved[pair, to_rows, to_columns] = after[pair, from_rows, from_columns]
        overlap[pair, to_rows, to_columns] = mask[pair, from_rows, from_columns]
    overlap &= mask
    # Small parts of any two pictures can be alike by chance.
    return np.where(overlap.sum((1, 2)) >= 0.6 * size.ravel(), likeness(before, moved, overlap), 0)


def _shift(by: int, length: int) -> tuple[slice, slice]:
    """Where a shift puts values, and where it takes them from. One of over half the length goes backwards."""
    if by <= length // 2:
        return slice(by, length), slice(length - by)
    return slice(by), slice(length - by, length)


def _are_recoloured(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Whether colour changed far more than brightness, or one plain tone gave way to another."""
    change = difference(before, after)
    is_plain = np.maximum(before[:, 0].std((1, 2)), after[:, 0].std((1, 2))) < 3
    return (change[:, 1:].sum(1) > 4 + 2 * change[:, 0]) | (is_plain & (change.sum(1) > 20))


def _are_widespread(pictures: Pictures, old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Whether most of the picture changed, or most of its detail, as between bars or on a plain backdrop."""
    change = np.abs(pictures.cells[new] - pictures.cells[old]).sum(1)
    has_changed = change > np.maximum(1, 0.15 * change.mean((1, 2), keepdims=True))
    has_detail = (contrast(pictures.points[old]) > 6) | (contrast(pictures.points[new]) > 6)
    detail, changed_detail = has_detail.mean((1, 2)), (has_detail & has_changed).mean((1, 2))
    return (has_changed.mean((1, 2)) > 0.65) | ((detail > 0.15) & (changed_detail > 0.65 * detail))


def _is_flash(pictures: Pictures, frame: int) -> bool:
    """Whether a burst of light starts or ends here, with the same picture on both sides of it."""
    first = max(frame - REACH, 0)
    light = pictures.cells[first : frame + REACH, 0].mean((1, 2)).tolist()
    here = frame - first
    if abs(light[here] - light[here - 1]) < 3 and light[here] < _GLARE:
        return False
    for before in range(here):
        for after in range(max(here, before + 2), min(before + REACH + 1, len(light))):
            burst = light[before + 1 : after]
            is_brighter = min(burst) > max(light[before], light[after]) + 10
            if is_brighter and (len(burst) == 1 or max(burst) > _GLARE):
                pair = np.array([first + before]), np.array([first + after])
                if not _are_unlike(pictures, *pair, np.array([0.6]))[0]:
                    return True
    return False
