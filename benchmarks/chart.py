"""The chart of the race on both latent workloads."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from benchmarks.report import Result, number
from benchmarks.rows import PREADV
from benchmarks.workloads import WORKLOADS

_OURS, _OTHERS, _INK, _FAINT = "#1f6feb", "#b4bcc6", "#1f2328", "#656d76"


class _Bar(NamedTuple):
    median: float
    least: float
    most: float


def draw(result: Result, path: Path) -> None:
    """Save the chart at `path`. Nothing is drawn if the result lacks a workload."""
    panels: dict[str, dict[str, _Bar]] = {}
    for row in result.rows:
        if row.panel:
            for name, rate in row.figures.items():
                panels.setdefault(row.panel, {})[name] = _Bar(rate, *row.ranges[name])
    if len(panels) < len(WORKLOADS):
        return
    figure = Figure(figsize=(10, 1.7 + 0.32 * max(map(len, panels.values()))), dpi=150, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)
    for axes, (name, rates) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.set_title(
            f"{WORKLOADS[name].title}, batch {WORKLOADS[name].batch_size}", loc="left", weight="bold", size=11
        )
        _bars(axes, rates)
    rounds = " or ".join(map(str, sorted({row.rounds or 0 for row in result.rows})))
    caption = (
        "Samples a second, shuffled and collated, from a warm page cache.\n"
        f"Medians of {rounds} alternating rounds with their ranges, on {result.hardware}."
    )
    if result.quick:
        caption += " A quick run."
    figure.supxlabel(caption, size=9, color=_FAINT)
    figure.savefig(path, metadata={"Software": None})


def _bars(axes: Axes, rates: dict[str, _Bar]) -> None:
    names = sorted(rates, key=rates.get)
    medians, least, most = np.array([rates[name] for name in names]).T
    axes.barh(
        [name.replace("`", "") for name in names],
        medians,
        0.66,
        color=[{"wdsgen": _OURS, PREADV: "white"}.get(name, _OTHERS) for name in names],
        edgecolor=[_OURS if name == "wdsgen" else _OTHERS for name in names],
        xerr=[medians - least, most - medians],
        error_kw={"ecolor": _INK, "elinewidth": 0.8, "capsize": 2, "capthick": 0.8},
    )
    for place, (median, end) in enumerate(zip(medians, most, strict=True)):
        axes.annotate(
            number(median), (end, place), (5, 0), textcoords="offset points", va="center", size=9, color=_INK
        )
    axes.set_xlim(0, 1.22 * most.max())
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.tick_params("x", colors=_FAINT, labelsize=8)
    axes.tick_params("y", length=0, labelcolor=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_OTHERS)
