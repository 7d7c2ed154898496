"""Modular pipelines: twins of known families, and families that wdsgen does not list."""

import json

import diffusers
import pytest
import torch

import wdsgen
from tests.encoding import newer_pipelines, pipelines
from tests.encoding.direct import assert_close
from tests.encoding.newer_pipelines import modular
from tests.encoding.test_newer_families import CAPTIONS, make_photos
from wdsgen.encoding.models.families import registry

TWINS = {
    "StableDiffusionXLModularPipeline": "sdxl",
    "StableDiffusion3ModularPipeline": "sd3",
    "FluxModularPipeline": "flux",
    "FluxKontextModularPipeline": "kontext",
    "Flux2ModularPipeline": "flux2",  # not listed as a twin, so it runs its own block
    "Flux2KleinModularPipeline": "klein",
    "Flux2KleinBaseModularPipeline": "klein",
    "Flux3DistilledModularPipeline": "flux3",
    "QwenImageModularPipeline": "qwen_image",
    "QwenImage21ModularPipeline": "qwen_image21",
    "QwenImage21TurboModularPipeline": "qwen_image21",
    "ZImageModularPipeline": "z_image",
    "WanModularPipeline": "wan",
    "Wan22ModularPipeline": "wan",
    "WanImage2VideoModularPipeline": "wan_i2v",
    "Wan22Image2VideoModularPipeline": "wan_a14b",
    "LTXModularPipeline": "ltx",
    "Krea2ModularPipeline": "krea2",
    "Krea2TurboModularPipeline": "krea2",
    "ErnieImageModularPipeline": "ernie",
    "Ideogram4ModularPipeline": "ideogram4",
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    return make_photos(tmp_path_factory.mktemp("modular") / "photos", CAPTIONS[:2])


def as_modular(class_name, builder):
    if builder in newer_pipelines.NEWER:
        classic = newer_pipelines.build(builder, **({"layers": None} if builder == "krea2" else {}))
    else:
        classic = pipelines.build(builder)
    parts = {name: part for name, part in classic.components.items() if part is not None}
    return modular(class_name, **{name: parts[name] for name in parts if "_processor" not in name})


def block_text(pipeline, caption, **options):
    """The rows that the pipeline's own text block gives, without those that it masks."""
    step = type(pipeline)(blocks=pipeline.blocks.sub_blocks["text_encoder"])
    parts = {name: pipeline.components[name] for name in step.components if "_processor" not in name}
    step.update_components(**parts)
    step.transformer = None
    state = step(prompt=caption, **options)
    if (text := state.get("text_features")) is not None:
        return text[0, -state.get("text_lengths")[0] :]
    text = state.get("prompt_embeds")[0].flatten(1)
    masks = [state.get(name) for name in ("prompt_embeds_mask", "prompt_attention_mask")]
    return next((text[mask[0].bool()] for mask in masks if mask is not None), text)


@pytest.mark.parametrize("class_name", TWINS)
def test_a_twins_text_is_what_its_own_block_gives(class_name, photos, tmp_path):
    pipeline, name = as_modular(class_name, TWINS[class_name]), TWINS[class_name]
    length = 64 if name == "ideogram4" else None
    wdsgen.encode(photos, tmp_path / "set", model=pipeline, only="text", text_length=length)
    sample = wdsgen.Dataset(tmp_path / "set")[0]
    expected = block_text(pipeline, sample["caption"], **({"max_sequence_length": 64} if length else {}))
    assert_close(sample["text"] if "wan" in name else sample["text"][sample["mask"]], expected)


@pytest.mark.parametrize(
    "class_name", ["ZImageModularPipeline", "Flux2KleinModularPipeline", "QwenImageModularPipeline"]
)
def test_an_unlisted_family_gives_what_it_gives_when_listed(class_name, photos, tmp_path, monkeypatch):
    pipeline = as_modular(class_name, TWINS[class_name])
    if "Qwen" in class_name:  # its block counts on 16 channels
        pipeline.update_components(vae=diffusers.AutoencoderKLQwenImage(4, 16, [1] * 4, num_res_blocks=1))
    pipeline.save_pretrained(str(tmp_path / "model"))
    options = {"model": tmp_path / "model", "size": (64, 32), "shuffle": False}
    wdsgen.encode(photos, tmp_path / "listed", **options)
    monkeypatch.setattr(registry, "FAMILIES", ())
    wdsgen.encode(photos, tmp_path / "unlisted", **options)
    listed, unlisted = wdsgen.Dataset(tmp_path / "listed"), wdsgen.Dataset(tmp_path / "unlisted")
    assert unlisted._table.manifest.models["vae"]["family"] == class_name
    assert (unlisted.latent_scale, unlisted.latent_shift) == (listed.latent_scale, listed.latent_shift)
    for key in ("text", "mask", "latents"):
        assert_close(unlisted[0][key], listed[0][key])
    assert_close(torch.as_tensor(unlisted.null["text"]), torch.as_tensor(listed.null["text"]))
    wdsgen.update(tmp_path / "unlisted")


def test_an_unlisted_video_family_gives_only_text(photos, tmp_path):
    pipeline = as_modular("HeliosModularPipeline", "wan")
    with pytest.raises(wdsgen.WdsgenError, match=r"HeliosModularPipeline.*videos.*--only text"):
        wdsgen.encode(photos, tmp_path / "set", model=pipeline)
    wdsgen.encode(photos, tmp_path / "set", model=pipeline, only="text")
    sample = wdsgen.Dataset(tmp_path / "set")[0]
    assert_close(sample["text"], block_text(pipeline, sample["caption"]))


def test_an_unknown_normalisation_is_refused(photos, tmp_path, monkeypatch):
    encoders = diffusers.modular_pipelines.z_image.encoders
    plain = encoders.encode_vae_image
    monkeypatch.setattr(encoders, "encode_vae_image", lambda **given: plain(**given) * 1.01)
    monkeypatch.setattr(registry, "FAMILIES", ())
    with pytest.raises(wdsgen.WdsgenError, match=r"ZImageModularPipeline.*unknown rule.*--only text"):
        wdsgen.encode(photos, tmp_path / "set", model=as_modular("ZImageModularPipeline", "z_image"), size=32)
    assert not list(tmp_path.rglob("*.tar"))


def test_text_that_depends_on_its_batch_is_refused(photos, tmp_path, monkeypatch):
    pipeline = as_modular("HeliosModularPipeline", "wan")

    def mix(module, arguments, output):
        output["last_hidden_state"] = output["last_hidden_state"].flip(0)

    pipeline.text_encoder.register_forward_hook(mix)
    with pytest.raises(wdsgen.WdsgenError, match=r"HeliosModularPipeline.*other text in a batch"):
        wdsgen.encode(photos, tmp_path / "set", model=pipeline, only="text")


@pytest.mark.parametrize(
    ("class_name", "fault"),
    [
        ("HunyuanVideo15ModularPipeline", "gives prompt_embeds_2"),
        ("QwenImageLayeredModularPipeline", "needs image"),
        ("FutureModularPipeline", "does not know. It knows"),
        ("ModularPipeline", "does not know. It knows"),
    ],
)
def test_a_text_block_that_cannot_be_understood_is_refused_by_name(class_name, fault, photos, tmp_path):
    (tmp_path / "modular_model_index.json").write_text(json.dumps({"_class_name": class_name}))
    with pytest.raises(wdsgen.WdsgenError, match=f"is a {class_name}, .*{fault}"):
        wdsgen.encode(photos, tmp_path / "set", model=tmp_path)
