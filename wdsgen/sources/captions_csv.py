"""Images listed in `captions.csv`, with loss masks, for LoRA fine-tuning."""

from collections.abc import Iterator
from dataclasses import dataclass

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.roles import Role
from wdsgen.inputs.tables.columns import column_name
from wdsgen.inputs.text import ReadOptions, TextFile
from wdsgen.inputs.vocabulary import (
    CSV_SUFFIXES,
    IMAGE_COLUMNS,
    MASK_COLUMN,
)
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.further.attaching import Partners
from wdsgen.sources.further.fields import FurtherImageOptions, requests_of
from wdsgen.sources.options import ColumnOptions, SplitOptions
from wdsgen.sources.pictures.base import PictureChunk, files_used_by, has_picture, pictures_in
from wdsgen.sources.pictures.listed import ListedPictures
from wdsgen.sources.pictures.tables import read_table
from wdsgen.sources.summary import examples, note_outside, note_unread

_NAMES = ("captions.csv", "captions.tsv")


class CaptionsCsv(ListedPictures):
    kind = "captions-csv"
    looks_for = "a captions.csv with the columns image_path and caption"
    optional = (CAPTION, LOSS_MASK)

    @dataclass(frozen=True)
    class Options(FurtherImageOptions, SplitOptions, ColumnOptions):
        pass

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        if any(entry.name.lower() in _NAMES for entry in listing.files):
            return listing.is_folder or len(listing.files) == 1
        if listing.is_folder or not len(listing.ending(*CSV_SUFFIXES)) == len(listing.files) == 1:
            return False
        # Under another name it needs these very columns. Any other table is a folder's metadata.
        head = TextFile(listing.root / listing.files[0].name, ReadOptions()).head
        head = column_name(head).replace("_", "")
        return "imagepath" in head and "caption" in head

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        columns = self._image_columns(("image_path", *IMAGE_COLUMNS))
        table = read_table(self.root, self._table_name(listing), self.reading, self.counts, columns)
        captions = self._caption_columns([table])
        if not self.options.caption_columns:
            captions = captions[:1]
        if not captions and not all(row.fault for row in table.rows):
            raise WdsgenError(
                f"{self.root / table.name} has no caption column; "
                f"it has {examples(table.all_columns(), 10) or 'no other'}. Name it with --caption-columns."
            )
        finder = Finder(listing)
        listed = self._find_listed(finder, [table])
        tree = self._tree(sorted({one.image for one in listed if one.image}), self.options.splits)
        found = self._from_rows(
            listed,
            tree,
            listing,
            {},
            caption_columns=captions,
            label_columns=(),
            splits=self.options.splits,
        )
        partners = Partners(self, listing, finder, requests_of(self.options), [table])
        chunks = list(map(_without_mask_column, partners.attach(found)))
        self._warn_if_uncaptioned(pictures_in(chunks), f"Fill in the caption column of {table.name}.")
        note_outside(self, finder)
        note_unread(
            self,
            listing,
            files_used_by(chunks) | {table.name} | partners.files | partners.first_frames,
            suspect=[Role.IMAGE],
            cures=dict.fromkeys((Role.IMAGE, Role.VIDEO), f"{table.name} does not list them."),
            counted_as=dict.fromkeys(Role, "unlisted files ignored"),
        )
        return self._with_unique_names(chunks)

    def _table_name(self, listing: Listing) -> str:
        names = [entry.name for entry in listing.ending(*CSV_SUFFIXES) if "/" not in entry.name]
        names = [name for name in names if name.lower() in _NAMES] or names
        if len(names) != 1:
            found = " and ".join(names[:3]) or "no captions.csv"
            raise WdsgenError(f"{self.root} has {found}. Name the one table that lists the samples.")
        return names[0]


def _without_mask_column(chunk: PictureChunk) -> PictureChunk:
    """A table of only the three usual columns gives samples with no JSON."""
    if not has_picture(chunk):
        return chunk
    meta = {key: value for key, value in (chunk.data.meta or {}).items() if key != MASK_COLUMN}
    return chunk._replace(data=chunk.data._replace(meta=meta or None))
