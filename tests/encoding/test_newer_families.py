"""Krea 2, FLUX.3, Qwen-Image 2.1, Anima, Chroma, ERNIE-Image and Ideogram 4, against their own pipelines."""

import inspect
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, cropped, normalised_mean
from tests.encoding.newer_pipelines import NEWER, Qwen3VLProcessor, build
from tests.sets import load
from wdsgen.cli.preview import _decoder

WIDTH, HEIGHT = 64, 32
CAPTIONS = [" A <b>Red</b> Cat ", "a dog that sleeps on a mat", "very " * 120 + "long"]
LENGTH = 160
CUTS_AT_LENGTH = ("krea2", "flux3", "anima", "chroma", "ideogram4")


@pytest.fixture(scope="module", autouse=True)
def processor_without_torchvision():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.Qwen3VLProcessor", Qwen3VLProcessor)
        yield


def make_photos(folder, captions):
    folder.mkdir()
    for i, caption in enumerate(captions):
        coarse = Image.fromarray(np.random.default_rng(i).integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize((80, 64)).save(folder / f"{i}.png")
        (folder / f"{i}.txt").write_text(caption)
    return folder


@pytest.fixture(scope="module", params=NEWER)
def case(request, tmp_path_factory):
    """A pipeline, and the set made from its folder after the folder was moved and lost its denoiser."""
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    pipeline = build(name)
    pipeline.save_pretrained(str(folder / "saved"))
    (folder / "saved").rename(folder / "model")
    for weights in folder.glob("model/*transformer/*.safetensors"):
        weights.unlink()
    options = {"size": (WIDTH, HEIGHT), "shuffle": False}
    options["text_length"] = LENGTH if name in CUTS_AT_LENGTH else None
    photos = make_photos(folder / "photos", CAPTIONS)
    report = wdsgen.encode(photos, folder / "set", model=folder / "model", **options)
    return SimpleNamespace(name=name, pipeline=pipeline, folder=folder, report=report, options=options)


def batch_of(url, *stages):
    """The two short captions."""
    dataset = wdsgen.Dataset(url, where=lambda s: s.origin != "2.png")
    [batch] = wdsgen.Loader(
        dataset, wdsgen.bucket_batch(2), wdsgen.decode(), *stages, shuffle=False, threads=0
    )
    return batch


def call(case, prompt):
    """The picture of one step of the pipeline."""
    options = {"prompt": prompt, "width": WIDTH, "height": HEIGHT, "num_inference_steps": 1}
    if case.name in CUTS_AT_LENGTH:
        options["max_sequence_length"] = LENGTH
    if case.name == "ideogram4":
        options["guidance_schedule"] = [2.0]
    if case.name == "ernie":
        options["guidance_scale"] = 1
    return case.pipeline(**options, output_type="pt").images[0]


def first_calls(case, prompt):
    """The arguments and the output of the denoiser's first call, and those of Anima's conditioner."""
    calls = {}

    def record(module, arguments, keywords, output):
        given = inspect.signature(module.forward).bind(*arguments, **keywords).arguments
        calls.setdefault(module, (given, output[0]))

    parts = [case.pipeline.transformer, case.pipeline.components.get("text_conditioner")]
    hooks = [part.register_forward_hook(record, with_kwargs=True) for part in parts if part]
    call(case, prompt)
    for hook in hooks:
        hook.remove()
    return calls[parts[0]], calls.get(parts[1])


def attended_rows(case, prompt):
    """The rows of text that the pipeline has its denoiser attend to."""
    (given, _), conditioner = first_calls(case, prompt)
    if conditioner:
        return conditioner[0]["source_hidden_states"][0]
    if case.name == "ernie":
        return given["text_bth"][0]
    text = given["encoder_hidden_states"][0].flatten(1)
    if case.name == "ideogram4":
        return text[:LENGTH][given["segment_ids"][0, :LENGTH] == 1]
    mask = given.get("encoder_attention_mask", given.get("attention_mask"))
    return text if mask is None else text[mask[0, : len(text)].bool()]


def test_text_and_null_are_what_the_pipeline_hands_its_denoiser(case):
    batch, dropped = batch_of(case.folder / "set"), batch_of(case.folder / "set", wdsgen.cfg_dropout(1))
    null = attended_rows(case, "")
    for row, caption in enumerate(batch["caption"]):
        assert_close(batch["text"][row][batch["mask"][row]], attended_rows(case, caption))
        assert_close(dropped["text"][row][dropped["mask"][row]], null)


def test_a_long_caption_is_cut_as_the_pipeline_cuts_it_and_is_counted(case):
    stored, caption = wdsgen.Dataset(case.folder / "set")[2], CAPTIONS[2]
    if case.name == "ideogram4":  # the pipeline refuses it
        caption = caption[: LENGTH - len("[user][assistant]")]
    assert_close(stored["text"][stored["mask"]], attended_rows(case, caption))
    assert case.report.counts.get("captions cut", 0) == (case.name != "qwen_image21")


def test_no_masked_padding_is_stored(case):
    for sample in wdsgen.read_shards()(wdsgen.Dataset(case.folder / "set").urls):
        assert load(sample["mask.npy"]).all()


@pytest.mark.parametrize("p", [0, 1])
@torch.no_grad()
def test_the_denoiser_makes_of_a_batch_what_it_makes_of_the_pipelines_text(case, p):
    batch = batch_of(case.folder / "set", wdsgen.cfg_dropout(p))
    # Qwen places the picture after the batch's longest text, so only that text compares with a lone prompt.
    row = 1 if case.name == "qwen_image21" else 0
    (given, expected), _ = first_calls(case, batch["caption"][row])
    latents, time = given["hidden_states"], given["timestep"]
    if case.name == "qwen_image21" and p:
        batch = {key: batch[key][:, : batch["mask"][0].sum()] for key in ("text", "mask")}
    if case.name == "ideogram4":
        latents, expected = latents[:, LENGTH:], expected[:, LENGTH:]
    if case.name == "qwen_image21":
        expected = expected[:, -latents.shape[1] :]
    if case.name == "chroma":  # the pipeline's mask of floats would be added to the attention's scores
        expected = case.pipeline.transformer(**given | {"attention_mask": given["attention_mask"].bool()})[0]
    output = NEWER[case.name][1](case.pipeline, batch, torch.cat([latents] * 2), torch.cat([time] * 2))
    assert_close(output[row], expected[0])
    assert p or not torch.allclose(output[0], output[1], atol=1e-4)


@torch.no_grad()
def plain_round_trip(case):
    """The first picture through the VAE and back, as [C,H,W] in 0..1."""
    vae, image = case.pipeline.vae, cropped(case.folder / "photos/0.png", WIDTH, HEIGHT) * 2 - 1
    if case.name == "qwen_image21":
        image = torch.cat([image, torch.ones(1, 1, HEIGHT, WIDTH)], dim=1)
    posterior = vae.encode(image[:, :, None] if "z_dim" in vae.config else image)[0]
    return (vae.decode(posterior.mean)[0].view(-1, HEIGHT, WIDTH) / 2 + 0.5).clamp(0, 1)


def test_latents_come_back_through_the_pipeline_as_the_vaes_own_round_trip(case, monkeypatch):
    latents = normalised_mean(case)
    if case.name in ("krea2", "chroma"):
        latents = case.pipeline._pack_latents(latents, *latents.shape)
    elif case.name == "anima":
        latents = latents[:, :, None]
    elif case.name != "ernie":
        latents = latents.flatten(2).transpose(1, 2)

    def step(prediction, time, sample, *others, return_dict=True, **options):
        assert sample.shape == latents.shape
        return SimpleNamespace(prev_sample=latents) if return_dict else (latents,)

    monkeypatch.setattr(case.pipeline.scheduler, "step", step)
    expected = plain_round_trip(case)
    assert expected.std() > 0.01
    assert_close(call(case, "a"), expected)


@pytest.mark.parametrize("part", ["model", "model/vae"])
def test_preview_decodes_to_the_vaes_own_round_trip(case, part):
    latents, expected = normalised_mean(case), plain_round_trip(case)
    if len(expected) == 4:
        expected = expected[:3] * expected[3] + 1 - expected[3]
    decoder = _decoder(str(case.folder / part), wdsgen.Dataset(case.folder / "set"), {"latents": latents})
    torch.testing.assert_close(decoder(latents[0]) / 255, expected, atol=1 / 255, rtol=0)


def test_a_loaded_pipeline_gives_what_its_folder_gives(case, tmp_path):
    wdsgen.encode(case.folder / "photos", tmp_path / "set", model=case.pipeline, **case.options)
    loaded, saved = batch_of(tmp_path / "set"), batch_of(case.folder / "set")
    assert loaded.keys() == saved.keys()
    for key in ("text", "mask", "latents"):
        assert_close(loaded[key], saved[key])


def test_a_part_that_cannot_be_loaded_is_an_error(case, tmp_path):
    shutil.copytree(case.folder / "model", tmp_path / "model")
    (tmp_path / "model/text_encoder/model.safetensors").write_bytes(b"broken")
    with pytest.raises(wdsgen.WdsgenError, match="text_encoder cannot be loaded"):
        wdsgen.encode(case.folder / "photos", tmp_path / "set", model=tmp_path / "model", **case.options)
