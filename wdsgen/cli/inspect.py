"""`wdsgen inspect`: what a set holds, from its manifest and index alone."""

from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.cli.terminal import say, table
from wdsgen.loader.schedule.summary import BucketSummary, Summary
from wdsgen.runtime.arguments import counted, format_bytes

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
    facts = wdsgen.inspect(
        url,
        split=split,
        version=version,
        resolution=resolution,
        batch_size=batch_size,
        world_size=world_size,
        aspect_buckets=aspect_buckets,
        frames=flags.frame_counts(frames),
        fps=fps,
        tail=tail,
        storage_options=flags.storage_options(storage),
    )
    if as_json:
        terminal.say_json(facts)
        return
    _show(facts)
    summary = facts["summary"]
    if summary:
        summary = Summary(**summary | {"buckets": [BucketSummary(**bucket) for bucket in summary["buckets"]]})
    epoch = f"An epoch on {counted(world_size or 1, 'rank')}"
    for title, text in ((epoch, summary), ("To load it", facts["python"])):
        if text:
            say()
            say(title, "bold")
            for line in str(text).split("\n"):
                say(line)


def _show(facts: dict[str, Any]) -> None:
    say(f"{facts['url']}, version {facts['version']}", "bold")
    rows = [
        [name, f"{split['samples']:,}", f"{split['shards']:,}", format_bytes(split["size"])]
        for name, split in facts["splits"].items()
    ]
    table("Split", ["samples", "shards", "size"], rows, numbers=3)
    split = facts["splits"][facts["split"]]
    within = f" in {facts['split']}" if len(rows) > 1 else ""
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
    if notes := _notes(facts):
        say()
        for note in notes:
            say(note)


def _bucket_rows(split: dict[str, Any]) -> list[list[str]]:
    counts = {f"{size['width']}×{size['height']}": size["samples"] for size in split["buckets"][:_LISTED]}
    if rest := split["samples"] - sum(counts.values()):
        counts["others"] = rest
    return [[name, f"{number:,}", f"{number / split['samples']:.1%}"] for name, number in counts.items()]


def _notes(facts: dict[str, Any]) -> list[str]:
    notes, split = [], facts["splits"][facts["split"]]
    if facts["note_on_pending"]:
        notes.append(facts["note_on_pending"])
    if classes := facts["classes"]:
        names = ", ".join(classes[:_LISTED]) + (", …" if len(classes) > _LISTED else "")
        notes.append(f"{counted(len(classes), 'class')}: {names}")
    if videos := split["videos"]:
        frames, fps, seconds = (_range(*videos[name]) for name in ("frames", "fps", "duration"))
        total = terminal.duration(videos["seconds"])
        notes.append(
            f"{counted(videos['count'], 'video')}, {total} in all: {frames} frames, {fps} fps, {seconds} s"
        )
    if facts["pairs"]:
        notes.append("The samples are preference pairs: groups of two, the winner first.")
    if facts["null"]:
        parts = [
            f"{key} {_shape(shape) or facts['null_values'][key]}" for key, shape in facts["null"].items()
        ]
        notes.append(f"Null for CFG dropout: {', '.join(parts)}")
    if "null_text" in split["fields"]:
        notes.append("Each sample has a separate null for CFG dropout, in null_text.")
    elif "text" in split["fields"] and "text" not in facts["null"]:
        notes.append("No null is stored for the text, so cfg_dropout needs null=.")
    for key in ("latent_scale", "latent_shift"):
        if facts[key] is not None:
            notes.append(f"{key.replace('_', ' ').capitalize()}: {facts[key]}")
    for role, about in facts["models"].items():
        family = f" ({about['family']})" if about.get("family") else ""
        notes.append(f"{_ROLES.get(role, role)}: {about.get('name') or about.get('callable')}{family}")
        if about.get("tiled"):
            notes.append("The VAE encoded some or all samples in tiles, which changes latents a little.")
    if variants := _variants(facts["variants"], facts["resolution"]):
        notes.append(f"Variants: {'; '.join(variants)}")
    for key, count in facts["missing"].items():
        notes.append(f"{key} is missing from {counted(count, 'sample')}.")
    if facts["note_for_other_readers"]:
        notes.append(facts["note_for_other_readers"])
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
