"""How the ranks of a job, which share only the set's folder, find out that all of them have finished.

Each rank leaves a mark when it opens its Writer and a report when it closes it. Both carry the number of an
attempt, which rises whenever a rank opens again, so that a rerun never commits with a killed run's parts.
A process that appends again is no rerun, and marks that for the ranks that lag behind it.
"""

import json
import os
import uuid
from typing import Any

from wdsgen.format.publish import remove_files
from wdsgen.runtime.errors import MissingError, warn
from wdsgen.storage.location import Location

_OPENED, _WENT_ON, _CLOSED, _COMMITTER = "opened", "went-on", "closed", "committer"

_Marks = dict[tuple[int, str], set[int]]
"""The ranks that have left each kind of mark in each attempt."""

_last_closed: dict[tuple[int, str, int], int] = {}
"""By process, folder and rank: the attempt that its last append was closed in."""


class Rendezvous:
    """`recurs` says that the ranks may meet in this folder again after their commit, as for appends."""

    def __init__(self, folder: Location, rank: int, world_size: int, *, recurs: bool = False) -> None:
        self._folder, self._rank, self._world_size, self._recurs = folder, rank, world_size, recurs
        self._name = (os.getpid(), folder.url, rank)
        self._attempt = self._open_attempt(self._marks())
        goes_on = _last_closed.pop(self._name, None) == self._attempt - 1
        self._file(_WENT_ON if goes_on else _OPENED, rank).write(b"")

    def close(self, report: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Leave this rank's report. One rank, the last, gets all of them in rank order, and must commit."""
        # This rank may have opened before the others came back from a run that it had no part in.
        rerun = max((attempt for attempt, what in self._marks() if what == _OPENED), default=0)
        if rerun > self._attempt:
            self._attempt = rerun
            self._file(_OPENED, self._rank).write(b"")
        self._file(_CLOSED, self._rank).write(json.dumps(report).encode())
        if self._recurs:
            _last_closed[self._name] = self._attempt

        marks = self._marks()
        if len(marks.get((self._attempt, _CLOSED), ())) < self._world_size:
            self._warn_if_alone(marks)
            return None
        if not self._file(_COMMITTER, 0).write_if_absent(uuid.uuid4().bytes):
            return None
        self._warn_of_unused_parts(marks)
        try:
            return [json.loads(self._file(_CLOSED, rank).read()) for rank in range(self._world_size)]
        except MissingError:  # another rank has committed and cleaned up since we looked
            self._file(_COMMITTER, 0).remove()
            return None

    def clean_up(self) -> None:
        """After the commit. If the ranks may come again, a mark stays to say that this attempt is over."""
        last = self._file(_COMMITTER, 0)
        names = [name for name in self._folder.children() if not name.endswith(".partial")]
        over = [name for name in names if not self._recurs or int(name.split(".")[0]) <= self._attempt]
        with self._folder.batch():
            remove_files(self._folder, set(over) - {last.name})
            if not self._recurs:
                last.remove()

    def _open_attempt(self, marks: _Marks) -> int:
        """The attempt that this rank joins or begins."""

        def is_over(attempt: int) -> bool:
            return self._rank in _joined(marks, attempt) or (attempt, _COMMITTER) in marks

        attempt = max((number for number, _ in marks), default=1)
        if is_over(attempt):
            return attempt + 1
        while (attempt, _WENT_ON) in marks and (attempt - 1, _CLOSED) in marks and not is_over(attempt - 1):
            attempt -= 1
        return attempt

    def _warn_if_alone(self, marks: _Marks) -> None:
        earlier = self._attempt - 1
        was_cut_short = self._rank in _joined(marks, earlier) - marks.get((earlier, _CLOSED), set())
        if was_cut_short and _joined(marks, self._attempt) == {self._rank}:
            warn(
                f"Rank {self._rank} has written its samples again, and no other rank has started again yet. "
                f"The set changes once all {self._world_size} have: the parts of a killed run are not used."
            )

    def _warn_of_unused_parts(self, marks: _Marks) -> None:
        """A rank that starts a new process for each append, ahead of the others, looks just like a rerun."""
        earlier = [attempt for attempt, what in marks if what == _CLOSED and attempt < self._attempt]
        if self._recurs and (unused := [one for one in earlier if (one, _COMMITTER) not in marks]):
            warn(
                f"Rank {min(marks[min(unused), _CLOSED])} closed an earlier append that other ranks never "
                f"finished, and those samples are left out of the set. That is right for a rerun. "
                "Otherwise, make the ranks wait for each other after each append."
            )

    def _file(self, what: str, rank: int) -> Location:
        return self._folder / f"{self._attempt}.{what}.{rank}"

    def _marks(self) -> _Marks:
        marks: _Marks = {}
        for name in self._folder.children():
            if not name.endswith(".partial"):
                attempt, what, rank = name.split(".")
                marks.setdefault((int(attempt), what), set()).add(int(rank))
        return marks


def _joined(marks: _Marks, attempt: int) -> set[int]:
    return marks.get((attempt, _OPENED), set()) | marks.get((attempt, _WENT_ON), set())
