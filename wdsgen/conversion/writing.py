"""From a source's chunks to a new fragment for each split, going on from wherever an earlier run stopped."""

import json
import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

from wdsgen import __version__
from wdsgen.codecs.fields import Field
from wdsgen.codecs.optional import targets
from wdsgen.codecs.tensor import npy
from wdsgen.conversion.bases import Bases, Earlier
from wdsgen.conversion.cutting import ChunkRun, chunk_size, split_of
from wdsgen.conversion.divide.files import rows_of
from wdsgen.conversion.divide.planning import Division
from wdsgen.conversion.growth import measure_growth
from wdsgen.conversion.hashes import chunk_hash
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.model_source import ModelSource, with_tiling
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.stored_options import stored_options
from wdsgen.conversion.update.reuse import Reuse
from wdsgen.conversion.worker import ProbeResult, RecordMaker, ShardJob, Wanted, probe
from wdsgen.conversion.workspace import Workspace
from wdsgen.format.fragments import Fragment
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, check_null, make_null, write_null
from wdsgen.format.privacy import folders_above, paths_in, with_short_paths
from wdsgen.format.producers import MODEL, Producer
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.tensors import load_tensors
from wdsgen.jobs.pools import Placement
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress
from wdsgen.jobs.runner import Runner
from wdsgen.jobs.samples import Position, write_skipped
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted, format_bytes
from wdsgen.runtime.errors import StorageError, WdsgenError, announce, warn
from wdsgen.runtime.options import declared
from wdsgen.sources.base import AnyChunk, SetInfo, Source
from wdsgen.storage import urls
from wdsgen.storage.location import Location

OWN_NULL = "own_null"
"""In the provenance: the null was given to the conversion, and is not the source's."""
_TOLERANCE = ("on_error", "max_pixels", "max_line_size", "max_array_size")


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
    runner: Runner
    """It knows what an earlier run had finished, and what to delete after the commit."""


class Conversion:
    """A source that has been cut into chunks, and the settings to write it with.

    Attributes:
        options: Those that decide the shards' bytes, as a manifest records them.
        full_options: The same, with their paths in full.
        hashes: One for each chunk.
        fingerprint: Of all the input and all the options.
    """

    def __init__(
        self,
        source: Source,
        listing: Listing,
        settings: Settings,
        command: str | None = None,
        earlier: Earlier | None = None,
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
        options = {one.name: one for one in (*declared(Settings), *source.declared_options())}
        values = settings.option_values() | source.option_values()
        self.full_options = plain_values(stored_options(source.kind, source.runs_models, values, options))
        self.options = with_short_paths(self.full_options)
        models = plain_values(source.models) if isinstance(source, ModelSource) else None
        placing = [name for name, one in options.items() if one.metadata["affects"] == "placement"]
        identities = source.identities if isinstance(source, ModelSource) else {}
        formats = source.image_format, list(source.optional)
        self.bases = Bases(self.full_options, placing, models, identities, formats, earlier or Earlier())
        if isinstance(source, ModelSource):
            source.use_bases(self.bases)
        self.content_basis = self.bases.content
        basis = digest(self.content_basis, plain_values(source.basis), settings.split)
        self.hashes = [chunk_hash(basis, chunk) for chunk in self.chunks]
        nulls = [(key, npy.to_bytes(array)) for key, array in sorted(self.null.items())]
        self.fingerprint = digest(self.bases.deciding, self.hashes, nulls, settings.tolerance)
        self._plain_fingerprint = digest(self.bases.earlier_options, self.hashes, nulls, settings.tolerance)

    def has_made(self, manifest: Manifest) -> bool:
        """Whether a set is what this conversion makes."""
        has_identities = "basis" in manifest.provenance
        expected = self.fingerprint if has_identities else self._plain_fingerprint
        return manifest.provenance.get("fingerprint") == expected

    @property
    def splits(self) -> list[str]:
        """Every split that a sample may go to."""
        own = {split_of(chunk, self.settings) for chunk in self.chunks}
        return _in_order({*own, *(self.settings.split or ())})

    @cached_property
    def growth(self) -> float:
        """The stored bytes for each byte of a chunk."""
        return measure_growth(self.source, self.chunks, self.settings)

    def estimate(self, selection: Selection | None = None) -> tuple[int, int]:
        """About how many samples and bytes are to be written."""
        source, samples, size = self.source, 0.0, 0.0
        for number in selection.wanted if selection else range(len(self.chunks)):
            chunk, share = self.chunks[number], selection.share(number) if selection else 1
            samples += chunk.samples * share
            size += share * (source.stored_size(chunk) if isinstance(source, ModelSource) else chunk.size)
        return round(samples), round(size * self.growth)

    def write(
        self,
        workspace: Workspace,
        progress: Progress | None,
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
        if selection:
            chunks = {
                number: _shrunk(self.chunks[number], selection, number) for number in sorted(selection.wanted)
            }
        else:
            chunks = dict(enumerate(self.chunks))
        division = Division(chunks, settings, progress, self.growth if chunks else 1)
        runs = division.jobs()
        if source.runs_models and chunks:
            samples, size = self.estimate(selection)
            announce(
                f"Encoding about {counted(samples, 'sample')}, which will take about {format_bytes(size)}."
            )
        basis, old = None if keeps_hashes else self.content_basis, selection.tables if selection else {}
        runner = Runner(
            RecordMaker(source, settings, workspace, basis, old),
            workspace.root,
            settings.placement(source.runs_models) if runs else Placement(),
            tolerance=settings.tolerance,
            most_jobs=sum(run.shards for run, _ in runs) if division.numbers else len(runs),
        )
        with runner:
            # Nothing at the destination changes until the source has shown a usable sample.
            splits = dict.fromkeys(run.split for run, _ in runs) or ["train"]
            probes = {split: self._probe(runner, split, list(chunks), selection) for split in splits}
            info = max(probes.values(), key=lambda probed: bool(probed.fields)).info
            info = replace(info, null=self.null or info.null)
            self._check(probes, info.null, selection)
            on_start()

            if division.numbers:
                division.run(
                    runner, workspace, self.chunks, self.hashes, selection.wanted if selection else None
                )
                runs = division.jobs()
            jobs = [self._job(run, own, probes[run.split], info, workspace, selection) for run, own in runs]
            counts = selection.chunk_samples if selection else division.chunk_samples()
            builder = IndexBuilder(workspace.root, workspace.folders, source.counts)
            receipts = runner.run(jobs, workspace.receipts, division.later_progress, settings.part)
            for receipt, (_, own) in zip(receipts, runs, strict=True):
                # A job that has only a part of a chunk cannot tell how many samples all of it has.
                receipt.result = list(map(counts.get, own, receipt.result))
                builder.add(receipt, own, None if keeps_hashes else [self.hashes[number] for number in own])
        if chunks:
            self._require_unchanged_source()
        builder.hide(folders_above([source.root, *map(Location, paths_in(self.full_options))]))
        fragments = {}
        for split in _in_order(builder.indexes):
            builder.require_unique_keys(split)
            fragments[split] = builder.fragment(split, probes.get(split, next(iter(probes.values()))).stacked)
        return Written(fragments, info, builder, runner)

    def set_values(self, written: Written, root: Location, folder: str) -> dict[str, Any]:
        """The manifest's values for the set as a whole. It writes the files that they name."""
        info = written.info
        provenance: dict[str, Any] = {
            "command": self.command,
            "wdsgen": __version__,
            "source": self.source.root.enclosing.name,
            "options": self.options,
            "fingerprint": self.fingerprint,
            "tolerance": {name: getattr(self.settings, name) for name in _TOLERANCE},
        }
        if self.null:
            provenance[OWN_NULL] = True
        if self.bases.record:
            provenance["basis"] = self.bases.record
        models = with_tiling(plain_values(info.models), written.builder.counts)
        return {
            "classes": info.classes,
            "null": write_null(root, folder, info.null),
            "latent_scale": info.latent_scale,
            "latent_shift": info.latent_shift,
            "models": models,
            "producers": self._inherited(info),
            "skipped": write_skipped(root, folder, written.builder.skipped),
            "provenance": provenance
            | info.provenance
            | ({"models": models} if models else {})
            | written.builder.tally(),
        }

    def _inherited(self, info: SetInfo) -> dict[str, Producer]:
        """What added values to a set that is the source. New samples get theirs from that set too."""
        running = self.source.models if isinstance(self.source, ModelSource) else {}
        kept = {
            key: one
            for key, one in info.producers.items()
            if one.kind != MODEL or one.name in info.models.keys() - running
        }
        return kept if self.command == "merge" else {key: replace(one, scope={}) for key, one in kept.items()}

    def _job(
        self,
        run: ChunkRun,
        numbers: Sequence[int],
        probed: ProbeResult,
        info: SetInfo,
        workspace: Workspace,
        selection: Selection | None,
    ) -> ShardJob:
        """`numbers` are those of the run's chunks in the source."""
        old = selection.tables.values() if selection else ()
        added = info.added_fields | _added_fields(old)
        # In a set of both pictures and videos, each sample has only one of them.
        optional = [*added, *sorted(targets({key for table in old for key in table.split.partial_keys}))]
        fields = list((added | {one.key: one for one in probed.fields}).values())
        wanted = _wanted(selection, numbers, run.chunks)
        inputs = [(self.hashes[n], rows_of(chunk)) for n, chunk in zip(numbers, run.chunks, strict=True)]
        fingerprint = digest(__version__, self.bases.deciding, inputs, fields, wanted, workspace.folders)
        return ShardJob(run, wanted, fields, optional, fingerprint)

    def _probe(
        self, runner: Runner, split: str, numbers: Sequence[int], selection: Selection | None
    ) -> ProbeResult:
        """The fields of a split, from the set if it keeps samples there, and else from the source."""
        if selection and (fitting := [name for name in selection.fitting if self._deals_to(split, name)]):
            table = selection.tables[fitting[0]]
            return runner.ask(partial(probe, [], None))._replace(
                fields=table.split.fields, stacked=table.fragments[0].groups[0].layout.stacked
            )
        left, count = [n for n in numbers if split_of(self.chunks[n], self.settings) == split], 1
        while True:
            some, left, count = left[:count], left[count:], 4 * count
            chunks = [self.chunks[number] for number in some]
            probed = runner.ask(partial(probe, chunks, _wanted(selection, some, chunks)))
            if probed.fields or not left:
                return probed

    def _deals_to(self, own: str, split: str) -> bool:
        return split == own or (own == "train" and split in (self.settings.split or ()))

    def _check(self, probes: Mapping[str, ProbeResult], null: Null, selection: Selection | None) -> None:
        if not any(probed.fields for probed in probes.values()) and not (selection and selection.fitting):
            advice = " Run without --on-error skip to see why." if self.settings.on_error == "skip" else ""
            raise WdsgenError(f"{self.source.root} has no usable sample for {self.source.kind}.{advice}")
        for split, probed in probes.items():
            if not probed.fields and not selection:
                warn(f"The {split} split has no usable sample, and is left out.")
            for one in probed.fields:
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


def _shrunk(chunk: AnyChunk, selection: Selection, number: int) -> AnyChunk:
    """The chunk, with the size of its wanted samples alone."""
    return chunk._replace(size=max(int(chunk.size * selection.share(number)), 1))


def _wanted(selection: Selection | None, numbers: Sequence[int], chunks: Sequence[AnyChunk]) -> Wanted:
    if selection is None:
        return None
    return {
        Position(place, within): selection.wanted[number][within]
        for place, (number, chunk) in enumerate(zip(numbers, chunks, strict=True))
        for within in rows_of(chunk) or selection.wanted[number]
    }


def _added_fields(tables: Collection[Table]) -> dict[str, Field]:
    return {one.key: one for table in tables for one in table.split.fields if one.key in table.split.added}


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


def plain_values(values: Any) -> Any:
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
