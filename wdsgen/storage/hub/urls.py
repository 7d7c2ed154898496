"""Telling a repository from the path in it, without a request."""

import re

_URL = re.compile(
    r"(hf://(?!buckets/)(?:(?:datasets|models|spaces|kernels)/)?+[^/@]+/[^/@]+"
    r"(?:@(?:refs/(?:convert|pr)/[\w.-]+|[^/]+))?)(?:/(.*))?",
    re.DOTALL,
)


def split_repository(url: str) -> tuple[str, str] | None:
    """The URL of the repository with its revision, and the path in it. None for any other kind of URL."""
    match = _URL.fullmatch(url) if url.startswith("hf://") and "::" not in url else None
    return (match[1], (match[2] or "").strip("/")) if match else None


def repository_of(url: str) -> tuple[str, str, str]:
    """The repository's kind, such as "dataset", its OWNER/NAME, and its revision or ""."""
    name, _, revision = (split_repository(url) or (url,))[0].removeprefix("hf://").partition("@")
    *kind, owner, own = name.split("/")
    return (kind[0].removesuffix("s") if kind else "model"), f"{owner}/{own}", revision
