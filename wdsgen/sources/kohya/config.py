"""The subsets of a kohya sd-scripts data set: from its TOML, or from the names of its folders."""

import difflib
import posixpath
import re
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.splits import words_of
from wdsgen.inputs.text import ReadOptions, read_document
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.storage.location import Entry, Location

_MOST_REPEATS = 1_000_000
_SUBSETS = re.compile(rb"\[\[\s*datasets\s*\.\s*subsets\s*\]\]|\bsubsets\s*=\s*\[")
_REPEATS_AND_NAME = re.compile(r"(\d+)(?:_(.*))?", re.DOTALL)
_REGULARISATION_WORDS = {"reg", "regs", "regularization", "regularisation"}
_LARGEST_CONFIG = 1 << 20
_MOST_TRIED = 64


@dataclass(frozen=True)
class Subset:
    """A folder of images and its settings, under the names that kohya gives them."""

    image_dir: str = ""
    num_repeats: int = 1
    class_tokens: str = ""
    is_reg: bool = False
    alpha_mask: bool = False
    caption_extension: str = ""
    caption_prefix: str = ""
    caption_suffix: str = ""
    caption_separator: str = ","
    enable_wildcard: bool = False
    metadata_file: str = ""
    conditioning_data_dir: str = ""
    validation_split: float = 0.0
    validation_seed: int = 0
    others: Mapping[str, Any] = field(default_factory=dict)
    """The settings that act during training, such as shuffle_caption."""


_TYPES = {item.name: type(item.default) for item in fields(Subset) if item.name != "others"}


def config_files(listing: Listing) -> list[Entry]:
    """The TOML files that describe a data set, and not a training run."""
    files = [entry for entry in listing.ending(".toml") if entry.size <= _LARGEST_CONFIG]
    return [
        one
        for one in files[:_MOST_TRIED]
        if _SUBSETS.search((listing.root / one.name).read().replace(b"\0", b""))
    ]


def read_config(location: Location, size: int, reading: ReadOptions, defaults: Subset) -> list[list[Subset]]:
    """The subsets of each of the file's datasets. A setting is that of the innermost level that has it."""
    try:
        config = tomllib.loads(read_document(location, size, reading))
    except tomllib.TOMLDecodeError as error:
        is_escape = re.search(r"escape|hex", str(error), re.IGNORECASE)
        cure = "Put a Windows path in single quotes, as in 'C:\\data'" if is_escape else "Fix the file"
        raise WdsgenError(f"{location} is not valid TOML ({cause_of(error)}). {cure}.") from None
    general = config.get("general", {})
    datasets = []
    for number, dataset in enumerate(_tables(config, "datasets", str(location)), 1):
        where = f"{location}, dataset {number}"
        inherited = {**(general if isinstance(general, dict) else {}), **dataset}
        subsets = enumerate(_tables(dataset, "subsets", where), 1)
        del inherited["subsets"]
        datasets.append([_subset(inherited | own, defaults, f"{where}, subset {i}") for i, own in subsets])
    return datasets


def subsets_by_name(
    folders: Iterable[str], root_name: str, reg_dir: str | None, defaults: Subset
) -> list[Subset]:
    """A subset for each folder that is named REPEATS_TOKENS, and does not lie in another such folder."""
    subsets: list[Subset] = []
    for folder in sorted(folders):
        parent, name = posixpath.split(folder)
        match = _REPEATS_AND_NAME.fullmatch(name or root_name)
        # SRC's own name counts only if nothing in it does: 2024_june/ may well hold 10_dog/.
        if match and not any(one.image_dir and folder.startswith(f"{one.image_dir}/") for one in subsets):
            if reg_dir is None:
                is_reg = not _REGULARISATION_WORDS.isdisjoint(words_of(parent))
            else:
                is_reg = f"{folder}/".startswith(f"{reg_dir}/")
            repeats, tokens = _checked_repeats(int(match[1]), folder or root_name), match[2] or ""
            subsets.append(
                replace(defaults, image_dir=folder, num_repeats=repeats, class_tokens=tokens, is_reg=is_reg)
            )
    return [one for one in subsets if one.image_dir] or subsets


def _tables(parent: dict[str, Any], key: str, where: str) -> list[dict[str, Any]]:
    tables = parent.get(key)
    if not tables or not isinstance(tables, list) or not all(isinstance(one, dict) for one in tables):
        header = "datasets" if key == "datasets" else "datasets.subsets"
        raise WdsgenError(f"{where} has no [[{header}]]. Add one, with two pairs of brackets.")
    return tables


def _subset(settings: dict[str, Any], defaults: Subset, where: str) -> Subset:
    known = {key: value for key, value in settings.items() if key in _TYPES}
    others = {key: value for key, value in settings.items() if key not in _TYPES}
    for key, value in known.items():
        if type(value) is not _TYPES[key] and (type(value), _TYPES[key]) != (int, float):
            kind = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}[_TYPES[key]]
            raise WdsgenError(f"{where}: {key} must be {kind}, not {value!r}. Fix the file.")
    for key in others:  # a misspelt num_repeats must not leave the default in silence
        if meant := difflib.get_close_matches(key.lower().replace("-", "_"), _TYPES, 1, 0.9) or (
            ["num_repeats"] if key.lower() == "repeats" else []
        ):
            raise WdsgenError(f"{where}: there is no setting {key}. Rename it to {meant[0]}.")
    subset = replace(defaults, **known, others=others)
    if not subset.image_dir and not subset.metadata_file:
        raise WdsgenError(f"{where} has no image_dir. Name the folder of its images.")
    if not 0 <= subset.validation_split <= 1:
        raise WdsgenError(f"{where}: validation_split must be from 0 to 1, not {subset.validation_split}.")
    _checked_repeats(subset.num_repeats, where)
    return subset


def _checked_repeats(repeats: int, where: str) -> int:
    if not 0 <= repeats <= _MOST_REPEATS:
        raise WdsgenError(
            f"{where}: repeats must be from 0 to {_MOST_REPEATS:,}, not {repeats:,}. Fix the number."
        )
    return repeats
