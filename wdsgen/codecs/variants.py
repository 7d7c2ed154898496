"""Variants of a field, of which a read draws one: a mirrored latent, another resolution, another caption.

A variant is a separate member, with tags after its field's stem: `latents@512px@flip.npy`, `text@c2.npy`.
"""

import re
from collections.abc import Container
from functools import lru_cache

FLIP = "@flip"

_TAGGED = re.compile(r"(.+?)((?:@\d+px)?(?:@flip)?(?:@c[1-9]\d*)?)")


def resolution_tag(resolution: int) -> str:
    return f"@{resolution}px"


def caption_tag(number: int) -> str:
    """A sample's first caption, number 0, has the plain fields."""
    return f"@c{number}" if number else ""


@lru_cache(4096)
def split_tags(key: str) -> tuple[str, str]:
    """Split a batch key or a stem such as "latents@flip" into "latents" and "@flip"."""
    match = _TAGGED.fullmatch(key)
    return (match[1], match[2]) if match else (key, "")


def is_variant(key: str) -> bool:
    return bool(split_tags(key)[1])


def is_caption_variant(key: str) -> bool:
    """Whether the key belongs to a second or later caption. Samples differ in how many they have."""
    return "@c" in split_tags(key)[1]


def chosen_key(
    key: str, stored: Container[str], resolution: str = "", flip: bool = False, caption: int = 0
) -> str:
    """Among the `stored` batch keys, the variant of `key` for a resolution's tag, a flip and a caption."""
    for tag in (resolution, FLIP if flip else "", caption_tag(caption)):
        if key + tag in stored:
            key += tag
    return key
