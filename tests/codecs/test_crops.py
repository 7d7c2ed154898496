import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests.pictures import as_a_camera_stores, encoded, psnr, scene
from wdsgen.codecs.image import pixels as pixels_module
from wdsgen.codecs.image.crops import View, fit_image, fit_mask
from wdsgen.runtime.errors import WdsgenError


def by_pillow(data, target):
    """A full decode, a centre crop and a bicubic resize, as [3,H,W]."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    scale = min(image.width / target[0], image.height / target[1])
    width, height = round(target[0] * scale), round(target[1] * scale)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    cut = image.crop((left, top, left + width, top + height))
    return np.asarray(cut.resize(target, Image.Resampling.BICUBIC)).transpose(2, 0, 1)


@pytest.mark.parametrize("size", [(500, 375), (1536, 1024)])
def test_crops_of_real_photographs_are_within_40_db_of_pillows(shared_data, size):
    # The landscape is the one photograph with full detail at the larger size.
    paths = sorted((shared_data / "coco_captions" / "images").iterdir())[::3]
    for path in [shared_data / "exif" / "Landscape_1.jpg", *paths]:
        data = encoded(ImageOps.fit(Image.open(path), size), "JPEG", quality=90)
        assert psnr(fit_image(data, (256, 256), View(), False).pixels, by_pillow(data, (256, 256))) >= 40, (
            path.name
        )


@pytest.mark.parametrize("size", [(500, 375), (333, 1001), (1030, 515), (40, 30), (64, 64)])
@pytest.mark.parametrize("target", [(64, 64), (96, 48)])
@pytest.mark.parametrize(("mode", "format"), [("RGB", "JPEG"), ("L", "JPEG"), ("RGB", "PNG")])
def test_exact_crops_are_pillows_and_fast_ones_are_close(size, target, mode, format):
    data = encoded(scene(*size).convert(mode), format, quality=95, compress_level=1)
    expected = by_pillow(data, target)
    np.testing.assert_array_equal(fit_image(data, target, View(), True).pixels, expected)
    assert psnr(fit_image(data, target, View(), False).pixels, expected) >= 38


@pytest.mark.parametrize("size", [(500, 375), (1031, 515)])
def test_fast_crops_are_close_on_other_processors_too(size, monkeypatch):
    monkeypatch.setattr(pixels_module, "_HAS_RESIZER", False)
    data = encoded(scene(*size), "JPEG", quality=95)
    assert psnr(fit_image(data, (96, 48), View(), False).pixels, by_pillow(data, (96, 48))) >= 38


@pytest.mark.parametrize("orientation", range(9))
def test_another_tools_turned_jpeg_is_cropped_upright(orientation):
    data = encoded(as_a_camera_stores(scene(300, 200), orientation), "JPEG", orientation)
    assert psnr(fit_image(data, (64, 48), View(), False).pixels, by_pillow(data, (64, 48))) >= 38


def test_a_view_moves_the_crop_from_edge_to_edge_and_flips_it():
    image = scene(100, 40)
    planes = np.asarray(image).transpose(2, 0, 1)
    for view, expected in [
        (View(0), planes[..., :40]),
        (View(0.9999), planes[..., 60:]),
        (View(None, True), planes[..., 69:29:-1]),
    ]:
        np.testing.assert_array_equal(
            fit_image(encoded(image, "PNG"), (40, 40), view, False).pixels, expected
        )


@pytest.mark.parametrize("view", [View(), View(0.2), View(0.9, True)])
def test_a_mask_follows_its_image_onto_the_pixels_and_the_latent_grid(view):
    data = encoded(scene(200, 128).convert("L"), "PNG")
    pixels = fit_image(data, (64, 64), view, True).pixels[0] / 255
    np.testing.assert_allclose(fit_mask(data, (64, 64), view), pixels, atol=1e-6)
    cells = pixels.reshape(8, 8, 8, 8).mean(axis=(1, 3))
    np.testing.assert_allclose(fit_mask(data, (8, 8), view), cells, atol=0.01)


def jpeg_variants():
    photo = Image.fromarray(np.random.default_rng(0).integers(0, 256, (9, 12, 3), np.uint8)).resize(
        (403, 301)
    )
    turned = Image.Exif()
    turned[0x0112] = 6
    plain = encoded(photo, "JPEG")
    return {
        "plain": plain,
        "grey": encoded(photo.convert("L"), "JPEG"),
        "progressive": encoded(photo, "JPEG", progressive=True),
        "4:4:4": encoded(photo, "JPEG", subsampling=0),
        "RGB": encoded(photo, "JPEG", keep_rgb=True),
        "CMYK": encoded(photo.convert("CMYK"), "JPEG"),
        "turned": encoded(photo, "JPEG", exif=turned),
        "turned, after fill bytes": encoded(photo, "JPEG", exif=turned).replace(
            b"\xff\xe1", b"\xff\xff\xe1", 1
        ),
        "stray bytes": plain.replace(b"\xff\xdb", b"\0\0\xff\xdb", 1),
    }


@pytest.mark.parametrize("kind", jpeg_variants())
@pytest.mark.parametrize("target", [(200, 200), (37, 61), (1, 1)])
def test_every_kind_of_jpeg_gives_pillows_crop(kind, target):
    data = jpeg_variants()[kind]
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")
    fitted = fit_image(data, target, View(), False)
    assert fitted.size == fitted.original == upright.size
    assert psnr(fitted.pixels, by_pillow(encoded(upright, "PNG"), target)) >= 36


def test_a_cut_jpeg_is_refused():
    with pytest.raises(WdsgenError, match="cut or damaged"):
        fit_image(jpeg_variants()["plain"][:-900], (64, 64), View(), False)
