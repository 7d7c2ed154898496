import json

import numpy as np
import pytest
import torch
from PIL import Image

from tools.benchmark.__main__ import main
from tools.benchmark.rows import Row
from tools.benchmark.sections import latents
from tools.benchmark.workloads import LARGE


def test_sections_merge_into_one_page_and_chart_and_a_failure_stops_no_other(tmp_path, monkeypatch):
    page = tmp_path / "benchmarks.md"
    page.write_text("Before.\n<!-- results: latents writing -->\nstale\n<!-- end of results -->\nAfter.\n")
    options = ["--quick", "--scratch", str(tmp_path / "scratch"), "--out", str(tmp_path)]

    assert main(["latents", *options]) == 0
    rows = json.loads((tmp_path / "results.json").read_text())["latents"]["rows"]
    race = rows[0]
    assert race["result"] == race["figures"]["wdsgen"] / race["figures"]["webdataset"]
    assert race["met"] == (race["result"] >= 20)
    assert all(f"| {row['work']} |" in page.read_text() for row in rows)
    assert f"torch {torch.__version__}" in page.read_text()
    with Image.open(tmp_path / "benchmarks.png") as chart:
        assert chart.width > 1000 and len(np.unique(np.asarray(chart))) > 2
    assert (tmp_path / "benchmarks.png").stat().st_size < 150_000

    def breaks_midway(run):
        yield Row("Measured in time", {"a": 1234.5}, "MB", 0.5, least=1)
        raise OSError("The disk is full.")

    monkeypatch.setattr(latents, "measure", breaks_midway)
    assert main(["latents", "writing", *options]) == 1
    assert main(["latents", *options]) == 1
    text = page.read_text()
    assert text.startswith("Before.\n") and text.endswith("After.\n") and "stale" not in text
    assert "| Measured in time | a: 1,230 MB | 0.50× | ≥ 1× | **no** |" in text
    assert "OSError: The disk is full." in text
    assert "ShardWriter" in text


def test_one_wrong_value_fails_a_measurement():
    samples = [LARGE.sample(number) for number in reversed(range(LARGE.batch_size))]
    batch = torch.utils.data.default_collate(samples)
    LARGE.check(batch)
    batch["teacher"][-1, -1, -1] += 1
    with pytest.raises(AssertionError, match="wrong teacher"):
        LARGE.check(batch)
