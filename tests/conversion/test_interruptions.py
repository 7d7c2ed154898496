"""However a conversion is cut short, nothing looks finished, and a rerun gives an unbroken run's bytes."""

import json
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import wdsgen
from tests.pictures import scene
from tests.sets import files, stored, visible, write

OPTIONS = {"shard_size": "12kB", "split": "train=0.7,val=0.3", "workers": 1}
ENDS = {"kill": "killed", "ctrl-c": "interrupted"}


@pytest.fixture(scope="module")
def src(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos")
    for i in range(12):
        scene(16 + i % 3 * 8, 16, seed=i).save(folder / f"{i}.jpg")
        (folder / f"{i}.txt").write_text(f"picture {i}")
    return folder


@pytest.fixture(scope="module")
def unbroken(src, tmp_path_factory):
    dest = tmp_path_factory.mktemp("unbroken")
    assert wdsgen.convert(src, dest, **OPTIONS).shards > 3
    return files(dest)


@pytest.fixture(scope="module")
def attempt(src):
    command = [sys.executable, "-B", "-m", "tests.conversion.interrupter"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], text=True, **pipes) as server:

        def attempt(dest, fault=None, clock=None, at=None, src=src, **options):
            order = {"src": str(src), "dest": str(dest), "options": OPTIONS | options}
            order |= {"fault": fault, "clock": clock, "at": at}
            print(json.dumps(order), file=server.stdin, flush=True)
            return json.loads(server.stdout.readline())

        yield attempt


def assert_unfinished_or_whole(dest, *wholes):
    """Other readers take every file outside `.wdsgen` for data, so each must be a whole shard."""
    assert all(any(whole.get(name) == data for whole in wholes) for name, data in visible(dest).items())
    try:
        splits = wdsgen.Dataset(dest).splits
    except wdsgen.WdsgenError as error:
        assert "unfinished" in str(error) and not visible(dest) and len(wholes) == 1
        return
    tars = [Path(url).read_bytes() for split in splits for url in wdsgen.Dataset(dest, split).urls]
    assert tars in [
        [whole[name] for name in sorted(whole, key=train_first) if name.endswith(".tar")] for whole in wholes
    ]
    assert not wdsgen.verify(dest).problems


def train_first(name):
    return not name.startswith("train"), name


def assert_recovers(src, dest, unbroken):
    assert_unfinished_or_whole(dest, unbroken)
    report = wdsgen.convert(src, dest, **OPTIONS)
    # A manifest's temporary file could be a live writer's, so only `compact --prune` deletes it.
    is_left = re.compile(r"\.wdsgen/(versions/)?\w+\.partial").fullmatch
    assert {name: data for name, data in files(dest).items() if not is_left(name)} == unbroken
    return report


def some_points(attempt, tmp_path, clock, count, seed):
    ticks = attempt(tmp_path / "counted", clock=clock)["ticks"]
    # The number of calls varies a little with the threads, so the last few may never come.
    points = range(1, ticks + 1 if clock == "change" else int(ticks * 0.97))
    return sorted(random.Random(seed).sample(points, min(count, len(points))))


@pytest.mark.parametrize(
    ("fault", "clock", "count"),
    [("kill", "change", 30), ("kill", "call", 8), ("ctrl-c", "change", 10), ("ctrl-c", "call", 10)],
)
def test_a_signal_at_any_point_loses_nothing(src, unbroken, attempt, tmp_path, fault, clock, count):
    reused = 0
    for at in some_points(attempt, tmp_path, clock, count, seed=fault):
        dest = tmp_path / str(at)
        assert attempt(dest, fault, clock, at)["end"] == ENDS[fault], at
        reused += assert_recovers(src, dest, unbroken).reused
    assert reused


def test_reruns_that_are_killed_in_turn_still_arrive(src, unbroken, attempt, tmp_path):
    rng = random.Random(0)
    for _ in range(10):
        assert attempt(tmp_path, "kill", "change", rng.randint(1, 45))["end"] in ("killed", "finished")
        assert_unfinished_or_whole(tmp_path, unbroken)
    assert_recovers(src, tmp_path, unbroken)


@pytest.mark.parametrize("fault", ["kill", "ctrl-c"])
def test_a_rerun_can_start_at_once_after_a_run_with_workers(src, unbroken, attempt, tmp_path, fault):
    assert attempt(tmp_path, fault, "progress", 1, workers=2)["end"] == ENDS[fault]
    assert wdsgen.convert(src, tmp_path, **OPTIONS).reused
    assert files(tmp_path) == unbroken


def test_a_kill_while_overwriting_leaves_the_old_set_or_the_new(src, unbroken, attempt, tmp_path):
    old = write(tmp_path / "old", [{"cls": 0}] * 2, shard_size=1)
    write(old, [{"cls": 1}], split="test")
    wdsgen.convert(src, tmp_path / "fresh", **OPTIONS)
    ticks = attempt(shutil.copytree(old, tmp_path / "counted"), clock="change", overwrite=True)["ticks"]
    for at in range(1, ticks, 4):
        dest = shutil.copytree(old, tmp_path / str(at))
        assert attempt(dest, "kill", "change", at, overwrite=True)["end"] == "killed"
        assert_unfinished_or_whole(dest, files(old), unbroken)
        wdsgen.convert(src, dest, overwrite=True, **OPTIONS)
        assert stored(dest) == stored(tmp_path / "fresh"), at


def test_a_full_disk_is_named_and_loses_nothing(src, unbroken, attempt, tmp_path):
    points = [("full", "change", at) for at in some_points(attempt, tmp_path, "change", 15, seed=0)]
    refusals = 0
    for fault, clock, at in [*points, *(("quota", None, size) for size in (0, 700, 3000, 6000))]:
        dest = tmp_path / f"{fault}{at}"
        outcome = attempt(dest, fault, clock, at)
        if outcome["end"] != "finished" or fault == "quota":  # the last steps only delete
            assert outcome["end"] == "refused"
            assert str(dest) in outcome["message"]
            assert ("No space left" if fault == "full" else "File too large") in outcome["message"]
            refusals += 1
        assert_recovers(src, dest, unbroken)
    assert refusals > 10


def test_a_change_since_the_kill_is_noticed(src, attempt, tmp_path):
    copy, dest = tmp_path / "photos", tmp_path / "set"
    shutil.copytree(src, copy)
    assert attempt(dest, "kill", "progress", 2, src=copy)["end"] == "killed"
    with pytest.raises(wdsgen.WdsgenError, match=r"seed.*--overwrite"):
        wdsgen.convert(copy, dest, seed=1, **OPTIONS)
    (copy / "0.txt").write_text("a new caption")
    wdsgen.convert(copy, dest, **OPTIONS)
    wdsgen.convert(copy, tmp_path / "fresh", **OPTIONS)
    assert files(dest) == files(tmp_path / "fresh")
