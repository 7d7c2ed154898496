"""A set is data from anyone: no name or link in it leads a read, a write or a deletion out of it."""

import json
import os
import shutil
import tarfile

import pytest
from xxhash import xxh3_64_hexdigest

import wdsgen
from tests.sets import numbered, write
from wdsgen import Dataset, WdsgenError

COMMANDS = {
    "prune": lambda root: wdsgen.compact(root, prune=True, workers=1),
    "overwrite": lambda root: write(root, numbered(2), overwrite=True),
    "append": lambda root: write(root, numbered(2), append=True),
    "remove": lambda root: wdsgen.remove(root, where="cls == 1"),
}
each_command = pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def alter(root, version, change):
    """Rewrite a version's manifest, and the head if that is its copy, with a checksum that fits."""
    for path in (root / f".wdsgen/versions/{version:06d}.json", root / ".wdsgen/manifest.json"):
        body = json.loads(path.read_text())
        if body["version"] == version:
            del body["checksum"]
            change(body)
            text = json.dumps(body, sort_keys=True, separators=(",", ":"))
            path.write_text(json.dumps(body | {"checksum": xxh3_64_hexdigest(text.encode())}))


def alter_shard(root, version, **values):
    def change(body):
        file = body["splits"]["train"]["lists"][0]["file"]
        listed = json.loads((root / ".wdsgen" / file["name"]).read_text())
        listed["fragments"][0]["groups"][0]["shards"][0].update(values)
        data = json.dumps(listed).encode()
        (root / ".wdsgen/data/altered.json").write_bytes(data)
        file.update(name="data/altered.json", size=len(data), checksums=xxh3_64_hexdigest(data))

    alter(root, version, change)


def attempt(command, root):
    try:
        command(root)
    except WdsgenError as error:
        return str(error)
    return ""


@pytest.fixture
def root(tmp_path):
    write(tmp_path / "set", numbered(3))
    return write(tmp_path / "set", numbered(3, start=3), append=True)


@pytest.fixture
def private(tmp_path):
    folder = tmp_path / "private"
    folder.mkdir()
    for name in ("thesis.txt", "000000.tar", "x.wids.json"):
        (folder / name).write_text("my only copy")
        os.utime(folder / name, (0, 0))
    return folder


@each_command
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("key", ["skipped", "removed", "null"])
def test_a_side_file_outside_the_set_is_left_alone(root, private, command, version, key):
    file = {"name": "../../private/thesis.txt", "size": 12, "page_size": 64}
    file["checksums"] = xxh3_64_hexdigest(b"my only copy")
    value = {"skipped": file, "removed": [file], "null": {"text": file}}[key]
    alter(root, version, lambda body: body.update({key: value}))
    before = files_in(private)
    attempt(command, root)
    assert files_in(private) == before
    assert b"my only copy" not in b"".join(files_in(root).values())


@each_command
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("key", ["name", "staged"])
@pytest.mark.parametrize(
    "name", ["../private/thesis.txt", ".wdsgen/data/../../../private/thesis.txt", "notes.txt"]
)
def test_a_shard_that_is_no_tar_of_the_set_is_left_alone(root, private, command, version, key, name):
    (root / "notes.txt").write_text("mine")
    alter_shard(root, version, **{key: name})
    before = files_in(private)
    attempt(command, root)
    assert files_in(private) == before
    assert (root / "notes.txt").read_text() == "mine"


@each_command
def test_a_split_named_like_a_path_deletes_nothing(root, private, command):
    def change(body):
        body["splits"]["../../private/x"] = body["splits"]["train"]
        body["written"]["../../private/x"] = 1

    alter(root, 2, change)
    before = files_in(private)
    attempt(command, root)
    assert files_in(private) == before


@each_command
@pytest.mark.parametrize("link", [".wdsgen/data/old", ".wdsgen/work", ".wdsgen/retired", "train"])
def test_a_link_to_a_folder_elsewhere_changes_nothing_there(root, private, command, link):
    shutil.rmtree(root / link, ignore_errors=True)
    (root / link).symlink_to(private)
    before = files_in(private)
    attempt(command, root)
    assert files_in(private) == before


def test_a_tar_is_not_read_from_outside_the_set(root, private):
    shutil.move(root / "train/000000.tar", private / "moved.tar")
    (root / "train/000000.tar").symlink_to(private / "moved.tar")
    with pytest.raises(WdsgenError, match=r"000000\.tar is a link that leads out of the set.*cp -rL"):
        list(Dataset(root))
    alter_shard(root, 2, name="../private/moved.tar")
    with pytest.raises(WdsgenError, match="outside its folder"):
        list(Dataset(root))


def test_a_set_opens_through_a_link_to_its_folder_and_in_the_cache_of_the_hub(root, tmp_path):
    (tmp_path / "link").symlink_to(root)
    repository = tmp_path / "datasets--me--set"
    (repository / "blobs").mkdir(parents=True)
    for number, (path, data) in enumerate(files_in(root).items()):
        (repository / f"blobs/{number}").write_bytes(data)
        link = repository / "snapshots/0a1b" / path.relative_to(root)
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(repository / f"blobs/{number}")
    for folder in (tmp_path / "link", repository / "snapshots/0a1b"):
        assert [sample["cls"] for sample in Dataset(folder)] == list(range(6))


def test_indexed_tars_may_be_links_and_are_only_ever_read(root, tmp_path):
    tars = tmp_path / "tars"
    (tars / "train").mkdir(parents=True)
    shutil.copy(root / "train/000000.tar", tars / "train/000000.tar")
    (tars / "train/000001.tar").symlink_to(root / "train/000001.tar")
    wdsgen.index(tars, workers=1)
    assert sorted(sample["cls"] for sample in Dataset(tars)) == list(range(6))
    wdsgen.remove(tars, where="cls == 1")
    alter(tars, 1, lambda body: body.update(foreign=False))
    wdsgen.index(tars, workers=1, overwrite=True)
    for name in ("000000.tar", "000001.tar"):
        with tarfile.open(tars / "train" / name) as tar:
            assert len(tar.getnames()) == 6
