import shutil
from itertools import islice

import numpy as np
import pytest
import torch

import wdsgen
from tests.integrations.runs import SAMPLES, STEPS, hugging_face, plain_run, seen
from tests.loader.sets import load
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that is smaller")
SAVING = {"save_strategy": "steps", "save_steps": 1}


def train(loader, output, step=None, **options):
    found = []
    trainer = hugging_face(output, found.append, train_dataset=loader, **options)
    trainer.train(resume_from_checkpoint=step and str(output / f"checkpoint-{step}"))
    return found, trainer.model.weight.item()


@pytest.mark.parametrize("endless", [False, True], ids=["epochs", "endless"])
def test_it_resumes_from_any_checkpoint_with_the_same_batches_and_weights(folder, tmp_path, endless):
    def loader():
        return load(folder, 4).repeat() if endless else load(folder, 4).as_dataloader()

    options = {"max_steps": 7} if endless else {"num_train_epochs": 2}
    options |= {"gradient_accumulation_steps": 2}
    whole, weight = train(loader(), tmp_path, **SAVING, **options)
    assert whole == plain_run(folder, 4, 2)
    for step, done in enumerate([2, 4, 6, 8, 10, 12] if endless else [2, 4, 6, 7, 9, 11, 13], 1):
        assert train(loader(), tmp_path, step, **options) == (whole[done:], weight)


def test_it_resumes_on_the_saved_version_and_refuses_another_order(folder, tmp_path):
    data = shutil.copytree(folder, tmp_path / "set")
    whole, _ = train(load(data, 4), tmp_path, num_train_epochs=1, **SAVING)
    with wdsgen.Writer(data, append=True) as writer:
        for number in range(9):
            writer.write({"latents.npy": np.full((1, 2, 2), 100 + number, np.float32), "cls": 0})
    assert train(load(data, 4), tmp_path, 3, num_train_epochs=1)[0] == whole[3:]
    with pytest.raises(WdsgenError, match=r"its seed is.*ignore_data_skip"):
        train(load(data, 4, seed=1), tmp_path, 3, num_train_epochs=1)
    afresh, _ = train(load(data, 4, seed=1), tmp_path, 3, max_steps=5, ignore_data_skip=True)
    assert afresh == plain_run(data, 4, 1, seed=1)[:2]


def test_evaluating_on_the_training_loader_does_not_disturb_the_training(folder, tmp_path):
    loader, orders = load(folder, 4), []

    def note(results):
        orders.append(results.label_ids.tolist())
        return {}

    options = {"eval_dataset": {"same": loader}, "eval_strategy": "steps", "eval_steps": 3}
    found, _ = train(loader, tmp_path, num_train_epochs=2, compute_metrics=note, **options)
    assert found == plain_run(folder, 4, 2)
    first = [number % 7 for *_, numbers in found[:STEPS] for number in numbers]
    assert len(orders) >= 4 and all(order == first for order in orders)


def test_it_predicts_each_sample_once_in_the_loaders_order(folder, tmp_path):
    loader = load(folder, 4, shuffle=False)
    order = [number for batch in islice(loader, STEPS) for number in seen(batch)[2]]
    results = hugging_face(tmp_path).predict(loader)
    assert results.predictions.tolist() == order and len(order) == SAMPLES
    assert results.metrics["test_loss"] == pytest.approx(np.mean(order))


def test_other_datasets_are_handled_as_ever(tmp_path):
    samples = [{"latents": torch.full((1, 1, 1), i / 1), "valid": True, "cls": 0} for i in range(11)]
    trainer = hugging_face(
        tmp_path, train_dataset=samples, eval_dataset=samples, learning_rate=0, max_steps=2
    )
    assert trainer.train().global_step == 2
    assert trainer.evaluate()["eval_loss"] == pytest.approx(5)


def test_what_it_could_not_do_right_is_refused(folder, tmp_path):
    with pytest.raises(WdsgenError, match="data_collator would never be called"):
        train(load(folder, 4), tmp_path, data_collator=lambda samples: samples)
    with pytest.raises(WdsgenError, match="never end"):
        hugging_face(tmp_path).evaluate(load(folder, 4).repeat())


@pytest.mark.parametrize("rank", [0, 3])
def test_padding_does_not_count_in_the_loss_of_a_model_that_takes_no_valid(folder, tmp_path, rank):
    def run(takes_valid):
        def plain(latents, cls=None):
            values = latents[:, 0, 0, 0] * model.weight
            return {"loss": values.mean(), "values": values}

        def masked(latents, valid, cls=None):
            values = latents[:, 0, 0, 0] * model.weight
            return {"loss": (values * valid).sum() / valid.sum().clamp(min=1), "values": values}

        loader = load(folder, 3, rank=rank, world_size=4)
        trainer = hugging_face(tmp_path, train_dataset=loader, num_train_epochs=1, max_grad_norm=0)
        model = trainer.model
        model.forward = masked if takes_valid else plain
        loss, results = trainer.train().training_loss, trainer.predict(loader)
        return [loss, model.weight.item(), results.metrics["test_loss"], *results.predictions]

    assert run(takes_valid=False) == pytest.approx(run(takes_valid=True))


@pytest.mark.parametrize("batch_size", [1, 8])
@pytest.mark.parametrize("wraps", [False, True], ids=["loader", "dataloader"])
def test_the_stock_trainer_names_the_line_to_change(folder, tmp_path, wraps, batch_size):
    dataset = load(folder, 4).as_dataloader() if wraps else load(folder, 4)
    trainer = hugging_face(
        tmp_path, stock=True, train_dataset=dataset, per_device_train_batch_size=batch_size
    )
    with pytest.raises(WdsgenError, match=r"from wdsgen\.integrations\.transformers import Trainer"):
        trainer.train()
