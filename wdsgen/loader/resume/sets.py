"""Which of a Loader's sets a saved state is about, and at which version each goes on."""

from collections.abc import Mapping, Sequence
from typing import Any

from wdsgen.loader.resume.erased import as_described, erasure_note
from wdsgen.loader.versions import described
from wdsgen.read.table import Table
from wdsgen.runtime.errors import StorageError, WdsgenError

_WHOLE = slice(6)
"""The part of a description's "data" that no `where` changes."""


class SavedSets:
    """Finds a state's sets among those of a Loader, by their content.

    Args:
        opened: The Loader's sets, at the versions that it opened.
    """

    def __init__(self, opened: Sequence[Table]) -> None:
        self.opened = opened
        self._tables: dict[tuple[int, str], Table | WdsgenError] = {}

    def match(
        self, saved: Sequence[Mapping[str, Any]], *, is_needed: bool = False
    ) -> list[tuple[int, Table] | None]:
        """For each description: which of the Loader's sets it is, and that set as it was then.

        Args:
            is_needed: If none is found because of its version, raise that as the cause.
        """
        found: list[tuple[int, Table] | None] = [None] * len(saved)
        free = list(range(len(self.opened)))
        for only_in_place in (True, False):
            for place, description in enumerate(saved):
                numbers = [place] if only_in_place else free
                for number in (one for one in numbers if one in free and not found[place]):
                    if table := self._same(number, description):
                        found[place] = number, table
                        free.remove(number)
                        break
        for description in (one for one, match in zip(saved, found, strict=True) if not match):
            for number in free:
                self._require_other(number, description, is_alone=is_needed and not any(found))
        return found

    def at(self, number: int, description: Mapping[str, Any]) -> Table | WdsgenError:
        """That set at the description's version, or why it cannot be had."""
        name = number, str(description)
        if name not in self._tables:
            try:
                self._tables[name] = as_described(self.opened[number], description)
            except StorageError:
                raise
            except WdsgenError as error:
                self._tables[name] = error
        return self._tables[name]

    def _same(self, number: int, description: Mapping[str, Any]) -> Table | None:
        # A copy of a set may have the same samples under another version number.
        tables = (self.at(number, description), self.opened[number])
        return next(
            (
                one
                for one in tables
                if isinstance(one, Table) and described(one)["data"] == description["data"]
            ),
            None,
        )

    def _require_other(self, number: int, description: Mapping[str, Any], is_alone: bool) -> None:
        """A set that is taken for new would be read from its start, so it must not be the saved set."""
        table, opened = self.at(number, description), self.opened[number]
        if isinstance(table, WdsgenError):
            if is_alone or description["version"] < opened.manifest.oldest:
                raise table
        elif described(table)["data"][_WHOLE] == description["data"][_WHOLE]:
            raise WdsgenError(
                f"The state was saved with another order of batches: its data is other samples of {opened}. "
                "Use the same `where`. To change it, start an epoch with set_epoch, and load no state."
                + erasure_note(opened)
            )
