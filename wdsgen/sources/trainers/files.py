"""Finding the samples of one subset, with their captions and masks."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from wdsgen.format.privacy import with_short_paths
from wdsgen.inputs.listing import Listing, is_litter, require_regular
from wdsgen.inputs.paths import Finder, OutsideSource, entry_at, locate, plain_path
from wdsgen.inputs.roles import Role, Roles, role_by_name
from wdsgen.inputs.text import read_document
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.sources.pictures.base import Partner, Picture, Pictures
from wdsgen.sources.pictures.tables import TableRow, read_table, take_captions
from wdsgen.sources.trainers.masks import looks_like_mask
from wdsgen.sources.trainers.subset import Subset
from wdsgen.storage.folders import SPECIAL
from wdsgen.storage.location import Entry

Found = Picture | TableRow
"""A sample, or a row that says why a sample is unusable."""

_CONTROL_COLUMN = re.compile(r"control_path(?:_(\d+))?")
_LARGEST_BLANK_FILE = 64


class SubsetFiles:
    """Reads the folders and tables that subsets name.

    Attributes:
        doubtful: The images that were taken as samples, though named like masks or control images.
        masks_left_out: The masks that lay among the samples.
        left_out: Other files that are no samples, and that the summary has accounted for.
        tables: The names of the tables that were read.
        unlisted: The files in subsets' folders that the listing lacks, as when SRC is only the TOML.
    """

    def __init__(self, source: Pictures, listing: Listing, finder: Finder) -> None:
        self._source, self._root, self._finder = source, listing.root, finder
        self._by_folder: dict[str, list[Entry]] = defaultdict(list)
        if listing.is_folder:
            for file in listing.files:
                self._by_folder[posixpath.dirname(file.name)].append(file)
        self.doubtful: list[Entry] = []
        self.masks_left_out: list[Entry] = []
        self.left_out: list[Entry] = []
        self.tables: list[str] = []
        self.unlisted: list[Entry] = []

    def files_in(self, folder: str) -> list[Entry]:
        """The files directly in a folder. No trainer looks into subfolders."""
        if folder not in self._by_folder:
            below = self.files_below(folder)
            self.unlisted += below
            self._by_folder[folder] = [file for file in below if posixpath.dirname(file.name) == folder]
            for file in self._by_folder[folder]:
                if file.stamp == SPECIAL and role_by_name(file.name) is not Role.OTHER:
                    require_regular(locate(self._root, file.name))
        return self._by_folder[folder]

    def files_below(self, folder: str) -> list[Entry]:
        files = (file for file in locate(self._root, folder).files() if not is_litter(file.name))
        return [file._replace(name=posixpath.join(folder, file.name)) for file in files]

    def samples(self, subset: Subset) -> list[Found]:
        found = self._in_folder(subset) if subset.table is None else self._in_table(subset, subset.table)
        return list(found)

    def _in_folder(self, subset: Subset) -> Iterator[Picture]:
        files = self.files_in(subset.folder)
        roles, by_name = Roles(files), ByName(files)
        masks = {
            file for file in roles.guessed if roles[file] is Role.MASK and looks_like_mask(self._source, file)
        }
        self.masks_left_out += sorted(masks)
        if not subset.needs_caption:
            self.doubtful += [file for file in roles.guessed if file not in masks]
        lists = self._caption_lists(subset.caption_lists) if subset.caption_lists else None
        for file in files:
            if (
                role_by_name(file.name) not in subset.takes
                or file in masks
                or file.name == subset.default_mask
            ):
                continue
            mask = roles.masks.get(file.name)
            picture = Picture(file, mask=mask if mask and role_by_name(mask.name) is Role.MASK else None)
            if lists is None:
                yield picture._replace(caption=self._caption_file(file, subset, roles, by_name))
            elif captions := lists.get(plain_path(posixpath.basename(file.name))):
                yield picture._replace(caption=captions[0], meta={"captions": captions})
            else:
                yield picture

    def _caption_file(self, file: Entry, subset: Subset, roles: Roles, by_name: "ByName") -> Entry | None:
        """Of the caption files that the subset's settings allow, the first that has any text."""
        if extension := subset.caption_extension:
            stem = file.name.rpartition(".")[0]
            names = [stem + extension, f"{stem}.{extension.lstrip('.')}"]
            # kohya's face detection tool adds four numbers to the name of an image, and not of its caption.
            if cut := re.fullmatch(r"(.+)(_\d+){4}", stem):
                names.append(cut[1] + extension)
            choices = [found for name in names for found in by_name.find(name, for_file=file)]
        else:
            found = roles.captions.get(file.name, [])
            choices = sorted(found, key=lambda text: not text.name.endswith(".caption"))
        choices = list(dict.fromkeys(choices))
        if len(choices) > 1:
            return next(filter(self._has_text, choices), choices[0])
        return choices[0] if choices else None

    def _has_text(self, file: Entry) -> bool:
        if file.size > _LARGEST_BLANK_FILE:
            return True
        return bool(self._source.file_bytes(file).strip(b" \t\r\n\0\x1a\xef\xbb\xbf\xff\xfe"))

    def _caption_lists(self, name: str) -> dict[str, list[str]]:
        location, file = locate(self._root, name), entry_at(self._root, name)
        self.tables.append(name)
        try:
            lists = json.loads(read_document(location, file.size if file else 0, self._source.reading))
        except (ValueError, RecursionError) as error:
            raise WdsgenError(f"{location} is not valid JSON ({cause_of(error)}). Fix the file.") from None
        if not isinstance(lists, dict) or not all(map(_is_list_of_texts, lists.values())):
            raise WdsgenError(
                f"{location} must map each file name to a list of captions, "
                'as in {"a.jpg": ["a dog"]}. Fix the file.'
            )
        return {plain_path(key): captions for key, captions in lists.items()}

    def _in_table(self, subset: Subset, name: str) -> Iterator[Found]:
        location, source = locate(self._root, name), self._source
        table = read_table(location.parent, location.name, source.reading, source.counts, subset.path_columns)
        self.tables.append(name)
        by_stem = {}
        if subset.is_kohya_metadata:  # kohya's metadata may name an image without its suffix
            images = (file for file in self.files_in(subset.folder) if role_by_name(file.name) is Role.IMAGE)
            by_stem = {file.name.rpartition(".")[0]: file for file in images}
        for row in table.rows:
            if row.fault:
                yield row
                continue
            try:
                file = self._listed_file(row.path, subset) or by_stem.get(
                    posixpath.join(subset.folder, row.path)
                )
                if not file:
                    raise WdsgenError(f"there is no {subset.noun} {with_short_paths(row.path)!r}")
                controls = () if subset.is_kohya_metadata else self._listed_controls(row.values, subset)
                caption = _listed_caption(dict(row.values), subset)
            except WdsgenError as error:
                yield row._replace(fault=str(error))
            else:
                yield Picture(file, caption=caption, further=(controls,) if controls else ())

    def _listed_file(self, path: str, subset: Subset) -> Entry | None:
        """A cause may be stored in the set, so it gives only the last part of a path from elsewhere."""
        is_outside = False
        for start in (subset.folder, *subset.other_starts):
            try:
                if file := self._finder.file(path, start):
                    return file
            except OutsideSource:
                is_outside = True
        if is_outside:
            raise WdsgenError(
                f"{with_short_paths(path)[:200]!r} lies outside SRC, and only a config that you name "
                "may take files from elsewhere; if you trust the TOML, give it as SRC"
            )
        return None

    def _listed_controls(self, values: Mapping[str, Any], subset: Subset) -> tuple[Partner, ...]:
        numbers = {key: int(match[1] or 0) for key in values if (match := _CONTROL_COLUMN.fullmatch(key))}
        partners = []
        for key in sorted(numbers, key=numbers.__getitem__):
            if not (path := values[key]):
                continue
            if not isinstance(path, str):
                raise WdsgenError(f"its {key} must be text, not {type(path).__name__}")
            if not (file := self._listed_file(path, subset)):
                raise WdsgenError(f"its {key} is {with_short_paths(path)!r}, and there is no such image")
            partners.append(Partner(file))
        return tuple(partners)

    def with_masks(self, subset: Subset, found: list[Found]) -> list[Found]:
        """The samples, each with the file of the same stem in the subset's mask folder as its mask."""
        if subset.mask_folder is None and subset.default_mask is None:
            return found
        default = entry_at(self._root, subset.default_mask) if subset.default_mask else None
        files = [] if subset.mask_folder is None else self.files_in(subset.mask_folder)
        masks = ByName([file for file in files if role_by_name(file.name) in (Role.IMAGE, Role.MASK)])
        masked: list[Found] = []
        for one in found:
            if isinstance(one, Picture):
                choices = [file for file in masks.with_stem_of(one.image) if file != one.image]
                if mask := choices[0] if choices else default:
                    one = one._replace(mask=mask)
                elif subset.needs_mask:
                    one = TableRow(one.image.name, fault=f"it has no mask in {subset.mask_folder}/")
            masked.append(one)
        return masked


class ByName:
    """Looks up the files of one folder. Letter case counts only where it tells files apart."""

    def __init__(self, files: Sequence[Entry]) -> None:
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for file in files:
            self._by_name[plain_path(file.name).casefold()].append(file)
            self._by_stem[_stem(file).casefold()].append(file)

    def find(self, name: str, for_file: Entry) -> list[Entry]:
        """The files with this name, the exact spelling first. Those of a twin of `for_file` are left out."""
        name = plain_path(name)
        alike = self._by_stem.get(_stem(for_file).casefold(), [])
        twins = {_stem(file) for file in alike if role_by_name(file.name) in (Role.IMAGE, Role.VIDEO)}
        twins.discard(_stem(for_file))
        files = [file for file in self._by_name.get(name.casefold(), []) if _stem(file) not in twins]
        return sorted(files, key=lambda file: plain_path(file.name) != name)

    def with_stem_of(self, other: Entry) -> list[Entry]:
        files = self._by_stem.get(_stem(other).casefold(), [])
        return [file for file in files if _stem(file) == _stem(other)] or files


def _stem(file: Entry) -> str:
    return posixpath.splitext(posixpath.basename(plain_path(file.name)))[0]


def _is_list_of_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(text, str) for text in value)


def _listed_caption(values: dict[str, Any], subset: Subset) -> str | None:
    """A row's caption, with kohya's tags after each line."""
    captions = take_captions(values) or []
    tags = []
    if subset.is_kohya_metadata:
        tags = take_captions(values, ["tags"]) or []
    joiner = ", " if subset.caption_separator == "," else subset.caption_separator
    lines = [joiner.join([line, *tags]) for text in captions for line in text.split("\n")]
    return "\n".join(lines) or joiner.join(tags) or None
