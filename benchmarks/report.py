"""The results as JSON, and as Markdown tables in the pages beside it."""

import json
import platform
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path

import psutil

from benchmarks.peers import PEERS
from benchmarks.rows import Row
from benchmarks.run import CORES
from benchmarks.sections import HEADLINES, SECTIONS

_PACKAGES = ("wdsgen", "webdataset", "torch", "numpy", "Pillow")
_ALSO = {
    "video": ("av",),
    "storage": ("s3fs",),
    "conversion": ("pyarrow", "h5py"),
    "waiting": ("diffusers", "transformers"),
    "encode": ("diffusers", "transformers"),
}
_PLACE = re.compile(r"(<!-- results: ([a-z ]+) -->\n).*?(<!-- end of results -->)", re.DOTALL)
_SUMMARY = re.compile(r"(<!-- summary -->\n).*?(<!-- end of summary -->)", re.DOTALL)
_BARE_PAGE = f"# Benchmarks\n\n<!-- results: {' '.join(SECTIONS)} -->\n<!-- end of results -->\n"


@dataclass
class Result:
    """One run of one section."""

    rows: list[Row]
    error: str | None
    seconds: float
    quick: bool
    hardware: str
    versions: dict[str, str]


Results = dict[str, Result]


def hardware() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = psutil.virtual_memory().total / 2**30
    return f"{CORES} cores of {model[1] if model else platform.machine()}, {memory:.0f} GiB of memory, Linux"


def versions(section: str) -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for name in (*_PACKAGES, *_ALSO.get(section, ())):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found | {name: peer.version for name, peer in PEERS.items() if peer.section == section}


def read_results(out: Path) -> Results:
    path = out / "results.json"
    stored = json.loads(path.read_text()) if path.exists() else {}
    for result in stored.values():
        result["rows"] = [Row(**{name: row[name] for name in row if name != "met"}) for row in result["rows"]]
    return {section: Result(**result) for section, result in stored.items()}


def write_results(out: Path, results: Results) -> None:
    """Write results.json, and fill the places that the pages in `out` mark for full tables or the summary."""
    out.mkdir(parents=True, exist_ok=True)
    results = {name: results[name] for name in SECTIONS if name in results}
    stored = {
        name: asdict(result) | {"rows": [asdict(row) | {"met": row.met} for row in result.rows]}
        for name, result in results.items()
    }
    (out / "results.json").write_text(json.dumps(stored, indent=1, ensure_ascii=False) + "\n")
    if not (out / "benchmarks.md").exists():
        (out / "benchmarks.md").write_text(_BARE_PAGE)

    def filled(place: re.Match[str]) -> str:
        return (
            place[1] + table({name: results[name] for name in place[2].split() if name in results}) + place[3]
        )

    for page in out.glob("*.md"):
        text = _PLACE.sub(filled, page.read_text())
        text = _SUMMARY.sub(lambda place: place[1] + summary(results) + place[2], text)
        if text != page.read_text():
            page.write_text(text)


def table(results: Results) -> str:
    """Every row of these sections, with all its figures, ranges and settings."""
    if not any(result.rows or result.error for result in results.values()):
        return ""
    lines = ["| work | figures | result | target | met |", "|---|---|--:|--:|---|"]
    for name, result in results.items():
        lines += [f"| {' | '.join(cells(row))} |" for row in result.rows]
        if result.error:
            lines.append(f"| The {name} section failed | {result.error.replace('|', '/')} | | | **no** |")
    notes = _machines(results)
    if rounds := sorted({row.rounds for result in results.values() for row in result.rows if row.rounds}):
        notes.insert(0, f"Medians of {' or '.join(map(str, rounds))} rounds, with the range in brackets.")
    return "\n".join(["", *lines, "", *notes, "", ""])


def summary(results: Results) -> str:
    """The headline rows and every missed target, each once and in brief."""
    headlines = ["| work | figures | result |", "|---|---|--:|"]
    missed = ["| work | result | target |", "|---|--:|--:|"]
    for name, result in results.items():
        for row in result.rows:
            work, _, outcome, target, _ = cells(row)
            if row.met is False:
                missed.append(f"| {work} | {outcome} | {target} |")
            elif row.work in HEADLINES.get(name, ()):
                headlines.append(f"| {work} | {_brief_figures(row)} | {outcome} |")
    verdicts = [row.met for result in results.values() for row in result.rows if row.met is not None]
    score = f"Of {len(verdicts)} targets, {verdicts.count(False)} are missed:"
    failures = [
        f"The {name} section failed: {result.error}" for name, result in results.items() if result.error
    ]
    return "\n".join(["", *headlines, "", score, "", *missed, "", *failures, *_machines(results), "", ""])


def _brief_figures(row: Row) -> str:
    return "; ".join(f"{name}: {number(value)} {row.unit}" for name, value in row.figures.items())


def _machines(results: Results) -> list[str]:
    """A line for each machine that the results come from, with the versions of its packages."""
    machines: dict[str, dict[str, None]] = {}
    for result in results.values():
        where = result.hardware + (", with `--quick`, so the figures mean nothing" if result.quick else "")
        machines.setdefault(where, {}).update(dict.fromkeys(map(" ".join, result.versions.items())))
    return [f"On {where}. {', '.join(names)}." for where, names in machines.items()]


def cells(row: Row) -> list[str]:
    figures = "; ".join(
        f"{name}: {number(value)} {row.unit}".strip() + _aside(row.ranges.get(name), row.settings.get(name))
        for name, value in row.figures.items()
    )
    bounds = [
        f"{sign} {bound:,g}{row.result_unit}"
        for sign, bound in (("≥", row.least), ("≤", row.most))
        if bound is not None
    ]
    result = "" if row.result is None else number(row.result) + row.result_unit + _aside(row.result_range)
    return [row.work, figures, result, ", ".join(bounds), {True: "yes", False: "**no**", None: ""}[row.met]]


def _aside(extremes: list[float] | None, setting: str | None = None) -> str:
    parts = []
    if extremes and extremes[0] != extremes[1]:
        parts.append((" to " if extremes[0] < 0 else "–").join(map(number, extremes)))
    if setting:
        parts.append(setting)
    return f" ({', '.join(parts)})" if parts else ""


def number(value: float) -> str:
    """Counts in full, and measurements to three digits."""
    if isinstance(value, int):
        return f"{value:,}"
    return (
        f"{float(f'{value:.3g}'):,.0f}"
        if abs(value) >= 99.95
        else f"{value:.{1 if abs(value) >= 10 else 2}f}"
    )
