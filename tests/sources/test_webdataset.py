import json
import tarfile

import numpy as np
import pytest

import wdsgen
from tests.sources.binary_layouts import (
    array_of,
    captioned,
    image_bytes,
    in_memory,
    npy_bytes,
    pixels,
    pixels_of,
    skipped,
    stored,
    write_parquet,
    write_tar,
)
from wdsgen import WdsgenError
from wdsgen.sources.webdataset import samples as tar_samples


def convert(tmp_path, src=None, **options):
    return wdsgen.convert(src or tmp_path / "src", tmp_path / "set", workers=1, overwrite=True, **options)


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp"])
@pytest.mark.parametrize("remote", [False, True])
def test_an_img2dataset_folder_keeps_its_images_byte_for_byte(tmp_path, suffix, remote):
    src = tmp_path / "src"
    write_tar(src / "00000.tar", captioned(range(3), suffix))
    write_tar(src / "00001.tgz", captioned(range(3, 5), suffix), "w:gz")
    write_parquet(src / "00000.parquet", caption=["picture 0"])
    (src / "00000_stats.json").write_text("{}")
    report = convert(tmp_path, in_memory(src) if remote else src)
    assert (report.kind, report.counts) == ("webdataset", {"other files ignored": 2})
    originals, samples = dict(captioned(range(5), suffix)), stored(tmp_path / "set")
    assert list(samples)[2:4] == ["00000.tar, 000000002", "00001.tgz, 000000003"]
    assert [(s[suffix], s["caption.txt"], json.loads(s["json"])["key"]) for s in samples.values()] == [
        (originals[f"{number:09d}.{suffix}"], b"picture %d" % number, number) for number in range(5)
    ]


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_folders_and_keys_that_repeat_between_tars(tmp_path, format):
    folder = "./v1.0/" + "très long " * 15
    for number in range(2):
        members = [(folder, None), (f"{folder}/._a.npy", b"\0\5"), (f"{folder}/a.NPY", npy_bytes([number]))]
        write_tar(tmp_path / f"src/{number}.tar", members, format=format)
    assert convert(tmp_path).counts == {"hidden files ignored": 2}
    assert {origin: array_of(s["npy"]).tolist() for origin, s in stored(tmp_path / "set").items()} == {
        f"{number}.tar, {folder}/a": [number] for number in range(2)
    }


def test_captions_and_masks_that_the_first_sample_lacks_are_kept(tmp_path):
    members = [
        ("a.png", image_bytes(0)),
        *[("b.png", image_bytes(1)), ("b.txt", "NA")],
        *[("c.jpeg", image_bytes(2, "JPEG")), ("c.loss_mask.png", image_bytes(3))],
    ]
    write_tar(tmp_path / "src/0.tar", members)
    assert convert(tmp_path).counts == {"images encoded": 1, "missing captions": 2, "missing loss masks": 2}
    samples = list(stored(tmp_path / "set").values())
    assert [sample["caption.txt"] for sample in samples] == [b"", b"NA", b""]
    assert [pixels_of(sample["loss_mask.png"]).min() == 255 for sample in samples] == [True, True, False]
    np.testing.assert_array_equal(pixels_of(samples[0]["png"]), pixels(0))


def test_captions_are_read_however_they_were_saved(tmp_path):
    text = "it\u2019s\r\nhere"
    write_tar(
        tmp_path / "src/0.tar",
        [(f"{name}.txt", text.encode(name)) for name in ("utf-8-sig", "utf-16", "cp1252")],
    )
    with pytest.raises(WdsgenError, match=r"^0\.tar, cp1252: .*--encoding"):
        convert(tmp_path)
    convert(tmp_path, encoding="cp1252")
    assert [s["caption.txt"].decode() for s in stored(tmp_path / "set").values()] == ["it\u2019s\nhere"] * 3


def test_photographs_beside_their_archive_are_a_folder(tmp_path):
    write_tar(tmp_path / "src/photos.tar", captioned([0]))
    (tmp_path / "src/0.png").write_bytes(image_bytes(0))
    (tmp_path / "src/0.txt").write_text("picture 0")
    assert convert(tmp_path).kind == "folder"


def test_a_stray_file_at_the_start_is_the_fault_and_not_the_samples_after_it(tmp_path):
    write_tar(tmp_path / "src/0.tar", [("README.md", "read me"), *captioned(range(3))])
    with pytest.raises(WdsgenError, match=r"^0\.tar, README: it has md where other samples have png, json"):
        convert(tmp_path)
    assert convert(tmp_path, on_error="skip").samples == {"train": 3}


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize(
    "order", [(0, 3, 6, 1, 4, 7, 2, 5, 8), (0, 1, 3, 4, 6, 7, 2, 5, 8), (2, 3, 4, 5, 0, 1)]
)
def test_members_that_are_not_adjacent_are_never_taken_for_samples(tmp_path, monkeypatch, on_error, order):
    monkeypatch.setattr(tar_samples, "_PEEKED_RECORDS", 2)
    members = list(captioned(range(3)))
    write_tar(tmp_path / "src/0.tar", [members[i] for i in order])
    with pytest.raises(WdsgenError, match=r"0\.tar: .*'000000000' are not adjacent.*--sort=name"):
        convert(tmp_path, on_error=on_error)


def test_a_cut_tar_is_named_and_its_whole_samples_can_be_saved(tmp_path):
    path = write_tar(tmp_path / "src/0.tar", captioned(range(4)))
    with tarfile.open(path) as tar:
        path.write_bytes(path.read_bytes()[: tar.getmember("000000002.txt").offset])
    (tmp_path / "src/1.tar").write_bytes(b"")
    with pytest.raises(
        WdsgenError, match=r"^0\.tar, from row 2: it is cut at byte [\d,]+, before its end mark\. F"
    ):
        convert(tmp_path)
    assert convert(tmp_path, on_error="skip").samples == {"train": 2}
    assert list(skipped(tmp_path / "set")) == ["0.tar, from row 2", "1.tar"]


def test_splits_are_told_by_the_names_and_may_have_fields_of_their_own(tmp_path):
    write_tar(tmp_path / "src/in1k-train-0000.tar", [("a.png", image_bytes(0)), ("a.cls", "7")])
    write_tar(tmp_path / "src/in1k-test-0000.tar", [("a.png", image_bytes(1))])
    assert convert(tmp_path).samples == {"train": 1, "test": 1}
    assert convert(tmp_path, tmp_path / "src/in1k-test-0000.tar").samples == {"train": 1}


def test_real_tars(tmp_path, shared_data):
    import webdataset as wds

    convert(tmp_path, shared_data / "tars/sample.tgz")
    with open(shared_data / "tars/sample.tgz", "rb") as file:
        files = ({**item, "__url__": ""} for item in wds.tariterators.tar_file_iterator(file))
        expected = list(wds.tariterators.group_by_keys(files))
    samples = list(stored(tmp_path / "set").values())
    assert len(samples) == 90
    assert [(s["png"], s["cls"]) for s in samples] == [(s["png"], s["cls"]) for s in expected]

    convert(tmp_path, shared_data / "tars/compressed.tar")
    assert [sample["caption.txt"] for sample in stored(tmp_path / "set").values()] == [
        b"hello\n",
        b"world\n",
        b"gzip\n",
    ]
