"""One of several captions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from wdsgen.read.dataset import Dataset
from wdsgen.stages.base import BatchStage, Context


class pick_caption(BatchStage):
    """Sets `caption` to one of the texts under "captions" in each sample's `meta`, drawn anew each epoch.

    A sample without that list keeps its caption.
    """

    _precedes: ClassVar = {"dropped": "cfg_dropout", "text_valid": "tokenize"}

    def __init__(self, *, seed: int = 0) -> None:
        super().__init__(seed)

    def _bind(self, datasets: Sequence[Dataset], keys: Collection[str]) -> None:
        self._require("caption", keys)
        if any("meta" in dataset.fields for dataset in datasets):
            self._require("meta", keys)

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        self._require("caption", batch)
        captions = list(batch["caption"])
        for i, (meta, draw) in enumerate(zip(batch.get("meta", ()), self._draw(context), strict=False)):
            listed = meta.get("captions") if isinstance(meta, Mapping) else None
            if isinstance(listed, list) and (
                texts := [text for text in listed if isinstance(text, str) and text]
            ):
                captions[i] = texts[int(draw * len(texts))]
        return {"caption": captions}
