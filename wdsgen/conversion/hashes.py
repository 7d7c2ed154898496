"""Hashes of what samples were made from, by which `--update` tells what has changed.

Users' sets hold these, so what goes into them must not change: see tests/test_stored_identifiers.py.
"""

from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.tensor import npy
from wdsgen.format.producers import BY, GIVEN
from wdsgen.sources.base import InputChunk
from wdsgen.storage.large import LargeBytes, blocks
from wdsgen.write.sample import Sample
from wdsgen.write.shard import SOURCE_POSITION

CHUNK = "hash:chunk"
"""The column of a hash of the sample's chunk: its files' names, sizes and times. It needs no reading."""
CHUNK_SAMPLES = "chunk:samples"
"""How many samples that chunk had. If the set has fewer, some were skipped or removed."""
CONTENT = "hash:content"
"""A hash of the sample as the source gave it, and of the options that bear on how it is stored."""
SUBJECT = "hash:subject"
"""A hash of the sample's picture as the source gave it, or else of its latents, or else of its text."""
_NOT_CONTENT = (CHUNK, CHUNK_SAMPLES, CONTENT, SUBJECT, SOURCE_POSITION, BY, GIVEN)
"""The columns, by name or prefix, that tell about a sample's past and not about the sample."""
_HASHED_OF_A_CHUNK = 8
"""The later fields of a chunk only say which job it goes to."""
_PLAIN = {str, int, float, bool, type(None)}


def chunk_hash(basis: str, chunk: InputChunk[Any]) -> int:
    return xxh3_64_intdigest(f"{basis}{chunk[:_HASHED_OF_A_CHUNK]!a}".encode())


def content_hash(basis: str, sample: Sample) -> int:
    digest = xxh3_64(basis.encode())
    _feed_items(digest, sample.fields.items() if sample.hash_order == "*" else _content(sample))
    return digest.intdigest()


def value_hash(basis: str, value: Any) -> int:
    """The hash of any value that a sample can hold."""
    digest = xxh3_64(basis.encode())
    _feed(digest, value)
    return digest.intdigest()


def _content(sample: Sample) -> Iterator[tuple[str, Any]]:
    """The sample's values with their labels, in its `hash_order`."""
    order = _labels(sample.hash_order)
    for label in order:
        if label == "*":
            yield from ((name, value) for name, value in sample.fields.items() if name not in order)
        elif label in sample.fields:
            yield label, sample.fields[label]
        elif label == "__key__":
            yield label, sample.name
        elif label == "__stored_key__":
            yield label, sample.key
        elif label == "__columns__":
            yield label, list(map(_content_columns, sample.row_columns)) or _content_columns(sample.columns)
        elif label == "__group__" and sample.group is not None:
            yield label, sample.group


def _content_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in columns.items() if not name.startswith(_NOT_CONTENT)}


@lru_cache
def _labels(order: str) -> list[str]:
    return order.split()


def _feed_items(digest: xxh3_64, items: Iterable[tuple[Any, Any]]) -> None:
    digest.update(b"{")
    for name, item in items:
        if type(item) in _PLAIN:
            digest.update(b"%a:%a," % (name, item))
        else:
            digest.update(b"%a:" % (name,))
            _feed(digest, item)
    digest.update(b"}")


def _feed(digest: xxh3_64, value: Any) -> None:
    if isinstance(value, dict):
        _feed_items(digest, value.items())
    elif isinstance(value, npy.Buffer):
        digest.update(b"%d:" % len(value))
        digest.update(value)
    elif isinstance(value, LargeBytes):
        digest.update(b"%d:" % len(value))
        for block in blocks(value):
            digest.update(block)
    elif isinstance(value, list | tuple):
        digest.update(b"[")
        for item in value:
            _feed(digest, item)
        digest.update(b"]")
    elif isinstance(value, Image.Image):
        _feed(digest, [value.mode, value.size, value.getpalette(), value.info, value.tobytes()])
    elif isinstance(value, np.ndarray) or npy.is_tensor(value):
        array = npy.to_array(value)
        digest.update(npy.make_header(array.dtype, array.shape))
        digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    else:
        digest.update(b"%a," % (value,))
