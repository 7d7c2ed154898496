"""The SHA-256 of a model's files, in a folder or on the hub. The hub names large files by the same digest."""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from xxhash import xxh3_128_hexdigest

from wdsgen.encoding.models.files.stored import Tensors
from wdsgen.encoding.models.pretrained import Pretrained, library

_WORTH_CACHING = 64 << 20
_SHA256 = re.compile("[0-9a-f]{64}")


def small_file(files: Pretrained, name: str) -> Path | None:
    """The local path of a file of the model, which is fetched if need be. None if there is no such file."""
    if files.is_local:
        path = Path(files.root, name)
        return path if path.is_file() else None
    try:
        inside = posixpath.join(files.subfolder, name)
        return Path(library("huggingface_hub").hf_hub_download(files.root, inside, revision=files.revision))
    except Exception:  # the hub raises many kinds, and mirrors answer 403 for a missing file
        return None


def file_digest(files: Pretrained, name: str) -> str | None:
    """None if the model has no such file. Weights on the hub are not fetched for it."""
    if not files.is_local:
        hub, inside = library("huggingface_hub"), posixpath.join(files.subfolder, name)
        if hub.try_to_load_from_cache(files.root, inside, revision=files.revision) is None:
            try:
                url = hub.hf_hub_url(files.root, inside, revision=files.revision)
                etag = hub.get_hf_file_metadata(url).etag
            except Exception:
                return None
            if _SHA256.fullmatch(etag or ""):
                return str(etag)
    path = small_file(files, name)
    return None if path is None else _digest(path.resolve())


def _digest(path: Path) -> str:
    if path.parent.name == "blobs" and _SHA256.fullmatch(path.name):  # in the hub's cache
        return path.name
    if path.stat().st_size < _WORTH_CACHING:
        return _read_digest(path)
    return _cached(_stamp(path), lambda: _read_digest(path))


def tensors_digest(tensors: Tensors) -> str:
    """A digest of these tensors alone, so that the rest of a checkpoint is not read and does not count."""
    named = sorted(tensors.items())

    def read() -> str:
        digest = hashlib.sha256()
        for name, tensor in named:
            digest.update(ascii((name, tensor.kind, tensor.shape)).encode())
            for span in tensor.spans:
                for piece in span.pieces():
                    digest.update(piece.data)
        return digest.hexdigest()

    spans = [span for _, tensor in named for span in tensor.spans]
    if sum(span.size for span in spans) < _WORTH_CACHING:
        return read()
    stamps = [_stamp(Path(path)) for path in sorted({span.path for span in spans})]
    return _cached(ascii((stamps, sorted(tensors), spans)), read)


def _stamp(path: Path) -> str:
    status = path.stat()
    return ascii((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))


def _cached(stamp: str, read: Callable[[], str]) -> str:
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    note = Path(cache, "wdsgen", "digests", xxh3_128_hexdigest(stamp.encode()))
    with suppress(OSError, ValueError):
        if _SHA256.fullmatch(known := note.read_text()):
            return known
    digest = read()
    with suppress(OSError):  # without a cache, the next run reads the file again
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(digest)
    return digest


def _read_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
