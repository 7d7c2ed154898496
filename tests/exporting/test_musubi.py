"""musubi-tuner's contract. tools/trainers/musubi.py runs its own code on the same families."""

import functools
import glob
import shlex
import tomllib
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open

import wdsgen
from tests.encoding import newer_pipelines, pipelines
from tests.pages import ROOT
from tests.videos import numbered_video
from wdsgen.cli.app import command
from wdsgen.read.reader import SampleReader


@functools.cache
def model(name):
    return (newer_pipelines if name in newer_pipelines.NEWER else pipelines).build(name)


def pictures(folder, names, size=(48, 32), seed=0, captions=True):
    random = np.random.default_rng(seed)
    for number, name in enumerate(names):
        path = folder / f"{name}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (*size[::-1], 3), np.uint8)).save(path)
        if captions:
            (folder / f"{name}.txt").write_text(f'"é" {"x" * number}')
    return folder


def encoded(tmp_path, name, controls=0, names=("a", "b"), **options):
    source = tmp_path / "in"
    if not source.exists():
        pictures(source, names)
    for number in range(controls):
        pictures(tmp_path / "control", [f"{one}_{number}" for one in names], (32, 48), 1 + number, False)
        options |= {"references": {"control": str(tmp_path / "control")}, "reference_size": 32}
    sizes = {} if {"resolutions", "aspect_buckets"} & options.keys() else {"size": (48, 32)}
    wdsgen.encode(source, tmp_path / "set", model=model(name), **sizes, **options)
    return tmp_path / "set"


def listed(config, short):
    """Each item as musubi-tuner finds it: its stem, dataset, tensors and metadata."""
    for dataset in tomllib.loads(config.read_text())["datasets"]:
        folder = dataset["cache_directory"]
        for path in sorted(glob.glob(f"{folder}/*_{short}.safetensors")):
            *words, size, _ = Path(path).name.split("_")
            assert [int(side) for side in size.split("x")] == dataset["resolution"]
            if "video_directory" in dataset:
                assert [int(words.pop().split("-")[1])] == dataset["target_frames"]
            stem, tensors, metadata = "_".join(words), {}, {}
            for one in (path, f"{folder}/{stem}_{short}_te.safetensors"):
                with safe_open(one, "pt") as file:
                    tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
                    metadata |= file.metadata()
            yield stem, dataset, tensors, metadata


def exported(url, short, split="train", **options):
    wdsgen.export(url, url.parent / "out", to="musubi", **options)
    return {stem: rest for stem, *rest in listed(url.parent / "out" / f"{split}.toml", short)}


def normalised(dataset, latents):
    scale, shift = (
        torch.tensor(one).reshape(-1, *[1] * (latents.ndim - 1))
        for one in (dataset.latent_scale, dataset.latent_shift or 0.0)
    )
    return (latents - shift) * scale


# The family, its controls, its short name, whether latents are normalised, and the shapes by key.
WAN = {"latents_1x4x6": (4, 1, 4, 6), "varlen_t5": (-1, 16)}
FLUX2 = {"latents_2x3": (16, 2, 3), "ctx_vec": (512, 48)}
QWEN = {"latents_1x4x6": (4, 1, 4, 6), "varlen_vl_embed": (-1, 16)}
CONTRACTS = [
    ("wan", 0, "wan", True, WAN),
    ("wan_i2v", 0, "wan", True, WAN | {"latents_image_1x4x6": (8, 1, 4, 6), "clip": (5, 8)}),
    ("flux2", 0, "f2d", True, FLUX2),
    ("klein", 2, "f2k4b", True, FLUX2 | {f"latents_control_{i}_2x2": (16, 2, 2) for i in (0, 1)}),
    ("qwen_image", 0, "qi", True, QWEN),
    ("qwen_edit_plus", 1, "qie", True, QWEN | {"latents_control_0_1x4x4": (4, 1, 4, 4)}),
    ("z_image", 0, "zi", False, {"latents_1x4x6": (4, 4, 6), "varlen_llm_embed": (-1, 16)}),
    ("krea2", 0, "kr2", True, {"latents_1x4x6": (4, 1, 4, 6), "varlen_krea2_vl_embed": (-1, 2, 16)}),
    ("ideogram4", 0, "i4", False, {"latents_1x2x3": (16, 2, 3), "varlen_i4_llm_features": (-1, 208)}),
]


@pytest.mark.parametrize(
    ("name", "controls", "short", "is_normalised", "shapes"), CONTRACTS, ids=[one[0] for one in CONTRACTS]
)
def test_each_family_has_musubis_keys_and_shapes(tmp_path, name, controls, short, is_normalised, shapes):
    url = encoded(tmp_path, name, controls, dtype="float32")
    dataset, items = wdsgen.Dataset(url), exported(url, short)
    assert len(items) == 2
    for number, sample in enumerate(dataset):
        _, tensors, metadata = items[Path(dataset.origin(number)).stem]
        text = sample["text"][sample["mask"]]
        assert {key: tuple(value.shape) for key, value in tensors.items()} == {
            f"{key}_float32": tuple(len(text) if side < 0 else side for side in shape)
            for key, shape in shapes.items()
        }
        keys = [f"{key}_float32" for key in shapes]
        assert torch.equal(tensors[keys[1]].flatten(1), text)
        own = ["latents", "control_latents", "control_2_latents"][: 1 + controls]
        for key, stored in zip([keys[0], *keys[2:]], own, strict=False):
            expected = normalised(dataset, sample[stored]) if is_normalised else sample[stored]
            torch.testing.assert_close(tensors[key].flatten(), expected.flatten())
        if "condition" in sample:
            assert torch.equal(tensors[keys[2]], sample["condition"])
        assert (metadata["caption1"], metadata["format_version"]) == (sample["caption"], "1.0.1")


def test_hunyuan_has_a_raw_draw_and_masked_text(tmp_path):
    url = encoded(tmp_path, "hunyuan", names=["a"], dtype="float32")
    sample, tensors = wdsgen.Dataset(url)[0], exported(url, "hv")["a"][1]
    noise = (tensors["latents_1x4x6_float32"] - sample["latents"]) / sample["latents_std"]
    assert abs(noise.mean()) < 0.4 and 0.7 < noise.std() < 1.3
    assert torch.equal(tensors["llm_mask"], sample["mask"].long()) and len(tensors["llm_mask"]) == 256
    assert torch.equal(tensors["llm_float32"], sample["text"])
    assert torch.equal(tensors["clipL_float32"], sample["pooled"])


def test_kontext_has_normalised_draws_and_one_control(tmp_path):
    url = encoded(tmp_path, "kontext", 1, names=["a"], dtype="float32")
    dataset, tensors = wdsgen.Dataset(url), exported(url, "fk")["a"][1]
    sample = dataset[0]
    for key, stored in (("latents_1x4x6", "latents"), ("latents_control_1x4x4", "control_latents")):
        offset = tensors.pop(f"{key}_float32") - normalised(dataset, sample[stored])
        noise = offset / dataset.latent_scale / sample[f"{stored}_std"]
        assert abs(noise.mean()) < 0.5 and 0.6 < noise.std() < 1.4
    assert tensors.keys() == {"t5_vec_float32", "clip_l_pooler_float32"}


def test_clips_of_each_length_have_their_own_dataset_with_their_controls(tmp_path):
    for folder in ("in", "depth"):
        (tmp_path / folder).mkdir()
        for name, frames in (("short_1", 5), ("long.1", 9)):
            (tmp_path / folder / f"{name}.mp4").write_bytes(numbered_video(frames))
            (tmp_path / "in" / f"{name}.txt").write_text("a clip")
    url = encoded(
        tmp_path, "wan", frames=[5, 9], images={"control": str(tmp_path / "depth")}, dtype="bfloat16"
    )
    items = exported(url, "wan")
    for stem, frames, steps in (("short_1", 5, 2), ("long.1", 9, 3)):
        dataset, tensors, metadata = items[stem]
        assert dataset["target_frames"] == [frames] and metadata["frame_count"] == str(frames)
        for key in ("latents", "latents_control"):
            assert tensors[f"{key}_{steps}x4x6_bfloat16"].shape == (4, steps, 4, 6)


def test_variants_are_items_and_samples_keep_their_weights(tmp_path):
    pictures(tmp_path / "in", ["a", "b", "c"])
    wdsgen.convert(tmp_path / "in", url := tmp_path / "set")
    plain = wdsgen.Dataset(url)
    keys = {Path(plain.origin(i)).stem: plain[i]["__key__"] for i in range(3)}
    values = {"a": {"captions": ["one", "second", "the third"]}, "b": {"captions": ["p", "qq"], "repeats": 5}}
    wdsgen.edit(url, {keys[name]: one for name, one in (values | {"c": {"repeats": 0}}).items()})
    wdsgen.encode(
        url, model=model("z_image"), resolutions=[64, 128], flip=True, text_dtype="int8", dtype="float32"
    )
    items, weights = exported(url, "zi"), Counter()
    for stem, (dataset, tensors, metadata) in items.items():
        weights[stem[0]] += dataset["num_repeats"]
        (text,) = model("z_image").encode_prompt([metadata["caption1"]], do_classifier_free_guidance=False)[0]
        torch.testing.assert_close(tensors.pop("varlen_llm_embed_float32"), text, atol=0.05, rtol=0.02)
        (latents,) = tensors.values()
        assert [8 * side for side in latents.shape[:0:-1]] == dataset["resolution"]
        stored = wdsgen.Dataset(url, resolution=64 if "@64px" in stem else 128)[keys[stem[0]]]["latents"]
        assert torch.equal(latents, stored) == ("@flip" not in stem)
    assert weights == {"a": 12, "b": 60} and len(items) == 20
    assert {one[2]["caption1"] for one in items.values()} == {"one", "second", "the third", "p", "qq"}


@pytest.mark.filterwarnings("ignore:Pending")
def test_a_second_export_reads_only_what_changed(tmp_path, monkeypatch):
    tmp_path = tmp_path / 'é "#\\u'
    names = ["a_b.c_0001x0002", "sub/x", "sub_x", "SUB_X"]
    url, out = encoded(tmp_path, "z_image", names=names), tmp_path / "out"
    assert len(exported(url, "zi")) == 4
    config = out / "train.toml"
    config.write_text(config.read_text().replace("batch_size = 1", "batch_size = 4"))
    reads, read_raw = [], SampleReader.read_raw
    monkeypatch.setattr(
        SampleReader, "read_raw", lambda *given, **k: reads.append(1) or read_raw(*given, **k)
    )
    assert wdsgen.export(url, out, to="musubi").changes == {"unchanged": 9} and not reads

    dataset = wdsgen.Dataset(url)
    key = next(dataset[i]["__key__"] for i in range(4) if "a_b" in dataset.origin(i))
    wdsgen.edit(url, {key: {"caption": "new"}})
    with pytest.raises(wdsgen.WdsgenError, match=r"pending.*wdsgen update"):
        wdsgen.export(url, out, to="musubi")
    wdsgen.update(url, model=model("z_image"))
    reads.clear()
    assert wdsgen.export(url, out, to="musubi").changes == {"unchanged": 8, "written": 1} and len(reads) == 1

    wdsgen.edit(url, {key: {"split": "val"}})
    assert list(exported(url, "zi", "val")) == names[:1] and len(exported(url, "zi")) == 3
    assert "batch_size = 4" in config.read_text()


@pytest.mark.parametrize(
    ("name", "controls", "options", "message"),
    [
        ("flux", 0, {}, r"encoded for FLUX\.1, .*Encode it for one of"),
        ("wan_5b", 0, {"aspect_buckets": 64}, r"Wan 2\.2 5B"),
        ("wan_a14b", 0, {"last_frame": True}, "--no-last-frame"),
        ("wan", 1, {}, "aligned control videos"),
        ("wan", 0, {"text_length": 600}, "--text-length 512"),
        ("kontext", 1, {"text_length": 64}, "--text-length 512"),
        ("z_image", 0, {"only": "latents"}, "without --only"),
        ("kontext", 0, {}, "--images control="),
        ("kontext", 2, {}, "one control"),
        ("qwen_edit", 1, {}, "384×384"),
    ],
)
def test_what_musubi_would_cache_differently_is_refused(tmp_path, name, controls, options, message):
    url = encoded(tmp_path, name, controls, names=["a"], **options)
    with pytest.raises(wdsgen.WdsgenError, match=message):
        wdsgen.export(url, tmp_path / "out", to="musubi")
    assert not (tmp_path / "out").exists()


def test_samples_without_latents_and_paths_that_are_patterns_are_refused(tmp_path):
    wdsgen.convert(pictures(tmp_path / "in", ["a", "b"]), url := tmp_path / "set")
    with pytest.raises(wdsgen.WdsgenError, match="wdsgen encode"):
        wdsgen.export(url, tmp_path / "out", to="musubi")
    wdsgen.encode(url, model=model("z_image"), size=32, where=lambda s: s.caption.contains("x"))
    with pytest.raises(wdsgen.WdsgenError, match="--where has_latents"):
        wdsgen.export(url, tmp_path / "out", to="musubi")
    assert list(exported(url, "zi", where="has_latents")) == ["b"]
    with pytest.raises(wdsgen.WdsgenError, match="pattern"):
        wdsgen.export(url, tmp_path / "out[1]", to="musubi", where="has_latents")


def test_the_manuals_commands_lead_to_the_config_that_it_trains_on(tmp_path, monkeypatch):
    section = (ROOT / "docs/lora.md").read_text(encoding="utf-8").partition("## musubi-tuner")[2]
    encode, export, train = map(shlex.split, section.split("```")[1].replace("\\\n", "").splitlines()[1:])
    monkeypatch.chdir(tmp_path)
    wdsgen.convert(pictures(tmp_path / "photos", ["a", "b"]), "set")
    model("z_image").save_pretrained(encode[encode.index("--model") + 1])
    for words in ([*encode, "--size", "32"], export):
        command().main(words[1:], standalone_mode=False)
    config = Path(train[train.index("--dataset_config") + 1])
    assert [item[0] for item in listed(config, "zi")] == ["a", "b"]
