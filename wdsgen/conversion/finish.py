"""From the units' receipts to a finished set."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from wdsgen.conversion.job import Finding
from wdsgen.conversion.receipts import Receipt
from wdsgen.conversion.skipped import Skip, write_skipped
from wdsgen.runtime.errors import WdsgenError
from wdsgen.shards.destination import Destination
from wdsgen.shards.index import write_index
from wdsgen.shards.manifest import Manifest, Shard
from wdsgen.shards.null import Null, write_null
from wdsgen.shards.schema import Schema
from wdsgen.sources.base import ROW_BITS


def finish_set(
    destination: Destination,
    receipts: Sequence[tuple[Receipt, Sequence[int]]],
    findings: Mapping[str, Finding],
    null: Null,
    counts: Counter[str],
    provenance: dict[str, Any],
) -> Manifest:
    """Each receipt comes with the numbers that its pieces have in the source."""
    shards: dict[str, list[tuple[Shard, pa.Table]]] = {}
    schemas: dict[str, Schema] = {}
    skipped: list[Skip] = []
    for receipt, numbers in receipts:
        pieces = np.array(numbers, np.int64)
        for shard, table in receipt.shards:
            column = table.column_names.index("position")
            positions = pa.array(_in_source(table["position"].to_numpy(), pieces))
            split = shard.name.partition("/")[0]
            shards.setdefault(split, []).append((shard, table.set_column(column, "position", positions)))
        for split, fields in receipt.fields.items():
            schemas.setdefault(split, Schema(fields)).merge(fields)
        skipped += [
            item._replace(position=int(_in_source(item.position, pieces))) for item in receipt.skipped
        ]
        counts = counts + receipt.counts

    root, facts = destination.root, next(iter(findings.values())).facts
    manifest = Manifest(
        classes=facts.classes, latent_scale=facts.latent_scale, latent_shift=facts.latent_shift
    )
    for split in sorted(shards, key=lambda name: (name != "train", name != "val", name)):
        _check_keys(shards[split])
        stacked = findings.get(split, findings.get("train"))
        fields = list(schemas[split].fields.values())
        manifest.splits[split] = write_index(root, split, fields, stacked and stacked.stacked, shards[split])
    manifest.null = write_null(root, null)
    counted = {
        "skipped": len(skipped),
        "counts": {name: counts[name] for name in sorted(counts) if counts[name]},
    }
    manifest.provenance = provenance | facts.provenance | counted
    write_skipped(root, skipped)
    destination.finish(manifest)
    return manifest


def _in_source(position: Any, pieces: np.ndarray) -> Any:
    return pieces[position >> ROW_BITS] << ROW_BITS | position & (1 << ROW_BITS) - 1


def _check_keys(shards: Sequence[tuple[Shard, pa.Table]]) -> None:
    table = pa.concat_tables(table.select(["key", "origin"]) for _, table in shards)
    if len(table["key"].unique()) < len(table):
        origin = Counter(table["origin"].to_pylist()).most_common(1)[0][0]
        raise WdsgenError(f"{origin} is in the source twice. Remove one, and run again.")
