"""What `--model` stores, against what each pipeline's own `__call__` hands its denoiser and its VAE."""

import inspect
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding import newer_pipelines
from tests.encoding.direct import assert_close, cropped, normalised_mean
from tests.encoding.pipelines import BUILDERS, EDITORS, VIDEO_BUILDERS, build
from tests.encoding.sound_pipelines import SOUND_BUILDERS, build_with_sound
from tests.sets import load
from wdsgen.encoding.models.families.registry import FAMILIES
from wdsgen.encoding.models.vae.decoder import LatentDecoder

WIDTH, HEIGHT = 64, 32
# Capitals, spaces and markup show whether a caption is cleaned as the pipeline cleans it.
CAPTIONS = [" A <b>Red</b> Cat &amp; a DOG ", "very " * 120 + "long"]
TRIMMED = {"qwen_image", "sana", "pixart", "z_image", "lumina2"}


@pytest.fixture(scope="module", params=BUILDERS)
def case(request, tmp_path_factory):
    """A pipeline, and the set made from its folder after the denoiser's weights were deleted."""
    folder, pipeline = tmp_path_factory.mktemp(request.param), build(request.param)
    pipeline.save_pretrained(folder / "model")
    [weights] = (
        path for part in ("unet", "transformer") for path in folder.glob(f"model/{part}/*.safetensors")
    )
    weights.unlink()
    shutil.rmtree(folder / "model/scheduler")
    (folder / "photos").mkdir()
    for i, caption in enumerate(CAPTIONS):
        coarse = Image.fromarray(np.random.default_rng(i).integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize((80, 64)).save(folder / f"photos/{i}.png")
        (folder / f"photos/{i}.txt").write_text(caption)
    report = wdsgen.encode(
        folder / "photos", folder / "set", model=folder / "model", size=(WIDTH, HEIGHT), shuffle=False
    )
    return SimpleNamespace(name=request.param, pipeline=pipeline, folder=folder, report=report)


def batch_of(case, *stages, fields=None):
    stages = wdsgen.bucket_batch(2), wdsgen.decode(fields=fields), *stages
    [batch] = wdsgen.Loader(case.folder / "set", *stages, shuffle=False, threads=0)
    return batch


def call(pipeline, prompt, **options):
    """One step of the pipeline, with its own settings for text."""
    accepted = inspect.signature(pipeline.__call__).parameters
    options |= {"use_resolution_binning": False} if "use_resolution_binning" in accepted else {}
    return pipeline(
        prompt=prompt, width=WIDTH, height=HEIGHT, num_inference_steps=1, output_type="pt", **options
    )


def denoiser_inputs(pipeline, prompt, **options):
    """The text, mask and pooled embedding of every row that the denoiser is given, in order."""
    denoiser, rows = pipeline.components.get("unet") or pipeline.transformer, []

    def record(module, arguments, keywords):
        given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        text = given["cap_feats"] if "cap_feats" in given else given["encoder_hidden_states"]
        mask = given.get("encoder_attention_mask", given.get("encoder_hidden_states_mask"))
        pooled = given.get("pooled_projections", (given.get("added_cond_kwargs") or {}).get("text_embeds"))
        for i, tokens in enumerate(text):
            seen = torch.ones(len(tokens), dtype=torch.bool) if mask is None else mask[i].bool()
            rows.append({"text": tokens, "mask": seen, "pooled": None if pooled is None else pooled[i]})

    with denoiser.register_forward_pre_hook(record, with_kwargs=True):
        call(pipeline, prompt, **options)
    return rows


def conditioning(case, prompt):
    """What the denoiser gets for the prompt, and in the unconditional branch of CFG."""
    if case.name == "flux2":  # it has no such branch
        return denoiser_inputs(case.pipeline, prompt)[0], denoiser_inputs(case.pipeline, "")[0]
    options = {"negative_prompt": "", "true_cfg_scale": 2} if case.name in ("flux", "qwen_image") else {}
    first, second = denoiser_inputs(case.pipeline, prompt, **options)
    null_is_first = case.name in ("sd", "sdxl", "playground", "sd3", "sana", "pixart")
    return (second, first) if null_is_first else (first, second)


def assert_same_conditioning(batch, row, expected):
    mask = batch["mask"][row]
    assert mask.nonzero().tolist() == expected["mask"].nonzero().tolist()
    assert_close(batch["text"][row][mask], expected["text"][expected["mask"]])
    assert ("pooled" in batch) == (expected["pooled"] is not None)
    if "pooled" in batch:
        assert_close(batch["pooled"][row], expected["pooled"])


def test_text_and_null_are_what_the_pipeline_hands_its_denoiser(case):
    batch, dropped = batch_of(case), batch_of(case, wdsgen.cfg_dropout(1))
    assert batch["caption"][1] == CAPTIONS[1]
    for row, caption in enumerate(batch["caption"]):
        prompt, null = conditioning(case, caption)
        assert_same_conditioning(batch, row, prompt)
        assert_same_conditioning(dropped, row, null)
    assert case.report.counts["captions cut"] == 1


def test_padding_is_stored_only_where_the_denoiser_sees_it(case):
    dataset = wdsgen.Dataset(case.folder / "set")
    short, long = list(wdsgen.read_shards()(dataset.urls))[:2]
    assert load(short["mask.npy"]).all() and dataset.null["mask"].all()
    assert (len(short["text.npy"]) < len(long["text.npy"])) == (case.name in TRIMMED)


def test_a_short_caption_is_read_with_the_pipelines_own_padding(case):
    dataset = wdsgen.Dataset(case.folder / "set", where=lambda s: s.origin == "0.png")
    expected = denoiser_inputs(case.pipeline, dataset[0]["caption"], guidance_scale=1.0)[0]
    [loaded] = wdsgen.Loader(dataset, wdsgen.bucket_batch(1), wdsgen.decode(), threads=0)
    [streamed] = wdsgen.decode()(wdsgen.read_shards()([dataset]))
    for mask in (loaded["mask"][0], streamed["mask"], dataset[0]["mask"]):
        assert torch.equal(mask, expected["mask"])


@torch.no_grad()
def plain_round_trip(case):
    """The first picture through the VAE and back, as [3,H,W] in 0..1, and the VAE's posterior."""
    vae, image = case.pipeline.vae, cropped(case.folder / "photos/0.png", WIDTH, HEIGHT) * 2 - 1
    posterior = vae.encode(image[:, :, None] if case.name == "qwen_image" else image)[0]
    pixels = vae.decode(posterior if case.name == "sana" else posterior.mean)[0]
    return (pixels.view(3, HEIGHT, WIDTH) / 2 + 0.5).clamp(0, 1), posterior


def test_latents_come_back_through_the_pipeline_as_the_vaes_own_round_trip(case, monkeypatch):
    pipeline, latents = case.pipeline, normalised_mean(case)
    if case.name in ("flux2", "klein"):
        latents = pipeline._pack_latents(latents)
    elif case.name in ("flux", "qwen_image"):
        latents = pipeline._pack_latents(latents, *latents.shape)

    def step(prediction, time, sample, *others, **options):
        """Ends the denoising with our latents, so that the pipeline's own code turns them into pixels."""
        assert sample.shape == latents.shape
        return latents, latents

    monkeypatch.setattr(pipeline.scheduler, "step", step)
    expected, posterior = plain_round_trip(case)
    assert expected.std() > 0.01
    assert_close(call(pipeline, "").images[0], expected)

    stored = wdsgen.Dataset(case.folder / "set")[0]
    if case.name in ("flux2", "klein", "z_image", "sana"):
        assert "latents_std" not in stored
    else:
        assert_close(stored["latents_std"].flatten(), posterior.std.flatten())


def test_preview_decodes_to_the_vaes_own_round_trip(case):
    [latents] = normalised_mean(case)
    decoder, dataset = LatentDecoder(case.folder / "model", len(latents)), wdsgen.Dataset(case.folder / "set")
    torch.testing.assert_close(decoder(latents) / 255, plain_round_trip(case)[0], atol=1 / 255, rtol=0)
    assert decoder.agrees_with(dataset.latent_scale, dataset.latent_shift)


def test_every_family_has_a_tiny_pipeline():
    names = BUILDERS | EDITORS | VIDEO_BUILDERS
    built = [*map(build, names), *map(newer_pipelines.build, newer_pipelines.NEWER)]
    built += map(build_with_sound, SOUND_BUILDERS)
    assert {type(pipeline).__name__ for pipeline in built} == {family.pipeline for family in FAMILIES}
