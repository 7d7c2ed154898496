"""Captions to the arrays that a set stores for them."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from PIL import Image

from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.fitting import Fitter
from wdsgen.encoding.models.outputs import Arrays, Outputs
from wdsgen.encoding.models.pipeline import AbsentPipeline
from wdsgen.encoding.models.text.absent_text import AbsentText
from wdsgen.encoding.models.text.base import Embeddings, TextModel
from wdsgen.encoding.models.text.lone_encoder import TextEncoder
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText
from wdsgen.encoding.models.text.text_block import BlockText
from wdsgen.encoding.models.text.with_pictures import EditText
from wdsgen.encoding.options import EncodeOptions

_REMEMBERED_BYTES = 256 << 20
"""How much of the latest captions' embeddings is kept, so that equal captions are encoded once."""


class Embedded(NamedTuple):
    arrays: Arrays
    is_cut: bool


class Embedder:
    """Runs the text model that the options name. Every embedding of a caption is made here.

    Args:
        device: Where a model that is given by name runs. Default: the first GPU, or else the CPU.
    """

    def __init__(self, options: EncodeOptions, device: torch.device | str | int | None = None) -> None:
        self.model = _text_model(options)
        self.model.chosen_device = None if device is None else torch.device(device)
        self.outputs = Outputs()
        self._fitter = Fitter(self.model, 1 if self.model.takes_one_caption else options.samples_at_once)
        self._latest: OrderedDict[str, Embedded] = OrderedDict()
        self._remembered = 0

    @torch.inference_mode()
    def __call__(self, captions: Sequence[str], remembers: bool = True) -> dict[str, Embedded]:
        """The embedding of each distinct caption."""
        found = {text: self._latest[text] for text in captions if text in self._latest}
        # By length, since a batch is padded to its longest caption.
        new = sorted((text for text in dict.fromkeys(captions) if text not in found), key=len, reverse=True)

        def run(texts: Sequence[str]) -> list[Embedded]:
            embeddings, cut = self.model(list(texts))
            return list(map(Embedded, self._rows(embeddings), cut))

        found.update(zip(new, self._fitter.in_batches(new, run), strict=True))
        if remembers:
            self._remember(found)
        return found

    @torch.inference_mode()
    def null(self) -> Arrays:
        """The conditioning of a sample that CFG dropout has dropped."""
        return self._fitter.in_batches([""], lambda _: self._rows(self.model.null()))[0]

    @torch.inference_mode()
    def with_pictures(self, caption: str, pictures: list[Image.Image]) -> Arrays:
        """The embedding of a caption by a text model that looks at a sample's pictures."""
        model = self.model
        assert isinstance(model, EditText)
        return self._fitter.in_batches([caption], lambda _: self._rows(model.embed(caption, pictures)))[0]

    def _rows(self, embeddings: Embeddings) -> list[Arrays]:
        rows = self.outputs.rows(embeddings)
        if self.model.trims:
            for row in rows:
                row["text"], row["mask"] = row["text"][row["mask"]], row["mask"][row["mask"]]
        return rows

    def _remember(self, found: Mapping[str, Embedded]) -> None:
        for text, (arrays, is_cut) in found.items():
            if text not in self._latest:  # copied, or a row would keep its whole batch alive
                self._latest[text] = Embedded({key: array.copy() for key, array in arrays.items()}, is_cut)
                self._remembered += _size(arrays)
            self._latest.move_to_end(text)
        while self._remembered > _REMEMBERED_BYTES:
            self._remembered -= _size(self._latest.popitem(last=False)[1].arrays)


def _size(arrays: Arrays) -> int:
    return sum(array.nbytes + 256 for array in arrays.values())


def _text_model(options: EncodeOptions) -> TextModel:
    if isinstance(options.text_encoder, Absent):
        return AbsentText(options, options.text_encoder)
    if isinstance(options.model, AbsentPipeline):
        return AbsentText(options, options.model.part(TextModel.option))
    if options.model is None:
        return TextEncoder(options)
    if options.shows_pictures:
        return EditText(options, options.model)
    return (BlockText if options.model.family.block_outputs else PipelineText)(options, options.model)
