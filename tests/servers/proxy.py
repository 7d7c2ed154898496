"""A proxy that delays, spoils and counts a store's answers."""

import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from http.client import HTTPConnection, HTTPMessage, HTTPResponse
from typing import Any, Self
from urllib.parse import unquote

from tests.servers.loopback import HOST, QuietHandler, serve
from tests.servers.stores import Store

_OWN_HEADERS = ("connection", "content-length", "expect", "transfer-encoding")


@dataclass(frozen=True)
class Refuse:
    """Answer with this status, without asking the store."""

    status: int = 503
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes = b""


@dataclass(frozen=True)
class Drop:
    """Hang up after this many bytes of the body or, with None, before any answer."""

    after: int | None = None


class Lose(Drop):
    """The store carries the request out, and its answer never arrives."""


class Stall(Drop):
    """Like `Drop`, but fall silent and leave the connection open."""


@dataclass
class Request:
    method: str
    path: str
    query: str
    """Unquoted, like the path."""
    headers: HTTPMessage
    sent: int = 0
    """Bytes of the answer's body that were passed on."""


Faults = Callable[[Request], Refuse | Drop | None]


class Proxy:
    """Stands in for `store`: use its `url` and `options` in place of the store's.

    Attributes:
        latency: Seconds added to each request.
        faults: Says what goes wrong with a request, if anything. Calls come one at a time.
        requests: All so far. Clear the list to count anew.
    """

    def __init__(self, store: Store, *, latency: float = 0, faults: Faults | None = None) -> None:
        self.store, self.latency, self.faults = store, latency, faults
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        front = replace(self.store, port=self._stack.enter_context(serve(partial(_Handler, self))))
        self.url, self.options = front.url, front.options
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def bytes_sent(self) -> int:
        return self.bytes_by_path.total()

    @property
    def bytes_by_path(self) -> Counter[str]:
        counts: Counter[str] = Counter()
        for request in self.requests:
            counts[request.path] += request.sent
        return counts

    def admit(self, request: Request) -> Refuse | Drop | None:
        with self._lock:
            self.requests.append(request)
            return self.faults(request) if self.faults else None


class _Handler(QuietHandler):
    def __init__(self, proxy: Proxy, *args: Any) -> None:
        self._proxy = proxy
        self._buffer = memoryview(bytearray(1 << 20))
        with closing(HTTPConnection(HOST, proxy.store.port)) as self._upstream:
            super().__init__(*args)

    def relay(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        request = Request(self.command, unquote(path), unquote(query), self.headers)
        fault = self._proxy.admit(request)
        time.sleep(self._proxy.latency)
        if isinstance(fault, Refuse):
            self.send_response(fault.status)
            for name, value in {**fault.headers, "Content-Length": str(len(fault.body))}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(fault.body)
            return
        if isinstance(fault, Lose):
            with self._ask(body) as response:
                response.read()
        elif fault is None or fault.after is not None:
            with self._ask(body) as response:
                if self._pass_on(response, request, fault.after if fault else None):
                    return
        if isinstance(fault, Stall):
            self.rfile.read(1)  # until the client gives up
        self.close_connection = True
        self.connection.shutdown(socket.SHUT_RDWR)  # a forked child may hold the socket too

    do_GET = do_HEAD = do_POST = do_PUT = do_PATCH = do_DELETE = relay

    def _ask(self, body: bytes) -> HTTPResponse:
        # Host goes on unchanged, since it is signed.
        headers = {name: value for name, value in self.headers.items() if name.lower() not in _OWN_HEADERS}
        try:
            self._upstream.request(self.command, self.path, body or None, headers)
            return self._upstream.getresponse()
        except ConnectionError:  # the store has closed an idle connection
            self._upstream.close()
            self._upstream.request(self.command, self.path, body or None, headers)
            return self._upstream.getresponse()

    def _pass_on(self, response: HTTPResponse, request: Request, limit: int | None) -> bool:
        """Send the answer, with up to `limit` bytes of its body. Says whether that was all of it."""
        if response.length is None:
            pieces = [response.read()]
            length = len(pieces[0])
        else:
            pieces = (self._buffer[:count] for count in iter(partial(response.readinto, self._buffer), 0))
            length = response.length
        self.send_response_only(response.status)
        for name, value in response.getheaders():
            if name.lower() not in _OWN_HEADERS:
                self.send_header(name, value)
        self.send_header("Content-Length", response.getheader("Content-Length", str(length)))
        self.end_headers()
        for piece in pieces:
            piece = piece if limit is None else piece[: limit - request.sent]
            request.sent += len(piece)  # first, so that a client never has more than the count
            self.wfile.write(piece)
            if request.sent == limit:
                break
        return request.sent == length
