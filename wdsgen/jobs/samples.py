"""The samples that a job has found: loading each one, or else skipping it or stopping at it."""

import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import NamedTuple, NoReturn, TypeVar

from wdsgen.format.manifest import Manifest
from wdsgen.format.paths import SKIPPED_LIST
from wdsgen.format.sidefiles import SideFile, SideFileReader, write_side_bytes
from wdsgen.runtime.errors import OptionNeededError, StorageError, WdsgenError
from wdsgen.runtime.threads import batched, ordered_map
from wdsgen.storage import urls
from wdsgen.storage.location import Location
from wdsgen.write.sample import Sample

R = TypeVar("R")

MOST_THREADS = 16
BYTES_IN_FLIGHT = 256 << 20
"""About how much of its source a worker's threads hold at once. One video can be that large."""


class Position(NamedTuple):
    """Where a sample lies among the chunks of a job, or of a source."""

    chunk: int = 0
    row: int = 0


class LazySample(NamedTuple):
    """A sample that has been found, and may not be loaded yet."""

    origin: str
    """Unique, and the same wherever the source lies: "shards/0007.pt, row 12"."""
    load: Callable[[], Sample]
    """Called once, on any thread, perhaps after later samples were found. For an unusable sample it raises
    a `WdsgenError` that gives the cause alone: "latents has 3 NaN values"."""
    position: Position = Position()
    """Set by `Source.samples`."""
    offsets: Mapping[str, int] | None = None
    """By name, where those of its values that are bytes lie unchanged in the chunk's file. Dividing a coarse
    chunk need not copy them."""


class Skip(NamedTuple):
    """An unusable sample."""

    position: Position
    origin: str
    cause: str

    def __str__(self) -> str:
        return f"{self.origin}: {self.cause.rstrip('.')}."


def unusable(cause: str | WdsgenError) -> Callable[[], NoReturn]:
    """The `load` of a sample that is known to be bad."""

    def load() -> NoReturn:
        raise WdsgenError(str(cause))

    return load


def valid_text(origin: str) -> str:
    """The origin as valid text. A file's name may hold bytes that are not UTF-8."""
    return origin if origin.isascii() else origin.encode("utf-8", "backslashreplace").decode()


def skip(lazy: LazySample, cause: object, on_error: str) -> Skip:
    """Note an unusable sample or, unless `on_error` is "skip", stop at it."""
    skipped = Skip(lazy.position, valid_text(lazy.origin), urls.redact(str(cause)))
    if on_error != "skip":
        raise WdsgenError(f"{skipped} Fix the file, or pass --on-error skip.") from None
    return skipped


def load_or_skip(
    samples: Iterable[LazySample],
    use: Callable[[LazySample, Sample], R],
    on_error: str,
    *,
    threads: int = 1,
    sample_size: int = 1 << 20,
    ahead: int = 0,
) -> Generator[tuple[LazySample, R | Skip], None, None]:
    """In order, each sample with what `use` makes of it once it is loaded, or with the reason to skip it.

    A `StorageError` is never skipped, since the data may be sound.

    Args:
        threads: The most to use. Large samples get fewer, to stay within `BYTES_IN_FLIGHT`.
        sample_size: About how many bytes a sample takes.
        ahead: How many samples may be in progress, if not two for each thread.
    """

    def one(lazy: LazySample) -> tuple[LazySample, R | Skip]:
        try:
            return lazy, use(lazy, lazy.load())
        except StorageError:
            raise
        except OptionNeededError as error:
            raise OptionNeededError(f"{valid_text(lazy.origin)}: {str(error).rstrip('.')}.") from None
        except WdsgenError as error:
            return lazy, skip(lazy, error, on_error)

    threads = threads_for(sample_size, threads)
    if threads == 1 and not ahead:
        yield from map(one, samples)
        return
    # Small samples go to a thread several at a time, as handing one over costs more than loading it.
    batches = batched(samples, min(max((1 << 20) // sample_size, 1), 16))
    results = ordered_map(
        lambda some: list(map(one, some)), batches, threads=threads, ahead=ahead or 2 * threads
    )
    with closing(results):
        for result in results:
            yield from result


def threads_for(sample_size: int, most: int) -> int:
    """How many threads may load samples of this size, two each, within `BYTES_IN_FLIGHT`."""
    return max(min(BYTES_IN_FLIGHT // max(2 * sample_size, 1), most), 1)


def skipped_in(root: Location, manifest: Manifest) -> list[Skip]:
    """A version's list of skipped samples. They sort ahead of any that are skipped later."""
    if manifest.skipped:
        data = SideFileReader(root, manifest.skipped).read()
    else:  # format 1 has only the copy
        data = (root / SKIPPED_LIST).read() if manifest.provenance.get("skipped") else b""
    return [Skip(Position(-1, number), **json.loads(line)) for number, line in enumerate(data.splitlines())]


def write_skipped(root: Location, folder: str, skipped: Sequence[Skip]) -> SideFile | None:
    """The commit copies it to `SKIPPED_LIST`."""
    lines = (json.dumps({"origin": origin, "cause": cause}) + "\n" for _, origin, cause in sorted(skipped))
    return write_side_bytes(root, folder, "skipped.jsonl", "".join(lines).encode()) if skipped else None
