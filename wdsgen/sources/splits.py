"""Telling from files' names which split each belongs to."""

import re
from collections.abc import Iterable

from wdsgen.sources.paths import SPLITS

_IN_FILE_NAME = re.compile(rf"(?:^|[-_.])({'|'.join(SPLITS)})(?:[-_.]?\d|\.[a-z.\d]+$)")


def splits_of(names: Iterable[str]) -> dict[str, str | None]:
    """By a folder, as in val/0.tar, or else by the files' own names, as in val-00000-of-00002.parquet.

    Files that all say the same are one set, and no split of it.
    """
    parts = {name: name.lower().split("/") for name in names}
    splits = {
        name: next((SPLITS[folder] for folder in path[:-1] if folder in SPLITS), None)
        for name, path in parts.items()
    }
    if not any(splits.values()):
        matches = {name: _IN_FILE_NAME.search(path[-1]) for name, path in parts.items()}
        if all(matches.values()):  # in one name of many, such a word may mean anything
            splits = {name: SPLITS[match[1]] for name, match in matches.items() if match}
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(parts)
