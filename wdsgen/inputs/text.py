"""Taking in text as people save it: any byte order mark, any line ends, and no guess at a legacy encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import IO, Any, NamedTuple

from wdsgen.codecs.limits import Limits
from wdsgen.inputs.listing import require_regular
from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.runtime.stable import stable_form
from wdsgen.storage.blob import open_stream
from wdsgen.storage.location import Location

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKED = ("utf-32-le", "utf-32-be", "utf-8", "utf-16-le", "utf-16-be")
_HEAD = 512
_UNDECODED = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class ReadOptions:
    """The settings that bear on reading any input."""

    limits: Limits = field(default_factory=Limits)
    encoding: str | None = None
    """Of text files. None is UTF-8 or UTF-16."""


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
    """From 1."""
    text: str
    """Without its end, and with line feeds for any within it."""
    stop: int
    """The byte at which the next row may start."""
    fault: str | None = None
    """Why it is unusable. The rows after it are still good."""
    value: Any = None
    """What the text stands for, in JSON or a table."""


def read_lines(location: Location, reading: ReadOptions) -> Iterator[str]:
    """Every line, blank ones too, without its end."""
    for row in TextFile(location, reading).lines():
        if row.fault:
            raise WdsgenError(f"{location}, line {row.number}: {row.fault}.")
        yield row.text


def read_text(location: Location, reading: ReadOptions) -> str:
    """The whole file, with a line feed between its lines and none after the last."""
    return "\n".join(read_lines(location, reading))


def read_document(location: Location, size: int, reading: ReadOptions) -> str:
    """The text of a file that is parsed whole, such as TOML or JSON. Its lines may be of any length."""
    try:
        reading.limits.check_size("it", size)
        return decode_text(location.read(), reading)
    except StorageError:
        raise
    except WdsgenError as error:
        raise WdsgenError(f"{location}: {error}.") from None


def decode_text(data: bytes, reading: ReadOptions) -> str:
    """A small file's text. An error gives the cause alone."""
    encoding, mark = _sniff(data[:_HEAD], reading)
    try:
        text, fault = _checked(data[mark:].decode(encoding, _lossless(encoding)), encoding)
    except UnicodeError:
        text, fault = "", _not_in(encoding)
    if fault:
        raise WdsgenError(fault)
    return with_line_feeds(text).lstrip("\ufeff").removesuffix("\x1a")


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
        self.encoding, self.start = _sniff(head, reading)
        self.head = head[self.start :].decode(self.encoding, "replace")
        self._errors = _lossless(self.encoding)
        if ("\0" in self.head and "\ufffd" in self.head) or self.head.count("\0") > _HEAD // 8:
            raise WdsgenError(f"{location} is not text. Unpack it if it is compressed, or save it as UTF-8.")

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
        return _checked(text, self.encoding)

    def check_length(self, text: str, place: str) -> None:
        if len(text) > self.reading.limits.max_line_size:
            raise WdsgenError(
                f"{self.location}, {place}: {too_long(self.reading)}. Fix it, or raise the limit."
            )


def _sniff(head: bytes, reading: ReadOptions) -> tuple[str, int]:
    """The encoding, and the length of its byte order mark. A mark outranks `--encoding`."""
    for name in _MARKED:
        if head.startswith(mark := "\ufeff".encode(name)):
            return name, len(mark)
    # No 8-bit text has zero bytes, and UTF-16 has one in each space, on the side that tells its byte order.
    even, odd = head[::2].count(0), head[1::2].count(0)
    order = "be" if even > odd else "le"
    if reading.encoding is None:
        is_wide = max(even, odd) > max(4 * min(even, odd), len(head) // 32)
        return f"utf-16-{order}" if is_wide else "utf-8", 0
    name = codecs.lookup(reading.encoding).name.removesuffix("-sig")
    return f"{name}-{order}" if name in ("utf-16", "utf-32") else name, 0


def _lossless(encoding: str) -> str:
    return "surrogatepass" if encoding.startswith(("utf-16", "utf-32")) else "surrogateescape"


def _checked(text: str, encoding: str) -> tuple[str, str | None]:
    if "\0" in text:
        return text, "it has zero bytes, so it is damaged or is not text"
    if text.isascii():
        return text, None
    if _is_single_byte(encoding):
        # `--encoding cp1252` for one old file must not garble the UTF-8 files beside it.
        # Legacy text is next to never valid UTF-8 by chance.
        try:
            return text.encode(encoding, "surrogateescape").decode(), None
        except UnicodeError:
            pass
    if stray := _UNDECODED.search(text):
        before = text[max(stray.start() - 20, 0) : stray.start()]
        return text, _not_in(encoding, f" (byte {ord(stray[0]) & 0xFF:#04x} after {before!r})")
    return text, None


@cache
def _is_single_byte(encoding: str) -> bool:
    decoder = codecs.getincrementaldecoder(encoding)
    return all(decoder("replace").decode(bytes([byte])) for byte in range(256))


def _not_in(encoding: str, detail: str = "") -> str:
    return (
        f"it is not {encoding.upper()} text{detail}; "
        "save it as UTF-8, or name its encoding with --encoding, such as cp1252"
    )
