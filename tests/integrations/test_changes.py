"""In each framework, a run that resumes with other settings or data trains on what it has not seen."""

import shutil
from itertools import groupby, islice

import accelerate
import lightning
import numpy as np
import pytest
import transformers

import wdsgen
from tests.integrations.runs import SAMPLES, hugging_face, lightning_fit, plain_run, seen
from tests.loader.sets import load, write_set
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore")
each = pytest.mark.parametrize
EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def epochs_of(batches):
    """The sorted samples of each run of batches that name one epoch."""
    runs = groupby(batches, lambda batch: batch[0])
    return [(epoch, sorted(number for batch in run for number in batch[2])) for epoch, run in runs]


def whole(*sizes):
    return [(epoch, list(range(size))) for epoch, size in enumerate(sizes)]


THREE = whole(SAMPLES, SAMPLES, SAMPLES)


def append(folder, first, count):
    with wdsgen.Writer(folder, append=True) as writer:
        for number in range(first, first + count):
            writer.write({"latents.npy": np.full((1, 2, 2), number, np.float32), "cls": 0})


def remove(folder, numbers):
    keys = {int(one["latents"][0, 0, 0, 0]): one["__key__"][0] for one in load(folder, 1)}
    wdsgen.remove(folder, keys=[keys[number] for number in numbers])


def fit(loader, *arguments, **options):
    found = []
    lightning_fit(loader, found.append, *arguments, **options)
    return found


def loop(loader, output, done=0, skips=False, sets_epoch=False, epochs=3):
    """As the examples of diffusers do, it works out where it is from the `done` steps of its checkpoint."""
    accelerator, found = accelerate.Accelerator(cpu=True), []
    dataloader = accelerator.prepare(loader.as_dataloader())
    first, skipped = divmod(done, len(dataloader)) if loader.repetitions > 0 else (0, done)
    if done:
        accelerator.load_state(output / str(done))
    for epoch in range(first, first + epochs):
        active = (
            accelerator.skip_first_batches(dataloader, skipped) if skips and epoch == first else dataloader
        )
        if sets_epoch:
            active.set_epoch(epoch)
        for batch in islice(active, 24):
            found.append(seen(batch))
            accelerator.save_state(output / str(done + len(found)))
    return found


@each("size", [2, 4, 9])
@each(
    ("options", "saving", "steps"),
    [
        ({"max_epochs": 3}, None, [2, 7, 13]),
        ({"max_epochs": 3}, {}, [7]),
        ({"max_epochs": 3, "max_steps": 99}, {}, [7]),
        ({"max_epochs": 3, "val": True}, {"save_on_train_epoch_end": False}, [7]),
        ({"max_epochs": 3, "val": True, "val_check_interval": 0.5}, {}, [3, 13]),
    ],
    ids=["steps", "epochs", "epochs with max_steps", "validations", "validations within epochs"],
)
def test_lightning_resumes_with_another_batch_size(folder, tmp_path, size, options, saving, steps):
    def run(size, *arguments):
        val = load(folder, 16, threads=0) if "val" in options else None
        return fit(load(folder, size, threads=0), *arguments, **options | {"val": val})

    before = run(4, tmp_path, None, saving)
    for step in steps:
        after = run(size, None, tmp_path / f"step={step}.ckpt")
        assert epochs_of(before[:step] + after) == THREE
        assert size != 4 or after == before[step:]


@each("estimates", [False, True], ids=["plain", "estimated_stepping_batches"])
def test_lightning_resumes_again_and_again_from_runs_that_max_steps_ended(
    folder, tmp_path, monkeypatch, estimates
):
    if estimates:  # which starts the Loader before the checkpoint is read
        monkeypatch.setattr(
            lightning.LightningModule, "setup", lambda self, stage: self.trainer.estimated_stepping_batches
        )
    found, checkpoint = [], None
    for size, stop in ((4, 3), (2, 5), (9, 9), (1, 12), (3, -1)):
        found += fit(load(folder, size), tmp_path, checkpoint, {}, max_steps=stop, max_epochs=4)
        checkpoint = tmp_path / f"step={stop}.ckpt"
    assert epochs_of(found) == whole(*[SAMPLES] * 4)


@each("saving", [None, {}], ids=["steps", "epochs"])
@each("size", [2, 9])
def test_lightning_resumes_an_endless_loader_with_another_batch_size(folder, tmp_path, saving, size):
    options = {"limit_train_batches": 5} if saving == {} else {"max_steps": 40}
    before = fit(load(folder, 4).repeat(), tmp_path, None, saving, max_epochs=2, **options)
    after = fit(load(folder, size).repeat(), None, tmp_path / "step=10.ckpt", max_epochs=8, **options)
    assert epochs_of(before[:10] + after)[:3] == THREE


@each(("saving", "step"), [(None, 9), ({}, 7)], ids=["steps", "epochs"])
def test_lightning_resumes_a_shorter_loader_that_cycles_beside_a_longer_one(
    folder, tmp_path, monkeypatch, saving, step
):
    monkeypatch.setattr("tests.integrations.runs.seen", lambda batches: list(map(seen, batches)))

    def run(*arguments):
        return fit([load(folder, 16), load(folder, 4)], *arguments, max_epochs=2)

    before = run(tmp_path, None, saving)
    assert run(None, tmp_path / f"step={step}.ckpt") == before[step:]


def test_lightning_keeps_to_its_limit_of_batches_with_another_batch_size(folder, tmp_path):
    options = {"max_epochs": 2, "limit_train_batches": 4}
    before = fit(load(folder, 4), tmp_path, **options)[:3]
    after = fit(load(folder, 1), None, tmp_path / "step=3.ckpt", **options)
    assert [epoch for epoch, *_ in after] == [0, 1, 1, 1, 1]
    assert not set(after[0][2]) & set(epochs_of(before)[0][1])


def test_lightning_goes_on_with_another_order_after_a_finished_epoch(folder, tmp_path):
    fit(load(folder, 4), tmp_path, None, {}, max_epochs=1)
    after = fit(load(folder, 4, seed=1), None, tmp_path / "step=7.ckpt", max_epochs=2)
    assert after == plain_run(folder, 4, 2, seed=1)[7:]


@each("size", [2, 9])
@each(("skips", "sets_epoch", "endless"), [(0, 0, 0), (1, 0, 0), (0, 1, 0), (1, 1, 0), (1, 0, 1)])
def test_accelerate_resumes_twice_whatever_its_loop_counts(
    folder, tmp_path, size, skips, sets_epoch, endless
):
    def run(size, done=0):
        loader = load(folder, size, threads=0).repeat(-1 if endless else 1)
        return loop(loader, tmp_path, done, skips, sets_epoch, epochs=1 if endless else 3)

    before = run(4)
    for step in (13, 7, 2):  # backwards, as a run writes over the later checkpoints
        found = before[:step]
        found += run(size, step)[:6]
        found += run(size, step + 6)
        assert epochs_of(found)[:2] == THREE[:2]


@each("size", [2, 9])
@each("length", [{"num_train_epochs": 3}, {"max_steps": 30}, None], ids=["epochs", "steps", "endless"])
def test_the_trainer_resumes_twice_with_other_batches_and_accumulation(folder, tmp_path, size, length):
    def run(size, accumulated, step=None, **options):
        loader = load(folder, size, threads=0).repeat(1 if length else -1)
        options = (length or {"max_steps": 30}) | {"gradient_accumulation_steps": accumulated} | options
        found = []
        trainer = hugging_face(tmp_path, found.append, train_dataset=loader, **options)
        trainer.add_callback(StopAfter(stops.pop(0)))
        trainer.train(resume_from_checkpoint=step and str(tmp_path / f"checkpoint-{step}"))
        return found, trainer

    for step in (1, 4, 6):
        stops = [step, step + 1, None]
        found = run(4, 2)[0] + run(size, 3, step)[0]
        last, trainer = run(size, 3, step + 1)
        assert epochs_of(found + last)[:3] == THREE
        assert trainer.state.global_step == trainer.state.max_steps
        if length == {"num_train_epochs": 3}:
            assert (last[-1][0], trainer.state.epoch, trainer.lr_scheduler.get_last_lr()[0]) == (2, 3, 0)


class StopAfter(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **others):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def run_in(framework, loader, output, step=None, report=None):
    """Three epochs, with a checkpoint at each step."""
    found = []

    def note(batch):
        found.append(batch)
        if report:
            report(batch)

    if framework == "lightning":
        lightning_fit(loader, note, output, step and output / f"step={step}.ckpt", max_epochs=3)
    elif framework == "trainer":
        trainer = hugging_face(output, note, train_dataset=loader, num_train_epochs=3, **EVERY_STEP)
        trainer.train(resume_from_checkpoint=step and str(output / f"checkpoint-{step}"))
    else:
        accelerator = accelerate.Accelerator(cpu=True)
        dataloader = accelerator.prepare(loader.as_dataloader())
        if step:
            accelerator.load_state(output / str(step))
        for _ in range(loader.epoch, 3):
            ends = []
            for batch in dataloader:
                note(seen(batch))
                ends.append(accelerator.gradient_state.end_of_dataloader)
                accelerator.save_state(output / str((step or 0) + len(found)))
            assert ends[-1] and not any(ends[:-1])
    return found


frameworks = each("framework", ["lightning", "accelerate", "trainer"])


@frameworks
@each("count", [2, None], ids=["some", "all that was left"])
def test_removed_samples_stay_out_of_a_resumed_run(folder, tmp_path, framework, count):
    data = shutil.copytree(folder, tmp_path / "set")
    before = run_in(framework, load(data, 4), tmp_path)
    gone = [number for batch in before[4:7] for number in batch[2]][:count]
    remove(data, gone)
    append(data, 100, 30)  # which a run that names no version does not take up
    kept = sorted(set(range(SAMPLES)) - set(gone))
    assert epochs_of(before[:4] + run_in(framework, load(data, 4), tmp_path, 4)) == list(
        enumerate([kept] * 3)
    )


@frameworks
@each("is_longer", [False, True], ids=["usual", "a rest that is longer than an epoch"])
def test_a_mixture_goes_on_at_new_weights(tmp_path, monkeypatch, framework, is_longer):
    if is_longer:  # few real sets give such a rest
        monkeypatch.setattr("wdsgen.loader.resume.restore.quotas_for", lambda *_: [20, 30])
    sets = [write_set(tmp_path / str(first), [40, 3, 3], first=first) for first in (0, 100)]

    def loader(weights, size):
        return load(wdsgen.Mixture(sets, weights=weights, samples=24), size, threads=0)

    before, plain = run_in(framework, loader([1, 1], 2), tmp_path), loader([1, 1], 2)
    list(islice(plain, 1))
    changed = loader([1, 3], 5)
    changed.load_state_dict(plain.state_dict())
    assert (len(changed) > len(loader([1, 3], 5))) == is_longer
    after = run_in(framework, loader([1, 3], 5), tmp_path, 1)
    assert after == [seen(batch) for _ in range(3) for batch in changed]
    assert [len(set(numbers)) for _, numbers in epochs_of(before[:1] + after)] == [
        52 if is_longer else 24,
        24,
        24,
    ]


@frameworks
def test_each_epoch_of_a_followed_set_is_read_whole_at_its_own_length(folder, tmp_path, framework):
    data = shutil.copytree(folder, tmp_path / "set")

    def change(batch):
        if batch[:2] == [0, 1]:
            append(data, SAMPLES, 30)
        if batch[:2] == [1, 1]:
            remove(data, range(9, SAMPLES + 30))

    found = run_in(framework, load(data, 4, follow=True), tmp_path, report=change)
    assert epochs_of(found) == whole(SAMPLES, SAMPLES + 30, 9)
    append(data, 9, 41)
    after = run_in(framework, load(data, 3, follow=True), tmp_path, len(found) - 1)
    assert epochs_of(found[:-1] + after) == whole(SAMPLES, SAMPLES + 30, 9)
    assert epochs_of(run_in(framework, load(data, 3, follow=True), tmp_path, 7)) == whole(0, 50, 50)[1:]


def test_the_trainers_learning_rate_lasts_to_the_end_of_a_set_that_grew(folder, tmp_path):
    data, rates = shutil.copytree(folder, tmp_path / "set"), []

    def note(batch):
        rates.append(trainer.optimizer.param_groups[0]["lr"])
        if batch[:2] == [0, 1]:
            append(data, SAMPLES, 30)

    trainer = hugging_face(tmp_path, note, train_dataset=load(data, 4, follow=True), num_train_epochs=2)
    trainer.train()
    assert rates[-1] == pytest.approx(0.01 / len(rates)) and len(rates) > 14


def test_lightning_validates_on_all_of_a_followed_set_at_the_end_of_each_epoch(folder, tmp_path, monkeypatch):
    data, validated = shutil.copytree(folder, tmp_path / "set"), []
    monkeypatch.setattr(
        lightning.LightningModule,
        "on_validation_batch_start",
        lambda self, batch, *_: validated.append(seen(batch)),
    )
    monkeypatch.setattr(
        lightning.LightningModule,
        "on_train_epoch_end",
        lambda self: append(data, SAMPLES + 30 * self.current_epoch, 30),
    )
    fit(load(data, 4, follow=True), val=load(data, 4, follow=True), max_epochs=2, num_sanity_val_steps=0)
    assert epochs_of(validated) == whole(SAMPLES, SAMPLES + 30)


@each("framework", ["lightning", "trainer"])
def test_a_pass_of_several_followed_epochs_is_refused_where_its_length_is_needed(folder, tmp_path, framework):
    with pytest.raises(WdsgenError, match="not known in advance"):
        run_in(framework, load(folder, 4, follow=True).repeat(2), tmp_path)


def test_a_trainer_that_needs_epochs_of_one_length_resumes_only_an_unchanged_run(
    folder, tmp_path, monkeypatch
):
    monkeypatch.setattr("wdsgen.integrations.counting._RUNS_EPOCHS_APART", False)
    before = run_in("trainer", load(folder, 4), tmp_path)
    assert run_in("trainer", load(folder, 4), tmp_path, 9) == before[9:]
    with pytest.raises(WdsgenError, match="Upgrade transformers"):
        run_in("trainer", load(folder, 5), tmp_path, 9)
    (tmp_path / "checkpoint-9" / "wdsgen_loader.json").unlink()
    with pytest.raises(WdsgenError, match=r"is missing.*ignore_data_skip"):
        run_in("trainer", load(folder, 4), tmp_path, 9)
