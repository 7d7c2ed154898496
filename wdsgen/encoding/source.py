"""A source that passes another's samples through the models. The converter does all the rest."""

import math
import random
import warnings
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from wdsgen.codecs.fields import CAPTION, LOSS_MASK
from wdsgen.codecs.spatial.telling import parse_spatial, require_known
from wdsgen.codecs.tensor import npy
from wdsgen.codecs.video.controls import is_control
from wdsgen.conversion.bases import Bases
from wdsgen.conversion.hashes import value_hash
from wdsgen.conversion.model_source import ModelSource, StoredOutputs
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.batches import Models
from wdsgen.encoding.estimate import Estimate
from wdsgen.encoding.models.outputs import Arrays
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.fields import Input, SampleFields
from wdsgen.encoding.prepare.preparer import Preparer
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null
from wdsgen.inputs.listing import Listing
from wdsgen.jobs.samples import MOST_THREADS, LazySample, Position, Skip, load_or_skip, unusable
from wdsgen.runtime.arguments import Size
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import Declared, declared
from wdsgen.runtime.threads import read_ahead
from wdsgen.sources.base import AnyChunk, SetInfo, Source
from wdsgen.sources.sets.source import WdsgenSet
from wdsgen.write.sample import Sample

TOO_SHORT = "videos too short for --frames left out"

_JOB_SAMPLES = 1024
"""The most in a job of the usual size. A kill loses a job, and small latents cost much for their bytes."""
_USUAL_SHARD = 256_000_000
_HELD_BYTES = 1 << 30
"""How many bytes of clips and pictures may be decoded ahead. As many again may wait for a full batch."""
_SAMPLES_FOR_ESTIMATE, _CAPTIONS_FOR_ESTIMATE = 16, 256
_WINDOW_SAMPLES, _WINDOW_BYTES = 256, 1 << 29
"""So many samples wait for their text together, so that captions of a similar length can share a batch."""
_USUAL_CAPTION = 256
"""In characters."""


class Encoded(ModelSource):
    def __init__(
        self, inner: Source, options: EncodeOptions, settings: Settings, is_in_place: bool = False
    ) -> None:
        self._inner, self._batch_size = inner, options.samples_at_once
        self._models = Models(options, inner.info().models if isinstance(inner, WdsgenSet) else None)
        self._resolution_tags = list(options.targets)
        self._prepare = Preparer(
            options, self._models.stale, inner.reading.limits, self._models.multiple, self._models.sound_rate
        )
        spatial = parse_spatial(options.spatial)
        if isinstance(inner, WdsgenSet):
            require_known(spatial, {key for table in inner.union.tables for key in table.schema.fields})
            for table in inner.union.tables:
                spatial = table.schema.spatial | spatial
            self._prepare.ignores_stored_crop = any(table.schema.uncropped for table in inner.union.tables)
        # In place, the user's fields stay whole like the picture, and `decode` crops them to the latents.
        self._prepare.spatial = None if is_in_place else spatial
        if inner.cutter and options.runs_vae:
            inner.cutter = replace(inner.cutter, replaces_latents=True)
        self._take_from_inner()
        self.models, self.identities = self._models.described, self._models.identities
        names = {role: about.get("callable") or about["name"] for role, about in self.models.items()}
        tokenizer = self.models.get("text_encoder", {}).get("tokenizer")
        self._option_values = inner.option_values() | vars(options) | names | {"tokenizer": tokenizer}
        self._option_values["spatial"] = spatial or None
        self._model_hashes: dict[str, str] = {}

        # What a sample will take, of its own and as a share of what it took in the source.
        self._value_size = 2 if (settings.dtype or self._models.dtype_name) in ("float16", "bfloat16") else 4
        pixels = max((size[0] * size[1] for size in options.sizes), default=0)
        self._other_bytes = (pixels // 2 if options.keep_images else 0) + 8192
        # Jobs are cut without a look at the captions, so that editing one does not move the cuts.
        self._added = self._added_bytes(options.caption_variants)
        self._runs_text, self._has_clips = options.runs_text, bool(options.frames)
        frames = max(options.frames or [1])
        self._largest_input = max(3 * pixels * frames * len(options.targets), 1)
        self._first_chunks: Sequence[AnyChunk] = ()
        self._spread_chunks: list[AnyChunk] = []
        """In a dry run, some chunks from all over the source."""
        stored = settings.store_options(self._inner.image_format)
        self._estimate = Estimate(self._models, options, stored) if settings.dry_run else None
        self._keeps_input, self._is_in_place = not options.sizes, is_in_place
        self._least = min(settings.shard_size, _USUAL_SHARD) // _JOB_SAMPLES

    def chunks(self, listing: Listing, chunk_size: int) -> Iterable[AnyChunk]:
        # A line of prompt can grow a thousandfold, so the source is asked for chunks that much smaller.
        with warnings.catch_warnings(action="ignore"):  # the real listing repeats them
            trial = list(islice(deepcopy(self._inner).chunks(listing, chunk_size), 64))
        self._first_chunks = trial[:_SAMPLES_FOR_ESTIMATE]
        growth = sum(map(self._job_size, trial)) / max(sum(chunk.size for chunk in trial), 1)
        # By a power of two, so that fixing a file seldom moves the cuts.
        chunk_size = max(chunk_size >> round(math.log2(max(growth, 1))), 1)
        draws, self._spread_chunks = random.Random(0), []
        for number, chunk in enumerate(self._inner.chunks(listing, chunk_size)):
            if self._estimate:  # reservoir sampling
                place = number if number < _CAPTIONS_FOR_ESTIMATE else draws.randrange(number + 1)
                if place < _CAPTIONS_FOR_ESTIMATE:
                    self._spread_chunks[place : place + 1] = [chunk]
            wrapped: AnyChunk = chunk
            yield wrapped._replace(size=self._job_size(chunk), data=chunk)
        self._take_from_inner()

    def option_values(self) -> dict[str, Any]:
        return self._option_values

    def declared_options(self) -> Declared:
        return [*self._inner.declared_options(), *declared(EncodeOptions)]

    def stored_size(self, chunk: AnyChunk) -> int:
        return self._size(chunk.data, self._measured_bytes or self._estimated_bytes)

    def samples(self, chunks: Sequence[AnyChunk]) -> Iterator[LazySample]:
        samples = self._inner.samples([chunk.data for chunk in chunks])
        if not self._has_clips:
            return samples
        return (lazy._replace(load=partial(self._unless_too_short, lazy.load)) for lazy in samples)

    def _unless_too_short(self, load: Callable[[], Sample]) -> Sample:
        """A span that fills no clip is no fault of its file, so it is left out."""
        sample = load()
        if "start_time" in sample.columns and self.is_too_short(sample):
            return Sample({}, notes=[*sample.notes, TOO_SHORT], is_left_out=True)
        return sample

    def is_too_short(self, sample: Sample) -> bool:
        """Whether it has a video that fills none of the clip lengths."""
        return self._has_clips and self._prepare.is_too_short(sample)

    def input_hashes(self, sample: Sample) -> dict[str, int]:
        inputs = self._prepare.model_inputs(sample)
        return {role: value_hash(basis, inputs[role]) for role, basis in self._model_hashes.items()}

    def encode(
        self,
        samples: Iterable[LazySample],
        stored: Callable[[Position, Sample], StoredOutputs],
        *,
        is_probe: bool,
    ) -> Iterator[LazySample]:
        """Three things go on at once: threads decode, another runs the models, and the caller writes."""
        if is_probe:  # one sample at a time, as the first usable one is all that is wanted
            for batch in self._batches(self._inputs(samples, stored, threads=1, ahead=0), 1, remembers=False):
                yield from batch
            return
        threads = min(cpu_count(), MOST_THREADS) if self.root.is_local else MOST_THREADS
        ahead = min(2 * max(self._batch_size, threads), max(_HELD_BYTES // self._largest_input, 1))
        inputs = self._inputs(samples, stored, threads, ahead)
        batches = read_ahead(self._batches(inputs, self._batch_size, remembers=True))
        with closing(inputs), closing(batches):
            for batch in batches:
                yield from batch

    def use_bases(self, bases: Bases) -> None:
        self._model_hashes = {role: one["basis"][1] for role, one in bases.models.items()}
        self._models.use_bases(bases)

    def remember(self, manifest: Manifest, null: Null) -> None:
        self._models.remember(manifest, null)

    def info(self) -> SetInfo:
        return self._models.amend(self._inner.info())

    def _take_from_inner(self) -> None:
        """A source finds some of these out as it lists its chunks."""
        for name in (
            "kind",
            "looks_for",
            "root",
            "reading",
            "counts",
            "notes",
            "image_format",
            "optional",
            "basis",
            "split_options",
        ):
            setattr(self, name, getattr(self._inner, name))
        self._prepare.may_lack_caption = CAPTION in self.optional
        if LOSS_MASK in self.optional:
            self.optional = [*self.optional, *(f"loss_mask{tag}.png" for tag in self._resolution_tags if tag)]

    def _added_bytes(self, captions: float, further_images: float = 0) -> int:
        return self._models.values(captions, further_images) * self._value_size + self._other_bytes

    @cached_property
    def _estimated_bytes(self) -> int:
        """What the models add to a sample, going by how many captions and pictures the first samples have."""
        counts = []
        per_control = (
            max(self._option_values["frames"] or [1]) // 4 + 1
        )  # its latent frames, with the usual VAE
        with warnings.catch_warnings(action="ignore"), suppress(WdsgenError):  # the run reports all faults
            for lazy in islice(self._uncut().samples(self._first_chunks), _SAMPLES_FOR_ESTIMATE):
                sample = lazy.load()
                captions = len(self._prepare.captions(sample)) if self._runs_text else 1
                further = SampleFields(sample.fields, self.reading.limits).further_images()
                counts.append((captions, sum(per_control if is_control(key) else 1 for key in further)))
        return self._added_bytes(*np.mean(counts, axis=0).tolist()) if counts else self._added

    @cached_property
    def _measured_bytes(self) -> int | None:
        """What the models add to a sample, for a dry run, which can take the time to prepare some."""
        if not self._estimate or not self._spread_chunks:
            return None
        uncut = self._uncut()
        wanted = _SAMPLES_FOR_ESTIMATE * 4 if self._has_clips else _CAPTIONS_FOR_ESTIMATE
        chunks = random.Random(0).sample(self._spread_chunks, len(self._spread_chunks))[:wanted]
        each = wanted // len(chunks)

        def samples() -> Iterator[tuple[LazySample, bool]]:
            for number, chunk in enumerate(chunks):
                for place, lazy in enumerate(islice(uncut.samples([chunk]), each)):
                    yield lazy, place * len(chunks) + number < _SAMPLES_FOR_ESTIMATE

        return self.measured(samples())

    def measured(self, samples: Iterable[tuple[LazySample, bool]]) -> int | None:
        """The mean bytes that a sample gets. Each comes with whether to look at more than its captions."""
        assert self._estimate
        captions: list[list[str]] = []
        with warnings.catch_warnings(action="ignore"):  # the run reports all faults
            with suppress(WdsgenError):
                for lazy, is_prepared in samples:
                    with suppress(WdsgenError):
                        captions.append(self._measure(self._estimate, lazy, is_prepared))
            return self._estimate.sample_bytes(captions)

    def _measure(self, estimate: Estimate, lazy: LazySample, is_prepared: bool) -> list[str]:
        """Returns the sample's captions."""
        sample = lazy.load()
        if is_prepared and not sample.is_left_out:
            item = self._prepare(lazy, sample, StoredOutputs({}))
            if self._is_in_place:  # what the sample has is not written again
                new = {name: one for name, one in item.carried.fields.items() if name not in sample.fields}
                item.carried = replace(item.carried, fields=new)
            estimate.add(item, sample.fields if self._keeps_input and not self._is_in_place else {})
        return self._prepare.captions(sample)

    def _uncut(self) -> Source:
        """The source for an estimate. Its cutter would decode whole films."""
        source = copy(self._inner)
        source.cutter = None
        return source

    def _size(self, chunk: AnyChunk, added: int) -> int:
        return chunk.samples * added + chunk.size * self._keeps_input

    def _job_size(self, chunk: AnyChunk) -> int:
        size = max(self._size(chunk, self._added), chunk.samples * self._least)
        return max(size, chunk.size) if self._inner.cutter else size  # a longer video has more clips

    def _inputs(
        self,
        samples: Iterable[LazySample],
        stored: Callable[[Position, Sample], StoredOutputs],
        threads: int,
        ahead: int,
    ) -> Generator[Input | LazySample, None, None]:
        """Each sample ready for the models. Unusable ones are passed on, for the caller to judge."""

        def prepared(
            lazy: LazySample, sample: Sample, crops: dict[str, Size] | None = None
        ) -> tuple[Sample, Input | None]:
            if sample.is_left_out:
                return sample, None
            text_model = self._model_hashes.get("text_encoder", "")
            return sample, self._prepare(lazy, sample, stored(lazy.position, sample), text_model, crops)

        results = load_or_skip(samples, prepared, "skip", threads=threads, ahead=ahead)
        pair, crops = None, dict[str, Size]()
        with closing(results):
            for lazy, result in results:
                if not isinstance(result, Skip) and (item := result[1]) and item.pair is not None:
                    # A preference pair must fit one batch, so the loser takes the buckets of its winner.
                    if item.pair != pair:
                        pair, crops = item.pair, item.crops
                    elif item.crops != crops:
                        again = lazy._replace(load=partial(replace, result[0]))
                        [(_, result)] = load_or_skip([again], partial(prepared, crops=crops), "skip")
                if isinstance(result, Skip):
                    yield lazy._replace(load=unusable(result.cause))
                else:
                    yield result[1] or lazy._replace(load=partial(replace, result[0]))

    def _batches(
        self, inputs: Iterable[Input | LazySample], size: int, remembers: bool
    ) -> Iterator[list[LazySample]]:
        """Batches depend on the job alone, so that a job done again has the same bytes."""
        most = max(size, _WINDOW_SAMPLES) if self._runs_text and remembers else 1
        items: list[Input] = []
        rows: list[Arrays] = []
        held = 0
        for batch in self._by_bucket(inputs, size):
            if isinstance(batch, LazySample):
                yield [batch]
                continue
            rows += self._models.encode_pictures(batch)
            for item in batch:
                item.drop_pixels()
                length = max(map(len, item.captions), default=0)
                held += item.size + self._added * max(length // _USUAL_CAPTION, 1)
            items += batch
            if len(items) >= most or held > _WINDOW_BYTES:
                yield self._with_text(items, rows, remembers)
                items, rows, held = [], [], 0
        if items:
            yield self._with_text(items, rows, remembers)

    def _by_bucket(
        self, inputs: Iterable[Input | LazySample], size: int
    ) -> Iterator[list[Input] | LazySample]:
        waiting: dict[Any, list[Input]] = {}
        held: Counter[Any] = Counter()
        for item in inputs:
            if isinstance(item, LazySample):
                yield item
                continue
            waiting.setdefault(item.bucket, []).append(item)
            held[item.bucket] += item.size
            if len(waiting[item.bucket]) >= size // item.frames:
                del held[item.bucket]
                yield waiting.pop(item.bucket)
            while held.total() > _HELD_BYTES:
                [(fullest, _)] = held.most_common(1)
                del held[fullest]
                yield waiting.pop(fullest)
        yield from waiting.values()

    def _with_text(self, items: list[Input], rows: list[Arrays], remembers: bool) -> list[LazySample]:
        self._models.add_text(items, rows, remembers)
        return [
            LazySample(item.origin, partial(_sample, item.carried, arrays), item.position)
            for item, arrays in zip(items, rows, strict=True)
        ]


def _sample(carried: Sample, arrays: dict[str, np.ndarray]) -> Sample:
    for key, array in arrays.items():
        if fault := npy.non_finite(array):
            hint = " (some models overflow in --model-dtype float16)" if array.dtype == np.float16 else ""
            raise WdsgenError(f"the model gave {key} with {fault}{hint}")
    return replace(carried, fields=carried.fields | {f"{key}.npy": array for key, array in arrays.items()})
