"""The cache on its own. test_loading.py has it in a Loader."""

import os
import pickle
import random
import signal
import subprocess
import sys
import time

import pytest

from tests.storage.helpers import noise
from wdsgen import WdsgenError
from wdsgen.runtime.errors import WdsgenWarning
from wdsgen.storage.cache import CHUNK, Cache

SIZE = 10 * CHUNK + 123

# Reads random ranges of 12 files through the cache, and checks each. It can die between its two writes.
READER = """if True:
    import os, random, signal, sys
    from wdsgen.storage.cache import Cache
    folder, limit, seed, writes = sys.argv[1], *map(int, sys.argv[2:])
    files = [random.Random(number).randbytes(700_000) for number in range(12)]
    # As a run that began later than any use, it may evict every entry.
    cache, draw, write = Cache(folder, limit, began=2**63), random.Random(seed), os.pwrite

    def mortal(descriptor, data, at):
        global writes
        if (writes := writes - 1) == 0:
            write(descriptor, data[: len(data) // 2 + 1], at)
            os.kill(os.getpid(), signal.SIGKILL)
        return write(descriptor, data, at)

    os.pwrite = mortal
    for _ in range(400):
        number, start = draw.randrange(12), draw.randrange(600_000)
        data, stop = files[number], start + draw.randrange(1, 100_000)
        assert cache.read(str(number), len(data), start, stop, lambda a, b: data[a:b]) == data[start:stop]
"""


class File:
    def __init__(self, name, seed=0):
        self.name, self.data, self.fetched = name, noise(SIZE, seed), 0

    def check(self, cache, start=0, stop=SIZE):
        """Read through the cache. Gives how many bytes had to be fetched."""
        self.fetched = 0
        assert cache.read(self.name, SIZE, start, stop, self._fetch) == self.data[start:stop]
        return self.fetched

    def _fetch(self, start, stop):
        self.fetched += stop - start
        return self.data[start:stop]


def used(folder):
    return sum(path.stat().st_blocks * 512 for path in folder.iterdir())


def reader(folder, limit, seed, writes=0):
    return subprocess.Popen([sys.executable, "-c", READER, *map(str, (folder, limit, seed, writes))])


def test_any_range_is_right_and_no_byte_is_fetched_twice(tmp_path):
    cache, file, draw = Cache(tmp_path, "1GB"), File("a"), random.Random(0)
    edges = [0, 1, CHUNK - 1, CHUNK, CHUNK + 1, 3 * CHUNK, 5 * CHUNK + 7, 10 * CHUNK, SIZE - 1, SIZE]
    fetched = sum(file.check(cache, *sorted(draw.sample(edges, 2))) for _ in range(100))
    assert fetched + file.check(Cache(tmp_path, "1GB")) == SIZE


def age(folder):
    """Some file systems keep coarse times."""
    for entry in folder.iterdir():
        os.utime(entry, (0, entry.stat().st_mtime - 10))


def test_the_limit_holds_and_what_earlier_runs_used_longest_ago_goes_first(tmp_path):
    limit, files = int(3.5 * SIZE), [File(str(number), number) for number in range(8)]
    (tmp_path / "notes.txt").touch()
    for file in files:
        cache = Cache(tmp_path, limit)
        file.check(cache)
        age(tmp_path)
        assert files[0].check(cache) == 0
        age(tmp_path)
        assert used(tmp_path) <= limit
    assert [file.check(cache) for file in (files[7], files[6], files[1])] == [0, 0, SIZE]
    assert (tmp_path / "notes.txt").exists()


def test_a_cache_smaller_than_the_set_saves_its_share_of_each_later_epoch(tmp_path):
    limit, files = 3 * SIZE, [File(str(number), number) for number in range(12)]
    samples = [(file, at, min(at + 5000, SIZE)) for file in files for at in range(0, SIZE, 5000)]
    cache, fetched = Cache(tmp_path, limit), []
    time.sleep(0.02)  # a tick of the file system's clock
    for epoch in range(3):
        random.Random(epoch).shuffle(samples)
        cache = pickle.loads(pickle.dumps(cache))  # as a DataLoader's new worker gets it
        fetched.append(sum(file.check(cache, start, stop) for file, start, stop in samples))
    assert fetched[0] < 12 * SIZE + limit / 4
    assert max(fetched[1:]) < 12 * SIZE - 0.8 * limit
    assert used(tmp_path) <= limit


def test_a_range_larger_than_the_cache_is_read_and_not_kept(tmp_path):
    assert File("a").check(Cache(tmp_path, 2 * CHUNK)) == SIZE
    assert used(tmp_path) == 0


@pytest.mark.parametrize(
    ("damage", "lost"),
    [
        (lambda data: data[:-200] + bytes([data[-200] ^ 1]) + data[-199:], CHUNK),
        (lambda data: bytes([data[0] ^ 1]) + data[1:], CHUNK),
        (lambda data: data[:-1], 123),
        (lambda data: data[:5], SIZE),
        (lambda data: noise(len(data), 9), SIZE),
    ],
)
def test_a_damaged_entry_is_fetched_again_and_mended(tmp_path, damage, lost):
    cache, file = Cache(tmp_path, "1GB"), File("a")
    file.check(cache)
    [entry] = tmp_path.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [file.check(cache), file.check(cache)] == [lost, 0]


def test_processes_share_a_cache_that_is_too_small_and_some_are_killed_in_mid_write(tmp_path):
    limit = 4_000_000
    readers = [reader(tmp_path, limit, seed, writes) for seed, writes in enumerate([0, 0, 0, 21, 22])]
    assert [process.wait() for process in readers] == [0, 0, 0, -signal.SIGKILL, -signal.SIGKILL]
    assert limit / 2 < used(tmp_path) < limit + len(readers) * 3 * CHUNK


@pytest.mark.parametrize("writes", [5, 6])
def test_what_a_killed_process_left_is_never_served(tmp_path, writes):
    assert reader(tmp_path, 10**9, 0, writes).wait() == -signal.SIGKILL
    assert reader(tmp_path, 10**9, 0).wait() == 0


def test_a_cache_that_cannot_be_written_warns_once_and_reading_goes_on(tmp_path):
    (tmp_path / "file").touch()
    cache = Cache(tmp_path / "file" / "cache", "1GB")
    with pytest.warns(WdsgenWarning, match="Cannot write to the cache") as warnings:
        assert [File("a").check(cache, 10, 30) for _ in range(3)] == [20] * 3
    assert len(warnings) == 1


def test_a_cache_must_be_local():
    with pytest.raises(WdsgenError, match="cache_dir must be the path of a local folder"):
        Cache("s3://bucket/cache", "1GB")
