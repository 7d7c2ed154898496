"""A subset: the files in one folder or table, with their settings. Every trainer's config becomes these."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from wdsgen.inputs.roles import Role
from wdsgen.inputs.vocabulary import IMAGE_COLUMNS
from wdsgen.runtime.errors import WdsgenError

MOST_REPEATS = 1_000_000
_TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}


@dataclass(frozen=True)
class Subset:
    """Its paths start from the source's root, which is "". None means that there is no such path."""

    folder: str
    """Holds the samples. With a `table`, its paths start here."""
    table: str | None = None
    """A JSON or JSON Lines file that lists the samples."""
    other_starts: tuple[str, ...] = ()
    """Further folders from which the paths in `table` may start."""
    path_columns: Sequence[str] = IMAGE_COLUMNS
    """The names that the column of `table` with the samples' paths may have."""
    is_kohya_metadata: bool = False
    """If so, `table` may have tags, and paths without a suffix. Otherwise it may list control images."""
    takes: tuple[Role, ...] = (Role.IMAGE,)
    repeats: float = 1
    is_reg: bool = False
    split: str | None = None
    validation_split: float = 0.0
    validation_seed: int = 0

    caption_extension: str = ""
    caption_lists: str | None = None
    """A JSON file that maps file names to lists of captions, and replaces the caption files."""
    needs_caption: bool = False
    """A sample that has no caption file is left out."""
    class_tokens: str = ""
    caption_prefix: str = ""
    caption_suffix: str = ""
    caption_separator: str = ","
    all_lines: bool = False

    control_folder: str | None = None
    mask_folder: str | None = None
    default_mask: str | None = None
    needs_mask: bool = False
    """A sample that has no mask in `mask_folder` is unusable."""
    alpha_mask: bool = False

    unstored: Mapping[str, Any] = field(default_factory=dict)
    """The settings that act during training, such as shuffle_caption."""

    @property
    def noun(self) -> str:
        """What a message calls one of its samples."""
        if self.is_reg:
            return "regularisation image"
        if len(self.takes) > 1:
            return "file"
        return "video" if Role.VIDEO in self.takes else "image"


def tables_under(parent: Mapping[str, Any], header: str, where: str) -> list[dict[str, Any]]:
    """The TOML tables that are written as [[header]]."""
    tables = parent.get(header.rpartition(".")[2])
    if not tables or not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise WdsgenError(f"{where} has no [[{header}]]. Add one, with two pairs of brackets.")
    return tables


def general_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    general = config.get("general")
    return general if isinstance(general, dict) else {}


def split_settings(
    settings: Mapping[str, Any], types: Mapping[str, type], where: str
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The settings that `types` names, after checking their values, and all other settings."""
    known: dict[str, Any] = {}
    others = {}
    for key, value in settings.items():
        if key not in types:
            _refuse_misspelling(key, types, where)
            others[key] = value
        elif type(value) is types[key] or (type(value) is int and types[key] is float):
            known[key] = value
        else:
            raise WdsgenError(
                f"{where}: {key} must be {_TYPE_NAMES[types[key]]}, not {value!r}. Fix the file."
            )
    check_repeats(known.get("num_repeats", 1), where)
    return known, others


def check_repeats(repeats: float, where: str) -> None:
    if not 0 <= repeats <= MOST_REPEATS:
        raise WdsgenError(
            f"{where}: repeats must be from 0 to {MOST_REPEATS:,}, not {repeats:,}. Fix the number."
        )


def _refuse_misspelling(key: str, types: Mapping[str, type], where: str) -> None:
    """A misspelt num_repeats would otherwise leave the default in force."""
    spelling = "num_repeats" if key.lower() == "repeats" else key.lower().replace("-", "_")
    if meant := difflib.get_close_matches(spelling, types, 1, 0.9):
        raise WdsgenError(f"{where}: there is no setting {key}. Rename it to {meant[0]}.")
