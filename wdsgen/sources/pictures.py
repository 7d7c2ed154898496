"""What the sources of loose image files share: a chunk for each image, and reading it."""

import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.runtime.errors import MissingError, WdsgenError, warn
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, LazySample, Sample, Source
from wdsgen.sources.paths import locate
from wdsgen.sources.text import decode_text, too_long
from wdsgen.storage.location import Entry


class Picture(NamedTuple):
    image: Entry
    cls: int | None = None
    caption: str | Entry | None = None
    """The text, or the file that holds it."""
    mask: Entry | None = None
    meta: dict[str, Any] | None = None


class Pictures(Source):
    """A chunk is named for its origin. Its data is a `Picture`, or the reason that it is unusable."""

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        yield LazySample(chunk.name, partial(self._sample, chunk.data))

    def _chunk(self, picture: Picture, split: str | None = None) -> InputChunk:
        size = picture.image.size + 2 * MEMBER_OVERHEAD + (picture.mask.size if picture.mask else 0)
        return InputChunk(picture.image.name, size, split=split, data=picture)

    def _unusable(self, origin: str, cause: str, split: str | None = None) -> InputChunk:
        return InputChunk(origin, 0, split=split, data=cause)

    def _apart(self, chunks: Sequence[InputChunk]) -> Iterator[InputChunk]:
        """An image that is listed again, with another caption say, is another sample."""
        seen: Counter[str] = Counter()
        for chunk in chunks:
            seen[chunk.name] += 1
            is_again = seen[chunk.name] > 1
            self.counts["images listed again"] += is_again
            yield chunk._replace(name=f"{chunk.name}, copy {seen[chunk.name]}") if is_again else chunk

    def _say_if_uncaptioned(self, chunks: Sequence[InputChunk], advice: str) -> None:
        captions = [chunk.data.caption for chunk in chunks if isinstance(chunk.data, Picture)]
        if captions and not any(text.size if isinstance(text, Entry) else text for text in captions):
            warn(f"No caption was found in {self.root}. {advice}")

    def _sample(self, picture: Picture | str) -> Sample:
        if isinstance(picture, str):
            raise WdsgenError(picture)
        image, cls, caption, mask, meta = picture
        return {
            "__key__": posixpath.splitext(image.name)[0],
            "jpg": self._bytes(image, "the image"),
            "cls": cls,
            CAPTION: self._text(caption) if isinstance(caption, Entry) else caption,
            LOSS_MASK: mask and self._bytes(mask, f"its mask {mask.name}"),
            "json": meta,
        }

    def _bytes(self, entry: Entry, what: str) -> bytes:
        self.reading.limits.check_size(what, entry.size)
        try:
            return locate(self.root, entry.name).read()
        except MissingError:
            raise WdsgenError(f"{what} is gone, or is a link that samples nowhere") from None

    def _text(self, entry: Entry) -> str:
        what = f"its caption {entry.name}"
        if entry.size > self.reading.limits.max_line_size:
            raise WdsgenError(f"{what} cannot be used: {too_long(self.reading)}")
        data = self._bytes(entry, what)
        try:
            return decode_text(data, self.reading).strip()
        except WdsgenError as error:
            raise WdsgenError(f"{what} cannot be used: {error}") from None
