"""JPEGs to 256 crops: the rate, the error, and how the rate grows with threads."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import webdataset as wds

import wdsgen
from tools.benchmark import contenders
from tools.benchmark.pictures import IMAGENET, LARGE_PICTURE, reference_crop
from tools.benchmark.rows import RATE, Row
from tools.benchmark.run import CORES, Run
from tools.benchmark.sets import CROP, LEAST_PSNR, ImageSet, psnr


def measure(run: Run) -> Iterator[Row]:
    small, large = ImageSet(run, IMAGENET), ImageSet(run, LARGE_PICTURE)
    for images, least in ((small, 1.8), (large, 4)):
        ours = _rate(run, images)
        yield _against_pillow(run, images, ours, least)
        if images is large:
            yield _against_pillow(run, images, ours, None, draft=True)
        yield from _errors(run, images)
    counts = [1 << power for power in range(1 if run.quick else (2 * CORES).bit_length())]
    for processes in (False, True):
        rates = {f"threads={n}": _rate(run, small, threads=n, processes=processes) for n in counts}
        gain = max(rates.values()) / rates["threads=1"]
        yield Row(f"{small.title}, gain from more threads, `processes={processes}`", rates, RATE, gain)


def _rate(run: Run, images: ImageSet, **options: Any) -> float:
    return contenders.loader_rate(run, images.folder, images.stages(), images.count, images.check, **options)


def _against_pillow(run: Run, images: ImageSet, ours: float, least: float | None, draft: bool = False) -> Row:
    urls, decoding = wdsgen.Dataset(images.folder).urls, [wds.map(partial(_with_pillow, draft))]
    make = partial(contenders.webdataset_loader, urls, images.batch_size, decoding)
    theirs = contenders.best_of_workers(run, make, images.count, images.check)
    ours = max(ours, _rate(run, images))  # two tries, as webdataset has
    name = "webdataset with Pillow" + " and `Image.draft`" * draft
    work = f"{images.title} to a {CROP} crop" + ", both at reduced scale" * draft
    figures = {"wdsgen": ours, name: theirs.rate}
    return Row(work, figures, RATE, ours / theirs.rate, least=least, settings={name: theirs.settings})


def _with_pillow(draft: bool, sample: dict[str, Any]) -> dict[str, Any]:
    return {
        "image": reference_crop(sample["jpg"], CROP, draft=draft).transpose(2, 0, 1),
        "cls": int(sample["cls"]),
    }


def _errors(run: Run, images: ImageSet) -> Iterator[Row]:
    def errors(exact: bool) -> list[float]:
        stages = images.stages(len(images.files), exact=exact)
        with wdsgen.Loader(images.folder, *stages, shuffle=False, threads=0) as loader:
            return images.errors(next(iter(loader)))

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
