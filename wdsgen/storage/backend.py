"""A connection to one file system, made once in each process."""

import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from wdsgen.runtime.arguments import whole
from wdsgen.runtime.errors import MissingError, StorageError, WdsgenError, cause_of
from wdsgen.storage import urls
from wdsgen.storage.http import HttpClient, Request, Version
from wdsgen.storage.retry import Patience, StatusError, may_pass, status_of

T = TypeVar("T")

_S3 = ("s3://", "s3a://")
_GCS = ("gs://", "gcs://")
_ADVICE = {
    _S3: (
        "s3",
        "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE, "
        "or the storage option anon=true for a public bucket.",
    ),
    _GCS: (
        "gcs",
        "Set GOOGLE_APPLICATION_CREDENTIALS or run `gcloud auth application-default login`, "
        "or set the storage option token=anon for a public bucket.",
    ),
}

# Keyed by process, because fsspec's asynchronous file systems raise after a fork. A child keeps its
# parent's entries all the same: collecting them would close sockets that the parent still uses.
_backends: dict[tuple[int, str, str], "Backend"] = {}


def backend_for(url: str, options: Mapping[str, Any]) -> "Backend":
    before, path, after = urls.split(url)
    key = (os.getpid(), before + (path.split("/")[0] if before else "") + after, repr(options))
    return _backends.get(key) or _backends.setdefault(key, Backend(url, options))


class Backend:
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url = url
        self._options = dict(options)
        timeout = self._options.pop("read_timeout", Patience.timeout)
        if not isinstance(timeout, int | float) or timeout <= 0:
            raise WdsgenError(f"read_timeout must be a positive number of seconds, not {timeout!r}.")
        retries = whole("read_retries", self._options.pop("read_retries", Patience.retries), 0)
        self._patience = Patience(timeout, retries)
        self._http = HttpClient(self._patience)
        self._lock = threading.RLock()
        self._direct = self._can_read_directly()
        self._signed = lru_cache(4096)(lambda path, minute: self.fs.url(path, expires=900))

    @cached_property
    def fs(self) -> Any:
        import fsspec

        # Listings are never cached: another rank or worker may have changed them.
        options = {**self._options, "skip_instance_cache": True}
        if self._url.startswith(_S3 + _GCS):
            options["use_listings_cache"] = False
        if self._url.startswith(_S3):
            # botocore still signs URLs with version 2 by default, which newer buckets refuse.
            signature = {} if options.get("anon") else {"signature_version": "s3v4"}
            options["config_kwargs"] = {
                "read_timeout": self._patience.timeout,
                **signature,
                **options.get("config_kwargs", {}),
            }
        if self._url.startswith(_GCS):
            # What gcsfs registers for gs:// is experimental, and asks Google over gRPC whatever the endpoint.
            from gcsfs.core import GCSFileSystem

            return GCSFileSystem(**options)
        return fsspec.core.url_to_fs(self._url, **(self._options if "::" in self._url else options))[0]

    def path(self, url: str) -> str:
        before, path, after = urls.split(url)
        if before.endswith(("http://", "https://")):
            return before.split("::")[-1] + path + after
        return self.fs._strip_protocol(before.split("::")[-1] + path)

    def call(self, url: str, action: Callable[[Any, str], T]) -> T:
        """Run `action(file system, path)`, again after a passing fault."""
        failures = 0
        while True:
            try:
                with self._exclusive():
                    return action(self.fs, self.path(url))
            except Exception as error:
                failures += 1
                if failures > self._patience.retries or urls.is_local(url) or not may_pass(error):
                    raise
            self._patience.wait(failures)

    def read(self, url: str, start: int, stop: int | None, version: Version) -> bytes:
        if self._direct:
            try:
                return self._http.read(self._request(url), start, stop, version)
            except StatusError as error:
                # A bucket in another region than the client's answers so. botocore can follow that; we cannot.
                if error.status not in (301, 400) or not url.startswith(_S3):
                    raise
                self._direct = False
        info = self.call(url, lambda fs, path: fs.info(path))
        version.expect(info["size"], stamp_of(info))
        stop = info["size"] if stop is None else min(stop, info["size"])
        return (
            self.call(url, lambda fs, path: fs.cat_file(path, start=start, end=stop)) if stop > start else b""
        )

    def explain(self, url: str, doing: str, error: Exception) -> StorageError:
        """Turn any library's failure into one that names the URL and the cure, and no secret."""
        status, cause = status_of(error), cause_of(error)
        extra, login = next(
            (advice for schemes, advice in _ADVICE.items() if any(scheme in url for scheme in schemes)),
            ("", "Check the permissions and the storage options."),
        )
        kind, advice = StorageError, "Check the URL and the storage options."
        if isinstance(error, FileNotFoundError | NotADirectoryError) or status == 404:
            kind, cause, advice = (
                MissingError,
                "there is no such file",
                "Check the path, or restore the file.",
            )
        elif isinstance(error, ImportError):
            advice = (
                f'Install it with `pip install "wdsgen[{extra}]"`.' if extra else "Install what it names."
            )
        elif (
            isinstance(error, PermissionError)
            or status in (401, 403)
            or any(word in f"{type(error).__name__} {cause}".lower() for word in ("credential", "forbidden"))
        ):
            advice = login
        elif urls.is_local(url):
            cause, advice = getattr(error, "strerror", None) or cause, "Put that right and run again."
        elif may_pass(error):
            advice = (
                f"It failed {self._patience.retries + 1} times in a row. Check the network and the server."
            )
        return kind(urls.redact(f"Cannot {doing} {url}: {cause}. {advice}", self._options))

    def _exclusive(self) -> AbstractContextManager[Any]:
        # Archives and memory:// share one file position between threads.
        with self._lock:
            concurrent = self.fs.async_impl or urls.is_local(self._url)
        return nullcontext() if concurrent else self._lock

    def _can_read_directly(self) -> bool:
        """Whether a plain GET can carry all the options. If not, the library reads for us."""
        options = self._options
        if urls.split(self._url)[2].count("::") or options.get("requester_pays"):
            return False
        if self._url.startswith(_S3):
            return not (
                "AWS_CA_BUNDLE" in os.environ
                or "verify" in options.get("client_kwargs", {})
                or {"proxies", "client_cert"} & set(options.get("config_kwargs", {}))
                or "SSECustomerKey" in options.get("s3_additional_kwargs", {})
            )
        if self._url.startswith(_GCS):
            return not options.get("session_kwargs")
        return urls.is_http(self._url) and set(options) <= {"headers"}

    def _request(self, url: str) -> Request:
        def request() -> tuple[str, Mapping[str, str]]:
            if urls.is_http(url):
                return url, self._options.get("headers", {})
            with self._lock:
                if url.startswith(_S3):
                    return self._signed(self.path(url), time.time() // 60), {}
                headers: dict[str, str] = {}
                self.fs.credentials.apply(headers)
                return self.fs.url(self.path(url)), headers

        return request


def stamp_of(info: Mapping[str, Any]) -> str:
    """Something that changes when the file does, from an fsspec listing."""
    names = ("ETag", "generation", "etag", "mtime", "LastModified", "CRC", "created")
    return next((str(info[name]) for name in names if info.get(name)), "")
