"""What trainers and people leave among the pictures."""

import io
import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.sources.text_layouts import grey, images, picture, pixels, stored
from wdsgen import WdsgenError

CAPTIONED = images("a.jpg", "b.jpg") | {"a.txt": "a", "b.txt": "b"}
CAPTIONS = {"a.jpg": "a", "b.jpg": "b"}


def saved(content):
    buffer = io.BytesIO()
    torch.save(content, buffer) if isinstance(content, dict) else pq.write_table(content, buffer)
    return buffer.getvalue()


@pytest.mark.parametrize(
    "mask", ["b-masklabel.png", "b_mask.png", "b.mask.png", "b.jpg.mask.png", "masks/b.png"]
)
def test_a_mask_is_its_images_loss_mask_and_a_guess_draws_a_warning(reading, mask):
    found = reading(CAPTIONED | {mask: grey(7)})
    assert found.column("loss_mask.png") == {"a.jpg": None, "b.jpg": grey(7)}
    assert ("--side-images samples" in found.warnings) == ("masklabel" not in mask)
    assert reading({}, side_images="samples").samples.keys() == {"a.jpg", "b.jpg", mask}
    assert not any(reading({}, side_images="ignore").column("loss_mask.png").values())


def test_images_without_a_mask_get_a_white_one(convert):
    records = stored(convert(CAPTIONED | {"b-masklabel.png": grey(7)})[1])
    assert {name: pixels(one["loss_mask.png"]).mean() for name, one in records.items()} == {
        "a.jpg": 255,
        "b.jpg": 7,
    }


@pytest.mark.parametrize(
    "control",
    [
        "a-condlabel.png",
        "_controls/a.depth.jpg",
        "_controls/gone.pose.jpg",
        "a_canny.png",
        "control_1/a_0.png",
    ],
)
def test_a_control_image_is_named_and_is_no_sample(reading, control):
    found = reading(CAPTIONED | {control: picture(9)})
    assert found.column("caption.txt") == CAPTIONS
    assert control in found.notes and found.counts == {"control images ignored": 1}


def test_parallel_folders_pair_up_below_their_splits(reading):
    files = images("images/train/1.jpg", "images/val/1.jpg")
    files |= {"masks/train/1.png": grey(1), "masks/val/1.png": grey(2), "masks/val/deleted.png": grey(3)}
    found = reading(files | {"captions/train/1.txt": "t", "captions/val/1.txt": "v"})
    assert [
        (one["split"], one["caption.txt"], one["loss_mask.png"], one["cls"]) for one in found.samples.values()
    ] == [
        ("train", "t", grey(1), None),
        ("val", "v", grey(2), None),
    ]


@pytest.mark.parametrize(
    "files",
    [
        images("mask/1.jpg", "no_mask/1.jpg"),
        images("control/1.jpg", "patient/1.jpg"),
        images("face.jpg", "face_mask.jpg") | {"face.txt": "a", "face_mask.txt": "b"},
        images("gas_mask.jpg", "water_depth.jpg"),
    ],
)
def test_pictures_that_are_only_named_like_masks_are_samples(reading, files):
    assert list(reading(files).samples) == [name for name in files if name.endswith(".jpg")]


@pytest.mark.parametrize(
    ("pattern", "content"),
    [
        ("_latent_cache/a_{}.safetensors", b"x"),
        ("cache/vae/{}f3c.pt", saved({"latents": torch.ones(4, 2, 2)})),
        ("a_0512x000{}_sdxl.npz", b"x"),
        ("output/lora-{}.pt", saved({"weight": torch.ones(1)})),
        ("scores.parquet", saved(pa.table({"file_name": ["a.jpg"], "score": [1.0]}))),
        ("latents.h5", b"x"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_side_files_never_decide_the_layout_and_are_named(reading, pattern, content):
    found = reading(CAPTIONED | {pattern.format(number): content for number in range(5)})
    assert (found.kind, found.column("caption.txt")) == ("folder", CAPTIONS)
    assert f"left unread: {pattern.format(0)}" in found.notes


def test_latent_shards_stay_so_beside_a_captioned_preview(reading):
    shard = {
        "latents": torch.ones(1, 4, 2, 2),
        "text_embeddings": torch.ones(1, 2, 3),
        "text_mask": torch.ones(1, 2),
    }
    found = reading(
        {"cached/0.pt": saved(shard), "cached/1.pt": saved(shard), "a.jpg": picture(), "a.txt": "a"}
    )
    assert found.kind == "latent-shards" and "Images left unread: a.jpg" in found.notes


@pytest.mark.parametrize("name", ["C.TXT", "c .txt", "c.JPG.txt", "captions/c.txt"])
def test_a_caption_that_differs_only_in_case_spacing_or_folder_is_read(reading, name):
    assert reading(CAPTIONED | {"c.jpg": picture(), name: "c"}).column("caption.txt")["c.jpg"] == "c"


def test_letter_case_keeps_two_captions_apart(reading, tmp_path):
    found = reading(images("ab.jpg", "AB.jpg", "Ab.jpg") | {"ab.txt": "lower", "AB.txt": "upper"})
    if len(os.listdir(tmp_path / "src")) < 5:
        pytest.skip("this file system ignores letter case")
    assert found.column("caption.txt") == {"ab.jpg": "lower", "AB.jpg": "upper", "Ab.jpg": None}


@pytest.mark.parametrize(
    "name", ["c.txt.txt", "c_caption.txt", "c.tags", "c.json", "labels/c.txt", "notes.xlsx"]
)
def test_a_file_that_may_hold_a_missing_caption_draws_a_warning_with_its_name(reading, name):
    found = reading(CAPTIONED | {"c.jpg": picture(), name: "c"})
    assert found.column("caption.txt")["c.jpg"] is None and name in found.warnings


def test_a_tidy_folder_draws_no_warning(reading):
    found = reading(CAPTIONED | {"README.txt": "hello", "a.json": "{}", "train.yaml": ""})
    assert (found.warnings, found.counts) == ("", {"other files ignored": 3})
    assert "a.json" in found.notes and "README" not in found.notes


def test_raw_photographs_are_counted_with_a_warning(reading):
    name, count = "c.CR2", "images in formats"
    found = reading(CAPTIONED | {name: b"x"})
    assert name in found.warnings and next(iter(found.counts)).startswith(count)
    with pytest.raises(WdsgenError, match=f"no known layout. It has {count}.*{name}"):
        reading({f"alone/{name}": b"x"}, "alone")


def test_only_the_chunks_whose_inputs_changed_differ(reading):
    before = reading(CAPTIONED | images("c.jpg")).chunks
    after = reading({"a.txt": "another", "b-masklabel.png": grey(0), "notes.md": ""}).chunks
    assert [repr(old) == repr(new) for old, new in zip(before, after, strict=True)] == [False, False, True]


def test_an_unknown_trainers_toml_is_named_as_unread(reading):
    found = reading(CAPTIONED | {"dataset.toml": "[[concept]]\npath = '.'\nnum_repeats = 5"})
    assert found.kind == "folder" and "dataset.toml" in found.warnings


def test_a_class_named_like_a_control_keeps_its_pictures_beside_their_masks(reading):
    found = reading(images("pose/a.jpg", "still/a.jpg") | {"pose/a-masklabel.png": grey(1)})
    assert found.column("loss_mask.png") == {"pose/a.jpg": grey(1), "still/a.jpg": None}


def test_a_pattern_of_images_finds_captions_under_every_name(reading):
    found = reading(images("a.jpg", "b.jpg") | {"a.caption": "a", "b.jpg.txt": "b"}, "*.jpg")
    assert found.column("caption.txt") == CAPTIONS


def test_a_folder_without_any_caption_among_captioned_ones_draws_a_warning(reading):
    assert "No image in samples/ has a caption" in reading(CAPTIONED | images("samples/0.jpg")).warnings
