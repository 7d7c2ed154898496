"""Text that is made from a sample's pictures as well as its caption, as Qwen-Image-Edit's is."""

from typing import Any

from PIL import Image

from wdsgen.encoding.models.pipeline import Pipeline
from wdsgen.encoding.models.pretrained import config_of
from wdsgen.encoding.models.text.base import Embeddings, hidden_size
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.errors import WdsgenError

_TOKEN_SIDE = 28


class EditText(PipelineText):
    """Text encoders that also see pictures. So each sample needs a separate embedding and a separate null."""

    def __init__(self, options: EncodeOptions, pipeline: Pipeline) -> None:
        if options.text_length:
            raise WdsgenError(f"{pipeline.family.name} cuts no text. Leave out --text-length.")
        super().__init__(options, pipeline)

    def values(self) -> int:
        picture = (self.options.shown_side // _TOKEN_SIDE) ** 2 * hidden_size(config_of(self.given))
        values = super().values() + 2 * picture  # the null has the picture too
        return 2 * values if self.options.flip else values

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"pictures": self.options.describe_shown()}

    def embed(self, caption: str, pictures: list[Image.Image]) -> Embeddings:
        """Embed a single sample. The pipeline would show a list of pictures to every prompt of a batch."""
        image = pictures[0] if self._family.shows == "one" else pictures
        return self._embeddings(self._encode_prompt([caption], with_null=False, image=image))
