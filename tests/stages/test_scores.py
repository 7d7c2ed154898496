"""group_by_prompt, ungrouped batches of the same sets, and normalize_scores."""

import statistics
from collections import defaultdict
from itertools import pairwise

import pytest
import torch
import webdataset as wds

from tests.stages.helpers import in_a_loader, in_a_plain_pipeline, randn, rows, write
from wdsgen import WdsgenError, bucket_batch, decode, denormalize, group_by_prompt, normalize_scores
from wdsgen.format.stacked import stack_marker

SIZES = {10: 3, 11: 4, 12: 1, 13: 4, 14: 2, 15: 4, 16: 4}
NUMBERS = {group: [group * 10 + row for row in range(size)] for group, size in SIZES.items()}
EVERY = [number for numbers in NUMBERS.values() for number in numbers]


def noise(number):
    return torch.full((1, 2, 2), float(number))


def meta(number):
    return {"scores": {"hpsv2": number / 100} | ({"pick_score": 1.0} if number % 10 else {})}


@pytest.fixture(scope="module", params=["a record a row", "stacked"])
def dataset(request, tmp_path_factory):
    samples = []
    for group, numbers in NUMBERS.items():
        shared = {"__group__": group, "text.npy": randn(group, 2, 3)}
        if request.param == "stacked":
            stacked = {
                "latents.npy": torch.stack(list(map(noise, numbers))),
                "json": list(map(meta, numbers)),
            }
            samples.append(shared | stacked | {"rows.json": stack_marker(len(numbers), "latents.npy")})
        else:
            samples += [shared | {"latents.npy": noise(number), "json": meta(number)} for number in numbers]
    return write(tmp_path_factory.mktemp("scores"), samples, shard_size="12KB")


def groups_of(batch):
    groups = defaultdict(list)
    for group, number in zip(batch["group"].tolist(), batch["latents"][:, 0, 0, 0].tolist(), strict=True):
        groups[group].append(number)
    return {group: sorted(numbers) for group, numbers in groups.items()}


@pytest.mark.parametrize(("tail", "counts"), [("pad", [3, 3, 3]), ("drop", [3, 3]), ("short", [1, 3, 3])])
def test_batches_hold_takes_whole_groupsand_padding_has_negative_ids_of_its_own(run, dataset, tail, counts):
    batches = list(run(dataset, group_by_prompt(3, tail=tail), decode()))
    assert sorted(len(groups_of(batch)) for batch in batches) == counts
    real = []
    for batch in batches:
        assert torch.equal(batch["valid"], batch["group"] >= 0)
        for group, numbers in groups_of(batch).items():
            assert numbers == NUMBERS[group if group >= 0 else numbers[0] // 10]
            real += [group] * (group >= 0)
    assert len(real) == len(set(real)) == (6 if tail == "drop" else 7)


@pytest.mark.parametrize("batching", [group_by_prompt(2), bucket_batch(4)], ids=repr)
def test_every_row_comes_once_with_its_prompts_text_and_its_own_score(run, dataset, batching):
    found = rows(run(dataset, batching, decode(), normalize_scores("hpsv2", stats=dataset.stats)))
    assert sorted(row["latents"].max() for row in found) == EVERY
    assert len({row["__key__"] for row in found}) == len(EVERY)
    mean, std = statistics.mean(EVERY), statistics.pstdev(EVERY)
    for row in found:
        number = int(row["latents"].max())
        assert row["group"] == number // 10
        assert torch.equal(row["text"], randn(number // 10, 2, 3))
        assert row["y"].dtype == row["raw_y"].dtype == torch.float32
        assert (row["raw_y"].item(), row["y"].item()) == pytest.approx((number / 100, (number - mean) / std))
        assert denormalize(row["y"], dataset.stats["hpsv2"]).item() == pytest.approx(number / 100)


def test_ungrouped_batches_mix_the_prompts(run, dataset):
    order = [int(row["group"]) for row in rows(run(dataset, bucket_batch(11), decode()))]
    assert sum(a != b for a, b in pairwise(order)) > len(SIZES) + 2


def test_groups_are_whole_from_the_stock_reader_too(dataset):
    stock = wds.DataPipeline(wds.SimpleShardList(dataset.urls), wds.tarfile_to_samples())
    (batch,) = stock.compose(group_by_prompt(7), decode())
    assert groups_of(batch) == NUMBERS


def test_groups_that_a_shuffle_tore_after_the_stock_reader_are_refused():
    samples = [{"__key__": str(i), "group.id": b"%d" % (i % 2), "cls": b"0"} for i in range(4)]
    with pytest.raises(WdsgenError, match=r"torn apart.*read_shards"):
        list(group_by_prompt(2)(samples))


def test_a_filter_before_grouping_loses_only_what_it_removes(tmp_path):
    dataset = write(tmp_path, [{"__group__": i // 3, "latents.npy": noise(i)} for i in range(6)])
    odd = wds.select(lambda sample: int(sample["__key__"]) % 2)
    (batch,) = in_a_plain_pipeline(dataset, odd, group_by_prompt(2), decode())
    assert groups_of(batch) == {0: [1], 1: [3, 5]}


def test_every_split_is_normalised_with_the_train_statistics(tmp_path):
    write(tmp_path, [{"json": {"hpsv2": score}} for score in (1.0, 5.0)])
    val = write(tmp_path, [{"json": {"hpsv2": 9.0}}], split="val")
    (batch,) = in_a_loader(val, bucket_batch(1), decode(), normalize_scores("hpsv2"))
    assert batch["y"].tolist() == [3.0]


def test_a_constant_score_normalises_to_zero():
    (batch,) = normalize_scores("hpsv2", stats={"mean": 2, "std": 0})([{"meta": [{"hpsv2": 2}]}])
    assert batch["y"].tolist() == [0.0]


def test_a_target_that_rows_lack_is_refused_with_the_count(run, dataset):
    stage = normalize_scores("pick_score", stats=dataset.stats)
    with pytest.raises(WdsgenError, match=r"7 .*no pick_score score"):
        list(run(dataset, group_by_prompt(7), decode(), stage))


def test_a_plain_pipeline_asks_for_the_statistics(dataset):
    with pytest.raises(WdsgenError, match="needs stats="):
        list(in_a_plain_pipeline(dataset, bucket_batch(4), decode(), normalize_scores("hpsv2")))


def test_denormalize_does_not_guess_among_several_scores(dataset):
    with pytest.raises(WdsgenError, match=r"dataset\.stats\[target\]"):
        denormalize(0.0, dataset.stats)
