"""The sentences that tell how a source was read: its splits, and the files that were left unread."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from wdsgen.inputs.archives import TarFolder
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import example_name
from wdsgen.inputs.paths import Finder, locate
from wdsgen.inputs.roles import Role, Roles
from wdsgen.inputs.tables.spans import SpanColumns
from wdsgen.sources.base import Source
from wdsgen.storage.location import Entry

_WHERE_CAPTIONS_ARE = "The caption of {0} is read from a.txt, {0}.txt or a.caption."
_CURES = {
    Role.IMAGE: "Pass --from folder to take the image files in their place.",
    Role.CAPTION: _WHERE_CAPTIONS_ARE,
    Role.MASK: "",
    Role.CONTROL: "",
    Role.ANNOTATION: _WHERE_CAPTIONS_ARE,
    Role.TABLE: "To take the samples that a table lists, give it as SRC.",
    Role.TENSORS: "For latents, see --from latent-shards.",
    Role.CACHE: "`wdsgen encode` computes latents and embeddings anew.",
    Role.CONFIG: "To read a config of kohya, musubi-tuner or diffusion-pipe, give it as SRC.",
    Role.ARCHIVE: "Unpack them, or give one as SRC.",
    Role.VIDEO: "Pass --from folder to take the video files in their place.",
    Role.UNREADABLE_IMAGE: "Export them as PNG or JPEG.",
}
_ALWAYS_SUSPECT = (Role.VIDEO, Role.UNREADABLE_IMAGE)
_COUNTED_APART = (Role.MASK, Role.CONTROL, Role.CACHE, *_ALWAYS_SUSPECT)


def examples(names: Iterable[str], most: int = 3) -> str:
    """Such as "a.jpg, b.jpg, c.jpg and 4 more"."""
    listed = list(names)
    return ", ".join(listed[:most]) + (f" and {len(listed) - most:,} more" if len(listed) > most else "")


def note_unread(
    source: Source,
    listing: Listing,
    used: Collection[str],
    *,
    roles: Roles | None = None,
    further: Iterable[Entry] = (),
    suspect: Collection[Role] = (),
    cures: Mapping[Role, str] | None = None,
    counted_as: Mapping[Role, str] | None = None,
) -> None:
    """Count every file whose name is not in `used`, and name those that look like data.

    Args:
        further: Files of the source that the listing lacks.
        suspect: The roles whose unread files are likely a mistake in this source, and draw a warning.
            Videos and unreadable images always do, and so do images that outnumber the used files.
        cures: By role, what to do about them, in place of the usual advice.
        counted_as: By role, their line in `source.counts`, in place of the usual line.
    """
    roles = roles or listing.roles
    unread = defaultdict(list)
    for file in dict.fromkeys([*listing.files, *further]):
        if file.name not in used:
            unread[roles[file]].append(file.name)
    for role in (role for role in Role if role in unread):
        names = unread[role]
        usual = f"{role.called(names)} ignored" if role in _COUNTED_APART else "other files ignored"
        source.counts[(counted_as or {}).get(role, usual)] += len(names)
        if role is Role.OTHER:
            continue
        is_lost = role in _ALWAYS_SUSPECT or (role is Role.IMAGE and len(names) > len(used))
        cure = {**_CURES, **(cures or {})}[role]
        if cure == _WHERE_CAPTIONS_ARE:
            cure = cure.format(example_name(file.name for file in roles.having(Role.IMAGE, Role.VIDEO)))
        sentence = f"{role.called(names).capitalize()} left unread: {examples(names)}. {cure}".rstrip()
        source.note(sentence, is_warning=is_lost or role in suspect)


def note_outside(source: Source, finder: Finder) -> None:
    """Name the folders outside SRC from which its tables have taken files."""
    if finder.outside:
        folders = (str(locate(source.root, folder)) for folder in sorted(finder.outside))
        source.note(f"Files are also read from outside {source.root}: in {examples(folders, 10)}.")


def note_archive(source: Source) -> None:
    """Say so if SRC is a tar that was read as a folder."""
    if source.root.url.startswith(f"{TarFolder.protocol}://"):
        source.note(
            "The tar is read as the folder that was packed into it. For a shard, pass --from webdataset."
        )


def note_splits(source: Source, splits: Mapping[str, str | None], advice: str = "") -> None:
    """Say which split each of these files or folders is, if any of them names one."""
    by_split = defaultdict(list)
    for name, split in splits.items():
        by_split[split or "train"].append(name)
    if any(splits.values()):
        parts = (f"{split} is {examples(names, 2)}" for split, names in by_split.items())
        source.note(f"Splits are told by name: {'; '.join(parts)}. {advice}".rstrip())


def note_columns(source: Source, table: str, columns: Mapping[str, Iterable[str]]) -> None:
    """Say which of a table's columns was taken for what."""
    parts = [
        f"the {what} in {found}"
        for what, names in columns.items()
        if (found := ", ".join(dict.fromkeys(names)))
    ]
    source.note(f"{table} has {'; '.join(parts)}.")


def note_spans(source: Source, columns: SpanColumns | None) -> None:
    if columns:
        source.note(
            f"A row's video is the part that {' and '.join(columns.names)} give, in {columns.unit}. "
            "Pass --no-spans for whole files."
        )
