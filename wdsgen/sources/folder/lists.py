"""Text files that make a table line by line: videos.txt or images.txt, with prompt.txt."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.name_lists import is_name_list, path_on
from wdsgen.inputs.paths import entry_at
from wdsgen.inputs.text import ReadOptions, Row, TextFile
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.pictures.tables import ImageTable, TableRow
from wdsgen.storage import urls
from wdsgen.storage.location import Location

_LIST_NAME = re.compile(r"(|.*[_.-])(video|image|prompt|caption)s?(|[_.-].*)\.txt")
_USUAL_NAMES = ("videos.txt", "images.txt", "prompt.txt", "prompts.txt", "captions.txt")
_MOST_LISTS = 64
"""More text files than this as SRC are captions or shards of prompts."""


class PairedLists(NamedTuple):
    """The names of lists whose lines belong together."""

    files: str
    """The list of the samples' videos or images."""
    prompts: str | None = None
    first_frames: str | None = None
    """A list of images beside a list of videos."""


def are_lists(listing: Listing) -> bool:
    """Whether SRC names only text files, of which some list images or videos."""
    texts = listing.ending(".txt")
    if listing.is_folder or not len(texts) == len(listing.files) <= _MOST_LISTS:
        return False
    return any(is_name_list(listing.root / text.name, ReadOptions()) for text in texts)


def lists_in_folder(listing: Listing, reading: ReadOptions) -> list[PairedLists]:
    """A list without prompts is left unread here, since class folders often come with such a list."""
    sidecars = {text.name for texts in listing.roles.captions.values() for text in texts}
    names = [text.name for text in listing.ending(".txt") if text.name not in sidecars]
    groups = (group for group in _grouped(names).values() if len(group) > 1)
    found = (_paired(listing.root, group, reading) for group in groups)
    return [lists for lists in found if lists and (lists.prompts or lists.first_frames)]


def lists_given(listing: Listing, reading: ReadOptions) -> list[PairedLists]:
    """The lists that SRC names. A list that is given without its prompts gets the lists beside it."""
    root, names = listing.root, list(listing.by_name)
    of_files = [name for name in names if is_name_list(root / name, reading)]
    groups = _grouped(names)
    grouped = {name for group in groups.values() for name in group}
    if len(of_files) < len(names):
        is_told_by_name = len(grouped) == len(names) and all(
            set(group) & set(of_files) for group in groups.values()
        )
        chosen = list(groups.values()) if is_told_by_name else [names]
    else:
        chosen = [_with_neighbours(root, group) for group in groups.values()]
        chosen += [[name] for name in names if name not in grouped]
    return [lists for group in chosen if (lists := _paired(root, group, reading))]


def read_lists(root: Location, lists: PairedLists, reading: ReadOptions, counts: Counter[str]) -> ImageTable:
    """A table with a row for each line. Blank lines count, so that no prompt moves to another file."""
    files = _without_blank_end(list(TextFile(root / lists.files, reading).lines()))
    columns = {
        column: _matching_lines(root, name, lists.files, files, reading)
        for column, name in {"caption": lists.prompts, "image": lists.first_frames}.items()
        if name
    }
    rows = []
    for number, line in enumerate(files):
        origin, path = f"{lists.files}, line {line.number}", path_on(line.text)
        cells = {column: lines[number] for column, lines in columns.items()}
        values = {column: cell.text.strip() for column, cell in cells.items()}
        if "image" in values:
            values["image"] = path_on(values["image"])
        faults = [
            f"its {column} cannot be used: {cell.fault}" for column, cell in cells.items() if cell.fault
        ]
        if fault := line.fault or next(iter(faults), None):
            rows.append(TableRow(origin, fault=fault))
        elif path:
            rows.append(TableRow(origin, path, values))
        elif any(values.values()):
            raise WdsgenError(
                f"{root / origin} is blank, and that line of {lists.prompts or lists.first_frames} is not. "
                "Make the lists agree line by line."
            )
        else:
            counts["blank lines skipped"] += 1
    return ImageTable(lists.files, "", rows, tuple(filter(None, lists[1:])))


def _matching_lines(
    root: Location, name: str, other: str, wanted: list[Row], reading: ReadOptions
) -> list[Row]:
    """The lines of a list that must be as long as the list `other`, which has the lines `wanted`."""
    lines = list(TextFile(root / name, reading).lines())
    filled = len(_without_blank_end(lines))
    if not filled <= len(wanted) <= len(lines):
        raise WdsgenError(
            f"{root / other} has {counted(len(wanted), 'line')}, and {name} has {filled:,}. "
            "Make the lists agree line by line: blank lines count, and a prompt must not have line breaks."
        )
    return lines


def _without_blank_end(lines: list[Row]) -> list[Row]:
    end = len(lines)
    while end and not lines[end - 1].text.strip():
        end -= 1
    return lines[:end]


def _grouped(names: Sequence[str]) -> dict[tuple[str, str, str], list[str]]:
    """Lists whose names differ only in what they list, as val_videos.txt and val_prompts.txt do."""
    groups = defaultdict(list)
    for name in names:
        folder, base = posixpath.split(name)
        if match := _LIST_NAME.fullmatch(base.lower()):
            groups[folder, match[1], match[3]].append(name)
    return groups


def _with_neighbours(root: Location, group: list[str]) -> list[str]:
    [key] = _grouped(group)
    folder = key[0]
    if urls.is_http(root.url):  # a web server need not list its folders
        beside = [name for name in _USUAL_NAMES if entry_at(root, posixpath.join(folder, name))]
    else:
        beside = sorted((root / folder if folder else root).children())
    found = _grouped([posixpath.join(folder, name) for name in beside]).get(key, [])
    return list(dict.fromkeys([*group, *found]))


def _paired(root: Location, names: list[str], reading: ReadOptions) -> PairedLists | None:
    """Tells by their lines what these lists hold. None if none of them lists files."""
    by_content = defaultdict(list)
    for name in names:
        by_content[_content_of(root / name, reading)].append(name)
    if by_content.keys() == {"prompts"}:
        return None
    for content, found in by_content.items():
        if len(found) > 1:
            raise WdsgenError(
                f"{root} has both {found[0]} and {found[1]} as lists of {content}. "
                "Give one list of files and its list of prompts as SRC."
            )
    videos, images, prompts = (next(iter(by_content[kind]), None) for kind in ("videos", "images", "prompts"))
    return PairedLists(videos, prompts, images) if videos else PairedLists(str(images), prompts)


def _content_of(location: Location, reading: ReadOptions) -> str:
    if not is_name_list(location, reading):
        return "prompts"
    has_videos = any(is_video_name(path_on(line.text)) for line in TextFile(location, reading).lines())
    return "videos" if has_videos else "images"
