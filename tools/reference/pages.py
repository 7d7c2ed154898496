"""The pages that are generated, and what each should hold."""

from pathlib import Path

from tools.reference import api, commands

DOCS = Path(__file__).parents[2] / "docs"
MARKER = "<!-- `python -m tools.reference` writes the rest of this page. -->"
GENERATED = {"api.md": api.blocks, "cli.md": commands.blocks}


def current_text(name: str) -> str:
    """What the page should hold. The part before the marker is written by hand."""
    head = (DOCS / name).read_text(encoding="utf-8").partition(MARKER)[0]
    return head + "\n\n".join([MARKER, *filter(None, GENERATED[name]())]) + "\n"
