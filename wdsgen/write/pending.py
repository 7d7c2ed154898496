"""The commit that a `Writer` ends in: a new split, an append, or one rank's part of either."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any

from wdsgen.format.change import Change, SplitChange, check_agreed, check_conflicts, whole_split_folder
from wdsgen.format.commit import clean_up_after_rivals
from wdsgen.format.fragments import Fragment, FragmentList
from wdsgen.format.null import Null, read_null, same_null, write_null
from wdsgen.format.paths import DATA, WORK, private_folder
from wdsgen.format.publish import publish, remove_files
from wdsgen.format.sidefiles import SideFile
from wdsgen.format.versions import newest_since
from wdsgen.runtime.errors import ConflictError, StorageError, WdsgenError
from wdsgen.storage.location import Location
from wdsgen.write.destination import CLAIM, CONVERSION, Destination
from wdsgen.write.rendezvous import Rendezvous


@dataclass
class _Part:
    """What one writer brings to the commit."""

    folder: str
    fragments: Sequence[Fragment]
    class_count: int | None
    shared: dict[str, Any]
    null: dict[str, SideFile]
    listed: SideFile | None = None
    """The file in which a rank has passed its fragments on."""

    def to_report(self, root: Location) -> dict[str, Any]:
        listed = FragmentList.write(self.fragments, root, self.folder) if self.fragments else None
        return {
            "folder": self.folder,
            "list": listed and listed.to_json(),
            "class_count": self.class_count,
            "shared": self.shared,
            "null": {key: asdict(file) for key, file in self.null.items()},
        }

    @classmethod
    def from_report(cls, report: dict[str, Any], root: Location) -> "_Part":
        listed = report["list"] and FragmentList.from_json(report["list"])
        null = {key: SideFile(**values) for key, values in report["null"].items()}
        fragments, file = (listed.read(root), listed.file) if listed else ([], None)
        if not report["folder"].startswith(f"{DATA}/"):  # it may be deleted
            raise WdsgenError(f"A rank's report in {root / WORK} was altered. Delete it, and write again.")
        return cls(report["folder"], fragments, report["class_count"], report["shared"], null, file)


class PendingWrite:
    """Checks at the start that the samples will have a place in the set, and commits them at the end.

    Args:
        shared: The values of the manifest that all splits must agree on, such as `classes`.
        ranks: This writer's rank and the world size, if it is one of several that make one version.

    Attributes:
        folder: Where the writer puts its files.
    """

    def __init__(
        self,
        root: Location,
        split: str,
        shared: Mapping[str, Any],
        null: Null,
        *,
        append: bool,
        overwrite: bool,
        ranks: tuple[int, int] | None,
    ) -> None:
        self._root, self._split, self._shared, self._null = root, split, dict(shared), null
        self._append, self._overwrite = append, overwrite
        self._destination = Destination(root, overwrite=overwrite)
        self.base = self._destination.base
        self.folder = private_folder() if append else whole_split_folder(self.base, split)
        self._check_place()
        self._rendezvous = None
        if ranks:
            tag = "append" if append else self.base.written.get(split, 0)
            self._rendezvous = Rendezvous(
                root / WORK / f"{split}.{tag}.{ranks[1]}-ranks", *ranks, recurs=append
            )

    def commit(self, fragment: Fragment | None, class_count: int | None) -> None:
        """`fragment` is None if no sample was written."""
        try:
            parts = [self._own_part(fragment, class_count)]
            if self._rendezvous and not (parts := self._parts_of_all_ranks(self._rendezvous, parts[0])):
                return
            change = self._change_of(parts)
        except StorageError:
            self.raise_if_lost()
            raise
        if change.splits[self._split].new:
            self._commit(change, parts)
        elif self._append:
            self._remove_folders(parts)
        else:
            raise WdsgenError(f"No sample was written to {self._root / self._split}, so it was not made.")
        if self._rendezvous:
            self._rendezvous.clean_up()
        if self._overwrite:
            (self._root / CONVERSION).remove_tree()

    def abandon(self) -> None:
        """After an error that came before the commit: delete what no other writer can be using."""
        if self._append:
            with suppress(StorageError):
                (self._root / self.folder).remove_tree()

    def raise_if_lost(self) -> None:
        """A rival that wins the split deletes our files, so that may be the true cause of a storage error."""
        change = self._change([])
        try:
            with suppress(StorageError):
                check_conflicts(self._root, self.base, newest_since(self._root, self.base), change)
        except ConflictError as error:
            clean_up_after_rivals(self._root, self.base, change)
            raise error from None

    def _own_part(self, fragment: Fragment | None, class_count: int | None) -> _Part:
        null = write_null(self._root, self.folder, self._null)
        return _Part(self.folder, [fragment] if fragment else [], class_count, self._shared, null)

    def _parts_of_all_ranks(self, rendezvous: Rendezvous, own: _Part) -> list[_Part]:
        """In rank order, for the last rank to close. The others get none."""
        self.raise_if_lost()  # or this rank would wait for others that will never come
        reports = rendezvous.close(own.to_report(self._root))
        return [_Part.from_report(report, self._root) for report in reports or ()]

    def _change_of(self, parts: list[_Part]) -> Change:
        change = self._change([fragment for part in parts for fragment in part.fragments])
        counts = [part.class_count for part in parts if part.class_count is not None]
        change.class_count = max(counts, default=None)
        seen: dict[str, Any] = {}
        for rank, part in enumerate(parts):
            null = {"null": {key: file.checksums for key, file in part.null.items()}} if part.null else {}
            for name, value in (part.shared | null).items():
                if seen.setdefault(name, value) != value:
                    self._remove_folders(parts)
                    raise WdsgenError(
                        f"Rank {rank} differs from the ranks before it in {name}, so nothing was committed "
                        f"to {self._root}. Give all ranks the same."
                    )
            change.agreed = part.shared | ({"null": part.null} if part.null else {}) | change.agreed
        return change

    def _commit(self, change: Change, parts: list[_Part]) -> None:
        try:
            manifest = self._destination.commit(change)
        except WdsgenError as error:
            if not isinstance(error, StorageError):  # after which the version may exist
                self._remove_folders(parts)
            raise
        # The commit has cleared this writer's own folder.
        others = [part for part in parts if part.folder != self.folder]
        reported = {file.path for part in others for file in (part.listed, *part.null.values()) if file}
        remove_files(self._root, reported - {file.path for file in manifest.side_files()})

    def _remove_folders(self, parts: list[_Part]) -> None:
        """An append's folders are its own. That of a whole split is left to the writer that commits it."""
        if not self._append:
            return
        with suppress(StorageError):
            for part in parts:
                (self._root / part.folder).remove_tree()

    def _change(self, fragments: list[Fragment]) -> Change:
        change = Change(
            "append" if self._append else "Writer",
            {self._split: SplitChange(self.folder, is_whole=not self._append, new=fragments)},
            agreed=self._shared | ({} if self._append else {"foreign": False}),
            overwrites=self._overwrite,
        )
        if self._overwrite or not self.base.splits:
            change.replaced["provenance"] = {"command": "Writer"}
        return change

    def _check_place(self) -> None:
        root, base, split = self._root, self.base, self._split
        if not (self._append and base.splits):
            self._destination.require_ours()
        if not self._overwrite:
            if split in base.splits and not self._append:
                with suppress(WdsgenError):  # its writer may have been killed just after the commit
                    publish(root)
                raise WdsgenError(
                    f"{root} already has a {split} split. Name another split, "
                    "or pass append=True to add to it, or overwrite=True to replace the whole set."
                )
            if not base.version and (root / CLAIM).entry():
                raise WdsgenError(
                    f"{root} holds an unfinished conversion. Finish it, or pass overwrite=True."
                )
            if base.null and self._null and not same_null(read_null(root, base), self._null):
                raise WdsgenError(
                    f"{root} already has another null, and its splits share one. Leave null out."
                )
            check_agreed(root, base, self._change([]).agreed)
        if not (self._append and (split in base.splits or base.foreign)):
            self._destination.require_room(split)
