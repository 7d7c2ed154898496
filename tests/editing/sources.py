"""One list of samples, written as each kind of source. A sample's picture or latents have one shade."""

import io
import json
import shutil
import tarfile
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

import wdsgen


@dataclass
class Item:
    name: str
    shade: int
    caption: str


def png(shade):
    Image.new("RGB", (16, 16), (shade,) * 3).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


def shade_of(sample):
    if "image" in sample:
        return round(float(sample["image"].float().mean()))
    return round(float(sample["latents"].mean())) if "latents" in sample else None


def embed(captions):
    """A text encoder whose output spells its caption."""
    return torch.tensor([list(one.encode().ljust(40, b"\0")) for one in captions]).float()[..., None]


def spelled(text):
    return bytes(int(code) for code in text[:, 0]).rstrip(b"\0").decode()


def pooled(images):
    """A VAE whose latents are the picture's shade."""
    return (torch.nn.functional.avg_pool2d(images, 8) + 1) * 127.5


def _pictures(folder, items):
    folder.mkdir(exist_ok=True)
    for item in items:
        (folder / f"{item.name}.png").write_bytes(png(item.shade))


def folder(root, items):
    _pictures(root, items)
    for item in items:
        (root / f"{item.name}.txt").write_text(item.caption)


def kohya(root, items):
    folder(root / "2_dog", items)


def table(root, items):
    _pictures(root, items)
    rows = "".join(f"{item.name}.png,{item.caption}\n" for item in items)
    (root / "captions.csv").write_text("image,caption\n" + rows)


def coco(root, items):
    _pictures(root / "train2017", items)
    (root / "annotations").mkdir()
    listed = {
        "images": [{"id": i, "file_name": f"{item.name}.png"} for i, item in enumerate(items)],
        "annotations": [{"id": i, "image_id": i, "caption": item.caption} for i, item in enumerate(items)],
    }
    (root / "annotations/captions_train2017.json").write_text(json.dumps(listed))


def parquet(root, items):
    columns = {"image": [png(item.shade) for item in items], "caption": [item.caption for item in items]}
    pq.write_table(pa.table(columns), root / "train.parquet")


def webdataset(root, items):
    with tarfile.open(root / "shard.tar", "w") as tar:
        for item in items:
            for suffix, data in (("png", png(item.shade)), ("txt", item.caption.encode())):
                member = tarfile.TarInfo(f"{item.name}.{suffix}")
                member.size = len(data)
                tar.addfile(member, io.BytesIO(data))


def a_set(root, items):
    with wdsgen.Writer(root) as writer:
        for item in items:
            writer.write({"__key__": item.name, "png": png(item.shade), "caption.txt": item.caption})


def prompts(root, items):
    (root / "prompts.txt").write_text("".join(f"{item.caption}\n" for item in items))


def latent_shards(root, items):
    latents = np.array([np.full((4, 2, 2), item.shade, np.float32) for item in items])
    text = {"text_embeddings": torch.zeros(len(items), 2, 3), "text_mask": torch.ones(len(items), 2)}
    torch.save({"latents": torch.from_numpy(latents), **text}, root / "shard_0.pt")


def write(kind, root, items):
    shutil.rmtree(root, ignore_errors=True)
    root.mkdir()
    kind(root, items)
