"""Hashes of what samples were made from, by which `--update` tells what has changed."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image
from xxhash import xxh3_64, xxh3_64_intdigest

from wdsgen.codecs.tensor import npy
from wdsgen.sources.base import InputChunk, Sample
from wdsgen.write.shard import SOURCE_POSITION

CHUNK = "hash:chunk"
"""The column of a hash of the sample's chunk: its files' names, sizes and times. It needs no reading."""
CHUNK_SAMPLES = "chunk:samples"
"""How many samples that chunk had. If the set has fewer, some were skipped or removed."""
CONTENT = "hash:content"
"""A hash of the sample as the source gave it, and of the options that bear on how it is stored."""

_NOT_CONTENT = {"__notes__", "__origins__", CHUNK, CHUNK_SAMPLES, CONTENT, SOURCE_POSITION}
_PLAIN = {str, int, float, bool, type(None)}


def chunk_hash(basis: str, chunk: InputChunk) -> int:
    return xxh3_64_intdigest(f"{basis}{tuple(chunk)!a}".encode())


def value_hash(basis: str, value: Any) -> int:
    """Of a sample, or of any value that one can hold."""
    digest = xxh3_64(basis.encode())
    _feed(digest, value)
    return digest.intdigest()


def with_columns(sample: Sample, columns: Mapping[str, Any]) -> Sample:
    """The sample with further values for the catalog, in each of its rows if it is stacked."""
    if not (own := sample.get("__columns__")):
        return {**sample, "__columns__": columns}
    merged = {**own, **columns} if isinstance(own, Mapping) else [{**row, **columns} for row in own]
    return {**sample, "__columns__": merged}


def _feed(digest: xxh3_64, value: Any) -> None:
    if isinstance(value, dict):
        digest.update(b"{")
        for name, item in value.items():
            if name in _NOT_CONTENT:
                continue
            if type(item) in _PLAIN:
                digest.update(b"%a:%a," % (name, item))
            else:
                digest.update(b"%a:" % (name,))
                _feed(digest, item)
        digest.update(b"}")
    elif isinstance(value, npy.Buffer):
        digest.update(b"%d:" % len(value))
        digest.update(value)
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
