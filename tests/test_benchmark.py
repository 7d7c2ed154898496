import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import __main__ as program
from benchmarks import report
from benchmarks.rows import Row, pair
from benchmarks.run import Run
from benchmarks.sections import HEADLINES, latents
from benchmarks.timing import Effort, Median, race, ratio
from benchmarks.workloads import LARGE

DOCS = Path(__file__).parents[1] / "docs"

# Sections that need no data, and none of the slow imports.
BREAKS_MIDWAY = """
from benchmarks.rows import Row

def measure(run):
    yield Row("Measured in time", {"a": 1234.5}, "MB", 0.5, least=1)
    raise OSError("The disk is full.")
"""
RACES = """
import os
from benchmarks.rows import Row
from benchmarks.timing import Median, ratio

def measure(run):
    rates = {"wdsgen": Median.of([90.0, 30.0, 60.0]), "litdata": Median.of([10.0, 20.0, 40.0])}
    work = f"In process {os.getpid()}"
    for panel in ("small", "large"):
        yield Row(work, rates, "a second", ratio(*rates.values()), least=1.5, panel=panel)
"""


def test_a_real_section_checks_its_data_and_judges_its_target(tmp_path):
    bare, *others = latents.measure(Run(tmp_path, tmp_path, None, quick=True, rounds=2, only=("large",)))
    (slow, fast), (least, most) = bare.ranges["wdsgen"], bare.ranges["bare `preadv`"]
    assert 100 * slow / most <= bare.result <= 100 * fast / least
    assert bare.met == (bare.result >= 80)
    assert all(row.work.startswith("410 KB") and row.rounds == 2 for row in (bare, *others))


def test_sections_merge_into_one_page_and_chart_and_a_failure_stops_no_other(tmp_path, monkeypatch):
    (tmp_path / "made_up").mkdir()
    (tmp_path / "made_up/latents.py").write_text(BREAKS_MIDWAY)
    (tmp_path / "made_up/peers.py").write_text(RACES)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(program, "_PACKAGE", "made_up")
    page = tmp_path / "benchmarks.md"
    page.write_text("Before.\n<!-- results: latents peers -->\nstale\n<!-- end of results -->\nAfter.\n")

    assert program.main(["latents", "peers", "--scratch", str(tmp_path), "--out", str(tmp_path)]) == 1
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("After.\n") and "stale" not in text
    assert "| Measured in time | a: 1,230 MB | 0.50× | ≥ 1× | **no** |" in text
    assert "OSError: The disk is full." in text
    figures = "wdsgen: 60.0 a second (30.0–90.0); litdata: 20.0 a second (10.0–40.0)"
    assert f"| {figures} | 1.50× (1.50–9.00) | ≥ 1.5× | yes |" in text
    assert "| In process " in text and f"| In process {os.getpid()} |" not in text
    assert f"torch {torch.__version__}" in text
    with Image.open(tmp_path / "benchmarks.png") as chart:
        assert chart.width > 1000 and len(np.unique(np.asarray(chart))) > 2
    assert (tmp_path / "benchmarks.png").stat().st_size < 150_000


def test_contenders_take_turns_and_neither_pilot_nor_warm_up_counts():
    turns = []

    def scripted(name, *rates):
        remaining = iter(rates)
        return lambda seconds: turns.append(name) or next(remaining)

    field = {
        "ours": scripted("ours", 1000, 4, 8, 6),
        "theirs": {"slow": scripted("slow", 10), "fast": scripted("fast", 500, 1, 2, 6)},
    }
    rates = race(field, Effort(rounds=3, seconds=0, warm_up=0))
    assert turns == ["ours", "slow", "fast", "ours", "fast", "fast", "ours", "ours", "fast"]
    row = Row("A race", rates, "", ratio(*rates.values()))
    assert (row.figures, row.ranges) == ({"ours": 6, "theirs": 2}, {"ours": [4, 8], "theirs": [1, 6]})
    assert (row.result, row.result_range, row.settings) == (4, [1, 4], {"theirs": "fast"})


@pytest.mark.parametrize(
    ("rounds", "ranks"), [(1, [1, 1]), (5, [1, 5]), (7, [1, 7]), (9, [2, 8]), (15, [4, 12])]
)
def test_a_range_is_the_confidence_interval_that_tables_of_the_sign_test_give(rounds, ranks):
    assert Median.of(range(rounds, 0, -1)).range == ranks


def test_close_contenders_go_on_alone_and_others_are_compared_in_their_own_rounds():
    ours = iter([0, 1, 1, 9, 9, 9])
    field = {"wdsgen": lambda seconds: next(ours), "near": lambda seconds: 3, "far": lambda seconds: 1}
    rates = race(field, Effort(rounds=2, seconds=0, warm_up=0, close_rounds=5), close=("wdsgen", "near"))
    assert (pair(rates, "near"), pair(rates, "far")) == ({"wdsgen": 9, "near": 3}, {"wdsgen": 1, "far": 1})


def test_the_manuals_tables_are_those_of_its_stored_results(tmp_path):
    results = report.read_results(DOCS)
    assert len(results) > 10
    names = ("benchmarks.md", "storage.md")
    for name in names:
        (tmp_path / name).write_text((DOCS / name).read_text().replace("samples/s", "stale"))
    report.write_results(tmp_path, results)
    for name in (*names, "results.json"):
        assert (tmp_path / name).read_text() == (DOCS / name).read_text()


def test_the_summary_is_short_and_has_each_headline_and_missed_target_once():
    page, stored = (DOCS / "benchmarks.md").read_text(), json.loads((DOCS / "results.json").read_text())
    missed = {row["work"] for result in stored.values() for row in result["rows"] if row["met"] is False}
    for work in missed.union(*HEADLINES.values()):
        assert page.count(f"| {work} |") == 1, work
    assert f"{len(missed)} are missed" in page
    assert len(page.split()) < 1500


def test_show_prints_every_stored_row(capsys):
    assert program.main(["--show", "--out", str(DOCS)]) == 0
    printed = capsys.readouterr().out
    rows = [row for result in report.read_results(DOCS).values() for row in result.rows]
    assert [row.work for row in rows if f"| {row.work} |" not in printed] == []


def test_one_wrong_value_fails_a_measurement():
    samples = [LARGE.sample(number) for number in reversed(range(LARGE.batch_size))]
    batch = torch.utils.data.default_collate(samples)
    LARGE.check(batch)
    batch["teacher"][-1, -1, -1] += 1
    with pytest.raises(AssertionError, match="wrong teacher"):
        LARGE.check(batch)
