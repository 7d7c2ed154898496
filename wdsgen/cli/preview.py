"""`wdsgen preview`: real batches from a Loader, drawn as a contact sheet."""

import warnings
from collections.abc import Sequence
from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.inspecting import loading
from wdsgen.preview.batches import Batch, Decode, draw_batches
from wdsgen.preview.choosing import having_keys, read_steps
from wdsgen.preview.sheet import Bar, save_sheet
from wdsgen.read.dataset import Dataset, table_of
from wdsgen.runtime.arguments import counted, parse_size
from wdsgen.runtime.errors import WdsgenError
from wdsgen.storage.location import Location

_FORMATS = {"png": "PNG", "jpg": "JPEG", "jpeg": "JPEG"}
_MOST_ROWS = 64


def preview(
    url: flags.Url,
    output: Annotated[str, typer.Option("--output", "-o", help="A .png or .jpg file.")] = "sheet.png",
    split: flags.Split = None,
    resolution: flags.Resolution = None,
    batch_size: Annotated[int, typer.Option(min=1, help="Up to 32 samples of a batch are drawn.")] = 8,
    batches: Annotated[
        int | None,
        typer.Option(min=1, max=32, help="How many steps to draw. Default: 4, or 1 with several ranks."),
    ] = None,
    step: Annotated[int, typer.Option(min=0, help="The first step to draw.")] = 0,
    epoch: Annotated[int, typer.Option(min=0, help="The epoch of that step.")] = 0,
    world_size: Annotated[
        int, typer.Option(min=1, help="The run's number of ranks. Each rank's batch is drawn.")
    ] = 1,
    rank: Annotated[int | None, typer.Option(min=0, help="Draw only this rank's batches.")] = None,
    key: Annotated[
        list[str] | None, typer.Option(help="Draw the sample with this key, in place of a step. May repeat.")
    ] = None,
    vae: flags.Vae = None,
    size: Annotated[
        str | None, typer.Option(help=f"Crop images to this side, or WIDTHxHEIGHT. Default: {loading.SIZE}.")
    ] = None,
    aspect_buckets: flags.AspectBuckets = None,
    frames: flags.Frames = None,
    fps: flags.Fps = None,
    tail: flags.Tail = None,
    dropout: Annotated[float, typer.Option(min=0, max=1, help="The probability of CFG dropout.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, help="The seed of the run's Loader.")] = 0,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Draw batches as a trainer gets them: crops, clips, pairs, latents, loss masks and captions."""
    options = flags.storage_options(storage)
    target = Location(output, options)
    image_format = _FORMATS.get(target.name.rpartition(".")[2].lower())
    if image_format is None:
        raise WdsgenError(f"{target} is not the name of a picture. Give --output a .png or .jpg file.")
    if size and aspect_buckets:
        raise WdsgenError("--aspect-buckets takes the place of --size. Give only one of them.")
    if key and (step or epoch or batches or world_size > 1 or rank is not None or tail):
        raise WdsgenError(
            "--key draws chosen samples, not a step of a run. "
            "Leave out --step, --epoch, --batches, --world-size, --rank and --tail."
        )
    ranks = _ranks(rank, world_size)
    batches = batches or (4 if len(ranks) == 1 else 1)
    if batches * len(ranks) > _MOST_ROWS:
        raise WdsgenError(
            f"A sheet holds at most {_MOST_ROWS} batches, and these flags ask for {batches * len(ranks):,}. "
            "Choose a --rank, or lower --batches."
        )
    dataset = loading.open_split(url, split, options, resolution=resolution)
    shown = dataset
    if key:
        shown = loading.open_split(
            url, split, options, where=having_keys(key, dataset.split), resolution=resolution
        )
    batching = loading.batching(dataset, batch_size, aspect_buckets, "short" if key else tail)
    are_pairs = batching.name == "group_by_prompt"
    stages = [
        batching,
        *loading.decoding(
            dataset,
            size=size and parse_size("--size", size),
            is_cropped=bool(aspect_buckets),
            frames=flags.frame_counts(frames),
            fps=fps,
        ),
    ]
    if dropout:
        stages.append(loading.call("cfg_dropout", dropout, per="group" if are_pairs else None))

    order: dict[str, Any] = {"seed": seed, "shuffle": not key, "world_size": world_size, "threads": 0}
    with warnings.catch_warnings():
        if key:  # a few chosen samples seldom fill a batch
            warnings.filterwarnings("ignore", "A bucket that is smaller")
        loaders = {
            number: wdsgen.Loader(shown, *(stage.build() for stage in stages), rank=number, **order)
            for number in ranks
        }
        drawn = read_steps(loaders, epoch, step, _MOST_ROWS if key else batches, world_size)

    summary = loaders[ranks[0]].summary()
    if aspect_buckets:  # the histogram lists the sizes
        stages[0] = loading.call("bucket_batch", batch_size, aspect=..., tail=tail)
    steps = f"{counted(summary.steps, 'step')} an epoch on {counted(world_size, 'rank')}"
    chosen = "chosen by key" if key else f"{steps}, seed {seed}, epoch {epoch}"
    about = [
        f"{dataset.split}: {counted(len(shown), 'sample')}, {chosen}",
        ", ".join(map(str, stages)).replace("=Ellipsis", "=…"),
    ]
    decode = None if vae is None else _decoder(vae, dataset, drawn[0])
    bars = [Bar(bucket.name, bucket.samples, bucket.padded, bucket.dropped) for bucket in summary.buckets]
    sheet = draw_batches(
        dataset, drawn, about, bars, decode=decode, are_pairs=are_pairs, row_title="by key" if key else None
    )
    save_sheet(sheet, target, image_format)

    if as_json:
        terminal.say_json({"output": str(target), "batches": list(map(_as_json, drawn))})
    else:
        total = summary.steps * world_size
        terminal.say(f"{target}: {counted(len(drawn), 'batch')} of {total:,}", "bold green")


def _ranks(rank: int | None, world_size: int) -> Sequence[int]:
    if rank is not None and rank >= world_size:
        raise WdsgenError(f"--world-size {world_size} has no rank {rank}. Give the run's --world-size.")
    return range(world_size) if rank is None else [rank]


def _decoder(name: str, dataset: Dataset, batch: Batch) -> Decode:
    # This imports torch, which --help must not wait for.
    from wdsgen.encoding.models.vae.decoder import decoder_for

    if "latents" not in batch:
        raise WdsgenError("--vae decodes latents, and this set has none. Leave it out.")
    return decoder_for(name, table_of(dataset).manifest, batch["latents"].shape[1])


def _as_json(batch: Batch) -> dict[str, Any]:
    rank = {"rank": batch["__rank__"]} if "__rank__" in batch else {}
    return {"step": batch["__step__"], **rank, "keys": batch["__key__"]}
