"""This checkout against the first release, which is taken from the repository's history."""

import json
import os
import shutil
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks import layouts, pictures
from benchmarks.rows import RATE, Row
from benchmarks.run import Run
from benchmarks.timing import medians, ratio
from benchmarks.workloads import LARGE, SMALL

FIRST_RELEASE = "899ca38"
_CHECKOUT = Path(__file__).resolve().parents[2]


def measure(run: Run) -> Iterator[Row]:
    times = (run.effort.warm_up, run.effort.seconds)
    packages = {"now": _CHECKOUT, "0.1": run.kept(f"wdsgen-{FIRST_RELEASE}", _extract)}

    def race(work: str, arguments: Callable[[Path], list[object]], folder: Path) -> Row:
        """Each side has a set of its own, in its own format."""

        def once(side: str) -> float:
            given = arguments(folder / side)
            if given[0] != "read":
                shutil.rmtree(folder / side, ignore_errors=True)
            run.settle()
            return _measured(packages[side], folder, given)

        rates = medians({side: partial(once, side) for side in packages}, run.long_effort.rounds)
        return Row(work, rates, RATE, ratio(rates["now"], rates["0.1"]), least=0.9)

    for workload in (SMALL, LARGE):
        name, count = workload.name, workload.count(run.quick)
        with run.temporary(needs=3 * count * workload.record.itemsize) as folder:
            yield race(f"Writing {workload.title}", lambda dest: ["write", name, count, str(dest)], folder)  # noqa: B023
            yield race(f"Reading {workload.title}", lambda url: ["read", str(url), name, *times], folder)  # noqa: B023

    for title, make in (
        ("a folder of JPEGs", _jpegs),
        ("prompts", _prompts),
        (f".pt files of {LARGE.title}", _tensors),
    ):
        with run.temporary(needs=3e9) as folder:
            make(run, folder / "source")
            yield race(
                f"Converting {title}",
                lambda dest: ["convert", str(dest.parent / "source"), str(dest)],
                folder,
            )
            if make is _jpegs:
                yield race("Reading those as 256 crops", lambda url: ["read", str(url), None, *times], folder)


def _extract(folder: Path) -> None:
    folder.mkdir()
    archive = subprocess.run(
        ["git", "archive", FIRST_RELEASE, "wdsgen"], cwd=_CHECKOUT, capture_output=True, check=True
    )
    subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)


def _measured(package: Path, folder: Path, arguments: list[object]) -> float:
    command = [sys.executable, "-m", "benchmarks.any_release", json.dumps([str(package), *arguments])]
    environment = os.environ | {"PYTHONPATH": f"{package}{os.pathsep}{_CHECKOUT}"}
    return float(
        subprocess.run(command, cwd=folder, env=environment, stdout=subprocess.PIPE, check=True).stdout
    )


def _jpegs(run: Run, folder: Path) -> None:
    folder.mkdir()
    files = pictures.encoded(pictures.IMAGENET, run.size(24, 2), run.photos)
    for i in range(run.size(6000, 32)):
        (folder / f"{i:06}.jpg").write_bytes(files[i % len(files)])
        (folder / f"{i:06}.txt").write_text(f"picture {i}")


def _prompts(run: Run, folder: Path) -> None:
    folder.mkdir()
    rows = (
        json.dumps({"prompt": f"a photo of {i} cats", "tag": "count", "n": i})
        for i in range(run.size(100_000, 100))
    )
    (folder / "train.jsonl").write_text("\n".join(rows))


def _tensors(run: Run, folder: Path) -> None:
    layouts.write_pt(folder, run.size(2048, 8), run.size(512, 4))
