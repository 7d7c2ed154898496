import json

import numpy as np
import pytest
import torch

import wdsgen
from tests.stages.helpers import numbered, picture, plain, randn, write
from wdsgen import Loader, WdsgenError, cfg_dropout, decode, pack_batch, sample_latents


def shape_of(i):
    """Pictures of several sizes, and a clip in every four."""
    return 3, (1, 1, 1, 3 + i % 3)[i % 4], 2 + 2 * (i % 3), 2 + 2 * (i % 5)


def latents_of(i):
    return randn(i, *shape_of(i))


def naive_tokens(latents, patch):
    _, frames, height, width = latents.shape
    places = [(t, y, x) for t in range(frames) for y in range(height // patch) for x in range(width // patch)]
    cells = [latents[:, t, y * patch : (y + 1) * patch, x * patch : (x + 1) * patch] for t, y, x in places]
    return torch.stack([one.flatten() for one in cells]), places


def segments(batch, prefix=""):
    edges = batch[f"{prefix}cu_seqlens"].tolist()
    return {int(key): slice(*edges[i : i + 2]) for i, key in enumerate(batch["__key__"]) if batch["valid"][i]}


@pytest.fixture(scope="module")
def mix(tmp_path_factory):
    samples = [
        {
            "latents.npy": latents_of(i),
            "text.npy": randn(i, 1 + i % 7, 4),
            "teacher.npy": randn(i, 1 + i % 3, 2),
            "cls": i,
        }
        for i in range(300)
    ]
    return write(tmp_path_factory.mktemp("mix"), numbered(samples), null=torch.zeros(1, 4))


@pytest.mark.parametrize("patch", [1, 2])
def test_a_pack_has_each_samples_tokens_in_the_order_of_a_naive_loop(mix, run, patch):
    seen, tokens = [], 1200 // patch**2
    batches = list(run(mix, pack_batch(tokens, patch=patch), decode()))
    for batch in batches:
        assert batch["cu_seqlens"].dtype == torch.int32
        assert len(batch["latents"]) == len(batch["positions"]) == batch["cu_seqlens"][-1] <= tokens
        for row, (i, own) in enumerate(segments(batch).items()):
            expected, places = naive_tokens(latents_of(i), patch)
            assert torch.equal(batch["latents"][own], expected)
            assert list(map(tuple, batch["positions"][own].tolist())) == places
            assert batch["grids"][row].tolist() == [side + 1 for side in places[-1]]
            assert torch.equal(batch["text"][row][batch["mask"][row]], randn(i, 1 + i % 7, 4))
            assert torch.equal(batch["teacher"][row], randn(i, 1 + i % 3, 2))
            assert batch["cls"][row] == i
            seen.append(i)
    assert sorted(seen) == list(range(300))
    assert np.mean([len(batch["latents"]) for batch in batches[:-1]]) > 0.97 * tokens


def test_text_can_count_towards_the_budget(mix, run):
    loads = [
        len(one["latents"]) + one["mask"].sum() for one in run(mix, pack_batch(200, text=True), decode())
    ]
    assert max(loads) == 200
    assert np.mean(loads[:-1]) > 194


def test_ranks_get_equal_steps_even_loads_and_every_sample_once(mix):
    ranks = [Loader(mix, pack_batch(150), decode(), rank=rank, world_size=4, threads=0) for rank in range(4)]
    orders = []
    for _ in range(2):
        steps = list(zip(*ranks, strict=True))
        assert len(steps) == len(ranks[0]) == ranks[0].summary().steps
        loads = np.array([[len(batch["latents"]) for batch in step] for step in steps[:-1]])
        assert (loads.min(axis=1) >= 0.97 * loads.max(axis=1)).all()
        orders.append([i for step in steps for batch in step for i in segments(batch)])
        assert sorted(orders[-1]) == list(range(300))
    assert orders[0] != orders[1]


def test_a_rank_that_the_last_step_leaves_empty_gets_padding(tmp_path):
    dataset = write(tmp_path, numbered([{"latents.npy": randn(i, 1, 4, 4)} for i in range(5)]))
    ranks = [Loader(dataset, pack_batch(4), decode(), rank=rank, world_size=3) for rank in range(3)]
    valid = [sorted(bool(batch["valid"]) for batch in step) for step in zip(*ranks, strict=True)]
    assert valid == [[True] * 3, [False, True, True]]
    assert ranks[0].summary().buckets[0].padded == 1


def test_a_sample_over_the_budget_is_named_when_the_loader_is_made(tmp_path):
    shapes = {"small": (1, 4, 4), "huge": (1, 40, 40), "odd": (1, 3, 4)}
    write(tmp_path, [{"__key__": key, "latents.npy": torch.zeros(shape)} for key, shape in shapes.items()])
    with pytest.raises(WdsgenError, match=r"'huge' .* has 1,600 tokens, and a pack holds from 1 to 100"):
        Loader(tmp_path, pack_batch(100, patch=1), decode())
    with pytest.raises(WdsgenError, match=r"'odd' .* cannot be cut into tokens of 2×2"):
        Loader(tmp_path, pack_batch(1000), decode())


def test_references_masks_scales_and_dropout_follow_the_tokens(tmp_path, run):
    def sample(i):
        second = {"ref_2_latents.npy": randn(i + 99, 3, 1, 2, 2)} if i % 3 == 1 else {}
        further = {"ref_latents.npy": randn(i + 50, 3, 1, 4, 2), "latents_std.npy": torch.zeros(shape_of(i))}
        mask = picture(i, *shape_of(i)[:1:-1]).convert("L")
        return {"latents.npy": latents_of(i), "loss_mask.png": mask, **further, **second}

    dataset, scale = write(tmp_path, numbered(list(map(sample, range(24))))), torch.tensor([1.0, 2, 4])
    stages = [decode(), sample_latents(scale=scale, images=["ref"]), cfg_dropout(0.5, keys=["ref_latents"])]
    for batch in run(dataset, pack_batch(90), *stages):
        assert sum(len(batch.get(f"{prefix}latents", ())) for prefix in ("", "ref_", "ref_2_")) <= 90
        for row, (i, own) in enumerate(segments(batch).items()):
            given, kept = sample(i), not batch["dropped"][row]
            weights = torch.from_numpy(np.array(given["loss_mask.png"]) / np.float32(255)).expand(shape_of(i))
            assert torch.equal(batch["loss_mask"][own], naive_tokens(weights, 2)[0])
            for prefix in ("", "ref_", "ref_2_")[: 2 + (i % 3 == 1)]:
                scaled = given[f"{prefix}latents.npy"] * scale.view(3, 1, 1, 1) * (kept or not prefix)
                assert torch.equal(
                    batch[f"{prefix}latents"][segments(batch, prefix)[i]], naive_tokens(scaled, 2)[0]
                )


def test_packs_are_restored_at_every_step(mix):
    def loader(world_size=2, **options):
        mixture = wdsgen.Mixture([mix, mix], repeats=[0.25, 0.15])
        stages = [pack_batch(200, cost=lambda n: n * n), decode(), cfg_dropout(0.5)]
        return Loader(mixture, *stages, rank=1, world_size=world_size, **options)

    unbroken = loader()
    states, batches = [unbroken.state_dict()], []
    for _ in range(2):
        for batch in unbroken:
            batches.append(plain(batch))
            states.append(json.loads(json.dumps(unbroken.state_dict())))
    steps, again = len(unbroken), loader(threads=0)
    assert len(batches) == 2 * steps > 8
    for step, state in enumerate(states[:-1]):
        again.load_state_dict(state)
        assert plain(list(again)) == batches[step : (step // steps + 1) * steps]
