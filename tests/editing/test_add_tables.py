"""`add`, from a table."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.editing.sets import column, make
from tests.sets import files, numbered, write
from wdsgen import Dataset, WdsgenError, WdsgenWarning, add

ROWS = [
    {"key": "k003", "hps": 0.25, "style": "oil, on canvas"},
    {"key": "k001", "hps": -2, "style": "NA"},
    {"key": "k002", "hps": None, "style": None},
    {"key": "elsewhere", "hps": 7, "style": "2024"},
]
TEXTS = {
    "a.csv": 'key,hps,style\nk003,0.25,"oil, on canvas"\nk001,-2,NA\nk002,,\nelsewhere,7,2024\n',
    "b.csv": "\ufeffKey;HPS;Style\r\nk003;0,25;oil, on canvas\r\n"
    "k001;-2;NA\r\nk002;;\r\nelsewhere;7;2024\r\n",
    "c.jsonl": "\n".join(map(json.dumps, ROWS)) + "\n\n",
    "quoted.jsonl": "\n".join(json.dumps(row | {"hps": row["hps"] and str(row["hps"])}) for row in ROWS),
    "d.json": json.dumps(ROWS, indent=1),
}


def table(folder, name, content):
    if isinstance(content, str):
        (folder / name).write_bytes(content.encode())
    else:
        pq.write_table(content, folder / name)
    return folder / name


@pytest.mark.parametrize(("name", "content"), [*TEXTS.items(), ("e.parquet", pa.Table.from_pylist(ROWS))])
def test_each_format_gives_scores_and_text_and_counts_what_matches_nothing(tmp_path, name, content):
    root = make(tmp_path / "set")
    with pytest.warns(WdsgenWarning, match="1 of its 4 keys, such as 'elsewhere'"):
        report = add(root, table(tmp_path, name, content))
    blank = {"blank lines skipped": 1} if name == "c.jsonl" else {}
    assert report.counts == {"unmatched rows": 1, "samples given no value": 10, **blank}
    assert column(root, "hps") == {"k001": -2, "k003": 0.25}
    assert {one["__key__"]: one["style"] for one in Dataset(root) if "style" in one} == {
        "k001": "NA",
        "k003": "oil, on canvas",
    }


def test_scores_write_no_tar_and_a_second_table_changes_only_its_rows(tmp_path):
    root = make(tmp_path / "set")
    tars = {name for name in files(root) if name.endswith(".tar")}
    add(
        root,
        table(tmp_path, "a.csv", "origin,hps,other\nsample 1,1,9\nsample 2,2,9\n"),
        on="origin",
        fields=["hps"],
    )
    add(root, table(tmp_path, "b.csv", "key,hps,aesthetic\nk002,5,0.5\nk003,6,\n"))
    assert column(root, "hps") == {"k001": 1, "k002": 5, "k003": 6}
    assert column(root, "hps", version=2) == {"k001": 1, "k002": 2}
    assert column(root, "aesthetic") == {f"k{i:03d}": 0.5 if i == 2 else i % 10 for i in range(12)}
    assert Dataset(root).stats["hps"]["mean"] == 4 and "other" not in Dataset(root).stats
    assert {name for name in files(root) if name.endswith(".tar")} == tars


def test_lists_of_numbers_become_tensors_and_cls_a_class(tmp_path):
    root, vectors = make(tmp_path / "set", range(2)), pa.array([[1, 2], [3, 4]], pa.list_(pa.float32()))
    add(
        root,
        table(tmp_path, "a.parquet", pa.table({"key": ["k001", "k000"], "clip": vectors, "cls": [4, 2]})),
    )
    first = Dataset(root)["k000"]
    assert (first["clip"].numpy().dtype, first["clip"].tolist(), first["cls"]) == (np.float32, [3, 4], 2)
    assert Dataset(root).null["cls"] == 5


@pytest.mark.parametrize(
    "cells",
    [
        {"1,234,567": 1234567, "2,000": 2000, "950": 950},
        {"1,234.5": 1234.5, "-2,000": -2000, "1.125": 1.125},
        {"1.234,5": 1234.5, "2.000": 2000, "1,125": 1.125},
        {"1.234.567": 1234567, "1.234": 1234},
        {"1 234,5": 1234.5, "1\u202f234\u202f567": 1234567, "2\u00a0000": 2000, "\u22123": -3},
        {"1'234.5": 1234.5, "1\u2019234\u2019567": 1234567},
        {"12,34,567": 1234567, "1,000": 1000},
        {"12.5%": 0.125, "7 %": 0.07, "0": 0},
        {"1.234": 1.234, "1E-05": 0.00001, ".5": 0.5},
        {"0,125": 0.125, "1,234": 1.234, "1,5E+3": 1500},
    ],
)
def test_numbers_are_read_in_the_notation_that_their_column_shows(tmp_path, cells):
    root = make(tmp_path / "set")
    add(root, table(tmp_path, "a.tsv", "key\tn\n" + "".join(f"k00{i}\t{c}\n" for i, c in enumerate(cells))))
    assert column(root, "n") == {f"k00{i}": number for i, number in enumerate(cells.values())}


def test_a_key_that_two_splits_have_must_be_told_apart(tmp_path):
    root = write(write(tmp_path / "set", numbered(2)), numbered(1), split="val")
    with pytest.raises(WdsgenError, match=r"in the train and val splits.*'train:000000000'"):
        add(root, table(tmp_path, "a.csv", "key,hps\n000000000,1\n"))
    add(
        root,
        table(tmp_path, "a.csv", "key,split,hps\n000000000,val,1\n000000000,train,2\n000000001,train,3\n"),
    )
    assert [list(column(root, "hps", split).values()) for split in ("train", "val")] == [[2, 3], [1]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "key,hps\nk001,1\nk002,1\nk001,2\n", "line 4: the key 'k001' is repeated, after line 2"),
        ("a.csv", "key,hps\n1,1\n2,1\n", "no key of its 2, such as '1'.*such as 'k000'"),
        ("a.csv", "key,hps\nk001,1\n,2\n", "line 3: it has no key"),
        ("a.csv", "key,hps\nk001,1\nk002,nan\n", "line 3: hps is nan"),
        ("a.csv", "key,hps\nk001,1\nk002,n/a\n", "line 3: hps is 'n/a', in a column of numbers"),
        ("a.csv", 'key,hps\nk001,"1,234"\n', "line 2: hps is '1,234'"),
        ("a.csv", "key;hps\nk001;1.234\nk002;12,5\n", "line 2: hps is '1.234', which can mean 1.234 or 1234"),
        ("a.csv", "key;hps\nk001;12%\nk002;13\n", "line 3: hps is '13', and '12%' in another row"),
        ("a.csv", f"key,post\nk001,{2**60 + 1}\n", f"line 2: post is {2**60 + 1}, which has more digits"),
        ("a.jsonl", json.dumps({"key": "k001", "post": -(2**53) - 1}), "line 1: post is .* more digits"),
        ("a.parquet", pa.table({"key": ["k001"], "post": [2**60 + 1]}), "row 0: post is .* more digits"),
        ("a.csv", "name,hps\nk001,1\n", "no header with key.*--on"),
        ("a.csv", "key,hps\n", "has no rows"),
        ("a.csv", "key\nk001\n", "no values"),
        ("a.csv", "key,width\nk001,5\n", "cannot be named 'width'.*--fields"),
        (
            "a.jsonl",
            '{"key": "k001", "hps": 1}\n{"key": "k002", "hps": "1"}',
            "line 2: hps is '1', and a number",
        ),
        ("a.jsonl", '{"key": "k001", "hps": 1}\n[', "line 2: it is not valid JSON"),
        ("a.jsonl", '{"key": "k001", "hps": 1' + "0" * 400 + "}", "line 1: hps is inf"),
        ("a.parquet", pa.table({"key": ["k001", "k002"], "hps": [1, np.nan]}), "row 1: hps is nan"),
        ("a.parquet", pa.table({"id": ["k001"], "hps": [1]}), "no column 'key', only id, hps"),
        ("a.parquet", "no parquet", "cut or damaged"),
        ("a.xlsx", "", "no table that add reads"),
    ],
)
def test_a_bad_table_is_named_with_its_line_and_writes_nothing(tmp_path, name, content, message):
    before = files(make(tmp_path / "set"))
    with pytest.raises(WdsgenError, match=f"{message}"):
        add(tmp_path / "set", table(tmp_path, name, content))
    assert files(tmp_path / "set") == before
