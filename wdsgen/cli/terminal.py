"""Printing. Results go to standard output, and all else to standard error.

Users' text is escaped, so that it never acts as markup or as a terminal's control codes.
"""

import codecs
import json
import logging
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from rich import progress as bars
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from wdsgen.jobs.report import Progress
from wdsgen.runtime.errors import WdsgenWarning
from wdsgen.runtime.printable import printable
from wdsgen.storage.urls import redact

_IN_ASCII = {"×": "x", "−": "-", "–": "-", "…": "...", "²": "^2"}
_LOG_SECONDS = (5, 15, 30, 60, 120, 300)
"""The pauses between a log's progress lines. The last pause repeats."""


def say(text: str = "", style: str = "") -> None:
    Console().print(Text(printable(text), style), soft_wrap=True)


def say_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(title: str, header: Sequence[str], rows: Sequence[Sequence[str]], numbers: int = 0) -> None:
    """Print a table without cutting or wrapping any cell. The last `numbers` columns align on the right."""
    lines = [[printable(cell) for cell in row] for row in ([title, *header], *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    say()
    for number, line in enumerate(lines):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            gap + cell if i >= len(line) - numbers else cell + gap
            for i, (cell, gap) in enumerate(zip(line, gaps, strict=True))
        ]
        say("  ".join(cells).rstrip(), "" if number else "bold")


def complain(message: str, label: str = "error", style: str = "bold red") -> None:
    text = Text.assemble((f"{label}: ", style), "\n".join(map(printable, message.split("\n"))))
    Console(stderr=True).print(text, soft_wrap=True)


def complain_of_usage(error: Any) -> None:
    # A lone path is taken as DEST, though it was surely meant as SRC.
    message = redact(error.format_message()).replace("argument 'SRC'", "SRC or DEST")
    if not message.endswith((".", "?", "?)")):
        message += "."
    path = error.ctx.command_path if error.ctx else "wdsgen"
    complain(f"{message} See `{path} --help`.")


@contextmanager
def session() -> Iterator[None]:
    """Set up printing for a command: each wdsgen warning appears once, and no encoding refuses any text."""
    codecs.register_error("wdsgen", _stand_in)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="wdsgen")
    with warnings.catch_warnings():
        show_other, shown = warnings.showwarning, set()

        def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
            if not issubclass(category, WdsgenWarning):
                show_other(message, category, *place)
            elif str(message) not in shown:
                shown.add(str(message))
                complain(str(message), "warning", "bold yellow")

        warnings.showwarning = show  # type: ignore[assignment]
        warnings.simplefilter("always", WdsgenWarning)
        logger, handler = logging.getLogger("wdsgen"), _Announcer()
        level = logger.level
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)


class _Announcer(logging.Handler):
    """Prints the package's log messages to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        Console(stderr=True).print(Text(printable(record.getMessage())), soft_wrap=True)


def _stand_in(error: Any) -> tuple[str, int]:
    """An error handler for codecs: ASCII look-alikes or escapes for what a stream cannot encode."""
    text = error.object[error.start : error.end]
    return "".join(_IN_ASCII.get(character, ascii(character)[1:-1]) for character in text), error.end


@contextmanager
def progress(doing: str) -> Iterator[Progress]:
    """A progress callback, which draws a bar on a terminal and prints occasional lines in a log."""
    console = Console(stderr=True)
    if not console.is_interactive:
        yield _log_lines(doing)
        return
    columns = (doing, bars.BarColumn(), bars.TaskProgressColumn(), bars.TimeElapsedColumn())
    # Work is reported a shard at a time, so an estimate needs a long memory.
    with bars.Progress(
        *columns, bars.TimeRemainingColumn(), console=console, transient=True, speed_estimate_period=600
    ) as bar:
        task = bar.add_task(doing, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _log_lines(doing: str) -> Progress:
    start = last = monotonic()
    lines, finished = 0, False

    def report(done: int, total: int) -> None:
        nonlocal last, lines, finished
        now, pause = monotonic(), _LOG_SECONDS[min(lines, len(_LOG_SECONDS) - 1)]
        if not finished and (done >= total or now - last >= pause):
            last, lines, finished = now, lines + 1, done >= total
            percent = 100 if finished else 100 * done // total
            print(f"{doing}: {percent}% after {duration(now - start)}", file=sys.stderr, flush=True)

    return report


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"
