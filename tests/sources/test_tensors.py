import os
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.sources.binary_layouts import in_memory, npy_bytes
from wdsgen import WdsgenError
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.tensor import npy
from wdsgen.inputs.tensors import load_tensors
from wdsgen.runtime.errors import MissingError
from wdsgen.storage.location import Location

VALUES = {
    "half": torch.tensor([1, 1e5, 1e-10], dtype=torch.bfloat16),
    "grid": torch.arange(24.0).reshape(2, 3, 4),
    "mask": torch.tensor([True, False]),
}


def load(path, **limits):
    return load_tensors(Location(path), Limits(**limits))


def assert_same(loaded, expected):
    assert loaded.keys() == expected.keys()
    for name, tensor in expected.items():
        found = npy.to_tensor(npy.to_array(loaded[name]))
        assert found.dtype == tensor.dtype
        assert torch.equal(found, tensor)


def save_legacy(values, path):
    torch.save(values, path, _use_new_zipfile_serialization=False)


def save_deflated(values, path):
    torch.save(values, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


SAVERS = [torch.save, save_legacy, save_deflated, safetensors.torch.save_file]


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("place", ["local", "remote", "remote and large"])
def test_every_format_gives_the_saved_values_whatever_the_name(tmp_path, save, place):
    values = VALUES | ({"bulk": torch.rand(1_300_000)} if "large" in place else {})
    save(values, tmp_path / "a.bin")
    assert_same(load(f"{tmp_path if place == 'local' else in_memory(tmp_path)}/a.bin"), values)


def test_npy_is_read_in_either_order_and_byte_order(tmp_path):
    array = np.asfortranarray(np.arange(6, dtype=">f4").reshape(2, 3))
    np.save(tmp_path / "a.npy", array)
    assert npy.to_array(load(tmp_path / "a.npy")).tolist() == array.tolist()


def test_a_file_larger_than_memory_is_mapped(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("unable to mmap 34359740245 bytes from file: Cannot allocate memory (12)")

    values = VALUES | {"view": VALUES["grid"].transpose(1, 2)[1:, 1:]}
    torch.save(values, tmp_path / "a.pt")
    monkeypatch.setattr(torch.UntypedStorage, "from_file", refuse)
    loaded = load(tmp_path / "a.pt")
    assert isinstance(loaded["view"], np.ndarray)
    assert_same(loaded, values)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("save", [torch.save, save_legacy])
def test_arbitrary_pickle_is_refused_with_the_cure_and_never_run(tmp_path, save):
    save({"latents": MakesAFolder(tmp_path / "ran")}, tmp_path / "a.pt")
    with pytest.raises(WdsgenError, match=r"arbitrary pickle \(for posix\.mkdir\).*only its tensors"):
        load(tmp_path / "a.pt")
    assert not (tmp_path / "ran").exists()


def test_an_npy_of_objects_is_not_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([MakesAFolder(tmp_path / "ran")]), allow_pickle=True)
    with pytest.raises(WdsgenError, match="nothing is unpickled"):
        load(tmp_path / "a.npy")


@pytest.mark.parametrize("save", [*SAVERS, lambda values, path: path.write_bytes(npy_bytes(values["grid"]))])
def test_a_file_cut_anywhere_is_refused_as_such(tmp_path, save):
    path = tmp_path / "a.pt"
    save(VALUES, path)
    data = path.read_bytes()
    for size in [*range(0, len(data), 13), len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(WdsgenError, match=r"cut|empty|not in \.npy|claims shape"):
            load(path)


def test_absurd_sizes_are_refused_by_their_limit(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy.make_header(np.dtype("f4"), (10**6, 10**6)))
    save_deflated({"zeros": torch.zeros(10**6)}, tmp_path / "a.pt")
    for name in ("a.npy", "a.pt"):
        with pytest.raises(WdsgenError, match="--max-array-size"):
            load(tmp_path / name, max_array_size=10**6)


def test_a_git_lfs_pointer_and_a_missing_file_say_what_they_are(tmp_path):
    (tmp_path / "a.pt").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n")
    with pytest.raises(WdsgenError, match="git lfs pull"):
        load(tmp_path / "a.pt")
    with pytest.raises(MissingError, match=r"b\.pt"):
        load(tmp_path / "b.pt")
