import json

import numpy as np
import pytest

import wdsgen
from tests.editing import sources
from tests.editing.sets import by_webdataset, column, keys, make
from tests.editing.sources import Item
from tests.sets import write
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode


def epoch(root):
    batches = Loader(root, bucket_batch(4, tail="short"), decode(), threads=0)
    return [pair for batch in batches for pair in zip(batch["__key__"], batch["caption"], strict=True)]


def test_many_single_edits_are_kept_in_few_groups_and_the_last_one_counts(tmp_path):
    make(tmp_path, range(100))
    wanted, random = dict(epoch(tmp_path)), np.random.default_rng(0)
    for number in range(30):
        key = f"k{random.integers(12):03d}"
        wanted[key] = f"edit {number}"
        wdsgen.edit(tmp_path, {key: {"caption": wanted[key]} | ({"note": "x"} if number % 7 == 0 else {})})
    batches = Loader(tmp_path, bucket_batch(7, tail="short"), decode(fields=["caption"]), threads=0)
    assert {
        key: text for one in batches for key, text in zip(one["__key__"], one["caption"], strict=True)
    } == wanted
    assert column(tmp_path, "caption") == wanted and not wdsgen.verify(tmp_path).problems
    manifest = json.loads((tmp_path / ".wdsgen/manifest.json").read_text())
    listed = json.loads(
        (tmp_path / ".wdsgen" / manifest["splits"]["train"]["lists"][0]["file"]["name"]).read_text()
    )
    assert len(listed["fragments"][0]["groups"]) == 3


def test_caption_split_and_repeats_are_one_version(tmp_path):
    make(tmp_path)
    report = wdsgen.edit(tmp_path, {"k001": {"caption": "a cat", "split": "val"}, "k002": {"repeats": 3}})
    assert (report.version, report.samples) == (2, {"train": 11, "val": 1})
    assert Dataset(tmp_path, "val")["k001"]["caption"] == "a cat"
    assert [key for key, _ in epoch(tmp_path)].count("k002") == 3 and len(epoch(tmp_path)) == 13


def test_a_pictures_other_captions_move_with_it(tmp_path):
    items = [Item(name, shade, f"{name} {n}") for name, shade in (("a", 5), ("b", 9)) for n in range(3)]
    sources.write(sources.table, tmp_path / "src", items)
    wdsgen.convert(tmp_path / "src", root := tmp_path / "set")
    key = next(row["key"] for row in wdsgen.ls(root) if row["caption"] == "a 1")
    wdsgen.edit(root, {key: {"split": "val"}})
    sources.write(sources.table, tmp_path / "src", [Item("a", 5, "a 3"), *items])
    wdsgen.update(root)
    assert sorted(column(root, "caption", "val").values()) == ["a 0", "a 1", "a 2", "a 3"]


def test_a_class_is_given_by_its_name(tmp_path):
    for shade, name in enumerate(("cat", "dog")):
        (tmp_path / "src").mkdir(exist_ok=True)
        sources.folder(tmp_path / "src" / name, [Item("1", shade, "")])
    wdsgen.convert(tmp_path / "src", root := tmp_path / "set", labels=True)
    wdsgen.edit(root, {key: {"cls": "dog"} for key in keys(root)})
    assert list(column(root, "cls").values()) == [1, 1]
    with pytest.raises(WdsgenError, match=r"no class 'cow'. It has cat, dog"):
        wdsgen.edit(root, {keys(root)[0]: {"cls": "cow"}})


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"k001": {"caption": "x"}, "nobody": {"caption": "x"}}, "no sample with the key 'nobody'"),
        ({"k001": {"repeats": 1.5}}, "whole number"),
        ({"k001": {"captions": []}}, "list of texts"),
        ({"k001": {"caption": 5}}, "caption"),
        ({"k001": {"split": "../x"}}, "split's name"),
        ({"k001": "x"}, "new values by key"),
    ],
)
def test_a_wrong_edit_changes_nothing(tmp_path, values, message):
    make(tmp_path)
    with pytest.raises(WdsgenError, match=message):
        wdsgen.edit(tmp_path, values)
    assert Dataset(tmp_path).version == 1


def test_a_dry_run_writes_nothing(tmp_path):
    make(tmp_path)
    wdsgen.remove(tmp_path, keys=["k000"])
    before = sorted(tmp_path.rglob("*"))
    reports = [
        wdsgen.edit(tmp_path, {"k001": {"caption": "x"}}, dry_run=True),
        wdsgen.revert(tmp_path, 1, dry_run=True),
        wdsgen.update(tmp_path, dry_run=True),
        wdsgen.add(tmp_path, len, dry_run=True),
    ]
    assert [one.version for one in reports] == [None] * 4 and sorted(tmp_path.rglob("*")) == before


def test_a_revert_gives_other_readers_the_old_tars_again_and_outlives_a_prune(tmp_path):
    make(tmp_path)
    first = [(one["__key__"], one["caption.txt"]) for one in by_webdataset(tmp_path)]
    wdsgen.edit(tmp_path, {"k001": {"caption": "x", "split": "val"}})
    wdsgen.compact(tmp_path, where="aesthetic < 5")
    assert wdsgen.revert(tmp_path, 1).samples == {"train": 12}
    assert not list(tmp_path.glob("val/*.tar"))
    wdsgen.compact(tmp_path, prune=True)
    assert [(one["__key__"], one["caption.txt"]) for one in by_webdataset(tmp_path)] == first
    assert not wdsgen.verify(tmp_path).problems
    with pytest.raises(WdsgenError, match="was deleted"):
        wdsgen.revert(tmp_path, 2)


@pytest.mark.parametrize("width", [8, 20_000])
def test_a_replaced_tensor_reaches_the_batch_among_unchanged_ones(tmp_path, width):
    write(tmp_path, [{"__key__": f"k{i}", "depth.npy": np.full(width, i, np.float32)} for i in range(20)])
    wdsgen.edit(tmp_path, {f"k{i}": {"depth": np.full(width, -i, np.float32)} for i in (0, 7, 19)})
    [batch] = Loader(tmp_path, bucket_batch(20), decode(), shuffle=False, threads=0)
    assert batch["depth"].mean(1).tolist() == [-i if i in (7, 19) else i for i in range(20)]
