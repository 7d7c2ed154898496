"""Folders, patterns and chained URLs."""

import glob
import zipfile

import pytest

from tests.servers import Refuse
from tests.storage.helpers import EVERY, bad_network, contents, on
from wdsgen import WdsgenError
from wdsgen.storage.folders import linked_children
from wdsgen.storage.location import Location
from wdsgen.storage.patterns import expand

NAMES = ["0.tar", "1.tar", "._0.tar", "a/2.tar", "a/b/3.tar", "a/b/c d+é%20#&.txt", "ab/4.tar", ".git/5.tar"]
PATTERNS = ["*.tar", "?.tar", "[1-9].tar", "*/*.tar", "**/*.tar", "a/**/*.tar", "a*", "a/b/c *", ".*/*"]


@pytest.fixture
def tree(tmp_path):
    for name in NAMES:
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_text(name)
    return tmp_path / "tree"


def check_tree(url, options, tree):
    root = Location(url, options)
    assert {entry.name: (root / entry.name).read() for entry in root.files()} == contents(tree)
    assert [entry.size for entry in root.files()] == list(map(len, map(str.encode, sorted(NAMES))))
    assert [entry.name for entry in (root / "a").files()] == ["2.tar", "b/3.tar", NAMES[5][2:]]
    assert ((root / "a").entry(), (root / "none").entry(), (root / "none").files()) == (None, None, [])
    for pattern in PATTERNS:
        expected = [(root / name).url for name in sorted(glob.glob(pattern, root_dir=tree, recursive=True))]
        head, marks, tail = url.partition("::") if url.startswith("zip") else (url, "", "")
        whole = f"{head}/{pattern.replace('?', '[!.]') if 'http' in url else pattern}{marks}{tail}"
        assert [place.url for place in expand(whole, options)] == expected, pattern


def test_a_local_folder_lists_and_matches_as_the_standard_library_does(tree):
    check_tree(str(tree), None, tree)


@on(*EVERY)
def test_a_remote_folder_lists_and_matches_as_a_local_one_does(remote, tree):
    check_tree(remote.upload(tree), remote.options, tree)


@on("s3", "http")
def test_a_remote_zip_lists_and_matches_as_a_folder_does(remote, tree, tmp_path):
    with zipfile.ZipFile(tmp_path / "tree.zip", "w") as archive:
        for name in NAMES:
            archive.write(tree / name, f"tree/{name}")
    url = remote.put("tree.zip", (tmp_path / "tree.zip").read_bytes())
    check_tree(f"zip://tree::{url}", remote.options, tree)


def test_a_zip_that_was_made_again_is_read_again(tmp_path):
    for text in ("one", "another"):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr(text, text)
        root = Location(f"zip::{tmp_path}/a.zip")
        assert [(root / entry.name).read() for entry in root.files()] == [text.encode()]


@on("s3", "http")
def test_a_folder_that_fails_to_list_is_never_left_out(remote, tree):
    url = remote.upload(tree)
    remote.proxy.faults = bad_network(Refuse(503))
    assert [place.name for place in expand(f"{url}/*/*.tar", remote.options)] == ["2.tar", "4.tar"]
    remote.proxy.faults = lambda request: Refuse(503) if "/ab/" in request.path + request.query else None
    for pattern in ["*/*.tar", "**/*.tar"] if remote.scheme == "http" else ["*/*.tar"]:
        with pytest.raises(WdsgenError, match=f"{url}/ab"):
            expand(f"{url}/{pattern}", remote.options | {"read_retries": 1})


@on("s3")
def test_braces_need_no_right_to_list(remote):
    remote.proxy.faults = lambda request: Refuse(403)
    places = expand(f"{remote.url}/{{08..10}}.tar", remote.options)
    assert [place.name for place in places] == ["08.tar", "09.tar", "10.tar"]


@on("s3")
def test_a_name_that_exists_is_no_pattern(remote, tmp_path):
    for name in ("a[1]{x,y}.tar", "a1x.tar"):
        remote.put(name, b"1")
        (tmp_path / name).touch()
    for folder in (remote.url, tmp_path):
        assert [place.name for place in expand(f"{folder}/a[1]{{x,y}}.tar", remote.options)] == [
            "a[1]{x,y}.tar"
        ]
        with pytest.raises(WdsgenError, match=f"Nothing matches {folder}/b"):
            expand(f"{folder}/b*", remote.options)


def test_a_page_gives_only_the_links_into_its_folder():
    page = b"""<a href="?C=N;O=D">Name</a> <a href="../">up</a> <A HREF='a%20b.tar'>a b</A>
    <a href=/set/sub/>sub</a>
    <a class="file" href="./x&amp;y.tar?download=1">x</a>
    <a href="/settings">no</a> <a href="http://other/set/z">no</a>"""
    assert linked_children("http://host/set/", page) == {"a b.tar": False, "sub": True, "x&y.tar": False}
