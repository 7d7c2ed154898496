"""`index`: making other tools' tars a set, without changing them."""

import time
from collections import Counter
from collections.abc import Sequence

from xxhash import xxh3_128_hexdigest

from wdsgen import __version__
from wdsgen.conversion.pool import open_pool
from wdsgen.conversion.report import Progress, Report
from wdsgen.conversion.scanning import Layout, Scan, Scanner, Tar
from wdsgen.conversion.settings import Settings
from wdsgen.conversion.skipped import read_skipped, write_skipped
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.shards.destination import Destination, check_split_name
from wdsgen.shards.index import write_index
from wdsgen.shards.manifest import Manifest
from wdsgen.shards.schema import Schema
from wdsgen.sources.listing import Listing
from wdsgen.sources.splits import splits_of
from wdsgen.sources.tar_samples import SUFFIXES
from wdsgen.storage.location import Entry, Location, Options, Url

Scans = dict[str, tuple[Layout, list[Scan]]]
"""By split."""


def index(
    url: Url | Sequence[Url],
    *,
    index_url: Url | None = None,
    split: str = "train",
    on_error: str = "stop",
    overwrite: bool = False,
    workers: int | None = None,
    max_pixels: int = Settings.max_pixels,
    max_array_size: int | str = Settings.max_array_size,
    storage_options: Options = None,
    progress: Progress | None = None,
) -> Report:
    """Read WebDataset tars once, check every sample, and write an index with which a `Loader` can use them.

    The report's `dest` is what to give the `Loader`.

    Args:
        url: A folder of tars, a pattern such as "s3://bucket/{000..099}.tar", or several.
        index_url: The folder for the index. By default it is the tars' own, which gains `.wdsgen/`.
        split: Of tars whose names and folders tell none. A later call can add another split.
        on_error: At an unusable sample or a damaged tar: "stop", or "skip" it and list it.
        overwrite: Replace the index that is there.
    """
    started = time.monotonic()
    settings = Settings(
        workers=workers, on_error=on_error, max_pixels=max_pixels, max_array_size=max_array_size
    )
    listing = Listing(url, storage_options)
    tars = _tars_by_split(listing, check_split_name(split))
    home = listing.root if index_url is None else Location(index_url, storage_options)
    destination = Destination(home, overwrite=overwrite)
    # The same call again, as at each start of a training script, finds its work done.
    call = xxh3_128_hexdigest(ascii((str(listing.root), tars, settings.tolerance)).encode())
    manifest = destination.manifest
    if overwrite or manifest is None or call not in manifest.provenance.get("calls", ()):
        manifest, folder = _manifest_to_extend(destination, listing.root, list(tars), overwrite)
        root = Location(manifest.shard_root, storage_options) if manifest.shard_root else home
        named = {name: [entry._replace(name=folder + entry.name) for entry in tars[name]] for name in tars}
        scans = _scan(Scanner(root, settings), named, settings, progress or (lambda done, total: None))
        _finish(destination, manifest, root, scans, listing, call)
    made = {name: manifest.splits[name] for name in tars if name in manifest.splits}
    return Report(
        kind="webdataset",
        dest=str(home),
        samples={name: entry.samples for name, entry in made.items()},
        shards=sum(len(entry.shards) for entry in made.values()),
        size=sum(shard.size for entry in made.values() for shard in entry.shards),
        seconds=round(time.monotonic() - started, 2),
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


def _manifest_to_extend(
    destination: Destination, tars: Location, splits: list[str], overwrite: bool
) -> tuple[Manifest, str]:
    """Also what to put before the tars' names, to have them start from the manifest's `shard_root`."""
    home, manifest = destination.root, destination.manifest
    if (manifest and not manifest.foreign) or (destination.claim or {}).get("command", "index") != "index":
        raise WdsgenError(f"{home} holds a set that wdsgen wrote or began. Its own index cannot be replaced.")
    if manifest is None or overwrite:
        is_elsewhere = tars.name_within(home) != ""
        if is_elsewhere and str(tars) != tars.url:
            raise WdsgenError(
                f"The index would have to keep the secret in {tars}. Give it as a storage option instead."
            )
        return Manifest(foreign=True, shard_root=tars.url if is_elsewhere else None), ""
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
    return manifest, f"{folder}/" if folder else ""


def _scan(scanner: Scanner, tars: dict[str, list[Entry]], settings: Settings, progress: Progress) -> Scans:
    layouts = {split: scanner.layout([entry.name for entry in entries]) for split, entries in tars.items()}
    jobs = [(split, entry) for split, entries in tars.items() for entry in entries]
    total, done = sum(entry.size for _, entry in jobs), {}

    def notify(note: tuple[str, int]) -> None:
        done[note[0]] = note[1]
        progress(sum(list(done.values())), total)

    progress(0, total)
    scans: Scans = {split: (layout, []) for split, layout in layouts.items()}
    # A worker takes longer to start than a few megabytes take to read.
    with open_pool(
        scanner, len(jobs) if total > 16 << 20 or settings.workers else 1, workers=settings.workers
    ) as pool:
        tasks = [
            Tar(entry.name, number, layouts[split], pool.cores) for number, (split, entry) in enumerate(jobs)
        ]
        for scan, (split, entry) in zip(pool.map(tasks, notify), jobs, strict=True):
            scans[split][1].append(scan)
            notify((entry.name, entry.size))
    return scans


def _finish(
    destination: Destination, manifest: Manifest, root: Location, scans: Scans, listing: Listing, call: str
) -> None:
    """Add the scanned splits to the manifest. Nothing is written before this."""
    home, every = destination.root, [scan for _, some in scans.values() for scan in some]
    ignored = {
        "hidden files ignored": listing.ignored,
        "other files ignored": len(listing.files) - len(every),
    }
    counts = sum((scan.counts for scan in every), Counter(ignored))
    skipped = [item for scan in every for item in scan.skipped]
    if not any(scan.indexed for scan in every):
        example = f" The first is {skipped[0]}" if skipped else ""
        raise WdsgenError(f"The tars in {root} have no usable sample.{example}")

    calls = manifest.provenance.get("calls", {})
    calls[call] = {"skipped": len(skipped), "counts": dict(sorted(counts.items()))}
    if manifest.provenance.get("skipped"):
        skipped += read_skipped(home)
    if not manifest.splits:
        destination.clear({"command": "index", "splits": []}, shards=False)
    for name, (layout, some) in scans.items():
        if not (shards := [scan.indexed for scan in some if scan.indexed]):
            warn(f"The {name} split has no usable sample, and is left out.")
            continue
        schema = Schema(layout.fields)
        schema.merge(field for scan in some for field in scan.fields)
        fields, elsewhere = list(schema.fields.values()), root if manifest.shard_root else None
        manifest.splits[name] = write_index(home, name, fields, layout.stacked, shards, elsewhere)
    write_skipped(home, skipped)
    manifest.provenance = {
        "command": "index",
        "wdsgen": __version__,
        "source": str(root),
        "skipped": len(skipped),
        "counts": dict(sorted((counts + Counter(manifest.provenance.get("counts"))).items())),
        "calls": calls,
    }
    destination.finish(manifest)
