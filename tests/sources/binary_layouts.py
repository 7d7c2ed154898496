"""Builds the binary layouts that `convert` takes, and reads a set back without wdsgen's own readers."""

import io
import json
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from tests.sets import side_file
from tests.sources.tars import members_by_key


def pixels(number, size=(12, 8)):
    return np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)


def image_bytes(number, format="PNG", size=(12, 8)):
    buffer = io.BytesIO()
    Image.fromarray(pixels(number, size)).save(buffer, format)
    return buffer.getvalue()


def npy_bytes(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def latent_shard(count, seed=0, latents=(4, 4, 4), text=(5, 8), teacher=None, dtype=None):
    import torch

    generator = torch.Generator().manual_seed(seed)

    def noise(*shape):
        return torch.randn(count, *shape, generator=generator).to(dtype or torch.float16)

    lengths = torch.randint(1, text[0] + 1, (count, 1), generator=generator)
    shard = {
        "latents": noise(*latents),
        "text_embeddings": noise(*text),
        "text_mask": (torch.arange(text[0]) < lengths).long(),
    }
    return shard | ({"teacher_features": noise(latents[1] * latents[2], teacher)} if teacher else {})


def make_latent_shards(folder, files=2, count=4, **shapes):
    """`shapes` are `latent_shard`'s."""
    import torch

    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        torch.save(latent_shard(count, number, **shapes), folder / f"{number:04d}.pt")
    return folder


def write_parquet(path, row_group_size=None, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=row_group_size)
    return path


def make_parquet(folder, images, files=1, row_group_size=None):
    """Each file holds all the `images`, which are encoded bytes, as Hugging Face stores them."""
    structs = [{"bytes": data, "path": None} for data in images]
    for number in range(files):
        captions = [f"picture {number}.{row}" for row in range(len(images))]
        write_parquet(folder / f"{number:04d}.parquet", row_group_size, image=structs, caption=captions)
    return folder


def write_hdf5(path, datasets, labels=None, listed=True):
    """`datasets` are pairs of a name and a value. Bytes are stored as a scalar byte string."""
    import h5py

    path.parent.mkdir(parents=True, exist_ok=True)
    names = ["dataset.json"]
    with h5py.File(path, "w") as file:
        for name, value in datasets:
            file[name] = np.bytes_(value) if type(value) is bytes else value
            names += [name.rpartition("/")[0], name]
        file["dataset.json"] = np.frombuffer(json.dumps({"labels": labels}).encode(), np.uint8)
    if listed:
        path.with_name(f"{path.stem}_h5.json").write_text(
            json.dumps(list(dict.fromkeys(filter(None, names))))
        )


def image_name(number):
    return f"{number // 1000:05d}/img{number:08d}.png"


def latent_name(number):
    return f"{number // 1000:05d}/img-mean-std-{number:08d}.npy"


def moments(number, shape=(4, 2, 3)):
    mean, std = np.random.default_rng(number).normal(size=(2, *shape)).astype(np.float32)
    return np.concatenate([mean, abs(std)])


def make_hdf5(folder, images, classes=3, latents=(4, 2, 3)):
    """`images` are encoded bytes, and end up ordered by class. `latents` is the mean's shape, or None."""
    numbers = range(len(images))
    labels = [number * classes // len(images) for number in numbers]
    names = [image_name(number) for number in numbers]
    write_hdf5(folder / "images.h5", zip(names, images, strict=True), list(zip(names, labels, strict=True)))
    if latents:
        names = [latent_name(number) for number in numbers]
        arrays = ((latent_name(number), moments(number, latents)) for number in numbers)
        write_hdf5(folder / "latents.h5", arrays, list(zip(names, labels, strict=True)))
    return folder


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT):
    """`members` are pairs of a name and bytes, text, or None for a folder."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.mtime = 1.5  # as with webdataset's writer, this gives every member a PAX record
            data = data.encode() if isinstance(data, str) else data
            info.type, info.size = (tarfile.DIRTYPE, 0) if data is None else (tarfile.REGTYPE, len(data))
            tar.addfile(info, io.BytesIO(data or b""))
    return path


def captioned(numbers, suffix="png", prefix=""):
    """The members that img2dataset writes."""
    for number in numbers:
        key = f"{prefix}{number:09d}"
        yield f"{key}.{suffix}", image_bytes(number, {"jpg": "JPEG"}.get(suffix, suffix))
        yield f"{key}.json", json.dumps({"key": number, "status": "success"})
        yield f"{key}.txt", f"picture {number}"


def stored(dest, split="train"):
    """Each sample's members as `tarfile` finds them, by origin and in the source's order."""
    members = members_by_key(dest, split)
    catalog = pq.read_table(side_file(Path(dest), "catalog.parquet", split)).sort_by("position")
    assert len(catalog) == len(members)
    return {row["origin"]: members[row["key"]] for row in catalog.to_pylist()}


def array_of(data):
    return np.load(io.BytesIO(data))


def pixels_of(data):
    return np.asarray(Image.open(io.BytesIO(data)))


def skipped(dest):
    lines = Path(dest, ".wdsgen", "skipped.jsonl").read_text().splitlines()
    return {row["origin"]: row["cause"] for row in map(json.loads, lines)}


def in_memory(folder):
    """The URL of a copy on storage that is not local. Only this process can read it."""
    import fsspec

    url = f"memory://{folder.parent.name}/{folder.name}"
    for path in folder.rglob("*"):
        if path.is_file():
            fsspec.filesystem("memory").pipe_file(f"{url}/{path.relative_to(folder)}", path.read_bytes())
    return url


def tars_of(dest):
    return {str(path.relative_to(dest)): path.read_bytes() for path in sorted(dest.glob("*/*.tar"))}
