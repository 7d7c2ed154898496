"""Listing a folder on disk, or a folder that a web server shows as a page of links."""

import html
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

from wdsgen.runtime.stable import stable_form

_LINK = re.compile(r"""<a\s[^>]*?\bhref\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)

SPECIAL = "special"
"""The stamp of a pipe, a socket or a device, which may never answer a read."""


@stable_form("Entry", "name size stamp")
class Entry(NamedTuple):
    """A file found in a folder."""

    name: str
    """Its path from the listed folder, with forward slashes."""
    size: int
    stamp: str
    """Changes when the file does."""


def walk(folder: str, prefix: str = "", above: frozenset[str] = frozenset()) -> Iterator[Entry]:
    """Every file below a local folder. Links are followed, unless they form a loop."""
    if (real := os.path.realpath(folder)) in above:
        return
    entries = []
    with suppress(FileNotFoundError), os.scandir(folder) as scan:  # another worker may have just removed it
        entries = list(scan)
    for entry in entries:
        if entry.is_dir():
            yield from walk(entry.path, f"{prefix}{entry.name}/", above | {real})
        elif not entry.is_file() and is_special(entry.path):
            yield Entry(prefix + entry.name, 0, SPECIAL)
        else:
            # A broken link is listed too, so that reading it fails by name.
            with suppress(FileNotFoundError):
                status = entry.stat(follow_symlinks=entry.is_file())
                yield Entry(prefix + entry.name, status.st_size, str(status.st_mtime_ns))


def is_special(path: str) -> bool:
    """Whether a local path leads to a pipe, a socket or a device."""
    return os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)


def is_page(start: bytes) -> bool:
    return start.lstrip().lower().startswith((b"<!doctype html", b"<html", b"<pre>"))


def linked_children(url: str, page: bytes) -> dict[str, bool]:
    """The names that a folder's page links to within it, and whether each is a folder."""
    base = urlsplit(url)
    folder, children = unquote(base.path), {}
    for quotings in _LINK.findall(page.decode(errors="replace")):
        link = urlsplit(urljoin(url, html.unescape("".join(quotings))))
        name, slash, _ = unquote(link.path).removeprefix(folder).partition("/")
        if link.hostname == base.hostname and unquote(link.path).startswith(folder) and name.strip("."):
            children[name] = bool(slash)
    return children
