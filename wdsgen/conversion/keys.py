"""A sample's key and split. Both follow from the sample alone, so they stay as the source grows."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate, product

from xxhash import xxh3_128_intdigest

from wdsgen.plan.hashing import derive
from wdsgen.sources.base import Sample

_SLUG = 24
_PAIRS = ["".join(pair) for pair in product("abcdefghijklmnopqrstuvwxyz234567", repeat=2)]


def printable(origin: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return origin if origin.isascii() else origin.encode("utf-8", "backslashreplace").decode()


def key_of(sample: Sample, origin: str) -> str:
    """The key that it had in a set. Or else one that starts readably, and is unique by its origin's hash."""
    if stored := sample.get("__stored_key__"):
        return stored
    code = _base32(xxh3_128_intdigest(origin.encode("utf-8", "backslashreplace")) >> 48)
    if not (given := sample.get("__key__")):
        return code
    text = unicodedata.normalize("NFKD", str(given)).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9]+", "-", text)[-_SLUG:].strip("-")
    return f"{slug}-{code}" if slug else code


def _base32(number: int) -> str:
    """80 bits as `base64.b32encode` writes them, in lower case and four times as fast."""
    return "".join([_PAIRS[number >> shift & 1023] for shift in (70, 60, 50, 40, 30, 20, 10, 0)])


def split_for(own: str, shares: Mapping[str, float] | None, origin: str, group: int | None) -> str:
    """Where `--split` deals a sample whose job is for the split `own`."""
    if not shares or own != "train":
        return own
    names = sorted(name for name in shares if shares[name])
    draw = derive("split", printable(origin) if group is None else group) / 2**64
    return names[min(bisect(list(accumulate(shares[name] for name in names)), draw), len(names) - 1)]
