"""How the ranks of a job, which share only the set's folder, find out that all of them have finished.

Each rank leaves a mark when it opens its Writer and a report when it closes it. Both carry the number of an
attempt, which rises whenever a rank opens again, so that a rerun never commits with a killed run's parts.
"""

import json
import uuid
from typing import Any

from wdsgen.format.publish import remove_files
from wdsgen.runtime.errors import MissingError, warn
from wdsgen.storage.location import Location

_OPENED, _CLOSED, _COMMITTER = "opened", "closed", "committer"


class Rendezvous:
    def __init__(self, folder: Location, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size
        marks = self._marks()
        latest = max((attempt for attempt, _ in marks), default=1)
        is_over = rank in marks.get((latest, _OPENED), ()) or (latest, _COMMITTER) in marks
        self._attempt = latest + is_over
        self._file(_OPENED, rank).write(b"")

    def close(self, report: dict[str, Any]) -> list[dict[str, Any]] | None:
        """Leave this rank's report. One rank, the last, gets all of them in rank order, and must commit."""
        marks = self._marks()
        # This rank may have opened before the others came back from a run that it had no part in.
        while marks.get((self._attempt + 1, _OPENED), set()) - marks.get((self._attempt, _CLOSED), set()):
            self._attempt += 1
            self._file(_OPENED, self._rank).write(b"")
        self._file(_CLOSED, self._rank).write(json.dumps(report).encode())

        marks = self._marks()
        if len(marks.get((self._attempt, _CLOSED), ())) < self._world_size:
            self._warn_if_alone(marks)
            return None
        if not self._file(_COMMITTER, 0).write_if_absent(uuid.uuid4().bytes):
            return None
        try:
            return [json.loads(self._file(_CLOSED, rank).read()) for rank in range(self._world_size)]
        except MissingError:  # another rank has committed and cleaned up since we looked
            self._file(_COMMITTER, 0).remove()
            return None

    def clean_up(self, *, may_recur: bool) -> None:
        """After the commit. If the ranks may come here again, a mark stays to say that this attempt is over."""
        last = self._file(_COMMITTER, 0)
        names = [name for name in self._folder.children() if not name.endswith(".partial")]
        over = [name for name in names if not may_recur or int(name.split(".")[0]) <= self._attempt]
        remove_files(self._folder, set(over) - {last.name})
        if not may_recur:
            last.remove()

    def _warn_if_alone(self, marks: dict[tuple[int, str], set[int]]) -> None:
        earlier = self._attempt - 1
        was_cut_short = self._rank in marks.get((earlier, _OPENED), set()) - marks.get(
            (earlier, _CLOSED), set()
        )
        if was_cut_short and marks.get((self._attempt, _OPENED)) == {self._rank}:
            warn(
                f"Rank {self._rank} has written its samples again, and no other rank has started again yet. "
                f"The set changes once all {self._world_size} have: the parts of a killed run are not used."
            )

    def _file(self, what: str, rank: int) -> Location:
        return self._folder / f"{self._attempt}.{what}.{rank}"

    def _marks(self) -> dict[tuple[int, str], set[int]]:
        """The ranks that have left each kind of mark in each attempt."""
        marks: dict[tuple[int, str], set[int]] = {}
        for name in self._folder.children():
            if not name.endswith(".partial"):
                attempt, what, rank = name.split(".")
                marks.setdefault((int(attempt), what), set()).add(int(rank))
        return marks
