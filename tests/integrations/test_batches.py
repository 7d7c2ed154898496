"""Packs, mixtures, video and `map_batch` in each framework."""

from functools import partial

import accelerate
import pytest
import torch

import wdsgen
from tests.integrations.runs import hugging_face, lightning_fit
from tests.loader.sets import write_set
from tests.videos import numbered_video

pytestmark = pytest.mark.filterwarnings("ignore")


def with_draws(batch, rng):
    """The model and the reports see one draw for each sample, in place of the latents."""
    draws = torch.tensor(rng.integers(1 << 20, size=len(batch["valid"])), dtype=torch.float32)
    return batch | {"latents": draws.view(-1, 1, 1, 1), "cls": draws.long()}


@pytest.fixture(scope="module", params=["packs of a mixture", "video"])
def make(request, tmp_path_factory):
    folder, last = tmp_path_factory.mktemp("sets"), wdsgen.map_batch(with_draws)
    if request.param == "video":
        for number in range(5):
            (folder / f"{number}.mp4").write_bytes(numbered_video(5 + 2 * number))
        wdsgen.convert(folder, data := tmp_path_factory.mktemp("clips"), workers=1)
        return partial(
            wdsgen.Loader, data, wdsgen.bucket_batch(2), wdsgen.decode(size=16, frames=[5, 9]), last
        )
    sets = [write_set(folder / "a", [5, 0, 3, 0, 1]), write_set(folder / "b", [3, 0, 2])]
    mixture = wdsgen.Mixture(sets, weights=[2, 1], samples=7)
    return partial(wdsgen.Loader, mixture, wdsgen.pack_batch(5), wdsgen.decode(), last)


@pytest.fixture(scope="module")
def epochs(make):
    loader = make(threads=0)
    return [list(loader) for _ in range(2)]


def draws(*batches):
    return [draw for batch in batches for draw in batch["cls"][batch["valid"]].tolist()]


def test_accelerate_skips_into_the_second_epoch_and_gathers_each_sample_once(make, epochs):
    accelerator = accelerate.Accelerator(cpu=True)
    dataloader = accelerator.prepare(make().as_dataloader())
    assert (len(dataloader), len(dataloader.dataset)) == (len(epochs[0]), len(draws(*epochs[0])))
    dataloader.set_epoch(1)
    found = [
        accelerator.gather_for_metrics(one["cls"]) for one in accelerate.skip_first_batches(dataloader, 1)
    ]
    assert torch.cat(found).tolist() == draws(*epochs[1][1:])


def test_the_trainer_resumes_in_the_second_epoch_and_predicts_each_sample_once(make, epochs, tmp_path):
    saved, found = len(epochs[0]) + 1, []
    options = {"num_train_epochs": 2, "save_strategy": "steps", "save_steps": saved}
    hugging_face(tmp_path, train_dataset=make(), **options).train()
    trainer = hugging_face(tmp_path, found.append, train_dataset=make(), **options)
    trainer.train(resume_from_checkpoint=str(tmp_path / f"checkpoint-{saved}"))
    assert [line[2] for line in found] == list(map(draws, epochs[1][1:]))
    assert trainer.predict(make()).label_ids.tolist() == draws(*epochs[0])


def test_lightning_resumes_in_the_second_epoch(make, epochs, tmp_path):
    saved, found = len(epochs[0]) + 1, []
    lightning_fit(make().repeat(), found.append, tmp_path, saving={}, max_steps=saved)
    checkpoint = tmp_path / f"step={saved}.ckpt"
    lightning_fit(make().repeat(), found.append, None, checkpoint, max_steps=2 * len(epochs[0]))
    assert [line[2] for line in found] == list(map(draws, epochs[0] + epochs[1]))
