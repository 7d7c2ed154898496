"""Running a function in a fresh process, and watching what it and its children hold."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from wdsgen.runtime.worker import Worker

_INTERVAL = 0.05


@dataclass
class Usage:
    """Peaks. Memory is in MB."""

    largest: float = 0
    """The resident memory of any one process, as the kernel records it, mapped files included."""
    total: float = 0
    """Of all the processes, with shared memory and libraries counted once."""
    open_files: int = 0

    def observe(self, pid: int) -> None:
        own, mapped = 0.0, 0.0
        for process in [parent := psutil.Process(pid), *parent.children(recursive=True)]:
            with suppress(OSError, KeyError, psutil.Error):  # it has just ended
                status, shares = _sizes(process.pid, "status"), _sizes(process.pid, "smaps_rollup")
                self.largest = max(self.largest, status["VmHWM"])
                own += shares["Pss_Anon"] + shares["Pss_Shmem"]
                mapped = max(mapped, status["RssFile"])
                self.open_files = max(self.open_files, process.num_fds())
        self.total = max(self.total, own + mapped, self.largest)


def in_fresh_process(function: Callable[..., Any], *arguments: Any) -> tuple[Any, Usage]:
    """The process imports the function's module, so that should import no more than it needs."""
    worker, usage, done = Worker(_call, environment={}), Usage(), threading.Event()
    try:
        pid = worker((os.getpid, ()))

        def watch() -> None:
            with suppress(psutil.NoSuchProcess):
                while not done.wait(_INTERVAL):
                    usage.observe(pid)

        watcher = threading.Thread(target=watch)
        watcher.start()
        try:
            result = worker((function, arguments))
        finally:
            done.set()
            watcher.join()
        usage.observe(pid)
        return result, usage
    finally:
        worker.close()


def _call(job: tuple[Callable[..., Any], tuple[Any, ...]], notify: object) -> Any:
    return job[0](*job[1])


def _sizes(pid: int, name: str) -> dict[str, float]:
    lines = (line.split() for line in Path(f"/proc/{pid}/{name}").read_text().splitlines())
    return {words[0].rstrip(":"): int(words[1]) * 1024 / 1e6 for words in lines if words[-1] == "kB"}
