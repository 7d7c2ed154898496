"""A sample's several captions, which its metadata lists."""

from collections.abc import Mapping
from typing import Any

from wdsgen.runtime.errors import WdsgenError

CAPTIONS = "captions"


def listed_captions(meta: Any) -> list[str]:
    """The texts under "captions" in a sample's metadata."""
    listed = meta.get(CAPTIONS) if isinstance(meta, Mapping) else None
    return [text for text in listed if isinstance(text, str) and text] if isinstance(listed, list) else []


def with_captions(meta: Any, captions: list[str]) -> dict[str, Any]:
    if not isinstance(meta, Mapping | None):
        raise WdsgenError("its metadata is no JSON object, so it cannot list captions")
    return {**(meta or {}), CAPTIONS: captions}


def with_caption_replaced(meta: Any, old: str | None, new: str) -> dict[str, Any] | None:
    """The metadata with `new` first in its list, in place of `old`. None if it lists no captions."""
    listed = listed_captions(meta)
    if not listed:
        return None
    others = [text for text in listed if text not in (old, new)]
    return with_captions(meta, [new, *others] if new else others)
