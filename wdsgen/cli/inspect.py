"""`wdsgen inspect`: what a set holds, from its manifest and index alone."""

from dataclasses import asdict
from typing import Annotated, Any

import numpy as np
import typer

import wdsgen
from wdsgen.cli import flags, loading, terminal
from wdsgen.cli.terminal import say, table
from wdsgen.codecs.optional import targets
from wdsgen.editing.pairs import has_pairs
from wdsgen.read.dataset import Dataset, stale_note, table_of
from wdsgen.read.table import Table
from wdsgen.runtime.arguments import counted, format_bytes
from wdsgen.runtime.errors import WdsgenError

_LISTED = 12
"""How many buckets, and how many classes, are printed."""
_ROLES = {"vae": "VAE", "text_encoder": "Text encoder", "teacher": "Teacher"}


def inspect(
    url: flags.Url,
    split: flags.Split = None,
    version: flags.Version = None,
    resolution: flags.Resolution = None,
    batch_size: Annotated[
        int | None,
        typer.Option(
            min=1, help="Show each bucket's steps and padding when each rank's batch has this size."
        ),
    ] = None,
    world_size: Annotated[int | None, typer.Option(min=1, help="The number of ranks. Default: 1.")] = None,
    aspect_buckets: flags.AspectBuckets = None,
    frames: flags.Frames = None,
    fps: flags.Fps = None,
    tail: flags.Tail = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Show a set's splits, fields, buckets and scores, and the Python that loads it."""
    if batch_size is None and (world_size or aspect_buckets or tail or frames or fps):
        raise WdsgenError(
            "--world-size, --aspect-buckets, --frames, --fps and --tail describe batches. "
            "Give --batch-size too."
        )
    dataset = loading.open_split(url, split, flags.storage_options(storage), version, resolution=resolution)
    stages, summary = loading.usual_stages(dataset), None
    if batch_size:
        later = [stage for stage in stages if stage.name in ("cfg_dropout", "normalize_scores")]
        decoding = loading.decoding(
            dataset, is_cropped=bool(aspect_buckets), frames=flags.frame_counts(frames), fps=fps
        )
        stages = [loading.batching(dataset, batch_size, aspect_buckets, tail), *decoding, *later]
        loader = wdsgen.Loader(
            dataset, stages[0].build(), stages[1].build(), rank=0, world_size=world_size or 1, threads=0
        )
        summary = loader.summary()
    facts = _facts(dataset) | {"python": loading.python_lines(dataset, stages)}
    if as_json:
        terminal.say_json(facts | {"summary": summary and asdict(summary)})
        return
    _show(facts, dataset)
    epoch = f"An epoch on {counted(world_size or 1, 'rank')}"
    for title, text in ((epoch, summary), ("To load it", facts["python"])):
        if text:
            say()
            say(title, "bold")
            for line in str(text).split("\n"):
                say(line)


def _facts(dataset: Dataset) -> dict[str, Any]:
    opened = table_of(dataset)
    manifest = opened.manifest
    return {
        "url": str(opened.root),
        "version": manifest.version,
        "splits": {
            name: _split_facts(Table(opened.root, manifest, name, resolution=opened.schema.resolution))
            for name in manifest.splits
        },
        "classes": manifest.classes,
        "null": {key: list(array.shape) for key, array in opened.null.items()},
        "latent_scale": manifest.latent_scale,
        "latent_shift": manifest.latent_shift,
        "models": manifest.models,
        "variants": dataset.variants,
        "provenance": manifest.provenance,
    }


def _split_facts(split: Table) -> dict[str, Any]:
    return {
        "samples": len(split),
        "shards": split.split.shards,
        "size": split.split.size,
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


def _show(facts: dict[str, Any], dataset: Dataset) -> None:
    say(f"{facts['url']}, version {facts['version']}", "bold")
    rows = [
        [name, f"{split['samples']:,}", f"{split['shards']:,}", format_bytes(split["size"])]
        for name, split in facts["splits"].items()
    ]
    table("Split", ["samples", "shards", "size"], rows, numbers=3)
    split = facts["splits"][dataset.split]
    within = f" in {dataset.split}" if len(rows) > 1 else ""
    rows = [
        [key, field["name"], field["dtype"] or "", _shape(field["shape"])]
        for key, field in split["fields"].items()
    ]
    table(f"Batch key{within}", ["in the tar", "dtype", "shape"], rows)
    if split["buckets"]:
        what = "Latent grid" if "latents" in split["fields"] else "Image size"
        table(what + within, ["samples", "share"], _bucket_rows(split), numbers=2)
    if split["scores"]:
        measures = ("mean", "std", "min", "max")
        rows = [
            [name, f"{stats['count']:,}", *(f"{stats[measure]:.4g}" for measure in measures)]
            for name, stats in split["scores"].items()
        ]
        table(f"Score{within}", ["samples", *measures], rows, numbers=5)
    if notes := _notes(facts, dataset):
        say()
        for note in notes:
            say(note)


def _bucket_rows(split: dict[str, Any]) -> list[list[str]]:
    counts = {f"{size['width']}×{size['height']}": size["samples"] for size in split["buckets"][:_LISTED]}
    if rest := split["samples"] - sum(counts.values()):
        counts["others"] = rest
    return [[name, f"{number:,}", f"{number / split['samples']:.1%}"] for name, number in counts.items()]


def _notes(facts: dict[str, Any], dataset: Dataset) -> list[str]:
    notes = []
    if classes := facts["classes"]:
        names = ", ".join(classes[:_LISTED]) + (", …" if len(classes) > _LISTED else "")
        notes.append(f"{counted(len(classes), 'class')}: {names}")
    if videos := facts["splits"][dataset.split]["videos"]:
        frames, fps, seconds = (_range(*videos[name]) for name in ("frames", "fps", "duration"))
        total = terminal.duration(videos["seconds"])
        notes.append(
            f"{counted(videos['count'], 'video')}, {total} in all: {frames} frames, {fps} fps, {seconds} s"
        )
    if has_pairs(table_of(dataset)):
        notes.append("The samples are preference pairs: groups of two, the winner first.")
    if facts["null"]:
        parts = [
            f"{key} {_shape(shape) or table_of(dataset).null[key]}" for key, shape in facts["null"].items()
        ]
        notes.append(f"Null for CFG dropout: {', '.join(parts)}")
    if "null_text" in dataset.fields:
        notes.append("Each sample has a separate null for CFG dropout, in null_text.")
    elif "text" in dataset.fields and "text" not in facts["null"]:
        notes.append("No null is stored for the text, so cfg_dropout needs null=.")
    for key in ("latent_scale", "latent_shift"):
        if facts[key] is not None:
            notes.append(f"{key.replace('_', ' ').capitalize()}: {facts[key]}")
    for role, about in facts["models"].items():
        family = f" ({about['family']})" if about.get("family") else ""
        notes.append(f"{_ROLES.get(role, role)}: {about.get('name') or about.get('callable')}{family}")
    opened = table_of(dataset)
    if variants := _variants(facts["variants"], opened.schema.resolution):
        notes.append(f"Variants: {'; '.join(variants)}")
    for key in sorted(opened.split.partial_keys & opened.split.added.keys()):
        if missing := len(opened) - int(opened.index.has(key).sum()):
            notes.append(f"{key} is missing from {counted(missing, 'sample')}.")
    if not opened.split.is_flat:
        notes.append(stale_note(opened))
    return notes


def _variants(stored: dict[str, Any], resolution: int | None) -> list[str]:
    words = ["mirrored latents"] if stored["flip"] else []
    if stored["captions"] > 1:
        words.append(f"up to {stored['captions']} captions")
    if len(sides := stored["resolutions"]) > 1:
        words.append(f"resolutions {', '.join(map(str, sides))} (shown: {resolution or sides[0]})")
    return words


def _range(least: float, most: float) -> str:
    first, last = f"{round(least, 2):,g}", f"{round(most, 2):,g}"
    return first if first == last else f"{first} to {last}"


def _shape(shape: Any) -> str:
    return f"[{', '.join('*' if side is None else str(side) for side in shape)}]" if shape else ""
