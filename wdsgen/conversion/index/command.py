"""`index`: making other tools' tars a set, without changing them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from wdsgen import __version__
from wdsgen.conversion.index.earlier import EarlierIndex
from wdsgen.conversion.index.worker import ExpectedFields, ScanJob, Scanning
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.settings import Settings
from wdsgen.format.change import Change, SplitChange, whole_split_folder
from wdsgen.format.indexed_tars import shard_root_of, tars_folder
from wdsgen.format.manifest import Manifest
from wdsgen.format.paths import SCANS, check_split_name, private_folder
from wdsgen.format.privacy import folders_above
from wdsgen.format.publish import publish
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.splits import splits_of
from wdsgen.jobs.receipts import digest
from wdsgen.jobs.report import Progress, Report, report_of
from wdsgen.jobs.runner import WORTH_WORKERS, Runner
from wdsgen.jobs.samples import skipped_in, write_skipped
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.options import declared, option, take, takes
from wdsgen.sources.webdataset.samples import SUFFIXES
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Entry, Location, Options, Url
from wdsgen.write.destination import CLAIM, Destination, alone_in


@dataclass
class IndexOptions:
    index_url: Any = option(
        None, "The folder for the index. Default: that of the tars, which gains .wdsgen/."
    )
    split: str = option("train", "The split of tars whose names and folders do not tell it.")
    overwrite: bool = option(False, "Index anew, after a tar has changed or gone. Removed samples stay out.")


INDEX = [
    *declared(IndexOptions),
    *declared(Settings, "on_error", "workers", "max_pixels", "max_line_size", "max_array_size"),
]


@takes(INDEX)
def index(
    url: Url | Sequence[Url],
    *,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Read WebDataset tars once, check every sample, and write an index with which a `Loader` can use them.

    The report's `dest` is what to give the `Loader`. After an interruption, the same call goes on from
    the tars that were read. A later call adds the tars that are new, and keeps removals and added values.

    Args:
        url: A folder of tars, a pattern such as "s3://bucket/{000..099}.tar", or several.
    """
    started = time.monotonic()
    own, settings = take(IndexOptions, options), take(Settings, options)
    listing = Listing(url, storage_options)
    tars = _tars_by_split(listing, check_split_name(own.split))
    home = Confined(listing.root if own.index_url is None else own.index_url, storage_options)
    # The same call again, as at each start of a training script, finds its work done.
    call = digest(listing.root.address, tars, settings.tolerance)
    with alone_in(home):
        destination, reused = Destination(home, overwrite=own.overwrite), 0
        manifest = destination.base
        if own.overwrite or call not in manifest.provenance.get("calls", ()):
            shard_root, prefix = _place_of_tars(destination, listing.root, own.overwrite)
            root = tars_folder(home, shard_root)
            named = {name: [one._replace(name=prefix + one.name) for one in tars[name]] for name in tars}
            earlier = EarlierIndex(home, manifest, tars, own.overwrite)
            earlier.require_listed(named)
            ignored = {
                "hidden files ignored": listing.ignored,
                "other files ignored": len(listing.files) - sum(map(len, tars.values())),
            }
            folders = {
                name: private_folder() if earlier.has_split(name) else whole_split_folder(manifest, name)
                for name in tars
            }
            builder = IndexBuilder(home, folders, Counter(ignored))
            expectations, reused = _scan(root, named, settings, builder, earlier, progress)
            builder.hide(folders_above([root]))
            change = _change(builder, expectations, folders, root, earlier)
            change.agreed["foreign"], change.replaced["shard_root"] = True, shard_root
            if not own.overwrite:
                change.agreed["shard_root"] = shard_root
            # An overwrite would lose what another process removes or adds meanwhile.
            change.is_exclusive = own.overwrite and bool(manifest.splits)
            change.replaced |= _tally(
                builder, Manifest() if earlier.is_replaced else manifest, call, root, change
            )
            manifest = destination.commit(change)
        else:
            manifest = publish(home)
        (home / SCANS).remove_tree()
    report = report_of(
        "webdataset", home, manifest, tars, reused=reused, **manifest.provenance["calls"][call]
    )
    return replace(report, seconds=round(time.monotonic() - started, 2))


def _tars_by_split(listing: Listing, default: str) -> dict[str, list[Entry]]:
    entries = listing.ending(*SUFFIXES)
    if not entries:
        raise WdsgenError(
            f"{listing.root} has no *.tar files to index. `wdsgen convert` takes other layouts."
        )
    splits = splits_of(entry.name for entry in entries)
    tars: dict[str, list[Entry]] = {}
    for entry in sorted(entries, key=lambda entry: ("train", None, "val", "test").index(splits[entry.name])):
        tars.setdefault(splits[entry.name] or default, []).append(entry)
    return tars


def _place_of_tars(destination: Destination, tars: Location, overwrite: bool) -> tuple[str | None, str]:
    """The manifest's `shard_root`, and what to put before the tars' names to have them start from there."""
    home, manifest = destination.root, destination.base
    if not manifest.foreign and (manifest.splits or (home / CLAIM).entry()):
        raise WdsgenError(f"{home} holds a set that wdsgen wrote or began. Its own index cannot be replaced.")
    if not manifest.splits or overwrite:
        if tars.address != tars.url and tars.name_within(home) != "":
            raise WdsgenError(
                f"The index would have to keep the secret in {tars}. Give it as a storage option instead."
            )
        return shard_root_of(home, tars), ""
    root = tars_folder(home, manifest.shard_root)
    if (folder := tars.name_within(root)) is None:
        raise WdsgenError(
            f"The index in {home} is for tars in {root}, and {tars} is not there. See --index-url."
        )
    return manifest.shard_root, f"{folder}/" if folder else ""


def _scan(
    root: Location,
    tars: dict[str, list[Entry]],
    settings: Settings,
    builder: IndexBuilder,
    earlier: EarlierIndex,
    progress: Progress | None,
) -> tuple[dict[str, ExpectedFields], int]:
    """Read every tar, and give the builder those that the index lacks.

    Returns each split's expected fields, and how many tars an interrupted run had read already.
    """
    scanning = Scanning(root, settings.on_error, settings.reading.limits)
    expectations = {
        split: scanning.expected([one.name for one in entries]) for split, entries in tars.items()
    }
    jobs = []
    for split, expected in expectations.items():
        for entry in tars[split]:
            fingerprint = digest(__version__, root.address, entry, split, expected.identity)
            jobs.append(ScanJob(entry.name, entry.size, split, expected, fingerprint))
    placement = settings.placement(least_size=0 if settings.workers else WORTH_WORKERS)
    with Runner(scanning, builder.root, placement, tolerance=settings.tolerance) as runner:
        for number, receipt in enumerate(runner.run(jobs, SCANS, progress)):
            if not earlier.has_tar(jobs[number].split, jobs[number].name, receipt):
                builder.add(receipt, [number])
    return expectations, runner.reused


def _change(
    builder: IndexBuilder,
    expectations: dict[str, ExpectedFields],
    folders: Mapping[str, str],
    root: Location,
    earlier: EarlierIndex,
) -> Change:
    """Write the index of each split's new tars."""
    if not builder.indexes and not any(map(earlier.has_split, expectations)):
        (builder.root / SCANS).remove_tree()
        example = f" The first is {builder.skipped[0]}" if builder.skipped else ""
        raise WdsgenError(f"The tars in {root} have no usable sample.{example}")
    _require_unique_keys(builder, earlier)
    change = Change("index", {}, class_count=builder.class_count, overwrites=earlier.is_replaced)
    for name, expected in expectations.items():
        new = [builder.fragment(name, expected.stacked)] if name in builder.indexes else []
        if new or earlier.has_split(name):
            change.splits[name] = SplitChange(folders[name], is_whole=not earlier.has_split(name), new=new)
        else:
            warn(f"The {name} split has no usable sample, and is left out.")
    builder.counts["removed samples kept out"] = earlier.keep_removals(change)
    if earlier.is_replaced and not any(split.new for split in change.splits.values()):
        raise WdsgenError(
            f"Every sample of these tars was removed from {builder.root}. The index is as it was."
        )
    return change


def _require_unique_keys(builder: IndexBuilder, earlier: EarlierIndex) -> None:
    for split, index_writer in builder.indexes.items():
        repeat = builder.repeated_key(split) or earlier.repeated_key(split, index_writer.tables())
        if repeat:
            (builder.root / SCANS).remove_tree()
            raise WdsgenError(
                f"The key {repeat.key!r} is in the {split} split twice: at {repeat.first} and at "
                f"{repeat.second}. A key must name one sample. `wdsgen convert` makes a copy with new keys."
            )


def _tally(
    builder: IndexBuilder, base: Manifest, call: str, root: Location, change: Change
) -> dict[str, Any]:
    """The manifest's provenance and list of skipped samples, added to those of `base`."""
    earlier, origins = base.provenance, {one.origin for one in builder.skipped}
    skipped = [
        *builder.skipped,
        *(one for one in skipped_in(builder.root, base) if one.origin not in origins),
    ]
    calls = earlier.get("calls", {})
    if any(split.new and not split.is_whole for split in change.splits.values()):
        calls = {}  # they listed fewer tars than the split now has, so they must not pass for done
    provenance = {
        "command": "index",
        "wdsgen": __version__,
        "source": root.name,
        "skipped": len(skipped),
        "counts": dict(sorted((builder.counts + Counter(earlier.get("counts"))).items())),
        "calls": calls | {call: builder.tally()},
    }
    folder = next(iter(change.splits.values())).folder
    return {"provenance": provenance, "skipped": write_skipped(builder.root, folder, skipped)}
