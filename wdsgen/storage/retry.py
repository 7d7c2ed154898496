"""What counts as a passing fault, and how long we wait for it to pass."""

import errno
import time
from dataclasses import dataclass

from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import check_cancelled

_PASSING_ERRNOS = (
    errno.EBUSY,
    errno.EAGAIN,
    errno.EIO,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),
)
_NETWORK_PACKAGES = ("aiohttp", "urllib3", "http", "ssl", "socket")
_NETWORK_ERRORS = (
    *("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore's
    "TransportError",  # google-auth's
)


@dataclass(frozen=True)
class RetryPolicy:
    timeout: float = 20.0
    """Seconds of silence after which a connection is given up."""
    retries: int = 10
    """Failures in a row, with no byte gained, after which a read is given up."""

    def wait_or_raise(self, error: Exception, failures: int) -> None:
        if failures > self.retries or not is_transient(error):
            raise error
        # The clock's low digits keep ranks from retrying in step, without touching a random generator.
        jitter = 1 + time.perf_counter_ns() // 1000 % 100 / 400
        check_cancelled(min(0.05 * 2 ** min(failures - 1, 10), 10) * jitter)


class StatusError(Exception):
    """An HTTP answer that brings no data."""

    def __init__(self, status: int, code: str | None = None, region: str | None = None) -> None:
        super().__init__(f"HTTP {status} ({code})" if code else f"HTTP {status}")
        self.status, self.region = status, region


def status_of(error: BaseException) -> int | None:
    """The HTTP status in our own errors, aiohttp's, gcsfs's and botocore's, or in what caused this one."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    if isinstance(response := getattr(error, "response", None), dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
    if isinstance(status, int) and status >= 300:
        return status
    is_translated = type(error).__module__ == "builtins"  # as s3fs and fsspec raise them
    return status_of(error.__cause__) if is_translated and error.__cause__ else None


def is_untrusted(error: BaseException) -> bool:
    return "CERTIFICATE_VERIFY_FAILED" in str(error)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, WdsgenError | ValueError) or is_untrusted(error):
        return False
    if status := status_of(error):
        # S3 answers 400 to an upload that fell silent.
        return (
            (status >= 500 and status != 501)
            or status in (408, 429)
            or "RequestTimeout" in str(error.__cause__)
        )
    if isinstance(error, FileNotFoundError):  # what fsspec makes of any failure to reach a web server
        return error.__cause__ is not None and is_transient(error.__cause__)
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)
        or type(error).__module__.split(".")[0] in _NETWORK_PACKAGES
        or any(base.__name__ in _NETWORK_ERRORS for base in type(error).__mro__)
    )
