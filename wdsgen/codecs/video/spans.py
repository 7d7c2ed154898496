"""The member of a sample that is a part of a video file."""

import json
import re
from typing import Any

from wdsgen.codecs.video.facts import VideoFacts, facts_in
from wdsgen.codecs.video.films import Film
from wdsgen.runtime.errors import WdsgenError

SPAN = "video.span"
FILM = "film:"
"""With a span's batch key, the column that has the name of its film in the set."""

_IN_ORIGIN = re.compile(r"(, span [^,]*(, copy \d+)?)+$")


class Span(bytes):
    """JSON with the facts of some frames, which also knows the film that it names."""

    film: Film

    @classmethod
    def of(cls, described: bytes, film: Film) -> "Span":
        span = cls(described)
        span.film = film
        return span


def is_span_name(name: str) -> bool:
    return name == SPAN or name.endswith("@aligned.span")


def is_span_json(value: Any) -> bool:
    """Whether a video's member is a span that another reader has taken from a tar."""
    return isinstance(value, bytes) and value.startswith(b'{"file"')


def describe_span(file: str, facts: VideoFacts) -> bytes:
    """`file` is the film's name in a set or, before it is stored, its checksum."""
    return json.dumps({"file": file, **facts._asdict()}).encode()


def read_span(described: Any) -> tuple[str, VideoFacts]:
    """The name of a span's film, and the span's facts."""
    try:
        values = json.loads(described) if isinstance(described, bytes) else described
        return str(values["file"]), facts_in(values)
    except (ValueError, KeyError, TypeError):
        raise WdsgenError(f"{SPAN} is reserved for the parts of a video that `convert` makes") from None


def film_of(span: Any) -> Film:
    if not isinstance(span, Span):
        read_span(span)
        raise WdsgenError(
            "it is a span of a video file that lies in its set's folder, and not in the tar. "
            "Read it from that set, and not from copies of the tars"
        )
    return span.film


def span_origin(origin: str, start: object, end: object) -> str:
    """The origin of a part of the video that came from `origin`."""
    return f"{origin}, span " + f"{start}-{end}".replace(",", ".")


def without_span(origin: str) -> str:
    """The origin of the whole video that a sample is a span of. Any other origin is unchanged."""
    return _IN_ORIGIN.sub("", origin) if ", span " in origin else origin
