"""A conversion's options as a manifest records them, and as they go into its samples' hashes."""

from collections.abc import Mapping
from dataclasses import Field
from typing import Any

_COMMON = "shard_size seed shuffle split dtype image_format max_side encoding"
_BY_KIND = {
    "folder": (
        "image_column caption_columns labels label_column splits images references extensions side_images "
        "metadata"
    ),
    "captions-csv": "image_column caption_columns splits images references",
    "parquet": "image_column caption_columns labels label_column images references label_map max_files",
    "kohya": "caption_extension alpha_mask reg_dir balance_reg",
    "hdf5": "latents moments latent_scale latent_shift",
    "latent-shards": "max_text_tokens",
    "noise-scores": "model_type embedding_key mask_key text_length max_prompts split_seed split_ratios",
    "prompts": "prompt_key",
}
_ENCODE = (
    "model only vae text_encoder tokenizer teacher teacher_patch size aspect_buckets resolutions "
    "reference_size frames fps flip caption_variants keep_tags batch_size model_dtype text_length trim_text "
    "mask_padding lower replace keep_images"
)


def stored_options(
    kind: str, is_encode: bool, values: Mapping[str, Any], options: Mapping[str, Field[Any]]
) -> dict[str, Any]:
    """The options that format 2 has, in its order, and then any later one that differs from its default.

    So a new option changes no hash of a set that does not use it. Never edit the lists above.
    """
    names = f"{_COMMON} {_BY_KIND.get(kind, '')} {_ENCODE if is_encode else ''}".split()
    later = [
        name
        for name, option in sorted(options.items())
        if name not in names and option.metadata["affects"] != "nothing" and values[name] != option.default
    ]
    return {"from": kind} | {name: values[name] for name in (*names, *later)}
