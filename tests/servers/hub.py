"""As much of the Hugging Face Hub as reading one dataset repository takes."""

import hashlib
import json
import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, quote, unquote

from tests.servers.files import http_server
from tests.servers.loopback import QuietHandler, serve
from tests.servers.proxy import Proxy, Refuse, Request
from tests.servers.stores import Store

_REPOSITORY, _TOKEN, _COMMIT = "someone/pictures", "hf_dummy_token", "0" * 40


class Hub:
    """Serves `folder` as a private repository. As on the Hub, `/resolve/` redirects to a signed link.

    Attributes:
        front: The proxy before the API and `/resolve/`, which the Hub limits.
        cdn: The proxy before the files.
        signature: That of the links. Change it, and those given out so far have expired.
    """

    url = f"hf://datasets/{_REPOSITORY}"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self.signature = Path(folder), 0
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        enter = self._stack.enter_context
        self.cdn = enter(Proxy(enter(http_server(self.folder)), faults=self._check_signature))
        self.front = enter(Proxy(Store("http", enter(serve(partial(_Handler, self))))))
        self.options = {"endpoint": self.front.url, "token": _TOKEN}
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    def _check_signature(self, request: Request) -> Refuse | None:
        return None if request.query == f"signature={self.signature}" else Refuse(403)


class _Handler(QuietHandler):
    def __init__(self, hub: Hub, *args: Any) -> None:
        self._hub = hub
        super().__init__(*args)

    def answer(self) -> None:
        form = parse_qs(self.rfile.read(int(self.headers.get("Content-Length", 0))).decode())
        path, _, query = self.path.partition("?")
        match = re.fullmatch(rf"(?:/api)?/datasets/{_REPOSITORY}(?:/([\w-]+)/main/?(.*))?", unquote(path))
        if not match or self.headers["Authorization"] != f"Bearer {_TOKEN}":
            self._send(401, headers={"X-Error-Code": "RepoNotFound"})
            return
        action, root = match[1], self._hub.folder
        place = root / (match[2] or "")
        if action in (None, "revision"):
            self._send(200, {"id": _REPOSITORY, "sha": _COMMIT})
        elif action == "paths-info":
            self._send(200, [self._entry(root / name) for name in form["paths"] if (root / name).exists()])
        elif action == "tree" and place.is_dir():
            found = place.rglob("*") if "recursive=true" in query.lower() else place.iterdir()
            self._send(200, [self._entry(one) for one in sorted(found)])
        elif action == "resolve" and place.is_file():
            link = f"{self._hub.cdn.url}/{quote(match[2])}?signature={self._hub.signature}"
            entry = self._entry(place)
            facts = {"X-Linked-Etag": f'"{entry["oid"]}"', "X-Linked-Size": str(entry["size"])}
            self._send(302, headers={"Location": link, "X-Repo-Commit": _COMMIT, **facts})
        else:
            self._send(404, headers={"X-Error-Code": "EntryNotFound"})

    do_GET = do_HEAD = do_POST = answer

    def _entry(self, place: Path) -> dict[str, Any]:
        data = place.read_bytes() if place.is_file() else b""
        return {
            "type": "file" if place.is_file() else "directory",
            "path": place.relative_to(self._hub.folder).as_posix(),
            "size": len(data),
            "oid": hashlib.sha1(data).hexdigest(),
        }

    def _send(self, status: int, value: Any = None, headers: dict[str, str] | None = None) -> None:
        body = b"" if value is None else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, text)
        self.end_headers()
        self.wfile.write(body)
