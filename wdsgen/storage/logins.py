"""Finding the login in a URL, also where its special characters were not percent-encoded.

By the standard, a login ends at the last @ before the first /, ? or #. People paste passwords that have those
characters, so a later @ counts too if the text after it looks more like a host than the text before it.
"""

import re

FILE_SCHEMES = {
    *("file", "local", "memory", "zip", "tar", "untar", "libarchive", "dir", "reference", "data"),
    *("simplecache", "filecache", "blockcache", "cached"),
}
"""A path follows these directly, with no host."""
_WITH_ANOTHER_AT = {"hf", "abfs", "abfss", "adl", "az", "wasb", "wasbs", "oci", "git", "github"}
"""As in abfs://container@account and hf://name@revision."""
_WITH_ACCOUNTS = {"ftp", "sftp", "ssh", "smb", "hdfs", "webhdfs"}
_ACCOUNT_NAME = re.compile(r"[a-z][a-z._-]{0,11}\d?")

_PORT = r"(?::[\d{},.]+)"  # with the braces of a pattern
_END = r"(?=[/?#]|::[a-z]+://|['\",;)>]*(?:\s|$))"
_ADDRESS = r"(?:localhost|\d+\.\d+\.\d+\.\d+|\[[\da-f:.]+(?:%\w+)?\])"
_DOMAIN = r"[\w.{},-]+\.[a-z]{2,}"
_HOST = re.compile(rf"(?:{_ADDRESS}|[\w.{{}},~-]+){_PORT}?{_END}", re.IGNORECASE)
_HOST_BY_ADDRESS = re.compile(rf"{_ADDRESS}{_PORT}?{_END}", re.IGNORECASE)
_HOST_BY_DOMAIN = re.compile(rf"{_DOMAIN}{_PORT}?{_END}", re.IGNORECASE)
_SURELY_A_HOST = re.compile(rf"(?:{_ADDRESS}{_PORT}?|[\w.-]+{_PORT}){_END}", re.IGNORECASE)
_LIKELY_A_HOST = re.compile(rf"{_DOMAIN}/", re.IGNORECASE)
_HOST_IN_A_SENTENCE = re.compile(rf"(?:{_ADDRESS}{_PORT}?|{_DOMAIN})[.,;:)'\"]*\s", re.IGNORECASE)
_QUERY = re.compile(r"\?[\w.%-]+=")


def login_length(scheme: str, rest: str) -> int:
    """How many characters of `rest`, the text after "://", are a login and its @. 0 if there is no login."""
    if "@" not in rest or rest.startswith("arn:"):
        return 0
    if scheme in FILE_SCHEMES or scheme in _WITH_ANOTHER_AT:
        first = rest.partition("/")[0]
        if "@" in first or scheme in FILE_SCHEMES:
            return first.rfind("@") + 1 if "@" in first and ":" in first.partition("@")[0] else 0
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    is_web = scheme.endswith(("http", "https"))
    length = authority.rfind("@") + 1
    if is_web or ":" in authority:
        length = _later_end(rest, length, len(authority), is_web) or length
    if scheme in _WITH_ACCOUNTS and _ACCOUNT_NAME.fullmatch(rest, 0, max(length - 1, 0)):
        return 0  # a plain user name is no secret
    return length


def starts_with_host(text: str) -> bool:
    return bool(_HOST.match(text))


def is_host_in_a_sentence(text: str) -> bool:
    """Whether `text` starts with a host and a space, so that a later @ has nothing to do with it."""
    return bool(_HOST_IN_A_SENTENCE.match(text))


def _later_end(rest: str, usual_end: int, authority_end: int, is_web: bool) -> int:
    """Where a login that has a /, ? or # ends, or 0 if the standard's reading is the likelier one."""
    ends = [at.end() for at in re.finditer("@", rest) if at.start() > authority_end]
    if not ends or _HOST_BY_ADDRESS.match(rest, usual_end):
        return 0
    host = _HOST.match(rest, usual_end)
    if not host or host.end() < authority_end:
        return max((end for end in ends if _HOST.match(rest, end)), default=ends[-1])
    # Only a web URL can escape an @ in its path, so sftp://nas:22/home/bob@example.com/ has no login.
    has_password = ":" in rest[:usual_end]
    if (is_web or has_password) and not _HOST_BY_DOMAIN.match(rest, usual_end):
        likely = (end for end in ends if _SURELY_A_HOST.match(rest, end) or _LIKELY_A_HOST.match(rest, end))
        return max(likely, default=0)
    query = _QUERY.search(rest)
    ends = [end for end in ends if not query or end < query.start()]
    return max((end for end in ends if _SURELY_A_HOST.match(rest, end)), default=0)
