import os

import pytest
import torch

import wdsgen
from tests.encoding.direct import by_origin, cropped, shrink
from wdsgen.jobs.pools import Placement, open_pool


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
    with open_pool(os.getenv, 9, Placement(workers=workers, runs_models=True)) as pool:
        assert set(pool.map(["CUDA_VISIBLE_DEVICES"] * 9)) == expected


def test_without_a_gpu_models_run_once_in_this_process(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with open_pool(lambda task, notify: os.getpid(), 9, Placement(workers=4, runs_models=True)) as pool:
        assert set(pool.map(range(9))) == {os.getpid()}


def gpu(count=1):
    lacking = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} GPU(s)")
    return lambda test: pytest.mark.gpu(lacking(test))


def assert_alike(first, second, **tolerance):
    first, second = by_origin(first), by_origin(second)
    assert first.keys() == second.keys()
    for origin, sample in first.items():
        for key in (key for key, value in sample.items() if torch.is_tensor(value)):
            torch.testing.assert_close(sample[key], second[origin][key], **tolerance)


@gpu()
def test_a_slow_gpu_gets_each_batchs_own_pixels(pictures, tmp_path):
    def vae(images):
        assert images.is_cuda
        torch.cuda._sleep(20_000_000)  # clock cycles
        return shrink(images)

    wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=64, batch_size=2)
    for origin, sample in by_origin(tmp_path / "set").items():
        expected = shrink(cropped(pictures / origin, 64, 64) * 2 - 1)[0]
        torch.testing.assert_close(sample["latents"], expected, atol=0.02, rtol=0)


@gpu()
def test_a_gpu_that_runs_out_of_memory_goes_on_in_smaller_batches(pictures, tmp_path):
    def vae(images):
        torch.empty(1 << 45 if len(images) > 2 else 1, dtype=torch.uint8, device=images.device)
        return shrink(images)

    wdsgen.encode(pictures, tmp_path / "whole", vae=shrink, size=64)
    with pytest.warns(wdsgen.WdsgenWarning, match="ran out of memory"):
        wdsgen.encode(pictures, tmp_path / "halved", vae=vae, size=64, batch_size=8)
    assert_alike(tmp_path / "halved", tmp_path / "whole")


@gpu()
@pytest.mark.parametrize("name", ["sdxl", "sd3", "qwen_image", "wan_i2v"])
def test_a_gpu_in_float32_gives_the_values_of_the_cpu(pictures, tmp_path, name):
    from tests.encoding.pipelines import build

    (on_cpu := build(name)).save_pretrained(tmp_path / "model")
    wdsgen.encode(pictures, tmp_path / "gpu", model=tmp_path / "model", model_dtype="float32", size=32)
    wdsgen.encode(pictures, tmp_path / "cpu", model=on_cpu, size=32)
    assert_alike(tmp_path / "gpu", tmp_path / "cpu", atol=0.01, rtol=0.01)  # convolutions use TF32


@gpu(2)
def test_two_gpus_give_the_values_of_one(pictures, flux, tmp_path):
    for workers in (1, 2):
        options = {"model_dtype": "float32", "size": 32, "shard_size": "200KB", "workers": workers}
        assert wdsgen.encode(pictures, tmp_path / str(workers), model=flux, **options).shards > 1
    assert_alike(tmp_path / "1", tmp_path / "2", atol=0.01, rtol=0.01)
