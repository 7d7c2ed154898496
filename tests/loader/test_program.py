import pytest
import webdataset as wds

from tests.loader.sets import load, numbers, plain, write_set
from wdsgen import Loader, WdsgenError, bucket_batch, cfg_dropout, decode, read_shards, sample_latents


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("set"), [14, 9])


def unchanged(batches):
    yield from batches


def one_ahead(batches):
    held = next(batches)
    for batch in batches:
        yield held
        held = batch
    yield held


def twice(batches):
    for batch in batches:
        yield from (batch, batch)


def test_our_stages_give_the_same_before_and_after_a_users(folder):
    expected = list(map(plain, load(folder, 4, cfg_dropout(0.5))))
    for place in (1, 2, 3):
        stages = [bucket_batch(4), decode(), cfg_dropout(0.5)]
        stages.insert(place, unchanged)
        assert list(map(plain, Loader(folder, *stages))) == expected


def test_the_state_counts_what_left_the_last_stage(folder):
    loader = load(folder, 4, one_ahead)
    assert [loader.step for _ in loader] == list(range(1, 8))


def test_compose_and_append_add_stock_stages(folder):
    loader, expected = load(folder, 4), list(map(numbers, load(folder, 4)))
    composed = loader.compose(wds.map(numbers))
    assert (list(composed), len(composed), composed.epoch, loader.epoch) == (expected, 7, 1, 0)
    loader.append(wds.to_tuple("cls"))
    assert [len(batch) for batch in loader] == [1] * 7


@pytest.mark.parametrize(
    "stage",
    [
        twice,
        wds.select(lambda batch: batch["__step__"] != 2),
        wds.select(lambda batch: batch["__step__"] != 6),
        wds.slice(3),
        wds.batched(2, collation_fn=None),
        lambda batches: [1],
    ],
)
def test_a_stage_that_changes_the_number_of_batches_is_refused(folder, stage):
    with pytest.raises(WdsgenError, match="one batch for each"):
        list(load(folder, 4, stage))


@pytest.mark.parametrize(
    "stages",
    [
        [],
        [decode(), bucket_batch(4)],
        [read_shards(), bucket_batch(4)],
        [wds.shuffle(10), bucket_batch(4)],
        [bucket_batch(4), cfg_dropout(0.1)],
        [bucket_batch(4), bucket_batch(4), decode()],
        [bucket_batch(4), decode(), cfg_dropout(0.1), sample_latents()],
    ],
)
def test_a_wrong_order_is_refused_with_the_right_one(folder, stages):
    with pytest.raises(WdsgenError, match="in this order: read_shards, bucket_batch"):
        Loader(folder, *stages)
