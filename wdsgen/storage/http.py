"""Ranges over HTTP, which is also how S3 and GCS objects are read.

fsspec's `cat_file` starts a broken range again from its first byte and takes a server's word that it
honoured `Range`. This reader does neither, and takes a third of s3fs's CPU time for a request. obstore takes
less still, but it ignores Retry-After and a bucket's region, and hangs in a forked child.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from functools import lru_cache
from typing import NamedTuple

import urllib3

from wdsgen.runtime.errors import DamagedError, warn
from wdsgen.runtime.threads import check_cancelled
from wdsgen.storage.connections import basic_login, pool_for
from wdsgen.storage.error_kinds import StatusError

Write = Callable[[bytes], object]

_PIECE = 1 << 20
# urllib3 only follows redirects. We retry failures ourselves, so that a read can go on from where it broke.
REDIRECTS = urllib3.Retry(
    total=None,
    connect=False,
    read=False,
    other=0,
    redirect=8,
    respect_retry_after_header=False,
    remove_headers_on_redirect=[  # to another host
        *urllib3.Retry.DEFAULT_REMOVE_HEADERS_ON_REDIRECT,
        *("x-amz-security-token", "x-amz-s3session-token", "x-amz-server-side-encryption-customer-key"),
    ],
)
_parse = lru_cache(1024)(urllib3.util.parse_url)  # slow on a signed URL, which serves many requests


class Address(NamedTuple):
    url: str
    headers: Mapping[str, str]
    follows_redirects: bool = True


@dataclass
class Version:
    """The version of a file being read. The first answer fills in what is unknown; the rest must agree."""

    size: int | None = None
    tag: str | None = None
    content: str | None = None
    """An id of the expected bytes, if they are known. It lets a client reuse a download link."""
    has_ranges: bool = True
    """False once the server has sent the whole file in place of a part."""
    last_modified: str | None = None

    @property
    def modified(self) -> float | None:
        return parsedate_to_datetime(self.last_modified).timestamp() if self.last_modified else None

    def expect(self, size: int | None, tag: str | None) -> None:
        if size is not None and self.size not in (None, size):
            raise DamagedError(
                f"it has {size:,} bytes and should have {self.size:,}, so it was cut or replaced"
            )
        if tag and self.tag not in (None, tag):
            raise DamagedError("it was replaced while it was being read")
        self.size, self.tag = self.size if size is None else size, tag or self.tag


class HttpClient:
    """Connections for one process. Safe for threads."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._pools: dict[tuple[str | None, str | None], urllib3.PoolManager] = {}
        self._warned = False

    def read(self, address: Address, start: int, stop: int | None, version: Version, write: Write) -> None:
        """One try at writing the bytes from `start` to `stop`, or to the file's end if that comes first."""
        if stop is not None and start >= stop:
            return
        with self._get(address, f"bytes={start}-{'' if stop is None else stop - 1}") as response:
            if response.status not in (200, 206, 416):
                raise _refusal(response)
            position, size = _extent(response, start)
            version.last_modified = response.headers.get("Last-Modified")
            version.expect(size, response.headers.get("ETag") or version.last_modified)
            if response.status == 416:  # the file ends at or before `start`
                return
            if position > start:
                raise ConnectionError(f"the server sent bytes from {position} when asked for {start}")
            version.has_ranges = response.status == 206
            if not version.has_ranges and start > _PIECE and not self._warned:
                self._warned = True
                warn("The server ignores Range requests, so every read starts from the top of its file.")
            ends = [end for end in (stop, version.size) if end is not None]
            while not ends or position < min(ends):
                piece = response.read1(min([_PIECE, *(end - position for end in ends)]), decode_content=False)
                check_cancelled()
                if not piece and version.size is None:
                    return
                if not piece:
                    raise ConnectionError("the connection closed early")
                if position + len(piece) > start:
                    write(piece[max(start - position, 0) :])
                position += len(piece)

    @contextmanager
    def _get(self, address: Address, span: str) -> Iterator[urllib3.BaseHTTPResponse]:
        parts = _parse(address.url)
        headers = {**address.headers, "Range": span, "Accept-Encoding": "identity"}
        if parts.auth:
            headers["authorization"] = basic_login(parts.auth)
        response = self._pool(parts).request(
            "GET",
            parts._replace(auth=None, fragment=None).url,
            headers=headers,
            preload_content=False,
            retries=REDIRECTS,
            redirect=address.follows_redirects,
            timeout=self._timeout,
        )
        try:
            yield response
        finally:
            if response.length_remaining == 0:
                response.drain_conn()
            else:
                response.close()  # a connection with unread bytes cannot serve another request
            response.release_conn()

    def _pool(self, url: urllib3.util.Url) -> urllib3.PoolManager:
        key = (url.scheme, url.netloc)
        if key not in self._pools:
            self._pools[key] = pool_for(url)
        return self._pools[key]


def _refusal(response: urllib3.BaseHTTPResponse) -> StatusError:
    """S3 gives its reason in the body. Only the code is taken, since the rest can quote the signature."""
    body = response.read(4096).decode(errors="replace")
    code = re.search(r"<Code>([\w.-]{1,64})<", body)
    return StatusError(response.status, code[1] if code else None, response.headers)


def _extent(response: urllib3.BaseHTTPResponse, asked: int) -> tuple[int, int | None]:
    """Where in the file the body starts, and the file's size if the answer tells."""
    match = re.fullmatch(
        r"bytes (?:(\d+)-\d+|\*)/(\d+|\*)", response.headers.get("Content-Range", "").strip()
    )
    if match:
        return int(match[1] or asked), None if match[2] == "*" else int(match[2])
    if response.status == 206:
        return asked, None
    if response.status == 416:
        return asked, None if asked else 0
    return 0, response.length_remaining
