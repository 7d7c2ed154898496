"""The names of a set's files and folders, from the set's own folder."""

import re
import uuid
from typing import Any

from wdsgen.runtime.errors import WdsgenError

HOME = ".wdsgen"
HEAD = f"{HOME}/manifest.json"
"""A copy of the newest manifest whose tars have been moved into place."""
VERSIONS = f"{HOME}/versions"
DATA = f"{HOME}/data"
"""Has a folder for each change, with the files that it wrote."""
RETIRED = f"{HOME}/retired"
"""Has the tars that only older versions use, out of other readers' sight."""
WORK = f"{HOME}/work"
"""Has what a rerun needs to go on with unfinished work."""
SCANS = f"{HOME}/scans"
"""Has what an interrupted `index` had read."""
ERASURES = f"{HOME}/erasures"
"""Has the record of each erasure, by its number."""
VIDEOS = f"{HOME}/videos"
"""Has the video files that samples are spans of."""
SKIPPED_LIST = f"{HOME}/skipped.jsonl"

_SPLIT = r"[A-Za-z0-9][A-Za-z0-9_-]*"
SHARD_NAME = re.compile(rf"({_SPLIT})/(\d{{6,}})\.tar")


def check_split_name(name: Any) -> str:
    if not isinstance(name, str) or not re.fullmatch(_SPLIT, name):
        raise WdsgenError(f"A split's name may have only ASCII letters, digits, _ and -, unlike {name!r}.")
    return name


def version_name(version: int) -> str:
    return f"{VERSIONS}/{version:06d}.json"


def shard_name(split: str, number: int) -> str:
    return f"{split}/{number:06d}.tar"


def wids_name(split: str) -> str:
    return f"{HOME}/{split}.wids.json"


def private_folder() -> str:
    """A folder for one change's files, which no other process uses."""
    return f"{DATA}/{uuid.uuid4().hex[:16]}"
