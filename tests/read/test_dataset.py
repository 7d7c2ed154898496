import json
import pickle
import shutil

import numpy as np
import pytest
import torch

from tests.sets import numbered, plain, side_file, stacked, varied, write
from wdsgen import Dataset, WdsgenError
from wdsgen.format import catalog, location_rows, locations

SAMPLES = varied(12)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    null = {"text_embeddings": torch.ones(1, 2, 8, dtype=torch.bfloat16), "text_mask": torch.tensor([[1, 0]])}
    root = write(tmp_path_factory.mktemp("set"), SAMPLES, shard_size="20kB", null=null)
    return write(root, [SAMPLES[0] | {"cls": 8, "json": {"hpsv2": 100}}], split="val")


def test_samples_come_back_under_the_batch_keys_in_stored_order(root):
    for i, (found, given) in enumerate(zip(Dataset(root), SAMPLES, strict=True)):
        expected = {
            "__key__": f"{i:09d}",
            "group": i,
            "latents": torch.from_numpy(given["latents.npy"]),
            "text": torch.from_numpy(given["text.npy"]),
            "mask": torch.ones(len(given["text.npy"]), dtype=torch.bool),
            "image": torch.from_numpy(np.array(given["png"])).permute(2, 0, 1),
            "caption": given["caption.txt"],
            "cls": given["cls"],
            "meta": given["json"],
        }
        assert plain(found) == plain(expected)


def test_it_is_indexed_like_a_list(root):
    dataset = Dataset(root)
    assert plain(dataset[-1]) == plain(dataset[np.int64(11)])
    for number in (12, -13):
        with pytest.raises(IndexError, match="has 12 samples"):
            dataset[number]


def test_fields_give_the_dtype_and_the_sides_that_all_samples_share(root):
    assert {key: str(field) for key, field in Dataset(root).fields.items()} == {
        "latents": "latents.npy float16 [2, 4, *]",
        "text": "text.npy float32 [*, 8]",
        "cls": "cls",
        "image": "png",
        "caption": "caption.txt",
        "meta": "json",
    }


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (lambda s: (s.cls < 2) & (s.latent_width == 6), [1, 5, 11]),
        (lambda s: s["hpsv2"] >= 2.5, [10, 11]),
        (lambda s: s.text_length == 3, [2, 5, 8, 11]),
        (lambda s: s.origin == "sample 7", [7]),
        (lambda s: s.width * s.height * 2**30 > 0, list(range(12))),
        (lambda s: s.width > 12, []),
    ],
)
def test_where_selects_on_the_index_and_len_stays_true(root, where, expected):
    dataset = Dataset(root, where=where)
    assert len(dataset) == len(expected)
    assert [int(sample["__key__"]) for sample in dataset] == expected
    assert [dataset.origin(i) for i in range(len(dataset))] == [f"sample {i}" for i in expected]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": lambda s: s.aesthetic > 5}, "no column 'aesthetic'. It has caption, cls, height, hpsv2"),
        ({"where": lambda s: s.cls}, "True or False for each sample"),
        ({"where": [True, False]}, "must be a function"),
        ({"split": "test"}, "no split 'test'.*train, val"),
    ],
)
def test_a_wrong_argument_is_answered_with_what_would_work(root, options, message):
    with pytest.raises(WdsgenError, match=message):
        Dataset(root, **options)


def test_every_split_has_the_train_statistics_and_one_null(root):
    scores = np.arange(12) / 4
    expected = {"count": 12, "mean": scores.mean(), "std": scores.std(), "min": 0, "max": 2.75}
    null = {"text": torch.ones(2, 8).bfloat16(), "mask": torch.tensor([True, False]), "cls": torch.tensor(9)}
    for split in ("train", "val"):
        dataset = Dataset(root, split)
        dataset.null["text"].zero_()
        assert dataset.stats == {"hpsv2": pytest.approx(expected)}
        assert plain(dataset.null) == plain(null)


def test_a_missing_score_is_never_zero(tmp_path):
    metas = [{}, {"scores": {"mine": 4}}, {"scores": {"mine": None}}, {"scores": {"mine": 2}}]
    write(tmp_path, [{"json": meta} for meta in metas], shard_size=1)
    assert Dataset(tmp_path).stats == {"mine": {"count": 2, "mean": 3, "std": 1, "min": 2, "max": 4}}
    assert [sample["meta"] for sample in Dataset(tmp_path, where=lambda s: s.mine < 3)] == [metas[3]]
    assert Dataset(tmp_path).null is None


def test_the_rows_of_stacked_records_are_samples(tmp_path):
    records = stacked(4)
    dataset = Dataset(write(tmp_path, records, shard_size="8kB"))
    assert (len(dataset), dataset.fields["latents"].shape) == (12, (2, 4, 4))
    for i, sample in enumerate(dataset):
        record, row = records[i // 3], i % 3
        assert (sample["__key__"], sample["group"]) == (f"{i // 3:09d}_{row:02d}", record["__group__"])
        assert (sample["meta"], dataset.origin(i)) == (record["json"][row], f"sample {i // 3}, row {row}")
        np.testing.assert_array_equal(sample["latents"], record["latents.npy"][row])
        np.testing.assert_array_equal(sample["text"], record["text.npy"])


def test_an_index_of_many_pages_and_row_groups_finds_every_sample(tmp_path, monkeypatch):
    monkeypatch.setattr(location_rows, "PAGE_ROWS", 16)
    monkeypatch.setattr(catalog, "PARTS", 50)
    monkeypatch.setattr(locations, "_CACHED_BYTES", 4000)
    dataset = Dataset(write(tmp_path, numbered(333), shard_size="100kB"), where=lambda s: s.cls % 2 == 0)
    for i in np.random.default_rng(0).permutation(167).tolist():
        assert (dataset[i]["latents"].mean(), dataset.origin(i)) == (2 * i, f"sample {2 * i}")


def test_damage_in_a_catalog_that_is_read_in_parts_is_named(tmp_path):
    rng = np.random.default_rng(0)
    metas = [{"scores": {f"s{i}": value for i, value in enumerate(rng.random(60))}} for _ in range(2600)]
    path = side_file(write(tmp_path, [{"json": meta} for meta in metas]), "catalog.parquet")
    assert path.stat().st_size > 2**20
    assert len(Dataset(tmp_path, where=lambda s: s.s0 < 0.5)) == sum(m["scores"]["s0"] < 0.5 for m in metas)
    with path.open("r+b") as file:
        file.write(b"damage")
    with pytest.raises(WdsgenError, match=r"\.catalog\.parquet is damaged"):
        Dataset(tmp_path, where=lambda s: s.s0 < 0.5)


def test_a_set_can_be_moved_and_a_dataset_pickled(root, tmp_path):
    moved = shutil.copytree(root, tmp_path / "a [copy] {1..2}")
    dataset = pickle.loads(pickle.dumps(Dataset(moved, where=lambda s: s.cls == 4)))
    assert dataset.urls == sorted(map(str, (moved / "train").iterdir()))
    assert [plain(sample) for sample in dataset] == [plain(Dataset(root)[i]) for i in (4, 9)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 4, "splits": "of another form"}, "format version 4.*Upgrade wdsgen"),
        ({"classes": ["edited"]}, r"manifest\.json is damaged or was edited"),
    ],
)
def test_a_newer_or_edited_manifest_is_refused(tmp_path, change, message):
    path = write(tmp_path, numbered(1)) / ".wdsgen" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(WdsgenError, match=message):
        Dataset(tmp_path)


def test_a_folder_without_a_manifest_is_refused_with_the_ways_to_get_one(root):
    for url in (root / "train", root / "absent", root / "train" / "000000.tar"):
        with pytest.raises(WdsgenError, match=r"not a wdsgen set.*wdsgen convert.*wdsgen index"):
            Dataset(url)
