"""Every framework on two processes. One launch runs all the jobs of two_ranks.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integrations import examples
from tests.integrations.runs import SAMPLES, STEPS, plain_run

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
ranks = pytest.mark.parametrize("rank", [0, 1])


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return examples.write_uneven(tmp_path_factory.mktemp("uneven"))


@pytest.fixture(scope="module")
def launch(folder, uneven, tmp_path_factory):
    output = tmp_path_factory.mktemp("jobs")
    done = subprocess.run(
        [sys.executable, "-m", "tests.integrations.two_ranks", folder, uneven, output],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return output, done.stderr


@pytest.fixture
def reported(launch):
    output, errors = launch
    print(errors)  # shown if the test fails
    return lambda job, rank: list(map(json.loads, (output / f"{job}.{rank}").read_text().splitlines()))


@ranks
@pytest.mark.parametrize(
    ("job", "saved"), [("accelerate", 4), ("skipping", 4), ("trainer", 4), ("lightning", 5)]
)
def test_a_run_killed_in_its_second_epoch_resumes_with_the_next_batch(folder, reported, job, saved, rank):
    expected = plain_run(folder, 2, 3, rank=rank, world_size=2)
    before, after = (
        [line[:3] for line in reported(f"{job}-{part}", rank) if isinstance(line, list)]
        for part in ("killed", "resumed")
    )
    assert before == expected[: STEPS + 5]
    assert after == expected[STEPS + saved :]


@pytest.mark.parametrize(("job", "saved"), [("skipping", 4), ("trainer", 4), ("epochs", 5)])
def test_a_run_that_moves_to_one_process_and_back_has_every_sample_once_an_epoch(reported, job, saved):
    lines = reported(f"{job}-alone", 0)
    assert lines[-1][:2] == [2, 3]
    for rank in (0, 1):
        lines += reported(f"{job}-killed", rank)[: STEPS + saved] + reported(f"{job}-back", rank)
    found = [(line[0], number) for line in lines if isinstance(line, list) for number in line[2]]
    assert sorted(found) == [(epoch, number) for epoch in range(3) for number in range(SAMPLES)]


@ranks
@pytest.mark.parametrize(
    ("job", "unbroken"), [("accelerate", "accelerate"), ("skipping", "accelerate"), ("trainer", "trainer")]
)
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(reported, job, unbroken, rank):
    assert reported(f"{job}-resumed", rank)[-1] == reported(f"{unbroken}-unbroken", rank)[-1] < 0.99


@ranks
@pytest.mark.parametrize(("job", "saved"), [("train_accelerate", 13), ("train_transformers", 12)])
def test_a_killed_example_resumes_with_the_batches_and_losses_of_an_unbroken_run(
    uneven, reported, monkeypatch, job, saved, rank
):
    lines = examples.unbroken(uneven, 3, monkeypatch)[rank::2]
    expected = [[line["epoch"], line["step"], line["keys"], line["loss"]] for line in lines]
    assert reported(f"{job}-killed", rank) == expected[: examples.STEPS + 5]
    assert reported(f"{job}-resumed", rank) == expected[saved:]


@ranks
@pytest.mark.parametrize("job", ["accelerate", "skipping"])
def test_accumulation_syncs_on_an_epochs_odd_last_step(reported, job, rank):
    lines = reported(f"{job}-killed", rank) + reported(f"{job}-resumed", rank)[:-1]
    assert {(step, syncs) for _, step, _, syncs in lines} == {(i, i in (1, 3, 5, 6)) for i in range(STEPS)}


@ranks
@pytest.mark.parametrize("tail", [0, 1], ids=["pad", "short"])
def test_gather_for_metrics_gives_every_sample_once(reported, rank, tail):
    found = reported("metrics", rank)[tail]
    assert sorted(found["tensors"]) == list(range(SAMPLES))
    assert found["objects"] == list(map(str, found["tensors"]))
    assert found["scalars"] == [2] * STEPS
    assert found["tokens"] == [[0, 0, 1, 1, 1, 1, 1]] * STEPS


@ranks
@pytest.mark.parametrize("tail", [2, 3, 4], ids=["pad", "short", "packs"])
def test_the_trainer_evaluates_every_sample_once(reported, rank, tail):
    found = reported("metrics", rank)[tail]
    assert found["eval_values"] == list(range(SAMPLES))
    assert found["eval_labels"] == sorted(number % 7 for number in range(SAMPLES))
    assert found["eval_loss"] == pytest.approx((SAMPLES - 1) / 2)


def test_a_workaround_that_would_lose_samples_raises(reported):
    messages = reported("workarounds", 0)[:6] + reported("workarounds", 1)[:6] + reported("dispatched", 0)
    assert len(messages) == 13
    assert all("as_dataloader()" in message for message in messages), messages


def test_accelerate_may_still_divide_a_loader_for_a_world_of_one(reported):
    assert sorted(reported("workarounds", 0)[6] + reported("workarounds", 1)[6]) == list(range(SAMPLES))


@ranks
def test_a_group_or_a_mesh_gives_the_data_parallel_rank_and_survives_pickling(folder, reported, rank):
    half, whole = plain_run(folder, 2, 1, rank=rank, world_size=2), plain_run(folder, 2, 1)
    *runs, two_dimensions, other_group, other_mesh = reported("groups", rank)
    assert runs == [half, half, whole, whole]
    assert 'mesh["dp"]' in two_dimensions
    assert "not a member" in other_group and "not a member" in other_mesh
