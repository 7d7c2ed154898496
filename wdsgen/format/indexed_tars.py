"""Where another tool's tars lie, when their index is in another folder: the manifest's `shard_root`."""

import os

from wdsgen.storage.location import Location


def shard_root_of(home: Location, tars: Location) -> str | None:
    """What the index in `home` records of the folder of its tars.

    Where both lie in one local folder, it is a path from `home`, which names no folder above them.
    """
    if tars.name_within(home) == "":
        return None
    if home.is_local and tars.is_local:
        own, theirs = os.path.realpath(home.url), os.path.realpath(tars.url)
        if os.path.commonpath([own, theirs]) != "/":
            return os.path.join(".", os.path.relpath(theirs, own))
    return tars.url


def tars_folder(home: Location, shard_root: str | None) -> Location:
    """The folder that the names of indexed tars start from. They are only ever read."""
    if shard_root is None:
        return Location(home)
    if not shard_root.startswith("./"):
        return Location(shard_root, home.options)
    folder = Location(home)
    if home.is_local and os.path.realpath(home.url) != home.url:
        folder = Location(os.path.realpath(home.url))
    for part in shard_root.split("/")[1:]:
        folder = folder.parent if part == ".." else folder / part
    return folder
