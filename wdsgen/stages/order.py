"""The order in which stages run, in a Loader and in a plain pipeline alike."""

from collections.abc import Container
from enum import IntEnum, auto

from wdsgen.runtime.errors import WdsgenError


class Place(IntEnum):
    """A position in the order of stages. Each stage declares its position as `Stage.place`."""

    READ_SHARDS = auto()
    BATCHING = auto()
    DECODE = auto()
    SAMPLE_LATENTS = auto()
    PICK_CAPTION = auto()
    REWRITE_CAPTIONS = auto()
    SHUFFLE_TAGS = auto()
    CFG_DROPOUT = auto()
    ENCODE_TEXT = auto()
    TOKENIZE = auto()
    NORMALIZE_SCORES = auto()

    @property
    def label(self) -> str:
        """The stages of this place, as messages name them."""
        if self is Place.BATCHING:
            return "bucket_batch (or pack_batch, group_by_prompt or k_repeat)"
        return self.name.lower()


_ADDED_BY = {"dropped": Place.CFG_DROPOUT, "text_valid": Place.TOKENIZE}
"""Batch keys that show which stage has run. A stage in a plain pipeline cannot see the stages before it."""


def places_passed(batch: Container[str]) -> list[Place]:
    """The places that a batch is known to have passed, judging by its keys."""
    return [place for key, place in _ADDED_BY.items() if key in batch]


def check_follows(place: Place, previous: Place) -> None:
    """Refuse a stage of `place` that comes after a stage of the place `previous`, if it belongs before it."""
    if place < previous:
        raise wrong_order(f"{place.label} must come before {previous.label}")


def wrong_order(problem: str) -> WdsgenError:
    order = ", ".join(place.label for place in Place)
    return WdsgenError(f"{problem}. Stages run in this order: {order}.")
