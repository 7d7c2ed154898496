"""Captions for a stream of samples. It knows nothing of sets."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from typing import Any, NamedTuple

from wdsgen.codecs.fields import decode_value, parse_field_name
from wdsgen.codecs.video.codec import VIDEO_KEYS, video_of
from wdsgen.codecs.video.container import require_av
from wdsgen.editing.captioning.answers import Refusal, final_caption
from wdsgen.editing.captioning.endpoint import Endpoint, ServerFacts
from wdsgen.editing.captioning.options import CaptionOptions
from wdsgen.editing.captioning.pictures import frame_jpegs, picture_jpeg
from wdsgen.editing.captioning.template import BUILT_IN, Template, file_values, metadata_values
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.printable import printable
from wdsgen.runtime.threads import ordered_map

__all__ = ["Captioner", "Refusal", "Subject"]

_AHEAD = 4
"""The samples held for each request that may run, so that one slow answer does not stall the others."""


class Subject(NamedTuple):
    """A sample to caption."""

    key: str
    origin: str
    fields: Mapping[str, Any]
    """The sample's undecoded members, by their names in the tar."""
    classes: list[str] | None
    """The names of the set's classes."""


class _Question(NamedTuple):
    subject: Subject
    prompt: str
    earlier: str
    """The caption that the answer is appended to, or ""."""


class Captioner:
    """Asks a vision model for captions. It can be pickled, and holds no connection and no key."""

    def __init__(self, options: CaptionOptions) -> None:
        self.options = options
        self._template = Template(options.prompt)
        self._server = ServerFacts()
        self._names_seen: set[str] = set()
        """The names in the prompt that some sample has had, and that are thus no typing errors."""

    @property
    def reads_origin(self) -> bool:
        """Whether a caption depends on the name or the folder of the sample's file."""
        return not self._template.names.isdisjoint(("name", "folder"))

    def inputs(self, available: Collection[str]) -> list[str]:
        """The batch keys that a caption is made from, among those that a split has."""
        keys = sorted(key for key in available if key == "image" or key in VIDEO_KEYS)
        if not keys:
            raise WdsgenError(
                "There are no pictures or videos to caption. Caption the set that has them, and encode that."
            )
        names, required = self._template.names, self._template.required
        known = {"caption", "name", "folder"}
        if "cls" in available:
            known.add("class")
        unknown = required - known
        if "meta" in available:
            unknown &= set(BUILT_IN)  # the metadata's keys are known only when samples are read
        if unknown:
            raise WdsgenError(f"{_lacking('no sample has', unknown, known)}.")
        is_wanted = {
            "caption": "caption" in names or self.options.existing == "append",
            "cls": "class" in names,
            "meta": not names.issubset(BUILT_IN),
        }
        return keys + [key for key in is_wanted if is_wanted[key] and key in available]

    def captions(self, samples: Iterable[Subject]) -> Iterator[str | Refusal]:
        """The final caption of each sample, in order. Which samples to skip is the caller's choice.

        Raises:
            WdsgenError: The fault would hold for every sample, or an outage has outlasted the wait.
        """
        threads = self.options.concurrency
        with closing(Endpoint(self.options, self._server)) as endpoint:
            caption = partial(self._caption, endpoint)
            questions = map(self._question, samples)
            yield from ordered_map(caption, questions, threads=threads, ahead=_AHEAD * threads)

    def _question(self, subject: Subject) -> _Question | Refusal:
        try:
            values = _values_of(subject)
        except WdsgenError as error:
            return Refusal(printable(str(error)))
        self._names_seen |= self._template.required.intersection(values)
        missing = self._template.required.difference(values)
        if unknown := missing - self._names_seen:
            raise WdsgenError(f"{_lacking(f'{subject.origin} lacks', unknown, values)}.")
        if missing:
            return Refusal(_lacking("this sample lacks", missing, values))
        earlier = values["caption"] if self.options.existing == "append" else ""
        return _Question(subject, self._template.fill(values), earlier)

    def _caption(self, endpoint: Endpoint, question: _Question | Refusal) -> str | Refusal:
        if isinstance(question, Refusal):
            return question
        jpegs = self._pictures(question.subject)
        if isinstance(jpegs, Refusal):
            return jpegs
        prompt = question.prompt
        if len(jpegs) > 1:
            prompt = f"The pictures are {len(jpegs)} frames of one video, in order.\n{prompt}"
        answer = endpoint.ask(prompt, jpegs)
        if isinstance(answer, Refusal):
            return answer
        return final_caption(answer, question.earlier, self.options.trigger)

    def _pictures(self, subject: Subject) -> list[bytes] | Refusal:
        names, options = _member_names(subject), self.options
        video = next((name for key, name in names.items() if key in VIDEO_KEYS), None)
        if video:
            require_av()
        try:
            if video:
                return frame_jpegs(video_of(subject.fields[video]), options.frames, options.image_size)
            if "image" in names:
                return [picture_jpeg(_decoded(subject, names["image"]), options.image_size)]
        except WdsgenError as error:
            return Refusal(printable(str(error)))
        return Refusal("it has no picture or video")


def _member_names(subject: Subject) -> dict[str, str]:
    """The name of each of the sample's members, by its batch key."""
    return {parse_field_name(name)[0]: name for name in subject.fields}


def _decoded(subject: Subject, name: str) -> Any:
    return decode_value(name, subject.fields[name])


def _values_of(subject: Subject) -> dict[str, Any]:
    """Everything that a prompt can name for this sample."""
    names = _member_names(subject)
    values: dict[str, Any] = {"caption": "", **file_values(subject.origin)}
    if "caption" in names:
        values["caption"] = _decoded(subject, names["caption"])
    if "cls" in names:
        number, classes = int(_decoded(subject, names["cls"])), subject.classes or []
        values["class"] = classes[number] if 0 <= number < len(classes) else number
    if "meta" in names:
        values.update(metadata_values(_decoded(subject, names["meta"])))
    return values


def _lacking(who_lacks: str, missing: Collection[str], known: Collection[str]) -> str:
    name = min(missing)
    ordered = sorted(known, key=lambda other: (other not in BUILT_IN, other))
    listed = ", ".join(f"{{{other}}}" for other in ordered[:40])
    return printable(
        f"--prompt names {{{name}}}, which {who_lacks}. The known names are {listed}. Write {{{name}?}} "
        f"to leave it empty where a sample lacks it, or {{{{{name}}}}} for the braces themselves"
    )
