"""The one way that every contender is timed: in alternating rounds, of which the median counts."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

T = TypeVar("T")
Check = Callable[[Any], None]
Round = Callable[[float], float]
"""Works for at least so many seconds, and gives its rate."""

# Loaders may drop or pad a last batch.
TOLERANCE = 0.05
_CLOSE = 0.75
"""In a pilot, a setting with this share of the fastest one's rate is tried again."""


class Effort(NamedTuple):
    rounds: int = 5
    seconds: float = 1
    """The least that a round takes."""
    warm_up: float = 4
    """Seconds for a loader to reach its steady state, since workers may start in the background."""
    close_rounds: int = 15
    """For contenders whose ratio lies near a target."""


class Median(float):
    """A figure that keeps the rounds which it is the median of."""

    rounds: tuple[float, ...]
    setting: str = ""

    @classmethod
    def of(cls, rounds: Iterable[float]) -> Self:
        rounds = tuple(rounds)
        median = cls(statistics.median(rounds))
        median.rounds = rounds
        return median

    @property
    def range(self) -> list[float]:
        """Where the median of endless rounds lies, 9 times in 10. Of up to seven rounds, all of them."""
        ordered, count, outside = sorted(self.rounds), len(self.rounds), 0
        while 2 * sum(math.comb(count, below) for below in range(outside + 2)) <= 0.1 * 2**count:
            outside += 1
        return [ordered[outside], ordered[-1 - outside]]

    def first(self, rounds: int) -> Self:
        median = self.of(self.rounds[:rounds])
        median.setting = self.setting
        return median


def derived(formula: Callable[..., float], *figures: Median) -> Median:
    """The median of the formula of each round's figures, so that a drift between rounds cancels out."""
    return Median.of(formula(*one) for one in zip(*(figure.rounds for figure in figures), strict=False))


def ratio(ours: Median, theirs: Median) -> Median:
    return derived(lambda a, b: a / b, ours, theirs)


def percent(ours: Median, theirs: Median) -> Median:
    return derived(lambda a, b: 100 * a / b, ours, theirs)


def in_turns(contenders: Mapping[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """What each contender gives in each round. A round starts with the next contender."""
    names = list(contenders)
    found: dict[str, list[T]] = {name: [] for name in names}
    for number in range(rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            found[name].append(contenders[name]())
    return found


def medians(contenders: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, Median]:
    return {name: Median.of(found) for name, found in in_turns(contenders, rounds).items()}


def medians_by_figure(
    contenders: Mapping[str, Callable[[], Mapping[str, float]]], rounds: int
) -> dict[str, dict[str, Median]]:
    """For contenders that give several named figures a round: by figure, and then by contender."""
    found = in_turns(contenders, rounds)
    return {
        figure: {name: Median.of(one[figure] for one in found[name]) for name in found}
        for figure in next(iter(found.values()))[0]
    }


class Ready(NamedTuple):
    """A contender that has its setting, and is warm."""

    setting: str
    round: Callable[[], float]


Contender = Round | Mapping[str, Round] | Ready
"""A mapping has a round for each of its settings."""


def race(
    contenders: Mapping[str, Contender], effort: Effort, close: Collection[str] = ()
) -> dict[str, Median]:
    """Each contender's rate. Those that are `close` go on for more rounds."""
    field = {name: ready(contender, effort) for name, contender in contenders.items()}
    found = in_turns({name: one.round for name, one in field.items()}, effort.rounds)
    if len(staying := {name: one.round for name, one in field.items() if name in close}) > 1:
        for name, more in in_turns(staying, effort.close_rounds - effort.rounds).items():
            found[name] += more
    rates = {name: Median.of(rounds) for name, rounds in found.items()}
    for name, rate in rates.items():
        rate.setting = field[name].setting
    return rates


def ready(contender: Contender, effort: Effort) -> Ready:
    """None of what runs here is counted, so a setting that wins by luck gains nothing by it."""
    if isinstance(contender, Ready):
        return contender
    start = time.perf_counter()
    setting = _pilot(contender, effort) if isinstance(contender, Mapping) else ""
    chosen = contender[setting] if setting else contender
    left = effort.warm_up - (time.perf_counter() - start)
    if left > 0 or not setting:
        chosen(left)
    return Ready(setting, partial(chosen, effort.seconds))


def _pilot(settings: Mapping[str, Round], effort: Effort) -> str:
    trials = {name: partial(one, effort.seconds / 4) for name, one in settings.items()}
    rates = {}
    for name, trial in trials.items():
        start = time.perf_counter()
        rates[name] = trial()
        if time.perf_counter() - start < 2 * effort.seconds:  # so short that starting up was much of it
            rates[name] = trial()
    close = {name: trials[name] for name in trials if rates[name] >= _CLOSE * max(rates.values())}
    found: dict[str, list[float]] = {name: [rates[name]] for name in close}
    deadline = time.perf_counter() + 4 * effort.seconds
    while len(close) > 1 and time.perf_counter() < deadline:
        for name, trial in close.items():
            found[name].append(trial())
    return max(found, key=lambda name: statistics.median(found[name]))


def repeating(epoch: Callable[[], int]) -> Round:
    """Rounds of whole epochs. `epoch` runs one, and gives its number of samples."""

    def rate(seconds: float) -> float:
        start, samples = time.perf_counter(), 0
        while not samples or time.perf_counter() < start + seconds:
            samples += epoch()
        return samples / (time.perf_counter() - start)

    return rate


def reading(batches: Callable[[], Iterable[Any]], count: int, check: Check) -> Round:
    """Rounds of a loader's epochs. Its very first batch is checked, which is before any counted round."""
    unused = [check]
    return repeating(lambda: read_epoch(batches(), count, unused.pop() if unused else None))


def read_epoch(batches: Iterable[Any], count: int, check: Check | None = None) -> int:
    """Take every batch, and check the first. Gives the number of samples."""
    delivered = 0
    for batch in batches:
        if check and not delivered:
            check(batch)
        delivered += len(batch["latents" if "latents" in batch else "video" if "video" in batch else "image"])
    if abs(delivered - count) > TOLERANCE * count:
        raise AssertionError(f"An epoch delivered {delivered} of {count} samples.")
    return min(delivered, count)


def seconds_of(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
