"""What wdsgen 0.2 wrote, every later release must open whole and resume in the same order.

`format_2/` is frozen. If a test here fails, the change needs a migration: never write those files anew.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import wdsgen
from tests.test_first_release import described, in_blocks
from tests.videos import numbers_in
from wdsgen import Dataset, Loader, Mixture, bucket_batch, cfg_dropout, decode, group_by_prompt, pack_batch

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

FROZEN = Path(__file__).parent / "format_2"
CHANGED, EDITS, CLIPS, VARIANTS = (FROZEN / name for name in ("changed", "edits", "clips", "variants"))
KEPT = [i for i in range(18) if i not in (3, 13)]
"""The versions of `changed` write 12 samples, append 6, add a score and a tensor, and remove two."""

LOADERS = {
    "buckets": lambda _: (CHANGED, bucket_batch(2), decode(), cfg_dropout(0.5)),
    "an earlier version": lambda _: (
        Dataset(CHANGED, version=2),
        bucket_batch(2),
        decode(),
        cfg_dropout(0.5, keys=["text"]),
    ),
    "a selection": lambda _: (Dataset(CHANGED, where=lambda s: s.score > 2), bucket_batch(1), decode()),
    "mixture": lambda _: (Mixture([CHANGED, CHANGED], weights=[3, 1], samples=12), bucket_batch(1), decode()),
    "packs": lambda _: (CHANGED, pack_batch(12, patch=1), decode()),
    "groups": lambda _: (EDITS, group_by_prompt(1), decode(size=4), cfg_dropout(0.5, per="group")),
    "references": lambda _: (EDITS, bucket_batch(1), decode(size=4)),
    "clips": lambda _: (CLIPS, bucket_batch(1), decode(size=16, frames=[1, 3, 5], clip="random")),
    "variants": lambda _: (VARIANTS, bucket_batch(1), decode(flip=True), wdsgen.pick_caption()),
    "blocks": lambda folder: (
        Mixture([large := in_blocks(folder, 64, 300), large], repeats=[1, 0.2]),
        bucket_batch(2),
        decode(),
    ),
}


def loader_of(name, folder):
    return Loader(*LOADERS[name](folder), seed=7, rank=1, world_size=2)


def with_draws(name, batch):
    """Its samples, and what was drawn for its first."""
    if name == "clips":
        return f"{described(batch)} {numbers_in(batch['video'][0])}"
    if name == "variants":
        return f"{described(batch)} {batch['caption'][0]} {int(batch['latents'][0, 0, 0, 0] > 0)}"
    return described(batch)


@pytest.mark.parametrize("name", LOADERS)
def test_a_saved_state_resumes_in_the_same_order(name, tmp_path):
    saved = json.loads((FROZEN / "states.json").read_text())[name]
    loader = loader_of(name, tmp_path)
    if name == "blocks":
        loader.seek(saved["state"]["epoch"], saved["state"]["step"])
    else:
        loader.load_state_dict(saved["state"])
    assert ", ".join(with_draws(name, batch) for batch in loader) == saved["rest"]


@pytest.mark.parametrize("folder", [CHANGED, EDITS, CLIPS, VARIANTS], ids=lambda folder: folder.name)
def test_each_set_is_sound(folder):
    assert not wdsgen.verify(folder).problems


@pytest.mark.parametrize(("version", "numbers"), [(1, range(12)), (2, range(18)), (3, range(18)), (4, KEPT)])
def test_every_version_of_the_changed_set_opens_whole(version, numbers):
    dataset = Dataset(CHANGED, version=version)
    assert (dataset.classes, dataset.latent_scale) == (["a", "b", "c"], 0.5)
    assert dataset.null["text"].tolist() == [[9, 9]]
    for i, sample in zip(numbers, dataset, strict=True):
        assert torch.equal(sample["latents"], torch.full((1, 2, 2 + i % 2), i, dtype=torch.bfloat16))
        assert np.array_equal(sample["text"], np.full((1 + i % 3, 2), -i))
        assert (sample["__key__"], sample["caption"], sample["cls"]) == (str(i), f"café {i}", i % 3)
        assert sample["meta"]["n"] == [i]
        assert ("depth" in sample) == (version > 2)
        assert version < 3 or sample["depth"].tolist() == [i, 2 * i]


def test_the_changed_set_can_be_changed_further(tmp_path):
    folder = shutil.copytree(CHANGED, tmp_path / "set")
    wdsgen.compact(folder, where="score < 8", prune=True, workers=1)
    found = {int(sample["__key__"]): sample["depth"].tolist() for sample in Dataset(folder)}
    assert found == {i: [i, 2 * i] for i in KEPT if i / 2 < 8}


def test_the_edits_open_whole():
    dataset = Dataset(EDITS)
    assert len(dataset) == 8
    for i, sample in enumerate(dataset):
        assert np.array_equal(sample["image"], np.full((3, 4, 6), 10 * i))
        assert np.array_equal(sample["source"], np.full((3, 4, 6), 10 * i + 1))
        assert np.array_equal(sample["style"], np.full((3, 8, 8), 10 * i + 2))
        assert ("style_2" in sample, sample["group"]) == (i >= 4, i // 2)


def test_the_clips_open_whole():
    loader = Loader(CLIPS, bucket_batch(1), decode(size=16, frames=[1, 3, 5]))
    found = {batch["caption"][0]: numbers_in(batch["video"][0]) for batch in loader}
    lengths = [1, 3, 5, 5, 5, 5]
    assert found == {f"clip {i}": list(range(100 * i, 100 * i + count)) for i, count in enumerate(lengths)}


def test_the_variants_open_whole():
    """Each picture is white on its left, and a text's values are its caption's length."""
    loader, seen = Loader(VARIANTS, bucket_batch(1), decode(flip=True), wdsgen.pick_caption()), set()
    for batch in (batch for _ in range(30) for batch in loader):
        [caption], row = batch["caption"], tuple(batch["latents"][0, 0, 0].round().tolist())
        assert batch["text"].unique().tolist() == [len(caption)]
        seen.add((caption, row))
    captions = [caption for i in range(4) for caption in (f"a {i}", f"another {i}")]
    assert seen == {(caption, row) for caption in captions for row in [(1, -1), (-1, 1)]}
