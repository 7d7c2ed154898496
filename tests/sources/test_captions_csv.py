import json

import numpy as np
import pytest
from PIL import Image, ImageOps

import wdsgen
from tests.sources.text_layouts import SAVINGS, captions, encoded, picture, pixels, skipped, stored, tars
from wdsgen import WdsgenError

MASK = np.linspace(0, 255, 24 * 16).reshape(16, 24).astype(np.uint8)
IMAGES = {f"{i}.src.jpg": picture(i) for i in range(2)} | {
    "sub/0.mask.png": encoded(Image.fromarray(MASK), "PNG")
}
TABLE = 'image_path,caption,mask_path\n0.src.jpg,"TOK, in a café",sub/0.mask.png\n1.src.jpg,NA,\n'


def test_rows_become_images_captions_and_soft_masks(convert):
    report, dest = convert(IMAGES | {"captions.csv": TABLE, "unlisted.jpg": picture()})
    records = stored(dest)
    assert report.kind == "captions-csv"
    assert captions(dest) == {"0.src.jpg": "TOK, in a café", "1.src.jpg": "NA"}
    assert all(record["jpg"] == IMAGES[name] for name, record in records.items())
    assert np.array_equal(pixels(records["0.src.jpg"]["loss_mask.png"]), MASK)
    assert np.array_equal(pixels(records["1.src.jpg"]["loss_mask.png"]), np.full_like(MASK, 255))
    assert report.counts == {"missing loss masks": 1, "unlisted files ignored": 1}


def test_how_the_table_was_saved_changes_no_byte_of_the_shards(convert):
    clean = tars(convert(IMAGES | {"captions.csv": TABLE})[1])
    typed = "My set\n\nImage Path; Caption;MASK PATH\n;;\n"
    typed += ".\\0.src.jpg;TOK, in a café;sub\\0.mask.png\n1.SRC.jpg;NA"
    for name, table in {"typed": typed, **{name: save(TABLE) for name, save in SAVINGS.items()}}.items():
        assert tars(convert(IMAGES | {"captions.csv": table}, name)[1]) == clean, name
    assert tars(convert(IMAGES | {"list.csv": TABLE}, "by name", "list.csv")[1]) == clean


def test_an_image_listed_twice_is_two_samples_and_other_columns_are_kept(convert):
    report, dest = convert(
        IMAGES | {"captions.csv": "image_path,caption,By\n0.src.jpg,None,007\n0.src.jpg,,me"}
    )
    assert captions(dest) == {"0.src.jpg": "None", "0.src.jpg, copy 2": ""}
    assert sorted(json.loads(record["json"])["by"] for record in stored(dest).values()) == ["007", "me"]
    assert (report.counts["images listed again"], report.counts["empty captions"]) == (1, 1)
    assert all(sample["loss_mask"].eq(1).all() for sample in wdsgen.Dataset(dest))


@pytest.mark.parametrize(
    ("turn", "drawn"),
    [(turn, drawn) for turn in range(9) for drawn in ("tagged", "upright")]
    + [(6, "untagged"), (8, "untagged")],
)
def test_a_mask_stays_on_its_subject_in_any_orientation(convert, turn, drawn):
    exif = Image.Exif()
    exif[0x0112] = turn
    corner = Image.new("L", (48, 32))
    corner.paste(255, (0, 0, 16, 8))
    turned = corner.copy()
    turned.info["exif"] = exif.tobytes()
    upright = ImageOps.exif_transpose(turned)
    mask = {
        "tagged": encoded(corner, exif=exif),
        "upright": encoded(Image.fromarray(np.asarray(upright))),
        "untagged": encoded(corner),
    }[drawn]
    table = "image_path,caption,mask_path\n0.src.jpg,a,0.mask.jpg"
    _, dest = convert({"0.src.jpg": encoded(corner, exif=exif), "0.mask.jpg": mask, "captions.csv": table})
    [record] = stored(dest).values()
    for field in ("jpg", "loss_mask.png"):
        assert np.array_equal(pixels(record[field]) > 127, np.asarray(upright) > 127)


@pytest.mark.parametrize(
    ("row", "origin", "cause"),
    [
        (b"gone.jpg,a,", "captions.csv, line 4", "there is no image 'gone.jpg'"),
        (b"2.jpg,a,gone.png", "captions.csv, line 4", "there is no mask 'gone.png'"),
        (b",a,", "captions.csv, line 4", "image_path is empty"),
        (b"2.jpg,red, round, ripe,", "captions.csv, line 4", "4 cells where the header has 3"),
        (b"2.jpg,it\x92s,", "captions.csv, line 4", "--encoding"),
        (b"2.jpg,a,tall.png", "2.jpg", "does not fit"),
        (b"2.jpg,a,empty.png", "2.jpg", "loss mask is empty"),
    ],
)
def test_a_bad_row_stops_with_its_cause_or_is_skipped_alone(convert, row, origin, cause):
    extra = {"2.jpg": picture(), "tall.png": picture(0, "PNG", (8, 40)), "empty.png": b""}
    with pytest.raises(WdsgenError, match=f"{origin}: .*{cause}"):
        convert(IMAGES | extra | {"captions.csv": TABLE.encode() + row})
    report, dest = convert({}, on_error="skip")
    assert report.samples == {"train": 2} and list(skipped(dest)) == [origin]


def test_a_table_without_any_caption_says_so(convert):
    with pytest.warns(UserWarning, match="No caption was found"):
        convert(IMAGES | {"captions.csv": "image_path,caption\n0.src.jpg,\n"})


@pytest.mark.parametrize(
    ("files", "message"),
    [({}, "has no captions.csv"), ({"captions.csv": "image_path,caption\n"}, "has no rows")],
)
def test_a_missing_or_empty_table_is_refused(convert, files, message):
    with pytest.raises(WdsgenError, match=message):
        convert(IMAGES | files, kind="captions-csv")
