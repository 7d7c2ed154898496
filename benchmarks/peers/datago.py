"""datago: Rust threads that read, decode and resize loose files. It does not collate."""

import json
import os
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from datago import DatagoClient

from benchmarks.buffers import lend
from benchmarks.pictures import CROP, Crops, psnr

_CORES = len(os.sched_getaffinity(0))
_ONE_SQUARE_BUCKET = {
    "crop_and_resize": True,
    "default_image_size": CROP,
    "downsampling_ratio": 32,
    "min_aspect_ratio": 1.0,
    "max_aspect_ratio": 1.0,
}


def trials(
    paths: list[str], batch_size: int, files: list[bytes], crops: Crops
) -> Iterator[tuple[str, Callable[[], Any]]]:
    """A setting's name gives its worst PSNR, which may be below what is asked of wdsgen."""
    (folder,) = paths
    epoch = partial(_epoch, folder, len(list(Path(folder).glob("*/*.jpg"))), batch_size)
    worst = psnr(max(max(crops.errors(batch)) for batch in epoch(_CORES, batch_size)))
    for tasks in (_CORES, 4 * _CORES, 16 * _CORES):
        for buffer in (batch_size, 8 * batch_size):
            yield (
                f"files at {worst:.1f} dB, {tasks} tasks, a buffer of {buffer}",
                partial(epoch, tasks, buffer),
            )


def _epoch(folder: str, count: int, batch_size: int, tasks: int, buffer: int) -> Iterator[dict[str, Any]]:
    os.environ["DATAGO_MAX_TASKS"] = str(tasks)
    config = {
        "source_type": "file",
        "source_config": {"root_path": folder, "random_sampling": True},
        "image_config": _ONE_SQUARE_BUCKET,
        "limit": count,
        "samples_buffer_size": buffer,
    }
    client = DatagoClient(json.dumps(config))
    client.start()
    try:
        for _ in range(count // batch_size):
            images, classes = lend(batch_size * CROP * CROP * 3).reshape(-1, CROP, CROP, 3), []
            for image in images:
                sample = client.get_sample()
                image[...] = sample.image.to_numpy_array()
                classes.append(int(sample.id.split("/")[-2]))
            yield {"image": images.transpose(0, 3, 1, 2), "cls": np.array(classes)}
    finally:
        client.stop()
