"""Training goes on while a set changes."""

import json
import os
import shutil
import subprocess
import sys
import warnings
from itertools import islice
from pathlib import Path

import pytest

import wdsgen
from tests.format.sets import copy_of_format_1, sample_like_format_1, write
from tests.loader.sets import load, numbers, plain
from tests.test_first_release import FROZEN, LOADERS, described
from wdsgen import Dataset, Mixture, WdsgenError, WdsgenWarning


def epoch(loader):
    return sorted(number for batch in loader for number in numbers(batch))


@pytest.fixture
def root(tmp_path):
    return write(tmp_path / "set", range(12))


@pytest.mark.parametrize("processes", [False, True])
def test_a_loader_stays_on_its_version_and_a_new_one_moves_on(root, processes):
    with load(root, 2, processes=processes, threads=1) as loader:
        first = numbers(next(iter(loader)))
        write(root, range(12, 20), append=True)
        assert sorted(first + epoch(loader)) == epoch(loader) == list(range(12))
    newest = load(root, 2)
    newest.set_epoch(loader.epoch)
    assert (newest.epoch, epoch(newest)) == (2, list(range(20)))


@pytest.mark.parametrize(
    "source",
    [
        lambda root: root,
        lambda root: Dataset(root, where=lambda s: s.key != "k3"),
        lambda root: Mixture([root, root], repeats=[1, 2]),
    ],
    ids=["url", "where", "mixture"],
)
def test_a_restored_state_goes_back_to_its_version(root, source):
    loader = load(source(root), 2)
    list(islice(loader, 2))
    state = json.loads(json.dumps(loader.state_dict()))
    expected = [plain(batch) for _ in range(2) for batch in loader]
    write(root, range(12, 20), append=True)
    resumed = load(source(root), 2)
    assert len(resumed) > len(loader)
    resumed.load_state_dict(state)
    assert resumed.state_dict() == state and len(resumed) == len(loader)
    assert [plain(batch) for _ in range(2) for batch in resumed] == expected


def test_a_state_of_the_first_release_resumes_after_an_append(tmp_path):
    root = write(copy_of_format_1(tmp_path / "set"), [20, 21], sample_like_format_1, append=True)
    saved = json.loads((FROZEN / "states.json").read_text())["buckets"]
    loader = wdsgen.Loader(root, *LOADERS["buckets"](None)[1:], seed=7, rank=1, world_size=2)
    loader.load_state_dict(saved["state"])
    assert ", ".join(map(described, loader)) == saved["rest"]


def test_a_version_that_is_gone_is_named(root):
    running, opened = load(root, 2, threads=0), Dataset(root)
    opened[0]
    state = running.state_dict()
    write(root, range(20, 32), overwrite=True)
    fresh = load(root, 2)
    for action in (
        lambda: list(running),
        lambda: list(opened),
        lambda: Dataset(root, version=1),
        lambda: fresh.load_state_dict(state),
    ):
        with pytest.raises(WdsgenError, match=r"Version 1 of .* was deleted by --overwrite.* only version 2"):
            action()
    assert epoch(fresh) == list(range(20, 32))
    with pytest.raises(WdsgenError, match=r"Version 3 of .* does not exist"):
        Dataset(root, version=3)


def test_a_state_resumes_where_the_same_samples_were_written_again(root):
    loader = load(root, 2)
    next(iter(loader))
    state, expected = loader.state_dict(), list(map(plain, loader))
    resumed = load(write(root, range(12), overwrite=True), 2)
    resumed.load_state_dict(state)
    assert list(map(plain, resumed)) == expected


def test_a_state_of_another_set_is_refused_and_the_loader_stays_as_it_was(root, tmp_path):
    state = load(write(tmp_path / "other", range(30, 42)), 2).state_dict()
    loader = load(write(root, [12, 13], append=True), 2)
    with pytest.raises(WdsgenError, match="another order"):
        loader.load_state_dict(state)
    assert epoch(loader) == list(range(14))


def test_ranks_that_cannot_compare_versions_warn_of_a_fresh_change(root, tmp_path):
    def warned(source, world_size=2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", WdsgenWarning)
            next(iter(load(source, 2, rank=0, world_size=world_size)))
        return any("other ranks may have opened an earlier one" in str(one.message) for one in caught)

    assert not warned(root)
    write(root, [12], append=True)
    assert warned(root) and not warned(Dataset(root, version=2)) and not warned(root, 1)
    long_ago = shutil.copytree(root, tmp_path / "old", copy_function=shutil.copyfile)
    os.utime(long_ago / ".wdsgen/versions/000002.json", (0, 0))
    assert not warned(long_ago)


JOB = """
import json, os, sys, warnings
import torch.distributed as dist
from tests.format.sets import write
from tests.loader.sets import load, numbers

root, meeting = sys.argv[1:]
warnings.simplefilter("ignore")
early = load(root, 1)
rank = int(not os.fork())
if rank:  # it opens after a commit, and before torch.distributed is there
    early = load(write(root, [12, 13], append=True), 1)
composed = early.compose()
dist.init_process_group("gloo", init_method=f"file://{meeting}", rank=rank, world_size=2)
len(early)
loaders = [early, composed]
for turn in range(2):  # and the same after it
    if rank == turn:
        loaders.append(load(root, 1))
        write(root, [20 + turn], append=True)
    dist.barrier()
    if rank != turn:
        loaders.append(load(root, 1))
    dist.barrier()
seen = [[one.state_dict()["version"], [n for batch in one for n in numbers(batch)]] for one in loaders]
os.write(1, json.dumps(seen).encode() + b"\\n")
dist.destroy_process_group()
os._exit(0 if rank else os.wait()[1] != 0)
"""


def test_ranks_that_open_a_set_around_a_commit_agree_through_torch_distributed(root, tmp_path):
    command = [sys.executable, "-c", JOB, str(root), str(tmp_path / "meeting")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    job = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True, timeout=300
    )
    assert job.returncode == 0, job.stderr
    ranks = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("[[")]
    samples = {1: [*range(12)], 2: [*range(14)], 3: [*range(14), 20]}
    for (version, own), (other_version, others) in zip(*ranks, strict=True):
        assert version == other_version and sorted(own + others) == samples[version]
    assert [version for version, _ in ranks[0][2:]] == [2, 3]
