"""`add` keeps a sample's image, loss mask and aligned images in the same proportions."""

import io

import pytest
from PIL import Image

import wdsgen
from tests.editing.sets import by_webdataset
from tests.sets import write
from wdsgen import WdsgenError


def blank(width, height):
    return Image.new("RGB", (width, height), "grey")


@pytest.fixture
def root(tmp_path):
    sample = {name: blank(200, 128) for name in ("jpg", "loss_mask.png", "depth.png", "style.png")}
    write(tmp_path, [sample] * 2, images={"depth": "aligned", "style": "reference"})
    return tmp_path


def add(root, sizes):
    wdsgen.add(root, lambda batch: {name: [blank(*sizes[name])] * 2 for name in sizes}, fields=["image"])


def stored_sizes(root):
    wdsgen.compact(root, workers=1)
    members = {name: data for name, data in by_webdataset(root)[0].items() if not name.startswith("__")}
    return {name: Image.open(io.BytesIO(data)).size for name, data in members.items()}


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["image"], "does not fit the sample's depth of 200×128"),
        (["image", "depth"], "does not fit the sample's loss_mask of 200×128"),
        (["loss_mask"], "does not fit its image of 200×128"),
        (["depth"], "cannot be aligned with its target of 200×128"),
        (["edges@aligned.png"], "cannot be aligned with its target of 200×128"),
    ],
)
def test_a_picture_of_other_proportions_is_refused(root, names, message):
    with pytest.raises(WdsgenError, match=message):
        add(root, dict.fromkeys(names, (64, 128)))
    assert wdsgen.Dataset(root).version == 1


def test_pictures_that_differ_by_rounding_are_stretched_to_the_image(root):
    add(root, {"depth": (192, 128), "loss_mask": (192, 128), "style": (10, 90)})
    batch = next(iter(wdsgen.Loader(root, wdsgen.bucket_batch(2), wdsgen.decode(), threads=0)))
    assert batch["depth"].shape == batch["image"].shape == (2, 3, 128, 200)
    sizes = stored_sizes(root)
    assert sizes.pop("style@reference.png") == (10, 90) and set(sizes.values()) == {(200, 128)}


def test_an_image_may_change_its_size_or_bring_pictures_that_fit_it(root):
    add(root, {"image": (100, 64)})
    add(root, dict.fromkeys(["image", "depth", "loss_mask"], (64, 128)))
    add(root, {"loss_mask": (32, 64)})
    sizes = stored_sizes(root)
    assert sizes.pop("style@reference.png") == (200, 128) and set(sizes.values()) == {(64, 128)}
