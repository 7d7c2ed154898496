import os

import pytest
import torch

from wdsgen.conversion.executor import open_executor


@pytest.mark.parametrize(
    ("visible", "workers", "expected"),
    [(None, None, {"0", "1", "2"}), ("7, GPU-ab,2", None, {"7", "GPU-ab", "2"}), ("7,5,2", 2, {"7", "5"})],
)
def test_each_worker_of_models_is_shown_its_own_gpu(monkeypatch, visible, workers, expected):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    # Called as getenv(task, notify), it spares the workers the import of a test module.
    with open_executor(os.getenv, 9, workers=workers, runs_models=True) as pool:
        assert set(pool.map(["CUDA_VISIBLE_DEVICES"] * 9)) == expected


def test_without_a_gpu_models_run_once_in_this_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with open_executor(lambda task, notify: os.getpid(), 9, workers=4, runs_models=True) as pool:
        assert set(pool.map(range(9))) == {os.getpid()}
