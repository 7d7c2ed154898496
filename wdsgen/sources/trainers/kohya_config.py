"""The subsets of a dataset for kohya's sd-scripts: from its configs, or from the names of its folders."""

import posixpath
import re
from collections.abc import Iterable
from typing import Any

from wdsgen.inputs.splits import words_of
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.trainers.configs import Config, Configs
from wdsgen.sources.trainers.subset import (
    Subset,
    check_repeats,
    general_settings,
    split_settings,
    tables_under,
)

Settings = dict[str, Any]
"""Settings under the names that kohya gives them."""

_TRAINING_TYPES: dict[str, type] = {
    **dict.fromkeys(("caption_extension", "caption_prefix", "caption_suffix", "caption_separator"), str),
    **dict.fromkeys(("alpha_mask", "enable_wildcard"), bool),
    **dict.fromkeys(("num_repeats", "validation_seed"), int),
    "validation_split": float,
}
"""The settings that a training config gives to each subset that does not set them."""
_SUBSET_TYPES: dict[str, type] = {
    **_TRAINING_TYPES,
    **dict.fromkeys(("image_dir", "metadata_file", "conditioning_data_dir", "class_tokens"), str),
    "is_reg": bool,
}
FOLDER_SETTINGS = ("train_data_dir", "reg_data_dir", "in_json", "conditioning_data_dir")
"""How a training config names its data when there is no dataset config."""
_OTHER_NAMES = {"dataset_repeats": "num_repeats", "caption_extention": "caption_extension"}
_REPEATS_AND_NAME = re.compile(r"(\d+)(?:_(.*))?", re.DOTALL)
_REGULARISATION_WORDS = {"reg", "regs", "regularization", "regularisation"}


def training_settings(configs: Configs, options: Settings) -> Settings:
    """The settings of the training configs that bear on the data. As on a command line, `options` win."""
    types = {**_TRAINING_TYPES, "masked_loss": bool}
    defaults = {"num_repeats": 1, "caption_separator": ","}
    found: list[Settings] = []
    for config in configs.training:
        arguments = {_OTHER_NAMES.get(key, key): value for key, value in config.arguments.items()}
        wanted = {key: arguments[key] for key in types if key in arguments and key not in options}
        known, _ = split_settings(wanted, types, configs.where(config))
        found.append({key: value for key, value in known.items() if value and value != defaults.get(key)})
        if differing := [key for key in types if found[0].get(key) != found[-1].get(key)]:
            raise WdsgenError(
                f"{configs.where(configs.training[0])} and {config.name} differ in {differing[0]}. "
                "Give one of them as SRC."
            )
    return (found[0] if found else {}) | options


def read_datasets(
    configs: Configs, config: Config, training: Settings
) -> tuple[list[list[Subset]], list[str]]:
    """The subsets of each dataset, and the paths of those that kohya ignores as duplicates.

    A setting is that of the innermost level that has it: subset, dataset, [general], training config.
    """
    file, datasets, duplicates = configs.where(config), [], []
    for number, dataset in enumerate(tables_under(config.values, "datasets", file), 1):
        where = f"{file}, dataset {number}"
        tables = tables_under(dataset, "datasets.subsets", where)
        inherited = general_settings(config.values) | dataset
        del inherited["subsets"]
        subsets: dict[str | int, Subset] = {}
        paths_seen = set()
        for i, table in enumerate(tables, 1):
            known, unstored = split_settings(inherited | table, _SUBSET_TYPES, f"{where}, subset {i}")
            path = known.get("metadata_file") or known.get("image_dir")
            if not path:
                raise WdsgenError(f"{where}, subset {i} has no image_dir. Name the folder of its images.")
            settings = training | known
            if not settings.get("num_repeats", 1):
                subsets[i] = subset_at(configs, config, settings, unstored)
                continue
            # kohya compares paths as they are typed, and keeps the first subset. img/ after img passes that
            # check, and its images then replace those of img.
            if path.rstrip("/") in subsets:
                duplicates.append(path)
            if path not in paths_seen:
                subsets[path.rstrip("/")] = subset_at(configs, config, settings, unstored)
            paths_seen.add(path)
        datasets.append(list(subsets.values()))
    return datasets, duplicates


def subset_at(configs: Configs, config: Config, settings: Settings, unstored: Settings) -> Subset:
    """The subset with these settings, whose paths are typed in `config`."""
    if not 0 <= (share := settings.get("validation_split", 0)) <= 1:
        raise WdsgenError(f"{configs.where(config)}: validation_split must be from 0 to 1, not {share}.")
    table = configs.resolve_optional(settings.get("metadata_file"), config)
    folder = configs.resolve_optional(settings.get("image_dir"), config)
    conditioning = configs.resolve_optional(settings.get("conditioning_data_dir"), config)
    if folder is None:
        folder = posixpath.dirname(table or "")
    paths: Settings = {"table": table, "unstored": unstored}
    if settings.get("masked_loss"):
        paths |= {"mask_folder": conditioning, "needs_mask": True}
    else:
        paths["control_folder"] = conditioning
    return _subset(folder, settings, **paths)


def subsets_by_name(
    folders: Iterable[str], root_name: str, reg_dir: str | None, training: Settings
) -> list[Subset]:
    """A subset for each folder that is named REPEATS_TOKENS, and does not lie in another such folder.

    Args:
        reg_dir: The folder that holds the regularisation subsets. If None, it is told by its name.
    """
    subsets: list[Subset] = []
    for folder in sorted(folders):
        parent, name = posixpath.split(folder)
        match = _REPEATS_AND_NAME.fullmatch(name or root_name)
        if not match or any(outer.folder and folder.startswith(f"{outer.folder}/") for outer in subsets):
            continue
        if reg_dir is None:
            is_reg = not _REGULARISATION_WORDS.isdisjoint(words_of(parent))
        else:
            is_reg = f"{folder}/".startswith(f"{reg_dir}/")
        check_repeats(int(match[1]), folder or root_name)
        from_name = {"num_repeats": int(match[1]), "class_tokens": match[2] or "", "is_reg": is_reg}
        subsets.append(_subset(folder, training | from_name))
    # The name of SRC counts only if no folder in it does: 2024_june/ may well hold 10_dog/.
    return [subset for subset in subsets if subset.folder] or subsets


def _subset(folder: str, settings: Settings, **others: Any) -> Subset:
    same_names = (
        *("is_reg", "class_tokens", "alpha_mask", "validation_split", "validation_seed"),
        *("caption_extension", "caption_prefix", "caption_suffix", "caption_separator"),
    )
    return Subset(
        folder,
        repeats=settings.get("num_repeats", 1),
        all_lines=settings.get("enable_wildcard", False),
        is_kohya_metadata=True,
        **{key: settings[key] for key in same_names if key in settings},
        **others,
    )
