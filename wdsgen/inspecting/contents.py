"""`inspect`: what a set holds, from its manifest and index alone."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

import wdsgen
from wdsgen.codecs.optional import targets
from wdsgen.editing.pairs import has_pairs
from wdsgen.format.films import films_size
from wdsgen.inspecting import loading
from wdsgen.read.dataset import Dataset, stale_note, table_of
from wdsgen.read.pending import Pending
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import parse_frames
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Options, Url


def inspect(
    url: Url,
    *,
    split: str | None = None,
    version: int | None = None,
    resolution: int | None = None,
    batch_size: int | None = None,
    world_size: int | None = None,
    aspect_buckets: Any = None,
    frames: int | Sequence[int] | None = None,
    fps: float | None = None,
    tail: str | None = None,
    storage_options: Options = None,
) -> dict[str, Any]:
    """Describe a set from its index: its splits, fields, buckets, scores and models.

    Args:
        split: The split that "python", "summary", "pairs" and "missing" are about. By default train, or else
            the first.
        version: By default, the newest.
        resolution: Which of the resolutions that `encode` stored. By default, the largest.
        batch_size: Plan an epoch with this batch size on each rank, and give it as "summary".
        world_size, aspect_buckets, frames, fps, tail: How that epoch is planned, as for `Loader`,
            `bucket_batch` and `decode`.

    Returns:
        What `wdsgen inspect --json` prints. Its "python" is a program that loads the split.
    """
    if batch_size is None and (world_size or aspect_buckets or tail or frames or fps):
        raise WdsgenError(
            "--world-size, --aspect-buckets, --frames, --fps and --tail describe batches. "
            "Give --batch-size too."
        )
    dataset = loading.open_split(url, split, storage_options, version, resolution=resolution)
    stages, summary = loading.usual_stages(dataset), None
    if batch_size is not None:
        later = [stage for stage in stages if stage.name in ("cfg_dropout", "normalize_scores")]
        lengths = None if frames is None else parse_frames(frames)
        decoding = loading.decoding(dataset, is_cropped=bool(aspect_buckets), frames=lengths, fps=fps)
        stages = [loading.batching(dataset, batch_size, aspect_buckets, tail), *decoding, *later]
        loader = wdsgen.Loader(
            dataset, stages[0].build(), stages[1].build(), rank=0, world_size=world_size or 1, threads=0
        )
        summary = asdict(loader.summary())
    facts = _facts(dataset) | {"python": loading.python_lines(dataset, stages), "summary": summary}
    # Through JSON, tuples become lists, as they are for a reader of the command's output.
    plain: dict[str, Any] = json.loads(json.dumps(facts))
    return plain


def _facts(dataset: Dataset) -> dict[str, Any]:
    opened = table_of(dataset)
    manifest, resolution = opened.manifest, opened.schema.resolution
    splits = {name: Table(opened.root, manifest, name, resolution=resolution) for name in manifest.splits}
    pending = Pending(splits.values())
    return {
        "url": str(opened.root),
        "version": manifest.version,
        "split": dataset.split,
        "resolution": opened.schema.resolution,
        "splits": {name: _split_facts(table) for name, table in splits.items()},
        "classes": manifest.classes,
        "null": {key: list(array.shape) for key, array in opened.null.items()},
        "null_values": {key: array.item() for key, array in opened.null.items() if not array.ndim},
        "latent_scale": manifest.latent_scale,
        "latent_shift": manifest.latent_shift,
        "models": manifest.models,
        "variants": dataset.variants,
        "provenance": manifest.provenance,
        "pairs": has_pairs(opened),
        "missing": _missing(opened),
        "pending": pending.counts,
        "note_on_pending": pending.note,
        "note_for_other_readers": None if opened.split.is_flat else stale_note(opened),
    }


def _split_facts(split: Table) -> dict[str, Any]:
    return {
        "samples": len(split),
        "shards": split.split.shards,
        "size": split.split.size + films_size(split.root, [split.split]),
        "flat": split.split.is_flat,
        "fields": {key: asdict(field) for key, field in split.schema.fields.items()},
        "buckets": loading.commonest_sizes(split),
        "scores": split.index.stats,
        "videos": _video_facts(split),
    }


def _video_facts(split: Table) -> dict[str, Any] | None:
    """How many videos the index describes, and the range of their frame counts, rates and durations."""
    columns = {name: split.index.column(name) for name in ("frames", "fps", "duration")}
    known = {name: column[~np.isnan(column)] for name, column in columns.items() if column is not None}
    if not targets(split.schema.fields) or len(known) < len(columns) or not len(known["frames"]):
        return None
    ranges = {name: [float(values.min()), float(values.max())] for name, values in known.items()}
    return {"count": len(known["frames"]), "seconds": float(known["duration"].sum()), **ranges}


def _missing(split: Table) -> dict[str, int]:
    """For each field that `add` gave to only some samples, how many samples lack it."""
    keys = sorted(split.split.partial_keys & split.split.added.keys())
    counts = {key: split.index.count_missing(key) for key in keys}
    return {key: count for key, count in counts.items() if count}
