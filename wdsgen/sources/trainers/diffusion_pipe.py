"""The dataset TOML of diffusion-pipe, and the evaluation datasets that its training config names."""

import posixpath
from collections.abc import Iterator
from typing import ClassVar

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.roles import Role
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.summary import examples
from wdsgen.sources.trainers.configs import Config, Configs, given_toml
from wdsgen.sources.trainers.files import SubsetFiles
from wdsgen.sources.trainers.source import Filled, Trainer
from wdsgen.sources.trainers.subset import Subset, split_settings, tables_under

_PATHS = ("path", "mask_path", "default_mask_file", "control_path")
"""The settings that count only in a [[directory]]. All others may also stand at the top of the file."""
_TYPES: dict[str, type] = {
    **dict.fromkeys((*_PATHS, "caption_prefix"), str),
    "num_repeats": float,
    "skip_empty_caption": bool,
}


class DiffusionPipe(Trainer):
    kind = "diffusion-pipe"
    looks_for = "a dataset TOML of diffusion-pipe"
    caption_advice = "Give each file a .txt file of the same name, or an entry in captions.json."
    stages: ClassVar = {
        "enable_ar_bucket": "aspect_buckets",
        "frame_buckets": "decode(frames=)",
        "shuffle_tags": "shuffle_tags",
        "cache_shuffle_num": "shuffle_tags",
    }

    def _datasets(self, listing: Listing, configs: Configs, files: SubsetFiles) -> list[list[Filled]]:
        dataset = self._dataset_config(configs)
        subsets = list(self._subsets(dataset, configs, files, split=None))
        given = given_toml(listing)
        if not given or given.name != dataset.name:  # a dataset TOML that is given as SRC is read alone
            for config in _evaluation_configs(configs):
                self.note(f"The subsets of {config.name} are the split val.")
                subsets += self._subsets(config, configs, files, split="val")
        return [[(subset, files.with_masks(subset, files.samples(subset))) for subset in subsets]]

    def _subsets(
        self, config: Config, configs: Configs, files: SubsetFiles, split: str | None
    ) -> Iterator[Subset]:
        file = configs.where(config)
        inherited = {key: value for key, value in config.values.items() if key not in (*_PATHS, "directory")}
        if misplaced := [key for key in _PATHS if key in config.values]:
            self.note(
                f"As in diffusion-pipe, {examples(misplaced)} at the top of {config.name} has no effect. "
                "Move it into a [[directory]].",
                is_warning=True,
            )
        for number, directory in enumerate(tables_under(config.values, "directory", file), 1):
            where = f"{file}, directory {number}"
            known, unstored = split_settings(inherited | directory, _TYPES, where)
            if not known.get("path"):
                raise WdsgenError(f"{where} has no path. Name the folder of its images or videos.")
            folder = configs.resolve(known["path"], config)
            names = [entry.name for entry in files.files_in(folder)]
            if tars := [name for name in names if name.endswith(".tar")]:
                self.note(f"The samples in {examples(tars)} are left out. Unpack them.", is_warning=True)
            caption_lists = posixpath.join(folder, "captions.json")
            if caption_lists in names:
                self.note(
                    "Each caption in captions.json adds a repeat, and is an alternative for pick_caption."
                )
            yield Subset(
                folder,
                takes=(Role.IMAGE, Role.VIDEO),
                repeats=known.get("num_repeats", 1),
                split=split,
                caption_extension=".txt",
                caption_lists=caption_lists if caption_lists in names else None,
                needs_caption=known.get("skip_empty_caption", True),
                caption_prefix=known.get("caption_prefix", ""),
                control_folder=configs.resolve_optional(known.get("control_path"), config),
                mask_folder=configs.resolve_optional(known.get("mask_path"), config),
                default_mask=configs.resolve_optional(known.get("default_mask_file"), config),
                unstored=unstored,
            )


def _evaluation_configs(configs: Configs) -> list[Config]:
    found = {}
    for training in configs.training:
        entries = training.values.get("eval_datasets", [])
        for entry in entries if isinstance(entries, list) else [entries]:
            path = entry.get("config") if isinstance(entry, dict) else entry
            if not isinstance(path, str):
                raise WdsgenError(
                    f"{configs.where(training)}: an entry of eval_datasets has no config. Name its TOML."
                )
            config = configs.read_named(path, training)
            found[config.name] = config
    return list(found.values())
