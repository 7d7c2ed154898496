"""A web server for a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler

from tests.servers.loopback import QuietHandler, serve
from tests.servers.stores import Store


class _PlainHandler(QuietHandler, SimpleHTTPRequestHandler):
    """Like `python -m http.server`, which lists folders and ignores Range."""


class _RangeHandler(_PlainHandler):
    def do_GET(self) -> None:
        path = self.translate_path(self.path)
        span = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not span or not os.path.isfile(path):
            super().do_GET()
            return
        with open(path, "rb") as file:
            status = os.fstat(file.fileno())
            size, start = status.st_size, int(span[1])
            stop = min(int(span[2]) + 1, size) if span[2] else size
            count = max(stop - start, 0)
            self.send_response(206 if count else 416)
            self.send_header("Content-Range", f"bytes {f'{start}-{stop - 1}' if count else '*'}/{size}")
            self.send_header("Content-Length", str(count))
            self.send_header("ETag", f'"{status.st_mtime_ns:x}-{size:x}"')
            self.end_headers()
            if count:
                self.connection.sendfile(file, start, count)


@contextmanager
def http_server(folder: str | os.PathLike[str], *, ranges: bool = True) -> Iterator[Store]:
    """Serve `folder`. With `ranges=False`, every answer is the whole file."""
    with serve(partial(_RangeHandler if ranges else _PlainHandler, directory=folder)) as port:
        yield Store("http", port)
