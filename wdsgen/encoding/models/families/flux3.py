"""FLUX.3."""

from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling
from wdsgen.encoding.prepare import references


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    messages = [{"role": "user", "content": caption}]
    text = pipeline.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    return len(pipeline.tokenizer.tokenizer(text)["input_ids"]) > length


FLUX3 = Family(
    name="FLUX.3",
    repository="black-forest-labs/flux-3-image-klein",
    pipeline="Flux3ModularPipeline",
    twins=("Flux3DistilledModularPipeline",),
    block_outputs={"text": "prompt_embeds"},
    takes_one_caption=True,
    is_cut=_is_cut,
    # All of a caption's padding tokens have one position and see only the caption, so their rows are equal.
    repeats_padding=True,
    normalise=scaling.batch_norm,
    resize_reference=references.flux2,
    folds_patches=True,
    stores_std=False,
)
