"""Train LoRAs with sd-scripts on a CPU, from a set and from its own cache, and compare what reaches the loss.

    python -m tools.trainers.sd_scripts CHECKOUT [CASE ...]

It needs the checkout's requirements, with transformers 4.56 and diffusers 0.35, on which `encode` runs too.
Only the loading and wrapping of the models is replaced.
It was last run against commit 48d368fa557731ad0488c07304dfeba8c07910eb (16 February 2026).
"""

import argparse
import multiprocessing
import os
import socket
import sys
import tempfile
from collections import Counter
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import wdsgen

SIZES = [(128, 64), (64, 128), (64, 64)]
PICTURES, REPEATS, EPOCHS = 7, 2, 2
TRAINERS = {
    "sd": ("train_network", "NetworkTrainer", "networks.lora"),
    "sdxl": ("sdxl_train_network", "SdxlNetworkTrainer", "networks.lora"),
    "flux": ("flux_train_network", "FluxNetworkTrainer", "networks.lora_flux"),
}
STORED = "--cache_text_encoder_outputs --network_train_unet_only"
WORKERS = "--max_data_loader_n_workers 2 --persistent_data_loader_workers"
CASES = {
    "sd": ("sd", "--max_token_length 150 --clip_skip 2 --caption_prefix sks --alpha_mask"),
    "sdxl": ("sdxl", f"{STORED} {WORKERS}"),
    "sdxl-encoders": ("sdxl", "--max_token_length 225"),
    "flux": ("flux", STORED),
    "flux-clip": ("flux", "--cache_text_encoder_outputs"),
    "flux-t5-mask": ("flux", "--apply_t5_attn_mask"),
    "two-processes": ("flux", STORED),
    "export": ("sdxl", STORED),
}


def draw_pictures(folder, with_alpha):
    """Pictures in their buckets' sizes, since the two sides resize with different filters."""
    folder, random = folder / f"{REPEATS}_cat", np.random.default_rng(0)
    folder.mkdir(parents=True)
    for i in range(PICTURES):
        coarse = random.integers(1, 256, (4, 4, 4 if with_alpha else 3), np.uint8)
        Image.fromarray(coarse).resize(SIZES[i % 3], Image.Resampling.NEAREST).save(folder / f"{i}.png")
        (folder / f"{i}.txt").write_text(f"cat {i}" + ", on a long red mat" * 7 * (i % 2))


def train(family, models, flags, record, environment):
    """Runs the script, and saves each sample's tensors as they go into the denoiser and the loss."""
    os.environ.update(environment)
    module, name, network = TRAINERS[family]
    script, rows = import_module(module), []
    import_module("library.flux_utils").analyze_checkpoint_state = lambda path: (False, False, 1, 1)

    class Trainer(getattr(script, name)):
        def load_target_model(self, *_):
            return models

        def prepare_unet_with_accelerator(self, args, accelerator, unet):
            return unet  # on several CPU processes, Accelerate cannot wrap a frozen model

        def get_noise_pred_and_target(
            self, args, accelerator, scheduler, latents, batch, text, *rest, **more
        ):
            values = {"latents": latents} | {f"text {i}": one for i, one in enumerate(text)}
            keys = ("loss_weights", "original_sizes_hw", "crop_top_lefts", "target_sizes_hw")
            values |= {key: batch[key] for key in keys}
            if batch["alpha_masks"] is not None:
                loss = import_module("library.custom_train_functions").apply_masked_loss
                values["mask"] = loss(torch.ones_like(latents), batch)
            for i, caption in enumerate(batch["captions"]):
                rows.append((caption, {key: value[i].detach().float() for key, value in values.items()}))
            return super().get_noise_pred_and_target(
                args, accelerator, scheduler, latents, batch, text, *rest, **more
            )

    # With next to no learning rate, the text encoders that are trained stay comparable between the runs.
    usual = (
        f"--network_module {network} --learning_rate 1e-30 --max_train_epochs {EPOCHS} --train_batch_size 2"
    )
    usual += " --cache_latents --max_data_loader_n_workers 0 --pretrained_model_name_or_path tiny"
    Trainer().train(script.setup_parser().parse_args([*usual.split(), *flags]))
    torch.save(rows, record)


def run(family, models, flags, folder, processes=1):
    """The rows of all processes. Each run is a fork, since sd-scripts keeps its strategies in globals."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    children = []
    for rank in range(processes):
        launch = address | {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(processes)}
        arguments = family, models, [*flags, "--output_dir", str(folder)], folder / f"{rank}.pt"
        environment = {"ACCELERATE_USE_CPU": "true"} | (launch if processes > 1 else {})
        children.append(
            multiprocessing.get_context("fork").Process(target=train, args=(*arguments, environment))
        )
        children[-1].start()
    for child in children:
        child.join()
    assert not any(child.exitcode for child in children), "The training failed."
    assert (folder / "last.safetensors").exists(), "No LoRA was saved."
    return [row for rank in range(processes) for row in torch.load(folder / f"{rank}.pt")]


def compare(ours, theirs, is_exact=True):
    """The largest difference in each tensor."""
    ours = [(caption, values) for caption, values in ours if values["loss_weights"]]
    counts = Counter(caption for caption, _ in ours)
    assert len(ours) == len(theirs) and set(counts) == set(dict(theirs)), counts
    # The script's own dataset shuffles again after an epoch's first batches, so its counts are uneven.
    assert not is_exact or list(counts.values()) == [REPEATS * EPOCHS] * PICTURES, counts
    expected, largest = dict(theirs), {}
    for caption, values in ours:
        torch.testing.assert_close(values, expected[caption], rtol=0, atol=1e-4)
        for key, value in values.items():
            largest[key] = max(largest.get(key, 0), (value - expected[caption][key]).abs().max().item())
    return largest


def check(case, folder):
    tiny = import_module("tools.trainers.sd_scripts_models")
    family, flags = CASES[case]
    torch.manual_seed(0)
    pipeline, models = getattr(tiny, family)(*tiny.save_tokenizers(folder / "tokenizers"))
    pipeline.save_pretrained(folder / "model")
    pictures, has_masks = folder / "pictures", "--alpha_mask" in flags
    draw_pictures(pictures, has_masks)
    options = {"aspect_buckets": SIZES, "dtype": "float32", "workers": 1}
    options |= {"alpha_mask": True} if has_masks else {}
    wdsgen.encode(pictures, folder / "set", model=folder / "model", kind="kohya", **options)
    os.environ["WDSGEN_SET"] = str(folder / "set")

    flags = [*flags.split(), "--tokenizer_cache_dir", str(folder / "tokenizers")]
    own = "--caption_extension .txt --resolution 128 --enable_bucket --bucket_no_upscale --min_bucket_reso 64"
    own = [*flags, *own.split(), "--train_data_dir"]
    theirs = run(family, models, [*own, str(pictures)], folder / "theirs")
    if case == "export":
        wdsgen.convert(pictures, folder / "plain", kind="kohya", image_format="png", workers=1)
        wdsgen.export(folder / "plain", folder / "files", to="folder")
        (subset,) = (folder / "files").rglob(f"{REPEATS}_*")
        return compare(
            run(family, models, [*own, str(subset.parent)], folder / "ours"), theirs, is_exact=False
        )
    flags += ["--dataset_class", "wdsgen.integrations.sd_scripts.SdScriptsDataset"]
    return compare(run(family, models, flags, folder / "ours", 2 if case == "two-processes" else 1), theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("checkout")
    parser.add_argument("cases", nargs="*", help=f"Default: {', '.join(CASES)}.")
    arguments = parser.parse_args()
    sys.path.append(arguments.checkout)
    torch.set_num_threads(1)  # a fork inherits no threads
    for module, _, _ in TRAINERS.values():
        import_module(module)
    for case in arguments.cases or CASES:
        with tempfile.TemporaryDirectory() as folder:
            largest = check(case, Path(folder))
        print(
            f"\n{case} agrees:", ", ".join(f"{key} {value:.0e}" for key, value in largest.items()), flush=True
        )


if __name__ == "__main__":
    main()
