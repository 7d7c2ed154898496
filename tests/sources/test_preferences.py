"""Pick-a-Pic's parquet: pairs stay whole and in order, whatever is done to the set."""

import os
from itertools import groupby

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.sources.tars import members_by_key
from tests.sources.text_layouts import picture, skipped
from wdsgen import WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def row(number, label=None, **changes):
    label = number % 2 if label is None else label
    pictures = {"jpg_0": picture(2 * number), "jpg_1": picture(2 * number + 1)}
    labels = {"label_0": float(label), "label_1": 1.0 - label, "has_label": True, "are_different": True}
    return pictures | labels | {"caption": f"prompt {number}"} | changes


def save(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    os.utime(path, (len(rows), len(rows)))
    return path


def expected(rows):
    return {
        one["caption"]: (one["jpg_0"], one["jpg_1"]) if one["label_0"] else (one["jpg_1"], one["jpg_0"])
        for one in rows
    }


def pairs_in(dest, split="train"):
    """By caption, the pictures of each run of one group, as they lie in the tars."""
    runs = [
        list(run) for _, run in groupby(members_by_key(dest, split).values(), lambda one: one["group.id"])
    ]
    assert all(len(run) == 2 for run in runs)
    return {run[0]["caption.txt"].decode(): tuple(one["jpg"] for one in run) for run in runs}


def loaded_pairs(dest):
    batches = wdsgen.Loader(dest, wdsgen.group_by_prompt(1), threads=0)
    return {
        bytes(first["caption.txt"]).decode(): (bytes(first["jpg"]), bytes(second["jpg"]))
        for first, second in batches
    }


@pytest.mark.parametrize("row_group_size", [3, 1000])
def test_the_winner_comes_first_after_the_shuffle_and_a_split(tmp_path, row_group_size):
    rows = [row(number) for number in range(40)]
    src = save(tmp_path / "pick.parquet", rows, row_group_size=row_group_size)
    report = wdsgen.convert(src, tmp_path / "set", shard_size="60KB", split="train=0.7,val=0.3", workers=1)
    train, val = pairs_in(tmp_path / "set"), pairs_in(tmp_path / "set", "val")
    assert train | val == expected(rows) and len(train) + len(val) == 40 and val and report.shards > 3
    assert list(train) != [caption for caption in expected(rows) if caption in train]
    assert loaded_pairs(tmp_path / "set") == train


def test_ties_unlabelled_rows_and_identical_pictures_are_left_out_and_counted(tmp_path):
    rows = [row(0, 0.5), row(1), row(2, 0.5), row(3, has_label=False), row(4, label_0=None), row(5)]
    rows += [row(6, are_different=False), row(7, jpg_0=picture(), jpg_1=picture()), row(8, float("nan"))]
    src = save(tmp_path / "pick.parquet", rows, row_group_size=2)
    report = wdsgen.convert(src, tmp_path / "set", workers=1)
    assert pairs_in(tmp_path / "set") == expected([rows[1], rows[5]]) and not report.skipped
    assert {what: number for what, number in report.counts.items() if "left out" in what} == {
        "ties left out": 2,
        "unlabelled pairs left out": 3,
        "pairs of identical pictures left out": 2,
    }
    again = wdsgen.convert(src, tmp_path / "set", workers=1, update=True)
    assert again.changes == {"added": 0, "replaced": 0, "removed": 0, "unchanged": 4}


@pytest.mark.parametrize(
    "fault", [{"jpg_0": picture()[:-200]}, {"jpg_1": picture()[:-200]}, {"jpg_1": None}, {"label_0": 7.0}]
)
def test_an_unusable_picture_takes_the_other_of_its_pair_along(tmp_path, fault):
    src = save(tmp_path / "pick.parquet", [row(0), row(1, **fault), row(2)])
    with pytest.raises(WdsgenError, match=r"pick.parquet, row 1, jpg_"):
        wdsgen.convert(src, tmp_path / "set", workers=1)
    wdsgen.convert(src, tmp_path / "set", workers=1, on_error="skip")
    assert pairs_in(tmp_path / "set") == expected([row(0), row(2)])
    assert sorted(skipped(tmp_path / "set")) == ["pick.parquet, row 1, jpg_0", "pick.parquet, row 1, jpg_1"]


def test_pairs_stay_whole_and_in_order_through_every_change(tmp_path):
    rows, dest = [row(number) for number in range(8)], tmp_path / "set"
    src = save(tmp_path / "pick.parquet", rows)
    wdsgen.convert(src, dest, workers=1)
    rows[1], rows[2], rows[3] = row(1, 0), row(2, jpg_1=picture(99)), row(3, jpg_0=b"cut")
    rows[4:5], rows[8:] = [row(4, 0.5)], [row(8)]
    wdsgen.convert(save(src, rows), dest, workers=1, update=True, on_error="skip")
    del rows[3:5]
    assert loaded_pairs(dest) == expected(rows)

    wdsgen.remove(dest, where='caption == "prompt 5" and preferred == 0')
    wdsgen.compact(dest, where='caption != "prompt 6" or preferred == 1', workers=1)
    del rows[3:5]
    assert pairs_in(dest) == loaded_pairs(dest) == expected(rows)

    (tmp_path / "more").mkdir()
    others = [row(20), row(21)]
    wdsgen.convert(save(tmp_path / "more/pick.parquet", others), tmp_path / "other", workers=1)
    wdsgen.merge([dest, tmp_path / "other"], tmp_path / "both", workers=1, shard_size="20KB")
    assert pairs_in(tmp_path / "both") == loaded_pairs(tmp_path / "both") == expected(rows + others)


def test_encode_keeps_pairs_whole_though_it_batches_by_shape(tmp_path):
    rows = [row(0, jpg_1=picture(1, size=(16, 32))), row(1, jpg_1=picture()[:-200]), row(2)]
    rows.append(row(3, jpg_0=picture(), jpg_1=picture()))
    options = {"aspect_buckets": [(24, 16), (16, 32)], "on_error": "skip"}
    src = save(tmp_path / "pick.parquet", rows)
    report = wdsgen.encode(src, tmp_path / "set", vae=lambda pixels: pixels[..., ::8, ::8], **options)
    assert (report.skipped, report.counts["pairs of identical pictures left out"]) == (2, 1)
    dataset = wdsgen.Dataset(tmp_path / "set")
    origins = [dataset.origin(i).removeprefix("pick.parquet, row ") for i in range(len(dataset))]
    assert sorted([origins[:2], origins[2:]]) == [["0, jpg_1", "0, jpg_0"], ["2, jpg_1", "2, jpg_0"]]
    batches = wdsgen.recipes.preference_pairs(dataset, 1, threads=0)
    assert sorted(batch["latents"].shape for batch in batches) == [(2, 3, 2, 3), (2, 3, 4, 2)]


def test_one_column_can_still_be_taken_as_plain_pictures(tmp_path):
    src = save(tmp_path / "pick.parquet", [row(0, 0.5), row(1)])
    wdsgen.convert(src, tmp_path / "set", workers=1, image_column="jpg_0")
    assert {one["jpg"] for one in members_by_key(tmp_path / "set", "train").values()} == {
        picture(0),
        picture(2),
    }
