"""What indexing again keeps of the index that is there: its removals, and the values that were added."""

from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from wdsgen.conversion.index_builder import RepeatedKey
from wdsgen.format.blanking import blanked_fragment
from wdsgen.format.catalog import Catalog
from wdsgen.format.change import Change
from wdsgen.format.fragments import Fragment, Shard
from wdsgen.format.manifest import Manifest
from wdsgen.format.removed import IDENTITY, key_hash, read_removed, veiled_key, write_removed
from wdsgen.jobs.receipts import Receipt
from wdsgen.runtime.errors import DamagedError, MissingError, WdsgenError, warn
from wdsgen.storage.location import Entry, Location


class EarlierIndex:
    """The index in `home`, as a call that indexes these `splits` finds it.

    The call extends the index with the new tars, which keeps all that it has. An overwrite builds the index
    anew and keeps the removals. It cannot keep added values that way, so it extends an index that has any.

    Attributes:
        is_replaced: Whether the index is built anew.
    """

    def __init__(self, home: Location, manifest: Manifest, splits: Collection[str], overwrite: bool) -> None:
        self._home, self._manifest = home, manifest
        try:
            fragments = {name: split.fragments(home) for name, split in manifest.splits.items()}
            removed = read_removed(home, manifest)
            self._removed = removed.all_key_hashes()
            self._erased = {(one["split"], one["key"]) for one in removed.erased.to_pylist()}
            self._deleted = [
                (name, key) for name in fragments for key in _deleted_keys(home, fragments[name])
            ]
        except (DamagedError, MissingError) as error:
            if not overwrite:
                raise
            warn(f"The index in {home} is damaged, so its removals and added values are lost: {error}")
            fragments, self._removed, self._deleted, self._erased = {}, set(), [], set()
        self._has_additions = any(_has_additions(one) for own in fragments.values() for one in own)
        self.is_replaced = overwrite and not self._has_additions

        self._tars: dict[str, list[Shard]] = {}
        """By split, the tars that stay indexed."""
        if not self.is_replaced:
            self._tars = {name: _tars_of(own) for name, own in fragments.items()}
        self._named = {tar.name: tar for own in self._tars.values() for tar in own}
        self._required = [name for name in self._tars if overwrite or name in splits]
        """The splits whose tars the call must find again, unchanged."""

    def has_split(self, name: str) -> bool:
        """Whether the split stays, so that new tars are appended to it."""
        return name in self._tars

    def require_listed(self, tars: Mapping[str, Sequence[Entry]]) -> None:
        """Refuse a tar that is gone or has another size. This needs no tar to be read."""
        sizes = {entry.name: entry.size for entries in tars.values() for entry in entries}
        for split in self._required:
            for tar in self._tars[split]:
                if tar.name not in sizes:
                    raise self._refusal(tar.name, "is not among the tars to index")
                if sizes[tar.name] != tar.size:
                    raise self._refusal(tar.name, "has changed")

    def has_tar(self, split: str, name: str, receipt: Receipt) -> bool:
        """Whether the index keeps its rows for a tar that was just scanned. A changed tar is refused."""
        if not self.has_split(split) or name not in self._named:
            return False
        if [listed.shard.checksum for listed in receipt.shards] != [self._named[name].checksum]:
            raise self._refusal(name, "has changed")
        return True

    def repeated_key(self, split: str, new_rows: Iterable[pa.Table]) -> RepeatedKey | None:
        """The first key of these new index rows that the split has already, even in a removed sample."""
        import pyarrow.compute as pc

        if not self.has_split(split):
            return None
        catalog = Catalog(self._home, self._manifest.splits[split].fragments(self._home))
        new = pa.concat_tables(table.select(["key", "origin"]) for table in new_rows)
        places = pc.index_in(catalog.arrow("key"), new["key"].combine_chunks())
        row = pc.index(places.is_valid(), True).as_py()
        if row < 0:
            return None
        origin = new["origin"][places[row].as_py()].as_py()
        return RepeatedKey(catalog.cell("key", row), catalog.cell("origin", row), origin)

    def keep_removals(self, change: Change) -> int:
        """Delete the removed samples from the change's new fragments, and return how many they had."""
        unlisted = [sample for sample in self._deleted if key_hash(*sample) not in self._removed]
        removed = self._removed.union(key_hash(*sample) for sample in unlisted)
        if not removed and not self._erased:
            return 0
        # The lists outlast an overwrite, so a sample stays out even if its tar is away for a while.
        lists = list(self._manifest.removed) if self._removed else []
        if unlisted:
            named = [
                {"split": split, "key": key, "origin": "", "content": 0, "subject": 0}
                for split, key in unlisted
            ]
            lists.append(write_removed(self._home, change.folders[0], pa.Table.from_pylist(named, IDENTITY)))
        change.replaced["removed"] = lists
        change.replaced["erased"] = self._manifest.erased if self._erased else []

        count = 0
        for name, split in change.splits.items():
            kept = []
            for fragment in split.new:
                keys = Catalog(self._home, [fragment]).column("key")
                is_erased = np.array(
                    [bool(self._erased) and (name, veiled_key(key)) in self._erased for key in keys]
                )
                if is_erased.any():
                    erased, number = np.flatnonzero(is_erased), self._manifest.erasures
                    fragment = blanked_fragment(self._home, split.folder, fragment, erased, number)
                rows = np.flatnonzero(is_erased | [key_hash(name, key) in removed for key in keys])
                count += len(rows)
                if not len(rows):
                    kept.append(fragment)
                elif rest := fragment.without(rows, self._home, split.folder):
                    kept.append(rest)
            split.new = kept
        return count

    def _refusal(self, tar: str, fault: str) -> WdsgenError:
        problem = f"The index in {self._home} has {tar}, which {fault}."
        if self._has_additions:
            return WdsgenError(
                f"{problem} A new index would lose the values and samples that were added to this one. Put "
                "the tar back, or index into another folder with --index-url. `wdsgen ls` writes the scores "
                "and captions to a table, which `wdsgen add` takes."
            )
        return WdsgenError(
            f"{problem} Pass --overwrite to replace the whole index, or --split to add another split."
        )


def _has_additions(fragment: Fragment) -> bool:
    """Whether the fragment has values or samples that are not in the other tool's tars."""
    return len(fragment.groups) > 1 or any(shard.is_hidden for shard in fragment.shards)


def _tars_of(fragments: Sequence[Fragment]) -> list[Shard]:
    """The other tool's tars, without those that wdsgen has added."""
    return [shard for fragment in fragments for shard in fragment.groups[0].shards if not shard.is_hidden]


def _deleted_keys(home: Location, fragments: Sequence[Fragment]) -> list[str]:
    if not any(fragment.deleted for fragment in fragments):
        return []
    catalog = Catalog(home, fragments)
    starts = zip(fragments, catalog.starts.tolist(), strict=False)
    erased = np.concatenate([one.erased_rows(home)[:, 0].astype(np.int64) + start for one, start in starts])
    return catalog.arrow("key").take(np.setdiff1d(catalog.deleted_rows(), erased)).to_pylist()
