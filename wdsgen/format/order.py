"""What keeps the order of a seed while a split's samples are corrected, written anew or compacted."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from wdsgen.codecs.fields import INTEGER, JSON, TEXT
from wdsgen.codecs.variants import split_tags
from wdsgen.format.fragments import Fragment, first_places
from wdsgen.format.locations import Access, Locator
from wdsgen.format.manifest import PlannedAs, Split
from wdsgen.storage.location import Location


def planned_as(root: Location, before: Split, after: Split) -> PlannedAs | None:
    """What plans take `after` for: the same as `before`, unless it has more samples or a new large field."""
    known = {*before.added, *(split_tags(one.key)[0] for one in before.fields)}
    large = {split_tags(one.key)[0] for one in after.fields if one.codec not in (TEXT, INTEGER, JSON)}
    if after.samples > before.samples or not large <= known:
        return None
    if before.planned_as:
        return before.planned_as
    first = before.lists[0].read(root)[0]
    count = sum(one.fragments for one in before.lists)
    if not first.groups[0].layout.stacked:
        return PlannedAs(before.size / before.rows, count, False)
    size = 0
    for layout, _, locations in Locator(root, [first], None, Access()).locate(np.zeros(1, np.int64)):
        if locations["start"].any():
            size += int(locations["size"][0]) + (int(locations["row_size"][0]) if layout.stacked else 0)
    return PlannedAs(size, count, True)


def keeping_places(
    before: Sequence[Fragment], after: Sequence[Fragment | None], new: Sequence[Fragment]
) -> list[Fragment | None]:
    """`after` and then `new`, in which each fragment that follows a dropped one states its first place.

    That is needed only while some rows have taken the places of others.

    Args:
        after: What has become of each of `before`, or None if it is dropped.
    """
    fragments = [*after, *new]
    if any(one.has_places for one in fragments if one):
        firsts = first_places([*before, *new])
        for number, (previous, one) in enumerate(pairwise(fragments), 1):
            if one and not previous:
                fragments[number] = replace(one, first_place=firsts[number])
    return fragments
