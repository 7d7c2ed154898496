"""`wdsgen preview`: real batches from a Loader, drawn as a contact sheet."""

import io
from itertools import islice
from typing import Annotated

import typer

import wdsgen
from wdsgen.cli import flags, loading, terminal
from wdsgen.cli.cards import rows_of
from wdsgen.cli.sheet import Bar, draw_sheet
from wdsgen.read.dataset import Dataset
from wdsgen.runtime.arguments import counted, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_MOST_SEARCHED = 1_000_000
"""Finding an origin reads every key of the index, which is not worth it in a larger set."""


def preview(
    url: flags.Url,
    output: Annotated[str, typer.Option("--output", "-o", help="A .png or .jpg file.")] = "sheet.png",
    split: flags.Split = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Up to 32 samples of a batch are drawn.")] = 8,
    batches: Annotated[int, typer.Option(min=1, max=32, help="How many to draw.")] = 4,
    step: Annotated[int, typer.Option(min=0, help="The first one's step.")] = 0,
    size: Annotated[
        str | None, typer.Option(help=f"Crop images to this side, or WIDTHxHEIGHT. Default: {loading.SIZE}.")
    ] = None,
    aspect_buckets: flags.AspectBuckets = None,
    tail: flags.Tail = None,
    dropout: Annotated[float, typer.Option(min=0, max=1, help="The probability of CFG dropout.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="The Loader's.")] = 0,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Draw batches as a trainer gets them: crops, latents, loss masks, captions and labels."""
    options = flags.storage_options(storage)
    target = Location(output, options)
    image_format = _FORMATS.get(target.name.rpartition(".")[2].lower())
    if image_format is None:
        raise WdsgenError(f"{target} is no name for a picture. Give --output a .png or .jpg file.")
    if size and aspect_buckets:
        raise WdsgenError("--aspect-buckets takes the place of --size. Give only one of them.")
    dataset = loading.open_split(url, split, options)
    stages = [
        loading.batching(batch_size, aspect_buckets, tail),
        *loading.decoding(dataset, size=size and parse_size("--size", size), is_cropped=bool(aspect_buckets)),
        *([loading.call("cfg_dropout", dropout)] if dropout else []),
    ]
    built = [stage.build() for stage in stages]
    loader = wdsgen.Loader(dataset, *built, seed=seed, rank=0, world_size=1, threads=0)
    if step >= len(loader):
        raise WdsgenError(f"An epoch has steps 0 to {len(loader) - 1}, and no step {step}. Lower --step.")
    loader.seek(0, step)
    drawn = list(islice(loader, batches))

    summary = loader.summary()
    if aspect_buckets:  # the histogram lists the sizes
        stages[0] = loading.call("bucket_batch", batch_size, aspect=..., tail=tail)
    samples, steps = counted(len(dataset), "sample"), counted(summary.steps, "step")
    about = [
        f"{dataset.split}: {samples}, {steps} an epoch, seed {seed}",
        ", ".join(map(str, stages)).replace("=Ellipsis", "=…"),
    ]
    bars = [Bar(one.name, one.samples, one.padded, one.dropped) for one in summary.buckets]
    origins = _origins(dataset, [key for batch in drawn for key in batch["__key__"]])
    sheet = draw_sheet(dataset._root.name, about, bars, rows_of(drawn, dataset.classes, origins))
    file = io.BytesIO()
    sheet.save(file, image_format, quality=92, optimize=True)
    target.write(file.getvalue())

    if as_json:
        keys = [{"step": batch["__step__"], "keys": batch["__key__"]} for batch in drawn]
        terminal.say_json({"output": str(target), "batches": keys})
    else:
        terminal.say(f"{target}: {counted(len(drawn), 'batch')} of {summary.steps:,}", "bold green")


def _origins(dataset: Dataset, keys: list[str]) -> dict[str, str]:
    if len(dataset) > _MOST_SEARCHED:
        return {}
    rows: dict[str, list[int]] = {key: [] for key in keys}
    for row, key in enumerate(dataset._index.column("key")):
        if key in rows:
            rows[key].append(row)
    origins = dataset._index.column("origin")
    # Other people's tars may use the same keys in every shard.
    return {key: origins[found[0]] for key, found in rows.items() if len(found) == 1}
