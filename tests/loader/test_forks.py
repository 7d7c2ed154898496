"""A trainer that forks, as for a job that logs a batch in the background."""

import subprocess
import sys
from pathlib import Path

from tests.loader.sets import write_set

JOB = """
import os, signal, sys
import torch
from tests.loader.sets import load, numbers

torch.set_num_threads(1)

def forked(check):
    if not (child := os.fork()):
        signal.alarm(120)
        os._exit(0 if check() else 1)
    return child

for processes in (False, True):
    with load(sys.argv[1], 16, processes=processes, threads=2, memory="8MB") as loader:
        order = [numbers(batch) for batch in load(sys.argv[1], 16, threads=0)]
        batches = iter(loader)
        batch = next(batches)
        copy, (wait, go) = batch["latents"].clone(), os.pipe()
        holder = forked(lambda: os.read(wait, 1) and torch.equal(batch["latents"], copy))
        heir = forked(lambda: list(map(numbers, batches)) == order[1:])
        del batch
        is_right = list(map(numbers, batches)) == order[1:]
        for _ in range(2):
            list(map(numbers, loader))
        os.write(go, b"1")
        print(is_right, *(os.waitpid(child, 0)[1] for child in (holder, heir)), flush=True)
"""


def test_a_child_keeps_its_batch_and_can_go_on_with_its_parents_iterator(tmp_path):
    command = [sys.executable, "-c", JOB, str(write_set(tmp_path, [400], side=64, shard_size="2MB"))]
    job = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert job.stdout.splitlines() == ["True 0 0"] * 2, job.stderr
