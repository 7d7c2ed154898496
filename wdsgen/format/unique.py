"""Making sure that a commit repeats no key, and splits no prompt group."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from wdsgen.format.catalog import Catalog
from wdsgen.format.change import Change
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location


class UniqueCheck:
    """Each fragment was checked by its own writer. This compares the new ones with each other and the rest.

    It remembers what it has compared, so a commit that tries again reads only what has come since.
    """

    def __init__(self, root: Location, change: Change) -> None:
        self._root = root
        self._new = {name: one.new for step in change.steps for name, one in step.splits.items() if one.new}
        self._seen = {fragment.id for new in self._new.values() for fragment in new}
        self._seen_lists: set[str] = set()

    def check(self, manifest: Manifest) -> None:
        for name, new in self._new.items():
            lists = {one.file.name: one for one in manifest.splits[name].lists if one.file}
            fragments = [
                item for file in lists.keys() - self._seen_lists for item in lists[file].read(self._root)
            ]
            if len({fragment.id for fragment in fragments}) < len(fragments):
                raise WdsgenError(f"These samples are in {self._root / name} already. The set is as it was.")
            old = [fragment for fragment in fragments if fragment.id not in self._seen]
            self._check_keys(
                name, new, [one for one in old if any(_may_overlap(one, other) for other in new)]
            )
            self._check_groups(name, new, old)
            self._seen.update(fragment.id for fragment in old)
            self._seen_lists.update(lists)

    def _check_keys(self, split: str, new: Sequence[Fragment], old: Sequence[Fragment]) -> None:
        if len(new) == 1 and not old:
            return
        import pyarrow.compute as pc

        keys = self._live(new, "key")
        counts = pc.value_counts(keys)
        repeated = counts.field("values").filter(pc.greater(counts.field("counts"), 1))
        if old and not len(repeated):
            others = self._live(old, "key")
            repeated = others.filter(pc.is_in(others, keys.combine_chunks()))
        if len(repeated):
            more = f", and so would {len(repeated) - 1:,} more" if len(repeated) > 1 else ""
            raise WdsgenError(
                f"The key {repeated[0].as_py()!r} would be in {self._root / split} twice{more}. "
                "Give each sample a key of its own, or remove the old one first. The set is as it was."
            )

    def _check_groups(self, split: str, new: Sequence[Fragment], old: Sequence[Fragment]) -> None:
        if "group" not in new[0].groups[0].layout.keys or (len(new) == 1 and not old):
            return
        parts = [*([one] for one in new), *([old] if old else [])]
        distinct = np.concatenate([np.unique(self._live(part, "group").to_numpy()) for part in parts])
        groups, counts = np.unique(distinct, return_counts=True)
        if (counts > 1).any():
            raise WdsgenError(
                f"The group {groups[counts > 1][0]} would lie in two places in {self._root / split}, and a "
                "group's samples must be written together. Give each group an id of its own, such as its "
                "prompt. The set is as it was."
            )

    def _live(self, fragments: Sequence[Fragment], name: str) -> pa.ChunkedArray:
        catalog = Catalog(self._root, fragments)
        column = catalog.arrow(name)
        return (
            column.take(catalog.live_rows()) if any(one.samples < one.rows for one in fragments) else column
        )


def _may_overlap(a: Fragment, b: Fragment) -> bool:
    if a.key_range is None or b.key_range is None:
        return True
    return a.key_range[0] <= b.key_range[1] and b.key_range[0] <= a.key_range[1]
