"""The samples that a user has removed, which `--update` must not bring back from the source."""

from collections.abc import Iterable

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.format.manifest import Manifest
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes
from wdsgen.storage.location import Location


def sample_hash(split: str, key: str) -> int:
    return xxh3_64_intdigest(f"{split}:{key}".encode())


def write_removed(root: Location, folder: str, samples: Iterable[tuple[str, str]]) -> SideFile:
    """Each sample is a split and a key."""
    hashes = np.fromiter((sample_hash(*sample) for sample in samples), "<u8")
    return write_side_bytes(root, folder, "removed.bin", hashes.tobytes())


def read_removed(root: Location, manifest: Manifest) -> set[int]:
    """The `sample_hash` of every removed sample."""
    data = b"".join(SideFileReader(root, file).read() for file in manifest.removed)
    return set(np.frombuffer(data, "<u8").tolist())
