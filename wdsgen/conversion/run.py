"""Running a conversion, from wherever an earlier run stopped."""

import json
import math
import os
import time
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from wdsgen import __version__
from wdsgen.codecs import npy
from wdsgen.conversion.converter import Converter, ConvertRequest, ProbeRequest, ProbeResult
from wdsgen.conversion.executor import Executor, open_executor
from wdsgen.conversion.finish import finish_set
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.jobs import CHUNKS_PER_SHARD, cut_jobs, split_of
from wdsgen.conversion.progress import receipts_of
from wdsgen.conversion.receipts import digest, receipt_name, standing_receipts
from wdsgen.conversion.report import Progress, Report
from wdsgen.conversion.settings import Settings
from wdsgen.format.manifest import WORK, Manifest
from wdsgen.format.null import Null, check_null, make_null
from wdsgen.runtime.errors import StorageError, WdsgenError, warn
from wdsgen.runtime.options import differences
from wdsgen.runtime.threads import cpu_count
from wdsgen.sources.base import InputChunk, Source
from wdsgen.sources.listing import Listing
from wdsgen.sources.tensors import load_tensors
from wdsgen.storage import urls
from wdsgen.storage.location import Location
from wdsgen.write.destination import Destination, alone_in


def run_conversion(
    source: Source, listing: Listing, dest: Location, settings: Settings, progress: Progress | None = None
) -> Report:
    started = time.monotonic()
    if listing.is_folder and listing.root.name_within(dest) is not None:
        raise WdsgenError(f"The source {listing.root} lies within DEST. Give the set a folder of its own.")
    with alone_in(dest):
        conversion = _Conversion(source, listing, dest, settings)
        manifest = conversion.finished() or conversion.run(progress or (lambda done, total: None))
    shards = [shard for split in manifest.splits.values() for shard in split.shards]
    for name, share in (settings.split or {}).items():
        if share and name not in manifest.splits:
            warn(f"No sample fell to the {name} split, so there is none. Give it a larger share.")
    return Report(
        kind=source.kind,
        dest=str(dest),
        samples={name: split.samples for name, split in manifest.splits.items()},
        shards=len(shards),
        size=sum(shard.size for shard in shards),
        skipped=manifest.provenance["skipped"],
        counts=manifest.provenance["counts"],
        reused=conversion.reused,
        seconds=round(time.monotonic() - started, 2),
    )


class _Conversion:
    def __init__(self, source: Source, listing: Listing, dest: Location, settings: Settings) -> None:
        self.reused = 0
        self._source, self._settings, self._dest = source, settings, dest
        self._destination = Destination(dest, overwrite=settings.overwrite)
        self._destination.require_ours()
        self._null = _given_null(settings, listing.root)
        self._chunks = list(source.chunks(listing, max(settings.shard_size // CHUNKS_PER_SHARD, 1)))
        if not self._chunks:
            raise WdsgenError(
                f"{listing.root} has no samples for {source.kind}, which takes {source.looks_for}."
            )
        source.counts["hidden files ignored"] += listing.ignored
        self._jobs = list(cut_jobs(self._chunks, settings))
        self._options = _plain({"from": source.kind, **settings.identity(), **vars(source.options)})
        basis = digest(__version__, self._options, _plain(source.basis), source.image_format, source.optional)
        self._digests = [digest(basis, job) for job, _ in self._jobs]
        nulls = [(key, npy.to_bytes(array)) for key, array in sorted(self._null.items())]
        self._fingerprint = digest(self._digests, nulls, settings.tolerance)

    def finished(self) -> Manifest | None:
        """The set, if this very conversion has made it already."""
        manifest = self._destination.manifest
        if manifest is None or self._settings.overwrite:
            return None
        shards = [shard for split in manifest.splits.values() for shard in split.shards]
        if manifest.provenance.get("fingerprint") != self._fingerprint:
            changes = differences(manifest.provenance.get("options", self._options), self._options)
            fault = f"made with other options ({changes})" if changes else "made from other input or settings"
        elif any(self._destination.sizes.get(shard.name) != shard.size for shard in shards):
            fault = "that has lost shards"
        else:
            self._destination.staging.remove_tree()
            self.reused = len(shards)
            return manifest
        raise WdsgenError(f"{self._dest} already holds a set {fault}. Pass --overwrite to replace it.")

    def run(self, progress: Progress) -> Manifest:
        source, settings = self._source, self._settings
        resumes = self._resumes()
        converter = Converter(source, settings, self._dest)
        with open_executor(
            converter,
            len(self._jobs),
            workers=settings.workers,
            ray=settings.ray,
            runs_models=source.runs_models,
        ) as pool:
            # Nothing at the destination changes until the source has shown a usable sample.
            splits = dict.fromkeys(job.split for job, _ in self._jobs)
            probes = {split: self._probe(pool, split) for split in splits}
            null = self._null or next(iter(probes.values())).info.null
            self._check(probes, null)
            tasks = [
                ConvertRequest(
                    job,
                    probes[job.split].fields,
                    digest(own, probes[job.split].fields),
                    pool.cores,
                )
                for (job, _), own in zip(self._jobs, self._digests, strict=True)
            ]
            kept = self._start(tasks, sorted({*splits, *(settings.split or ())}), resumes)
            if not settings.ray:
                tasks = _with_spare_cores(tasks, kept, settings.workers or cpu_count())
            builder = IndexBuilder(self._dest, source.counts)
            receipts = receipts_of(pool, tasks, kept, self._destination.staging, progress)
            for receipt, (_, numbers) in zip(receipts, self._jobs, strict=True):
                builder.add(receipt, numbers)
        provenance = {
            "command": "encode" if source.runs_models else "convert",
            "wdsgen": __version__,
            "source": str(source.root),
            "options": self._options,
            "fingerprint": self._fingerprint,
        }
        return finish_set(self._destination, builder, probes, null, provenance)

    def _resumes(self) -> bool:
        claim = self._destination.claim
        if claim is None or self._destination.manifest:
            return False
        if claim.get("options") == self._options:
            return True  # also under --overwrite, so that a killed command can be run again as it was
        if self._settings.overwrite or not any(name.endswith(".tar") for name in self._destination.sizes):
            return False
        changes = differences(claim["options"], self._options) if "options" in claim else "by a Writer"
        raise WdsgenError(
            f"{self._dest} holds unfinished work that was begun otherwise ({changes}). "
            "Run it as before to finish it, or pass --overwrite to start again."
        )

    def _probe(self, pool: Executor, split: str) -> ProbeResult:
        chunks: Sequence[InputChunk] = [
            chunk for chunk in self._chunks if split_of(chunk, self._settings) == split
        ]
        count = 1
        while True:
            [probe] = pool.map([ProbeRequest(chunks[:count])])
            chunks, count = chunks[count:], 4 * count
            if probe.fields or not chunks:
                return probe

    def _check(self, probes: dict[str, ProbeResult], null: Null) -> None:
        if not any(probe.fields for probe in probes.values()):
            advice = " Run without --on-error skip to see why." if self._settings.on_error == "skip" else ""
            raise WdsgenError(f"{self._source.root} has no usable sample for {self._source.kind}.{advice}")
        for split, probe in probes.items():
            if not probe.fields:
                warn(f"The {split} split has no usable sample, and is left out.")
            for field in probe.fields:
                if field.key == "text" and field.shape:
                    check_null(null, field.shape[1])

    def _start(self, tasks: Sequence[ConvertRequest], splits: list[str], resumes: bool) -> Collection[str]:
        """Claim the destination, and keep just those of an earlier run's jobs that this run would make."""
        claim = {"command": "convert", "splits": splits, "options": self._options}
        if not resumes:
            self._destination.clear(claim)
            return ()
        sizes, fingerprints = self._destination.sizes, [task.fingerprint for task in tasks]
        standing = standing_receipts(self._destination.staging, fingerprints, self._settings.tolerance)
        kept = {
            fingerprint: [shard.name for _, shard, _ in receipt.shards]
            for fingerprint, receipt in standing
            if all(sizes.get(shard.name) == shard.size for _, shard, _ in receipt.shards)
        }
        # Receipts go first, so that none ever vouches for a shard that another job has replaced.
        self._destination.remove_side_files(keep={f"{WORK}/{receipt_name(one)}" for one in kept})
        shards = [name for names in kept.values() for name in names]
        self._destination.remove_shards({*splits, *self._destination.claimed}, shards)
        self._destination.start(claim)
        self.reused = len(shards)
        return kept


def _with_spare_cores(tasks: list[ConvertRequest], kept: Collection[str], cores: int) -> list[ConvertRequest]:
    """The last jobs get more threads, for the cores that the other workers are about to leave idle."""
    sizes = [0 if task.fingerprint in kept else max(task.size, 1) for task in tasks]
    rests = reversed(list(accumulate(reversed(sizes))))
    shares = (math.ceil(cores * size / max(rest, 1)) for size, rest in zip(sizes, rests, strict=True))
    return [task._replace(cores=max(task.cores, share)) for task, share in zip(tasks, shares, strict=True)]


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
