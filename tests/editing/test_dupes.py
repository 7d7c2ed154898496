"""Which copy `dupes` keeps."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import wdsgen
from tests.sets import write

pytestmark = pytest.mark.filterwarnings("ignore:No caption was found")


def detailed(side=256):
    """Like a photograph, it has detail at every scale."""
    rng = np.random.default_rng(0)
    pixels = np.full((side, side), 128.0)
    for cells in (4, 8, 16, 32, 64, 128, 256):
        noise = Image.fromarray(rng.normal(0, 50 / cells**0.4, (cells, cells)).astype(np.float32))
        pixels += np.asarray(noise.resize((side, side), Image.Resampling.BICUBIC))
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).convert("RGB")


def saved(image, quality=None):
    file = io.BytesIO()
    image.save(file, "JPEG" if quality else "PNG", quality=quality)
    return file.getvalue()


def spoilt(image, quality):
    return Image.open(io.BytesIO(saved(image, quality)))


PICTURE = detailed()
HALF = PICTURE.resize((128, 128), Image.Resampling.LANCZOS)
BEST_AND_WORSE = {
    "more compressed": ((PICTURE, 95), (PICTURE, 60)),
    "lossy": ((PICTURE, None), (PICTURE, 90)),
    "a poor JPEG saved as PNG": ((PICTURE, 90), (spoilt(PICTURE, 30), None)),
    "a poor JPEG saved as a fine one": ((PICTURE, 85), (spoilt(PICTURE, 40), 98)),
    "smaller": ((PICTURE, 75), (HALF, None)),
    "smaller and sharpened": ((PICTURE, 90), (HALF.filter(ImageFilter.SHARPEN), 95)),
    "barely larger and ruined": ((PICTURE.resize((240, 240)), 95), (PICTURE, 10)),
    "enlarged": ((HALF, 92), (HALF.resize((384, 384)), 95)),
    "enlarged without interpolation": ((HALF, 95), (HALF.resize((256, 256), Image.Resampling.NEAREST), None)),
    "an enlarged thumbnail": ((PICTURE, 90), (HALF.resize((512, 512)), 95)),
    "blurred": ((PICTURE, 90), (HALF.resize((256, 256)), None)),
    "cropped": ((PICTURE, 80), (PICTURE.crop((3, 3, 253, 253)), None)),
}


def kept(root):
    [group] = wdsgen.dupes(root)["groups"]
    assert len(group["samples"]) == 2
    return group["samples"][0]


@pytest.mark.parametrize("name", BEST_AND_WORSE)
def test_the_original_is_kept_and_not_a_copy_that_is(tmp_path, name):
    (tmp_path / "photos").mkdir()
    for stem, (image, quality) in zip(("b_best", "a_worse"), BEST_AND_WORSE[name], strict=True):
        Path(tmp_path, "photos", f"{stem}.{'jpg' if quality else 'png'}").write_bytes(saved(image, quality))
    wdsgen.convert(tmp_path / "photos", tmp_path / "set", workers=1)
    assert kept(tmp_path / "set")["origin"].startswith("b_best")


def test_the_size_before_max_side_counts(tmp_path):
    (tmp_path / "photos").mkdir()
    HALF.filter(ImageFilter.SHARPEN).save(tmp_path / "photos/a.png")
    PICTURE.save(tmp_path / "photos/b.png")
    wdsgen.convert(tmp_path / "photos", tmp_path / "set", max_side=64, workers=1)
    assert kept(tmp_path / "set")["origin"] == "b.png"


def test_a_held_out_copy_is_kept_however_poor(tmp_path):
    write(write(tmp_path, [{"jpg": saved(PICTURE, 95)}]), [{"jpg": saved(HALF, 30)}], split="val")
    assert kept(tmp_path)["split"] == "val"
