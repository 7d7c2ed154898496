"""Searching, sorting and histograms, against plain Python on the records that were written."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import wdsgen
from tests.browser.served import CLASSES, record, served, write_photos
from tests.servers.files import http_server
from tests.sets import write

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


@pytest.fixture(scope="module")
def changed(tmp_path_factory):
    """A client and the records of a set with removals and edits."""
    root, records = (
        write_photos(tmp_path_factory.mktemp("changed") / "set", 90),
        [record(i) for i in range(90)],
    )
    wdsgen.remove(root, keys=[one["key"] for one in records[::9]])
    records = [one for i, one in enumerate(records) if i % 9]
    for i, caption in {3: "ÉTÉ (a+b) 黒猫, cat, cat", 20: "", 41: 'say "red cat"'}.items():
        wdsgen.edit(root, {records[i]["key"]: {"caption": caption}})
        records[i]["caption"] = caption
    with served(root) as client:
        yield client, records


def text_of(one):
    return f"{one['caption']}\n{CLASSES[one['cls']]}".lower()


@pytest.mark.parametrize(
    ("view", "test"),
    [
        ({}, lambda one: True),
        ({"search": "blue"}, lambda one: "blue" in text_of(one)),
        ({"search": "DOG  red"}, lambda one: "dog" in text_of(one) and "red" in text_of(one)),
        (
            {"search": '"red cat" -indoors'},
            lambda one: "red cat" in text_of(one) and "indoors" not in text_of(one),
        ),
        ({"search": "zebra"}, lambda one: one["cls"] == 2),
        ({"search": "été (a+b) 猫"}, lambda one: "ÉTÉ" in one["caption"]),
        ({"search": "name:K0"}, lambda one: "k0" in one["key"]),
        (
            {"where": "aesthetic >= 3 and width > height"},
            lambda one: (one["aesthetic"] or 0) >= 3 and one["width"] > one["height"],
        ),
        (
            {"filters": {"tag": ["indoors", "a red cat"]}},
            lambda one: one["caption"].startswith("a red cat, indoors"),
        ),
        (
            {"filters": {"class": ["0", "2"], "size": ["128.."]}, "search": "dog"},
            lambda one: one["cls"] != 1 and one["width"] > 64 and "dog" in text_of(one),
        ),
        ({"filters": {"score:aesthetic": ["none", "1..2"]}}, lambda one: one["aesthetic"] in (None, 1, 1.5)),
        (
            {"filters": {"bucket": ["64x32"]}, "buckets": "32x32,64x32"},
            lambda one: one["width"] > one["height"],
        ),
    ],
)
def test_a_view_lists_what_passes_in_the_order_of_the_source(changed, view, test):
    client, records = changed
    expected = [(one["key"], one["caption"]) for one in records if test(one)]
    assert expected and [(tile["key"], tile["caption"]) for tile in client.tiles(**view)] == expected


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("column", ["aesthetic", "width", "cls", "key", "caption", "len(caption)"])
def test_sorting_is_stable_and_puts_missing_values_last(changed, column, descending):
    client, records = changed
    values = {one["key"]: len(one["caption"]) if column == "len(caption)" else one[column] for one in records}
    known = sorted((key for key in values if values[key] is not None), key=values.get, reverse=descending)
    expected = known + [key for key in values if values[key] is None]
    assert client.keys(sort=column, descending=descending) == expected
    assert (
        client.ask("tiles", view=client.view(sort=column, descending=descending), first=77, count=9)["tiles"][
            0
        ]["key"]
        == expected[77]
    )


def test_each_bar_counts_what_a_click_on_it_lists(changed):
    client, records = changed
    histograms = client.histograms(search="o")
    assert list(histograms) == ["size", "bucket", "class", "score:aesthetic", "length", "tag"]
    for name, bars in histograms.items():
        assert name == "tag" or sum(bar["samples"] for bar in bars) == sum(
            "o" in text_of(one) for one in records
        )
        for bar in bars:
            assert len(client.keys(search="o", filters={name: [bar["value"]]})) == bar["samples"], (name, bar)
    tags = Counter(tag for one in records for tag in {part.strip() for part in one["caption"].split(",")})
    assert {bar["label"]: bar["samples"] for bar in client.histograms()["tag"]} == {
        tag: n for tag, n in tags.items() if n > 1
    }


def test_a_histogram_keeps_its_other_bars_while_one_is_chosen(changed):
    client, records = changed
    histograms = client.histograms(filters={"class": ["1"]})
    assert {bar["label"]: bar["samples"] for bar in histograms["class"]} == Counter(
        CLASSES[one["cls"]] for one in records
    )
    assert sum(bar["samples"] for bar in histograms["size"]) == sum(one["cls"] == 1 for one in records)


@pytest.mark.parametrize(
    ("view", "words"),
    [
        ({"where": "width = 3"}, "Equality is written =="),
        ({"where": "__import__('os')"}, "not allowed"),
        ({"sort": "nothing"}, "no column 'nothing'"),
        ({"filters": {"size": ["big"]}}, "not a range"),
        ({"filters": {"bucket": ["1x1"]}, "buckets": "wide"}, "wide"),
        ({"search": "a " * 40}, "up to 32"),
        ({"search": "\ud800"}, "Unicode"),
        ({"version": 99}, "does not exist"),
    ],
)
def test_a_view_that_cannot_be_listed_says_why(changed, view, words):
    client, _ = changed
    assert words in client.ask("tiles", 400, view=client.view(**view), first=0, count=1)["error"]


def test_an_earlier_version_shows_its_own_samples(changed):
    tiles = changed[0].tiles(version=1)
    assert [(tile["key"], tile["caption"]) for tile in tiles] == [
        (record(i)["key"], record(i)["caption"]) for i in range(90)
    ]


@pytest.mark.parametrize(
    "scores", [[5] * 9, [1e-9, 2e-9, 3e-9], [-1e12, *range(300), 1e12], [1e15, 1e15 + 1]]
)
def test_scores_of_any_spread_get_few_bars_that_hold_them_all(tmp_path, serve, scores):
    client = serve(
        write(tmp_path / "set", [{"caption.txt": "a", "json": {"hpsv2": score}} for score in scores])
    )
    bars = client.histograms()["score:hpsv2"]
    assert len(bars) <= 16 and sum(bar["samples"] for bar in bars) == len(scores)
    assert all(len(client.keys(filters={"score:hpsv2": [bar["value"]]})) == bar["samples"] for bar in bars)


def test_a_remote_set_shows_what_the_local_one_does(photos, serve):
    with http_server(photos.parent) as store:
        remote, local = serve(f"{store.url}/photos"), serve(photos)
        assert remote.tiles(search="cat", sort="width") == local.tiles(search="cat", sort="width")
        sample = remote.sample(record(5)["key"])
        assert np.array_equal(remote.picture(sample), local.picture(sample))


def frozen_sets():
    tests = Path(__file__).parents[1]
    return sorted(
        path.parent
        for name in ("first_release", "format_2", "format_3")
        for path in (tests / name).glob("*/.wdsgen")
    )


@pytest.mark.parametrize("root", frozen_sets(), ids=lambda root: f"{root.parent.name}-{root.name}")
def test_the_sets_of_every_release_open_whole(root, serve):
    client = serve(root, read_only=True)
    listed = wdsgen.ls(root, split="train")
    tiles = client.tiles()
    assert [(one["key"], one["caption"]) for one in tiles] == [
        (one["key"], one.get("caption", "")) for one in listed
    ]
    assert all(
        sum(bar["samples"] for bar in bars) == len(listed)
        for name, bars in client.histograms().items()
        if name != "tag"
    )
    last = listed[-1]
    if last.get("caption"):
        assert last["key"] in client.keys(search=f'"{last["caption"]}"')
    sample = client.sample(last["key"], likely=tiles[-1]["number"])
    assert not [field for field in sample["fields"] if "error" in field]
    for view in sample["views"]:
        assert min(client.picture(sample, field=view["field"]).size) > 0
