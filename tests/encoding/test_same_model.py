"""A model is known by what it contains, and not by its place, its commit or its precision."""

import hashlib
import json
import shutil

import diffusers
import huggingface_hub
import pytest
import torch
import transformers
from PIL import Image

import wdsgen
from tests.encoding.direct import by_origin
from wdsgen.conversion.bases import Bases, Earlier
from wdsgen.conversion.hashes import value_hash
from wdsgen.conversion.writing import Conversion
from wdsgen.encoding.models import file_digests
from wdsgen.encoding.models.absent import Absent
from wdsgen.encoding.models.pretrained import Pretrained
from wdsgen.encoding.models.vae.encoder import Vae
from wdsgen.jobs.receipts import digest

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
NOTHING = {"added": 0, "replaced": 0, "removed": 0, "unchanged": 12}


@pytest.fixture
def encode(pictures, tmp_path):
    def encode(**options):
        return wdsgen.encode(pictures, tmp_path / "set", **{"size": 32, "workers": 1} | options)

    return encode


def copied(folder, to):
    return shutil.copytree(folder, to, copy_function=shutil.copyfile)


def models_of(url):
    return json.loads((url / ".wdsgen/manifest.json").read_text())["models"]


def embed(captions):
    return torch.tensor([[[len(caption), 1.0]] for caption in captions])


def test_a_copied_pipeline_in_another_precision_is_the_same(encode, flux, pictures, tmp_path, monkeypatch):
    encode(model=flux, model_dtype="bfloat16")
    before, copy = by_origin(tmp_path / "set"), copied(flux, tmp_path / "copy")
    (copy / "vae/README.md").write_text("A VAE.")
    with monkeypatch.context() as patch:
        patch.delattr(Pretrained, "load")
        assert encode(model=copy).version == 1
        assert encode(model=copy, update=True).changes == NOTHING

    Image.new("RGB", (40, 40), "red").save(pictures / "new.png")
    (pictures / "new.txt").write_text("red")
    assert encode(model=copy, update=True).changes == NOTHING | {"added": 1}
    after = by_origin(tmp_path / "set")
    assert {after["new.png"][key].dtype for key in ("latents", "text", "pooled")} == {torch.bfloat16}
    assert all(torch.equal(before[origin]["latents"], after[origin]["latents"]) for origin in before)
    assert encode(model=flux, update=True).changes == NOTHING | {"unchanged": 13}


def test_other_weights_or_another_config_make_another_model(encode, pipeline, tmp_path):
    folder = copied(pipeline / "vae", tmp_path / "vae")
    encode(vae=folder)
    vae = diffusers.AutoencoderKL.from_pretrained(pipeline / "vae")
    vae.register_to_config(act_fn="relu")
    vae.save_pretrained(folder)
    assert encode(vae=folder, update=True).changes["replaced"] == 12
    vae.quant_conv.bias.data += 1
    vae.save_pretrained(folder)
    assert encode(vae=folder, update=True).changes["replaced"] == 12


def test_a_loaded_model_is_the_same_in_bfloat16(encode, pipeline, tmp_path):
    encode(vae=diffusers.AutoencoderKL.from_pretrained(pipeline / "vae"))
    copy = copied(pipeline / "vae", tmp_path / "copy")
    halved = diffusers.AutoencoderKL.from_pretrained(copy, torch_dtype=torch.bfloat16)
    assert encode(vae=halved, update=True).changes == NOTHING


def test_a_new_commit_and_a_download_of_a_hub_model_are_the_same(encode, pipeline, tmp_path, monkeypatch):
    repository = tmp_path / "hub/models--test--pipeline"
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository / "refs").mkdir(parents=True)
    for commit in ("a" * 40, "b" * 40):
        copied(pipeline, repository / "snapshots" / commit)
        (repository / "refs/main").write_text(commit)
        assert encode(vae="test/pipeline", text_encoder="test/pipeline", update=True).version == 1
    assert encode(vae=pipeline, text_encoder=pipeline, update=True).changes == NOTHING
    other = encode(vae=pipeline, text_encoder=pipeline, tokenizer=pipeline / "tokenizer_2", update=True)
    assert other.changes["replaced"] == 12


def test_a_module_with_other_settings_never_keeps_the_old_outputs(encode, tmp_path):
    encode(vae=torch.nn.AvgPool2d(8))
    with pytest.raises(wdsgen.WdsgenError, match="made with another vae"):
        encode(vae=torch.nn.AvgPool2d(4))
    for factor in (4, 2, 8):
        assert encode(vae=torch.nn.AvgPool2d(factor), update=True).changes["replaced"] == 12
        assert wdsgen.Dataset(tmp_path / "set")[0]["latents"].shape == (3, 32 // factor, 32 // factor)
        assert encode(vae=torch.nn.AvgPool2d(factor), update=True).changes == NOTHING


def test_a_correction_of_ours_encodes_again(encode, monkeypatch):
    encode(vae=torch.nn.AvgPool2d(8))
    monkeypatch.setattr(Vae, "corrections", Vae.corrections + 1)
    assert encode(vae=torch.nn.AvgPool2d(8), update=True).changes["replaced"] == 12


def stop_before_the_commit(encode, **options):
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(Conversion, "set_values")
        with pytest.raises(AttributeError, match="set_values"):
            encode(**options)


def test_a_stopped_run_goes_on_with_a_copy_of_its_model(encode, pipeline, tmp_path):
    stop_before_the_commit(encode, vae=pipeline)
    report = encode(vae=copied(pipeline / "vae", tmp_path / "copy"))
    assert report.reused == report.shards > 0


def test_a_stopped_run_starts_again_with_another_module(encode, tmp_path):
    stop_before_the_commit(encode, vae=torch.nn.LeakyReLU(1.0))
    assert encode(vae=torch.nn.LeakyReLU(0.0)).reused == 0
    assert min(sample["latents"].min() for sample in wdsgen.Dataset(tmp_path / "set")) == 0


def test_an_absent_model_serves_until_it_has_to_run(encode, pipeline, pictures, tmp_path):
    encode(vae=pipeline, text_encoder=embed, teacher=torch.nn.AvgPool2d(4))
    absent = {role: Absent(about) for role, about in models_of(tmp_path / "set").items()}
    before = by_origin(tmp_path / "set")
    assert encode(**absent, update=True).changes == NOTHING

    (pictures / "03.txt").write_text("a dog")
    with pytest.raises(wdsgen.WdsgenError, match=r"wdsgen\.update\(url, text_encoder=function\)"):
        encode(**absent, update=True, on_error="skip")
    assert encode(**absent | {"text_encoder": embed}, update=True).changes["replaced"] == 1
    changed = by_origin(tmp_path / "set")["03.png"]
    assert changed["text"][0, 0] == 5 and torch.equal(changed["latents"], before["03.png"]["latents"])
    with pytest.raises(wdsgen.WdsgenError, match=r'vae="FOLDER"'):
        encode(**absent, update=True, size=16)
    real = {"vae": pipeline, "text_encoder": embed, "teacher": torch.nn.AvgPool2d(4)}
    assert encode(**real, update=True).changes == NOTHING


@pytest.mark.parametrize("sizes", [{}, {"size": None}, {"size": None, "resolutions": [64, 32]}])
def test_an_absent_pipeline_serves_until_it_has_to_run(encode, flux, pictures, tmp_path, sizes):
    encode(model=flux, **sizes)
    absent = Absent(models_of(tmp_path / "set"))
    (pictures / "03.png").rename(pictures / "renamed.png")
    (pictures / "03.txt").rename(pictures / "renamed.txt")
    assert encode(model=absent, update=True, **sizes).changes["unchanged"] >= 11
    assert encode(model=flux, update=True, **sizes).changes == NOTHING
    (pictures / "04.txt").write_text("a dog")
    with pytest.raises(wdsgen.WdsgenError, match=r'model="FOLDER"'):
        encode(model=absent, update=True, **sizes)


def test_a_large_file_is_read_once_until_it_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(file_digests, "_WORTH_CACHING", 0)
    files = Pretrained("--vae", str(tmp_path), "", "", {})
    for content in (b"first", b"second"):
        (tmp_path / "weights").write_bytes(content)
        assert file_digests.file_digest(files, "weights") == hashlib.sha256(content).hexdigest()
    monkeypatch.delattr(hashlib, "file_digest")
    assert file_digests.file_digest(files, "weights") == hashlib.sha256(b"second").hexdigest()


def test_a_set_without_identities_keeps_its_hashes_when_its_model_moves():
    stored = {"name": "/old/vae", "revision": "r1", "model_dtype": "float16", "sizes": [[8, 8]]}
    options = {"dtype": None, "vae": "/old/vae", "model_dtype": "float16"}
    earlier = Earlier({"vae": stored | {"fields": ["latents"]}}, {"options": options})

    def bases(**changes):
        about = stored | {"name": "/new/vae", "model_dtype": None} | changes
        given = options | {"vae": "/new/vae", "model_dtype": None}
        found = Bases(given, [], {"vae": about}, {"vae": "identity"}, [None, []], earlier)
        return found.content, found.models["vae"]["basis"][1]

    released = digest(options, {"vae": stored}, None, []), f"{value_hash('', stored):x}"
    assert bases() == released
    assert not set(released) & {*bases(revision="r2"), *bases(sizes=[[16, 16]])}


def test_a_function_around_loaded_models_is_the_same_after_a_run_and_a_copy(encode, pipeline, tmp_path):
    def functions(folder):
        vae = diffusers.AutoencoderKL.from_pretrained(folder / "vae")
        clip = transformers.CLIPTextModel.from_pretrained(folder / "text_encoder")
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "tokenizer")

        def text(captions):
            return clip(**tokenizer(captions, padding="max_length", truncation=True, return_tensors="pt"))[0]

        return {"vae": lambda images: vae.encode(images).latent_dist.mean, "text_encoder": text}

    first = functions(pipeline)
    encode(**first)
    assert encode(**first, update=True).changes == NOTHING
    assert encode(**functions(copied(pipeline, tmp_path / "copy")), update=True).changes == NOTHING
