"""The dataset TOML of musubi-tuner."""

import posixpath
from typing import Any, ClassVar

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.roles import Role
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.trainers.configs import Config, Configs
from wdsgen.sources.trainers.files import SubsetFiles
from wdsgen.sources.trainers.source import Filled, Trainer
from wdsgen.sources.trainers.subset import Subset, general_settings, split_settings, tables_under

_PLACES = ("image_directory", "video_directory", "image_jsonl_file", "video_jsonl_file")
_TYPES: dict[str, type] = {
    **dict.fromkeys((*_PLACES, "control_directory", "caption_extension"), str),
    "num_repeats": int,
    "multiple_target": bool,
}


class Musubi(Trainer):
    kind = "musubi"
    looks_for = "a dataset TOML of musubi-tuner"
    stages: ClassVar = {
        "enable_bucket": "aspect_buckets",
        "batch_size": "bucket_batch",
        "target_frames": "decode(frames=)",
    }

    def _datasets(self, listing: Listing, configs: Configs, files: SubsetFiles) -> list[list[Filled]]:
        config = self._dataset_config(configs)
        where, general = configs.where(config), general_settings(config.values)
        subsets = [
            _subset(general | dataset, configs, config, f"{where}, dataset {number}")
            for number, dataset in enumerate(tables_under(config.values, "datasets", where), 1)
        ]
        return [[(subset, files.samples(subset)) for subset in subsets]]


def _subset(settings: dict[str, Any], configs: Configs, config: Config, where: str) -> Subset:
    known, unstored = split_settings(settings, _TYPES, where)
    if known.get("multiple_target"):
        raise WdsgenError(
            f"{where} has multiple_target, and a sample has only one target. "
            "Remove the setting to store the first target alone."
        )
    is_video = "video_directory" in known or "video_jsonl_file" in known
    media = "video" if is_video else "image"
    common: dict[str, Any] = {
        "takes": (Role.VIDEO if is_video else Role.IMAGE,),
        "repeats": known.get("num_repeats", 1),
        "unstored": unstored,
    }
    if folder := known.get(f"{media}_directory"):
        return Subset(
            configs.resolve(folder, config),
            caption_extension=known.get("caption_extension", ""),
            needs_caption=True,
            control_folder=configs.resolve_optional(known.get("control_directory"), config),
            **common,
        )
    if not (path := known.get(f"{media}_jsonl_file")):
        raise WdsgenError(f"{where} names no data. Give it one of {', '.join(_PLACES)}.")
    table = configs.resolve(path, config)
    starts = (*configs.starts(config), posixpath.dirname(table), posixpath.join(config.folder, ".."))
    first, *others = dict.fromkeys(starts)
    columns = (f"{media}_path", f"{media}_path_0")
    return Subset(first, table=table, other_starts=tuple(others), path_columns=columns, **common)
