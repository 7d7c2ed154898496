"""Keeping the user's folders out of a set, since their names tell who made it, and for whom."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

from wdsgen.storage.location import Location

# An option's value may have a name before its path, as in source=/data/control.
_PATH = re.compile(r"(\w+=)?((?:/|~|\.\./|[\w+]+://).*)", re.DOTALL)


def with_short_paths(value: Any) -> Any:
    """A JSON value in which each text that is a path or a URL is cut down to its last part."""
    if isinstance(value, dict):
        return {key: with_short_paths(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_short_paths, value))
    if isinstance(value, str) and (match := _PATH.fullmatch(value)):
        return f"{match[1] or ''}.../{match[2].rstrip('/').rpartition('/')[2]}"
    return value


def paths_in(value: Any) -> Iterator[str]:
    """The texts in a JSON value that are paths or URLs."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from paths_in(item)
    elif isinstance(value, str) and (match := _PATH.fullmatch(value)):
        yield match[2]


def folders_above(places: Iterable[Location]) -> re.Pattern[str]:
    """Matches the folders above these places where a sentence mentions them, as typed or in full."""
    parents = [place.enclosing.parent for place in places]
    texts = {text.rstrip("/") for parent in parents for text in (str(parent), parent.address)} - {"", "."}
    choices = "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
    return re.compile(rf"(?<![\w./-])(?:{choices})/")
