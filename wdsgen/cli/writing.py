"""The commands that make a set: convert, encode and index."""

import shlex
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Annotated, Any

import typer

import wdsgen
from wdsgen.cli import flags, terminal
from wdsgen.cli.terminal import say
from wdsgen.conversion.index.command import INDEX
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.options import EncodeOptions
from wdsgen.format.paths import SKIPPED_LIST
from wdsgen.jobs.report import Report
from wdsgen.runtime.arguments import counted, format_bytes
from wdsgen.runtime.options import declared
from wdsgen.sources.kinds import KINDS
from wdsgen.storage.location import Location

_IF_STOPPED = "Run the same command again to go on from the finished shards."
_CONVERSION = {"Every source": declared(Settings)} | {
    f"--from {kind}": declared(one.Options) for kind, one in KINDS.items()
}

Sources = Annotated[
    list[str],
    typer.Argument(
        metavar="SRC", help="Files, folders, URLs, globs or {brace} patterns.", show_default=False
    ),
]
Dest = Annotated[
    str, typer.Argument(metavar="DEST", help="A new or empty folder, or its URL.", show_default=False)
]
Kind = Annotated[
    str | None,
    typer.Option("--from", metavar="KIND", help=f"{', '.join(KINDS)}. Default: told from the files."),
]


@flags.with_options(_CONVERSION)
def convert(
    src: Sources,
    dest: Dest,
    kind: Kind = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Convert training data to a set of shards. Run it again to go on after an interruption."""
    run_with_report("Converting", partial(wdsgen.convert, src, dest, kind=kind), storage, as_json, options)


@flags.with_options({"Models": declared(EncodeOptions)} | _CONVERSION)
def encode(
    places: Annotated[
        list[str],
        typer.Argument(
            metavar="SRC... [DEST]",
            help="What `convert` takes, and a new or empty folder. A set alone is encoded in place.",
            show_default=False,
        ),
    ],
    kind: Kind = None,
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Run models on pictures and captions, and store latents, text embeddings and teacher features."""
    src, dest = (places[:-1], places[-1]) if len(places) > 1 else (places, None)
    run_with_report("Encoding", partial(wdsgen.encode, src, dest, kind=kind), storage, as_json, options)


@flags.with_options({"Options": INDEX})
def index(
    url: Annotated[
        list[str],
        typer.Argument(metavar="URL", help="A folder of tars, or files or patterns.", show_default=False),
    ],
    storage: flags.Storage = None,
    as_json: flags.Json = False,
    **options: Any,
) -> None:
    """Make tars that another tool wrote usable by the Loader, without changing them."""
    run_with_report("Indexing", partial(wdsgen.index, url), storage, as_json, options)


def run_with_report(
    doing: str,
    work: Callable[..., Report],
    storage: list[str] | None,
    as_json: bool,
    options: dict[str, Any],
) -> None:
    storage_options = flags.storage_options(storage)
    try:
        with terminal.progress(doing) as progress:
            report = work(storage_options=storage_options, progress=progress, **flags.given(options))
    except KeyboardInterrupt:
        terminal.complain(_IF_STOPPED, "stopped", "bold yellow")
        raise
    if as_json:
        terminal.say_json(asdict(report))
    elif report.version is None and options.get("part") and not options.get("dry_run"):
        say(report.notes[0], "bold")
    else:
        _summarise(report, " --storage-option ..." if storage else "")


def _summarise(report: Report, storage_flags: str) -> None:
    is_dry = report.version is None
    samples = counted(sum(report.samples.values()), "sample")
    shards = f"{counted(report.shards, 'shard')}, {format_bytes(report.size)}"
    if is_dry:
        estimate = samples if report.changes else f"about {samples} in {shards}"
        say(f"{report.dest} would have {estimate}. Nothing was written.", "bold")
    else:
        say(f"{report.dest}: {samples} in {shards}", "bold green")
    source = f"from {report.kind}" if report.kind in KINDS else report.kind
    version = "" if is_dry else f", now at version {report.version}"
    say(f"  {source}, in {terminal.duration(report.seconds)}{version}")
    say("  " + ", ".join(f"{split}: {number:,}" for split, number in report.samples.items()))
    if report.changes:
        say("  " + ", ".join(f"{what}: {number:,}" for what, number in report.changes.items()))
    if report.pending:
        say(
            "  pending: " + ", ".join(f"{key} {count:,}" for key, count in report.pending.items()),
            "bold yellow",
        )
    if report.reused:
        say(f"  shards kept from an earlier run: {report.reused:,}")
    for what, number in report.counts.items():
        say(f"  {what}: {number:,}")
    if report.skipped:
        listed = Location(report.dest) / SKIPPED_LIST
        say(f"  unusable samples skipped: {report.skipped:,}, listed in {listed}", "bold yellow")
    for note in report.notes:
        say(f"  {note}")
    if not is_dry:
        say(f"Next: wdsgen inspect {shlex.quote(report.dest)}{storage_flags}")
