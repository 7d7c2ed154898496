"""The examples for edit pairs, preferences, video and packs learn something."""

import numpy as np
import pytest
import torch
from PIL import ImageOps

from examples import train_dpo, train_edit, train_packed, train_video
from tests.pictures import scene
from tests.sets import write
from tests.videos import video_of

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def edits(root):
    sources = [scene(48, 48 - 16 * (i % 2), i) for i in range(24)]
    samples = [{"png": ImageOps.invert(one), "source.png": one, "caption.txt": "invert"} for one in sources]
    return write(root, samples, images={"source": "aligned"})


def preferences(root):
    """The brighter picture wins."""
    pairs = [
        (one.point(lambda v: v // 2 + 128), one.point(lambda v: v // 2))
        for one in map(scene, [40] * 24, [32] * 24, range(24))
    ]
    return write(root, [{"png": one, "__group__": i} for i, pair in enumerate(pairs) for one in pair])


def clips(root):
    videos = [{"mp4": video_of([np.asarray(scene(64, 48, i))] * (12 + 8 * (i % 2)))} for i in range(12)]
    return write(root, [*videos, *({"png": scene(64, 48, i)} for i in range(8))], video=True)


def latents(root):
    shapes = [(2, 1 + i % 3, 4 + 2 * (i % 4), 8) for i in range(60)]
    return write(root, [{"latents.npy": np.ones(shape, np.float32)} for shape in shapes])


@pytest.mark.parametrize(
    ("example", "make"),
    [(train_edit, edits), (train_dpo, preferences), (train_video, clips), (train_packed, latents)],
    ids=["edit", "dpo", "video", "packed"],
)
def test_the_loss_falls(example, make, tmp_path):
    torch.manual_seed(0)
    losses = example.train(make(tmp_path / "set"))
    assert losses[-1] < 0.8 * losses[0]
