"""Images listed in `captions.csv`, with loss masks, for LoRA fine-tuning."""

from collections.abc import Iterator

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import InputChunk
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import Finder
from wdsgen.sources.pictures import Picture, Pictures
from wdsgen.sources.tables import table_rows
from wdsgen.sources.text import Row, TextFile
from wdsgen.storage.location import Entry

_NAMES = ("captions.csv", "captions.tsv")


class CaptionsCsv(Pictures):
    kind = "captions-csv"
    looks_for = "a captions.csv with the columns image_path and caption"
    optional = (CAPTION, LOSS_MASK)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        if listing.is_folder:
            return any(entry.name.lower() in _NAMES for entry in listing.files)
        return len(listing.ending(".csv", ".tsv")) == len(listing.files) == 1

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        table = self._table(listing)
        finder = Finder(listing)
        file = TextFile(self.root / table.name, self.reading)
        rows = table_rows(file, ("image_path", "caption"), ("mask_path",), self.counts)
        chunks = [self._listed(table.name, row, finder) for row in rows]
        if not chunks:
            raise WdsgenError(f"{file.location} has a header and no rows. List the images in it.")
        pictures = [chunk.data for chunk in chunks if isinstance(chunk.data, Picture)]
        used = {table, *(picture.image for picture in pictures), *(picture.mask for picture in pictures)}
        self.counts["unlisted files ignored"] += sum(entry not in used for entry in listing.files)
        self._say_if_uncaptioned(chunks, f"Fill in the caption column of {table.name}.")
        return self._apart(chunks)

    def _table(self, listing: Listing) -> Entry:
        tables = [entry for entry in listing.ending(".csv", ".tsv") if "/" not in entry.name]
        tables = [entry for entry in tables if entry.name.lower() in _NAMES] or tables
        if len(tables) != 1:
            found = " and ".join(entry.name for entry in tables[:3]) or "no captions.csv"
            raise WdsgenError(f"{self.root} has {found}. Name the one table that lists the images.")
        return tables[0]

    def _listed(self, table: str, row: Row, finder: Finder) -> InputChunk:
        origin = f"{table}, line {row.number}"
        if row.fault:
            return self._unusable(origin, row.fault)
        rest = dict(row.value)
        path, caption, mask_path = rest.pop("image_path"), rest.pop("caption"), rest.pop("mask_path", "")
        if not path:
            return self._unusable(origin, "its image_path is empty")
        if not (image := finder.find(path)):
            return self._unusable(origin, f"there is no image {path!r}")
        mask = finder.find(mask_path) if mask_path else None
        if mask_path and not mask:
            return self._unusable(origin, f"there is no mask {mask_path!r}")
        return self._chunk(Picture(image, caption=caption, mask=mask, meta=rest or None))
