"""Rows of JSON, streamed: one a line, or the items of an array."""

import json
import re
from collections.abc import Iterator
from typing import Any

from wdsgen.inputs.text import Row, Span, TextFile, with_line_feeds
from wdsgen.runtime.errors import WdsgenError, cause_of

_CHUNK = 1 << 20
_BETWEEN = re.compile(r"[\s,\x1a]*")
# An array, or objects that were printed over several lines each, as jq does.
_NOT_LINES = re.compile(r"\s*(?:(\[)|\{[ \t]*[\r\n])")
_DECODER = json.JSONDecoder(strict=False)  # a tab typed inside a string means a tab


def json_rows(file: TextFile, span: Span | None = None) -> Iterator[Row]:
    """The content tells the form, since `.json` files are often JSON Lines. A blank line has no value."""
    if _NOT_LINES.match(file.head):
        return _items(file, span)
    return map(_parsed, file.lines(span))


def row_word(file: TextFile) -> str:
    """What the numbers of the file's rows count."""
    return "item" if _NOT_LINES.match(file.head) else "line"


def _parsed(row: Row) -> Row:
    text = row.text.rstrip().removesuffix(",")
    if row.fault or not text:
        return row
    try:
        # Quicker than decode(), which is left to deal with spaces and with what follows the value.
        value, end = _DECODER.raw_decode(text) if text[0] == "{" else (None, 0)
        return Row(row.number, row.text, row.stop, None, value if end == len(text) else _DECODER.decode(text))
    except (ValueError, RecursionError) as error:
        column = f", column {error.colno}" if isinstance(error, json.JSONDecodeError) else ""
        return row._replace(fault=f"it is not valid JSON ({_cause(error)}{column})")


def _items(file: TextFile, span: Span | None) -> Iterator[Row]:
    position, _, number = span or (file.start, 0, 1)
    opening = _NOT_LINES.match(file.head)
    at = opening.end() if opening and opening[1] and position == file.start else 0
    is_open = bool(opening and opening[1])
    # `position` is the byte at `text[done]`, and `at` is where to look next.
    text, done, has_more = "", 0, True
    with file.open(span) as stream:
        while True:
            gap = _BETWEEN.match(text, at)
            start = gap.end() if gap else at
            if is_open and text.startswith("]", start):
                at, is_open = start + 1, False
                continue
            value, end = _item(file, text, start, number, has_more)
            if end:
                item, fault = file.checked(with_line_feeds(text[start:end]))
                file.check_length(item, f"item {number}")
                position += file.size_of(text[done:end])
                yield Row(number, item, position, fault, value if item.isascii() else _DECODER.decode(item))
                number, at, done = number + 1, end, end
            elif has_more:
                file.check_length(text[start:], f"item {number}")
                more = stream.read(max(_CHUNK, len(text) - done))
                text, at, done, has_more = text[done:] + more, at - done, 0, bool(more)
            elif is_open and not span:
                raise WdsgenError(f"{file.location} is cut: its array has no end. Restore the file.")
            else:
                return


def _item(file: TextFile, text: str, start: int, number: int, has_more: bool) -> tuple[Any, int]:
    """The value at `start` and its end, which is 0 if the text does not hold all of one."""
    # Near the end of a chunk, a number can look whole, and `true` or an escape can look wrong.
    sure = len(text) - 16 if has_more else len(text)
    try:
        value, end = _DECODER.raw_decode(text, start)
    except (ValueError, RecursionError) as error:
        at = getattr(error, "pos", start)
        if start >= len(text) or (has_more and (at > sure or _cause(error).startswith("Unterminated"))):
            return None, 0
        raise WdsgenError(
            f"{file.location}, item {number}: it is not valid JSON ({_cause(error)}, "
            f"near {text[max(at - 20, start) : at + 20]!r}). Fix the file."
        ) from None
    return value, end if end <= sure else 0


def _cause(error: Exception) -> str:
    return error.msg.removesuffix(" at") if isinstance(error, json.JSONDecodeError) else cause_of(error)
