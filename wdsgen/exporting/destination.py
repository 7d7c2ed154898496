"""The folder that an export writes, and its record of which files there are its own."""

import os
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from wdsgen.exporting.names import folded, safe_path, tag
from wdsgen.exporting.writers import Writers
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import batched
from wdsgen.storage.confined import Confined
from wdsgen.storage.large import AnyBytes, blocks

RECORD = ".wdsgen-export"
_FILES_AT_ONCE = 1024
_VALUES_IN_A_QUERY = 999
_TABLES = """
CREATE TABLE IF NOT EXISTS files (
    folded TEXT PRIMARY KEY, name TEXT, stamp TEXT, size INTEGER, modified INTEGER
) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS notes (stamp TEXT PRIMARY KEY, note TEXT);
CREATE TEMP TABLE recalled (stamp TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TABLE folders (folded TEXT PRIMARY KEY, name TEXT) WITHOUT ROWID;
CREATE TEMP TABLE wanted (folded TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TEMP TABLE stems (folded TEXT PRIMARY KEY) WITHOUT ROWID;
"""


class File(NamedTuple):
    name: str
    """Its path in the folder, made from a stem that `Destination.stem` gave."""
    stamp: str
    """Anything short that changes with its content, such as a checksum from the index."""
    read: Callable[[], AnyBytes]
    """It is called only if the file must be written."""


class _Written(NamedTuple):
    name: str
    stamp: str
    size: int | None
    """None while the file is being written, so that a rerun after a kill knows it for its own."""
    modified: int | None


class Memory:
    """A layout's notes on samples, by stamp, which spare the next export reading those samples again."""

    def __init__(self, record: sqlite3.Connection) -> None:
        self._record = record

    def recall(self, stamps: Sequence[str]) -> dict[str, str]:
        """The notes that there are for these stamps. A note that an export does not ask for is dropped."""
        _insert(self._record, "OR IGNORE INTO recalled", zip(stamps))
        return dict(_rows_in(self._record, "SELECT stamp, note FROM notes WHERE stamp", stamps))

    def remember(self, notes: Mapping[str, str]) -> None:
        _insert(self._record, "OR REPLACE INTO notes", notes.items())


class Destination:
    """The record is a database, so that memory does not grow with the files. It also locks the folder.

    Args:
        overwrites: Replace files that are in the way, and files that were edited since they were exported.

    Attributes:
        changes: How many files were "written", "unchanged" and "deleted".
        size: The bytes of the files that were written or unchanged.
        in_the_way: A few of the files that were left as they are, because they are someone's work.
    """

    def __init__(self, root: Confined, overwrites: bool) -> None:
        self._root, self._overwrites = root, overwrites
        self._folder: str | None = None
        """The folder that was last made and checked."""
        self.changes: Counter[str] = Counter()
        self.size = 0
        self.in_the_way: list[str] = []
        with root.explaining("write", OSError):
            os.makedirs(root.url, exist_ok=True)
            with os.scandir(root.url) as entries:
                self._was_empty = not any(entries)
        try:
            self._record = sqlite3.connect((root / RECORD).url, timeout=0)
            self._record.executescript(
                f"PRAGMA locking_mode = EXCLUSIVE; PRAGMA synchronous = OFF; PRAGMA journal_mode = TRUNCATE;"
                f"PRAGMA main.secure_delete = ON; BEGIN EXCLUSIVE; {_TABLES} COMMIT;"
            )
        except sqlite3.Error as error:
            raise WdsgenError(
                f"{root / RECORD} cannot be opened: {error}. Wait for any other export to this folder, or "
                "export to another one."
            ) from None
        self._writers = Writers[File](root)
        self.memory = Memory(self._record)
        self._spelling = lru_cache(4096)(self._first_spelling)

    def close(self) -> None:
        self._writers.close()
        self._record.close()
        with suppress(OSError):
            os.remove(f"{self._root.url}/{RECORD}-journal")

    def stem(self, wanted: str, key: str) -> str:
        """A safe path without a suffix, which no other sample of this export has in any letter case."""
        folder, slash, last = safe_path(wanted).rpartition("/")
        stem = self._spelling(folder) + slash + last
        while not self._record.execute("INSERT OR IGNORE INTO stems VALUES (?)", [folded(stem)]).rowcount:
            stem = f"{stem}-{tag(key)}"
        return stem

    def _first_spelling(self, folder: str) -> str:
        """Folders that differ only in letter case are one on some disks, so they are made one on all."""
        above, slash, last = folder.rpartition("/")
        folder = (self._spelling(above) if slash else "") + slash + last
        self._record.execute("INSERT OR IGNORE INTO folders VALUES (?, ?)", [folded(folder), folder])
        return self._record.execute("SELECT name FROM folders WHERE folded = ?", [folded(folder)]).fetchone()[
            0
        ]

    def write(self, files: Iterable[File]) -> None:
        """Bring these files up to date. Some may be unwritten until `delete_others`."""
        for some in batched(files, _FILES_AT_ONCE):
            due = [file for file, written in self._claim(some) if self._is_due(file, written)]
            self._note((file, None) for file in due)
            for file in due:
                # Without `read`, the label holds on to no bytes.
                self._writers.add(File(file.name, file.stamp, bytes), self._path(file.name), file.read())
            self._note_written()

    def delete_others(self) -> None:
        """Delete what earlier exports wrote and this one did not, unless it has been edited since."""
        self._note_written(waits=True)
        others = "FROM files WHERE folded NOT IN wanted"
        for row in self._record.execute(f"SELECT name, stamp, size, modified {others}"):
            written = _Written(*row)
            if status := self._status(written.name):
                is_own = _is_as_written(status, written)
                self.changes["deleted" if is_own else "edited, and so not deleted"] += 1
                if is_own:
                    self._delete(written.name)
        self._record.execute(f"DELETE {others}")
        self._record.execute("DELETE FROM notes WHERE stamp NOT IN recalled")
        self._record.commit()

    def _claim(self, files: Sequence[File]) -> Iterator[tuple[File, _Written | None]]:
        """Note that this export has these files, and give each with what an earlier export wrote there."""
        keys = [folded(file.name) for file in files]
        taken = {key for (key,) in _rows_in(self._record, "SELECT * FROM wanted WHERE folded", keys)}
        for file, key in zip(files, keys, strict=True):
            if key in taken:
                raise WdsgenError(
                    f"Two files would be exported as {file.name!r}. Leave one out with --where."
                )
            taken.add(key)
        _insert(self._record, "INTO wanted", zip(keys))
        rows = _rows_in(self._record, "SELECT * FROM files WHERE folded", keys)
        earlier = {key: _Written(*row) for key, *row in rows}
        return zip(files, map(earlier.get, keys), strict=True)

    def _is_due(self, file: File, written: _Written | None) -> bool:
        if self._was_empty:
            return True
        if written and written.name != file.name:  # only its letter case differs
            if (status := self._status(written.name)) and _is_as_written(status, written):
                self._delete(written.name)
            written = None
        if not (status := self._status(file.name)):
            return True
        if written and _is_as_written(status, written):
            is_due = written.stamp != file.stamp or written.size is None
        elif (is_due := not self._has_content(file, status)) and not self._overwrites:
            self.changes["in the way"] += 1
            self.in_the_way = [*self.in_the_way, file.name][:3]
            return False
        elif written and not is_due:  # the folder was copied, or the user's edit has reached the set
            self._note([(file, status)])
        if not is_due:
            self.changes["unchanged"] += 1
            self.size += status.st_size
        return is_due

    def _has_content(self, file: File, status: os.stat_result) -> bool:
        data = file.read()
        if len(data) != status.st_size or not os.path.isfile(path := self._path(file.name)):
            return False
        with open(path, "rb") as found:
            return all(found.read(len(block)) == block for block in blocks(data))

    def _note_written(self, *, waits: bool = False) -> None:
        written = list(self._writers.finished(waits=waits))
        self._note(written)
        if written:
            self.changes["written"] += len(written)
            self.size += sum(status.st_size for _, status in written)

    def _note(self, files: Iterable[tuple[File, os.stat_result | None]]) -> None:
        rows = (
            (
                folded(file.name),
                file.name,
                file.stamp,
                status and status.st_size,
                status and status.st_mtime_ns,
            )
            for file, status in files
        )
        _insert(self._record, "OR REPLACE INTO files", rows)
        self._record.commit()

    def _delete(self, name: str) -> None:
        with self._root.explaining(f"delete {name!r} in", OSError):
            os.remove(self._path(name))
        with suppress(OSError):  # up to the first folder that has something else
            while name := os.path.dirname(name):
                os.rmdir(f"{self._root.url}/{name}")

    def _status(self, name: str) -> os.stat_result | None:
        try:
            return os.lstat(self._path(name))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _path(self, name: str) -> str:
        """Neither a link nor a name in a record that someone has altered leads out of the folder."""
        folder, _, last = name.rpartition("/")
        if folder != self._folder or last == ".." or name.startswith("/"):
            self._root.through_links(name)
            self._root / folder
            self._folder = folder
        return f"{self._root.url}/{name}"


def _insert(record: sqlite3.Connection, target: str, rows: Iterable[Sequence[Any]]) -> None:
    """Many rows at once, since `executemany` waits for the interpreter lock after each row."""
    for some in batched(rows, _VALUES_IN_A_QUERY // len(_Written._fields) // 2):
        places = ",".join([f"({','.join('?' * len(some[0]))})"] * len(some))
        record.execute(f"INSERT {target} VALUES {places}", [value for row in some for value in row])


def _rows_in(record: sqlite3.Connection, query: str, values: Sequence[str]) -> Iterator[Any]:
    """The rows of a query that ends in a column, where that has one of these values."""
    for some in batched(values, _VALUES_IN_A_QUERY):
        yield from record.execute(f"{query} IN ({','.join('?' * len(some))})", some)


def _is_as_written(status: os.stat_result, written: _Written) -> bool:
    return written.size is None or (status.st_size, status.st_mtime_ns) == (written.size, written.modified)
