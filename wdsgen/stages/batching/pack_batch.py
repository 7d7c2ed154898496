"""Samples of any shapes in one flat batch."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import islice

from wdsgen.codecs.fields import TENSOR, decode_value, parse_field_name
from wdsgen.codecs.tensor.packs import token_grid
from wdsgen.codecs.variants import split_tags
from wdsgen.plan.packing import pack
from wdsgen.read.collate import DecodeOptions
from wdsgen.runtime.arguments import check_int
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.batching.base import PATCH, Batching, Sample, sample_error
from wdsgen.stages.stream.groups import whole_groups

_WAITING_PACKS = 16
"""A plain pipeline holds about this many packs' worth of samples to choose from."""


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
        seed: In a plain pipeline, for the packing.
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

    def cost_of(self, tokens: int) -> float:
        cost = float(self._cost(tokens)) if self._cost else tokens
        if not 0 <= cost < math.inf:
            raise WdsgenError(f"cost must give a number of 0 or more, and gave {cost} for {tokens:,} tokens.")
        return cost

    def tokens_of(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        """Of a sample whose wanted tensors have these shapes. An error gives the cause alone."""
        if "latents" not in shapes:
            raise WdsgenError("it has no latents, which pack_batch needs. `wdsgen encode` makes them")
        packed = (shape for key, shape in shapes.items() if is_packed(key))
        tokens = sum(math.prod(token_grid(shape, self.patch)) for shape in packed)
        tokens += shapes["text"][0] if self.counts_text and "text" in shapes else 0
        if not 0 < tokens <= self.tokens:
            raise WdsgenError(
                f"it has {tokens:,} tokens, and a pack holds from 1 to {self.tokens:,}. "
                "Raise pack_batch's tokens, or leave such samples out with Dataset(where=...)"
            )
        return tokens

    def _batches(self, samples: Iterable[Sample], decoding: DecodeOptions | None) -> Iterator[list[Sample]]:
        rows = (row for group in whole_groups(map(self._raw, samples)) for row in group)
        waiting: list[tuple[int, Sample]] = []
        key, has_ended = self._pass_key(), False
        while waiting or not has_ended:
            while not has_ended and sum(size for size, _ in waiting) < _WAITING_PACKS * self.tokens:
                more = [(self._measure(sample, decoding), sample) for sample in islice(rows, 8)]
                waiting, has_ended = waiting + more, not more
            if not waiting:
                return
            packs = pack([size for size, _ in waiting], self.tokens, key)
            # The emptier half waits for more samples to fill it.
            packs.sort(key=lambda one: -sum(waiting[i][0] for i in one))
            ready = len(packs) if has_ended else len(packs) // 2
            yield from ([waiting[i][1] | {PATCH: self.patch} for i in one] for one in packs[:ready])
            waiting = [waiting[i] for one in packs[ready:] for i in one]

    def _measure(self, sample: Sample, decoding: DecodeOptions | None) -> int:
        shapes: dict[str, tuple[int, ...]] = {}
        try:
            for name, value in sample.items():
                key, codec = parse_field_name(name)
                is_text = split_tags(key)[0] == "text" and self.counts_text
                is_wanted = is_packed(key) and (decoding is None or decoding.wants_field(name))
                if codec is TENSOR and (is_text or is_wanted):
                    key = "text" if is_text else key
                    shapes[key] = max(shapes.get(key, ()), decode_value(name, value).shape)
            return self.tokens_of(shapes)
        except WdsgenError as error:
            raise sample_error(sample, error) from None


def is_packed(key: str) -> bool:
    return key.rpartition("_")[2] == "latents"
