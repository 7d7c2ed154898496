"""Writing USTAR members, and reading any tar strictly.

`tarfile` takes a cut between members, or a bad header, for the end of the archive. This reader does not.
"""

import gzip
import lzma
import re
import zlib
from bz2 import BZ2File
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from io import BufferedIOBase, BufferedReader

from wdsgen.codecs.fields import parse_field_name
from wdsgen.codecs.limits import Limits
from wdsgen.runtime.errors import DamagedError, StorageError, WdsgenError, cause_of

BLOCK = 512
END = bytes(2 * BLOCK)
LONGEST_NAME = 100

_MODE_AND_OWNER = b"0000644\0" + b"0000000\0" * 2
_TIME = b"00000000000\0"
_REST = (b"0" + bytes(100) + b"ustar\00000").ljust(BLOCK - 156, b"\0")
_REST_SUM = sum(b" " * 8 + _REST)
_FILE_KINDS = b"0\0007"
_LONGEST_EXTENSION = 1 << 20
_KEY_AND_FIELD = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)
_PAX_RECORD = re.compile(rb"(\d{1,7}) ([^=]+)=")
NOT_DATA = re.compile(r"__[^/]*__(/|$)|(.*/)?(__MACOSX|\.ipynb_checkpoints)/")


def header(name: bytes, size: int) -> bytes:
    # The Adler-32 gives the sum of the name's bytes, as in `_byte_sum`.
    return name.ljust(LONGEST_NAME, b"\0") + _after_name(size, zlib.adler32(name, 0) & 0xFFFF)


def padded(size: int) -> int:
    return size + -size % BLOCK


def filler_header(size: int) -> bytes:
    """The header of the zeros that stand for an erased record.

    Readers pass over its name, or else over its type, which `tar` unpacks like that of a regular file.
    """
    block = bytearray(header(b"__erased__", size))
    block[148:157] = b"%06o\0 7" % (int(block[148:154], 8) + 7)
    return bytes(block)


@lru_cache(1024)
def _after_name(size: int, name_sum: int) -> bytes:
    """Tensors repeat their sizes, and numbered keys have few sums."""
    start = b"%b%011o\0%b" % (_MODE_AND_OWNER, size, _TIME)
    return b"%b%06o\0 %b" % (start, name_sum + _byte_sum(start) + _REST_SUM, _REST)


def _byte_sum(data: bytes) -> int:
    """Modulo 65521. The low half of an Adler-32 is that plus one, and ten times as fast as sum()."""
    return (zlib.adler32(data) & 0xFFFF) - 1


class NotAdjacentError(DamagedError):
    """The records that came before it lack members, so skipping the rest of the tar is no cure."""


@dataclass
class TarRecord:
    """The adjacent members that share a key."""

    key: str
    offset: int
    members: dict[str, bytes] = field(default_factory=dict)
    starts: dict[str, int] = field(default_factory=dict)
    """Where each member's data begins, counted from `offset`."""
    raw: list[bytes] = field(default_factory=list)
    """Every byte from the first header to the last member's padding."""
    ignored: int = 0
    """The files passed over since the record before. The last record also counts those after it."""
    fault: str | None = None
    """Why the sample is unusable: a text or JSON member was over the limit, and is left empty."""


def decompressed(stream: BufferedReader) -> BufferedIOBase:
    """`stream` itself if it is not compressed."""
    start = stream.peek(BLOCK)[:BLOCK]
    if start[257:262] == b"ustar":
        return stream
    if start.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.LZMAFile(stream)
    return BZ2File(stream) if start.startswith(b"BZh") and start[4:10] == b"1AY&SY" else stream


def read_records(stream: BufferedIOBase, where: str, limits: Limits) -> Iterator[TarRecord]:
    """The samples of an uncompressed tar. Folders and hidden files are passed over."""
    record: TarRecord | None = None
    between: list[bytes] = []
    seen: set[str] = set()
    ignored = 0
    try:
        for name, offset, start, pieces, fault in _entries(stream, limits):
            match = _KEY_AND_FIELD.fullmatch(name) if name and not NOT_DATA.match(name) else None
            if not match:
                between += pieces
                ignored += bool(name)
                continue
            key, member = match[1], match[2].lower()
            if record is None or key != record.key:
                if key in seen:
                    raise NotAdjacentError(
                        f"the members of sample {key!r} are not adjacent. "
                        "Unpack the tar and pack it again with `tar --sort=name`"
                    )
                if record:
                    yield record
                seen.add(key)
                record, between = TarRecord(key, offset), []
            if member in record.members:
                raise DamagedError(f"sample {key!r} has {member} twice. Give each sample a key of its own")
            record.members[member], record.starts[member] = pieces[-2], start - record.offset
            record.raw += between + pieces
            record.ignored += ignored
            record.fault = record.fault or fault
            between, ignored = [], 0
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise DamagedError(f"{where} cannot be read: {cause_of(error)}. Restore the file.") from None
    except WdsgenError as error:
        if isinstance(error, StorageError) or str(error).startswith(where):  # from below, and complete
            raise
        kind = type(error) if isinstance(error, DamagedError) else DamagedError
        raise kind(f"{where}: {error}.") from None
    if record:
        record.ignored += ignored
        yield record


def _entries(
    stream: BufferedIOBase, limits: Limits
) -> Iterator[tuple[str, int, int, list[bytes], str | None]]:
    """For each entry: its name ("" if no file), where it and its data start, its bytes, and its fault.

    The bytes end with the data and the padding. An entry has a fault if its data was too long to keep.
    """
    offset = position = 0
    pieces: list[bytes] = []
    extended: dict[str, str] = {}
    while True:
        block = stream.read(BLOCK)
        if len(block) < BLOCK:
            raise DamagedError(
                f"it is cut at byte {position + len(block):,}, before its end mark. Restore the file"
            )
        if not block[0] and not any(block):
            while rest := stream.read(1 << 16):
                if rest.strip(b"\0"):
                    raise DamagedError(f"data follows the end mark at byte {position:,}. Restore the file")
            return
        kind = block[156:157]
        is_extension = kind in b"xgLK"
        size = _size(block, position, None if is_extension else extended.get("size"))
        name = extended.get("path") or _name(block)
        if is_extension and size > _LONGEST_EXTENSION:
            raise _bad_header(position)
        limits.check_size(f"member {name!r}", size)
        if size > limits.max_line_size and kind in _FILE_KINDS and _is_text_member(name):
            fault, data, length = limits.too_long(name), b"", _pass_over(stream, size)
        else:
            fault, data = None, _read(stream, size)
            length = len(data)
        padding = stream.read(-size % BLOCK)
        if length + len(padding) < size + -size % BLOCK:
            raise DamagedError(f"it is cut inside {name!r}. Restore the file")
        pieces += (block, data, padding)
        start, position = position + BLOCK, position + BLOCK + size + len(padding)
        if kind == b"L":
            extended["path"] = _text(data)
        elif kind == b"x":
            extended |= _pax(data, start - BLOCK)
        elif not is_extension:
            if kind in b"12S" or any(key.startswith("GNU.sparse") for key in extended):
                raise DamagedError(
                    f"{name!r} is a link or a sparse file. "
                    "Pack the tar again with `tar --dereference --hard-dereference`"
                )
            yield name if kind in _FILE_KINDS else "", offset, start, pieces, fault
            offset, pieces, extended = position, [], {}


def _is_text_member(name: str) -> bool:
    match = None if NOT_DATA.match(name) else _KEY_AND_FIELD.fullmatch(name)
    return match is not None and parse_field_name(match[2].lower())[1].is_text


def _pass_over(stream: BufferedIOBase, size: int) -> int:
    """Read up to `size` bytes without keeping them. Returns how many there were."""
    passed = 0
    while passed < size and (piece := stream.read(min(size - passed, 1 << 20))):
        passed += len(piece)
    return passed


def _read(stream: BufferedIOBase, size: int) -> bytes:
    """In parts, so that a false size cannot claim memory that the file does not fill."""
    part = 1 << 26
    if size <= part:
        return stream.read(size)
    parts = []
    while size and (data := stream.read(min(size, part))):
        parts.append(data)
        size -= len(data)
    return b"".join(parts)


def _size(block: bytes, position: int, override: str | None) -> int:
    try:
        total = _byte_sum(block) - sum(block[148:156]) + 8 * ord(" ")
        if (total - int(block[148:156].strip(b"\0 "), 8)) % 65521:
            raise ValueError
        if override is not None:
            size = int(override)
        elif block[124] == 0x80:  # GNU's binary form
            size = int.from_bytes(block[125:136], "big")
        else:
            size = int(block[124:136].strip(b"\0 ") or b"0", 8)
        if size < 0:
            raise ValueError
    except ValueError:
        raise _bad_header(position) from None
    return size


def _name(block: bytes) -> str:
    name = _text(block[:100])
    return f"{_text(block[345:500])}/{name}" if block[345] and block[257:263] == b"ustar\0" else name


def _text(data: bytes) -> str:
    return data.partition(b"\0")[0].decode("utf-8", "backslashreplace")


def _pax(data: bytes, position: int) -> dict[str, str]:
    values, at = {}, 0
    while at < len(data):
        match = _PAX_RECORD.match(data, at)
        if not match or not match.end() < at + int(match[1]) <= len(data):
            raise _bad_header(position)
        at += int(match[1])
        values[_text(match[2])] = _text(data[match.end() : at - 1])
    return values


def _bad_header(position: int) -> DamagedError:
    if position == 0:
        return DamagedError("it is not a tar, or its first header is damaged. Restore the file")
    return DamagedError(f"the header at byte {position:,} is damaged. Restore the file")
