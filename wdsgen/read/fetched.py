"""Ranges of remote shards that are in memory, and have not been checked yet."""

from bisect import bisect
from collections.abc import Callable, Iterable
from contextlib import suppress

import numpy as np

from wdsgen.codecs.tensor.npy import Buffer
from wdsgen.format.shard_file import NOT_THERE, ShardFile
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.ranges import plan_ranges

LONGEST_REQUEST = 8 << 20
WASTE = 0.1
"""The share of the fetched bytes that may go to gaps, in return for fewer requests."""


class Fetched:
    def __init__(self, ranges: Iterable[tuple[int, int, Buffer]] = ()) -> None:
        """Each range is a shard's number, an offset and the bytes from there on. Ranges may overlap."""
        self._places: list[tuple[int, int]] = []
        self._data: list[Buffer] = []
        reach = (-1, 0)
        for shard, offset, data in sorted(ranges, key=lambda item: item[:2]):
            if (shard, offset + len(data)) > reach:
                reach = (shard, offset + len(data))
                self._places.append((shard, offset))
                self._data.append(data)

    def get(self, shard: int, offset: int, size: int) -> memoryview | None:
        """The bytes of a range, or None unless all of them were fetched."""
        pieces: list[memoryview] = []
        while size:
            i = bisect(self._places, (shard, offset)) - 1
            if i < 0 or self._places[i][0] != shard:
                return None
            if not (piece := memoryview(self._data[i])[offset - self._places[i][1] :][:size]):
                return None
            pieces.append(piece)
            offset, size = offset + len(piece), size - len(piece)
        return pieces[0] if len(pieces) == 1 else memoryview(b"".join(pieces))

    def copy(self, extents: Iterable[list[int]]) -> "Fetched":
        """A copy that can be pickled, with only these (shard, offset, size) ranges."""
        found = ((shard, offset, self.get(shard, offset, size)) for shard, offset, size in extents)
        return Fetched((shard, offset, bytes(data)) for shard, offset, data in found if data)


def fetch_ranges(extents: np.ndarray, shard_file: Callable[[int], ShardFile]) -> Fetched:
    """Download these (shard, offset, size) ranges. Neighbours are merged, and requests run in parallel."""
    shards, starts, sizes = np.unique(extents[extents[:, 2] > 0], axis=0).T
    stops = starts + sizes
    firsts, ends = plan_ranges(
        starts, stops, apart=np.diff(shards) != 0, waste=WASTE, longest=LONGEST_REQUEST
    )

    def fetch(request: list[int]) -> tuple[int, int, bytes]:
        shard, start, stop = request
        with suppress(*NOT_THERE):  # the gather tries again, and its error names the sample
            return shard, start, shard_file(shard).blob.read(start, stop)
        return shard, start, b""

    requests = np.array([shards[firsts], starts[firsts], stops[ends - 1]]).T.tolist()
    return Fetched(ordered_map(fetch, requests, threads=16 if len(requests) > 1 else 0, ahead=32))
