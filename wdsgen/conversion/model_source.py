"""What the converter needs of a source that runs models on another source's samples."""

from collections.abc import Iterable, Iterator
from typing import Any

from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null
from wdsgen.sources.base import InputChunk, LazySample, Sample, Source

REUSED = "__reused__"
"""On a sample that goes to `ModelSource.encode`: by role, the stored fields that spare running that model."""
REPLACED_TEXT = "__replaced_text__"
"""Likewise, if its captions changed: the stored captions and embeddings, and the hash of their input."""


def input_column(role: str) -> str:
    """The column of a hash of a model, its options and its input for the sample."""
    return f"hash:{role}"


class ModelSource(Source):
    """Its `samples` are the models' input, so that an update can compare them without running any."""

    runs_models = True
    models: dict[str, dict[str, Any]]
    """By role, a description of each model with all that changes its output. It needs no weights."""

    def stored_size(self, chunk: InputChunk) -> int:
        """About the bytes that a chunk's samples will take. Its `size` may be more, to keep jobs short."""
        raise NotImplementedError

    def input_hashes(self, sample: Sample) -> dict[str, int]:
        """By role. Where a stored sample has the same hash, the model would give what that sample has."""
        raise NotImplementedError

    def encode(self, samples: Iterable[LazySample], *, is_probe: bool) -> Iterator[LazySample]:
        """The samples to store, in any order. A probe must leave nothing that changes a job's bytes."""
        raise NotImplementedError

    def remember(self, manifest: Manifest, null: Null) -> None:
        """Before an update: `info` can take from this set what the unchanged models would give."""
        raise NotImplementedError
