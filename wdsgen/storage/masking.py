"""Masking known secrets in text, in each spelling that another library may quote them in."""

import json
import re
from base64 import b64encode, urlsafe_b64encode
from collections.abc import Iterable, Iterator, Mapping
from typing import Any
from urllib.parse import quote, quote_plus, unquote

MASK = "***"
SHORTEST_DISTINCT = 6
"""A shorter secret may also be a part of an ordinary word, so it is masked only where it stands alone."""

_SECRET_OPTION = re.compile(
    r"key|secret|token|pass|pwd|auth|login|cookie|credential|signature|header|params|connection_string",
    re.IGNORECASE,
)
_NO_SECRETS = {"", "anon", "cache", "cloud", "basic", "bearer", "token"}


def option_texts(value: Any, is_secret: bool = False) -> Iterator[tuple[str, bool]]:
    """Each text in storage options, at any depth, and whether its option's name marks it as a secret."""
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from option_texts(item, is_secret or bool(_SECRET_OPTION.search(str(name))))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from option_texts(item, is_secret)
        if is_secret and isinstance(value, tuple) and len(value) > 1:  # a user and a password
            yield f"{value[0]}:{value[1]}", True
    elif isinstance(value, bytes):
        yield value.decode("latin-1"), is_secret
    elif isinstance(value, str | int) and not isinstance(value, bool):
        yield str(value), is_secret


def masked(text: str, secrets: Iterable[str]) -> str:
    found = {
        spelling
        for secret in secrets
        for part in _parts(secret)
        for spelling in _spellings(part)
        if spelling in text and spelling.strip().lower() not in _NO_SECRETS
    }
    for spelling in sorted(found, key=lambda spelling: (-len(spelling), spelling)):
        if len(spelling) >= SHORTEST_DISTINCT:
            text = text.replace(spelling, MASK)
        else:
            text = re.sub(rf"(?<![^\W_]){re.escape(spelling)}(?![^\W_])", MASK, text)
    return text


def _parts(secret: str) -> set[str]:
    """An error may quote a token without its "Bearer", or one setting of a connection string."""
    settings = [part for part in re.split("[;&=]", secret) if len(part) >= 2 * SHORTEST_DISTINCT]
    return {secret, unquote(secret), *secret.split(), *settings}


def _spellings(secret: str) -> Iterator[str]:
    data = secret.encode(errors="replace")
    yield from (secret, repr(secret)[1:-1], ascii(secret)[1:-1], json.dumps(secret)[1:-1], repr(data)[2:-1])
    for quoted in (quote(data), quote(data, safe=""), quote_plus(data), quote(data, "!$&'()*+,;=:@/?")):
        yield quoted
        yield re.sub("%..", lambda escape: escape[0].lower(), quoted)
    for encode in (b64encode, urlsafe_b64encode):
        yield encode(data).decode().rstrip("=")
        yield encode(secret.encode("latin-1", "replace")).decode().rstrip("=")
        # Inside a longer text, base64 gives it one of three forms, by where its groups of three bytes start.
        for start in range(3):
            groups = data[start : start + (len(data) - start) // 3 * 3]
            if len(groups) >= SHORTEST_DISTINCT:
                yield encode(groups).decode()
