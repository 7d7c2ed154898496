"""The record of an erasure: the one kind of change that alters the files of earlier versions.

An erasure writes every new file beside the old, and commits. All that is left then is to move and delete
files, as its record lists. That can be cut short, repeated, or done by two processes at once.
"""

import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from typing import Any

from wdsgen.format.paths import DATA, ERASURES, HOME, SHARD_NAME
from wdsgen.runtime.errors import DamagedError, DeniedError, MissingError
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage.location import Location

ERASURE_FOLDER = f"{DATA}/erase-"
"""How the name of an erasure's own folder starts."""


@dataclass(frozen=True)
class Erasure:
    """It holds nothing of the samples but their rows. Paths start from the set's folder."""

    folder: str
    """Where its files were written. No other erasure, of any set, has the same."""
    rows: dict[str, list[int]]
    """The erased rows of each fragment, by the fragment's id."""
    successors: dict[str, dict[str, Any]]
    """By the name of each side file that it deletes, the side file that takes its place."""
    copies: list[tuple[str, str]]
    """Each new manifest or list that has a fixed name: where it was written, and that name."""
    tars: list[tuple[str, str]]
    """Each new tar: where it was written, and where the tar that it replaces lies."""
    deleted: list[str]
    contents: list[str]
    """The ids under which a cache may keep the files that held the samples."""
    holders: list[str]
    """The files that it must leave, though they still hold the samples: indexed tars and shared films."""

    def stage(self, root: Location) -> None:
        (root / _staged(self.folder)).write(json.dumps(vars(self)).encode(), staged=True)


def read_erasure(root: Location, number: int) -> Erasure:
    """A set's erasures are numbered from 1. A record is there as soon as any old file may have gone."""
    location = root / _name(number)
    try:
        return Erasure(**json.loads(location.read()))
    except (ValueError, TypeError):
        raise DamagedError(f"{location} is damaged or was edited. Restore it.") from None


def has_erasure(root: Location, number: int) -> bool:
    """For a local set: whether that record exists. It is quick enough to ask for each sample."""
    return os.path.exists(f"{root.url}/{_name(number)}")


def erasures_after(root: Location, known: int) -> Iterator[Erasure]:
    """The records that follow the first `known` ones. It needs no listing."""
    for number in count(known + 1):
        try:
            yield read_erasure(root, number)
        except (MissingError, DeniedError):
            return


def successor_of(root: Location, name: str) -> dict[str, Any] | None:
    """The side file that erasures have put in the place of the one that had this name, if any."""
    found = None
    for erasure in erasures_after(root, 0):
        found = erasure.successors.get(found["name"] if found else name, found)
    return found


def finish_erasure(root: Location, number: int, folder: str, is_foreign: bool) -> None:
    """Carry out an erasure that has been committed."""

    def is_ours(path: str) -> bool:
        return path.startswith(f"{HOME}/") or (not is_foreign and bool(SHARD_NAME.fullmatch(path)))

    def move(paths: tuple[str, str]) -> None:
        if all(map(is_ours, paths)):
            (root / paths[0]).move_to(root / paths[1])

    move((_staged(folder), _name(number)))
    erasure, threads = read_erasure(root, number), 0 if root.is_local else 16
    # Manifests go first, since a new manifest finds its tars where they were written too.
    for moves in (erasure.copies, erasure.tars):
        list(ordered_map(move, moves, threads=threads, ahead=64))
    places = [root / path for path in erasure.deleted if is_ours(path)]
    list(ordered_map(Location.remove, places, threads=threads, ahead=64))


def _staged(folder: str) -> str:
    return f"{folder}/erasure.json"


def _name(number: int) -> str:
    return f"{ERASURES}/{number:06d}.json"
