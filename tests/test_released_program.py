"""A program written against the first release, 0.1, which every later one must run unchanged.

It passes under that release too, so it uses nothing newer. Add to the tables only what that release had.
"""

import inspect
import io
import json
import os
import pickle
from dataclasses import asdict
from operator import attrgetter

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset as wds
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import wdsgen
from wdsgen import Dataset, Loader, Mixture, Writer, bucket_batch, decode, recipes
from wdsgen.cli.app import command
from wdsgen.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

SIGNATURES = {
    "Dataset": "url, split='train', *, where=None, storage_options=None, cache_dir=None, cache_size='100GB'",
    "Dataset.origin": "self, number",
    "Loader": (
        "source, *stages, split='train', seed=0, shuffle=True, rank=None, world_size=None, threads=None, "
        "processes=None, pin_memory=False, memory='1GB', storage_options=None, cache_dir=None, "
        "cache_size='100GB'"
    ),
    "Loader.set_epoch": "self, epoch",
    "Loader.seek": "self, epoch, step=0",
    "Loader.state_dict": "self",
    "Loader.load_state_dict": "self, state",
    "Loader.summary": "self",
    "Loader.compose": "self, *stages",
    "Loader.repeat": "self, nepochs=-1, nbatches=-1",
    "Loader.with_epoch": "self, *arguments, **keywords",
    "Loader.with_length": "self, *arguments, **keywords",
    "Loader.iterator": "self",
    "Loader.iterator1": "self",
    "Loader.close": "self",
    "Mixture": "datasets, *, weights=None, repeats=None, samples=None",
    "Writer": (
        "dest, *, split='train', shard_size='256MB', null=None, dtype=None, classes=None, "
        "latent_scale=None, latent_shift=None, max_pixels=178000000, max_array_size=2000000000, "
        "overwrite=False, storage_options=None"
    ),
    "Writer.write": "self, sample",
    "Writer.close": "self",
    "apply_cfg_dropout": "values, p, *, null, mask=None, null_mask=None, generator=None",
    "aspect_buckets": (
        "sizes=None, *, area=393216, step=64, min_side=256, max_side=2048, base=None, max_error=0.5, "
        "outliers='keep'"
    ),
    "bucket_batch": "batch_size, *, aspect=None, tail='pad', seed=0",
    "cfg_dropout": "p, *, null=None, seed=0",
    "convert": "src, dest, *, kind=None, storage_options=None, progress=None, **options",
    "decode": (
        "*, size=None, dtype=None, fields=None, text_length=None, crop='center', flip=False, exact=False,"
        " seed=0"
    ),
    "denormalize": "y, stats",
    "encode": (
        "src, dest, *, vae=None, text_encoder=None, teacher=None, size=None, aspect_buckets=None, "
        "kind=None, storage_options=None, progress=None, **options"
    ),
    "group_by_prompt": "prompts_per_batch, *, tail='pad'",
    "index": (
        "url, *, index_url=None, split='train', on_error='stop', overwrite=False, workers=None, "
        "max_pixels=178000000, max_array_size='2GB', storage_options=None, progress=None"
    ),
    "k_repeat": "batch_size, k, *, placement=None, tail='drop'",
    "normalize_scores": "target, *, stats=None",
    "pick_caption": "*, seed=0",
    "read_shards": "*, storage_options=None, cache_dir=None, cache_size='100GB', max_array_size=2000000000",
    "recipes.ScoreLoaders": "train, val, test, stats",
    "recipes.PromptLoaders": "train, eval",
    "recipes.latent_text_to_image": "data, batch_size, *, dropout=0.1, null=None, **options",
    "recipes.noise_scores": "url, target, *, prompts_per_batch=12, batch_size=None, where=None, **options",
    "recipes.rl_prompts": "url, batch_size, k, *, placement='scatter', eval_batch_size=None, **options",
    "recipes.captioned_images": (
        "data, batch_size, tokenizer, *, size=256, block_size=16, max_tokens=256, eos_id=None, "
        "any_caption=False, dropout=0.0, **options"
    ),
    "recipes.labelled_images": (
        "data, batch_size, *, size=256, crop='center', flip=False, dropout=0.0, **options"
    ),
    "recipes.images_with_latents": (
        "data, batch_size, *, size=None, scale=None, shift=None, dropout=0.0, **options"
    ),
    "recipes.lora": "data, batch_size, *, replace=None, lower=False, aspect=None, dropout=0.0, **options",
    "rewrite_captions": "*, lower=False, replace=None",
    "sample_latents": "*, scale=None, shift=None, seed=0",
    "tokenize": "tokenizer, *, block_size=16, max_tokens=256, append_eos=True, eos_id=None, fill_id=None",
    "verify": "url, *, storage_options=None, progress=print",
}
SOURCE_FLAGS = """--model-type --embedding-key --mask-key --text-length --max-prompts --split-seed
    --split-ratios --latents --moments --no-moments --latent-scale --latent-shift --image-column
    --caption-columns --labels --no-labels --label-column --label-map --max-files --max-text-tokens
    --extensions --prompt-key"""
CONVERT_FLAGS = f"""--from --shard-size --workers --ray --seed --shuffle --no-shuffle --split --dtype --null
    --on-error --overwrite --image-format --max-side --encoding --max-pixels --max-line-size --max-array-size
    {SOURCE_FLAGS}"""
COMMANDS = {
    "convert": f"src dest {CONVERT_FLAGS}",
    "encode": f"""src dest --vae --text-encoder --tokenizer --teacher --size --aspect-buckets --batch-size
        --model-dtype --trim-text --mask-padding --no-mask-padding --lower --replace --keep-images
        --no-keep-images {CONVERT_FLAGS}""",
    "index": "url --index-url --split --overwrite --workers --on-error --max-pixels --max-array-size",
    "inspect": "url --split --batch-size --world-size --aspect-buckets --tail",
    "verify": "url",
    "preview": """url --output -o --split --batch-size --batches --step --size --aspect-buckets --tail
        --dropout --seed""",
}
"""Each also has --storage-option and --json."""
SWITCHES = """--json --shuffle --no-shuffle --overwrite --moments --no-moments --labels --no-labels
    --trim-text --mask-padding --no-mask-padding --lower --keep-images --no-keep-images"""
"""The flags that take no value."""
REPORT = {"kind", "dest", "samples", "shards", "size", "skipped", "counts", "reused", "seconds"}
IN_EVERY_BATCH = {"__key__", "valid", "group", "__epoch__", "__step__"}
WORDS = ["<unk>", "<|endoftext|>", "a", "cat", "dog"]


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_that_was_valid_still_is_and_means_the_same(name):
    released = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters.values()
    current = inspect.signature(attrgetter(name)(wdsgen)).parameters

    def described(parameter):
        return parameter.name, parameter.kind, callable(parameter.default) or parameter.default

    def positional(parameters):
        return [described(one) for one in parameters if one.kind < one.KEYWORD_ONLY]

    assert positional(current.values())[: len(positional(released))] == positional(released)
    for one in released:
        assert described(current[one.name]) == described(one)
        assert (current[one.name].default is one.empty) == (one.default is one.empty)
    for new in (current[key] for key in current.keys() - {one.name for one in released}):
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD)


def test_the_public_names_are_exported():
    names = {name.partition(".")[0] for name in SIGNATURES} | {"WdsgenError", "WdsgenWarning"}
    assert names <= set(wdsgen.__all__) and isinstance(wdsgen.__version__, str)
    assert issubclass(wdsgen.WdsgenError, Exception) and issubclass(wdsgen.WdsgenWarning, UserWarning)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_parsed_as_it_was(name):
    words = [*COMMANDS[name].split(), "--storage-option", "--json"]
    places, one = [word for word in words if word[0] != "-"], command().commands[name]
    for flag in (word for word in words if word[0] == "-"):
        given = [flag] if flag in SWITCHES.split() else [flag, "pad" if flag == "--tail" else "1"]
        assert [one.make_context(name, [*given, *places]).params[place] for place in places] in (
            places,
            [("src",), "dest"],
            [["src"], "dest"],
            [("url",)],
            [["url"]],
        )


def picture(number, size=(16, 8)):
    Image.new("RGB", size, (number, 0, 0)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The sets "all" and "pictures", whose samples spell their number, and a tokenizer."""
    home = tmp_path_factory.mktemp("released")
    about = {"null": torch.full((1, 4), 9.0), "classes": ["a", "b"], "latent_scale": 2, "latent_shift": 1}
    limits = {"max_pixels": 1000, "max_array_size": "1MB", "shard_size": "20KB", "storage_options": None}
    for split, numbers in (("train", range(8)), ("val", range(8, 10)), ("test", range(10, 12))):
        writer = Writer(home / "all", split=split, dtype="float32", overwrite=False, **about, **limits)
        for i in numbers:
            tensors = {
                "latents.npy": torch.full((2, 2, 4), i, dtype=torch.float64),
                "latents_std.npy": torch.zeros(2, 2, 4),
                "text.npy": torch.full((2, 4), float(i)),
                "mask.npy": torch.tensor([True, False]),
                "pooled.npy": torch.full((4,), float(i)),
                "teacher.npy": torch.full((8, 3), float(i)),
                "depth.npy": np.full(3, i),
            }
            others = {"png": picture(i), "loss_mask.png": None, "caption.txt": "A cat", "cls": i % 2}
            meta = {"scores": {"hpsv2": i}, "captions": ["a dog"]}
            opaque = {"mp4": b"clip", "source.jpg": b"bytes", "note.txt": "n"}
            writer.write({"__key__": f"k{i}", "__group__": i // 2, "json": meta} | tensors | others | opaque)
        writer.close()
        assert sum(writer.counts.values()) == len(numbers)
    with Writer(home / "pictures") as writer:
        for i in range(8):
            writer.write({"png": picture(i), "caption.txt": "A cat", "cls": i % 2})
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(["<|endoftext|>"])
    tokenizer.save(str(home / "tokenizer.json"))
    return home


def first(source, *stages, **options):
    return next(iter(Loader(source, *stages, shuffle=False, **options)))


def test_a_dataset(home, tmp_path):
    options = {"storage_options": None, "cache_dir": tmp_path, "cache_size": "1MB"}
    dataset = Dataset(home / "all", "train", where=lambda s: s.hpsv2 >= 2, **options)
    assert (len(dataset), dataset.split, dataset.splits) == (6, "train", ["train", "val", "test"])
    assert (dataset.classes, dataset.latent_scale, dataset.latent_shift) == (["a", "b"], 2, 1)
    assert (dataset.origin(0), dataset[-1]["__key__"], dataset[0]["cls"]) == ("sample 2", "k7", 0)
    field = dataset.fields["latents"]
    assert (field.name, field.dtype, field.shape) == ("latents.npy", "float32", (2, 2, 4))
    assert {key: value.tolist() for key, value in dataset.null.items()} == {
        "text": [[9] * 4],
        "mask": [True],
        "cls": 2,
    }
    expected = {"count": 8, "mean": 3.5, "std": np.arange(8).std(), "min": 0, "max": 7}
    assert dataset.stats == {"hpsv2": pytest.approx(expected)}
    assert dataset.urls[0] == str(home / "all/train/000000.tar")

    columns = {"key": "k1", "origin": "sample 1", "position": 1, "shard": 0, "width": 16, "height": 8}
    columns |= {"latent_width": 4, "latent_height": 2, "text_length": 2, "cls": 1, "group": 0, "hpsv2": 1}
    both = Dataset(home / "all", where=lambda s: np.all([getattr(s, c) == v for c, v in columns.items()], 0))
    assert [sample["__key__"] for sample in both] == ["k1"]
    with pytest.raises(wdsgen.WdsgenError):
        Dataset(tmp_path / "nothing")


def test_the_keys_of_a_batch(home):
    batch = first(home / "all", bucket_batch(2), decode())
    tensors = {key: (value.dtype, *value.shape) for key, value in batch.items() if torch.is_tensor(value)}
    assert tensors == {
        **dict.fromkeys(["latents", "latents_std", "loss_mask"], (torch.float32, 2, 2, 2, 4)),
        **dict.fromkeys(["cls", "group"], (torch.int64, 2)),
        "text": (torch.float32, 2, 2, 4),
        "mask": (torch.bool, 2, 2),
        "pooled": (torch.float32, 2, 4),
        "teacher": (torch.float32, 2, 8, 3),
        "depth": (torch.int64, 2, 3),
        "image": (torch.uint8, 2, 3, 8, 16),
        "valid": (torch.bool, 2),
    }
    assert {key: value for key, value in batch.items() if key not in tensors} == {
        "__key__": ["k0", "k1"],
        "__epoch__": 0,
        "__step__": 0,
        "caption": ["A cat"] * 2,
        "note": ["n"] * 2,
        "mp4": [b"clip"] * 2,
        "source.jpg": [b"bytes"] * 2,
        "meta": [{"scores": {"hpsv2": i}, "captions": ["a dog"]} for i in range(2)],
    }
    for key in ("latents", "text", "pooled", "teacher", "depth", "image"):
        assert batch[key].flatten(1)[:, 0].tolist() == [0, 1]


def test_the_stages(home):
    tokens = {"block_size": 4, "max_tokens": 8, "append_eos": True, "eos_id": 1, "fill_id": 0}
    batch = first(
        home / "all",
        bucket_batch({(4, 2): 2}, aspect=None, tail="drop", seed=1),
        decode(
            dtype=torch.float16, fields=["latents", "latents_std", "caption", "meta", "text"], text_length=3
        ),
        wdsgen.sample_latents(scale=3, shift=2, seed=1),
        wdsgen.pick_caption(seed=1),
        wdsgen.rewrite_captions(lower=True, replace={"dog": "cat"}),
        wdsgen.cfg_dropout(0, null="zeros", seed=1),
        wdsgen.tokenize(home / "tokenizer.json", **tokens),
        wdsgen.normalize_scores("hpsv2", stats={"hpsv2": {"mean": 1, "std": 2}}),
    )
    made = {"dropped", "text_ids", "text_valid", "y", "raw_y"}
    assert batch.keys() == IN_EVERY_BATCH | made | {"latents", "caption", "meta", "text", "mask"}
    assert (batch["latents"].dtype, batch["latents"][:, 0, 0, 0].tolist()) == (torch.float16, [-6, -3])
    assert (batch["caption"][0], batch["text_ids"][0].tolist()) == ("a cat", [2, 3, 1, 0])
    assert (batch["mask"][0].tolist(), batch["y"].tolist()) == ([True, False, False], [-0.5, 0])
    assert wdsgen.denormalize(batch["y"], {"mean": 1, "std": 2}).tolist() == batch["raw_y"].tolist() == [0, 1]

    batch = first(
        home / "all",
        wdsgen.group_by_prompt(2, tail="short"),
        decode(fields=["text", "cls"]),
        wdsgen.cfg_dropout(1),
    )
    assert (batch["group"].tolist(), batch["cls"].tolist()) == ([0, 0, 1, 1], [2] * 4)
    assert batch["dropped"].all() and (batch["text"][:, 0] == 9).all()
    batch = first(home / "pictures", wdsgen.k_repeat(4, 2, placement="together", tail="pad"), decode())
    assert batch["group"].tolist() == [0, 0, 1, 1]

    sides = {"area": 256, "step": 8, "min_side": 8, "max_side": 32, "base": 16}
    assert (32, 8) in wdsgen.aspect_buckets(None, **sides) and len(wdsgen.aspect_buckets()) == 31
    aspect = wdsgen.aspect_buckets([(8, 4), (4, 8)], max_error=0.1, outliers="drop")
    assert first(home / "pictures", bucket_batch(2, aspect=aspect), decode())["image"].shape == (2, 3, 4, 8)
    cropping = decode(size=(6, 4), crop="random", flip=True, exact=True, seed=1)
    assert (
        first(home / "pictures", bucket_batch(lambda size: 3, aspect=[(6, 4)]), decode())["image"].shape[0]
        == 3
    )
    assert first(home / "pictures", bucket_batch(2), cropping)["image"].shape == (2, 3, 4, 6)

    masks = {"mask": torch.ones(2, 2, dtype=torch.bool), "null_mask": torch.tensor([True, False])}
    text, mask, dropped = wdsgen.apply_cfg_dropout(
        torch.ones(2, 2, 4), 1.0, null=torch.zeros(2, 4), generator=torch.Generator(), **masks
    )
    assert not text.any() and mask.tolist() == [[True, False]] * 2 and dropped.all()


def test_a_loader(home, tmp_path):
    options = {"split": "train", "seed": 3, "shuffle": "full", "rank": 1, "world_size": 2, "threads": 1}
    options |= {"processes": False, "pin_memory": False, "memory": "10MB", "storage_options": None}
    with Loader(
        home / "pictures", bucket_batch(1), decode(), cache_dir=tmp_path, cache_size="1MB", **options
    ) as loader:
        keys = [batch["__key__"] for batch in loader]
        assert (len(loader), len(keys), loader.epoch, loader.step, loader.batch_sampler) == (4, 4, 1, 0, None)
        loader.seek(0, 3)
        state = json.loads(json.dumps(loader.state_dict()))
        assert (state["epoch"], state["step"], state["seed"], state["plan_version"]) == (0, 3, 3, 1)
        loader.set_epoch(5)
        loader.sampler.set_epoch(6)
        assert next(loader.iterator())["__epoch__"] == next(loader.iterator1())["__epoch__"] == 6
        loader.load_state_dict(state)
        copy = pickle.loads(pickle.dumps(loader)).compose(wds.map(lambda batch: batch["__key__"]))
        assert list(copy) == keys[3:] and isinstance(loader, wds.DataPipeline)
        summary = loader.summary()
        assert (summary.steps, summary.world_size, summary.unit, summary.outliers) == (4, 2, "samples", 0)
        bucket = {"name": "all", "samples": 8, "batch_size": 1, "steps": 4, "padded": 0, "dropped": 0}
        assert asdict(summary.buckets[0]).items() >= bucket.items()
        assert len(loader.repeat(2, -1)) == 8
        for refused in (loader.with_epoch, loader.with_length):
            with pytest.raises(wdsgen.WdsgenError):
                refused(3)
        loader.close()

    sets = [home / "pictures", Dataset(home / "pictures")]
    for mixture, counts in [
        (Mixture(sets, weights=[3, 1], samples=8), [6, 2]),
        (Mixture(sets, repeats=[1, 2]), [8, 16]),
    ]:
        batches = list(Loader(mixture, bucket_batch(2), decode()))
        assert torch.cat([batch["dataset"] for batch in batches]).bincount().tolist() == counts
        assert mixture.datasets == sets


def test_a_plain_pipeline(home, tmp_path):
    reading = wdsgen.read_shards(
        storage_options=None, cache_dir=tmp_path, cache_size="1MB", max_array_size=9999
    )
    shards = wds.SimpleShardList(Dataset(home / "all").urls)
    batches = wds.DataPipeline(shards, reading, bucket_batch(3, tail="short"), decode())
    assert [batch["latents"][:, 0, 0, 0].tolist() for batch in batches] == [[0, 1, 2], [3, 4, 5], [6, 7]]


def test_the_recipes(home):
    everything, pictures, null = (
        home / "all",
        home / "pictures",
        {"text": torch.ones(1, 4), "pooled": torch.ones(4)},
    )
    tokens = {"block_size": 4, "max_tokens": 8, "eos_id": 1, "any_caption": False}
    words = {"replace": {"cat": "dog"}, "lower": True, "aspect": [(8, 4)]}
    for loader, keys in [
        (
            recipes.latent_text_to_image(everything, 2, dropout=0.5, null=null, seed=1),
            "latents text mask teacher dropped",
        ),
        (
            recipes.captioned_images(pictures, 2, home / "tokenizer.json", size=4, dropout=0.5, **tokens),
            "image caption text_ids text_valid",
        ),
        (recipes.labelled_images(pictures, 2, size=4, crop="random", flip=True, dropout=0.5), "image cls"),
        (
            recipes.images_with_latents(everything, 2, size=4, scale=1, shift=0, dropout=0.0),
            "image latents cls",
        ),
        (recipes.lora(pictures, 2, dropout=0.5, **words), "image caption"),
    ]:
        assert next(iter(loader)).keys() >= IN_EVERY_BATCH | set(keys.split())
    scores = recipes.noise_scores(everything, "hpsv2", prompts_per_batch=1, batch_size=None, where=None)
    assert [len(scores.train), len(scores.val), len(scores.test), scores.stats["mean"]] == [4, 1, 1, 3.5]
    assert next(iter(scores.val)).keys() >= {"latents", "text", "mask", "group", "y", "raw_y"}
    prompts = recipes.rl_prompts(everything, 4, 2, placement="together", eval_batch_size=1)
    assert (len(prompts.train), len(prompts.eval)) == (2, 2)
    assert next(iter(prompts.train)).keys() >= {"caption", "meta", "group"}
    assert isinstance(scores, recipes.ScoreLoaders) and isinstance(prompts, recipes.PromptLoaders)


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(8):
        (folder := tmp_path / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.png").write_bytes(picture(i, (32, 16)))
        (folder / f"{i}.txt").write_text("A cat")
    return "photos"


def test_convert_encode_index_and_verify(photos):
    calls = []
    common = {"storage_options": None, "progress": lambda done, total: calls.append(total), "workers": 1}
    report = wdsgen.convert([photos], "set", kind="folder", shuffle=False, labels=False, **common)
    assert asdict(report).keys() >= REPORT and calls
    assert (report.kind, report.samples, report.shards, report.reused) == ("folder", {"train": 8}, 1, 0)
    assert wdsgen.convert(photos, "set", shuffle=False, labels=False).reused == 1
    verdict = wdsgen.verify("set", storage_options=None, progress=common["progress"])
    assert (verdict.shards, verdict.samples, verdict.problems) == (1, 8, [])

    def embed(captions):
        assert set(captions) <= {"a dog", ""}
        return torch.ones(len(captions), 3, 4), torch.arange(3).expand(len(captions), 3) < 2

    models = {"vae": torch.nn.PixelUnshuffle(4), "text_encoder": embed, "teacher": torch.nn.AvgPool2d(4)}
    text = {"lower": True, "replace": ["cat=dog"], "trim_text": True}
    wdsgen.encode(
        "set",
        "a",
        size=8,
        batch_size=3,
        keep_images=True,
        dtype="float16",
        kind="wdsgen",
        **models,
        **text,
        **common,
    )
    batch = first("a", bucket_batch(2), decode())
    shapes = {"latents": (48, 2, 2), "text": (2, 4), "mask": (2,), "teacher": (4, 3), "image": (3, 8, 8)}
    assert {key: batch[key].shape[1:] for key in shapes} == shapes and batch["text"].dtype == torch.float16
    wdsgen.encode(photos, "b", vae=models["vae"], aspect_buckets=[(16, 8), (8, 16)], **common)
    assert Dataset("b")[0]["latents"].shape == (48, 2, 4)

    limits = {"max_pixels": 1000, "max_array_size": "1MB", "on_error": "skip", "overwrite": True}
    report = wdsgen.index("set/train", index_url="index", split="val", **limits, **common)
    assert (report.samples, len(Dataset(report.dest, "val"))) == ({"val": 8}, 8)


@pytest.fixture
def run(capsys):
    def run(line):
        status = main([*line.split(), "--json", "--storage-option", "auto_mkdir=true"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


def test_the_commands_and_the_keys_of_their_json(photos, home, run, capsys):
    limits = "--max-pixels 1000 --max-array-size 1MB --on-error skip --workers 1 --overwrite"
    report = run(
        f"convert photos set --from folder --shard-size 1MB --seed 1 --no-shuffle --split train=1 {limits} "
        "--image-format jpg --max-side 16 --encoding utf-8 --max-line-size 1MB --extensions png --labels"
    )
    assert report.keys() >= REPORT and report["samples"] == {"train": 8}
    assert Dataset("set").fields["image"].name == "jpg" and Dataset("set")[0]["image"].shape == (3, 8, 16)
    assert run(f"index set/train --index-url index --split val {limits}").keys() >= REPORT
    assert run("verify set").items() >= {"shards": 1, "samples": 8, "problems": []}.items()

    facts = run(f"inspect {home / 'all'} --split train --batch-size 2 --world-size 2 --tail drop")
    about = {"url": str(home / "all"), "classes": ["a", "b"], "latent_scale": 2, "latent_shift": 1}
    assert facts.items() >= about.items() and facts["null"] == {"text": [1, 4], "mask": [1], "cls": []}
    assert "wdsgen.Loader(" in facts["python"] and facts["provenance"]["command"] == "Writer"
    split, summary = facts["splits"]["train"], facts["summary"]
    assert (split["samples"], split["shards"]) == (8, len(urls := Dataset(home / "all").urls))
    assert split["size"] == sum(map(os.path.getsize, urls)) and split["scores"] == Dataset(home / "all").stats
    assert (
        split["fields"]["text"].items() >= {"name": "text.npy", "dtype": "float32", "shape": [2, 4]}.items()
    )
    assert split["buckets"][0].items() >= {"width": 4, "height": 2, "samples": 8}.items()
    assert summary.keys() >= {"steps", "world_size", "buckets", "unit", "outliers"} and summary["steps"] == 2
    assert summary["buckets"][0].keys() >= {"name", "samples", "batch_size", "steps", "padded", "dropped"}
    facts = run("inspect set --batch-size 2 --aspect-buckets 8x4,4x8")
    assert facts["provenance"].keys() >= {"command", "wdsgen", "source", "options", "skipped", "counts"}

    flags = "--split train --batch-size 2 --batches 2 --step 1 --size 8 --dropout 0.5 --seed 1"
    drawn = run(f"preview set -o a.png {flags}")
    assert [(one["step"], len(one["keys"])) for one in drawn["batches"]] == [(1, 2), (2, 2)]
    assert Image.open(drawn["output"]).format == "PNG"
    assert run("preview set --output b.jpg --aspect-buckets 8x4,4x8 --tail short")["output"].endswith("b.jpg")
    assert [main(["--version"]), main(["verify", "nothing"]), main(["verify"])] == [0, 1, 2]
    assert wdsgen.__version__ in capsys.readouterr().out


def test_the_encode_command(photos, run):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).save_pretrained("vae")
    flags = (
        "--size 8 --batch-size 2 --model-dtype float32 --lower --replace cat=dog --keep-images --workers 1"
    )
    assert run(f"encode photos set --vae vae {flags}").keys() >= REPORT
    sample = Dataset("set")[0]
    assert (sample["caption"], sample["latents"].shape, sample["image"].shape) == (
        "a dog",
        (4, 8, 8),
        (3, 8, 8),
    )


def test_the_flags_of_each_source(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    for name in ("noises/embeds", "noises/noise", "tables", "h5"):
        (tmp_path / name).mkdir(parents=True)

    def converted(source, flags):
        return Dataset(run(f"convert {source} sets/{source} --workers 1 --no-shuffle {flags}")["dest"])

    (tmp_path / "p.jsonl").write_text('{"words": "a cat"}\n')
    assert converted("p.jsonl", "--prompt-key words")[0]["caption"] == "a cat"

    shard = {"latents": torch.ones(2, 1, 2, 2), "text_embeddings": torch.ones(2, 3, 4)}
    torch.save(shard | {"text_mask": torch.ones(2, 3, dtype=torch.bool)}, "0.pt")
    torch.save(torch.ones(1, 4), "null.pt")
    latents = converted("0.pt", "--max-text-tokens 3 --null null.pt --dtype bfloat16")
    assert latents[0]["latents"].dtype == torch.bfloat16 and latents.null["text"].shape == (1, 4)

    for i in range(4):
        torch.save({"e": torch.ones(1, 3, 4), "m": torch.ones(1, 3)}, f"noises/embeds/p{i:04d}.pt")
        torch.save(torch.ones(1, 1, 2, 2), f"noises/noise/p{i:04d}_s00.pt")
    rows = [json.dumps({"prompt_id": i, "sample_idx": 0, "prompt": "a", "hpsv2": i}) for i in range(4)]
    (tmp_path / "noises/metadata.jsonl").write_text("\n".join(rows))
    flags = (
        "--embedding-key e --mask-key m --text-length 2 --max-prompts 3 --split-seed 1 --split-ratios 1,0,0"
    )
    scores = converted("noises", flags)
    assert (len(scores), scores[0]["text"].shape) == (3, (2, 4))

    for i in range(2):
        pq.write_table(
            pa.table({"pixels": [picture(i)], "words": ["a cat"], "sort": ["b"]}), f"tables/{i}.parquet"
        )
    (tmp_path / "names").write_text("a\nb\n")
    flags = (
        "--image-column pixels --caption-columns words --label-column sort --label-map names --max-files 1"
    )
    [sample] = converted("tables", flags)
    assert (sample["caption"], sample["cls"]) == ("a cat", 1)

    with h5py.File("h5/images.h5", "w") as images, h5py.File("h5/vae.h5", "w") as latents:
        labels = json.dumps({"labels": [["0.png", 1]]}).encode()
        images["0.png"] = np.frombuffer(picture(0), np.uint8)
        latents["0.npy"] = np.ones((2, 1, 2), np.float32)
        images["dataset.json"] = np.frombuffer(labels, np.uint8)
        latents["dataset.json"] = np.frombuffer(labels.replace(b".png", b".npy"), np.uint8)
    (tmp_path / "h5/images_h5.json").write_text('["0.png"]')
    (tmp_path / "h5/vae_h5.json").write_text('["0.npy"]')
    cached = converted("h5", "--latents vae --moments --latent-scale 0.5 --latent-shift 2")
    assert (cached.latent_scale, cached.latent_shift, cached[0]["latents_std"].shape) == (0.5, 2, (1, 1, 2))
