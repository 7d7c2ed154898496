"""A batch's cached embeddings are those of its captions, whatever stage changes captions."""

import pytest
import torch

from tests.stages.helpers import rows, write
from wdsgen import (
    WdsgenError,
    WdsgenWarning,
    bucket_batch,
    cfg_dropout,
    decode,
    map_batch,
    pick_caption,
    rewrite_captions,
    shuffle_tags,
)

CHANGING = {
    "lower": rewrite_captions(lower=True),
    "replace": rewrite_captions(replace={"TOK": "sks"}),
    "shuffle_tags": shuffle_tags(dropout=1),
    "cfg_dropout": cfg_dropout(1, keys=["caption"]),
}


def cached(root, key="text"):
    sample = {"caption.txt": "TOK, a", "json": {"captions": ["TOK, a", "b"]}}
    return write(root, [sample | {f"{key}.npy": torch.ones(2, 4)}] * 16)


@pytest.mark.parametrize("key", ["text", "pooled", "text_2"])
@pytest.mark.parametrize("stage", CHANGING.values(), ids=CHANGING)
def test_changing_captions_is_refused_until_the_embeddings_are_left_out(run, tmp_path, stage, key):
    dataset = cached(tmp_path, key)
    with pytest.raises(WdsgenError, match=rf"cached {key} as encoded.*decode\(fields"):
        list(run(dataset, bucket_batch(4), decode(), stage))
    found = rows(run(dataset, bucket_batch(4), decode(fields=["caption"]), stage))
    assert len(found) == 16 and "TOK, a" not in {row["caption"] for row in found}


def test_embeddings_that_a_users_stage_made_count_as_cached(run, tmp_path):
    embed = map_batch(lambda batch, rng: batch | {"text": torch.ones(4, 2, 4)})
    with pytest.raises(WdsgenError, match="cached text"):
        list(run(cached(tmp_path), bucket_batch(4), decode(fields=["caption"]), embed, shuffle_tags()))


def test_pick_caption_draws_no_caption_that_lacks_its_embedding(run, tmp_path):
    dataset = cached(tmp_path)
    with pytest.warns(WdsgenWarning, match="keeps a sample's first caption"):
        found = rows(run(dataset, bucket_batch(4), decode(), pick_caption()))
    assert {row["caption"] for row in found} == {"TOK, a"}
    found = rows(run(dataset, bucket_batch(4), decode(fields=["caption", "meta"]), pick_caption()))
    assert {row["caption"] for row in found} == {"TOK, a", "b"}


def test_a_rewrite_that_changes_nothing_is_allowed(run, tmp_path):
    found = rows(run(cached(tmp_path), bucket_batch(4), decode(), rewrite_captions(replace={})))
    assert {row["caption"] for row in found} == {"TOK, a"}
