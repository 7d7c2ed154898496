"""Dividing a `Dataset` among the ranks and workers of a plain pipeline.

webdataset's splitters deal out whole items, so they would give a Dataset to one worker and leave the others
with nothing. `read_shards` therefore takes the splitters that come straight before it off their source, and
starts them again on a source that has each Dataset once for every worker. Each then reads its share.
"""

import inspect
import math
import os
import sys
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import repeat
from typing import Any, NamedTuple

import numpy as np

from wdsgen.read.dataset import Dataset
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.ranks import find_rank, rank_in

_NODE, _WORKER = "split_by_node", "split_by_worker"
_LISTS: tuple[type, ...] = (Collection, type(iter([])), type(iter(())))
"""The sources that are no stage's output."""
_ROWS_AT_ONCE = 256


class _Splitter(NamedTuple):
    name: str
    start: Callable[[Iterable[Any]], Iterator[Any]]
    group: Any
    """The process group that `split_by_node` was given, or None."""

    @property
    def ways(self) -> int:
        """How many ways it deals its items."""
        _, ranks, _, workers = _worker_info(self.group)
        return ranks if self.name == _NODE else workers


class Division:
    """What reaches `read_shards` in one pass of one worker, and which samples of a Dataset are its own.

    Args:
        divide: The argument of `read_shards`.
        rank: The rank and world size, if this process cannot look them up.
    """

    def __init__(self, shards: Any, divide: bool | None, rank: tuple[int, int] | None) -> None:
        self._divide, self._rank = divide, rank
        self._splitters: list[_Splitter] = []
        while found := _taken_off(shards):
            splitter, shards = found
            self._splitters.insert(0, splitter)
        self._source = [shards] if isinstance(shards, str | os.PathLike | Dataset) else shards
        self._has_warned = False

    def shards(self) -> Iterator[Any]:
        """This worker's URLs, as the splitters deal them, and every Dataset."""
        shards = self._for_everyone()
        for splitter in self._splitters:
            shards = splitter.start(shards)
        return shards

    def share(self, table: Table) -> range:
        """The numbers of this worker's samples: one run, cut from its rank's run."""
        node = next((one for one in self._splitters if one.name == _NODE), None)
        rank = rank_in(node.group) if node and node.group is not None else self._rank or find_rank(None, None)
        places = {_NODE: rank, _WORKER: _worker_info(None)[2:]}
        seen = {one.name for one in self._splitters}
        missing = [name for name, (_, ways) in places.items() if ways > 1 and name not in seen]
        if missing and self._divide is None:
            self._check_undivided(table, missing, is_first=not places[_WORKER][0])
        part = range(len(table))
        for name, (own, ways) in places.items():
            if ways > 1 and (name in seen or self._divide is not False):
                # Sets take turns at who comes first, or many tiny sets would all go to one worker.
                turn = (own + int(table.fingerprint, 16) // (1 if name == _NODE else rank[1])) % ways
                start, stop = (part.start + len(part) * at // ways for at in (turn, turn + 1))
                part = range(_start_of_group(table, start), _start_of_group(table, stop))
        return part

    def _for_everyone(self) -> Iterator[Any]:
        for shard in self._source:
            shard = shard.get("url") if isinstance(shard, Mapping) else shard
            ways = [one.ways for one in self._splitters] if isinstance(shard, Dataset) else []
            yield from repeat(shard, math.prod(ways))

    def _check_undivided(self, table: Table, missing: list[str], is_first: bool) -> None:
        """Without a splitter in sight, the user's own code may have divided the data already."""
        among = " and ".join("ranks" if name == _NODE else "workers" for name in missing)
        splitters = " and ".join(f"wds.{name}" for name in missing)
        if not isinstance(self._source, _LISTS):
            raise WdsgenError(
                f"read_shards cannot tell whether the stages before it give {table} to one of the {among} or "
                f"to all, so samples could be lost or repeated. Put {splitters} straight before read_shards, "
                "in place of any other splitter. Or pass divide=False if your own stage divides the data."
            )
        if is_first and not self._has_warned:
            self._has_warned = True
            warn(
                f"read_shards divides {table} among the {among}, and takes it that all were given the same "
                f"Datasets. If so, put {splitters} before it, or pass divide=True. If each has data of its "
                "own, or must read all of it, pass divide=False."
            )


def _taken_off(shards: Any) -> tuple[_Splitter, Any] | None:
    """If this is one of webdataset's splitters and has not begun: the splitter, and its source."""
    wds = sys.modules.get("webdataset")
    if not (wds and inspect.isgenerator(shards) and inspect.getgeneratorstate(shards) == inspect.GEN_CREATED):
        return None
    for name in (_NODE, _WORKER):
        function = getattr(wds, name)
        if shards.gi_code is function.__code__ and "src" in (given := inspect.getgeneratorlocals(shards)):
            options = {key: value for key, value in given.items() if key != "src"}
            return _Splitter(name, partial(function, **options), options.get("group")), given["src"]
    return None


def _worker_info(group: Any) -> tuple[int, int, int, int]:
    """The rank, the world size, the worker and the number of workers, as the splitters see them."""
    from webdataset.utils import pytorch_worker_info

    return pytorch_worker_info(group)


def _start_of_group(table: Table, number: int) -> int:
    """The first sample from this one on that is not in the group of the sample before it."""
    is_grouped = "group" in table.schema.member_names or table.schema.is_stacked
    while is_grouped and 0 < number < len(table):
        numbers = np.arange(number - 1, min(number + _ROWS_AT_ONCE, len(table)))
        groups = table.reader.locate(table.rows_of(numbers), ()).groups
        if (is_new := groups[1:] != groups[:-1]).any():
            return number + int(is_new.argmax())
        number = int(numbers[-1]) + 1
    return number
