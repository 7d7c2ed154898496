"""A connection to one file system, made once in each process."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import lru_cache, partial
from typing import Any, TypeVar

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.storage import urls
from wdsgen.storage.filesystems import allows_plain_get, connect, kind_of, route
from wdsgen.storage.http import HttpClient, Version, Write
from wdsgen.storage.retry import RetryPolicy, StatusError, is_untrusted, status_of

T = TypeVar("T")

_PART = 16 << 20
"""Of an upload to S3. s3fs holds ten in memory."""

# Keyed by process, because fsspec's asynchronous file systems raise after a fork. A child keeps its
# parent's entries all the same: collecting them would close sockets that the parent still uses.
_backends: dict[tuple[int, str, str], "Backend"] = {}


def backend_for(url: str, options: Mapping[str, Any]) -> "Backend":
    before, path, after = urls.split(url)
    if "::" in after:  # an archive, whose list of members is read once
        place = before + after
        with suppress(OSError):
            place += str(os.stat(urls.normalise(after.split("::")[-1])).st_mtime_ns)
    else:
        place = before + path.split("/")[0]
    key = (os.getpid(), place, repr(options))
    return _backends.get(key) or _backends.setdefault(key, Backend(url, options))


class Backend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        timeout = options.pop("read_timeout", RetryPolicy.timeout)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise WdsgenError(f"read_timeout must be a positive number of seconds, not {timeout!r}.")
        self._retry = RetryPolicy(
            timeout, check_int("read_retries", options.pop("read_retries", RetryPolicy.retries), 0)
        )
        self._url, self._routed = url, route(url, options)
        scheme, self._options = next(iter(self._routed.items()))
        self._kind = kind_of(scheme)
        self._http = HttpClient(self._retry)
        self._direct = allows_plain_get(self._routed)
        self._lock = threading.RLock()
        self._fs: Any = None
        self._multipart_fs: Any = None
        self._signed = lru_cache(4096)(lambda path, minute: self.fs.url(path, expires=900))

    @property
    def fs(self) -> Any:
        if self._fs is None:
            with self._lock:
                if self._fs is None:
                    self._fs = connect(self._url, self._routed, self._retry.timeout)
        return self._fs

    def call(self, url: str, action: Callable[[Any, str], T]) -> T:
        """Run `action(file system, path)`, again after a passing fault."""
        failures = 0
        while True:
            try:
                with self._exclusive():
                    return action(self.fs, self._path(url))
            except Exception as error:
                failures += 1
                self._retry.wait_or_raise(error, failures)

    def read(self, url: str, start: int, stop: int | None, version: Version, write: Write) -> None:
        def advance(piece: bytes) -> None:
            nonlocal start
            write(piece)
            start += len(piece)

        for may_move in (True, False) if self._direct else ():
            try:
                self._http.read(partial(self._request, url), start, stop, version, advance)
                return
            except Exception as error:
                refusal = error if isinstance(error, StatusError) and error.status in (301, 400) else None
                if may_move and self._kind == "s3" and refusal and refusal.region:
                    self._move_to(refusal.region)
                    continue
                if self._kind == "http" or not (refusal or is_untrusted(error)):
                    raise
                break
        # The libraries know more: of a bucket's other addresses, and of which certificates to trust.
        write(self._read_by_library(url, start, stop, version))
        self._direct = False

    def upload(self, url: str, local: str) -> None:
        def put(fs: Any, path: str) -> None:
            _make_parent(fs, path)
            if self._kind != "s3" or os.path.getsize(local) < 2 * _PART:
                fs.put_file(local, path)
                return
            # Only botocore can send one part again. Our own retry starts again from the first.
            timeout = self._retry.timeout
            self._multipart_fs = self._multipart_fs or connect(self._url, self._routed, timeout, tries=5)
            self._multipart_fs.put_file(local, path, chunksize=_PART)

        self.call(url, put)

    def create(self, url: str, data: bytes) -> None:
        """Write a small file with a conditional request, which does nothing if the file exists."""

        def put(fs: Any, path: str) -> None:
            _make_parent(fs, path)
            try:
                fs.pipe_file(path, data, mode="create")
            except Exception as error:
                if status_of(error) == 501:  # an S3 clone that has no conditional writes
                    warn(
                        "This store has no conditional writes, so two commits at one moment can both "
                        "report success while one is lost. Let one process at a time change a set."
                    )
                    fs.pipe_file(path, data)
                elif not isinstance(error, FileExistsError) and status_of(error) not in (409, 412):
                    raise

        self.call(url, put)

    def copy(self, url: str, target: str) -> None:
        def copy(fs: Any, path: str) -> None:
            _make_parent(fs, self._path(target))
            fs.cp_file(path, self._path(target))

        self.call(url, copy)

    def _read_by_library(self, url: str, start: int, stop: int | None, version: Version) -> bytes:
        info = self.call(url, lambda fs, path: fs.info(path))
        size = info["size"]
        version.expect(size, stamp_of(info))
        if size is None:
            return self.call(url, lambda fs, path: fs.cat_file(path))[start:stop]
        stop = size if stop is None else min(stop, size)
        if stop <= start:
            return b""
        data = self.call(url, lambda fs, path: fs.cat_file(path, start=start, end=stop))
        return data[start:stop] if len(data) == size else data  # fsspec does not notice an ignored Range

    def _move_to(self, region: str) -> None:
        """Sign for the bucket's own region. botocore finds it for its own requests, but not for URLs."""
        with self._lock:
            client = self._options.get("client_kwargs", {})
            if client.get("region_name") != region:
                self._options["client_kwargs"] = {**client, "region_name": region}
                self._fs = connect(self._url, self._routed, self._retry.timeout)
                self._signed.cache_clear()

    def _path(self, url: str) -> str:
        before, path, after = urls.split(url)
        link = before.split("::")[-1] + path
        return link + after if urls.is_http(link) else self.fs._strip_protocol(link)

    def _exclusive(self) -> AbstractContextManager[Any]:
        # Archives and memory:// share one file position between threads.
        return nullcontext() if self.fs.async_impl else self._lock

    def _request(self, url: str) -> tuple[str, Mapping[str, str]]:
        if self._kind == "http":
            return url, self._options.get("headers", {})
        with self._lock:
            if self._kind == "s3":
                return self._signed(self._path(url), time.time() // 60), {}
            headers: dict[str, str] = {}
            self.fs.credentials.apply(headers)
            return self.fs.url(self._path(url)), headers


def _make_parent(fs: Any, path: str) -> None:
    if not fs.async_impl:  # object stores have no folders, and would take this as a new bucket
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)


def stamp_of(info: Mapping[str, Any]) -> str:
    """Something that changes when the file does, from an fsspec listing."""
    names = ("ETag", "generation", "etag", "blob_id", "mtime", "LastModified", "CRC", "created")
    return next((str(info[name]) for name in names if info.get(name)), "")
