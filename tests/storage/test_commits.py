"""Commits to a bucket: cut off at any request, and racing each other."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import count

import fsspec
import pytest

import wdsgen
from tests.format.changes import CASES, NEW, check_and_go_on
from tests.format.sets import contents, write
from tests.servers import Refuse
from tests.storage.helpers import BUCKETS, filesystem, is_change, on


def direct(remote):
    """Options that go round the proxy."""
    return {"storage_options": remote.proxy.store.options}


def is_conditional(request):
    return request.headers.get("If-None-Match") == "*" or "ifGenerationMatch=0" in request.query


def visible(remote, folder="set"):
    return sorted(name for name in remote.contents(folder) if not name.startswith(".wdsgen/"))


def states_during(remote, action):
    """Each state of the set, as files by name, that the store is in just before a change, and the last."""
    fs, root, bodies, states = filesystem(remote.proxy.store), f"{remote.url}/set/", {}, []

    def note(request=None):
        if request and not is_change(request):
            return
        state = {}
        for path, info in fs.find(root, detail=True).items():
            with suppress(FileNotFoundError):  # a delete that was under way
                if info["ETag"] not in bodies:
                    bodies[info["ETag"]] = fs.cat_file(path)
                state[f"s3://{path}".removeprefix(root)] = bodies[info["ETag"]]
        if state not in states:
            states.append(state)

    remote.proxy.faults = note
    action()
    note()
    return states


@on("s3")
@pytest.mark.parametrize("name", [name for name in CASES if name != "overwrite of format 1"])
def test_a_writer_killed_at_any_change_leaves_the_old_version_or_the_new(remote, name, tmp_path):
    case, committed = CASES[name], []
    case.prepare(tmp_path / "before")
    url = remote.upload(tmp_path / "before")
    states = states_during(
        remote, lambda: write(url, NEW, case.make, storage_options=remote.options, **case.options)
    )
    assert contents(url, **direct(remote)) == case.new
    # memory:// is written as a bucket is, by uploads, copies and deletes, in a small part of the time.
    memory = fsspec.filesystem("memory")
    for state in states:
        memory.pipe({f"/killed/{name}": data for name, data in state.items()})
        try:
            committed.append(check_and_go_on(case, "memory://killed"))
        finally:
            memory.rm("/killed", recursive=True)
    assert committed == sorted(committed) and committed.count(False) > 3 and committed.count(True) > 3

    just_committed = committed.index(True)
    for number in (just_committed - 1, just_committed):
        for file, data in states[number].items():
            remote.put(f"{number}/{file}", data)
        assert check_and_go_on(case, f"{remote.url}/{number}", **direct(remote)) == committed[number]


@on("s3")
def test_a_writer_that_is_cut_off_at_any_change_says_so(remote):
    for at in count(1):
        remote.proxy.requests.clear()
        remote.proxy.faults = lambda _, at=at: (
            Refuse(503) if sum(map(is_change, remote.proxy.requests)) >= at else None
        )
        try:
            write(f"{remote.url}/{at}", NEW, storage_options=remote.options | {"read_retries": 0})
            break
        except wdsgen.WdsgenError as error:
            assert f"{remote.url}/{at}" in str(error)
    assert at > 8 and contents(f"{remote.url}/{at}", **direct(remote)) == {"train": NEW}


def race(remote, own, rival, *, refusal=None):
    """The rival commits after our writer has found the version free, just as it asks to create it."""
    url, rivals = f"{remote.url}/set", []

    def let_rival_in(request):
        if is_conditional(request) and not rivals:
            rivals.append(write(url, [2], **rival, **direct(remote)))
            return refusal
        return None

    write(url, [0], **direct(remote))
    remote.proxy.faults = let_rival_in
    write(url, [1], storage_options=remote.options, **own)
    assert rivals
    return contents(url, **direct(remote))


def refusal_of(remote):
    """The emulator ignores the precondition, so the proxy answers as Google Cloud Storage documents."""
    return Refuse(412) if remote.scheme == "gs" else None


@on(*BUCKETS)
def test_a_commit_that_loses_the_race_for_a_version_takes_the_next(remote):
    found = race(remote, {"append": True}, {"append": True}, refusal=refusal_of(remote))
    assert found == {"train": [0, 2, 1]}
    assert visible(remote) == [f"train/{number:06d}.tar" for number in range(3)]


@on(*BUCKETS)
def test_the_loser_of_a_race_for_one_split_is_told(remote):
    with pytest.raises(wdsgen.WdsgenError, match="written by another process first"):
        race(remote, {"split": "val"}, {"split": "val"}, refusal=refusal_of(remote))
    assert contents(f"{remote.url}/set", **direct(remote)) == {"train": [0], "val": [2]}


@on("s3")
def test_a_store_without_conditional_writes_serves_one_writer_at_a_time_with_a_warning(remote):
    remote.proxy.faults = lambda request: Refuse(501) if is_conditional(request) else None
    url = f"{remote.url}/set"
    for number in range(2):
        with pytest.warns(wdsgen.WdsgenWarning, match="no conditional writes"):
            write(url, [number], append=True, storage_options=remote.options)
    assert contents(url, **direct(remote)) == {"train": [0, 1]}


@on("minio")
def test_many_appends_at_once_all_get_in(remote):
    url = f"{remote.url}/set"
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: write(url, [number], append=True, **direct(remote)), range(6)))
    assert sorted(contents(url, **direct(remote))["train"]) == list(range(6))
    assert visible(remote) == [f"train/{number:06d}.tar" for number in range(6)]


@on("minio")
@pytest.mark.filterwarnings("ignore:Rank . has written its samples again")
def test_ranks_make_one_version_after_a_run_that_lost_a_rank(remote):
    url = f"{remote.url}/set"

    def run(rank, numbers):
        write(url, numbers, rank=rank, world_size=3, **direct(remote))

    wdsgen.Writer(url, rank=1, world_size=3, **direct(remote))
    run(0, [50]), run(2, [51])
    assert contents(url, **direct(remote)) == {} and not visible(remote)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(run, range(3), [[0, 1, 2], [], [3]]))
    assert contents(url, **direct(remote)) == {"train": [0, 1, 2, 3]}
    assert not [name for name in remote.contents() if re.search(r"/work/|/data/.*\.tar", name)]
