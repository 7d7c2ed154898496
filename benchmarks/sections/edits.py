"""Correcting captions in an encoded set: one edit with its update, reading after many, and compacting.

The source is small JPEGs with captions, as a folder and as Parquet. The models are functions that cost next
to nothing, and give 8 KB latents and 1 KB of text. An update always looks through the whole source.
"""

import io
import shutil
import warnings
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import wdsgen
from benchmarks.rows import RATE, Row, require
from benchmarks.run import Run
from benchmarks.sets import size_of
from benchmarks.timing import medians, medians_by_figure, percent, race, ratio, reading, seconds_of

_CALLS: list[str] = []


def _vae(images: torch.Tensor) -> torch.Tensor:
    _CALLS.append("vae")
    return images[:, [0, 1, 2, 0]].half()


def _text_encoder(captions: list[str]) -> torch.Tensor:
    """Its output is the caption's number of letters."""
    _CALLS.append("text")
    return torch.tensor(list(map(len, captions))).half()[:, None, None].expand(-1, 8, 64)


def measure(run: Run) -> Iterator[Row]:
    total, edits = run.size(100_000, 300), run.size(1000, 10)
    warnings.filterwarnings("ignore", "Pending", wdsgen.WdsgenWarning)
    with run.temporary(needs=8e9) as folder:
        for name, write in (("a folder", _write_folder), ("Parquet", _write_parquet)):
            source, root = folder / name / "source", folder / name / "set"
            source.mkdir(parents=True)
            write(source, total)
            wdsgen.encode(source, root, vae=_vae, text_encoder=_text_encoder, size=32, batch_size=256)
            yield from _one_edit(run, root, f"{total:,} samples from {name}")
        wdsgen.compact(root, prune=True)
        yield _reading(run, root, total, edits)
        yield _compacting(run, source, folder / "pictures", total)


def _jpegs(total: int) -> Iterator[bytes]:
    random = np.random.default_rng(0)
    for _ in range(total):
        cells = Image.fromarray(random.integers(0, 256, (4, 4, 3), np.uint8))
        cells.resize((32, 32)).save(data := io.BytesIO(), "JPEG")
        yield data.getvalue()


def _write_folder(source: Path, total: int) -> None:
    for number, data in enumerate(_jpegs(total)):
        (source / f"{number}.jpg").write_bytes(data)
        (source / f"{number}.txt").write_text(f"photo {number}")


def _write_parquet(source: Path, total: int) -> None:
    columns = {"image": list(_jpegs(total)), "caption": [f"photo {number}" for number in range(total)]}
    pq.write_table(pa.table(columns), source / "train.parquet", row_group_size=1000)


def _keys(root: Path) -> list[str]:
    return [row["key"] for row in wdsgen.ls(root)]


def _one_edit(run: Run, root: Path, title: str) -> Iterator[Row]:
    keys, numbers = _keys(root), count()

    def edit() -> dict[str, float]:
        key, caption, before = keys[next(numbers)], "a corrected caption", size_of(root)
        seconds = seconds_of(lambda: wdsgen.edit(root, {key: {"caption": caption}}))
        seconds += seconds_of(lambda: wdsgen.update(root, text_encoder=_text_encoder))
        require(wdsgen.Dataset(root)[key]["text"][0, 0] == len(caption), "The text is the old caption's.")
        return {"s": seconds, "MB": (size_of(root) - before) / 1e6}

    found = medians_by_figure({"wdsgen": edit}, run.long_effort.rounds)
    yield Row(f"One edit with its update, {title}", {}, "", found["s"]["wdsgen"], " s", most=3)
    yield Row(f"What that writes, {title}", {}, "", found["MB"]["wdsgen"], " MB", most=1)
    _CALLS.clear()
    wdsgen.update(root, vae=_vae, text_encoder=_text_encoder)
    yield Row(f"Model calls in an update with nothing to do, {title}", {}, "", len(_CALLS), "", most=0)


def _reading(run: Run, fresh: Path, total: int, edits: int) -> Row:
    edited = shutil.copytree(fresh, fresh.with_name("edited"))
    for key in np.random.default_rng(0).choice(_keys(edited), edits, replace=False).tolist():
        wdsgen.edit(edited, {key: {"caption": "corrected"}})
    wdsgen.update(edited, text_encoder=_text_encoder)
    run.settle()

    def check(batch: dict[str, Any]) -> None:
        require(batch["text"][:, 0, 0].tolist() == list(map(len, batch["caption"])), "A text is out of date.")

    def loader(root: Path) -> wdsgen.Loader:
        return wdsgen.Loader(root, wdsgen.bucket_batch(run.size(250, 10)), wdsgen.decode())

    with loader(edited) as after, loader(fresh) as before:
        loaders = {"edited": after, "fresh": before}
        rates = race({name: reading(one.__iter__, total, check) for name, one in loaders.items()}, run.effort)
    result = percent(rates["edited"], rates["fresh"])
    return Row(f"Reading {total:,} samples after {edits:,} single edits", rates, RATE, result, "%", least=90)


def _compacting(run: Run, source: Path, root: Path, total: int) -> Row:
    def timed(work: Callable[[], Any]) -> float:
        run.settle()
        return seconds_of(work)

    def convert() -> float:
        shutil.rmtree(root, ignore_errors=True)
        return timed(lambda: wdsgen.convert(source, root))

    def compact() -> float:
        wdsgen.edit(root, {wdsgen.Dataset(root)[0]["__key__"]: {"caption": "corrected"}})
        return timed(lambda: wdsgen.compact(root))

    seconds = medians({"converting": convert, "compacting": compact}, run.long_effort.rounds)
    result = ratio(seconds["compacting"], seconds["converting"])
    return Row(f"Compacting {total:,} small JPEGs", seconds, "s", result, most=1.5)
