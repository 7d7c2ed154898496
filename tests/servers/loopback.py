"""Serving on a free loopback port, from a thread or from another program."""

import socket
import ssl
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HOST = "127.0.0.1"


class QuietHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args: object) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256  # past the default of 5, a client waits a second to connect

    def __init__(self, *args) -> None:
        self._connections: set[socket.socket] = set()
        super().__init__(*args)

    def process_request(self, request, address) -> None:
        self._connections.add(request)
        super().process_request(request, address)

    def close_request(self, request) -> None:
        self._connections.discard(request)
        super().close_request(request)

    def server_close(self) -> None:
        """Hang up too, or each connection that a client keeps would keep a thread."""
        for connection in self._connections.copy():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        super().server_close()

    def handle_error(self, *args) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # clients are free to hang up
            super().handle_error(*args)


@contextmanager
def serve(handler: Callable[..., BaseHTTPRequestHandler], tls: ssl.SSLContext | None = None) -> Iterator[int]:
    """Serve from threads of this process. Gives the port."""
    with _Server((HOST, 0), handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def free_port() -> int:
    with socket.create_server((HOST, 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def launch(command: Sequence[str], env: Mapping[str, str], is_ready: Callable[[], bool]) -> Iterator[None]:
    """Run a server program for the length of the block."""
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log) as process,
    ):
        try:
            deadline = time.monotonic() + 120
            while not is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{' '.join(command)} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.03)
            yield
        finally:
            process.kill()
