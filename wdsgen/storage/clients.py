"""One login to one store: its fsspec file system, and where our own HTTP reader finds a file."""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, TypeVar

from wdsgen.runtime.threads import interruptible
from wdsgen.storage import urls
from wdsgen.storage.error_kinds import is_lapsed_login, status_of
from wdsgen.storage.filesystems import connect
from wdsgen.storage.http import Address

T = TypeVar("T")

LOGIN_SECONDS = 30
"""A signature or token is used this long. botocore renews an S3 Express session 45 s before its end."""


class Client:
    """The client for web servers and any fsspec file system. Safe for threads."""

    def __init__(self, url: str, routed: Mapping[str, Mapping[str, Any]], timeout: float) -> None:
        self._url, self._routed, self._timeout = url, routed, timeout
        self._options = next(iter(routed.values()))
        self._lock = threading.RLock()
        self._fs: Any = None

    @property
    def fs(self) -> Any:
        if self._fs is None:
            with self._lock:
                if self._fs is None:
                    self._fs = self._connect()
        return self._fs

    def path(self, url: str) -> str:
        before, path, after = urls.split(url)
        link = before.split("::")[-1] + path
        return link + after if urls.is_http(link) else self.fs._strip_protocol(link)

    def call(self, url: str, action: Callable[[Any, str], T]) -> T:
        # Archives, memory:// and ftp:// share one file position or one connection between threads.
        with nullcontext() if self.fs.async_impl else self._lock:
            return action(self.fs, self.path(url))

    def info(self, url: str) -> dict[str, Any]:
        return self.call(url, lambda fs, path: fs.info(path))

    def upload(self, url: str, local: str) -> None:
        self.call(url, lambda fs, path: fs.put_file(local, path))

    def address(self, url: str, content: str | None) -> Address:
        """Where to read a file. It is asked before every try, since signatures and tokens expire.

        `content` names the expected bytes, as `Version.content` does.
        """
        return Address(url, self._options.get("headers", {}))

    def readdress(self, url: str, content: str | None, error: Exception) -> bool:
        """After a read has failed: whether `address` now gives a better address, to be tried at once."""
        return False

    def may_renew(self, error: Exception) -> bool:
        """Whether a new client, which looks for credentials again, might not have this error."""
        return is_lapsed_login(error)

    def _connect(self) -> Any:
        return connect(self._url, self._routed, self._timeout)


class GcsClient(Client):
    _login: tuple[float, Mapping[str, str]] = (-1, {})
    """A period of `LOGIN_SECONDS`, and its headers."""

    def address(self, url: str, content: str | None) -> Address:
        period = time.time() // LOGIN_SECONDS
        if self._login[0] != period:
            headers: dict[str, str] = {}
            interruptible(lambda: self.fs.credentials.apply(headers))  # refreshes a token near its end
            self._login = period, headers
        return Address(self.fs.url(self.path(url)), self._login[1])

    def may_renew(self, error: Exception) -> bool:
        token = self._options.get("token")
        return token != "anon" and (is_lapsed_login(error) or status_of(error) == 401)
