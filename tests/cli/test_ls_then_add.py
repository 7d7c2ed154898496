"""`ls` to a table, through a spreadsheet, and back through `add`."""

import csv
import re
from pathlib import Path

import pytest
from PIL import Image

import wdsgen
from tests.sets import write

CAPTIONS = [
    '"Quoted" title',
    "two\nlines\tand a tab",
    " =1+1 ",
    "007",
    "true",
    "a \\n b\nc",
    "tag \\(x\\); 猫",
    "",
]
SCORES = [0.1 + 0.2, 1.234, 12345678, 1 / 3e7, -1234.56789012345, 123456789012.0, 1 / 700, None]
POST = 1790000000000000001
EVERY_COLUMN = "origin,width,height,position,shard,has_image,cls,HPS v2,post,meta:width,caption"


@pytest.fixture(autouse=True)
def stored(run):
    samples = [
        {
            "png": Image.new("RGB", (8 + i, 8)),
            "caption.txt": caption,
            "cls": i,
            "json": {"post": POST + i, "width": 99, "scores": {"HPS v2": score}},
        }
        for i, (caption, score) in enumerate(zip(CAPTIONS, SCORES, strict=True))
    ]
    write("set", samples)
    write("set", [{"png": Image.new("RGB", (9, 9)), "caption.txt": "held out"}], split="val")


def everything():
    return wdsgen.ls("set", columns=EVERY_COLUMN)


def as_excel_saves(cell, decimal_mark):
    if cell.lower() in ("true", "false"):
        return cell.upper()
    if not re.fullmatch(r"-?\d+(\.\d+)?(e-\d+)?", cell):
        return cell
    number = float(cell)
    if abs(number) >= 1e11 or 0 < abs(number) < 1e-4:
        return f"{number:.5E}".replace(".", decimal_mark)
    decimals = 10 - len(str(int(abs(number))))
    return f"{number:.{decimals}f}".rstrip("0").rstrip(".").replace(".", decimal_mark)


def saved(run, edits=(), delimiter="\t", decimal_mark="."):
    """The path of the listing, as a spreadsheet saves it after these edits by row and column."""
    header, *lines = (
        line.split("\t") for line in run("ls", "set", "--columns", EVERY_COLUMN).out.splitlines()
    )
    rows = [[as_excel_saves(cell, decimal_mark) for cell in line] for line in lines]
    for row, name, cell in edits:
        rows[row][header.index(name)] = cell
    with Path("table.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([header, *reversed(rows)])
    return "table.csv"


@pytest.mark.parametrize(
    ("name", "flags"), [("a.tsv", []), ("a.tsv", ["--columns", EVERY_COLUMN]), ("a.json", ["--json"])]
)
def test_an_unedited_listing_makes_no_version(run, name, flags):
    Path(name).write_text(run("ls", "set", *flags).out)
    result = run("add", "set", name)
    assert (result.status, len(wdsgen.history("set"))) == (0, 2) and "warning" not in result.err


@pytest.mark.parametrize(("delimiter", "mark"), [("\t", "."), (",", "."), (";", ",")])
def test_only_the_edited_cells_change(run, delimiter, mark):
    expected = everything()
    assert wdsgen.add("set", saved(run, [], delimiter, mark)).changes == {"changed": 0}
    edits = [
        (1, "caption", "three\\nlines in C:\\root"),
        (2, "HPS v2", "12345679"),
        (3, "cls", "1"),
        (7, "HPS v2", f"0{mark}5"),
        (8, "caption", "'=not a formula"),
    ]
    assert wdsgen.add("set", saved(run, edits, delimiter, mark)).changes == {"changed": 5}
    values = ["three\nlines in C:\\root", 12345679, 1, 0.5, "=not a formula"]
    for (row, name, _), value in zip(edits, values, strict=True):
        expected[row][name] = value
    assert everything() == expected


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ((2, "width", "64"), "line 8: width is '64' where the sample has 10"),
        ((2, "origin", "other.png"), "cannot change origin"),
        ((2, "has_image", "FALSE"), "cannot change has_image"),
        ((2, "meta:width", "1"), "cannot change meta:width"),
        ((2, "split", "val"), "wdsgen edit"),
        ((2, "post", str(POST + 3)), "more digits"),
        ((2, "HPS v2", "good"), "'good', in a column of numbers"),
        ((5, "caption", "a \\n b\\nd"), "ls --json"),
    ],
)
def test_an_edit_that_cannot_be_stored_is_refused_by_name(run, edit, message):
    with pytest.raises(wdsgen.WdsgenError, match=message):
        wdsgen.add("set", saved(run, [(0, "caption", "fine"), edit]))
    assert len(wdsgen.history("set")) == 2


def test_an_emptied_cell_is_reported_and_rows_of_other_samples_are_passed_over(run):
    before, table = everything(), saved(run, [(0, "caption", "")])
    with pytest.warns(wdsgen.WdsgenWarning) as caught:
        wdsgen.add("set", table, split="train")
    assert "caption is empty" in str(caught[0].message) and "name no sample" in str(caught[1].message)
    assert everything() == before
