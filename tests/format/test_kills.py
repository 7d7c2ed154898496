"""A commit on disk that is killed, or loses power, at any point."""

import json
import os
import re
import shutil
import subprocess
import sys
from itertools import count
from pathlib import Path

import pytest

import wdsgen
from tests.format.changes import CASES, NEW, check_and_go_on
from tests.format.sets import contents, hidden_data, keys_in, visible_keys, visible_tars, write
from wdsgen.storage.location import Location


@pytest.fixture(scope="module")
def killed_write():
    command, pipes = [sys.executable, "-m", "tests.format.killer"], subprocess.PIPE
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdin=pipes, stdout=pipes, text=True
    ) as server:

        def run(dest, case, at):
            order = {"dest": str(dest), "numbers": NEW, "make": case.make.__name__, "options": case.options}
            print(json.dumps(order | {"at": at}), file=server.stdin, flush=True)
            return server.stdout.readline().strip()

        yield run


def names_in(root):
    """Its files and their sizes, without the random parts of names. Many changes leave these as they were."""
    files = (path for path in root.rglob("*") if path.is_file())
    named = ((re.sub("[0-9a-f]{16,}", "", str(path.relative_to(root))), path) for path in files)
    return tuple(sorted((name, 0 if "partial" in name else path.stat().st_size) for name, path in named))


@pytest.mark.parametrize("name", CASES)
def test_a_kill_at_any_change_leaves_the_old_version_or_the_new(name, killed_write, tmp_path, monkeypatch):
    case, committed, checked = CASES[name], [], set()
    case.prepare(tmp_path / "before")
    for at in count(1):
        dest = Path(shutil.copytree(tmp_path / "before", tmp_path / str(at)))
        outcome = killed_write(dest, case, at)
        assert outcome in ("killed", "finished")
        if (state := names_in(dest)) not in checked:
            checked.add(state)
            committed.append(check_and_go_on(case, dest))
            # The next commit has done what the killed one left undone for other readers.
            for split in case.new:
                assert visible_keys(dest, split) == keys_in(dest, split)
            assert {tar.split("/")[0] for tar in visible_tars(dest)} == set(case.new)
        if outcome == "finished":
            break
    assert committed == sorted(committed) and committed.count(False) > 4 and committed.count(True) > 4


def test_a_rerun_that_is_refused_shows_the_killed_writers_tars_to_other_readers(killed_write, tmp_path):
    dests = (tmp_path / str(at) for at in count(1))
    dest = next(one for one in dests if killed_write(one, CASES["new set"], int(one.name)) and contents(one))
    assert not visible_tars(dest)
    with pytest.raises(wdsgen.WdsgenError, match="already has a train split"):
        write(dest, NEW)
    assert visible_keys(dest) == ["k20", "k21", "k22"]


@pytest.mark.parametrize("name", CASES)
def test_all_that_a_manifest_names_is_flushed_before_it_and_it_before_any_deletion(
    name, tmp_path, monkeypatch
):
    case, root = CASES[name], tmp_path / "set"
    case.prepare(root)
    before = {path.stat().st_ino for path in root.rglob("*")}
    flushed_files, flushed_names, checked = set(), set(), []
    fsync, link, remove = os.fsync, os.link, os.remove

    def noting_fsync(descriptor):
        fsync(descriptor)
        status = os.fstat(descriptor)
        flushed_files.add((status.st_ino, status.st_size))
        if os.path.isdir(descriptor):
            flushed_names.update((status.st_ino, name) for name in os.listdir(descriptor))

    def is_durable(path):
        status = path.stat()
        has_content = path.is_dir() or (status.st_ino, status.st_size) in flushed_files
        return has_content and (
            path.suffix == ".partial" or (path.parent.stat().st_ino, path.name) in flushed_names
        )

    def checking_link(source, target):
        new = [path for path in root.rglob("*") if path.stat().st_ino not in before]
        assert [path for path in new if not is_durable(path)] == []
        link(source, target)
        checked.append((Path(target), {path.suffix for path in new}))

    def checking_remove(path):
        assert path.endswith(".partial") or is_durable(checked[-1][0])
        remove(path)

    monkeypatch.setattr(os, "fsync", noting_fsync)
    monkeypatch.setattr(os, "link", checking_link)
    monkeypatch.setattr(os, "remove", checking_remove)
    write(root, NEW, case.make, **case.options)
    monkeypatch.undo()
    manifest, kinds = checked[-1]
    assert manifest.parent.name == "versions" and kinds >= {".tar", ".bin", ".parquet", ".json"}


def test_a_fault_after_the_commit_says_that_the_samples_are_in(tmp_path):
    write(tmp_path, [0])
    (tmp_path / ".wdsgen/train.wids.json").unlink()
    (tmp_path / ".wdsgen/train.wids.json/in the way").mkdir(parents=True)
    with pytest.raises(wdsgen.WdsgenError, match=r"Version 2 of .* is committed.*Cannot write"):
        write(tmp_path, [1], append=True)
    assert contents(tmp_path) == {"train": [0, 1]}


@pytest.mark.parametrize("options", [{"append": True}, {"overwrite": True}], ids=str)
def test_a_manifest_that_arrives_after_it_seemed_refused_is_the_commit(options, tmp_path, monkeypatch):
    write(tmp_path, [0])
    create = Location.write_if_absent
    monkeypatch.setattr(Location, "write_if_absent", lambda self, data: create(self, data) and False)
    write(tmp_path, [1], **options)
    assert contents(tmp_path) == {"train": [0, 1] if "append" in options else [1]}
    assert wdsgen.Dataset(tmp_path).version == 2 and "tar" not in hidden_data(tmp_path)
