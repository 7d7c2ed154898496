"""Pairs whose sides differ only by a model's rounding are kept, and line up after the crop."""

import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.pictures import encoded, psnr
from tests.sources.text_layouts import write
from wdsgen.codecs.image.alignment import can_be_aligned

ROUNDED = [((341, 256), (336, 256)), ((300, 263), (320, 256)), ((288, 224), (301, 230))]


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ((1366, 1024), (1360, 1024), True),
        ((1001, 757), (1000, 752), True),
        ((500, 375), (448, 320), True),
        ((4000, 3000), (1184, 896), True),
        ((1920, 1080), (832, 480), True),
        ((1366, 1024), (1280, 1024), False),
        ((1366, 1024), (1350, 1024), False),
        ((1024, 1024), (1024, 960), False),
        ((1536, 1024), (1280, 800), False),
        ((64, 48), (64, 64), False),
    ],
)
def test_rounding_is_told_from_a_true_difference_in_proportions(a, b, expected):
    assert can_be_aligned(a, b) == can_be_aligned(b, a) == expected


def pair(source, target):
    """The same fine pattern at both sizes, so that a shift of a pixel shows."""
    pattern = Image.fromarray(np.random.default_rng(0).integers(0, 256, (30, 40), np.uint8))
    return [encoded(pattern.resize(size, Image.Resampling.BICUBIC), "PNG") for size in (source, target)]


def folder(tmp_path, sizes):
    source, target = pair(*sizes)
    files = {"control/a.png": source, "target/a.png": target, "target/a-masklabel.png": source}
    return write(tmp_path / "src", files | {"target/a.txt": "edit"})


def assert_lined_up(root):
    [batch] = wdsgen.Loader(root, wdsgen.bucket_batch(1), wdsgen.decode(size=96))
    image = batch["image"][0, 0].numpy()
    assert psnr(batch["source"][0, 0].numpy(), image) > 36
    assert psnr(batch["loss_mask"][0, 0].numpy() * 255, image) > 33


@pytest.mark.parametrize("max_side", [None, 200])
@pytest.mark.parametrize("sizes", ROUNDED)
def test_convert_aligns_a_rounded_source_and_mask(tmp_path, sizes, max_side):
    options = {"images": {"source": "control/"}, "image_format": "png", "max_side": max_side}
    wdsgen.convert(folder(tmp_path, sizes), tmp_path / "set", workers=1, **options)
    assert_lined_up(tmp_path / "set")


def test_a_writer_aligns_a_rounded_source_and_mask(tmp_path):
    source, target = pair(*ROUNDED[1])
    with wdsgen.Writer(tmp_path / "set", images={"source": "aligned"}) as writer:
        writer.write({"png": target, "source.png": source, "loss_mask.png": source})
    assert_lined_up(tmp_path / "set")


@pytest.mark.parametrize("sizes", ROUNDED)
def test_encode_aligns_a_rounded_source_and_mask(tmp_path, sizes):
    options = {"images": {"source": "control/"}, "image_format": "png", "keep_images": True, "size": 96}
    wdsgen.encode(folder(tmp_path, sizes), tmp_path / "set", vae=lambda x: x * 1, workers=1, **options)
    sample = wdsgen.Dataset(tmp_path / "set")[0]
    assert psnr(sample["source_latents"].float() * 127.5, sample["latents"].float() * 127.5) > 36
    assert psnr(sample["loss_mask"][0] * 255, sample["image"][0]) > 33
