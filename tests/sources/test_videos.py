"""Videos in folders, archives, tables and other tools' tars, and FastVideo's latents."""

import io
import json
import shutil
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import wdsgen
from tests.sources.text_layouts import images, jsonl, picture, read, skipped, stored, write
from tests.videos import numbered_video
from wdsgen import WdsgenError
from wdsgen.codecs.video import container
from wdsgen.read.columns import Columns
from wdsgen.read.dataset import table_of

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

FRAMES = {"a.mp4": 3, "b.webm": 4, "c.MOV": 5, "d.mkv": 6}
VIDEOS = {name: numbered_video(frames, suffix=name[2:].lower()) for name, frames in FRAMES.items()}
MIXED = VIDEOS | images("e.jpg")
CAPTIONS = {f"{name[0]}.txt": name[0] for name in MIXED}
MP4 = VIDEOS["a.mp4"]


def files_by_caption(dest):
    """Each sample's picture or video, with the suffix that it is stored under."""
    return {
        one["caption.txt"].decode(): (suffix, one[suffix])
        for one in stored(dest).values()
        for suffix in one.keys() & {"jpg", "mp4", "webm", "mov", "mkv"}
    }


def frames_by_caption(dest):
    index = Columns(table_of(wdsgen.Dataset(dest)))
    return {text: frames for text, frames in zip(index.caption, index.frames, strict=True) if frames > 1}


def pack(path, files):
    with tarfile.open(path, "w") as tar:
        for name, content in sorted(files.items()):
            data, info = content.encode() if isinstance(content, str) else content, tarfile.TarInfo(name)
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    return path


@pytest.mark.parametrize("form", ["folder", "zip", "shard"])
def test_videos_and_pictures_are_stored_as_they_are_with_their_captions(tmp_path, form):
    src = write(tmp_path / "src", MIXED | CAPTIONS)
    src = {"zip": shutil.make_archive(src, "zip", src), "shard": pack(tmp_path / "0.tar", MIXED | CAPTIONS)}
    report = wdsgen.convert(src.get(form, tmp_path / "src"), tmp_path / "set", workers=1)
    assert report.kind == ("webdataset" if form == "shard" else "folder")
    assert files_by_caption(tmp_path / "set") == {
        name[0]: (name[2:].lower(), data) for name, data in MIXED.items()
    }
    assert frames_by_caption(tmp_path / "set") == {name[0]: frames for name, frames in FRAMES.items()}


def test_a_foreign_tar_of_videos_and_pictures_is_indexed_and_a_cut_video_is_named(tmp_path):
    files = MIXED | CAPTIONS | {"f.mp4": MP4[: len(MP4) // 2], "f.txt": "f", "g.txt": "g"}
    pack(write(tmp_path / "tars", {"README.md": ""}) / "0.tar", files)
    assert wdsgen.index(tmp_path / "tars", workers=1, on_error="skip").samples == {"train": 5}
    assert frames_by_caption(tmp_path / "tars") == {name[0]: frames for name, frames in FRAMES.items()}
    assert (
        list(skipped(tmp_path / "tars")) == ["0.tar, f", "0.tar, g"]
        and not wdsgen.verify(tmp_path / "tars").problems
    )


def test_an_update_adds_videos_to_pictures_and_goes_on_with_the_mixed_set(convert):
    convert(images("e.jpg") | {"e.txt": "e"})
    for name in VIDEOS:
        report, dest = convert({name: VIDEOS[name], f"{name[0]}.txt": name[0]}, update=True)
    assert report.changes["added"] == 1 and frames_by_caption(dest) == {
        name[0]: n for name, n in FRAMES.items()
    }


def test_a_sets_own_tars_convert_as_foreign_ones(convert, tmp_path):
    dest = convert(MIXED | CAPTIONS)[1]
    shutil.copytree(dest / "train", tmp_path / "tars")
    wdsgen.convert(tmp_path / "tars", tmp_path / "again", workers=1)
    assert files_by_caption(tmp_path / "again") == files_by_caption(dest)


def test_videos_in_a_tar_may_be_named_as_in_a_folder(tmp_path):
    files = {"take 1.2.mp4": MP4, "take 1.2.txt": "x", "take 1.3.mp4": MP4, "take 1.3.txt": "y"}
    found = read(pack(tmp_path / "0.tar", files | {"z.mp4": MP4, "z.mp4.txt": "z"}))
    assert [(one["mp4"], one["txt"]) for one in found.samples.values()] == [(MP4, text) for text in "xyz"]


@pytest.mark.parametrize(
    "captions",
    [
        {"videos/a.mp4.txt": "one", "videos/b.caption": "two"},
        {"captions/a.txt": "one", "captions/b.txt": "two"},
        {"metadata.csv": "file_name,text\nvideos/a.mp4,one\nvideos/b.webm,two"},
        {"metadata.csv": "video,prompt\na.mp4,one\nb.webm,two"},
        {
            "videos2caption.json": json.dumps(
                [{"path": "a.mp4", "cap": ["one"]}, {"path": "b.webm", "cap": "two"}]
            )
        },
        {"metas/a.txt": "one", "metas/b.txt": "two"},
        {"captions.json": json.dumps({"videos/a.mp4": ["one"], "videos/b.webm": ["two"]})},
        {
            "data.jsonl": jsonl(
                {"video_path": f"/x/videos/{name}", "caption": text}
                for name, text in [("a.mp4", "one"), ("b.webm", "two")]
            )
        },
    ],
    ids=lambda files: next(iter(files)),
)
def test_a_video_gets_its_caption_as_a_picture_does(reading, captions):
    found = reading({"videos/a.mp4": MP4, "videos/b.webm": VIDEOS["b.webm"]} | captions)
    assert found.column("caption.txt") == {"videos/a.mp4": "one", "videos/b.webm": "two"}
    assert (found.classes, found.warnings) == (None, "")


@pytest.mark.parametrize("side", ["control/a.mp4", "masks/a.mp4", "videos/a_depth.mp4"])
def test_a_control_video_is_named_and_is_no_sample(reading, side):
    found = reading({"videos/a.mp4": MP4, "videos/a.txt": "one", side: MP4})
    assert found.column("caption.txt") == {"videos/a.mp4": "one"}
    assert side in found.warnings and ("--images" in found.warnings) == side.endswith("/a.mp4")


def test_fastvideos_table_as_src_finds_its_videos_folder(reading):
    table = json.dumps([{"path": "a.mp4", "cap": ["one"]}])
    found = reading({"videos/a.mp4": MP4, "videos2caption.json": table}, "videos2caption.json")
    assert [(one["mp4"], one["caption.txt"]) for one in found.samples.values()] == [(MP4, "one")]


def test_a_table_may_have_a_column_for_pictures_and_one_for_videos(reading):
    rows = [{"image_path": "e.jpg", "caption": "e"}, {"video_path": "a.mp4", "caption": "a"}]
    found = reading({"a.mp4": MP4, "e.jpg": picture(), "data.jsonl": jsonl(rows)}, "data.jsonl")
    assert found.column("mp4") == {"e.jpg": None, "a.mp4": MP4}


def test_folders_of_videos_are_classes_unless_they_only_sort_the_files_by_kind(reading):
    assert reading({"a/run/1.mp4": MP4, "a/sit/1.mp4": MP4}, "a").classes == ["run", "sit"]
    found = reading({"b/videos/1.mp4": MP4, "b/images/2.jpg": picture()}, "b")
    assert (found.classes, len(found.samples)) == (None, 2)


@pytest.mark.parametrize("pictures", [images("a.jpg") | {"a.txt": "a"}, images("cat/1.jpg", "dog/1.jpg")])
def test_a_stray_video_does_not_make_a_set_of_pictures_a_mixed_one(reading, pictures):
    found = reading(pictures | {"demo/clip.mp4": MP4})
    assert not any(found.column("mp4").values()) and "demo" not in (found.classes or ())
    assert "demo/clip.mp4" in found.warnings and "--extensions jpg,mp4" in found.warnings
    assert reading({}, extensions="jpg,mp4").column("mp4")["demo/clip.mp4"] == MP4


def test_a_thumbnail_beside_its_video_draws_a_warning_that_says_how_to_leave_it_out(reading):
    assert "--extensions" in reading({"a.mp4": MP4, "a.jpg": picture(), "a.txt": "a"}).warnings
    assert reading({}, extensions="mp4").column("caption.txt") == {"a.mp4": "a"}


@pytest.mark.parametrize(
    "table", [{}, {"metadata.jsonl": jsonl({"file_name": name, "text": "t"} for name in MIXED)}]
)
def test_without_pyav_videos_are_left_out_with_a_warning_or_else_are_an_error(reading, monkeypatch, table):
    monkeypatch.setattr(container, "has_av", lambda: False)
    found = reading(MIXED | CAPTIONS | table)
    assert list(found.samples) == ["e.jpg"] and "wdsgen[video]" in found.warnings
    assert found.counts["videos ignored"] == 4
    with pytest.raises(WdsgenError, match=r"has videos, such as a.mp4.*wdsgen\[video\]"):
        reading({"alone/a.mp4": MP4}, "alone")


def test_a_video_may_have_a_further_image(convert):
    first = picture(size=(32, 24))
    dest = convert(
        {"videos/a.mp4": MP4, "videos/a.txt": "a", "start/a.jpg": first}, images={"start": "start"}
    )[1]
    assert stored(dest)["videos/a.mp4"]["start@aligned.jpg"] == first


def test_a_parquet_cell_may_hold_a_video(tmp_path):
    cells = [{"bytes": data, "path": None} for data in MIXED.values()]
    pq.write_table(pa.table({"video": cells, "text": list("abcde")}), tmp_path / "0.parquet")
    wdsgen.convert(tmp_path / "0.parquet", tmp_path / "set", workers=1)
    assert files_by_caption(tmp_path / "set") == {
        name[0]: (name[2:].lower(), data) for name, data in MIXED.items()
    }


def test_large_videos_are_loaded_one_at_a_time(tmp_path, monkeypatch):
    """A remote source is otherwise read on many threads, each some samples ahead."""
    src = shutil.make_archive(tmp_path / "src", "zip", write(tmp_path / "src", VIDEOS))
    monkeypatch.setattr("wdsgen.jobs.samples.BYTES_IN_FLIGHT", len(MP4))
    monkeypatch.setattr("wdsgen.jobs.samples.ordered_map", lambda *_, **__: pytest.fail("it read ahead"))
    assert wdsgen.convert(src, tmp_path / "set", workers=1).samples == {"train": 4}


def tensor(name, array, **changes):
    parts = {"bytes": array.tobytes(), "shape": list(array.shape), "dtype": str(array.dtype)} | changes
    return {f"{name}_{part}": value for part, value in parts.items()}


def fastvideo_row(number, latent_shape=(4, 2, 3, 5), **changes):
    values = np.random.default_rng(number)
    shapes = {"vae_latent": latent_shape, "text_embedding": (2 + number, 6), "clip_feature": (3, 7)}
    arrays = {name: values.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}
    row = {"id": f"clip{number}", "caption": f"c{number}", "fps": 16.0}
    row |= {"pil_image_bytes": b"", "pil_image_shape": [], "pil_image_dtype": ""}
    for name, array in arrays.items():
        row |= tensor(name, array, **(changes if name == "vae_latent" else {}))
    return row, arrays


def test_fastvideos_tensors_become_latents_text_and_further_fields(tmp_path):
    made = [fastvideo_row(0), fastvideo_row(1, (4, 3, 5)), fastvideo_row(2, dtype="bfloat16")]
    pq.write_table(pa.Table.from_pylist([row for row, _ in made]), tmp_path / "0.parquet")
    report = wdsgen.convert(tmp_path / "0.parquet", tmp_path / "set", workers=1)
    assert report.counts == {"values of vae_latent read as the float32 that they are, and not as bfloat16": 1}
    records = stored(tmp_path / "set")
    for number, (_, arrays) in enumerate(made):
        record = records[f"0.parquet, row {number}"]
        found = {
            name[:-4]: np.load(io.BytesIO(data)).tolist() for name, data in record.items() if ".npy" in name
        }
        assert found == {
            "latents": arrays["vae_latent"].reshape(4, -1, 3, 5).tolist(),
            "text": arrays["text_embedding"].tolist(),
            "clip_feature": arrays["clip_feature"].tolist(),
        }
        assert (record["caption.txt"].decode(), json.loads(record["json"])["fps"]) == (f"c{number}", 16)


def test_fastvideos_bfloat16_is_kept(tmp_path):
    latents = torch.randn(4, 2, 3, 5).bfloat16()
    row, _ = fastvideo_row(0, bytes=latents.view(torch.int16).numpy().tobytes(), dtype="torch.bfloat16")
    pq.write_table(pa.Table.from_pylist([row]), tmp_path / "0.parquet")
    wdsgen.convert(tmp_path / "0.parquet", tmp_path / "set", workers=1)
    assert torch.equal(wdsgen.Dataset(tmp_path / "set")[0]["latents"], latents)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"bytes": bytes(240)}, r"has 240 bytes, and float32 \[4, 2, 3, 5\] takes 480"),
        ({"bytes": b""}, "vae_latent_bytes is empty"),
        ({"shape": [-4, -2, 3, 5]}, "which is no shape"),
        ({"shape": [120]}, r"must have shape \[C, T, H, W\]"),
        ({"dtype": "object"}, "vae_latent_dtype is 'object'"),
    ],
)
def test_a_tensor_whose_bytes_do_not_fit_its_shape_is_unusable(tmp_path, changes, cause):
    rows = [fastvideo_row(0)[0], fastvideo_row(1, **changes)[0]]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "0.parquet")
    with pytest.raises(WdsgenError, match=f"0.parquet, row 1: .*{cause}"):
        wdsgen.convert(tmp_path / "0.parquet", tmp_path / "set", workers=1)
