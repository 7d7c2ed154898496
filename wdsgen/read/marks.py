"""Which of a split's stored values were made from inputs that have changed since."""

from functools import cached_property

import numpy as np
import pyarrow as pa

from wdsgen.format.catalog import HAS, Catalog
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest, producers_of
from wdsgen.format.producers import BY, HAND, MODEL, STALE, UNKNOWN, Producer
from wdsgen.format.versions import read_version
from wdsgen.read.misread_clips import suspect_clips, unchecked_clips
from wdsgen.storage.location import Location


class Marks:
    """Its arrays have a value for every row, deleted ones included."""

    def __init__(
        self, root: Location, manifest: Manifest, split: str, fragments: list[Fragment], catalog: Catalog
    ) -> None:
        self._root, self._manifest, self._split = root, manifest, split
        self._fragments, self._catalog = fragments, catalog
        self._stale: dict[str, np.ndarray | None] = {}

    @cached_property
    def producers(self) -> dict[str, Producer]:
        return producers_of(self._manifest, self._split)

    def maker_of(self, name: str) -> str | None:
        """The key of the producer that makes this field or score."""
        return next((key for key, one in self.producers.items() if name in one.outputs), None)

    def upstream(self, key: str) -> list[str]:
        """The keys of the other producers whose values this one reads."""
        makers = map(self.maker_of, self.producers[key].inputs)
        return list(dict.fromkeys(maker for maker in makers if maker and maker != key))

    def numbers(self, column: str) -> np.ndarray:
        """A column as uint64, with 0 where a row has no value."""
        if column not in self._catalog.names:
            return np.zeros(self._catalog.starts[-1], np.uint64)
        return self._catalog.arrow(column).cast(pa.uint64()).fill_null(0).to_numpy().copy()

    def is_set(self, column: str) -> np.ndarray:
        if column not in self._catalog.names:
            return np.zeros(self._catalog.starts[-1], bool)
        return self._catalog.arrow(column).is_valid().to_numpy()

    def is_by_hand(self, key: str) -> np.ndarray:
        """Whether a person gave the value. A model's output follows its inputs even so."""
        if key in self.producers and self.producers[key].kind == MODEL:
            return np.zeros(self._catalog.starts[-1], bool)
        return np.equal(self.numbers(BY + key), HAND)

    def mark(self, key: str) -> np.ndarray:
        """A producer's `STALE` column."""
        marks = self.numbers(STALE + key)
        if (unmarked := self._unmarked(key)) is not None:
            marks[unmarked & ~self.is_set(STALE + key) if key == "text" else unmarked] = UNKNOWN
        return marks

    @cached_property
    def unchecked_clips(self) -> np.ndarray:
        """The rows whose latents are of a clip that wdsgen 0.2 read, and that no update has looked at."""
        return unchecked_clips(self._manifest, self._catalog)

    def _unmarked(self, key: str) -> np.ndarray | None:
        """The rows whose value is out of date, in a set from a release that could not mark them."""
        if key == "latents":
            return self._suspect_clips
        return self._captions_replaced_unmarked if key == "text" else None

    @cached_property
    def _suspect_clips(self) -> np.ndarray | None:
        if "frames" not in self._manifest.models.get("vae", {}) or not self.unchecked_clips.any():
            return None
        return self.unchecked_clips & suspect_clips(self._manifest, self._catalog)

    def stale(self, key: str, seen: tuple[str, ...] = ()) -> np.ndarray | None:
        """Whether a producer's value is out of date, or made from one that is. None if no row's is."""
        if key in seen:  # so that two functions of each other's values come to an end
            return None
        if key not in self._stale:
            self._stale[key] = self._find_stale(key, (*seen, key))
        return self._stale[key]

    def _find_stale(self, key: str, seen: tuple[str, ...]) -> np.ndarray | None:
        if key not in self.producers:
            return None
        parts = [rows for maker in self.upstream(key) if (rows := self.stale(maker, seen)) is not None]
        if STALE + key in self._catalog.names or self._unmarked(key) is not None:
            parts.append(self.mark(key) != 0)
        if not parts:
            return None
        is_stale = np.logical_or.reduce(parts) & ~self.is_by_hand(key)
        return is_stale if is_stale.any() else None

    @cached_property
    def _captions_replaced_unmarked(self) -> np.ndarray | None:
        """The rows whose caption was replaced after their text was made, in format 2, which has no marks."""
        manifest = self._manifest
        is_encoded = "text_encoder" in manifest.models and "text" not in manifest.producers
        if not is_encoded or "caption" not in manifest.splits[self._split].added:
            return None
        if not self._history_replaces_captions():
            return None
        parts = [self._replaced_in(fragment) for fragment in self._fragments]
        # A compaction has left no sign of which ones they were.
        return np.concatenate(parts) if any(map(np.any, parts)) else np.ones(self._catalog.starts[-1], bool)

    def _history_replaces_captions(self) -> bool:
        for number in range(self._manifest.written[self._split] + 1, self._manifest.version + 1):
            earlier = read_version(self._root, number)
            if earlier.format_version > 2:
                break
            fields = earlier.change.get("fields", ())
            if "caption" in fields and "text" not in fields:
                return True
        return False

    def _replaced_in(self, fragment: Fragment) -> np.ndarray:
        is_replaced = np.zeros(fragment.rows, bool)
        for group in fragment.groups[1:]:
            for key in ("caption", "text"):
                if key in group.layout.keys and not group.rows:
                    alone = Catalog(self._root, [Fragment(fragment.rows, (group,))])
                    has_key = alone.arrow(HAS + key).is_valid().to_numpy() | (key not in group.layout.partial)
                    is_replaced[has_key] = key == "caption"
        return is_replaced
