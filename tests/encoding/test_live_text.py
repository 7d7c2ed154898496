"""`encode_text`, against the cache that `encode` makes with the same model."""

import json
import os
import pickle
import sys
import threading
import time

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image

import wdsgen
from tests.encoding import newer_pipelines, sound_pipelines
from tests.encoding.direct import shrink, spell
from tests.encoding.pipelines import BUILDERS, EDITORS, VIDEO_BUILDERS, build
from wdsgen import Loader, WdsgenError, bucket_batch, cfg_dropout, decode, encode_text, recipes

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

CAPTIONS = ["a cat", " A <b>Red</b> DOG ", "", "very " * 30 + "long", "a cat", "sky, sea, sand", "ox"]


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")(test))


@pytest.fixture(scope="module")
def raw(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live") / "raw"
    with wdsgen.Writer(folder) as writer:
        for i, caption in enumerate(CAPTIONS):
            picture = Image.new("RGB", (16, 16), (30 * i, 0, 0))
            writer.write({"__key__": f"k{i}", "png": picture, "txt": caption, "hint.npy": np.ones(2, "f4")})
    return folder


def cached(raw, folder, **models):
    wdsgen.encode(raw, folder / "cached", shuffle=False, workers=1, **models)
    return folder / "cached"


def assert_same(live, expected, tolerance=1e-4):
    live, expected = list(live), list(expected)
    assert len(live) == len(expected) > 0
    for ours, theirs in zip(live, expected, strict=True):
        assert ours.keys() == theirs.keys() >= {"text", "mask"}
        for key, value in theirs.items():
            if isinstance(value, torch.Tensor):
                torch.testing.assert_close(ours[key], value, atol=tolerance, rtol=tolerance, msg=key.__add__)
            else:
                assert ours[key] == value


def loaded(folder, *stages, size=4, decoding=None, **options):
    return Loader(folder, bucket_batch(size), decode(**decoding or {}), *stages, shuffle=False, **options)


def without_text(folder):
    return [key for key in wdsgen.Dataset(folder).fields if key in ("caption", "image", "hint")]


TINY = (
    dict.fromkeys([*BUILDERS, *VIDEO_BUILDERS, *EDITORS], build)
    | dict.fromkeys(newer_pipelines.NEWER, newer_pipelines.build)
    | dict.fromkeys(sound_pipelines.SOUND_BUILDERS, sound_pipelines.build_with_sound)
)


@pytest.mark.parametrize("name", TINY)
def test_every_family_gives_the_batches_of_its_cache(raw, tmp_path, monkeypatch, name):
    monkeypatch.setattr(sys.modules["transformers"], "Qwen3VLProcessor", newer_pipelines.Qwen3VLProcessor)
    model = TINY[name](name)
    if name != "minimax":  # its stand-in for a processor cannot be loaded by name
        model.save_pretrained(str(model := tmp_path / "model"))
    shorter = {"text_length": 160} if name in ("flux2", "klein", "flux3") else {}  # their encoders are deep
    stage = encode_text(model, device="cpu", **shorter)
    if stage._model.options.shows_pictures:
        with pytest.raises(WdsgenError, match=r"looks at a sample's pictures.*wdsgen encode --model"):
            loaded(raw, stage)
        return
    folder = cached(raw, tmp_path, model=model, only="text", **shorter)
    decoding = {}
    if stage._decoding.repeats_padding:
        with pytest.raises(WdsgenError, match="Give it a text_length"):
            list(loaded(raw, encode_text(model)))
        decoding = shorter
    expected = list(loaded(folder, cfg_dropout(0.4), decoding=decoding))
    dropped = torch.cat([batch["dropped"] for batch in expected])
    assert dropped.any() and not dropped.all() and not expected[-1]["valid"].all()
    assert_same(loaded(folder, cfg_dropout(0.4), stage), expected)


def test_real_t5_gives_the_batches_of_its_cache_and_resumes_to_the_bit(raw, tmp_path, t5):
    folder = cached(raw, tmp_path, text_encoder=t5, trim_text=True)
    stage = encode_text(t5, trim_text=True)
    assert_same(loaded(folder, cfg_dropout(0.4), stage), loaded(folder, cfg_dropout(0.4)))

    stages = bucket_batch(3), decode(), wdsgen.shuffle_tags(), cfg_dropout(0.2)
    unbroken = Loader(raw, *stages, stage)
    list(unbroken), next(iter(unbroken))
    state = json.dumps(unbroken.state_dict())
    assert json.loads(state).keys() == Loader(raw, *stages).state_dict().keys()
    resumed = Loader(raw, *stages, pickle.loads(pickle.dumps(stage)), threads=0)
    resumed.load_state_dict(json.loads(state))
    assert_same(resumed, unbroken, tolerance=0)


@pytest.fixture(scope="module")
def sdxl(raw, tmp_path_factory):
    pipeline = build("sdxl")
    return pipeline, cached(raw, tmp_path_factory.mktemp("sdxl"), model=pipeline, only="text")


def test_only_a_dropped_caption_gets_sdxls_zeros_and_an_empty_one_does_not(raw, sdxl):
    stage = encode_text(sdxl[0])
    for dropout, is_zero in (
        ([], False),
        ([cfg_dropout(1)], True),
        ([cfg_dropout(1, keys=["caption"])], True),
        ([cfg_dropout(0), cfg_dropout(1, keys=["hint"])], False),
    ):
        [batch] = loaded(raw, *dropout, stage, size=7)
        assert "" in batch["caption"]
        assert (
            batch["text"].flatten(1).any(1).tolist() == batch["pooled"].any(1).tolist() == [not is_zero] * 7
        )


def plain(folder, *stages, **decoding):
    return wds.DataPipeline(
        wds.SimpleShardList(wdsgen.Dataset(folder).urls),
        wdsgen.read_shards(),
        bucket_batch(7),
        decode(**decoding),
        *stages,
    )


def test_a_plain_pipeline_gives_the_batches_of_the_cache(sdxl):
    pipeline, folder = sdxl
    live = plain(folder, cfg_dropout(0.5), encode_text(pipeline), fields=without_text(folder))
    assert_same(live, plain(folder, cfg_dropout(0.5, null=wdsgen.Dataset(folder).null)))


@pytest.mark.parametrize("null", ["zeros", torch.full((11, 2), 3.0)], ids=["zeros", "tensor"])
def test_a_null_that_cfg_dropout_was_given_is_used(raw, tmp_path, null):
    folder, stage = (
        cached(raw, tmp_path, text_encoder=spell, trim_text=True),
        encode_text(spell, trim_text=True),
    )
    dropout = cfg_dropout(0.5, null=null)
    assert_same(loaded(folder, dropout, stage), loaded(folder, dropout))
    live = plain(folder, cfg_dropout(0.5, null=null), stage, fields=without_text(folder))
    assert_same(live, plain(folder, cfg_dropout(0.5, null=null)))


@pytest.mark.parametrize(
    "batching",
    [bucket_batch(2), wdsgen.k_repeat(4, 2, tail="pad"), wdsgen.pack_batch(12, patch=1)],
    ids=lambda stage: type(stage).__name__,
)
@pytest.mark.parametrize("decoding", [{}, {"dtype": "bfloat16", "text_length": 6}], ids=["plain", "cast"])
def test_it_follows_the_batching_and_decode_in_a_mixture(raw, tmp_path, batching, decoding):
    folder = cached(raw, tmp_path, vae=shrink, size=16, text_encoder=spell, trim_text=True)
    wdsgen.encode(raw, tmp_path / "bare", vae=shrink, size=16, shuffle=False, workers=1)
    stages = batching, decode(**decoding), cfg_dropout(0.3)
    live = Loader(wdsgen.Mixture([folder, tmp_path / "bare"]), *stages, encode_text(spell, trim_text=True))
    assert_same(live, Loader(wdsgen.Mixture([folder, folder]), *stages))


def test_changed_captions_are_embedded_in_place_of_the_cached_text(sdxl):
    stages = wdsgen.rewrite_captions(replace={"cat": "emu"}), wdsgen.shuffle_tags(), encode_text(spell)
    [batch] = loaded(sdxl[1], *stages, size=7)
    assert batch["caption"][0] == "a emu" and "pooled" not in batch
    assert torch.equal(batch["text"], spell(batch["caption"])[0])


def test_what_cannot_work_is_refused_with_the_cure(raw, sdxl):
    stage = encode_text(spell)
    for later in (cfg_dropout(0.1), wdsgen.shuffle_tags(), wdsgen.rewrite_captions(lower=True)):
        with pytest.raises(WdsgenError, match="must come before encode_text"):
            loaded(raw, stage, later)
        with pytest.raises(WdsgenError, match="With encode_text, put"):
            list(plain(raw, stage, later))
    with pytest.raises(WdsgenError, match='List "caption" in keys'):
        loaded(raw, cfg_dropout(0.1, keys=["text"]), stage)
    with pytest.raises(WdsgenError, match="Leave out text=True"):
        Loader(raw, wdsgen.pack_batch(9, text=True), decode(), stage)
    with pytest.raises(WdsgenError, match="needs 'caption'"):
        loaded(raw, stage, decoding={"fields": ["image"]})
    with pytest.raises(WdsgenError, match=r"already\. Leave that out with decode"):
        list(plain(sdxl[1], stage))
    with pytest.raises(WdsgenError, match="takes a hub name"):
        encode_text(None)
    with pytest.raises(WdsgenError, match=r"Sample 'k\d': the model's text has .*model_dtype"):
        list(loaded(raw, encode_text(lambda texts: 1 / (spell(texts)[0] - ord("a")))))
    with pytest.raises(WdsgenError, match="Put it after the DataLoader"):
        list(torch.utils.data.DataLoader(plain(raw, stage), batch_size=None, num_workers=1))
    after = wds.DataPipeline(torch.utils.data.DataLoader(plain(raw), batch_size=None, num_workers=1), stage)
    assert next(iter(after))["text"].shape == (7, 8, 2)


def test_the_model_runs_in_this_process_on_one_batch_at_a_time_beside_worker_processes(raw):
    lock, threads = threading.Lock(), set()

    def note_process(batch, rng):
        return batch | {"process": os.getpid()}

    def model(captions):  # the lock would also stop it from being pickled
        assert lock.acquire(blocking=False)
        threads.add(threading.current_thread())
        time.sleep(0.005)
        lock.release()
        return spell(captions)

    with loaded(
        raw, wdsgen.map_batch(note_process), encode_text(model), size=1, processes=True, threads=2
    ) as loader:
        for batch in loader:
            assert batch["process"] != os.getpid()
            assert torch.equal(batch["text"], spell(batch["caption"])[0])
    assert threads - {threading.current_thread()}


@pytest.mark.parametrize("in_loader", [True, False])
def test_the_next_batch_is_embedded_before_it_is_asked_for(raw, in_loader):
    second = threading.Event()

    def model(captions):
        if CAPTIONS[1] in captions:
            second.set()
        return spell(captions)

    stage = encode_text(model)
    batches = iter(loaded(raw, stage, size=1)) if in_loader else stage({"caption": [one]} for one in CAPTIONS)
    assert next(batches)["caption"] == CAPTIONS[:1]
    assert second.wait(30)


@pytest.mark.parametrize("threads", [0, 2])
def test_the_trainer_and_the_model_leave_each_other_alone(raw, pipeline, threads):
    expected = list(loaded(raw, encode_text(pipeline / "text_encoder")))
    state = torch.get_rng_state()
    with torch.autocast("cpu", torch.bfloat16):
        batches = list(loaded(raw, encode_text(pipeline / "text_encoder"), threads=threads))
    assert torch.equal(torch.get_rng_state(), state)
    assert_same(batches, expected, tolerance=0)
    text = batches[0]["text"]
    assert not text.requires_grad and not text.is_inference()
    weight = torch.ones((), requires_grad=True)
    (text * weight).sum().backward()
    assert weight.grad == text.sum()


RECIPES = {
    "latent_text_to_image": lambda url, **model: recipes.latent_text_to_image(url, 4, dropout=0.4, **model),
    "lora": lambda url, **model: recipes.lora(url, 4, dropout=0.4, **model),
    "video_clips": lambda url, **model: recipes.video_clips(url, 4, dropout=0.4, **model),
    "packed_latents": lambda url, **model: recipes.packed_latents(url, 3, dropout=0.4, **model),
    "rl_prompts": lambda url, **model: recipes.rl_prompts(url, 4, 2, **model).train,
}


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_embeds_the_captions_of_a_set_without_text(raw, tmp_path, name):
    folder = cached(raw, tmp_path, vae=shrink, size=16, text_encoder=spell)
    wdsgen.encode(raw, tmp_path / "bare", vae=shrink, size=16, shuffle=False, workers=1)
    assert_same(RECIPES[name](tmp_path / "bare", model=spell), RECIPES[name](folder))


def test_the_recipes_for_pairs_embed_their_captions(tmp_path):
    with wdsgen.Writer(tmp_path / "pairs") as writer:
        for i in range(4):
            picture = Image.new("RGB", (16, 16))
            writer.write(
                {"png": picture, "source@aligned.png": picture, "txt": f"cat {i}", "group.id": i // 2}
            )
    for loader in (
        recipes.preference_pairs(tmp_path / "pairs", 2, size=16, model=spell),
        recipes.edit_pairs(tmp_path / "pairs", 4, aspect=[(16, 16)], image_dropout=0.5, model=spell),
    ):
        [batch] = loader
        assert torch.equal(batch["text"], spell(batch["caption"])[0])


def test_a_recipe_reads_the_cache_only_if_it_is_this_models_text_of_these_captions(raw, tmp_path):
    def doubled(captions):
        return 2 * spell(captions)[0]

    def runs_model(loader):
        return any(isinstance(stage, encode_text) for stage in loader.pipeline)

    folder = cached(raw, tmp_path, vae=shrink, size=16, text_encoder=spell)
    assert not runs_model(recipes.lora(folder, 7, model=spell))
    assert runs_model(recipes.lora(folder, 7, model=encode_text(spell, trim_text=True)))
    [batch] = recipes.lora(folder, 7, model=doubled)
    assert torch.equal(batch["text"], doubled(batch["caption"]))
    [batch] = recipes.lora(folder, 7, model=spell, replace={"cat": "emu"})
    assert "a emu" in batch["caption"] and torch.equal(batch["text"], spell(batch["caption"])[0])


def test_listed_captions_are_drawn_and_embedded(tmp_path):
    with wdsgen.Writer(tmp_path / "raw") as writer:
        writer.write({"png": Image.new("RGB", (16, 16)), "txt": "ox", "json": {"captions": ["ox", "emu"]}})
    for folder in (tmp_path / "raw", cached(tmp_path / "raw", tmp_path, text_encoder=spell)):
        loader = recipes.lora(folder, 1, aspect=[(16, 16)], model=encode_text(spell)).repeat(12)
        batches = list(loader)
        assert {batch["caption"][0] for batch in batches} == {"ox", "emu"}
        assert all(torch.equal(batch["text"], spell(batch["caption"])[0]) for batch in batches)


@gpu
def test_on_a_gpu_it_gives_the_values_of_the_cpu_under_the_trainers_autocast(raw, flux):
    expected = list(loaded(raw, cfg_dropout(0.4), encode_text(flux, device="cpu")))
    stage, state = encode_text(flux, device="cuda", model_dtype="float32"), torch.cuda.get_rng_state()
    with torch.autocast("cuda", torch.float16):
        batches = list(loaded(raw, cfg_dropout(0.4), stage, device="cuda", threads=0))
    assert torch.equal(torch.cuda.get_rng_state(), state)
    for batch, wanted in zip(batches, expected, strict=True):
        assert batch["text"].is_cuda
        torch.testing.assert_close(batch["text"].cpu(), wanted["text"], atol=1e-3, rtol=1e-3)


@gpu
def test_on_a_gpu_the_model_has_one_stream_of_its_own(raw):
    streams = set()

    def model(captions):
        streams.add(torch.cuda.current_stream().cuda_stream)
        return spell(captions)[0].cuda()

    for batch in loaded(raw, encode_text(model, device="cuda"), size=1):
        assert torch.equal(batch["text"], spell(batch["caption"])[0])
    assert len(streams) == 1 and torch.cuda.current_stream().cuda_stream not in streams
