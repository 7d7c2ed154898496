"""As much of the Hugging Face Hub as reading and writing one dataset repository takes."""

import base64
import hashlib
import json
import os
import re
import threading
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self
from urllib.parse import parse_qs, quote, unquote

from tests.servers.files import http_server
from tests.servers.loopback import QuietHandler, serve
from tests.servers.proxy import Proxy, Refuse, Request
from tests.servers.stores import Store

_REPOSITORY, _TOKEN = "someone/pictures", "hf_dummy_token"
_ROUTE = re.compile(rf"(?:/api)?/datasets/{_REPOSITORY}(?:/([\w-]+)/([^/]+)/?(.*))?")


def _is_large(path: str) -> bool:
    """Whether the file is kept outside git."""
    return path.endswith((".tar", ".bin", ".parquet", ".npy", ".receipt"))


class Hub:
    """Serves `folder` as a private repository. As on the Hub, `/resolve/` redirects to a signed link.

    Uploads go by git LFS, so a writer needs `HF_HUB_DISABLE_XET`.
    The repository is missing while `folder` is.

    Attributes:
        front: The proxy before the API and `/resolve/`, which the Hub limits.
        cdn: The proxy before the files.
        signature: That of the links. Change it, and those given out so far have expired.
        commits: The number of files in each commit.
        created: The request that created the repository.
    """

    url = f"hf://datasets/{_REPOSITORY}"

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.folder, self.signature = Path(folder), 0
        self.commits: list[int] = []
        self.created: dict[str, Any] | None = None
        self.history: dict[str, dict[str, bytes]] = {}
        self.uploads: dict[str, bytes] = {}
        self.lock = threading.Lock()
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        enter = self._stack.enter_context
        self.cdn = enter(Proxy(enter(http_server(self.folder)), faults=self._check_signature))
        self.front = enter(Proxy(Store("http", enter(serve(partial(_Handler, self))))))
        self.options = {"endpoint": self.front.url, "token": _TOKEN}
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def head(self) -> str:
        return f"{len(self.commits):040x}"

    def files(self, revision: str = "main") -> dict[str, bytes] | None:
        if revision not in ("main", self.head):
            return self.history.get(revision)
        found = (one for one in sorted(self.folder.rglob("*")) if one.is_file())
        return {one.relative_to(self.folder).as_posix(): one.read_bytes() for one in found}

    def _check_signature(self, request: Request) -> Refuse | None:
        return None if request.query == f"signature={self.signature}" else Refuse(403)


class _Handler(QuietHandler):
    def __init__(self, hub: Hub, *args: Any) -> None:
        self._hub = hub
        super().__init__(*args)

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path, _, query = self.path.partition("?")
        with self._hub.lock:
            self._route(unquote(path), query, body)

    do_GET = do_HEAD = do_POST = do_PUT = answer

    def _route(self, path: str, query: str, body: bytes) -> None:
        hub = self._hub
        if path == "/upload":
            hub.uploads[hashlib.sha256(body).hexdigest()] = body
            self._send(200)
        elif self.headers["Authorization"] != f"Bearer {_TOKEN}":
            self._refuse(401, "RepoNotFound")
        elif path == "/api/repos/create":
            if not (existed := hub.folder.exists()):
                hub.created = json.loads(body)
                hub.folder.mkdir()
                (hub.folder / ".gitattributes").write_text("*.tar filter=lfs\n")
            self._send(409 if existed else 200, {"url": f"{hub.front.url}/datasets/{_REPOSITORY}"})
        elif path == f"/datasets/{_REPOSITORY}.git/info/lfs/objects/batch":
            upload = {"actions": {"upload": {"href": f"{hub.front.url}/upload"}}}
            asked = json.loads(body)["objects"]
            self._send(
                200, {"objects": [one if one["oid"] in hub.uploads else one | upload for one in asked]}
            )
        elif not (match := _ROUTE.fullmatch(path)) or not hub.folder.exists():
            self._refuse(404, "RepoNotFound")
        elif (files := hub.files(match[2] or "main")) is None:
            self._refuse(404, "RevisionNotFound")
        else:
            self._act(match[1], match[3] or "", files, query, body)

    def _act(self, action: str | None, name: str, files: dict[str, bytes], query: str, body: bytes) -> None:
        folders = {one[: slash.start()] for one in files for slash in re.finditer("/", one)}
        paths = sorted({*files, *folders})
        if action in (None, "revision"):
            siblings = [{"rfilename": one} for one in files]
            self._send(200, {"id": _REPOSITORY, "sha": self._hub.head, "siblings": siblings})
        elif action == "paths-info":
            asked = parse_qs(body.decode())["paths"]
            self._send(200, [_entry(one, files) for one in paths if one in asked])
        elif action == "tree" and name in ("", *folders):
            below = [one for one in paths if one.startswith(f"{name}/".lstrip("/"))]
            if "recursive=true" not in query.lower():
                below = [one for one in below if one.rpartition("/")[0] == name]
            self._send(200, [_entry(one, files) for one in below])
        elif action == "resolve" and name in files:
            self._resolve(name, files)
        elif action == "preupload":
            modes = [
                one | {"uploadMode": "lfs" if _is_large(one["path"]) else "regular", "shouldIgnore": False}
                for one in json.loads(body)["files"]
            ]
            self._send(200, {"files": modes})
        elif action == "commit":
            self._commit([json.loads(line) for line in body.splitlines()], files)
        else:
            self._refuse(404, "EntryNotFound")

    def _resolve(self, name: str, files: dict[str, bytes]) -> None:
        hub, entry = self._hub, _entry(name, files)
        facts = {"X-Repo-Commit": hub.head, "ETag": f'"{entry["oid"]}"'}
        if not _is_large(name):
            self._send(200, files[name], facts)
            return
        facts |= {"X-Linked-Etag": facts["ETag"], "X-Linked-Size": str(entry["size"])}
        if "xet-fileinfo" in self.headers.get("Accept", ""):
            self._send(200, {}, facts)
        else:
            link = f"{hub.cdn.url}/{quote(name)}?signature={hub.signature}"
            self._send(302, headers={"Location": link, **facts})

    def _commit(self, lines: list[dict[str, Any]], files: dict[str, bytes]) -> None:
        hub, (header, *operations) = self._hub, lines
        if header["value"].get("parentCommit", hub.head) != hub.head:
            self._send(412, {"error": "A commit has happened since. Please refresh and try again."})
            return
        changes: dict[str, bytes | None] = {}
        for kind, value in ((one["key"], one["value"]) for one in operations):
            if kind == "file" and not (_is_large(value["path"]) and value["content"]):
                changes[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in hub.uploads:
                changes[value["path"]] = hub.uploads[value["oid"]]
            elif kind == "deletedFile" and value["path"] in files:
                changes[value["path"]] = None
            else:
                self._send(400, {"error": f"Cannot commit {kind} {value['path']}."})
                return
        hub.history[hub.head] = files
        hub.commits.append(len(changes))
        for name, data in changes.items():
            place = hub.folder / name
            place.parent.mkdir(parents=True, exist_ok=True)
            place.unlink(missing_ok=True)  # a download may be reading it
            if data is not None:
                place.write_bytes(data)
        self._send(200, {"commitOid": hub.head})

    def _refuse(self, status: int, code: str) -> None:
        self._send(status, headers={"X-Error-Code": code, "X-Repo-Commit": self._hub.head})

    def _send(self, status: int, value: Any = b"", headers: dict[str, str] | None = None) -> None:
        body = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, text in {**(headers or {}), "Content-Length": str(len(body))}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)


def _entry(path: str, files: dict[str, bytes]) -> dict[str, Any]:
    data = files.get(path, b"")
    entry = {"path": path, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
    if path in files and _is_large(path):
        entry["lfs"] = {"oid": hashlib.sha256(data).hexdigest(), "size": len(data), "pointerSize": 130}
    return entry | {"type": "file" if path in files else "directory"}
