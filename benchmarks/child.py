"""A generator that runs in a fresh process, of this environment or another, one item on each request."""

import importlib
import os
import subprocess
import sys
import traceback
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]


class ChildFailed(RuntimeError):
    """Its message ends with the child's error."""


def in_child(
    target: str,
    *arguments: Any,
    python: Path | str = sys.executable,
    environment: Mapping[str, str] | None = None,
    quiet: bool = False,
) -> Generator[Any, None, None]:
    """The items of the generator function "module:name". The child rests between requests.

    Unlike `in_fresh_process`, nothing watches it and its allocator is the usual one, so it suits timing.
    """
    link, far = Pipe()
    output = subprocess.DEVNULL if quiet else None
    with far:
        process = subprocess.Popen(
            [python, "-m", __name__, str(far.fileno())],
            cwd=ROOT,
            env={**os.environ, **(environment or {})},
            pass_fds=[far.fileno()],
            stdout=output,
            stderr=output,
        )
    try:
        link.send((target, arguments))
        while True:
            link.send(True)
            kind, value = link.recv()
            if kind == "end":
                return
            if kind == "error":
                raise ChildFailed(value)
            yield value
    except (EOFError, ConnectionError):
        raise ChildFailed(f"{target} ended with status {process.wait()}.") from None
    finally:
        with link, suppress(OSError):
            link.send(False)  # closing would not tell it, since forked workers keep the link open
        try:
            process.wait(30)
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


def _serve(link: Connection) -> None:
    target, arguments = link.recv()
    module, name = target.split(":")
    try:
        with closing(getattr(importlib.import_module(module), name)(*arguments)) as items:
            while link.recv():
                link.send(("item", next(items)))
    except StopIteration:
        link.send(("end", None))
    except Exception:
        link.send(("error", traceback.format_exc()))
        with suppress(EOFError):
            while link.recv():  # so that no request meets a closed link before the error is read
                pass


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
