"""Reading text as people save it: in Unicode or an encoding that they name, with any line ends."""

import codecs
import io
import math
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import IO, Any, NamedTuple

from charset_normalizer import CharsetMatch, from_bytes
from charset_normalizer.utils import iana_name, is_multi_byte_encoding

from wdsgen.codecs.limits import Limits
from wdsgen.inputs.listing import require_regular
from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.runtime.stable import stable_form
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location

_HEAD = 1 << 16
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ReadOptions:
    """The settings that bear on reading any input."""

    limits: Limits = field(default_factory=Limits)
    encoding: str | None = None
    """The encoding of text files. None is UTF-8 or UTF-16."""


@stable_form("Span", "start stop first")
class Span(NamedTuple):
    """Whole rows of a file, which can be read without the rest."""

    start: int
    stop: int
    first: int
    """The number of its first row."""


class Row(NamedTuple):
    """A line, an item of a JSON array, or a row of a table."""

    number: int
    """Counted from 1."""
    text: str
    """The row without its line end. Any line ends inside it are line feeds."""
    stop: int
    """The byte at which the next row may start."""
    fault: str | None = None
    """Why it is unusable. The rows after it are still good."""
    value: Any = None
    """What the text stands for, in JSON or a table."""


def read_lines(location: Location, reading: ReadOptions) -> Iterator[str]:
    """Every line without its line end, including blank lines."""
    for row in TextFile(location, reading).lines():
        if row.fault:
            raise WdsgenError(f"{location}, line {row.number}: {row.fault}.")
        yield row.text


def read_text(location: Location, reading: ReadOptions) -> str:
    """The whole file, with a line feed between its lines and none after the last."""
    return "\n".join(read_lines(location, reading))


def read_document(location: Location, size: int, reading: ReadOptions) -> str:
    """The text of a file that is parsed whole, such as TOML or JSON. Its lines may be of any length."""
    with errors_about(location):
        reading.limits.check_size("it", size)
        return decode_text(location.read(), reading)


def decode_text(data: bytes, reading: ReadOptions) -> str:
    """A small file's text. An error gives the cause alone."""
    match = _decoded(data, reading)
    text = data.decode(errors="surrogateescape") if match is None else str(match)
    if fault := _fault(text, reading):
        raise WdsgenError(fault)
    return with_line_feeds(text).lstrip("\ufeff").removesuffix("\x1a")


def _decoded(data: bytes, reading: ReadOptions) -> CharsetMatch | None:
    """The one place where bytes become text. No legacy encoding is guessed, as a wrong guess would be silent.

    Of several readings, the wrong ones turn a character into several or a small one into a large one.
    """
    matches = from_bytes(data, 1, 64, math.inf, _allowed(data, reading.encoding), preemptive_behaviour=False)
    return min(matches, key=lambda match: len(match.output()), default=None)


def _allowed(data: bytes, named: str | None) -> list[str]:
    """The encodings that the library may choose among. It takes UTF-16 and UTF-32 only with their marks."""
    allowed = ["utf_16", "utf_32", named or "utf_8"]
    # Short text in GBK or the like can be valid UTF-8 by chance, and text in cp1252 or the like cannot.
    if named and (
        data.startswith(codecs.BOM_UTF8) or not is_multi_byte_encoding(iana_name(named, strict=False))
    ):
        allowed.append("utf_8")
    return [*allowed, "utf_16_le", "utf_16_be", "utf_8"] if b"\0" in data else allowed


def _fault(text: str, reading: ReadOptions) -> str | None:
    """Why text is unusable, in which any bytes that could not be decoded stand as lone surrogates."""
    if "\0" in text:
        return "it has zero bytes, so it is damaged or is not text"
    if not text.isascii() and (stray := _UNDECODED.search(text)):
        before = text[max(stray.start() - 20, 0) : stray.start()]
        return _not_in(reading.encoding or "utf-8", f" (byte {ord(stray[0]) & 0xFF:#04x} after {before!r})")
    return None


def with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def too_long(reading: ReadOptions) -> str:
    return f"it is longer than the limit of {format_bytes(reading.limits.max_line_size)} (--max-line-size)"


class TextFile:
    """Streams a file, or a span of it. Picklable."""

    def __init__(self, location: Location, reading: ReadOptions) -> None:
        self.location, self.reading = location, reading
        require_regular(location)
        head = location.read(0, _HEAD)
        match = _decoded(head if len(head) < _HEAD else _whole_characters(head), reading)
        self.encoding, self.start = _stream_encoding(match)
        self._errors = "surrogatepass" if len("a".encode(self.encoding)) > 1 else "surrogateescape"
        self.head = head[self.start : 512].decode(self.encoding, "replace")
        if ("\0" in self.head and "\ufffd" in self.head) or self.head.count("\0") > 64:
            raise WdsgenError(f"{location} is not text, or is cut. If it is compressed, unpack it.")

    def lines(self, span: Span | None = None) -> Iterator[Row]:
        """The lines. Only CR and LF end one, where `str.splitlines` would also cut at U+2028."""
        position, _, number = span or (self.start, 0, 1)
        longest, is_bytewise = self.reading.limits.max_line_size, self.size_of("a") == 1
        with self.open(span) as stream:
            # DOS tools end a file with Ctrl-Z, and files that were joined have a mark at each seam.
            while raw := stream.readline(longest + 3).removesuffix("\x1a"):
                text, fault = raw.rstrip("\r\n"), None
                if is_bytewise and raw.isascii() and "\0" not in raw and len(raw) <= longest:  # as most are
                    position += len(raw)
                else:
                    position += self.size_of(raw)
                    self.check_length(text, f"line {number}")
                    text, fault = self.checked(text.lstrip("\ufeff"))
                yield Row(number, text, position, fault)
                number += 1

    @contextmanager
    def open(self, span: Span | None) -> Iterator[IO[str]]:
        """The text with its line ends and stray bytes as they are, so that `size_of` can count them."""
        with ExitStack() as stack:
            file: IO[bytes]
            if span:
                file = io.BytesIO(self.location.read(span.start, span.stop))
            else:
                file = stack.enter_context(open_stream(self.location))
                file.read(self.start)
            try:
                yield stack.enter_context(io.TextIOWrapper(file, self.encoding, self._errors, newline=""))
            except UnicodeError:
                raise WdsgenError(f"{self.location}: {_not_in(self.encoding)}.") from None

    def size_of(self, text: str) -> int:
        return len(text.encode(self.encoding, self._errors))

    def checked(self, text: str) -> tuple[str, str | None]:
        """Text from `open` with its stray bytes resolved, and why it is unusable if they cannot be."""
        is_settled = text.isascii() or (
            self.start > 0 and not _UNDECODED.search(text)
        )  # by a byte order mark
        if self.reading.encoding and not is_settled and self.size_of("a") == 1:
            # A file may have grown in another encoding than it began in.
            text = str(_decoded(text.encode(self.encoding, self._errors), self.reading) or text)
        return text, _fault(text, self.reading)

    def check_length(self, text: str, place: str) -> None:
        if len(text) > self.reading.limits.max_line_size:
            raise WdsgenError(
                f"{self.location}, {place}: {too_long(self.reading)}. Fix it, or raise the limit."
            )


def _whole_characters(start: bytes) -> bytes:
    """The start of a file, without a last character that may be cut."""
    end = next((end for end in range(len(start), 0, -4) if start[end - 2 : end].isascii()), 0)
    return start[:end]


def _stream_encoding(match: CharsetMatch | None) -> tuple[str, int]:
    """The codec for any part of a file whose start reads so, and the length of its byte order mark."""
    if match is None:  # its rows are then unusable one by one
        return "utf-8", 0
    name = codecs.lookup(match.encoding).name
    if name in ("utf-16", "utf-32"):
        name += "-le" if match.raw.startswith(codecs.BOM_LE) else "-be"
    return name, len("\ufeff".encode(name)) if match.bom else 0


def _not_in(encoding: str, detail: str = "") -> str:
    return (
        f"it is not {encoding.upper()} text{detail}; "
        "save it as UTF-8, or name its encoding with --encoding, such as cp1252"
    )
