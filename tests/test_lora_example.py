"""The LoRA example, from a kohya folder to weights that the pipeline loads."""

import json

import pytest
import torch
from PIL import Image

from examples import train_lora
from tests.encoding.pipelines import build
from wdsgen.cli.main import main


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_the_example_trains_a_lora_that_changes_the_pipelines_pictures(tmp_path, monkeypatch, capsys, name):
    monkeypatch.chdir(tmp_path)
    for folder, colour in (("img/2_sks wall", "red"), ("reg/1_wall", "green"), ("reg/1_wall", "blue")):
        (tmp_path / "photos" / folder).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (96, 64), colour).save(f"photos/{folder}/{colour}.png")
    (tmp_path / "photos/img/2_sks wall/red.txt").write_text("sks wall, red, flat")
    pipeline = build(name)
    pipeline.save_pretrained("model")
    flags = ["--from=kohya", "--model=model", "--size=32", "--flip", "--caption-variants=2"]
    assert main(["encode", "photos", "set", *flags]) == 0
    capsys.readouterr()

    train_lora.main(["set", "model", "lora", "--epochs=2", "--learning-rate=0.01"])
    steps = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [(step["epoch"], step["step"]) for step in steps] == [(0, 0), (0, 1), (1, 0), (1, 1)]
    assert sum("red" in key for step in steps for key in step["keys"]) == 4

    def picture():
        options = {"width": 32, "height": 32, "num_inference_steps": 1, "output_type": "pt"}
        return pipeline("a red wall", generator=torch.manual_seed(0), **options).images

    before = picture()
    pipeline.load_lora_weights("lora", weight_name="pytorch_lora_weights.safetensors")
    assert (picture() - before).abs().max() > 1e-3


def test_time_ids_are_in_the_order_of_sdxls_pipeline():
    sizes = {"original_size": (600, 800), "crop_top_left": (0, 16), "target_size": (64, 48)}
    expected = build("sdxl")._get_add_time_ids(*sizes.values(), torch.int64, text_encoder_projection_dim=16)
    assert torch.equal(
        train_lora.time_ids({key: torch.tensor([size]) for key, size in sizes.items()}), expected
    )
