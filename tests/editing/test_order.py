"""Corrections keep the order of a seed, and `compact` rewrites only the tars that differ."""

import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import wdsgen
from tests.editing.sets import by_webdataset, column, keys, make, sample
from tests.sets import plain, stacked, visible, write
from wdsgen import Dataset, Loader, bucket_batch, compact, decode

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
COUNT = 96


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that the length of a block follows the size of these few samples."""
    monkeypatch.setattr("wdsgen.plan.lanes._BLOCK_BYTES", 13_000)


def orders(root, batchings=lambda: [bucket_batch(2)], fields=("caption",), others=()):
    """The keys of every step of two epochs, under each shuffle."""
    found = []
    for shuffle in (True, False, "full"):
        for batching in batchings():
            data = wdsgen.Mixture([root, *others]) if others else root
            loader = Loader(data, batching, decode(fields=list(fields)), shuffle=shuffle, seed=3, threads=0)
            found += [batch["__key__"] for _ in range(2) for batch in loader]
    return found


def vae(pixels):
    return pixels[:, :, ::8, ::8]


def text_encoder(captions):
    return np.stack([np.full((3, 8), len(one), np.float32) for one in captions])


def recaption(source, numbers, words):
    for i in numbers:
        (source / f"{i:03d}.txt").write_text(f"{words} {i}")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").mkdir()
    for i in range(COUNT):
        Image.new("RGB", (32, 32 + 16 * (i % 2)), (i, 0, 0)).save(tmp_path / "source" / f"{i:03d}.png")
    recaption(tmp_path / "source", range(COUNT), "first")
    return tmp_path / "source"


@pytest.mark.parametrize("how", ["converted", "encoded", "encoded in place"])
def test_no_correction_changes_the_order(how, source, tmp_path):
    root, options = tmp_path / "set", {"shard_size": "60kB", "workers": 1}
    models = {} if how == "converted" else {"vae": vae, "text_encoder": text_encoder}
    if how == "encoded":
        wdsgen.encode(source, root, size=32, **models, **options)
    else:
        wdsgen.convert(source, root, **options)
    if how == "encoded in place":
        wdsgen.encode(root, size=32, **models)
    before, first = orders(root), Dataset(root).version
    names = keys(root)

    def update(numbers, words):
        recaption(source, numbers, words)
        assert wdsgen.update(root, workers=1, **models).changes["replaced"] == len(numbers)

    for change in [
        lambda: wdsgen.edit(root, {key: {"caption": "long " * 400, "stars": 3} for key in names[:40]}),
        lambda: update([5], "one"),
        lambda: update(range(0, COUNT, 3), "many " * 300),
        lambda: update([5], "its fragment goes"),
        lambda: compact(root, workers=1),
        lambda: update(range(COUNT), "all"),
        lambda: update([7, 90], "two"),
        lambda: compact(root, workers=1),
        lambda: wdsgen.revert(root, first + 3),
        lambda: compact(root, prune=True, workers=1),
    ]:
        change()
        assert orders(root) == before
    captions = {one["__key__"]: one["caption.txt"].decode() for one in by_webdataset(root)}
    assert captions == column(root, "caption") and sum("many" in one for one in captions.values()) == 32
    assert not wdsgen.verify(root).problems


def test_corrections_among_appended_samples_keep_their_order_in_a_mixture(source, tmp_path):
    root, other = tmp_path / "set", tmp_path / "other"
    late = [shutil.move(path, tmp_path) for path in sorted(source.iterdir())[-40:]]
    for one in (root, other):
        wdsgen.convert(source, one, shard_size="60kB", workers=1)
    for path in late:
        shutil.move(path, source)
    wdsgen.update(root, workers=1)
    before = orders(root, others=[other])
    for numbers in (range(COUNT - 20), [COUNT - 1], range(COUNT - 20, COUNT)):
        recaption(source, numbers, f"longer {len(numbers)} " * 100)
        wdsgen.update(root, workers=1)
        assert orders(root, others=[other]) == before
    compact(root, workers=1)
    assert orders(root, others=[other]) == before


def test_captions_corrected_in_a_table_of_pictures_keep_the_order(source, tmp_path):
    table, root = tmp_path / "table" / "rows.parquet", tmp_path / "set"
    table.parent.mkdir()
    images = [{"bytes": path.read_bytes(), "path": path.name} for path in sorted(source.glob("*.png"))]

    def save(captions):
        pq.write_table(pa.table({"image": images, "text": captions}), table)

    save(["a"] * COUNT)
    wdsgen.convert(table.parent, root, shard_size="60kB", split="train=0.8,val=0.2", workers=1)
    before = orders(root)
    save(["a", "longer " * 100] * (COUNT // 2))
    assert wdsgen.update(root, workers=1).changes["replaced"] == COUNT // 2 and orders(root) == before
    wdsgen.add(root, lambda batch: {"note": ["long " * 200] * len(batch["caption"])}, fields=["caption"])
    assert orders(root) == before
    compact(root, workers=1)
    assert orders(root) == before


def test_an_update_stores_its_samples_in_the_order_of_those_that_they_replace(source, tmp_path):
    root = tmp_path / "set"
    wdsgen.convert(source, root, workers=1)
    before = [one["__key__"] for one in Dataset(root)]
    recaption(source, range(COUNT), "second")
    wdsgen.convert(source, root, update=True, seed=1, workers=1)
    assert [one["__key__"] for one in Dataset(root)] == before


def test_groups_and_stacked_records_keep_their_order(tmp_path):
    source, root = write(tmp_path / "source", stacked(40)), tmp_path / "set"
    wdsgen.convert(source, root, shard_size="20kB", workers=1)

    def planned():
        return orders(root, lambda: [bucket_batch(2), wdsgen.group_by_prompt(2)], ["latents"])

    before, names = planned(), keys(root)
    wdsgen.edit(source, {key: {"stars": 2} for key in names[::7]})
    assert wdsgen.update(root, workers=1).changes["replaced"] and planned() == before
    compact(root, workers=1)
    assert planned() == before
    wdsgen.edit(root, {names[4]: {"caption": "its own"}})
    assert planned() == before
    compact(root, workers=1)
    assert planned() == before and len(by_webdataset(root)) == len(names)


@pytest.mark.parametrize("frozen", ["first_release/plain", "format_2/changed"])
def test_a_released_set_keeps_its_order_through_an_edit(frozen, tmp_path):
    root = shutil.copytree(Path(__file__).parents[1] / frozen, tmp_path / "set")
    before = orders(root, fields=["latents"])
    wdsgen.edit(root, {f"train:{key}": {"caption": "long " * 900} for key in keys(root)})
    assert orders(root, fields=["latents"]) == before
    compact(root, workers=1)
    assert orders(root, fields=["latents"]) == before


def test_compact_leaves_the_tars_that_hold_no_change(tmp_path):
    root = make(tmp_path, range(60))
    make(root, range(60, 70), append=True)
    wdsgen.edit(root, {"k001": {"stars": 4}, "k065": {"stars": 5}})
    wdsgen.edit(root, {"k020": {"caption": "corrected"}})
    wdsgen.remove(root, keys=["k040"])
    samples, before = [plain(one) | {"group": 0} for one in Dataset(root)], visible(root)
    report = compact(root, prune=True, workers=1)
    after = visible(root)
    assert {name for name in before if after.get(name) != before[name]} == {
        name for name, data in before.items() if b"k020." in data or b"k040." in data
    }
    assert len(after) == len(before) > 8 and report.changes["rewritten"] < 12
    assert [plain(one) | {"group": 0} for one in Dataset(root)] == samples
    assert sorted(one["__key__"] for one in by_webdataset(root)) == keys(root)
    assert column(root, "stars") == {"k001": 4, "k065": 5} and not wdsgen.verify(root).problems
    assert not any(b"k040" in path.read_bytes() for path in root.rglob("*") if path.is_file())
    assert sorted(Dataset(root).urls) == sorted(map(str, root.glob("train/*.tar")))


def test_compact_keeps_the_other_tars_of_a_stacked_set(tmp_path):
    root = write(tmp_path, stacked(20), shard_size="20kB")
    wdsgen.remove(root, keys=[f"000000007_0{i}" for i in range(3)])
    samples, before = [one["latents"].tolist() for one in Dataset(root)], visible(root)
    compact(root, prune=True, workers=1)
    assert len(before.items() - visible(root).items()) == 1 and len(before) > 2
    assert [one["latents"].tolist() for one in Dataset(root)] == samples and not wdsgen.verify(root).problems


def test_compact_shuffles_many_small_appends_together_and_keeps_the_large_tars(tmp_path):
    root = make(tmp_path, range(100), shard_size="150kB")
    large = {name: data for name, data in visible(root).items() if len(data) > 100_000}
    for i in range(100, 112):
        write(root, [sample(i)], append=True)
    compact(root, workers=1)
    assert large and large.items() < visible(root).items() and len(visible(root)) <= len(large) + 2
    appended = [
        one["__key__"] for one in Dataset(root) if one["__key__"] >= "k100" and one["latents"].max() % 2
    ]
    assert appended != sorted(appended) and len(by_webdataset(root)) == 112
