"""The same files in a zip or a tar."""

import tarfile
import zipfile

import pytest

import wdsgen
from tests.sources.binary_layouts import write_tar
from tests.sources.text_layouts import captions, grey, images, picture, read, write
from wdsgen import WdsgenError
from wdsgen.inputs import archives

LAYOUTS = {
    "classes": images("cat/1.jpg", "dog/1.jpg", "dog/1.b.jpg"),
    "splits": images("train/1.jpg", "val/1.jpg") | {"train/1.txt": b"t", "val/1.txt": b"v"},
    "table": images("a.jpg", "b.jpg") | {"metadata.csv": b"file_name,text\na.jpg,a\nb.jpg,b"},
    "masks": images("a.jpg")
    | {"a-masklabel.png": grey(3), "a.txt": b"a", "_controls/a.depth.jpg": picture()},
    "parallel": images("images/a.jpg") | {"captions/a.txt": b"a"},
    "kohya": images("img/a.jpg")
    | {"set.toml": b"[[datasets]]\n[[datasets.subsets]]\nimage_dir='img'\nnum_repeats=3"},
}


def packed(path, files):
    if path.suffix != ".zip":
        return write_tar(path, list(files.items()), "w:gz" if path.suffix == ".tgz" else "w")
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz"])
def test_an_archive_gives_the_samples_of_its_folder(tmp_path, layout, suffix):
    folder = read(write(tmp_path / "src", LAYOUTS[layout]))
    archive = read(packed(tmp_path / f"all [1].{suffix}", LAYOUTS[layout]))
    assert folder.samples and archive[:3] == folder[:3] and archive.counts == folder.counts


def test_a_folder_packed_in_any_order_and_with_links_is_converted(tmp_path):
    src = write(tmp_path / "photos", images("a.jpg", "b.jpg") | {"a.txt": "a", "b.txt": "b"})
    (src / "c.jpg").hardlink_to(src / "a.jpg")
    (src / "c.txt").symlink_to("b.txt")
    with tarfile.open(tmp_path / "photos.tar", "w") as tar:
        for name in ("", "a.jpg", "b.txt", "c.jpg", "b.jpg", "a.txt", "c.txt"):
            tar.add(src / name, f"./photos/{name}", recursive=False)
    wdsgen.convert(tmp_path / "photos.tar", tmp_path / "set", workers=1)
    assert captions(tmp_path / "set") == {"photos/a.jpg": "a", "photos/b.jpg": "b", "photos/c.jpg": "b"}


@pytest.mark.parametrize("suffix", ["zip", "tar", "tgz"])
@pytest.mark.parametrize("kind", [None, "folder"])
def test_a_cut_archive_is_never_taken_for_a_whole_one(tmp_path, suffix, kind):
    path = packed(tmp_path / f"all.{suffix}", LAYOUTS["classes"])
    end = path.stat().st_size * 2 // 3
    if suffix == "tar":
        with tarfile.open(path) as tar:
            end = tar.getmembers()[2].offset
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(WdsgenError, match=rf"all\.{suffix}.*(cut|cannot be read)"):
        wdsgen.convert(path, tmp_path / "set", workers=1, kind=kind)


def test_a_huge_compressed_folder_and_several_zips_are_to_be_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_LARGEST_UNPACKED", 1000)
    with pytest.raises(WdsgenError, match=r"all\.tgz is a compressed folder .*Unpack it"):
        read(packed(tmp_path / "all.tgz", LAYOUTS["classes"]))
    assert read(packed(tmp_path / "0.tgz", {"x/a.jpg": picture(), "x/a.txt": b"a"})).kind == "webdataset"
    with pytest.raises(WdsgenError, match=r"0\.zip, 1\.zip\. Unpack"):
        read(write(tmp_path / "zips", {"0.zip": "", "1.zip": ""}))


@pytest.mark.parametrize(
    ("image", "caption"),
    [
        ("{}.jpg", "{}.jpg.txt"),
        ("{}.jpg", "{}.caption"),
        ("{}.src.jpg", "{}.src.txt"),
        ("{}.bmp", "{}.txt"),
        ("shot 10.{}.30.jpg", "shot 10.{}.30.txt"),
        ("img{0}_jpg.rf.f{0}.jpg", "img{0}_jpg.rf.f{0}.jpg.txt"),
    ],
)
def test_shards_may_name_their_files_as_a_folder_does(tmp_path, image, caption):
    for tar in range(2):
        numbers = range(3 * tar, 3 * tar + 3)
        pairs = [((image.format(n), picture(n)), (caption.format(n), f"{n}")) for n in numbers]
        write_tar(tmp_path / f"src/{tar}.tar", [member for pair in pairs for member in pair])
    found = read(tmp_path / "src").samples.values()
    assert [(one["jpg"], one["txt"]) for one in found] == [(picture(n), f"{n}") for n in range(6)]


def test_a_dotted_name_among_plain_ones_is_a_sample_of_its_own(tmp_path):
    names = ["a.1.jpg", "a.1.txt", "a.jpg", "a.txt", "b.jpg", "b.txt"]
    found = read(write_tar(tmp_path / "0.tar", [(name, name) for name in names]))
    assert found.column("txt") == {"0.tar, a.1": "a.1.txt", "0.tar, a": "a.txt", "0.tar, b": "b.txt"}


@pytest.mark.parametrize(
    "fields", [("source.jpg", "target.jpg"), ("0.jpg", "1.jpg", "txt"), ("jpg", "mask.png")]
)
def test_fields_that_every_sample_has_stay_fields(tmp_path, fields):
    found = read(
        write_tar(tmp_path / "0.tar", [(f"{key}.{field}", "x") for key in "abc" for field in fields])
    )
    assert list(found.samples) == ["0.tar, a", "0.tar, b", "0.tar, c"]
    assert all(one.keys() >= set(fields) for one in found.samples.values())


def test_index_refuses_names_that_it_would_misread_in_place(tmp_path):
    write_tar(tmp_path / "0.tar", [(f"shot 10.{n}.jpg", picture()) for n in (1, 2)])
    with pytest.raises(WdsgenError, match=r"first dot.*wdsgen convert"):
        wdsgen.index(tmp_path, workers=1)


def test_shards_without_captions_or_with_a_trainers_masks_say_so(tmp_path):
    write_tar(tmp_path / "src/0.tar", list(images("cat/1.jpg", "dog/1.jpg").items()))
    assert "No caption was found" in read(tmp_path / "src").warnings
    write_tar(tmp_path / "src/1.tar", [("a-masklabel.png", grey(0))])
    with pytest.raises(WdsgenError, match="a trainer's masks"):
        read(tmp_path / "src")


def test_held_out_samples_inside_shards_are_counted(tmp_path):
    write_tar(tmp_path / "src/0.tar", [("train/a.txt", "a"), ("val/a.txt", "b")])
    report = wdsgen.convert(tmp_path / "src", tmp_path / "set", workers=1)
    assert report.counts == {"samples from a tar's val or test folder stored as train": 1}
