"""The commands that change a set, and those that help to choose what to change."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.editing.sets import keys, make
from tests.sets import numbered, write


def test_a_set_is_curated_with_commands_alone(run, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    make("a"), make("b", range(12, 15))
    Path("scores.csv").write_text("key,hps\nk001,0.5\nk013,2\n")
    Path("scoring_example.py").write_text(
        "def size(batch):\n    return {'size': [len(one) for one in batch['caption']]}"
    )
    Path("block.txt").write_bytes("\ufeffk001 \r\n\r\nk002\r\n".encode())
    assert run("merge", "a", "b", "set", "--json").json["samples"] == {"train": 15}
    assert run("add", "set", "scores.csv", "--json").json["changes"] == {"changed": 2}
    assert run("add", "set", "--function", "scoring_example:size", "--fields", "caption").status == 0
    assert run("remove", "set", "--keys", "block.txt", "--json").json["changes"] == {"removed": 2}
    assert "would have 12 samples" in run("remove", "set", "--where", "hps > 1", "--dry-run").out
    assert run("remove", "set", "--where", "size == 5 and 'cat' in caption").status == 0
    assert "now at version 6" in run("compact", "set", "--where", "aesthetic > 0").out
    assert keys("set") == ["k003", "k006", "k009", "k011", "k012", "k013", "k014"]

    versions = run("history", "set", "--json").json
    assert [(one["command"], one["samples"]["train"]) for one in versions] == [
        *[("merge", 15), ("add", 15), ("add", 15), ("remove", 13), ("remove", 9), ("compact", 7)]
    ]
    assert run("compact", "set", "--prune").status == 0
    assert [one["readable"] for one in run("history", "set", "--limit", 2, "--json").json] == [False, True]
    assert "add hps: 2 changed (files deleted)" in run("history", "set").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["add", "set"], "either a TABLE or --function"),
        (["add", "set", "--function", "no_such_module:f"], "cannot be imported"),
        (["add", "set", "gone.parquet"], "no such file"),
        (["remove", "set"], "either --where or --keys"),
        (["remove", "set", "--where", "__import__('os')"], "is not allowed"),
        (["ls", "set", "--columns", "beauty"], "no column 'beauty'"),
        (["ls", "set", "--version", "2"], "Version 2 .* does not exist"),
        (["history", "nowhere"], "not a wdsgen set"),
        (["dupes", "set", "--sheet", "a.png"], "no pictures to draw"),
    ],
)
def test_a_mistake_is_one_message(run, arguments, message, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    make("set")
    result = run(*arguments)
    assert (result.status, result.out) == (1, "") and re.search(message, result.err)


def test_ls_lists_the_index_and_keeps_text_as_text(run):
    write(
        "set",
        [
            {"caption.txt": "a\tb\n\x1b[31m[red]", "json": {"hpsv2": 0.5, "likes": 3}},
            {"caption.txt": "c", "json": {}},
        ],
    )
    write("set", [{"caption.txt": "d"}], split="val")
    assert run("ls", "set", "--json").json == [
        {
            "key": "000000000",
            "split": "train",
            "origin": "sample 0",
            "hpsv2": 0.5,
            "caption": "a\tb\n\x1b[31m[red]",
        },
        {"key": "000000001", "split": "train", "origin": "sample 1", "hpsv2": None, "caption": "c"},
        {"key": "000000000", "split": "val", "origin": "sample 0", "hpsv2": None, "caption": "d"},
    ]
    listed = run("ls", "set", "--split", "train", "--where", "likes > 1", "--columns", "likes,caption").out
    assert listed == "key\tsplit\tlikes\tcaption\n000000000\ttrain\t3\ta\\tb\\n\\x1b[31m[red]\n"
    assert run("ls", "set", "--keys").out.split() == ["train:000000000", "000000001", "val:000000000"]
    assert run("ls", "set", "--where", "caption == 'z'", "--json").json == []


def photo(seed, size=(192, 128)):
    cells = np.random.default_rng(seed).integers(0, 256, (6, 9, 3), np.uint8)
    return Image.fromarray(cells).resize((192, 128), Image.Resampling.BICUBIC).resize(size)


def jpeg(image, quality=95):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def test_dupes_finds_copies_within_and_across_splits_and_remove_takes_its_keys(run):
    flat = [Image.new("RGB", (64, 64), colour) for colour in ("red", "blue", "white")]
    train = [
        *map(jpeg, map(photo, range(30))),
        *map(jpeg, flat),
        jpeg(photo(1)),
        jpeg(photo(2, (96, 64)), 40),
    ]
    write("set", [{"jpg": data} for data in train])
    write("set", [{"jpg": jpeg(photo(0, (384, 256)), 30)}, {"jpg": jpeg(photo(99))}], split="val")
    found = run("dupes", "set", "--keys", "keys.txt", "--sheet", "sheet.png", "--json").json
    groups = [
        [(one["split"], int(one["key"]), one["match"]) for one in group["samples"]]
        for group in found["groups"]
    ]
    assert groups == [
        [("val", 0, "keep"), ("train", 0, "near")],
        [("train", 1, "keep"), ("train", 33, "exact")],
        [("train", 2, "keep"), ("train", 34, "near")],
    ]
    assert found["also_in_train"] == {"val": 1} and Image.open("sheet.png").height > 500
    assert "1 of the 2 samples of val are also in train" in run("dupes", "set").out
    assert run("remove", "set", "--keys", "keys.txt", "--json").json["samples"] == {"train": 32, "val": 2}
    assert "0 duplicates among 34 samples" in run("dupes", "set").out


def test_dupes_tells_real_photographs_from_their_copies(run, shared_data):
    pictures = [
        Image.open(path).convert("RGB") for path in sorted((shared_data / "coco_captions/images").iterdir())
    ]
    write("set", [{"jpg": jpeg(one)} for one in pictures])
    write(
        "set",
        [{"jpg": jpeg(one.resize((one.width // 3, one.height // 3)), 40)} for one in pictures],
        split="val",
    )
    groups = [
        [one["key"] for one in group["samples"]] for group in run("dupes", "set", "--json").json["groups"]
    ]
    assert sorted(groups) == [[f"{i:09d}"] * 2 for i in range(len(pictures))]


def test_without_pictures_dupes_compares_latents_and_says_so(run):
    write("set", [*numbered(3), *numbered(1, 1)])
    assert (
        "1 duplicate among 4 samples: 1 exact" in (out := run("dupes", "set").out) and "equal latents" in out
    )
