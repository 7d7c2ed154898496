"""From the units' receipts to a finished set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.conversion.harvest import Harvest
from wdsgen.conversion.job import Finding
from wdsgen.conversion.skipped import write_skipped
from wdsgen.runtime.errors import WdsgenError
from wdsgen.shards.destination import Destination
from wdsgen.shards.index_writer import IndexWriter
from wdsgen.shards.manifest import Manifest
from wdsgen.shards.null import Null, write_null


def finish_set(
    destination: Destination,
    harvest: Harvest,
    findings: Mapping[str, Finding],
    null: Null,
    provenance: dict[str, Any],
) -> Manifest:
    root, facts = destination.root, next(iter(findings.values())).facts
    manifest = Manifest(
        classes=facts.classes, latent_scale=facts.latent_scale, latent_shift=facts.latent_shift
    )
    for split in sorted(harvest.indexes, key=lambda name: (name != "train", name != "val", name)):
        index, finding = harvest.indexes[split], findings.get(split, findings.get("train"))
        _check_keys(index)
        manifest.splits[split] = index.finish(harvest.fields(split), finding and finding.stacked)
    manifest.null = write_null(root, null)
    manifest.provenance = provenance | facts.provenance | harvest.tally()
    write_skipped(root, harvest.skipped)
    destination.finish(manifest)
    return manifest


def _check_keys(index: IndexWriter) -> None:
    """By their hashes first, which take far less memory."""
    keys = (key for table in index.tables() for key in table["key"].to_pylist())
    hashes = np.fromiter((xxh3_64_intdigest(key.encode()) for key in keys), np.uint64, index.samples)
    hashes.sort()
    suspects, seen = set(hashes[1:][hashes[1:] == hashes[:-1]].tolist()), set()
    for table in index.tables() if suspects else ():
        for key, origin in zip(table["key"].to_pylist(), table["origin"].to_pylist(), strict=True):
            if key in seen:
                raise WdsgenError(f"{origin} is in the source twice. Remove one, and run again.")
            if xxh3_64_intdigest(key.encode()) in suspects:
                seen.add(key)
