"""Tars of a set that are named without their folder are still read through its index."""

import io
import shutil
import tarfile
from pathlib import Path

import pytest

import wdsgen
from tests.pictures import encoded, scene
from tests.videos import numbered_video, numbers_in
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode, read_shards

each = pytest.mark.parametrize


def write_tar(number):
    with tarfile.open(f"tars/part/{number}.tar", "w") as tar:
        for i in range(2):
            for suffix, data in (("png", encoded(scene(16, 16, i), "PNG")), ("txt", b"old")):
                member = tarfile.TarInfo(f"{number}{i}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


@pytest.fixture(autouse=True)
def _indexed_and_changed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tars/part").mkdir(parents=True)
    for number in range(3):
        write_tar(number)
    wdsgen.index("tars", workers=1)
    wdsgen.add("tars", lambda batch: {"caption": [f"new {key}" for key in batch["__key__"]]})
    wdsgen.remove("tars", keys=["01", "20", "21"])


def captions(url):
    return sorted(one["caption"] for one in Dataset(url))


@each(
    ("src", "keys"),
    [
        ("tars/part/{0..2}.tar", "00 10 11"),
        ("tars/*/*.tar", "00 10 11"),
        ("tars/part", "00 10 11"),
        ("tars/part/0.tar", "00"),
        (["tars/part/1.tar", "tars/part/2.tar"], "10 11"),
    ],
)
def test_removed_samples_stay_out_and_added_values_come_along(src, keys):
    expected = [f"new {key}" for key in keys.split()]
    wdsgen.convert(src, "set", workers=1)
    wdsgen.encode(src, "latents", vae=lambda images: images[:, :, ::8, ::8], size=16)
    assert captions("set") == captions("latents") == expected
    if src != "tars/part":
        assert [one["caption"] for one in decode()(read_shards()(src))] == expected


def test_the_index_is_found_on_other_storage_and_through_a_link(tmp_path):
    remote = f"memory://{tmp_path.name}"
    wdsgen.convert("tars", remote, workers=1)
    wdsgen.remove(remote, keys=["10"])
    wdsgen.convert(f"{remote}/train/*.tar", "set", workers=1)
    assert captions("set") == ["new 00", "new 11"]
    Path("link.tar").symlink_to("tars/part/0.tar")
    assert [one["__key__"] for one in read_shards()("link.tar")] == ["00"]


def test_the_urls_of_a_named_version_give_that_version():
    assert len(list(read_shards()(Dataset("tars", version=1).urls))) == 6


def test_tars_that_the_index_lacks_or_has_emptied_are_refused():
    write_tar(3)
    with pytest.raises(WdsgenError, match=r"3\.tar is not in the index"):
        wdsgen.convert("tars/part/*.tar", "set", workers=1)
    with pytest.raises(WdsgenError, match="has been removed"):
        wdsgen.convert("tars/part/2.tar", "set", workers=1)
    assert wdsgen.convert("tars/part/3.tar", "set", workers=1).samples == {"train": 2}


def test_an_update_follows_an_index_that_was_made_later():
    shutil.rmtree("tars/.wdsgen")
    wdsgen.convert("tars/part/*.tar", "set", workers=1)
    wdsgen.index("tars", workers=1)
    assert wdsgen.update("set").changes["unchanged"] == 6
    wdsgen.remove("tars", keys=["01"])
    wdsgen.update("set")
    assert len(Dataset("set")) == 5


def test_a_shard_with_spans_brings_its_videos():
    Path("src").mkdir()
    Path("src/film.mp4").write_bytes(numbered_video(48))
    Path("src/metadata.csv").write_text("video,caption,start,end\nfilm.mp4,a,0,1\nfilm.mp4,b,2,3\n")
    wdsgen.convert("src", "spans", workers=1)
    wdsgen.convert("spans/train/000000.tar", "set", workers=1)
    shutil.rmtree("spans")
    [batch] = Loader("set", bucket_batch(2), decode(frames=2))
    assert sorted(list(numbers_in(clip)) for clip in batch["video"]) == [[0, 1], [32, 33]]
