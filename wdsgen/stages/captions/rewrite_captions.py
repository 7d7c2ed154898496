"""Lower-casing and trigger words."""

import re
from collections.abc import Mapping
from typing import Any

from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.base import BatchStage, Context, Inputs
from wdsgen.stages.order import Place


class rewrite_captions(BatchStage):
    """Lower-cases `caption`, and replaces words in it.

    It refuses batches with cached text embeddings. For those, give `lower` and `replace` to `encode`.

    Args:
        lower: Lower-case the caption. Replacements keep their case.
        replace: Maps whole words, matched in any letter case, to their replacements. Both are literal text.
    """

    stored_name = "rewrite_captions"
    place = Place.REWRITE_CAPTIONS
    requires = ("caption",)

    def __init__(self, *, lower: bool = False, replace: Mapping[str, str] | None = None) -> None:
        super().__init__()
        replace = replace or {}
        if not isinstance(replace, Mapping) or not all(
            word and isinstance(word, str) and isinstance(text, str) for word, text in replace.items()
        ):
            raise WdsgenError(
                f'replace must map words to text, as in {{"TOK": "<s0><s1>"}}, not {replace!r}.'
            )
        self._lower = lower
        words = sorted(replace, key=len, reverse=True)
        self._replacements = [replace[word] for word in words]
        choices = "|".join(f"({re.escape(word)})" for word in words)
        self._pattern = re.compile(rf"(?<!\w)(?:{choices})(?!\w)", re.IGNORECASE) if words else None

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        if self._lower or self._pattern:
            self._refuse_cached_text(inputs, "Give --replace and --lower to `wdsgen encode` instead")

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        return {"caption": list(map(self.rewrite, batch["caption"]))}

    def rewrite(self, caption: str) -> str:
        case = str.lower if self._lower else str
        if self._pattern is None:
            return case(caption)
        # Words are found first, since lower-casing can change them: İ becomes two characters.
        pieces, end = [], 0
        for match in self._pattern.finditer(caption):
            pieces.append(case(caption[end : match.start()]))
            pieces.append(self._replacements[(match.lastindex or 1) - 1])  # each word is a group
            end = match.end()
        return "".join([*pieces, case(caption[end:])])
