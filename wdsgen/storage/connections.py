"""urllib3 connections that use the environment's proxy, and that stop when their thread is cancelled."""

import http.client
import io
import time
from base64 import b64encode
from typing import Any
from urllib.parse import unquote_to_bytes
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from wdsgen.runtime.threads import POLL_SECONDS, check_cancelled, interruptible


def basic_login(login: str) -> str:
    """A URL's login as a header's value. As in curl, it is UTF-8, and a lone token has no password."""
    user, _, password = login.partition(":")
    return f"Basic {b64encode(unquote_to_bytes(f'{user}:{password}')).decode()}"


def pool_for(url: urllib3.util.Url) -> urllib3.PoolManager:
    proxy = None if proxy_bypass(url.netloc or "") else getproxies().get(url.scheme or "")
    if proxy:
        proxy = proxy if "://" in proxy else f"http://{proxy.lstrip('/')}"  # as curl and botocore do
        login = urllib3.util.parse_url(proxy).auth
        headers = {"proxy-authorization": basic_login(login)} if login else None
        pool: urllib3.PoolManager = urllib3.ProxyManager(proxy, proxy_headers=headers, maxsize=64)
    else:
        pool = urllib3.PoolManager(maxsize=64)
    pool.pool_classes_by_scheme = {"http": _Pool, "https": _SecurePool}
    return pool


class _Receiver(io.RawIOBase):
    """Waits for bytes in short turns. `interruptible` would add a third to a request's CPU time."""

    def __init__(self, socket: Any, file: io.IOBase) -> None:
        self._socket, self._timeout = socket, socket.gettimeout()
        self._file = file
        """Keeps the socket open for as long as this receiver is."""
        socket.settimeout(min(POLL_SECONDS, self._timeout))  # urllib3 sets the timeout again for each request

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        deadline = time.monotonic() + self._timeout
        while True:
            try:
                return self._socket.recv_into(buffer)
            except TimeoutError as error:
                if error.errno or time.monotonic() >= deadline:  # an errno means the system gave up
                    raise
                check_cancelled()

    def close(self) -> None:
        self._file.close()
        super().close()


class _Response(http.client.HTTPResponse):
    def __init__(self, socket: Any, *args: Any, **options: Any) -> None:
        super().__init__(socket, *args, **options)
        self.fp = io.BufferedReader(_Receiver(socket, self.fp))


class _Connection(HTTPConnection):
    def connect(self) -> None:
        # A proxy's answer to CONNECT must leave the timeout alone, since the TLS handshake follows it.
        self.response_class = http.client.HTTPResponse
        interruptible(super().connect)
        self.response_class = _Response


class _SecureConnection(_Connection, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Connection


class _SecurePool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _SecureConnection
