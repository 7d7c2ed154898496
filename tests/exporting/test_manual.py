"""The way from a folder to the trainers that read files, as the manual gives it."""

import shlex

import pytest
from PIL import Image

from tests.pages import ROOT, fenced_blocks
from wdsgen.cli.main import main


def test_the_commands_give_the_trainers_their_pictures_and_captions(tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "photos").mkdir()
    for colour in ("red", "blue"):
        Image.new("RGB", (16, 16), colour).save(f"photos/{colour}.jpg")
        (tmp_path / f"photos/{colour}.txt").write_text(f"a {colour} square")
    blocks = list(fenced_blocks(ROOT / "docs/lora.md"))[:3]
    lines = [shlex.split(line) for block in blocks for line in block.code.splitlines()]
    assert [main(line[1:]) for line in lines if line[0] == "wdsgen"] == [0, 0, 0]
    [picture] = (tmp_path / "files/train").rglob("red.jpg")
    assert picture.with_suffix(".txt").read_text().strip() == "a red square"
    # As diffusers' example opens the folder that its command names.
    files = {"train": str(tmp_path / lines[-1][-1] / "**")}
    rows = datasets.load_dataset("imagefolder", data_files=files, cache_dir=str(tmp_path / "cache"))["train"]
    found = {row["text"]: row["image"].tobytes() for row in rows}
    assert found == {f"a {one} square": Image.open(f"photos/{one}.jpg").tobytes() for one in ("red", "blue")}
