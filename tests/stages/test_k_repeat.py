import json
from collections import Counter

import pytest

import wdsgen
from tests.stages.helpers import in_a_plain_pipeline, rows, write
from wdsgen import Loader, WdsgenError, bucket_batch, decode, k_repeat


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    samples = [{"caption.txt": f"prompt {i % 4}", "json": {"row": i}} for i in range(11)]
    return write(tmp_path_factory.mktemp("prompts"), samples)


@pytest.fixture(scope="module", params=["ocr/test.txt", "geneval/test_metadata.jsonl"])
def real(request, shared_data, tmp_path_factory):
    """A converted list, and its prompts as a plain reading of the file gives them."""
    file, dest = shared_data / "prompts" / request.param, tmp_path_factory.mktemp("real")
    wdsgen.convert(file.parent, dest, workers=1)
    lines = file.read_text(encoding="utf-8").splitlines()
    texts = [json.loads(line)["prompt"] if file.suffix == ".jsonl" else line for line in lines]
    return wdsgen.Dataset(dest, "test"), [text.strip() for text in texts]


def steps_of(dataset, world_size, batching, **options):
    """For each step, every rank's batch."""
    options |= {"world_size": world_size, "threads": 2, "processes": False}
    ranks = [list(Loader(dataset, batching, decode(), rank=rank, **options)) for rank in range(world_size)]
    return list(zip(*ranks, strict=True))


@pytest.mark.parametrize(
    ("world_size", "batch_size", "k", "placement"),
    [(32, 9, 24, "scatter"), (4, 8, 16, None), (4, 4, 4, "scatter"), (4, 4, 4, "together")],
)
def test_each_drawn_prompt_comes_exactly_k_times_with_prefetching_on(
    real, world_size, batch_size, k, placement
):
    (dataset, texts), drawn = real, {}
    steps = steps_of(dataset, world_size, k_repeat(batch_size, k, placement=placement))
    per_step = world_size * batch_size // k
    assert len(steps) == len(texts) // per_step
    spread = 0
    for number, batches in enumerate(steps):
        assert {(len(b["caption"]), b["__epoch__"], b["__step__"]) for b in batches} == {
            (batch_size, 0, number)
        }
        copies = Counter(
            pair for b in batches for pair in zip(b["group"].tolist(), b["caption"], strict=True)
        )
        assert list(copies.values()) == [k] * per_step
        drawn |= dict(copies.keys())
        spread += sum(len(batch["group"].unique()) for batch in batches)
    assert len(drawn) == len(steps) * per_step
    assert not Counter(drawn.values()) - Counter(texts)
    assert spread == len(drawn) if placement == "together" else spread > 2 * len(drawn)


def test_evaluation_reads_the_prompts_in_order_over_the_ranks(real):
    dataset, texts = real
    steps = steps_of(dataset, 4, bucket_batch(16, tail="short"), shuffle=False)
    assert [row["caption"] for batches in steps for row in rows(batches)] == texts


@pytest.mark.parametrize(("tail", "sizes"), [("drop", [6] * 3), ("pad", [6] * 4), ("short", [4, 6, 6, 6])])
@pytest.mark.parametrize("placement", [None, "together"])
def test_copies_keep_their_metadata_and_repeated_prompts_stay_apart(run, prompts, tail, sizes, placement):
    batches = list(run(prompts, k_repeat(6, 2, tail=tail, placement=placement), decode()))
    assert sorted(len(batch["caption"]) for batch in batches) == sizes
    for batch in batches:
        assert set(Counter(batch["group"].tolist()).values()) == {2}
        assert batch["valid"].tolist() == (batch["group"] >= 0).tolist()
        assert batch["caption"] == [f"prompt {meta['row'] % 4}" for meta in batch["meta"]]
    copies = Counter(row["meta"]["row"] for row in rows(batches))
    assert list(copies.values()) == [2] * (9 if tail == "drop" else 11)


def test_the_epochs_walk_through_the_whole_set(prompts):
    loader = Loader(prompts, k_repeat(6, 2), decode())
    assert {row["meta"]["row"] for _ in range(4) for row in rows(loader)} == set(range(11))


def test_a_k_that_does_not_divide_is_refused_with_those_that_do(prompts):
    with pytest.raises(WdsgenError, match=r"These do: 1, 2, 3, 4, 6, 12\."):
        list(Loader(prompts, k_repeat(3, 5), decode(), rank=0, world_size=4))
    with pytest.raises(WdsgenError, match=r"These do: 1, 3\."):
        list(in_a_plain_pipeline(prompts, k_repeat(3, 6), decode()))
    with pytest.raises(WdsgenError, match=r"These do: 1, 3\."):
        k_repeat(3, 6, placement="together")


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
def test_too_few_prompts_are_refused(run, prompts):
    with pytest.raises(WdsgenError, match="11"):
        list(run(prompts, k_repeat(24, 2), decode()))


def test_a_plain_pipeline_cannot_scatter(prompts):
    with pytest.raises(WdsgenError, match="Only a Loader"):
        list(in_a_plain_pipeline(prompts, k_repeat(4, 2, placement="scatter")))
