"""A folder with masks and several captions, models that log their input, and what a batch of it must hold."""

import json

import numpy as np
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, cropped

SIZES = [(100, 64), (64, 90), (80, 80)]
COUNT = 12


def captions_of(i):
    """One to four, of different lengths."""
    return [f"{i} " + "abcd"[n] * (1 + (i + 2 * n) % 5) for n in range(1 + i % 4)]


def write_rows(folder, captions=captions_of, count=COUNT):
    rows = (
        {"file_name": f"{i:02d}.png", "text": captions(i)[0], "captions": captions(i)} for i in range(count)
    )
    (folder / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def write_folder(folder):
    """Every second picture has a mask, which is white on its left. The first has none."""
    folder.mkdir()
    random = np.random.default_rng(0)
    for i in range(COUNT):
        width, height = SIZES[i % 3]
        coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize((width, height), Image.Resampling.BICUBIC).save(folder / f"{i:02d}.png")
        if i % 2:
            mask = np.tile(np.arange(width) < width // 2, (height, 1))
            Image.fromarray(mask).convert("L").save(folder / f"{i:02d}-masklabel.png")
    write_rows(folder)
    return folder


def vae(images):
    mean = torch.nn.functional.avg_pool2d(images, 8)
    return mean, mean.abs() / 100


def teacher(images):
    return torch.nn.functional.max_pool2d(images, 8)


def embed(captions):
    """A token for each character, and two more fields, of which one is not named like an embedding."""
    codes = torch.tensor([[ord(letter) for letter in caption.ljust(24, "\0")] for caption in captions])
    text = codes[..., None].float().expand(-1, -1, 2)
    return {"text": text, "mask": codes > 0, "pooled": text.sum(1), "ids": codes}


class Logged:
    """A model that keeps each input that it is given."""

    def __init__(self, model):
        self.model, self.inputs = model, []

    def __call__(self, batch):
        self.inputs += list(batch)
        return self.model(batch)


def rows_of(batches):
    """Every sample of the batches, padding too, as a dict."""
    return [
        {key: value[i] for key, value in batch.items() if not isinstance(value, int)}
        for batch in batches
        for i in range(len(batch["__key__"]))
    ]


def number_of(row):
    return int(row["__key__"][:2])


def check_text(row):
    """The embeddings are those of the row's caption."""
    expected = {key: value[0] for key, value in embed([row["caption"]]).items()}
    length = len(row["text"])
    assert length >= len(row["caption"])
    assert torch.equal(row["text"].float(), expected["text"][:length])
    assert row["mask"].sum() == max(len(row["caption"]), 1)
    for key in {"pooled", "ids"} & row.keys():
        assert torch.equal(row[key], expected[key])


def check_picture(row, folder):
    """Everything in the row shows its picture from one side. Returns whether that is the mirrored one."""
    number = number_of(row)
    height, width = (8 * side for side in row["latents"].shape[1:])
    pixels = cropped(folder / f"{number:02d}.png", width, height)
    is_mirrored = not torch.allclose(row["latents"], vae(2 * pixels - 1)[0][0], atol=1e-4)
    pixels = pixels.flip(-1) if is_mirrored else pixels

    mean, std = vae(2 * pixels - 1)
    assert_close(row["latents"], mean[0])
    assert_close(row["latents_std"], std[0])
    if "teacher" in row:
        assert_close(row["teacher"], teacher(pixels)[0].flatten(1).T)
    if "image" in row:
        assert_close(row["image"] / 255, pixels[0])
    edges = row["loss_mask"][0, 0, [0, -1]].tolist()
    assert edges == ([1, 1] if number % 2 == 0 else [0, 1] if is_mirrored else [1, 0])
    sizes = [row[key].tolist() for key in ("original_size", "crop_top_left", "target_size")]
    assert sizes == sdxl_sizes(SIZES[number % 3], (width, height), is_mirrored)
    return is_mirrored


def sdxl_sizes(original, target, is_mirrored=False):
    """As diffusers' scripts resize and crop: torchvision's Resize rounds down, and its CenterCrop to even."""
    scale = max(target[0] / original[0], target[1] / original[1])
    spare_width, spare_height = (int(a * scale + 1e-9) - b for a, b in zip(original, target, strict=True))
    top, left = round(spare_height / 2), round(spare_width / 2)
    return [list(original[::-1]), [top, spare_width - left if is_mirrored else left], list(target[::-1])]


def encode(folder, dest, **options):
    """With every kind of variant, in several shards."""
    models = {"vae": vae, "text_encoder": embed, "teacher": teacher, "trim_text": True}
    sizes = {} if "size" in options else {"resolutions": [48, 64]}
    return wdsgen.encode(folder, dest, **models | sizes | {"flip": True, "shard_size": "600KB"} | options)
