"""What `--model` stores for an edit, against what each pipeline's `__call__` makes of the same pictures."""

import io
import sys

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import wdsgen
from tests.encoding.direct import assert_close
from tests.encoding.pipelines import build
from tests.encoding.test_further_images import epochs, noise, write
from wdsgen.codecs.limits import Limits
from wdsgen.conversion.model_source import StoredOutputs
from wdsgen.encoding.options import EncodeOptions
from wdsgen.encoding.prepare.preparer import Preparer
from wdsgen.jobs.samples import LazySample
from wdsgen.write.sample import Sample

SIDE = 64


class Reached(Exception):
    pass


def opened(data):
    return Image.open(io.BytesIO(data))


def call(pipeline, prompt, pictures):
    """The arguments of each call of the denoiser in one step."""
    name, calls = type(pipeline).__name__, []
    options = {"negative_prompt": "", "true_cfg_scale": 2} if "Qwen" in name else {}
    options |= {"max_area": SIDE**2, "_auto_resize": False} if "Kontext" in name else {}
    options |= {"image": pictures if "Plus" in name or "Flux2" in name else pictures[0]}
    with pipeline.transformer.register_forward_pre_hook(lambda _, a, k: calls.append(k), with_kwargs=True):
        pipeline(
            prompt=prompt, width=SIDE, height=SIDE, num_inference_steps=1, output_type="latent", **options
        )
    return calls


@pytest.mark.parametrize("name", ["kontext", "klein", "qwen_edit", "qwen_edit_plus"])
def test_a_reference_has_the_very_pixels_that_the_pipeline_hands_its_vae(name, monkeypatch):
    pipeline = build(name)
    prepare = Preparer(EncodeOptions(model=pipeline, size=SIDE), set(), Limits(), 16)

    def encode(images):
        raise Reached(images)

    monkeypatch.setattr(pipeline.vae, "encode", encode)
    for size in ((301, 203), (900, 1500)):
        sample = {"png": noise((SIDE, SIDE), 0), "style@reference.png": noise(size, 1), "txt": ""}
        with pytest.raises(Reached) as reached:
            pipeline(image=opened(sample["style@reference.png"]), prompt="")
        ours = prepare(LazySample("a", None), Sample(dict(sample)), StoredOutputs({})).further["style", ""]
        assert_close(torch.tensor(ours) / 127.5 - 1, reached.value.args[0].squeeze())


@pytest.fixture
def small_references(monkeypatch):
    """Qwen's pipelines and `encode` both give references the area of the target, and not a megapixel."""
    for name in ("qwen_edit", "qwen_edit_plus"):
        module = sys.modules[f"diffusers.pipelines.qwenimage.pipeline_qwenimage_{name[5:]}"]

        def dimensions(area, ratio, original=module.calculate_dimensions):
            return original(SIDE**2 if area == 1024**2 else area, ratio)

        monkeypatch.setattr(module, "calculate_dimensions", dimensions)
    return {"reference_size": SIDE}


def edits(several):
    """Equal captions beside different pictures, which have the sizes that all the pipelines keep."""
    styles = [[(128, 32)], [(64, 64), (32, 128)]] if several else [[], []]
    for i, sizes in enumerate(styles):
        sample = {"__key__": str(i), "png": noise((64, 64), i), "source.png": noise((64, 64), 5 + i)}
        references = {"style.png": [noise(size, 9) for size in sizes]} if sizes else {}
        yield sample | references | {"caption.txt": "make it red", "json": {"captions": ["redder"] * i}}


def pictures_of(sample):
    return [opened(data) for data in (sample["source.png"], *sample.get("style.png", ()))]


def kinds(samples):
    return {"source": "aligned"} | ({"style": "reference"} if "style.png" in samples[0] else {})


@pytest.mark.parametrize("name", ["kontext", "klein", "qwen_edit", "qwen_edit_plus"])
def test_latents_text_and_null_are_what_the_pipeline_hands_its_denoiser(name, small_references, tmp_path):
    pipeline, samples = build(name), list(edits(several=name == "qwen_edit_plus"))
    if name == "klein":
        samples = [one | {"style.png": [noise((90, 70), 1)] * (i + 1)} for i, one in enumerate(samples)]
    write(tmp_path / "pairs", samples, kinds(samples))
    with torch.no_grad():  # The pipelines take the mean, so the posterior is made narrow.
        last = pipeline.vae.quant_conv
        last.weight[4:], last.bias[4:] = 0, -30
    options = small_references if "qwen" in name else {}
    wdsgen.encode(tmp_path / "pairs", tmp_path / "set", model=pipeline, size=SIDE, flip=True, **options)

    stages = wdsgen.decode(flip=True), wdsgen.sample_latents(), wdsgen.pick_caption(), wdsgen.cfg_dropout(0.4)
    seen, answers = set(), {}
    for batch in epochs(tmp_path / "set", *stages, count=24):
        [key], [caption], [is_dropped] = batch["__key__"], batch["caption"], batch["dropped"].tolist()
        pictures = pictures_of(samples[int(key)])
        keys = [f"{one}_latents" for one in ("source", "style", "style_2")][: len(pictures)]
        cells = [batch[one] if name == "klein" else torch.pixel_unshuffle(batch[one], 2) for one in keys]
        tokens = torch.cat([one.flatten(2) for one in cells], dim=2).transpose(1, 2)
        for is_mirrored in (False, True):
            if (key, caption, is_mirrored) not in answers:
                shown = [ImageOps.mirror(one) if is_mirrored else one for one in pictures]
                answers[key, caption, is_mirrored] = call(pipeline, caption, shown)
            calls = answers[key, caption, is_mirrored]
            if torch.allclose(tokens, calls[0]["hidden_states"][:, 16:], atol=2e-4):
                break
        else:
            pytest.fail("the latents are those of neither side")
        given = calls[-1 if is_dropped else 0]
        assert_close(batch["text"][batch["mask"]], given["encoder_hidden_states"][0])
        seen.add((caption, is_mirrored))
    assert len(seen) == 6


def test_text_that_saw_pictures_is_made_again_only_if_they_or_the_caption_change(tmp_path, monkeypatch):
    pipeline, samples = build("qwen_edit_plus"), list(edits(several=True))
    options = {"model": pipeline, "size": SIDE, "reference_size": SIDE, "flip": True}
    wdsgen.encode(write(tmp_path / "pairs", samples), tmp_path / "set", **options)
    runs = set()
    pipeline.text_encoder.register_forward_hook(lambda *_: runs.add("text"))
    pipeline.vae.encoder.register_forward_hook(lambda *_: runs.add("vae"))
    for change, expected in (
        ({"png": noise((64, 64), 20)}, {"vae"}),
        ({"caption.txt": "make it blue"}, {"text"}),
        ({"style.png": [noise((64, 64), 21)]}, {"text", "vae"}),
    ):
        runs.clear()
        samples[1] |= change
        wdsgen.encode(write(tmp_path / "pairs", samples), tmp_path / "set", update=True, **options)
        assert runs == expected
    wdsgen.encode(tmp_path / "pairs", tmp_path / "fresh", **options)
    updated, fresh = (wdsgen.Dataset(tmp_path / name)["1"] for name in ("set", "fresh"))
    assert updated.keys() == fresh.keys()
    for key in ("text", "null_text", "style_latents"):
        assert_close(updated[key], fresh[key])


def test_the_halves_run_in_turn_if_the_latents_come_first(tmp_path):
    model, samples = build("qwen_edit"), list(edits(several=False))
    pairs = write(tmp_path / "pairs", samples, kinds(samples))
    options, latents = {"model": model, "reference_size": SIDE}, {"size": (64, 32), "flip": True}
    wdsgen.encode(pairs, tmp_path / "whole", **options, **latents)
    wdsgen.encode(pairs, tmp_path / "latents", only="latents", keep_images=True, **options, **latents)
    wdsgen.encode(tmp_path / "latents", tmp_path / "both", only="text", **options)
    whole, both = (
        {one["__key__"]: one for one in wdsgen.read_shards()(wdsgen.Dataset(tmp_path / name).urls)}["1"]
        for name in ("whole", "both")
    )
    for name in ("text@flip@c1.npy", "null_text@flip.npy", "source_latents@flip.npy"):
        assert_close(*(np.load(io.BytesIO(one[name])) for one in (whole, both)))

    wdsgen.encode(pairs, tmp_path / "text", only="text", **options)
    with pytest.raises(wdsgen.WdsgenError, match="text was made from its unmirrored pictures"):
        wdsgen.encode(tmp_path / "text", tmp_path / "no", only="latents", **options, **latents)


@pytest.mark.parametrize(
    ("name", "further", "message"),
    [
        ("qwen_edit", {}, "it has no further image"),
        ("qwen_edit", {"a@aligned.png": (64, 64), "b@reference.png": (64, 64)}, "a, b, and .* takes one"),
        ("kontext", {"a@aligned.png": (64, 32)}, "a: it is 64×32, and cannot be aligned .* --references"),
        ("klein", {"a@reference.png": (64, 32)}, "a: it is 64×32, .* no side under 64"),
    ],
)
def test_pictures_that_the_model_cannot_take_are_named(name, further, message):
    sample = {name: noise(size, 0) for name, size in (further | {"png": (64, 64)}).items()} | {"txt": ""}
    prepare = Preparer(EncodeOptions(model=build(name), size=SIDE), set(), Limits())
    with pytest.raises(wdsgen.WdsgenError, match=message):
        prepare(LazySample("a", None), Sample(dict(sample)), StoredOutputs({}))
