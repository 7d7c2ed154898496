import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.example_sets import NAMES

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

ONES = np.ones((4, 2, 2), np.float32)
ODD_SETS = {
    "text without a null": lambda i: {"latents.npy": ONES, "text.npy": np.ones((1 + i, 3), np.float32)},
    "moments": lambda i: {"latents.npy": ONES, "latents_std.npy": ONES, "cls": i},
    "ragged arrays": lambda i: {"latents.npy": ONES, "boxes.npy": np.ones((1 + i, 4))},
    "uncropped images beside latents": lambda i: {"latents.npy": ONES, "png": Image.new("RGB", (9 + i, 9))},
    "masks alone": lambda i: {"loss_mask.png": Image.new("L", (9 + i, 9))},
    "flat latents": lambda i: {"latents.npy": np.full(7, i, np.float32)},
    "token latents": lambda i: {"latents.npy": np.full((5, 3), i, np.int16)},
    "arrays alone": lambda i: {"features.npy": ONES},
    "one group of captions": lambda i: {"caption.txt": "a cat", "__group__": "a"},
    "scores with gaps": lambda i: {"latents.npy": ONES, "json": {"hpsv2": 0.3} if i else {}},
}


def epoch_of(result):
    """Runs the printed lines, and returns the keys that their loader serves."""
    assert result.status == 0, result.err
    namespace = {}
    exec(result.out.split("To load it\n")[1], namespace)
    batches = list(namespace["loader"])
    return batches, {key for batch in batches for key in batch["__key__"]}


def row(out, first):
    return next(line.split() for line in out.splitlines() if line.startswith(first))


@pytest.mark.parametrize("name", NAMES)
def test_the_printed_python_loads_the_whole_set(run, sets, name):
    batches, keys = epoch_of(run("inspect", sets / name))
    assert len(keys) == len(wdsgen.Dataset(sets / name))
    wanted = {"latents": "dropped", "photos": "image", "classes": "dropped", "scores": "y", "prompts": "meta"}
    assert wanted[name] in batches[0]


@pytest.mark.parametrize("name", ODD_SETS)
def test_odd_sets_can_be_loaded_and_previewed_too(run, name):
    folder = f"""it's "{name}" \\ é"""
    with wdsgen.Writer(folder, split="dev") as writer:
        for i in range(3):
            writer.write(ODD_SETS[name](i))
    assert len(epoch_of(run("inspect", folder))[1]) == 3
    assert len(run("preview", folder, "--batch-size", "3", "--json").json["batches"][0]["keys"]) == 3


def test_the_printed_python_follows_the_flags(run, sets):
    flags = ("--batch-size", "5", "--aspect-buckets", "32x32,48x32,32x48", "--tail", "drop")
    batches, keys = epoch_of(run("inspect", sets / "photos", *flags))
    assert {tuple(batch["image"].shape) for batch in batches} == {
        (5, 3, 32, 32),
        (5, 3, 32, 48),
        (5, 3, 48, 32),
    }
    assert len(keys) == 90
    assert len(epoch_of(run("inspect", sets / "scores", "--split", "val"))[1]) == 12


def test_fields_buckets_and_sizes_are_those_of_the_source(run, sets):
    out = run("inspect", sets / "latents").out
    files = list((sets / "latents/train").iterdir())
    size = sum(file.stat().st_size for file in files)
    assert row(out, "train") == ["train", "166", str(len(files)), f"{size / 1000:.1f}", "KB"]
    assert " ".join(row(out, "latents")) == "latents latents.npy float16 [4, 8, *]"
    assert row(out, "8×8") == ["8×8", "96", "57.8%"] and row(out, "12×8") == ["12×8", "70", "42.2%"]
    assert "text [3, 16]" in out
    assert "2 classes: cat, dog" in run("inspect", sets / "classes").out


def test_scores_are_those_of_the_source(run, sets):
    splits = run("inspect", sets / "scores", "--json").json["splits"]
    lines = (sets / "sources/scores/metadata.jsonl").read_text().splitlines()
    stats = [split["scores"]["hpsv2"] for split in splits.values()]
    assert sum(one["mean"] * one["count"] for one in stats) == pytest.approx(
        sum(json.loads(line)["hpsv2"] for line in lines)
    )
    assert row(run("inspect", sets / "scores").out, "hpsv2")[1:3] == ["96", f"{stats[0]['mean']:.4g}"]


@pytest.mark.parametrize(("tail", "steps", "padded", "dropped"), [("pad", 9, 14, 0), ("drop", 7, 0, 26)])
def test_an_epoch_is_worked_out_without_any_shard(run, sets, tail, steps, padded, dropped):
    shutil.copytree(sets / "latents/.wdsgen", "set/.wdsgen")
    arguments = ("inspect", "set", "--batch-size", "5", "--world-size", "4", "--tail", tail)
    summary = run(*arguments, "--json").json["summary"]
    totals = [sum(bucket[name] for bucket in summary["buckets"]) for name in ("padded", "dropped")]
    assert [summary["steps"], *totals] == [steps, padded, dropped]
    loader = wdsgen.Loader("set", wdsgen.bucket_batch(5, tail=tail), rank=0, world_size=4)
    assert str(loader.summary()) in run(*arguments).out


def test_storage_options_reach_the_file_system_and_their_secrets_are_not_printed(run, sets):
    archive = shutil.make_archive("set", "zip", sets, "prompts")
    options = (
        "--storage-option",
        f"fo={Path(archive).resolve()}",
        "--storage-option",
        "token=hunter2hunter2",
    )
    result = run("inspect", "zip://prompts", *options)
    assert row(result.out, "train")[1] == "64"
    assert "storage_options=" in result.out and "hunter2" not in result.out + result.err
