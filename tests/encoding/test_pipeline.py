"""`--model`: finding a pipeline, its defaults, its options and its errors."""

import json
import os
import pickle
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import diffusers
import huggingface_hub.constants
import pytest
import torch

import wdsgen
from examples import tiny_pipelines
from tests.encoding.direct import assert_close, by_origin, cropped, shrink, spell
from tests.encoding.pipelines import build
from wdsgen import WdsgenError
from wdsgen.encoding.batches import Models
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.models.text.pipeline_encoders import PipelineText
from wdsgen.encoding.models.vae.encoder import Vae
from wdsgen.encoding.options import EncodeOptions
from wdsgen.sources.base import SetInfo


@pytest.fixture
def picture(pictures):
    return pictures / "01.*"


@pytest.fixture
def copied(flux, tmp_path):
    """A FLUX folder that a test may change."""
    return shutil.copytree(flux, tmp_path / "flux")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shard(folder):
    return (folder / "train/000000.tar").read_bytes()


def test_without_a_size_buckets_have_the_familys_resolution(flux):
    options = EncodeOptions(model=flux)
    assert {(1024, 1024), (1216, 832), (832, 1216), (2048, 512)} <= set(options.sizes)
    assert all(w % 64 == h % 64 == 0 and 0.9 < w * h / 1024**2 <= 1 for w, h in options.sizes)
    assert options.batch_size == 4


def test_a_denoisers_sample_size_sets_the_resolution_and_its_patches_the_sides(pictures, tmp_path):
    wdsgen.encode(pictures, tmp_path / "set", model=build("pixart"))  # 8 cells of 8 pixels, in patches of 2
    grids = {origin: sample["latents"].shape[1:] for origin, sample in by_origin(tmp_path / "set").items()}
    assert [grids[f"0{i}.png"] for i in range(3)] == [(6, 10), (10, 6), (8, 8)]


def test_a_hub_name_a_folder_and_a_loaded_pipeline_give_one_set(picture, flux, tmp_path, monkeypatch):
    commit, repository = "c" * 40, tmp_path / "hub/models--test--flux"
    shutil.copytree(flux, repository / "snapshots" / commit, ignore=shutil.ignore_patterns("transformer"))
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    for weights in repository.rglob("*.safetensors"):
        weights.rename(weights.with_suffix(".fp16.safetensors"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    loaded = diffusers.FluxPipeline.from_pretrained(flux)
    for name, model in (("named", "test/flux"), ("folder", flux), ("loaded", loaded)):
        wdsgen.encode(picture, tmp_path / name, model=model, size=32)
    assert shard(tmp_path / "named") == shard(tmp_path / "folder") == shard(tmp_path / "loaded")
    assert None not in (loaded.transformer, loaded.vae, loaded.config["transformer"][0])


def test_a_loaded_pipeline_is_pickled_for_workers_without_its_denoiser():
    models = Models(EncodeOptions(model=build("flux")))
    pickled = pickle.dumps(models)
    assert b"T5Block" in pickled and b"FluxTransformerBlock" not in pickled
    there, here = pickle.loads(pickled).amend(SetInfo()), models.amend(SetInfo())
    assert there.null["text"].tolist() == here.null["text"].tolist()


def test_fp16_weights_are_used_only_where_there_are_no_others(picture, copied, tmp_path):
    wdsgen.encode(picture, tmp_path / "plain", model=copied, size=32)
    half = diffusers.AutoencoderKL.from_pretrained(copied / "vae", torch_dtype=torch.float16)
    half.save_pretrained(copied / "vae", variant="fp16")
    wdsgen.encode(picture, tmp_path / "both", model=copied, size=32)
    assert shard(tmp_path / "both") == shard(tmp_path / "plain")
    (copied / "vae/diffusion_pytorch_model.safetensors").unlink()
    wdsgen.encode(picture, tmp_path / "half", model=copied, size=32)
    expected = half.float().encode(cropped(picture.with_name("01.png"), 32, 32) * 2 - 1).latent_dist.mean
    assert_close(wdsgen.Dataset(tmp_path / "half")[0]["latents"], expected[0].detach())


def test_text_and_latents_can_be_made_in_two_runs(picture, flux, tmp_path):
    wdsgen.encode(picture, tmp_path / "text", model=flux, only="text", image_format="png", text_length=20)
    assert "latents" not in wdsgen.Dataset(tmp_path / "text").fields
    wdsgen.encode(tmp_path / "text", tmp_path / "two", model=flux, only="latents", size=32)
    wdsgen.encode(picture, tmp_path / "one", model=flux, size=32, text_length=20)
    one, two = wdsgen.Dataset(tmp_path / "one"), wdsgen.Dataset(tmp_path / "two")
    assert one[0]["text"].shape == (20, 16) and one.fields == two.fields
    assert all(torch.equal(one[0][key], two[0][key]) for key in ("latents", "text", "pooled"))
    assert torch.equal(one.null["text"], two.null["text"])


def test_another_vae_takes_the_place_of_the_pipelines(picture, flux, tmp_path):
    vae = tiny_pipelines.vae(scaling_factor=2.0, shift_factor=0.5).eval()
    wdsgen.encode(picture, tmp_path / "set", model=flux, vae=vae, size=32)
    dataset = wdsgen.Dataset(tmp_path / "set")
    expected = vae.encode(cropped(picture.with_name("01.png"), 32, 32) * 2 - 1).latent_dist.mean
    assert_close(dataset[0]["latents"], expected[0].detach())
    assert (dataset.latent_scale, dataset.latent_shift) == (2.0, 0.5)


def test_a_description_loads_nothing_and_changes_only_with_its_own_model(copied, monkeypatch):
    monkeypatch.setattr(Pretrained, "load", None)
    usual = {"model": copied, "teacher": shrink, "size": 32}
    before = Models(EncodeOptions(**usual)).described

    def changed(**options):
        after = Models(EncodeOptions(**usual | options)).described
        assert after == json.loads(json.dumps(after))
        return {name for name in after if after[name] != before[name]}

    assert changed(batch_size=2, keep_images=True) == set()
    assert changed(size=64) == {"vae", "teacher"}
    assert changed(teacher_patch=2) == {"teacher"}
    assert changed(text_length=9) == changed(lower=True) == changed(replace=["a=b"]) == {"text_encoder"}
    assert changed(model_dtype="bfloat16") == {"vae", "text_encoder", "teacher"}
    assert "text_length" not in before["text_encoder"]
    for file, name in (("vae/config.json", "vae"), ("tokenizer_2/tokenizer.json", "text_encoder")):
        os.utime(copied / file, (1, 1))
        assert changed() == {name}
        before = Models(EncodeOptions(**usual)).described


def test_a_change_to_a_loaded_pipelines_weights_is_noticed(picture, tmp_path):
    pipeline = build("flux")
    wdsgen.encode(picture, tmp_path / "set", model=pipeline, size=32)
    assert wdsgen.encode(picture, tmp_path / "set", model=pipeline, size=32).reused == 1
    pipeline.text_encoder_2.shared.weight.data[-1, -1] += 1
    with pytest.raises(WdsgenError, match="--overwrite"):
        wdsgen.encode(picture, tmp_path / "set", model=pipeline, size=32)


@pytest.mark.parametrize(
    ("name", "has_bfloat16", "expected"),
    [
        ("flux", True, ("bfloat16", "bfloat16")),
        ("flux", False, ("float32", "float32")),
        ("sdxl", True, ("float32", "float16")),
    ],
)
def test_the_default_precision_on_a_gpu_is_one_that_cannot_overflow(
    monkeypatch, name, has_bfloat16, expected
):
    options = EncodeOptions(model=build(name))
    models = Vae(options), PipelineText(options, options.model)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    card = SimpleNamespace(major=8 if has_bfloat16 else 7)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: card)
    assert [model.dtype for model in models] == [getattr(torch, dtype) for dtype in expected]


def test_a_loaded_float16_sdxl_encodes_pictures_in_float32(picture, tmp_path):
    pipeline = build("sdxl").to(torch.float16)
    wdsgen.encode(picture, tmp_path / "set", model=pipeline, only="latents")
    assert wdsgen.Dataset(tmp_path / "set").fields["latents"].dtype == "float32"
    assert pipeline.vae.dtype == torch.float16


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
def test_a_gpu_in_bfloat16_gives_nearly_the_values_of_the_cpu(picture, flux, tmp_path):
    wdsgen.encode(picture, tmp_path / "gpu", model=flux, size=32)
    wdsgen.encode(picture, tmp_path / "cpu", model=diffusers.FluxPipeline.from_pretrained(flux), size=32)
    gpu, cpu = wdsgen.Dataset(tmp_path / "gpu")[0], wdsgen.Dataset(tmp_path / "cpu")[0]
    for key in ("latents", "text", "pooled"):
        torch.testing.assert_close(gpu[key], cpu[key].bfloat16(), atol=0.1, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "fault"), [("flux", "has several"), ("lumina2", "prompt template"), ("pixart", "lower-cases")]
)
def test_a_lone_encoder_of_a_pipeline_that_does_more_warns_and_names_model(tmp_path, name, fault):
    build(name).save_pretrained(tmp_path)
    with pytest.warns(wdsgen.WdsgenWarning, match=f"{fault}.* Pass --model {tmp_path}"):
        Models(EncodeOptions(text_encoder=tmp_path))


@pytest.mark.filterwarnings("error::wdsgen.WdsgenWarning")
def test_stable_diffusions_encoder_or_one_named_by_its_subfolder_does_not_warn(flux, tmp_path):
    build("sd").save_pretrained(tmp_path)
    for name in (tmp_path, flux / "text_encoder", flux / "text_encoder_2"):
        Models(EncodeOptions(text_encoder=name))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": 40}, "patches of 2×2 cells.* multiples of 16"),
        ({"text_encoder": spell}, "Leave out --text-encoder"),
        ({"mask_padding": False}, "Leave out --mask-padding"),
        ({"vae": shrink}, "must be a diffusers VAE"),
        ({"only": "both"}, "text.*latents"),
        ({"model": None, "only": "text"}, "parts of a --model"),
        ({"model": shrink}, "or a diffusers pipeline, not a function"),
    ],
)
def test_options_that_do_not_fit_a_pipeline_are_refused(picture, flux, tmp_path, options, message):
    with pytest.raises(WdsgenError, match=message):
        wdsgen.encode(picture, tmp_path / "set", **{"model": flux} | options)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            lambda folder: edit(folder / "model_index.json", _class_name="FluxFillPipeline"),
            r"is a FluxFillPipeline, which wdsgen does not know. It knows SD 1.5 .*Lumina 2 \(",
        ),
        (lambda folder: edit(folder / "model_index.json", vae=[None, None]), "lacks its vae.* lists none"),
        (lambda folder: edit(folder / "model_index.json", tokenizer=["own", "Words"]), "own.Words"),
        (lambda folder: shutil.rmtree(folder / "text_encoder_2"), "lacks its text_encoder_2, which FLUX.1"),
        (lambda folder: (folder / "text_encoder_2/model.safetensors").unlink(), "text_encoder_2 cannot be"),
        (lambda folder: (folder / "model_index.json").unlink(), "has no model_index.json"),
    ],
)
def test_an_unknown_or_incomplete_pipeline_is_refused(picture, copied, tmp_path, spoil, message):
    spoil(copied)
    with pytest.raises(WdsgenError, match=message):
        wdsgen.encode(picture, tmp_path / "set", model=copied, size=32)
    assert not (tmp_path / "set").exists()


def test_a_tokenizer_without_its_vocabulary_is_never_made_up(picture, copied, tmp_path):
    edit(copied / "model_index.json", tokenizer=["transformers", "CLIPTokenizer"])
    (copied / "tokenizer/tokenizer.json").unlink()
    with pytest.raises(WdsgenError, match=r"tokenizer (has no vocabulary|cannot be loaded)"):
        wdsgen.encode(picture, tmp_path / "set", model=copied, size=32)


def test_a_gated_model_says_how_to_get_access(picture, tmp_path, monkeypatch):
    class Gate(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(401)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "dummy")
        try:
            with pytest.raises(WdsgenError, match=r"--model test/gated is gated\. Accept .* HF_TOKEN"):
                wdsgen.encode(picture, tmp_path / "set", model="test/gated")
        finally:
            server.shutdown()
