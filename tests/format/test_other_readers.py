"""Our sets, opened without wdsgen."""

import io
import json
import struct

import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset as wds
from PIL import Image
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from tests.sets import load, stacked, varied, write

SAMPLES = varied(9)
SPLITS = {"train": SAMPLES[:7], "test": SAMPLES[7:]}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("set")
    for split, samples in SPLITS.items():
        write(root, samples, split=split, shard_size="18kB", null=np.ones((2, 8), np.float32))
    return root


def assert_same(found, given):
    for sample, expected in zip(found, given, strict=True):
        assert {name for name in sample if not name.startswith("__")} == set(expected)
        for name, value in expected.items():
            if isinstance(value, np.ndarray | Image.Image):
                np.testing.assert_array_equal(np.asarray(sample[name]), np.asarray(value))
            else:
                assert sample[name] == value


@pytest.mark.parametrize("split", SPLITS)
def test_stock_webdataset_reads_the_same_values(root, split):
    urls = sorted(map(str, (root / split).iterdir()))
    assert_same(wds.WebDataset(urls, shardshuffle=False).decode("pil"), SPLITS[split])


def test_wids_opens_the_shard_list_and_reads_the_same_values(root, tmp_path):
    wids = pytest.importorskip("wids")
    dataset = wids.ShardListDataset(str(root / ".wdsgen" / "train.wids.json"), cache_dir=str(tmp_path))
    found = [dataset[i] for i in range(len(dataset))]
    assert_same([{name.lstrip("."): value for name, value in s.items()} for s in found], SPLITS["train"])


def test_hugging_face_datasets_finds_the_splits_and_reads_the_same_values(root, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    for path, options in [(str(root), {}), ("webdataset", {"data_dir": str(root)})]:
        found = datasets.load_dataset(path, cache_dir=str(tmp_path), **options)
        assert set(found) == set(SPLITS)
        for split, samples in SPLITS.items():
            assert_same(found[split], samples)


# A reader that follows docs/format.md, and uses none of our code.


def read_manifest(root):
    manifest = json.loads((root / ".wdsgen" / "manifest.json").read_bytes())
    assert manifest["format_version"] == 3
    checksum = manifest.pop("checksum")
    assert xxh3_64_hexdigest(json.dumps(manifest, sort_keys=True, separators=(",", ":")).encode()) == checksum
    return manifest


def read_side_file(root, entry):
    data, size = (root / ".wdsgen" / entry["name"]).read_bytes(), entry["page_size"]
    assert len(data) == entry["size"]
    pages = [data[at : at + size] for at in range(0, len(data), size)]
    assert "".join(map(xxh3_64_hexdigest, pages)) == entry["checksums"]
    return data


def read_group(root, name):
    """A fresh split has one fragment, of one column group."""
    [entry] = read_manifest(root)["splits"][name]["lists"]
    listed = json.loads(read_side_file(root, entry["file"]))
    [[group]] = [fragment["groups"] for fragment in listed["fragments"]]
    return group | listed["layouts"][group["layout"]]


def read_samples(root, name):
    split = read_group(root, name)
    tars = [(root / shard["name"]).read_bytes() for shard in split["shards"]]
    assert [(len(tar), xxh3_64_hexdigest(tar)) for tar in tars] == [
        (shard["size"], shard["checksum"]) for shard in split["shards"]
    ]
    decoders = {"npy": load, "cls": int, "id": int, "txt": bytes.decode, "json": json.loads}
    decoders["png"] = lambda data: Image.open(io.BytesIO(data))
    count = len(split["fields"])
    layout = f"<IQIQqqI{2 * count}I{count}Q{'IIIQ' if split['stacked'] else ''}{split['key_size']}sQ"
    for number, location in enumerate(struct.iter_unpack(layout, read_side_file(root, split["locations"]))):
        shard, offset, size, checksum, group, _, _, *rest, key, own_checksum = location
        assert xxh3_64_intdigest(struct.pack(layout, *location)[:-8], seed=number) == own_checksum
        record = tars[shard][offset : offset + size]
        assert xxh3_64_intdigest(record) == checksum
        sample = {"__key__": key.rstrip(b"\0").decode(), "__group__": group}
        for field, start, length in zip(split["fields"], rest[:count], rest[count : 2 * count], strict=True):
            if field["name"] == split["stacked"]:
                row, row_start, row_size, row_checksum = rest[3 * count :]
                values = tars[shard][offset + row_start :][:row_size]
                assert xxh3_64_intdigest(values) == row_checksum
                sample[field["name"]] = np.frombuffer(values, field["dtype"]).reshape(field["shape"])
            else:
                assert xxh3_64_intdigest(record[start : start + length]) in rest[2 * count : 3 * count]
                sample[field["name"]] = decoders[field["name"].split(".")[-1]](record[start : start + length])
        if split["stacked"]:
            del sample["rows.json"]
            sample["json"] = sample["json"][row]
        yield sample


def test_the_documented_index_leads_to_every_sample(root):
    for split, samples in SPLITS.items():
        found = list(read_samples(root, split))
        assert_same(found, samples)
        assert [(s["__key__"], s["__group__"]) for s in found] == [(f"{i:09d}", i) for i in range(len(found))]


def test_the_documented_index_leads_to_every_stacked_row(tmp_path):
    records = stacked(3)
    found = list(read_samples(write(tmp_path, records, shard_size="8kB"), "train"))
    expected = [
        {
            "latents.npy": latents,
            "json": meta,
            "text.npy": record["text.npy"],
            "group.id": record["__group__"],
        }
        for record in records
        for latents, meta in zip(record["latents.npy"], record["json"], strict=True)
    ]
    assert_same(found, expected)
    assert (found[4]["__key__"], found[4]["__group__"]) == ("000000001_01", 11)


def test_the_catalog_and_the_null_are_as_documented(root):
    manifest = read_manifest(root)
    catalog = pq.read_table(io.BytesIO(read_side_file(root, read_group(root, "train")["catalog"])))
    assert catalog.to_pylist()[5] == {
        "key": "000000005",
        "origin": "sample 5",
        "shard": 1,
        "position": 5,
        "width": 12,
        "height": 8,
        "latent_width": 6,
        "latent_height": 4,
        "text_length": 3,
        "cls": 0,
        "caption": "cat № 5",
        "shape:latents:0": 2,
        "shape:text:1": 8,
        "score:hpsv2": 1.25,
    }
    null = {key: load(read_side_file(root, entry)).tolist() for key, entry in manifest["null"].items()}
    assert null == {"text": [[1] * 8] * 2, "mask": [True, True]}
