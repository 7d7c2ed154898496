"""Sets whose samples spell their own number, and what wdsgen and other readers find in them."""

import shutil
import tarfile
from pathlib import Path

import numpy as np

import wdsgen
from wdsgen.codecs.tensor import npy
from wdsgen.read.dataset import table_of

FORMAT_1 = Path(__file__).parents[1] / "first_release" / "plain"
"""Its train split has the numbers 0 to 13, and its val split 14 and 15."""


_TEXT_DTYPE = wdsgen.Dataset(FORMAT_1).fields["text"].dtype


def _bfloat16(number):
    """As .npy bytes, made from the set's own, so that a process that writes them needs no torch."""
    with tarfile.open(FORMAT_1 / "train" / "000000.tar") as tar:
        data = tar.extractfile("000000000.latents.npy").read()
    return data[:-8] + np.float32(number).tobytes()[2:] * 4


def sample(number):
    return {"__key__": f"k{number}", "latents.npy": np.full((1, 2, 2), number, np.float32)}


def sample_like_format_1(number):
    return {
        "__key__": f"k{number}",
        "latents.npy": _bfloat16(number),
        "text.npy": np.zeros((1, 2), _TEXT_DTYPE),
        "png": np.zeros((4, 6, 3), np.uint8),
        "caption.txt": "new",
        "cls": 0,
        "json": {},
    }


def write(dest, numbers, make=sample, **options):
    """Two of `sample` to a shard."""
    with wdsgen.Writer(dest, **{"shard_size": 2000, **options}) as writer:
        for number in numbers:
            writer.write(make(number))
    return dest


def copy_of_format_1(dest):
    return Path(shutil.copytree(FORMAT_1, dest))


def numbers_in(dataset):
    raw = table_of(dataset).reader.scan(["latents"])  # in one read, where a sample at a time would be slow
    return [int(npy.widen(npy.to_array(one["latents.npy"])).flat[0]) for one in raw]


def contents(url, **options):
    """By split, the numbers of the newest version, which must be sound. Empty where there is no set."""
    try:
        splits = wdsgen.Dataset(url, **options).splits
    except wdsgen.WdsgenError as error:
        if "unfinished" not in str(error):
            raise
        return {}
    assert not wdsgen.verify(url, **options).problems
    return {split: numbers_in(wdsgen.Dataset(url, split, **options)) for split in splits}


def keys_in(url, split="train"):
    keys = []
    wdsgen.Dataset(url, split, where=lambda s: keys.extend(s.key) or s.key == s.key)
    return keys


def visible_tars(root):
    paths = (path.relative_to(root) for path in root.rglob("*.tar"))
    return sorted(str(path) for path in paths if path.parts[0] != ".wdsgen")


def visible_keys(root, split="train"):
    """By tarfile, in the order of the tars' names."""
    keys = []
    for path in sorted((root / split).glob("*.tar")):
        with tarfile.open(path) as tar:
            keys += dict.fromkeys(name.partition(".")[0] for name in tar.getnames())
    return keys


def hidden_data(root):
    """The kinds of file in the changes' folders, such as "tar"."""
    files = (path for path in (root / ".wdsgen" / "data").rglob("*") if path.is_file())
    return sorted(path.name.partition(".")[2] for path in files)
