"""Compare `export --to musubi` with the cache that musubi-tuner makes of the same pictures and clips.

    pip install voluptuous toml einops easydict opencv-python-headless
    python -m tools.trainers.musubi CHECKOUT [FAMILY...]

For each family, both caches go through its training dataset and its trainer's normalisation. For Wan, its
training script also trains a tiny model on each, and the predictions and targets at the loss are compared.
It was run against commit 30c658c4f4b0bf05038b3346eff9670259b10fc7 (0.3.4), on a CPU.
"""

import argparse
import contextlib
import importlib.util
import io
import logging
import multiprocessing
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import toml
import torch
from PIL import Image
from safetensors.torch import save_file

import wdsgen
from tests.videos import numbered_video
from tools.trainers.musubi_models import FAMILIES, WAN_TEXT_WIDTH, module

CONTROL_SIDE = 384
"""The side at which Qwen's text encoder sees a control, so that neither side resamples it."""
CAPTIONS = ['a "café", at night', "a longer caption\twith a tab"]
TOLERANCE = 1e-3
"""Of the largest difference, relative to the largest value. Values that it caches in 16 bits get 20 times."""


def import_musubi(checkout):
    """Its Wan code asks for the current GPU and for torchvision as it is imported, and needs neither here."""
    sys.path.insert(0, str(checkout / "src"))
    if not importlib.util.find_spec("torchvision"):
        for name in ("torchvision", "torchvision.transforms", "torchvision.transforms.functional"):
            sys.modules[name] = mock.MagicMock(__spec__=importlib.machinery.ModuleSpec(name, None))
    with mock.patch("torch.cuda.current_device", return_value="cpu"):
        module("wan_train_network")
    logging.disable(logging.WARNING)


def write_sources(folder, family):
    """Write a picture and another picture or a clip. Returns musubi-tuner's config for them."""
    random, datasets = np.random.default_rng(0), []
    for name, caption in zip(("a_b.c", "d"), CAPTIONS, strict=True):
        is_clip = family.has_clips and name == "d"
        place = folder / "in" / ("clips" if is_clip else "pictures")
        place.mkdir(parents=True, exist_ok=True)
        (place / f"{name}.txt").write_text(caption, encoding="utf-8")
        dataset = {
            "cache_directory": str(place.parent.with_name(f"own_{place.name}")),
            "resolution": family.size,
        }
        if is_clip:
            (place / f"{name}.mp4").write_bytes(numbered_video(5, size=family.size))
            dataset |= {"video_directory": str(place), "target_frames": [5]}
        else:
            Image.fromarray(random.integers(0, 256, (*family.size[::-1], 3), np.uint8)).save(
                place / f"{name}.png"
            )
            dataset["image_directory"] = str(place)
        for number in range(family.controls):
            (folder / "control").mkdir(exist_ok=True)
            pixels = random.integers(0, 256, (CONTROL_SIDE, CONTROL_SIDE, 3), np.uint8)
            Image.fromarray(pixels).save(folder / "control" / f"{name}_{number}.png")
            dataset |= {"control_directory": str(folder / "control"), "no_resize_control": True}
        if dataset not in datasets:
            datasets.append(dataset)
    config = folder / "own.toml"
    config.write_text(toml.dumps({"general": {"caption_extension": ".txt"}, "datasets": datasets}))
    return config


def datasets_of(config, short, training):
    configs = module("dataset.config_utils")
    generator = configs.BlueprintGenerator(configs.ConfigSanitizer())
    blueprint = generator.generate(configs.load_user_config(config), argparse.Namespace(), architecture=short)
    epoch = multiprocessing.Value("i", 0)
    return configs.generate_dataset_group_by_blueprint(blueprint.dataset_group, training, shared_epoch=epoch)


def make_own_cache(config, family):
    datasets = datasets_of(config, family.short, training=False).datasets
    options = argparse.Namespace(num_workers=1, skip_existing=False, batch_size=1, keep_cache=False)
    module("cache_latents").encode_datasets(datasets, family.cache_latents, options)
    texts = module("cache_text_encoder_outputs")
    paths = texts.prepare_cache_files_and_paths(datasets)
    texts.process_text_encoder_batches(1, False, 1, datasets, *paths, family.cache_text, family.controls > 0)


def batches_of(config, family):
    """By an item's name, the tensors that the trainer gets for it."""
    found = {}
    for dataset in datasets_of(config, family.short, training=True).datasets:
        (items,) = dataset.batch_manager.buckets.values()
        for number, item in enumerate(items):
            batch = {key: value[0] for key, value in dataset[number].items() if value is not None}
            batch["latents"] = family.trainer().scale_shift_latents(batch["latents"][None])[0]
            if "llm_mask" in batch:  # the denoiser does not see the padding
                batch["llm"] = batch["llm"] * batch["llm_mask"][:, None]
                batch.pop("clipL_mask", None)  # nothing reads it
            found[item.item_key.removeprefix("pictures_").removeprefix("clips_")] = batch
    return found


def at_the_loss(config, folder, task):
    """Run Wan's training script on a tiny model. Returns each step's prediction and target."""
    script, settings = module("wan_train_network"), module("wan.configs").WAN_CONFIGS[task]
    sizes = {"dim": 12, "ffn_dim": 8, "freq_dim": 8, "num_heads": 1, "num_layers": 1, "out_dim": 4}
    sizes["in_dim"] = 12 if settings.i2v else 4
    for name, size in sizes.items():
        setattr(settings, name, size)
    torch.manual_seed(0)
    kind = {"model_type": "i2v", "model_version": "2.2"} if settings.i2v else {}
    weights = module("wan.modules.model").WanModel(text_dim=WAN_TEXT_WIDTH, **sizes, **kind).state_dict()
    save_file({key: 0.3 * torch.randn_like(one) for key, one in weights.items()}, folder / "dit.safetensors")
    arguments = (
        f"train --task {task} --sdpa --network_module networks.lora_wan --network_dim 2 --seed 1 "
        "--max_train_steps 4 --optimizer_type adamw --learning_rate 1e-2 --mixed_precision no "
        "--max_data_loader_n_workers 0 --output_name lora"
    ).split()
    arguments += ["--dataset_config", config, "--dit", folder / "dit.safetensors", "--output_dir", folder]
    steps, compute_loss = {}, script.WanNetworkTrainer.compute_loss

    def record(self, args, output, *rest, **named):
        steps[len(steps)] = {"prediction": output.pred.detach(), "target": output.target}
        return compute_loss(self, args, output, *rest, **named)

    with (
        mock.patch.object(sys, "argv", list(map(str, arguments))),
        mock.patch.object(script.WanNetworkTrainer, "compute_loss", record),
    ):
        script.main()
    (folder / "lora.safetensors").unlink()
    return steps


def compare(what, ours, theirs):
    """Print the largest relative difference under each key, and return whether all are small."""
    errors, is_same = {}, bool(ours) and ours.keys() == theirs.keys()
    for name in ours.keys() & theirs.keys():
        for key in ours[name].keys() | theirs[name].keys():
            own, other, error = ours[name].get(key), theirs[name].get(key), float("inf")
            if own is not None and other is not None and own.shape == other.shape:
                error = float((own.float() - other.float()).abs().max() / other.abs().max())
            errors[key] = max(error, errors.get(key, 0))
            is_same &= error < TOLERANCE * (20 if other is not None and other.itemsize == 2 else 1)
    listed = ", ".join(f"{key} {error:.0e}" for key, error in sorted(errors.items()))
    print(f"{'same' if is_same else 'DIFFERENT':9} {what}: {listed}", flush=True)
    return is_same


def check(name, folder):
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        family = FAMILIES[name]()
        own, ours = write_sources(folder, family), folder / 'é "#1"' / "train.toml"
        options = {"frames": [1, 5], "fps": 16} if family.has_clips else {}
        if family.controls:
            options = {"references": {"control": str(folder / "control")}, "reference_size": CONTROL_SIDE}
        wdsgen.encode(
            folder / "in", folder / "set", model=family.pipeline, size=family.size, dtype="float32", **options
        )
        wdsgen.export(folder / "set", ours.parent, to="musubi")
        make_own_cache(own, family)
        results = {name: [batches_of(config, family) for config in (ours, own)]}
        if family.task:
            results[f"{name}, at the loss"] = [at_the_loss(one, folder, family.task) for one in (ours, own)]
    return [compare(what, *pair) for what, pair in results.items()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout", type=Path, help="musubi-tuner's repository")
    parser.add_argument("families", nargs="*", help=f"by default, all: {', '.join(FAMILIES)}")
    arguments = parser.parse_args()
    import_musubi(arguments.checkout)
    results = []
    for name in arguments.families or FAMILIES:
        with tempfile.TemporaryDirectory() as folder:
            results += check(name, Path(folder))
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
