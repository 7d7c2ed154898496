"""What the first release wrote, every later one must open whole and resume in the same order.

A mixture is the exception: its old order starved buckets, so it resumes at its step in the current order.

`first_release/` is frozen. If a test here fails, the change needs a migration: never write those files anew.
"""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import wdsgen
from tests.loader.sets import write_set
from wdsgen import Loader, Mixture, bucket_batch, cfg_dropout, decode, group_by_prompt, k_repeat

FROZEN = Path(__file__).parent / "first_release"
PLAIN, STACKED = FROZEN / "plain", FROZEN / "stacked"


def in_blocks(folder, side, count):
    """Blocks need a set that is too large to keep."""
    return write_set(folder, [count], side=side, shard_size="2MB")


LOADERS = {
    "buckets": lambda _: (PLAIN, bucket_batch(2), decode(size=4), cfg_dropout(0.5)),
    "mixture": lambda _: (
        Mixture([PLAIN, PLAIN], weights=[3, 1], samples=18),
        bucket_batch(2),
        decode(size=4),
    ),
    "groups": lambda _: (STACKED, group_by_prompt(1), decode()),
    "rows": lambda _: (STACKED, bucket_batch(2, tail="short"), decode()),
    "repeats": lambda _: (STACKED, k_repeat(2, 2), decode()),
    "small blocks": lambda folder: (in_blocks(folder, 64, 300), bucket_batch(2), decode()),
    "large blocks": lambda folder: (in_blocks(folder, 192, 70), bucket_batch(2), decode()),
}


def loader_of(name, folder):
    return Loader(*LOADERS[name](folder), seed=7, rank=1, world_size=2)


def described(batch):
    """A word for each sample: its key, with * if it is dropped and ~ if it is padding."""
    dropped = batch.get("dropped", torch.zeros_like(batch["valid"]))
    marks = zip(batch["__key__"], dropped.tolist(), batch["valid"].tolist(), strict=True)
    return " ".join((key.lstrip("0") or "0") + "*" * drop + "~" * (not valid) for key, drop, valid in marks)


@pytest.mark.parametrize("name", [name for name in LOADERS if name != "mixture"])
def test_a_saved_state_resumes_in_the_same_order(name, tmp_path):
    saved = json.loads((FROZEN / "states.json").read_text())[name]
    loader = loader_of(name, tmp_path)
    if "blocks" in name:
        loader.seek(saved["state"]["epoch"], saved["state"]["step"])
    else:
        loader.load_state_dict(saved["state"])
    assert ", ".join(map(described, loader)) == saved["rest"]


def mixture_state():
    return json.loads((FROZEN / "states.json").read_text())["mixture"]["state"]


def test_a_mixture_resumes_at_its_epoch_and_step_in_the_current_order():
    resumed, fresh = loader_of("mixture", None), loader_of("mixture", None)
    with pytest.warns(wdsgen.WdsgenWarning, match="epoch 2, step 1 in the current order"):
        resumed.load_state_dict(mixture_state())
    fresh.set_epoch(2)
    assert resumed.state_dict() == fresh.state_dict() | {"step": 1, "total_steps": 2 * len(fresh) + 1}
    assert list(map(described, resumed)) == list(map(described, fresh))[1:]


def test_a_mixtures_step_beyond_the_current_epoch_goes_on_with_the_next():
    loader = loader_of("mixture", None)
    loader.load_state_dict(mixture_state() | {"step": len(loader) + 1})
    assert (loader.epoch, loader.step) == (3, 0)


@pytest.mark.parametrize(("name", "value"), [("seed", 8), ("data", "0"), ("global_batch_size", 8)])
def test_a_mixtures_state_with_other_settings_is_refused(name, value):
    with pytest.raises(wdsgen.WdsgenError, match=f"its {name} is"):
        loader_of("mixture", None).load_state_dict(mixture_state() | {name: value})


def test_a_mixtures_state_resumes_though_its_epochs_lacked_a_bucket():
    loader = Loader(Mixture([PLAIN, PLAIN], samples=2), bucket_batch({2: 1, (3, 2): 2}), decode(size=4))
    state = loader.state_dict()
    assert state["global_batch_size"] == "1 2"
    loader.load_state_dict(state | {"plan_version": 1, "global_batch_size": 1, "epoch": 3})
    assert loader.state_dict() == state | {"epoch": 3}


def test_the_plain_set_opens_whole():
    assert not wdsgen.verify(PLAIN).problems
    train, val = wdsgen.Dataset(PLAIN), wdsgen.Dataset(PLAIN, "val")
    assert (len(train), len(val), train.classes, train.latent_scale) == (14, 2, ["a", "b", "c"], 0.5)
    assert (train.null["text"].tolist(), int(train.null["cls"])) == ([[9, 9]], 3)
    for i, sample in enumerate([*train, *val]):
        assert torch.equal(sample["latents"], torch.full((1, 2, 2 + i % 2), i, dtype=torch.bfloat16))
        assert np.array_equal(sample["text"], np.full((1 + i % 3, 2), -i))
        assert np.array_equal(sample["image"], np.full((3, 4, 6), 10 * i))
        assert (sample["caption"], sample["cls"], sample["meta"]) == (f"café {i}", i % 3, {"n": [i]})


def test_the_stacked_set_opens_whole():
    assert not wdsgen.verify(STACKED).problems
    dataset = wdsgen.Dataset(STACKED)
    assert (len(dataset), dataset.stats["hpsv2"]["mean"]) == (15, 7)
    for i, sample in enumerate(dataset):
        assert np.array_equal(sample["latents"], np.full((1, 2, 2), i))
        assert np.array_equal(sample["text"], np.full((2, 2), i // 3))
        assert (sample["group"], sample["meta"]) == (i // 3, {"hpsv2": i})
