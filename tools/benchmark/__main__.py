"""Measures wdsgen against its targets. docs/benchmarks.md gives the method of each section."""

import argparse
import importlib
import sys
import time
import traceback
from collections.abc import Sequence
from pathlib import Path

from tools.benchmark import chart, report
from tools.benchmark.run import Run
from tools.benchmark.sections import SECTIONS

_DOCS = Path(__file__).resolve().parents[2] / "docs"


def main(argv: Sequence[str] | None = None) -> int:
    """The status is 1 if a section failed. A missed target is a result, not a failure."""
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument(
        "sections", nargs="*", metavar="SECTION", help=f"{', '.join(SECTIONS)}. Default: all."
    )
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, only to see that it works.")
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
    scratch = options.scratch or Path.home() / ".cache/wdsgen-benchmark"
    out = options.out or scratch / ("quick-results" if options.quick else "results")
    if options.quick and (out == _DOCS or not all(old.quick for old in report.read_results(out).values())):
        parser.error(f"{out} is for real figures, which --quick would replace. Pass another --out.")

    run = Run(scratch, options.peer_envs or scratch / "peer-envs", options.photos, options.quick)
    failed = False
    for name in options.sections or SECTIONS:
        result = _measure(name, run)
        failed |= result.error is not None
        results = report.read_results(out) | {name: result}
        report.write_results(out, results)
        chart.draw(results, out / "benchmarks.png")
    print(f"The results are in {out / 'benchmarks.md'}.")
    return int(failed)


def _measure(name: str, run: Run) -> report.Result:
    rows, error, start = [], None, time.perf_counter()
    print(name, flush=True)
    try:
        for row in importlib.import_module(f"tools.benchmark.sections.{name}").measure(run):
            rows.append(row)
            print("  " + " | ".join(filter(None, report.cells(row))), flush=True)
    except Exception as failure:
        traceback.print_exc()
        error = f"{type(failure).__name__}: {str(failure).strip().rpartition(chr(10))[2]}"
    seconds = round(time.perf_counter() - start, 1)
    print(f"  {'failed after' if error else 'took'} {seconds} s", flush=True)
    return report.Result(rows, error, seconds, run.quick, report.hardware(), report.versions(name))


if __name__ == "__main__":
    sys.exit(main())
