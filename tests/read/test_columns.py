"""Large whole numbers, and columns that only another split has."""

import pytest

import wdsgen
from tests.sets import write

POST = 1790000000000000001
IDS = {
    "all": [POST, POST + 1, POST + 2, -POST, 5, 2**53 + 1],
    "some": [POST, POST + 1, None, 0.5, 2**64 - 1, 2**64 - 2],
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    samples = [
        {"cls": i, "json": {"all": whole, "some": some, "text": str(whole), "scores": {"score": whole}}}
        for i, (whole, some) in enumerate(zip(*IDS.values(), strict=True))
    ]
    return write(tmp_path_factory.mktemp("set"), samples)


def selected(root, where, name="cls"):
    return [row[name] for row in wdsgen.ls(root, where=where, columns=name)]


@pytest.mark.parametrize(("name", "ids"), [*IDS.items(), ("text", IDS["all"]), ("score", IDS["all"])])
def test_an_id_is_listed_with_all_its_digits_and_selects_only_its_sample(root, name, ids):
    assert selected(root, None, name) == ids
    for number, value in enumerate(ids):
        if value is not None:
            assert selected(root, f"{name} == {value}") == [number]
            assert selected(root, f"{name} in [{value}, 0.25]") == [number]
    assert selected(root, lambda s: s[name] == POST + 1) == [1]


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        (f"some > {POST}", [1, 4, 5]),
        ("some % 2 == 1", [0, 4]),
        (f"all - {POST} == 1", [1]),
        ("missing(some) and missing(max(all, some)) and missing(min(some, all))", [2]),
        ("all == some", [0, 1]),
        (f"abs(all) == {POST}", [0, 3]),
        ("all / 0 < 0", [3]),
        (f"all == {2**53}.0", []),
    ],
)
def test_arithmetic_on_ids_is_exact(root, where, expected):
    assert selected(root, where) == expected


def test_a_column_of_another_split_is_missing_and_a_misspelt_one_is_refused(tmp_path):
    write(tmp_path, [{"__key__": "a", "caption.txt": "cat", "cls": 0, "json": {"q": 1}}])
    write(tmp_path, [{"__key__": "b", "cls": 1}], split="val")
    for where in ("missing(q)", "not q < 3", "'cat' not in caption", "not has_caption"):
        assert selected(tmp_path, where, "key") == ["b"]
    assert selected(tmp_path, None, "q") == [1, None]
    assert len(wdsgen.Dataset(tmp_path, "val", where=lambda s: s.q < 3)) == 0
    with pytest.raises(wdsgen.WdsgenError, match=r"no column 'p'.* q"):
        wdsgen.ls(tmp_path, split="val", where="p < 3")
