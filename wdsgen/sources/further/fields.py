"""`--images` and `--references`: what they ask for, and which kind of field each becomes."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple, TypeVar

from wdsgen.codecs.image.alignment import can_be_aligned
from wdsgen.codecs.image.further import aligned_name, check_image_name, first_of, reference_name
from wdsgen.codecs.image.images import measure_image
from wdsgen.codecs.video.remux import playable
from wdsgen.codecs.video.scan import measure_video
from wdsgen.inputs.media import member_for, member_named
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import flag, option
from wdsgen.sources.base import Source
from wdsgen.storage.large import AnyBytes

T = TypeVar("T")

PAIRS_LOOKED_AT = 16
_BYTES_LOOKED_AT = 256 << 20


@dataclass(frozen=True)
class FurtherImageOptions:
    images: Sequence[str] = option(
        (), "NAME=FOLDER or NAME=COLUMN: a further image of each sample, such as the source of an edit."
    )
    references: Sequence[str] = option(
        (), "Like --images, for pictures that need not be aligned with their target."
    )

    def __post_init__(self) -> None:
        for name in ("images", "references"):
            object.__setattr__(self, name, _assignments(flag(name), getattr(self, name)))


def _assignments(flag_name: str, given: Any) -> tuple[str, ...]:
    """The option's values as NAME=PLACE, also if given as a dict, so that both forms make the same set."""
    texts = [given] if isinstance(given, str | os.PathLike) else given or ()
    if isinstance(given, Mapping):
        lists = {name: one if isinstance(one, list | tuple) else [one] for name, one in given.items()}
        texts = [f"{name}={place or ''}" for name, places in lists.items() for place in places]
    for text in texts:
        name, _, place = str(text).partition("=")
        if not place or "/" in name:
            raise WdsgenError(
                f"{flag_name} takes NAME=FOLDER or NAME=COLUMN, such as source=control/, not {text!r}."
            )
        check_image_name(name)
    return tuple(map(str, texts))


class Request(NamedTuple):
    """A further image that `--images` or `--references` asks for."""

    name: str
    places: tuple[str, ...]
    """The folders or columns that hold its pictures, in the order that a sample gets them."""
    is_reference: bool = False


def requests_of(options: FurtherImageOptions) -> list[Request]:
    requests: dict[str, Request] = {}
    for is_reference, texts in enumerate((options.images, options.references)):
        for name, _, place in (text.partition("=") for text in texts):
            known = requests.get(name, Request(name, (), bool(is_reference)))
            if known.is_reference != is_reference:
                raise WdsgenError(f"Both --images and --references name {name}. Give it to one of them.")
            requests[name] = known._replace(places=(*known.places, place))
    return list(requests.values())


class FurtherField(NamedTuple):
    name: str
    is_reference: bool
    suffix: str

    def members(self, pictures: Sequence[AnyBytes], file_names: Sequence[str] = ()) -> dict[str, AnyBytes]:
        """A sample's members for this field. Without `file_names`, a video is told by its content."""
        kinds = list(map(member_named, file_names, pictures)) or [member_for(one) for one in pictures]
        if set(kinds) != {"jpg"}:
            if self.is_reference or len(kinds) > 1:
                raise WdsgenError(
                    f"its {self.name} has a video, which must be aligned and the only file of that name. "
                    "Give each video a name of its own in --images"
                )
            return {aligned_name(self.name, kinds[0]): pictures[0]}
        if self.is_reference:
            numbered = enumerate(pictures, 1)
            return {reference_name(self.name, number, self.suffix): data for number, data in numbered}
        if len(pictures) > 1:
            raise WdsgenError(f"it has {len(pictures)} pictures for {self.name}; give them as --references")
        return {aligned_name(self.name, self.suffix): pictures[0]}


def choose_field(
    source: Source, request: Request, is_several: bool, pairs: Iterable[tuple[AnyBytes, AnyBytes]]
) -> FurtherField:
    """Choose between an aligned field, which is the default, and references. The summary says why.

    Args:
        is_several: Whether a sample can have more than one picture for this field.
        pairs: The first samples' targets, each with its first picture for this field.
    """
    fits, formats, size = list[bool](), Counter[str](), 0
    limits = source.reading.limits
    for target, partner in islice(pairs, PAIRS_LOOKED_AT):
        if not isinstance(partner, bytes) or member_for(partner) != "jpg":
            source.note(f"{request.name} is read from {', '.join(request.places)}, and has control videos.")
            return FurtherField(request.name, request.is_reference, "png")
        formats[_format_to_store(partner)] += 1
        with suppress(WdsgenError):  # the conversion names a damaged file
            whole = (
                measure_image(target, limits)
                if member_for(target) == "jpg"
                else measure_video(playable(target, limits, [])).size
            )
            fits.append(can_be_aligned(measure_image(partner, limits), whole))
        if (size := size + len(target) + len(partner)) > _BYTES_LOOKED_AT:
            break
    reasons = {
        "as --references says": request.is_reference,
        "as a sample can have several": is_several,
        "as most of the first differ from their targets in proportions": 2 * sum(fits) < len(fits),
    }
    reason = next((reason for reason, applies in reasons.items() if applies), None)
    suffix = max(("png", "webp", "jpg"), key=formats.__getitem__)
    start = f"{request.name} is read from {', '.join(request.places)} and stored as {suffix}."
    if reason:
        source.note(f"{start} It is taken as references, {reason}: each keeps its aspect ratio.")
    else:
        source.note(
            f"{start} It is taken as aligned with its target, and shares its crop. "
            "For free references, pass --references in place of --images."
        )
    return FurtherField(request.name, reason is not None, suffix)


def _format_to_store(data: bytes) -> str:
    """A lossless file must stay so: JPEG would blur the edges and the values of a control map."""
    if data[8:12] == b"WEBP":
        return "webp"
    return "jpg" if data.startswith(b"\xff\xd8") or data[4:8] == b"ftyp" else "png"


def check_apart(fields: Sequence[FurtherField]) -> None:
    """Refuse a name that a later reference of another field would have too."""
    references = {field.name for field in fields if field.is_reference}
    for field in fields:
        if (first := first_of(field.name)) in references:
            raise WdsgenError(
                f"{field.name} is also the batch key of one of {first}'s references. "
                f"Give it another name, or name it {first} too, which makes it the next reference."
            )


def in_order(found: Mapping[int | None, T], labels: Mapping[int | None, str], first: int) -> list[T]:
    """A sample's pictures in one place: one without a number, or several that count up from `first`."""
    numbers = sorted(number for number in found if number is not None)
    if None in found and numbers:
        raise WdsgenError(f"it has both {labels[None]} and {labels[numbers[0]]}, and their order is unclear")
    for expected, number in enumerate(numbers, first):
        if number != expected:
            raise WdsgenError(f"it has {labels[number]}, and no number {expected} before it")
    return [found[None]] if None in found else [found[number] for number in numbers]


def joined(request: Request, by_place: Sequence[Sequence[T]]) -> list[T]:
    """A sample's pictures from all of a name's places. Only the last places may have none for it."""
    filled = [number for number, found in enumerate(by_place) if found]
    for place, found in zip(request.places[: max(filled, default=0) + 1], by_place, strict=False):
        if not found:
            later = f", though {request.places[filled[-1]]} has one" if filled else ""
            raise WdsgenError(f"it has no {request.name} in {place}{later}")
    return [one for found in by_place for one in found]


def flags_for(places: Iterable[str]) -> str:
    """The flags that would store these folders or columns. Those that differ by a number share a name."""
    flags = []
    for place in places:
        name = re.sub(r"[^a-z0-9]+", "_", place.rstrip("/").rpartition("/")[2].lower()).strip("_0123456789")
        name = re.sub(r"(_(file_names?|paths?|images?|img|data))+$", "", name)
        try:
            check_image_name(name)
        except WdsgenError:
            name = "source"
        flags.append(f"--images {shlex.quote(f'{name}={place}')}")
    return " ".join(flags)
