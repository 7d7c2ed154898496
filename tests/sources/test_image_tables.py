"""Tables that list images, in every format."""

import csv
import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.sources.text_layouts import images, jsonl
from wdsgen import WdsgenError

IMAGES = images("x/a.jpg", "y/b.jpg")
CAPTIONS = {"x/a.jpg": "a, red", "y/b.jpg": "NA"}
FORMATS = ["csv", "tsv", "json", "jsonl", "parquet"]


def table(suffix, rows):
    if suffix == "parquet":
        buffer = io.BytesIO()
        pq.write_table(pa.Table.from_pylist(rows), buffer)
        return buffer.getvalue()
    if suffix.startswith("json"):
        return jsonl(rows) if suffix == "jsonl" else json.dumps(rows)
    text = io.StringIO()
    writer = csv.DictWriter(text, rows[0], delimiter="," if suffix == "csv" else "\t")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def rows(image="file_name", caption="text"):
    return [{image: path, caption: text} for path, text in CAPTIONS.items()]


def pairs(found):
    return {one["jpg"]: one["caption.txt"] for one in found.samples.values()}


PAIRS = {IMAGES[path]: text for path, text in CAPTIONS.items()}


@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize("columns", [("image", "prompt"), ("image_path", "Caption"), ("filename", "text")])
def test_the_same_columns_work_in_every_format_beside_the_images_or_as_src(reading, suffix, columns):
    found = reading(IMAGES | {f"metadata.{suffix}": table(suffix, rows(*columns))})
    assert (found.column("caption.txt"), found.classes, found.warnings) == (CAPTIONS, None, "")
    assert pairs(reading({}, f"metadata.{suffix}")) == PAIRS


@pytest.mark.parametrize("suffix", FORMATS)
def test_options_name_any_other_columns_and_the_message_says_so(reading, suffix):
    files = IMAGES | {f"list.{suffix}": table(suffix, rows("photo", "about"))}
    with pytest.raises(WdsgenError, match=r"photo.*--image-column"):
        reading(files, f"list.{suffix}")
    assert "--caption-columns" in reading({}, f"list.{suffix}", image_column="photo").warnings
    for src in ("", f"list.{suffix}"):
        assert pairs(reading({}, src, image_column="photo", caption_columns="about")) == PAIRS


@pytest.mark.parametrize(
    "content",
    [
        CAPTIONS,
        {path: [text, "another"] for path, text in CAPTIONS.items()},
        {path.removesuffix(".jpg"): {"caption": text} for path, text in CAPTIONS.items()},
        {"version": 1, "data": rows()},
        [row | {"file_name": "C:\\Users\\me\\" + row["file_name"]} for row in rows()],
        [row | {"file_name": "src/" + row["file_name"]} for row in rows()],
    ],
)
@pytest.mark.parametrize("indent", [None, 2])
def test_json_may_map_paths_to_captions_and_paths_may_be_from_elsewhere(reading, content, indent):
    found = reading(IMAGES | {"captions.json": json.dumps(content, indent=indent)})
    assert found.column("caption.txt") == CAPTIONS


def test_a_missing_image_is_never_replaced_by_its_namesake(reading):
    with pytest.raises(WdsgenError, match=r"there is no image 'val/a\.jpg'"):
        reading(images("a.jpg", "train/a.jpg") | {"metadata.csv": "image,text\nval/a.jpg,a"})


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.json": '{"license": "mit"}'},
        {"metadata.json": "[{"},
        {"metadata.json": json.dumps(rows(caption="about"))},
        {"one.csv": table("csv", rows()), "two.csv": table("csv", rows())},
    ],
)
def test_a_table_that_is_not_read_is_named_and_changes_no_class(reading, files):
    found = reading(IMAGES | files)
    assert found.classes == ["x", "y"] and all(name in found.warnings for name in files)


def test_caption_files_fill_in_for_a_table_and_can_be_taken_without_it(reading):
    files = IMAGES | {"metadata.csv": "image,text\nx/a.jpg,listed\ny/b.jpg,", "x/a.txt": "a", "y/b.txt": "b"}
    assert list(reading(files).column("caption.txt").values()) == ["listed", "b"]
    assert list(reading({}, metadata=False).column("caption.txt").values()) == ["a", "b"]


@pytest.mark.parametrize(
    "files",
    [
        {"metadata.csv": "image,text,split\nx/a.jpg,a,Training\ny/b.jpg,b,validation"},
        {"captions.csv": "image_path,caption,split\nx/a.jpg,a,train\ny/b.jpg,b,val"},
        {"train.jsonl": jsonl(rows()[:1]), "val_metadata.jsonl": jsonl(rows()[1:])},
    ],
)
def test_rows_that_a_table_holds_out_stay_out_of_train(reading, files):
    assert reading(IMAGES | files).column("split") == {"x/a.jpg": "train", "y/b.jpg": "val"}
    assert set(reading({}, splits=False).column("split").values()) == {"train"}


def test_a_table_as_src_can_be_taken_as_prompts_with_a_warning(reading):
    found = reading(IMAGES | {"list.jsonl": jsonl(rows(caption="prompt"))}, "list.jsonl", kind="prompts")
    assert list(found.column("caption.txt").values()) == list(CAPTIONS.values())
    assert "--from folder" in found.warnings


def test_parquet_takes_the_bytes_and_warns_of_missing_captions_and_of_an_unread_split(reading):
    row = {"file_name": "gone.jpg", "jpg": IMAGES["x/a.jpg"], "description": "a", "split": "test"}
    found = reading({"0.parquet": table("parquet", [row])})
    assert list(found.column("jpg").values()) == [IMAGES["x/a.jpg"]]
    assert "description" in found.warnings and "split is not read" in found.warnings


def test_a_broken_table_of_any_name_is_named_with_its_fault(reading):
    found = reading(IMAGES | {"list.json": json.dumps(rows())[:-10]})
    assert "list.json, item 2: it is not valid JSON" in found.warnings


def test_each_folder_may_have_a_table_of_its_own_kind(reading):
    first, second = ([{"image": name, "text": name}] for name in ("a.jpg", "b.jpg"))
    found = reading(IMAGES | {"x/metadata.jsonl": jsonl(first), "y/metadata.json": json.dumps(second)})
    assert found.column("caption.txt") == {"x/a.jpg": "a.jpg", "y/b.jpg": "b.jpg"}
