"""What the converter needs of a source that runs models on another source's samples."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from wdsgen.conversion.bases import Bases
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null
from wdsgen.jobs.samples import LazySample, Position
from wdsgen.sources.base import AnyChunk, Source
from wdsgen.write.sample import Sample

IN_TILES = "samples that the VAE encoded in tiles"


class StoredOutputs(NamedTuple):
    """In an update, what the set has that spares running a model on one sample."""

    by_role: dict[str, dict[str, Any]]
    """The fields that each model has already made from the same input."""
    replaced_text: tuple[dict[str, Any], int | None] | None = None
    """If its captions changed: the stored captions with their embeddings, and the hash of their input."""
    has_unchecked_clip: bool = False
    """The stored latents are of a clip that wdsgen 0.2 read, perhaps wrongly."""


def input_column(role: str) -> str:
    """The column of a hash of a model, its options and its input for the sample."""
    return f"hash:{role}"


def with_tiling(models: dict[str, Any], counts: Mapping[str, int]) -> dict[str, Any]:
    """A manifest's models, which say if a run with these counts used tiles. That is no part of any hash."""
    if counts.get(IN_TILES) and "vae" in models:
        return models | {"vae": models["vae"] | {"tiled": True}}
    return models


class ModelSource(Source[AnyChunk]):
    """A source that runs models. Its `samples` are their input, so an update compares without running any."""

    runs_models = True
    models: dict[str, dict[str, Any]]
    """By role, a description of each model with its name, revision and options."""
    identities: dict[str, str | None]
    """By role, a hash of each model's weights, config and code. None where those are unknown."""

    def use_bases(self, bases: Bases) -> None:
        """Take the texts that stand for the models in `input_hashes`. Call it before reading samples."""
        raise NotImplementedError

    def stored_size(self, chunk: AnyChunk) -> int:
        """About the bytes that a chunk's samples will take. Its `size` may be more, to keep jobs short."""
        raise NotImplementedError

    def input_hashes(self, sample: Sample) -> dict[str, int]:
        """By role. Where a stored sample has the same hash, the model would give what that sample has."""
        raise NotImplementedError

    def encode(
        self,
        samples: Iterable[LazySample],
        stored: Callable[[Position, Sample], StoredOutputs],
        *,
        is_probe: bool,
    ) -> Iterator[LazySample]:
        """The samples to store, in any order. A probe must leave nothing that changes a job's bytes."""
        raise NotImplementedError

    def remember(self, manifest: Manifest, null: Null) -> None:
        """Before an update: `info` can take from this set what the unchanged models would give."""
        raise NotImplementedError
