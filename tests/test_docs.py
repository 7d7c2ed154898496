"""The manual is true: its examples run, its links lead somewhere and its flags exist."""

import re
import shlex
import shutil
from itertools import takewhile
from pathlib import Path

import pytest

from tests.example_sets import build_sets
from wdsgen.cli.app import command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCED = re.compile(r"^(?P<indent> *)```(?P<language>\w*)\n(?P<code>.*?)^(?P=indent)```", re.M | re.S)


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def python_blocks(page):
    """Each is padded with blank lines, so that a traceback gives its line in the page."""
    text = page.read_text(encoding="utf-8")
    for block in FENCED.finditer(text):
        before = text[: block.start()]
        if block["language"] == "python":
            code = re.sub(rf"(?m)^{block['indent']}", "", block["code"])
            yield "\n" * (before.count("\n") + 1) + code, not before.rstrip().endswith("<!-- not run -->")


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    """The words after `wdsgen`, in shell blocks and in inline code."""
    text = page.read_text(encoding="utf-8")
    blocks = [block["code"] for block in FENCED.finditer(text) if block["language"] != "python"]
    lines = [line for block in blocks for line in block.replace("\\\n", " ").splitlines()]
    for line in [*lines, *re.findall(r"`([^`]+)`", prose(page))]:
        if found := re.match(r"\s*(?:\$ )?(?:\w+=\S+ +)*(?:python -m )?wdsgen (\S.*)", line, re.S):
            yield list(takewhile(lambda word: word[0] not in "|>&", shlex.split(found[1], comments=True)))


def flags_of(one):
    return {
        "--help",
        *(name for parameter in one.params for name in (*parameter.opts, *parameter.secondary_opts)),
    }


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sets")
    build_sets(folder, tmp_path_factory.mktemp("sources"))
    return folder


@each([page for page in PAGES if list(python_blocks(page))])
@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")  # the sets are smaller than any real one
def test_the_python_examples_run(page, sets, tmp_path, monkeypatch):
    shutil.copytree(sets, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for code, runs in python_blocks(page):
        compiled = compile(code, str(page), "exec")
        if runs:
            exec(compiled, namespace)


def test_relative_links_resolve():
    broken = []
    for page in PAGES:
        text = re.sub(r"`[^`]*`", "", prose(page))
        for link in re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'(?:src|href)="([^"]+)"', text):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if "://" not in link and (not target.exists() or (anchor and anchor not in anchors(target))):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_commands_and_flags_that_are_shown_exist():
    app = command()
    shown = [(page, words) for page in PAGES for words in command_lines(page)]
    assert len(shown) > 10
    unknown = []
    for page, (name, *words) in shown:
        if name in app.commands:
            flags = {word.partition("=")[0] for word in words if re.match(r"--?[a-z]", word)}
            unknown += [f"{page.name}: {name} {flag}" for flag in flags - flags_of(app.commands[name])]
        elif name not in flags_of(app) and name.isalpha() and name.islower():
            unknown.append(f"{page.name}: {name}")
    assert not unknown


def test_every_flag_is_in_the_manual():
    text = "".join(page.read_text(encoding="utf-8") for page in PAGES)
    mentioned = set(re.findall(r"--[a-z][a-z-]*", text))
    missing = {
        parameter.opts[0]
        for one in command().commands.values()
        for parameter in one.params
        if parameter.opts[0].startswith("--") and not mentioned & {*parameter.opts, *parameter.secondary_opts}
    }
    assert not missing
