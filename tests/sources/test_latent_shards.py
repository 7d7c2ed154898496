import sys

import numpy as np
import pytest
import safetensors.torch
import torch

import wdsgen
from tests.sources.binary_layouts import (
    array_of,
    in_memory,
    latent_shard,
    make_latent_shards,
    skipped,
    stored,
    tars_of,
)
from wdsgen import WdsgenError
from wdsgen.conversion.convert import open_source
from wdsgen.conversion.remembered import Remembered
from wdsgen.sources import latent_shards
from wdsgen.storage.location import Location

FIELDS = {"latents": "latents.npy", "text_embeddings": "text.npy", "teacher_features": "teacher.npy"}


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def convert(src, dest, **options):
    return wdsgen.convert(src, dest, workers=1, **options)


@pytest.mark.parametrize("remote", [False, True])
def test_every_row_arrives_with_its_values_in_any_file_format(src, tmp_path, remote, monkeypatch):
    monkeypatch.setattr(latent_shards, "_WINDOW", 7000)
    shards = {
        "a.pt": latent_shard(9, 0, (4, 4, 4), (5, 8), teacher=3) | {"ids": list(range(9))},
        "b.PT": latent_shard(1, 1, (4, 2, 6), (7, 8), teacher=3),
        "c.pt": latent_shard(5, 2, (4, 6, 2), (2, 8), teacher=3),
        "d.safetensors": latent_shard(3, 3, (4, 4, 4), (5, 8), teacher=3),
    }
    shards["b.PT"]["text_mask"] = shards["b.PT"]["text_mask"].to(torch.bfloat16)
    shards["b.PT"]["latents"].requires_grad_()
    shards["a.pt"]["latents"] = shards["a.pt"]["latents"].contiguous(memory_format=torch.channels_last)
    torch.save(shards["a.pt"], src / "a.pt")
    torch.save(shards["b.PT"], src / "b.PT")
    torch.save(shards["c.pt"], src / "c.pt", _use_new_zipfile_serialization=False)
    safetensors.torch.save_file(shards["d.safetensors"], src / "d.safetensors")
    (src / "README.md").write_text("latents")
    (src / "._a.pt").write_bytes(b"\0\5\26\7")

    report = convert(in_memory(src) if remote else src, tmp_path / "set", shard_size="20KB")

    assert report.kind == "latent-shards"
    assert report.counts == {"hidden files ignored": 1, "ignored values of ids": 9, "other files ignored": 1}
    samples = stored(tmp_path / "set")
    rows = [(name, row) for name, shard in shards.items() for row in range(len(shard["latents"]))]
    assert list(samples) == [f"{name}, row {row}" for name, row in rows]
    for (name, row), sample in zip(rows, samples.values(), strict=True):
        for key, field in FIELDS.items():
            np.testing.assert_array_equal(
                array_of(sample[field]), shards[name][key][row].detach(), strict=True
            )
        np.testing.assert_array_equal(
            array_of(sample["mask.npy"]), shards[name]["text_mask"][row] != 0, strict=True
        )


def test_bfloat16_makes_an_exact_round_trip(src, tmp_path):
    shard = latent_shard(1, latents=(3, 1, 1), dtype=torch.bfloat16)
    shard["latents"][0, :, 0, 0] = torch.tensor([1, 1e5, 1e-10])
    torch.save(shard, src / "a.pt")
    convert(src, tmp_path / "set")
    assert torch.equal(wdsgen.Dataset(tmp_path / "set")[0]["latents"], shard["latents"][0])
    with pytest.raises(WdsgenError, match=r"a\.pt, row 0: latents has 1 infinite value in float16"):
        convert(src, tmp_path / "half", dtype="float16")


def test_a_null_among_the_shards_is_the_null_and_no_sample(src, tmp_path):
    make_latent_shards(src)
    null = torch.randn(1, 3, 8)
    torch.save({"text_embeddings": null}, src / "null.pt")
    with pytest.raises(WdsgenError, match=r"null\.pt: it has no latents.*--null"):
        convert(src, tmp_path / "without")
    assert convert(src, tmp_path / "set", null=src / "null.pt").samples == {"train": 8}
    assert torch.equal(wdsgen.Dataset(tmp_path / "set").null["text"], null[0])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"text_mask": None}, "has no text_mask; it has latents, text_embeddings"),
        ({"text_mask": torch.ones(4, 6)}, r"text_mask has shape \[4, 6\], and must start with \[4, 5\]"),
        ({"text_embeddings": torch.ones(3, 5, 8)}, r"text_embeddings has shape \[3, 5, 8\]"),
        ({"teacher_features": torch.ones(4, 15, 3)}, r"must start with \[4, 16\]"),
        ({"teacher_features": torch.ones(4, 16, 3)}, "has teacher.npy, which the first sample lacks"),
        ({"latents": torch.ones(4, 4, 4)}, r"latents must have shape \[N, C, H, W\]"),
        ({"latents": torch.ones(0, 4, 4, 4)}, "none of them 0"),
        ({"latents": torch.ones(4, 4, 4, 4, dtype=torch.int8)}, "must be floating"),
        ({"latents": [torch.ones(4, 4, 4), torch.ones(4, 2, 2)]}, "must be one tensor, not a list"),
        ({"latents": torch.ones(4, 8, 4, 4).half()}, r"\[8, 4, 4\] does not match"),
        ({"text_embeddings": torch.ones(4, 5, 9).half()}, r"\[5, 9\] does not match"),
        ({"latents": torch.ones(1).half().expand(4, 4, 10**5, 10**5)}, "--max-array-size"),
        (latent_shard(4, text=(97, 8)), r"97 tokens, over the limit of 96 \(--max-text-tokens\)"),
    ],
)
def test_a_file_of_the_wrong_form_is_named_with_the_cause(src, tmp_path, change, message):
    make_latent_shards(src, files=1)
    torch.save(latent_shard(4) | change, src / "0001.pt")
    with pytest.raises(WdsgenError, match=rf"^0001\.pt.*{message}"):
        convert(src, tmp_path / "set", max_text_tokens=96)


def test_skipping_loses_only_the_bad_row_and_the_cut_file(src, tmp_path):
    make_latent_shards(src, files=3)
    shard = latent_shard(4)
    shard["latents"][2, 0, 0, :3] = torch.nan
    torch.save(shard, src / "0000.pt")
    (src / "0001.pt").write_bytes((src / "0001.pt").read_bytes()[:-100])
    with pytest.raises(WdsgenError, match=r"^0000\.pt, row 2: latents has 3 NaN values\. Fix the file"):
        convert(src, tmp_path / "set")
    assert convert(src, tmp_path / "set", on_error="skip").samples == {"train": 7}
    assert skipped(tmp_path / "set") == {
        "0000.pt, row 2": "latents has 3 NaN values",
        "0001.pt": "it is cut or damaged (its end is missing)",
    }


def test_a_large_file_is_shuffled_over_all_shards_alike_for_any_workers(src, tmp_path):
    make_latent_shards(src, files=1, count=200)
    convert(src, tmp_path / "one", shard_size="100KB")
    wdsgen.convert(src, tmp_path / "two", shard_size="100KB", workers=2)
    assert tars_of(tmp_path / "one") == tars_of(tmp_path / "two")
    dataset = wdsgen.Dataset(tmp_path / "one")
    first = [int(dataset.origin(i).split()[-1]) for i in range(30)]
    assert len(dataset.urls) > 3
    assert {row // 50 for row in first} == {0, 1, 2, 3}


def resident_bytes_of(path):
    with open("/proc/self/smaps") as file:
        lines = file.read().splitlines()
    starts = [number for number, line in enumerate(lines) if line.endswith(str(path))]
    return sum(1024 * int(next(x for x in lines[at:] if x.startswith("Rss")).split()[1]) for at in starts)


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
def test_rows_that_were_read_do_not_stay_in_memory(src, tmp_path, monkeypatch):
    monkeypatch.setattr(latent_shards, "_WINDOW", 1 << 20)
    torch.save(latent_shard(32, latents=(1, 1, 1)) | {"latents": torch.ones(32, 1, 512, 512)}, src / "a.pt")
    source, listing, _ = open_source(src, Remembered(Location(tmp_path / "set"), False), None, None, {})
    resident = []
    for lead in source.samples(list(source.chunks(listing, 1 << 30))):
        assert lead.load().fields["latents.npy"].sum() == 512 * 512
        resident.append(resident_bytes_of(src / "a.pt"))
    assert 1 << 20 <= max(resident) < 12 << 20


def test_split_folders_become_splits(src, tmp_path):
    make_latent_shards(src / "train")
    make_latent_shards(src / "validation", files=1)
    assert convert(src, tmp_path / "set").samples == {"train": 8, "val": 4}
