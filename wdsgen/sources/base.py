"""The interface between the converter and each kind of input."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar, cast

from wdsgen.codecs.fields import Field
from wdsgen.format.null import Null
from wdsgen.format.producers import Producer
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.text import ReadOptions
from wdsgen.jobs.samples import LazySample, Position, unusable
from wdsgen.runtime.errors import StorageError, WdsgenError, warn
from wdsgen.runtime.options import Declared, declared
from wdsgen.runtime.stable import stable_form
from wdsgen.sources.cutter import Cutter

T = TypeVar("T")

PREFERRED = "preferred"
"""The column of a set of preference pairs: 1 for a pair's winner, and 0 for its loser."""

MEMBER_OVERHEAD = 768
"""What a tar adds to a member, on average: a header and padding."""


class Unusable(str):
    """In place of a chunk's data: the reason why its one sample cannot be used."""


@stable_form("InputChunk", "name size samples start stamp split data is_coarse")
class InputChunk(NamedTuple, Generic[T]):
    """A part of a source that can be read by itself. The converter shuffles chunks into shards."""

    name: str
    """The file, from the source's root. With `start`, it tells the chunk from all others."""
    size: int
    """About how many bytes its samples will take in a tar."""
    samples: int = 1
    """About how many there are."""
    start: int = 0
    stamp: str = ""
    """With `data`, it changes when any input of these samples does."""
    split: str | None = None
    """None leaves the split to `--split`, or else to train."""
    data: T = cast(Any, None)
    """What else `read` needs. It is hashed, so it has only plain values and records with a `stable_form`."""
    is_coarse: bool = False
    """It is too large to shuffle well, and can only be read from its start. The converter then reads it once
    to divide it, so its samples' values must be bytes, arrays or JSON values."""
    shared: str = ""
    """A file that its neighbours read too. Such chunks go to one job, so that the file is decoded once."""


AnyChunk = InputChunk[Any]


def is_too_large(size: int, chunk_size: int) -> bool:
    """Whether chunks of this size would leave sorted input in clumps."""
    return size > 2 * chunk_size


@dataclass
class SetInfo:
    """What a source knows about the set as a whole."""

    classes: list[str] | None = None
    null: Null = field(default_factory=dict)
    latent_scale: float | list[float] | None = None
    latent_shift: float | list[float] | None = None
    provenance: dict[str, Any] = field(default_factory=dict)
    models: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By role, the models that made its fields."""
    added: dict[str, dict[str, list[str]]] = field(default_factory=dict)
    """For a source that is a set: by split, what `add` made there, and from which batch keys."""
    producers: dict[str, Producer] = field(default_factory=dict)
    """For a source that is a set: what added values to it."""
    added_fields: dict[str, Field] = field(default_factory=dict)
    """The fields that `add` made there, which a sample may lack."""


class Source(Generic[T]):
    """One kind of input, whose chunks have data of the type `T`.

    The converter builds it, calls `chunks` once, and then pickles it for each worker, which calls `read`.
    So it should keep little, and leave the listing and open files out of its pickle.
    """

    kind: ClassVar[str]
    """The value of `--from`."""
    looks_for: ClassVar[str]
    """Completes "Looked for ...", such as "*.pt files"."""

    @dataclass(frozen=True)
    class Options:
        """The options of this source alone, declared with `runtime.options.option`."""

    image_format: str | None = "jpg"
    """How images are stored, unless the user says."""
    optional: Sequence[str] = ()
    """`CAPTION` and `LOSS_MASK`, where the set has them though its first sample may lack them."""
    split_options: Sequence[str] = ()
    """The options by which it deals samples to splits itself. While they stay, an update moves no sample."""
    runs_models: ClassVar[bool] = False
    """If so, it gets one worker for each GPU, or one for the whole CPU, and not one for each core."""
    cutter: Cutter | None = None
    """Under `--clips`, it cuts the videos that `read` gives."""
    basis: Any = None
    """What all samples depend on besides their chunks and the options, as JSON values: a label map, say."""

    def __init__(self, listing: Listing, options: Any, reading: ReadOptions) -> None:
        self.root, self.options, self.reading = listing.root, options, reading
        self.counts: Counter[str] = Counter()
        """What was met while listing, for the summary: {"blank lines": 3}."""
        self.notes: list[str] = []
        """Sentences for the summary and for `--dry-run`: how SRC was read, and what was left unread."""

    def note(self, sentence: str, *, is_warning: bool = False) -> None:
        """Add a sentence to `notes`. One about a likely mistake is also a warning."""
        if sentence not in self.notes:
            self.notes.append(sentence)
            if is_warning:
                warn(sentence)

    def option_values(self) -> dict[str, Any]:
        return dict(vars(self.options))

    def declared_options(self) -> Declared:
        return declared(self.Options)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        """Whether the files are in this layout. Told from their names, where those suffice."""
        raise NotImplementedError

    def chunks(self, listing: Listing, chunk_size: int) -> Iterable[InputChunk[T] | InputChunk[Unusable]]:
        """Cut the input into chunks, in order. Those of about `chunk_size` bytes shuffle best.

        A group lies within one chunk. An error here stops the conversion, whatever `--on-error` says.
        """
        raise NotImplementedError

    def read(self, chunk: InputChunk[T]) -> Iterator[LazySample]:
        """A chunk's samples, in order, on one thread. A `WdsgenError` makes the rest of them unusable."""
        raise NotImplementedError

    def info(self) -> SetInfo:
        """The set's classes, null and latent scale. It is called on a worker's copy of the source."""
        return SetInfo()

    def samples(self, chunks: Sequence[AnyChunk]) -> Iterator[LazySample]:
        """The samples of one job of work. A source that wraps another may yield them in any order."""
        for number, chunk in enumerate(chunks):
            if isinstance(chunk.data, Unusable):
                yield LazySample(chunk.name, unusable(chunk.data), Position(number, 0))
                continue
            row = 0
            try:
                found = self.read(chunk)
                for origin, load, _, offsets in self.cutter(found) if self.cutter else found:
                    yield LazySample(origin, load, Position(number, row), offsets)
                    row += 1
            except StorageError:
                raise
            except WdsgenError as error:
                rest = f", from row {chunk.start + row}" if chunk.start + row else ""
                yield LazySample(chunk.name + rest, unusable(error), Position(number, row))
