"""From the jobs' receipts to a finished set."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from wdsgen.conversion.converter import ProbeResult
from wdsgen.conversion.index_builder import IndexBuilder
from wdsgen.conversion.skipped import write_skipped
from wdsgen.format.manifest import Manifest
from wdsgen.format.null import Null, write_null
from wdsgen.runtime.errors import WdsgenError
from wdsgen.write.destination import Destination
from wdsgen.write.index_writer import IndexWriter


def finish_set(
    destination: Destination,
    builder: IndexBuilder,
    probes: Mapping[str, ProbeResult],
    null: Null,
    provenance: dict[str, Any],
) -> Manifest:
    root, info = destination.root, next(iter(probes.values())).info
    manifest = Manifest(classes=info.classes, latent_scale=info.latent_scale, latent_shift=info.latent_shift)
    for split in sorted(builder.indexes, key=lambda name: (name != "train", name != "val", name)):
        index, probe = builder.indexes[split], probes.get(split, probes.get("train"))
        _check_keys(index)
        manifest.splits[split] = index.finish(builder.fields(split), probe and probe.stacked)
    manifest.null = write_null(root, null)
    manifest.provenance = provenance | info.provenance | builder.tally()
    write_skipped(root, builder.skipped)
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
