"""Marking a table's text cells so that a spreadsheet does not run them as formulas, and removing the mark."""

import re

_MARK = "'"
# A leading double quote needs the mark too: readers strip it, or take the following cells into this one.
# Leading apostrophes are skipped, so a cell matches with the mark exactly if it matches without it.
# That makes the marking reversible.
_NEEDS_MARK = re.compile(r"""[\s\ufeff\u200b']*[-=+@\t\r"\uff0d\uff1d\uff0b\uff20]""")


def as_text_cell(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet could take it for a formula.

    That is text which starts with `=`, `+`, `-`, `@`, their full-width forms, a tab, a carriage return or
    a double quote, also after spaces or apostrophes. Do not pass numbers: -1 would become text.
    """
    return _MARK + text if _NEEDS_MARK.match(text) else text


def from_text_cell(cell: str) -> str:
    """The text that `as_text_cell` made this cell of. Any other leading apostrophe, as in 'tis, stays."""
    return cell.removeprefix(_MARK) if _NEEDS_MARK.match(cell) else cell
