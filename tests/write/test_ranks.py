"""One version from the Writers of several ranks. They share only the folder, so one process can play all."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import wdsgen
from tests.format.sets import contents, hidden_data, sample, visible_keys, write
from wdsgen import WdsgenError, WdsgenWarning, Writer

PARTS = [[0, 1, 2], [10], [20, 21]]
MODES = pytest.mark.parametrize("mode", [{}, {"append": True}, {"overwrite": True}], ids=str)


@pytest.fixture
def end_processes(monkeypatch):
    """Later Writers seem to run in other processes than those so far."""
    return lambda: monkeypatch.setattr("wdsgen.write.rendezvous._last_closed", {})


def prepared(root, mode):
    """What the set holds before the ranks come, and what of it they keep."""
    if mode:
        write(root, [99])
    return contents(root), [99] if "append" in mode else []


def opened(root, rank, numbers, world_size=3, **options):
    writer = Writer(root, rank=rank, world_size=world_size, shard_size=2000, **options)
    for number in numbers:
        writer.write(sample(number))
    return writer


@MODES
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
def test_ranks_make_one_version_in_rank_order_when_the_last_closes(tmp_path, mode, order):
    before, kept = prepared(tmp_path, mode)
    for rank in order:
        assert contents(tmp_path) == before
        opened(tmp_path, rank, PARTS[rank], **mode).close()
    expected = [*kept, 0, 1, 2, 10, 20, 21]
    assert contents(tmp_path) == {"train": expected}
    assert wdsgen.Dataset(tmp_path).version == 1 + bool(mode)
    assert visible_keys(tmp_path) == [f"k{number}" for number in expected]
    assert hidden_data(tmp_path).count("fragments.json") == 1 + len(kept)


@MODES
@pytest.mark.filterwarnings("ignore:Rank . has written its samples again", "ignore:Rank . closed an earlier")
def test_a_rank_that_never_closes_leaves_nothing_visible_and_a_rerun_uses_no_old_part(tmp_path, mode):
    for number, order in enumerate([(0, 1, 2), (1, 2, 0), (2, 0, 1)]):
        root = tmp_path / str(number)
        before, kept = prepared(root, mode)
        first_run = [opened(root, rank, [50 + rank, 60 + rank, 70 + rank], **mode) for rank in range(3)]
        first_run[0].close()
        first_run[2].close()
        for rank in order:
            assert contents(root) == before and visible_keys(root) == ["k99"] * bool(mode)
            opened(root, rank, PARTS[rank], **mode).close()
        assert contents(root) == {"train": [*kept, 0, 1, 2, 10, 20, 21]}


@MODES
@pytest.mark.parametrize("order", [(0, 1), (1, 0)], ids=str)
@pytest.mark.filterwarnings("ignore:Rank . closed an earlier")
def test_a_rerun_uses_no_old_part_where_a_rank_never_came(tmp_path, mode, order, end_processes):
    _, kept = prepared(tmp_path, mode)
    opened(tmp_path, 0, [50], 2, **mode).close()
    end_processes()
    for writer in [opened(tmp_path, rank, [rank], 2, **mode) for rank in order]:
        writer.close()
    assert contents(tmp_path) == {"train": [*kept, 0, 1]}


def test_an_appended_part_that_is_left_out_is_reported(tmp_path, end_processes):
    opened(tmp_path, 0, [50], 2, append=True).close()
    end_processes()
    opened(tmp_path, 0, [0], 2, append=True).close()
    with pytest.warns(WdsgenWarning, match="Rank 0 closed an earlier append"):
        opened(tmp_path, 1, [1], 2, append=True).close()


def test_a_rank_that_alone_starts_again_is_told_that_all_must(tmp_path):
    opened(tmp_path, 1, [1], 2)
    opened(tmp_path, 0, [0], 2).close()
    with pytest.warns(WdsgenWarning, match="once all 2 have"):
        opened(tmp_path, 1, [1], 2).close()
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("turns", ["010101", "000111", "001101", "110001"])
def test_ranks_that_append_again_and_again_need_not_keep_in_step(tmp_path, turns):
    rounds = [iter([0, 2, 4]), iter([1, 3, 5])]
    for rank in map(int, turns):
        opened(tmp_path, rank, [next(rounds[rank])], 2, append=True).close()
    assert contents(tmp_path) == {"train": [0, 1, 2, 3, 4, 5]}
    assert wdsgen.Dataset(tmp_path).version == 3


@pytest.mark.parametrize("empty", [0, 1])
def test_a_rank_may_have_no_samples(tmp_path, empty):
    for rank in range(2):
        opened(tmp_path, rank, [] if rank == empty else [7], 2).close()
    assert contents(tmp_path) == {"train": [7]}


def test_ranks_that_all_have_no_samples_make_no_split(tmp_path):
    opened(tmp_path, 0, [], 2).close()
    with pytest.raises(WdsgenError, match="No sample was written"):
        opened(tmp_path, 1, [], 2).close()


@MODES
def test_a_key_that_two_ranks_use_is_an_error_and_a_rerun_works(tmp_path, mode):
    before, kept = prepared(tmp_path, mode)
    opened(tmp_path, 0, [1, 2], 2, **mode).close()
    with pytest.raises(WdsgenError, match=r"'k2' would be in .* twice"):
        opened(tmp_path, 1, [2, 3], 2, **mode).close()
    assert contents(tmp_path) == before
    opened(tmp_path, 1, [3], 2, **mode).close()
    opened(tmp_path, 0, [1, 2], 2, **mode).close()
    assert contents(tmp_path) == {"train": [*kept, 1, 2, 3]} and "tar" not in hidden_data(tmp_path)


@MODES
@pytest.mark.parametrize("giver", [0, 1])
def test_what_one_rank_alone_says_of_the_set_is_kept(tmp_path, mode, giver):
    prepared(tmp_path, mode)
    about = {"null": np.full((1, 2), 5.0), "classes": ["a"], "latent_scale": 0.5}
    for rank in range(2):
        opened(tmp_path, rank, [rank], 2, **mode, **(about if rank == giver else {})).close()
    dataset = wdsgen.Dataset(tmp_path)
    assert (dataset.null["text"].tolist(), dataset.classes, dataset.latent_scale) == ([[5, 5]], ["a"], 0.5)


@pytest.mark.parametrize("name", ["null", "latent_scale"])
def test_ranks_that_disagree_about_the_set_commit_nothing(tmp_path, name):
    opened(tmp_path, 0, [0], 2, **{name: np.full((1, 2), 1.0)}).close()
    with pytest.raises(WdsgenError, match=f"Rank 1 differs .* in {name}"):
        opened(tmp_path, 1, [1], 2, **{name: np.full((1, 2), 2.0)}).close()
    assert contents(tmp_path) == {}


def test_every_rank_is_told_when_another_job_has_written_the_split(tmp_path):
    writers = [opened(tmp_path, rank, [], 2) for rank in range(2)]
    write(tmp_path, [5])
    for writer in writers:
        with pytest.raises(WdsgenError, match="written by another process first"):
            writer.close()


JOB = """
import multiprocessing, os, signal, sys
import numpy as np, pyarrow.compute, wdsgen

def work(rank, mode, together):
    ranks = {"rank": rank, "world_size": 4} if mode != "append" else {}
    for turn in range(3 if mode == "append" else 1):
        with wdsgen.Writer(sys.argv[1], append=True, shard_size=2000, **ranks) as writer:
            for i in range(3):
                writer.write({"latents.npy": np.full((1, 2, 2), 100 * rank + 3 * turn + i, np.float32)})
            together.wait(60)
            if mode == "killed" and rank == 2:
                os.kill(os.getpid(), signal.SIGKILL)

context, _ = multiprocessing.get_context("fork"), (wdsgen.Writer, pyarrow.array([0]).to_numpy())
for mode in ("killed", "ranks", "append"):
    together = context.Barrier(4)
    processes = [context.Process(target=work, args=(rank, mode, together)) for rank in range(4)]
    [process.start() for process in processes], [process.join() for process in processes]
    print(*(process.exitcode for process in processes), os.path.exists(sys.argv[1] + "/train"))
"""


def test_processes_write_as_ranks_after_a_kill_and_then_append_all_at_once(tmp_path):
    command = [sys.executable, "-c", JOB, str(tmp_path)]
    job = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert job.stdout.splitlines() == ["0 0 -9 0 False", "0 0 0 0 True", "0 0 0 0 True"], job.stderr
    numbers, dataset = contents(tmp_path)["train"], wdsgen.Dataset(tmp_path)
    assert numbers[:12] == [100 * rank + i for rank in range(4) for i in range(3)]
    assert sorted(numbers[12:]) == [100 * rank + i for rank in range(4) for i in range(9)]
    keys = [one["__key__"] for one in dataset]
    assert dataset.version == 13 and visible_keys(tmp_path) == keys and len(set(keys)) == 48
