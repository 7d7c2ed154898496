"""A sample's key, group and split. They follow from the sample alone, so they stay as the source grows."""

import re
import unicodedata
from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate, product

from xxhash import xxh3_128_intdigest

from wdsgen.codecs.fields import ROWS, decode_value
from wdsgen.codecs.integer import GROUP, group_id
from wdsgen.conversion.identity import file_in
from wdsgen.format.stacked import row_key, stacked_values
from wdsgen.jobs.samples import valid_text
from wdsgen.plan.hashing import derive
from wdsgen.write.sample import Sample

_SLUG = 24
_PAIRS = ["".join(pair) for pair in product("abcdefghijklmnopqrstuvwxyz234567", repeat=2)]


def key_of(sample: Sample, origin: str) -> str:
    """The key that it had in a set. Or else a key that starts readably and is unique by its origin's hash."""
    if sample.key:
        return sample.key
    code = _base32(xxh3_128_intdigest(origin.encode("utf-8", "backslashreplace")) >> 48)
    if not sample.name:
        return code
    text = unicodedata.normalize("NFKD", str(sample.name)).encode("ascii", "ignore").decode()
    slug = re.sub(r"[^A-Za-z0-9]+", "-", text)[-_SLUG:].strip("-")
    return f"{slug}-{code}" if slug else code


def row_keys(sample: Sample, key: str) -> list[str]:
    """The key of each row of a stacked record that has `key`. Any other sample has only `key`."""
    if ROWS not in sample.fields:
        return [key]
    return [row_key(key, row) for row in range(len(stacked_values(sample.fields)[1]))]


def row_origins(sample: Sample, origin: str) -> Sequence[str]:
    """The origin of each row of a stacked record. Any other sample has only `origin`."""
    if ROWS not in sample.fields:
        return [origin]
    return sample.origins(origin, len(stacked_values(sample.fields)[1]))


def group_of(sample: Sample) -> int | None:
    if sample.group is not None:
        return group_id(sample.group)
    return decode_value(GROUP, sample.fields[GROUP]) if GROUP in sample.fields else None


def _base32(number: int) -> str:
    """80 bits as `base64.b32encode` writes them, in lower case and four times as fast."""
    return "".join([_PAIRS[number >> shift & 1023] for shift in (70, 60, 50, 40, 30, 20, 10, 0)])


def split_for(
    own: str, shares: Mapping[str, float] | None, origin: str, group: int | None, subject: int | None
) -> str:
    """Where `--split` deals a sample of a job for `own`: by its group, else its file, else its subject."""
    if not shares or own != "train":
        return own
    names = sorted(name for name in shares if shares[name])
    known_by = file_in(valid_text(origin)) or subject or valid_text(origin)
    draw = derive("split", known_by if group is None else group) / 2**64
    return names[min(bisect(list(accumulate(shares[name] for name in names)), draw), len(names) - 1)]
