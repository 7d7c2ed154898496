"""Brace patterns and wildcards."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from urllib.parse import unquote

from braceexpand import braceexpand

from wdsgen.runtime.errors import MissingError, StorageError, WdsgenError
from wdsgen.storage import urls
from wdsgen.storage.location import Location, Options, Url

_WILDCARD = re.compile(r"[*?]|\[[^:]+\]")  # not the brackets of an IPv6 address
_RANGE = re.compile(r"(-?\d+|[A-Za-z])\.\.(-?\d+|[A-Za-z])(?:\.\.-?(\d+))?")
_MOST_NAMES = 1_000_000


def expand(pattern: Url | Location, options: Options = None) -> list[Location]:
    """The locations that a pattern names. A path that exists is taken literally."""
    whole = Location(pattern, options)
    if not ("{" in whole.url or _has_wildcard(whole)) or _exists(whole):
        return [whole]
    if _count_names(whole.url) > _MOST_NAMES:
        raise WdsgenError(
            f"{whole} stands for more than {_MOST_NAMES:,} names. "
            "Check its braces, or name the folder or use a * in their place."
        )
    try:
        names = list(braceexpand(whole.url, escape=False))
    except ValueError:  # the braces do not pair
        names = [whole.url]
    found: list[Location] = []
    for location in map(whole.at, names):
        matches = _glob(location) if _has_wildcard(location) and not _exists(location) else [location]
        if not matches:
            raise MissingError(f"Nothing matches {location}. Check the pattern.")
        found += matches
    return found


def _count_names(pattern: str) -> float:
    """How many names the braces expand to. braceexpand would build them all before it gave the first."""
    groups = [[1.0]]  # for each open brace, the count of each of its alternatives so far
    for token in re.split(r"([{},])", pattern):
        if token == "{":
            groups.append([1.0])
        elif len(groups) == 1:
            continue
        elif token == ",":
            groups[-1].append(1.0)
        elif token == "}":
            count = sum(groups.pop())
            groups[-1][-1] *= count
        elif match := _RANGE.fullmatch(token):
            first, last = (ord(end) if end.isalpha() else float(end) for end in match.group(1, 2))
            groups[-1][-1] *= min(abs(last - first), 1e18) // max(float(match[3] or 1), 1) + 1
    return groups[0][0]


def _has_wildcard(location: Location) -> bool:
    return bool(_WILDCARD.search(urls.split(location.url)[1]))


def _exists(location: Location) -> bool:
    if location.is_local:
        return os.path.exists(location.url)
    # A bucket that may be read but not listed refuses to say that a name is missing.
    with suppress(StorageError):
        return not urls.is_http(location.url) and bool(location.entry() or location.files())
    return False


def _glob(pattern: Location) -> list[Location]:
    """The matches, sorted. fsspec's glob is not used, since it passes over a folder that it fails to list."""
    before, path, after = urls.split(pattern.url)
    parts = path.rstrip("/").split("/")
    first = next(i for i, part in enumerate(parts) if _WILDCARD.search(part))
    folder = pattern.at(urls.normalise(before + "".join(f"{part}/" for part in parts[:first]) + after))
    rest = [unquote(part) if urls.is_http(pattern.url) else part for part in parts[first:]]
    found = {match.url: match for match in _matches(folder, rest)}
    return [found[url] for url in sorted(found)]


def _matches(folder: Location, parts: list[str]) -> Iterator[Location]:
    part, rest = parts[0], parts[1:]
    if part == "**":
        rest = rest or ["*"]
        for entry in folder.files():  # one listing, and safe from loops of links
            if _fits(entry.name.split("/"), [part, *rest]):
                yield folder / entry.name
        return
    for name, is_folder in folder.children().items():
        if _fits([name], [part]):
            if not rest:
                yield folder / name
            elif is_folder:
                yield from _matches(folder / name, rest)


def _fits(names: list[str], parts: list[str]) -> bool:
    """Whether a path matches a pattern, both cut at their slashes. Wildcards skip hidden names."""
    if not names or not parts:
        return not names and not parts
    is_hidden = names[0].startswith(".") and not parts[0].startswith(".")
    if parts[0] == "**":
        return _fits(names, parts[1:]) or (not is_hidden and _fits(names[1:], parts))
    is_match = names[0] == parts[0] or (not is_hidden and fnmatchcase(names[0], parts[0]))
    return is_match and _fits(names[1:], parts[1:])
