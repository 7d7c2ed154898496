"""A set in which one sample has secrets, and a search for them that knows nothing of the format."""

import io

import numpy as np
import pyarrow.parquet as pq

import wdsgen
from tests.sets import files, plain, write

KEY, SCORE = "secret-key", 0.123456789
VALUES = np.arange(7001, 7009, dtype=np.float32)
SECRETS = [b"secret", VALUES.tobytes(), str(SCORE).encode()]


def sample(i):
    if i == 7:
        latents, about = VALUES.reshape(2, 2, 2), {"hpsv2": SCORE, "by": "secret author"}
        return {"__key__": KEY, "latents.npy": latents, "caption.txt": "a secret cat", "json": about}
    latents = np.full((2, 2, 2 + 2 * (i % 3 == 0)), i, np.float32)
    caption = f"a {'cat' if i % 2 else 'dog'} {i}"
    return {"__key__": f"k{i:03d}", "latents.npy": latents, "caption.txt": caption, "json": {"hpsv2": i / 50}}


def make(root, count=24, **options):
    return write(root, map(sample, range(count)), **{"shard_size": "20kB"} | options)


def holders(contents, secrets=SECRETS):
    """The names of the files that have a secret. `contents` is a folder, or the bytes of files by name."""
    found = []
    for name, data in (contents if isinstance(contents, dict) else files(contents)).items():
        if data.startswith(b"PAR1") and data.endswith(b"PAR1"):
            data += repr(pq.read_table(io.BytesIO(data)).to_pylist()).encode()
        if any(secret in data for secret in secrets):
            found.append(name)
    return found


def every_version(root, **options):
    """By version, split and key, each sample as plain values. Every version must be sound."""
    found = {}
    for version in range(1, wdsgen.Dataset(root, **options).version + 1):
        assert not wdsgen.verify(root, version=version, **options).problems
        for split in wdsgen.Dataset(root, version=version, **options).splits:
            dataset = wdsgen.Dataset(root, split, version=version, **options)
            samples = [dataset[number] for number in range(len(dataset))]
            found |= {(version, split, one["__key__"]): plain(one | {"group": 0}) for one in samples}
    return found


def without(samples, *keys, last=None):
    return {
        name: one
        for name, one in samples.items()
        if name[2] not in keys and (last is None or name[0] <= last)
    }
