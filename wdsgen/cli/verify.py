"""`wdsgen verify`: checking every byte of a set."""

from dataclasses import asdict

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.runtime.arguments import counted
from wdsgen.storage.location import Location


def verify(
    url: flags.Url, version: flags.Version = None, storage: flags.Storage = None, as_json: flags.Json = False
) -> None:
    """Read every byte of a set, and check its structure, its checksums and that its values are finite."""
    options = flags.storage_options(storage)
    with terminal.progress("Verifying") as progress:
        verdict = wdsgen.verify(url, version=version, storage_options=options, progress=progress)
    for problem in verdict.problems:
        terminal.complain(problem)
    checked = f"{counted(verdict.samples, 'sample')} in {counted(verdict.shards, 'shard')}"
    if as_json:
        terminal.say_json(asdict(verdict))
    elif verdict.problems:
        terminal.say(f"{Location(url)} has {counted(len(verdict.problems), 'faulty file')}.", "bold red")
    else:
        terminal.say(f"{Location(url)} is sound: {checked}.", "bold green")
    raise typer.Exit(1 if verdict.problems else 0)
