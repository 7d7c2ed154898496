"""Noticing folders that pair up file by file, as control/ and target/ do, where no option says so."""

import posixpath
import shlex
from collections.abc import Collection, Sequence

from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.roles import Role, Roles
from wdsgen.inputs.splits import split_in, words_of
from wdsgen.inputs.vocabulary import CONTROL_WORDS, IMAGE_FOLDERS, SOURCE_WORDS, TARGET_WORDS
from wdsgen.sources.base import Source
from wdsgen.sources.further.fields import flags_for
from wdsgen.sources.further.folders import folders_named
from wdsgen.storage.location import Entry

_FEW_FOLDERS = 8


def note_paired_folders(source: Source, roles: Roles, without: Collection[str]) -> None:
    """If folders pair up file by file, say which command would store them as pairs."""
    files = [file for file in roles.having(Role.IMAGE, Role.VIDEO, Role.CONTROL) if file.name not in without]
    folders = {posixpath.dirname(file.name) for file in files}
    names = {part for folder in folders for part in folder.split("/") if part}
    # Neither a split nor what wraps everything is one side of a pair.
    everywhere = set.intersection(*(set(folder.split("/")) for folder in folders)) if folders else set()
    names = {name for name in names - everywhere if not split_in(name)}
    if len(names) > _FEW_FOLDERS:  # among many classes, control_room is only a class
        names = {name for name in names if _is_source(name) and len(words_of(name)) == 1}
    if not names:
        return
    captioned = {part for name in roles.captions for part in name.split("/")[:-1]}
    targets = (names & captioned) or {name for name in names if _is_target(name)}
    likely = sorted(filter(_is_source, names - captioned))
    likely = likely or (sorted(names - targets) if targets and len(names) <= _FEW_FOLDERS else [])
    candidates = likely[:_FEW_FOLDERS] or (sorted(names)[:1] if len(names) == 2 else [])
    if not (paired := [f"{name}/" for name in candidates if _pairs_up(name, candidates, files)]):
        return
    src = "SRC" if "::" in source.root.url else shlex.quote(str(source.root))
    source.note(
        f"The pictures in {' and '.join(paired)} have the names of others, and are not stored with them. "
        f"If they are sources or controls, run: wdsgen convert {src} DEST {flags_for(paired)}",
        is_warning=bool(likely),
    )


def _is_source(name: str) -> bool:
    return not (CONTROL_WORDS | SOURCE_WORDS).isdisjoint(words_of(name))


def _is_target(name: str) -> bool:
    return name.lower() in IMAGE_FOLDERS or not TARGET_WORDS.isdisjoint(words_of(name))


def _pairs_up(name: str, candidates: Sequence[str], files: Sequence[Entry]) -> bool:
    folder = folders_named(files, name)
    if not folder:
        return False
    targets = [file.name for file in files if set(candidates).isdisjoint(file.name.split("/")[:-1])]
    if all(is_video_name(file.name) for file in folder.stems):  # a video can only go with a video
        targets = list(filter(is_video_name, targets))
    folder.match(targets)
    return 2 * len(folder.used) > len(folder.stems)
