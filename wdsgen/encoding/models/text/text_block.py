"""Captions to embeddings, through the text block of a modular pipeline."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from wdsgen.encoding.models.pretrained import library, quiet
from wdsgen.encoding.models.text.base import Embeddings
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText
from wdsgen.runtime.errors import WdsgenError, cause_of

_NOT_SETTINGS = ("num_images_per_prompt", "num_videos_per_prompt", "prompt", "negative_prompt")
_TRIALS = ["a cat", "a small brown dog that sleeps on a red mat, in the light of a window"]


class BlockText(PipelineText):
    """The text encoders of a family that has no `encode_prompt`.

    The parts are loaded as any pipeline's are. diffusers' own loading would only log a part that fails.
    """

    _is_checked = False

    def __call__(self, captions: list[str]) -> tuple[Embeddings, list[bool]]:
        self._check()
        return super().__call__(captions)

    def null(self) -> Embeddings:
        self._check()
        return super().null()

    def _without_padding(self) -> AbstractContextManager[None]:
        # An unlisted family may attend to padding that its encoder masks.
        return super()._without_padding() if self._family.is_listed else nullcontext()

    def _check(self) -> None:
        """Refuse an unlisted family unless a caption gets the same rows in a batch as alone."""
        if self._family.is_listed or self._is_checked:
            return
        self.loaded  # noqa: B018 (a part that cannot be loaded is no fault of the block)
        try:
            together = self._kept_rows(_TRIALS)
            alone = [self._kept_rows([caption])[0] for caption in _TRIALS]
            fault = None if all(map(_are_close, together, alone)) else "gives a caption other text in a batch"
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # a block that we have never seen may raise anything
            fault = f"fails on plain captions ({cause_of(error)})"
        if fault:
            raise WdsgenError(
                f"wdsgen does not know {self._family.name}, and its text block {fault}. "
                "Pass a function as text_encoder in Python."
            )
        self._is_checked = True

    def _kept_rows(self, captions: list[str]) -> list[torch.Tensor]:
        batch = self._embeddings(self._encode_prompt(captions, with_null=False))
        return [
            text[mask.to(text.device)].float()
            for text, mask in zip(batch["text"], batch["mask"], strict=True)
        ]

    def _block(self) -> Any:
        blocks = getattr(library("diffusers"), self._pipeline.kind.default_blocks_name)()
        return blocks.sub_blocks["text_encoder"]

    def _inference_settings(self) -> dict[str, Any]:
        inputs = [one for one in self._block().inputs if one.name and one.name not in _NOT_SETTINGS]
        return {one.name: one.default for one in inputs if one.default is not None}

    def _encode_prompt(self, captions: list[str], with_null: bool, **further: Any) -> dict[str, Any]:
        outputs = self._family.block_outputs
        captions = [caption or self._family.empty_caption for caption in captions]
        prompt = captions[0] if self.takes_one_caption else list(captions)
        with quiet():
            state = self.loaded(prompt=prompt, **self._settings, **further)
        return {key: state.get(name) for key, name in outputs.items()}

    def _assemble(self) -> Any:
        parts = self._loaded_parts()
        with quiet():
            pipeline = self._pipeline.kind(blocks=self._block())
            settings = {
                name: value for name, value in self._pipeline.index.items() if name in pipeline.config
            }
            settings = {name: value for name, value in settings.items() if name not in pipeline.components}
            pipeline.update_components(**settings | parts)
        vars(pipeline).setdefault("transformer", None)  # some pipelines' properties look at it
        if guider := getattr(pipeline, "guider", None):
            guider.disable()  # it would have every batch's negative prompt encoded too
        return pipeline


def _are_close(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they agree up to the rounding of a model that runs in 16 bits."""
    return first.shape == second.shape and bool((first - second).norm() <= 0.05 * second.norm())
