"""The manual is true: its examples run, its links lead somewhere and its flags exist.

test_tutorial.py runs the tutorial.
"""

import re
import shlex
import shutil
from itertools import takewhile

import pytest

import wdsgen
from tests.example_sets import build_sets, build_sets_of_pairs_and_clips
from tests.pages import FENCED, PAGES, ROOT, fenced_blocks
from tools.reference import api
from tools.reference.pages import GENERATED, current_text
from wdsgen.cli.app import command


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def python_blocks(page):
    """Each is padded with blank lines, so that a traceback gives its line in the page."""
    for block in fenced_blocks(page):
        if block.language == "python":
            yield "\n" * block.lines_before + block.code, block.runs


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def anchors(page):
    headings = re.findall(r"(?m)^#+ +(.*)", prose(page))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def command_lines(page):
    """The words after `wdsgen`, in shell blocks and in inline code."""
    blocks = [block.code for block in fenced_blocks(page) if block.language != "python"]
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
    build_sets_of_pairs_and_clips(folder, tmp_path_factory.mktemp("sources"))
    return folder


@each([page for page in PAGES if list(python_blocks(page)) and page.name != "tutorial.md"])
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


def test_flags_that_are_named_alone_exist():
    known = set().union(*map(flags_of, [command(), *command().commands.values()]))
    pages = [page for page in PAGES if page.name != "benchmarks.md"]  # which has those of tools/bench
    named = {flag for page in pages for flag in re.findall(r"`(--[a-z][a-z_-]*)", prose(page))}
    named = {flag for flag in named if "_" not in flag}  # those are other trainers'
    assert len(named) > 50
    assert not named - known


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\((?:docs/)?([\w.]+)", prose(ROOT / "README.md")))
    assert not {page.name for page in PAGES[1:]} - linked


@pytest.mark.parametrize("name", GENERATED)
def test_the_reference_is_current(name):
    is_current = (ROOT / "docs" / name).read_text(encoding="utf-8") == current_text(name)
    assert is_current, "Run `python -m tools.reference`."


def test_the_reference_has_every_public_name_and_flag():
    names = {*wdsgen.__all__, *(f"recipes.{name}" for name in wdsgen.recipes.__all__)} - {"recipes"}
    assert not names - set(re.findall(r"(?m)^### (.*)", prose(ROOT / "docs/api.md")))
    mentioned = set(re.findall(r"`(--?[a-z][a-z-]*)", prose(ROOT / "docs/cli.md")))
    flags = {flag for one in command().commands.values() for flag in flags_of(one) if flag[0] == "-"}
    assert not flags - mentioned


def test_every_public_argument_and_member_is_described():
    assert not list(api.undescribed())
