"""From a source's chunks to a new fragment for each split, going on from wherever an earlier run stopped."""

import json
import math
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from wdsgen import __version__
from wdsgen.codecs.fields import Field
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor import npy
from wdsgen.conversion.cutting import chunk_size, split_of
from wdsgen.conversion.divide.files import rows_of
from wdsgen.conversion.divide.planning import Division
from wdsgen.conversion.hashes import chunk_hash
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.model_source import ModelSource
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.stored_options import stored_options
from wdsgen.conversion.update.reuse import Reuse
from wdsgen.conversion.worker import (
    Converter,
    ConvertRequest,
    ProbeRequest,
    ProbeResult,
    Wanted,
    Workspace,
)
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, check_null, make_null, write_null
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.tensors import load_tensors
from wdsgen.jobs.pools import Executor, open_executor
from wdsgen.jobs.receipts import digest, finished_jobs, receipt_shards
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import receipts_of
from wdsgen.jobs.skipped import write_skipped
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted, format_bytes
from wdsgen.runtime.cores import cpu_count
from wdsgen.runtime.errors import StorageError, WdsgenError, announce, warn
from wdsgen.runtime.options import defaults_of
from wdsgen.sources.base import ROW_BITS, InputChunk, SetInfo, Source
from wdsgen.storage import urls
from wdsgen.storage.location import Location

_ONLY_PLACE_SAMPLES = ("shard_size", "seed", "shuffle", "split", "batch_size")
"""Options that change no sample's content."""


@dataclass
class Selection:
    """The part of a source that an update writes."""

    wanted: dict[int, dict[int, Reuse]] = field(default_factory=dict)
    """By the chunk's number, and then by the sample's within it."""
    chunk_samples: dict[int, int] = field(default_factory=dict)
    """How many samples each of those chunks has in all."""
    tables: dict[str, Table] = field(default_factory=dict)
    """The set's splits."""
    fitting: Collection[str] = ()
    """The splits that keep some samples, whose fields the new ones must have."""

    def share(self, chunk: int) -> float:
        """How much of that chunk is wanted."""
        return len(self.wanted[chunk]) / max(self.chunk_samples[chunk], 1)


@dataclass
class Written:
    """What is on storage and ready for a commit."""

    fragments: dict[str, Fragment]
    info: SetInfo
    builder: IndexBuilder
    reused: int
    """The shards that an earlier run had finished."""


class Conversion:
    """A source that has been cut into chunks, and the settings to write it with.

    Attributes:
        options: Those that decide the shards' bytes, as JSON values.
        hashes: One for each chunk.
        fingerprint: Of all the input and all the options.
    """

    def __init__(
        self, source: Source, listing: Listing, settings: Settings, command: str | None = None
    ) -> None:
        self.source, self.settings, self._listing = source, settings, listing
        self.command = command or ("encode" if source.runs_models else "convert")
        self.null = _given_null(settings, listing.root)
        self.chunks = list(source.chunks(listing, chunk_size(settings)))
        if not self.chunks:
            raise WdsgenError(
                f"{listing.root} has no samples for {source.kind}, which takes {source.looks_for}."
            )
        source.counts["hidden files ignored"] += listing.ignored
        values = settings.identity() | source.option_values()
        defaults = defaults_of(Settings) | source.option_defaults()
        self.options = _plain(stored_options(source.kind, source.runs_models, values, defaults))
        models = _plain(source.models) if isinstance(source, ModelSource) else None
        stored_as = {name: value for name, value in self.options.items() if name not in _ONLY_PLACE_SAMPLES}
        self.content_basis = digest(stored_as, models, source.image_format, list(source.optional))
        basis = digest(self.content_basis, _plain(source.basis), settings.split)
        self.hashes = [chunk_hash(basis, chunk) for chunk in self.chunks]
        nulls = [(key, npy.to_bytes(array)) for key, array in sorted(self.null.items())]
        self.fingerprint = digest(self.options, self.hashes, nulls, settings.tolerance)

    @property
    def splits(self) -> list[str]:
        """Every split that a sample may go to."""
        own = {split_of(chunk, self.settings) for chunk in self.chunks}
        return _in_order({*own, *(self.settings.split or ())})

    def made(self, manifest: Manifest) -> bool:
        """Whether this very conversion has made that set."""
        provenance = manifest.provenance
        if not provenance.get("wdsgen", "").startswith("0.1."):
            return provenance.get("fingerprint") == self.fingerprint
        # The first release's hash of a source cannot be repeated, so only its options are compared.
        before = provenance.get("options")
        is_same = before is not None and all(self.options.get(name) == before[name] for name in before)
        if is_same:
            warn(
                "The set is from wdsgen 0.1, so changes to its source cannot be seen. "
                "--update would take them in."
            )
        return is_same

    def estimate(self, selection: Selection | None = None) -> tuple[int, int]:
        """About how many samples and bytes are to be written."""
        source, samples, size = self.source, 0.0, 0.0
        for number in selection.wanted if selection else range(len(self.chunks)):
            chunk, share = self.chunks[number], selection.share(number) if selection else 1
            samples += chunk.samples * share
            size += share * (source.stored_size(chunk) if isinstance(source, ModelSource) else chunk.size)
        return round(samples), round(size)

    def write(
        self,
        workspace: Workspace,
        progress: Progress,
        selection: Selection | None = None,
        *,
        keeps_hashes: bool = False,
        on_start: Callable[[], None] = lambda: None,
    ) -> Written:
        """Write the selected samples, or all.

        Args:
            keeps_hashes: Samples that come from a set stay tied to that set's source, for its next update.
            on_start: Is called once the source has shown a usable sample, before anything is written.
        """
        source, settings = self.source, self.settings
        numbers = sorted(selection.wanted) if selection else range(len(self.chunks))
        chunks = [_shrunk(self.chunks[n], selection, n) if selection else self.chunks[n] for n in numbers]
        division = Division(dict(zip(numbers, chunks, strict=True)), settings, progress)
        jobs = division.jobs()
        tasks = sum(job.shards for job, _ in jobs) if division.numbers else len(jobs)
        if source.runs_models and chunks:
            samples, size = self.estimate(selection)
            announce(
                f"Encoding about {counted(samples, 'sample')}, which will take about {format_bytes(size)}."
            )

        basis, old = None if keeps_hashes else self.content_basis, selection.tables if selection else {}
        converter = Converter(source, settings, workspace, basis, old)
        options: dict[str, Any] = {"workers": settings.workers, "ray": settings.ray if jobs else None}
        options["ray_gpus"] = settings.ray_gpus
        with open_executor(
            converter, tasks, runs_models=source.runs_models and bool(jobs), **options
        ) as executor:
            # Nothing at the destination changes until the source has shown a usable sample.
            splits = dict.fromkeys(job.split for job, _ in jobs) or ["train"]
            probes = {split: self._probe(executor, split, numbers, selection) for split in splits}
            info = next(
                (probe for probe in probes.values() if probe.fields), next(iter(probes.values()))
            ).info
            info = replace(info, null=self.null or info.null)
            self._check(probes, info.null, selection)

            on_start()
            wanted_rows = selection.wanted if selection else None
            division.run(executor, workspace.parts, self.chunks, self.hashes, wanted_rows)
            jobs = division.jobs() if division.numbers else jobs
            counts = selection.chunk_samples if selection else division.chunk_samples()

            requests, added = [], info.added_fields | _added_fields(old.values())
            # In a set of both pictures and videos, each sample has only one of them.
            optional = [
                *added,
                *sorted(targets({key for one in old.values() for key in one.split.partial_keys})),
            ]
            for job, own in jobs:
                fields = list((added | {one.key: one for one in probes[job.split].fields}).values())
                wanted = _wanted(selection, own, job.chunks)
                inputs = [(self.hashes[n], rows_of(chunk)) for n, chunk in zip(own, job.chunks, strict=True)]
                fingerprint = digest(__version__, self.options, inputs, fields, wanted, workspace.folders)
                requests.append(ConvertRequest(job, wanted, fields, optional, fingerprint, executor.cores))
            fingerprints = [request.fingerprint for request in requests]
            kept = finished_jobs(
                workspace.root, receipt_shards(workspace.receipts, fingerprints, settings.tolerance)
            )
            if not settings.ray:
                requests = _with_spare_cores(requests, kept, settings.workers or cpu_count())
            builder = IndexBuilder(workspace.root, workspace.folders, source.counts)
            receipts = receipts_of(executor, requests, kept, workspace.receipts, division.job_progress)
            for receipt, (_, own) in zip(receipts, jobs, strict=True):
                receipt.chunk_samples = list(map(counts.get, own, receipt.chunk_samples))
                builder.add(receipt, own, None if keeps_hashes else [self.hashes[number] for number in own])

        self._require_unchanged_source()
        fragments = {}
        for split in _in_order(builder.indexes):
            builder.require_unique_keys(split)
            fragments[split] = builder.fragment(split, (probes.get(split) or probes["train"]).stacked)
        return Written(fragments, info, builder, sum(kept.values()))

    def set_values(self, written: Written, root: Location, folder: str) -> dict[str, Any]:
        """The manifest's values for the set as a whole. It writes the files that they name."""
        info = written.info
        provenance = {
            "command": self.command,
            "wdsgen": __version__,
            "source": str(self.source.root),
            "options": self.options,
            "fingerprint": self.fingerprint,
        }
        models = _plain(info.models)
        return {
            "classes": info.classes,
            "null": write_null(root, folder, info.null),
            "latent_scale": info.latent_scale,
            "latent_shift": info.latent_shift,
            "models": models,
            "skipped": write_skipped(root, folder, written.builder.skipped),
            "provenance": provenance
            | info.provenance
            | ({"models": models} if models else {})
            | written.builder.tally(),
        }

    def _probe(
        self, executor: Executor, split: str, numbers: Sequence[int], selection: Selection | None
    ) -> ProbeResult:
        """The fields of a split, from the set if it keeps samples there, and else from the source."""
        if selection and (fitting := [name for name in selection.fitting if self._deals_to(split, name)]):
            table = selection.tables[fitting[0]]
            [probe] = executor.map([ProbeRequest([], None)])
            return probe._replace(
                fields=table.split.fields, stacked=table.fragments[0].groups[0].layout.stacked
            )
        left, count = [n for n in numbers if split_of(self.chunks[n], self.settings) == split], 1
        while True:
            some, left, count = left[:count], left[count:], 4 * count
            chunks = [self.chunks[number] for number in some]
            [probe] = executor.map([ProbeRequest(chunks, _wanted(selection, some, chunks))])
            if probe.fields or not left:
                return probe

    def _deals_to(self, own: str, split: str) -> bool:
        return split == own or (own == "train" and split in (self.settings.split or ()))

    def _check(self, probes: Mapping[str, ProbeResult], null: Null, selection: Selection | None) -> None:
        if not any(probe.fields for probe in probes.values()) and not (selection and selection.fitting):
            advice = " Run without --on-error skip to see why." if self.settings.on_error == "skip" else ""
            raise WdsgenError(f"{self.source.root} has no usable sample for {self.source.kind}.{advice}")
        for split, probe in probes.items():
            if not probe.fields and not selection:
                warn(f"The {split} split has no usable sample, and is left out.")
            for one in probe.fields:
                if one.key == "text" and one.shape:
                    check_null(null, one.shape[1])

    def _require_unchanged_source(self) -> None:
        """Samples from before and after a change to a file must not end up side by side."""
        changed = self._listing.changed_files() if self.source.kind != "wdsgen" else []
        # A chunk's repr has the name or the stamp of every file that is read for it.
        used = ascii(self.chunks) if changed else ""
        for entry in changed:
            if ascii(entry.name)[1:-1] in used or (entry.stamp and entry.stamp in used):
                raise WdsgenError(
                    f"{self.source.root / entry.name} changed while it was being converted, so nothing was "
                    "committed. Run the command again once it is at rest: the other shards are kept."
                )


def _in_order(splits: Collection[str]) -> list[str]:
    return sorted(splits, key=lambda name: (name != "train", name != "val", name))


def _shrunk(chunk: InputChunk, selection: Selection, number: int) -> InputChunk:
    """With the size of its wanted samples alone."""
    return chunk._replace(size=max(int(chunk.size * selection.share(number)), 1))


def _wanted(selection: Selection | None, numbers: Sequence[int], chunks: Sequence[InputChunk]) -> Wanted:
    if selection is None:
        return None
    return {
        place << ROW_BITS | within: selection.wanted[number][within]
        for place, (number, chunk) in enumerate(zip(numbers, chunks, strict=True))
        for within in rows_of(chunk) or selection.wanted[number]
    }


def _added_fields(tables: Collection[Table]) -> dict[str, Field]:
    return {
        key: field
        for table in tables
        for key, field in table.schema.fields.items()
        if key in table.split.added
    }


def _with_spare_cores(
    requests: list[ConvertRequest], kept: Collection[str], cores: int
) -> list[ConvertRequest]:
    """The last jobs get more threads, for the cores that the other workers are about to leave idle."""
    sizes = [0 if request.fingerprint in kept else max(request.size, 1) for request in requests]
    rests = reversed(list(accumulate(reversed(sizes))))
    shares = (math.ceil(cores * size / max(rest, 1)) for size, rest in zip(sizes, rests, strict=True))
    return [one._replace(cores=max(one.cores, share)) for one, share in zip(requests, shares, strict=True)]


def _given_null(settings: Settings, source_root: Location) -> Null:
    given = settings.null
    if isinstance(given, str | os.PathLike):
        location = Location(given, source_root.options)
        try:
            given = load_tensors(location, settings.reading.limits)
        except StorageError:
            raise
        except WdsgenError as error:
            raise WdsgenError(f"The null {location} cannot be used: {str(error).rstrip('.')}.") from None
    return {} if given is None else make_null(given)


def _plain(values: Any) -> Any:
    """As they come back from a manifest, and without secrets."""

    def name(value: Any) -> str:
        return (
            os.fspath(value)
            if isinstance(value, os.PathLike)
            else getattr(value, "__qualname__", None) or repr(value)
        )

    def redacted(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: redacted(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(redacted, value))
        return urls.redact(value) if isinstance(value, str) else value

    return redacted(json.loads(json.dumps(values, default=name)))
