"""A table or list gives the same samples whether it or its folder is SRC, and no caption is lost."""

import csv
import io
import json
import shutil
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.sources.text_layouts import captions, jsonl, picture, read, write
from tests.videos import numbered_video
from wdsgen import WdsgenError

FORMATS = ("csv", "json", "jsonl", "parquet")
MEDIA = {
    "jpg": {"clips/a.jpg": picture(0), "clips/b.jpg": picture(1)},
    "mp4": {"clips/a.mp4": numbered_video(3), "clips/b.mp4": numbered_video(4)},
}
FIRST_FRAMES = {f"first/{name}.png": picture(5, "PNG", (64, 48)) for name in "ab"}


def table(format, rows):
    if format == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    if format == "csv":
        writer = csv.DictWriter(text := io.StringIO(), rows[0])
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()
    return json.dumps(rows) if format == "json" else jsonl(rows)


def layout(name, suffix):
    """The files that describe the media. The first is given as SRC."""
    a, b = MEDIA[suffix]
    what = "video" if suffix == "mp4" else "image"
    kind, _, format = name.partition(".")
    if kind == "lists":
        return {f"{what}s.txt": f"{b}\n\n{a}\n", "prompt.txt": "a bee\n\nan ant\n\n"}
    if kind == "lists with first frames":
        frames = {"images.txt": "first/b.png\nfirst/a.png", **FIRST_FRAMES} if suffix == "mp4" else {}
        return {f"{what}s.txt": f"{b}\r\n{a}\r\n", "prompts.txt": "a bee\nan ant\n", **frames}
    if kind == "lists with a blank prompt":
        return {f"{what}s.txt": f"{b}\n{a}\n", "prompts.txt": "\nan ant\n", "clips/b.txt": "a bee"}
    column = "media_path" if kind == "ltx" else what
    rows, others = [{column: b, "caption": "a bee"}, {column: a, "caption": "an ant"}], {}
    if kind == "first frames" and suffix == "mp4":
        rows, others = [{"image": f"first/{row[column][6]}.png"} | row for row in rows], FIRST_FRAMES
    if kind == "empty cell":
        rows[0]["caption"], others = "", {"clips/B.txt": "\n", "clips/b.caption": "a bee"}
    if kind == "no caption column":
        rows, others = [{column: b}, {column: a}], {"captions/b.txt": "a bee", "captions/a.txt": "an ant"}
    return {f"dataset.{format}": table(format, rows), **others}


TABLES = ("plain", "ltx", "first frames", "empty cell", "no caption column")
LAYOUTS = ["lists", "lists with first frames", "lists with a blank prompt"]
LAYOUTS += [f"{kind}.{format}" for kind in TABLES for format in FORMATS]


@pytest.mark.parametrize("suffix", MEDIA)
@pytest.mark.parametrize("src", ["folder", "table"])
@pytest.mark.parametrize("name", LAYOUTS)
def test_a_table_and_its_folder_give_the_same_samples(reading, name, src, suffix):
    files = layout(name, suffix)
    found = reading(files | MEDIA[suffix], next(iter(files)) if src == "table" else "")
    pairs = sorted((sample["caption.txt"], sample[suffix]) for sample in found.samples.values())
    assert pairs == sorted(zip(["an ant", "a bee"], MEDIA[suffix].values(), strict=True))
    if suffix == "mp4" and "first frames" in name:
        assert "--images source=image" in found.warnings and "unread" not in found.warnings
    elif suffix == "mp4":
        assert "image" not in f"{found.notes} {found.counts}"


def test_lists_of_any_names_pair_up_as_src_and_first_frames_can_be_stored(tmp_path):
    lists = {"x.txt": "an ant\na bee", "y.txt": "\n".join(MEDIA["mp4"]), "z.txt": "\n".join(FIRST_FRAMES)}
    root = write(tmp_path / "src", lists | MEDIA["mp4"] | FIRST_FRAMES)
    wdsgen.convert([root / name for name in lists], tmp_path / "set", images={"first": "image"}, workers=1)
    assert captions(tmp_path / "set") == {"clips/a.mp4": "an ant", "clips/b.mp4": "a bee"}
    assert wdsgen.Dataset(tmp_path / "set")[0]["first"].shape == (3, 48, 64)


@pytest.mark.parametrize("src", ["", "videos.txt"])
@pytest.mark.parametrize(
    ("videos", "prompts", "cause"),
    [
        ("clips/a.mp4\nclips/b.mp4\n", "ant\n", r"videos\.txt has 2 lines, and prompt\.txt has 1"),
        ("clips/a.mp4\nclips/b.mp4\n", "ant\n\nbee\n", r"videos\.txt has 2 lines, and prompt\.txt has 3"),
        ("clips/a.mp4\n\nclips/b.mp4\n", "ant\nbee\n\n", r"videos\.txt, line 2 is blank.*prompt\.txt"),
    ],
)
def test_lists_that_disagree_are_refused_by_name(reading, src, videos, prompts, cause):
    with pytest.raises(WdsgenError, match=cause):
        reading(MEDIA["mp4"] | {"videos.txt": videos, "prompt.txt": prompts}, src)


@pytest.mark.parametrize("src", ["", "dataset.csv"])
def test_a_mask_beside_a_listed_picture_is_its_loss_mask(reading, src):
    mask = picture(7, "PNG")
    found = reading(layout("plain.csv", "jpg") | MEDIA["jpg"] | {"masks/a.png": mask}, src)
    assert found.column("loss_mask.png") == {"clips/a.jpg": mask, "clips/b.jpg": None}


def test_file_names_never_become_prompts(reading):
    files = MEDIA["jpg"] | {"train.txt": "\n".join(MEDIA["jpg"]), "names.json": json.dumps([*MEDIA["jpg"]])}
    assert reading(files, "train.txt").column("caption.txt") == dict.fromkeys(MEDIA["jpg"])
    for src, kind in [("train.txt", "prompts"), ("", "prompts"), ("names.json", None)]:
        with pytest.raises(WdsgenError, match="lists file names"):
            reading(files, src, kind=kind)


@pytest.mark.parametrize("shards", [1, 2])
@pytest.mark.parametrize("src", ["", "*.parquet"])
def test_img2datasets_folders_are_samples_and_no_classes(reading, src, shards):
    files = {}
    for shard in ("00000", "00001")[:shards]:
        row = {"caption": shard, "url": "https://example.com/a.jpg", "key": f"{shard}0", "status": "success"}
        files |= {f"{shard}.parquet": table("parquet", [row]), f"{shard}_stats.json": "{}"}
        files |= {f"{shard}/0.jpg": picture(), f"{shard}/0.txt": shard, f"{shard}/0.json": "{}"}
    found = reading(files, src)
    assert found.column("caption.txt") == {f"0000{n}/0.jpg": f"0000{n}" for n in range(shards)}
    assert (found.classes, found.warnings) == (None, "")


SIDECARS = {
    "empty": {"a.JPG": picture(), "a.txt": "", "a.caption": "ant"},
    "blank": {"a.JPG": picture(), "a.txt": "ant", "a.JPG.txt": "\ufeff \r\n"},
    "whole name": {"a.JPG": picture(), "a.txt": "\n", "a.JPG.txt": "ant"},
    "letter case": {"IMG.JPG": picture(), "img.TXT": "ant"},
}


@pytest.mark.parametrize("form", ["folder", "pattern", "zip", "tar", "shard"])
@pytest.mark.parametrize("name", SIDECARS)
def test_a_caption_on_disk_is_never_stored_empty(tmp_path, name, form):
    src = write(tmp_path / "src", SIDECARS[name] | {"c.JPG": picture(1), "c.txt": "cat"})
    if form == "pattern":
        src /= "*.JPG"
    elif form == "shard":
        with tarfile.open(tmp_path / "shard.tar", "w") as shard:
            for path in sorted(src.iterdir()):
                shard.add(path, path.name)
        src = tmp_path / "shard.tar"
    elif form != "folder":
        src = shutil.make_archive(str(tmp_path / "packed"), form, src)
    samples = read(src).samples.values()
    assert sorted(sample.get("caption.txt") or sample["txt"] for sample in samples) == ["ant", "cat"]


def test_messages_about_videos_do_not_speak_of_images(reading, tmp_path):
    found = reading(MEDIA["mp4"] | {"notes.txt": "hello"})
    assert found.counts["videos without a caption"] == 2 and "a.mp4" in found.warnings
    assert not any(word in f"{found.notes} {found.counts}" for word in ("image", "jpg"))
    with pytest.raises(WdsgenError, match="the video claims"):
        wdsgen.convert(tmp_path / "src", tmp_path / "set", max_pixels=10, workers=1)


def test_a_byte_order_mark_settles_a_row_that_is_also_valid_in_the_named_encoding(reading):
    files = {"a.jpg": picture(), "metadata.csv": "file_name,text\na.jpg,猫\n".encode("utf-8-sig")}
    assert reading(files, encoding="shift_jis").column("caption.txt") == {"a.jpg": "猫"}
