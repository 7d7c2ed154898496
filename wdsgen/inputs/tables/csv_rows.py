"""Tables as people and spreadsheets save them. Every cell stays the text that was typed: NA is no null."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress

from wdsgen.inputs.tables.columns import column_name, first_column
from wdsgen.inputs.text import Row, TextFile
from wdsgen.runtime.errors import WdsgenError

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 100
"""Lines."""


def csv_rows(
    file: TextFile,
    required: Sequence[str | Sequence[str]],
    optional: Sequence[str],
    counts: Counter[str],
    flag: str = "",
) -> Iterator[Row]:
    """The rows under the header, which is the first line that names the `required` columns.

    A required column may be a list of names, of which the header needs one. An error suggests `flag` for
    naming another. A row has the number of its first line, and as its value a dict by `column_name`.
    """
    choices = [[column_name(name) for name in ([one] if isinstance(one, str) else one)] for one in required]
    known = [*(names[0] for names in choices), *optional]
    lines = list(file.lines())
    # The module has one limit for the whole process, of 128 KB at first.
    csv.field_size_limit(max(csv.field_size_limit(), file.reading.limits.max_line_size))
    at, delimiter, names = _header(file, lines, choices, known, flag)
    counts["lines above the header ignored"] += sum(bool(line.text.strip()) for line in lines[:at])
    at += 1
    while at < len(lines):
        row = lines[at]
        try:
            cells, used = _record(lines, at, delimiter)
        except csv.Error:
            # The next line starts afresh, so that a stray quote swallows no rows.
            at += 1
            yield row._replace(fault=row.fault or 'its quotes do not pair up; write a " inside quotes as ""')
            continue
        fault = next((line.fault for line in lines[at : at + used] if line.fault), None)
        at += used
        if not cells:
            counts["empty rows ignored"] += 1
        elif _names(cells, known) == names:
            counts["repeated headers ignored"] += 1
        elif len(cells) > len(names):
            yield row._replace(
                fault=f"it has {len(cells)} cells where the header has {len(names)}; "
                f"put quotes round a text that contains {delimiter!r}"
            )
        else:
            cells += [""] * (len(names) - len(cells))
            value = {name: cell for name, cell in zip(names, cells, strict=True) if name}
            yield row._replace(fault=fault, value=value)


def _header(
    file: TextFile, lines: list[Row], required: list[list[str]], known: Sequence[str], flag: str
) -> tuple[int, str, list[str]]:
    """The header's index among the lines, its delimiter and its column names."""

    def fit(names: list[str]) -> tuple[int, bool, bool]:
        return sum(first_column(names, choices) in names for choices in required), len(names) > 1, bool(names)

    readings = []
    for at, line in enumerate(lines[:_HEADER_WITHIN]):
        for delimiter in _DELIMITERS:
            with suppress(csv.Error):
                readings.append((at, delimiter, _names(_record([line], 0, delimiter)[0], known)))
    # The first of the best, so that a title such as "Image" above the header is not taken for it.
    at, delimiter, names = max(readings, key=lambda reading: fit(reading[2]), default=(0, "", []))
    if fit(names)[0] < len(required):
        found = f"the nearest has {', '.join(map(repr, names))[:300]}" if names else "it is empty"
        wanted = " and ".join(choices[0] for choices in required)
        raise WdsgenError(
            f"{file.location} has no header with {wanted}; {found}. "
            f"Name the columns in its first line{f', or pass {flag}' if flag else ''}."
        )
    twice = [name for name, count in Counter(names).items() if name and count > 1]
    if fault := lines[at].fault or (twice and f"two columns are named {twice[0]}; rename one"):
        raise WdsgenError(f"{file.location}, line {lines[at].number}: {fault}.")
    return at, delimiter, names


def _names(cells: list[str], known: Sequence[str]) -> list[str]:
    spellings = {name.replace("_", ""): name for name in known}
    return [spellings.get(name.replace("_", ""), name) for name in map(column_name, cells)]


def _record(lines: list[Row], at: int, delimiter: str) -> tuple[list[str], int]:
    """The cells of the row that starts at this line, up to its last full one, and its count of lines."""
    try:
        texts = (lines[i].text + "\n" for i in range(at, len(lines)))
        reader = csv.reader(texts, delimiter=delimiter, skipinitialspace=True, strict=True)
        cells = next(reader, [])
    except csv.Error:  # a strict reader also refuses mere spaces after a closing quote
        tight = re.sub(rf'" +(?=[{delimiter}]|$)', '"', lines[at].text)
        reader = csv.reader([tight], delimiter=delimiter, skipinitialspace=True, strict=True)
        cells = next(reader, [])
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells, reader.line_num
