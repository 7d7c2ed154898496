"""Running `convert`, `encode` or `merge` to a commit: of a new set, a replaced one or an updated one."""

import json
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from wdsgen.codecs.image.images import FRAMES_LEFT_OUT
from wdsgen.conversion.bases import Earlier
from wdsgen.conversion.cutting import cut_jobs
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.update.difference import Update
from wdsgen.conversion.workspace import Workspace
from wdsgen.conversion.writing import Conversion
from wdsgen.format.change import Change, SplitChange, whole_split_folder
from wdsgen.format.commit import clean_up_after_kill
from wdsgen.format.draft import Draft
from wdsgen.format.manifest import Manifest
from wdsgen.format.privacy import with_short_paths
from wdsgen.format.publish import publish, remove_files
from wdsgen.format.versions import newest_since
from wdsgen.inputs.listing import Listing
from wdsgen.jobs.receipts import SUFFIX, read_receipt
from wdsgen.jobs.report import Progress, Report, report_of, with_footage, with_pending
from wdsgen.jobs.runner import Runner, UnfinishedError
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import ConflictError, StorageError, WdsgenError, warn
from wdsgen.runtime.options import differences
from wdsgen.sources.base import Source
from wdsgen.storage.location import Location
from wdsgen.write.destination import CLAIM, CONVERSION, Destination, alone_in, read_json

Then = Callable[[Draft], tuple[int, list[Runner]]]
"""Adds computed values to a draft. It returns their number, and the runners to clean up after the commit."""


def run_conversion(
    source: Source,
    listing: Listing,
    dest: Location,
    settings: Settings,
    progress: Progress | None = None,
    command: str | None = None,
    then: Then | None = None,
    on_done: Callable[[Conversion], None] | None = None,
) -> Report:
    """Write a source to a set.

    Args:
        command: For the set's history, if it is neither convert nor encode.
        then: In an update, it adds further changes to the same version.
        on_done: Is called once the set is what the conversion makes.
    """
    started = time.monotonic()
    if listing.is_folder and listing.root.name_within(dest) is not None:
        raise WdsgenError(f"The source {listing.root} lies within DEST. Give the set a folder of its own.")
    with nullcontext() if settings.dry_run or settings.part else alone_in(dest):
        destination = Destination(dest, overwrite=settings.overwrite)
        destination.require_ours()
        conversion = Conversion(source, listing, settings, command, _earlier(destination, settings))
        try:
            if settings.update and destination.base.splits:
                report = _update(conversion, destination, progress, then)
            elif settings.dry_run:
                report = _estimate(conversion, dest)
            else:
                report = _convert(conversion, destination, progress)
        except UnfinishedError as unfinished:
            return replace(_estimate(conversion, dest), notes=[str(unfinished)])
        if on_done and not settings.dry_run:
            on_done(conversion)
    for name, share in (settings.split or {}).items():
        if share and name not in report.samples and not settings.dry_run:
            warn(f"No sample fell to the {name} split, so there is none. Give it a larger share.")
    if animations := report.counts.get(FRAMES_LEFT_OUT):
        warn(
            f"{counted(animations, 'image')} had several frames or pages, and only one of each was kept. "
            "To train on animations as clips, run `wdsgen encode --frames` on the original files. "
            "For decode(frames=), convert them to mp4 first, with ffmpeg for example."
        )
    report = replace(report, notes=source.notes, seconds=round(time.monotonic() - started, 2))
    return with_footage(report, dest) if report.version else report


def _earlier(destination: Destination, settings: Settings) -> Earlier:
    if destination.base.splits and not settings.overwrite:
        return Earlier(destination.base.models, destination.base.provenance)
    claim = read_json(destination.root / CLAIM) or {}
    return Earlier(claim.get("models", {}), claim)


def _report(conversion: Conversion, dest: Location, manifest: Manifest, reused: int | None) -> Report:
    """`reused` is None if all the shards were there already."""
    tally = {name: manifest.provenance[name] for name in ("skipped", "counts")}
    report = report_of(conversion.source.kind, dest, manifest, **tally)
    return with_pending(replace(report, reused=report.shards if reused is None else reused), dest, manifest)


def _estimate(conversion: Conversion, dest: Location) -> Report:
    """From the listing, and from a few samples where pictures are resized."""
    jobs = [job for job, _ in cut_jobs(conversion.chunks, conversion.settings, conversion.growth)]
    samples: dict[str, float] = {}
    for job in jobs:
        shares = (job.split == "train" and conversion.settings.split) or {job.split: 1}
        for name, share in shares.items():
            samples[name] = samples.get(name, 0) + job.samples * share
    return Report(
        kind=conversion.source.kind,
        dest=str(dest),
        samples={name: round(samples[name]) for name in conversion.splits if name in samples},
        shards=sum(job.shards for job in jobs),
        size=conversion.estimate()[1],
        counts=dict(sorted((+Counter(conversion.source.counts)).items())),
    )


def _update(
    conversion: Conversion, destination: Destination, progress: Progress | None, then: Then | None
) -> Report:
    update = Update(conversion, destination, progress)
    if conversion.settings.dry_run:
        report = _report(conversion, destination.root, destination.base, 0)
        return replace(report, samples=update.samples, changes=update.changes, version=None)
    draft = Draft(destination.root, destination.base)
    runner = update.stage(draft)
    computed, runners = then(draft) if then else (0, [])
    changes = update.changes | ({"computed": computed} if computed else {})
    summary = {name: count for name, count in changes.items() if name != "unchanged"}
    reused = 0 if draft.is_empty else runner.reused_shards
    manifest = draft.commit(f"{conversion.command} --update", summary)
    for one in (runner, *runners):
        one.clean_up()
    return replace(_report(conversion, destination.root, manifest, reused), changes=changes)


def _convert(conversion: Conversion, destination: Destination, progress: Progress | None) -> Report:
    root, base, settings = destination.root, destination.base, conversion.settings
    if base.splits and not settings.overwrite:
        manifest = publish(root)
        _require_same(conversion, root, manifest)
        clean_up_after_kill(root, manifest)
        (root / CONVERSION).remove_tree()
        return _report(conversion, root, manifest, None)

    is_stale = _has_other_work(conversion, root)
    for split in conversion.splits:
        destination.require_room(split)
    folders = {split: whole_split_folder(base, split) for split in conversion.splits}

    def claim() -> None:
        if is_stale and newest_since(root, base) is base:
            _discard_work(root)
        (root / CLAIM).write(json.dumps(conversion.bases.claim(conversion.options)).encode())

    try:
        written = conversion.write(Workspace(root, CONVERSION, folders), progress, on_start=claim)
        added = written.info.added
        splits = {
            name: SplitChange(folders[name], is_whole=True, new=[fragment], added=added.get(name, {}))
            for name, fragment in written.fragments.items()
        }
        change = Change(conversion.command, splits, {"foreign": False}, overwrites=settings.overwrite)
        change.replaced = conversion.set_values(written, root, folders[next(iter(splits))])
        change.class_count, change.is_exclusive = written.builder.class_count, not settings.overwrite
        manifest, reused = destination.commit(change), written.runner.reused_shards
        written.runner.clean_up()
    except (ConflictError, StorageError):
        # Ranks on several machines may all call convert. The set that one commits serves the rest too.
        manifest, reused = newest_since(root, base), None
        if manifest is base or not conversion.has_made(manifest):
            raise
        publish(root)
        (root / CONVERSION).remove_tree()
    return _report(conversion, root, manifest, reused)


def _require_same(conversion: Conversion, root: Location, manifest: Manifest) -> None:
    """Without --overwrite or --update, a set that is there must be the one that this conversion makes."""
    if not conversion.has_made(manifest):
        before = with_short_paths(manifest.provenance.get("options", conversion.options))
        changes = differences(*map(conversion.bases.comparable, (before, conversion.options)))
        fault = f"made with other options ({changes})" if changes else "made from other input or settings"
        others = sorted(conversion.bases.models.keys() - conversion.bases.kept)
        if others and not changes:
            fault = f"made with another {' and '.join(others).replace('_', ' ')}"
        raise WdsgenError(
            f"{root} already holds a set {fault}. "
            "Pass --update to bring it in line, or --overwrite to replace it."
        )
    sizes = {
        f"{name}/{entry.name}": entry.size for name in manifest.splits for entry in (root / name).files()
    }
    shards = [
        shard for split in manifest.splits.values() for one in split.fragments(root) for shard in one.shards
    ]
    if any(sizes.get(shard.name) != shard.size for shard in shards if not shard.is_hidden):
        raise WdsgenError(f"{root} already holds a set that has lost shards. Pass --overwrite to replace it.")


def _has_other_work(conversion: Conversion, root: Location) -> bool:
    """Whether a conversion with other options has left work here, which only --overwrite drops."""
    claim = read_json(root / CLAIM)
    comparable = conversion.bases.comparable
    if claim is None or comparable(claim.get("options", {})) == comparable(conversion.options):
        return False  # also under --overwrite, so that a killed command can be run again as it was
    has_shards = any(name.endswith(SUFFIX) for name in (root / CONVERSION).children())
    if has_shards and not conversion.settings.overwrite:
        raise WdsgenError(
            f"{root} holds unfinished work that was begun otherwise "
            f"({differences(claim.get('options', {}), conversion.options)}). "
            "Run it as before to finish it, or pass --overwrite to start again."
        )
    return True


def _discard_work(root: Location) -> None:
    """Free the disk of an abandoned conversion's shards now, rather than at the commit."""
    newest = publish(root)
    names = [name for name in (root / CONVERSION).children() if name.endswith(SUFFIX)]
    for receipt in filter(None, (read_receipt(root / CONVERSION / name) for name in names)):
        # A shard in any other folder than these has been committed since.
        staged = [
            shard.name
            for split, shard, _ in receipt.shards
            if shard.name.startswith(f"{whole_split_folder(newest, split)}/")
        ]
        remove_files(root, staged)
    (root / CONVERSION).remove_tree()
