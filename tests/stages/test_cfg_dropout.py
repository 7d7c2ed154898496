import pytest
import torch
from torch.nn.functional import pad

from tests.stages.helpers import in_a_loader, numbered, plain, randn, rows, write
from wdsgen import WdsgenError, apply_cfg_dropout, bucket_batch, cfg_dropout, decode

SAMPLES = numbered(
    {
        "text.npy": randn(i, 3 + i % 3, 4).bfloat16(),
        "mask.npy": torch.arange(3 + i % 3) != 1,
        "pooled.npy": randn(i, 6).half(),
        "caption.txt": f"caption {i}",
        "cls": i % 5,
    }
    for i in range(24)
)


def null_of(length):
    return {"text": randn(99, length, 4), "mask": torch.arange(length) < 2, "pooled": randn(98, 6), "cls": 5}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    null = {key: value for key, value in null_of(2).items() if key != "cls"}
    return write(tmp_path_factory.mktemp("text"), SAMPLES, null=null)


@pytest.mark.parametrize("length", [1, 5, 8], ids=["shorter", "as long", "longer"])
def test_a_dropped_sample_is_the_null_in_full_and_the_others_are_untouched(run, dataset, length):
    null = null_of(length)
    found = rows(run(dataset, bucket_batch(6), decode(), cfg_dropout(0.5, null=null)))
    assert 0 < sum(row["dropped"] for row in found) < 24
    for row in found:
        own = {name.partition(".")[0]: value for name, value in SAMPLES[int(row["__key__"])].items()}
        expected = null | {"caption": ""} if row["dropped"] else own
        extra = len(row["text"]) - len(expected["text"])
        assert extra >= 0
        assert plain(row["text"]) == plain(pad(expected["text"], (0, 0, 0, extra)).bfloat16())
        assert plain(row["mask"]) == plain(pad(expected["mask"], (0, extra)))
        assert plain(row["pooled"]) == plain(expected["pooled"].half())
        assert (row["caption"], row["cls"]) == (expected["caption"], expected["cls"])


def test_a_loader_takes_the_null_and_the_null_class_from_the_set(dataset):
    implied = list(in_a_loader(dataset, bucket_batch(6), decode(), cfg_dropout(0.5)))
    stated = list(in_a_loader(dataset, bucket_batch(6), decode(), cfg_dropout(0.5, null=null_of(2))))
    assert plain(implied) == plain(stated)


def test_zeros_blank_the_embeddings_and_leave_a_mask_to_attend_to(run, tmp_path):
    dataset = write(tmp_path, [{"text.npy": randn(i, i + 1, 4), "pooled.npy": randn(i, 6)} for i in range(3)])
    (batch,) = run(dataset, bucket_batch(3), decode(), cfg_dropout(1, null="zeros"))
    assert not batch["text"].any() and not batch["pooled"].any()
    assert batch["mask"].all()


def test_a_null_whose_mask_is_all_false_keeps_one_token(run, dataset):
    null = null_of(2) | {"mask": torch.zeros(2)}
    for row in rows(run(dataset, bucket_batch(24), decode(), cfg_dropout(1, null=null))):
        assert row["mask"].tolist() == [True, False, False, False, False]


def test_a_second_text_encoders_fields_are_swapped_too(run, tmp_path):
    sample = {"text.npy": randn(0, 2, 4), "text_2.npy": randn(1, 3, 5), "mask_2.npy": torch.ones(3) > 0}
    null = {"text": randn(2, 2, 4), "text_2": randn(3, 1, 5), "mask_2": torch.ones(1) > 0}
    dataset = write(tmp_path, [sample])
    (batch,) = run(dataset, bucket_batch(1), decode(), cfg_dropout(1, null=null))
    assert torch.equal(batch["text_2"][0], pad(null["text_2"], (0, 0, 0, 2)))
    assert batch["mask_2"].tolist() == [[True, False, False]]
    with pytest.raises(WdsgenError, match="no null for text_2"):
        list(run(dataset, bucket_batch(1), decode(), cfg_dropout(1, null=null["text"])))


def test_fields_that_are_only_named_like_embeddings_need_no_null(run, tmp_path):
    dataset = write(
        tmp_path, [{"caption.txt": "a", "text_length.npy": torch.tensor(1), "text_source.txt": "web"}]
    )
    (batch,) = run(dataset, bucket_batch(1), decode(), cfg_dropout(1))
    assert (batch["caption"], batch["text_length"].tolist(), batch["text_source"]) == ([""], [1], ["web"])


def test_the_rate_is_p_and_each_pass_draws_anew(run, tmp_path):
    dataset = write(tmp_path, [{"caption.txt": "a"}] * 2000)
    batches = run(dataset, bucket_batch(100), decode(), cfg_dropout(0.1))
    first, second = (torch.cat([batch["dropped"] for batch in batches]) for _ in range(2))
    assert 150 < first.sum() < 250 and 150 < second.sum() < 250
    assert (first & second).sum() < 45


@pytest.mark.parametrize(
    ("sample", "null", "message"),
    [
        ({"text.npy": torch.ones(2, 4)}, None, "no null for text.*--null"),
        ({"text.npy": torch.ones(2, 4)}, torch.ones(2, 5), "same model"),
        ({"text.npy": torch.ones(2, 4).half()}, torch.full((2, 4), 1e6), "not finite"),
        ({"latents.npy": torch.ones(1, 2, 2)}, None, "nothing to drop"),
    ],
)
def test_a_missing_or_unfit_null_is_refused_even_before_a_sample_is_dropped(
    run, tmp_path, sample, null, message
):
    with pytest.raises(WdsgenError, match=message):
        list(run(write(tmp_path, [sample]), bucket_batch(1), decode(), cfg_dropout(1e-9, null=null)))


def test_a_batch_that_others_hold_is_left_as_it_was():
    batch = {"text": randn(0, 3, 2, 4), "mask": torch.ones(3, 2) > 0, "cls": torch.arange(3), "note": None}
    before = plain(batch)
    (result,) = cfg_dropout(1, null={"text": torch.ones(1, 4), "cls": 7})([batch])
    assert plain(batch) == before
    assert result["cls"].tolist() == [7, 7, 7] and result["note"] is None


@pytest.mark.parametrize("length", [1, 3, 5])
@pytest.mark.parametrize("each", [False, True], ids=["one null", "a null for each"])
def test_the_function_swaps_text_and_mask_like_a_loop(length, each):
    text, mask, nulls = randn(0, 16, 3, 4), randn(1, 16, 3) > -1, randn(2, 16, length, 4)
    null_mask, generator = torch.arange(length) < 2, torch.Generator().manual_seed(0)
    new, new_mask, dropped = apply_cfg_dropout(
        text, 0.5, null=nulls if each else nulls[0], mask=mask, null_mask=null_mask, generator=generator
    )
    assert 0 < dropped.sum() < 16
    assert torch.equal(text, randn(0, 16, 3, 4))
    for i in range(16):
        tokens, kept = (nulls[i * each], null_mask) if dropped[i] else (text[i], mask[i])
        extra = max(length, 3) - len(tokens)
        assert torch.equal(new[i], pad(tokens, (0, 0, 0, extra)))
        assert torch.equal(new_mask[i], pad(kept, (0, extra)))


def test_the_function_drops_the_same_samples_of_pooled_embeddings_and_classes():
    dropped, pooled = torch.tensor([True, False, True]), randn(0, 3, 4).requires_grad_()
    assert apply_cfg_dropout(torch.arange(3), dropped, null=10)[0].tolist() == [10, 1, 10]
    apply_cfg_dropout(pooled, dropped, null=0.0)[0].sum().backward()
    assert pooled.grad.tolist() == [[0] * 4, [1] * 4, [0] * 4]


def test_the_function_stays_on_the_device_of_its_values():
    results = apply_cfg_dropout(torch.ones(2, 3, 4, device="meta"), 0.5, null=torch.ones(5, 4))
    assert [(result.device.type, result.shape) for result in results] == [
        ("meta", shape) for shape in [(2, 5, 4), (2, 5), (2,)]
    ]


@pytest.mark.parametrize(
    "arguments", [{"p": 10}, {"p": torch.ones(2)}, {"null": torch.ones(3, 5)}, {"mask": torch.ones(2, 4)}]
)
def test_the_function_refuses_what_does_not_fit(arguments):
    with pytest.raises(WdsgenError):
        apply_cfg_dropout(torch.ones(2, 3, 4), **{"p": 0.5, "null": torch.ones(3, 4)} | arguments)
