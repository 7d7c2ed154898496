"""`convert --update`."""

import pytest
import torch

import wdsgen
from tests.editing.sets import column, keys
from tests.pictures import scene
from tests.sets import files, plain
from wdsgen import Dataset, WdsgenError, convert
from wdsgen.sources.folder.source import Folder


def put(folder, number, seed=None):
    scene(16, 16, seed=number if seed is None else seed).save(folder / f"{number}.jpg")
    (folder / f"{number}.txt").write_text(f"picture {number}")


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    for number in range(10):
        put(tmp_path / "src", number)
    convert(tmp_path / "src", tmp_path / "set", split="train=0.7,val=0.3")
    return tmp_path / "src"


def update(src, **options):
    return convert(src, src.parent / "set", split="train=0.7,val=0.3", update=True, **options)


def content(root):
    splits = [Dataset(root, split) for split in Dataset(root).splits]
    return {(one.split, sample["__key__"]): plain(sample) | {"group": 0} for one in splits for sample in one}


def test_an_update_gives_what_a_fresh_conversion_does_and_writes_only_the_difference(src, tmp_path):
    before, old = files(tmp_path / "set"), content(tmp_path / "set")
    put(src, 10), put(src, 1, seed=99), put(src, 4)
    (src / "2.txt").write_text("another caption")
    (src / "3.jpg").unlink(), (src / "3.txt").unlink()
    changes = {"added": 1, "replaced": 2, "removed": 1, "unchanged": 7}
    assert update(src, dry_run=True).changes == changes and files(tmp_path / "set") == before
    assert update(src).changes == changes
    convert(src, tmp_path / "fresh", split="train=0.7,val=0.3")
    assert content(tmp_path / "set") == content(tmp_path / "fresh") != old
    written = b"".join(
        data
        for name, data in files(tmp_path / "set").items()
        if name.endswith(".tar") and data not in before.values()
    )
    assert written.count(b".jpg\0") == 3
    assert update(src).version == 2


def test_with_nothing_changed_no_sample_is_read_even_after_a_compaction(src, tmp_path, monkeypatch):
    put(src, 10)
    update(src)
    wdsgen.compact(tmp_path / "set")
    before = files(tmp_path / "set")
    monkeypatch.setattr(Folder, "read", None)
    assert update(src).changes["unchanged"] == 11 and files(tmp_path / "set") == before


def test_a_source_that_has_lost_most_of_its_files_is_refused_without_the_flag(src, tmp_path):
    for path in sorted(src.iterdir())[6:]:
        path.unlink()
    with pytest.raises(WdsgenError, match=r"has 3 samples, and the set has 10.*--allow-shrink"):
        update(src)
    assert Dataset(tmp_path / "set").version == 1
    assert sum(update(src, allow_shrink=True).samples.values()) == 3


def test_an_added_score_stays_until_the_picture_that_it_came_from_changes(src, tmp_path):
    root = tmp_path / "set"
    wdsgen.add(root, lambda batch: {"mean": batch["image"].float().mean((1, 2, 3))}, fields=["image"])
    before, origins = column(root, "mean"), column(root, "origin")
    (kept, first), (lost, second) = list(origins.items())[:2]
    (src / first).with_suffix(".txt").write_text("another caption")
    scene(16, 16, seed=99).save(src / second)
    assert update(src).counts["changed samples that need mean added again"] == 1
    del before[lost]
    assert column(root, "mean") == before and Dataset(root)[kept]["caption"] == "another caption"


def test_one_changed_row_of_a_tensor_file_is_one_new_sample(tmp_path):
    latents = torch.arange(40.0).reshape(5, 2, 2, 2)
    text = {"text_embeddings": torch.ones(5, 2, 4), "text_mask": torch.ones(5, 2)}
    (tmp_path / "src").mkdir()
    for value in (0, -1):
        latents[2] = value
        torch.save({"latents": latents, **text}, tmp_path / "src/0.pt")
        report = convert(tmp_path / "src", tmp_path / "set", update=True)
    assert report.changes == {"added": 1, "replaced": 0, "removed": 1, "unchanged": 4}
    assert sorted(one["latents"].max() for one in Dataset(tmp_path / "set")) == [-1, 7, 15, 31, 39]


def test_keys_and_origins_outlive_conversions_of_conversions(src, tmp_path):
    convert(tmp_path / "set", tmp_path / "again")
    wdsgen.encode(tmp_path / "again", tmp_path / "encoded", vae=lambda images: images[:, :, ::4, ::4], size=8)
    assert column(tmp_path / "encoded", "origin") == column(tmp_path / "set", "origin")
    assert set(column(tmp_path / "encoded", "width").values()) == {16}


def test_what_was_removed_by_hand_stays_out_until_it_is_asked_back(src, tmp_path):
    root = tmp_path / "set"
    whole, (first, second, *_) = content(root), keys(root)
    wdsgen.remove(root, keys=[first])
    wdsgen.compact(root, where=f"key != {second!r}", prune=True)
    for name in src.glob("*.txt"):
        name.write_text(name.read_text())
    assert update(src).changes == {"added": 0, "replaced": 0, "removed": 0, "unchanged": 8}
    assert update(src, restore_removed=True).changes["added"] == 2
    assert content(root) == whole and update(src).changes["unchanged"] == 10
