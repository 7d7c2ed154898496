"""Numbers as people and spreadsheets write them: 1,234.5, 1.234,5, 1 234,5, 1'234.5 and 12%."""

import re
from collections.abc import Iterable
from decimal import Decimal

from wdsgen.inputs.tables.columns import number_of

Number = int | float

_OTHER_MARK = {".": ",", ",": "."}
_SPACES_AND_APOSTROPHES = " \u00a0\u2009\u202f'\u2019"
_MINUS = "\u2212"


def _numeral(decimal_mark: str) -> re.Pattern[str]:
    separator = f"(?P<separator>[{_OTHER_MARK[decimal_mark]}{_SPACES_AND_APOSTROPHES}])"
    grouped = rf"[1-9]\d{{0,2}}{separator}(?:\d{{3}}(?P=separator))*\d{{3}}"
    if decimal_mark == ".":
        grouped += r"|[1-9]\d?,(?:\d\d,)+\d{3}"  # as in India: 12,34,567
    return re.compile(
        rf"(?P<sign>[-+{_MINUS}]?)(?P<whole>{grouped}|\d{{1,300}})(?:[{decimal_mark}](?P<fraction>\d+))?"
        r"(?P<exponent>[eE][-+]?\d{1,3})?(?P<percent>[ \u00a0\u202f]?%)?",
        re.ASCII,
    )


_NUMERALS = {mark: _numeral(mark) for mark in _OTHER_MARK}


def readings(cell: str) -> dict[str, Number]:
    """The number that a cell spells, by the decimal mark that is assumed. Empty for text."""
    found: dict[str, Number] = {}
    for mark, numeral in _NUMERALS.items():
        if match := numeral.fullmatch(cell):
            found[mark] = _value(match)
    if not found and not isinstance(number := number_of(cell), str):  # such as .5 or nan
        found["."] = number
    return found


def _value(match: re.Match[str]) -> Number:
    whole = match["sign"].replace(_MINUS, "-") + re.sub(r"\D", "", match["whole"])
    fraction, exponent = match["fraction"] or "", match["exponent"] or ""
    if not (fraction.strip("0") or exponent or match["percent"]):
        return int(whole)
    number = Decimal(f"{whole}.{fraction}{exponent}")
    return float(number.scaleb(-2) if match["percent"] else number)


class Notation:
    """How one column writes its numbers, as far as its cells show it.

    1,234 is a thousand beside 1,234,567, and a fraction beside 0,5. Alone, it can be either.
    """

    def __init__(self, cells: Iterable[str]) -> None:
        self._decimal_marks: set[str] = set()
        self._separators: set[str] = set()
        self._has_commas = False
        for cell in cells:
            if ("," not in cell and "." not in cell) or not (found := readings(cell)):
                continue
            self._has_commas |= "," in cell
            if len(found) == 1:
                [mark] = found
                if mark in cell:
                    self._decimal_marks.add(mark)
                if _OTHER_MARK[mark] in cell:
                    self._separators.add(_OTHER_MARK[mark])

    def numbers(self, cell: str) -> list[Number]:
        """What the cell may mean: no number for text, and two numbers if the column leaves it open."""
        found = readings(cell)
        numbers = list(dict.fromkeys(found.values()))
        if len(numbers) < 2:
            return numbers
        mark = "," if "," in cell else "."
        is_separator = mark in self._separators
        is_decimal = mark in self._decimal_marks or _OTHER_MARK[mark] in self._separators
        if is_separator and not is_decimal:
            return [found[_OTHER_MARK[mark]]]
        if not is_separator and (is_decimal or not self._has_commas):
            return [found[mark]]
        return numbers
