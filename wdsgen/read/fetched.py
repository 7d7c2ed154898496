"""Ranges of remote shards that are in memory, and have not been checked yet."""

from bisect import bisect
from collections.abc import Iterable

from wdsgen.codecs.npy import Buffer


class Fetched:
    def __init__(self, ranges: Iterable[tuple[int, int, Buffer]] = ()) -> None:
        """Each is a shard, an offset and the bytes from there on. They may overlap."""
        self._places: list[tuple[int, int]] = []
        self._data: list[Buffer] = []
        reach = (-1, 0)
        for shard, offset, data in sorted(ranges, key=lambda item: item[:2]):
            if (shard, offset + len(data)) > reach:
                reach = (shard, offset + len(data))
                self._places.append((shard, offset))
                self._data.append(data)

    def get(self, shard: int, offset: int, size: int) -> memoryview | None:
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
        """Just these, each a shard, an offset and a size, in a form that can be pickled."""
        found = ((shard, offset, self.get(shard, offset, size)) for shard, offset, size in extents)
        return Fetched((shard, offset, bytes(data)) for shard, offset, data in found if data)
