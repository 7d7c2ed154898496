import json
import os
import unicodedata

import fsspec
import numpy as np
import pytest
from PIL import Image, ImageOps

import wdsgen
from tests.sources.text_layouts import (
    SAVINGS,
    captions,
    encoded,
    images,
    jsonl,
    picture,
    pixels,
    skipped,
    stored,
    tars,
    write,
)
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore:No caption was found")


def labels(dest, split="train"):
    """Each image's class, by name."""
    classes = wdsgen.Dataset(dest, split).classes
    return {name: "cls" in r and classes[int(r["cls"])] for name, r in stored(dest, split).items()}


def test_a_class_is_its_folders_place_and_jpegs_pass_through(convert):
    files = images("dog/1.JPEG", "cat/1.jpg", "cat/more/2.jpeg", "Zebra/1.jpg")
    report, dest = convert(files)
    assert report.kind == "folder" and wdsgen.Dataset(dest).classes == ["Zebra", "cat", "dog"]
    expected = zip(files.items(), (b"2", b"1", b"1", b"0"), strict=True)
    assert stored(dest) == {name: {"jpg": data, "cls": cls} for (name, data), cls in expected}
    assert report.counts == {"images without a caption": 4}


def test_awkward_names_are_distinct_samples_each_traceable_to_its_file(convert):
    names = [
        "a.b.jpg",
        "a.c.jpg",
        "1.jpg",
        "1.JPG.jpg",
        "1.png",
        "a b.jpg",
        "a_b.jpg",
        "猫.jpg",
        "犬.jpg",
        "[x]*.jpg",
    ]
    files = images(
        *(f"dog/{name}" for name in names), "cat/1.jpg", *(f"cat/{'x' * 200}{i}.jpg" for i in "12")
    )
    assert {name: record["jpg"] for name, record in stored(convert(files)[1]).items()} == files


def test_a_name_that_is_not_utf8_is_taken(convert):
    try:
        _, dest = convert({os.fsdecode(b"caf\xe9.jpg"): picture(), os.fsdecode(b"caf\xe9.txt"): "a café"})
    except OSError:
        pytest.skip("this file system has no such names")
    assert list(captions(dest).values()) == ["a café"]


def test_litter_is_counted_and_shifts_no_label(convert):
    litter = images(
        ".ipynb_checkpoints/a.jpg", "__MACOSX/cat/._1.jpg", "cat/._1.jpg", ".DS_Store", "cat/Thumbs.db"
    )
    report, dest = convert(images("cat/1.jpg", "dog/1.jpg") | litter | {"annotations/a.xml": "<a/>"})
    assert {name: record["cls"] for name, record in stored(dest).items()} == {
        "cat/1.jpg": b"0",
        "dog/1.jpg": b"1",
    }
    assert (report.counts["hidden files ignored"], report.counts["other files ignored"]) == (5, 1)


@pytest.mark.parametrize("wrapper", ["", "unzipped/data/"])
def test_splits_share_one_class_list(convert, wrapper):
    names = ["train/cat/1.jpg", "train/dog/1.jpg", "Validation/dog/1.jpg", "test/1.jpg"]
    report, dest = convert(images(*(wrapper + name for name in names)))
    assert report.samples == {"train": 2, "val": 1, "test": 1}
    assert [record["cls"] for record in stored(dest, "val").values()] == [b"1"]
    assert list(labels(dest, "test").values()) == [False]


def test_a_class_that_only_val_has_is_counted(convert):
    report, _ = convert(images("train/cat/1.jpg", "val/bird/1.jpg"))
    assert report.counts["classes that the train split lacks"] == 1


def test_a_class_may_be_named_train(convert):
    assert labels(convert(images("bus/1.jpg", "train/1.jpg"))[1]) == {
        "bus/1.jpg": "bus",
        "train/1.jpg": "train",
    }


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["cat/1.jpg", "dog/1.jpg"], "beside the class folders"),
        (["train/1.jpg", "train/2.jpg"], "outside the train"),
    ],
)
def test_a_stray_image_is_named_and_costs_no_other_its_place(convert, names, cause):
    with pytest.raises(WdsgenError, match=f"plot.jpg: it lies {cause}"):
        convert(images("plot.jpg", *names))
    assert sorted(stored(convert({}, on_error="skip")[1])) == names


def test_no_labels_takes_any_tree_of_images(convert):
    files = images("a.jpg", "2023/b.jpg", "2024/may/c.jpg")
    assert stored(convert(files, labels=False)[1]) == {name: {"jpg": data} for name, data in files.items()}


def test_extensions_choose_files_and_shift_no_label(convert):
    report, dest = convert(images("a/1.png", "b/1.JPG", "b/2.raw"), extensions="jpg,.raw")
    assert {name: record["cls"] for name, record in stored(dest).items()} == {
        "b/1.JPG": b"1",
        "b/2.raw": b"1",
    }
    assert report.counts["images with other suffixes ignored"] == 1
    with pytest.raises(WdsgenError, match=r"no \.gif files"):
        convert(images("a.jpg"), "other", extensions=["gif"])


def test_captions_beside_images_are_kept_as_typed_and_missing_ones_counted(convert):
    decomposed = unicodedata.normalize("NFD", "é")
    texts = {
        "b.c.txt": "NA\n",
        "d.TXT": "two\r\nlines",
        "e.jpg.txt": "None",
        "f.txt": "",
        "é.caption": "accent",
    }
    report, dest = convert(images("a.jpg", "b.c.jpg", "d.jpg", "e.jpg", "f.jpg", f"{decomposed}.jpg") | texts)
    assert [text for _, text in sorted(captions(dest).items())] == [
        "",
        "NA",
        "two\nlines",
        "None",
        "accent",
        "",
    ]
    assert report.counts == {"missing captions": 1, "empty captions": 1}


def test_a_caption_is_the_same_however_it_was_saved(convert):
    files = images(*(f"{name}.jpg" for name in SAVINGS))
    files |= {f"{name}.txt": save("a café\n") for name, save in SAVINGS.items()}
    assert list(captions(convert(files)[1]).values()) == ["a café"] * len(SAVINGS)


def test_a_caption_in_a_legacy_encoding_is_named(convert):
    files = images("a.jpg", "b.jpg") | {"a.txt": b"it\x92s", "b.txt": "café"}
    with pytest.raises(WdsgenError, match=r"a\.txt.*--encoding"):
        convert(files)
    assert captions(convert(files, encoding="cp1252")[1]) == {"a.jpg": "it\u2019s", "b.jpg": "café"}


def test_a_pattern_of_images_still_finds_their_captions(convert):
    _, dest = convert(images("a.jpg", "b.png") | {"a.txt": "a cat"}, src="*.jpg")
    assert captions(dest) == {"a.jpg": "a cat"}


@pytest.mark.parametrize("extra", [{}, {"a.txt": ""}, {"metadata.csv": "file_name,about\na.jpg,a cat"}])
def test_a_set_in_which_no_caption_was_found_says_so(convert, extra):
    with pytest.warns(UserWarning, match="No caption was found"):
        convert(images("a.jpg") | extra)


def test_metadata_gives_captions_labels_and_the_other_keys(convert):
    rows = [
        {"file_name": "sub\\a.jpg", "text": " a dog ", "label": "dog", "boxes": [[1, 2]]},
        {"file_name": "b.jpg", "caption": "", "text": ["one", "two"], "label": "cat"},
    ]
    files = images("train/sub/a.jpg", "train/b.jpg", "train/unlisted.jpg", "test/c.jpg")
    files |= {
        "train/metadata.jsonl": jsonl(rows),
        "test/metadata.csv": "File Name;Text;Label\nc.jpg;null;dog\n",
    }
    report, dest = convert(files)
    assert captions(dest) == {"train/sub/a.jpg": "a dog", "train/b.jpg": "one"}
    assert labels(dest) == {"train/sub/a.jpg": "dog", "train/b.jpg": "cat"}
    assert {name: json.loads(record["json"]) for name, record in stored(dest).items()} == {
        "train/sub/a.jpg": {"label": "dog", "boxes": [[1, 2]]},
        "train/b.jpg": {"label": "cat", "captions": ["one", "two"]},
    }
    assert (captions(dest, "test"), labels(dest, "test")) == ({"test/c.jpg": "null"}, {"test/c.jpg": "dog"})
    assert report.counts == {"unlisted images ignored": 1}


def test_a_caption_column_can_be_named_and_must_exist(convert):
    files = images("a.jpg") | {"metadata.csv": "file_name,text,About,label\na.jpg,no,yes,7\n"}
    [record] = stored(convert(files, caption_columns="About")[1]).values()
    assert (record["caption.txt"], record["cls"]) == (b"yes", b"7")
    with pytest.raises(WdsgenError, match=r"no column 'alt', only text, about, label"):
        convert(files, "other", caption_columns=["alt"])


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"file_name": "gone.jpg", "label": 1}, "there is no image 'gone.jpg'"),
        ({"text": "a cat", "label": 1}, "it has no file_name"),
        ({"file_name": "b.jpg", "text": {}, "label": 1}, "text must be text"),
        ({"file_name": "b.jpg"}, "it has no label"),
    ],
)
def test_a_bad_metadata_row_is_named_by_its_line(convert, row, cause):
    rows = [row, {"file_name": "a.jpg", "text": "a", "label": 0}]
    with pytest.raises(WdsgenError, match=f"metadata.jsonl, line 1: {cause}"):
        convert(images("a.jpg", "b.jpg") | {"metadata.jsonl": jsonl(rows)})
    assert captions(convert({}, on_error="skip")[1]) == {"a.jpg": "a"}


@pytest.mark.parametrize(
    ("typed", "classes"),
    [
        (["7", "1.0", "2E+01"], [b"7", b"1", b"20"]),
        (["van", "747", "bus"], [b"2", b"0", b"1"]),
        (["7", "n/a", "1"], [b"7", b"1"]),
        (["7", "NaN", "1"], [b"7", b"1"]),
        (["4.5", "3", "1"], [None] * 3),
    ],
)
def test_labels_are_numbers_or_names_and_one_odd_label_renumbers_nothing(convert, typed, classes):
    table = "file_name,label\n" + "".join(f"{i}.jpg,{label}\n" for i, label in enumerate(typed))
    report, dest = convert(images("0.jpg", "1.jpg", "2.jpg") | {"metadata.csv": table}, on_error="skip")
    assert [record.get("cls") for _, record in sorted(stored(dest).items())] == classes
    assert report.skipped == 3 - len(classes)


def test_metadata_without_rows_is_refused(convert):
    with pytest.raises(WdsgenError, match=r"metadata\.csv has no rows"):
        convert(images("a.jpg") | {"metadata.csv": "file_name,text\n"})


@pytest.mark.parametrize("turn", range(9))
def test_exif_orientation_is_applied_once(convert, turn):
    exif = Image.Exif()
    exif[0x0112] = turn
    scene = Image.fromarray(np.kron(pixels(picture(1, "PNG", (3, 2))), np.ones((16, 16, 1))).astype(np.uint8))
    _, dest = convert({"a.jpg": encoded(scene, exif=exif, quality=95, subsampling=0)})
    with Image.open(dest.with_name("set-source") / "a.jpg") as original:
        upright = np.asarray(ImageOps.exif_transpose(original))
    assert np.abs(pixels(stored(dest)["a.jpg"]["jpg"]) - upright).mean() < 3
    height, width, _ = upright.shape
    [sample] = wdsgen.Dataset(dest, where=lambda s: (s.width == width) & (s.height == height))
    assert np.abs(sample["image"].permute(1, 2, 0).numpy().astype(int) - upright).mean() < 3


@pytest.mark.parametrize(
    ("data", "colour"),
    [
        (encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 0))), (255, 0, 0)),
        (encoded(Image.new("RGB", (16, 16), (0, 0, 255)), "PNG"), (0, 0, 255)),
        (encoded(Image.fromarray(np.full((16, 16), 32768, np.uint16)), "PNG"), 128),
        (encoded(Image.new("RGBA", (16, 16), (0, 0, 0, 0)), "PNG"), (255, 255, 255)),
        (encoded(Image.new("RGBA", (16, 16), (255, 0, 0, 128)), "WEBP", lossless=True), (255, 127, 127)),
        (encoded(Image.new("P", (16, 16), 0), "GIF", transparency=0), (255, 255, 255)),
    ],
    ids=["cmyk", "png", "16-bit", "clear", "half clear", "palette"],
)
def test_any_image_is_stored_as_a_jpeg_of_the_right_colour(convert, data, colour):
    report, dest = convert({"a.JPEG": data})
    jpeg = stored(dest)["a.JPEG"]["jpg"]
    assert jpeg.startswith(b"\xff\xd8") and np.abs(pixels(jpeg) - colour).max() <= 2
    assert report.counts["images encoded"] == 1


def test_image_format_and_max_side_are_followed(convert):
    files = {"small.png": picture(0, "PNG", (10, 8)), "large.jpg": picture(1, size=(40, 20))}
    records = stored(convert(files, image_format="png", max_side=10)[1])
    assert records["small.png"]["png"] == files["small.png"]
    assert pixels(records["large.jpg"]["png"]).shape == (5, 10, 3)


def test_bad_images_are_named_or_skipped_and_listed(convert, tmp_path):
    bad = {"cut.jpg": picture(size=(64, 64))[:-500], "cut.png": picture(0, "PNG")[:-90], "empty.jpg": b""}
    source = write(tmp_path / "set-source", bad | {"page.jpg": "<html>", "good.jpg": picture()})
    (source / "link.jpg").symlink_to("nowhere.jpg")
    with pytest.raises(WdsgenError, match=r"(cut|empty|link|page)\.(jpg|png): the image .*--on-error skip"):
        convert({})
    report, dest = convert({}, on_error="skip")
    assert list(stored(dest)) == ["good.jpg"]
    assert report.skipped == 5 and set(skipped(dest)) == {*bad, "page.jpg", "link.jpg"}


@pytest.mark.parametrize("option", ["max_pixels", "max_array_size", "max_line_size"])
def test_input_past_a_limit_is_refused_with_its_option(convert, option):
    with pytest.raises(WdsgenError, match=rf"a\.jpg: .*--{option.replace('_', '-')}"):
        convert(images("a.jpg") | {"a.txt": "x" * 200}, **{option: 100})


def test_a_changed_caption_is_noticed(convert):
    convert(images("a.jpg") | {"a.txt": "a cat"})
    with pytest.raises(WdsgenError, match="--overwrite"):
        convert({"a.txt": "a big cat"})


def test_a_remote_folder_gives_the_shards_of_a_local_one(convert, tmp_path):
    files = images("cat/1.jpg", "dog/a b.jpg") | {"cat/1.txt": b"a cat"}
    fsspec.filesystem("memory").pipe({f"/folder/{name}": data for name, data in files.items()})
    wdsgen.convert("memory://folder", tmp_path / "remote", workers=1)
    assert tars(tmp_path / "remote") == tars(convert(files)[1])


def test_the_real_photographs_come_back_with_their_captions(shared_data, tmp_path):
    source = shared_data / "coco_captions"
    rows = list(map(json.loads, (source / "captions.jsonl").read_text().splitlines()))
    wdsgen.convert(source, tmp_path / "set", workers=1, keep_metadata=True)
    records = stored(tmp_path / "set")
    assert len(records) == 27
    for row in rows:
        record = records[row["file_name"]]
        is_unchanged = record["jpg"] == (source / row["file_name"]).read_bytes()
        assert is_unchanged == (row["file_name"][-10:] not in ("144941.jpg", "204805.jpg"))  # not in sRGB
        assert record["caption.txt"].decode() == row["captions"][0].strip()
        assert json.loads(record["json"])["captions"] == [caption.strip() for caption in row["captions"]]


def test_the_real_exif_scenes_all_come_out_upright(shared_data, tmp_path):
    wdsgen.convert(shared_data / "exif", tmp_path / "set", workers=1, max_side=90)
    scenes = {name: pixels(record["jpg"]) for name, record in stored(tmp_path / "set").items()}
    with Image.open(shared_data / "exif/Landscape_1.jpg") as upright:
        expected = np.asarray(upright.resize((90, 60)))
    assert len(scenes) == 9 and all(np.abs(scene - expected).mean() < 5 for scene in scenes.values())
