"""From rows of the index to the checked byte ranges that hold the wanted fields."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.video.controls import holds_video, is_pages, pages_key
from wdsgen.codecs.video.pages import PAGE_SIZE
from wdsgen.codecs.video.spans import is_span_name
from wdsgen.format.locations import Records

_LONG_VIDEO = 8 * PAGE_SIZE
_FEW = 4
_RANGE = [("shard", "<u4"), ("offset", "<u8"), ("size", "<u4"), ("checksum", "<u8")]
_BARE_RANGE = np.dtype(_RANGE)


class Reads(NamedTuple):
    """One range of bytes for each of some samples, all with the same members."""

    places: np.ndarray
    """The samples' places among all the located samples."""
    ranges: np.ndarray
    """Each range's `shard`, `offset`, `size` and `checksum`. A whole record has its full location row."""
    members: dict[str, int | None]
    """By batch key, the member's place in `start` and `bytes`, or None if the range is that member alone."""
    stacked: tuple[str, ...] = ()
    """In stacked records, the batch keys that differ by row: the tensor, and then the JSON if there is one.
    The record's range has only the tensor's header, and each row's values are a range of their own."""
    stays_unread: bool = False
    """The ranges are long videos, which the gather hands over unread."""


class Located(NamedTuple):
    """Some samples of one set: what the index says of each, and what to read for them."""

    keys: np.ndarray
    """The samples' keys, as bytes."""
    groups: np.ndarray
    classes: np.ndarray
    text_lengths: np.ndarray
    reads: list[Reads]

    def take(self, chosen: np.ndarray) -> "Located":
        """The samples at these places, which are ascending."""
        places = np.full(len(self.keys), -1)
        places[chosen] = np.arange(len(chosen))
        reads = [
            one._replace(places=places[one.places[own]], ranges=one.ranges.take(own))
            for one in self.reads
            if len(own := np.flatnonzero(places[one.places] >= 0))
        ]
        return Located(
            self.keys[chosen], self.groups[chosen], self.classes[chosen], self.text_lengths[chosen], reads
        )

    def present_keys(self) -> set[str]:
        """The batch keys that any of the samples has."""
        return {
            key
            for one in self.reads
            for key, number in one.members.items()
            if number is None or one.ranges["start"][:, number].any()
        }

    def extents(self) -> np.ndarray:
        """int64 [n, 3]: the shard, offset and size of every range."""
        parts = [
            np.array([one.ranges[name] for name in ("shard", "offset", "size")], np.int64).T
            for one in self.reads
            if not one.stays_unread
        ]
        return np.concatenate([np.empty((0, 3), np.int64), *parts])


def choose_reads(
    found: Sequence[Records], count: int, keys: Collection[str] | None, least_saving: int, by_page: bool
) -> Located:
    """Decide what to read of `count` samples for these batch keys, or for all.

    A record is read whole, unless reading only its wanted members skips `least_saving` bytes for each read.
    """
    firsts = [records for records in found if records.layout.key_size]
    names = np.zeros(count, f"S{max(records.layout.key_size for records in firsts)}")
    groups, classes, text_lengths = np.zeros((3, count), np.int64)
    for _, places, locations in firsts:
        names[places], groups[places] = locations["key"], locations["group"]
    reads = []
    for records in found:
        layout, places, locations = records
        for key, column, values in (("cls", "cls", classes), ("text", "text_length", text_lengths)):
            if key in layout.keys:
                has_key = locations["start"][:, layout.keys.index(key)] > 0
                values[places[has_key]] = locations[column][has_key]
        members = {key: i for i, key in enumerate(layout.keys) if keys is None or key in keys}
        if by_page and any(map(is_pages, members)):
            records, long = _without_long_videos(records, members)
            reads += long
        if members:
            reads += _reads_of(records, members, least_saving)
    return Located(names, groups, classes, text_lengths, reads)


def _without_long_videos(records: Records, members: dict[str, int]) -> tuple[Records, list[Reads]]:
    """The records that have no long video, and the reads for the other records."""
    layout, places, locations = records
    videos = [
        i
        for key, i in members.items()
        if holds_video(key) and pages_key(key) in members and not is_span_name(key)
    ]
    is_present = locations["start"] > 0
    is_long = (locations["bytes"] * is_present)[:, videos].sum(axis=1) > _LONG_VIDEO
    for key, i in members.items():
        if i in videos:
            is_long &= is_present[:, members[pages_key(key)]] | ~is_present[:, i]
    reads = [
        Reads(places[own], _member(locations[own], i), {key: None}, stays_unread=i in videos)
        for key, i in members.items()
        if (own := is_long & is_present[:, i]).any()
    ]
    return Records(layout, places[~is_long], locations[~is_long]), reads


def _reads_of(records: Records, members: dict[str, int], least_saving: int) -> list[Reads]:
    layout, places, locations = records
    is_present = locations["start"][:, list(members.values())] > 0
    if not (is_present.size and is_present.all()):
        needed = is_present.any(axis=1)
        if not needed.any():
            return []
        places, locations, is_present = places[needed], locations[needed], is_present[needed]

    if layout.stacked:
        key = next(field.key for field in layout.fields if field.name == layout.stacked)
        stacked = (key, "meta") if any(field.name == "json" for field in layout.fields) else (key,)
        shared = Reads(places, locations, dict(members), stacked)
        if key not in members:
            return [shared]
        row_values = _bare(
            locations, locations["row_start"], locations["row_size"], locations["row_checksum"]
        )
        return [shared, Reads(places, row_values, {key: None}, stacked)]

    if layout.has_variants:  # reading unused variants would multiply what an epoch reads
        least_saving = 0
    if layout.has_full_index and int(locations["size"][0]) > least_saving:
        wanted = (locations["bytes"][:, list(members.values())] * is_present).sum(dtype=np.int64)
        skipped = locations["bytes"].sum(dtype=np.int64) - wanted
        if skipped > max(least_saving * is_present.sum(), wanted // 16):
            return [
                Reads(places[own], _member(locations[own], i), {key: None})
                for (key, i), own in zip(members.items(), is_present.T, strict=True)
                if own.any()
            ]
    # Records with the same members are copied as one matrix. A few edited samples must not prevent that.
    if not is_present.all() and 0 < (is_odd := ~is_present.all(axis=1)).sum() < len(places) / _FEW:
        return [
            Reads(places[own], locations.take(np.flatnonzero(own)), dict(members))
            for own in (~is_odd, is_odd)
        ]
    return [Reads(places, locations, dict(members))]


def _member(locations: np.ndarray, i: int) -> np.ndarray:
    return _bare(locations, *(locations[name][:, i] for name in ("start", "bytes", "member_checksum")))


def _bare(locations: np.ndarray, starts: np.ndarray, sizes: np.ndarray, checksums: np.ndarray) -> np.ndarray:
    ranges = np.empty(len(locations), _BARE_RANGE)
    ranges["shard"], ranges["offset"] = locations["shard"], locations["offset"] + starts
    ranges["size"], ranges["checksum"] = sizes, checksums
    return ranges
