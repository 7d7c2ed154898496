"""An export's folder: safe names, writing only the difference, and leaving other files alone."""

import sqlite3
from contextlib import closing

import pytest

import wdsgen
from wdsgen.exporting.destination import RECORD, Destination, File
from wdsgen.storage.confined import Confined


def export(folder, contents, overwrites=False):
    with closing(Destination(Confined(folder), overwrites)) as destination:
        destination.write(
            File(name, str(data), data if callable(data) else data.encode) for name, data in contents.items()
        )
        destination.delete_others()
    return dict(destination.changes)


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != RECORD)
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


def test_a_second_export_writes_the_difference_and_deletes_only_its_own(tmp_path):
    (tmp_path / "mine.txt").write_text("mine")
    (tmp_path / "same.txt").write_text("same")
    first = {
        "a.txt": "a",
        "b.txt": "b",
        "gone/c.txt": "c",
        "edited.txt": "d",
        "same.txt": "same",
        "E.txt": "e",
    }
    assert export(tmp_path, first) == {"written": 5, "unchanged": 1}
    (tmp_path / "edited.txt").write_text("my edit")
    second = {"a.txt": "a", "b.txt": "new", "e.txt": "e"}
    changes = export(tmp_path, second)
    assert changes == {"unchanged": 1, "written": 2, "deleted": 1, "edited, and so not deleted": 1}
    assert files(tmp_path) == second | {"mine.txt": "mine", "same.txt": "same", "edited.txt": "my edit"}
    assert not (tmp_path / "gone").exists()


def test_someones_work_is_replaced_only_on_request_and_never_through_a_link(tmp_path):
    out = tmp_path / "out"
    export(out, {"a.txt": "a"})
    (out / "a.txt").write_text("my edit")
    (tmp_path / "outside").write_text("outside")
    (out / "b.txt").symlink_to(tmp_path / "outside")
    assert export(out, {"a.txt": "a", "b.txt": "b"}) == {"in the way": 2}
    assert files(out) == {"a.txt": "my edit", "b.txt": "outside"}
    export(out, {"a.txt": "a", "b.txt": "b"}, overwrites=True)
    assert files(tmp_path) == {"out/a.txt": "a", "out/b.txt": "b", "outside": "outside"}
    (out / "link").symlink_to(tmp_path)
    with pytest.raises(wdsgen.WdsgenError, match="link"):
        export(out, {"link/new.txt": "new"})


def test_a_rerun_finishes_an_export_that_stopped(tmp_path):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        export(tmp_path, {"a.txt": "whole", "b.txt": "b", "c.txt": stop})
    (tmp_path / "a.txt").write_text("wh")
    export(tmp_path, {"a.txt": "whole", "c.txt": "c"})
    assert files(tmp_path) == {"a.txt": "whole", "c.txt": "c"}


@pytest.mark.parametrize("name", ["../outside", "{}/outside"])
def test_an_altered_record_deletes_nothing_outside(tmp_path, name):
    (tmp_path / "outside").write_text("outside")
    export(tmp_path / "out", {"a.txt": "a"})
    with closing(sqlite3.connect(tmp_path / "out" / RECORD)) as record, record:
        record.execute("UPDATE files SET name = ?, size = NULL", [name.format(tmp_path)])
    with pytest.raises(wdsgen.WdsgenError, match="outside"):
        export(tmp_path / "out", {})
    assert (tmp_path / "outside").exists()


def test_no_two_paths_are_one_on_any_disk(tmp_path):
    with closing(Destination(Confined(tmp_path), False)) as destination:
        stems = [destination.stem(name, name) for name in ("A/b/x", "a/B/y", "a", "a.jpg/z", "v1.2/z")]
    assert stems == ["A/b/x", "A/b/y", "a", "a_jpg/z", "v1.2/z"]
    with pytest.raises(wdsgen.WdsgenError, match=r"'B\.txt'"):
        export(tmp_path, {"a.txt": "", "b.txt": "", "B.txt": "", "c.txt": ""})


def test_stems_stay_inside_and_differ_on_every_disk(tmp_path):
    names = [
        "../../up",
        "/abs",
        "a\\..\\b",
        "Cat",
        "cat",
        "é",
        "e\u0301",
        ".hidden",
        "NUL",
        "dot.",
        "",
        "猫" * 200,
    ]
    with closing(Destination(Confined(tmp_path), False)) as destination:
        stems = [destination.stem(name, str(number)) for number, name in enumerate(names)]
        with pytest.raises(wdsgen.WdsgenError, match="other export"):
            Destination(Confined(tmp_path), False)
    plain = [stem.partition("-")[0] for stem in stems[:-1]]
    assert plain == ["up", "abs", "a_.._b", "Cat", "cat", "é", "e\u0301", "_.hidden", "_NUL", "dot._", "_"]
    assert "-" in stems[4] and "-" in stems[6] and len(stems[-1].encode()) <= 180
