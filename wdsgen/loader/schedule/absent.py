"""Replaying a mixture's plan without a set that has been taken out of it.

A set's places in a plan follow from the sizes of its buckets, so a state keeps those, and no path.
"""

import base64
import json
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from wdsgen.plan.sequences import Numbers, Runs
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.buckets import BucketKey

OTHER_BUCKETS = "The state was saved with other buckets. Use the same decode and batching stages."
TOKENS = "__tokens__"
"""In the key of a bucket that only absent sets have, in place of its shapes."""

_LONGEST_TEXT = 1 << 24


@dataclass(frozen=True)
class Absent:
    """Stands for the `Items` of a set that is known only by its outline."""

    count: int
    item_bytes: float
    has_rows: bool
    buckets: dict[BucketKey, Numbers]


def packed(outline: Any) -> str:
    """JSON values as short text."""
    return base64.b64encode(zlib.compress(json.dumps(outline, separators=(",", ":")).encode(), 9)).decode()


def unpacked(text: str) -> Any:
    return json.loads(zlib.decompressobj().decompress(base64.b64decode(text), _LONGEST_TEXT))


def with_absent(
    outline: Any, sets: Sequence[Sequence[BucketKey] | None]
) -> tuple[list[BucketKey], dict[int, Absent]]:
    """The plan's bucket keys in order, and a stand-in for each set that is None.

    Args:
        outline: From `Schedule.outline`.
        sets: The keys of each set that is there, in order.
    """
    tokens, outlines = outline
    # A bucket that only absent sets have needs no shape. A pack needs to know its tokens.
    keys = [BucketKey(shapes=((TOKENS, (count,)),), clip=-1 - number) for number, count in enumerate(tokens)]
    for own, (*_, gaps, _) in zip(sets, outlines, strict=True):
        if own is not None and len(own) != len(gaps):
            raise WdsgenError(OTHER_BUCKETS)
        for key, number in zip(own or (), np.cumsum(gaps).tolist(), strict=False):
            keys[number] = key
    absent = {}
    for number, (count, item_bytes, has_rows, gaps, sizes) in enumerate(outlines):
        if sets[number] is None:
            pairs = zip(np.cumsum(gaps).tolist(), sizes, strict=True)
            buckets: dict[BucketKey, Numbers] = {
                keys[n]: Runs(np.zeros(1, int), np.array([size])) for n, size in pairs
            }
            absent[number] = Absent(count, item_bytes, has_rows, buckets)
    return keys, absent
