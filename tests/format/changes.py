"""Each kind of commit, and what must hold wherever it is cut short."""

from collections.abc import Callable
from typing import Any, NamedTuple

import pytest

import wdsgen
from tests.format.sets import contents, copy_of_format_1, sample, sample_like_format_1, write

NEW = [20, 21, 22]


class Case(NamedTuple):
    prepare: Callable[[Any], Any]
    options: dict[str, Any]
    old: dict[str, list[int]]
    new: dict[str, list[int]]
    make: Callable[[int], dict[str, Any]] = sample


def _two_splits(dest):
    write(dest, range(6))
    write(dest, [9], split="val")


_TWO = {"train": list(range(6)), "val": [9]}
_FIRST = {"train": list(range(14)), "val": [14, 15]}
CASES = {
    "new set": Case(lambda dest: dest.mkdir(), {}, {}, {"train": NEW}),
    "new split": Case(_two_splits, {"split": "test"}, _TWO, _TWO | {"test": NEW}),
    "append": Case(_two_splits, {"append": True}, _TWO, _TWO | {"train": [*range(6), *NEW]}),
    "overwrite": Case(_two_splits, {"overwrite": True}, _TWO, {"train": NEW}),
    "append to format 1": Case(
        copy_of_format_1,
        {"append": True},
        _FIRST,
        _FIRST | {"train": [*range(14), *NEW]},
        sample_like_format_1,
    ),
    "overwrite of format 1": Case(copy_of_format_1, {"overwrite": True}, _FIRST, {"train": NEW}),
}


def check_and_go_on(case, url, **storage):
    """The set is the old one or the new one, and the next writer succeeds.

    Returns whether the write that was cut short had committed.
    """
    found = contents(url, **storage)
    assert found in (case.old, case.new)
    if found == case.old or case.options.get("overwrite"):
        write(url, NEW, case.make, **case.options, **storage)
        assert contents(url, **storage) == case.new
    else:
        with pytest.raises(wdsgen.WdsgenError, match=r"already has a \w+ split|twice"):
            write(url, NEW, case.make, **case.options, **storage)
        write(url, [30], case.make, append=True, **storage)
        assert contents(url, **storage) == case.new | {"train": [*case.new["train"], 30]}
    return found == case.new
