"""ERNIE-Image. Captions are embedded as they are, without its prompt enhancer."""

from functools import partial
from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.vae import scaling


def _is_cut(pipeline: Any, caption: str, length: int) -> bool:
    return len(pipeline.tokenizer(caption)["input_ids"]) > pipeline.tokenizer.model_max_length


ERNIE_IMAGE = Family(
    name="ERNIE-Image",
    repository="baidu/ERNIE-Image-Turbo",
    pipeline="ErnieImagePipeline",
    twins=("ErnieImageModularPipeline",),
    outputs=("text",),
    is_cut=_is_cut,
    normalise=partial(scaling.batch_norm, eps=1e-5),  # the pipeline ignores the eps in the VAE's config
    ignores_padding=True,
    folds_patches=True,
    stores_std=False,
)
