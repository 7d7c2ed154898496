"""Captions to embeddings, through the text block of a modular pipeline."""

from typing import Any

from wdsgen.encoding.models.pretrained import library, quiet
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText

_NOT_SETTINGS = ("num_images_per_prompt", "num_videos_per_prompt")


class BlockText(PipelineText):
    """The text encoders of a family that has no `encode_prompt`.

    The parts are loaded as any pipeline's are. diffusers' own loading would only log a part that fails.
    """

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
        if guider := getattr(pipeline, "guider", None):
            guider.disable()  # it would have every batch's negative prompt encoded too
        return pipeline
