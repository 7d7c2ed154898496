"""Stored values against direct calls of the models."""

import json
import shutil

import diffusers
import huggingface_hub.constants
import pytest
import torch
import transformers
from torch.nn.functional import interpolate

import wdsgen
from examples import tiny_pipelines
from tests.encoding.direct import assert_close, by_origin, cropped, shrink
from wdsgen.encoding.models.vae.decoder import LatentDecoder


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def sampled(url):
    """What a trainer gets, in the source's order."""
    stages = wdsgen.bucket_batch(12), wdsgen.decode(), wdsgen.sample_latents()
    [batch] = wdsgen.Loader(url, *stages, shuffle=False, threads=0)
    return batch["latents"]


def test_latents_are_the_posterior_of_the_centre_crop(pictures, pipeline, tmp_path):
    wdsgen.encode(pictures, tmp_path / "set", vae=pipeline, size="48x32", batch_size=5)
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    samples = by_origin(tmp_path / "set")
    assert len(samples) == 12
    for origin, sample in samples.items():
        posterior = vae.encode(cropped(pictures / origin, 48, 32) * 2 - 1).latent_dist
        assert_close(sample["latents"], posterior.mean[0])
        assert_close(sample["latents_std"], posterior.std[0])
        assert "image" not in sample
    dataset = wdsgen.Dataset(tmp_path / "set")
    assert (dataset.latent_scale, dataset.latent_shift) == (0.36, 0.11)


def test_a_deterministic_vae_has_no_std_and_is_only_scaled(pictures, tmp_path):
    vae = diffusers.AutoencoderDC(
        latent_channels=8,
        encoder_block_types="ResBlock",
        decoder_block_types="ResBlock",
        encoder_block_out_channels=(8, 8, 8),
        decoder_block_out_channels=(8, 8, 8),
        encoder_layers_per_block=(1, 1, 1),
        decoder_layers_per_block=(1, 1, 1),
        encoder_qkv_multiscales=((), (), ()),
        decoder_qkv_multiscales=((), (), ()),
        scaling_factor=0.41,
    )
    vae.save_pretrained(tmp_path / "dc")
    wdsgen.encode(pictures, tmp_path / "set", vae=tmp_path / "dc", size=32)
    assert "latents_std" not in wdsgen.Dataset(tmp_path / "set").fields
    images = torch.cat([cropped(path, 32, 32) for path in sorted(pictures.glob("*.png"))])
    assert_close(sampled(tmp_path / "set"), vae.encode(images * 2 - 1).latent * 0.41)


def test_statistics_by_channel_scale_latents_as_their_pipelines_do(pictures, pipeline, tmp_path):
    mean, std = torch.tensor([1.0, -2.0, 0.5, 0.0]), torch.tensor([8.0, 4.0, 2.0, 1.0])
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    vae.register_to_config(latents_mean=mean.tolist(), latents_std=std.tolist(), shift_factor=None)
    vae.quant_conv.bias[4:] = -100  # leaves no noise to sample
    wdsgen.encode(pictures, tmp_path / "set", vae=vae, size=32)
    images = torch.cat([cropped(path, 32, 32) for path in sorted(pictures.glob("*.png"))])
    latents = vae.encode(images * 2 - 1).latent_dist.mean
    assert_close(sampled(tmp_path / "set"), (latents - mean.view(4, 1, 1)) * 0.36 / std.view(4, 1, 1))


def test_a_video_vae_takes_each_image_as_one_frame(pictures, tmp_path):
    vae = diffusers.AutoencoderKLQwenImage(
        base_dim=4,
        z_dim=2,
        dim_mult=[1, 1],
        num_res_blocks=1,
        temperal_downsample=[False],
        latents_mean=[1.0, 2.0],
        latents_std=[2.0, 4.0],
    )
    vae.save_pretrained(tmp_path / "vae")
    wdsgen.encode(pictures, tmp_path / "set", vae=tmp_path / "vae", size=16)
    expected = vae.encode(cropped(pictures / "03.png", 16, 16)[:, :, None] * 2 - 1).latent_dist.mean
    assert_close(by_origin(tmp_path / "set")["03.png"]["latents"], expected[0, :, 0])
    assert wdsgen.Dataset(tmp_path / "set").latent_scale == [0.5, 0.25]


@pytest.mark.parametrize(
    ("suffix", "kind", "pooled"),
    [("", "CLIPTextModel", "pooler_output"), ("_2", "CLIPTextModelWithProjection", "text_embeds")],
)
def test_clip_is_called_as_stable_diffusion_calls_it(pictures, pipeline, tmp_path, suffix, kind, pooled):
    report = wdsgen.encode(pictures, tmp_path / "set", text_encoder=pipeline / f"text_encoder{suffix}")
    model = getattr(transformers, kind).from_pretrained(pipeline / f"text_encoder{suffix}")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(pipeline / f"tokenizer{suffix}")
    null = {"caption": "", **wdsgen.Dataset(tmp_path / "set").null}
    for sample in [*by_origin(tmp_path / "set").values(), null]:
        tokens = tokenizer(sample["caption"], padding="max_length", truncation=True, return_tensors="pt")
        output = model(tokens.input_ids)
        assert_close(sample["text"], output.last_hidden_state[0])
        assert_close(sample["pooled"], output[pooled][0])
        assert sample["mask"].tolist() == tokens.attention_mask[0].bool().tolist()
    assert report.counts["captions cut"] == 3


def test_a_whole_clip_gives_its_text_side(pictures, pipeline, tmp_path):
    text = transformers.CLIPTextConfig.from_pretrained(pipeline / "text_encoder").to_dict()
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    clip = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision)).eval()
    clip.save_pretrained(tmp_path / "clip")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(pipeline / "tokenizer")
    expected = clip.text_model(tokenizer("cat 1", padding="max_length", return_tensors="pt").input_ids)
    for name, model, words in (("saved", tmp_path / "clip", pipeline), ("loaded", clip, tokenizer)):
        wdsgen.encode(pictures, tmp_path / name, text_encoder=model, tokenizer=words)
        assert_close(by_origin(tmp_path / name)["01.png"]["text"], expected.last_hidden_state[0])


@pytest.mark.parametrize(("trim", "masks"), [(False, True), (True, True), (True, False)])
def test_t5_encodes_a_list_of_prompts_and_the_empty_one(t5, tmp_path, trim, masks):
    prompts = ["a cat", "two dogs on a sofa", "a very long prompt, " * 9]
    (tmp_path / "train.txt").write_text("\n".join(prompts))
    options = {"text_length": 16, "trim_text": trim, **({} if masks else {"mask_padding": False})}
    report = wdsgen.encode(tmp_path / "train.txt", tmp_path / "set", text_encoder=t5, **options)
    model = transformers.T5EncoderModel.from_pretrained(t5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(t5)
    null = {"caption": "", **wdsgen.Dataset(tmp_path / "set").null}
    for sample in [*by_origin(tmp_path / "set").values(), null]:
        tokens = tokenizer([sample["caption"]], padding="max_length", truncation=True, max_length=16)
        ids, mask = torch.tensor(tokens.input_ids), torch.tensor(tokens.attention_mask)
        length = int(mask.sum()) if trim else 16
        assert_close(sample["text"], model(ids, mask if masks else None).last_hidden_state[0, :length])
        assert sample["mask"].tolist() == mask[0, :length].bool().tolist()
        assert "pooled" not in sample
    assert (report.samples, report.counts["captions cut"]) == ({"train": 3}, 1)
    recorded = json.loads((tmp_path / "set/.wdsgen/manifest.json").read_text())["provenance"]
    assert recorded["models"]["text_encoder"]["name"] == t5
    assert len(recorded["models"]["text_encoder"]["revision"]) == 40
    assert recorded["options"]["trim_text"] is trim


def test_dinov2_gives_a_patch_token_for_each_latent_cell(dinov2, pictures, tmp_path):
    wdsgen.encode(pictures / "0[01].*", tmp_path / "set", vae=shrink, teacher=dinov2, size=(48, 32))
    model = transformers.Dinov2Model.from_pretrained(dinov2)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    samples = by_origin(tmp_path / "set")
    assert len(samples) == 2
    for origin, sample in samples.items():
        image = interpolate(
            cropped(pictures / origin, 48, 32), (4 * 14, 6 * 14), mode="bicubic", antialias=True
        )
        assert sample["teacher"].shape == (4 * 6, 384)
        assert_close(sample["teacher"], model((image - mean) / std).last_hidden_state[0, 1:])


def test_the_teacher_gives_a_token_for_each_patch_and_normalises_as_its_processor(pictures, tmp_path):
    config = transformers.Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    model = transformers.Dinov2Model(config).eval()
    model.save_pretrained(tmp_path / "dino")
    statistics = {"image_mean": [0.1, 0.5, 0.9], "image_std": [0.5, 0.1, 0.3]}
    (tmp_path / "dino/preprocessor_config.json").write_text(json.dumps(statistics))
    options = {"vae": shrink, "teacher": tmp_path / "dino", "size": (48, 32)}
    wdsgen.encode(pictures / "01.*", tmp_path / "set", **options, teacher_patch=2)
    mean, std = torch.tensor(list(statistics.values())).view(2, 3, 1, 1)
    image = interpolate(cropped(pictures / "01.png", 48, 32), (28, 42), mode="bicubic", antialias=True)
    expected = model((image - mean) / std).last_hidden_state[0, 1:]
    assert len(expected) == 2 * 3
    assert_close(wdsgen.Dataset(tmp_path / "set")[0]["teacher"], expected)
    with pytest.raises(wdsgen.WdsgenError, match="6×4 does not divide into patches of 4×4"):
        wdsgen.encode(pictures, tmp_path / "odd", **options, teacher_patch=4)


def test_an_rae_takes_pixels_in_0_to_1_and_is_normalised_once(pictures, tmp_path):
    rae = diffusers.AutoencoderRAE(
        encoder_hidden_size=64,
        encoder_num_hidden_layers=1,
        encoder_input_size=28,
        decoder_hidden_size=8,
        decoder_num_hidden_layers=1,
        decoder_num_attention_heads=1,
        decoder_intermediate_size=8,
        latents_mean=[[[0.5]]] * 64,
        latents_std=[[[2.0]]] * 64,
        scaling_factor=0.7,
    ).eval()
    rae.save_pretrained(tmp_path / "rae")
    wdsgen.encode(pictures, tmp_path / "set", vae=tmp_path / "rae", size=32)
    expected = rae.encode(
        torch.cat([cropped(path, 32, 32) for path in sorted(pictures.glob("*.png"))])
    ).latent
    assert_close(sampled(tmp_path / "set"), expected)
    decoded = LatentDecoder(tmp_path / "rae", 64)(expected[0]) / 255
    torch.testing.assert_close(decoded, rae.decode(expected).sample[0].clamp(0, 1), atol=1 / 255, rtol=0)
    with pytest.raises(wdsgen.WdsgenError, match="would squash 48×32"):
        wdsgen.encode(pictures, tmp_path / "wide", vae=tmp_path / "rae", size=(48, 32))


@pytest.mark.parametrize("trim", [False, True])
def test_umt5_has_zeros_in_its_padding_as_in_wans_pipeline(pictures, tmp_path, trim):
    config = transformers.UMT5Config(vocab_size=259, d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1)
    model, tokenizer = transformers.UMT5EncoderModel(config).eval(), tiny_pipelines.tokenizer()
    options = {"tokenizer": tokenizer, "trim_text": trim, "keep_images": False}
    wdsgen.encode(pictures, tmp_path / "set", text_encoder=model, **options)
    stages = wdsgen.bucket_batch(12), wdsgen.decode(), wdsgen.cfg_dropout(0.5)
    [batch] = wdsgen.Loader(tmp_path / "set", *stages, threads=0)
    wan = diffusers.WanPipeline(tokenizer, model, vae=None, scheduler=None)
    assert 0 < batch["dropped"].sum() < 12
    assert_close(batch["text"], wan.encode_prompt(batch["caption"], max_sequence_length=512)[0])
    models = json.loads((tmp_path / "set/.wdsgen/manifest.json").read_text())["provenance"]["models"]
    assert models["text_encoder"].get("text_length") == (512 if trim else None)


def test_models_run_in_model_dtype_and_are_stored_in_dtype(pictures, pipeline, tmp_path):
    wdsgen.encode(pictures / "01.*", tmp_path / "run", vae=pipeline, size=16, model_dtype="bf16")
    wdsgen.encode(pictures / "01.*", tmp_path / "kept", vae=pipeline, size=16, dtype="float16")
    vae, image = (
        diffusers.AutoencoderKL.from_pretrained(pipeline / "vae"),
        cropped(pictures / "01.png", 16, 16),
    )
    exact = vae.encode(image * 2 - 1).latent_dist.mean[0]
    torch.testing.assert_close(
        wdsgen.Dataset(tmp_path / "kept")[0]["latents"], exact.half(), atol=1e-3, rtol=1e-3
    )
    torch.testing.assert_close(
        wdsgen.Dataset(tmp_path / "run")[0]["latents"], exact.bfloat16(), atol=0.05, rtol=0
    )


def test_a_hub_pipeline_is_found_by_name_and_subfolder(pictures, pipeline, tmp_path, monkeypatch):
    commit, repository = "c" * 40, tmp_path / "hub/models--test--pipeline"
    shutil.copytree(pipeline, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    for name, root in (("named", "test/pipeline"), ("local", pipeline)):
        wdsgen.encode(pictures, tmp_path / name, vae=root, text_encoder=f"{root}/text_encoder_2", size=16)
    shards = [(tmp_path / name / "train/000000.tar").read_bytes() for name in ("named", "local")]
    assert shards[0] == shards[1]
    models = json.loads((tmp_path / "named/.wdsgen/manifest.json").read_text())["provenance"]["models"]
    assert (models["vae"]["name"], models["vae"]["revision"]) == ("test/pipeline/vae", commit)
    assert models["text_encoder"]["tokenizer"] == "test/pipeline/tokenizer_2"
    with pytest.raises(wdsgen.WdsgenError, match=r"test/absent is not a folder, and the hub gave no config"):
        wdsgen.encode(pictures, tmp_path / "set", vae="test/absent", size=16)
