"""Reading several sets as one: what they must agree on, and the keys, groups and classes that change."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import merge_fields
from wdsgen.codecs.optional import may_be_absent
from wdsgen.format.meaning import Meaning, nulls_agree, require_same_tensors
from wdsgen.format.null import read_null
from wdsgen.plan.hashing import derive
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import SetInfo
from wdsgen.write.records import key_fault

WRITERS_ORIGIN = re.compile(r"sample (?P<prefix>(?:[0-9a-f]+-)?)(?P<number>\d+)(?:, row \d+)?")
"""The origin that a Writer gives a sample. The prefix and the number also make its automatic key."""
_CONVERTED_KEY = re.compile(r"(?:.*-)?[a-z2-7]{16}(?:_\d+)?(?:-set\d+)*")
"""The key that a conversion gives a sample, whatever its file is named."""
ENCODED_WITH = "encoded_with"
"""In the provenance of a set that was made from an encoded one: the options of that `encode`."""


@stable_form("Renaming", "suffixes")
class Renaming(NamedTuple):
    """The keys of one table that cannot stay."""

    suffixes: Mapping[str, str | None]
    """By key: what to add to it, or None to make a new key from the sample's origin."""

    def of(self, keys: np.ndarray) -> "Renaming":
        return Renaming({key: self.suffixes[key] for key in keys.tolist() if key in self.suffixes})

    def key(self, key: str, record_key: str) -> str | None:
        """The new key of the record whose first sample has `key`, or None to make a key from its origin."""
        suffix = self.suffixes.get(key, "")
        return None if suffix is None else record_key + suffix


class SetUnion:
    """Several sets as one. It refuses sets whose tensors or classes would mean different things.

    Args:
        sets: The splits of each set.

    Attributes:
        tables: The splits of all the sets.
        refuses_repeats: Whether a key that two sets have is an error, where the user could have avoided it.
        stacks: Whether to write stacked records, where the split that they go to decides that.
    """

    def __init__(self, sets: Sequence[Sequence[Table]]) -> None:
        self.sets, self.refuses_repeats = sets, False
        self.stacks: bool | None = None
        self.tables = [table for tables in sets for table in tables]
        for first, other in combinations(sets, 2):
            _require_alike(first, other)
        for name in dict.fromkeys(table.name for table in self.tables):
            _require_same_fields([table for table in self.tables if table.name == name])
        self._classes = _joined_classes(sets)
        self._labels = [self._label_numbers(table) for table in self.tables]
        self._taken_groups = list(self._groups_in_earlier_sets())

    def info(self) -> SetInfo:
        manifests = [tables[0].manifest for tables in self.sets]

        def recorded(name: str) -> Any:
            return next((value for one in manifests if (value := getattr(one, name)) is not None), None)

        nulls = [read_null(tables[0].root, tables[0].manifest) for tables in self.sets]
        info = SetInfo(
            self._classes or None,
            next(filter(None, nulls), {}),
            recorded("latent_scale"),
            recorded("latent_shift"),
        )
        for table in reversed(self.tables):
            info.models |= table.manifest.models
            info.producers |= table.manifest.producers
            provenance = table.manifest.provenance
            if options := provenance.get(
                "options" if provenance.get("command") == "encode" else ENCODED_WITH
            ):
                info.provenance[ENCODED_WITH] = options
            info.added[table.name] = table.split.added | info.added.get(table.name, {})
            info.added_fields |= {
                field.key: field for field in table.split.fields if field.key in table.split.added
            }
        return info

    def label(self, table: int, label: int) -> int:
        """The number that a class of this table has in the union, where classes are matched by name."""
        numbers = self._labels[table]
        return numbers[label] if 0 <= label < len(numbers) else label

    def group(self, table: int, group: int) -> int:
        """The id of a group in the union. It changes if an earlier set has the same id."""
        return derive("group", table, group) >> 1 if group in self._taken_groups[table] else group

    def stays_stacked(self, split: str) -> bool:
        """Whether records stay stacked. They cannot if a row has added fields, or if its key would change."""
        if self.stacks is not None:
            return self.stacks
        tables = [table for table in self.tables if table.name == split]
        return all(not _later_keys(table) and can_stay_stacked(table) for table in tables)

    def renamings(self, counts: Counter[str]) -> Iterator[Renaming]:
        """The renaming of each of `tables`, in order."""
        taken: dict[str, dict[str, Table]] = {}
        for number, tables in enumerate(self.sets, 1):
            for table in tables:
                if len(self.sets) == 1 and not table.manifest.foreign:
                    yield Renaming({})
                    continue
                keys = Counter(table.selected(table.catalog.column("key")).tolist())
                # Another tool's keys may have spaces, or be the same in every tar.
                unfit = []
                if table.manifest.foreign:
                    unfit = [key for key in keys if keys[key] > 1 or key_fault(key) or len(key) > 64]
                owners = taken.setdefault(table.name, {})
                repeated = [key for key in keys if key in owners]
                if repeated:
                    self._allow_repeats(owners[repeated[0]], table, repeated, number)
                    counts["keys changed, as an earlier set has them"] += len(repeated)
                owners.update((key, table) for key in keys if key not in owners)
                yield Renaming(dict.fromkeys(unfit) | dict.fromkeys(repeated, f"-set{number}"))

    def _allow_repeats(self, earlier: Table, table: Table, repeated: list[str], number: int) -> None:
        """Warn of keys that wdsgen made, which clash by chance. Refuse keys that the user chose."""
        example, is_mistake = repeated[0], False
        if self.refuses_repeats:
            chosen = _users_key(table, repeated)
            example = chosen or example
            is_mistake = bool(chosen) or _is_same_sample(earlier, table, example)
        if is_mistake:
            raise WdsgenError(
                f"{earlier} and {table} both have the key {example!r} ({len(repeated):,} such keys in all). "
                "A key names one sample: take the repeats out of one set with `wdsgen remove`."
            )
        warn(
            f"{len(repeated):,} keys of {table}, such as {example!r}, are in an earlier set too. "
            f"They get the suffix -set{number}."
        )

    def _label_numbers(self, table: Table) -> list[int]:
        """The new number of each class of the table. Empty if the numbers stay."""
        names = table.manifest.classes or []
        if names == self._classes:
            return []
        numbers = {name: number for number, name in enumerate(self._classes)}
        return [numbers[name] for name in names]

    def _groups_in_earlier_sets(self) -> Iterator[set[int]]:
        seen: set[int] = set()
        for tables in self.sets:
            columns = [table.index.column("group") if len(self.sets) > 1 else None for table in tables]
            own = [set() if column is None else set(np.unique(column).tolist()) for column in columns]
            yield from (groups & seen for groups in own)
            seen = seen.union(*own)


def _row_of(table: Table, key: str) -> np.ndarray:
    return table.rows_of(np.flatnonzero(table.selected(table.catalog.column("key")) == key)[:1])


def _users_key(table: Table, keys: Sequence[str]) -> str | None:
    """The first of these keys that the user gave to a Writer as `__key__`, if there is any."""
    wanted = set(keys)
    columns = (table.selected(table.catalog.column(name)) for name in ("key", "origin"))
    for key, origin in zip(*columns, strict=True):
        if key not in wanted or _CONVERTED_KEY.fullmatch(key):
            continue
        written = WRITERS_ORIGIN.fullmatch(origin)
        if written and not key.startswith(f"{written['prefix']}{written['number']:0>9}"):
            return key
    return None


def _joined_classes(sets: Sequence[Sequence[Table]]) -> list[str]:
    """The class names of all the sets. A set is refused if it would get another set's name for a class."""
    named = [names for tables in sets if (names := tables[0].manifest.classes)]
    if not named:
        return []
    # One list may have a name twice, as ImageNet has "crane", and those classes must stay apart.
    are_alike = all(names == named[0] for names in named)
    classes = named[0] if are_alike else list(dict.fromkeys(name for names in named for name in names))
    for tables in sets:
        root, manifest = tables[0].root, tables[0].manifest
        own = manifest.classes or []
        if own == classes:
            continue
        has_labels = any("cls" in table.schema.fields for table in tables)
        if has_labels and len(own) < min(manifest.class_count or 0, len(classes)):
            raise WdsgenError(
                f"{root} has no name for its class {len(own)}, which would become another set's "
                f"{classes[len(own)]!r}. Write it with Writer(classes=[...]), with a name for every class."
            )
        if repeated := [name for name, count in Counter(own).items() if count > 1]:
            raise WdsgenError(
                f"{root} has two classes named {repeated[0]!r}, and sets with different classes are joined "
                "by name. Give the two classes different names, or give every set the same list of classes."
            )
    return classes


def _is_same_sample(a: Table, b: Table, key: str) -> bool:
    checksums = [table.reader.locate(_row_of(table, key)).reads[-1].ranges["checksum"][0] for table in (a, b)]
    return bool(checksums[0] == checksums[1])


def _require_alike(a: Sequence[Table], b: Sequence[Table]) -> None:
    """`a` and `b` are the splits of two sets."""
    first, other = (
        Meaning.of(one[0].root, one[0].manifest, {key for table in one for key in table.schema.fields})
        for one in (a, b)
    )
    require_same_tensors(first, other, "one set")
    nulls = [read_null(one[0].root, one[0].manifest) for one in (a, b)]
    if all(nulls) and not nulls_agree(*nulls):
        raise WdsgenError(
            f"{first.name} and {other.name} cannot be one set: their nulls differ. "
            "Encode both with the same models."
        )


def _require_same_fields(tables: Sequence[Table]) -> None:
    first, *others = tables
    added = {key for table in tables for key in table.split.added}
    for other in others:
        fields = {field.key: field for field in (*first.split.fields, *other.split.fields)}
        different = (first.schema.member_names.keys() ^ other.schema.member_names.keys()) - {"rows"}
        lacking = sorted(
            key for key in different if key not in added and not may_be_absent(fields[key], fields)
        )
        try:
            merge_fields([*first.schema.fields.values(), *other.schema.fields.values()])
            if needed := [key for key in lacking if not fields[key].has_stand_in]:
                raise WdsgenError(f"only one of them has {needed[0]}")
        except WdsgenError as error:
            raise WdsgenError(f"{first} and {other} cannot be one split: {error}.") from None


def can_stay_stacked(table: Table) -> bool:
    """Whether the selected rows keep their keys in stacked records, and agree in the shared fields."""
    if not table.schema.is_stacked:
        return False
    shared = _later_keys(table) - {"meta"}
    if table.has_every_row and not shared:
        return True
    rows, is_first = table.selected_rows(), table.index.stacked_rows() == 0
    follows = np.diff(rows, prepend=-2) == 1
    for key in shared:
        checksums = table.reader.checksums(rows, key)
        follows &= checksums == np.roll(checksums, 1)
    return bool((is_first | follows).all())


def _later_keys(table: Table) -> set[str]:
    """The batch keys of the fields that were added or replaced after the samples were written."""
    groups = (group for fragment in table.fragments for group in fragment.groups[1:] if group.locations)
    return {key for group in groups for key in group.layout.keys}
