from itertools import islice

import numpy as np
import pytest
import torch
from PIL import Image, ImageColor

import wdsgen
from tests.example_sets import NAMES
from wdsgen.preview import batches, lettering
from wdsgen.preview.batches import rows_of
from wdsgen.preview.sheet import DROPPED, PADDING

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def area_of(colour, path="sheet.png"):
    with Image.open(path) as sheet:
        return int((np.asarray(sheet) == ImageColor.getrgb(colour)).all(-1).sum())


@pytest.mark.parametrize("name", NAMES)
def test_the_sheet_shows_the_batches_of_a_loader(run, sets, name):
    drawn = run(
        "preview", sets / name, *["--seed=3", "--step=1", "--batches=2", "--batch-size=4"], "--json"
    ).json
    loader = wdsgen.Loader(sets / name, wdsgen.bucket_batch(4), seed=3, threads=0)
    expected = [[sample["__key__"] for sample in batch] for batch in islice(loader, 1, 3)]
    assert drawn["batches"] == [{"step": 1, "keys": expected[0]}, {"step": 2, "keys": expected[1]}]
    with Image.open(drawn["output"]) as sheet:
        assert sheet.format == "PNG" and sheet.height > 200


def test_each_card_names_the_file_that_its_sample_came_from(run, sets, monkeypatch):
    cards = []

    def draw_sheet(title, about, bars, rows):
        cards.extend(card for row in rows for card in row.cards)
        return Image.new("RGB", (1, 1))

    monkeypatch.setattr(batches, "draw_sheet", draw_sheet)
    run("preview", sets / "photos", "--size", "16")
    assert len(cards) == 32
    assert all(card.origin == f"{card.caption.split()[-1]}.jpg" for card in cards)


def test_a_step_of_any_epoch_is_drawn_for_every_rank(run, sets):
    def keys(rank):
        loader = wdsgen.Loader(sets / "photos", wdsgen.bucket_batch(2), rank=rank, world_size=3, threads=0)
        epochs = [[[sample["__key__"] for sample in batch] for batch in loader] for _ in range(3)]
        assert epochs[2][1] != epochs[0][1]
        return epochs[2][1]

    expected = [{"step": 1, "rank": rank, "keys": keys(rank)} for rank in range(3)]
    command = (
        "preview",
        sets / "photos",
        "--batch-size=2",
        "--epoch=2",
        "--step=1",
        "--world-size=3",
        "--json",
    )
    assert run(*command).json["batches"] == expected
    assert run(*command, "--rank=2", "--batches=1").json["batches"] == expected[2:]


def test_keys_draw_just_those_samples(run, sets):
    dataset = wdsgen.Dataset(sets / "photos")
    keys = [dataset[i]["__key__"] for i in (3, 11, 20)]
    drawn = run(
        "preview", sets / "photos", *(f"--key={key}" for key in keys), "--batch-size=2", "--json"
    ).json
    assert sorted(key for batch in drawn["batches"] for key in batch["keys"]) == sorted(keys)


@pytest.mark.filterwarnings("default::wdsgen.WdsgenWarning")
def test_latents_are_decoded_beside_their_picture_and_a_wrong_scale_shows(run, monkeypatch):
    from examples.tiny_pipelines import vae

    torch.manual_seed(0)
    model, latents = vae(scaling_factor=0.25, shift_factor=0.1).eval(), torch.randn(4, 4, 4)
    model.save_pretrained("vae")
    expected = (model.decode(latents[None]).sample[0].detach().permute(1, 2, 0).clamp(-1, 1) + 1) * 127.5
    cards, draw_sheet = [], batches.draw_sheet
    monkeypatch.setattr(batches, "draw_sheet", lambda *a: cards.extend(a[3][0].cards) or draw_sheet(*a))

    def error_with(scale):
        with wdsgen.Writer(f"set{scale}", latent_scale=scale, latent_shift=0.1) as writer:
            writer.write({"png": Image.new("RGB", (32, 32), "lime"), "latents.npy": latents})
        result = run("preview", f"set{scale}", "--vae", "vae", "--batch-size", "1")
        return np.abs(np.asarray(cards[-1].views["decoded"]) - expected.numpy()).max(), result.err

    error, said = error_with(0.25)
    assert error < 0.6 and "latent scale" not in said and area_of("lime") > 20_000
    error, said = error_with(1.0)
    assert error > 20 and "latent scale 1 and shift 0.1, and vae has 0.25" in " ".join(said.split())

    with wdsgen.Writer("other") as writer:
        writer.write({"latents.npy": torch.ones(16, 4, 4)})
    assert "4 channels, and the set's have 16" in " ".join(
        run("preview", "other", "--vae", "vae").err.split()
    )


def test_images_are_drawn_as_cropped(run):
    image = Image.new("RGB", (300, 100), "red")
    image.paste("lime", (90, 0, 210, 100))
    with wdsgen.Writer("set") as writer:
        writer.write({"png": image})
    run("preview", "set", "--batch-size", "1", "--size", "64")
    assert area_of("lime") > 20_000 and area_of("red") == 0
    run("preview", "set", "--batch-size", "1", "--aspect-buckets", "64x64,96x32")
    assert area_of("red") > area_of("lime") > 2000


def test_dropped_and_padding_samples_are_marked(run):
    with wdsgen.Writer("set") as writer:
        for i in range(4):
            writer.write({"caption.txt": f"prompt {i}"})
    run("preview", "set", "--batch-size", "4")
    assert area_of(DROPPED) == area_of(PADDING) == 0
    run("preview", "set", "--batch-size", "4", "--dropout", "1")
    assert area_of(DROPPED) > 4 * 500 and area_of(PADDING) == 0
    run("preview", "set", "--batch-size", "6")
    assert area_of(DROPPED) == 0 and area_of(PADDING) > 2 * 500


def test_a_card_has_its_own_samples_views_and_labels():
    latents = torch.zeros(2, 4, 2, 3, dtype=torch.bfloat16)
    latents[1, :, 0, 0] = 5
    batch = {
        "__key__": ["a", "b"],
        "__step__": 7,
        "latents": latents,
        "loss_mask": torch.tensor([0.0, 1.0]).view(2, 1, 1, 1).expand(2, 4, 2, 3),
        "cls": torch.tensor([2, 1]),
        "meta": [{"hpsv2": 0.25}, {"tag": "é"}],
        "valid": torch.tensor([True, False]),
        "dropped": torch.tensor([True, False]),
    }
    [row] = rows_of([batch], ["cat", "dog"], {"a": "a.jpg"})
    first, second = row.cards
    assert row.title == "step 7" and "latents bfloat16 [2, 4, 2, 3]" in row.shapes
    assert first.notes == ["class 2, the null", "hpsv2 0.25"]
    assert second.notes == ["class 1: dog", '{"tag": "é"}']
    assert (first.origin, second.origin) == ("a.jpg", "b")
    assert (first.dropped, first.padding, second.dropped, second.padding) == (True, False, False, True)
    assert [card.views["loss_mask"].getpixel((0, 0)) for card in row.cards] == [(0, 0, 0), (255, 255, 255)]
    plain, marked = (np.asarray(card.views["latents"]) for card in row.cards)
    assert (plain != marked).any(-1).tolist() == [[True, False, False], [False, False, False]]


@pytest.fixture(params=["system fonts", "no fonts"])
def fonts(request, monkeypatch):
    if request.param == "no fonts":
        monkeypatch.setattr(lettering, "_FONTS", ())
    lettering._fonts.cache_clear()
    yield
    lettering._fonts.cache_clear()


@pytest.mark.parametrize("text", ["word " * 9000, "x" * 9000, "猫 é × \U0001f431\0\x1b[2J\n\udcff " * 40])
def test_any_text_stays_within_its_card(fonts, text):
    lines = lettering.wrap(text, 13, 160, 4)
    assert len(lines) == 4 and lines[-1].endswith("…")
    assert all(line.isprintable() and 0 < lettering.width_of(line, 13) <= 165 for line in lines)


def test_wrapping_loses_no_word(fonts):
    text = "a green hexagon left of an orange star on navy"
    lines = lettering.wrap(text, 13, 160, 4)
    assert len(lines) > 1 and " ".join(lines) == text


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("prompts", "--step 8", "steps 0 to 7"),
        ("prompts", "--split dev", "train, test"),
        ("prompts", "--aspect-buckets 512", "image"),
        ("photos", "--size huge", "--size"),
        ("photos", "--size 64 --aspect-buckets 64", "only one"),
        ("scores", "--dropout 0.1", "null"),
        ("photos", "--key absent", "no sample with the key 'absent'"),
        ("photos", "--key a --epoch 1", "not a step of a run"),
        ("photos", "--rank 1", "has no rank 1"),
        ("photos", "--world-size 65", "Choose a --rank"),
        ("photos", "--vae any", "this set has none"),
    ],
)
def test_what_cannot_be_drawn_is_explained(run, sets, tmp_path, name, flags, message):
    result = run("preview", sets / name, *flags.split())
    assert result.status == 1 and message in result.err
    assert not list(tmp_path.iterdir())
