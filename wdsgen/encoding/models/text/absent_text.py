"""The text model of a set, where that model is not at hand."""

from typing import Any

from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.text.base import Embeddings, TextModel
from wdsgen.encoding.options import EncodeOptions

_USUAL_VALUES = 77 * 768


class AbsentText(TextModel):
    """It is described as the set describes it, but with today's options. Running it is an error."""

    def __init__(self, options: EncodeOptions, absent: Absent) -> None:
        super().__init__(options, absent)
        self.trims = options.trim_text if options.model is None else options.model.family.ignores_padding

    def values(self) -> int:
        return _USUAL_VALUES

    def describe(self) -> dict[str, Any]:
        about, options = super().describe(), self.options
        if options.text_length and "max_tokens" in about:
            about["max_tokens"] = options.text_length
        if options.text_length and "settings" in about:
            about["settings"] = about["settings"] | {"max_sequence_length": options.text_length}
        if options.mask_padding is not None and "mask_padding" in about:
            about["mask_padding"] = options.mask_padding
        if options.shows_pictures:
            about["pictures"] = options.describe_shown()
        return about

    def __call__(self, captions: list[str]) -> tuple[Embeddings, list[bool]]:
        return self.loaded(captions)
