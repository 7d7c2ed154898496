"""A Loader's stages: checked, bound to its sets, and divided into those that run ahead and the rest."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from typing import Any

from wdsgen.codecs.image.further import is_further_reference
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.codecs.video.controls import is_control
from wdsgen.loader.mixture import require_one_meaning
from wdsgen.loader.prefetch.assembler import stamped
from wdsgen.loader.schedule.base import Step
from wdsgen.loader.schedule.shapes import wanted_shapes
from wdsgen.read.collate import to_tensors
from wdsgen.read.pending import require_current
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Stage
from wdsgen.stages.batching.base import Batching
from wdsgen.stages.decode.stage import decode
from wdsgen.stages.map_batch import map_batch
from wdsgen.stages.order import Place, check_follows, wrong_order
from wdsgen.stages.stream.read_shards import read_shards

Pairs = Iterator[tuple[Step, Any]]


class Program:
    """wdsgen's stages run in advance, up to the first foreign stage. The rest run in the user's thread.

    A foreign stage is one of webdataset's, or a user's generator function.

    Attributes:
        decoder: The `decode` stage, if it runs in advance.
        early: The stages after `decode` that run in advance, on arrays.
        mapping: The stages that run in advance after those, on tensors. The first is a `map_batch`, or
            runs a model.
        added_bytes: About how much those add to each sample.
        keys: The batch keys that decoding gives.
        decoding: The options of the `decode` stage, wherever it runs.
        wanted: What must be alike within a batch.
        choosers: The stages that draw among stored variants, wherever they run.
        index_scores: The scores that its stages need from the index.
    """

    def __init__(self, stages: Sequence[Any], tables: Sequence[Table]) -> None:
        self.stages = list(stages)
        _check_order(stages)
        stages = [stage.among(stages, tables) if isinstance(stage, BatchStage) else stage for stage in stages]
        self.batching: Batching = stages[0]
        decoder = next((stage for stage in stages if isinstance(stage, decode)), None)
        self.keys = _common_keys(decoder, tables) if decoder else set()
        require_one_meaning(tables, self.keys if decoder else None, stages)
        if not decoder:
            for table in tables:
                require_current(table, table.schema.fields, if_stored=True)
        if decoder and self.batching.aspect:
            bucketed = decoder.in_buckets(self.batching.aspect)
            stages = [bucketed if stage is decoder else stage for stage in stages]
        seen: Counter[type] = Counter()
        bound = []
        for stage in stages[1:]:
            seen[type(stage)] += 1
            is_ours = isinstance(stage, BatchStage)
            bound.append(stage.bound(tables, self.keys, seen[type(stage)]) if is_ours else stage)
        ahead = list(takewhile(lambda stage: isinstance(stage, BatchStage), bound))
        on_arrays = list(
            takewhile(lambda stage: not (isinstance(stage, map_batch) or stage.runs_model), ahead)
        )
        self.decoder: decode | None = ahead[0] if ahead else None
        self.early: list[BatchStage] = on_arrays[1:]
        self.mapping: list[BatchStage] = ahead[len(on_arrays) :]
        self._late = bound[len(ahead) :]
        self.added_bytes = sum(stage.added_bytes for stage in self.mapping)
        self._ours = ours = [stage for stage in bound if isinstance(stage, BatchStage)]
        self.choosers = [stage for stage in ours if stage.chooses_variants]
        self.index_scores = sorted({name for stage in ours for name in stage.index_scores})
        self.decoding = next((stage.options for stage in ours if isinstance(stage, decode)), None)
        self.wanted = wanted_shapes(tables, self.batching, self.decoding, self.keys)

    def finish(self, pairs: Pairs, invoke: Callable[..., Any]) -> Pairs:
        """Run the stages that are left. `invoke(stage, batches)` is webdataset's way to start one."""
        for stage in self._ours:
            stage.start()
        for stage in self._late:
            pairs = (
                _run_stage(stage, pairs)
                if isinstance(stage, BatchStage)
                else _run_foreign(stage, pairs, invoke)
            )
        return pairs


def _check_order(stages: Sequence[Any]) -> None:
    for stage in stages:
        if isinstance(stage, type) and issubclass(stage, Stage):
            raise WdsgenError(
                f"{stage.__name__} is not a stage until it is called: write {stage.__name__}(...)."
            )
        if isinstance(stage, read_shards):
            raise wrong_order("A Loader reads its shards by itself, so leave read_shards out")
        if not callable(stage) and not hasattr(stage, "run"):
            raise WdsgenError(
                f"{stage!r:.80} is not a stage. Give the split by keyword, and a batch size to bucket_batch."
            )
    if not stages or not isinstance(stages[0], Batching):
        raise wrong_order(
            "A Loader's first stage must be a batching stage, such as bucket_batch(32). "
            "It shuffles by itself, and Dataset(where=...) selects samples"
        )
    ours = [stage for stage in stages if isinstance(stage, Stage)]
    for previous, place in pairwise(stage.place for stage in ours if stage.place):
        check_follows(place, previous)
        if place == previous and place in (Place.BATCHING, Place.DECODE):
            raise wrong_order("A Loader takes one batching stage and one decode")
    if len(ours) > 1 and not isinstance(ours[1], decode):
        raise wrong_order(f"{type(ours[1]).__name__} needs decode before it")


def _common_keys(decoder: decode, tables: Sequence[Table]) -> set[str]:
    """The batch keys that decoding gives. Sets that cannot share a batch are refused."""
    first, keys = tables[0], decoder.batch_keys(tables[0])
    numbered: set[str] = set()
    for other in tables[1:]:
        # Sets with and without size conditioning can be mixed. Their batches then leave it out.
        optional = {key for key in SIZE_KEYS if not decoder.names(key)} | VIDEO_KEYS
        fields = other.schema.fields | first.schema.fields
        optional |= {key for key, field in fields.items() if is_further_reference(key, field.codec, fields)}
        optional.update(filter(is_control, fields))
        numbered |= decoder.batch_keys(other) & optional.difference(SIZE_KEYS)
        if different := sorted((keys ^ decoder.batch_keys(other)) - optional):
            common = sorted(keys & decoder.batch_keys(other))
            raise WdsgenError(
                f"Only one of {first} and {other} has {', '.join(different)}. "
                f"Decode what both have: decode(fields={common})."
            )
        for key in keys & first.schema.fields.keys() & other.schema.fields.keys():
            if cause := first.schema.fields[key].mismatch(other.schema.fields[key]):
                raise WdsgenError(f"{other} cannot be mixed with {first}: {cause}.")
    return keys | numbered


def _run_stage(stage: BatchStage, pairs: Pairs) -> Pairs:
    for step, batch in pairs:
        batch = stage.apply_to_tensors(batch, step.context)
        yield step, to_tensors(stamped(batch, step)) if isinstance(stage, decode) else batch


def _run_foreign(stage: Any, pairs: Pairs, invoke: Callable[..., Any]) -> Pairs:
    """Run a foreign stage, and check that it gives one batch for each step, in order."""
    waiting: deque[Step] = deque()

    def feed() -> Iterator[Any]:
        for step, batch in pairs:
            waiting.append(step)
            yield batch

    def fault(what: str) -> WdsgenError:
        name = getattr(getattr(stage, "f", stage), "__name__", type(stage).__name__)
        return WdsgenError(
            f"The stage {name} {what}. In a Loader, a stage must give one batch for each that it takes, "
            "or len() and resuming would be wrong. To select samples, use Dataset(where=...)."
        )

    batches = invoke(stage, feed())
    if not hasattr(batches, "__next__"):
        raise fault("is not a generator of batches; wrap a function of one batch in wds.map")
    for batch in batches:
        if not waiting:
            raise fault("gave more batches than it took")
        step = waiting.popleft()
        # A stage may look ahead, as long as its batches show that it keeps their order.
        number = batch.get("__step__") if isinstance(batch, Mapping) else None
        is_in_order = number == step.number if isinstance(number, int) else not waiting
        if not is_in_order:
            raise fault(f"left out, held back or moved step {step.number}")
        yield step, batch
    if waiting or next(pairs, None) is not None:
        raise fault("gave fewer batches than an epoch has")
