"""URLs as text: joining them, and keeping their secrets out of what we print and store."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_LINKS = re.compile(r"::(?![^\[]*\])")  # not inside an IPv6 address
# Other schemes have an @ that is no login, as in abfs://container@account and hf://name@revision.
_USER = re.compile(r"(?:(?<=http://)|(?<=https://)|(?<=://)(?=[^/\s@]*:))[^/\s]*@")
_QUERY = re.compile(r"(https?://[^?\s]*)\?\S*?(?=::|\s|$)|\?[\w.%-]+=\S*")
_SECRET_OPTION = re.compile(r"key|secret|token|passw|auth|cookie|credential|signature|header", re.IGNORECASE)


def normalise(url: str | os.PathLike[str]) -> str:
    """Local files become absolute paths, and every other URL stays as it is."""
    text = os.fspath(url)
    text = re.sub(r"^(file|local)://", "", text)
    if os.path.exists(text) or not ("://" in text or "::" in text):
        return os.path.abspath(os.path.expanduser(text))
    return re.sub(r"^(zip|tar)::", r"\1://::", text)


def is_local(url: str) -> bool:
    return url.startswith("/")


def is_http(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def schemes(url: str) -> list[str]:
    """The scheme of each link of a chain, from the outside in."""
    links = [] if is_local(url) else _LINKS.split(url)
    return [link.split("://")[0] if "://" in link or link in _CACHES else "file" for link in links] or [
        "file"
    ]


def split(url: str) -> tuple[str, str, str]:
    """Cut a URL into its path and what comes before and after: links of a chain, a scheme, a query."""
    if is_local(url):
        return "", url, ""
    links = _LINKS.split(url)
    main = next((i for i, link in enumerate(links) if link.split("://")[0] not in _CACHES), 0)
    scheme, marks, path = links[main].partition("://") if "://" in links[main] else ("", "", links[main])
    path, mark, query = path.partition("?") if is_http(links[main]) else (path, "", "")
    before = "::".join([*links[:main], scheme + marks])
    return before, path, "::".join([mark + query, *links[main + 1 :]])


def innermost(url: str) -> str:
    """The last link of a chain, which names the file that is really stored."""
    return url if is_local(url) else _LINKS.split(url)[-1]


def join(url: str, name: str) -> str:
    before, path, after = split(url)
    if before.endswith(("http://", "https://")):
        name = quote(name)
    return before + (f"{path.rstrip('/')}/{name}" if path else name) + after


def parent_and_name(url: str) -> tuple[str, str]:
    before, path, after = split(url)
    parent, _, name = path.rstrip("/").rpartition("/")
    name = unquote(name) if before.endswith(("http://", "https://")) else name
    return before + (parent or ("/" if path.startswith("/") else "")) + after, name


def shown(url: str) -> str:
    """The URL without its logins and queries."""
    if is_local(url):
        return url
    return "::".join(
        _USER.sub("", link.partition("?")[0] if is_http(link) else link) for link in _LINKS.split(url)
    )


def store_of(url: str) -> str:
    """The bucket or the server that holds the data, for messages."""
    return "/".join(_LINKS.split(shown(url))[-1].split("/")[:3])


def redact(text: str, options: Mapping[str, Any] | None = None) -> str:
    """Remove passwords and queries from the URLs in `text`, and the values of secret options."""
    for secret in _secrets(options or {}):
        text = text.replace(secret, "***")
    return _QUERY.sub(r"\1", _USER.sub("", text))


def _secrets(options: Mapping[str, Any], secret: bool = False) -> Iterator[str]:
    for name, value in options.items():
        hidden = secret or bool(_SECRET_OPTION.search(str(name)))
        if isinstance(value, Mapping):
            yield from _secrets(value, hidden)
        elif hidden and isinstance(value, str):
            # By word, since an error may quote a token without its "Bearer". Short ones are like "anon".
            yield from (word for word in value.split() if len(word) >= 6)
