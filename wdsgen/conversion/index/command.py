"""`index`: making other tools' tars a set, without changing them."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from wdsgen import __version__
from wdsgen.conversion.index.worker import ExpectedFields, Scanner, ScanRequest
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.settings import Settings
from wdsgen.format.change import Change, SplitChange, whole_split_folder
from wdsgen.format.paths import HOME, check_split_name
from wdsgen.format.publish import publish
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.splits import splits_of
from wdsgen.jobs.pools import open_executor
from wdsgen.jobs.receipts import digest, reusable_receipts
from wdsgen.jobs.report import Progress, Report
from wdsgen.jobs.runner import receipts_of
from wdsgen.jobs.skipped import read_skipped, write_skipped
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.sources.webdataset.samples import SUFFIXES
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Entry, Location, Options, Url
from wdsgen.write.destination import CLAIM, Destination, alone_in

_SCANS = f"{HOME}/scans"
"""For receipts. In the usual folder of unfinished work, they would make the tars look like half a set."""


def index(
    url: Url | Sequence[Url],
    *,
    index_url: Url | None = None,
    split: str = "train",
    on_error: str = "stop",
    overwrite: bool = False,
    workers: int | None = None,
    max_pixels: int = Settings.max_pixels,
    max_line_size: int | str = Settings.max_line_size,
    max_array_size: int | str = Settings.max_array_size,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> Report:
    """Read WebDataset tars once, check every sample, and write an index with which a `Loader` can use them.

    The report's `dest` is what to give the `Loader`. After an interruption, the same call goes on from
    the tars that were read.

    Args:
        url: A folder of tars, a pattern such as "s3://bucket/{000..099}.tar", or several.
        index_url: The folder for the index. By default it is the tars' own, which gains `.wdsgen/`.
        split: Of tars whose names and folders tell none. A later call can add another split.
        on_error: At an unusable sample or a damaged tar: "stop", or "skip" it and list it.
        overwrite: Replace the index that is there.
    """
    started = time.monotonic()
    settings = Settings(
        workers=workers,
        on_error=on_error,
        max_pixels=max_pixels,
        max_line_size=max_line_size,
        max_array_size=max_array_size,
    )
    listing = Listing(url, storage_options)
    tars = _tars_by_split(listing, check_split_name(split))
    home = Confined.at(listing.root) if index_url is None else Confined(index_url, storage_options)
    # The same call again, as at each start of a training script, finds its work done.
    call = digest(str(listing.root), tars, settings.tolerance)
    with alone_in(home):
        destination, reused = Destination(home, overwrite=overwrite), 0
        manifest = destination.base
        if overwrite or call not in manifest.provenance.get("calls", ()):
            shard_root, folder = _place_of_tars(destination, listing.root, list(tars), overwrite)
            root = Location(shard_root or home.url, storage_options)
            named = {name: [one._replace(name=folder + one.name) for one in tars[name]] for name in tars}
            ignored = {
                "hidden files ignored": listing.ignored,
                "other files ignored": len(listing.files) - sum(map(len, tars.values())),
            }
            folders = {name: whole_split_folder(manifest, name) for name in tars}
            builder = IndexBuilder(home, folders, Counter(ignored))
            expectations, reused = _scan(
                root, named, settings, builder, progress or (lambda done, total: None)
            )
            change = _change(builder, expectations, folders, root)
            change.agreed, change.overwrites = {"foreign": True, "shard_root": shard_root}, overwrite
            change.replaced = _tally(builder, {} if overwrite else manifest.provenance, call, root, change)
            manifest = destination.commit(change)
        else:
            manifest = publish(home)
        (home / _SCANS).remove_tree()
    made = {name: manifest.splits[name] for name in tars if name in manifest.splits}
    return Report(
        kind="webdataset",
        dest=str(home),
        samples={name: split.samples for name, split in made.items()},
        shards=sum(split.shards for split in made.values()),
        size=sum(split.size for split in made.values()),
        reused=reused,
        seconds=round(time.monotonic() - started, 2),
        version=manifest.version,
        **manifest.provenance["calls"][call],
    )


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


def _place_of_tars(
    destination: Destination, tars: Location, splits: list[str], overwrite: bool
) -> tuple[str | None, str]:
    """The manifest's `shard_root`, and what to put before the tars' names to have them start from there."""
    home, manifest = destination.root, destination.base
    if not manifest.foreign and (manifest.splits or (home / CLAIM).entry()):
        raise WdsgenError(f"{home} holds a set that wdsgen wrote or began. Its own index cannot be replaced.")
    if not manifest.splits or overwrite:
        is_elsewhere = tars.name_within(home) != ""
        if is_elsewhere and str(tars) != tars.url:
            raise WdsgenError(
                f"The index would have to keep the secret in {tars}. Give it as a storage option instead."
            )
        return tars.url if is_elsewhere else None, ""
    if taken := [name for name in splits if name in manifest.splits]:
        raise WdsgenError(
            f"{home} already has an index of a {taken[0]} split. "
            "Pass --overwrite to replace the whole index, or --split to add another split."
        )
    root = Location(manifest.shard_root) if manifest.shard_root else home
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
    progress: Progress,
) -> tuple[dict[str, ExpectedFields], int]:
    """Fill the builder. Gives each split's expected fields, and how many tars an earlier run had scanned."""
    folder = builder.root / _SCANS
    scanner = Scanner(root, settings, folder)
    expectations = {
        split: scanner.expected([entry.name for entry in entries]) for split, entries in tars.items()
    }
    tasks = [
        ScanRequest(
            entry.name,
            entry.size,
            split,
            expected,
            digest(__version__, str(root), entry, split, expected.identity),
        )
        for split, expected in expectations.items()
        for entry in tars[split]
    ]
    kept = {one for one, _ in reusable_receipts(folder, (t.fingerprint for t in tasks), settings.tolerance)}
    sizes = [task.size for task in tasks if task.fingerprint not in kept]
    # A worker takes longer to start than a few megabytes take to read.
    count = len(sizes) if sum(sizes) > 16 << 20 or settings.workers else 1
    with open_executor(scanner, count, workers=settings.workers) as pool:
        tasks = [task._replace(cores=pool.cores) for task in tasks]
        for number, receipt in enumerate(receipts_of(pool, tasks, kept, folder, progress)):
            builder.add(receipt, [number])
    return expectations, len(kept)


def _change(
    builder: IndexBuilder, expectations: dict[str, ExpectedFields], folders: Mapping[str, str], root: Location
) -> Change:
    """Write the scanned splits' indexes."""
    if not builder.indexes:
        (builder.root / _SCANS).remove_tree()
        example = f" The first is {builder.skipped[0]}" if builder.skipped else ""
        raise WdsgenError(f"The tars in {root} have no usable sample.{example}")
    splits = {}
    for name, expected in expectations.items():
        if name in builder.indexes:
            splits[name] = SplitChange(
                folders[name], is_whole=True, new=[builder.fragment(name, expected.stacked)]
            )
        else:
            warn(f"The {name} split has no usable sample, and is left out.")
    return Change("index", splits, class_count=builder.class_count)


def _tally(
    builder: IndexBuilder, earlier: Mapping[str, Any], call: str, root: Location, change: Change
) -> dict[str, Any]:
    """The manifest's provenance and list of skipped samples, with those of the `earlier` calls."""
    skipped = builder.skipped + (read_skipped(builder.root) if earlier.get("skipped") else [])
    provenance = {
        "command": "index",
        "wdsgen": __version__,
        "source": str(root),
        "skipped": len(skipped),
        "counts": dict(sorted((builder.counts + Counter(earlier.get("counts"))).items())),
        "calls": earlier.get("calls", {}) | {call: builder.tally()},
    }
    folder = next(iter(change.splits.values())).folder
    return {"provenance": provenance, "skipped": write_skipped(builder.root, folder, skipped)}
