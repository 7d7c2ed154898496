"""JPEGs to 256 crops: the rate against webdataset with Pillow, SPDL and datago, and the error.

The sets repeat 24 pictures of quality 90, and a batch has 32. Generated pictures are overlapping discs of
every scale with grain, which have about the file size of a photograph. With `--photos`, large photographs are
shrunk to the size and small photographs are laid side by side. That packs in fine detail, which is the harder
case for a decode at reduced scale.

PSNR is against a full decode, a centre crop and Pillow's bicubic resize, which is what webdataset does here.
The target applies to the worst picture. The small pictures are also stored as PPM files with a short side of
256, which are cropped without decoding or scaling.

SPDL gets the tars mapped and indexed beforehand, and decodes a batch on each thread, with the FFmpeg of
PyAV's wheel, at full or half scale. It need not reach any PSNR, and its setting names its worst PSNR.

datago gets loose files, since it reads tars only over HTTP and does not shuffle their samples. It has one
square bucket, and always decodes at full scale and resizes with Lanczos. Its setting names its PSNR too.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import webdataset as wds

import wdsgen
from benchmarks import contenders, peers
from benchmarks.pictures import CROP, LARGE_PICTURE, SIZES, psnr, reference_crop
from benchmarks.rows import RATE, Row, pair
from benchmarks.run import Run
from benchmarks.sets import ImageSet
from benchmarks.timing import Contender, race, ratio, reading

LEAST_PSNR = 40
_PILLOW, _DRAFT = "webdataset with Pillow", "webdataset with Pillow and `Image.draft`"
_PIXELS = "wdsgen on pixels"
_PEERS = {"spdl": "SPDL", "datago": "datago"}


def measure(run: Run) -> Iterator[Row]:
    failures = []
    for size in run.chosen(SIZES).values():
        images, is_large = ImageSet(run, size), size == LARGE_PICTURE
        urls, wanted = wdsgen.Dataset(images.folder).urls, run.chosen(dict.fromkeys(["webdataset", *_PEERS]))
        rivals: dict[str, Contender] = {}
        with ExitStack() as stack:
            if "webdataset" in wanted:
                rivals[_PILLOW] = _webdataset(images, urls, draft=False)
                if is_large:
                    rivals[_DRAFT] = _webdataset(images, urls, draft=True)
            for name, title in _PEERS.items():
                if name not in wanted:
                    continue
                paths = [str(loose_files(run, images))] if name == "datago" else urls
                arguments = (paths, images.count, images.batch_size, images.files)
                try:
                    rivals[title] = stack.enter_context(peers.started(name, run, "image_rounds", *arguments))
                except RuntimeError as error:
                    failures.append(f"{error}\n{title} failed on {images.title}.")
            loader = stack.enter_context(wdsgen.Loader(images.folder, *images.stages()))
            ours = reading(loader.__iter__, images.count, images.crops.check)
            field = rivals | {"wdsgen": ours}
            if not is_large:
                unpacked = stack.enter_context(wdsgen.Loader(_as_pixels(run, images), *images.stages()))
                field[_PIXELS] = reading(unpacked.__iter__, images.count, images.crops.check)
            rates = race(field, run.long_effort, close=("wdsgen", _PILLOW))
        for name in rivals:
            work, figures = f"{images.title} to a {CROP} crop, against {name}", pair(rates, name)
            least = (3.3 if is_large else 2.6) if name == _PILLOW else None
            yield Row(work, figures, RATE, ratio(*figures.values()), least=least)
        if _PIXELS in rates and _PILLOW in rates:
            figures = {name: rates[name].first(run.long_effort.rounds) for name in (_PIXELS, _PILLOW)}
            work = f"{images.title} stored as pixels, against {_PILLOW} on the JPEGs"
            yield Row(work, figures, RATE, ratio(*figures.values()), least=12)
        yield from _errors(run, images)
    if failures:
        raise RuntimeError("\n".join(failures))


def _as_pixels(run: Run, images: ImageSet) -> Path:
    convert = partial(wdsgen.convert, images.folder, image_format="ppm", short_side=CROP, shard_size="64MB")
    return run.kept(f"{images.folder.name}-pixels", convert)


def loose_files(run: Run, images: ImageSet) -> Path:
    """The set as a file for each sample, in a folder for each class."""

    def write(folder: Path) -> None:
        for number in range(images.count):
            cls = number % len(images.files)
            (folder / str(cls)).mkdir(parents=True, exist_ok=True)
            (folder / f"{cls}/{number:09}.jpg").write_bytes(images.files[cls])

    return run.kept(f"{images.folder.name}-files", write)


def _webdataset(images: ImageSet, urls: list[str], draft: bool) -> Contender:
    decoding = [wds.map(partial(_with_pillow, draft))]
    return contenders.webdataset(urls, images.batch_size, decoding, images.count, images.crops.check)


def _with_pillow(draft: bool, sample: dict[str, Any]) -> dict[str, Any]:
    return {
        "image": reference_crop(sample["jpg"], CROP, draft=draft).transpose(2, 0, 1),
        "cls": int(sample["cls"]),
    }


def _errors(run: Run, images: ImageSet) -> Iterator[Row]:
    def errors(exact: bool) -> list[float]:
        stages = images.stages(len(images.files), exact=exact)
        with wdsgen.Loader(images.folder, *stages, shuffle=False, threads=0) as loader:
            return images.crops.errors(next(iter(loader)))

    found, kind = errors(False), "photographs" if run.photos else "generated pictures"
    figures = {"worst": psnr(max(found)), "all": psnr(np.mean(found))}
    yield Row(
        f"{images.title}, PSNR on {len(found)} {kind}",
        figures,
        "dB",
        figures["worst"],
        " dB",
        least=LEAST_PSNR,
    )
    differing = int(np.count_nonzero(errors(True)))
    work = f"{images.title}, crops that differ with `exact=True`"
    yield Row(work, {"compared": len(found)}, "crops", differing, "", most=0)
