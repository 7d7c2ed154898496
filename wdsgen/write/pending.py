"""The commit that a `Writer` ends in: a new split, an append, or one rank's part of either."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from wdsgen.format.change import Change, SplitChange, check_agreed, check_conflicts, whole_split_folder
from wdsgen.format.commit import clean_up_after_rivals
from wdsgen.format.fragments import Fragment, FragmentList
from wdsgen.format.null import Null, read_null, same_null, write_null
from wdsgen.format.paths import WORK, private_folder
from wdsgen.format.versions import newest_since
from wdsgen.runtime.errors import ConflictError, StorageError, WdsgenError
from wdsgen.storage.location import Location
from wdsgen.write.destination import CLAIM, CONVERSION, Destination
from wdsgen.write.rendezvous import Rendezvous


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
            self._rendezvous = Rendezvous(root / WORK / f"{split}.{tag}.{ranks[1]}-ranks", *ranks)

    def commit(self, fragment: Fragment | None, class_count: int | None) -> None:
        """`fragment` is None if no sample was written."""
        fragments, counts = [fragment] if fragment else [], [class_count]
        if self._rendezvous:
            listed = FragmentList.write(fragments, self._root, self.folder).to_json() if fragment else None
            reports = self._rendezvous.close(
                {"list": listed, "class_count": class_count, "shared": self._shared}
            )
            if reports is None:
                return
            lists = [FragmentList.from_json(report["list"]) for report in reports if report["list"]]
            fragments = [item for one in lists for item in one.read(self._root)]
            counts = [report["class_count"] for report in reports]
            self._take_shared(reports)
        if fragments:
            change = self._change(fragments)
            change.class_count = max((count for count in counts if count is not None), default=None)
            change.agreed |= {"null": write_null(self._root, self.folder, self._null)} if self._null else {}
            self._destination.commit(change)
        elif not self._append:
            raise WdsgenError(f"No sample was written to {self._root / self._split}, so it was not made.")
        if self._rendezvous:
            self._rendezvous.clean_up(may_recur=self._append)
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

    def _take_shared(self, reports: list[dict[str, Any]]) -> None:
        for rank, report in enumerate(reports):
            for name, value in report["shared"].items():
                if self._shared.setdefault(name, value) != value:
                    raise WdsgenError(
                        f"Rank {rank} gave other {name} than the rest. Give all ranks the same."
                    )

    def _check_place(self) -> None:
        root, base, split = self._root, self.base, self._split
        if not (self._append and base.splits):
            self._destination.require_ours()
        if not self._overwrite:
            if split in base.splits and not self._append:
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
