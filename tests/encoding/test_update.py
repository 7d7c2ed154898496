"""`encode --update` runs a model only on input that is new to it."""

import os

import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import by_origin
from tests.encoding.variant_sets import (
    COUNT,
    Logged,
    captions_of,
    embed,
    encode,
    teacher,
    vae,
    write_folder,
    write_rows,
)
from wdsgen.cli.main import main
from wdsgen.encoding.models.pretrained import Pretrained


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "photos")


def members(url):
    """Every sample's stored bytes, in all variants."""
    samples = wdsgen.read_shards()([wdsgen.Dataset(url)])
    return {sample["__key__"]: {k: v for k, v in sample.items() if k[:2] != "__"} for sample in samples}


@pytest.fixture
def update(folder, tmp_path):
    """Updates the set, checks that it equals a fresh one, and returns what each model was given."""

    def logged(models):
        return {role: Logged(model) for role, model in ({"vae": vae, "teacher": teacher} | models).items()}

    def update(text_encoder=embed, **options):
        models = logged({"text_encoder": text_encoder})
        report = encode(folder, tmp_path / "set", update=True, **models, **options)
        if not options.get("dry_run"):
            encode(
                folder,
                tmp_path / "fresh",
                overwrite=True,
                **logged({"text_encoder": text_encoder}),
                **options,
            )
            assert members(tmp_path / "set") == members(tmp_path / "fresh")
            updated, fresh = (wdsgen.Dataset(tmp_path / name) for name in ("set", "fresh"))
            assert (updated.fields, updated.variants) == (fresh.fields, fresh.variants)
            torch.testing.assert_close(updated.null, fresh.null)
            assert not wdsgen.verify(tmp_path / "set").problems
        return report, models["text_encoder"].inputs, len(models["vae"].inputs), len(models["teacher"].inputs)

    encode(folder, tmp_path / "set", **logged({"text_encoder": embed}))
    return update


@pytest.mark.parametrize(
    ("number", "captions", "new"),
    [
        (0, ["new"], ["new"]),
        (3, [*captions_of(3)[:2], "new", captions_of(3)[3]], ["new"]),
        (3, ["new", *captions_of(3)], ["new"]),  # more than any sample had
        (7, captions_of(7)[:0:-1], []),
    ],
)
def test_a_new_caption_costs_one_text_encoding_and_no_vae_call(update, folder, number, captions, new):
    write_rows(folder, lambda i: captions if i == number else captions_of(i))
    report, *calls = update()
    assert calls == [new, 0, 0]
    assert report.changes == {"added": 0, "replaced": 1, "removed": 0, "unchanged": COUNT - 1}


def test_a_new_picture_costs_its_variants_and_no_text_encoding(update, folder):
    Image.new("RGB", (64, 90), "red").save(folder / "04.png")
    assert update()[1:] == ([], 4, 4)  # two resolutions, each from both sides


def test_a_new_mask_costs_nothing(update, folder):
    Image.new("L", (64, 90), 128).save(folder / "04-masklabel.png")
    report, *calls = update()
    assert calls == [[], 0, 0] and report.changes["replaced"] == 1


def test_another_text_encoder_keeps_the_latents_and_leaves_none_of_the_old_fields(update, tmp_path):
    _, texts, *calls = update(lambda captions: -embed(captions)["text"])
    assert calls == [0, 0]
    assert set(texts) == {"", *(text for i in range(COUNT) for text in captions_of(i))}
    dataset = wdsgen.Dataset(tmp_path / "set")
    assert not {"pooled", "ids"} & {*dataset.fields, *dataset.null}


def test_other_variants_cost_only_the_models_that_make_them(update, folder):
    _, texts, for_vae, _ = update(flip=False, resolutions=[32])
    assert texts == [] and COUNT <= for_vae <= COUNT + 1  # the first sample is also tried beforehand
    write_rows(folder, lambda i: ["k, a, b"] if i == 0 else captions_of(i))
    _, texts, *calls = update(flip=False, resolutions=[32], caption_variants=2)
    assert (set(texts), calls) == ({"k, a, b", "k, b, a"}, [0, 0])


def test_a_dry_run_counts_the_work_and_does_none(update, folder, tmp_path):
    write_rows(folder, lambda i: ["new"] if i == 2 else captions_of(i))
    before = members(tmp_path / "set")
    report, *calls = update(dry_run=True)
    assert calls == [[], 0, 0] and report.changes["replaced"] == 1
    assert members(tmp_path / "set") == before and wdsgen.Dataset(tmp_path / "set").version == 1


def test_only_the_models_that_have_work_are_loaded(pictures, flux, tmp_path, monkeypatch, capsys):
    command = [
        "encode",
        str(pictures),
        str(tmp_path / "set"),
        f"--model={flux}",
        "--size=32",
        "--flip",
        "--update",
    ]
    assert main(command) == 0
    before, loaded, load = by_origin(tmp_path / "set"), [], Pretrained.load
    monkeypatch.setattr(
        Pretrained, "load", lambda *args, **kw: loaded.append(str(args[0])) or load(*args, **kw)
    )

    for path in pictures.iterdir():
        os.utime(path, (1e9, 1e9))
    capsys.readouterr()
    assert main(command) == 0
    assert "0 to replace, 0 to remove, 12 unchanged" in capsys.readouterr().err and not loaded

    (pictures / "03.txt").write_text("a dog")
    assert main(command) == 0
    assert "The text encoder runs on 1 sample." in capsys.readouterr().err
    assert loaded and not [name for name in loaded if name.endswith("vae")]
    after = by_origin(tmp_path / "set")
    assert [
        origin for origin in before if not torch.equal(before[origin]["text"], after[origin]["text"])
    ] == ["03.png"]
    assert all(torch.equal(before[origin]["latents"], after[origin]["latents"]) for origin in before)
