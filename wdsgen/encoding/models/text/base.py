"""What a lone text encoder and a pipeline's text encoders have in common."""

from typing import Any

import torch

from wdsgen.encoding.models.base import Model
from wdsgen.runtime.errors import WdsgenError

Embeddings = dict[str, torch.Tensor]
"""By batch key: `text` [B,L,D], a bool `mask` [B,L], and `pooled` [B,P] if the model pools."""


class TextModel(Model):
    """Turns captions into embeddings."""

    option = "text_encoder"
    replaces = ("text", "mask", "pooled")

    trims: bool
    """Whether the positions that the mask hides are left out of what is stored."""
    takes_one_caption = False
    """Whether a caption's values would depend on the others in its batch, or the model refuses a batch."""

    def __call__(self, captions: list[str]) -> tuple[Embeddings, list[bool]]:
        """The captions' embeddings, and for each caption whether it was cut."""
        raise NotImplementedError

    def cuts(self, caption: str) -> bool:
        """Whether the end of this caption is lost. The encoder runs only if its tokenizer cannot tell."""
        return self([caption])[1][0]

    @property
    def padded_length(self) -> int | None:
        """The number of tokens that a reader must pad the text to, if the denoiser expects that."""
        return None

    def null(self) -> Embeddings:
        """The conditioning of a sample that CFG dropout has dropped, as a batch of one sample."""
        return self([""])[0]

    def values(self) -> int:
        """Roughly how many numbers are stored for a caption."""
        raise NotImplementedError

    def _options_used(self) -> dict[str, Any]:
        captions = {"lower": self.options.lower, "replace": dict(self.options.replacements)}
        packing = {"text_dtype": self.options.text_dtype} if self.options.text_dtype else {}
        return super()._options_used() | captions | {"trim_text": self.trims} | packing

    def _checked(self, output: Any, count: int) -> Embeddings:
        """A model's output by batch key, with its shapes checked. A missing mask becomes all true."""
        batch = self._named(output, self.replaces, count)
        shape = batch["text"].shape
        mask = batch["mask"] = batch.get("mask", torch.ones(shape[:2])) != 0
        if len(shape) != 3 or mask.shape != shape[:2]:
            raise WdsgenError(
                f"The text_encoder gave text of shape {list(shape)} and a mask of {list(mask.shape)}. "
                "They must be [B, L, D] and [B, L]."
            )
        mask[:, 0] |= ~mask.any(dim=1)  # attention over no token at all gives NaN
        return batch


def exceeds(tokenizer: Any, caption: str, length: int) -> bool:
    """Whether the caption has more tokens than this."""
    return len(tokenizer(caption, truncation=True, max_length=length + 1)["input_ids"]) > length


def hidden_size(config: dict[str, Any]) -> int:
    """The width of a transformers model's text embeddings, or 768 if its config does not say."""
    config = config.get("text_config") or config
    return config.get("d_model") or config.get("hidden_size") or 768
