"""The `wdsgen` command: it runs a subcommand, and turns whatever stops it into one message and a status."""

import sys
from collections.abc import Sequence

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt:
        return _INTERRUPTED


def _run(arguments: list[str]) -> int:
    # Imported here, so that an early Ctrl-C prints no traceback either.
    import typer

    from wdsgen.cli import terminal
    from wdsgen.cli.app import command
    from wdsgen.runtime.errors import WdsgenError

    # typer's usage errors are click's in some versions and its own in others, so take their base class
    # from BadParameter, which every version exports.
    usage_error: type[Exception] = typer.BadParameter.__bases__[0]
    with terminal.session():
        try:
            return command().main(arguments or ["--help"], "wdsgen", standalone_mode=False) or 0
        except (WdsgenError, OSError) as error:  # such as a full disk under standard output
            terminal.complain(str(error))
            return 1
        except usage_error as error:
            terminal.complain_of_usage(error)
            return 2
