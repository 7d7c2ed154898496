import os
import threading
from itertools import islice

import pytest
import torch

from tests.loader.sets import load, plain, write_set
from wdsgen import WdsgenError, cfg_dropout, map_batch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), [40, 24], side=48, dtype="bfloat16", shard_size="1MB")


def jitter(batch, rng):
    return batch | {"latents": batch["latents"] * 2, "draw": float(rng.random())}


def test_draws_follow_seed_epoch_step_and_rank_alone(folder):
    def draws(**options):
        return [batch["draw"] for batch in load(folder, 4, map_batch(jitter), **options).repeat(2)]

    first, *others = draws(), draws(seed=1), *(draws(rank=rank, world_size=2) for rank in (0, 1))
    assert draws(threads=0) == draws(threads=3) == first
    assert len(set(first + others[0])) == 64 and len(set(others[1] + others[2])) == 32
    resumed = load(folder, 4, map_batch(jitter))
    resumed.seek(1, 5)
    assert [batch["draw"] for batch in resumed] == first[21:]


def test_it_runs_on_several_batches_at_once_and_off_the_trainers_thread(folder):
    meeting = threading.Barrier(2)

    def meet(batch, rng):
        if batch["__step__"] < 2 and not batch["__epoch__"]:
            meeting.wait(30)
        return batch | {"thread": threading.get_ident()}

    assert threading.get_ident() not in {one["thread"] for one in load(folder, 4, map_batch(meet), threads=2)}


def test_worker_processes_take_a_closure_and_give_the_same_batches(folder):
    kept = []

    def remember(batch, rng):
        kept.append((batch["latents"], batch["latents"].clone()))
        is_intact = all(torch.equal(*pair) for pair in kept)
        return jitter(batch, rng) | {"process": os.getpid(), "is_intact": is_intact}

    stages = map_batch(remember), cfg_dropout(0.5)
    with load(folder, 4, *stages, processes=True, threads=1) as loader:
        found = list(map(plain, loader))
    expected = list(map(plain, load(folder, 4, *stages, threads=0)))
    assert {one.pop("process") for one in found}.isdisjoint(one.pop("process") for one in expected)
    assert found == expected


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_the_functions_error_comes_at_its_own_step(folder, on_error):
    loader = load(
        folder, 4, map_batch(lambda batch, rng: batch | {"x": 1 / (batch["__step__"] - 5)}), on_error=on_error
    )
    batches = iter(loader)
    assert len(list(islice(batches, 5))) == 5
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert (loader.step, loader.skipped) == (5, [])


def test_a_function_that_returns_nothing_is_named(folder):
    with pytest.raises(WdsgenError, match="must return the batch"):
        next(iter(load(folder, 4, map_batch(lambda batch, rng: None))))
