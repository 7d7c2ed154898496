from collections import Counter
from itertools import permutations

import pytest

from tests.stages.helpers import rows, write
from wdsgen import WdsgenError, bucket_batch, decode, shuffle_tags
from wdsgen.stages.captions.shuffle_tags import shuffled_caption


def test_kept_tags_lead_and_the_others_take_every_order_about_as_often(run, tmp_path):
    dataset = write(tmp_path, [{"caption.txt": "sks dog,solo , a,b,, c,"}] * 300)
    batches = run(dataset, bucket_batch(31), decode(), shuffle_tags(keep=2, dropout=0))
    counts = Counter(row["caption"] for row in rows(batches))
    assert counts.keys() == {"sks dog, solo, " + ", ".join(order) for order in permutations("abc")}
    assert min(counts.values()) > 28


def test_each_free_tag_is_dropped_by_itself_at_the_given_rate():
    results = [shuffled_caption("k, a, b", key, keep=1, dropout=0.25) for key in range(4000)]
    counts = Counter("".join(sorted(caption.split(", "))) for caption in results)
    for tags, share in {"abk": 9 / 16, "ak": 3 / 16, "bk": 3 / 16, "k": 1 / 16}.items():
        assert counts[tags] / 4000 == pytest.approx(share, abs=0.025)


@pytest.mark.parametrize(
    ("caption", "options", "expected"),
    [("", {}, ""), ("a, b", {"keep": 5}, "a, b"), ("a, b|c|d", {"keep": 2, "separator": "|"}, "a, b|c")],
)
def test_short_captions_and_other_separators(caption, options, expected):
    assert shuffled_caption(caption, 0, **{"keep": 1, "dropout": 1} | options) == expected


@pytest.mark.parametrize("options", [{"keep": -1}, {"dropout": 10}, {"separator": ""}])
def test_a_bad_argument_is_refused_by_name(options):
    with pytest.raises(WdsgenError, match=f"{next(iter(options))} must be"):
        shuffle_tags(**options)
