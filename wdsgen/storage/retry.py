"""Retrying requests that fail for a transient reason."""

import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.threads import check_cancelled
from wdsgen.storage.error_kinds import is_transient, retry_after

T = TypeVar("T")

_LONGEST_PAUSE = 10
_FIRST_WARNING, _BETWEEN_WARNINGS = 10, 60
_MINUTE = 60


@dataclass(frozen=True)
class RetryPolicy:
    timeout: float = 20.0
    """Seconds of silence after which a connection is given up."""
    retries: int = 10
    """Failures in a row, with no byte gained, after which a request may be given up."""
    outage: float = 600.0
    """Seconds for which a store that has worked is tried, however many failures that takes."""

    @classmethod
    def take_from(cls, options: dict[str, Any]) -> "RetryPolicy":
        """Remove our own options from those that go to a file system."""
        timeout = options.pop("read_timeout", cls.timeout)
        if not isinstance(timeout, int | float) or not 0 < timeout < math.inf:
            raise WdsgenError(f"read_timeout must be a positive number of seconds, not {timeout!r}.")
        # A user who sets read_retries expects a failure after that many tries.
        outage = options.pop("outage_timeout", 0 if "read_retries" in options else cls.outage)
        if not isinstance(outage, int | float) or not outage >= 0:
            raise WdsgenError(f"outage_timeout must be a number of seconds, 0 or more, not {outage!r}.")
        return cls(timeout, check_int("read_retries", options.pop("read_retries", cls.retries), 0), outage)


class GaveUp(Exception):
    """A transient error lasted through every retry."""

    def __init__(self, error: Exception, seconds: float) -> None:
        self.error, self.seconds = error, seconds


@dataclass
class _Outage:
    """A time in which no request of any thread has succeeded."""

    start: float
    end: float
    """When the latest try is due to have ended."""


class Retrier:
    """Repeats the requests to one store. Safe for threads."""

    def __init__(
        self,
        policy: RetryPolicy,
        describe: Callable[[Exception], str],
        may_renew: Callable[[Exception], bool],
        outage_option: str | None = "outage_timeout",
    ) -> None:
        """
        Args:
            may_renew: Says whether looking for credentials again may cure an error.
            outage_option: The option by which the user sets `policy.outage`, if there is such an option.
        """
        self._outage_hint = f" ({outage_option})" if outage_option else ""
        self.has_worked = False
        self._policy, self._describe, self._may_renew = policy, describe, may_renew
        self._outage: _Outage | None = None
        self._next_warning = -math.inf
        self._lock = threading.Lock()

    def run(self, attempt: Callable[[], T], position: Callable[[], int] = lambda: 0) -> T:
        """Call `attempt` until it succeeds. A failed attempt that has moved `position` resets the count."""
        failures, since = 0, math.inf
        while True:
            before = position()
            try:
                result = attempt()
            except Exception as error:
                if position() != before:
                    self.has_worked, self._outage, failures, since = True, None, 0, math.inf
                if not is_transient(error) and not (self.has_worked and self._may_renew(error)):
                    raise
                failures, since = failures + 1, min(since, time.monotonic())
                check_cancelled(self._pause(error, failures, since))
            else:
                self.has_worked, self._outage = True, None
                return result

    def _pause(self, error: Exception, failures: int, since: float) -> float:
        """The seconds until the next try. Raises `GaveUp` if no try is left."""
        # The clock's low digits keep ranks from retrying in step, without touching a random generator.
        jitter = 1 + time.perf_counter_ns() // 1000 % 100 / 400
        usual, asked = min(0.05 * 2 ** min(failures - 1, 10), _LONGEST_PAUSE), retry_after(error)
        pause = max(usual * jitter, asked + (jitter - 1) * min(asked, _LONGEST_PAUSE))
        now = time.monotonic()
        waited = now - min(since, self._outage_start(now, pause))
        patience = self._policy.outage if self.has_worked else 0
        asks_too_much = asked > usual and waited + asked > max(self._policy.outage, _MINUTE)
        if asks_too_much or (failures > self._policy.retries and waited >= patience):
            raise GaveUp(error, waited) from None
        with self._lock:
            is_news = max(waited, asked) >= _FIRST_WARNING and now >= self._next_warning
            if is_news:
                self._next_warning = now + _BETWEEN_WARNINGS
        if is_news:
            limit = f", for up to {patience:,.0f} s in all{self._outage_hint}" if patience > waited else ""
            request = f", and it asks for a wait of {asked:,.0f} s" if asked >= 1 else ""
            warn(f"{self._describe(error)}{request}. Still trying after {waited:,.0f} s{limit}.")
        return pause

    def _outage_start(self, now: float, pause: float) -> float:
        """When the outage began. All requests share it, so that each does not wait the full time again."""
        with self._lock:
            outage = self._outage
            if outage is None or now > outage.end + _MINUTE:  # the last outage ended long ago
                outage = self._outage = _Outage(now, now)
            outage.end = max(outage.end, now + pause + self._policy.timeout)
            return outage.start
