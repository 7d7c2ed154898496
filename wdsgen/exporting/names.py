"""File names that stay inside their folder, and mean one file on every disk."""

import re
import unicodedata
from functools import lru_cache

from xxhash import xxh3_64_hexdigest

from wdsgen.inputs.listing import is_litter
from wdsgen.inputs.vocabulary import MEDIA_SUFFIXES

_FILE_ORIGIN = re.compile(r"(.+?)\.(\w+)((?:, (?:span [^,]*|copy \d+))*)", re.DOTALL)
_UNSAFE = re.compile(r'[\x00-\x1f\x7f<>:"|?*\\\ud800-\udfff]')
_DEVICE = re.compile(r"(con|prn|aux|nul|com\d|lpt\d)(\.|$)", re.IGNORECASE)
_SUFFIX = re.compile(r"\.(?=[^\W\d]\w*$)")
_LONGEST = 180
"""In bytes. Disks take 255, and layouts add suffixes."""
_DEEPEST = 16


def original_stem(origin: str | None, key: str) -> str:
    """The path of a sample's source file without its suffix, or its key if it came from no file of its own.

    The origin "films/a.mp4, span 1.5-3" gives "films/a_span_1.5-3".
    """
    match = _FILE_ORIGIN.fullmatch(origin or "")
    if not match or f".{match[2].lower()}" not in MEDIA_SUFFIXES:
        return key
    return match[1] + re.sub(",? ", "_", match[3])


def safe_path(name: str) -> str:
    """The safe relative path that is nearest to this name. No part is hidden, since trainers skip those."""
    folder, _, last = name.rstrip("/").rpartition("/")
    return _safe_folder(folder) + _safe_part(last or "_")


def folded(path: str) -> str:
    """Equal for paths that some disk takes for one file, such as those of macOS and Windows."""
    return path.lower() if path.isascii() else unicodedata.normalize("NFD", path.upper().casefold())


def tag(text: str) -> str:
    """A short hash, to tell equal names apart."""
    return xxh3_64_hexdigest(ascii(text).encode())[:8]


@lru_cache(4096)
def _safe_folder(folder: str) -> str:
    """No folder ends in a suffix, so none has the name of a file."""
    parts = [_safe_part(_SUFFIX.sub("_", part)) for part in folder.split("/") if part not in ("", ".", "..")]
    return "".join(f"{part}/" for part in parts[-_DEEPEST:])


def _safe_part(part: str) -> str:
    safe = _UNSAFE.sub("_", part)
    if is_litter(safe) or _DEVICE.match(safe):
        safe = f"_{safe}"
    if len(safe.encode()) > _LONGEST:
        safe = f"{safe.encode()[: _LONGEST - 9].decode(errors='ignore')}-{tag(part)}"
    return f"{safe}_" if safe.endswith((".", " ")) else safe
