"""The pages of the manual, and the code in them."""

import re
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "CHANGELOG.md"]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```", re.M | re.S)


class Block(NamedTuple):
    language: str
    code: str
    lines_before: int
    runs: bool
    """False if `<!-- not run -->` stands above it."""


def fenced_blocks(page):
    text = page.read_text(encoding="utf-8")
    for block in FENCED.finditer(text):
        before, code = text[: block.start()], re.sub(rf"(?m)^{block['indent']}", "", block["code"])
        runs = not before.rstrip().endswith("<!-- not run -->")
        yield Block(block["language"], code, before.count("\n") + 1, runs)
