import json

import h5py
import numpy as np
import pytest
import torch

import wdsgen
from tests.sources.binary_layouts import (
    array_of,
    image_bytes,
    image_name,
    in_memory,
    latent_name,
    make_hdf5,
    moments,
    npy_bytes,
    pixels,
    pixels_of,
    skipped,
    stored,
    tars_of,
    write_hdf5,
)
from wdsgen import WdsgenError

PNGS = [image_bytes(number) for number in range(6)]


@pytest.fixture
def src(tmp_path):
    return tmp_path / "src"


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "set"


def convert(src, dest, **options):
    return wdsgen.convert(src, dest, workers=1, overwrite=True, **options)


@pytest.mark.parametrize("place", ["folder", "file", "remote"])
def test_images_moments_and_labels_arrive_unchanged(src, dest, place):
    make_hdf5(src, PNGS)
    report = convert({"folder": src, "file": src / "images.h5", "remote": in_memory(src)}[place], dest)
    assert (report.kind, report.counts) == ("hdf5", {})
    samples = stored(dest)
    assert list(samples) == [f"images.h5, {image_name(number)}" for number in range(6)]
    for number, sample in enumerate(samples.values()):
        assert (sample["png"], sample["cls"]) == (PNGS[number], b"%d" % (number // 2))
        np.testing.assert_array_equal(array_of(sample["latents.npy"]), moments(number)[:4], strict=True)
        np.testing.assert_array_equal(array_of(sample["latents_std.npy"]), moments(number)[4:], strict=True)


@pytest.mark.parametrize("listed", [True, False])
def test_every_way_of_storing_an_image_gives_its_pixels(src, dest, listed):
    black_end = pixels(4) * (np.arange(8) < 7)[:, None, None].astype(np.uint8)
    datasets = {
        "0/0.png": PNGS[0],
        "0/1.png": np.frombuffer(PNGS[1], np.uint8),
        "0/2.png": np.void(PNGS[2]),
        "0/3.npy": pixels(3).transpose(2, 0, 1)[None, None],
        "0/4.npy": npy_bytes(black_end),
        "1\\5.PNG": PNGS[5],
    }
    write_hdf5(src / "images.h5", datasets.items(), listed=listed)
    convert(src, dest)
    expected = [black_end if number == 4 else pixels(number) for number in range(6)]
    assert [sample.keys() for sample in stored(dest).values()] == [{"png"}] * 6
    np.testing.assert_array_equal([pixels_of(sample["png"]) for sample in stored(dest).values()], expected)


def test_a_list_saved_on_windows_gives_the_same_set(src, dest, tmp_path):
    make_hdf5(src, PNGS)
    convert(src, dest)
    names = json.loads((src / "images_h5.json").read_text())
    windows = json.dumps([name.replace("/", "\\") for name in reversed(names)], indent=1).replace(
        "\n", "\r\n"
    )
    (src / "images_h5.json").write_bytes(windows.encode("utf-16"))
    assert convert(src, tmp_path / "windows").counts == {}
    assert tars_of(tmp_path / "windows") == tars_of(dest)


def test_what_the_list_leaves_out_is_counted_and_what_it_invents_is_named(src, dest):
    make_hdf5(src, PNGS, latents=None)
    (src / "images_h5.json").write_text(json.dumps([image_name(0), image_name(1), "notes.txt"]))
    report = convert(src, dest)
    assert (report.samples, sorted(report.counts.values())) == ({"train": 2}, [1, 4])
    write_hdf5(src / "images.h5", [(image_name(0), PNGS[0])], listed=False)
    with pytest.raises(WdsgenError, match=r"images\.h5 has no dataset 00000/img00000001\.png"):
        convert(src, dest)
    (src / "images_h5.json").write_text('["a.png"')
    with pytest.raises(WdsgenError, match=r"images_h5\.json cannot be read as a JSON list.*remove it"):
        convert(src, dest)


def test_latents_are_paired_by_number_and_never_by_position(src, dest):
    write_hdf5(src / "images.h5", [(image_name(number), PNGS[number]) for number in (0, 1, 2, 3)])
    names = {4: latent_name(4), 3: "a/img-mean-std-00000003.npy", 0: latent_name(0), 2: latent_name(2)}
    labels = [[name, number + 10] for number, name in names.items()]
    write_hdf5(src / "sd-1.5.h5", [(name, moments(number)[None]) for number, name in names.items()], labels)
    assert convert(src, dest).counts == {"sd-1.5.h5 ignored (see --latents)": 1}
    with pytest.raises(WdsgenError, match=r"no .*flux\.h5, only images\.h5, sd-1\.5\.h5"):
        convert(src, dest, latents="flux")

    convert(src, dest, latents="sd-1.5", on_error="skip")
    for number, sample in zip((0, 2, 3), stored(dest).values(), strict=True):
        assert (sample["png"], int(sample["cls"])) == (PNGS[number], number + 10)
        np.testing.assert_array_equal(array_of(sample["latents.npy"]), moments(number)[:4])
    assert skipped(dest) == {
        f"images.h5, {image_name(1)}": "sd-1.5.h5 has nothing with its number",
        f"sd-1.5.h5, {latent_name(4)}": "images.h5 has nothing with its number",
    }


def test_a_number_used_twice_is_refused(src, dest):
    make_hdf5(src, PNGS[:1])
    write_hdf5(src / "images.h5", [("a/img00000000.png", PNGS[0]), ("b/img00000000.png", PNGS[1])])
    with pytest.raises(WdsgenError, match="have the same number"):
        convert(src, dest)


def test_latents_that_are_not_moments_are_stored_as_they_are(src, dest):
    array = moments(0)[::-1].copy()
    write_hdf5(src / "latents.h5", [("00000/img-latents-00000000.npy", array)])
    convert(src, dest)
    assert [list(sample) for sample in stored(dest).values()] == [["latents.npy"]]
    assert torch.equal(wdsgen.Dataset(dest)[0]["latents"], torch.from_numpy(array))
    with pytest.raises(WdsgenError, match=r"negative values.*--no-moments"):
        convert(src, dest, moments=True)
    write_hdf5(src / "latents.h5", [(latent_name(0), array)])
    convert(src, dest, moments=False)
    assert torch.equal(wdsgen.Dataset(dest)[0]["latents"], torch.from_numpy(array))


def test_vector_labels_are_kept_as_floats(src, dest):
    write_hdf5(src / "images.h5", [("0/a.png", PNGS[0])], [["0\\a.png", [0.25, 1]]])
    convert(src, dest)
    assert torch.equal(wdsgen.Dataset(dest)[0]["label"], torch.tensor([0.25, 1]))


def test_bad_samples_are_named_and_never_filled_in(src, dest):
    make_hdf5(src, PNGS)
    with h5py.File(src / "images.h5", "r+") as images, h5py.File(src / "latents.h5", "r+") as latents:
        for file, name in ((images, image_name), (latents, latent_name)):
            labels = [
                [name(number), int(number == 1 and file is latents)] for number in range(6) if number != 2
            ]
            del file["dataset.json"]
            file["dataset.json"] = json.dumps({"labels": labels})
        del latents[latent_name(3)], images[image_name(4)]
        latents.create_dataset(latent_name(3), (8, 2, 3), "f4")
        images.create_dataset(image_name(4), (10**12,), "u1", chunks=(1024,))
        latents[latent_name(5)][0, 0, 0] = np.inf
    assert convert(src, dest, on_error="skip").samples == {"train": 1}
    words = ["that of its latents is 1", "no label", "never written", "--max-array-size", "1 infinite value"]
    assert [word in cause for word, cause in zip(words, skipped(dest).values(), strict=True)] == [True] * 5


def test_a_cut_file_is_named(src, dest):
    make_hdf5(src, PNGS)
    (src / "latents.h5").write_bytes((src / "latents.h5").read_bytes()[:-500])
    with pytest.raises(WdsgenError, match=r"latents\.h5 is cut"):
        convert(src, dest)


def test_scale_and_shift_may_be_given_for_each_channel(src, dest):
    make_hdf5(src, PNGS[:1])
    convert(src, dest, latent_scale="0.5, 1,2,4", latent_shift=torch.tensor(0.25).view(1, 1, 1, 1))
    assert (wdsgen.Dataset(dest).latent_scale, wdsgen.Dataset(dest).latent_shift) == ([0.5, 1, 2, 4], 0.25)
    with pytest.raises(WdsgenError, match="4 channels, and --latent-scale has 2"):
        convert(src, dest, latent_scale=[1, 2])
    with pytest.raises(WdsgenError, match="latent_shift must be a number"):
        convert(src, dest, latent_shift="a lot")


def test_splits_come_from_folders_and_the_bytes_do_not_depend_on_the_workers(src, dest, tmp_path):
    make_hdf5(src / "train", PNGS)
    make_hdf5(src / "val", PNGS[:2])
    assert convert(src, dest, shard_size="8KB").samples == {"train": 6, "val": 2}
    wdsgen.convert(src, tmp_path / "two", shard_size="8KB", workers=2)
    assert tars_of(tmp_path / "two") == tars_of(dest)


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_this_process_has_open_is_read(src, dest, mode):
    make_hdf5(src, PNGS, latents=None)
    with h5py.File(src / "images.h5", mode):
        assert convert(src, dest).samples == {"train": 6}


def test_a_file_whose_writer_has_not_closed_it_is_not_called_damaged(src, dest):
    src.mkdir()
    with h5py.File(src / "open.h5", "w", libver="latest") as file:
        file[image_name(0)] = np.frombuffer(PNGS[0], np.uint8)
        file.flush()
        (src / "images.h5").write_bytes((src / "open.h5").read_bytes())
    with pytest.raises(WdsgenError, match=r"images\.h5 is open in another program.*h5clear"):
        convert(src, dest)
