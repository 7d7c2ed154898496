"""Colour profiles, HEIC, JPEG XL, large metadata and animations."""

import io
import struct
import sys

import numpy as np
import pytest
from PIL import Image, ImageCms, PngImagePlugin

from tests.pictures import as_a_camera_stores, psnr, scene
from wdsgen import WdsgenError
from wdsgen.codecs.image import images
from wdsgen.codecs.limits import Limits

SCENE = scene(96, 64)
# Each space's red, green and blue in XYZ under D50, as their published profiles have them.
SRGB = [(0.43607, 0.22249, 0.01392), (0.38515, 0.71687, 0.09708), (0.14307, 0.06061, 0.71410)]
ADOBE = [(0.60974, 0.31111, 0.01947), (0.20528, 0.62567, 0.06087), (0.14919, 0.06322, 0.74457)]
PROPHOTO = [(0.79767, 0.28804, 0), (0.13519, 0.71188, 0), (0.03134, 0.00009, 0.82491)]


def profile(primaries, gamma):
    """An ICC profile: of grey, if there are no primaries."""

    def xyz(values):
        return b"XYZ \0\0\0\0" + struct.pack(">3i", *(round(value * 65536) for value in values))

    curve, white = b"curv" + struct.pack(">4xIH2x", 1, round(gamma * 256)), xyz((0.9642, 1, 0.8249))
    tags = {b"wtpt": white} | ({} if primaries else {b"kTRC": curve})
    for name, values in zip((b"r", b"g", b"b"), primaries, strict=False):
        tags |= {name + b"XYZ": xyz(values), name + b"TRC": curve}
    table, body, start = struct.pack(">I", len(tags)), b"", 132 + 12 * len(tags)
    for name, data in tags.items():
        table += struct.pack(">4sII", name, start + len(body), len(data))
        body += data
    space = b"mntrRGB XYZ " if primaries else b"mntrGRAYXYZ "
    head = struct.pack(">I4xI12s12x4s28x", start + len(body), 0x02100000, space, b"acsp") + white[8:]
    return head.ljust(128, b"\0") + table + body


def as_srgb(linear):
    return 255 * (1.055 * np.asarray(linear) ** (1 / 2.4) - 0.055)


def saved(image, format, **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def stored(data, suffix="png", limits=None):
    notes = []
    data = images.store_image(data, suffix, None, limits or Limits(), notes)[0]
    return Image.open(io.BytesIO(data)), notes


@pytest.mark.parametrize(("primaries", "gamma"), [(ADOBE, 2.2), (PROPHOTO, 1.8)], ids=["adobe", "prophoto"])
@pytest.mark.parametrize(
    ("mode", "format", "suffix"),
    [("RGB", "JPEG", "jpg"), ("RGB", "PNG", "png"), ("RGBA", "PNG", "png"), ("P", "PNG", "jpg")],
)
def test_a_wide_profile_gives_the_srgb_colour_that_its_matrix_says(primaries, gamma, mode, format, suffix):
    colour = np.array([110, 150, 90])
    expected = as_srgb((colour / 255) ** gamma @ np.array(primaries) @ np.linalg.inv(SRGB))
    assert np.abs(expected - colour).max() > 15
    picture = Image.new(mode, (8, 8), tuple(colour.tolist()))
    image, notes = stored(saved(picture, format, icc_profile=profile(primaries, gamma)), suffix)
    assert np.abs(np.asarray(image) - expected).max() <= 4
    assert notes == ["images converted to sRGB"] and "icc_profile" not in image.info


def test_transparency_survives_a_profile():
    data = saved(Image.new("RGBA", (8, 8), (110, 150, 90, 0)), "PNG", icc_profile=profile(ADOBE, 2.2))
    assert stored(data)[0].getcolors() == [(64, (255, 255, 255))]


def test_a_grey_profile_applies_to_an_image_and_not_to_a_loss_mask():
    data = saved(Image.new("L", (8, 8), 64), "PNG", icc_profile=profile([], 1))
    assert stored(data)[0].getpixel((0, 0)) == pytest.approx(as_srgb(64 / 255), abs=2)
    assert Image.open(io.BytesIO(images.store_mask(data, (8, 8), 1, Limits()))).getpixel((0, 0)) == 64


def test_an_srgb_or_broken_profile_leaves_the_file_as_it_is():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    for icc, expected in ((srgb, []), (b"junk", ["unusable colour profiles taken as sRGB"])):
        data, notes = saved(SCENE, "JPEG", icc_profile=icc), []
        assert images.store_image(data, "jpg", None, Limits(), notes)[0] is data
        assert notes == expected


@pytest.mark.parametrize("turn", [1, 6])
def test_heic_is_read_upright(turn):
    pillow_heif = pytest.importorskip("pillow_heif")
    exif, buffer = Image.Exif(), io.BytesIO()
    exif[0x0112] = turn
    pillow_heif.from_pillow(as_a_camera_stores(SCENE, turn)).save(buffer, quality=95, exif=exif.tobytes())
    assert psnr(stored(buffer.getvalue())[0], SCENE) > 28
    with pytest.raises(WdsgenError, match=r"cut or damaged .*HEIC"):
        stored(buffer.getvalue()[:100])


def test_jpeg_xl_is_read_and_a_repacked_jpeg_is_turned_upright():
    pillow_jxl = pytest.importorskip("pillow_jxl")
    np.testing.assert_array_equal(stored(saved(SCENE, "JXL", lossless=True))[0], SCENE)
    assert psnr(stored(saved(SCENE, "JXL", quality=98))[0], SCENE) > 30
    exif = Image.Exif()
    exif[0x0112] = 6
    jpeg = saved(as_a_camera_stores(SCENE, 6), "JPEG", quality=98, exif=exif)
    repacked = pillow_jxl.Encoder(mode="RGB", lossless=True)(jpeg, 64, 96, jpeg_encode=True)
    assert psnr(stored(bytes(repacked))[0], SCENE) > 30
    with pytest.raises(WdsgenError, match="claims 64×96 pixels"):
        images.open_image(bytes(repacked), Limits(max_pixels=100))


@pytest.mark.parametrize("use_container", [False, True])
@pytest.mark.parametrize(
    "size",
    [(64, 64), (120, 100), (40, 30), (96, 64), (177, 100), (50, 40), (16, 8), (8, 256), (9000, 3), (7, 600)],
)
def test_a_jpeg_xl_over_the_limit_is_refused_before_it_is_decoded(monkeypatch, size, use_container):
    plugin = pytest.importorskip("pillow_jxl.JpegXLImagePlugin")
    data, pixels = saved(Image.new("RGB", size), "JXL", use_container=use_container), size[0] * size[1]
    assert images.open_image(data, Limits(max_pixels=pixels)).size == size
    monkeypatch.delattr(plugin, "Decoder")
    with pytest.raises(WdsgenError, match=f"claims {size[0]}×{size[1]} pixels.*--max-pixels"):
        images.open_image(data, Limits(max_pixels=pixels - 1))


@pytest.mark.parametrize(
    ("module", "start", "message"),
    [
        ("pillow_heif", b"\0\0\0\x18ftypheic", r"is HEIC.*wdsgen\[heic\]"),
        ("pillow_jxl.JpegXLImagePlugin", b"\xff\x0a", r"is JPEG XL.*wdsgen\[jxl\]"),
    ],
)
def test_a_missing_decoder_is_named_with_its_extra(monkeypatch, module, start, message):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(WdsgenError, match=message):
        stored(start + bytes(100))


@pytest.mark.parametrize("kind", ["iTXt", "zTXt", "zTXt after the pixels"])
def test_a_png_with_large_metadata_is_stored_so_that_stock_pillow_reads_it(kind):
    info = PngImagePlugin.PngInfo()
    (info.add_itxt if kind == "iTXt" else info.add_text)("workflow", "node " * 400_000, zip=True)
    data = saved(SCENE, "PNG", pnginfo=info)
    if "after" in kind:
        end = 33 + 12 + int.from_bytes(data[33:37])
        data = data[:33] + data[end:-12] + data[33:end] + data[-12:]
    np.testing.assert_array_equal(stored(data)[0], SCENE)
    with pytest.raises(ValueError, match="MAX_TEXT_CHUNK"):
        Image.open(io.BytesIO(data)).load()
    with pytest.raises(WdsgenError, match=r"metadata unpacks .*--max-line-size"):
        stored(data, limits=Limits(max_line_size=1_500_000))


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF"])
def test_an_animation_is_stored_as_its_first_frame_and_counted(format):
    red, blue = Image.new("RGB", (8, 8), "red"), Image.new("RGB", (8, 8), "blue")
    image, notes = stored(saved(red, format, save_all=True, append_images=[blue], lossless=True))
    assert (image.getcolors(), image.n_frames, notes) == ([(64, (255, 0, 0))], 1, [images.FRAMES_LEFT_OUT])


def test_a_git_lfs_pointer_is_named():
    with pytest.raises(WdsgenError, match="git lfs pull"):
        stored(b"version https://git-lfs.github.com/spec/v1\n")
