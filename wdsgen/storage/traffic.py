"""Counting what is read from storage, for whoever the work is done for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from threading import get_ident


class Traffic:
    """Each thread has counts of its own, so that no lock is needed, which a forked child could find held."""

    def __init__(self) -> None:
        self._counts: dict[int, tuple[int, int]] = {}

    def __getstate__(self) -> dict[str, object]:
        return {"_counts": self._counts.copy()}

    @property
    def bytes(self) -> int:
        """The bytes read from a disk or a network. What a `Cache` serves is not counted."""
        return sum(size for size, _ in self._counts.copy().values())

    @property
    def requests(self) -> int:
        """The requests made of remote storage, with every retry."""
        return sum(requests for _, requests in self._counts.copy().values())

    def add(self, size: int, requests: int) -> None:
        earlier_size, earlier_requests = self._counts.get(get_ident(), (0, 0))
        self._counts[get_ident()] = earlier_size + size, earlier_requests + requests


current: ContextVar[Traffic | None] = ContextVar("traffic", default=None)
"""Where reads are counted now. The jobs of a thread pool inherit it."""


@contextmanager
def counting(traffic: Traffic) -> Iterator[Traffic]:
    previous = current.set(traffic)
    try:
        yield traffic
    finally:
        current.reset(previous)


def count(size: int = 0, requests: int = 0) -> None:
    if traffic := current.get():
        traffic.add(size, requests)
