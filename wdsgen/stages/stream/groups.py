"""Finding prompt groups in a stream of samples."""

from collections import OrderedDict
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from wdsgen.codecs.fields import GROUP, ROWS, decode_value
from wdsgen.format.stacked import split_rows
from wdsgen.stages.batching.base import Sample, sample_error
from wdsgen.stages.stream.read_shards import MEMBERSHIP

_REMEMBERED = 10_000


def whole_groups(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    """The samples of each group. A sample without a group is one of its own."""
    for records in _gathered(samples):
        yield [row for record in records for row in split_rows(record)]


def _gathered(samples: Iterator[Sample]) -> Iterator[list[Sample]]:
    incomplete: OrderedDict[Any, list[Sample]] = OrderedDict()
    first_keys: OrderedDict[Any, Any] = OrderedDict()

    def adjacent_group(sample: Sample) -> Any:
        is_loose = GROUP in sample and MEMBERSHIP not in sample and ROWS not in sample
        return decode_value(GROUP, sample[GROUP]) if is_loose else None

    for group, run in groupby(samples, adjacent_group):
        if group is not None:  # from another reader, which does not say how large a group is
            members = list(run)
            if first_keys.setdefault(group, members[0].get("__key__")) != members[0].get("__key__"):
                raise sample_error(
                    members[0], "its group was torn apart by a shuffle. Read with wdsgen.read_shards"
                )
            if len(first_keys) > _REMEMBERED:
                first_keys.popitem(last=False)
            yield members
            continue
        for sample in run:
            if MEMBERSHIP not in sample:
                yield [sample]
                continue
            number, size = sample[MEMBERSHIP]
            name = (sample.get("__url__"), number)
            incomplete.setdefault(name, []).append(sample)
            if len(incomplete[name]) == size:
                yield incomplete.pop(name)
            elif len(incomplete) > _REMEMBERED:  # a filter has taken the rest of it
                yield incomplete.popitem(last=False)[1]
    yield from incomplete.values()
