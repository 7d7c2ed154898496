"""The limits of a machine: cores, threads, descriptors and memory."""

import os
import resource
import threading
import tracemalloc

import numpy as np
import psutil
import pytest

import wdsgen
from tests.loader.sets import load, numbers, write_set
from wdsgen.loader.prefetch.memory import MemoryPool
from wdsgen.runtime import cores


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """One of 64 cores. Gives a function that writes its control groups' files."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(64)))
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)
    monkeypatch.setattr(cores, "_OWN_CGROUPS", tmp_path / "own")

    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return write


V1 = {"own": "5:memory:/x\n4:cpu,cpuacct:/x", "cpu,cpuacct/x/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 64),
        ({"own": "0::/", "cpu.max": "max 100000"}, 64),
        ({"own": "0::/", "cpu.max": "250000 100000"}, 3),
        ({"own": "0::/pod/job", "pod/cpu.max": "400000 100000", "pod/job/cpu.max": "max 100000"}, 4),
        (V1 | {"cpu,cpuacct/x/cpu.cfs_quota_us": 600000}, 6),
        (V1 | {"cpu,cpuacct/x/cpu.cfs_quota_us": -1}, 64),
    ],
)
def test_a_containers_quota_limits_the_cores(machine, files, expected):
    machine(files)
    assert cores.cpu_count() == cores.cores_of_rank() == expected


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LOCAL_WORLD_SIZE": "8", "WORLD_SIZE": "32"}, 8),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1"}, 16),  # as Lightning starts its ranks
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),3", "SLURM_CPUS_ON_NODE": "32"}, 8),
        ({"LOCAL_WORLD_SIZE": "100"}, 1),
    ],
)
def test_ranks_on_one_machine_share_its_cores(machine, monkeypatch, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cores.cores_of_rank() == expected


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_loader_makes_do_with_the_threads_that_it_gets_or_says_why_not(tmp_path, monkeypatch, allowed):
    loader = load(write_set(tmp_path, [200]), 2, threads=4)
    start, permits = threading.Thread.start, iter(range(allowed))

    def start_or_fail(thread):
        if next(permits, None) is None:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    if allowed:
        assert sorted(number for batch in loader for number in numbers(batch)) == list(range(200))
    else:
        with pytest.raises(wdsgen.WdsgenError, match=r"no further thread.*threads=0"):
            list(loader)


def test_a_mixture_of_many_sets_stays_within_the_limit_on_descriptors(tmp_path):
    folder = write_set(tmp_path, [60], shard_size="8KB")
    usual = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = 2 * psutil.Process().num_fds() + 100
    sets = [folder] * (limit // len(wdsgen.Dataset(folder).urls) + 2)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, usual[1]))
    try:
        assert sum(len(numbers(batch)) for batch in load(wdsgen.Mixture(sets), 16)) == 60 * len(sets)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)


def test_memory_holds_where_a_few_samples_are_far_larger_than_the_rest(tmp_path, monkeypatch):
    with wdsgen.Writer(tmp_path) as writer:
        for i in range(2100):
            writer.write({"latents.npy": np.zeros((4, 256, 256) if i < 100 else (4, 2, 2), np.float16)})
    monkeypatch.setattr(MemoryPool, "allocate", staticmethod(np.empty))  # which tracemalloc can see
    loader = load(tmp_path, 2, memory="8MB", shuffle=False)
    tracemalloc.start()
    try:
        assert sum(len(batch["valid"]) for batch in loader) == 2100
        assert tracemalloc.get_traced_memory()[1] < 8e6
    finally:
        tracemalloc.stop()


def address_space():
    return psutil.Process().memory_info().vms


def test_many_loaders_reserve_no_more_than_they_use_so_that_the_trainer_can_fork(tmp_path):
    with wdsgen.Writer(tmp_path) as writer:
        for i in range(16):
            writer.write({"latents.npy": np.full((4, 32, 32), i, np.float16)})
    list(load(tmp_path, 4, threads=0))
    before = address_space()
    loaders = [load(tmp_path, 4, threads=0, memory="64GB", shuffle=False) for _ in range(40)]
    loaders += [load(tmp_path, 4, threads=0, shuffle=False) for _ in range(40)]
    held = [list(loader) for loader in loaders]
    assert address_space() - before < 1e9
    if not (child := os.fork()):
        os._exit(int(held[-1][-1]["latents"][-1].max()))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 15


@pytest.mark.parametrize("limit", [1 << 20, 50 << 20, 1 << 40])
def test_a_pool_never_lends_a_byte_twice_as_it_grows_and_shrinks(limit):
    pool, held, generator = MemoryPool(limit), {}, np.random.default_rng(0)
    for number in range(1, 200):
        held[number] = pool.allocate((int(2 ** generator.uniform(10, 23)),), np.dtype(np.uint8))
        held[number][:] = number
        if generator.random() < 0.4:
            del held[generator.choice(list(held))]
        if number % 50 == 0:
            assert not pool.trim()
    assert all((array == number).all() for number, array in held.items())
    held.clear()
    assert pool.trim()


def test_a_pool_uses_its_memory_again_and_gives_all_of_it_back():
    pool, before = MemoryPool(1 << 40), address_space()
    places = []
    for _ in range(3):
        held = [pool.allocate((20 << 20,), np.dtype(np.uint8)) for _ in range(30)]
        places.append({array.ctypes.data for array in held})
        assert address_space() - before < 3 * 600 << 20
        del held
    assert places[0] == places[1] == places[2]
    assert pool.trim() and address_space() - before < 100 << 20
