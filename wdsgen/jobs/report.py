"""What a conversion tells its caller."""

from collections.abc import Callable
from dataclasses import dataclass, field

Progress = Callable[[int, int], None]
"""Is given the work done and the work in all, in about the bytes that it takes."""


@dataclass
class Report:
    """The result of a call that writes or changes a set."""

    kind: str
    """The source's layout, or else "add", "remove" or "compact"."""
    dest: str
    """The set's folder or URL."""
    samples: dict[str, int]
    """How many samples each split has."""
    shards: int
    """How many tars the set has."""
    size: int
    """Of the shards, in bytes."""
    skipped: int = 0
    """Unusable samples that were left out. `.wdsgen/skipped.jsonl` lists them."""
    counts: dict[str, int] = field(default_factory=dict)
    """All else that is worth knowing, such as {"hidden files ignored": 2, "images encoded": 5}."""
    reused: int = 0
    """The shards that an earlier run had finished."""
    seconds: float = 0.0
    """How long the call took."""
    version: int | None = None
    """The set's version now. None in a dry run, where `samples` and `size` can be estimates."""
    changes: dict[str, int] = field(default_factory=dict)
    """In a set that was there: how many samples were "added", "replaced", "removed" and so on."""
    notes: list[str] = field(default_factory=list)
    """How the source was read, and what was left unread."""
