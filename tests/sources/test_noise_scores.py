import argparse
import random

import fsspec
import numpy as np
import pytest
import torch
import webdataset as wds

import wdsgen
from tests.sources.text_layouts import SAVINGS, jsonl, make_noise_scores, skipped, tars, write
from wdsgen import WdsgenError

ALL_TRAIN = {"split_ratios": "1,0,0"}


@pytest.fixture
def source(tmp_path):
    return tmp_path / "set-source"


def samples(dest):
    """By (prompt id, sample index), with the split that each is in."""
    return {
        (sample["meta"]["prompt_id"], sample["meta"]["sample_idx"]): sample | {"split": split}
        for split in wdsgen.Dataset(dest).splits
        for sample in wdsgen.Dataset(dest, split)
    }


def test_every_row_comes_back_with_its_noise_text_and_scores(convert, source):
    rows, embeds, noises = make_noise_scores(source)
    report, dest = convert({})
    found = samples(dest)
    assert (report.kind, report.samples, report.counts) == (
        "noise-scores",
        {"train": 24, "val": 3, "test": 3},
        {},
    )
    for row in rows:
        p, s = row["prompt_id"], row["sample_idx"]
        sample = found[p, s]
        assert (sample["meta"], sample["caption"], int(sample["group"])) == (row, row["prompt"], p)
        assert sample["latents"].dtype == torch.float16 and torch.equal(sample["latents"], noises[p, s])
        assert torch.equal(sample["text"], embeds[p]["prompt_embeds"][0])
        assert torch.equal(sample["mask"], embeds[p]["prompt_attention_mask"][0].bool())
    train = wdsgen.Dataset(dest)
    scores = [sample["meta"]["hpsv2"] for sample in train]
    assert train.stats["hpsv2"]["std"] == pytest.approx(np.std(scores))
    assert train.origin(0) == "noise/p{prompt_id:04d}_s{sample_idx:02d}.pt".format(**train[0]["meta"])


def test_stock_webdataset_reads_a_prompt_as_one_record_at_little_over_its_tensors_size(convert, source):
    _, _, noises = make_noise_scores(source, prompts=2, noises=4, text=(77, 2048), noise=(4, 32, 32))
    report, dest = convert({}, model_type="sdxl", **ALL_TRAIN)
    assert report.size <= 1.1 * 2 * (77 * 2048 + 4 * 4 * 32 * 32) * 2
    records = list(wds.WebDataset(wdsgen.Dataset(dest).urls, shardshuffle=False).decode())
    assert len(records) == 2
    for record in records:
        assert np.array_equal(record["latents.npy"], [noises[record["group.id"], s] for s in range(4)])


@pytest.mark.parametrize(
    ("options", "seed", "kept", "train", "val"),
    [
        ({}, 42, 23, 18, 2),
        ({"max_prompts": 12}, 42, 12, 9, 1),
        ({"split_seed": 7, "split_ratios": (0.5, 0.3, 0.2)}, 7, 23, 11, 6),
    ],
)
def test_splits_are_the_published_ones(convert, source, options, seed, kept, train, val):
    rows, _, _ = make_noise_scores(source, prompts=23, noises=1)
    report, dest = convert({"metadata.jsonl": jsonl(reversed(rows))}, **options)
    ids = list(range(kept))
    random.Random(seed).shuffle(ids)
    expected = {p: "train" if i < train else "val" if i < train + val else "test" for i, p in enumerate(ids)}
    assert {p: sample["split"] for (p, _), sample in samples(dest).items()} == expected
    assert report.counts.get("prompts past --max-prompts", 0) == 23 - kept


@pytest.mark.parametrize(
    ("model", "length", "width", "layout"),
    [
        ("sdxl", 77, 2048, {}),
        ("dreamshaper", 77, 2048, {}),
        ("hunyuan_dit", 256, 2048, {"suffix": "_2"}),
        ("pixart_sigma", 300, 4096, {}),
        ("sana_sprint", 300, 2304, {"dtype": "bfloat16"}),
    ],
)
def test_each_models_text_is_padded_in_its_own_dtype(convert, source, model, length, width, layout):
    _, embeds, _ = make_noise_scores(source, prompts=1, noises=1, text=(5, width), **layout)
    [sample] = samples(convert({}, model_type=model, **ALL_TRAIN)[1]).values()
    text = embeds[0]["prompt_embeds" + layout.get("suffix", "")][0]
    assert sample["text"].dtype == text.dtype
    assert torch.equal(sample["text"], torch.cat([text, text.new_zeros(length - 5, width)]))
    assert torch.equal(sample["mask"], torch.arange(length) < (5 if length == 77 else 1))


def test_options_name_the_keys_of_any_other_model_and_cuts_are_counted(convert, source):
    make_noise_scores(source, prompts=2, noises=1)
    text = torch.tensor([[1], [1e5], [1e-10], [2]], dtype=torch.bfloat16)
    torch.save({"t5": text, "on": torch.tensor([1.0, 0, 0, 0])}, source / "embeds/p0000.pt")
    torch.save({"t5": text}, source / "embeds/p0001.pt")
    with pytest.raises(WdsgenError, match=r"no prompt_embeds, only t5.*--embedding-key"):
        convert({})
    report, dest = convert({}, embedding_key="t5", mask_key="on", text_length=3, **ALL_TRAIN)
    found = samples(dest)
    assert torch.equal(found[0, 0]["text"], text[:3])
    assert [found[p, 0]["mask"].tolist() for p in (0, 1)] == [[True, False, False], [True] * 3]
    assert report.counts == {"texts cut to 3 tokens": 1, "missing text masks taken as all true": 1}


def test_the_first_row_wins_and_later_ones_fill_in_its_scores(convert, source):
    make_noise_scores(source, prompts=1, noises=3)
    a, b, c = ({"prompt_id": 0, "sample_idx": s, "seed": s, "prompt": "a"} for s in range(3))
    first = [a | {"hpsv2": 0.1, "hpsv3": None}, b | {"scores": {"hpsv2": 0.2}}, c | {"hpsv2": 0.0}]
    later = [a | {"hpsv2": 0.9, "hpsv3": 3.0}, b | {"prompt_id": "0", "hpsv3": "4.0"}, c | {"hpsv2": 0.0}]
    report, dest = convert({"metadata_2.jsonl": jsonl(later), "metadata.jsonl": jsonl(first)}, **ALL_TRAIN)
    assert [sample["meta"] for _, sample in sorted(samples(dest).items())] == [
        a | {"hpsv2": 0.1, "hpsv3": 3.0},
        b | {"scores": {"hpsv2": 0.2, "hpsv3": 4.0}},
        c | {"hpsv2": 0.0},
    ]
    assert report.counts == {"repeated rows merged": 3, "conflicting rows": 1, "rows without hpsv3": 1}
    stats = wdsgen.Dataset(dest).stats["hpsv3"]
    assert (stats["count"], stats["mean"]) == (2, 3.5)


def test_what_an_interrupted_generator_leaves_is_counted(convert, source):
    rows, _, _ = make_noise_scores(source, prompts=3, noises=2)
    report, dest = convert({"metadata.jsonl": jsonl(rows[:4])[:-20]}, **ALL_TRAIN)
    assert sorted(samples(dest)) == [(0, 0), (0, 1), (1, 0)]
    assert report.counts == {"cut last lines ignored": 1, "orphan files ignored": 4, "short groups": 1}


def test_how_the_metadata_was_saved_or_where_it_lies_changes_no_byte(convert, source, tmp_path):
    rows, _, _ = make_noise_scores(source, prompts=2, noises=2)
    clean = tars(convert({})[1])
    for name, save in SAVINGS.items():
        write(source, {"metadata.jsonl": save(jsonl(rows))})
        wdsgen.convert(source, tmp_path / name, workers=1)
        assert tars(tmp_path / name) == clean, name
    fsspec.filesystem("memory").put(str(source), "/noise-scores", recursive=True)
    wdsgen.convert("memory://noise-scores", tmp_path / "remote", workers=1)
    assert tars(tmp_path / "remote") == clean


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (torch.full((4, 8, 8), torch.nan).half(), "latents has 256 NaN values"),
        (torch.zeros(2, 4, 8, 8).half(), r"must have shape \[C,H,W\] or \[1,C,H,W\]"),
        (torch.zeros(4, 4, 4).half(), r"others are float16 \[4, 8, 8\]"),
        (argparse.Namespace(), "pickle"),
        (b"PK\3\4 and no more", "cut or damaged"),
    ],
    ids=["nan", "batch", "size", "pickle", "cut"],
)
def test_a_bad_noise_is_named_and_the_rest_of_its_group_can_be_kept(convert, source, value, cause):
    _, _, noises = make_noise_scores(source, prompts=1)
    path = source / "noise/p0000_s00.pt"
    path.write_bytes(value) if isinstance(value, bytes) else torch.save(value, path)
    with pytest.raises(WdsgenError, match=rf"noise/p0000_s00\.pt: .*{cause}"):
        convert({}, **ALL_TRAIN)
    report, dest = convert({}, on_error="skip", **ALL_TRAIN)
    found = samples(dest)
    assert report.skipped == 1 and sorted(found) == [(0, 1), (0, 2)]
    assert all(torch.equal(sample["latents"], noises[key]) for key, sample in found.items())


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt_id": 0, "sam', "not valid JSON"),
        ('{"prompt_id": 0}', "no sample_idx"),
        ('{"prompt_id": 0.5, "sample_idx": 0}', "prompt_id must be a whole number"),
        ('{"prompt_id": 0, "sample_idx": 0, "hpsv2": NaN}', "hpsv2 is NaN"),
        ('{"prompt_id": 0, "sample_idx": 9}', "there is no noise/p0000_s09.pt"),
        ('{"prompt_id": 9, "sample_idx": 0}', "there is no embeds/p0009.pt"),
    ],
)
def test_a_bad_row_is_named_by_its_line(convert, source, line, cause):
    rows, _, _ = make_noise_scores(source, prompts=1)
    with pytest.raises(WdsgenError, match=f"metadata.jsonl, line 1: .*{cause}"):
        convert({"metadata.jsonl": f"{line}\n{jsonl(rows[1:])}"}, **ALL_TRAIN)
    report, dest = convert({}, on_error="skip", **ALL_TRAIN)
    assert report.samples == {"train": 2} and list(skipped(dest)) == ["metadata.jsonl, line 1"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_type": "sdxl"}, r"embeds/p000\d\.pt: prompt_embeds is 8 wide, not 2048"),
        ({"model_type": "flux"}, "must be one of 'sdxl'"),
        ({"split_ratios": "0.8,0.3,0.1"}, "add up to 1"),
        ({"max_prompts": 0}, "at least 1"),
        ({"max_array_size": 50}, "--max-array-size"),
    ],
)
def test_wrong_options_are_refused(convert, source, options, message):
    make_noise_scores(source, prompts=2, noises=1)
    with pytest.raises(WdsgenError, match=message):
        convert({}, **options)
