"""What a section reports."""

from dataclasses import dataclass, field

from benchmarks.timing import Median

RATE = "samples/s"
PREADV = "bare `preadv`"


@dataclass
class Row:
    """A figure or a result is a plain number, or a `Median`, whose range and setting the row takes over."""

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
    """For a contender with several settings, the one that its pilot chose."""
    panel: str | None = None
    """The workload under which the chart shows these figures."""
    ranges: dict[str, list[float]] = field(default_factory=dict)
    """For each figure that was measured in rounds, the range of its median."""
    result_range: list[float] | None = None
    rounds: int | None = None

    def __post_init__(self) -> None:
        measured = {name: one for name, one in self.figures.items() if isinstance(one, Median)}
        for name, median in measured.items():
            self.ranges[name] = median.range
            self.rounds = len(median.rounds)
            if median.setting:
                self.settings[name] = median.setting
        self.figures = self.figures | {name: float(median) for name, median in measured.items()}
        if isinstance(self.result, Median):
            self.result_range = self.result.range
            self.result = float(self.result)

    @property
    def met(self) -> bool | None:
        if self.result is None or (self.least is None and self.most is None):
            return None
        return (self.least is None or self.result >= self.least) and (
            self.most is None or self.result <= self.most
        )


def pair(rates: dict[str, Median], rival: str) -> dict[str, Median]:
    """Of a race's figures, wdsgen's and then one rival's, in the rounds that both ran."""
    rounds = min(len(rates[name].rounds) for name in ("wdsgen", rival))
    return {name: rates[name].first(rounds) for name in ("wdsgen", rival)}


def require(condition: object, fault: str) -> None:
    """A measurement of wrong data is worth nothing, so it fails its section."""
    if not condition:
        raise AssertionError(fault)
