"""The Hugging Face Hub, which limits requests for download links but not downloads, so links are reused."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import urlsplit

from wdsgen.runtime.errors import warn
from wdsgen.runtime.threads import interruptible
from wdsgen.storage.clients import Client
from wdsgen.storage.error_kinds import StatusError, is_transient, lacks_repository
from wdsgen.storage.http import Address
from wdsgen.storage.hub.repository import Repository
from wdsgen.storage.hub.urls import repository_of

T = TypeVar("T")

_MOST_LINKS = 16_384


class HubClient(Client):
    def __init__(self, url: str, routed: Mapping[str, Mapping[str, Any]], timeout: float) -> None:
        super().__init__(url, routed, timeout)
        self._links: dict[tuple[str, str | None], Address] = {}
        # Threads that want the same file share a lock, and so a request. Other files seldom share it.
        self._asking = [threading.Lock() for _ in range(64)]

    def call(self, url: str, action: Callable[[Any, str], T]) -> T:
        with self._lock:
            self.fs.dircache.clear()  # it ignores use_listings_cache
            self._resolved(url)
            return super().call(url, action)

    def info(self, url: str) -> dict[str, Any]:
        if not (self._is_in_repository(url) and self._resolved(url).path_in_repo):
            return super().info(url)
        # This asks about the one file, where the default lists its whole folder.
        return self.fs.info(self.path(url), refresh=True, expand_info=True)

    def address(self, url: str, content: str | None) -> Address:
        if content is None:  # a link is to fixed bytes, and this read wants the newest
            return interruptible(lambda: self._link(url))
        return self._links.get((url, content)) or interruptible(lambda: self._kept_link(url, content))

    def readdress(self, url: str, content: str | None, error: Exception) -> bool:
        if is_transient(error):
            return False
        self._links.pop((url, content), None)
        return content is not None and isinstance(error, StatusError)  # the link has expired

    def repository(self, url: str) -> Repository:
        """The repository to write this file to. A missing one is created, as a private one."""
        with self._lock:
            try:
                return Repository(self.fs, self._resolved(url))
            except FileNotFoundError as error:
                if not lacks_repository(error) or not self._create_repository(url):
                    raise
            return Repository(self.fs, self._resolved(url))

    def _create_repository(self, url: str) -> bool:
        """Returns False where the URL names a branch that a new repository would not have."""
        from huggingface_hub import HfApi

        kind, name, revision = repository_of(url)
        if revision not in ("", "main"):
            return False
        api = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
        api.create_repo(name, repo_type=kind, private=True, exist_ok=True)
        warn(
            f"The Hub had no {kind} repository {name}, so it was created as a private one. "
            "To share it, make it public in its settings."
        )
        return True

    def _kept_link(self, url: str, content: str) -> Address:
        with self._asking[hash(url) % len(self._asking)]:
            link = self._links.get((url, content))
            if link is None:
                if len(self._links) >= _MOST_LINKS:
                    self._links.clear()
                link = self._links[url, content] = self._link(url)
            return link

    def _link(self, url: str) -> Address:
        from huggingface_hub import get_hf_file_metadata, hf_hub_url
        from huggingface_hub.utils import build_hf_headers

        fs, file = self.fs, self._resolved(url)
        headers = build_hf_headers(token=fs.token)
        if not self._is_in_repository(url):
            return Address(self.call(url, lambda fs, path: fs.url(path)), headers)
        resolver = hf_hub_url(
            file.repo_id,
            file.path_in_repo,
            repo_type=file.repo_type,
            revision=file.revision,
            endpoint=fs.endpoint,
        )
        # By default the library asks for a Xet file's description, which comes without a link.
        link = get_hf_file_metadata(
            resolver, token=fs.token, timeout=self._timeout, headers={"Accept": "*/*"}
        ).location
        is_on_hub = urlsplit(link)[:2] == urlsplit(resolver)[:2]
        return Address(link, headers if is_on_hub else {})

    def _is_in_repository(self, url: str) -> bool:
        """Whether the file is in a repository, and not in one of the Hub's buckets."""
        return not self.path(url).startswith("buckets/")

    def _resolved(self, url: str) -> Any:
        with self._lock:
            try:
                return self.fs.resolve_path(self.path(url))
            except FileNotFoundError:
                self.fs.invalidate_cache()  # or it would never look for the repository again
                raise
