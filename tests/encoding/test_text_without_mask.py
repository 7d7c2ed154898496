"""Reading FLUX.3's text, whose denoiser attends to every row, and Anima's, which has ids beside it."""

import json

import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close
from tests.encoding.newer_pipelines import build
from tests.encoding.test_newer_families import make_photos

SHORT, LONG = "a cat", "long " * 20
CAPTIONS = [SHORT, f"{LONG}dog\n{SHORT}", "a cow", f"{LONG}hen\n{LONG}fox"]


def encoded(folder, name):
    pipeline, photos = build(name), make_photos(folder / "photos", [""] * 4)
    for path in photos.glob("*.txt"):
        path.unlink()
    rows = [{"file_name": f"{i}.png", "captions": text.split("\n")} for i, text in enumerate(CAPTIONS)]
    (photos / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    wdsgen.encode(photos, folder / "set", model=pipeline, size=32, shuffle=False)
    return pipeline, wdsgen.Dataset(folder / "set")


@pytest.fixture(scope="module")
def flux3(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("flux3"), "flux3")


def batches(dataset, is_plain, *stages):
    if not is_plain:
        return list(wdsgen.Loader(dataset, *stages, shuffle=False, threads=0))
    stream = wdsgen.read_shards()([dataset])
    for stage in stages:
        stream = stage(stream)
    return list(stream)


@torch.no_grad()
def padded_by_encoder(pipeline, caption, multiple):
    embed = pipeline.blocks.sub_blocks["text_encoder"]._get_qwen3_vl_prompt_embeds
    return embed(pipeline.text_encoder, pipeline.tokenizer, caption, pad_multiple=multiple)[0]


@pytest.mark.parametrize("is_plain", [False, True])
def test_a_batch_has_texts_of_one_length(flux3, is_plain):
    pipeline, dataset = flux3
    found = batches(dataset, is_plain, wdsgen.bucket_batch(2), wdsgen.decode())
    assert sorted(batch["text"].shape[1] for batch in found) == [80, 160]
    for batch in found:
        assert batch["mask"].all()
        assert_close(batch["text"][1], padded_by_encoder(pipeline, batch["caption"][1], 80))


@pytest.mark.parametrize("is_plain", [False, True])
@pytest.mark.parametrize("change", ["null", "variant", "length"])
def test_a_shorter_text_is_padded_as_its_encoder_would_pad_it(flux3, is_plain, change):
    (pipeline, dataset), padded = flux3, 0
    for seed in range(4):
        stages = {
            "null": [wdsgen.decode(), wdsgen.cfg_dropout(0.5, null=dataset.null, seed=seed)],
            "variant": [wdsgen.decode(), wdsgen.pick_caption(seed=seed)],
            "length": [wdsgen.decode(text_length=240)],
        }
        for batch in batches(dataset, is_plain, wdsgen.bucket_batch(2), *stages[change]):
            for caption, text, mask in zip(batch["caption"], batch["text"], batch["mask"], strict=True):
                assert_close(text, padded_by_encoder(pipeline, caption, len(text)))
                assert mask.sum() == (160 if LONG in caption else 80)
                padded += not mask.all()
    assert padded


@pytest.mark.parametrize("keys", [None, ["text", "caption"]])
def test_animas_ids_follow_the_caption_that_is_drawn_or_dropped(tmp_path, keys):
    pipeline, dataset = encoded(tmp_path, "anima")
    seen = set()
    for seed in range(4):
        stages = wdsgen.decode(fields=["text", "caption"]), wdsgen.pick_caption(seed=seed)
        [batch] = batches(
            dataset, False, wdsgen.bucket_batch(4), *stages, wdsgen.cfg_dropout(0.3, keys=keys, seed=seed)
        )
        for caption, ids, mask in zip(
            batch["caption"], batch["text_t5_ids"], batch["text_t5_mask"], strict=True
        ):
            assert ids[mask].tolist() == pipeline.t5_tokenizer(caption)["input_ids"]
            seen.add(caption)
    assert "" in seen and len(seen) > 4


def test_qwen_image_21_refuses_references_that_its_text_encoder_would_have_to_see(tmp_path):
    with wdsgen.Writer(tmp_path / "pairs") as writer:
        picture = Image.new("RGB", (64, 64), "red")
        writer.write({"png": picture, "style@reference.png": picture.resize((96, 64)), "txt": "make it blue"})
    with pytest.raises(wdsgen.WdsgenError, match="--only latents"):
        wdsgen.encode(tmp_path / "pairs", tmp_path / "set", model=build("qwen_image21"), size=32)
