"""`wdsgen export`: a set as the files that other trainers read."""

from dataclasses import asdict
from typing import Annotated

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.cli.terminal import say
from wdsgen.runtime.arguments import counted, format_bytes


def export(
    url: flags.Url,
    dest: Annotated[str, typer.Argument(metavar="DEST", help="A local folder.", show_default=False)],
    to: Annotated[
        str,
        typer.Option(
            metavar="LAYOUT",
            help="folder (kohya, ai-toolkit, OneTrainer), imagefolder (diffusers) or musubi (its cache).",
        ),
    ] = "folder",
    where: flags.Where = None,
    split: flags.Splits = None,
    version: flags.Version = None,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace files that are in the way, or were edited since.")
    ] = False,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
) -> None:
    """Write a set as the files that another trainer reads. Running it again writes only the difference."""
    with terminal.progress("Exporting") as progress:
        report = wdsgen.export(
            url,
            dest,
            to=to,
            where=where,
            split=split,
            version=version,
            overwrite=overwrite,
            storage_options=flags.storage_options(storage),
            progress=progress,
        )
    if as_json:
        terminal.say_json(asdict(report))
        return
    samples = counted(sum(report.samples.values()), "sample")
    say(f"{report.dest}: {samples}, {format_bytes(report.size)}", "bold green")
    say(f"  from version {report.version}, in {terminal.duration(report.seconds)}")
    for what, number in report.changes.items():
        say(f"  files {what}: {number:,}")
    for what, number in report.counts.items():
        say(f"  {what}: {number:,}")
    for note in report.notes:
        say(f"  {note}")
