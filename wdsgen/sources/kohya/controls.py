"""The control images of kohya's ControlNet subsets, in their conditioning_data_dir."""

from collections.abc import Sequence

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import locate
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import InputChunk
from wdsgen.sources.further.attaching import choose_fields, match_folder, partners_in, with_partners
from wdsgen.sources.further.fields import Request, joined
from wdsgen.sources.further.folders import PartnerFolder, folder_at
from wdsgen.sources.kohya.config import Subset
from wdsgen.sources.pictures.base import (
    Picture,
    PictureChunk,
    Pictures,
    has_picture,
    made_unusable,
    pictures_in,
)

NAME = "conditioning_image"


class Controls:
    """Once one subset has control images, every image needs one.

    Attributes:
        files: The names of those that lie in SRC.
    """

    def __init__(self, source: Pictures, listing: Listing, subsets: Sequence[Subset]) -> None:
        self._source, self._listing = source, listing
        used = [subset.conditioning_data_dir for subset in subsets if subset.num_repeats]
        self._request = Request(NAME, tuple(dict.fromkeys(filter(None, used))))
        self.files: set[str] = set()

    def attach(self, subset: Subset, chunks: list[PictureChunk]) -> list[PictureChunk]:
        if not self._request.places or not subset.num_repeats:
            return chunks
        place = subset.conditioning_data_dir
        folder = folder_at(self._listing, locate(self._listing.root, place)) if place else None
        if folder:
            match_folder(self._source, folder, [picture.image.name for picture in pictures_in(chunks)])
            self.files.update(file.name for file in folder.stems if not folder.root)
        return [_attached(one, folder) if has_picture(one) else one for one in chunks]

    def choose_field(self, pictures: Sequence[Picture]) -> None:
        if self._request.places:
            choose_fields(self._source, [self._request], pictures)


def _attached(chunk: InputChunk[Picture], folder: PartnerFolder | None) -> PictureChunk:
    try:
        if not folder:
            raise WdsgenError("its subset has no conditioning_data_dir, and others have one")
        return with_partners(
            chunk, [joined(Request(NAME, (folder.shown,)), [partners_in(folder, chunk.data)])]
        )
    except WdsgenError as error:
        return made_unusable(chunk, error)
