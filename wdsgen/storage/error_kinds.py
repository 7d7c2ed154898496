"""Classifying other libraries' errors: which are worth a retry, and which mean bad credentials."""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from wdsgen.runtime.errors import WdsgenError

_TRANSIENT_ERRNOS = (
    errno.EBUSY,
    errno.EAGAIN,
    errno.EIO,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),
)
_NETWORK_PACKAGES = ("aiohttp", "urllib3", "http", "ssl", "socket")
_NETWORK_ERRORS = {
    *("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore's
    "TransportError",  # google-auth's and httpx's
    "Timeout",  # requests'
}
_REFUSED_KEYS = (
    "ExpiredToken",
    "TokenRefreshRequired",
    "InvalidToken",
    "InvalidTokenId",
    "InvalidAccessKeyId",
)
_NO_LOGIN = {
    *("NoCredentialsError", "CredentialRetrievalError", "TokenRetrievalError", "SSOError"),  # botocore's
    "RefreshError",  # google-auth's
}


class StatusError(Exception):
    """An HTTP answer that brings no data."""

    def __init__(self, status: int, code: str | None, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status} ({code})" if code else f"HTTP {status}")
        self.status, self.code, self.headers = status, code, headers


def status_of(error: BaseException) -> int | None:
    """The HTTP status of an error or of its cause, from wdsgen, aiohttp, gcsfs, botocore or the Hub."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    else:
        status = getattr(error, "status", None) or getattr(error, "code", None)
        status = status or getattr(response, "status_code", None)
    if isinstance(status, int) and status >= 300:
        return status
    is_translated = type(error).__module__ == "builtins"  # as s3fs and fsspec raise them
    return status_of(error.__cause__) if is_translated and error.__cause__ else None


def code_of(error: BaseException) -> str | None:
    """S3's name for an error, such as ExpiredToken."""
    for cause in _with_causes(error):
        if isinstance(cause, StatusError):
            return cause.code
        if isinstance(response := getattr(cause, "response", None), dict):
            return response.get("Error", {}).get("Code")
    return None


def retry_after(error: BaseException) -> float:
    """The seconds that the server has asked us to wait, or 0."""
    headers = {name.lower(): value for name, value in _headers_of(error).items()}
    if value := headers.get("retry-after", "").strip():
        with suppress(ValueError):
            return int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    # The Hub sends this with every answer: r is the requests that are left, and t the seconds until more.
    limit = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))
    return int(limit[1]) if limit else 0


def lacks_repository(error: BaseException) -> bool:
    """Whether the Hub has no such repository, or hides it from this login."""
    return any("RepositoryNotFoundError" in _class_names(cause) for cause in _with_causes(error))


def lacks_revision(error: BaseException) -> bool:
    return any("RevisionNotFoundError" in _class_names(cause) for cause in _with_causes(error))


def is_untrusted(error: BaseException) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in str(error)


def is_lapsed_login(error: BaseException) -> bool:
    """Whether the credentials themselves have expired or are gone, as opposed to lacking a permission."""
    return (
        code_of(error) in _REFUSED_KEYS
        or any(_class_names(cause) & _NO_LOGIN for cause in _with_causes(error))
        or "refreshed credentials are still expired" in str(error)  # botocore's, as a RuntimeError
    )


def is_transient(error: BaseException) -> bool:
    if isinstance(error, WdsgenError | ValueError) or is_untrusted(error):
        return False
    if status := status_of(error):
        return (
            (status >= 500 and status != 501)
            or status in (408, 429)
            # S3 answers 400 to an upload that fell silent.
            or "RequestTimeout" in str(error.__cause__)
            # gcsfs makes a 401 of any failure to refresh a token, and itself tries again.
            or (status == 401 and type(error.__cause__).__name__ == "RefreshError")
        )
    if isinstance(error, FileNotFoundError):  # what fsspec makes of any failure to reach a web server
        return error.__cause__ is not None and is_transient(error.__cause__)
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or (isinstance(error, OSError) and error.errno in _TRANSIENT_ERRNOS)
        or type(error).__module__.split(".")[0] in _NETWORK_PACKAGES
        or bool(_class_names(error) & _NETWORK_ERRORS)
    )


def _headers_of(error: BaseException) -> Mapping[str, str]:
    for cause in _with_causes(error):
        response = getattr(cause, "response", None)
        if isinstance(response, dict):
            return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
        if headers := getattr(cause, "headers", None) or getattr(response, "headers", None):
            return headers
    return {}


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _class_names(error: BaseException) -> set[str]:
    """The names of the error's classes. The libraries that define them may not be installed."""
    return {base.__name__ for base in type(error).__mro__}
