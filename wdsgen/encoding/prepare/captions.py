"""The texts that `encode` embeds for a sample."""

from typing import Any

from wdsgen.codecs.caption_lists import listed_captions
from wdsgen.encoding.options import EncodeOptions
from wdsgen.plan.hashing import derive
from wdsgen.stages.captions.rewrite_captions import rewrite_captions
from wdsgen.stages.captions.shuffle_tags import shuffled_caption

_TRIES_PER_ORDER = 16
"""A few tags have only a few orders, so the search for new ones must end."""


class Captions:
    """Rewrites a sample's captions, and lists their tag orders."""

    def __init__(self, options: EncodeOptions) -> None:
        self._count, self._kept_tags = options.caption_variants, options.keep_tags
        self.rewrite = rewrite_captions(lower=options.lower, replace=options.replacements).rewrite

    def to_embed(self, caption: str, meta: Any, is_rewritten: bool = False) -> list[str]:
        """Distinct texts. The sample's own caption is first, unless it is empty and others are listed."""
        given = [text for text in (caption, *listed_captions(meta)) if text] or [""]
        texts = [text if is_rewritten and text == caption else self.rewrite(text) for text in given]
        return list(dict.fromkeys(order for text in texts for order in self._orders(text)))

    def rewritten_meta(self, meta: Any) -> Any:
        """The metadata with its listed captions rewritten, or None if that changes nothing."""
        if all(self.rewrite(text) == text for text in listed_captions(meta)):
            return None
        return meta | {
            "captions": [self.rewrite(one) if isinstance(one, str) else one for one in meta["captions"]]
        }

    def _orders(self, caption: str) -> list[str]:
        """The caption as it is, and then other orders of its tags. They follow from its text alone."""
        if self._count == 1:
            return [caption]
        seed, orders = derive(ascii(caption)), {caption: None}
        unshuffled = shuffled_caption(caption, seed, keep=len(caption), dropout=0)  # its spacing may differ
        for attempt in range(_TRIES_PER_ORDER * (self._count - 1)):
            order = shuffled_caption(caption, derive(seed, attempt), keep=self._kept_tags, dropout=0)
            orders.setdefault(caption if order == unshuffled else order)
            if len(orders) == self._count:
                break
        return list(orders)
