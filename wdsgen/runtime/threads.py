"""Working ahead on threads, in order, and stopping promptly.

Everything here is pulled by its consumer. No thread waits for room in a queue, so an abandoned
iterator cannot hang the interpreter's exit.
"""

import atexit
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from contextvars import copy_context
from itertools import islice, repeat, takewhile
from typing import Any, TypeVar

from wdsgen.runtime.errors import WdsgenError

T = TypeVar("T")
R = TypeVar("R")

POLL_SECONDS = 0.2
"""How often a waiting thread checks whether its pool is closing."""

_thread = threading.local()
_NEVER = threading.Event()
_END: Any = object()

# Python finishes a pool's queued jobs before it exits. Only this hook runs before that.
_exiting = threading.Event()
getattr(threading, "_register_atexit", atexit.register)(_exiting.set)


class _Pool(ThreadPoolExecutor):
    """A pool that goes on with the threads that it has if the system refuses to start more.

    A job sees the context variables of the code that submitted it.
    """

    def submit(self, function: Callable[..., R], /, *arguments: Any, **keywords: Any) -> Future[R]:
        return super().submit(copy_context().run, function, *arguments, **keywords)

    def _adjust_thread_count(self) -> None:
        try:
            super()._adjust_thread_count()
        except RuntimeError:
            if not self._threads:
                raise WdsgenError(
                    "The system lets this process start no further thread. Raise its limit on processes "
                    "(`ulimit -u`, or the container's pids limit) or on memory, or pass threads=0."
                ) from None
            self._max_workers = len(self._threads)


def check_cancelled(seconds: float = 0) -> None:
    """Sleep for `seconds`, but raise as soon as this thread's pool is closing. Long jobs call it often."""
    stop = getattr(_thread, "stop", _NEVER)
    while not (stop.is_set() or (stop is not _NEVER and _exiting.is_set())):
        if seconds <= 0:
            return
        stop.wait(min(seconds, POLL_SECONDS))  # short waits, since Python's exit does not set `stop`
        seconds -= POLL_SECONDS
    raise CancelledError


@contextmanager
def thread_pool(threads: int) -> Iterator[ThreadPoolExecutor]:
    """A pool that, on leaving, drops waiting jobs and interrupts running ones in `check_cancelled`."""
    stop = threading.Event()
    pool = _Pool(threads, "wdsgen", lambda: setattr(_thread, "stop", stop))
    # Bound here, since a generator that is still open at exit is closed after the modules are gone.
    owner, getpid, exiting = os.getpid(), os.getpid, _exiting
    try:
        yield pool
    finally:
        # A forked child has the pool's locks but none of its threads.
        if getpid() == owner and not exiting.is_set():
            stop.set()
            # The garbage collector can close a generator on one of the pool's own threads.
            pool.shutdown(wait=not hasattr(_thread, "stop"), cancel_futures=True)


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    *,
    threads: int,
    ahead: float,
    weigh: Callable[[T], float] = lambda item: 1,
) -> Generator[R, None, None]:
    """Like `map`, on threads. The items in progress weigh at most `ahead` together, but there is always one.

    With no threads, each item is processed when its result is asked for.
    """
    if not threads:
        yield from map(function, items)
        return
    pending: deque[tuple[Future[R], float]] = deque()
    load = 0.0
    failure: Exception | None = None

    def until_failure() -> Iterator[T]:
        # Results that precede a failure of `items` are good, and are delivered before it is raised.
        nonlocal failure
        try:
            yield from items
        except Exception as error:
            failure = error

    with thread_pool(threads) as pool:
        for item in until_failure():
            weight = weigh(item)
            pending.append((pool.submit(function, item), weight))
            load += weight
            # What is about to be handed over does not count, so the work goes on while it is used.
            while len(pending) > 1 and load + weight - pending[0][1] > ahead:
                load -= pending[0][1]
                yield _result_of(pending.popleft()[0])
        while pending:
            yield _result_of(pending.popleft()[0])
    if failure:
        raise failure


def batched(items: Iterable[T], count: int) -> Iterator[list[T]]:
    """Lists of `count` items, and a shorter one at the end. Python 3.12 has this in `itertools`."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, count)), [])


def read_ahead(items: Iterable[T], count: int = 1) -> Generator[T, None, None]:
    """Produce the next `count` items on another thread."""
    results = ordered_map(lambda it: next(it, _END), repeat(iter(items)), threads=1, ahead=count)
    try:
        yield from takewhile(lambda item: item is not _END, results)
    finally:
        results.close()


def interruptible(function: Callable[[], R]) -> R:
    """Call a function that may block on the network, but raise as soon as this thread's pool is closing.

    Nothing can wake a thread from a name lookup or a connect. So the call is made on a separate thread,
    which is left to end at its next `check_cancelled`. Outside a pool, Ctrl-C does the interrupting.
    """
    if not hasattr(_thread, "stop"):
        return function()
    stop, future = _thread.stop, Future[R]()

    def run() -> None:
        _thread.stop = stop
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    check_cancelled()
    try:
        threading.Thread(target=copy_context().run, args=[run], name="wdsgen-request", daemon=True).start()
    except RuntimeError:  # the process may have no more threads
        return function()
    return _result_of(future)


def _result_of(future: Future[R]) -> R:
    """Wait for a result. A thread whose own pool is closing stops waiting."""
    while hasattr(_thread, "stop") and not future.done() and not wait([future], POLL_SECONDS).done:
        check_cancelled()
    return future.result()
