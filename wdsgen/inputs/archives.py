"""Reading a zip or a tar as the folder that was packed into it."""

import io
import lzma
import posixpath
import tarfile
import tempfile
import weakref
import zlib
from contextlib import ExitStack
from typing import IO, Any, cast

import fsspec
from fsspec.archive import AbstractArchiveFileSystem

from wdsgen.format.tar import BLOCK, decompressed
from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import DamagedError, WdsgenError, cause_of
from wdsgen.storage.backend import stamp_of
from wdsgen.storage.location import Location

_LARGEST_UNPACKED = 4_000_000_000
"""The size limit for a compressed tar, which each worker unpacks to a temporary file in order to seek."""


class TooLargeError(WdsgenError):
    """A compressed tar is too large to be read as a folder."""


def as_folder(archive: Location) -> Location:
    """The root folder inside a .zip or a tar."""
    protocol = "zip" if archive.name.lower().endswith(".zip") else TarFolder.protocol
    return archive.inside(protocol)


class TarFolder(AbstractArchiveFileSystem):
    """The files in a tar, for fsspec.

    fsspec's own takes a cut tar for a whole one, searches all names at each read, and unpacks a compressed
    tar from its start at each step back.
    """

    protocol = "untar"
    root_marker = ""
    cachable = False

    def __init__(
        self, fo: str, target_protocol: str | None = None, target_options: Any = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self._files = ExitStack()
        weakref.finalize(self, self._files.close)
        packed = fsspec.open(fo, protocol=target_protocol, expand=False, **(target_options or {}))
        # A member's own time may be fixed, as in a reproducible tar, and so not change with its bytes.
        stamp = stamp_of(packed.fs.info(packed.path))
        self._name = posixpath.basename(packed.path)
        try:
            self._tar = tarfile.TarFile(fileobj=self._seekable(self._files.enter_context(packed)))
            members = self._tar.getmembers()
            _require_end_mark(self._tar)
        except (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError) as error:
            raise DamagedError(f"{self._name} is cut or damaged ({cause_of(error)}). Restore it.") from None
        self._members = {_path(member.name): member for member in members if not member.isdir()}
        self.dir_cache = {
            name: {"name": name, "size": 0, "type": "directory"} for name in self._all_dirnames(self._members)
        }
        for name, member in self._members.items():
            size = self._target(member).size
            self.dir_cache[name] = {"name": name, "size": size, "type": "file", "mtime": stamp}

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return super()._strip_protocol(path).lstrip("/")

    def find(self, path: str, *args: Any, **kwargs: Any) -> dict[str, Any]:
        """The details of every file below `path`, by name."""
        prefix = f"{path}/".lstrip("/")
        return {name: self.dir_cache[name] for name in self._members if name.startswith(prefix)}

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **kwargs: Any) -> bytes:
        member = self._members.get(path)
        if member is None or not (member := self._target(member)).isfile():
            raise FileNotFoundError(path)
        file = cast(IO[bytes], self._tar.extractfile(member))
        file.seek(start or 0)
        return file.read(-1 if end is None else end - (start or 0))

    def _get_dirs(self) -> None:
        """fsspec's hook for filling `dir_cache`, which is full from the start."""

    def _target(self, member: tarfile.TarInfo) -> tarfile.TarInfo:
        """The member that a link leads to. A link that leaves the tar stays a link, and cannot be read."""
        if not member.issym() and not member.islnk():
            return member
        folder = posixpath.dirname(member.name) if member.issym() else ""
        return self._members.get(posixpath.normpath(posixpath.join(folder, member.linkname)), member)

    def _seekable(self, file: Any) -> IO[bytes]:
        stream = io.BufferedReader(file)
        plain = decompressed(stream)
        if plain is stream:
            return stream
        unpacked = self._files.enter_context(tempfile.TemporaryFile(prefix="wdsgen-"))  # noqa: SIM115
        while piece := plain.read(1 << 20):
            unpacked.write(piece)
            if unpacked.tell() > _LARGEST_UNPACKED:
                raise TooLargeError(
                    f"{self._name} is a compressed folder of over {format_bytes(_LARGEST_UNPACKED)}. "
                    "Unpack it and convert the folder, or pass --from webdataset if it is a shard."
                )
        unpacked.seek(0)
        return unpacked


def _path(name: str) -> str:
    return posixpath.normpath(name).lstrip("/")


def _require_end_mark(tar: tarfile.TarFile) -> None:
    """`tarfile` takes a cut between members, or a bad header, for the end."""
    file = cast(IO[bytes], tar.fileobj)
    file.seek(tar.offset)
    rest = file.read(1 << 20)
    if len(rest) < BLOCK or rest.strip(b"\0"):
        raise tarfile.ReadError(f"no end mark at byte {tar.offset:,}")


fsspec.register_implementation(TarFolder.protocol, TarFolder, clobber=True)
