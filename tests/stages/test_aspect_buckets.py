import math

import pytest
import torch
from PIL import Image

from tests.stages.helpers import keys, numbered, picture, pixels, rows, write
from wdsgen import WdsgenError, WdsgenWarning, aspect_buckets, bucket_batch, decode


def test_the_defaults_are_the_31_buckets_of_novelai():
    tall = [(256, height) for height in range(1280, 1537, 64)]
    tall += [(320, height) for height in range(1088, 1217, 64)]
    tall += [(384, height) for height in range(896, 1025, 64)]
    tall += [(448, 832), (512, 704), (512, 768), (576, 640)]
    assert len(aspect_buckets()) == 31
    assert set(aspect_buckets()) == {*tall, *(size[::-1] for size in tall), (512, 512)}


@pytest.mark.parametrize("side", [256, 512, 768, 1024])
def test_another_area_gets_a_base_to_suit(side):
    buckets = aspect_buckets(area=side * side)
    assert [size for size in buckets if size[0] == size[1]] == [(side, side)]
    assert all(w * h <= side * side and w % 64 == h % 64 == 0 and min(w, h) >= 256 for w, h in buckets)


def test_an_image_goes_to_the_nearest_ratio(run, tmp_path):
    sizes = [(10 + 7 * i % 31, 10 + 11 * i % 29) for i in range(40)]
    buckets = aspect_buckets(area=24 * 16, step=4, min_side=8, max_side=64, base=16)
    dataset = write(tmp_path, numbered({"png": Image.new("RGB", size)} for size in sizes))
    found = rows(run(dataset, bucket_batch(1, aspect=buckets), decode()))
    assert len(found) == 40
    for row in found:
        width, height = sizes[int(row["__key__"])]
        errors = {(w, h): abs(math.log(width * h / (height * w))) for w, h in buckets}
        assert errors[row["image"].shape[2], row["image"].shape[1]] == pytest.approx(min(errors.values()))


def test_among_buckets_of_one_ratio_the_area_decides(run, tmp_path):
    dataset = write(tmp_path, numbered({"png": Image.new("RGB", (side, side))} for side in (9, 30, 100)))
    found = rows(run(dataset, bucket_batch(1, aspect=[8, 32]), decode()))
    assert {row["__key__"]: row["image"].shape[1] for row in found} == {"0": 8, "1": 32, "2": 32}


def test_an_image_is_cropped_to_fit_and_never_stretched(run, tmp_path):
    image = picture(0, 40, 16)
    (batch,) = run(write(tmp_path, [{"png": image}]), bucket_batch(1, aspect=[(32, 16), (16, 16)]), decode())
    assert torch.equal(batch["image"][0], pixels(image)[:, :, 4:36])


@pytest.mark.parametrize(("outliers", "expected"), [("keep", ["0", "1"]), ("drop", ["0"])])
def test_images_far_from_every_ratio_are_reported(run, tmp_path, outliers, expected):
    dataset = write(tmp_path, numbered({"png": picture(0, width, 8)} for width in (9, 80)))
    with pytest.warns(WdsgenWarning, match="1 sample.*over 50%"):
        batches = list(run(dataset, bucket_batch(1, aspect=aspect_buckets([8], outliers=outliers)), decode()))
    assert sorted(keys(batches)) == expected


def test_aspect_buckets_need_images(run, tmp_path):
    with pytest.raises(WdsgenError, match="image"):
        list(run(write(tmp_path, [{"cls": 1}]), bucket_batch(1, aspect=[8]), decode()))


def test_a_size_in_decode_cannot_override_the_buckets(run, tmp_path):
    dataset = write(tmp_path, [{"png": picture(0, 8, 8)}])
    with pytest.raises(WdsgenError, match="Leave size out"):
        list(run(dataset, bucket_batch(1, aspect=[8]), decode(size=4)))


@pytest.mark.parametrize("arguments", [{"sizes": 512 * 512}, {"sizes": []}, {"area": 100}, {"max_error": -1}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(WdsgenError):
        aspect_buckets(**arguments)
