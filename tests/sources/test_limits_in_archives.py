"""The limits on input hold inside tars, zips and compressed members, before the memory is spent."""

import gzip
import io
import json
import tarfile
import tracemalloc
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.pictures import encoded

pytestmark = pytest.mark.filterwarnings("ignore:No caption was found")

PICTURE = encoded(Image.new("RGB", (16, 16)), "JPEG")
LONG = b'"' + b"a" * 3000 + b'"'


def pack(path, members):
    path.parent.mkdir(exist_ok=True)
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in members.items():
                archive.writestr(name, data)
        return path
    with (
        tarfile.open(path, "w:gz", compresslevel=1)
        if path.suffix == ".tgz"
        else tarfile.open(path, "w") as tar
    ):
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return path


def array_bytes():
    np.save(file := io.BytesIO(), np.zeros(100_000, np.float32))
    return file.getvalue()


def deflated_tensor():
    torch.save(torch.zeros(100_000), file := io.BytesIO())
    with (
        zipfile.ZipFile(file) as plain,
        zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as packed,
    ):
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    return out.getvalue()


LARGE = encoded(Image.new("RGB", (200, 200)), "PNG")
TOO_LARGE = {
    "txt": (LONG, "--max-line-size"),
    "txt.gz": (gzip.compress(LONG), "--max-line-size"),
    "json": (LONG, "--max-line-size"),
    "json.gz": (gzip.compress(LONG), "--max-line-size"),
    "latents.npy": (array_bytes(), "--max-array-size"),
    "latents.npy.gz": (gzip.compress(array_bytes()), "--max-array-size"),
    "latents.pth": (deflated_tensor(), "--max-array-size"),
    "png": (LARGE, "--max-pixels"),
    "png.gz": (gzip.compress(LARGE), "--max-pixels"),
}
LIMITS = {"max_line_size": 1000, "max_array_size": 100_000, "max_pixels": 10_000, "workers": 1}


@pytest.mark.parametrize("member", TOO_LARGE)
@pytest.mark.parametrize("way", ["tar", "tgz", "index"])
def test_a_member_over_a_limit_is_refused_with_the_flag(tmp_path, member, way):
    data, flag = TOO_LARGE[member]
    tar = pack(tmp_path / "tars" / f"0.{way.replace('index', 'tar')}", {"a.cls": b"1", f"a.{member}": data})
    with pytest.raises(wdsgen.WdsgenError, match=flag):
        if way == "index":
            wdsgen.index(tar.parent, **LIMITS)
        else:
            wdsgen.convert(tar, tmp_path / "set", **LIMITS)


@pytest.mark.parametrize(
    ("members", "flag"),
    [
        ({"a.jpg": PICTURE, "a.txt": LONG}, "--max-line-size"),
        ({"a.png": LARGE, "a.txt": b"a"}, "--max-pixels"),
        ({"a.jpg": PICTURE + bytes(200_000), "a.txt": b"a"}, "--max-array-size"),
    ],
)
def test_a_file_in_a_zip_is_refused_with_the_flag(tmp_path, members, flag):
    with pytest.raises(wdsgen.WdsgenError, match=flag):
        wdsgen.convert(pack(tmp_path / "all.zip", members), tmp_path / "set", **LIMITS)


def test_skipping_a_long_caption_keeps_the_samples_around_it(tmp_path):
    members = {}
    for key, caption in {"a": b"first", "b": LONG, "c": b"last"}.items():
        members |= {f"{key}.jpg": PICTURE, f"{key}.txt": caption}
    tar = pack(tmp_path / "tars/0.tar", members)
    assert wdsgen.convert(tar, tmp_path / "set", on_error="skip", **LIMITS).skipped == 1
    assert wdsgen.index(tar.parent, on_error="skip", **LIMITS).skipped == 1
    for folder in (tmp_path / "set", tar.parent):
        assert sorted(sample["caption"] for sample in wdsgen.Dataset(folder)) == ["first", "last"]
        assert wdsgen.verify(folder).samples == 2


@pytest.mark.parametrize("member", ["txt", "txt.gz", "latents.npy.gz"])
def test_a_refused_member_is_never_held_in_memory(tmp_path, member):
    data = bytes(150_000_000)
    if member.endswith(".gz"):
        data = gzip.compress(data, 1)[:-4] + bytes(4)  # it states a size of 0
    tar = pack(tmp_path / "0.tgz", {"a.jpg": PICTURE, f"a.{member}": data})
    tracemalloc.start()
    try:
        with pytest.raises(wdsgen.WdsgenError, match="--max-"):
            wdsgen.convert(
                tar, tmp_path / "set", workers=1, max_array_size="120MB" if ".gz" in member else "2GB"
            )
        assert tracemalloc.get_traced_memory()[1] < 100_000_000
    finally:
        tracemalloc.stop()


def test_a_set_written_with_a_raised_limit_is_read_and_compacted(tmp_path):
    meta = {"text": "a" * 65_000_000}
    packed = gzip.compress(json.dumps(meta).encode(), 1)
    tar = pack(tmp_path / "tars/0.tar", {"a.cls": b"1", "a.json.gz": packed})
    wdsgen.index(tar.parent, max_line_size="70MB", workers=1)
    wdsgen.merge([tar.parent], tmp_path / "set", workers=1)
    wdsgen.compact(tmp_path / "set", shard_size="1MB", workers=1)
    for folder in (tar.parent, tmp_path / "set"):
        assert wdsgen.Dataset(folder)[0]["meta"] == meta and wdsgen.verify(folder).samples == 1
    [sample] = wdsgen.read_shards()([{"url": wdsgen.Dataset(tmp_path / "set").urls[0]}])
    assert json.loads(sample["json"]) == meta
