"""The requests that change one branch of a repository on the Hub. Each of them can be repeated."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from wdsgen.storage.error_kinds import StatusError

_PATHS_AT_ONCE = 250
_COMMIT_SECONDS = 90
"""The Hub itself stops waiting for a commit after a minute."""
_SECONDS = {"second": 1, "minute": 60, "hour": 3600}


@dataclass
class Content:
    """A file's new bytes. At least one of `data` and `sha256` is set."""

    size: int
    data: bytes | None
    sha256: str | None = None
    """Set once the bytes are in the Hub's store of large files, where a commit only has to name them."""
    is_offered: bool = False
    """Whether the Hub has said if it keeps the file in that store or in git."""
    is_staged: bool = False
    """Whether no other process needs the file yet."""
    replaces: bool = True


@dataclass(frozen=True)
class Copy:
    """The bytes of another file. It changes nothing if that file is missing."""

    source: str


Edit = Content | Copy | None
"""What becomes of a path. None deletes it."""


class Repository:
    def __init__(self, fs: Any, place: Any) -> None:
        """`place` is what the file system `fs` has resolved a path to."""
        from huggingface_hub import HfApi

        self._api, self._branch = HfApi(endpoint=fs.endpoint, token=fs.token), place.revision
        self._names = {"repo_id": place.repo_id, "repo_type": place.repo_type}

    def upload(self, files: Mapping[str, tuple[Content, str | bytes]]) -> None:
        """Send the files that the Hub keeps outside git, each from a local path or bytes, with no commit."""
        from huggingface_hub import CommitOperationAdd

        additions = [CommitOperationAdd(path, source) for path, (_, source) in files.items()]
        try:
            # In place of the repository's .gitignore, which would leave files out without a word.
            self._api.preupload_lfs_files(
                **self._names, additions=additions, revision=self._branch, gitignore_content="#"
            )
        except RuntimeError as error:  # which hides whether a retry may help
            raise error.__cause__ or error from None
        for addition, (content, _) in zip(additions, files.values(), strict=True):
            content.is_offered = True
            if content.size and addition.path_or_fileobj == b"":  # the library frees what it has sent
                content.sha256 = addition.upload_info.sha256.hex()

    def commit(self, edits: Mapping[str, Edit]) -> None:
        """Make the edits, whose contents have been offered, in one commit.

        `create_commit` cannot do this: it has no timeout, and it fails on a file that is gone already.
        """
        asked = [
            edit.source if isinstance(edit, Copy) else path
            for path, edit in edits.items()
            if not (isinstance(edit, Content) and edit.replaces)
        ]
        header: dict[str, str] = {"summary": "Update with wdsgen"}
        found: dict[str, Any] = {}
        if asked:  # The Hub then refuses the commit if another has come since we looked.
            header["parentCommit"] = self._api.repo_info(**self._names, revision=self._branch).sha or ""
            found = self._files(sorted(set(asked)), header["parentCommit"])
        lines = []
        for path, edit in edits.items():
            if isinstance(edit, Content) and (edit.replaces or path not in found):
                lines.append(_addition(path, edit))
            elif isinstance(edit, Copy) and edit.source in found:
                lines.append(_addition(path, self._content_of(found[edit.source], header["parentCommit"])))
            elif edit is None and path in found:
                lines.append({"key": "deletedFile", "value": {"path": path}})
        if lines:
            self._send([{"key": "header", "value": header}, *lines])

    def _files(self, paths: list[str], commit: str) -> dict[str, Any]:
        return {
            info.path: info
            for start in range(0, len(paths), _PATHS_AT_ONCE)
            for info in self._api.get_paths_info(
                **self._names, paths=paths[start : start + _PATHS_AT_ONCE], revision=commit
            )
            if hasattr(info, "blob_id")
        }

    def _content_of(self, file: Any, commit: str) -> Content:
        from huggingface_hub import get_session, hf_hub_url
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        if file.lfs:
            return Content(file.size, None, file.lfs.sha256)
        url = hf_hub_url(**self._names, filename=file.path, revision=commit, endpoint=self._api.endpoint)
        headers = build_hf_headers(token=self._api.token)
        response = get_session().get(url, headers=headers, timeout=_COMMIT_SECONDS)
        hf_raise_for_status(response)
        return Content(file.size, response.content)

    def _send(self, lines: list[dict[str, Any]]) -> None:
        from huggingface_hub import get_session
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        repository = "{repo_type}s/{repo_id}".format(**self._names)
        session: Any = get_session()
        body = "data" if hasattr(session, "mount") else "content"  # before 1.0, the library uses requests
        response = session.post(
            f"{self._api.endpoint}/api/{repository}/commit/{quote(self._branch, safe='')}",
            headers=build_hf_headers(token=self._api.token) | {"Content-Type": "application/x-ndjson"},
            timeout=_COMMIT_SECONDS,
            **{body: "".join(f"{json.dumps(line)}\n" for line in lines).encode()},
        )
        if response.status_code in (409, 412):
            raise ConnectionError(f"other commits keep getting in first (HTTP {response.status_code})")
        # The limit on commits gives its wait in words.
        wait = re.search(r"retry this action in (?:about )?(\d+) (second|minute|hour)", response.text)
        if response.status_code == 429 and wait:
            seconds = int(wait[1]) * _SECONDS[wait[2]]
            raise StatusError(429, "too many commits", {"Retry-After": str(seconds)})
        hf_raise_for_status(response)


def _addition(path: str, content: Content) -> dict[str, Any]:
    if content.sha256:
        value = {"path": path, "algo": "sha256", "oid": content.sha256, "size": content.size}
        return {"key": "lfsFile", "value": value}
    text = base64.b64encode(content.data or b"").decode()
    return {"key": "file", "value": {"path": path, "content": text, "encoding": "base64"}}
