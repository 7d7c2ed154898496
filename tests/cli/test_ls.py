import csv
from pathlib import Path

import pytest

import wdsgen
from wdsgen.inputs.tables.spreadsheet import from_text_cell

CAPTIONS = ["=1+1", "+1", "-5", "@SUM(1)", "  =1", '"=1+1"', '"unclosed', "'=1", "'tis a cat", "a cat"]
KEYS = [f"{'=+-@'[i % 4]}k{i}" for i in range(len(CAPTIONS))]


def rows_of(result):
    assert result.status == 0, result.err
    return list(csv.DictReader(result.out.splitlines(), delimiter="\t"))


@pytest.fixture
def formulas(run):
    with wdsgen.Writer("set") as writer:
        for key, caption in zip(KEYS, CAPTIONS, strict=True):
            writer.write({"__key__": key, "caption.txt": caption, "json": {"scores": {"=rank": -1.5}}})


def test_text_cells_and_headers_are_marked_and_numbers_are_not(run, formulas):
    rows = rows_of(run("ls", "set"))
    assert [row["caption"] for row in rows] == ["'" + text for text in CAPTIONS[:8]] + CAPTIONS[8:]
    assert [from_text_cell(row["caption"]) for row in rows] == CAPTIONS
    assert [row["key"] for row in rows] == ["'" + key for key in KEYS]
    assert {row["'=rank"] for row in rows} == {"-1.5"}


def test_json_and_the_list_for_remove_stay_exact(run, formulas):
    rows = run("ls", "set", "--json").json
    assert [(row["key"], row["caption"]) for row in rows] == list(zip(KEYS, CAPTIONS, strict=True))
    assert rows[0]["=rank"] == -1.5
    Path("keys.txt").write_text(run("ls", "set", "--keys", "--limit=4").out)
    assert Path("keys.txt").read_text().split() == KEYS[:4]
    assert run("remove", "set", "--keys", "keys.txt").status == 0
    assert [sample["__key__"] for sample in wdsgen.Dataset("set")] == KEYS[4:]


def test_an_origin_is_marked(run):
    Path("prompts").mkdir()
    Path("prompts/=1+1.txt").write_text("a cat\n")
    wdsgen.convert("prompts/=1+1.txt", "set", workers=1)
    [row] = rows_of(run("ls", "set"))
    assert row["origin"].startswith("'=1+1.txt")


def test_tabs_and_line_breaks_in_a_caption_start_no_cell(run):
    with wdsgen.Writer("set") as writer:
        writer.write({"caption.txt": "\t=1\r=2\n=3"})
    [row] = rows_of(run("ls", "set"))
    assert row["caption"] == r"\t=1\r=2\n=3"
