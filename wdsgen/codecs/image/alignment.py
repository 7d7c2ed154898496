"""Whether a further image or a loss mask covers the same scene as its target, going by their sizes."""

from wdsgen.runtime.arguments import Size

_MULTIPLES = (64, 32, 16, 8)
"""Image models round the sides of their pictures to one of these."""
_MOST_ROUNDED_OFF = 0.15
"""The share of a side that rounding may change. Without a limit, 64×48 would pass for 64×64."""
_MOST_DISTORTION = 0.035
"""How far the aspect ratios of a scaled pair may differ. The usual ratios are at least 6% apart."""


def same_proportions(a: Size, b: Size) -> bool:
    """Whether two sizes have the same aspect ratio, allowing a pixel of rounding in each."""
    return abs(a[0] * b[1] - a[1] * b[0]) <= max(*a, *b) * 1.5


def can_be_aligned(a: Size, b: Size) -> bool:
    """Whether two sizes have the same aspect ratio, but for the rounding of either to a model's multiple."""
    return same_proportions(a, b) or _is_rounded_from(a, b) or _is_rounded_from(b, a)


def _is_rounded_from(rounded: Size, original: Size) -> bool:
    multiple = next((step for step in _MULTIPLES if rounded[0] % step == rounded[1] % step == 0), None)
    if multiple is None:
        return False
    changes = [(abs(new - old), old) for new, old in zip(rounded, original, strict=True)]
    if all(change < multiple and change <= _MOST_ROUNDED_OFF * side for change, side in changes):
        return True
    # Many pipelines scale a picture to their own area before they round its sides.
    narrower, wider = sorted((rounded[0] / rounded[1], original[0] / original[1]))
    return wider / narrower - 1 < min(multiple / min(rounded), _MOST_DISTORTION)
