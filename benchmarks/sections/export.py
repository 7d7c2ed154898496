"""`export` against `cp -r` on the files that it wrote, and its peak memory at 1× and 10× the data.

The set has JPEG photographs of 1536×1024 with captions. Both contenders read from the page cache and write to
an empty folder, and neither waits for the disk. `cp` is told not to share blocks with its source. wdsgen's
time includes opening the set, checking every checksum, and its record of the files.

Memory is the peak of a fresh process, with photographs of 500×375. The size of the index on disk is
subtracted from the larger set's peak.
"""

import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import wdsgen
from benchmarks import pictures
from benchmarks.processes import in_fresh_process
from benchmarks.rows import RATE, Row, require
from benchmarks.run import Run
from benchmarks.sections.memory import FLAT
from benchmarks.sets import size_of
from benchmarks.timing import medians, percent, seconds_of


def measure(run: Run) -> Iterator[Row]:
    count = run.size(3000, 24)
    photos = pictures.encoded((1536, 1024), run.size(8, 2), run.photos)
    needs = count * max(map(len, photos))
    with run.temporary(3 * needs) as scratch:
        folder, files = scratch / "set", scratch / "files"
        _write(folder, photos, count)
        _export(folder, "folder", files)
        _check(files, photos, count)
        contenders = {"wdsgen": partial(_export, folder, "folder"), "`cp -r`": partial(_copy, files)}
        rounds = {name: partial(_rate, run, one, count) for name, one in contenders.items()}
        rates = medians(rounds, run.effort.rounds)
        work = f"Exporting {count:,} captioned photographs, against `cp -r`"
        yield Row(work, dict(rates), RATE, percent(*rates.values()), "%", least=70)
        again = seconds_of(partial(_export, folder, "folder", files))
        yield Row("Exporting them again, with nothing changed", {"wdsgen": count / again}, RATE)
    yield from _memory(run)


def _memory(run: Run) -> Iterator[Row]:
    photos, usual = pictures.encoded((500, 375), run.size(8, 2), run.photos), run.size(3000, 24)
    peaks: dict[str, dict[str, float]] = {"folder": {}, "imagefolder": {}}
    for count in (usual, 10 * usual):
        with run.temporary(3 * count * max(map(len, photos))) as scratch:
            _write(scratch / "set", photos, count)
            index = size_of(scratch / "set/.wdsgen") / 1e6
            for to, own in peaks.items():
                own[f"{count:,} samples"] = in_fresh_process(_export, scratch / "set", to, scratch / to)[
                    1
                ].total
    for to, own in peaks.items():
        small, large = own.values()
        work = f"Exporting to `{to}`, memory for 10× the data"
        yield Row(work, own | {"the larger index": index}, "MB", (large - index) / small, most=FLAT)


def _caption(number: int) -> str:
    return f"{number}: a photograph of overlapping discs of many colours, in daylight, with a little grain"


def _write(folder: Path, photos: list[bytes], count: int) -> None:
    with wdsgen.Writer(folder) as writer:
        for number in range(count):
            writer.write({"jpg": photos[number % len(photos)], "caption.txt": _caption(number)})


def _check(files: Path, photos: list[bytes], count: int) -> None:
    numbers = {int(path.read_text().partition(":")[0]): path for path in files.rglob("*.txt")}
    require(len(numbers) == count, f"{files} has {len(numbers)} captions, not {count}.")
    for number, path in numbers.items():
        is_right = path.with_suffix(".jpg").read_bytes() == photos[number % len(photos)]
        require(is_right, f"{path} lies beside another picture than its own.")


def _export(folder: Path, to: str, dest: Path) -> None:
    wdsgen.export(folder, dest, to=to)


def _copy(files: Path, dest: Path) -> None:
    subprocess.run(["cp", "-r", "--reflink=never", files, dest], check=True)


def _rate(run: Run, write: Callable[[Path], None], count: int) -> float:
    run.settle()
    with run.temporary() as scratch:
        return count / seconds_of(partial(write, scratch / "copy"))
