"""Text is encoded without the padding that is not stored. test_families.py checks the values."""

import pytest
import torch
import transformers

import wdsgen
from tests.encoding.pipelines import build, language_model
from wdsgen.encoding.models.text.unpadded import unpadded

MASKS = {
    "right": [[1, 1, 1, 0, 0, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0, 0, 0, 0, 0]],
    "left": [[0, 0, 0, 0, 0, 0, 0, 1, 1, 1], [0, 0, 0, 0, 0, 1, 1, 1, 1, 1]],
    "middle": [[1, 1, 0, 0, 0, 0, 0, 0, 1, 1], [1, 1, 1, 0, 0, 0, 0, 0, 1, 1]],
}


def encoder(kind):
    torch.manual_seed(0)
    if kind == "t5":
        config = transformers.T5Config(vocab_size=64, d_model=8, d_kv=8, d_ff=8, num_layers=2, num_heads=1)
        return transformers.T5EncoderModel(config).eval()
    if kind == "bert":
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
        return transformers.BertModel(transformers.BertConfig(vocab_size=64, **sizes)).eval()
    if kind == "gemma":
        return transformers.Gemma2Model(
            transformers.Gemma2Config(**language_model(), sliding_window=3)
        ).eval()
    return transformers.Qwen3ForCausalLM(transformers.Qwen3Config(**language_model())).eval()


def token_counts(model):
    counts = []
    embedding = model.encoder.embed_tokens if hasattr(model, "shared") else model.get_input_embeddings()
    embedding.register_forward_hook(lambda _, given, __: counts.append(given[0].numel()))
    return counts


@pytest.mark.parametrize("side", MASKS)
@pytest.mark.parametrize("kind", ["t5", "bert", "gemma", "gemma numbered", "qwen", "qwen numbered"])
@torch.no_grad()
def test_the_values_of_the_tokens_stay_wherever_the_padding_is(kind, side):
    model, mask = encoder(kind.split()[0]), torch.tensor(MASKS[side])
    given = {"attention_mask": mask, "output_hidden_states": True}
    if "numbered" in kind:
        given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
    ids, counts = torch.randint(3, 60, mask.shape), token_counts(model)
    expected = model(ids, **given).hidden_states
    with unpadded(model):
        found = model(ids, **given).hidden_states
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one[mask == 1], other[mask == 1], atol=1e-5, rtol=1e-4)
    may_move = {"left": kind[0] in "gq", "middle": kind == "qwen numbered"}.get(side, True)
    assert counts == [20, 2 * int(mask[1].sum() + (side != "left")) if may_move else 20]
    assert not model._forward_hooks and not model._forward_pre_hooks


@pytest.mark.parametrize(("name", "is_live"), [("wan", False), ("z_image", False), ("flux", True)])
def test_captions_of_a_length_share_a_batch_and_the_set_keeps_its_order(name, is_live, tmp_path):
    captions = [f"{number} " + ("long " * 20 if number % 2 else "") + "cat" for number in range(32)]
    (tmp_path / "prompts.txt").write_text("\n".join(captions * 2))
    pipeline = build(name)
    counts = token_counts(pipeline.text_encoder_2 if is_live else pipeline.text_encoder)
    wdsgen.encode(tmp_path / "prompts.txt", tmp_path / "set", model=pipeline, only="text", shuffle=False)
    samples = list(wdsgen.Dataset(tmp_path / "set"))
    assert [sample["caption"] for sample in samples] == captions * 2
    needed = sum(int(sample["mask"].sum()) for sample in samples[:32])
    assert needed <= sum(counts) <= needed * 1.15
    assert (needed == 32 * 512) == is_live
