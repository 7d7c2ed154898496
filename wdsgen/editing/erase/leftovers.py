"""The files that no version names, and that may hold an erased sample: what interrupted work has left."""

import re
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from wdsgen.editing.erase.tracing import Trace
from wdsgen.format.erasures import ERASURE_FOLDER
from wdsgen.format.paths import DATA, HOME, RETIRED, SCANS, WORK
from wdsgen.runtime.errors import MissingError
from wdsgen.storage.blob import open_file, open_stream
from wdsgen.storage.location import Location

_STEP = 8 << 20


def leftovers(root: Location, unnamed: Iterable[str], traces: Sequence[Trace]) -> list[str]:
    """Those of these paths to delete. The files of a Writer that is appending other samples stay."""
    keys = {one.key for one in traces}

    def may_hold(path: str) -> bool:
        folder = path.rpartition("/")[0]
        if path.startswith((ERASURE_FOLDER, f"{SCANS}/")):
            return True
        if path.startswith(f"{WORK}/"):  # but not the reports that the ranks of a Writer exchange
            return "-ranks" not in folder
        if not (
            path.startswith((f"{DATA}/", f"{RETIRED}/")) or (folder == HOME and path.endswith(".partial"))
        ):
            return False
        try:
            return (
                _catalog_may_hold(root / path, keys)
                if path.endswith(".parquet")
                else _mentions(root / path, keys)
            )
        except MissingError:
            return False

    return list(filter(may_hold, unnamed))


def _catalog_may_hold(file: Location, keys: Collection[str]) -> bool:
    """A catalog of added values has no keys to tell by."""
    try:
        with open_file(file) as opened:
            stored = pq.ParquetFile(opened)
            if "key" not in stored.schema_arrow.names:
                return True
            return any(key in keys for key in stored.read(["key"])["key"].to_pylist())
    except pa.ArrowInvalid:
        return True


def _mentions(file: Location, keys: Collection[str]) -> bool:
    """Whether a tar has a member of one of these samples, or another file has one of their keys."""
    # A stacked record's key is that of its rows without their number.
    names = {name.encode() for key in keys for name in (key, re.sub(r"_\d+$", "", key))}
    with open_stream(file) as stream:
        if stream.peek(512)[257:262] == b"ustar":  # by block, since it may be cut anywhere
            while data := stream.read(_STEP):
                starts = (match.start() - 257 for match in re.finditer(b"ustar", data))
                if any(data[at : at + 100].partition(b".")[0] in names for at in starts if at % 512 == 0):
                    return True
            return False
        data = stream.read()
    return data.startswith(b"PAR1") or any(key.encode() in data for key in keys)
