"""Indexes that the cache cannot hold. The cache is made small in their place."""

import fsspec
import numpy as np
import psutil
import pytest

import wdsgen
from tests.loader.sets import load, numbers, plain, write_set
from wdsgen.format import locations


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), [2500, 2000, 1500], shard_size="2MB")


@pytest.fixture
def small_cache(monkeypatch):
    return lambda: monkeypatch.setattr(locations, "_CACHED_BYTES", 60_000)


@pytest.mark.parametrize("shuffle", [True, "full", False])
def test_it_gives_the_same_batches_and_reads_little_of_the_index(folder, small_cache, shuffle):
    def epoch():
        loader = load(folder, 8, shuffle=shuffle, threads=0)
        before = psutil.Process().io_counters().read_chars
        return list(map(plain, loader)), psutil.Process().io_counters().read_chars - before

    expected, with_a_whole_cache = epoch()
    small_cache()
    found, read = epoch()
    assert found == expected
    assert read - with_a_whole_cache < 500 * 6000


def test_a_remote_set_gives_the_same_batches(folder, small_cache):
    expected = list(map(plain, load(folder, 64)))
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/large-index", recursive=True)
    small_cache()
    assert list(map(plain, load("memory://large-index", 64))) == expected
    memory.rm("/large-index", recursive=True)


@pytest.mark.parametrize("fault", ["bit", "swap", "cut"])
def test_a_damaged_row_is_an_error(tmp_path, small_cache, fault):
    [file] = write_set(tmp_path, [1500]).rglob("*locations*.bin")
    data = bytearray(file.read_bytes())
    size = len(data) // 1500
    if fault == "bit":
        data[700 * size + 33] ^= 1  # in its class, which no other checksum covers
    elif fault == "swap":
        data[: 2 * size] = data[size : 2 * size] + data[:size]
    file.write_bytes(data[: -1 if fault == "cut" else None])
    small_cache()
    with pytest.raises(wdsgen.WdsgenError, match="locations"):
        list(load(tmp_path, 8, shuffle="full"))


def test_removed_samples_leave_the_order_that_a_filter_gives(tmp_path):
    write_set(tmp_path, [400], side=3)
    with wdsgen.Writer(tmp_path, append=True) as writer:
        for number in range(400, 700):
            writer.write(
                {"latents.npy": np.full((1, 3, 4 + number // 550), number, np.float32), "cls": number % 7}
            )
    filtered = load(wdsgen.Dataset(tmp_path, where=lambda s: s.cls > 1), 8)
    wdsgen.remove(tmp_path, where=lambda s: s.cls <= 1)
    found = [numbers(batch) for batch in load(tmp_path, 8)]
    assert found == [numbers(batch) for batch in filtered]
    assert sorted(number for batch in found for number in batch) == [n for n in range(700) if n % 7 > 1]
