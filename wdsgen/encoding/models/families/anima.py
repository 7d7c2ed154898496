"""Anima. Its text conditioner may be trained, so what is stored is that conditioner's input."""

from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling


def _pad_ids(pipeline: Any, output: dict[str, Any]) -> dict[str, Any]:
    """Give all captions' T5 ids one length. They then take as much room as a few rows of the text."""
    ids, mask = output["text_t5_ids"], output["text_t5_mask"].bool()
    padded = ids.new_zeros(len(ids), output.pop("length"))
    kept = mask.new_zeros(padded.shape)
    padded[:, : ids.shape[1]], kept[:, : ids.shape[1]] = ids * mask, mask
    return output | {"text_t5_ids": padded.int(), "text_t5_mask": kept}


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    tokenizers = pipeline.tokenizer, pipeline.t5_tokenizer
    return any(len(tokenizer(caption)["input_ids"]) > length for tokenizer in tokenizers)


ANIMA = Family(
    name="Anima",
    repository="circlestone-labs/Anima-Base-v1.0-Diffusers",
    pipeline="AnimaModularPipeline",
    block_outputs={
        "text": "qwen_prompt_embeds",
        "mask": "qwen_attention_mask",
        "text_t5_ids": "t5_input_ids",
        "text_t5_mask": "t5_attention_mask",
        "length": "max_sequence_length",
    },
    finish_text=_pad_ids,
    is_cut=_is_cut,
    normalise=scaling.channel_statistics,
    other_tokenizers=("t5_tokenizer",),
    ignores_padding=True,
)
