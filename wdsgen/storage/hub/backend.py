"""A backend that gathers changes into few commits. This process sees each change at once all the same."""

import os
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any, cast

from wdsgen.storage.backend import Backend
from wdsgen.storage.http import Version, Write
from wdsgen.storage.hub.client import HubClient
from wdsgen.storage.hub.repository import Content, Edit, Repository
from wdsgen.storage.hub.urls import split_repository
from wdsgen.storage.hub.waiting import Waiting

SMALL = 32 << 20
"""A larger file is uploaded at once, and cannot be read before its commit."""


class HubBackend(Backend):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        self._waiting: dict[str, Waiting] = {}

    def info(self, url: str) -> dict[str, Any]:
        content = self._content(url)
        return _file_info(content) if content else super().info(url)

    def listing(self, url: str, *, deep: bool) -> dict[str, dict[str, Any]]:
        waiting, path = self._find(url)
        prefix = f"{path}/" if path else ""
        edits = {
            name[len(prefix) :]: one for name, one in waiting.edits.copy().items() if name.startswith(prefix)
        }
        if not all(_is_listable(edit, deep=deep) for edit in edits.values()):
            waiting.flush()
            edits = {}
        try:
            found = super().listing(url, deep=deep)
        except FileNotFoundError:
            if not edits:
                raise
            found = {}
        for name, edit in edits.items():
            if not isinstance(edit, Content):
                found.pop(name, None)
            elif deep or "/" not in name:
                found[name] = _file_info(edit)
            else:
                found[name.partition("/")[0]] = {"type": "directory"}
        return found

    def read(self, url: str, start: int, stop: int | None, version: Version, write: Write) -> None:
        if content := self._content(url):
            if (data := content.data) is not None:
                version.expect(content.size, None)
                write(data[start:stop])
                return
            self.flush(url)
        super().read(url, start, stop, version, write)

    def upload(self, url: str, local: str, *, staged: bool = False) -> None:
        waiting, path = self._find(url)
        content = Content(os.path.getsize(local), None, is_staged=staged)
        if content.size > SMALL:
            self._request(url, lambda repository: repository.upload({path: (content, local)}))
        else:  # so that a wrong name or token shows now, and not at the commit
            self._request(url, lambda repository: None)
        if not content.sha256:
            content.data = Path(local).read_bytes()
        waiting.add({path: content})

    def create(self, url: str, data: bytes) -> None:
        waiting, path = self._find(url)
        waiting.create(path, data)

    def move(self, url: str, target: str) -> None:
        waiting, path = self._find(url)
        waiting.move(path, self._find(target)[1])

    def remove(self, url: str) -> None:
        waiting, path = self._find(url)
        waiting.add({path: None})

    def batch(self, url: str) -> AbstractContextManager[None]:
        return self._find(url)[0].batch()

    def flush(self, url: str) -> None:
        self._find(url)[0].flush()

    def hand_over(self, url: str) -> Any:
        return self._find(url)[0].take()

    def take_over(self, url: str, files: Any) -> None:
        self._find(url)[0].add(files)

    def _content(self, url: str) -> Content | None:
        """The file's bytes that wait for a commit, or None if the Hub has the newest."""
        waiting, path = self._find(url)
        try:
            edit = waiting.edits[path]
        except KeyError:
            return None
        if edit is None:
            raise FileNotFoundError(path)
        if isinstance(edit, Content) and edit.replaces:
            return edit
        waiting.flush()
        return None

    def _find(self, url: str) -> tuple[Waiting, str]:
        top, path = split_repository(url) or (url, "")
        if top not in self._waiting:
            self._waiting.setdefault(top, Waiting(partial(self._request, top)))
        return self._waiting[top], path

    def _request(self, url: str, action: Callable[[Repository], None]) -> None:
        self._retried(lambda client: action(cast(HubClient, client).repository(url)))


def _is_listable(edit: Edit, *, deep: bool) -> bool:
    """Whether a listing can allow for the edit before its commit. A deletion may leave a folder empty."""
    return edit.replaces if isinstance(edit, Content) else edit is None and deep


def _file_info(content: Content) -> dict[str, Any]:
    return {"type": "file", "size": content.size}
