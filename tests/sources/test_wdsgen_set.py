import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import wdsgen
from tests.sets import side_file
from tests.sources.binary_layouts import (
    captioned,
    image_bytes,
    in_memory,
    skipped,
    stored,
    tars_of,
    write_tar,
)
from wdsgen import WdsgenError
from wdsgen.format.stacked import stack_marker
from wdsgen.sources.sets import source as wdsgen_set


def write(dest, samples, **options):
    with wdsgen.Writer(dest, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return dest


def numbered(count):
    for number in range(count):
        latents = torch.full((2, 1 + number % 2, 2), number, dtype=torch.bfloat16)
        yield {"latents.npy": latents, "png": image_bytes(number), "cls": number % 3, "json": {"n": number}}


def convert(src, dest, **options):
    return wdsgen.convert(src, dest, workers=1, **options)


def catalog(dest):
    return pq.read_table(side_file(dest, "catalog.parquet")).sort_by("position").to_pydict()


@pytest.mark.parametrize("remote", [False, True])
def test_sharding_anew_keeps_every_member_split_and_fact(tmp_path, remote):
    null = torch.randn(3, 8)
    facts = {"null": null, "classes": ["a", "b", "c", "d"], "latent_scale": [0.5, 2], "latent_shift": 0.25}
    first = write(tmp_path / "first", numbered(20), **facts)
    write(first, numbered(3), split="val")
    report = convert(in_memory(first) if remote else first, tmp_path / "second", shard_size="20KB")
    assert (report.kind, report.counts, report.shards > 3) == ("wdsgen", {}, True)
    for split in ("train", "val"):
        assert list(stored(tmp_path / "second", split).items()) == list(stored(first, split).items())
    dataset = wdsgen.Dataset(tmp_path / "second")
    assert (dataset.classes, dataset.latent_scale, dataset.latent_shift) == (list("abcd"), [0.5, 2], 0.25)
    assert torch.equal(dataset.null["text"], null)


def test_a_shuffled_set_gives_back_the_order_of_its_own_source(tmp_path):
    convert(write(tmp_path / "first", numbered(20)), tmp_path / "shuffled", shard_size="20KB")
    convert(tmp_path / "shuffled", tmp_path / "sorted", shuffle=False)
    numbers = {
        name: [s["meta"]["n"] for s in wdsgen.Dataset(tmp_path / name)] for name in ("shuffled", "sorted")
    }
    assert numbers["shuffled"] != numbers["sorted"] == list(range(20))


def test_a_set_too_large_for_scattered_reads_still_gives_every_sample(tmp_path, monkeypatch):
    convert(write(tmp_path / "first", numbered(20)), tmp_path / "shuffled", shard_size="20KB")
    monkeypatch.setattr(wdsgen_set, "_FEW_SAMPLES", 10)
    convert(in_memory(tmp_path / "shuffled"), tmp_path / "second")
    assert stored(tmp_path / "second") == stored(tmp_path / "first")
    assert list(stored(tmp_path / "second")) == [f"sample {i}" for i in range(20)]


def test_groups_stay_whole_through_sharding_and_splitting(tmp_path):
    samples = ({"caption.txt": f"{number}", "__group__": number // 5} for number in range(60))
    report = convert(
        write(tmp_path / "a", samples), tmp_path / "b", shard_size="8KB", split="train=0.6,val=0.4"
    )
    rows = catalog(tmp_path / "b")
    assert sum(report.samples.values()) == 60 > report.samples["train"]
    assert len(set(zip(rows["group"], rows["shard"], strict=True))) * 5 == report.samples["train"]
    assert all(int(s["caption"]) // 5 == s["group"] for s in wdsgen.Dataset(tmp_path / "b"))


@pytest.mark.parametrize("grouped", [True, False])
def test_stacked_records_keep_one_embedding_for_their_rows(tmp_path, grouped):
    def record(number):
        return {
            "latents.npy": np.arange(3 * 8, dtype=np.float16).reshape(3, 2, 2, 2) + number,
            "text.npy": np.full((40, 50), number, np.float32),
            "json": [{"hpsv2": number + row / 4} for row in range(3)],
            "rows.json": stack_marker(3, "latents.npy"),
            "__group__": number if grouped else None,
        }

    first = write(tmp_path / "first", map(record, range(4)))
    report = convert(first, tmp_path / "second", shuffle=False, shard_size="20KB")
    assert report.size < 1.2 * sum(map(len, tars_of(first).values()))
    assert catalog(tmp_path / "second")["origin"] == catalog(first)["origin"]
    for before, after in zip(wdsgen.Dataset(first), wdsgen.Dataset(tmp_path / "second"), strict=True):
        assert (before["meta"], before["group"]) == (after["meta"], after["group"])
        assert torch.equal(before["latents"], after["latents"]) and torch.equal(before["text"], after["text"])


def test_a_flipped_bit_is_not_copied_into_the_new_set(tmp_path):
    first = write(tmp_path / "first", ({"caption.txt": f"caption {number}"} for number in range(4)))
    tar = first / "train/000000.tar"
    tar.write_bytes(tar.read_bytes().replace(b"caption 2", b"caption 3"))
    with pytest.raises(WdsgenError, match=r"000000\.tar.*does not match its checksum"):
        convert(first, tmp_path / "second")
    assert convert(first, tmp_path / "second", on_error="skip").samples == {"train": 3}
    assert list(skipped(tmp_path / "second")) == ["sample 2"]


def test_an_unfinished_set_does_not_pass_for_a_folder_of_tars(tmp_path):
    with pytest.raises(KeyError), wdsgen.Writer(tmp_path / "first", shard_size="2KB") as writer:
        for sample in numbered(4):
            writer.write(sample)
        raise KeyError
    with pytest.raises(WdsgenError, match="unfinished"):
        convert(tmp_path / "first", tmp_path / "second")


def test_indexed_tars_are_read_through_their_index_wherever_it_lies(tmp_path):
    write_tar(tmp_path / "tars/0.tar", list(captioned(range(3)))[:2] + list(captioned([1])))
    wdsgen.index(tmp_path / "tars", index_url=tmp_path / "index")
    report = convert(tmp_path / "index", tmp_path / "set")
    assert (report.kind, report.counts) == ("wdsgen", {"missing captions": 1})
    assert [(s["png"], s["caption.txt"]) for s in stored(tmp_path / "set").values()] == [
        (image_bytes(0), b""),
        (image_bytes(1), b"picture 1"),
    ]
