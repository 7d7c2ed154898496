"""Making many lasting objects without Python's cycle collector walking through them again and again."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False


@contextmanager
def collector_paused() -> Iterator[None]:
    """It leaves alone a collector that is off already, whether the user or another thread turned it off."""
    global _is_paused
    if not gc.isenabled():
        yield
        return
    try:
        _is_paused = True
        gc.disable()
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A forked child does not have the thread that would end the pause.
os.register_at_fork(after_in_child=_resume)
