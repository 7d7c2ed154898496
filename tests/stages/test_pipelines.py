"""read_shards, the order of stages, and stages under DataLoader workers."""

import pickle
from pathlib import Path

import pytest
import torch
import webdataset as wds
from torch.utils.data import DataLoader

import wdsgen
from tests.stages.helpers import Several, in_a_plain_pipeline, keys, plain, rows, write
from wdsgen import WdsgenError, bucket_batch, cfg_dropout, decode, read_shards

ORDER = "order: read_shards, bucket_batch .*, decode, "


def members(samples):
    return [
        {name: value for name, value in s.items() if name == "__key__" or name[:2] != "__"} for s in samples
    ]


def chain(dataset, tokenizer, batching=None, seed=0):
    return [
        batching or bucket_batch(2),
        decode(size=8, fields=["latents", "image", "loss_mask", "caption", "cls", "meta"]),
        wdsgen.sample_latents(scale=2, seed=seed),
        wdsgen.pick_caption(seed=seed),
        wdsgen.rewrite_captions(lower=True, replace={"TOK": "cat"}),
        cfg_dropout(0.5, null=dataset.null, seed=seed),
        wdsgen.tokenize(tokenizer),
        wdsgen.normalize_scores("hpsv2", stats=dataset.stats),
    ]


def test_read_shards_yields_what_the_stock_reader_does(everything):
    stock = members(wds.WebDataset(everything.urls, shardshuffle=False))
    folder = Path(everything.urls[0]).parent
    assert len(stock) == 26 and len(everything.urls) > 2
    for urls in (
        everything.urls,
        [f"{folder}/{{000000..{len(everything.urls) - 1:06d}}}.tar"],
        [f"{folder}/*.tar"],
    ):
        assert members(read_shards()(urls)) == stock


def test_other_peoples_compressed_tars_need_no_index(shared_data):
    url = str(shared_data / "tars" / "sample.tgz")
    stock = {s["__key__"]: int(s["cls"]) for s in wds.WebDataset(url, shardshuffle=False)}
    batches = wds.DataPipeline(wds.SimpleShardList(url), read_shards(), bucket_batch(32), decode(size=16))
    assert {row["__key__"]: row["cls"] for row in rows(batches)} == stock


@pytest.mark.parametrize("length", [700, 2048], ids=["inside a member", "between two samples"])
def test_read_shards_names_a_cut_tar(tmp_path, length):
    (url,) = write(tmp_path, [{"caption.txt": "a" * 400}] * 4).urls
    Path(url).write_bytes(Path(url).read_bytes()[:length])
    with pytest.raises(WdsgenError, match=r"000000\.tar"):
        list(read_shards()([url]))


@pytest.mark.parametrize(
    "names",
    [
        ["bucket_batch", "cfg_dropout", "decode"],
        ["bucket_batch", "cfg_dropout"],
        ["decode", "bucket_batch"],
        ["bucket_batch", "decode", "decode"],
        ["bucket_batch", "group_by_prompt", "decode"],
        ["bucket_batch", "decode", "tokenize", "cfg_dropout"],
        ["bucket_batch", "decode", "cfg_dropout", "pick_caption"],
        ["bucket_batch", "decode", "tokenize", "rewrite_captions"],
        ["bucket_batch", "decode", "cfg_dropout", "sample_latents"],
        ["bucket_batch", "read_shards"],
    ],
    ids=" ".join,
)
def test_a_wrong_order_shows_the_right_one(run, everything, tokenizer, names):
    stages = [*chain(everything, tokenizer), wdsgen.group_by_prompt(2), read_shards()]
    by_name = {type(stage).__name__: stage for stage in stages}
    with pytest.raises(WdsgenError, match=ORDER):
        list(run(everything, *map(by_name.get, names)))


def test_a_pipeline_without_a_reader_or_without_urls_shows_the_order(everything):
    for stages in ([wds.SimpleShardList(everything.urls), bucket_batch(2)], [read_shards(), bucket_batch(2)]):
        with pytest.raises(WdsgenError, match=ORDER):
            list(wds.DataPipeline(*stages))


def test_draws_follow_the_seed_survive_pickling_and_use_no_global_generator(everything, tokenizer):
    def batches(stages):
        return plain(list(wds.DataPipeline(wds.SimpleShardList(everything.urls), *stages)))

    def stages(seed):
        return [read_shards(), *chain(everything, tokenizer, seed=seed)]

    state = torch.get_rng_state()
    assert batches(stages(0)) == batches(pickle.loads(pickle.dumps(stages(0)))) != batches(stages(1))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_loaders_helper_processes_give_the_batches_of_its_own_thread(everything, tokenizer):
    stages = chain(everything, tokenizer)
    with wdsgen.Loader(everything, *stages, threads=1, processes=True) as helped:
        assert plain(list(helped)) == plain(list(wdsgen.Loader(everything, *stages, threads=0)))


def test_ranks_of_a_plain_pipeline_draw_differently(monkeypatch):
    draws = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        draws += [batch["dropped"].tolist() for batch in cfg_dropout(0.5)([{"caption": ["a"] * 64}])]
    assert draws[0] != draws[1]


@pytest.mark.parametrize(("start", "persistent"), [("fork", False), ("fork", True), ("spawn", True)])
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning", "ignore:This DataLoader will create")
def test_workers_share_out_the_samples_and_draw_anew_in_each_pass(everything, tokenizer, start, persistent):
    batchings = [bucket_batch(2), wdsgen.group_by_prompt(2), wdsgen.k_repeat(4, 2, tail="pad")]
    pipelines = [in_a_plain_pipeline(everything, *chain(everything, tokenizer, one)) for one in batchings]
    aspect = bucket_batch(2, aspect=[(8, 4), (4, 8)])
    pipelines.append(in_a_plain_pipeline(everything, aspect, decode(fields=["image"], flip=True)))
    pipelines.append(wds.DataPipeline([{"caption": ["a"] * 64}].copy, cfg_dropout(0.5)))
    options = {"multiprocessing_context": start, "persistent_workers": persistent}
    loader = DataLoader(
        Several(pipelines), batch_size=None, num_workers=2, collate_fn=pickle.dumps, **options
    )
    draws = set()
    for _ in range(2):
        workers = list(map(pickle.loads, loader))
        by_shape, grouped, repeated, by_aspect, probes = (a + b for a, b in zip(*workers, strict=True))
        for batches in (by_shape, grouped, by_aspect):
            assert sorted(keys(batches)) == [f"{i:09d}" for i in range(26)]
        assert sorted(int(row["group"]) for row in rows(repeated)) == sorted([*range(13)] * 2)
        assert all((row["text_ids"][0] == 1) == row["dropped"] for row in rows(by_shape))
        draws |= {tuple(probe["dropped"].tolist()) for probe in probes}
    assert len(draws) == 4
