from collections import Counter

import pytest
import torch
import webdataset as wds

import wdsgen
from tests.stages.helpers import in_a_plain_pipeline, keys, numbered, randn, rows, write
from wdsgen import WdsgenError, bucket_batch, decode

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

GRIDS = [(4, 4)] * 8 + [(2, 6)] * 3 + [(6, 2)]
SAMPLES = numbered({"latents.npy": randn(i, 2, *grid)} for i, grid in enumerate(GRIDS))
ALL = sorted(sample["__key__"] for sample in SAMPLES)


@pytest.fixture(scope="module")
def uneven(tmp_path_factory):
    return write(tmp_path_factory.mktemp("uneven"), SAMPLES, shard_size="4KB")


def test_buckets_of_8_3_and_1_are_all_trained_on_and_padded_from_their_own(run, uneven):
    batches = list(run(uneven, bucket_batch(4), decode()))
    assert sorted(keys(batches)) == ALL
    assert sorted(int(batch["valid"].sum()) for batch in batches) == [1, 3, 4, 4]
    for batch in batches:
        assert len(batch["__key__"]) == 4
        assert torch.equal(
            batch["latents"], torch.stack([SAMPLES[int(k)]["latents.npy"] for k in batch["__key__"]])
        )


def test_a_dropped_tail_leaves_only_full_batches(run, uneven):
    batches = list(run(uneven, bucket_batch(3, tail="drop"), decode()))
    assert Counter(batch["latents"].shape for batch in batches) == {(3, 2, 4, 4): 2, (3, 2, 2, 6): 1}
    assert len(set(keys(batches))) == 9


def test_a_short_tail_has_no_padding(run, uneven):
    batches = list(run(uneven, bucket_batch(5, tail="short"), decode()))
    assert sorted(len(batch["latents"]) for batch in batches) == [1, 3, 3, 5]
    assert sorted(keys(batches)) == ALL


@pytest.mark.parametrize("size", [{(4, 4): 4, "6x2": 3, (2, 6): 1}, lambda size: {4: 4, 6: 3, 2: 1}[size[0]]])
def test_each_bucket_can_have_its_own_batch_size_by_width_and_height(run, uneven, size):
    shapes = Counter(batch["latents"].shape for batch in run(uneven, bucket_batch(size), decode()))
    assert shapes == {(4, 2, 4, 4): 2, (3, 2, 2, 6): 1, (1, 2, 6, 2): 1}


def test_a_bucket_without_a_batch_size_is_named(run, uneven):
    with pytest.raises(WdsgenError, match=r"\(2, 6\)"):
        list(run(uneven, bucket_batch({(4, 4): 4, (6, 2): 3}), decode()))


def test_samples_without_latents_are_one_bucket(run, tmp_path):
    dataset = write(tmp_path, [{"cls": i} for i in range(6)])
    batches = list(run(dataset, bucket_batch(3), decode()))
    assert len(batches) == 2
    assert sorted(int(row["cls"]) for row in rows(batches)) == list(range(6))


def test_without_decode_batches_are_lists_of_what_stock_webdataset_reads(run, uneven):
    stock = {s["__key__"]: s["latents.npy"] for s in wds.WebDataset(uneven.urls, shardshuffle=False)}
    batches = run(uneven, bucket_batch(4, tail="short"))
    assert {s["__key__"]: bytes(s["latents.npy"]) for batch in batches for s in batch} == stock


def test_padding_is_still_marked_after_a_stage_that_rebuilds_the_list(run, uneven):
    batches = list(run(uneven, bucket_batch(4), wds.map(lambda samples: samples[::-1]), decode()))
    assert sorted(keys(batches)) == ALL


def test_a_stream_of_ever_new_shapes_is_batched_from_a_bounded_buffer():
    source = iter([{"__key__": str(i), "latents.npy": torch.zeros(1, 1, i + 1)} for i in range(400)])
    batches = bucket_batch(4, tail="short")(source)
    first = next(batches)
    assert source.__length_hint__() > 100
    assert sorted(int(s["__key__"]) for batch in [first, *batches] for s in batch) == list(range(400))


def test_stock_decoding_may_come_first(uneven):
    batches = list(in_a_plain_pipeline(uneven, wds.decode(), bucket_batch(4), decode()))
    assert sorted(keys(batches)) == ALL
    assert all(
        torch.equal(row["latents"], SAMPLES[int(row["__key__"])]["latents.npy"]) for row in rows(batches)
    )


@pytest.mark.parametrize(
    "arguments", [{"batch_size": 0}, {"batch_size": 2.5}, {"batch_size": 2, "tail": "keep"}]
)
def test_bad_arguments_are_refused_by_name(arguments):
    with pytest.raises(WdsgenError, match=list(arguments)[-1]):
        wdsgen.bucket_batch(**arguments)
