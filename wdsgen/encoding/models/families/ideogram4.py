"""Ideogram 4."""

from bisect import bisect_right
from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.runtime.errors import WdsgenError


def _count_tokens(pipeline: Any, caption: str) -> int:
    messages = [{"role": "user", "content": [{"type": "text", "text": caption}]}]
    text = pipeline.tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    return len(pipeline.tokenizer(text, add_special_tokens=False)["input_ids"])


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    return _count_tokens(pipeline, caption) > length


def _cut(pipeline: Any, caption: str, length: int) -> str:
    """The start of a caption that fits. The pipeline cuts nothing, and raises on a long caption."""
    if not _is_cut(pipeline, caption, length):
        return caption
    fitting = bisect_right(range(len(caption)), length, key=lambda n: _count_tokens(pipeline, caption[:n]))
    if not fitting:
        raise WdsgenError(f"Ideogram 4's template alone has over {length} tokens. Raise --text-length.")
    return caption[: fitting - 1]


def _arguments(pipeline: Any, captions: list[str], length: int) -> dict[str, Any]:
    """Ask for no rows for a picture, and for no more padding than the batch needs: it changes no value."""
    captions = [_cut(pipeline, caption, length) for caption in captions]
    longest = max(_count_tokens(pipeline, caption) for caption in captions)
    return {"prompt": captions, "max_sequence_length": longest, "grid_h": 0, "grid_w": 0}


def _text_and_mask(pipeline: Any, output: dict[str, Any]) -> dict[str, Any]:
    # The pipeline widens the encoder's values to float32, which would only double their size.
    return {"text": output["text"].to(pipeline.text_encoder.dtype), "mask": output["roles"] != 0}


IDEOGRAM4 = Family(
    name="Ideogram 4",
    repository="ideogram-ai/ideogram-v4",
    pipeline="Ideogram4Pipeline",
    twins=("Ideogram4ModularPipeline",),
    outputs=("text", "positions", "segments", "roles"),
    text_arguments=_arguments,
    finish_text=_text_and_mask,
    is_cut=_is_cut,
    normalise=scaling.batch_norm,
    ignores_padding=True,
    folds_patches=True,
    folds_channels_last=True,
    stores_std=False,
)
