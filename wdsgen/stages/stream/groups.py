"""Prompt groups in a stream of samples: marking them, gathering them after a shuffle, and opening stacks."""

import random
from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

from wdsgen.codecs.fields import GROUP, ROWS, decode_value
from wdsgen.format.stacked import split_rows
from wdsgen.stages.samples import RawSample, sample_error, sample_facts, with_facts

_REMEMBERED_GROUPS = 10_000
_POOL_BYTES = 128 << 20
"""How much `shuffled_rows` holds. A row keeps its whole record alive, so records count in full."""
_DECODED_MEMBER_BYTES = 1 << 16
"""What a member is taken to weigh if an earlier stage has decoded it."""


def marked_groups(samples: Iterable[RawSample], numbers: Iterator[int]) -> Iterator[RawSample]:
    """Give each grouped sample its group's size and the next of `numbers`, which `whole_groups` goes by."""
    for group, run in groupby(samples, lambda sample: sample.get(GROUP)):
        if group is None:
            yield from run
            continue
        members, number = list(run), next(numbers)
        for member in members:
            yield with_facts(member, group_number=number, group_size=len(members))


def whole_groups(samples: Iterator[RawSample]) -> Iterator[list[RawSample]]:
    """The samples of each group. A sample without a group is a group by itself."""
    for records in _gathered(samples):
        yield [row for record in records for row in split_rows(record)]


def shuffled_rows(records: Iterable[RawSample], seed: int) -> Iterator[RawSample]:
    """Open stacked records and mix their rows, which no earlier stage could. Other samples pass through."""
    shuffler = random.Random(seed)
    pool: list[RawSample] = []
    held = 0

    def drain() -> Iterator[RawSample]:
        shuffler.shuffle(pool)
        while pool:
            yield pool.pop()

    for record in records:
        if ROWS not in record:
            yield record
            continue
        pool += split_rows(record)
        held += sum(len(one) if isinstance(one, bytes) else _DECODED_MEMBER_BYTES for one in record.values())
        if held > _POOL_BYTES:
            yield from drain()
            held = 0
    yield from drain()


def _unmarked_group(sample: RawSample) -> int | None:
    """The group of a sample from a reader other than `read_shards`. Only neighbours can share it."""
    if GROUP in sample and ROWS not in sample and not sample_facts(sample).group_size:
        return decode_value(GROUP, sample[GROUP])
    return None


def _gathered(samples: Iterator[RawSample]) -> Iterator[list[RawSample]]:
    incomplete: OrderedDict[tuple[Any, int], list[RawSample]] = OrderedDict()
    first_keys: OrderedDict[int, Any] = OrderedDict()
    for group, run in groupby(samples, _unmarked_group):
        if group is not None:
            members = list(run)
            first_key = members[0].get("__key__")
            if first_keys.setdefault(group, first_key) != first_key:
                raise sample_error(
                    members[0], "its group was torn apart by a shuffle. Read with wdsgen.read_shards"
                )
            if len(first_keys) > _REMEMBERED_GROUPS:
                first_keys.popitem(last=False)
            yield members
            continue
        for sample in run:
            facts = sample_facts(sample)
            if not facts.group_size:
                yield [sample]
                continue
            name = (sample.get("__url__"), facts.group_number)
            incomplete.setdefault(name, []).append(sample)
            if len(incomplete[name]) == facts.group_size:
                yield incomplete.pop(name)
            elif len(incomplete) > _REMEMBERED_GROUPS:  # a filter has taken the rest of the oldest group
                yield incomplete.popitem(last=False)[1]
    yield from incomplete.values()
