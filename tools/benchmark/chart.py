"""The chart of the race on both latent workloads."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, StrMethodFormatter

from tools.benchmark.report import Results, number
from tools.benchmark.workloads import WORKLOADS

_OURS, _OTHERS, _INK, _FAINT = "#1f6feb", "#b4bcc6", "#1f2328", "#656d76"


def draw(results: Results, path: Path) -> None:
    """All of its figures are from one run: that of the peers or, failing that, of the latents."""
    for result in (results[name] for name in ("peers", "latents") if name in results):
        panels: dict[str, dict[str, float]] = {}
        for row in result.rows:
            for name, rate in row.figures.items() if row.panel else ():
                rates = panels.setdefault(row.panel, {})
                rates[name] = max(rate, rates.get(name, 0))
        if len(panels) == len(WORKLOADS) and all("raw read" in rates for rates in panels.values()):
            break
    else:
        return
    figure = Figure(figsize=(10, 1.7 + 0.32 * max(map(len, panels.values()))), dpi=150, layout="constrained")
    figure.get_layout_engine().set(w_pad=0.15, h_pad=0.08)
    for axes, (name, rates) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        axes.set_title(
            f"{WORKLOADS[name].title}, batch {WORKLOADS[name].batch_size}", loc="left", weight="bold", size=11
        )
        _bars(axes, rates)
    caption = f"Samples a second, shuffled and collated, from a warm page cache. {result.hardware}."
    figure.supxlabel(caption + " A quick run." * result.quick, size=9, color=_FAINT)
    figure.savefig(path, metadata={"Software": None})


def _bars(axes: Axes, rates: dict[str, float]) -> None:
    raw = rates.pop("raw read")
    names = sorted(rates, key=rates.get)
    bars = axes.barh(
        names,
        [rates[name] for name in names],
        0.66,
        color=[_OURS if name == "wdsgen" else _OTHERS for name in names],
    )
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, [number(rates[name]) for name in names], padding=4, size=9, color=_INK, bbox=backing)
    axes.axvline(raw, color=_FAINT, linestyle=(0, (4, 3)), linewidth=1)
    label = f"raw read of the files\n{number(raw)}"
    axes.annotate(
        label,
        (raw, -0.35),
        (-5, 0),
        textcoords="offset points",
        ha="right",
        va="bottom",
        size=9,
        color=_FAINT,
    )
    axes.set_xlim(0, max(1.03 * raw, 1.2 * max(rates.values())))
    axes.xaxis.set_major_locator(MaxNLocator(4))
    axes.xaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    axes.tick_params("x", colors=_FAINT, labelsize=8)
    axes.tick_params("y", length=0, labelcolor=_INK)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color(_OTHERS)
