"""Converting: a folder of JPEGs, prompts and noise scores.

Each conversion runs in a fresh process, on every core, and its time includes starting the workers. The Pillow
script is one process that loads each image and stores the file's bytes with `ShardWriter`.
"""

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
from benchmarks import layouts, pictures
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.sections.writing import stock_writer
from benchmarks.sets import size_of
from benchmarks.timing import derived, medians, ratio


def measure(run: Run) -> Iterator[Row]:
    yield _jpeg_folder(run)
    yield _prompts(run)
    yield _noise_scores(run)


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

        def rate(way: Callable[[], float]) -> float:
            seconds = way()
            shutil.rmtree(dest)
            run.settle()
            return count / seconds

        rates = medians({name: partial(rate, way) for name, way in ways.items()}, run.long_effort.rounds)
    gain = ratio(rates["wdsgen"], rates["Pillow and ShardWriter"])
    return Row(f"A folder of {count:,} JPEGs, each checked", rates, "images/s", gain, least=2)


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

        def rate() -> float:
            seconds, _ = in_fresh_process(layouts.timed_conversion, scratch / "source", scratch / "set")
            for sample in layouts.spot_checks(scratch / "set", count):
                require(
                    sample["caption"] == prompt(sample["meta"]["number"]), "A prompt has another's metadata."
                )
            shutil.rmtree(scratch / "set")
            return count / seconds

        rates = medians({"wdsgen": rate}, run.long_effort.rounds)
    seconds = derived(lambda rate: count / rate, rates["wdsgen"])
    return Row(f"{count:,} prompts with metadata", rates, "prompts/s", seconds, " s", most=60)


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
