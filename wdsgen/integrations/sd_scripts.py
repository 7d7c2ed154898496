"""A set as the `--dataset_class` of kohya's sd-scripts."""

import json
import os
import sys
from argparse import Namespace
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from wdsgen import (
    Dataset,
    Loader,
    Mixture,
    WdsgenError,
    bucket_batch,
    cfg_dropout,
    decode,
    pick_caption,
    sample_latents,
)
from wdsgen.integrations import sd_scripts_checks as checks
from wdsgen.loader.frameworks.instances import live_instances

_SIZES = {
    "original_sizes_hw": "original_size",
    "crop_top_lefts": "crop_top_left",
    "target_sizes_hw": "target_size",
}
_CELL = 8
"""The pixels on each side of a latent cell, in all the families that the class serves."""


class SdScriptsDataset(torch.utils.data.Dataset[dict[str, Any]]):
    """Feeds an encoded set to sd-scripts' trainers for SD, SDXL and FLUX.1. Each item is a whole batch.

    The environment variable WDSGEN_SET names the set. WDSGEN_SPLIT, WDSGEN_WHERE, WDSGEN_VERSION,
    WDSGEN_STORAGE_OPTIONS (JSON) and WDSGEN_CACHE_DIR are optional. All else follows the script's own flags.
    """

    def __init__(self, tokenizer: Any, max_token_length: Any, resolution: Any, debug_dataset: bool) -> None:
        # The script passes only these four values, so its other flags are looked up.
        parsed = [one for one in live_instances(Namespace) if vars(one).get("dataset_class")]
        self._flags = flags = checks.Flags(**vars(_only(parsed, "sets of flags")) | {"dataset_class": None})
        script = Path(sys.argv[0]).name
        strategy = import_module("library.strategy_base").TokenizeStrategy.get_strategy()
        self._family = checks.family_of_script(script, strategy)
        self._uses_stored_text = bool(
            flags.cache_text_encoder_outputs or flags.cache_text_encoder_outputs_to_disk
        )
        checks.check_flags(flags)
        self._set = _opened(flags, _version())
        checks.check_latents(self._set, self._family, flags)
        self._resolutions = _resolutions(self._set)
        checks.check_resolution(self._set, self._resolutions, flags)
        checks.check_masks(self._set, script, flags)
        if self._uses_stored_text:
            checks.check_stored_text(self._set, self._family, flags)
        self._epoch: Any = None
        self._stock = import_module("library.train_util").MinimalDataset(resolution, 1.0, debug_dataset)
        self._plan(flags.seed or 0)

    def __getattr__(self, name: str) -> Any:
        """The script's own `MinimalDataset` holds what it logs, and takes the calls that need no set."""
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._stock, name)

    def __len__(self) -> int:
        """A multiple of the processes, or Accelerate would fill the last step with repeats that count."""
        processes = torch.distributed.get_world_size() if _is_distributed() else 1
        return len(self._batches) + -len(self._batches) % processes

    def __getitem__(self, index: int) -> dict[str, Any]:
        # The script's collator calls set_current_epoch only after it has an item, which is too late.
        self._stock.set_current_epoch(self._epoch.value)
        self._batches.set_epoch(max(self._epoch.value - 1, 0))
        batch = self._batches[index % len(self._batches)]
        weights = batch["valid"].float() * (index < len(self._batches))
        if "is_reg" in batch:
            weights[batch["is_reg"]] *= self._flags.prior_loss_weight
        captions = self._captions(batch)
        tokens = list(self._stock.tokenize_strategy.tokenize(captions))
        return _sizes(batch) | {
            "latents": batch["latents"].float(),
            "images": None,
            "captions": captions,
            "input_ids_list": tokens,
            "text_encoder_outputs_list": self._text(batch, tokens) if self._uses_stored_text else None,
            "loss_weights": weights,
            "alpha_masks": batch["loss_mask"][:, 0] if "loss_mask" in batch else None,
            "network_multipliers": torch.ones(len(weights)),
            "image_keys": batch["__key__"],
        }

    def set_current_strategies(self) -> None:
        """The script's last call before it makes its DataLoader. By now its processes are connected."""
        self._stock.set_current_strategies()
        collators = live_instances(import_module("library.train_util").collator_class)
        self._epoch = _only(collators, "collators").current_epoch
        if self._uses_stored_text and self._family == checks.FLUX:
            checks.check_t5_length(self._set, self._stock.tokenize_strategy.t5xxl_max_length)
        if _is_distributed():
            # Without --seed each process draws its own, and would cut the set into other batches.
            agreed = [self._flags.seed or 0, self._set.version]
            torch.distributed.broadcast_object_list(agreed)
            self._set = _opened(self._flags, agreed[1])
            self._plan(agreed[0])

    def verify_bucket_reso_steps(self, min_steps: int) -> None:
        for width, height in self.get_resolutions():
            if width % min_steps or height % min_steps:
                raise WdsgenError(
                    f"{self._set!r} has latents of {width}x{height} pixels, and this script needs "
                    f"multiples of {min_steps}. Encode it again with such a --size or --aspect-buckets."
                )

    def get_resolutions(self) -> list[tuple[int, int]]:
        return self._resolutions

    def is_latent_cacheable(self) -> bool:
        return True

    def is_text_encoder_output_cacheable(self, cache_supports_dropout: bool = False) -> bool:
        return True

    def new_cache_latents(self, model: Any, accelerator: Any) -> None:
        """The set is the cache."""

    def new_cache_text_encoder_outputs(self, models: Any, accelerator: Any) -> None:
        """The set is the cache."""

    def _plan(self, seed: int) -> None:
        flags, dataset = self._flags, self._set
        wanted = {"latents", "latents_std", "caption", "loss_mask", "is_reg", *_SIZES.values()}
        wanted |= {"text", "mask", "pooled"} if self._uses_stored_text else {"meta"}
        # The scripts for SD and SDXL scale the latents themselves.
        scaling: dict[str, Any] = {} if self._family == checks.FLUX else {"scale": 1, "shift": 0}
        stages = [
            bucket_batch(flags.train_batch_size, tail="short"),
            decode(fields=wanted & set(dataset.fields), flip=bool(flags.flip_aug)),
            sample_latents(**scaling),
        ]
        if dataset.variants["captions"] > 1 or (
            "meta" in wanted and {"meta", "caption"} <= set(dataset.fields)
        ):
            stages.append(pick_caption())
        if self._uses_stored_text and flags.caption_dropout_rate:
            stages.append(cfg_dropout(flags.caption_dropout_rate))
        repeats = flags.dataset_repeats or 1
        source = dataset if repeats == 1 else Mixture([dataset], repeats=[repeats])
        loader = Loader(source, *stages, seed=seed, rank=0, world_size=1)
        self._batches = loader.as_dataset()
        self._stock.batch_size = flags.train_batch_size
        self._stock.num_train_images = sum(bucket.samples for bucket in loader.summary().buckets)
        self._stock.img_count, self._stock.num_repeats = len(dataset), repeats
        self._stock.image_dir = "wdsgen"

    def _captions(self, batch: dict[str, Any]) -> list[str]:
        captions: list[str] = batch.get("caption") or [""] * len(batch["valid"])
        if self._uses_stored_text:
            return captions
        if not self._flags.enable_wildcard:  # the script would keep only the first line
            captions = [" ".join(caption.splitlines()) for caption in captions]
        return [self._stock.process_caption(self._flags, caption) for caption in captions]

    def _text(self, batch: dict[str, Any], tokens: list[torch.Tensor]) -> list[torch.Tensor]:
        text, pooled = batch["text"].float(), batch["pooled"].float()
        if self._family == checks.FLUX:
            return [pooled, text, torch.zeros(*text.shape[:2], 3), tokens[2]]
        # SDXL's two encoders are stored side by side, and the second is as wide as its pooled vector.
        return [text[..., : -pooled.shape[1]], text[..., -pooled.shape[1] :], pooled]


def _only(found: list[Any], what: str) -> Any:
    if len(found) != 1:
        raise WdsgenError(
            f"SdScriptsDataset found {len(found)} {what} of sd-scripts in this process, and needs one. "
            "Run one script, with this class as its --dataset_class. Elsewhere, use Loader.as_dataset()."
        )
    return found[0]


def _is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def _version() -> int | None:
    given = os.environ.get("WDSGEN_VERSION")
    if given and not given.isdecimal():
        raise WdsgenError(f"WDSGEN_VERSION is {given!r}. Give a number that `wdsgen history` lists.")
    return int(given) if given else None


def _opened(flags: Namespace, version: int | None) -> Dataset:
    url = os.environ.get("WDSGEN_SET")
    if not url:
        raise WdsgenError(
            "sd-scripts gives its dataset class no path. Set WDSGEN_SET to the set's folder or URL."
        )
    try:
        storage_options = json.loads(os.environ.get("WDSGEN_STORAGE_OPTIONS") or "{}")
    except ValueError:
        storage_options = None
    if not isinstance(storage_options, dict):  # the value may hold secrets, so it is not shown
        raise WdsgenError('WDSGEN_STORAGE_OPTIONS must be a JSON object, such as {"anon": true}.')
    split = os.environ.get("WDSGEN_SPLIT") or "train"
    options: dict[str, Any] = {"version": version, "storage_options": storage_options or None}
    options["where"] = os.environ.get("WDSGEN_WHERE") or None
    options["cache_dir"] = os.environ.get("WDSGEN_CACHE_DIR") or None
    dataset = Dataset(url, split, **options)
    if flags.resolution and flags.resolution[0] in dataset.variants["resolutions"]:
        return Dataset(url, split, resolution=flags.resolution[0], **options)
    return dataset


def _resolutions(dataset: Dataset) -> list[tuple[int, int]]:
    """The width and height, in pixels, of each bucket."""
    found = set()

    def noting_batch_size(grid: tuple[int, int]) -> int:
        found.add((_CELL * grid[0], _CELL * grid[1]))
        return 1

    Loader(
        dataset, bucket_batch(noting_batch_size), decode(fields=["latents"]), rank=0, world_size=1
    ).summary()
    return sorted(found)


def _sizes(batch: dict[str, Any]) -> dict[str, Any]:
    """SDXL's size conditioning. Where the set has none, a picture counts as uncropped."""
    size = torch.tensor(batch["latents"].shape[-2:]).repeat(len(batch["latents"]), 1) * _CELL
    plain = {"original_size": size, "crop_top_left": torch.zeros_like(size), "target_size": size}
    return {theirs: batch.get(ours, plain[ours]) for theirs, ours in _SIZES.items()}
