"""Small sets to change, and what they hold as plain values."""

import numpy as np
import webdataset as wds

import wdsgen
from tests.sets import write


def sample(i):
    return {
        "__key__": f"k{i:03d}",
        "latents.npy": np.full((2, 2, 2 + 2 * (i % 2)), i, np.float32),
        "caption.txt": f"{'cat' if i % 3 else 'dog'} {i}",
        "json": {"aesthetic": i % 10},
    }


def make(root, numbers=range(12), **options):
    return write(root, map(sample, numbers), **{"shard_size": "16kB"} | options)


def keys(root, *arguments, **options):
    return sorted(one["__key__"] for one in wdsgen.Dataset(root, *arguments, **options))


def column(root, name, *arguments, **options):
    """By key, as `where` sees it, without the samples that have no value."""
    found = {}

    def look(s):
        found.update(zip(s.key.tolist(), s[name].tolist(), strict=True))
        return s.position >= 0

    wdsgen.Dataset(root, *arguments, where=look, **options)
    return {key: value for key, value in found.items() if value == value}


def by_webdataset(root, split="train"):
    urls = sorted(map(str, (root / split).glob("*.tar")))
    return list(wds.WebDataset(urls, shardshuffle=False))


def number_in(batch):
    return batch["latents"].flatten(1)[:, 0]
