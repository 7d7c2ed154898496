"""Every public stage, restored at every step."""

import json
import pickle

import pytest
import torch

import wdsgen
from tests.encoding.direct import spell
from tests.stages.helpers import plain, rows
from wdsgen import Loader, bucket_batch, decode
from wdsgen.stages.base import Stage

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def after_decode(stage):
    return lambda size, tokenizer: [bucket_batch(size), decode(size=4), stage(tokenizer)]


def on_captions(stage):
    return lambda size, _: [bucket_batch(size), decode(fields=["caption", "meta"]), stage]


def drawing(batching):
    """With random stages behind it, so that each sample's place in the global batch is checked too."""
    return lambda size, _: [batching(size), decode(size=4), wdsgen.sample_latents(), wdsgen.cfg_dropout(0.5)]


def augmented(size, _):
    batching = bucket_batch(size, aspect=wdsgen.aspect_buckets([(6, 4), (4, 6)]))
    return [batching, decode(fields=["image", "loss_mask"], crop="random", flip=True)]


def brightened(batch, rng):
    return batch | {"image": batch["image"] + torch.from_numpy(rng.random((len(batch["image"]), 1, 1, 1)))}


FOR_ONE_WORLD_SIZE = ("map_batch", "pack_batch")
CASES = {
    "bucket_batch pad": drawing(bucket_batch),
    "bucket_batch drop": drawing(lambda size: bucket_batch(size, tail="drop")),
    "bucket_batch short": drawing(lambda size: bucket_batch(size, tail="short")),
    "bucket_batch by bucket": drawing(lambda size: bucket_batch({(2, 2): size * 2, (3, 2): size})),
    "group_by_prompt": drawing(lambda size: wdsgen.group_by_prompt(size // 2)),
    "k_repeat scatter": drawing(lambda size: wdsgen.k_repeat(size * 2, 3, tail="pad")),
    "k_repeat together": drawing(lambda size: wdsgen.k_repeat(size, 2, placement="together")),
    "decode with aspect_buckets": augmented,
    "sample_latents": after_decode(lambda _: wdsgen.sample_latents(scale=2)),
    "pick_caption": on_captions(wdsgen.pick_caption()),
    "rewrite_captions": on_captions(wdsgen.rewrite_captions(lower=True, replace={"TOK": "cat"})),
    "shuffle_tags": on_captions(wdsgen.shuffle_tags(dropout=0.2, separator=" ")),
    "cfg_dropout": after_decode(lambda _: wdsgen.cfg_dropout(0.5)),
    "map_batch": after_decode(lambda _: wdsgen.map_batch(brightened)),
    "pack_batch": drawing(lambda size: wdsgen.pack_batch(size * 4, patch=1)),
    "by condition and group": lambda size, _: [
        bucket_batch(size),
        decode(size=4, fields=["image", "text"], crop="random", flip=True, per="group"),
        wdsgen.cfg_dropout(0.5, keys=["text"], per="group"),
    ],
    "encode_text": lambda size, _: [
        *on_captions(wdsgen.shuffle_tags(separator=" "))(size, None),
        wdsgen.cfg_dropout(0.3),
        wdsgen.encode_text(spell, trim_text=True),
    ],
    "tokenize": after_decode(wdsgen.tokenize),
    "normalize_scores": after_decode(lambda _: wdsgen.normalize_scores("hpsv2")),
}


def samples_of(batches):
    """A step's valid samples, less the padding that depends on their neighbours."""
    found = rows(batches)
    for row in found:
        if "text" in row:
            row["text"] = row["text"][row.pop("mask")]
        if "text_valid" in row:
            row["text_valid"] = torch.count_nonzero(row["text_valid"])
    return sorted(map(repr, plain(found)))


@pytest.mark.parametrize("case", CASES)
def test_every_stage_is_restored_at_every_step_also_on_another_world_size(everything, tokenizer, case):
    def loader(rank=0, world_size=1, threads=0):
        stages = pickle.loads(pickle.dumps(CASES[case](6 // world_size, tokenizer)))
        return Loader(everything, *stages, seed=3, rank=rank, world_size=world_size, threads=threads)

    unbroken, states, batches = loader(threads=2), [], []
    states.append(json.dumps(unbroken.state_dict()))
    for _ in range(2):
        for batch in unbroken:
            batches.append(batch)
            states.append(json.dumps(unbroken.state_dict()))
    steps = len(unbroken)
    assert len(batches) == 2 * steps > 4
    assert plain(batches[:steps]) != plain(batches[steps:])

    for step, state in enumerate(states[:-1]):
        same, *ranks = loaders = [loader(), *(loader(rank, 3) for rank in range(3))]
        for one in loaders[: 1 if case in FOR_ONE_WORLD_SIZE else None]:
            one.load_state_dict(json.loads(state))
        rest = batches[step : (step // steps + 1) * steps]
        assert plain(list(same)) == plain(rest)
        if case in FOR_ONE_WORLD_SIZE:
            continue
        assert [samples_of(hands) for hands in zip(*ranks, strict=True)] == [
            samples_of([one]) for one in rest
        ]


def test_no_public_stage_is_missing_from_the_cases(tokenizer):
    public = {name: getattr(wdsgen, name) for name in wdsgen.__all__}
    stages = {name for name, value in public.items() if isinstance(value, type) and issubclass(value, Stage)}
    covered = {type(stage).__name__ for case in CASES.values() for stage in case(6, tokenizer)}
    # A Loader reads by itself, and a plain pipeline has no position to restore.
    assert stages - covered == {"read_shards"}
