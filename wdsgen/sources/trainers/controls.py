"""Giving each sample the control images that its subset's folder or table has for it."""

from collections.abc import Sequence

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import locate
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import InputChunk
from wdsgen.sources.further.attaching import choose_fields, match_folder, partners_in, with_partners
from wdsgen.sources.further.fields import Request, joined
from wdsgen.sources.further.folders import PartnerFolder, folder_at
from wdsgen.sources.pictures.base import (
    Picture,
    PictureChunk,
    Pictures,
    has_picture,
    made_unusable,
    pictures_in,
)
from wdsgen.sources.trainers.subset import Subset


class Controls:
    """All samples of a set have the same fields, so once one has a control image, every sample needs one.

    Args:
        name: The name of the field.
        places: The folders and tables that give control images.

    Attributes:
        files: The names of the control images that lie in SRC.
    """

    def __init__(self, source: Pictures, listing: Listing, name: str, places: Sequence[str]) -> None:
        self._source, self._listing = source, listing
        self._request = Request(name, tuple(dict.fromkeys(places)))
        self.files: set[str] = set()

    def attach(self, subset: Subset, chunks: list[PictureChunk]) -> list[PictureChunk]:
        if not self._request.places or not subset.repeats:
            return chunks
        folder = None
        if subset.control_folder is not None:
            folder = folder_at(self._listing, locate(self._listing.root, subset.control_folder))
        if folder:
            if subset.control_folder and subset.control_folder.startswith(".."):
                folder.shown = subset.control_folder  # a set must not record the folders above SRC
            match_folder(self._source, folder, [picture.image.name for picture in pictures_in(chunks)])
            if not folder.root:
                self.files.update(file.name for file in folder.stems)
        return [self._attached(chunk, folder) if has_picture(chunk) else chunk for chunk in chunks]

    def choose_field(self, pictures: Sequence[Picture]) -> None:
        if self._request.places:
            choose_fields(self._source, [self._request], pictures)

    def _attached(self, chunk: InputChunk[Picture], folder: PartnerFolder | None) -> PictureChunk:
        try:
            if chunk.data.further:
                partners = list(chunk.data.further[0])
                self.files.update(partner.file.name for partner in partners)
            elif folder:
                request = self._request._replace(places=(folder.shown,))
                partners = joined(request, [partners_in(folder, chunk.data)])
            else:
                raise WdsgenError(
                    "it has no control image, and other samples do; "
                    "give each kind a TOML and a set of its own"
                )
        except WdsgenError as error:
            return made_unusable(chunk, error)
        return with_partners(chunk, [partners])
