"""Listening on loopback, and opening the page."""

import os
import socket
import sys
import webbrowser
from threading import Thread

import uvicorn

from wdsgen.browser.guard import Guard
from wdsgen.browser.models import Models
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.routes import make_app
from wdsgen.runtime.errors import WdsgenError

_HOST = "127.0.0.1"
_PORTS = range(20_000, 30_000)
_TRIED_PORTS = 20


class Server:
    """It listens once it is made, and answers while `run` is at work.

    Args:
        port: By default one that follows from the set's URL. A browser keeps unsaved text by port, and so
            finds it again after a restart. 0 is any free port.

    Attributes:
        url: The page's address, with the token.
    """

    def __init__(self, browsed: BrowsedSet, models: Models, port: int | None) -> None:
        first = _PORTS[browsed.id % len(_PORTS)]
        self._socket = _listening(
            range(first, first + _TRIED_PORTS) if port is None else range(port, port + 1)
        )
        # asyncio sets this only on sockets of its own making. Without it, each answer waits 40 ms for an ACK.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        port = self._socket.getsockname()[1]
        guard = Guard(make_app(browsed, models), port)
        self.url, self._ticket_url = (
            f"http://{_HOST}:{port}/{path}/" for path in (guard.token, guard.ticket)
        )
        config = uvicorn.Config(
            guard,
            interface="asgi3",
            lifespan="off",
            ws="none",
            proxy_headers=False,
            server_header=False,
            access_log=False,
            log_config=None,
        )
        self._server = uvicorn.Server(config)

    def open_page(self) -> None:
        """Without a screen nothing opens, since a text browser would take over the terminal."""
        if sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))):
            Thread(target=webbrowser.open, args=[self._ticket_url], daemon=True).start()

    def run(self) -> None:
        with self._socket:
            self._server.run([self._socket])

    def stop(self) -> None:
        self._server.should_exit = True


def _listening(ports: range) -> socket.socket:
    for port in ports:
        try:
            return socket.create_server((_HOST, port))
        except OSError as error:
            cause = os.strerror(error.errno or 0)
    raise WdsgenError(f"Port {ports[0]} cannot be used: {cause}. Give another --port.")
