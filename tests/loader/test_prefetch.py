import gc
import subprocess
import sys
import threading
import time
import tracemalloc
from itertools import islice

import fsspec
import numpy as np
import psutil
import pytest
import torch

from tests.loader.sets import load, numbers, write_set
from wdsgen import Mixture, WdsgenWarning, cfg_dropout
from wdsgen.loader.prefetch.arena import Receiver, Sender, open_arena


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    options = {"side": 48, "text": True, "null": np.ones((7, 4)), "shard_size": "1MB", "dtype": "bfloat16"}
    return write_set(tmp_path_factory.mktemp("set"), [150, 70], **options)


@pytest.fixture(scope="module")
def remote(folder):
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), "/prefetch", recursive=True)
    yield "memory://prefetch"
    memory.rm("/prefetch", recursive=True)


def assert_same(found, expected):
    for a, b in zip(found, expected, strict=True):
        assert a.keys() == b.keys()
        assert all(torch.equal(a[key], b[key]) if torch.is_tensor(a[key]) else a[key] == b[key] for key in a)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("options", [{"threads": 3}, {"threads": 2, "processes": True}, {"memory": "100KB"}])
def test_threads_processes_memory_and_storage_change_no_batch(folder, remote, is_remote, options):
    expected = load(folder, 8, cfg_dropout(0.3), threads=0).repeat(2)
    with load(remote if is_remote else folder, 8, cfg_dropout(0.3), **options).repeat(2) as loader:
        assert_same(list(loader), expected)  # all are held, so one that a later batch overwrote would show


def test_workers_take_over_from_threads_only_in_long_work(folder, monkeypatch):
    def children():
        return set(psutil.Process().children())

    before, expected = children(), list(load(folder, 8, threads=0))
    with load(folder, 8, threads=2) as loader:
        assert_same(list(loader), expected)
        assert not children() - before

    monkeypatch.setattr("wdsgen.loader.prefetch.workers._PATIENCE_SECONDS", 1e-9)
    with load(folder, 8, threads=2) as loader:
        held, deadline = list(loader), time.monotonic() + 60
        while not loader._passes.supply._prefetcher._workers.has_taken_over:
            assert time.monotonic() < deadline
            list(loader)
        assert len(children() - before) == 2
        loader.seek(0)
        assert_same(list(loader), expected)
        assert_same(held, expected)  # though the threads' unused memory has been given back


def test_local_and_remote_sets_mix(folder, remote):
    assert_same(load(Mixture([folder, remote]), 8), load(Mixture([folder, folder]), 8))


def test_a_kept_view_outlives_its_batch_and_its_loader(folder):
    with load(folder, 8, processes=True, threads=1, memory="1MB") as loader:
        kept = [(numbers(batch)[0], batch["latents"][0, 0]) for batch in islice(loader, 0, None, 5)]
        for _ in loader:
            pass
    assert all((view == number).all() for number, view in kept)


def test_an_arena_is_used_again_and_overflows_into_copies():
    descriptor = open_arena(1 << 20)
    with open(descriptor):
        sender, receiver = Sender(descriptor), Receiver(descriptor)

    def send(value):
        sender.release(receiver.returned())
        array = sender.allocate((400_000,), np.dtype("u1"))
        array[:] = value
        shared = sender.pack(array)
        return receiver.unpack(shared), len(shared.pickled) > 400_000

    assert [send(value)[1] for value in range(9)] == [False] * 9
    held = [send(value) for value in range(4)]
    assert [(set(array), copied) for array, copied in held] == [
        ({0}, False),
        ({1}, False),
        ({2}, True),
        ({3}, True),
    ]


def test_the_epoch_goes_on_when_a_helper_dies(folder):
    before = set(psutil.Process().children())
    with load(folder, 8, processes=True, threads=1, memory="1MB") as loader:
        batches = list(islice(loader, 2))
        [helper] = set(psutil.Process().children()) - before
        helper.kill()
        with pytest.warns(WdsgenWarning, match="goes on with threads"):
            batches += loader
    assert_same(batches, load(folder, 8))


def test_fifty_epochs_of_abandoned_loaders_leak_nothing(folder, remote):
    process = psutil.Process()

    def run(epochs):
        kept = load(folder, 8, processes=True, threads=1)
        for epoch in range(epochs):
            list(islice(kept, 3))
            list(kept)
            abandoned = load(remote if epoch % 2 else folder, 8, memory="2MB", processes=epoch % 20 == 2)
            next(iter(abandoned))
        del kept, abandoned
        gc.collect()
        return threading.active_count(), process.num_fds(), len(process.children())

    before, kept_bytes = run(3), []
    for _ in range(2):
        tracemalloc.start()
        try:
            assert all(np.less_equal(run(25), before))
            kept_bytes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    # A leak shows in both halves. One of the interpreter's own tables may be resized in either.
    assert min(kept_bytes) < 250_000  # one epoch is 1 MB
    assert not [area for area in process.memory_maps() if "memfd:wdsgen" in area.path]


def test_a_script_that_ends_in_mid_epoch_exits_in_silence(folder):
    script = f"""
import wdsgen
stages = wdsgen.bucket_batch(2), wdsgen.decode()
loaders = [wdsgen.Loader({str(folder)!r}, *stages, processes=p) for p in (False, True)]
iterators = [iter(loader) for loader in loaders]
print([len(next(iterator)["cls"]) for iterator in iterators])
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[2, 2]\n", "")
