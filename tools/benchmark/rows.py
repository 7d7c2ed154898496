"""What a section reports."""

from dataclasses import dataclass, field

RATE = "samples/s"


@dataclass
class Row:
    work: str
    figures: dict[str, float]
    unit: str
    """Of the figures."""
    result: float | None = None
    """What the target is about: mostly a ratio of two figures, which one run measured."""
    result_unit: str = "×"
    least: float | None = None
    most: float | None = None
    settings: dict[str, str] = field(default_factory=dict)
    """For a figure that is the best of several trials, the winner's."""
    panel: str | None = None
    """The workload under which the chart shows these figures."""

    @property
    def met(self) -> bool | None:
        if self.result is None or (self.least is None and self.most is None):
            return None
        return (self.least is None or self.result >= self.least) and (
            self.most is None or self.result <= self.most
        )


def require(condition: object, fault: str) -> None:
    """A measurement of wrong data is worth nothing, so it fails its section."""
    if not condition:
        raise AssertionError(fault)
