"""Image files: in class folders, with captions beside them, or listed in a metadata file."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from wdsgen.codecs.fields import CAPTION
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.base import InputChunk, SetInfo
from wdsgen.sources.image_metadata import (
    CAPTION_COLUMNS,
    Listed,
    listed_images,
    metadata_files,
    read_labels,
    take_captions,
)
from wdsgen.sources.image_tree import Tree
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import IMAGE_SUFFIXES, plain_path
from wdsgen.sources.pictures import Picture, Pictures
from wdsgen.sources.tables import find_column
from wdsgen.storage.location import Entry

_SIDECARS = (".txt", ".caption")
_OUTSIDE_SPLITS = "it lies outside the train, val and test folders"
_OUTSIDE_CLASSES = (
    "it lies beside the class folders, not in one; --no-labels takes all images without classes"
)


class Folder(Pictures):
    kind = "folder"
    looks_for = "image files: in class folders, with .txt captions, or with a metadata.jsonl or metadata.csv"

    @dataclass(frozen=True)
    class Options:
        extensions: Sequence[str] = option((), "The suffixes to take, such as jpg,png. Default: all images.")
        labels: bool = option(True, "Take classes from the folders' names, or from the metadata's labels.")
        caption_columns: Sequence[str] = option(
            (), "Columns of text or of lists of text, the preferred first. Default: caption, prompt, text."
        )

    _classes: list[str] | None = None

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        return any(entry.name.lower().endswith(IMAGE_SUFFIXES) for entry in listing.files)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        chosen = (
            tuple(f".{name.lstrip('*.').lower()}" for name in _parts(self.options.extensions))
            or IMAGE_SUFFIXES
        )
        # The layout is read from all images, so that choosing among them shifts no label.
        images = listing.ending(*IMAGE_SUFFIXES, *chosen)
        tree = Tree(entry.name for entry in images)
        tables = metadata_files(listing)
        rows = list(listed_images(listing, self.reading, self.counts))
        listed = {row.image for row in rows}
        loose = [entry for entry in images if entry not in listed] if rows else images
        covered = tuple(folder and f"{folder}/" for folder in tables)
        self.counts["unlisted images ignored"] += sum(entry.name.startswith(covered) for entry in loose)
        loose = [entry for entry in loose if not entry.name.startswith(covered)]
        sidecars = _sidecars(listing, loose)
        used = {*tables.values(), *sidecars.values()}
        self.counts["other files ignored"] += len(listing.files) - len(images) - len(used)

        chunks = self._from_rows(rows, tree) + self._from_files(loose, sidecars, tree, not tables)
        if self.options.extensions:
            kept = [p for p in chunks if isinstance(p.data, str) or p.name.lower().endswith(chosen)]
            if not kept:
                raise WdsgenError(f"{self.root} has no {' or '.join(chosen)} files. Check --extensions.")
            self.counts["images with other suffixes ignored"] += len(chunks) - len(kept)
            chunks = kept
        pictures = [chunk.data for chunk in chunks if isinstance(chunk.data, Picture)]
        if any(picture.caption is not None for picture in pictures):
            self.optional = (CAPTION,)
        else:
            self.counts["images without a caption"] += len(pictures)
        if self.optional or len({picture.cls for picture in pictures}) == 1:  # classes can do without
            advice = (
                "Name its column with --caption-columns." if tables else "Put the caption of a.jpg in a.txt."
            )
            self._say_if_uncaptioned(chunks, advice)
        return self._apart(chunks) if rows else iter(chunks)

    def info(self) -> SetInfo:
        return SetInfo(classes=self._classes)

    def _from_files(
        self, images: list[Entry], sidecars: dict[str, Entry], tree: Tree, may_label: bool
    ) -> list[InputChunk]:
        names = tree.classes()
        if sidecars and (len(names) == 1 or tree.has_strays()):  # there, folders only keep things tidy
            names = []
        numbers = {name: i for i, name in enumerate(names)} if may_label and self.options.labels else {}
        if numbers:
            self._classes = self.basis = names
            self.counts["classes that the train split lacks"] += len(tree.untrained())
        chunks = []
        for image in images:
            split, name = tree.place(image.name)
            if tree.has_splits and not split:
                chunks.append(self._unusable(image.name, _OUTSIDE_SPLITS))
            elif numbers and not name and tree.classes_of(split):
                chunks.append(self._unusable(image.name, _OUTSIDE_CLASSES, split))
            else:
                chunks.append(self._chunk(Picture(image, numbers.get(name), sidecars.get(image.name)), split))
        return chunks

    def _from_rows(self, rows: list[Listed], tree: Tree) -> list[InputChunk]:
        columns = _parts(self.options.caption_columns)
        for column in columns:
            if not any(find_column(row.values, column) in row.values for row in rows):
                present = ", ".join(sorted({key for row in rows for key in row.values})) or "none"
                raise WdsgenError(f"The metadata in {self.root} has no column {column!r}. It has {present}.")
        splits = [tree.place(row.image.name if row.image else f"{row.folder}/")[0] for row in rows]
        labels, self._classes = read_labels([row.values if self.options.labels else {} for row in rows])
        self.basis = self._classes
        labelled = {split for split, label in zip(splits, labels, strict=True) if label is not None}

        chunks = []
        for row, split, label in zip(rows, splits, labels, strict=True):
            try:
                if not row.image:
                    raise WdsgenError(row.fault)
                if tree.has_splits and not split:
                    raise WdsgenError(_OUTSIDE_SPLITS)
                if label is None and split in labelled:
                    raise WdsgenError("it has no label, and other rows do; --no-labels leaves classes out")
                if isinstance(label, str):
                    raise WdsgenError(f"its label is {label[:80]!r}, where other rows have whole numbers")
                meta = dict(row.values)
                texts = take_captions(meta, columns or CAPTION_COLUMNS)
            except WdsgenError as error:
                chunks.append(self._unusable(row.origin, str(error), split))
                continue
            meta |= {"captions": texts} if texts and len(texts) > 1 else {}
            caption = None if texts is None else [*texts, ""][0]
            chunks.append(self._chunk(Picture(row.image, label, caption, meta=meta), split))
        return chunks


def _parts(given: str | Sequence[str]) -> list[str]:
    """From "a,b", or a list of such."""
    parts = ",".join([given] if isinstance(given, str) else given or ()).split(",")
    return [part.strip() for part in parts if part.strip()]


def _sidecars(listing: Listing, images: list[Entry]) -> dict[str, Entry]:
    """By the image's name: a.jpg.txt, or else a.txt."""
    if listing.is_folder:
        texts = listing.ending(*_SIDECARS)
    else:  # a pattern such as *.jpg lists no captions
        names = [f"{posixpath.splitext(image.name)[0]}.txt" for image in images]
        threads = 0 if listing.root.is_local else 16
        entries = ordered_map(lambda name: (listing.root / name).entry(), names, threads=threads, ahead=64)
        texts = [entry._replace(name=name) for name, entry in zip(names, entries, strict=True) if entry]
    by_stem = {plain_path(posixpath.splitext(entry.name)[0]): entry for entry in texts}
    found = {}
    for image in images if by_stem else ():
        name = plain_path(image.name)
        if entry := by_stem.get(name) or by_stem.get(posixpath.splitext(name)[0]):
            found[image.name] = entry
    return found
