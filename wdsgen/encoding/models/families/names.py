"""The short names that `--model` takes for a family, and the repositories that they stand for."""

import os
import re
from typing import Any

from wdsgen.encoding.models.families.family import Family
from wdsgen.encoding.models.families.registry import FAMILIES

_OTHER_SPELLINGS = (
    ("imagetovideo", "i2v"),
    ("stablediffusion", "sd"),
    ("^flux2klein", "klein"),
    ("^flux1?kontext", "kontext"),
    ("^flux1", "flux"),
    ("^sd15$", "sd"),
    ("^wan21$", "wan"),
    ("^wan2[12](?=.*b$)", "wan"),
)


def short_name(family: Family) -> str:
    return family.name.replace("Σ", "sigma").lower().replace("image-to-video", "i2v").replace(" ", "-")


def repositories_named(name: Any) -> tuple[Family, list[str]] | None:
    """The family with this short name, and the repositories that it may mean. None for any other name.

    A pipeline's folder of the same name goes first.
    """
    if not isinstance(name, str) or "/" in name or name.startswith("."):
        return None
    if any(os.path.isfile(os.path.join(name, f"{kind}model_index.json")) for kind in ("", "modular_")):
        return None
    for family in FAMILIES:
        if _plain(name) == _plain(short_name(family)):
            return family, [one for one in (family.repository, *family.variants.values()) if one]
        for variant, repository in family.variants.items():
            if _plain(name) == _plain(short_name(family) + variant):
                return family, [repository]
    return None


def _plain(name: str) -> str:
    name = re.sub("[^a-z0-9]", "", name.upper().replace("Σ", "sigma").lower())
    for pattern, usual in _OTHER_SPELLINGS:
        name = re.sub(pattern, usual, name)
    return name
