"""Which stored or removed sample each of the source's samples is."""

from collections import deque
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import identities, name_in
from wdsgen.conversion.model_source import input_column
from wdsgen.conversion.update.worker import Found
from wdsgen.format.removed import Removed, key_hash, veiled
from wdsgen.read.table import Table


class Known(NamedTuple):
    """What a sample is known by. A hash that is not known is 0."""

    key: str
    origin: str
    content: int
    subject: int
    split: str
    row: int | None = None
    """Where the set stores it. None for a sample that was removed, or that is the source's."""
    is_exact: bool = True
    """False if its subject's hash is only that of the stored bytes."""
    vae_input: int = 0
    """In an encoded set of format 2, this is all that is known of its picture."""
    is_erased: bool = False


_SIGNS: list[Callable[[Known], Hashable | None]] = [
    lambda one: one.content and (one.content, one.origin, one.split),
    lambda one: one.content and (one.content, one.origin),
    lambda one: one.content and (one.content, one.subject),
    lambda one: one.subject and (one.subject, one.origin),
    lambda one: one.subject and (one.subject, name_in(one.origin)),
    lambda one: one.subject,
    lambda one: one.vae_input and (one.vae_input, one.origin),
    lambda one: one.vae_input,
    lambda one: name_in(one.origin) and one.origin,
    lambda one: name_in(one.origin),
]
"""What two samples may have in common, from the surest sign down. A false value is no sign."""


def stored_samples(table: Table, rows: np.ndarray) -> list[Known]:
    """In the order of the source, so that samples that cannot be told apart keep their order."""
    if not len(rows):
        return []
    rows = rows[np.argsort(table.catalog.column("position")[rows], kind="stable")]
    columns = identities(table, rows).to_pydict().values()
    is_exact, vae_inputs = table.marks.is_set(SUBJECT)[rows], table.marks.numbers(input_column("vae"))[rows]
    vae_inputs[is_exact] = 0
    return list(map(Known, *columns, rows.tolist(), is_exact.tolist(), vae_inputs.tolist()))


def removed_samples(removed: Removed, tables: Iterable[Table]) -> list[Known]:
    """Those that format 2 listed only by key are known in full for as long as their rows are stored."""
    known = list(map(Known, *removed.samples.to_pydict().values()))
    for table in tables if removed.key_hashes else ():
        deleted = stored_samples(table, table.catalog.deleted_rows())
        listed = {one.key: one for one in deleted if key_hash(table.name, one.key) in removed.key_hashes}
        known += [one._replace(row=None) for one in listed.values()]
    return known


def erased_samples(removed: Removed, records: Sequence[Found], stored: Sequence[Known]) -> list[Known]:
    """The set keeps only hashes of their keys and origins. Those that the source still has are put back."""
    if not len(removed.erased):
        return []
    texts = [origin for record in records for origin in record.origins]
    origins = {veiled(text): text for origin in texts for text in (origin, name_in(origin)) if text}
    keys = [*(key for record in records for key in record.keys), *(one.key for one in stored)]
    stems = {veiled(stem): stem for key in keys for stem in (key, key.rpartition("_")[0])}
    known = []
    for one in map(Known, *removed.erased.to_pydict().values()):
        stem, mark, number = one.key.partition("_")
        origin = next((origins[text] for text in one.origin.split() if text in origins), one.origin)
        known.append(one._replace(key=stems.get(stem, stem) + mark + number, origin=origin, is_erased=True))
    return known


def match(records: Sequence[Found], candidates: Sequence[Known]) -> list[list[Known | None]]:
    """For each row of each record, the candidate that it is. No candidate is taken twice."""
    found = [
        Known(
            key, origin, record.content, subject, record.split, vae_input=(record.inputs or {}).get("vae", 0)
        )
        for record in records
        for key, origin, subject in zip(record.keys, record.origins, record.subjects, strict=True)
    ]
    matches: dict[int, Known] = {}
    left = dict(enumerate(candidates))

    def pair_off(sign: Callable[[Known], Hashable | None], numbers: Iterable[int]) -> None:
        waiting: dict[Hashable, deque[int]] = {}
        for number, candidate in left.items():
            if value := sign(candidate):
                waiting.setdefault(value, deque()).append(number)
        for number in numbers if waiting else ():
            if number not in matches and (queue := waiting.get(sign(found[number]))):
                matches[number] = left.pop(queue.popleft())

    for sign in _SIGNS:
        pair_off(sign, range(len(found)))
    has_own_key = np.repeat([one.has_own_key for one in records], [len(one.keys) for one in records])
    pair_off(lambda one: (one.key, one.split), np.flatnonzero(has_own_key).tolist())
    pair_off(lambda one: one.key, np.flatnonzero(has_own_key).tolist())
    # An earlier format may know a sample by its row alone. That is trusted while no row has moved.
    if all(name_in(one.origin) or one.origin == found[number].origin for number, one in matches.items()):
        left = {number: one for number, one in left.items() if not one.is_exact}
        pair_off(lambda one: one.origin, range(len(found)))
    numbers = iter(range(len(found)))
    return [[matches.get(next(numbers)) for _ in record.keys] for record in records]
