"""URLs as text: joining them, and keeping their secrets out of what we print and store."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes

from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.logins import FILE_SCHEMES, is_host_in_a_sentence, login_length, starts_with_host
from wdsgen.storage.masking import MASK, SHORTEST_DISTINCT, masked, option_texts

_CACHES = ("simplecache", "filecache", "blockcache", "cached")
_WEB = ("http://", "https://")
_SCHEME = re.compile(r"([a-z][a-z0-9+.-]{0,31})://", re.IGNORECASE)
_BETWEEN_LINKS = re.compile(r"::(?![^\[]*\])")  # not inside an IPv6 address
_WEB_QUERY = re.compile(r"[?#]")
_OTHER_QUERY = re.compile(r"[?#](?!versionId=[^&]*$)[\w.%-]+=")
"""In a bucket, a plain ? is a wildcard or a part of a name, and versionId chooses an object's version."""
_QUERY_IN_TEXT = re.compile(
    r"(https?://[^?#\s]*)[?#]\S*?(?=::|\s|$)|(\?|(?<=\S)#)[\w.%-]+=\S*", re.IGNORECASE
)
_ONE_WEB_URL = re.compile(r"(\S*::)?https?://[^\s/]*(/(?!.*://).*)?", re.IGNORECASE)
_AUTHORIZATION = re.compile(r"\b(Basic|Bearer) (?![a-z]+\b)[\w+/.~-]{4,}=*")
_MISTYPED = re.compile(
    r"((^|/)(https?|s?ftp|s3|gs)(:[/\\]|//)|^https?:).*(@|[?#]\w+=)"  # as pathlib leaves a URL
    r"|^://.*@"
    r"|^[^/]+@[\w-]+((\.[\w-]+)*:\d+|(\.\d+){3})/"  # without a scheme
    r"|^[^/:]+:[^/]+@[\w-]+(\.[\w-]+)+/"
    r"|^[\w-]+[.:][\w.:-]+/.*\?\w+=",
    re.IGNORECASE | re.DOTALL,
)


def normalise(url: str | os.PathLike[str]) -> str:
    """A local file as an absolute path, or a URL with its schemes in lower case.

    A URL whose login cannot be told from its host is refused, since a library would quote it or send it on.
    """
    text = re.sub(r"(?i)^(file|local)://", "", os.fspath(url))
    is_url = "://" in text or "::" in text
    if os.path.exists(text):
        return os.path.abspath(text)
    if (not is_url or not re.match(r"\s*[\w+.-]+(://|::)", text)) and _MISTYPED.search(text):
        raise WdsgenError(
            "A path that does not exist looks like a mistyped URL. It is not shown, since it may hold a "
            "secret. Give a URL as text, with its scheme and two slashes, as in https://host/folder."
        )
    if not is_url:
        return os.path.abspath(os.path.expanduser(text))
    text = re.sub(r"^(zip|tar)::", r"\1://::", text.lstrip())
    return text if is_local(text) else "::".join(map(_normalised_link, _links(text)))


def _normalised_link(link: str) -> str:
    scheme, login, rest = _parts(link)
    if not scheme:
        return link
    is_web = scheme in ("http", "https")
    if is_web and not starts_with_host(rest):
        raise WdsgenError(
            f"The {scheme}:// URL has no valid host and port. It is not shown, since it may hold a secret. "
            f"Write it as {scheme}://user:password@host:port/path."
        )
    if scheme in FILE_SCHEMES or not login:
        return f"{scheme}://{login}{rest}"
    has_one_reading = (login + rest).count("@") == 1 and not starts_with_host(login)
    if is_web and (has_one_reading or not re.search("[/?#]", login)):
        user_and_password = (
            quote(unquote_to_bytes(os.fsencode(part)), safe="") for part in login[:-1].split(":", 1)
        )
        return f"{scheme}://{':'.join(user_and_password)}@{rest}"
    if re.search("[/?#]|::", login):
        cure = (
            "In a login write / as %2F, ? as %3F and # as %23, and in a path write @ as %40."
            if is_web
            else "Give the login as storage options."
        )
        raise WdsgenError(f"It is unclear where the login in the {scheme}:// URL ends. {cure}")
    return f"{scheme}://{login}{rest}"


def _parts(link: str) -> tuple[str, str, str]:
    """A link's scheme in lower case, its login with the @, and the rest. The first two may be empty."""
    match = _SCHEME.match(link)
    if not match:
        return "", "", link
    scheme, rest = match[1].lower(), link[match.end() :]
    length = login_length(scheme, rest)
    return scheme, rest[:length], rest[length:]


def _links(url: str) -> list[str]:
    """The links of an fsspec chain, from the outside in. A :: in a login or a web URL separates none."""
    links: list[str] = []
    while "::" in url:
        scheme, login, _ = _parts(url)
        start = 0 if scheme in FILE_SCHEMES or "://" in login else len(scheme) + len(login)
        separator = _BETWEEN_LINKS.search(url, start)
        if not separator or scheme in ("http", "https"):
            break
        links.append(url[: separator.start()])
        url = url[separator.end() :]
    return [*links, url]


def is_local(url: str) -> bool:
    return url.startswith("/")


def is_http(url: str) -> bool:
    return url.startswith(_WEB)


def schemes(url: str) -> list[str]:
    """The scheme of each link of a chain, from the outside in."""
    if is_local(url):
        return ["file"]
    return [link.split("://")[0] if "://" in link or link in _CACHES else "file" for link in _links(url)]


def split(url: str) -> tuple[str, str, str]:
    """Cut a URL into its path and what comes before and after: links of a chain, a scheme, a query."""
    if is_local(url):
        return "", url, ""
    links = _links(url)
    main = next((i for i, link in enumerate(links) if link.split("://")[0] not in _CACHES), 0)
    scheme, marks, path = links[main].partition("://") if "://" in links[main] else ("", "", links[main])
    query = ""
    if is_http(links[main]) and (mark := _WEB_QUERY.search(path)):
        path, query = path[: mark.start()], path[mark.start() :]
    return "::".join([*links[:main], scheme + marks]), path, "::".join([query, *links[main + 1 :]])


def innermost(url: str) -> str:
    """The last link of a chain, which names the file that is really stored."""
    return url if is_local(url) else _links(url)[-1]


def join(url: str, name: str) -> str:
    before, path, after = split(url)
    if before.endswith(_WEB):
        name = quote(name)
    return before + (f"{path.rstrip('/')}/{name}" if path else name) + after


def parent_and_name(url: str) -> tuple[str, str]:
    before, path, after = split(url)
    parent, slash, name = path.rstrip("/").rpartition("/")
    scheme = before.rpartition("::")[2].removesuffix("://")
    if scheme and not slash and scheme not in FILE_SCHEMES:  # the name is the host's
        name = name[login_length(scheme, name) :]
    name = unquote(name) if before.endswith(_WEB) else name
    return before + (parent or ("/" if path.startswith("/") else "")) + after, name


def shown(url: str) -> str:
    """The URL without its logins, queries and fragments."""
    if is_local(url):
        return url
    return "::".join(_public_and_secret(link)[0] for link in _links(url))


def _public_and_secret(link: str) -> tuple[str, str, str]:
    """A link as it may be shown, its login, and its query with any fragment."""
    scheme, login, rest = _parts(link)
    if not scheme:
        return link, "", ""
    pattern = _WEB_QUERY if scheme in ("http", "https") else _OTHER_QUERY
    query = None if scheme in FILE_SCHEMES else pattern.search(rest)
    end = query.start() if query else len(rest)
    return f"{link[: len(scheme)]}://{rest[:end]}", login[:-1], rest[end + 1 :]


def store_of(url: str) -> str:
    """The bucket or the server that holds the data, for messages."""
    return "/".join(_links(shown(url))[-1].split("/")[:3])


def redact(text: str, options: Mapping[str, Any] | None = None, url: str = "") -> str:
    """Remove the logins and queries of the URLs in `text`.

    The secrets in storage `options` and in `url` are masked too, wherever `text` quotes them.
    """
    if options or url:
        secrets = list(_secrets_in(url))
        for value, is_secret in option_texts(options):
            secrets += [value] if is_secret else _secrets_in(value)
        text = _AUTHORIZATION.sub(rf"\1 {MASK}", masked(text, secrets))
    text = _without_logins(text)
    if _ONE_WEB_URL.fullmatch(text):  # so a space does not end its query
        return shown(text)
    return _QUERY_IN_TEXT.sub(r"\1", text)


def _without_logins(text: str) -> str:
    before, *pieces = _SCHEME.split(text)
    kept = [before]
    for scheme, rest in zip(pieces[::2], pieces[1::2], strict=True):
        length = 0 if is_host_in_a_sentence(rest) else login_length(scheme.lower(), rest)
        kept.append(f"{scheme}://{rest[length:]}")
    return "".join(kept)


def _secrets_in(url: str) -> Iterator[str]:
    for link in _links(url):
        _, login, query = _public_and_secret(link)
        if login:
            user, _, password = login.partition(":")
            # Beside a password the user's name is no secret, unless it is long enough to be a token.
            yield from (login, f"{login}:", password, user if len(user) > 12 or not password else "")
        values = [query, *(setting.partition("=")[2] for setting in re.split("[&#]", query))]
        yield from (value for value in values if len(value) >= SHORTEST_DISTINCT)
