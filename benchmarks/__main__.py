"""Measures wdsgen against its targets. Each file in benchmarks/sections gives its section's method."""

import argparse
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import chart, report
from benchmarks.child import ChildFailed, in_child
from benchmarks.peers import PEERS
from benchmarks.pictures import SIZES
from benchmarks.run import Run
from benchmarks.sections import SECTIONS
from benchmarks.workloads import WORKLOADS

_DOCS = Path(__file__).resolve().parents[1] / "docs"
_PACKAGE = "benchmarks.sections"
_PARTS = (*WORKLOADS, *SIZES, *PEERS, "webdataset", "sequential", "map_batch", "encode_text")


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 1 if a section failed. A missed target is a result, not a failure."""
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}. Default: all."
    )
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, only to see that it works.")
    parser.add_argument(
        "--show", action="store_true", help="Print the results in --out, and measure nothing."
    )
    parser.add_argument(
        "--rounds", type=int, metavar="N", help="The number of rounds. Default: 3 to 15, by section."
    )
    parser.add_argument(
        "--only",
        nargs="+",
        default=(),
        choices=_PARTS,
        metavar="NAME",
        help=f"Only these workloads and rivals: {', '.join(_PARTS)}. The rows are printed and not kept.",
    )
    for name, text in {
        "--scratch": "Keeps generated data between runs. Default: ~/.cache/wdsgen-benchmark.",
        "--out": "For results.json, benchmarks.md and benchmarks.png. Default: SCRATCH/results.",
        "--peer-envs": "Where the peers are installed. Default: SCRATCH/peer-envs.",
        "--photos": "Photographs to use in place of generated pictures.",
    }.items():
        parser.add_argument(name, type=lambda path: Path(path).resolve(), metavar="DIR", help=text)
    options = parser.parse_args(argv)
    if unknown := [name for name in options.sections if name not in SECTIONS]:
        parser.error(f"there is no section {unknown[0]!r}. Choose from {', '.join(SECTIONS)}.")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be 1 or more.")
    scratch = options.scratch or Path.home() / ".cache/wdsgen-benchmark"
    out = options.out or scratch / ("quick-results" if options.quick else "results")
    if options.show:
        return _show(out, options.sections)
    if options.quick and (out == _DOCS or not all(old.quick for old in report.read_results(out).values())):
        parser.error(f"{out} is for real figures, which --quick would replace. Pass another --out.")

    peer_envs = options.peer_envs or scratch / "peer-envs"
    run = Run(scratch, peer_envs, options.photos, options.quick, options.rounds, tuple(options.only))
    failed = False
    for name in options.sections or SECTIONS:
        result = _measure(name, run)
        failed |= result.error is not None
        if not run.only:
            results = report.read_results(out) | {name: result}
            report.write_results(out, results)
            if name == "peers":
                chart.draw(result, out / "benchmarks.png")
    if not run.only:
        print(f"The results are in {out / 'benchmarks.md'}.")
    return int(failed)


def _show(out: Path, sections: Sequence[str]) -> int:
    results = report.read_results(out)
    names = [name for name in sections or SECTIONS if name in results]
    if not names:
        print(f"{out} has no such results. Run the sections first, or pass --out docs.", file=sys.stderr)
        return 1
    for name in names:
        print(f"## {name}\n{report.table({name: results[name]})}", end="")
    return 0


def _measure(name: str, run: Run) -> report.Result:
    rows, error, start = [], None, time.perf_counter()
    print(name, flush=True)
    try:
        for row in in_child(f"{_PACKAGE}.{name}:measure", run):
            rows.append(row)
            print("  " + " | ".join(filter(None, report.cells(row))), flush=True)
    except ChildFailed as failure:
        print(failure, file=sys.stderr)
        error = str(failure).strip().rpartition("\n")[2]
    seconds = round(time.perf_counter() - start, 1)
    print(f"  {'failed after' if error else 'took'} {seconds} s", flush=True)
    return report.Result(rows, error, seconds, run.quick, report.hardware(), report.versions(name))


if __name__ == "__main__":
    sys.exit(main())
