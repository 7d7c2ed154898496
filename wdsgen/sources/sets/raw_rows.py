"""Reading some rows of a set record by record, at the cost of reading many at a time."""

import threading
from typing import Any

import numpy as np

from wdsgen.read.collate import RawSamples
from wdsgen.read.gather import LARGE_RECORD
from wdsgen.read.table import Table
from wdsgen.runtime.errors import DamagedError
from wdsgen.storage.large import LARGE

_BLOCK_BYTES = 2 << 20
_BLOCK_SAMPLES = 512


class RawRows:
    """The undecoded samples of some rows. Any thread may ask for any of them.

    Setting up a read costs several times as much as copying a small sample. So small samples are read in
    blocks, and each waits in memory until it is asked for.

    Args:
        sample_size: About how many bytes a sample takes.

    Attributes:
        keys: The key of each row.
    """

    def __init__(self, table: Table, rows: np.ndarray, sample_size: int) -> None:
        self._reader = table.reader
        self._located = self._reader.locate(rows, by_page=table.is_local and sample_size > LARGE)
        self._fetched = self._reader.fetch(self._located)
        self.keys: list[str] = [key.decode() for key in self._located.keys.tolist()]
        self._is_small = sample_size < LARGE_RECORD
        self._block_length = min(_BLOCK_BYTES // max(sample_size, 1), _BLOCK_SAMPLES)
        self._blocks_read: set[int] = set()
        self._waiting: dict[int, dict[str, Any]] = {}
        self._lock = threading.Lock()

    def read(self, places: slice) -> list[dict[str, Any]]:
        """The samples at these places among the rows."""
        if self._is_small:
            wanted = range(places.start, places.stop)
            with self._lock:
                for place in wanted:
                    if place not in self._waiting:
                        self._read_block(place // self._block_length)
                found = [self._waiting.pop(place) for place in wanted if place in self._waiting]
            if len(found) == len(wanted):
                return found
        return self._gather(places.start, places.stop)

    def _read_block(self, number: int) -> None:
        if number in self._blocks_read:
            return
        self._blocks_read.add(number)
        start = number * self._block_length
        try:
            samples = self._gather(start, min(start + self._block_length, len(self.keys)))
        except DamagedError:  # its records are then read one by one, so that only the damaged ones fail
            return
        self._waiting.update(enumerate(samples, start))

    def _gather(self, start: int, stop: int) -> list[dict[str, Any]]:
        sink = RawSamples(self.keys[start:stop])
        located = self._located.take(np.arange(start, stop))
        self._reader.gather(located, sink, np.arange(stop - start), self._fetched)
        return sink.samples
