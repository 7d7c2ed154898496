"""What wdsgen 0.3 wrote, every later release must open whole and resume in the same order.

`format_3/` is frozen. If a test here fails, the change needs a migration: never write those files anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import wdsgen
from tests.sets import write
from tests.test_first_release import described, in_blocks
from tests.videos import numbers_in, time_in_sweep
from wdsgen import Dataset, Loader, Mixture, bucket_batch, cfg_dropout, decode, pack_batch

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

FROZEN = Path(__file__).parent / "format_3"
SETS = CHANGED, ENCODED, SPANS, PIXELS, INDEXED = [
    FROZEN / name for name in ("changed", "encoded", "spans", "pixels", "indexed")
]
"""The versions of `changed`: 1 writes samples 0 to 11, 2 appends 12 to 17, and 3 adds a score by a function.
4 gives sample 5 a caption and a score and 2 three repeats, and moves 7 to val. 5 removes 3, 6 erases 13,
7 removes 0, and 8 reverts to 6.

Those of `encoded`: 1 encodes a folder of four pictures, 2 edits the caption of 1.png, 3 updates, and 4 edits
the caption of 2.png.
"""
KEPT = [i for i in range(18) if i not in (3, 7, 13)]


def in_class_order(folder):
    samples = ({"latents.npy": np.zeros((1, 16, 16), np.float32), "cls": i // 600} for i in range(4800))
    return write(folder, samples)


def of_changed(size=2, **selecting):
    return Dataset(CHANGED, **selecting), bucket_batch(size), decode(), cfg_dropout(0.5, keys=["cls"])


LOADERS = {
    "buckets": lambda _: of_changed(),
    "saved before a removal and an erasure": lambda _: of_changed(1),
    "a selection saved before them": lambda _: of_changed(1, where="cls > 0"),
    "a named version": lambda _: of_changed(version=2),
    "after two changes of the batch size": lambda _: of_changed(1),
    "saved at another batch size": lambda _: of_changed(1),
    "a schedule of weights": lambda _: (
        Mixture([CHANGED, Dataset(CHANGED, where="cls == 0")], weights={0: [1, 1], 15: [1, 3]}, samples=12),
        bucket_batch(1),
        decode(),
    ),
    "packs": lambda _: (CHANGED, pack_batch(12, patch=1), decode()),
    "corrected captions": lambda _: (Dataset(ENCODED, version=3), bucket_batch(1), decode(flip=True)),
    "spans": lambda _: (SPANS, bucket_batch(1), decode(size=16, frames=3, clip="random")),
    "pixels": lambda _: (PIXELS, bucket_batch(1), decode(size=8, crop="random", flip=True)),
    "blocks": lambda folder: (in_blocks(folder, 64, 300), bucket_batch(8), decode()),
    "class order": lambda folder: (in_class_order(folder), bucket_batch(8), decode()),
}


def loader_of(name, folder):
    return Loader(*LOADERS[name](folder), seed=7, rank=1, world_size=2)


def with_draws(name, batch):
    """Its samples, and what was drawn for its first."""
    if name == "spans":
        return f"{described(batch)} {numbers_in(batch['video'][0])}"
    if name == "pixels":
        return f"{described(batch)} {batch['image'][0, 0, 0, :2].tolist()}"
    if name == "corrected captions":
        return f"{batch['caption'][0]} {int(batch['latents'][0, 0, 0, 0] > 0)}"
    return described(batch)


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_state_resumes_in_the_same_order(name, tmp_path):
    saved = json.loads((FROZEN / "states.json").read_text())[name]
    loader = loader_of(name, tmp_path)
    if name in ("blocks", "class order"):  # their sets are written anew, maybe with other bytes
        saved["state"]["data"] = loader.state_dict()["data"]
    loader.load_state_dict(saved["state"])
    assert ", ".join(with_draws(name, batch) for batch in loader) == saved["rest"]


@pytest.mark.parametrize("folder", SETS, ids=lambda folder: folder.name)
def test_each_set_is_sound(folder):
    assert not wdsgen.verify(folder).problems


@pytest.mark.parametrize("version", range(1, 9))
def test_every_version_of_the_changed_set_opens_whole(version):
    gone = {13: 1, 7: 4, 3: 5}
    numbers = [
        i for i in range(12 if version == 1 else 18) if version < gone.get(i, 9) and (i, version) != (0, 7)
    ]
    dataset = Dataset(CHANGED, version=version)
    assert (dataset.classes, dataset.latent_scale, dataset.pending) == (["a", "b", "c"], 0.5, {})
    for i, sample in zip(numbers, dataset, strict=True):
        caption = "by hand" if i == 5 and version > 3 else f"café {i}"
        assert torch.equal(sample["latents"], torch.full((1, 2, 2 + i % 2), i, dtype=torch.bfloat16))
        assert (sample["__key__"], sample["caption"], sample["cls"], sample["meta"]["n"]) == (
            str(i),
            caption,
            i % 3,
            [i],
        )
    if version > 3:
        rows = wdsgen.ls(CHANGED, version=version, columns=["half", "repeats"])
        expected = [(str(i), "train", -1 if i == 5 else i / 2, 3 if i == 2 else None) for i in numbers]
        assert [tuple(row.values()) for row in rows] == [*expected, ("7", "val", 3.5, None)]


def test_the_changed_set_can_be_changed_further(tmp_path):
    folder = shutil.copytree(CHANGED, tmp_path / "set")
    wdsgen.remove(folder, keys=["1"], erase=True)
    wdsgen.compact(folder, prune=True, workers=1)
    found = {row["key"]: row["half"] for row in wdsgen.ls(folder, split="train")}
    assert found == {str(i): -1 if i == 5 else i / 2 for i in KEPT if i != 1}


def test_the_encoded_set_opens_whole_and_knows_what_is_pending():
    """Each picture is white on its left, and a text's values in 8 bits are its caption's length."""
    pending = [Dataset(ENCODED, version=version).pending.get("text", 0) for version in range(1, 5)]
    assert pending == [0, 1, 0, 1]
    loader, seen = Loader(Dataset(ENCODED, version=3), bucket_batch(1), decode(flip=True)), set()
    for batch in (batch for _ in range(12) for batch in loader):
        [caption], row = batch["caption"], tuple(batch["latents"][0, 0, 0].round().tolist())
        assert batch["text"].unique().tolist() == [len(caption)]
        seen.add((caption, row))
    assert seen == {
        (caption, row) for caption in ("a 0", "corrected", "a 2", "a 3") for row in [(1, -1), (-1, 1)]
    }
    with pytest.raises(wdsgen.WdsgenError, match="pending"):
        next(iter(Loader(ENCODED, bucket_batch(1), decode())))


def test_the_spans_open_whole_with_their_sound():
    """Span i is the half second from i/2 on, of one film at 16 frames a second."""
    batches = list(
        Loader(SPANS, bucket_batch(1), decode(size=16, frames=8, fps=16, audio=8000), shuffle=False)
    )
    assert [batch["caption"] for batch in batches] == [[f"span {i}"] for i in range(6)]
    for i, batch in enumerate(batches):
        assert numbers_in(batch["video"][0]) == list(range(8 * i, 8 * i + 8))
        assert time_in_sweep(batch["audio"][0, 0].numpy(), 8000) == pytest.approx(i / 2, abs=0.01)


def test_the_pixels_open_whole():
    """Picture i is 24×8, with 10 times its column in red and i in green."""
    for i, sample in zip(
        range(6), sorted(Dataset(PIXELS), key=lambda sample: sample["caption"]), strict=True
    ):
        assert sample["caption"] == f"pixels {i}"
        assert np.array_equal(sample["image"][0], np.tile(10 * np.arange(24), (8, 1)))
        assert sample["image"][1].unique().tolist() == [i]


def test_the_index_finds_its_tars_beside_it_after_a_move(tmp_path):
    for name in ("indexed", "tars"):
        shutil.copytree(FROZEN / name, tmp_path / name)
    found = [
        (sample["__key__"], sample["caption"], sample["latents"].tolist())
        for sample in Dataset(tmp_path / "indexed")
    ]
    assert found == [(f"s{i}", f"tar {i}", [[[i, i]]]) for i in range(4) if i != 1]
