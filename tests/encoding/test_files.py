"""Single files beside `--model`, against the same weights in a diffusers folder."""

import json
import pickle
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import diffusers
import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders import single_file_utils
from PIL import Image

import wdsgen
from tests.encoding import single_files as files
from tests.encoding.direct import by_origin
from tests.encoding.newer_pipelines import qwen3_vl
from tests.encoding.pipelines import build, language_model
from tests.encoding.single_files import save, under
from tests.encoding.sound_pipelines import build_with_sound
from wdsgen.cli.main import main
from wdsgen.encoding.models.families.names import repositories_named, short_name
from wdsgen.encoding.models.families.registry import FAMILIES
from wdsgen.encoding.models.files import stored
from wdsgen.encoding.models.files.matching import Slot, match_encoders, match_vae
from wdsgen.encoding.options import EncodeOptions

DENOISER = {"model.diffusion_model.block.weight": torch.zeros(4, 4, dtype=torch.uint8)}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setattr(stored, "_PIECE", 50)  # so that tiny tensors are read in pieces too
    Path("photos").mkdir()
    add_photo(0)
    add_photo(1)


def add_photo(number):
    pixels = np.random.default_rng(number).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(f"photos/{number}.png")
    Path(f"photos/{number}.txt").write_text(f"a cat on {number} mats")


def folders(pipeline, bare="bare"):
    """Saves the pipeline as "whole", and without any weights."""
    pipeline.save_pretrained("whole")
    shutil.copytree("whole", bare, ignore=shutil.ignore_patterns("*.safetensors"))


def encode(dest, **options):
    wdsgen.encode("photos", dest, size=32, workers=1, **options)
    return dest


def assert_as_folder(dest, **options):
    shutil.rmtree("expected", ignore_errors=True)
    got, expected = by_origin(dest), by_origin(encode("expected", model="whole", **options))
    assert got.keys() == expected.keys()
    for origin, sample in expected.items():
        keys = sample.keys() & {"latents", "latents_std", "text", "pooled", "mask"}
        assert keys
        for key in keys:
            np.testing.assert_allclose(got[origin][key], sample[key], atol=1e-6, err_msg=key)
    assert wdsgen.Dataset(dest).latent_scale == wdsgen.Dataset("expected").latent_scale


def split_files(pipeline):
    is_wan = "z_dim" in pipeline.vae.config
    vae = save("v.safetensors", (files.wan_vae if is_wan else files.ldm_vae)(pipeline.vae))
    names = sorted((name for name in pipeline.components if name.startswith("text_encoder")), reverse=True)
    encoders = [save(f"{name}.safetensors", files.text(pipeline.components[name])) for name in names]
    return {"vae": vae, "text_encoder": encoders}


@pytest.fixture
def flux():
    pipeline = build("flux")
    folders(pipeline)
    return SimpleNamespace(pipeline=pipeline, given=split_files(pipeline))


@pytest.mark.parametrize("name", ["sdxl", "z_image", "qwen_image", "wan_5b", "hunyuan"])
def test_split_files_in_any_order_give_what_the_folder_gives(name):
    pipeline = build(name)
    folders(pipeline)
    options = {"frames": 1} if name.startswith(("wan", "hun")) else {}
    options |= {} if name == "sdxl" else {"text_length": 48}
    assert_as_folder(encode("set", model="bare", **split_files(pipeline), **options), **options)


def test_flux2_takes_a_file_that_ends_at_the_last_layer_that_it_reads():
    folders(pipeline := build("flux2"))
    unread = ("model.layers.30.", "model.norm.", "vision_tower.", "multi_modal")
    tensors = {
        name: one for name, one in files.text(pipeline.text_encoder).items() if not name.startswith(unread)
    }
    given = {
        "vae": save("v.safetensors", files.ldm_vae(pipeline.vae)),
        "text_encoder": save("m.safetensors", tensors),
    }
    assert_as_folder(encode("set", model="bare", text_length=48, **given), text_length=48)


def test_vae_layouts_are_those_that_diffusers_converts():
    levels = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    plain = diffusers.AutoencoderKL(block_out_channels=[4, 8], norm_num_groups=2, **levels)
    wan = diffusers.AutoencoderKLWan(base_dim=4)
    for vae, tensors, converted in (
        (plain, ldm := files.ldm_vae(plain), single_file_utils.convert_ldm_vae_checkpoint(ldm, plain.config)),
        (wan, own := files.wan_vae(wan), single_file_utils.convert_wan_vae_to_diffusers(own)),
    ):
        config = {**vae.config, "_class_name": type(vae).__name__}
        part = match_vae(save("v.safetensors", tensors), FAMILIES[0], config)
        torch.testing.assert_close(converted, dict(vae.state_dict()))
        torch.testing.assert_close(part.load_weights(type(vae)).state_dict(), converted)


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """A hub whose repositories are the folders under hub/. Gives the names of the files asked for."""
    asked = []

    def download(repository, name, **_):
        asked.append(name)
        return str((tmp_path / "hub" / repository / name).resolve(strict=True))

    def load(self, kind, **options):
        folder = self if self.is_local else tmp_path / "hub" / str(self)
        return kind.from_pretrained(str(folder), **options)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_, **__: "cached")
    monkeypatch.setattr("wdsgen.encoding.models.pretrained.Pretrained.load", load)
    return asked


def sdxl_checkpoint(pipeline):
    return (
        under("first_stage_model.", files.ldm_vae(pipeline.vae))
        | under("conditioner.embedders.0.transformer.", files.text(pipeline.text_encoder))
        | under("conditioner.embedders.1.model.", files.open_clip(pipeline.text_encoder_2))
        | DENOISER
    )


def test_a_checkpoint_alone_is_enough_and_its_denoiser_does_not_count(hub, monkeypatch):
    pipeline = build("sdxl")
    folders(pipeline, "hub/stabilityai/stable-diffusion-xl-base-1.0")
    tensors = sdxl_checkpoint(pipeline)
    encode("set", model=save("a.safetensors", tensors))
    assert not [name for name in hub if not name.endswith((".json", ".jinja"))]
    add_photo(2)
    wdsgen.update("set", workers=1)
    assert_as_folder("set")

    monkeypatch.setattr(diffusers.AutoencoderKL, "encode", None)
    tuned = tensors | {name: value + 1 for name, value in DENOISER.items()}
    version = wdsgen.Dataset("set").version
    wdsgen.update("set", model=save("b.safetensors", tuned), workers=1)
    assert wdsgen.Dataset("set").version == version


def test_files_choose_among_the_sizes_of_a_family(hub):
    folders(build("wan"), "hub/Wan-AI/Wan2.1-T2V-14B-Diffusers")
    folders(large := build("wan_5b"), "hub/Wan-AI/Wan2.2-TI2V-5B-Diffusers")
    assert EncodeOptions(model="WAN", **split_files(large)).model.is_wan_5b
    assert not EncodeOptions(model="wan", **split_files(build("wan"))).model.is_wan_5b
    with pytest.raises(wdsgen.WdsgenError, match="is not the VAE of Wan"):
        EncodeOptions(model="wan-2.2-5b", vae="v.safetensors")
    folders(klein := build("klein"), "hub/black-forest-labs/FLUX.2-klein-base-9B")
    assert EncodeOptions(model="klein", **split_files(klein)).model.name.endswith("9B")
    for name, cure in (
        ("klein", "klein-4b or flux.2-klein-9b"),
        ("wan-i2v", "wan-i2v-a14b"),
        ("sdxl", "hf download stabilityai"),
        ("flucks", "sdxl, sd3, flux.1"),
    ):
        with pytest.raises(wdsgen.WdsgenError, match=cure):
            EncodeOptions(model=name)


def test_each_family_has_its_own_name_and_repositories():
    found = [repositories_named(family.name) for family in FAMILIES]
    assert [family for family, _ in found] == list(FAMILIES)
    assert found == [repositories_named(short_name(family)) for family in FAMILIES]
    repositories = [one for _, own in found for one in set(own)]
    assert all(own for _, own in found)
    assert len(repositories) == len(set(repositories))


def test_a_folder_replaces_the_encoder_that_it_fits(flux):
    shutil.copytree("whole/text_encoder_2", "t5")
    given = ["t5", "text_encoder.safetensors"]
    assert_as_folder(encode("set", model="bare", only="text", text_encoder=given), only="text")
    with pytest.raises(wdsgen.WdsgenError, match="takes a clip of width 16 and a t5 of width 16"):
        encode("other", model="bare", text_encoder="whole/vae")


def loaded(model, *given, family=FAMILIES[0]):
    slots = {"text_encoder": Slot(type(model), model.config.to_dict())}
    part = pickle.loads(pickle.dumps(match_encoders(given, family, slots)["text_encoder"]))
    return part.load_weights(type(model), dtype=torch.float32)


def as_json(value):
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def qwen3():
    torch.manual_seed(0)
    return transformers.Qwen3Model(transformers.Qwen3Config(**language_model()))


@pytest.mark.parametrize("kind", ["older", "float8_e4m3fn", "float8_e5m2", "int8_tensorwise", "header"])
def test_scaled_weights_are_scaled(kind):
    model, metadata = qwen3(), {}
    dtype = torch.int8 if "int8" in kind else getattr(torch, kind, torch.float8_e4m3fn)
    name = "scale_weight" if kind == "older" else "weight_scale"
    tensors, layers = files.in_8_bits(model, name, dtype, by_row="int8" in kind)
    if kind == "older":
        tensors |= {"scaled_fp8": torch.zeros(0, dtype=dtype), f"{layers[0]}.scale_input": torch.tensor(3.0)}
    elif kind == "header":
        about = {"layers": {layer: {"format": "float8_e4m3fn"} for layer in layers}}
        metadata["_quantization_metadata"] = json.dumps(about)
    else:
        tensors |= {f"{layer}.comfy_quant": as_json({"format": kind}) for layer in layers}
    got = loaded(model, save("q.safetensors", tensors, **metadata))
    torch.testing.assert_close(got.state_dict(), model.state_dict(), rtol=0, atol=0)


UP = "model.layers.1.mlp.up_proj"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({f"{UP}.weight_scale_2": torch.ones(())}, "nvfp4"),
        ({f"{UP}.comfy_quant": as_json({"format": "float8_e4m3fn", "convrot": True})}, "convrot"),
        ({f"{UP}.comfy_quant": as_json({"format": "mxfp8"})}, "mxfp8"),
        ({f"{UP}.weight.absmax": torch.ones(2)}, "bitsandbytes"),
        ({f"{UP}.weight": torch.ones(8, 8, dtype=torch.uint8)}, "type U8"),
        ({f"{UP}.weight_scale": torch.ones(4, 2)}, "scaled blocks"),
        ({f"{UP}.weight_scale": None}, "without the scale"),
        ({f"{UP}.weight": None}, "lacks 1 of"),
        ({f"{UP}.weight": torch.ones(16, 8)}, r"is \[16, 8\], and not \[8, 16\]"),
        ({f"{UP}.rotation": torch.ones(2)}, "also has"),
        ({"model.layers.2.input_layernorm.weight": torch.ones(16)}, "also has"),
        ({"model.visual.pos_embed.weight": torch.ones(2)}, "with vision"),
    ],
)
def test_a_file_that_cannot_be_read_right_is_refused(change, message):
    model = qwen3()
    tensors = files.in_8_bits(model, "weight_scale")[0] | change
    with pytest.raises(wdsgen.WdsgenError, match=message):
        loaded(model, save("q.safetensors", {name: one for name, one in tensors.items() if one is not None}))


def test_wrong_files_are_refused_before_anything_is_written(flux):
    t5, clip = flux.given["text_encoder"]
    Path("cut.safetensors").write_bytes(Path(t5).read_bytes()[:-1])
    whole = files.save_gguf(
        "t5.gguf", "t5encoder", files.gguf_names(files.text(flux.pipeline.text_encoder_2), "t5")
    )
    Path("cut.gguf").write_bytes(Path(whole).read_bytes()[:-100])
    torch.save({}, "old.ckpt")
    save("lora.safetensors", {"lora_te1_q_proj.lora_up.weight": torch.ones(2)})
    packed = files.text(flux.pipeline.text_encoder_2) | {"shared.weight_scale_2": torch.ones(())}
    parts = under("text_encoders.clip_l.transformer.", files.text(flux.pipeline.text_encoder))
    save("all.safetensors", parts | under("text_encoders.t5xxl.transformer.", packed) | DENOISER)
    for options, message in (
        ({"text_encoder": "cut.safetensors"}, "cut short"),
        ({"text_encoder": "cut.gguf"}, "cut short"),
        ({"vae": "old.ckpt"}, "is a pickle"),
        ({"vae": "absent.safetensors"}, "No such file"),
        ({"text_encoder": "lora.safetensors"}, "is a LoRA"),
        ({"text_encoder": "all.safetensors"}, "nvfp4"),
        ({"vae": "all.safetensors"}, "has no VAE"),
        ({"vae": clip}, "is not the VAE of FLUX.1"),
        ({"vae": shutil.copy("v.safetensors", "sd3_vae.safetensors")}, "is the VAE of SD3"),
        ({"text_encoder": save("q.safetensors", files.text(qwen3()))}, "own family"),
        ({"text_encoder": [t5, whole]}, "only one of them"),
        ({"model": None, "vae": "v.safetensors"}, "Name its family"),
        ({"model": None, "text_encoder": [t5, clip]}, "Give --model"),
        ({"model": "all.safetensors"}, "Name the family"),
    ):
        with pytest.raises(wdsgen.WdsgenError, match=message):
            encode("set", **{"model": "whole"} | options)
        assert not Path("set").exists()
    assert (
        EncodeOptions(model="bare", text_encoder=["all.safetensors", t5]).model.part("text_encoder_2").prefix
        == ""
    )


@pytest.mark.parametrize("architecture", ["qwen3", "llama", "gemma2"])
def test_gguf_gives_the_weights_that_llama_cpp_was_given(architecture):
    sizes = language_model() | {"num_attention_heads": 4, "num_key_value_heads": 2}
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **sizes))
    tensors = files.gguf_names(files.text(model), architecture)
    for name, value in tensors.items():
        if architecture == "gemma2" and "norm" in name:
            tensors[name] = value.normal_() + 1
        if architecture == "llama" and ("attn_q" in name or "attn_k" in name):
            tensors[name] = value.reshape(-1, 2, 8, 16).swapaxes(1, 2).reshape(value.shape)
    got = loaded(model, files.save_gguf("m.gguf", architecture, tensors, heads=(4, 2)))
    torch.testing.assert_close(got.state_dict(), model.state_dict())


def test_gguf_of_a_vision_model_needs_its_mmproj_only_to_see():
    model = build("qwen_image").text_encoder
    words = files.save_gguf("m.gguf", "qwen2vl", files.gguf_names(files.text(model), "qwen2vl"))
    tower = files.save_gguf("mmproj.gguf", "clip", files.mmproj(model))
    editor = next(family for family in FAMILIES if family.shows)
    got = loaded(model, tower, words, family=editor)
    torch.testing.assert_close(got.model.state_dict(), model.model.state_dict())
    assert loaded(model, words).model.visual is None
    with pytest.raises(wdsgen.WdsgenError, match="Give its mmproj"):
        loaded(model, words, family=editor)


@pytest.mark.parametrize("last_layer", [None, 2])
def test_gguf_of_qwen3_vl_gives_its_hidden_states(last_layer):
    model = qwen3_vl(transformers.Qwen3VLForConditionalGeneration, 3).eval()
    path = files.save_gguf("m.gguf", "qwen3vl", files.gguf_names(files.text(model), "qwen3vl"))
    got = loaded(model, path, family=replace(FAMILIES[0], last_layer=last_layer))
    inputs = {"input_ids": torch.arange(5)[None], "output_hidden_states": True}
    layer = last_layer or 3
    torch.testing.assert_close(got.model(**inputs).hidden_states[layer], model(**inputs).hidden_states[layer])


def test_updates_follow_the_files_and_the_set_names_no_folder(flux, tmp_path, monkeypatch):
    t5, clip = flux.given["text_encoder"]
    flags = f"--model bare --vae v.safetensors --text-encoder {clip} --text-encoder {t5} --size 32"
    assert main(f"encode photos set {flags}".split()) == 0
    assert not [one for one in Path("set").rglob("*.json") if str(tmp_path) in one.read_text()]
    assert main(["preview", "set", "--vae", "v.safetensors", "-o", "file.png"]) == 0
    assert main(["preview", "set", "--vae", "whole", "-o", "folder.png"]) == 0
    assert np.array_equal(Image.open("file.png"), Image.open("folder.png"))

    flux.pipeline.text_encoder_2.shared.weight.data.normal_()
    save(t5, files.text(flux.pipeline.text_encoder_2))
    flux.pipeline.save_pretrained("whole")
    add_photo(2)
    monkeypatch.chdir("photos")
    wdsgen.update("../set", workers=1)
    monkeypatch.chdir(tmp_path)
    assert_as_folder("set")

    Path(t5).rename("moved.safetensors")
    wdsgen.update("set", workers=1)
    add_photo(3)
    with pytest.raises(wdsgen.WdsgenError, match="not at hand"):
        wdsgen.update("set", workers=1)
    wdsgen.update("set", text_encoder=["moved.safetensors", clip], workers=1)
    assert_as_folder("set")


def test_a_set_that_is_encoded_in_place_remembers_its_vae_and_family(flux):
    wdsgen.convert("photos", "set", workers=1)
    wdsgen.encode("set", model="bare", only="latents", vae="v.safetensors", size=32, workers=1)
    add_photo(2)
    wdsgen.update("set", workers=1)
    wdsgen.convert("photos", "expected", workers=1)
    wdsgen.encode("expected", model="whole", only="latents", size=32, workers=1)
    got = by_origin("set")
    for origin, sample in by_origin("expected").items():
        np.testing.assert_allclose(got[origin]["latents"], sample["latents"], atol=1e-6)


def test_ltx2_takes_its_vae_from_a_checkpoint():
    vae = build_with_sound("ltx2").vae
    path = save("all.safetensors", under("vae.", files.ltx2_vae(vae)) | DENOISER)
    part = match_vae(path, repositories_named("ltx2")[0], {**vae.config, "_class_name": type(vae).__name__})
    torch.testing.assert_close(part.load_weights(type(vae)).state_dict(), vae.state_dict())


def test_live_text_takes_files(flux):
    stage = wdsgen.encode_text("bare", text_encoder=flux.given["text_encoder"], text_length=48)
    [got] = stage([{"caption": ["a cat"]}])
    text, pooled, _ = flux.pipeline.encode_prompt("a cat", None, max_sequence_length=48)
    torch.testing.assert_close([got["text"], got["pooled"]], [text, pooled])


def test_real_t5_in_fp8_and_gguf(t5, monkeypatch):
    monkeypatch.setattr(stored, "_PIECE", 1 << 20)
    model = transformers.T5EncoderModel.from_pretrained(t5)
    tokens = transformers.AutoTokenizer.from_pretrained(t5)(["a red cat on a mat"], return_tensors="pt")

    @torch.no_grad()
    def error(path):
        return (loaded(model, path)(**tokens)[0] - expected).norm() / expected.norm()

    expected = model(**tokens)[0].detach()
    assert error(huggingface_hub.hf_hub_download(t5, "model.safetensors")) < 1e-5
    tensors = files.gguf_names(files.text(model), "t5encoder")
    for name in [
        name for name in tensors if "blk" in name and tensors[name].shape[-1] >= 512 and "norm" not in name
    ]:
        tensors[name] = gguf.quantize(tensors[name].numpy(), gguf.GGMLQuantizationType.Q8_0)
    assert 0 < error(files.save_gguf("t5.gguf", "t5encoder", tensors)) < 0.03
    assert 0 < error(save("t5.safetensors", files.in_8_bits(model, "scale_weight")[0])) < 0.15
