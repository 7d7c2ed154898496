"""What the sources of loose image and video files share: a chunk for each file, and reading it."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeGuard

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.video.films import Film, Films
from wdsgen.codecs.video.spans import span_origin
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name, media_word, member_named
from wdsgen.inputs.paths import locate
from wdsgen.inputs.tables.spans import Bounds
from wdsgen.inputs.text import ReadOptions, decode_text, too_long
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.errors import MissingError, WdsgenError
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, Source, Unusable
from wdsgen.sources.further.fields import FurtherField
from wdsgen.sources.pictures.settings import SampleSettings
from wdsgen.sources.spans import listed_span, video_bytes
from wdsgen.storage.large import AnyBytes
from wdsgen.storage.location import Entry, Location
from wdsgen.write.sample import Sample


@stable_form("Partner", "file elsewhere")
class Partner(NamedTuple):
    """A further image of a sample."""

    file: Entry
    elsewhere: str = ""
    """For a file outside SRC, its folder's key in `Pictures.elsewhere`."""


@stable_form("Picture", "image cls caption mask meta settings listed_in further")
class Picture(NamedTuple):
    """All the inputs of one sample."""

    image: Entry
    """The sample's image or video file."""
    cls: int | None = None
    caption: str | Entry | None = None
    """The caption's text, or the file that holds it."""
    mask: Entry | None = None
    meta: dict[str, Any] | None = None
    settings: SampleSettings | None = None
    """What a trainer's config says about the sample."""
    listed_in: str = ""
    """The folder of its table, from which the paths in `meta` start."""
    further: tuple[tuple[Partner, ...], ...] = ()
    """Its further images, for each field in `Pictures.further`."""
    bounds: Bounds | None = None
    """The part of its video that its row names."""


PictureChunk = InputChunk[Picture] | InputChunk[Unusable]


class Pictures(Source[Picture]):
    """A source with a chunk for each image or video, which is named for its origin."""

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        self.further: list[FurtherField] = []
        self.elsewhere: dict[str, Location] = {}
        """The folders outside SRC that hold further images."""
        self._films = Films(8)

    def read(self, chunk: InputChunk[Picture]) -> Iterator[LazySample]:
        yield LazySample(chunk.name, partial(self._sample, chunk.data))

    def file_bytes(self, entry: Entry, what: str = "the file", root: Location | None = None) -> bytes:
        self.reading.limits.check_size(what, entry.size)
        with _present(what):
            return locate(root or self.root, entry.name).read()

    def _chunk(self, picture: Picture, split: str | None = None) -> PictureChunk:
        size = picture.image.size + 2 * MEMBER_OVERHEAD + (picture.mask.size if picture.mask else 0)
        name, bounds = picture.image.name, picture.bounds
        if bounds:
            return InputChunk(span_origin(name, *bounds[:2]), size, split=split, data=picture, shared=name)
        return InputChunk(name, size, split=split, data=picture)

    def _unusable(self, origin: str, cause: str, split: str | None = None) -> PictureChunk:
        return InputChunk(origin, 0, split=split, data=Unusable(cause))

    def _with_unique_names(self, chunks: Sequence[PictureChunk]) -> Iterator[PictureChunk]:
        """An image that is listed again, with another caption say, is another sample: "a.jpg, copy 2"."""
        seen: Counter[str] = Counter()
        for chunk in chunks:
            seen[chunk.name] += 1
            if seen[chunk.name] == 1:
                yield chunk
            else:
                self.counts[f"{media_word([chunk.shared or chunk.name])}s listed again"] += 1
                yield chunk._replace(name=f"{chunk.name}, copy {seen[chunk.name]}")

    def _warn_if_uncaptioned(self, pictures: Sequence[Picture], advice: str) -> None:
        captions = (picture.caption for picture in pictures)
        if pictures and not any(text.size if isinstance(text, Entry) else text for text in captions):
            self.note(f"No caption was found in {self.root}. {advice}", is_warning=True)

    def _sample(self, picture: Picture) -> Sample:
        image, caption, mask = picture.image, picture.caption, picture.mask
        is_video = is_video_name(image.name)
        if is_video:
            data = self._video(Partner(image), "the video", bool(picture.bounds))
        else:
            data = self.file_bytes(image, "the image")
        fields: dict[str, Any] = {
            member_named(image.name, data): data,
            "cls": picture.cls,
            CAPTION: self._text(caption) if isinstance(caption, Entry) else caption,
            LOSS_MASK: mask and self.file_bytes(mask, f"its mask {mask.name}"),
            "json": picture.meta,
        }
        for field, partners in zip(self.further, picture.further, strict=True):
            names = [partner.file.name for partner in partners]
            fields |= field.members(
                [self.partner_bytes(one, bool(picture.bounds)) for one in partners], names
            )
        sample = Sample(fields, name=posixpath.splitext(image.name)[0], hash_order="__key__ *")
        return listed_span(sample, picture.bounds, self._films, self.reading.limits) if is_video else sample

    def partner_bytes(self, partner: Partner, is_shared: bool = False) -> AnyBytes:
        """The bytes of a further image or a control video."""
        if is_video_name(partner.file.name):
            return self._video(partner, f"its control video {partner.file.name}", is_shared)
        what = f"its further image {posixpath.join(partner.elsewhere, partner.file.name)}"
        return self.file_bytes(partner.file, what, self.elsewhere.get(partner.elsewhere))

    def _video(self, place: Partner, what: str, is_shared: bool) -> AnyBytes:
        """`is_shared` says that other samples may be spans of the same file."""
        file, root = place.file, self.elsewhere.get(place.elsewhere, self.root)

        def read() -> AnyBytes:
            with _present(what):
                return video_bytes(locate(root, file.name), file.size, self.reading.limits)

        def film() -> Film:
            return Film(data := read(), member_named(file.name, data))

        return self._films.get(place, film) if is_shared else read()

    def _text(self, entry: Entry) -> str:
        what = f"its caption {entry.name}"
        if entry.size > self.reading.limits.max_line_size:
            raise WdsgenError(f"{what} cannot be used: {too_long(self.reading)}")
        data = self.file_bytes(entry, what)
        try:
            return decode_text(data, self.reading).strip()
        except WdsgenError as error:
            raise WdsgenError(f"{what} cannot be used: {error}") from None


@contextmanager
def _present(what: str) -> Iterator[None]:
    try:
        yield
    except MissingError:
        raise WdsgenError(f"{what} is gone, or is a link that leads nowhere") from None


def spans_together(chunks: list[PictureChunk]) -> list[PictureChunk]:
    """The chunks, with all spans of a file where its first is. They share the file's size between them."""
    counts = Counter(chunk.shared for chunk in chunks if chunk.shared)
    if not counts:
        return chunks
    together: dict[str | int, list[PictureChunk]] = {}
    for number, chunk in enumerate(chunks):
        size = chunk.size // counts[chunk.shared] + 2 * MEMBER_OVERHEAD if chunk.shared else chunk.size
        together.setdefault(chunk.shared or number, []).append(chunk._replace(size=size))
    return [chunk for own in together.values() for chunk in own]


def has_picture(chunk: PictureChunk) -> TypeGuard[InputChunk[Picture]]:
    return isinstance(chunk.data, Picture)


def made_unusable(chunk: PictureChunk, cause: WdsgenError) -> InputChunk[Unusable]:
    return InputChunk(chunk.name, 0, split=chunk.split, data=Unusable(cause))


def pictures_in(chunks: Sequence[PictureChunk]) -> list[Picture]:
    return [chunk.data for chunk in chunks if isinstance(chunk.data, Picture)]


def files_used_by(chunks: Sequence[PictureChunk]) -> set[str]:
    """The names of the images, caption files and masks that these chunks read or refuse."""
    inputs = (file for one in pictures_in(chunks) for file in (one.image, one.caption, one.mask))
    return {*(chunk.name for chunk in chunks), *(file.name for file in inputs if isinstance(file, Entry))}
