import json

import pytest

from tests.sources.text_layouts import SAVINGS, captions, images, picture, skipped, stored
from wdsgen import WdsgenError


def annotations(texts, **changes):
    """`texts` maps each file's name to its captions. The annotations of different images are interleaved."""
    listed = [{"id": 7 * i, "file_name": name, "license": 3} for i, name in enumerate(texts)]
    rows = [
        {"id": 100 * n + i, "image_id": 7 * i, "caption": own[n]}
        for n in range(5)
        for i, own in enumerate(texts.values())
        if n < len(own)
    ]
    return json.dumps({"info": {}, "images": listed, "annotations": rows} | changes, ensure_ascii=False)


TRAIN = annotations({"1.jpg": ["A café. \n", "NA", "NA"], "2.jpg": ["two"], "3.jpg": []})
COCO = images("train2017/1.jpg", "train2017/2.jpg", "train2017/3.jpg", "val2017/1.jpg") | {
    "annotations/captions_train2017.json": TRAIN,
    "annotations/captions_val2017.json": annotations({"1.jpg": ["held out"]}),
    "annotations/instances_val2017.json": annotations({"1.jpg": []}),
}


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
def test_each_image_has_all_its_captions_and_its_split(convert):
    report, dest = convert(COCO | images("test2017/9.jpg"))
    assert (report.kind, report.samples) == ("coco", {"train": 3, "val": 1})
    assert captions(dest) == {"train2017/1.jpg": "A café.", "train2017/2.jpg": "two", "train2017/3.jpg": ""}
    first = stored(dest)["train2017/1.jpg"]
    assert json.loads(first["json"]) == {"id": 0, "license": 3, "captions": ["A café.", "NA", "NA"]}
    assert (first["jpg"], stored(dest, "val")["val2017/1.jpg"]["jpg"]) == (picture(0), picture(3))
    assert report.counts == {"missing captions": 1, "unlisted images ignored": 1, "other files ignored": 1}


@pytest.mark.parametrize("src", ["annotations", "annotations/captions_val2017.json"])
def test_the_annotations_as_src_find_their_images(reading, src):
    assert reading(COCO, src).samples["val2017/1.jpg"]["caption.txt"] == "held out"


def test_files_of_any_name_beside_their_images_and_ids_as_text(reading):
    text = annotations({"1.jpg": ["a"]}).replace('"image_id": 0', '"image_id": "0"')
    files = images("train/1.jpg", "valid/1.jpg") | {
        f"{split}/_labels.json": text for split in ("train", "valid")
    }
    found = reading(files)
    assert found.column("split") == {"train/1.jpg": "train", "valid/1.jpg": "val"}
    assert set(found.column("caption.txt").values()) == {"a"}


@pytest.mark.parametrize("saving", ["bom", "utf-16", "utf-16 unmarked"])
def test_how_the_file_was_saved_changes_nothing(reading, saving):
    clean = reading(COCO).samples
    assert reading({"annotations/captions_train2017.json": SAVINGS[saving](TRAIN)}).samples == clean


def test_a_missing_image_is_named_and_never_replaced_by_one_of_another_split(convert):
    files = COCO | {"annotations/captions_val2017.json": annotations({"1.jpg": ["a"], "2.jpg": ["b"]})}
    _, dest = convert(files, on_error="skip")
    assert skipped(dest) == {"annotations/captions_val2017.json, image 2": "there is no image '2.jpg'"}


def test_a_split_that_was_not_downloaded_is_left_out_with_a_warning(reading):
    found = reading({name: data for name, data in COCO.items() if not name.startswith("train")})
    assert list(found.samples) == ["val2017/1.jpg"]
    assert "captions_train2017.json is left out" in found.warnings


def test_captions_of_an_unknown_image_are_counted(reading):
    found = reading(
        COCO | {"annotations/captions_train2017.json": TRAIN.replace('"image_id": 7', '"image_id": 8')}
    )
    assert found.counts["captions of unlisted images ignored"] == 1 and "1 caption of" in found.warnings


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TRAIN[:-20], "is not valid JSON"),
        (TRAIN.replace('"id": 7,', '"id": 0,'), "two images have the id 0"),
        (TRAIN.replace('"two"', "2"), "its caption must be text"),
        (TRAIN.replace('"images"', '"pictures"'), "no list of objects under 'images'"),
    ],
    ids=range(4),
)
def test_a_broken_file_is_refused(reading, text, message):
    with pytest.raises(WdsgenError, match=message):
        reading(COCO | {"annotations/captions_train2017.json": text})


def test_a_name_that_tells_its_folder_may_be_of_another_split(reading):
    names = {"COCO_train2014_1.jpg": ["a"], "COCO_val2014_2.jpg": ["b"]}
    files = images("train2014/COCO_train2014_1.jpg", "val2014/COCO_val2014_2.jpg")
    found = reading(files | {"karpathy_train.json": annotations(names)})
    assert found.column("split") == dict.fromkeys(files, "train")
