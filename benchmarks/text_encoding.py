"""A whole `encode --model` of captions, against the pipeline's own `encode_prompt` on the same captions.

The pipeline is Wan's, with an encoder of T5-small's size and random weights. The captions have 5 to 120
words, most of them short. Both sides are given the pipeline loaded, and batches of 16.
"""

from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
import transformers

import wdsgen
from benchmarks.timing import medians, seconds_of

_WORDS = [f"word{number}" for number in range(1000)]
_BATCH_SIZE, _LENGTH = 16, 512


def measure(scratch: Path, rounds: int, *, quick: bool = False) -> dict[str, float]:
    """Captions a second of "wdsgen" and of "the pipeline"."""
    captions = mixed_captions(2 if quick else 128)
    (scratch / "prompts.txt").write_text("\n".join(captions))
    pipeline = wan_pipeline().to("cuda" if torch.cuda.is_available() else "cpu")
    # Every batch of the pipeline takes the same time, as all are padded to one length.
    first = captions[:_BATCH_SIZE]

    @torch.inference_mode()
    def bare() -> torch.Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": _LENGTH}
        return pipeline.encode_prompt(first, **options)[0].cpu()

    def encode() -> None:
        options = {"model": pipeline, "only": "text", "shuffle": False, "overwrite": True}
        wdsgen.encode(scratch / "prompts.txt", scratch / "text", **options)

    expected = bare()  # also the warm-up
    rates = medians(
        {
            "wdsgen": lambda: len(captions) / seconds_of(encode),
            "the pipeline": lambda: len(first) / seconds_of(bare),
        },
        rounds,
    )
    dataset = wdsgen.Dataset(scratch / "text")
    found = torch.stack([dataset[number]["text"] for number in range(len(first))])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    return rates


def mixed_captions(count: int) -> list[str]:
    random = np.random.default_rng(0)
    lengths = random.lognormal(np.log(25), 0.8, count).clip(5, 120).astype(int)
    return [" ".join(random.choice(_WORDS, length)) for length in lengths]


def wan_pipeline() -> diffusers.WanPipeline:
    torch.manual_seed(0)
    numbers = {word: number for number, word in enumerate(["<pad>", *_WORDS])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(numbers, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>")
    encoder = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(numbers))).eval()
    return diffusers.WanPipeline(tokenizer=tokenizer, text_encoder=encoder, vae=None, scheduler=None)
