"""Reading and writing one store, with retries. Each process has its own backend for each store."""

import math
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from wdsgen.runtime.errors import warn
from wdsgen.runtime.threads import interruptible
from wdsgen.storage import multipart, traffic, urls
from wdsgen.storage.clients import Client, GcsClient
from wdsgen.storage.error_kinds import StatusError, is_lapsed_login, is_untrusted, status_of
from wdsgen.storage.filesystems import allows_plain_get, kind_of, route
from wdsgen.storage.http import HttpClient, Version, Write
from wdsgen.storage.hub.client import HubClient
from wdsgen.storage.messages import safe_cause
from wdsgen.storage.request_logs import redactor
from wdsgen.storage.retry import Retrier, RetryPolicy
from wdsgen.storage.s3 import S3Client

T = TypeVar("T")

_CLIENTS: dict[str, type[Client]] = {"s3": S3Client, "gs": GcsClient, "hf": HubClient}
_BETWEEN_RENEWALS = 1.0
"""Seconds. Every thread meets the same expired credentials, and a new client is slow to make."""

# Keyed by process, because fsspec's asynchronous file systems raise after a fork. A child keeps its
# parent's entries all the same: collecting them would close sockets that the parent still uses.
_backends: dict[tuple[int, str, str], "Backend"] = {}


def backend_for(url: str, options: Mapping[str, Any], kind: "type[Backend] | None" = None) -> "Backend":
    before, path, after = urls.split(url)
    if "::" in after:  # an archive, whose list of members is read once
        place = before + after
        with suppress(OSError):
            place += str(os.stat(urls.normalise(after.split("::")[-1])).st_mtime_ns)
    else:
        place = before + path.split("/")[0]
    key = (os.getpid(), place, repr((options, kind)))
    if key not in _backends:
        backend = (kind or Backend)(url, options)
        # A DataLoader's worker that is forked during an outage waits as long as its parent would.
        parents = [other for known, other in list(_backends.items()) if known[1:] == key[1:]]
        backend.retrier.has_worked = any(parent.retrier.has_worked for parent in parents)
        _backends.setdefault(key, backend)
    return _backends[key]


class Backend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        options = dict(options)
        policy = RetryPolicy.take_from(options)
        routed = route(url, options)
        self._kind = kind_of(next(iter(routed)))
        self._connect = partial(_CLIENTS.get(self._kind, Client), url, routed, policy.timeout)
        self._client = self._connect()
        self._has_lapsed, self._renewed = False, -math.inf
        self._lock = threading.Lock()
        self._http = HttpClient(policy.timeout)
        self._direct = allows_plain_get(routed)
        self._redact = partial(urls.redact, options=options, url=url)
        store = urls.store_of(url)
        self.retrier = Retrier(
            policy,
            describe=lambda error: f"Requests to {store} fail: {safe_cause(error, url, options)}",
            may_renew=lambda error: self._client.may_renew(error),
        )

    @property
    def client(self) -> Client:
        """The current client. It is replaced when credentials lapse, since a client reads them only once."""
        if self._has_lapsed:
            with self._lock:
                if self._has_lapsed and time.monotonic() - self._renewed >= _BETWEEN_RENEWALS:
                    self._client, self._has_lapsed, self._renewed = self._connect(), False, time.monotonic()
        return self._client

    def ask(self, url: str, question: Callable[[Any, str], T]) -> T:
        """Run `question(file system, path)`, which changes nothing, and so may be abandoned half way."""
        return interruptible(lambda: self._retried(lambda client: client.call(url, question)))

    def change(self, url: str, action: Callable[[Any, str], object]) -> None:
        self._retried(lambda client: client.call(url, action))

    def info(self, url: str) -> dict[str, Any]:
        return interruptible(lambda: self._retried(lambda client: client.info(url)))

    def listing(self, url: str, *, deep: bool) -> dict[str, dict[str, Any]]:
        """An fsspec listing, by path from this folder: of every file below it, or else of its children."""

        def find(fs: Any, path: str) -> tuple[str, Any]:
            return path.strip("/"), fs.find(path, detail=True).values() if deep else fs.ls(path, detail=True)

        root, infos = self.ask(url, find)
        prefix = f"{root}/" if root else ""
        named = {info["name"].lstrip("/"): info for info in infos}
        return {
            name[len(prefix) :]: info
            for name, info in named.items()
            if name.startswith(prefix) and name != prefix
        }

    def read(self, url: str, start: int, stop: int | None, version: Version, write: Write) -> None:
        def advance(piece: bytes) -> None:
            nonlocal start
            traffic.count(len(piece))
            write(piece)
            start += len(piece)

        def get(client: Client) -> None:
            try:
                self._http.read(client.address(url, version.content), start, stop, version, advance)
            except Exception as error:
                if not interruptible(partial(client.readdress, url, version.content, error)):
                    raise
                traffic.count(requests=1)
                self._http.read(client.address(url, version.content), start, stop, version, advance)

        if self._direct:
            try:
                self._retried(get, lambda: start)
                return
            except Exception as error:
                is_refused = isinstance(error, StatusError) and error.status in (301, 400)
                if self._kind == "http" or is_lapsed_login(error) or not (is_refused or is_untrusted(error)):
                    raise
        # Fall back on the store's library, which knows its special rules and which certificates to trust.
        by_library = partial(_read_by_library, url, start, stop, version)
        advance(interruptible(lambda: self._retried(by_library)))
        self._direct = False

    def upload(self, url: str, local: str, *, staged: bool = False) -> None:
        def put(client: Client) -> None:
            client.call(url, _make_parent)
            client.upload(url, local)

        if self._kind == "s3" and os.path.getsize(local) >= 2 * multipart.PART:
            self._multipart(url).upload(local)
        else:
            self._retried(put)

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

        self.change(url, put)

    def copy(self, url: str, target: str) -> None:
        def copy(client: Client) -> None:
            client.call(target, _make_parent)
            client.call(url, lambda fs, path: fs.cp_file(path, client.path(target)))

        if self._kind == "s3":
            info = self.info(url)
            self._multipart(target).copy(self.client.path(url), info["size"], stamp_of(info))
        else:
            self._retried(copy)

    def _multipart(self, url: str) -> multipart.Multipart:
        return multipart.Multipart(
            retried=lambda action: self._retried(lambda client: client.call(url, action)),
            once=lambda action: self.client.call(url, action),
        )

    def remove(self, url: str) -> None:
        self.change(url, lambda fs, path: fs.rm_file(path))

    def _retried(self, action: Callable[[Client], T], position: Callable[[], int] = lambda: 0) -> T:
        def attempt() -> T:
            client = self.client
            traffic.count(requests=1)
            try:
                return action(client)
            except Exception as error:
                if client is self._client and client.may_renew(error):
                    self._has_lapsed = True
                raise

        previous = redactor.set(self._redact)
        try:
            return self.retrier.run(attempt, position)
        finally:
            redactor.reset(previous)


def _read_by_library(url: str, start: int, stop: int | None, version: Version, client: Client) -> bytes:
    info = client.info(url)
    size = info["size"]
    version.expect(size, stamp_of(info))
    if size is None:
        traffic.count(requests=1)
        return client.call(url, lambda fs, path: fs.cat_file(path))[start:stop]
    stop = size if stop is None else min(stop, size)
    if stop <= start:
        return b""
    traffic.count(requests=1)
    data = client.call(url, lambda fs, path: fs.cat_file(path, start=start, end=stop))
    return data[start:stop] if len(data) == size else data  # fsspec does not notice an ignored Range


def _make_parent(fs: Any, path: str) -> None:
    if not fs.async_impl:  # object stores have no folders, and would take this as a new bucket
        fs.makedirs(path.rpartition("/")[0], exist_ok=True)


def stamp_of(info: Mapping[str, Any]) -> str:
    """Something that changes when the file does, from an fsspec listing."""
    names = ("ETag", "generation", "etag", "blob_id", "mtime", "LastModified", "CRC", "created")
    return next((str(info[name]) for name in names if info.get(name)), "")
