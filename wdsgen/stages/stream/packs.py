"""Packing a stream of samples from a bounded buffer."""

from collections.abc import Callable, Iterator
from itertools import islice

from wdsgen.plan.packing import pack
from wdsgen.stages.samples import RawSample

_WAITING_PACKS = 16
"""The buffer holds about this many packs' worth of samples to choose from."""


def packs_of(
    samples: Iterator[RawSample], tokens_of: Callable[[RawSample], int], budget: int, key: int
) -> Iterator[list[RawSample]]:
    """Lists of samples that have at most `budget` tokens together. `key` seeds the packing."""
    waiting: list[RawSample] = []
    sizes: list[int] = []
    has_ended = False
    while True:
        while not has_ended and sum(sizes) < _WAITING_PACKS * budget:
            more = list(islice(samples, 8))
            waiting += more
            sizes += map(tokens_of, more)
            has_ended = not more
        if not waiting:
            return
        packs = sorted(pack(sizes, budget, key), key=lambda members: -sum(sizes[i] for i in members))
        # The emptier half waits for more samples to fill it.
        ready = len(packs) if has_ended else len(packs) // 2
        for members in packs[:ready]:
            yield [waiting[i] for i in members]
        left = [i for members in packs[ready:] for i in members]
        waiting, sizes = [waiting[i] for i in left], [sizes[i] for i in left]
