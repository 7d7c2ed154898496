"""The contract of NeMo Automodel's dataloader configs. tools/trainers/nemo.py runs the real recipe."""

import sys
from collections import Counter
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

import wdsgen
from tests.integrations.encoded_sets import PICTURES, encoded


class StatefulDataLoader(torch.utils.data.DataLoader):
    """Stands in for torchdata's class, which only NeMo needs."""


@pytest.fixture(scope="module")
def build():
    with pytest.MonkeyPatch.context() as patch:
        stand_in = SimpleNamespace(StatefulDataLoader=StatefulDataLoader)
        patch.setitem(sys.modules, "torchdata.stateful_dataloader", stand_in)
        config = import_module("wdsgen.integrations.nemo").NemoLoaderConfig

    def built(url, batch_size=4, rank=0, ranks=1, **fields):
        return config(url, **fields).build(dp_rank=rank, dp_world_size=ranks, batch_size=batch_size)

    return built


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("flux"), "flux", text_length=8)


def steps(built, first_epoch=0):
    """As NeMo's loop: each batch's keys, with the epoch and the state that a checkpoint would then hold."""
    for epoch in range(first_epoch, 2):
        built.sampler.set_epoch(epoch)
        for batch in built.dataloader:
            yield batch["__key__"], epoch, built.dataloader.state_dict()
        yield None, epoch, built.dataloader.state_dict()  # it reads to the end before a short last step


def test_batches_have_nemos_keys_and_normalised_latents(build, flux):
    dataloader, stored, seen = build(flux).dataloader, wdsgen.Dataset(flux), Counter()
    assert isinstance(dataloader, StatefulDataLoader) and len(dataloader) == 5
    for batch in dataloader:
        assert batch["data_type"] == "image"
        seen.update(batch["__key__"])
        for row, sample in enumerate(stored[key] for key in batch["__key__"]):
            expected = (sample["latents"] - 0.1159) * 0.3611
            torch.testing.assert_close(batch["image_latents"][row], expected, atol=1e-4, rtol=0)
            assert torch.equal(batch["text_embeddings"][row], sample["text"])
            assert torch.equal(batch["pooled_prompt_embeds"][row], sample["pooled"])
    assert list(seen.values()) == [2] * PICTURES


def test_wan_gets_video_latents(build, tmp_path):
    batch = next(iter(build(encoded(tmp_path, "wan", text_length=8, frames=1)).dataloader))
    assert batch["data_type"] == "video" and batch["video_latents"].ndim == 5


def test_a_resume_from_any_step_goes_on_with_the_next_batch(build, flux):
    unbroken = list(steps(build(flux)))
    for done, (_, epoch, state) in enumerate(unbroken, 1):
        resumed = build(flux)
        resumed.dataloader.load_state_dict(state)
        rest = [keys for keys, _, _ in steps(resumed, epoch) if keys]
        assert rest == [keys for keys, _, _ in unbroken[done:] if keys]


@pytest.mark.parametrize(("ranks", "batch_size", "samples"), [(2, 2, 18), (3, 1, 15)])
def test_no_rank_gets_padding(build, flux, ranks, batch_size, samples):
    batches = [list(build(flux, batch_size, rank, ranks).dataloader) for rank in range(ranks)]
    valid = torch.cat([batch["valid"] for one in batches for batch in one])
    assert len(set(map(len, batches))) == 1 and valid.all() and len(valid) == samples


def test_a_bucket_is_not_lost_in_silence(build, flux):
    with pytest.raises(wdsgen.WdsgenError, match="tail: short"):
        build(flux, 1, ranks=9)
    assert len(build(flux, 1, ranks=9, tail="short").dataloader) == 3


@pytest.mark.parametrize(("family", "cure"), [("sdxl", "encoded for SDXL"), ("flux", "ignore_masks")])
def test_other_families_and_masks_are_refused(build, tmp_path, family, cure):
    with pytest.raises(wdsgen.WdsgenError, match=cure):
        build(encoded(tmp_path, family, masks=True))
