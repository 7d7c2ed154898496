"""LTX-2 and MiniMax-H3 through `encode`, against what their pipelines hand their denoisers and VAEs."""

import pickle
import shutil
import sys
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch
from diffusers.modular_pipelines.minimax_h3 import before_denoise, encoders
from PIL import Image
from transformers import audio_utils

import wdsgen
from tests.encoding.direct import assert_close
from tests.encoding.sound_pipelines import StillProcessor, build_with_sound
from tests.encoding.test_video import CAPTION, HEIGHT, WIDTH, batches, grey_noise, normalised_means, write
from tests.videos import sweep, video_of, with_sound
from wdsgen.cli.main import main
from wdsgen.codecs.video import clips
from wdsgen.codecs.video import codec as video_codec
from wdsgen.encoding.models.families.ltx2 import LTX2, log_mel
from wdsgen.encoding.models.families.minimax_h3 import MINIMAX_H3
from wdsgen.encoding.models.vae.decoder import LatentDecoder

LENGTHS = {"ltx2": (9, 17), "ltx2_3": (9, 17), "minimax": (5, 22)}


def only(*names):
    return pytest.mark.parametrize("case", names, indirect=True)


ltx, minimax, each_family = only("ltx2", "ltx2_3"), only("minimax"), only("ltx2", "minimax")


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """By name, a pipeline and the set that was made from its folder."""
    made = {}

    def case_of(name):
        if name not in made:
            made[name] = make_case(name, tmp_path_factory.mktemp(name))
        return made[name]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys.modules["transformers"], "StillProcessor", StillProcessor, raising=False)
        yield case_of


@pytest.fixture
def case(request, cases):
    return cases(request.param)


def make_case(name, folder):
    pipeline, (short, frames) = build_with_sound(name), LENGTHS[name]
    pipeline.save_pretrained(str(folder / "model"))
    if name == "minimax":
        index = folder / "model/modular_model_index.json"
        index.write_text(index.read_text().replace('"tests.encoding.sound_pipelines"', '"transformers"'))
    for weights in folder.glob("model/transformer*/*.safetensors"):
        weights.unlink()
    rate, video = 32000 if name == "minimax" else 16000, video_of(grey_noise(frames + 2), 24)
    times = np.arange(2 * rate) / rate
    # The noise keeps each mel bin off the floor, where a logarithm would magnify rounding.
    wave = np.stack([sweep(times), sweep(times + 3) / 2]) + np.random.default_rng(0).normal(
        0, 0.02, (2, 2 * rate)
    )
    samples = {
        "clip": {"mov": with_sound(video, wave, rate, "pcm_f32le", "mov")},
        "silent": {"mp4": video, "caption.txt": ""},
        "short": {"mp4": video_of(grey_noise(short), 24), "caption.txt": "short"},
        "picture": {"png": Image.fromarray(grey_noise(1)[0]), "caption.txt": "still"},
    }
    write(folder / "clips", samples)
    options = {"size": (WIDTH, HEIGHT), "frames": [1, short, frames]}
    wdsgen.encode(folder / "clips", folder / "set", model=folder / "model", **options)
    pixels = torch.tensor(clips.read_clip(video_codec.video_of(video), frames, None, None, exact=True))[None]
    return SimpleNamespace(
        name=name,
        pipeline=pipeline,
        folder=folder,
        url=folder / "set",
        options=options,
        samples=samples,
        frames=frames,
        pixels=pixels,
        wave=torch.tensor(wave[:, : round(frames / 24 * rate)], dtype=torch.float32),
    )


def denoiser_call(case, prompt, **options):
    """The denoiser's arguments in the pipeline's first step."""
    calls, pipeline = [], case.pipeline

    def stop(_, __, given):
        calls.append(given)
        raise InterruptedError

    options = {
        "width": WIDTH,
        "height": HEIGHT,
        "num_frames": case.frames,
        "num_inference_steps": 2,
    } | options
    with (
        pipeline.transformer.register_forward_pre_hook(stop, with_kwargs=True),
        pytest.raises(InterruptedError),
    ):
        pipeline(prompt=prompt, **options)
    return calls[0]


def numpy_log_mel(wave):
    """transformers' spectrogram, which shares no transform with ours, as [1,2,frames,64]."""
    filters = audio_utils.mel_filter_bank(513, 64, 0, 8000, 16000, norm="slaney", mel_scale="slaney")
    options = {"power": 1.0, "mel_filters": filters, "mel_floor": 1e-5, "log_mel": "log"}
    window = audio_utils.window_function(1024)
    return torch.tensor(
        np.stack([audio_utils.spectrogram(one, window, 1024, 160, **options).T for one in wave.numpy()])
    )[None]


def connected(connectors, text, mask):
    """The lines that the manual gives."""
    bias = (mask[:, None, None].to(text.dtype) - 1) * torch.finfo(text.dtype).max
    video, audio = connectors.video_connector, connectors.audio_connector
    return video(text[..., : video.inner_dim], bias)[0], audio(text[..., -audio.inner_dim :], bias)[0]


@ltx
def test_ltx2s_text_and_null_become_what_the_pipeline_hands_its_denoiser(case):
    given = denoiser_call(case, CAPTION, negative_prompt="", guidance_scale=2)
    read, dropped = batches(case.url)["clip"], batches(case.url, wdsgen.cfg_dropout(1))["clip"]
    assert read["mask"].sum() == len(CAPTION.strip().encode()) + 2
    for batch, row in ((dropped, 0), (read, 1)):
        video, audio = connected(case.pipeline.connectors, batch["text"], batch["mask"])
        assert_close(video[0], given["encoder_hidden_states"][row])
        assert_close(audio[0], given["audio_encoder_hidden_states"][row])
        assert given["encoder_attention_mask"][row].all()


@only("ltx2")
def test_ltx2s_latents_are_what_the_pipeline_hands_its_denoiser(case):
    pipeline, read = case.pipeline, batches(case.url, wdsgen.sample_latents())
    steps = denoiser_call(case, CAPTION)["audio_num_frames"]
    video = pipeline.vae.encode(case.pixels / 127.5 - 1).latent_dist.mean
    for key, wave in (("clip", case.wave), ("silent", case.wave * 0)):
        audio = pipeline.audio_vae.encode(numpy_log_mel(wave)).latent_dist.mean[:, :, :steps]
        given = denoiser_call(case, CAPTION, latents=video, audio_latents=audio, noise_scale=0.0)
        assert_close(pipeline._pack_latents(normalised_means(case.url, key))[0], given["hidden_states"][0])
        assert_close(read[key]["audio_latents"][0], given["audio_hidden_states"][0])


@ltx
def test_a_batch_trains_ltx2s_transformer(case):
    pipeline = case.pipeline
    batch = next(
        one for one in wdsgen.recipes.video_clips(case.url, {1: 1, 2: 1, 3: 2}) if len(one["text"]) == 2
    )
    text, audio_text = connected(pipeline.connectors, batch["text"], batch["mask"])
    tokens, audio = pipeline._pack_latents(batch["latents"]), batch["audio_latents"]
    grid = dict(zip(("num_frames", "height", "width"), batch["latents"].shape[2:], strict=True))
    grid |= {"fps": batch["frame_rate"][0].item(), "audio_num_frames": audio.shape[1]}
    output = pipeline.transformer(tokens, audio, text, audio_text, torch.ones(2), **grid, return_dict=False)
    assert [one.shape for one in output] == [tokens.shape, audio.shape]
    assert all(one.isfinite().all() for one in output)


@only("ltx2")
def test_a_span_gets_its_own_stretch_of_the_sound(case, tmp_path):
    (tmp_path / "films").mkdir()
    (tmp_path / "films/a.mov").write_bytes(case.samples["clip"]["mov"])
    (tmp_path / "films/metadata.csv").write_text("file_name,start_frame,end_frame,caption\na.mov,6,18,late\n")
    options = case.options | {"model": case.folder / "model", "only": "latents"}
    wdsgen.encode(tmp_path / "films", tmp_path / "set", **options)
    vae, wave = case.pipeline.audio_vae, case.wave[:, 4000:10000]  # frames 6 to 15
    tokens = case.pipeline._pack_audio_latents(vae.encode(numpy_log_mel(wave)).latent_dist.mean)[0, :9]
    assert_close(
        wdsgen.Dataset(tmp_path / "set")[0]["audio_latents"], (tokens - vae.latents_mean) / vae.latents_std
    )


@each_family
def test_live_text_is_the_cached_text(case):
    stages = wdsgen.decode(fields=["caption"]), wdsgen.encode_text(case.folder / "model", device="cpu")
    cached = batches(case.url)
    for batch in wdsgen.Loader(case.url, wdsgen.bucket_batch(1), *stages, threads=0):
        assert_close(batch["text"], cached[batch["__key__"][0]]["text"])


def test_the_mel_front_end_takes_less_sound_than_its_window():
    wave, config = torch.randn(1, 2, 267), {"sample_rate": 16000, "mel_bins": 64, "mel_hop_length": 160}
    assert_close(log_mel(wave, config), numpy_log_mel(torch.nn.functional.pad(wave[0], (0, 246))))


@minimax
def test_minimaxs_batches_are_what_the_pipeline_hands_its_denoiser(case, monkeypatch):
    monkeypatch.setattr(type(case.pipeline), "min_duration", 0.0)
    read, dropped = batches(case.url, wdsgen.sample_latents()), batches(case.url, wdsgen.cfg_dropout(1))
    for batch, prompt in ((dropped["clip"], " "), (read["silent"], " "), (read["clip"], CAPTION)):
        given, mask = denoiser_call(case, prompt), batch["mask"][0]
        assert_close(batch["text"][:, mask], given["encoder_hidden_states"])
        assert torch.equal(mask[mask].long(), given["token_tags"][given["text_indices"]])
    tokens, audio = (
        before_denoise.patchify_video_latents(batch["latents"], (1, 2, 2))[None],
        batch["audio_latents"],
    )
    assert (tokens.shape, audio.shape) == (given["hidden_states"].shape, given["audio_hidden_states"].shape)
    ours = {"hidden_states": tokens, "audio_hidden_states": audio, "encoder_hidden_states": batch["text"]}
    assert all(
        one.isfinite().all() for one in case.pipeline.transformer(**given | ours | {"return_dict": False})
    )


def minimax_reference(case, monkeypatch, pixels, wave=None):
    """The normalised means that the pipeline's own block makes of a reference."""
    monkeypatch.setattr(
        "diffusers.models.autoencoders.vae.DiagonalGaussianDistribution.sample",
        lambda self, generator: self.mean,
    )
    frames = pixels[0].permute(1, 2, 3, 0).numpy()
    kind = "video" if len(frames) > 1 else "image"
    reference = SimpleNamespace(
        kind=kind, frames=frames, image=frames[0], audio=wave, has_audio=wave is not None
    )
    block = encoders.MiniMaxH3Ref2VAReferenceEncoderStep().init_pipeline()
    block.update_components(vae=case.pipeline.vae, audio_vae=case.pipeline.audio_vae)
    state = block(normalized_references=[reference])
    return state.get("condition_latents")[0], state.get("audio_condition_latents")


@minimax
def test_minimaxs_latents_are_those_of_its_own_encoder_block(case, monkeypatch):
    dataset = wdsgen.Dataset(case.url)
    for key, wave in (("clip", case.wave), ("silent", case.wave * 0)):
        video, [audio] = minimax_reference(case, monkeypatch, case.pixels, wave)
        # The block rounds to float16.
        torch.testing.assert_close(normalised_means(case.url, key), video, atol=2e-3, rtol=2e-3)
        assert_close(dataset[key]["audio_latents"], audio)
    assert [dataset[key]["latents"].shape[1] for key in ("picture", "short", "clip")] == [1, 2, 7]
    assert [len(dataset[key]["audio_latents"]) for key in ("picture", "short", "clip")] == [4, 16, 74]


@minimax
def test_minimaxs_vae_is_tiled_as_in_its_pipeline_and_gets_its_pixels_alone_too(case, monkeypatch, tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 320, 3), np.uint8)
    write(tmp_path / "wide", {"a": {"png": Image.fromarray(pixels)}})
    expected = minimax_reference(case, monkeypatch, torch.tensor(pixels).permute(2, 0, 1)[None, :, None])[0]
    for role, options in (("model", {"only": "latents"}), ("vae", {})):
        options |= {role: case.folder / "model", "size": (320, 32), "frames": 1}
        wdsgen.encode(tmp_path / "wide", tmp_path / role, **options)
        torch.testing.assert_close(normalised_means(tmp_path / role, "a"), expected, atol=2e-3, rtol=2e-3)


@minimax
def test_minimax_refuses_other_lengths_and_rates(case, tmp_path):
    for options, message in (
        ({"frames": 17}, r"17k\+5 frames.*--frames 5 or 22"),
        ({"frames": 3}, "--frames 1 or 5"),
        ({"fps": 16}, "at 24 frames a second"),
    ):
        with pytest.raises(wdsgen.WdsgenError, match=message):
            wdsgen.encode(case.folder / "clips", tmp_path / "set", model=case.folder / "model", **options)


def assert_same_samples(url, expected):
    ours, theirs = wdsgen.Dataset(url), wdsgen.Dataset(expected)
    for key in ("clip", "silent", "short", "picture"):
        for field in ("latents", "text", "audio_latents", "has_audio"):
            assert_close(ours[key][field], theirs[key][field])
        assert bool(ours[key]["has_audio"]) == (key == "clip")


@each_family
def test_a_loaded_pipeline_gives_the_same_set(case, tmp_path):
    wdsgen.encode(case.folder / "clips", tmp_path / "set", model=case.pipeline, **case.options)
    assert_same_samples(tmp_path / "set", case.url)


@only("ltx2")
def test_flips_and_resolutions_share_the_sound_and_mix(case, tmp_path):
    options = {"frames": case.options["frames"], "resolutions": [32, 64], "flip": True}
    wdsgen.encode(case.folder / "clips", tmp_path / "set", model=case.folder / "model", **options)
    stored, seen = wdsgen.Dataset(case.url), set()
    for data in (tmp_path / "set", wdsgen.Mixture([tmp_path / "set", case.url])):
        for batch in wdsgen.recipes.video_clips(data, 1, dropout=1.0, threads=0):
            [key] = batch["__key__"]
            seen.add(key)
            assert_close(batch["audio_latents"][0], stored[key]["audio_latents"])
            assert batch["has_audio"].tolist() == [key == "clip"]
    assert seen == set(case.samples)


@only("ltx2")
def test_sound_is_no_further_image_in_a_pack_or_a_recipe(case):
    [batch] = wdsgen.Loader(
        case.url, wdsgen.pack_batch(1000, patch=1), wdsgen.decode(), wdsgen.sample_latents()
    )
    for key, audio in zip(batch["__key__"], batch["audio_latents"], strict=True):
        assert torch.equal(audio, wdsgen.Dataset(case.url)[key]["audio_latents"])
    with pytest.raises(wdsgen.WdsgenError, match="no further images"):
        wdsgen.recipes.edit_pairs(case.url, 1)


@only("ltx2")
def test_added_samples_get_sound_and_another_audio_vae_is_another_model(case, tmp_path):
    url, model = tmp_path / "set", shutil.copytree(case.folder / "model", tmp_path / "model")
    write(url, {key: case.samples[key] for key in ("silent", "picture")})
    wdsgen.encode(url, model=model, **case.options)
    write(url, {key: case.samples[key] for key in ("clip", "short")}, append=True)
    wdsgen.update(url)
    assert_same_samples(url, case.url)

    audio_vae = build_with_sound(case.name).audio_vae
    for weight in audio_vae.encoder.parameters():
        weight.mul_(1.5)
    audio_vae.save_pretrained(model / "audio_vae")
    with pytest.raises(wdsgen.WdsgenError, match="not the one that made"):
        wdsgen.update(url, model=model)
    wdsgen.encode(url, model=model, **case.options)
    assert not torch.allclose(*(wdsgen.Dataset(one)["clip"]["audio_latents"] for one in (url, case.url)))
    with pytest.raises(wdsgen.WdsgenError, match="cannot be mixed"):
        wdsgen.recipes.video_clips(wdsgen.Mixture([url, case.url]), 1)


@each_family
def test_inspect_and_preview(case, tmp_path, capsys):
    main(["inspect", str(case.url)])
    assert "audio_latents" in capsys.readouterr().out
    main(["preview", str(case.url), "-o", str(tmp_path / "sheet.png"), "--vae", str(case.folder / "model")])
    assert (tmp_path / "sheet.png").exists()
    vae, dataset = case.pipeline.vae, wdsgen.Dataset(case.url)
    decoder = LatentDecoder(case.folder / "model", len(dataset["clip"]["latents"]))
    assert decoder.agrees_with(dataset.latent_scale, dataset.latent_shift)
    video = vae.decode(dataset["clip"]["latents"][None])[0][0].permute(1, 2, 3, 0)
    std, mean = (case.pipeline.pixel_std, case.pipeline.pixel_mean) if case.name == "minimax" else (0.5, 0.5)
    expected = (video * torch.tensor(std) + torch.tensor(mean)).clamp(0, 1).permute(3, 0, 1, 2)
    torch.testing.assert_close(
        decoder(normalised_means(case.url, "clip")[0]) / 255, expected, atol=1 / 255, rtol=0
    )
    for key, frames in (("picture", 1), ("short", LENGTHS[case.name][0])):
        assert decoder(normalised_means(case.url, key)[0]).shape == (3, frames, HEIGHT, WIDTH)


@only("ltx2_3")
def test_ltx2s_modular_twin_gives_the_same_set_in_bfloat16(case, tmp_path):
    twin = diffusers.LTX2ModularPipeline()
    twin.update_components(**{name: one for name, one in case.pipeline.components.items() if one is not None})
    twin.save_pretrained(str(tmp_path / "model"))
    options = case.options | {"model": tmp_path / "model", "model_dtype": "bfloat16"}
    wdsgen.encode(case.folder / "clips", tmp_path / "set", **options)
    for field in ("latents", "text", "audio_latents"):
        ours, exact = (wdsgen.Dataset(url)["clip"][field] for url in (tmp_path / "set", case.url))
        assert (ours - exact).norm() < 0.05 * exact.norm()


def test_the_families_can_be_sent_to_a_worker():
    assert pickle.loads(pickle.dumps([LTX2, MINIMAX_H3])) == [LTX2, MINIMAX_H3]
