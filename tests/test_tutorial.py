"""The tutorial works as it is written: each command runs, and prints what the page shows."""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

from PIL import Image

import wdsgen
from tests.browser.served import served
from tests.pages import ROOT, fenced_blocks
from wdsgen.cli.main import main


def run(line, monkeypatch):
    """Ours run in this process, since a new one would take seconds to import torch and diffusers."""
    program, *arguments = shlex.split(line)
    if program == "wdsgen":
        assert main(arguments) == 0, line
    elif program == "python":
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        subprocess.run(line, shell=True, check=True)


def fix_a_caption_in_the_page(words):
    assert words[:2] == ["wdsgen", "browse"]
    with served(words[2]) as client:
        tile = client.tiles(search="red")[0]
        assert client.save(tile["key"], [tile["caption"]], ["a red disc"])["version"] == 3
        assert client.ask("pending", version=3)["samples"] == 1


def shows(expected, printed):
    """Whether the words are there, in one stretch. In the page, ... stands for any text."""
    parts = " ".join(expected.split()).split("...")
    return re.search(".*".join(re.escape(part.strip()) for part in parts), " ".join(printed.split()))


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for language, code, _, runs in fenced_blocks(ROOT / "docs/tutorial.md"):
        if not runs:
            fix_a_caption_in_the_page(shlex.split(code))
        elif language == "python":
            Path(code.splitlines()[0].removeprefix("# ")).write_text(code)
        elif language == "sh":
            capsys.readouterr()
            for line in code.splitlines():
                run(line, monkeypatch)
            output = capsys.readouterr()
            printed = output.err + output.out
        else:
            assert shows(code, printed), f"The page shows:\n{code}\nThe commands print:\n{printed}"

    assert (wdsgen.Dataset("set").version, wdsgen.Dataset("set").pending) == (4, {})
    assert Image.open("sheet.png").width > 256
    for version, typos in ((1, 3), (2, 0)):
        captions = [sample["caption"] for sample in wdsgen.Dataset("set", version=version)]
        assert (len(captions), sum("bal," in caption for caption in captions)) == (24, typos)
