"""`inspect`, `ls`, `history` and `dupes` as functions."""

import pytest

import wdsgen
from tests.sets import numbered, write


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("inspect", {}),
        ("inspect", {"batch_size": 2, "world_size": 2, "split": "val"}),
        ("ls", {}),
        ("ls", {"where": "position > 0", "columns": "origin", "limit": 3}),
        ("history", {"limit": 1}),
        ("dupes", {"distance": 2}),
    ],
)
def test_a_function_prints_nothing_and_returns_what_json_prints(run, capsys, tmp_path, name, keywords):
    root = write(write(tmp_path / "set", numbered(5)), numbered(4), split="val")
    returned = getattr(wdsgen, name)(root, **keywords)
    assert returned and capsys.readouterr() == ("", "")
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in keywords.items()]
    assert returned == run(name, root, "--json", *flags).json


@pytest.mark.parametrize(
    ("name", "keyword", "value"), [("ls", "limit", -1), ("history", "limit", 0), ("dupes", "distance", 11)]
)
def test_a_number_out_of_range_is_refused_by_name(tmp_path, name, keyword, value):
    with pytest.raises(wdsgen.WdsgenError, match=keyword):
        getattr(wdsgen, name)(write(tmp_path / "set", numbered(2)), **{keyword: value})
