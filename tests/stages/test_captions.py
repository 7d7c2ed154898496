"""pick_caption and rewrite_captions."""

from collections import Counter

import pytest

from tests.stages.helpers import rows, write
from wdsgen import WdsgenError, bucket_batch, decode, pick_caption, rewrite_captions


def test_each_of_a_samples_captions_is_picked_about_as_often(run, tmp_path):
    several = {"caption.txt": "a", "json": {"captions": ["a", "b", "", "c"]}}
    dataset = write(tmp_path, [several] * 300 + [{"caption.txt": "only", "json": {}}] * 10)
    counts = Counter(row["caption"] for row in rows(run(dataset, bucket_batch(31), decode(), pick_caption())))
    assert counts.pop("only") == 10
    assert counts.keys() == {"a", "b", "c"}
    assert min(counts.values()) > 70


@pytest.mark.parametrize(
    ("caption", "options", "expected"),
    [
        ("A TOK in Tokyo, tok's Tok.", {}, "A <S0> in Tokyo, <S0>'s <S0>."),
        ("A TOK in Tokyo", {"lower": True}, "a <S0> in tokyo"),
        ("TOKé éTOK TOK_1 TOK2", {}, "TOKé éTOK TOK_1 TOK2"),
        ("c++ and a.b, not axb", {"replace": {"C++": r"\1 \g<0>", "a.b": "$"}}, r"\1 \g<0> and $, not axb"),
        ("cat dog", {"replace": {"cat": "dog", "dog": "cat"}}, "dog cat"),
        ("new york is new", {"replace": {"new": "old", "new york": "NYC"}}, "NYC is old"),
        ("İzmir ÉCOLE", {"lower": True, "replace": {"İzmir": "X", "école": "Y"}}, "X Y"),
        ("As Typed", {"replace": None}, "As Typed"),
    ],
)
def test_whole_words_are_replaced_literally_in_any_letter_case(run, tmp_path, caption, options, expected):
    stage = rewrite_captions(**{"replace": {"TOK": "<S0>"}} | options)
    (batch,) = run(write(tmp_path, [{"caption.txt": caption}]), bucket_batch(1), decode(), stage)
    assert batch["caption"] == [expected]


@pytest.mark.parametrize("stage", [pick_caption(), rewrite_captions(lower=True)], ids=repr)
def test_a_set_without_captions_is_refused_with_its_keys(run, tmp_path, stage):
    with pytest.raises(WdsgenError, match=r"needs 'caption'.*cls"):
        list(run(write(tmp_path, [{"cls": 0}]), bucket_batch(1), decode(), stage))


@pytest.mark.parametrize("replace", ["TOK", {"": "x"}, {"TOK": None}])
def test_a_bad_replacement_is_refused(replace):
    with pytest.raises(WdsgenError, match="replace must map"):
        rewrite_captions(replace=replace)
