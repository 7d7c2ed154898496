"""One small set of each kind, converted from its usual layout. The docs' examples run among them."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import wdsgen
from tests.pictures import encoded, scene
from tests.videos import numbered_video

NAMES = ("latents", "photos", "classes", "scores", "prompts")
WORDS = ("a", "photo", "of", "TOK", "red", "blue", "cat", "dog")
SIZES = ((64, 64), (96, 64), (64, 96))


def caption(i):
    return f"a photo of {WORDS[3 + i % 3]} {WORDS[6 + i % 2]} number {i}"


def build_sets(folder: Path, sources: Path):
    torch.manual_seed(0)
    for name, make in zip(NAMES, (_latents, _photos, _classes, _scores, _prompts), strict=True):
        (sources / name).mkdir(parents=True)
        wdsgen.convert(sources / name, folder / name, workers=1, **make(sources / name))
    vocabulary = {word: i for i, word in enumerate(("<unk>", "<|endoftext|>", *WORDS))}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(folder / "tokenizer.json"))


def build_sets_of_pairs_and_clips(folder: Path, sources: Path):
    for name, make in {"edits": _edits, "preferences": _preferences, "clips": _clips}.items():
        (sources / name).mkdir(parents=True)
        wdsgen.convert(sources / name, folder / name, workers=1, **make(sources / name))


def _latents(root):
    for number, (count, grid, tokens) in enumerate([(96, (8, 8), 6), (70, (8, 12), 8)]):
        shard = {
            "latents": torch.randn(count, 4, *grid).half(),
            "text_embeddings": torch.randn(count, tokens, 16).half(),
            "text_mask": torch.arange(tokens) <= torch.randint(tokens, (count, 1)),
        }
        torch.save(shard, root / f"{number}.pt")
    torch.save(torch.randn(3, 16).half(), root / "null.pt")
    return {"null": root / "null.pt", "shard_size": "200KB"}


def _picture(path, i):
    width, height = SIZES[i % 3]
    cells = np.random.default_rng(i).integers(256, size=(4, 4, 3), dtype=np.uint8)
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(cells).resize((width, height)).save(path)


def _photos(root):
    for i in range(96):
        _picture(root / f"{i}.jpg", i)
        (root / f"{i}.txt").write_text(caption(i))
    return {}


def _classes(root):
    for i in range(64):
        _picture(root / ("cat", "dog")[i % 2] / f"{i}.jpg", i)
    return {}


def _scores(root):
    (root / "embeds").mkdir()
    (root / "noise").mkdir()
    rows = []
    for prompt in range(30):
        torch.save({"prompt_embeds": torch.randn(1, 6, 16).half()}, root / f"embeds/p{prompt:04d}.pt")
        for i in range(4):
            torch.save(torch.randn(1, 4, 8, 8).half(), root / f"noise/p{prompt:04d}_s{i:02d}.pt")
            score = 0.25 + torch.rand(()).item() / 10
            rows.append({"prompt_id": prompt, "sample_idx": i, "prompt": caption(prompt), "hpsv2": score})
    (root / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return {"embedding_key": "prompt_embeds"}


def _prompts(root):
    for split, numbers in (("train", range(64)), ("test", range(64, 80))):
        rows = (json.dumps({"prompt": caption(i), "tag": "colors"}) + "\n" for i in numbers)
        (root / f"{split}.jsonl").write_text("".join(rows))
    return {}


def _edits(root):
    for i in range(12):
        _picture(root / f"target/{i}.jpg", i)
        _picture(root / f"control/{i}.png", i + len(SIZES))
        (root / f"target/{i}.txt").write_text(caption(i))
    return {"images": {"source": "control/"}}


def _preferences(root):
    files = [encoded(scene(48, 48, i), "JPEG") for i in range(16)]
    columns = {"jpg_0": files[:8], "jpg_1": files[8:], "label_0": [0.0, 1.0] * 4}
    pq.write_table(pa.table(columns | {"caption": list(map(caption, range(8)))}), root / "train.parquet")
    return {}


def _clips(root):
    """At 8 frames a second, half of the videos fill 17 frames and half only 9."""
    for i in range(8):
        (root / f"{i}.mp4").write_bytes(numbered_video((40, 20)[i % 2]))
        (root / f"{i}.txt").write_text(caption(i))
    return {}
