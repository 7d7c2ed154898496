"""Small sets, and the two ways to run stages on one."""

import json

import numpy as np
import torch
import webdataset as wds
from PIL import Image

import wdsgen

WORDS = ["[UNK]", "<|endoftext|>", "a", "photo", "of", "cat", "dog", "number", "<|", "|>", "endoftext"]
WORDS += [str(number) for number in range(40)]


def write(dest, samples, **options):
    with wdsgen.Writer(dest, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return wdsgen.Dataset(dest, options.get("split", "train"))


def in_a_loader(dataset, *stages):
    return wdsgen.Loader(dataset, *stages, processes=False)


def in_a_plain_pipeline(dataset, *stages):
    shards = wds.SimpleShardList(dataset.urls)
    return wds.DataPipeline(
        shards, wds.split_by_worker, wdsgen.read_shards(), wds.shuffle(10, seed=0), *stages
    )


def numbered(samples):
    return [sample | {"__key__": str(i)} for i, sample in enumerate(samples)]


def rows(batches):
    """Each valid sample of the batches, as a dict."""
    return [
        {key: value if isinstance(value, int) else value[i] for key, value in batch.items()}
        for batch in batches
        for i in batch["valid"].nonzero()[:, 0].tolist()
    ]


def keys(batches):
    return [row["__key__"] for row in rows(batches)]


def plain(value):
    """Batches as values that == compares."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def randn(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def picture(seed, width, height):
    """Smooth, and like no other seed's."""
    coarse = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BILINEAR)


def pixels(image):
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def write_tokenizer(folder):
    """A word for a token. It pads, cuts and adds an end by itself, none of which may reach our ids."""
    end = {"id": 1, "content": WORDS[1], "special": True}
    end |= dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    sequence, last = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": WORDS[1], "type_id": 0}}
    definition = {
        "version": "1.0",
        "truncation": {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0},
        "padding": {
            "strategy": {"Fixed": 30},
            "direction": "Right",
            "pad_to_multiple_of": None,
            "pad_id": 0,
            "pad_type_id": 0,
            "pad_token": WORDS[0],
        },
        "added_tokens": [end],
        "normalizer": None,
        "pre_tokenizer": {"type": "Whitespace"},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [sequence, last],
            "pair": [sequence, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {WORDS[1]: {"id": WORDS[1], "ids": [1], "tokens": [WORDS[1]]}},
        },
        "decoder": None,
        "model": {
            "type": "WordLevel",
            "vocab": {word: i for i, word in enumerate(WORDS)},
            "unk_token": WORDS[0],
        },
    }
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(definition))
    return path


class Several(torch.utils.data.IterableDataset):
    """Pipelines that share one start of a DataLoader's workers."""

    def __init__(self, pipelines):
        self.pipelines = pipelines

    def __iter__(self):
        yield [list(pipeline) for pipeline in self.pipelines]
