"""Conditions given as text."""

import pytest

from tests.sets import write
from wdsgen import Dataset, WdsgenError
from wdsgen.read.expression import parse_where

CAPTIONS = ["A cat", "a dog", "", "50% (off) .*", "cat's «toy»", "dog and cat"]
ROWS = [
    {"caption": text, "cls": i, "my score": i / 2, "aesthetic": None if i == 2 else 6 - i}
    for i, text in enumerate(CAPTIONS)
]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    samples = [
        {
            "caption.txt": row["caption"],
            "cls": row["cls"],
            "json": {name: row[name] for name in ("my score", "aesthetic")},
        }
        for row in ROWS
    ]
    return write(tmp_path_factory.mktemp("set"), samples)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("aesthetic < 4", [3, 4, 5]),
        ("not aesthetic < 4", [0, 1, 2]),
        ("missing(aesthetic)", [2]),
        (" 1 < cls <= 3 or cls == 0 ", [0, 2, 3]),
        ("(s.cls > 1) & ~(cls % 2 == 1)", [2, 4]),
        ("s['my score'] * 2 - cls / 0 < -1", [1, 2, 3, 4, 5]),
        ("min(cls, aesthetic) >= 2 and abs(-cls) != 4", [3]),
        ("'cat' in caption and 'dog' not in caption", [0, 4]),
        ("'.*' in caption or '«' in caption", [3, 4]),
        ("caption.lower().startswith('a ')", [0, 1]),
        ("caption.contains('dog') and len(caption) > 5", [5]),
        ("caption == ''", [2]),
        ("cls in [1, 5.0, -1]", [1, 5]),
        ("key not in ('000000000', '000000001') and origin != 'sample 3'", [2, 4, 5]),
    ],
)
def test_a_condition_selects_what_it_says(root, text, expected):
    assert [one["cls"] for one in Dataset(root, where=parse_where(text))] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("open('made', 'w')", "is not allowed"),
        ("caption.__class__ == 1", "is not allowed"),
        ("[x for x in cls]", "is not allowed"),
        ("cls < 9 ** 9 ** 9", "is not allowed"),
        ("cls = 1", "Equality is written =="),
        ("", "cannot be read"),
        ("(" * 500 + "cls" + ")" * 500, "cannot be read"),
        ("cls" + " + 1" * 600 + " > 0", "nested too deeply|cannot be read"),
        ("cls", "is a number, where true or false is needed"),
        ("cls > 1 & cls < 4", "Join comparisons with `and`"),
        ("cls == '1'", "is text, where a number is needed"),
        ("key == 3", "is a number, where text is needed"),
        ("caption * 9 == ''", "is text, where a number"),
        ("cls < " + "9" * 30, "64 bits"),
        ("aesthetic is None", "is not allowed"),
        ("True", "names no column"),
        ("beauty > 1", "no column 'beauty'. It has aesthetic"),
    ],
)
def test_anything_else_is_refused_and_never_run(root, text, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(WdsgenError, match=message):
        Dataset(root, where=parse_where(text))
    assert not list(tmp_path.iterdir())
