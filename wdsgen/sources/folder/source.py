"""Image and video files: in class folders, with captions beside them, or listed in a table."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.inputs.img2dataset import download_folders
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import example_name, is_video_name, media_word
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.roles import Role, Roles
from wdsgen.inputs.sidecars import Sidecars, best_caption
from wdsgen.inputs.splits import split_in
from wdsgen.inputs.tables.columns import comma_list, named_columns
from wdsgen.inputs.vocabulary import (
    CAPTION_COLUMNS,
    IMAGE_COLUMNS,
    IMAGE_FOLDERS,
    LABEL_COLUMNS,
    OTHER_CAPTION_COLUMNS,
)
from wdsgen.runtime.arguments import check_choice
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.runtime.options import option
from wdsgen.sources.base import SetInfo, Unusable
from wdsgen.sources.folder.hints import note_paired_folders
from wdsgen.sources.folder.lists import are_lists, lists_given, lists_in_folder, read_lists
from wdsgen.sources.folder.metadata import is_table_list, lists_images, metadata_tables
from wdsgen.sources.folder.videos import note_files_taken, why_no_videos, without_unreadable_videos
from wdsgen.sources.further.attaching import Partners
from wdsgen.sources.further.fields import FurtherImageOptions, requests_of
from wdsgen.sources.options import ColumnOptions, LabelOptions, SplitOptions
from wdsgen.sources.pictures.base import Picture, PictureChunk, files_used_by, pictures_in
from wdsgen.sources.pictures.listed import OUTSIDE_SPLITS, Listed, ListedPictures
from wdsgen.sources.pictures.tables import ImageTable, columns_of, read_table
from wdsgen.sources.pictures.tree import Tree
from wdsgen.sources.summary import examples, note_archive, note_outside, note_unread
from wdsgen.storage.location import Entry

_OUTSIDE_CLASSES = "it lies beside the class folders, not in one; --no-labels takes all files without classes"
_UNLISTED = "No table lists them; --no-metadata takes all files, without the tables."
_REPEATS_FOLDER = re.compile(r"(?:^|/)(\d+_[^/]*[^\W\d_][^/]*)/[^/]+$")


class Folder(ListedPictures):
    kind = "folder"
    looks_for = (
        "images or videos: in class folders, with .txt captions, or with a table such as metadata.jsonl"
    )
    _videos_left_out = ""
    """Why the folder's videos are no samples, if they are not."""

    @dataclass(frozen=True)
    class Options(FurtherImageOptions, SplitOptions, LabelOptions, ColumnOptions):
        extensions: Sequence[str] = option(
            (), "The suffixes to take, such as jpg,mp4. Default: all images and videos."
        )
        side_images: str = option(
            "attach", "For masks and control images: attach (masks become loss masks), ignore or samples."
        )
        metadata: bool = option(True, "Read the tables that lie among the images, such as metadata.jsonl.")

        def __post_init__(self) -> None:
            super().__post_init__()
            check_choice("side_images", self.side_images, ("attach", "ignore", "samples"))

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        if is_table_list(listing):
            return lists_images(listing)
        return bool(listing.roles.having(Role.IMAGE, Role.VIDEO)) or are_lists(listing)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        note_archive(self)
        downloads = download_folders(listing)
        if downloads and is_table_list(listing):  # the tables stand for the folders of the same names
            listing = Listing(
                [(self.root / name).url for name in (*listing.by_name, *downloads)], self.root.options
            )
        suffixes = tuple(f".{name.lstrip('*.').lower()}" for name in comma_list(self.options.extensions))
        self._videos_left_out = why_no_videos(listing, suffixes)
        roles = self._roles(listing, suffixes)
        tables = self._tables(listing, roles, ignored={f"{folder}.parquet" for folder in downloads})
        finder = Finder(listing)
        partners = Partners(self, listing, finder, requests_of(self.options), tables)
        roles = self._roles(listing, suffixes, partners.in_folders) if partners.in_folders else roles
        listed = self._wanted_rows(self._find_listed(finder, tables), partners)

        # The layout is read from all images, so that choosing among them shifts no label.
        images = roles.having(Role.IMAGE) if self._videos_left_out else roles.having(Role.IMAGE, Role.VIDEO)
        in_tables = {row.image for row in listed if row.image}
        masks = self._masks(listing, roles, in_tables)
        covered = tuple(table.folder and f"{table.folder}/" for table in tables)
        loose = [image for image in images if image not in in_tables and not image.name.startswith(covered)]
        further = partners.files | partners.first_frames
        loose = [image for image in loose if image.name not in further]
        tree = self._tree([*loose, *sorted(in_tables)], self.options.splits)
        chunks = self._from_rows(
            listed,
            tree,
            listing,
            masks,
            caption_columns=self._caption_columns(tables),
            label_columns=self._label_columns(tables),
            splits=self.options.splits,
        )
        chunks += self._from_files(loose, tree, roles, masks, may_label=not tables and not downloads)
        used = files_used_by(chunks) | {image.name for image in in_tables}
        used.update(name for table in tables for name in (table.name, *table.other_files))

        chunks = partners.attach(self._with_suffixes(chunks, suffixes) if suffixes else chunks)
        pictures = pictures_in(chunks)
        self._note_captions(pictures, tables)
        guessed = [one for one in roles.guessed if one not in in_tables and one.name not in further]
        if partners.has_unused_columns:  # their warning has given the flags for the controls
            guessed = [one for one in guessed if roles[one] is not Role.CONTROL]
        self._note_side_images(pictures, guessed, roles)
        if self.options.side_images == "attach" and not partners.has_unused_columns:
            note_paired_folders(self, roles, without=partners.files)
        note_outside(self, finder)
        has_splits = any(chunk.split for chunk in chunks)
        self._note_unread(listing, roles, used | further, pictures, has_splits)
        return self._with_unique_names(chunks) if tables else iter(chunks)

    def info(self) -> SetInfo:
        return SetInfo(classes=self._classes)

    def _roles(self, listing: Listing, suffixes: tuple[str, ...], without: Collection[str] = ()) -> Roles:
        side_images, videos = self.options.side_images != "samples", not self._videos_left_out
        if listing.is_folder and side_images and videos and not suffixes and not without:
            return listing.roles
        found = self._caption_files(listing, listing.roles.having(Role.IMAGE, Role.VIDEO))
        texts = sorted(
            {text for texts in found.values() for text in texts if text.name not in listing.by_name}
        )
        files = (file for file in listing.files if file.name not in without)
        return Roles([*files, *texts], suffixes, side_images, videos)

    def _masks(self, listing: Listing, roles: Roles, in_tables: set[Entry]) -> dict[str, Entry]:
        """The loss masks that lie beside the samples, by sample. A file that a table lists is no mask."""
        if self.options.side_images != "attach":
            return {}
        masks = dict(roles.masks)
        if not listing.is_folder:
            sidecars = Sidecars(self.root)
            masks |= {file.name: mask for file in in_tables if (mask := sidecars.mask_of(file.name))}
        return {name: mask for name, mask in masks.items() if mask not in in_tables}

    def _tables(self, listing: Listing, roles: Roles, ignored: Collection[str]) -> list[ImageTable]:
        """The tables and lists that decide which files are samples."""
        columns = self._image_columns(IMAGE_COLUMNS)
        counts: dict[str, Counter[str]] = {}

        def read(name: str) -> ImageTable:
            return read_table(self.root, name, self.reading, counts.setdefault(name, Counter()), columns)

        tables, lists = [], []
        if is_table_list(listing):
            tables = [read(entry.name) for entry in listing.files]
            what = media_word(row.path for table in tables for row in table.rows if row.path)
            self.note(
                f"The samples are the {what}s that SRC lists. For its prompts alone, see --from prompts."
            )
        elif are_lists(listing):
            lists = lists_given(listing, self.reading)
        elif self.options.metadata:
            captions = comma_list(self.options.caption_columns) or (*CAPTION_COLUMNS, *OTHER_CAPTION_COLUMNS)
            tables, faults = metadata_tables(listing, roles, read, captions, ignored)
            for fault in faults[:3]:
                self.note(f"A table is left unread: {fault}", is_warning=True)
            covered = tuple(posixpath.join(table.folder, "") for table in tables)
            lists = [
                paired
                for paired in lists_in_folder(listing, self.reading)
                if not paired.files.startswith(covered)
            ]
        for paired in lists:
            tables.append(
                read_lists(self.root, paired, self.reading, counts.setdefault(paired.files, Counter()))
            )
            prompts = (
                f", each with the same line of {paired.prompts} as its caption" if paired.prompts else ""
            )
            self.note(f"The samples are the files that {paired.files} lists{prompts}.")
        for table in tables:
            self.counts.update(counts[table.name])
        return tables

    def _wanted_rows(self, listed: list[Listed], partners: Partners) -> list[Listed]:
        """The rows that are samples: not those of further images, or of videos that cannot be checked."""
        kept = [one for one in listed if not (one.image and one.image.name in partners.in_folders)]
        self.counts["rows that list a further image ignored"] += len(listed) - len(kept)
        return without_unreadable_videos(self, kept)

    def _label_columns(self, tables: list[ImageTable]) -> Sequence[str]:
        if not self.options.labels:
            return ()
        with errors_about(self._called(tables)):
            return (
                named_columns(columns_of(tables), self.options.label_column, "--label-column")
                or LABEL_COLUMNS
            )

    def _from_files(
        self, images: list[Entry], tree: Tree, roles: Roles, masks: dict[str, Entry], may_label: bool
    ) -> list[PictureChunk]:
        names = tree.classes() if may_label and self.options.labels else []
        if roles.captions and (len(names) == 1 or tree.has_strays()):  # there, folders only keep things tidy
            names = []
        videos = [image for image in images if is_video_name(image.name)]
        if videos and all(name.lower() in IMAGE_FOLDERS for name in names):  # images/ beside videos/
            names = []
        numbers = {name: i for i, name in enumerate(names)}
        if images:
            note_files_taken(self, images, videos)
            self._warn_of_repeats(images)
        if numbers:
            self._classes = self.basis = names
            self.counts["classes that the train split lacks"] += len(tree.untrained())
            self.note(f"The folders are classes: {examples(names)}. Pass --no-labels for none.")
        chunks = []
        for image in images:
            split, name = tree.place(image.name)
            if tree.has_splits and not split:
                chunks.append(self._unusable(image.name, OUTSIDE_SPLITS))
            elif numbers and not name and tree.classes_of(split):
                chunks.append(self._unusable(image.name, _OUTSIDE_CLASSES, split))
            else:
                caption = best_caption(self.root, roles.captions.get(image.name, []), self.reading)
                chunks.append(
                    self._chunk(Picture(image, numbers.get(name), caption, masks.get(image.name)), split)
                )
        return chunks

    def _with_suffixes(self, chunks: list[PictureChunk], suffixes: tuple[str, ...]) -> list[PictureChunk]:
        kept = [
            one
            for one in chunks
            if isinstance(one.data, Unusable) or one.data.image.name.lower().endswith(suffixes)
        ]
        if not kept:
            raise WdsgenError(f"{self.root} has no {' or '.join(suffixes)} files. Check --extensions.")
        names = {chunk.name for chunk in kept}
        self.counts.update(
            f"{media_word([chunk.shared or chunk.name])}s with other suffixes ignored"
            for chunk in chunks
            if chunk.name not in names
        )
        return kept

    def _warn_of_repeats(self, images: list[Entry]) -> None:
        one_of_each = {posixpath.dirname(image.name): image.name for image in images}
        paths = [f"{self.root.name}/{name}" for name in one_of_each.values()]
        found = [match[1] for path in paths if (match := _REPEATS_FOLDER.search(path))]
        if 2 * len(found) >= len(paths):
            self.note(
                f"Folders such as {found[0]} are read as plain folders, with no repeats. "
                "If they are kohya's REPEATS_NAME folders, pass --from kohya.",
                is_warning=True,
            )

    def _note_captions(self, pictures: list[Picture], tables: list[ImageTable]) -> None:
        names = [picture.image.name for picture in pictures]
        if any(picture.caption is not None for picture in pictures):
            self.optional = (CAPTION,)
        else:
            self.counts.update(f"{media_word([name])}s without a caption" for name in names)
        if files := [picture.caption.name for picture in pictures if isinstance(picture.caption, Entry)]:
            self.note(f"Captions are read from {examples(files, 1)}.")
        folders = {posixpath.dirname(picture.image.name) for picture in pictures}
        captioned = {posixpath.dirname(one.image.name) for one in pictures if one.caption is not None}
        if captioned and (bare := sorted(folders - captioned)):
            what = media_word(name for name in names if posixpath.dirname(name) not in captioned)
            self.note(
                f"No {what} in {examples(f'{folder or self.root.name}/' for folder in bare)} has a caption, "
                "though others do. If those are previews or other leftovers, move them out of SRC.",
                is_warning=True,
            )
        if self.optional or len({picture.cls for picture in pictures}) == 1:  # classes can do without
            advice = f"Put the caption of {example_name(names)} in a.txt."
            if tables and not tables[0].image_column:
                advice = f"Give a list of prompts as SRC too, with a line for each line of {tables[0].name}."
            elif tables:
                columns = examples(tables[0].all_columns(), 10)
                advice = (
                    f"Name its column with --caption-columns; {tables[0].name} has {columns or 'no other'}."
                )
            self._warn_if_uncaptioned(pictures, advice)

    def _note_side_images(self, pictures: list[Picture], guessed: list[Entry], roles: Roles) -> None:
        if masks := [picture.mask.name for picture in pictures if picture.mask]:
            self.optional = (*self.optional, LOSS_MASK)
            self.note(f"Loss masks are read from {examples(masks, 1)}. See --side-images.")
        if guessed and self.options.side_images == "attach":
            kinds = " and ".join(dict.fromkeys(roles[file].called([file.name]) for file in guessed))
            self.note(
                f"By their names, these are {kinds} and no samples: {examples(one.name for one in guessed)}. "
                "Pass --side-images samples to train on them, or ignore to leave them all out.",
                is_warning=True,
            )

    def _note_unread(
        self, listing: Listing, roles: Roles, used: set[str], pictures: list[Picture], has_splits: bool
    ) -> None:
        suspect = [Role.IMAGE, Role.CONFIG]
        suspect += [role for role in (Role.TENSORS, Role.ARCHIVE) if len(roles.having(role)) > len(pictures)]
        if any(picture.caption is None for picture in pictures):
            suspect += [Role.CAPTION, Role.ANNOTATION, Role.TABLE]
        note_unread(
            self,
            listing,
            used,
            roles=roles,
            suspect=suspect,
            cures={Role.IMAGE: _UNLISTED, Role.VIDEO: self._videos_left_out or _UNLISTED},
            counted_as={Role.IMAGE: "unlisted images ignored"},
        )
        unread = (file.name for file in roles.having(Role.CAPTION, Role.TABLE) if file.name not in used)
        lists = [name for name in unread if split_in(posixpath.basename(name)) in ("val", "test")]
        if lists and self.options.splits and not has_splits:
            self.note(
                f"All samples are train, though {examples(lists)} may list some as held out. "
                "Move those to a val or test folder, or give the tables of all splits as SRC.",
                is_warning=True,
            )
