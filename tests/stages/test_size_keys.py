"""`original_size`, `crop_top_left` and `target_size` of pictures that are cropped as they are read."""

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.variant_sets import rows_of, sdxl_sizes, teacher, vae
from tests.stages.helpers import in_a_loader, in_a_plain_pipeline, write
from wdsgen import WdsgenWarning, bucket_batch, decode

KEYS = ("original_size", "crop_top_left", "target_size")
SIZES = [(250, 120), (120, 203), (199, 150), (128, 128)]


def ramps(width, height):
    """A pixel's red is its column, and its green its row."""
    rows, columns = np.mgrid[:height, :width].astype(np.uint8)
    return Image.fromarray(np.dstack([columns, rows, 0 * rows]))


@pytest.fixture
def source(tmp_path):
    write(tmp_path / "source", [{"png": ramps(*size), "cls": i} for i, size in enumerate(SIZES)] * 4)
    return tmp_path / "source"


def sizes_of(row):
    return [row[key].tolist() for key in KEYS]


def check_against_pixels(row, tolerance):
    """The corner pixel shows where in the original the crop begins. Returns whether it is mirrored."""
    (width, height), (target_height, target_width) = SIZES[row["cls"]], row["image"].shape[1:]
    assert sizes_of(row)[::2] == [[height, width], [target_height, target_width]]
    red, green = row["image"][:2].float()
    scale = (target_height - 5) / (green[-3, 0] - green[2, 0])
    is_mirrored = bool(red[0, 0] > red[0, -1])
    column = width - 1 - red[0, 0] if is_mirrored else red[0, 0]
    corner = (torch.stack([green[0, 0], column]) + 0.5) * scale - 0.5
    assert (corner - row["crop_top_left"]).abs().max() <= tolerance
    return is_mirrored


@pytest.mark.parametrize("run", [in_a_loader, in_a_plain_pipeline])
@pytest.mark.parametrize("max_side", [None, 77])
def test_a_centre_crop_has_the_values_of_diffusers_scripts_on_the_original(source, tmp_path, run, max_side):
    wdsgen.convert(source, tmp_path / "set", max_side=max_side, workers=1)
    for row in rows_of(run(wdsgen.Dataset(tmp_path / "set"), bucket_batch(4), decode(size=(96, 64)))):
        assert sizes_of(row) == sdxl_sizes(SIZES[row["cls"]], (96, 64))
        assert {row[key].dtype for key in KEYS} == {torch.int64}


@pytest.mark.parametrize("max_side", [None, 100])
def test_a_random_crop_and_a_flip_are_where_the_keys_say(source, tmp_path, max_side):
    wdsgen.convert(source, tmp_path / "set", max_side=max_side, workers=1)
    rows = rows_of(in_a_loader(tmp_path / "set", bucket_batch(4), decode(size=64, crop="random", flip=True)))
    assert {check_against_pixels(row, 1.5) for row in rows} == {False, True}
    assert len({tuple(row["crop_top_left"].tolist()) for row in rows}) > 8


def test_latents_under_max_side_tell_the_original_size(source, tmp_path):
    wdsgen.convert(source, tmp_path / "small", max_side=77, workers=1)
    wdsgen.encode(tmp_path / "small", tmp_path / "set", vae=vae, size=(96, 64))
    for sample in wdsgen.Dataset(tmp_path / "set"):
        assert sizes_of(sample) == sdxl_sizes(SIZES[sample["cls"]], (96, 64))


@pytest.mark.parametrize("again", ["decode", "convert", "encode"])
def test_a_crop_of_a_kept_crop_is_measured_in_the_original(source, tmp_path, again):
    wdsgen.encode(source, url := tmp_path / "first", teacher=teacher, size=112)
    if again == "convert":
        wdsgen.convert(url, url := tmp_path / "second", max_side=80, workers=1)
    elif again == "encode":
        wdsgen.encode(url, url := tmp_path / "second", vae=vae, size=(64, 48), keep_images=True, flip=True)
    stage = decode(size=(64, 48), flip=True, fields=["image", "cls", *KEYS])
    assert {check_against_pixels(row, 2) for row in rows_of(in_a_loader(url, bucket_batch(4), stage))} == {
        False,
        True,
    }


@pytest.mark.parametrize("run", [in_a_loader, in_a_plain_pipeline])
def test_uncropped_pictures_tell_their_sizes_when_asked(source, run):
    dataset = wdsgen.Dataset(source)
    for row in rows_of(run(dataset, bucket_batch(1), decode(fields=["image", "cls", *KEYS]))):
        assert sizes_of(row) == sdxl_sizes(SIZES[row["cls"]], SIZES[row["cls"]])
    assert "original_size" not in next(iter(run(dataset, bucket_batch(1), decode())))


@pytest.mark.parametrize("run", [in_a_loader, in_a_plain_pipeline])
def test_latents_bring_their_std_and_another_size_for_them_is_refused(source, tmp_path, run):
    wdsgen.encode(source, tmp_path / "set", vae=vae, size=32)
    dataset = wdsgen.Dataset(tmp_path / "set")
    with pytest.raises(wdsgen.WdsgenError, match="cannot give the size 16×16"):
        list(run(dataset, bucket_batch(4), decode(size=16, fields=["latents"])))
    batches = list(run(dataset, bucket_batch(4), decode(size=32, fields=["latents"])))
    assert batches[0]["latents_std"].shape == (4, 3, 4, 4)
    with pytest.warns(WdsgenWarning, match="does nothing here"):
        list(run(dataset, bucket_batch(4), decode(size=16, fields=["cls"])))


@pytest.mark.parametrize("name, value", [("original_size.json", [7, 9]), ("target_size.npy", np.ones(3))])
def test_a_users_own_field_of_such_a_name_arrives_as_it_was_written(tmp_path, name, value):
    write(tmp_path, [{"png": ramps(20, 10), name: value}])
    [row] = rows_of(in_a_loader(tmp_path, bucket_batch(1), decode(size=8)))
    assert np.array_equal(row[name.partition(".")[0]], value)
