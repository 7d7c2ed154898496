"""What the storage tests share."""

import re
import tarfile
from functools import cache
from itertools import cycle
from pathlib import Path

import numpy as np
import pytest

import wdsgen
from tests.servers import Drop, Refuse, Store

BUCKETS = ("s3", "gcs")
EVERY = (*BUCKETS, "http")


def on(*servers):
    """Run a test with its `remote` on each of these servers."""
    return pytest.mark.parametrize("remote", servers, indirect=True)


filesystem = cache(Store.filesystem)


class Remote:
    """wdsgen reaches it through the proxy. The methods go round both wdsgen and the proxy."""

    def __init__(self, proxy, name, served):
        self.proxy, self.url, self.options = proxy, f"{proxy.url}/{name}", proxy.options
        self.scheme = proxy.store.scheme
        self._folder = served / name if self.scheme == "http" else None
        self._fs = None if self._folder else filesystem(proxy.store)
        self._root = f"bucket/{name}"

    def put(self, name, data):
        if self._folder:
            (self._folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self._folder / name).write_bytes(data)
        else:
            self._fs.pipe_file(f"{self._root}/{name}", data)
        return f"{self.url}/{name}"

    def upload(self, folder, to="set"):
        for name, data in contents(folder).items():
            self.put(f"{to}/{name}", data)
        return f"{self.url}/{to}"

    def contents(self, folder="set"):
        if self._folder:
            return contents(self._folder / folder)
        root = f"{self._root}/{folder}/"
        return {path.removeprefix(root): self._fs.cat_file(path) for path in self._fs.find(root)}

    def shard_bytes(self):
        return sum(size for path, size in self.proxy.bytes_by_path.items() if path.endswith(".tar"))


def contents(folder):
    files = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def tars(files):
    return {name: data for name, data in files.items() if name.endswith(".tar")}


def noise(size, seed=0):
    return np.random.default_rng(seed).bytes(size)


def write_latents(dest, samples=240, sides=(16, 24), seed=0, shard_size="200KB", **options):
    random = np.random.default_rng(seed)
    with wdsgen.Writer(dest, shard_size=shard_size, **options) as writer:
        for i in range(samples):
            side = sides[i * len(sides) // samples]
            writer.write({"latents.npy": random.random((4, 16, side)).astype(np.float16), "cls": i % 10})
    return dest


def members(files):
    """By tarfile: the name and bytes of everything in these tars."""
    found = []
    for file in files:
        with tarfile.open(file) if isinstance(file, Path) else tarfile.open(fileobj=file) as tar:
            found += [(member.name, tar.extractfile(member).read()) for member in tar]
    return found


def as_members(samples):
    return [
        (f"{sample['__key__']}.{name}", bytes(data))
        for sample in samples
        for name, data in sample.items()
        if not name.startswith("__")
    ]


def bits(batches):
    """Batches in a form that == compares bit for bit."""

    def plain(value):
        return (value.dtype, value.shape, value.numpy().tobytes()) if hasattr(value, "numpy") else value

    return [{key: plain(value) for key, value in batch.items()} for batch in batches]


def first(*faults, when=lambda request: True):
    """These faults for the first requests that `when` accepts, and then none."""
    waiting = iter(faults)
    return lambda request: next(waiting, None) if when(request) else None


def bad_network(*faults):
    """Spoils the first try of every request, with each kind of fault in turn."""
    kinds, seen = cycle(faults or (Drop(300), Refuse(503), Drop(), Refuse(500), Drop(70_000))), set()

    def spoil(request):
        end = request.headers.get("Range", "").partition("-")[2]
        key = (request.method, request.path, re.sub(r"X-Amz-[^&]*", "", request.query), end)
        fault = None if key in seen else next(kinds)
        seen.add(key)
        return fault

    return spoil


def is_for_shard(request):
    return request.path.endswith(".tar")


def is_change(request):
    return request.method in ("PUT", "POST", "DELETE")
