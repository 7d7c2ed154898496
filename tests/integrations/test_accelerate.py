import gc
import pickle
import subprocess
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import accelerate
import pytest
import torch
import webdataset as wds

from tests.integrations.runs import SAMPLES, STEPS, plain_run, seen
from tests.loader.sets import load
from wdsgen import WdsgenError, WdsgenWarning

pytestmark = pytest.mark.filterwarnings("error::wdsgen.WdsgenWarning", "ignore:A bucket that is smaller")


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(cpu=True)


@pytest.fixture(scope="module")
def expected(folder):
    return plain_run(folder, 4, 4)


def run(batches):
    return [seen(batch) for batch in batches]


def test_each_pass_is_a_whole_new_epoch_unless_one_is_set(folder, accelerator, expected):
    dataloader = accelerator.prepare(load(folder, 4).as_dataloader())
    assert isinstance(dataloader, torch.utils.data.DataLoader)
    assert (len(dataloader), len(dataloader.dataset), dataloader.total_batch_size) == (STEPS, SAMPLES, 4)
    assert run(dataloader) + run(islice(dataloader, 2)) == expected[: STEPS + 2]
    assert run(islice(dataloader, STEPS)) + run(dataloader) == expected[2 * STEPS :]
    for _ in range(2):
        dataloader.set_epoch(1)
        assert run(islice(dataloader, 3)) == expected[STEPS : STEPS + 3]
    assert not accelerator.gradient_state.in_dataloader


@pytest.mark.parametrize("loop", ["plain", "set_epoch", "saved epoch", "skip"])
def test_a_state_from_any_step_resumes_in_every_usual_loop(folder, accelerator, expected, loop):
    first = accelerator.prepare(load(folder, 4).as_dataloader())
    states = [first.state_dict() for _ in range(2) for _ in first]
    for done, state in enumerate(states, 1):
        dataloader, found = accelerator.prepare(load(folder, 4, threads=0).as_dataloader()), []
        dataloader.load_state_dict(state)
        start = (done - (loop == "saved epoch")) // STEPS
        for epoch in range(start, 3):
            if loop in ("set_epoch", "saved epoch"):
                dataloader.set_epoch(epoch)
            skips = loop == "skip" and epoch == start
            found += run(accelerator.skip_first_batches(dataloader, done % STEPS) if skips else dataloader)
        assert found == expected[done : 3 * STEPS]


def test_skipping_reads_neither_what_it_skips_nor_ahead(folder, accelerator, expected):
    read = []
    loader = load(folder, 4, wds.map(lambda batch: read.append(batch["__step__"]) or batch))
    dataloader = accelerator.prepare(loader.as_dataloader())
    rest = accelerate.skip_first_batches(dataloader, 4)
    rest.set_epoch(2)
    random_state = torch.get_rng_state()
    assert len(rest) == 3
    for step, batch in enumerate(rest, 4):
        assert seen(batch) == expected[2 * STEPS + step]
        assert read == list(range(4, step + 1)) and dataloader.state_dict()["step"] == step + 1
        assert accelerator.gradient_state.end_of_dataloader == (step == STEPS - 1)
        assert len(accelerator.gather_for_metrics(batch["cls"])) == batch["valid"].sum()
    assert torch.equal(torch.get_rng_state(), random_state)
    assert run(dataloader) == expected[3 * STEPS :]


def test_a_repeating_loader_skips_and_resumes_across_epochs(folder, accelerator, expected):
    twice = accelerator.prepare(load(folder, 4).repeat(2).as_dataloader())
    assert run(accelerate.skip_first_batches(twice, 9)) + run(twice) == expected[9:]
    endless = accelerator.prepare(load(folder, 4).repeat().as_dataloader())
    assert run(islice(accelerate.skip_first_batches(endless, 9), 7)) == expected[9:16]
    assert run(islice(pickle.loads(pickle.dumps(endless)), 7)) == run(islice(endless, 7)) == expected[16:23]


def test_prepare_puts_batches_on_the_accelerators_device_unless_told_not_to(folder, accelerator, monkeypatch):
    monkeypatch.setattr(accelerate.Accelerator, "device", torch.device("meta"))
    placed = accelerator.prepare(load(folder, 4).as_dataloader())
    left = accelerator.prepare(load(folder, 4).as_dataloader(), device_placement=[False])
    own = accelerator.prepare(load(folder, 4, device="cpu").as_dataloader())
    dataloaders = placed, accelerate.skip_first_batches(placed, 2), left, own
    assert [next(iter(one))["latents"].device.type for one in dataloaders] == ["meta", "meta", "cpu", "cpu"]


def test_padding_is_known_where_a_stage_has_dropped_valid(folder, accelerator):
    loader = load(folder, 4, wds.map(lambda batch: batch["latents"][:, 0, 0, 0]))
    gathered = [accelerator.gather_for_metrics(one) for one in accelerator.prepare(loader.as_dataloader())]
    assert sorted(torch.cat(gathered).tolist()) == list(range(SAMPLES))


def test_a_value_without_a_row_for_each_sample_keeps_its_padding_with_a_warning(folder, accelerator):
    for batch in accelerator.prepare(load(folder, 4).as_dataloader()):
        if not batch["valid"].all():
            with pytest.warns(WdsgenWarning, match="one row for each sample"):
                assert len(accelerator.gather_for_metrics(torch.zeros(9))) == 9


def test_evaluating_within_an_epoch_leaves_its_padding_and_other_dataloaders_alone(folder, accelerator):
    train, val = (accelerator.prepare(load(folder, size).as_dataloader()) for size in (4, 3))
    stock, counts = accelerator.prepare(torch.utils.data.DataLoader(range(8), batch_size=4)), []
    for batch in train:
        assert sum(len(accelerator.gather_for_metrics(one["cls"])) for one in val) == SAMPLES
        assert sum(len(accelerator.gather_for_metrics(one)) for one in stock) == 8
        next(iter(val))
        counts.append(len(accelerator.gather_for_metrics(batch["cls"])))
    assert sum(counts) == SAMPLES


def test_ranks_that_share_a_model_are_refused_different_batches(folder, accelerator, monkeypatch):
    monkeypatch.setattr(accelerate.Accelerator, "parallelism_config", SimpleNamespace(tp_size=2, cp_size=1))
    monkeypatch.setattr(accelerate.Accelerator, "num_processes", 4)
    accelerator.prepare_data_loader(load(folder, 1, rank=0, world_size=2).as_dataloader())
    with pytest.raises(WdsgenError, match="world_size=2"):
        accelerator.prepare_data_loader(load(folder, 1, rank=0, world_size=4).as_dataloader())


def test_a_loader_in_a_stock_dataloader_on_one_process_works_with_a_warning(folder, accelerator, expected):
    accelerator.dataloader_config.dispatch_batches = False
    dataloader = accelerator.prepare(torch.utils.data.DataLoader(load(folder, 4), batch_size=None))
    with pytest.warns(WdsgenWarning, match="a resume will not be exact"):
        assert run(dataloader) == expected[:STEPS]


def test_a_state_that_would_miss_what_accelerate_read_ahead_is_refused(folder, accelerator):
    accelerator.dataloader_config.dispatch_batches = False
    loader = load(folder, 4)
    batches = iter(accelerator.prepare(torch.utils.data.DataLoader(loader, batch_size=None)))
    with pytest.warns(WdsgenWarning, match="is refused"):
        next(batches)
    with pytest.raises(WdsgenError, match=r"would miss them.*as_dataloader"):
        loader.state_dict()
    list(batches)
    assert loader.state_dict()["epoch"] == 1


def test_an_unchanged_run_skips_to_the_step_that_it_names(folder, accelerator, expected):
    dataloader = accelerator.prepare(load(folder, 4).as_dataloader())
    run(islice(dataloader, 5))
    dataloader.load_state_dict(dataloader.state_dict())
    assert run(accelerator.skip_first_batches(dataloader, 2)) == expected[2:STEPS]


def test_without_accelerate_the_error_says_to_install_it(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "accelerate", None)
    with pytest.raises(WdsgenError, match="pip install accelerate"):
        load(folder, 4).as_dataloader()


UNCHANGED = """
import inspect, sys
import accelerate
from tests.loader.sets import load

def members():
    found = {}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] == "accelerate":
            for key, value in vars(module).items():
                found[name, key] = value
                if inspect.isclass(value) and value.__module__ == name:
                    found |= {(name, key, member): held for member, held in vars(value).items()}
    return found

def check():
    after = members()
    changed = [key for key in before.keys() | after.keys() if before.get(key) is not after.get(key)]
    assert not changed, changed

accelerator = accelerate.Accelerator(cpu=True)
before, count = members(), 0
for batch in accelerator.prepare(load(sys.argv[1], 4).as_dataloader()):
    count += len(accelerator.gather_for_metrics(batch["cls"]))
    check()
check()
print(count)
"""


def test_accelerates_modules_and_classes_are_unchanged_during_and_after_use(folder):
    """In a new interpreter, where no earlier test can have changed them."""
    command = [sys.executable, "-c", UNCHANGED, folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.stdout.split() == [str(SAMPLES)], done.stderr


def gathered(accelerator, dataloader):
    values = [accelerator.gather_for_metrics(batch["latents"][:, 0, 0, 0]) for batch in dataloader]
    return sorted(torch.cat(values).tolist())


@pytest.mark.parametrize("before", ["nothing", "prepared by another", "never prepared"])
def test_an_accelerator_that_is_made_after_the_dataloader_leaves_out_padding_too(folder, before):
    class Subclass(accelerate.Accelerator):
        pass

    dataloader = load(folder, 4).as_dataloader()
    if before == "prepared by another":
        accelerate.Accelerator(cpu=True).prepare(dataloader)
    accelerator = Subclass(cpu=True)
    if before != "never prepared":
        assert accelerator.prepare(dataloader) is dataloader
    assert gathered(accelerator, dataloader) == list(range(SAMPLES))


def test_a_named_accelerator_is_the_only_one_that_changes_and_can_still_be_pickled(folder, accelerator):
    other = accelerate.Accelerator(cpu=True)
    attributes = dict(vars(other))
    dataloader = accelerator.prepare(load(folder, 4).as_dataloader(accelerator))
    assert gathered(accelerator, dataloader) == list(range(SAMPLES))
    assert vars(other) == attributes
    assert pickle.loads(pickle.dumps(accelerator)).gather_for_metrics([1, 2]) == [1, 2]
    with pytest.raises(WdsgenError, match="takes an Accelerator, not str"):
        load(folder, 4).as_dataloader("cuda")


def test_an_accelerator_that_cannot_be_found_must_be_named(folder, accelerator):
    gc.freeze()
    try:
        with pytest.raises(WdsgenError, match=r"as_dataloader\(accelerator\)"):
            accelerator.prepare(load(folder, 4).as_dataloader())
        dataloader = accelerator.prepare(load(folder, 4).as_dataloader(accelerator))
        assert gathered(accelerator, dataloader) == list(range(SAMPLES))
    finally:
        gc.unfreeze()


class Generated(torch.utils.data.IterableDataset):
    def __init__(self, make):
        self.make = make

    def __iter__(self):
        yield from self.make()


@pytest.mark.parametrize("dataset", [range(4), Generated(lambda: range(4))], ids=["indexed", "iterable"])
def test_a_loader_beside_a_stock_dataloader_is_not_taken_for_one_inside_it(
    folder, accelerator, expected, dataset
):
    stock = accelerator.prepare(torch.utils.data.DataLoader(dataset, batch_size=2))
    for _ in stock:
        assert run(load(folder, 4)) == expected[:STEPS]
        break
    assert run(load(folder, 4)) == expected[:STEPS]


def test_a_loader_that_a_dataset_makes_in_the_middle_of_a_pass_is_noticed(folder, accelerator):
    def items():
        yield from range(3)
        yield from load(folder, 4)

    accelerator.dataloader_config.dispatch_batches = False
    dataloader = accelerator.prepare(torch.utils.data.DataLoader(Generated(items), batch_size=None))
    with pytest.warns(WdsgenWarning, match="a resume will not be exact"):
        assert len(list(dataloader)) == 3 + STEPS


class Late(torch.utils.data.Dataset):
    """A map-style dataset that starts a Loader for its fourth item."""

    def __init__(self, loader):
        self.batches = (batch for _ in range(1) for batch in loader)

    def __len__(self):
        return 3 + STEPS

    def __getitem__(self, number):
        return number if number < 3 else next(self.batches)


def test_a_loader_that_a_map_style_dataset_starts_late_is_noticed(folder, accelerator):
    dataloader = accelerator.prepare(torch.utils.data.DataLoader(Late(load(folder, 4)), batch_size=None))
    with pytest.warns(WdsgenWarning, match="a resume will not be exact"):
        assert len(list(dataloader)) == 3 + STEPS


def test_deepspeed_finds_the_batch_size_as_accelerate_and_lightning_look_for_it(folder, accelerator):
    from lightning.pytorch.strategies import DeepSpeedStrategy

    loader = load(folder, 4)
    assert loader.as_dataloader().batch_size == accelerator.prepare(loader.as_dataloader()).batch_size == 4
    strategy = mock.Mock()
    strategy.lightning_module.trainer.fit_loop._data_source.dataloader.return_value = loader
    assert DeepSpeedStrategy._auto_select_batch_size(strategy) == 4
