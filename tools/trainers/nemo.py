"""Train a tiny FLUX with NeMo Automodel's diffusion recipe on a CPU, and resume from each of its checkpoints.

    python -m tools.trainers.nemo CHECKOUT

Run it where the checkout's requirements are installed.
It was last run against commit 36044ad3d139363fb6c73c24af2e7c6b65ec52f6 (22 August 2026).
"""

import argparse
import sys
import tempfile
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import wdsgen
from examples import tiny_pipelines

SIZES = [(32, 32), (48, 32)]
PICTURES, EPOCHS = 9, 2


def train(folder, restore_from=None):
    """The keys, the latents and the loss of each batch that the recipe trains on."""
    settings = {
        "model": {"pretrained_model_name_or_path": str(folder / "model"), "mode": "finetune"},
        "optimizer": {"_target_": "torch.optim.AdamW", "lr": 1e-3},
        "ddp": {},
        "flow_matching": {"adapter_type": "flux"},
        "step_scheduler": {
            "num_epochs": EPOCHS,
            "local_batch_size": 2,
            "global_batch_size": 4,
            "ckpt_every_steps": 1,
        },
        "data": {
            "dataloader": {
                "_target_": "wdsgen.integrations.nemo.NemoLoaderConfig",
                "url": str(folder / "set"),
            }
        },
        "checkpoint": {
            "enabled": True,
            "checkpoint_dir": tempfile.mkdtemp(dir=folder) if restore_from else str(folder / "run"),
            "model_save_format": "safetensors",
            "save_consolidated": False,
            "restore_from": restore_from,
        },
        "dist_env": {"backend": "gloo"},
    }
    config = import_module("nemo_automodel.components.config.loader").ConfigNode(settings)
    recipe = import_module("nemo_automodel.recipes.diffusion.train").TrainDiffusionRecipe(config)
    recipe.setup()
    seen, step = [], recipe.flow_matching_pipeline.step

    def recording_step(*, batch, **options):
        result = step(batch=batch, **options)
        seen.append((batch["__key__"], batch["image_latents"].tolist(), result[1].item()))
        return result

    recipe.flow_matching_pipeline.step = recording_step
    recipe.run_train_validation_loop()
    return seen


def check(folder):
    torch.manual_seed(0)
    tiny_pipelines.flux().save_pretrained(folder / "model")
    (folder / "pictures").mkdir()
    random = np.random.default_rng(0)
    for i in range(PICTURES):
        picture = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8)).resize(SIZES[i % 2])
        picture.save(folder / "pictures" / f"{i}.png")
        (folder / "pictures" / f"{i}.txt").write_text(f"cat {i}")
    options = {"aspect_buckets": SIZES, "text_length": 8, "workers": 1}
    wdsgen.encode(folder / "pictures", folder / "set", model=folder / "model", **options)

    unbroken = train(folder)
    counts = Counter(key for keys, _, _ in unbroken for key in keys)
    assert list(counts.values()) == [EPOCHS] * PICTURES, counts
    # An epoch has five batches, in steps of two, two and one.
    for step, done in enumerate([2, 4, 5, 7, 9]):
        (checkpoint,) = (folder / "run").glob(f"epoch_*_step_{step}")
        assert train(folder, str(checkpoint)) == unbroken[done:], checkpoint.name
        print(f"{checkpoint.name} agrees: the batches and losses are those of the unbroken run.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout")
    sys.path.append(parser.parse_args().checkout)
    with tempfile.TemporaryDirectory() as folder:
        check(Path(folder))


if __name__ == "__main__":
    main()
