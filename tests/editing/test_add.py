"""`add`, from a function of batches."""

import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import wdsgen
from tests.editing.sets import by_webdataset, column, keys, make, number_in, sample
from tests.pictures import scene
from tests.sets import files, load, plain, stacked, visible, write
from wdsgen import Dataset, Loader, WdsgenError, add, bucket_batch, decode
from wdsgen.read.gather import Gatherer


def doubled(batch):
    return {"depth.npy": batch["latents"] * 2, "score": number_in(batch) / 4}


def test_a_function_adds_a_tensor_and_a_score_and_changes_no_old_file(tmp_path):
    before = visible(make(tmp_path))
    report = add(tmp_path, doubled, fields=["latents"], batch_size=2)
    assert (report.version, report.changes) == (2, {"changed": 12})
    assert visible(tmp_path) == before and not wdsgen.verify(tmp_path).problems
    assert column(tmp_path, "score") == {f"k{i:03d}": i / 4 for i in range(12)}
    seen = []
    for batch in Loader(tmp_path, bucket_batch(3), decode(), wdsgen.normalize_scores("score")):
        assert torch.equal(batch["depth"], batch["latents"] * 2)
        assert torch.equal(batch["raw_y"], number_in(batch) / 4)
        seen += batch["__key__"]
    assert sorted(seen) == keys(tmp_path)
    assert "depth" not in Dataset(tmp_path, version=1)[0]
    streamed = list(wdsgen.read_shards()(Dataset(tmp_path)))
    assert [load(one["depth.npy"]).flat[0] for one in streamed] == list(range(0, 24, 2))
    with pytest.raises(WdsgenError, match="compact"):
        assert Dataset(tmp_path).urls


def test_it_reads_only_the_fields_that_it_needs(tmp_path, monkeypatch):
    write(tmp_path, [sample(i) | {"text.npy": np.ones((64, 64), np.float32)} for i in range(8)])
    sizes, read = [], Gatherer._read
    monkeypatch.setattr(Gatherer, "_read", lambda *given: sizes.append(given[-1]) or read(*given))

    def measure(batch):
        assert batch.keys() == {"__key__", "group", "caption"}
        return {"length": list(map(len, batch["caption"]))}

    add(tmp_path, measure, fields=["caption"])
    assert sum(sizes) == 8 * len("cat 1")


def test_pictures_come_as_they_are_stored_or_cropped_to_a_size(tmp_path):
    pictures = [scene(16 + 8 * (i % 3), 16, seed=i) for i in range(7)]
    write(tmp_path, [{"png": picture} for picture in pictures])
    add(tmp_path, lambda batch: {"sum": batch["image"].sum((1, 2, 3))})
    assert list(column(tmp_path, "sum").values()) == [np.asarray(one).sum() for one in pictures]
    add(
        tmp_path,
        lambda batch: {"count": [len(batch["image"])] * 7, "loss_mask": [batch["image"][0, 0], *[None] * 6]},
        size=16,
    )
    assert set(column(tmp_path, "count").values()) == {7}
    assert np.allclose(Dataset(tmp_path)[0]["loss_mask"][0], np.asarray(pictures[0])[..., 0] / 255)


def test_a_new_caption_replaces_the_old_where_one_is_given(tmp_path):
    make(tmp_path)
    add(
        tmp_path,
        lambda batch: {"caption": [one.upper() if "dog" in one else None for one in batch["caption"]]},
    )
    expected = {f"k{i:03d}": f"cat {i}" if i % 3 else f"DOG {i}" for i in range(12)}
    assert (
        column(tmp_path, "caption")
        == expected
        == {one["__key__"]: one["caption"] for one in Dataset(tmp_path)}
    )
    wdsgen.compact(tmp_path)
    assert {one["__key__"]: one["caption.txt"].decode() for one in by_webdataset(tmp_path)} == expected


def test_a_field_that_only_some_samples_have_is_never_made_up(tmp_path):
    make(tmp_path)
    add(tmp_path, doubled, where=lambda s: s.aesthetic < 5)
    make(tmp_path, [20], append=True)
    with pytest.raises(WdsgenError, match=r"6 of the 13 samples.*have no depth"):
        Loader(tmp_path, bucket_batch(1), decode())
    assert "depth" not in Dataset(tmp_path)["k020"]
    assert add(tmp_path, doubled, where="not has_depth").changes == {"changed": 6}
    assert all(
        torch.equal(one["depth"], one["latents"] * 2) for one in Loader(tmp_path, bucket_batch(1), decode())
    )
    assert len(column(tmp_path, "score")) == 13


def test_the_rows_of_stacked_records_each_get_their_own(tmp_path):
    write(tmp_path, stacked(3))
    add(tmp_path, lambda batch: {"twice": batch["latents"] * 2, "first": number_in(batch)}, batch_size=2)
    before = [plain(one) for one in Dataset(tmp_path)]
    assert all(torch.equal(one["twice"], one["latents"] * 2) for one in Dataset(tmp_path))
    wdsgen.compact(tmp_path, shuffle=False)
    assert [plain(one) for one in Dataset(tmp_path)] == before


def test_a_first_release_set_and_indexed_tars_take_additions(tmp_path):
    old = shutil.copytree(Path(__file__).parents[1] / "first_release" / "plain", tmp_path / "old")
    shutil.copytree(make(tmp_path / "ours") / "train", tmp_path / "theirs")
    wdsgen.index(tmp_path / "theirs")
    for root in (old, tmp_path / "theirs"):
        before, tars = [plain(one) for one in Dataset(root)], visible(root)
        add(root, doubled, fields=["latents"])
        wdsgen.remove(root, keys=[before[0]["__key__"]], split="train")
        assert all(torch.equal(one["depth"], one["latents"] * 2) for one in Dataset(root))
        assert [plain(one) for one in Dataset(root, version=1)] == before
        assert len(Dataset(root)) == len(before) - 1
        assert visible(root) == tars and not wdsgen.verify(root).problems


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (
            lambda batch: {"score": number_in(batch)[1:]},
            "batch of 6 that starts with 'k000'.*5 values as score",
        ),
        (lambda batch: {"score": 1.0}, "one float as score"),
        (lambda batch: {"name": "abcdef"}, "one str as name"),
        (lambda batch: number_in(batch), "Return a dict"),
        (lambda batch: {"score": 1 / (number_in(batch) - 7) * 0}, "'k007'.*score is nan"),
        (lambda batch: {"depth": batch["latents"] / 0}, "'k000'.*depth has.*NaN"),
        (lambda batch: {"width": number_in(batch)}, "cannot be named 'width'"),
        (lambda batch: {"json": [{}] * 6}, "cannot write meta"),
        (lambda batch: {"latents": batch["latents"].half()}, "float16 where other samples have float32"),
        (lambda batch: {"x": [np.ones((1,) * int(i % 2 + 2)) for i in number_in(batch)]}, "does not match"),
        (lambda batch: {"x": [1 if i % 2 else "a" for i in number_in(batch)]}, "cannot be named 'x'"),
    ],
)
def test_a_function_with_bad_output_leaves_the_set_as_it_was(tmp_path, function, message):
    before = files(make(tmp_path))
    with pytest.raises(WdsgenError, match=message):
        add(tmp_path, function)
    assert Dataset(tmp_path).version == 1 and before.items() <= files(tmp_path).items()


KILLED = """
import os, sys, wdsgen
def double(batch):
    if batch["__key__"][0] == os.environ["DIE_AT"]:
        os.kill(os.getpid(), 9)
    print(*batch["__key__"], flush=True)
    return {"depth.npy": batch["latents"] * 2, "score": batch["latents"].flatten(1)[:, 0]}
wdsgen.add(sys.argv[1], double, fields=["latents"], batch_size=1)
"""


def test_a_killed_run_goes_on_where_it_was_though_the_set_has_grown(tmp_path, monkeypatch):
    def run(die_at):
        monkeypatch.setenv("DIE_AT", die_at)
        return subprocess.run(
            [sys.executable, "-c", KILLED, tmp_path], capture_output=True, text=True
        ).stdout.split()

    make(tmp_path)
    assert len(run("k008")) == 8
    assert Dataset(tmp_path).version == 1
    make(tmp_path, [12], append=True)
    assert run("") == ["k008", "k009", "k010", "k011", "k012"]
    assert all(torch.equal(one["depth"], one["latents"] * 2) for one in Dataset(tmp_path))
    assert list(column(tmp_path, "score").values()) == list(range(13))
    assert not files(tmp_path / ".wdsgen/work") and not wdsgen.verify(tmp_path).problems


def test_another_function_takes_nothing_from_a_failed_one(tmp_path):
    make(tmp_path)
    with pytest.raises(WdsgenError):
        add(tmp_path, lambda batch: {"score": 1 / (number_in(batch) - 11)}, batch_size=1)
    add(tmp_path, lambda batch: {"score": number_in(batch)}, batch_size=1)
    assert list(column(tmp_path, "score").values()) == list(range(12))


def test_worker_processes_give_the_values_of_this_one(tmp_path):
    for name, workers in (("one", None), ("two", 2)):
        add(make(tmp_path / name), doubled, batch_size=2, workers=workers)
    assert [plain(one) for one in Dataset(tmp_path / "two")] == [
        plain(one) for one in Dataset(tmp_path / "one")
    ]


def test_a_function_that_workers_cannot_import_is_refused(tmp_path):
    with pytest.raises(WdsgenError, match=r"cannot import.*leave out workers"):
        add(make(tmp_path), lambda batch: doubled(batch), workers=2)


def test_changes_beside_it_survive_and_a_rival_for_one_field_is_a_conflict(tmp_path):
    def while_(meanwhile, name):
        waiting = [meanwhile]
        return add(tmp_path, lambda batch: (waiting and waiting.pop()(), {name: number_in(batch)})[1])

    make(tmp_path)
    while_(
        lambda: (
            make(tmp_path, [20], append=True),
            wdsgen.remove(tmp_path, keys=["k001"]),
            add(tmp_path, doubled),
        ),
        "a",
    )
    assert list(column(tmp_path, "a").values()) == [0, *range(2, 12)] and len(column(tmp_path, "score")) == 12
    with pytest.raises(WdsgenError, match="Another process computed b"):
        while_(lambda: add(tmp_path, lambda batch: {"b": -number_in(batch)}), "b")
    assert column(tmp_path, "b")["k002"] == -2
    with pytest.raises(WdsgenError, match="Another process rewrote"):
        while_(lambda: wdsgen.compact(tmp_path), "c")
    assert not wdsgen.verify(tmp_path).problems
