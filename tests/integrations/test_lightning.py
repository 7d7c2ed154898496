import pytest

from tests.integrations.runs import STEPS, lightning_fit, plain_run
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
