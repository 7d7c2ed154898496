"""Converting: a folder of JPEGs, prompts, noise scores, and sources of gigabytes."""

import io
import json
import math
import shutil
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

import wdsgen
from tools.benchmark import layouts, pictures
from tools.benchmark.processes import in_fresh_process
from tools.benchmark.rows import Row, require
from tools.benchmark.run import Run
from tools.benchmark.sections.writing import stock_writer
from tools.benchmark.sets import size_of
from tools.benchmark.workloads import LARGE

LINEAR = 12
"""Ten times the data may take this many times as long."""


def measure(run: Run) -> Iterator[Row]:
    yield _jpeg_folder(run)
    yield _prompts(run)
    yield _noise_scores(run)
    yield from _growth(
        run,
        ".pt",
        LARGE.record.itemsize,
        lambda folder, n: layouts.write_pt(folder, n, n),
        layouts.check_latents,
    )
    for kind, write, files in (
        ("parquet", layouts.write_parquet, pictures.encoded(pictures.LARGE_PICTURE, run.size(8, 2))),
        ("HDF5", layouts.write_hdf5, pictures.encoded((512, 512), run.size(8, 2), format="PNG")),
    ):
        each = sum(map(len, files)) / len(files)
        yield from _growth(
            run, kind, each, partial(write, files=files), partial(layouts.check_pictures, files=files)
        )


def _jpeg_folder(run: Run) -> Row:
    count, files = run.size(12_000, 32), pictures.encoded(pictures.IMAGENET, run.size(24, 2), run.photos)
    with run.temporary(needs=3 * count * len(files[0])) as scratch:
        source, dest = scratch / "source", scratch / "set"
        layouts.write_class_folders(source, count, files)
        run.settle()

        def ours(**options: Any) -> float:
            seconds = in_fresh_process(layouts.timed_conversion, source, dest, options)[0]
            layouts.check_pictures(dest, count, files)
            return seconds

        def script() -> float:
            start = time.perf_counter()
            written = _pillow_script(source, dest)
            require(written == count, f"The script wrote {written} of {count} images.")
            return time.perf_counter() - start

        ways = {
            "wdsgen": ours,
            "wdsgen with one worker": lambda: ours(workers=1),
            "Pillow and ShardWriter": script,
        }
        figures = dict.fromkeys(ways, 0.0)
        for _ in range(run.size(2, 1)):  # in turns, since whoever writes first pays for fresh page cache
            for name, way in ways.items():
                figures[name] = max(figures[name], count / way())
                shutil.rmtree(dest)
    ratio = figures["wdsgen"] / figures["Pillow and ShardWriter"]
    return Row(f"A folder of {count:,} JPEGs, each checked", figures, "images/s", ratio, least=2)


def _pillow_script(source: Path, dest: Path) -> int:
    """It stores the file's own bytes, as wdsgen does, and so is spared encoding."""
    with stock_writer(dest) as writer:
        for cls, folder in enumerate(sorted(source.iterdir())):
            for path in sorted(folder.iterdir()):
                data = path.read_bytes()
                Image.open(io.BytesIO(data)).load()
                writer.write({"__key__": path.stem, "jpg": data, "cls": cls})
        return writer.total


def _prompts(run: Run) -> Row:
    def prompt(number: int) -> str:
        return f"a photo of {number} red kites above a harbour at dawn, with a sign that says hello"

    count = run.size(200_000, 200)
    with run.temporary(needs=count * 4e3) as scratch:
        (scratch / "source").mkdir()
        with (scratch / "source/train.jsonl").open("w") as file:
            for i in range(count):
                row = {"prompt": prompt(i), "number": i, "include": [{"class": "kite", "count": i % 5}]}
                print(json.dumps(row), file=file)
        seconds, _ = in_fresh_process(layouts.timed_conversion, scratch / "source", scratch / "set")
        for sample in layouts.spot_checks(scratch / "set", count):
            require(sample["caption"] == prompt(sample["meta"]["number"]), "A prompt has another's metadata.")
    return Row(
        f"{count:,} prompts with metadata", {"wdsgen": count / seconds}, "prompts/s", seconds, " s", most=60
    )


def _noise_scores(run: Run) -> Row:
    folder, prompts = layouts.noise_score_set(run)
    rows = sum(len(wdsgen.Dataset(folder, split)) for split in wdsgen.Dataset(folder).splits)
    require(rows == prompts * layouts.NOISES, f"{folder} has only {rows} rows.")
    for sample in layouts.spot_checks(folder, prompts * 8 // 10 * layouts.NOISES):
        layouts.check_noise(sample["latents"], sample["text"], int(sample["group"]), sample["meta"])
    tensors = 2 * (rows * math.prod(layouts.NOISE_SHAPE) + prompts * math.prod(layouts.EMBEDDING_SHAPE))
    figures = {"the set and its index": size_of(folder) / 1e6, "its tensors": tensors / 1e6}
    return Row(
        f"Size of {prompts} × {layouts.NOISES} noise scores",
        figures,
        "MB",
        size_of(folder) / tensors,
        most=1.1,
    )


def _growth(
    run: Run, kind: str, each: float, write: Callable[[Path, int], None], check: Callable[[Path, int], None]
) -> Iterator[Row]:
    """One file of each size, which leaves the converter to divide it."""
    seconds, memory = {}, {}
    for factor in (1, 10):
        count = factor * math.ceil(run.size(400_000_000, 1_000_000) / each)
        with run.temporary(needs=2.5 * count * each) as scratch:
            write(scratch / "source", count)
            run.settle()
            name = f"{size_of(scratch / 'source') / 1e9:.2g} GB"
            seconds[name], usage = in_fresh_process(
                layouts.timed_conversion, scratch / "source", scratch / "set"
            )
            memory[name] = usage.largest
            check(scratch / "set", count)
    small, large = seconds
    yield Row(f"One {kind} file, peak memory of a worker", memory, "MB", memory[large], " MB", most=1500)
    yield Row(
        f"One {kind} file, time for 10× the data", seconds, "s", seconds[large] / seconds[small], most=LINEAR
    )
