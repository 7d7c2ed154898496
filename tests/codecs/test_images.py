import io
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile, ImageOps

from tests.pictures import as_a_camera_stores, encoded, psnr, scene
from wdsgen import WdsgenError
from wdsgen.codecs.image import images
from wdsgen.codecs.limits import Limits
from wdsgen.write.records import StoreOptions, make_record
from wdsgen.write.sample import Sample

SCENE = scene(96, 64)
MASK = scene(96, 64, seed=1).convert("L")


def stored(sample, **encoding):
    """The record, and its images as a reader that knows nothing of EXIF sees them."""
    record = make_record(Sample(sample), "key", "origin", StoreOptions(**encoding))
    opened = [Image.open(io.BytesIO(data)) for data in record.members.values()]
    for image in opened:
        assert image.mode in ("RGB", "L")
        assert image.getexif().get(0x0112) not in range(2, 9)
        assert image.size == record.image_size
    return record, *opened


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(10))
def test_every_orientation_is_applied_once(format, orientation):
    raw = as_a_camera_stores(SCENE, orientation if orientation < 9 else 1)
    data = encoded(raw, format, orientation, **({} if format == "TIFF" else {"quality": 98}))
    for value in (data, Image.open(io.BytesIO(data))):
        assert images.measure_image(value) == SCENE.size
        assert psnr(stored({"png": value})[1], SCENE) > 32


def test_an_image_that_its_owner_has_turned_is_not_turned_again():
    data = encoded(as_a_camera_stores(SCENE, 6), "JPEG", 6, quality=98)
    assert psnr(stored({"png": ImageOps.exif_transpose(Image.open(io.BytesIO(data)))})[1], SCENE) > 32


@pytest.mark.parametrize("orientation", range(9))
def test_real_photographs_are_stored_upright(shared_data, orientation):
    data = (shared_data / "exif" / f"Landscape_{orientation}.jpg").read_bytes()
    record, image = stored({"jpg": data})
    assert record.image_size == images.measure_image(data) == (1800, 1200)
    assert (record.members["jpg"] == data) == (orientation < 2)
    # Each picture shows its own number, so they differ a little.
    assert psnr(image.reduce(8), Image.open(shared_data / "exif" / "Landscape_1.jpg").reduce(8)) > 22


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_loss_mask_is_upright_with_its_image(orientation):
    image = encoded(as_a_camera_stores(SCENE, orientation), "JPEG", orientation)
    masks = [encoded(MASK, "PNG"), encoded(as_a_camera_stores(MASK, orientation), "PNG", orientation)]
    if orientation >= 5:  # drawn on the pixels as they are stored, which its shape gives away
        masks.append(encoded(as_a_camera_stores(MASK, orientation), "PNG"))
    for mask in masks:
        np.testing.assert_array_equal(stored({"jpg": image, "loss_mask.png": mask})[2], MASK)


def test_a_loss_mask_is_scaled_to_its_image_but_never_stretched():
    assert psnr(stored({"png": SCENE, "loss_mask.jpg": MASK.reduce(2)})[2], MASK) > 35
    with pytest.raises(WdsgenError, match="loss mask is 64×64 and does not fit its image of 96×64"):
        stored({"png": SCENE, "loss_mask.png": MASK.resize((64, 64))})


@pytest.mark.parametrize(("suffix", "format"), images.FORMATS.items())
def test_a_file_that_needs_no_correction_passes_byte_for_byte(suffix, format):
    for image in (SCENE, MASK):
        record, _ = stored({suffix: (data := encoded(image, format))})
        assert (record.members, record.notes) == ({suffix: data}, [])


def test_cmyk_and_a_png_named_jpeg_become_jpegs_of_the_right_colours():
    for data in (encoded(SCENE.convert("CMYK"), "JPEG", quality=98), encoded(SCENE, "PNG")):
        record, image = stored({"jpeg": data})
        assert (list(record.members), image.format, record.notes) == (["jpg"], "JPEG", ["images encoded"])
        assert psnr(image, SCENE) > 35


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
@pytest.mark.parametrize(("value", "grey"), [(32768, 128), (65535, 255), (200, 1)])
def test_16_bit_grey_is_scaled_and_not_clipped(format, value, grey):
    data = encoded(Image.fromarray(np.full((4, 4), value, np.uint16)), format)
    assert stored({"png": data})[1].getextrema() == (grey, grey)


@pytest.mark.parametrize(
    ("image", "format", "options", "colour"),
    [
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "PNG", {}, (255, 127, 127)),
        (Image.new("RGBA", (4, 4), (0, 0, 0, 0)), "WEBP", {"lossless": True}, (255, 255, 255)),
        (Image.new("LA", (4, 4), (0, 51)), "PNG", {}, 204),
        (Image.new("RGB", (4, 4), (1, 2, 3)), "PNG", {"transparency": (1, 2, 3)}, (255, 255, 255)),
        (Image.new("L", (4, 4), 7), "PNG", {"transparency": 7}, 255),
        (Image.new("I;16", (4, 4), 7), "PNG", {"transparency": 7}, 255),
        (Image.new("P", (4, 4), (9, 9, 9)), "PNG", {"transparency": 0}, (255, 255, 255)),
        (Image.new("P", (4, 4), (9, 8, 7)), "GIF", {}, (9, 8, 7)),
        (Image.new("1", (4, 4), 1), "PNG", {}, 255),
    ],
)
def test_transparency_lies_on_white_and_other_modes_keep_their_colour(image, format, options, colour):
    assert stored({"png": encoded(image, format, **options)})[1].getcolors() == [(16, colour)]


def test_pixels_are_taken_in_every_usual_layout():
    pixels = np.array(SCENE)
    planes = torch.from_numpy(pixels).permute(2, 0, 1)
    for value in (pixels, pixels / 255, pixels.astype(np.uint16) * 257, planes, planes / 255, planes.numpy()):
        np.testing.assert_array_equal(stored({"png": value})[1], pixels)
    with pytest.raises(WdsgenError, match=r"lie in 0\.\.1; these reach -1"):
        stored({"png": planes / 127.5 - 1})


def test_max_side_shrinks_and_never_enlarges():
    data = encoded(SCENE, "JPEG")
    assert stored({"jpg": data, "loss_mask.png": MASK}, max_side=48)[0].image_size == (48, 32)
    assert stored({"jpg": data}, max_side=96)[0].members["jpg"] == data


@pytest.mark.parametrize("lenient_pillow", [False, True])
@pytest.mark.parametrize(
    ("suffix", "options"), [("jpg", {}), ("jpg", {"progressive": True}), ("png", {}), ("webp", {})]
)
def test_a_cut_or_empty_file_is_refused(monkeypatch, lenient_pillow, suffix, options):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", lenient_pillow)
    data = encoded(SCENE, images.FORMATS[suffix], **options)
    for size in [*range(0, len(data) - 40, len(data) // 20), len(data) - 40]:
        with pytest.raises(WdsgenError, match=r"the image is (cut|empty)"):
            stored({suffix: data[:size]})


def test_a_header_that_claims_too_many_pixels_is_refused_by_name():
    data = bytearray(encoded(MASK, "PNG"))
    data[16:24] = struct.pack(">II", 100_000, 100_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    with pytest.raises(WdsgenError, match=r"100000×100000 pixels.*178,000,000 \(--max-pixels\)"):
        stored({"png": bytes(data)})


def test_our_limit_holds_in_place_of_pillows(monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    data = encoded(SCENE, "PNG")
    assert images.store_image(data, "png", None, Limits(max_pixels=96 * 64))[0] == data
    assert Image.MAX_IMAGE_PIXELS == 100
    with pytest.raises(WdsgenError, match="--max-pixels"):
        images.store_image(data, "png", None, Limits(max_pixels=96 * 64 - 1))


def test_postscript_is_never_handed_to_another_program():
    with pytest.raises(WdsgenError, match="not an image in a known format"):
        stored({"jpg": encoded(SCENE, "EPS")})
