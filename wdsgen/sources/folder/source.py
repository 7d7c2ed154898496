"""Image and video files: in class folders, with captions beside them, or listed in a table."""

import posixpath
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.paths import Finder, entry_at
from wdsgen.inputs.roles import Role, Roles
from wdsgen.inputs.splits import split_in
from wdsgen.inputs.tables.columns import comma_list, named_columns
from wdsgen.inputs.vocabulary import (
    CAPTION_COLUMNS,
    CAPTION_SUFFIXES,
    IMAGE_COLUMNS,
    IMAGE_FOLDERS,
    LABEL_COLUMNS,
    OTHER_CAPTION_COLUMNS,
)
from wdsgen.runtime.arguments import check_choice
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.runtime.options import option
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.base import SetInfo, Unusable
from wdsgen.sources.folder.hints import note_paired_folders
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

_OUTSIDE_CLASSES = (
    "it lies beside the class folders, not in one; --no-labels takes all images without classes"
)
_UNLISTED = "No table lists them; --no-metadata takes all images, without the tables."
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
        return bool(listing.roles.having(Role.IMAGE, Role.VIDEO))

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        note_archive(self)
        suffixes = tuple(f".{name.lstrip('*.').lower()}" for name in comma_list(self.options.extensions))
        self._videos_left_out = why_no_videos(listing, suffixes)
        roles = self._roles(listing, suffixes)
        tables = self._tables(listing, roles)
        finder = Finder(listing)
        partners = Partners(self, listing, finder, requests_of(self.options), tables)
        roles = self._roles(listing, suffixes, partners.in_folders) if partners.in_folders else roles
        masks = roles.masks if self.options.side_images == "attach" else {}
        listed = self._wanted_rows(self._find_listed(finder, tables), partners)

        # The layout is read from all images, so that choosing among them shifts no label.
        images = roles.having(Role.IMAGE, *[Role.VIDEO] * (not self._videos_left_out))
        in_tables = {row.image for row in listed if row.image}
        covered = tuple(table.folder and f"{table.folder}/" for table in tables)
        loose = [image for image in images if image not in in_tables and not image.name.startswith(covered)]
        loose = [image for image in loose if image.name not in partners.files]
        tree = self._tree([*loose, *sorted(in_tables)], self.options.splits)
        chunks = self._from_rows(
            listed,
            tree,
            roles,
            masks,
            caption_columns=self._caption_columns(tables),
            label_columns=self._label_columns(tables),
            splits=self.options.splits,
        )
        chunks += self._from_files(loose, tree, roles, masks, may_label=not tables)
        used = files_used_by(chunks) | {table.name for table in tables} | {one.name for one in in_tables}

        chunks = partners.attach(self._with_suffixes(chunks, suffixes) if suffixes else chunks)
        pictures = pictures_in(chunks)
        self._note_captions(pictures, tables)
        guessed = [one for one in roles.guessed if one not in in_tables and one.name not in partners.files]
        if partners.has_unused_columns:  # their warning has given the flags for the controls
            guessed = [one for one in guessed if roles[one] is not Role.CONTROL]
        self._note_side_images(pictures, guessed, roles)
        if self.options.side_images == "attach" and not partners.has_unused_columns:
            note_paired_folders(self, roles, without=partners.files)
        note_outside(self, finder)
        has_splits = any(chunk.split for chunk in chunks)
        self._note_unread(listing, roles, used | partners.files, pictures, has_splits)
        return self._with_unique_names(chunks) if tables else iter(chunks)

    def info(self) -> SetInfo:
        return SetInfo(classes=self._classes)

    def _roles(self, listing: Listing, suffixes: tuple[str, ...], without: Collection[str] = ()) -> Roles:
        side_images, videos = self.options.side_images != "samples", not self._videos_left_out
        if listing.is_folder and side_images and videos and not suffixes and not without:
            return listing.roles
        # A pattern such as *.jpg lists no captions, so they are looked for.
        images = [] if listing.is_folder else listing.roles.having(Role.IMAGE, Role.VIDEO)
        names = {f"{posixpath.splitext(one.name)[0]}{end}" for one in images for end in CAPTION_SUFFIXES}
        names = (names | {f"{image.name}.txt" for image in images}) - listing.by_name.keys()
        threads = 0 if listing.root.is_local else 16
        texts = ordered_map(lambda name: entry_at(self.root, name), sorted(names), threads=threads, ahead=64)
        files = (file for file in listing.files if file.name not in without)
        return Roles([*files, *filter(None, texts)], suffixes, side_images, videos)

    def _tables(self, listing: Listing, roles: Roles) -> list[ImageTable]:
        columns = self._image_columns(IMAGE_COLUMNS)
        counts: dict[str, Counter[str]] = {}

        def read(name: str) -> ImageTable:
            return read_table(self.root, name, self.reading, counts.setdefault(name, Counter()), columns)

        if is_table_list(listing):
            tables = [read(entry.name) for entry in listing.files]
            self.note("The samples are the images that SRC lists. For its prompts alone, see --from prompts.")
        elif self.options.metadata:
            captions = comma_list(self.options.caption_columns) or (*CAPTION_COLUMNS, *OTHER_CAPTION_COLUMNS)
            tables, faults = metadata_tables(listing, roles, read, captions)
            for fault in faults[:3]:
                self.note(f"A table is left unread: {fault}", is_warning=True)
        else:
            tables = []
        for table in tables:
            self.counts.update(counts[table.name])
        return tables

    def _wanted_rows(self, listed: list[Listed], partners: Partners) -> list[Listed]:
        """Without the rows of further images, and of videos that could not be checked."""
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
                caption = roles.captions.get(image.name, [None])[0]
                chunks.append(
                    self._chunk(Picture(image, numbers.get(name), caption, masks.get(image.name)), split)
                )
        return chunks

    def _with_suffixes(self, chunks: list[PictureChunk], suffixes: tuple[str, ...]) -> list[PictureChunk]:
        kept = [
            one for one in chunks if isinstance(one.data, Unusable) or one.name.lower().endswith(suffixes)
        ]
        if not kept:
            raise WdsgenError(f"{self.root} has no {' or '.join(suffixes)} files. Check --extensions.")
        self.counts["images with other suffixes ignored"] += len(chunks) - len(kept)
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
        if any(picture.caption is not None for picture in pictures):
            self.optional = (CAPTION,)
        else:
            self.counts["images without a caption"] += len(pictures)
        if files := [picture.caption.name for picture in pictures if isinstance(picture.caption, Entry)]:
            self.note(f"Captions are read from {examples(files, 1)}.")
        folders = {posixpath.dirname(picture.image.name) for picture in pictures}
        captioned = {posixpath.dirname(one.image.name) for one in pictures if one.caption is not None}
        if captioned and (bare := sorted(folders - captioned)):
            self.note(
                f"No image in {examples(f'{folder or self.root.name}/' for folder in bare)} has a caption, "
                "though others do. If those are previews or other leftovers, move them out of SRC.",
                is_warning=True,
            )
        if self.optional or len({picture.cls for picture in pictures}) == 1:  # classes can do without
            advice = "Put the caption of a.jpg in a.txt."
            if tables:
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
            kinds = " and ".join(dict.fromkeys(roles[image].value for image in guessed))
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
                f"All images are train, though {examples(lists)} may list some as held out. "
                "Move those to a val or test folder, or give the tables of all splits as SRC.",
                is_warning=True,
            )
