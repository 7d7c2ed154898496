"""Finding shots: the time against decoding the file once, and the cuts against PySceneDetect's.

The videos are H.264 at 24 frames a second. Their shots last 2 to 4 seconds, and are in turn slow, shaky and
fast. wdsgen checks the whole file, as `convert` does, and must find every cut. The bare loop decodes each
frame and drops it. Times are CPU time, so that a decoder's threads count.

PySceneDetect runs its `AdaptiveDetector` with the default settings, on footage that also has shots of a few
frames. Its row is left out unless `scenedetect-headless` is installed.
"""

import importlib
import io
import time
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from itertools import accumulate
from pathlib import Path

import av
import numpy as np
from PIL import Image
from xxhash import xxh3_64_hexdigest

from benchmarks import footage, pictures
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.timing import medians, ratio
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.scan import scan_video
from wdsgen.codecs.video.shots import ShotFinder

SMALL, HD = (320, 240), (1920, 1080)


def measure(run: Run) -> Iterator[Row]:
    for size, shots in ((SMALL, run.size(24, 3)), (HD, run.size(6, 2))):
        yield _time(run, size, _lengths(shots, run.size(48, 8), run.size(96, 12)))
    if find_spec("scenedetect"):
        yield _accuracy(run, _lengths(run.size(100, 6), 3, 60))


def _lengths(shots: int, least: int, most: int) -> list[int]:
    return [int(frames) for frames in np.random.default_rng(0).integers(least, most, shots)]


def _film(run: Run, size: pictures.Size, lengths: list[int]) -> Path:
    files = pictures.encoded(pictures.LARGE_PICTURE, run.size(8, 3), run.photos)

    def make(folder: Path) -> None:
        folder.mkdir()
        stills = [Image.open(io.BytesIO(file)).convert("RGB") for file in files]
        (folder / "film.mp4").write_bytes(footage.filmed(footage.edited(stills, lengths, size)))

    name = xxh3_64_hexdigest(b"".join(files) + repr((size, lengths)).encode())
    return run.kept(f"scenes-{name}", make) / "film.mp4"


def _cuts(video: bytes) -> list[int]:
    finder = ShotFinder()
    shots = finder.finish(scan_video(video, Limits(), [], finder.watch).times)
    return [shot.start for shot in shots.usable[1:]]


def _decode(video: bytes) -> None:
    with av.open(io.BytesIO(video)) as container:
        for _ in container.decode(video=0):
            pass


def _time(run: Run, size: pictures.Size, lengths: list[int]) -> Row:
    video = _film(run, size, lengths).read_bytes()
    require(_cuts(video) == list(accumulate(lengths[:-1])), "The cuts that were found are not the film's.")

    def cost(work: Callable[[bytes], object]) -> float:
        start = time.process_time()
        work(video)
        return (time.process_time() - start) * 1e6 / sum(lengths)

    field = {"wdsgen": partial(cost, _cuts), "a bare PyAV loop": partial(cost, _decode)}
    costs = medians(field, run.effort.rounds)
    work = f"Finding the shots of a {size[0]}×{size[1]} video, time against decoding it once"
    return Row(work, dict(costs), "µs a frame", ratio(*costs.values()), most=1.3)


def _accuracy(run: Run, lengths: list[int]) -> Row:
    scenedetect = importlib.import_module("scenedetect")
    film, true = _film(run, SMALL, lengths), set(accumulate(lengths[:-1]))
    scenes = scenedetect.detect(str(film), scenedetect.AdaptiveDetector())
    found = {
        "wdsgen": _cuts(film.read_bytes()),
        "PySceneDetect": [start.frame_num for start, _ in scenes[1:]],
    }
    scores = {name: 200 * len(true & set(cuts)) / (len(true) + len(cuts)) for name, cuts in found.items()}
    lead = scores["wdsgen"] - scores["PySceneDetect"]
    return Row(
        "Cuts that are exact to the frame, F1 against PySceneDetect", scores, "%", lead, " points", least=0
    )
