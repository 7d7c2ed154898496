"""The subcommands, in the order that `--help` lists them."""

from typing import Annotated, Any

import typer

from wdsgen import __version__
from wdsgen.cli.browse import browse
from wdsgen.cli.dupes import dupes
from wdsgen.cli.editing import add, caption, compact, edit, merge, remove, revert, update
from wdsgen.cli.export import export
from wdsgen.cli.history import history
from wdsgen.cli.inspect import inspect
from wdsgen.cli.ls import ls
from wdsgen.cli.preview import preview
from wdsgen.cli.verify import verify
from wdsgen.cli.writing import convert, encode, index


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"wdsgen {__version__}")
        raise typer.Exit


def _wdsgen(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Convert image-generation training data to WebDataset tars, and look at the result.

    Every path may be an fsspec URL, such as s3://bucket/set.
    """


def command() -> Any:
    app = typer.Typer(
        callback=_wdsgen,
        add_completion=False,
        rich_markup_mode="rich",
        context_settings={"help_option_names": ["--help", "-h"]},
    )
    writing, editing = (
        (convert, encode, index, export),
        (update, edit, add, caption, remove, revert, merge, compact),
    )
    looking = (browse, inspect, verify, preview, ls, history, dupes)
    for function in (*writing, *editing, *looking):
        app.command()(function)
    return typer.main.get_command(app)
