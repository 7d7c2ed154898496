"""A child process that runs one function for its parent, again and again.

`multiprocessing` would either fork, which is unsafe beside threads and CUDA, or import the user's
script again, which needs a `__main__` guard. This starts a bare interpreter instead.
"""

import os
import pickle
import socket
import subprocess
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from wdsgen.runtime.errors import WdsgenError

Notify = Callable[[Any], None]

ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
# Without these, glibc frees each image's memory, and faulting it in again takes a fifth of the run time.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}

# Ctrl-C reaches the whole process group, and only the parent should handle it.
_PROGRAM = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    "from wdsgen.runtime.worker import serve; serve(int(sys.argv[1]))"
)


class WorkerDied(WdsgenError):
    """A worker process ended without answering."""


class Worker:
    """Calls `function(argument, notify)` in a child process, which ends when its parent does.

    The function is pickled once, so a callable object keeps its state between calls.
    """

    def __init__(
        self,
        function: Callable[[Any, Notify], Any],
        *,
        environment: Mapping[str, str] = ONE_THREAD,
        inherit: Sequence[int] = (),
    ) -> None:
        self._function: bytes | None = pickle.dumps(function)
        self._link, far = socket.socketpair()
        self._link.settimeout(None)  # socket.setdefaulttimeout is not meant for us
        with far:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, str(far.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                pass_fds=[far.fileno(), *inherit],
                env={**_KEEP_FREED_MEMORY, **os.environ, **environment},
            )
        self.close = weakref.finalize(self, _end, self._process, self._link, os.getpid())

    def kill(self) -> None:
        """Make a call that is running on another thread fail now."""
        self._process.kill()

    def __call__(self, argument: Any, notify: Notify = lambda note: None) -> Any:
        with self._noticing_death():
            if self._function is not None:
                _send(self._link, self._function)
                self._function = None
            _send(self._link, pickle.dumps(argument, 5))
        while True:
            with self._noticing_death():
                kind, value = pickle.loads(_receive(self._link))
            if kind != "note":
                break
            notify(value)  # whose own errors say nothing about the worker
        if kind == "error":
            raise value
        return value

    @contextmanager
    def _noticing_death(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError):
            raise WorkerDied(
                f"A worker process ended with status {self._process.wait()}, perhaps for lack of memory. "
                "Run the command again to go on, with fewer --workers if it recurs."
            ) from None


def _end(process: "subprocess.Popen[bytes]", link: socket.socket, owner: int) -> None:
    link.close()
    if os.getpid() == owner:
        process.kill()
        process.communicate()


def _send(link: socket.socket, message: bytes) -> None:
    link.sendall(len(message).to_bytes(8, "little") + message)


def _receive(link: socket.socket) -> bytearray:
    def exactly(count: int) -> bytearray:
        # MSG_WAITALL gives up the interpreter lock once, however long the message.
        data = bytearray(count)
        rest = memoryview(data)
        while rest:
            if not (received := link.recv_into(rest, 0, socket.MSG_WAITALL)):
                raise EOFError
            rest = rest[received:]
        return data

    return exactly(int.from_bytes(exactly(8), "little"))


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent never writes to this pipe, so the read ends when the parent does
    os._exit(0)


def serve(descriptor: int) -> None:
    """Run in the child: receive the function, and then answer each argument that the parent sends."""
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    link = socket.socket(fileno=descriptor)
    sending = threading.Lock()

    def reply(kind: str, value: Any) -> None:
        with sending:
            _send(link, pickle.dumps((kind, value), 5))

    try:
        function = pickle.loads(_receive(link))
        while True:
            argument = pickle.loads(_receive(link))
            try:
                reply("result", function(argument, lambda note: reply("note", note)))
            except WdsgenError as error:
                reply("error", error)
            except Exception:
                reply("error", RuntimeError(f"In a worker process:\n{traceback.format_exc()}"))
    except (EOFError, OSError):
        os._exit(0)
