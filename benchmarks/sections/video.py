"""Clips: the rate against PyAV alone and with webdataset, a clip from a long file, and memory.

The videos are H.264 of 640×360 at 24 frames a second, with a key frame every two seconds, and pan across a
picture. A clip takes every second frame, at 512×288, and a batch has 4. Every contender scales and converts
with FFmpeg's bicubic filter, and the loaders' clips must match those of the bare loop. That loop runs on
every core, has the files in memory and makes no batch. With sound, the same videos have a stereo AAC track at
48 kHz, which wdsgen gives at 16 kHz, and the bare loop still decodes only pictures.

The 2-hour file is the 10-second file looped. Clips are taken from both with `clip="random"` and
`threads=0`. For memory, the reader pauses so that reading ahead fills up, and the peak is measured as in the
`memory` section.
"""

import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import webdataset as wds
from xxhash import xxh3_64_hexdigest

import wdsgen
from benchmarks import contenders, pictures, videos
from benchmarks.processes import in_fresh_process
from benchmarks.rows import Row, pair, require
from benchmarks.run import CORES, Run
from benchmarks.timing import derived, percent, race, ratio, reading, repeating
from benchmarks.workloads import MIN_SHARDS

SIZE, STRIDE, BATCH = (512, 288), 2, 4
SAMPLE_RATE = 16000
MEMORY = 400
"""In MB."""
_SAME = 50
"""In dB. The next frame of a video, or another colour matrix, is far below it."""


def measure(run: Run) -> Iterator[Row]:
    files, frames = video_files(run), run.size(17, 3)
    yield from _rates(run, files, frames)
    yield _long_file(run, files, frames)
    yield _memory(run, files)
    yield _conversion_memory(run, files)


def video_files(run: Run) -> Path:
    """A folder of a few short videos, each named by its class, and of "ten-seconds" and "two-hours"."""
    stills = pictures.encoded(pictures.LARGE_PICTURE, run.size(8, 2), run.photos)

    def make(folder: Path) -> None:
        folder.mkdir()
        for number, still in enumerate(stills):
            (folder / f"{number}.mp4").write_bytes(videos.panning(still, run.size(4, 1)))
        seconds = run.size(10, 1)
        (folder / "ten-seconds.mp4").write_bytes(short := videos.panning(stills[0], seconds))
        (folder / "two-hours.mp4").write_bytes(videos.looped(short, seconds, run.size(720, 3)))

    return run.kept(f"video-files-2h-{xxh3_64_hexdigest(b''.join(stills))}", make)


def clip_set(run: Run, files: Path, has_sound: bool = False) -> tuple[Path, int]:
    """The short videos recur, and a sample's class says which it is. Also gives the number of samples."""
    count, distinct = run.size(64, 8), _short_videos(files)
    if has_sound:
        distinct = [videos.with_sound(video, run.size(4, 1)) for video in distinct]

    def write(folder: Path) -> None:
        shard_size = sum(map(len, distinct)) * count // len(distinct) // MIN_SHARDS
        with wdsgen.Writer(folder, shard_size=shard_size, video=True) as writer:
            for number in range(count):
                writer.write({"mp4": distinct[number % len(distinct)], "cls": number % len(distinct)})

    return run.kept(files.name.replace("files", f"{'sound' if has_sound else 'set'}-{count}"), write), count


def set_of_one(run: Run, files: Path, name: str) -> Path:
    def write(folder: Path) -> None:
        with wdsgen.Writer(folder, video=True) as writer:
            writer.write({"mp4": (files / f"{name}.mp4").read_bytes()})

    return run.kept(files.name.replace("files", f"set-{name}"), write)


@cache
def _short_videos(files: Path) -> list[bytes]:
    return [path.read_bytes() for path in sorted(files.glob("[0-9].mp4"))]


def _decoding(frames: int, **options: Any) -> Any:
    return wdsgen.decode(frames=frames, fps=videos.RATE / STRIDE, size=SIZE, **options)


def _is_same(found: Any, wanted: np.ndarray) -> bool:
    return (
        found.shape == wanted.shape
        and pictures.psnr(pictures.squared_error(np.asarray(found), wanted)) > _SAME
    )


def _rates(run: Run, files: Path, frames: int) -> Iterator[Row]:
    folder, count = clip_set(run, files)
    references = [videos.clip(video, frames, STRIDE, SIZE) for video in _short_videos(files)]

    def check(batch: dict[str, Any]) -> None:
        for found, cls in zip(batch["video"], batch["cls"].tolist(), strict=True):
            require(_is_same(found, references[cls]), "A clip is not the one that PyAV alone gives.")

    def check_sound(batch: dict[str, Any]) -> None:
        check(batch)
        heard = batch["audio"].numpy()
        error = np.abs(heard - videos.tone(heard.shape[-1], SAMPLE_RATE)).mean()
        require(error < 0.05, "A clip's sound is not that of its video.")

    def bare(pool: Executor) -> int:
        return sum(pool.map(partial(_bare_clip, files, frames), range(count)))

    urls, decoding = wdsgen.Dataset(folder).urls, [wds.map(partial(_with_pyav, frames))]
    with (
        ProcessPoolExecutor(CORES, multiprocessing.get_context("fork")) as processes,
        ThreadPoolExecutor(CORES) as threads,
        wdsgen.Loader(folder, wdsgen.bucket_batch(BATCH), _decoding(frames)) as loader,
        wdsgen.Loader(
            clip_set(run, files, has_sound=True)[0],
            wdsgen.bucket_batch(BATCH),
            _decoding(frames, audio=SAMPLE_RATE),
        ) as sounding,
    ):
        pools = {f"{CORES} processes": processes, f"{CORES} threads": threads}
        field = {
            "a bare PyAV loop": {name: repeating(partial(bare, pool)) for name, pool in pools.items()},
            "webdataset with PyAV": contenders.webdataset(urls, BATCH, decoding, count, check),
            "wdsgen": reading(loader.__iter__, count, check),
            "wdsgen with sound": reading(sounding.__iter__, count, check_sound),
        }
        rates = race(field, run.effort)
    for rival, compare, unit, least in (
        ("a bare PyAV loop", percent, "%", 90),
        ("webdataset with PyAV", ratio, "×", 1),
    ):
        work, figures = f"Clips of {frames} frames, against {rival}", pair(rates, rival)
        yield Row(work, figures, "clips/s", compare(*figures.values()), unit, least=least)
    figures = {name: rates[name] for name in ("wdsgen with sound", "a bare PyAV loop")}
    work = f"Clips of {frames} frames with their sound, against a bare PyAV loop"
    yield Row(work, figures, "clips/s", percent(*figures.values()), "%", least=80)


def _bare_clip(files: Path, frames: int, number: int) -> int:
    """The video is in memory already, and the clip goes nowhere. Gives the number of clips."""
    distinct = _short_videos(files)
    return videos.clip(distinct[number % len(distinct)], frames, STRIDE, SIZE).shape[1] // frames


def _with_pyav(frames: int, sample: dict[str, Any]) -> dict[str, Any]:
    return {"video": videos.clip(sample["mp4"], frames, STRIDE, SIZE), "cls": int(sample["cls"])}


def _long_file(run: Run, files: Path, frames: int) -> Row:
    """An epoch is one clip, from a new place. The long file is the short one, looped."""
    every = videos.clip((files / "ten-seconds.mp4").read_bytes(), run.size(10, 1) * videos.RATE, 1, SIZE)

    def check(batch: dict[str, Any]) -> None:
        [found] = batch["video"].numpy()
        errors = [pictures.squared_error(found[0, 0], frame) for frame in every[0]]
        numbers = (np.argmin(errors) + STRIDE * np.arange(frames)) % every.shape[1]
        require(_is_same(found, every[:, numbers]), "A clip is not a run of its video's frames.")

    field = {}
    for title, name in (("2 hours", "two-hours"), ("10 seconds", "ten-seconds")):
        stages = (wdsgen.bucket_batch(1), _decoding(frames, clip="random"))
        field[title] = reading(
            wdsgen.Loader(set_of_one(run, files, name), *stages, threads=0).__iter__, 1, check
        )
    times = {
        title: derived(lambda rate: 1000 / rate, rate) for title, rate in race(field, run.effort).items()
    }
    return Row("A clip from a random place in a long file", times, "ms", ratio(*times.values()), most=1.2)


def _memory(run: Run, files: Path) -> Row:
    """Long clips, of which the set has several times `memory`, for a reader that is slow to take them."""
    folder, frames = clip_set(run, files)[0], run.size(81, 5)
    peaks = {
        name: in_fresh_process(_load, folder, frames, pause, options)[1].total
        for name, pause, options in (
            ("reading ahead", run.effort.warm_up, {"memory": f"{MEMORY}MB"}),
            ("`threads=0`", 0, {"threads": 0}),
        )
    }
    work = f'Clips of {frames} frames, what reading ahead adds to peak memory with `memory="{MEMORY}MB"`'
    return Row(work, peaks, "MB", peaks["reading ahead"] - peaks["`threads=0`"], " MB", most=MEMORY)


def _load(folder: Path, frames: int, pause: float, options: dict[str, Any]) -> None:
    stages = (wdsgen.bucket_batch(1), wdsgen.decode(frames=frames, size=SIZE))
    with wdsgen.Loader(folder, *stages, **options) as loader:
        for step, batch in enumerate(islice(loader, 16)):
            require(batch["video"].shape == (1, 3, frames, *SIZE[::-1]), "A clip has the wrong shape.")
            time.sleep(pause * (step % 8 == 7))


def _conversion_memory(run: Run, files: Path) -> Row:
    """Both files are the short one, looped, and are converted by one worker."""
    short, peaks = (files / "ten-seconds.mp4").read_bytes(), {}
    for loops in (run.size(120, 4), run.size(12, 2)):
        with tempfile.TemporaryDirectory(dir=files.parent) as folder:
            (film := Path(folder, "film.mp4")).write_bytes(videos.looped(short, run.size(10, 1), loops))
            name = f"{film.stat().st_size / 1e6:,.1f} MB of video"
            peaks[name] = in_fresh_process(_convert, film)[1].total
    long, brief = peaks.values()
    return Row("Converting a video, memory for 10× the length", peaks, "MB", long / brief, most=1.2)


def _convert(film: Path) -> None:
    film.with_suffix(".txt").write_text("a film")
    require(
        wdsgen.convert(film, film.parent / "set", workers=1).size > film.stat().st_size,
        "The video is missing.",
    )
