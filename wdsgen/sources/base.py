"""The interface between the converter and each kind of input."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, NoReturn

from wdsgen.codecs.fields import Field
from wdsgen.format.null import Null
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.text import ReadOptions
from wdsgen.runtime.errors import StorageError, WdsgenError, warn
from wdsgen.runtime.options import defaults_of
from wdsgen.runtime.stable import stable_form

Sample = dict[str, Any]
"""What `Writer.write` takes. Here `__key__` only lends its readable start to the key, `__notes__` lists what
a summary should count, and a stacked record gives `__origins__`, one for each row. `__columns__` maps further
columns of the index to the sample's values, such as {"repeats": 10}. `__stored_key__` is a key to keep."""

LEFT_OUT = "__left_out__"
"""Marks a sample that is sound and yet not wanted. It lists what a summary should count in its place."""
PREFERRED = "preferred"
"""The column of a set of preference pairs: 1 for a pair's winner, and 0 for its loser."""

MEMBER_OVERHEAD = 768
"""What a tar adds to a member, on average: a header and padding."""

ROW_BITS = 32


@stable_form("InputChunk", "name size samples start stamp split data is_coarse")
class InputChunk(NamedTuple):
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
    data: Any = None
    """What else `read` needs. It is hashed, so it has only plain values and records with a `stable_form`."""
    is_coarse: bool = False
    """It is too large to shuffle well, and can only be read from its start. The converter then reads it once
    to divide it, so its samples' values must be bytes, arrays or JSON values."""


def is_too_large(size: int, chunk_size: int) -> bool:
    """Whether chunks of this size would leave sorted input in clumps."""
    return size > 2 * chunk_size


class LazySample(NamedTuple):
    """A sample that has been found, and may not be loaded yet."""

    origin: str
    """Unique, and the same wherever the source lies: "shards/0007.pt, row 12"."""
    load: Callable[[], Sample]
    """Called once, on any thread, perhaps after later samples were found. For an unusable sample it raises
    a `WdsgenError` that gives the cause alone: "latents has 3 NaN values"."""
    position: int = 0
    """Set by `Source.samples`: the chunk's number among those asked for, then the sample's within it."""
    offsets: Mapping[str, int] | None = None
    """By name, where those of its values that are bytes lie unchanged in the chunk's file. Dividing a coarse
    chunk need not copy them."""


def unusable(cause: str | WdsgenError) -> Callable[[], NoReturn]:
    """The `load` of a sample that is known to be bad."""

    def load() -> NoReturn:
        raise WdsgenError(str(cause))

    return load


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
    added_fields: dict[str, Field] = field(default_factory=dict)
    """Those of them that are fields, which a sample may lack."""


class Source:
    """One kind of input.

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
    """Those of `CAPTION` and `LOSS_MASK` that the set has, though its first sample may lack them."""
    runs_models: ClassVar[bool] = False
    """If so, it gets one worker for each GPU, or one for the whole CPU, and not one for each core."""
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

    def option_defaults(self) -> dict[str, Any]:
        return defaults_of(self.Options)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        """Whether the files are in this layout. Told from their names, where those suffice."""
        raise NotImplementedError

    def chunks(self, listing: Listing, chunk_size: int) -> Iterable[InputChunk]:
        """Cut the input into chunks, in order. Those of about `chunk_size` bytes shuffle best.

        A group lies within one chunk. An error here stops the conversion, whatever `--on-error` says.
        """
        raise NotImplementedError

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        """A chunk's samples, in order, on one thread. A `WdsgenError` makes the rest of them unusable."""
        raise NotImplementedError

    def info(self) -> SetInfo:
        """The set's classes, null and latent scale. It is called on a worker's copy of the source."""
        return SetInfo()

    def samples(self, chunks: Sequence[InputChunk]) -> Iterator[LazySample]:
        """The samples of one job of work. A source that wraps another may yield them in any order."""
        for number, chunk in enumerate(chunks):
            first = position = number << ROW_BITS
            try:
                for origin, load, _, offsets in self.read(chunk):
                    yield LazySample(origin, load, position, offsets)
                    position += 1
            except StorageError:
                raise
            except WdsgenError as error:
                row = chunk.start + position - first
                rest = f", from row {row}" if row else ""
                yield LazySample(chunk.name + rest, unusable(error), position)
