"""The contract of sd-scripts' --dataset_class. tools/trainers/sd_scripts.py runs the real scripts."""

import multiprocessing
import pickle
import sys
from argparse import Namespace
from collections import Counter
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest
import torch
from PIL import Image

import wdsgen
from tests.integrations.encoded_sets import PICTURES, encoded
from tests.pages import ROOT
from wdsgen.integrations import sd_scripts

STORED = {"cache_text_encoder_outputs": True}


class Tokenizer:
    t5xxl_max_length = 8

    def tokenize(self, captions):
        return [torch.tensor([[len(caption), part] for caption in captions]) for part in range(3)]


class Minimal:
    """Stands in for the script's MinimalDataset."""

    def __init__(self, *arguments):
        self.tokenize_strategy, self.datasets = Tokenizer(), [self]

    def set_current_strategies(self): ...

    def set_current_epoch(self, epoch): ...

    def process_caption(self, subset, caption):
        return f"{subset.caption_prefix} {caption}" if subset.caption_prefix else caption


@pytest.fixture(scope="module")
def sdxl(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("sdxl"), "sdxl", masks=True, flip=True)


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    return encoded(tmp_path_factory.mktemp("flux"), "flux", text_length=8)


@pytest.fixture
def start(monkeypatch):
    """Starts as a script does, and gives the dataset and the script's epoch, which counts from 1."""

    def script(url, family, **flags):
        strategy = type(f"{family}TokenizeStrategy", (), {})()
        base = SimpleNamespace(TokenizeStrategy=SimpleNamespace(get_strategy=lambda: strategy))
        monkeypatch.setitem(sys.modules, "library.strategy_base", base)
        library = SimpleNamespace(MinimalDataset=Minimal, collator_class=type("collator_class", (), {}))
        monkeypatch.setitem(sys.modules, "library.train_util", library)
        monkeypatch.setenv("WDSGEN_SET", url)
        args = Namespace(**{"dataset_class": "ours", "train_batch_size": 4, "seed": 1} | flags)
        try:
            dataset = sd_scripts.SdScriptsDataset(None, None, None, False)
        finally:
            args.dataset_class = None  # a traceback may keep these flags alive
        collator = library.collator_class()
        collator.current_epoch = multiprocessing.Value("i", 1)
        dataset.set_current_strategies()
        return dataset, collator.current_epoch

    return script


def rows(dataset, url):
    """Each batch of an epoch, with each of its rows and the sample that is stored for it."""
    stored = wdsgen.Dataset(url)
    for batch in (dataset[i] for i in range(len(dataset))):
        for row, key in enumerate(batch["image_keys"]):
            yield batch, row, stored[key]


def counted(dataset):
    batches = [dataset[i] for i in range(len(dataset))]
    pairs = (pair for one in batches for pair in zip(one["captions"], one["loss_weights"], strict=True))
    return Counter(caption for caption, weight in pairs if weight)


def test_sdxl_gets_raw_latents_both_encoders_states_sizes_and_masks(start, sdxl):
    dataset, _ = start(sdxl, "Sdxl", **STORED)
    for batch, row, sample in rows(dataset, sdxl):
        torch.testing.assert_close(batch["latents"][row], sample["latents"], atol=1e-4, rtol=0)
        first, second, pooled = (one[row] for one in batch["text_encoder_outputs_list"])
        assert torch.equal(first, sample["text"][:, :16]) and torch.equal(second, sample["text"][:, 16:])
        assert torch.equal(pooled, sample["pooled"])
        size = [8 * side for side in sample["latents"].shape[1:]]
        assert batch["target_sizes_hw"][row].tolist() == size
        assert batch["original_sizes_hw"][row].tolist() == [2 * side for side in size]
        mask = batch["alpha_masks"][row]
        assert mask.shape == sample["latents"].shape[1:] and 0 < mask.mean() < 0.9


def test_flux_gets_normalised_latents_and_its_four_text_outputs(start, flux):
    dataset, _ = start(flux, "Flux", **STORED)
    for batch, row, sample in rows(dataset, flux):
        expected = (sample["latents"] - 0.1159) * 0.3611
        torch.testing.assert_close(batch["latents"][row], expected, atol=1e-4, rtol=0)
        pooled, text, ids, mask = (one[row] for one in batch["text_encoder_outputs_list"])
        assert torch.equal(pooled, sample["pooled"]) and torch.equal(text, sample["text"])
        assert torch.equal(ids, torch.zeros(8, 3)) and mask.tolist() == [5, 2]


def test_without_the_cache_flag_the_script_processes_and_embeds_the_captions(start, sdxl):
    batch = start(sdxl, "Sdxl", caption_prefix="sks")[0][0]
    assert batch["text_encoder_outputs_list"] is None
    assert all(caption.startswith("sks cat") for caption in batch["captions"])
    assert set(batch["input_ids_list"][0][:, 0].tolist()) == {len("sks cat 1")}


def test_dropout_gives_the_null_for_stored_text(start, sdxl):
    batch = start(sdxl, "Sdxl", caption_dropout_rate=1.0, **STORED)[0][0]
    assert not any(one.any() for one in batch["text_encoder_outputs_list"])


def test_latents_are_mirrored_only_with_flip_aug(start, sdxl):
    dataset, _ = start(sdxl, "Sdxl", flip_aug=True)
    same = {
        torch.allclose(one["latents"][row], sample["latents"], atol=1e-4)
        for one, row, sample in rows(dataset, sdxl)
    }
    assert same == {True, False}


@pytest.mark.parametrize("repeats", [1, 3])
def test_an_epoch_has_each_repeat_once(start, flux, repeats):
    dataset, _ = start(flux, "Flux", dataset_repeats=repeats)
    assert counted(dataset) == {f"cat {i}": 2 * repeats for i in range(PICTURES)}
    assert (dataset.num_train_images, dataset.datasets[0].batch_size) == (2 * repeats * PICTURES, 4)


def test_processes_take_the_first_ones_seed_and_fill_their_last_step_with_no_weight(start, flux, monkeypatch):
    first = start(flux, "Flux", seed=7)[0]
    expected = [first[i]["image_keys"] for i in range(5)]
    monkeypatch.setattr(sd_scripts, "_is_distributed", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda: 4)
    monkeypatch.setattr(torch.distributed, "broadcast_object_list", lambda values: values.__setitem__(0, 7))
    dataset, _ = start(flux, "Flux", seed=8)
    assert len(dataset) == 8 and [dataset[i]["image_keys"] for i in range(5)] == expected
    assert counted(dataset) == {f"cat {i}": 2 for i in range(PICTURES)}


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_in_the_scripts_epoch_from_their_first_item(start, flux, persistent):
    (dataset, epoch), (alone, its_epoch) = start(flux, "Flux"), start(flux, "Flux")
    workers = {"num_workers": 2, "persistent_workers": persistent, "multiprocessing_context": "fork"}
    dataloader = torch.utils.data.DataLoader(dataset, batch_size=None, shuffle=True, **workers)
    epochs = []
    for number in (3, 4):
        epoch.value = its_epoch.value = number
        epochs.append(sorted(batch["image_keys"] for batch in dataloader))
        assert epochs[-1] == sorted(alone[i]["image_keys"] for i in range(len(alone)))
    assert epochs[0] != epochs[1]


def test_a_pickled_copy_gives_the_same_batch_as_spawned_workers_need(start, flux, monkeypatch):
    monkeypatch.setenv("WDSGEN_WHERE", "caption != 'cat 3'")
    monkeypatch.setattr(multiprocessing, "Value", lambda kind, value: SimpleNamespace(value=value))
    monkeypatch.setitem(sys.modules, __name__, SimpleNamespace(Minimal=Minimal, Tokenizer=Tokenizer))
    dataset, _ = start(flux, "Flux", **STORED)
    copied, batch = pickle.loads(pickle.dumps(dataset))[1], dataset[1]
    for key in ("latents", "text_encoder_outputs_list"):
        torch.testing.assert_close(copied[key], batch[key])


def test_regularisation_images_get_the_prior_loss_weight(start, tmp_path):
    (tmp_path / "pictures" / "reg" / "1_dog").mkdir(parents=True)
    Image.new("RGB", (64, 32)).save(tmp_path / "pictures" / "reg" / "1_dog" / "dog.png")
    dataset, _ = start(encoded(tmp_path, "flux", text_length=8), "Flux", prior_loss_weight=0.25)
    batches = [dataset[i] for i in range(len(dataset))]
    pairs = (pair for one in batches for pair in zip(one["captions"], one["loss_weights"], strict=True))
    assert {(caption[:3], weight.item()) for caption, weight in pairs} == {("cat", 1), ("dog", 0.25)}


def test_where_selects_samples(start, flux, monkeypatch):
    monkeypatch.setenv("WDSGEN_WHERE", "caption == 'cat 3'")
    assert counted(start(flux, "Flux")[0]) == {"cat 3": 2}


@pytest.mark.parametrize(
    ("name", "family", "flags", "cure"),
    [
        ("sdxl", "Sd", {}, "latents of SDXL.*--model sd`"),
        ("flux", "Sdxl", {}, "--model sdxl"),
        ("flux", "Sd3", {}, "export --to folder"),
        ("flux", "Flux", {"flip_aug": True}, "with --flip"),
        ("flux", "Flux", {"masked_loss": True}, "no loss masks"),
        ("flux", "Flux", {"random_crop": True, "train_data_dir": "x"}, "--train_data_dir.*--random_crop"),
        ("flux", "Flux", {"max_bucket_reso": 2048}, "--aspect-buckets"),
        ("flux", "Flux", {"resolution": (512, 512)}, "--resolutions 512"),
        ("flux", "Flux", {"apply_t5_attn_mask": True, **STORED}, "leave out --cache_text_encoder_outputs"),
        ("sdxl", "Sdxl", {"shuffle_caption": True, **STORED}, "--shuffle_caption cannot"),
        ("sdxl", "Sdxl", {"max_token_length": 225, **STORED}, "--max_token_length cannot"),
    ],
)
def test_what_would_be_wrong_or_ignored_is_refused(start, request, name, family, flags, cure):
    with pytest.raises(wdsgen.WdsgenError, match=cure):
        start(request.getfixturevalue(name), family, **flags)


def test_another_t5_length_is_refused(start, flux, monkeypatch):
    monkeypatch.setattr(Tokenizer, "t5xxl_max_length", 512)
    with pytest.raises(wdsgen.WdsgenError, match="--t5xxl_max_token_length 8"):
        start(flux, "Flux", **STORED)


def test_sizes_that_the_script_cannot_take_are_refused(start, flux):
    dataset, _ = start(flux, "Flux")
    dataset.verify_bucket_reso_steps(32)
    with pytest.raises(wdsgen.WdsgenError, match=r"32x64 pixels.*multiples of 64"):
        dataset.verify_bucket_reso_steps(64)


def test_a_missing_path_names_the_variable(start):
    with pytest.raises(wdsgen.WdsgenError, match="Set WDSGEN_SET"):
        start("", "Flux")


def test_the_manuals_command_names_this_class_and_flags_that_it_takes(start, sdxl):
    words = (
        (ROOT / "docs/lora.md")
        .read_text(encoding="utf-8")
        .partition("## sd-scripts")[2]
        .split("```")[1]
        .split()
    )
    assert resolve_name(words[words.index("--dataset_class") + 1]) is sd_scripts.SdScriptsDataset
    flags = {word[2:]: 4 for word in words if word.startswith("--")}
    assert start(sdxl, "Sdxl", **flags)[0][0]["text_encoder_outputs_list"]
