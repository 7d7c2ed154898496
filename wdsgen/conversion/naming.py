"""A sample's key and split. Both follow from the sample alone, so they stay as the source grows."""

import re
import unicodedata
from base64 import b32encode
from bisect import bisect
from collections.abc import Mapping
from itertools import accumulate

from xxhash import xxh3_128_digest

from wdsgen.plan.hashing import derive
from wdsgen.sources.base import Sample

_SLUG = 24


def printable(origin: str) -> str:
    """A file's name may hold bytes that are not UTF-8."""
    return origin if origin.isascii() else origin.encode("utf-8", "backslashreplace").decode()


def key_of(sample: Sample, origin: str) -> str:
    """The key that it had in a set. Or else one that starts readably, and is unique by its origin's hash."""
    if stored := sample.get("__stored_key__"):
        return stored
    code = b32encode(xxh3_128_digest(origin.encode("utf-8", "backslashreplace"))[:10]).decode().lower()
    text = unicodedata.normalize("NFKD", str(sample.get("__key__") or "")).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9]+", "-", text)[-_SLUG:].strip("-")
    return f"{slug}-{code}" if slug else code


def split_for(own: str, shares: Mapping[str, float] | None, origin: str, group: int | None) -> str:
    """Where `--split` deals a sample whose job is for the split `own`."""
    if not shares or own != "train":
        return own
    names = sorted(name for name in shares if shares[name])
    draw = derive("split", printable(origin) if group is None else group) / 2**64
    return names[min(bisect(list(accumulate(shares[name] for name in names)), draw), len(names) - 1)]
