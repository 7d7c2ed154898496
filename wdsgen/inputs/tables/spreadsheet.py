"""Writing cells that are safe to open in a spreadsheet, and recognising them once it has saved them."""

import math
import re
from decimal import Decimal
from typing import Any

from wdsgen.inputs.tables.numbers import Number
from wdsgen.runtime.printable import printable

_DIGITS_KEPT = 15
"""A spreadsheet keeps so many digits of a number."""
_CHARACTERS_SHOWN = 10
"""Excel saves a number as it shows it, which is cut to no fewer characters than this."""
_SCIENTIFIC_DIGITS = 6
"""Excel shows a very large or small number with so many digits, as in 1.23457E+11."""
_MARK = "'"
# A leading double quote needs the mark too: readers strip it, or take the following cells into this one.
# Leading apostrophes are skipped, so a cell matches with the mark exactly if it matches without it.
# That makes the marking reversible.
_NEEDS_MARK = re.compile(r"""[\s\ufeff\u200b']*[-=+@\t\r"\uff0d\uff1d\uff0b\uff20]""")


def as_cell(value: Any) -> str:
    """A finite number with all its digits, None as an empty cell, and anything else as one line of text."""
    if value is None:
        return ""
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) and math.isfinite(value):
        return repr(value).removesuffix(".0")
    return as_text_cell(printable(str(value)))


def is_shortened(cell: str, read: Number, number: Number) -> bool:
    """Whether a cell, which was `read` as another number, is what a spreadsheet makes of `number`."""
    if read == 0 or not (math.isfinite(read) and math.isfinite(number)):
        return False
    short, full = Decimal(repr(read)).normalize(), Decimal(repr(number))
    if len(short.as_tuple().digits) > _DIGITS_KEPT:
        return False
    # Excel cuts the further digits off, and other programs round them.
    last_kept = Decimal(1).scaleb(full.adjusted() + 1 - _DIGITS_KEPT)
    if abs(short - full) < last_kept:
        return True
    if "E" in cell:
        return read == float(f"{number:.{_SCIENTIFIC_DIGITS - 1}E}")
    whole_digits = max(full.adjusted() + 1, 1)
    decimals = range(max(_CHARACTERS_SHOWN - 1 - whole_digits, 0), _DIGITS_KEPT)
    return any(read == round(number, count) for count in decimals)


def with_escapes_undone(text: str, earlier: str) -> str | None:
    """An edit of `as_cell(earlier)`, with the line breaks and the like that `as_cell` had escaped.

    Other backslashes stay. Returns None if an escape could also be text that `earlier` spells out.
    """
    for character in set(earlier):
        if (escape := printable(character)) != character and escape in text:
            if escape in earlier:
                return None
            text = text.replace(escape, character)
    return text


def as_text_cell(text: str) -> str:
    """The text, with an apostrophe in front if a spreadsheet could take it for a formula.

    That is text which starts with `=`, `+`, `-`, `@`, their full-width forms, a tab, a carriage return or
    a double quote, also after spaces or apostrophes. Do not pass numbers: -1 would become text.
    """
    return _MARK + text if _NEEDS_MARK.match(text) else text


def from_text_cell(cell: str) -> str:
    """The text that `as_text_cell` made this cell of. Any other leading apostrophe, as in 'tis, stays."""
    return cell.removeprefix(_MARK) if _NEEDS_MARK.match(cell) else cell
