"""Changes to local files that survive a power cut, even while another process removes empty folders."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_UNSUPPORTED = (errno.EPERM, errno.ENOTSUP, errno.ENOSYS, errno.EINVAL)
"""What FAT and the mounts of buckets answer to a hard link, or to flushing a folder."""


class NoRename(OSError):
    """The file system cannot rename files. Mountpoint for Amazon S3 is an example."""


def in_folder(folder: str, action: Callable[[], T]) -> T:
    """Run `action`, which creates a name in `folder`, and make the folder if it is missing."""
    for _ in range(8):
        with suppress(FileNotFoundError):
            _make_folder(folder)
            return action()
    _make_folder(folder)
    return action()


def rename(source: str, target: str) -> None:
    os.lstat(source)  # so that no folder is made for a file that is not there
    in_folder(os.path.dirname(target), lambda: _replace_file(source, target))
    flush_folder(os.path.dirname(target))


def link_if_absent(source: str, target: str) -> None:
    """Give a file a second name, unless that is taken. Unlike a lock, this holds between the nodes of NFS."""
    try:
        os.link(source, target)
    except FileExistsError:
        return
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        if not os.path.exists(target):
            _replace_file(source, target)
    flush_folder(os.path.dirname(target))


def flush(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise


def flush_folder(folder: str) -> None:
    with suppress(FileNotFoundError):  # emptied and removed since
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            flush(descriptor)
        finally:
            os.close(descriptor)


def _replace_file(source: str, target: str) -> None:
    try:
        os.replace(source, target)
    except OSError as error:
        if error.errno in _UNSUPPORTED:
            raise NoRename(error.errno, error.strerror) from None
        raise


def _make_folder(folder: str) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder))
        with suppress(FileExistsError):
            os.mkdir(folder)
        with suppress(PermissionError):  # a folder above the set may be ours to enter but not to read
            flush_folder(os.path.dirname(folder))
