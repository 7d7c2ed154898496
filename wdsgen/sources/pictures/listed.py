"""Making samples of the rows of tables that list image files."""

import posixpath
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from wdsgen.inputs.labels import read_labels
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name, media_word
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.sidecars import Sidecars, best_caption
from wdsgen.inputs.splits import split_in, splits_of
from wdsgen.inputs.tables import columns
from wdsgen.inputs.tables.columns import find_column
from wdsgen.inputs.tables.spans import bounds_of, span_columns
from wdsgen.inputs.vocabulary import MASK_COLUMN, SPLIT_COLUMN
from wdsgen.runtime.errors import StorageError, WdsgenError, errors_about
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.further.fields import requests_of
from wdsgen.sources.pictures.base import Picture, PictureChunk, Pictures, spans_together
from wdsgen.sources.pictures.tables import ImageTable, TableRow, columns_of, names_an_image, take_captions
from wdsgen.sources.pictures.tree import Tree
from wdsgen.sources.summary import examples, note_columns, note_spans, note_splits
from wdsgen.storage.location import Entry

OUTSIDE_SPLITS = "it lies outside the train, val and test folders; --no-splits takes all files as train"
_NO_SPLITS = "Pass --no-splits to take all as train."
_FEW_CLASSES = 10


class Listed(NamedTuple):
    """A row, with the files that it names. Without an image, the row has a fault."""

    table: ImageTable
    row: TableRow
    image: Entry | None = None
    mask: Entry | None = None


class ListedPictures(Pictures):
    """The base of the sources whose images may be listed in tables."""

    _classes: list[str] | None = None

    def _find_listed(self, finder: Finder, tables: list[ImageTable]) -> list[Listed]:
        return [_found(table, row, finder) for table in tables for row in table.rows]

    def _caption_files(self, listing: Listing, files: Sequence[Entry]) -> dict[str, list[Entry]]:
        """The caption files of these images and videos, by name, the preferred first."""
        if listing.is_folder:
            return listing.roles.captions
        # A table or a pattern such as *.jpg lists no caption files, so they are looked for.
        names = list(dict.fromkeys(file.name for file in files))
        threads = 0 if self.root.is_local else 16
        found = ordered_map(Sidecars(self.root).of, names, threads=threads, ahead=64)
        return {
            name: texts for name, texts in zip(names, found, strict=True) if texts
        } | listing.roles.captions

    def _tree(self, images: list[Entry], splits: bool) -> Tree:
        tree = Tree([image.name for image in images], splits=splits)
        what = media_word(image.name for image in images)
        note_splits(self, {f"{name}/": split for name, split in tree.split_folders.items()}, _NO_SPLITS)
        if tree.has_splits and not tree.split_folders:
            note_splits(self, {image.name: tree.place(image.name)[0] for image in images}, _NO_SPLITS)
        if tree.rest_is_train:
            self.note(
                f"{next(iter(tree.split_folders))}/ is held out, and no folder is named train, so the "
                f"{what}s outside the held-out folders are train. If it is a class, pass --no-splits.",
                is_warning=True,
            )
        # Among many classes, a name such as test_tube is only a class.
        if splits and len(tree.classes()) <= _FEW_CLASSES and (names := tree.held_out_names()):
            self.note(
                f"The {what}s in {examples(names)} are trained on. "
                "If they are held-out data, rename the folder to val or test.",
                is_warning=True,
            )
        return tree

    def _image_columns(self, usual: Sequence[str]) -> Sequence[str]:
        """The columns that may hold a table's targets. Columns of further images are not among them."""
        places = [place for request in requests_of(self.options) for place in request.places]
        free = [name for name in usual if find_column(places, name) not in places]
        return [self.options.image_column] if self.options.image_column else free

    def _caption_columns(self, tables: list[ImageTable]) -> Sequence[str]:
        with errors_about(self._called(tables)):
            return columns.caption_columns(columns_of(tables), self.options.caption_columns)

    def _called(self, tables: list[ImageTable]) -> str:
        """What a message calls these tables."""
        return str(self.root / tables[0].name) if len(tables) == 1 else f"The metadata in {self.root}"

    def _from_rows(
        self,
        listed: list[Listed],
        tree: Tree,
        listing: Listing,
        masks: dict[str, Entry],
        *,
        caption_columns: Sequence[str],
        label_columns: Sequence[str],
        splits: bool,
    ) -> list[PictureChunk]:
        """A chunk for each row. An image's caption file and mask stand in where its row has none."""
        if not listed:
            return []
        labels, self._classes = read_labels([one.row.values for one in listed], label_columns)
        self.basis = self._classes
        tables = list({one.table.name: one.table for one in listed}.values())
        for table in tables[:3]:
            if table.image_column:
                what = media_word(row.path for row in table.rows if row.path)
                uses = {"caption": table.columns(caption_columns), "label": table.columns(label_columns)[:1]}
                note_columns(self, table.name, {what: [table.image_column], **uses})
        uncaptioned = [
            image for _, row, image, _ in listed if image and not _has_text(row.values, caption_columns)
        ]
        caption_files = self._caption_files(listing, uncaptioned)
        row_splits = self._splits(listed, tables, tree) if splits else [None] * len(listed)
        has_splits = any(row_splits)
        labelled = {split for split, label in zip(row_splits, labels, strict=True) if label is not None}

        chunks = []
        for (table, row, image, mask), split, label in zip(listed, row_splits, labels, strict=True):
            try:
                if not image:
                    raise WdsgenError(row.fault)
                if has_splits and not split:
                    raise WdsgenError("it is in no split, and other rows are; --no-splits takes all as train")
                if label is None and split in labelled:
                    raise WdsgenError("it has no label, and other rows do; --no-labels leaves classes out")
                if isinstance(label, str):
                    raise WdsgenError(f"its label is {label[:80]!r}, where other rows have whole numbers")
                meta = dict(row.values)
                texts = take_captions(meta, caption_columns)
            except WdsgenError as error:
                chunks.append(self._unusable(row.origin, str(error), split))
                continue
            caption: str | Entry | None
            if texts:
                caption = texts[0]
                if len(texts) > 1:
                    meta["captions"] = texts
            elif image.name in caption_files:
                caption = best_caption(self.root, caption_files[image.name], self.reading)
            else:
                caption = None if texts is None else ""
            mask = mask or masks.get(image.name)
            bounds = bounds_of(row.values) if self.options.spans and is_video_name(image.name) else None
            picture = Picture(image, label, caption, mask, meta, listed_in=table.folder, bounds=bounds)
            chunks.append(self._chunk(picture, split))
        if first := next((one for one, chunk in zip(listed, chunks, strict=True) if chunk.shared), None):
            note_spans(self, span_columns(first.row.values))
        return spans_together(chunks)

    def _splits(self, listed: list[Listed], tables: list[ImageTable], tree: Tree) -> list[str | None]:
        """Each row's split: by a split column, or else its table's name, or else its image's folder."""
        cells = [one.row.values.get(find_column(one.row.values, SPLIT_COLUMN)) for one in listed]
        named = {cell: split_in(cell) for cell in {cell for cell in cells if isinstance(cell, str)}}
        if len(set(named.values()) - {None}) > 1:
            self.note(f"Splits are told by the column {SPLIT_COLUMN}. {_NO_SPLITS}")
            return [named.get(cell) if isinstance(cell, str) else None for cell in cells]
        unknown = {str(cell) for cell in cells if cell not in (None, "")}
        if len(unknown) > 1 and not tree.has_splits:
            self.note(
                f"The column {SPLIT_COLUMN} is not read, as it holds {', '.join(sorted(unknown)[:3])}. "
                "If it marks held-out rows, write train, val or test in it.",
                is_warning=True,
            )
        by_table = splits_of(table.name for table in tables)
        # train.csv and val.csv often divide the images of one folder, and that may be named train.
        if any(by_table.values()) and len({table.folder for table in tables}) < len(tables):
            note_splits(self, by_table, _NO_SPLITS)
            return [by_table[one.table.name] or "train" for one in listed]
        names = (one.image.name if one.image else posixpath.join(one.table.folder, "") for one in listed)
        return [
            tree.place(name)[0] or by_table[one.table.name] for name, one in zip(names, listed, strict=True)
        ]


def _has_text(values: Mapping[str, Any], caption_columns: Sequence[str]) -> bool:
    try:
        return bool(take_captions(dict(values), caption_columns))
    except WdsgenError:
        return False


def _found(table: ImageTable, row: TableRow, finder: Finder) -> Listed:
    if row.fault:
        return Listed(table, row)
    try:
        return Listed(table, row, _image_of(table, row, finder), _mask_of(table, row, finder))
    except StorageError:
        raise
    except WdsgenError as error:
        return Listed(table, row._replace(fault=str(error)))


def _image_of(table: ImageTable, row: TableRow, finder: Finder) -> Entry:
    if image := finder.file(row.path, table.folder):
        return image
    what, cure = media_word([row.path]), ""
    pictures = [key for key, cell in row.values.items() if names_an_image(cell)]
    if "://" in row.path:
        tool = "video2dataset" if what == "video" else "img2dataset"
        cure = f"; URLs are not downloaded, so fetch the {what}s first, with {tool} for example"
    elif what == "video" and pictures:
        cure = (
            f"; to take the pictures in its column {pictures[0]} instead, pass --image-column {pictures[0]}"
        )
    raise WdsgenError(f"there is no {what} {row.path!r}{cure}")


def _mask_of(table: ImageTable, row: TableRow, finder: Finder) -> Entry | None:
    path = row.values.get(find_column(row.values, MASK_COLUMN))
    mask = finder.file(path, table.folder) if path and isinstance(path, str) else None
    if path and not mask:
        raise WdsgenError(f"there is no mask {path!r}")
    return mask
