"""What may still hold an erased sample: indexed tars, shared films, and other samples of its picture."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from wdsgen.codecs.video.spans import FILM, SPAN
from wdsgen.conversion.hashes import SUBJECT
from wdsgen.conversion.identity import subject_key
from wdsgen.editing.erase.fragments import ErasedFragments
from wdsgen.editing.erase.history import History
from wdsgen.editing.erase.tracing import Trace
from wdsgen.format.catalog import Catalog
from wdsgen.format.films import films_in
from wdsgen.format.indexed_tars import tars_folder
from wdsgen.format.paths import VIDEOS
from wdsgen.runtime.arguments import counted
from wdsgen.storage.location import Location


def films_of(history: History, fragments: ErasedFragments) -> tuple[list[str], list[str]]:
    """The films of the erased rows: those that no other row uses, and those that some other row does."""
    erased, others = set[str](), set[str]()
    for (_, name), states in history.fragments.items():
        last, rows = states[max(states)], fragments.rows.get(name, np.arange(0))
        groups = {id(group): group for one in states.values() for group in one.groups}
        whole, is_erased = (
            replace(last, groups=tuple(dict.fromkeys(groups.values()))),
            np.zeros(last.rows, bool),
        )
        is_erased[rows] = True
        if len(rows):
            erased |= films_in(history.root, [whole], is_erased)
        others |= films_in(history.root, [whole], ~is_erased)
    return sorted(erased - others), sorted(erased & others)


def holder_notes(history: History, holders: Iterable[str], what: str) -> list[str]:
    root, newest, notes = history.root, history.newest, []
    tars = sorted({path for path in holders if not path.startswith(f"{VIDEOS}/")})
    if tars and newest.foreign:
        folder = tars_folder(root, newest.shard_root)
        notes.append(
            f"wdsgen never changes indexed tars, so {what} are still in "
            f"{', '.join(str(folder / name) for name in tars)}. Write those tars again without them, "
            "and then run `wdsgen index --overwrite`."
        )
    for path in sorted({path for path in holders if path.startswith(f"{VIDEOS}/")}):
        if (root / path).entry():
            name = path.rpartition("/")[2]
            notes.append(
                f"The frames of {what} are still in {root / path}, since other samples are spans of that "
                f"video. To delete it, erase those too: `wdsgen remove {root} --erase --where "
                f'\'s["{_film_column(history, name)}"] == "{name}"\'`.'
            )
    return notes


def _film_column(history: History, name: str) -> str:
    """The catalog's column that names this film."""
    for states in history.fragments.values():
        catalog = Catalog(history.root, [states[max(states)]])
        for column in (one for one in catalog.names if one.startswith(FILM)):
            if name in catalog.arrow(column).unique().to_pylist():
                return column
    return FILM + SPAN


def twin_notes(history: History, traces: Sequence[Trace]) -> list[str]:
    """A picture with several captions, or a duplicate, is several samples."""
    newest, twins = history.newest, []
    subjects = np.array([known["subject"] for one in traces for known in one.identities], np.uint64)
    erased = {(split, one.key) for one in traces for split in one.versions}
    for name in newest.splits:
        table = history.table(newest.version, name)
        if subject_key(table.schema.fields) not in (None, "caption", "text"):
            is_twin = np.isin(table.selected(table.marks.numbers(SUBJECT)), subjects[subjects != 0])
            keys = (
                table.catalog.arrow("key").take(table.rows_of(np.flatnonzero(is_twin)))
                if is_twin.any()
                else ()
            )
            twins += [key.as_py() for key in keys if (name, key.as_py()) not in erased]
    if not twins:
        return []
    return [
        f"The same picture is still in {counted(len(twins), 'other sample')} of {history.root}: "
        f"{', '.join(twins[:20])}{', ...' if len(twins) > 20 else ''}. To take it down, erase those too."
    ]


def history_notes(root: Location) -> list[str]:
    """The Hub keeps every file in git's history. That holds the user's other work too, so we leave it."""
    if not (repository := root.repository):
        return []
    return [
        f"The git history of {repository} still holds the erased samples, and anyone who can read the "
        "repository can fetch them. To delete them, call huggingface_hub.super_squash_history on the "
        "repository, which drops all its earlier commits for good. Also delete each other branch, tag and "
        "pull request that has them, such as the viewer's refs/convert/parquet."
    ]
