import io
import json
import tarfile

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import wdsgen
from tests.sources.binary_layouts import (
    captioned,
    image_bytes,
    in_memory,
    npy_bytes,
    pixels,
    skipped,
    write_parquet,
    write_tar,
)
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that is smaller")


@pytest.fixture
def tars(tmp_path):
    for number in range(3):
        write_tar(tmp_path / f"tars/{number:05d}.tar", captioned(range(4 * number, 4 * number + 4)))
    return tmp_path / "tars"


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def loaded(url, split="train", **options):
    """Every sample that an epoch gives, as a row of its batch."""
    loader = wdsgen.Loader(url, wdsgen.bucket_batch(4), wdsgen.decode(), split=split, threads=0, **options)
    return [
        {key: value[row] for key, value in batch.items() if not isinstance(value, int)}
        for batch in loader
        for row in batch["valid"].nonzero()[:, 0].tolist()
    ]


def assert_pictures(samples, numbers):
    assert sorted(sample["meta"]["key"] for sample in samples) == list(numbers)
    for sample in samples:
        assert sample["caption"] == f"picture {sample['meta']['key']}"
        np.testing.assert_array_equal(sample["image"].permute(1, 2, 0), pixels(sample["meta"]["key"]))


def test_an_img2dataset_folder_loads_in_place_and_is_left_as_it_was(tars):
    write_parquet(tars / "00000.parquet", caption=["picture 0"])
    before, notes = files_in(tars), []
    report = wdsgen.index(tars, progress=lambda *note: notes.append(note))
    assert (report.samples, report.shards, report.counts) == ({"train": 12}, 3, {"other files ignored": 1})
    assert notes[-1] == (report.size, report.size)
    assert {name: data for name, data in files_in(tars).items() if not name.startswith(".wdsgen/")} == before
    assert_pictures(loaded(tars), range(12))
    assert [sample["meta"]["key"] for sample in loaded(tars, shuffle=False)] == list(range(12))
    assert wdsgen.Dataset(tars).origin(5) == "00001.tar, 000000005"
    assert wdsgen.verify(tars).problems == []


@pytest.mark.parametrize("format", [tarfile.PAX_FORMAT, tarfile.GNU_FORMAT])
def test_long_names_folders_and_litter_between_the_members(tmp_path, format):
    folder = "./v1.0/" + "très long " * 15
    members = [(folder, None), *captioned(range(3), prefix=f"{folder}/")]
    members.insert(2, (f"{folder}/._000000000.json", b"\0\5"))
    write_tar(tmp_path / "0.tar", members, format=format)
    assert wdsgen.index(tmp_path).counts == {"hidden files ignored": 1}
    assert_pictures(loaded(tmp_path), range(3))
    assert wdsgen.Dataset(tmp_path)[2]["__key__"] == f"{folder}/000000002"
    assert wdsgen.verify(tmp_path).problems == []


def test_latents_from_the_stock_writer_fall_into_buckets(tmp_path):
    arrays = [np.full((4, 2 + number % 2, 2), number, np.float16) for number in range(10)]
    with wds.TarWriter(str(tmp_path / "0.tar")) as writer:
        for number, array in enumerate(arrays):
            text = torch.full((1 + number % 3, 8), float(number))
            writer.write({"__key__": f"{number}", "latents.npy": array, "text.pth": text, "cls": number})
    wdsgen.index(tmp_path)
    assert wdsgen.Dataset(tmp_path).fields["latents"].shape == (4, None, 2)
    samples = loaded(tmp_path)
    assert sorted(int(sample["cls"]) for sample in samples) == list(range(10))
    for sample in samples:
        np.testing.assert_array_equal(sample["latents"], arrays[sample["cls"]], strict=True)
        assert sample["text"].sum() == sample["cls"] * 8 * (1 + sample["cls"] % 3)


def test_mixed_formats_missing_captions_and_turned_photographs(tmp_path):
    exif, turned = Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(pixels(1))).save(turned, "WEBP", lossless=True, exif=exif)
    write_tar(
        tmp_path / "0.tar", [("a.png", image_bytes(0)), ("b.txt", "turned"), ("b.webp", turned.getvalue())]
    )
    assert wdsgen.index(tmp_path).counts == {"missing captions": 1}
    samples = loaded(tmp_path, shuffle=False)
    assert [sample["caption"] for sample in samples] == ["", "turned"]
    np.testing.assert_array_equal([s["image"].permute(1, 2, 0) for s in samples], [pixels(0), pixels(1)])


@pytest.mark.parametrize("remote", [False, True])
def test_the_index_can_lie_elsewhere(tars, tmp_path, remote):
    before = files_in(tars)
    report = wdsgen.index(
        f"{in_memory(tars) if remote else tars}/{{00001..00002}}.tar", index_url=tmp_path / "own"
    )
    assert (files_in(tars), report.dest) == (before, str(tmp_path / "own"))
    assert_pictures(loaded(tmp_path / "own"), range(4, 12))
    assert wdsgen.verify(tmp_path / "own").problems == []


def test_split_folders_are_splits_and_a_later_call_adds_another(tmp_path):
    for number, name in enumerate(["train/0.tar", "train/1.tar", "validation/0.tar"]):
        write_tar(tmp_path / name, captioned([number]))
    assert wdsgen.index(tmp_path).samples == {"train": 2, "val": 1}
    write_tar(tmp_path / "later/0.tar", captioned([3]))
    assert wdsgen.index(tmp_path / "later/*.tar", index_url=tmp_path, split="hard").samples == {"hard": 1}
    for split, numbers in {"train": [0, 1], "val": [2], "hard": [3]}.items():
        assert_pictures(loaded(tmp_path, split), numbers)


def test_only_overwrite_replaces_an_index_and_it_never_removes_a_tar(tmp_path):
    for number in range(2):  # named as wdsgen names its own
        write_tar(tmp_path / f"train/{number:06d}.tar", captioned([number]))
    wdsgen.index(tmp_path)
    assert wdsgen.index(tmp_path, progress=pytest.fail).samples == {"train": 2}
    write_tar(tmp_path / "train/000000.tar", captioned(range(5)))
    with pytest.raises(WdsgenError, match="--overwrite"):
        wdsgen.index(tmp_path)
    wdsgen.index(tmp_path / "train/000001.tar", index_url=tmp_path, overwrite=True)
    assert_pictures(loaded(tmp_path), [1])
    assert len(list(tmp_path.glob("train/*.tar"))) == 2


@pytest.mark.parametrize("on_error", ["stop", "skip"])
@pytest.mark.parametrize("is_later", [False, True], ids=["at once", "in a later call"])
def test_a_key_that_two_tars_have_is_refused(tmp_path, on_error, is_later):
    write_tar(tmp_path / "0.tar", captioned([0, 1]))
    if is_later:
        wdsgen.index(tmp_path)
    write_tar(tmp_path / "1.tar", captioned([1, 2]))
    with pytest.raises(WdsgenError, match=r"key '000000001'.*wdsgen convert"):
        wdsgen.index(tmp_path, on_error=on_error)
    if is_later:
        assert len(wdsgen.Dataset(tmp_path)) == 2


def numbers_in(url, **options):
    return sorted(int(sample["__key__"]) for sample in wdsgen.Dataset(url, **options))


def remove_numbers(url, *numbers):
    wdsgen.remove(url, keys=[f"{number:09d}" for number in numbers])


def add_score_and_note(url):
    def values(batch):
        return {"rank": list(map(int, batch["__key__"])), "note": batch["__key__"]}

    wdsgen.add(url, values, fields=["caption"])


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_new_tar_joins_the_index_and_removals_and_added_values_stay(tars, overwrite):
    wdsgen.index(tars)
    remove_numbers(tars, 1, 5)
    add_score_and_note(tars)
    write_tar(tars / "00001a.tar", captioned([12, 13]))
    assert wdsgen.index(tars, overwrite=overwrite).samples == {"train": 12}
    assert numbers_in(tars) == [0, 2, 3, 4, *range(6, 14)]
    assert numbers_in(tars, where=lambda s: s["rank"] > 9) == [10, 11]
    assert wdsgen.Dataset(tars)["000000007"]["note"] == "000000007"
    assert wdsgen.index(tars, progress=pytest.fail).samples == {"train": 12}
    assert not wdsgen.verify(tars).problems


def test_removed_samples_stay_out_when_their_tar_changes_or_is_away_for_a_while(tars, tmp_path):
    wdsgen.index(tars)
    remove_numbers(tars, 1, 5)
    write_tar(tars / "00000.tar", captioned([20, 1, 0]))
    (tars / "00001.tar").rename(tmp_path / "away")
    wdsgen.index(tars, overwrite=True)
    assert numbers_in(tars) == [0, 8, 9, 10, 11, 20]
    (tmp_path / "away").rename(tars / "00001.tar")
    assert wdsgen.index(tars).counts["removed samples kept out"] == 1
    assert numbers_in(tars) == [0, 4, 6, 7, 8, 9, 10, 11, 20]
    remove_numbers(tars, 4, 6, 7)
    for overwrite in (False, True, True):
        (tars / "00002.tar").touch()
        wdsgen.index(tars, overwrite=overwrite)
        assert numbers_in(tars) == [0, 8, 9, 10, 11, 20]


def test_removals_that_only_the_deletion_list_records_stay_out(tars, monkeypatch):
    wdsgen.index(tars)
    monkeypatch.setattr("wdsgen.editing.opened.OpenedSet.list_removed", lambda *arguments: None)
    remove_numbers(tars, *range(10))
    wdsgen.index(tars, overwrite=True)
    assert numbers_in(tars) == [10, 11]


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_changed_tar_of_the_same_size_does_not_cost_the_added_values(tars, overwrite):
    wdsgen.index(tars)
    add_score_and_note(tars)
    tar = tars / "00001.tar"
    original = tar.read_bytes()
    write_tar(tar, captioned([7, 6, 5, 4]))
    assert tar.stat().st_size == len(original)
    with pytest.raises(WdsgenError, match=r"00001\.tar, which has changed.*would lose"):
        wdsgen.index(tars, overwrite=overwrite)
    tar.write_bytes(original)
    wdsgen.index(tars, overwrite=overwrite)
    assert numbers_in(tars, where=lambda s: s["rank"] >= 0) == list(range(12))


def test_indexing_again_leaves_the_tars_of_another_split_out_of_train(tars):
    wdsgen.index(tars / "0000{0..1}.tar", index_url=tars)
    wdsgen.index(tars / "00002.tar", index_url=tars, split="hard")
    write_tar(tars / "00003.tar", captioned([12]))
    wdsgen.index(tars)
    assert (numbers_in(tars), numbers_in(tars, split="hard")) == ([*range(8), 12], [8, 9, 10, 11])


def test_a_set_that_wdsgen_wrote_keeps_its_own_index(tars, tmp_path):
    wdsgen.convert(tars, tmp_path / "set", workers=1)
    before = files_in(tmp_path / "set")
    with pytest.raises(WdsgenError, match="holds a set that wdsgen wrote"):
        wdsgen.index(tmp_path / "set", overwrite=True)
    assert files_in(tmp_path / "set") == before


@pytest.mark.parametrize("on_error", ["stop", "skip"])
def test_compressed_and_scattered_tars_get_their_cure(tmp_path, on_error):
    write_tar(tmp_path / "packed/0.tar", captioned(range(2)), "w:gz")
    with pytest.raises(WdsgenError, match=r"0\.tar is compressed.*wdsgen convert"):
        wdsgen.index(tmp_path / "packed", on_error=on_error)
    members = list(captioned(range(300), "jpg"))
    write_tar(tmp_path / "scattered/0.tar", members[1:] + members[:1])
    with pytest.raises(WdsgenError, match=r"'000000000' are not adjacent.*--sort=name"):
        wdsgen.index(tmp_path / "scattered", on_error=on_error)
    assert not list(tmp_path.glob("*/.wdsgen"))


def test_unusable_samples_and_cut_tars_stop_it_or_are_listed(tars):
    members = dict(captioned(range(4))) | {"000000000.png": image_bytes(0)[:-60], "000000002.json": "{"}
    write_tar(tars / "00000.tar", members.items())
    (tars / "00002.tar").write_bytes((tars / "00002.tar").read_bytes()[:9000])
    with pytest.raises(WdsgenError, match=r"^00000\.tar, 000000000: the image is cut.*--on-error skip"):
        wdsgen.index(tars)
    assert not (tars / ".wdsgen").exists()
    assert wdsgen.index(tars, on_error="skip").skipped == 3
    assert list(skipped(tars)) == ["00000.tar, 000000000", "00000.tar, 000000002", "00002.tar"]
    assert_pictures(loaded(tars), [1, 3, 4, 5, 6, 7])
    assert wdsgen.verify(tars).problems == []


def stop_at_the_last_tar(tars, **options):
    write_tar(tars / "00003.tar", [*captioned([12]), ("stray.cls", "1")])
    with pytest.raises(WdsgenError, match=r"^00003\.tar, stray"):
        wdsgen.index(tars, **options)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_rerun_reads_only_the_tars_that_are_left_or_have_changed(tars, tmp_path, workers):
    own, fresh = {"index_url": tmp_path / "own", "workers": workers}, tmp_path / "fresh"
    stop_at_the_last_tar(tars, **own)
    with pytest.raises(WdsgenError, match="unfinished"):
        wdsgen.Dataset(tmp_path / "own")
    write_tar(tars / "00001.tar", captioned(range(4, 7)))
    assert wdsgen.index(tars, on_error="skip", **own).reused == 2
    assert wdsgen.index(tars, on_error="skip", index_url=fresh).reused == 0
    assert files_in(tmp_path / "own") == files_in(fresh)
    assert_pictures(loaded(tmp_path / "own"), [*range(7), *range(8, 13)])


def test_what_an_interrupted_run_skipped_still_stops_a_stricter_one(tars):
    def interrupt(done, total):
        if done == total:
            raise KeyboardInterrupt

    write_tar(tars / "00000.tar", [*captioned(range(4)), ("stray.cls", "1")])
    with pytest.raises(KeyboardInterrupt):
        wdsgen.index(tars, on_error="skip", progress=interrupt)
    with pytest.raises(WdsgenError, match=r"^00000\.tar, stray"):
        wdsgen.index(tars)


def test_a_damaged_receipt_is_made_again(tars):
    stop_at_the_last_tar(tars)
    receipt = next(tars.glob(".wdsgen/scans/*"))
    receipt.write_bytes(receipt.read_bytes()[:-9])
    assert wdsgen.index(tars, on_error="skip").reused == 2
    assert_pictures(loaded(tars), range(13))
    assert not (tars / ".wdsgen/scans").exists()


def test_tars_whose_indexing_stopped_can_still_be_converted(tars, tmp_path):
    stop_at_the_last_tar(tars)
    report = wdsgen.convert(tars, tmp_path / "set", on_error="skip", workers=1)
    assert (report.kind, report.samples) == ("webdataset", {"train": 13})


def test_a_place_that_cannot_be_written_is_named_before_all_tars_are_read(tars):
    (tars / ".wdsgen").symlink_to("nowhere/at-all")
    notes = []
    with pytest.raises(WdsgenError, match=r"\.wdsgen"):
        wdsgen.index(tars, progress=lambda done, total: notes.append(done / total))
    assert max(notes) < 0.5


def test_a_later_call_keeps_the_list_of_what_an_earlier_one_skipped(tmp_path):
    for split in ("train", "val"):
        write_tar(tmp_path / f"{split}.tar", [("a.cls", "1"), ("b.cls", "cat")])
        assert wdsgen.index(tmp_path / f"{split}.tar", split=split, on_error="skip").skipped == 1
    assert list(skipped(tmp_path)) == ["train.tar, b", "val.tar, b"]


def test_values_that_are_not_finite_are_found(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.latents.npy", npy_bytes(np.full((1, 1, 2), np.nan)))])
    with pytest.raises(WdsgenError, match=r"^0\.tar, a: latents has 2 NaN values"):
        wdsgen.index(tmp_path)
    with pytest.raises(WdsgenError, match="no usable sample"):
        wdsgen.index(tmp_path, on_error="skip")


def test_a_tar_that_changes_afterwards_is_noticed(tars):
    wdsgen.index(tars)
    (tars / "00001.tar").write_bytes((tars / "00001.tar").read_bytes().replace(b"picture 5", b"picture 6"))
    with pytest.raises(WdsgenError, match=r"00001\.tar.*checksum"):
        loaded(tars)


def test_the_index_does_not_depend_on_the_workers(tars, tmp_path):
    for workers in (1, 2):
        wdsgen.index(tars, index_url=tmp_path / f"{workers}", workers=workers)
    assert files_in(tmp_path / "1") == files_in(tmp_path / "2")
    assert len(json.loads((tmp_path / "1/.wdsgen/train.wids.json").read_text())["shardlist"]) == 3


def test_real_tars(tmp_path, shared_data):
    wdsgen.index(shared_data / "tars/compressed.tar", index_url=tmp_path)
    assert [sample["caption"] for sample in loaded(tmp_path, shuffle=False)] == [
        "hello\n",
        "world\n",
        "gzip\n",
    ]
    with pytest.raises(WdsgenError, match=r"sample\.tgz is compressed"):
        wdsgen.index(shared_data / "tars/sample.tgz", index_url=tmp_path / "other")
