"""What counts as a passing fault, and how long we wait for it to pass."""

import errno
import time
from dataclasses import dataclass

from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import pause

_PASSING_ERRNOS = (
    errno.EBUSY,
    errno.EAGAIN,
    errno.EIO,
    errno.ETIMEDOUT,
    getattr(errno, "EREMOTEIO", errno.EIO),
)
_NETWORK_PACKAGES = ("aiohttp", "urllib3", "http", "ssl", "socket")
_NETWORK_ERRORS = ("ConnectionError", "HTTPClientError", "IncompleteReadError", "ResponseStreamingError")


@dataclass(frozen=True)
class Patience:
    timeout: float = 20.0
    """Seconds of silence after which a connection is given up."""
    retries: int = 8
    """Failures in a row, with no byte gained, after which a read is given up."""

    def wait(self, failures: int) -> None:
        # The clock's low digits keep ranks from retrying in step, without touching a random generator.
        jitter = 1 + time.perf_counter_ns() // 1000 % 100 / 400
        pause(min(0.05 * 2 ** (failures - 1), 10) * jitter)


class StatusError(Exception):
    """An HTTP answer that brings no data."""

    def __init__(self, status: int) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status


def status_of(error: BaseException) -> int | None:
    """The HTTP status in our own errors, aiohttp's (`status`) and gcsfs's (`code`)."""
    status = getattr(error, "status", None) or getattr(error, "code", None)
    return status if isinstance(status, int) else None


def may_pass(error: BaseException) -> bool:
    if isinstance(error, WdsgenError) or "CERTIFICATE_VERIFY_FAILED" in str(error):
        return False
    if status := status_of(error):
        return status >= 500 or status in (408, 429)
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or (isinstance(error, OSError) and error.errno in _PASSING_ERRNOS)
        or type(error).__module__.split(".")[0] in _NETWORK_PACKAGES
        or any(base.__name__ in _NETWORK_ERRORS for base in type(error).__mro__)
    )
