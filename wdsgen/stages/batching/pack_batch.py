"""Samples of any shapes in one flat batch."""

import math
from collections.abc import Callable, Iterator, Mapping

from wdsgen.codecs.tensor.packs import token_grid
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.batching.buckets import is_latents
from wdsgen.stages.samples import RawSample, sample_error, with_facts
from wdsgen.stages.stream.groups import whole_groups
from wdsgen.stages.stream.measure import packed_shapes
from wdsgen.stages.stream.packs import packs_of


class pack_batch(Batching):
    """Fills each rank's batch with latents of any shapes, up to a budget of tokens.

    `decode` then gives `latents` [tokens, C·patch²], with `cu_seqlens`, `grids` and `positions`. The latents
    of further images are packed in the same way, and count too. Other keys have a row for each sample.

    Args:
        tokens: The budget for each rank and step.
        patch: The side of a token, in latent cells.
        text: Whether a sample's text tokens count towards the budget.
        cost: A function of a sample's tokens, such as `lambda n: n * n`. A Loader's ranks then get packs of
            about the same cost at each step. By default they get about the same number of tokens.
        seed: In a plain pipeline, seeds the packing.
    """

    stored_name = "pack_batch"
    patch: int

    def __init__(
        self,
        tokens: int,
        *,
        patch: int = 2,
        text: bool = False,
        cost: Callable[[int], float] | None = None,
        seed: int = 0,
    ) -> None:
        super().__init__("short", seed)
        self.tokens, self.patch = check_int("tokens", tokens), check_int("patch", patch)
        if not (cost is None or callable(cost)):
            raise WdsgenError(f"cost must be a function of a sample's tokens, not {cost!r}.")
        self.counts_text, self._cost = bool(text), cost

    def identity(self) -> str:
        return f"pack_batch tokens={self.tokens} patch={self.patch} text={self.counts_text}"

    def is_like(self, identity: str) -> bool:
        return identity.split()[2:4] == self.identity().split()[2:4]

    def cost_of(self, tokens: int) -> float:
        cost = float(self._cost(tokens)) if self._cost else tokens
        if not 0 <= cost < math.inf:
            raise WdsgenError(f"cost must give a number of 0 or more, and gave {cost} for {tokens:,} tokens.")
        return cost

    def tokens_of(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """The tokens of a sample whose decoded tensors have these shapes. An error names no sample."""
        if "latents" not in shapes:
            raise WdsgenError("it has no latents, which pack_batch needs. `wdsgen encode` makes them")
        packed = (shape for key, shape in shapes.items() if is_latents(key))
        tokens = sum(math.prod(token_grid(shape, self.patch)) for shape in packed)
        if self.counts_text and "text" in shapes:
            tokens += shapes["text"][0]
        if not 0 < tokens <= self.tokens:
            raise WdsgenError(
                f"it has {tokens:,} tokens, and a pack holds from 1 to {self.tokens:,}. "
                "Raise pack_batch's tokens, or leave such samples out with Dataset(where=...)"
            )
        return tokens

    def _batches(
        self, samples: Iterator[RawSample], decoding: DecodeOptions | None
    ) -> Iterator[list[RawSample]]:
        def measure(sample: RawSample) -> int:
            try:
                return self.tokens_of(packed_shapes(sample, decoding, with_text=self.counts_text))
            except WdsgenError as error:
                raise sample_error(sample, error) from None

        rows = (row for group in whole_groups(samples) for row in group)
        for pack in packs_of(rows, measure, self.tokens, self._pass_key()):
            yield [with_facts(sample, patch=self.patch) for sample in pack]
