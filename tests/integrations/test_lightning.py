import gc
from itertools import count

import lightning
import pytest

from tests.integrations.runs import STEPS, lightning_fit, plain_run, seen
from tests.loader.sets import load
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore")


def fit(loader, *arguments, **options):
    found = []
    lightning_fit(loader, found.append, *arguments, **options)
    return found


@pytest.mark.parametrize(
    ("options", "saving", "steps"),
    [
        ({"max_steps": 16}, None, [1, 6, 7, 8, 14, 15]),
        ({"max_steps": 16, "val_check_interval": 3}, {}, [3, 9, 15]),
        ({"max_epochs": 4, "limit_train_batches": 4}, None, [3, 4, 7, 9]),
        ({"max_epochs": 4, "limit_train_batches": 4}, {}, [4, 8, 12]),
    ],
    ids=["steps", "saved after validation", "short epochs", "saved after short epochs"],
)
def test_an_endless_loader_gives_each_batch_once_and_resumes_exactly(
    folder, tmp_path, options, saving, steps
):
    def run(*arguments):
        val = load(folder, 16, threads=0) if "val_check_interval" in options else None
        return fit(load(folder, 4).repeat(), *arguments, val=val, **options)

    expected = plain_run(folder, 4, 3)[:16]
    assert run(tmp_path, None, saving) == expected
    for step in steps:
        assert run(None, tmp_path / f"step={step}.ckpt") == expected[step:]


def test_the_batch_that_lightning_fetched_ahead_goes_to_the_next_pass(folder):
    loader = load(folder, 4).repeat()
    found = fit(loader, max_steps=STEPS)
    assert (loader.epoch, loader.step, loader.state_dict()["step"]) == (1, 0, 0)
    assert found + fit(loader, max_steps=STEPS) == plain_run(folder, 4, 2)


def test_a_run_that_ended_can_be_made_longer(folder, tmp_path):
    found = fit(load(folder, 4).repeat(), tmp_path, None, {}, max_steps=9)
    found += fit(load(folder, 4).repeat(), None, tmp_path / "step=9.ckpt", max_steps=2 * STEPS)
    assert found == plain_run(folder, 4, 2)


def test_the_dataloader_for_accelerate_is_refused(folder):
    with pytest.raises(WdsgenError, match="Give Lightning the Loader itself"):
        fit(load(folder, 4).as_dataloader(), max_steps=2)


class Wrapper:
    """Tells Lightning nothing of the Loader but its state."""

    def __init__(self, loader):
        self.loader, self.state_dict, self.load_state_dict = loader, loader.state_dict, loader.load_state_dict

    def __iter__(self):
        yield from self.loader


@pytest.mark.parametrize(
    ("options", "saving"),
    [({"max_steps": 8}, None), ({"max_epochs": 2, "limit_train_batches": 4}, {})],
    ids=["steps", "saved after short epochs"],
)
def test_an_endless_loader_in_a_wrapper_resumes_exactly(folder, tmp_path, options, saving):
    def run(*arguments):
        return fit(Wrapper(load(folder, 4).repeat()), *arguments, **options)

    expected = plain_run(folder, 4, 2)[:8]
    assert run(tmp_path, None, saving) == expected
    assert run(None, tmp_path / "step=4.ckpt") == expected[4:]


def test_a_loader_combined_with_an_iterable_of_no_length_resumes_exactly(folder, tmp_path, monkeypatch):
    expected = plain_run(folder, 4, 2)[: STEPS + 3]
    monkeypatch.setattr("tests.integrations.runs.seen", lambda batches: seen(batches[0]))

    def run(*arguments):
        return fit([load(folder, 4), count()], *arguments, max_steps=STEPS + 3)

    assert run(tmp_path) == expected
    assert run(None, tmp_path / "step=3.ckpt") == expected[3:]


def test_a_trainer_that_gc_freeze_hides_is_refused_only_where_a_resume_needs_it(folder, monkeypatch):
    monkeypatch.setattr(lightning.LightningModule, "setup", lambda self, stage: gc.freeze())
    try:
        assert fit(load(folder, 4), max_steps=2) == plain_run(folder, 4, 1)[:2]
        with pytest.raises(WdsgenError, match="before you make the Trainer"):
            fit(load(folder, 4).repeat(), max_steps=2)
    finally:
        gc.unfreeze()


def test_a_resume_is_exact_after_gc_freeze_at_the_start_of_training(folder, tmp_path, monkeypatch):
    options = {"max_epochs": 2, "limit_train_batches": 4}
    whole = fit(load(folder, 4).repeat(), tmp_path, None, {}, **options)
    monkeypatch.setattr(lightning.LightningModule, "on_train_start", lambda self: gc.freeze())
    try:
        assert fit(load(folder, 4).repeat(), None, tmp_path / "step=4.ckpt", **options) == whole[4:]
    finally:
        gc.unfreeze()
