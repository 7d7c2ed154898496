"""`wdsgen browse`: a local page that shows a set and changes it."""

import json
import warnings
from importlib.util import find_spec
from typing import Annotated

import typer

from wdsgen.cli import flags, terminal
from wdsgen.runtime.errors import WdsgenError, WdsgenWarning

_PACKAGES = ("fastapi", "uvicorn", "cachetools")


def browse(
    url: flags.Url,
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="The port on 127.0.0.1. Default: one for each set.")
    ] = None,
    vae: flags.Vae = None,
    model: Annotated[
        str | None,
        typer.Option(
            "--model", metavar="MODEL", help="Show where this model cuts captions. Default: the set's own."
        ),
    ] = None,
    read_only: Annotated[bool, typer.Option("--read-only", help="Refuse every change.")] = False,
    opens: Annotated[bool, typer.Option("--open/--no-open", help="Open the page in a browser.")] = True,
    storage: flags.Storage = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the page's address as JSON.")] = False,
) -> None:
    """See a set as the model will, and fix its captions and samples, in a page that this machine serves."""
    if not all(map(find_spec, _PACKAGES)):
        raise WdsgenError(
            f"browse needs wdsgen's `browse` extra. Install it, or run: pip install {' '.join(_PACKAGES)}"
        )
    from wdsgen.browser.models import Models
    from wdsgen.browser.opened import BrowsedSet
    from wdsgen.browser.server import Server

    browsed = BrowsedSet(url, flags.storage_options(storage), read_only)
    server = Server(browsed, Models(browsed.root, browsed.newest(), vae, model), port)
    warnings.filterwarnings("ignore", "Pending", WdsgenWarning)  # the page says so
    if as_json:
        print(json.dumps({"url": server.url}), flush=True)
    else:
        terminal.say(f"Browsing {browsed.root}{', read-only' if read_only else ''}. Ctrl-C stops it.", "bold")
        terminal.say(server.url)
    if opens:
        server.open_page()
    server.run()
