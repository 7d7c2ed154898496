"""A file or folder, by path or fsspec URL."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from operator import attrgetter
from typing import IO, Any, cast

from wdsgen.runtime.errors import DamagedError, MissingError, StorageError, WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.storage import disk, traffic, urls
from wdsgen.storage.backend import Backend, backend_for, stamp_of
from wdsgen.storage.folders import Entry, is_page, linked_children, walk
from wdsgen.storage.http import Version, Write
from wdsgen.storage.hub.backend import HubBackend
from wdsgen.storage.hub.urls import split_repository
from wdsgen.storage.messages import explain

Url = str | os.PathLike[str]
Options = Mapping[str, Any] | None

_REQUESTS = 8
"""How many small requests run at once."""


@dataclass
class NewFile:
    """A file that is being written, and what it will be called."""

    file: IO[bytes]
    name: str = ""
    replaces: bool = True
    """Whether it takes the place of a local file of that name."""


class Location:
    """Picklable and safe across forks. Every failure is a `WdsgenError`; `str()` shows no secret."""

    url: str
    options: dict[str, Any]
    _typed_from: tuple[str, str] | None

    def __init__(self, url: "Url | Location", options: Options = None) -> None:
        if isinstance(url, Location):
            self.url, self.options, self._typed_from = url.url, url.options, url._typed_from
            return
        if not isinstance(url, str | os.PathLike) or not os.fspath(url):
            raise WdsgenError(f"Expected a path or URL, not {urls.redact(repr(url))}.")
        if not isinstance(options, Mapping | None):
            raise WdsgenError(
                f'storage_options must be a dict such as {{"anon": True}}, not a {type(options).__name__}.'
            )
        self.url = urls.normalise(url)
        self.options = dict(options or {})
        self._typed_from = _start_of(os.fspath(url)) if self.is_local else None

    def __str__(self) -> str:
        """A path that was typed from the working directory or from ~ is shown without the folders above."""
        if self._typed_from is None:
            return self.address
        outer, marks, path = self.address.rpartition("::") if not self.is_local else ("", "", self.url)
        start, shown = self._typed_from
        return outer + marks + os.path.normpath(os.path.join(shown, os.path.relpath(path, start)))

    def __repr__(self) -> str:
        return f"Location({str(self)!r})"

    def __truediv__(self, name: str) -> "Location":
        return self.at(urls.join(self.url, name))

    @property
    def address(self) -> str:
        """Its absolute path, or its URL without any secret."""
        return urls.shown(self.url)

    @property
    def enclosing(self) -> "Location":
        """The archive that this place lies in, or else the place itself."""
        return self.at(urls.innermost(self.url))

    def inside(self, protocol: str) -> "Location":
        """The top folder in this archive, for an fsspec protocol such as "zip"."""
        return self.at(f"{protocol}://::{self.url}")

    @property
    def parent(self) -> "Location":
        return self.at(urls.parent_and_name(self.url)[0])

    @property
    def name(self) -> str:
        return urls.parent_and_name(self.url)[1]

    @property
    def is_local(self) -> bool:
        """If so, `url` is an absolute path."""
        return urls.is_local(self.url)

    @property
    def repository(self) -> "Location | None":
        """The top folder of the repository on the Hugging Face Hub that this place lies in, if any."""
        found = split_repository(self.url)
        return Location(found[0], self.options) if found else None

    def name_within(self, folder: "Location") -> str | None:
        """This location's path from `folder`: "" for the folder itself, None if it lies elsewhere."""
        inner, outer = (
            (os.path.realpath(place.url) if place.is_local else place.url).rstrip("/") + "/"
            for place in (self, folder)
        )
        return inner[len(outer) : -1] if inner.startswith(outer) else None

    @contextmanager
    def explaining(self, doing: str, kind: type[Exception] = Exception) -> Iterator[None]:
        """Report a failure inside the block as a failure to `doing` ("read", "write") this file."""
        try:
            yield
        except (WdsgenError, CancelledError, MemoryError):
            raise
        except kind as error:
            # The original may quote a signed URL, so it is kept out of the traceback.
            failure = explain(self.url, self.options, doing, error)
            raise type(failure)(str(failure).replace(self.address, str(self))) from None

    def read(self, start: int = 0, stop: int | None = None, version: Version | None = None) -> bytes:
        """The bytes from `start` to `stop`, or to the end of the file if that comes first."""
        pieces: list[bytes] = []
        self.read_to(pieces.append, start, stop, version or Version())
        return b"".join(pieces)

    def read_to(self, write: Write, start: int, stop: int | None, version: Version) -> None:
        """Like `read`, a piece at a time."""
        if stop is not None and stop <= start:
            return
        try:
            with self.explaining("read"):
                if not self.is_local:
                    self._backend.read(self.url, start, stop, version, write)
                    return
                with open(self.url, "rb") as file:
                    status = os.fstat(file.fileno())
                    version.expect(status.st_size, str(status.st_mtime_ns))
                    file.seek(start)
                    data = file.read(-1 if stop is None else max(min(stop, status.st_size) - start, 0))
                    traffic.count(len(data))
                    write(data)
        except DamagedError as error:
            raise DamagedError(f"{self}: {error}. Restore the file and run again.") from None

    def entry(self) -> Entry | None:
        """This file's size and stamp, or None for a folder or a missing file."""
        with suppress(MissingError), self.explaining("read"):
            if self.is_local:
                status = os.stat(self.url)
                is_file = not os.path.isdir(self.url)
                return Entry(self.name, status.st_size, str(status.st_mtime_ns)) if is_file else None
            if urls.is_http(self.url):
                version = Version()
                # A server answers for a folder with a page that lists it.
                if is_page(self.read(0, 256, version)):
                    return None
                size = len(self.read()) if version.size is None else version.size
                return Entry(self.name, size, version.tag or "")
            info = self._backend.info(self.url)
            return Entry(self.name, info["size"], stamp_of(info)) if info["type"] == "file" else None
        return None

    def children(self) -> dict[str, bool]:
        """The names in this folder, and whether each is a folder. A missing folder has none."""
        with suppress(MissingError), self.explaining("list"):
            if self.is_local:
                with os.scandir(self.url) as scan:
                    return {entry.name: entry.is_dir() for entry in scan}
            if urls.is_http(self.url):
                page = self / ""
                return linked_children(page.url, page.read())
            found = self._backend.listing(self.url, deep=False)
            return {name.rstrip("/"): info["type"] == "directory" for name, info in found.items()}
        return {}

    def files(self) -> list[Entry]:
        """Every file below this folder, sorted by name. A missing folder has none."""
        with suppress(MissingError), self.explaining("list"):
            if self.is_local:
                return sorted(walk(self.url), key=attrgetter("name"))
            if urls.is_http(self.url):
                return sorted(self._linked_files())
            found = self._backend.listing(self.url, deep=True)
            # Consoles mark a folder with an empty object whose name ends in a slash.
            return sorted(
                Entry(name, info["size"], stamp_of(info))
                for name, info in found.items()
                if not name.endswith("/")
            )
        return []

    @contextmanager
    def new_file(self, *, staged: bool = False) -> Iterator[NewFile]:
        """Write a file in this folder, under the name that the block gives it.

        It appears whole or not at all, and is on stable storage when the block ends. On the Hub, a `staged`
        file is seen by this process alone until the next `flush`, or the next change that is not staged.
        """
        self._require_writable()
        if not self.is_local:
            # Any error in the block but an OSError is the caller's own.
            with (
                self.explaining("write", OSError),
                tempfile.NamedTemporaryFile(prefix="wdsgen-", buffering=1 << 20) as file,
            ):
                yield (new := NewFile(file))
                file.flush()
                target = self / new.name
                with target.explaining("write"):
                    self._backend.upload(target.url, file.name, staged=staged)
            return
        temporary = os.path.join(self.url, f"{uuid.uuid4().hex}.partial")
        with self.explaining("write", OSError):
            try:
                with disk.in_folder(self.url, lambda: open(temporary, "wb", buffering=2 << 20)) as local:
                    yield (new := NewFile(local))
                    local.flush()
                    disk.flush(local.fileno())
                (disk.rename if new.replaces else disk.link_if_absent)(temporary, (self / new.name).url)
            finally:
                with suppress(OSError):  # a mount that cannot rename may refuse this too, and hide the cause
                    os.remove(temporary)

    def write(self, data: bytes, *, staged: bool = False) -> None:
        with self.parent.new_file(staged=staged) as new:
            new.name = self.name
            new.file.write(data)

    def write_if_absent(self, data: bytes) -> bool:
        """Create this file unless it exists. Returns whether it now holds `data`."""
        self._require_writable()
        if self.is_local:
            with self.parent.new_file() as new:
                new.name, new.replaces = self.name, False
                new.file.write(data)
        elif not self.entry():  # which is all the protection that a store without conditional writes has
            with self.explaining("write"):
                self._backend.create(self.url, data)
        # Read back, since a request that was retried may have been refused for its own first try.
        try:
            return self.read() == data
        except MissingError:
            return False

    def move_to(self, target: "Location") -> None:
        """Rename this file, if it exists. In a bucket, that is a copy within the store and a delete."""
        if hub := self._hub:
            with self.explaining("move"):
                hub.move(self.url, target.url)
            return
        with suppress(MissingError), self.explaining("move"):
            if self.is_local:
                disk.rename(self.url, target.url)
            else:
                self._backend.copy(self.url, target.url)
        if target.entry():
            self.remove()

    def modified(self) -> float | None:
        """When this file was written, in seconds since 1970, if its storage tells."""
        with suppress(StorageError), self.explaining("read"):
            if self.is_local:
                return os.stat(self.url).st_mtime
            if not urls.is_http(self.url):
                return self._backend.ask(self.url, lambda fs, path: fs.modified(path)).timestamp()
            self.read(0, 1, version := Version())
            return version.modified
        return None

    def remove(self) -> None:
        """Delete this file, if it exists, and a local folder that this leaves empty."""
        with suppress(MissingError), self.explaining("delete"):
            if self.is_local:
                os.remove(self.url)
            else:
                self._backend.remove(self.url)
        if self.is_local:
            with suppress(OSError):
                os.rmdir(self.parent.url)

    def remove_tree(self) -> None:
        if self.is_local:
            shutil.rmtree(self.url, ignore_errors=True)  # what stays is tried again below, with its error
        places = [self / entry.name for entry in self.files()]
        with self.batch():
            list(ordered_map(Location.remove, places, threads=_REQUESTS, ahead=4 * _REQUESTS))

    @contextmanager
    def batch(self) -> Iterator[None]:
        """On the Hub, make the block's changes in as few commits as they fit in, by the block's end."""
        if not (hub := self._hub):
            yield
            return
        with ExitStack() as stack:
            stack.enter_context(hub.batch(self.url))
            yield
            with self.explaining("write"):
                stack.close()

    def flush(self) -> None:
        """Let other processes see the files that this one has staged."""
        if hub := self._hub:
            with self.explaining("write"):
                hub.flush(self.url)

    def hand_over(self) -> Any:
        """Give up this process's staged files, as a value to pickle for another process's `take_over`."""
        return hub.hand_over(self.url) if (hub := self._hub) else None

    def take_over(self, files: Any) -> None:
        """Make another process's staged files this one's, so that many workers share a commit."""
        if files and (hub := self._hub):
            with self.explaining("write"):
                hub.take_over(self.url, files)

    def _require_writable(self) -> None:
        if urls.is_http(self.url):
            raise WdsgenError(
                f"Cannot write {self}: a web server is for reading. Write to a folder or a bucket."
            )

    def _linked_files(self) -> Iterator[Entry]:
        children = self.children()
        # A page gives no sizes. A broken link is listed too, so that reading it fails by name.
        yield from ordered_map(
            lambda name: (self / name).entry() or Entry(name, 0, ""),
            [name for name, is_folder in children.items() if not is_folder],
            threads=_REQUESTS,
            ahead=4 * _REQUESTS,
        )
        for name in (name for name, is_folder in children.items() if is_folder):
            yield from (entry._replace(name=f"{name}/{entry.name}") for entry in (self / name).files())

    @property
    def _backend(self) -> Backend:
        return self._hub or backend_for(self.url, self.options)

    @property
    def _hub(self) -> HubBackend | None:
        if not split_repository(self.url):
            return None
        return cast(HubBackend, backend_for(self.url, self.options, HubBackend))

    def at(self, url: str) -> "Location":
        """Another place, by its absolute path or URL, with the same options."""
        other = object.__new__(Location)
        other.url, other.options, other._typed_from = url, self.options, self._typed_from
        return other


def _start_of(path: str) -> tuple[str, str] | None:
    """The folder that a relative path starts from, and how that is shown. None for any other path."""
    if path == "~" or path.startswith("~/"):
        return os.path.expanduser("~"), "~"
    return None if path.startswith(("/", "~")) or "://" in path else (os.getcwd(), "")
