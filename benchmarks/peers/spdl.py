"""SPDL: a pipeline of threads that decode with FFmpeg, outside the interpreter lock."""

import mmap
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import spdl.io
from spdl.pipeline import PipelineBuilder

from benchmarks.pictures import CROP, Crops, pixels, psnr

Sample = tuple[Any, int]  # A JPEG's bytes and its class.

_CORES = len(os.sched_getaffinity(0))
_CROP_FIRST = f"crop='min(iw,ih)':'min(iw,ih)':exact=1,scale={CROP}:{CROP}:flags=bicubic,format=rgb24"
# The filters are told a picture's full size, and only `scale` adapts to the reduced one.
_SCALE_FIRST = (
    f"scale={CROP}:{CROP}:force_original_aspect_ratio=increase:flags=bicubic,format=rgb24,crop={CROP}:{CROP}"
)


def trials(
    tars: list[str], batch_size: int, files: list[bytes], crops: Crops
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """A setting's name gives its worst PSNR, which may be below what is asked of wdsgen."""
    samples, random = [sample for tar in tars for sample in _mapped(tar)], np.random.default_rng(0)
    decoders = {"full scale": partial(_decode, _CROP_FIRST, {})}
    if min(pixels(files[0]).shape[:2]) >= 2 * CROP:
        decoders["half scale"] = partial(_decode, _SCALE_FIRST, {"lowres": "1"})
    for scale, decode in decoders.items():
        worst = psnr(max(crops.errors(decode([(file, cls) for cls, file in enumerate(files)]))))
        for threads in (_CORES, 2 * _CORES):
            epoch = partial(_epoch, samples, random, batch_size, decode, threads)
            yield f"{scale} at {worst:.1f} dB, {threads} threads", epoch


def _mapped(tar: str) -> list[Sample]:
    """Found once and left mapped, so that an epoch neither parses nor copies them."""
    with open(tar, "rb") as file:
        data = memoryview(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    members = dict(spdl.io.iter_tarfile(data))
    keys = [name.removesuffix(".jpg") for name in members if name.endswith(".jpg")]
    return [(members[f"{key}.jpg"], int(bytes(members[f"{key}.cls"]))) for key in keys]


def _decode(filters: str, options: dict[str, str], samples: list[Sample]) -> dict[str, Any]:
    files, classes = zip(*samples, strict=True)
    config = spdl.io.decode_config(decoder_options={"threads": "1"} | options)
    # Naming the format spares FFmpeg probing for it.
    demuxing = spdl.io.demux_config(format="jpeg_pipe")
    buffer = spdl.io.load_image_batch(
        files, width=None, height=None, filter_desc=filters, demux_config=demuxing, decode_config=config
    )
    return {"image": spdl.io.to_numpy(buffer).transpose(0, 3, 1, 2), "cls": np.array(classes)}


def _epoch(
    samples: list[Sample], random: np.random.Generator, batch_size: int, decode: Any, threads: int
) -> Iterator[dict[str, Any]]:
    order = random.permutation(len(samples)).reshape(-1, batch_size).tolist()
    pipeline = (
        PipelineBuilder()
        .add_source([[samples[number] for number in batch] for batch in order])
        .pipe(decode, concurrency=threads)
        .add_sink(2 * threads)
        .build(num_threads=threads, max_failures=0)
    )
    with pipeline.auto_stop():
        yield from pipeline
