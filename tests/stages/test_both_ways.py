"""A stage follows the same rules in a Loader and in a plain pipeline, among other people's stages."""

import numpy as np
import pytest
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from tests.stages.helpers import plain, randn, rows, write
from wdsgen import Loader, WdsgenError, bucket_batch, decode, read_shards
from wdsgen.read.choices import with_drawn_captions

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def streamed(dataset, *stages):
    return wds.DataPipeline([dataset].copy, read_shards(), *stages)


@pytest.fixture(scope="module")
def scored(tmp_path_factory):
    """Five groups of two. Sample i has the class i, and the score i / 2 that only the index holds."""
    folder = tmp_path_factory.mktemp("scored")
    write(folder, [{"__group__": i // 2, "latents.npy": randn(i, 2, 2, 2), "cls": i} for i in range(10)])
    wdsgen.add(folder, lambda batch: {"score": batch["cls"] / 2}, fields=["cls"])
    return wdsgen.Dataset(folder)


@pytest.mark.parametrize("tail", ["pad", "drop", "short"])
@pytest.mark.parametrize(
    "batching",
    [
        lambda tail: bucket_batch(7, tail=tail),
        lambda tail: wdsgen.group_by_prompt(4, tail=tail),
        lambda tail: wdsgen.k_repeat(6, 2, placement="together", tail=tail),
    ],
    ids=["bucket_batch", "group_by_prompt", "k_repeat"],
)
def test_a_stream_ends_with_the_tail_of_a_loader(scored, batching, tail):
    def batches(source):
        return [plain([batch[key] for key in ("__key__", "valid", "group")]) for batch in source]

    planned = Loader(scored, batching(tail), decode(), shuffle=False, threads=0)
    assert batches(streamed(scored, batching(tail), decode())) == batches(planned)


@pytest.mark.parametrize(
    ("stage", "message"),
    [
        (wdsgen.sample_latents(images=["source"]), "needs 'source_latents'"),
        (wdsgen.pick_caption(), "needs 'caption'"),
        (wdsgen.shuffle_tags(), "needs 'caption'"),
        (wdsgen.cfg_dropout(0.1, keys=["text"]), "needs 'text'"),
    ],
    ids=repr,
)
def test_a_missing_key_is_refused_both_ways(run, scored, stage, message):
    with pytest.raises(WdsgenError, match=message):
        list(run(scored, bucket_batch(5), decode(), stage))


def test_the_place_of_a_stage_does_not_depend_on_its_name(everything):
    class tokenize(wdsgen.rewrite_captions):
        pass

    loader = Loader(
        everything, bucket_batch(2), decode(fields=["caption"]), tokenize(lower=True), wdsgen.cfg_dropout(0)
    )
    assert next(iter(loader))["caption"][0].startswith("a photo of tok")


def test_the_first_further_caption_is_not_taken_for_the_tenth():
    sample = {"caption.txt": 0, "text.npy": 0}
    sample |= {
        f"{stem}@c{n}.{suffix}": n
        for n in range(1, 12)
        for stem, suffix in [("caption", "txt"), ("text", "npy")]
    }
    drawn = with_drawn_captions([sample] * 12, (np.arange(12) + 0.5) / 12)
    for n, members in enumerate(drawn):
        untagged = {name: value for name, value in members.items() if "@" not in name}
        assert untagged == {"caption.txt": n, "text.npy": n}


def test_a_raw_sample_has_one_private_key(scored):
    for batches in (streamed(scored, bucket_batch(4)), Loader(scored, bucket_batch(4), threads=0)):
        names = {name for batch in batches for sample in batch for name in sample if name.startswith("__")}
        assert names - {"__url__"} == {"__key__", "__wdsgen__"}


def test_added_scores_and_groups_survive_stock_stages(scored):
    target = wdsgen.normalize_scores("score", stats=scored.stats)
    before = [wds.shuffle(10, seed=0), wds.decode(only=["cls"]), wds.map(dict), wdsgen.group_by_prompt(1)]
    for batch in streamed(scored, *before, decode(), target):
        first, second = batch["cls"].tolist()
        assert first // 2 == second // 2 and batch["raw_y"].tolist() == [first / 2, second / 2]
    for stages in ([decode()], [bucket_batch(5), decode(), wds.unbatched()]):
        batches = streamed(scored, *stages, wds.batched(2), target)
        assert [y for batch in batches for y in batch["raw_y"].tolist()] == [i / 2 for i in range(10)]


def test_a_dataloader_collates_raw_and_decoded_samples(scored):
    for stages in ([], [decode()]):
        batches = DataLoader(streamed(scored, *stages), batch_size=5)
        assert [key for batch in batches for key in batch["__key__"]] == [f"{i:09d}" for i in range(10)]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_crops_and_padding_survive_the_way_out_of_a_dataloaders_worker(everything):
    batching = bucket_batch(4, aspect=[(8, 4), (4, 8)])
    raw = DataLoader(streamed(everything, batching), batch_size=None, num_workers=1)
    found = rows(decode(fields=["image"])(raw))
    assert sorted(int(row["__key__"]) for row in found) == list(range(26))
    for row in found:
        assert row["image"].shape == ((3, 4, 8) if int(row["__key__"]) % 5 else (3, 8, 4))
