import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.sources.binary_layouts import (
    image_bytes,
    in_memory,
    make_parquet,
    skipped,
    stored,
    tars_of,
    write_parquet,
)
from wdsgen import WdsgenError
from wdsgen.conversion.convert import open_source
from wdsgen.conversion.remembered import Remembered
from wdsgen.storage.location import Location

JPEGS = [image_bytes(number, "JPEG") for number in range(12)]


def convert(tmp_path, src=None, **options):
    return wdsgen.convert(src or tmp_path / "src", tmp_path / "set", workers=1, overwrite=True, **options)


def column(tmp_path, name, split="train"):
    return [sample[name] for sample in stored(tmp_path / "set", split).values()]


@pytest.mark.parametrize("row_group_size", [1, 5, None])
@pytest.mark.parametrize("remote", [False, True])
def test_every_row_arrives_byte_for_byte_with_its_origin(tmp_path, row_group_size, remote):
    src = make_parquet(tmp_path / "src" / "deep", JPEGS, 2, row_group_size).parent
    report = convert(tmp_path, in_memory(src) if remote else src, shard_size="10KB")
    assert (report.kind, report.counts) == ("parquet", {})
    assert list(stored(tmp_path / "set").items()) == [
        (f"deep/{file:04d}.parquet, row {row}", {"jpg": data, "caption.txt": b"picture %d.%d" % (file, row)})
        for file in range(2)
        for row, data in enumerate(JPEGS)
    ]


def test_the_first_caption_that_is_not_empty_leads_and_all_are_kept(tmp_path):
    write_parquet(
        tmp_path / "src/a.parquet",
        image=JPEGS[:4],
        TEXT=["third", "NA", None, " "],
        prompt=[["second", "also"], [None, " ", " listed "], None, []],
        caption=pa.array([" first\n", "", "None", None]).dictionary_encode(),
        url=["u"] * 4,
    )
    report = convert(tmp_path)
    assert column(tmp_path, "caption.txt") == [b"first", b"listed", b"None", b""]
    assert [json.loads(data)["captions"] for data in column(tmp_path, "json")] == [
        ["first", "second", "also", "third"],
        ["listed", "NA"],
        ["None"],
        [],
    ]
    assert report.counts == {"missing captions": 1, "ignored values of url": 4}
    for chosen in (["TEXT", "caption"], "TEXT,caption"):
        convert(tmp_path, caption_columns=chosen)
        assert column(tmp_path, "caption.txt") == [b"third", b"NA", b"None", b""]


def test_files_with_different_caption_columns_make_one_set(tmp_path):
    write_parquet(tmp_path / "src/a.parquet", image=JPEGS[:1])
    write_parquet(tmp_path / "src/b.parquet", image=JPEGS[:1], text=["one"])
    write_parquet(tmp_path / "src/c.parquet", image=JPEGS[:1], caption=[["two", "three"]])
    assert convert(tmp_path).counts == {"images with no caption or label column": 1, "missing captions": 1}
    assert column(tmp_path, "caption.txt") == [b"", b"one", b"two"]


def test_a_struct_without_bytes_is_read_from_its_path(tmp_path):
    paths = ["pictures\\0.jpg", "data/pictures/1.jpg", str(tmp_path / "2.jpg"), "gone.jpg", "https://x/a.jpg"]
    images = [{"bytes": None, "path": path} for path in paths] + [
        None,
        {"bytes": JPEGS[3], "path": "gone.jpg"},
    ]
    write_parquet(tmp_path / "src/data/a.parquet", image=images)
    (tmp_path / "src/data/pictures").mkdir()
    for number, folder in enumerate(["src/data/pictures", "src/data/pictures", "."]):
        (tmp_path / folder / f"{number}.jpg").write_bytes(JPEGS[number])
    with pytest.raises(WdsgenError, match=r"row 2: .*2\.jpg' lies outside .* give it as SRC"):
        convert(tmp_path)
    report = convert(tmp_path, tmp_path / "src/data/a.parquet", on_error="skip")
    assert f"in {tmp_path}." in " ".join(report.notes)
    assert column(tmp_path, "jpg") == JPEGS[:4]
    causes = list(skipped(tmp_path / "set").values())
    assert ["no file gone.jpg" in causes[0], "URL" in causes[1], causes[2]] == [True, True, "it has no image"]
    convert(tmp_path, in_memory(tmp_path / "src"), on_error="skip")
    assert column(tmp_path, "jpg") == [*JPEGS[:2], JPEGS[3]]


@pytest.mark.parametrize(
    "content",
    [b"dog\ncat\nbird\n", b"\xef\xbb\xbfdog\r\ncat \r\n\r\nbird", "dog\r\ncat\r\nbird\r\n".encode("utf-16")],
)
def test_label_names_are_numbered_by_the_map_however_it_was_saved(tmp_path, content):
    write_parquet(tmp_path / "src/a.parquet", image=JPEGS[:3], class_label=["cat", "bird", "dog"])
    (tmp_path / "labels.txt").write_bytes(content)
    convert(tmp_path, label_map=tmp_path / "labels.txt")
    assert column(tmp_path, "cls") == [b"1", b"2", b"0"]
    assert wdsgen.Dataset(tmp_path / "set").classes == ["dog", "cat", "bird"]


def test_a_name_is_found_however_its_accents_and_spaces_were_typed(tmp_path):
    write_parquet(tmp_path / "src/a.parquet", image=JPEGS[:1], label=["caf\xe9 noir"])
    (tmp_path / "labels.txt").write_text("tea\ncafe\u0301\xa0noir", "utf-8")
    convert(tmp_path, label_map=tmp_path / "labels.txt")
    assert column(tmp_path, "cls") == [b"1"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["dog", "fish"], "'fish' is not among the label map's 3 names"),
        (["dog", "crane"], r"'crane' is in the label map twice, as classes \[1, 2\]"),
        (["dog", None], "it has no label"),
        ([0.0, np.nan], "it has no label"),
        ([0.0, 1.5], "not 1.5"),
        ([0, -1], "not -1"),
        ([2, 3], "only 3 classes"),
    ],
)
def test_a_label_that_is_no_class_is_named_with_its_row(tmp_path, labels, message):
    write_parquet(tmp_path / "src/a.parquet", image=JPEGS[:2], label=labels)
    (tmp_path / "labels.txt").write_text("dog\ncrane\ncrane\n")
    with pytest.raises(WdsgenError, match=rf"^a\.parquet, row 1: .*{message}"):
        convert(tmp_path, label_map=tmp_path / "labels.txt")


def test_a_hugging_face_download_keeps_its_splits_and_class_names(tmp_path):
    (tmp_path / "src").mkdir()
    notes = {"huggingface": json.dumps({"info": {"features": {"label": {"names": ["tench", "goldfish"]}}}})}
    for split, labels in {"train": [1, 0, 1], "validation": [0, 1], "test": [-1]}.items():
        table = pa.table({"image": JPEGS[: len(labels)], "label": labels}, metadata=notes)
        pq.write_table(table, tmp_path / f"src/{split}-00000-of-00001.parquet")
    report = convert(tmp_path)
    assert (report.samples, report.counts) == (
        {"train": 3, "val": 2, "test": 1},
        {"test images without a label": 1},
    )
    assert column(tmp_path, "cls", "val") == [b"0", b"1"]
    assert wdsgen.Dataset(tmp_path / "set").classes == ["tench", "goldfish"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"image_column": "img"}, "no column 'img', only image, width, label.*--image-column"),
        ({"caption_columns": ["alt"]}, "no column 'alt', only image, width, label.*--caption-columns"),
        ({"label_column": "cls"}, "no column 'cls', only image, width, label.*--label-column"),
        ({"image_column": "width"}, "holds int64, not image files"),
        ({"caption_columns": ["width"]}, "holds int64, not text"),
        ({}, "'label' holds names.*--label-map"),
    ],
)
def test_a_wrong_column_stops_even_a_run_that_skips(tmp_path, options, message):
    write_parquet(tmp_path / "src/a.parquet", image=JPEGS[:1], width=[12], label=["cat"])
    with pytest.raises(WdsgenError, match=rf"a\.parquet: .*{message}"):
        convert(tmp_path, on_error="skip", **options)
    assert convert(tmp_path, labels=False).samples == {"train": 1}


def test_several_patterns_and_a_cap_on_files(tmp_path):
    for name in "ab":
        make_parquet(tmp_path / name, JPEGS[:1], files=2)
    report = convert(tmp_path, [f"{tmp_path}/a/*.parquet", tmp_path / "b"], max_files=3)
    assert [origin[:6] for origin in stored(tmp_path / "set")] == ["a/0000", "a/0001", "b/0000"]
    assert report.counts == {"files past --max-files left out": 1}


def test_damage_costs_only_the_file_or_row_that_has_it(tmp_path):
    src = make_parquet(tmp_path / "src", JPEGS[:2], files=3)
    (src / "0000.parquet").write_bytes((src / "0000.parquet").read_bytes()[:-20])
    (src / "0001.parquet").write_text("version https://git-lfs.github.com/spec/v1\n")
    captions = pa.array([b"cut", b"it\x92s", b"fine"]).view(pa.string())
    write_parquet(src / "0003.parquet", image=[JPEGS[0][:-90], *JPEGS[:2]], caption=captions)
    write_parquet(src / "0004.parquet", image=pa.array([], pa.binary()))
    with pytest.raises(WdsgenError, match=r"^0000\.parquet: it is cut or damaged"):
        convert(tmp_path)
    assert convert(tmp_path, on_error="skip").samples == {"train": 3}
    causes = skipped(tmp_path / "set")
    assert list(causes) == ["0000.parquet", "0001.parquet", "0003.parquet, row 0", "0003.parquet, row 1"]
    assert "git lfs pull" in causes["0001.parquet"]
    assert "not UTF-8" in causes["0003.parquet, row 1"]


def test_a_large_row_group_is_streamed(tmp_path):
    (tmp_path / "src").mkdir()
    table = pa.table({"image": [bytes([row % 64]) * 200_000 for row in range(400)]})
    options = {"compression": "none", "use_dictionary": False, "write_batch_size": 4}
    pq.write_table(table, tmp_path / "src/a.parquet", **options)
    del table
    source, listing, _ = open_source(
        tmp_path / "src", Remembered(Location(tmp_path / "set"), False), None, None, {}
    )
    before, held = pa.total_allocated_bytes(), []
    for row, lead in enumerate(source.samples(list(source.chunks(listing, 1 << 20)))):
        assert lead.load().fields["jpg"][-1] == row % 64
        held.append(pa.total_allocated_bytes() - before)
    assert len(held) == 400
    assert max(held) < 40_000_000


def test_the_bytes_do_not_depend_on_the_workers(tmp_path):
    src = make_parquet(tmp_path / "src", JPEGS, files=2, row_group_size=3)
    convert(tmp_path, shard_size="10KB")
    wdsgen.convert(src, tmp_path / "two", shard_size="10KB", workers=2)
    assert len(tars_of(tmp_path / "set")) > 2
    assert tars_of(tmp_path / "set") == tars_of(tmp_path / "two")


def test_real_files_written_by_hugging_face_datasets(tmp_path, shared_data):
    convert(tmp_path, shared_data / "parquet", caption_columns=["caption", "captions"], keep_metadata=True)
    rows = pq.read_table(shared_data / "parquet").to_pylist()
    changed = [
        row for row, data in zip(rows, column(tmp_path, "jpg"), strict=True) if data != row["image"]["bytes"]
    ]
    assert all(
        b"Adobe RGB" in row["image"]["bytes"] or b"Camera RGB" in row["image"]["bytes"] for row in changed
    )
    assert column(tmp_path, "caption.txt") == [row["caption"].strip().encode() for row in rows]
    assert [json.loads(data)["captions"][1:] for data in column(tmp_path, "json")] == [
        [text.strip() for text in row["captions"]] for row in rows
    ]
