"""Builds the layouts that are made of text and loose files, and reads a set back without our reader."""

import io
import json
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from tests.sources.tars import members_by_key
from wdsgen import WdsgenWarning
from wdsgen.conversion.convert import open_source
from wdsgen.conversion.remembered import Remembered
from wdsgen.storage.location import Location

# How editors, Windows and shells save the same text.
SAVINGS = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "utf-16 unmarked": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "no last newline": lambda text: text.removesuffix("\n").encode(),
    "ctrl-z": lambda text: text.encode() + b"\x1a",
}


def write(root, files):
    """`files` maps each path to its text or bytes."""
    for name, content in files.items():
        path = Path(root) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def encoded(image, format="JPEG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def picture(number=0, format="JPEG", size=(24, 16)):
    """A small image file that differs for each number."""
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    return encoded(Image.fromarray(pixels), format)


def pixels(data):
    return np.asarray(Image.open(io.BytesIO(data))).astype(int)


def stored(dest, split="train"):
    """Each sample's members as `tarfile` reads them, by the origin that the index gives its key."""
    records = members_by_key(dest, split)
    origins = {}
    for path in Path(dest, ".wdsgen").rglob("*.parquet"):
        if {"key", "origin"} <= set(pq.read_schema(path).names):
            origins |= {row["key"]: row["origin"] for row in pq.read_table(path).to_pylist()}
    return {origins[key]: record for key, record in records.items()}


def captions(dest, split="train"):
    return {origin: record["caption.txt"].decode() for origin, record in stored(dest, split).items()}


def tars(dest):
    return {str(path.relative_to(dest)): path.read_bytes() for path in Path(dest).glob("*/*.tar")}


def skipped(dest):
    rows = map(json.loads, Path(dest, ".wdsgen/skipped.jsonl").read_text().splitlines())
    return {row["origin"]: row["cause"] for row in rows}


def make_noise_scores(root, prompts=10, noises=3, text=(6, 8), noise=(4, 8, 8), dtype="float16", suffix=""):
    """Gives the rows, the embedding dicts by prompt id, and the noises by (prompt id, sample index)."""
    import torch

    generator = torch.Generator().manual_seed(0)
    rows, embeds, tensors = [], {}, {}
    for folder in ("embeds", "noise"):
        Path(root, folder).mkdir(parents=True)
    for p in range(prompts):
        embeds[p] = {
            "prompt_embeds": torch.zeros(1, 2, 4),  # Hunyuan-DiT's files hold both
            f"prompt_embeds{suffix}": torch.randn(1, *text, generator=generator).to(getattr(torch, dtype)),
            f"prompt_attention_mask{suffix}": (torch.arange(text[0]) <= p % text[0]).long()[None],
            "negative_prompt_embeds": None,
        }
        torch.save(embeds[p], Path(root, f"embeds/p{p:04d}.pt"))
        for s in range(noises):
            tensor = tensors[p, s] = torch.randn(noise, generator=generator).half()
            torch.save(tensor[None] if s % 2 else tensor, Path(root, f"noise/p{p:04d}_s{s:02d}.pt"))
            hpsv2, reward = torch.rand(2, generator=generator).tolist()
            row = {"prompt_id": p, "sample_idx": s, "seed": 100 * p + s, "prompt": f"prompt {p}"}
            rows.append(row | {"hpsv2": hpsv2, "image_reward": reward})
    write(root, {"metadata.jsonl": jsonl(rows)})
    return rows, embeds, tensors


def images(*names):
    """A picture of its own for each name."""
    return {name: picture(number) for number, name in enumerate(names)}


def grey(level, size=(24, 16)):
    return encoded(Image.new("L", size, level), "PNG")


class Reading(NamedTuple):
    """How a source is read, without writing a set."""

    kind: str
    samples: dict
    """By origin, each with its split under "split"."""
    classes: list | None
    notes: str
    warnings: str
    counts: dict
    chunks: list

    def column(self, name):
        return {origin: sample.get(name) for origin, sample in self.samples.items()}


def as_dict(sample):
    return sample.fields | {"columns": sample.columns, "notes": sample.notes}


def read(src, kind=None, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        source, listing, _ = open_source(src, Remembered(Location(f"{src}-set"), False), kind, None, options)
        chunks = list(source.chunks(listing, 1 << 20))
    samples = {
        lazy.origin: as_dict(lazy.load()) | {"split": chunk.split or "train"}
        for chunk in chunks
        for lazy in source.samples([chunk])
    }
    said = "\n".join(str(one.message) for one in caught if one.category is WdsgenWarning)
    notes = "\n".join(source.notes)
    return Reading(source.kind, samples, source.info().classes, notes, said, dict(+source.counts), chunks)
