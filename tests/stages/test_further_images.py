import io

import numpy as np
import pytest
import torch
import webdataset as wds
from PIL import Image, ImageOps

import wdsgen
from tests.pictures import as_a_camera_stores, encoded, psnr
from tests.stages.helpers import keys, numbered, picture, pixels, rows, write
from wdsgen import WdsgenError, bucket_batch, cfg_dropout, decode, recipes, sample_latents
from wdsgen.read.dataset import table_of

pytestmark = pytest.mark.filterwarnings("ignore:A bucket that")
SIZES = [(96, 32), (32, 64), (48, 48)]


def references_of(i):
    return [picture(100 * i + n, *SIZES[(i + n) % 2]) for n in range(1 + i % 3)]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """The source is the target's negative, at twice its size in every other sample."""
    targets = [picture(i, 60, 40) for i in range(24)]
    sources = [ImageOps.invert(one).resize((120, 80) if i % 2 else one.size) for i, one in enumerate(targets)]
    samples = [
        {"png": target, "source.png": source, "style.png": references_of(i), "caption.txt": f"edit {i}"}
        for i, (target, source) in enumerate(zip(targets, sources, strict=True))
    ]
    images = {"source": "aligned", "style": "reference"}
    return write(tmp_path_factory.mktemp("pairs"), numbered(samples), images=images, shard_size="60KB")


def test_an_aligned_image_shares_its_targets_crop_and_flip(pairs, run):
    found = rows(run(pairs, bucket_batch(2), decode(size=24, crop="random", flip=True)))
    assert len(found) == 24
    assert len({tuple(row["crop_top_left"].tolist()) for row in found}) > 4
    assert all(psnr(row["source"], 255 - row["image"]) > 33 for row in found)


def test_references_keep_their_aspect_number_and_order(pairs, run):
    found = rows(run(pairs, bucket_batch(2), decode(size=56, crop="random", exact=True)))
    assert sorted(int(row["__key__"]) for row in found) == list(range(24))
    for row in found:
        expected = references_of(int(row["__key__"]))
        names = sorted(key for key in row if key.startswith("style"))
        assert names == ["style", "style_2", "style_3"][: len(expected)]
        for name, image in zip(names, expected, strict=True):
            size = {(96, 32): (96, 32), (32, 64): (40, 80)}[image.size]
            assert torch.equal(row[name], pixels(image.resize(size, Image.Resampling.BICUBIC)))


def test_a_reference_is_mirrored_with_its_target(pairs, run):
    mirrored = []
    for row in rows(run(pairs, bucket_batch(2), decode(flip=True, fields=["image", "style"]))):
        i = int(row["__key__"])
        mirrored.append(not torch.equal(row["image"], pixels(picture(i, 60, 40))))
        for name, image in zip(["style", "style_2", "style_3"], references_of(i), strict=False):
            assert torch.equal(row[name], pixels(ImageOps.mirror(image) if mirrored[-1] else image))
    assert 4 < sum(mirrored) < 20


def test_stock_webdataset_decodes_further_images(pairs):
    sample = next(iter(wds.WebDataset(pairs.urls, shardshuffle=False).decode("pil")))
    assert np.array_equal(sample["source@aligned.png"], ImageOps.invert(picture(0, 60, 40)))
    assert torch.equal(pairs["2"]["style_3"], pixels(references_of(2)[2]))
    assert "style_2" not in pairs["0"]


def test_a_further_image_is_stored_upright(tmp_path):
    image = picture(0, 30, 20)
    turned = encoded(as_a_camera_stores(image, 6), "PNG", orientation=6)
    dataset = write(tmp_path, [{"png": image, "source.png": turned}], images={"source": "aligned"})
    assert torch.equal(dataset[0]["source"], pixels(image))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({}, "lacks the picture source"),
        ({"source.png": None}, "lacks the picture source"),
        ({"source.png": picture(0, 20, 30)}, "20×30, and cannot be aligned"),
        ({"source.png": encoded(picture(0, 30, 20), "PNG")[:-40]}, "source: the image is cut"),
    ],
)
def test_a_missing_or_bad_partner_is_refused(tmp_path, fields, message):
    with pytest.raises(WdsgenError, match=message):
        write(tmp_path, [{"png": picture(0, 30, 20), **fields}], images={"source": "aligned"})


def test_appending_keeps_the_kinds_and_may_add_references(tmp_path):
    image = picture(0, 16, 16)
    write(tmp_path, [{"png": image, "style.png": image}], images={"style": "reference"})
    dataset = write(tmp_path, [{"png": image, "style.png": [image, image]}], append=True)
    loader = wdsgen.Loader(dataset, bucket_batch(1), decode(size=8))
    assert sorted("style_2" in batch for batch in loader) == [False, True]
    assert not wdsgen.verify(tmp_path).problems


@pytest.fixture(scope="module")
def cached(tmp_path_factory):
    samples = [
        {
            "__group__": i // 2,
            "latents.npy": torch.full((2, 2, 2), 3.0),
            "text.npy": torch.ones(3 + i % 2, 4),
            "null_text.npy": torch.full((1 + i % 3, 4), -float(i + 1)),
            "source_latents.npy": torch.full((2, 8, 8), 5.0),
            "source_latents_std.npy": torch.full((2, 8, 8), 0.5),
            **({"source_2_latents.npy": torch.full((2, 4, 2), 7.0)} if i % 4 > 1 else {}),
        }
        for i in range(400)
    ]
    return write(tmp_path_factory.mktemp("cached"), numbered(samples))


def test_the_latents_of_further_images_are_sampled_and_scaled(cached, run):
    found = rows(run(cached, bucket_batch(8), decode(), sample_latents(scale=2, shift=1, images=["source"])))
    source = torch.stack([row["source_latents"] for row in found])
    assert (source.mean().item(), source.std().item()) == pytest.approx((8, 1), abs=0.03)
    assert all(("source_2_latents" in row) == (int(row["__key__"]) % 4 > 1) for row in found)
    assert {row["source_2_latents"].mean().item() for row in found if "source_2_latents" in row} == {12}
    assert not any("source_latents_std" in row for row in found)


def test_a_users_own_latents_are_refused_until_the_user_says_what_they_are(cached, run):
    with pytest.raises(WdsgenError, match=r"images=\['source'\]"):
        next(iter(run(cached, bucket_batch(8), decode(), sample_latents(scale=2))))
    batch = next(iter(run(cached, bucket_batch(8), decode(), sample_latents(scale=2, images=[]))))
    assert (batch["source_latents"] == 5).all()


def test_conditions_are_dropped_independently(cached, run):
    stages = [cfg_dropout(0.5, keys=["text"]), cfg_dropout(0.5, keys=["source_latents"])]
    found = rows(run(cached, bucket_batch(8), decode(), *stages))
    outcomes = [(bool(row["dropped_text"]), bool(row["dropped_source_latents"])) for row in found]
    assert all(70 < outcomes.count((a, b)) < 130 for a in (False, True) for b in (False, True))
    for row, (text, source) in zip(found, outcomes, strict=True):
        i = int(row["__key__"])
        own = torch.full((1 + i % 3, 4), -float(i + 1)) if text else torch.ones(3 + i % 2, 4)
        assert torch.equal(row["text"][row["mask"]], own)
        assert not row["text"][~row["mask"]].any()
        assert all(bool(row[key].any()) != source for key in row if key.startswith("source"))
        assert row["dropped"] == (text or source)
        assert (row["latents"] == 3).all()


def test_a_key_that_cannot_be_dropped_is_refused(cached):
    with pytest.raises(WdsgenError, match="needs 'sorce_latents'"):
        wdsgen.Loader(cached, bucket_batch(8), decode(), cfg_dropout(0.1, keys=["sorce_latents"]))
    with pytest.raises(WdsgenError, match="must list conditions"):
        cfg_dropout(0.1, keys=["latents"])


@pytest.fixture(scope="module")
def preferences(tmp_path_factory):
    """The loser is the winner's negative."""
    samples = [
        {"__group__": i, "png": image, "caption.txt": f"prompt {i}", "json": {"won": won}}
        for i in range(30)
        for won, image in ((True, picture(i, 48, 16)), (False, ImageOps.invert(picture(i, 48, 16))))
    ]
    return write(tmp_path_factory.mktemp("preferences"), numbered(samples))


@pytest.mark.parametrize("batching", [wdsgen.group_by_prompt(4), bucket_batch(7)], ids=["together", "apart"])
def test_a_group_is_cropped_flipped_and_dropped_in_step(preferences, run, batching):
    stages = [decode(size=16, crop="random", flip=True, per="group"), cfg_dropout(0.5, per="group")]
    pipeline = run(preferences, batching, *stages)
    first, second = ({int(row["__key__"]): row for row in rows(pipeline)} for _ in range(2))
    for i in range(0, 60, 2):
        assert torch.equal(first[i]["image"], 255 - first[i + 1]["image"])
        assert first[i]["dropped"] == first[i + 1]["dropped"]
    assert 10 < sum(row["dropped"] for row in first.values()) < 50
    assert sum(not torch.equal(first[i]["image"], second[i]["image"]) for i in range(60)) > 50


def test_a_group_reads_the_same_stored_mirror(tmp_path):
    both = {"latents.npy": torch.zeros(1, 2, 2), "latents@flip.npy": torch.ones(1, 2, 2)}
    dataset = write(tmp_path, [{"__group__": i // 2, **both} for i in range(80)])
    loader = recipes.preference_pairs(dataset, 40)
    winners, losers = next(iter(loader))["latents"].chunk(2)
    assert torch.equal(winners, losers)
    assert 0.2 < winners.mean() < 0.8


def test_the_dpo_recipe_gives_winners_and_then_their_losers(preferences):
    batches = list(recipes.preference_pairs(preferences, 4, size=16, dropout=0.3))
    assert sorted(map(int, keys(batches))) == list(range(60))
    for batch in batches:
        assert [meta["won"] for meta in batch["meta"]] == [True] * 4 + [False] * 4
        assert torch.equal(batch["image"][:4], 255 - batch["image"][4:])
        assert batch["caption"][:4] == batch["caption"][4:]


def test_the_dpo_recipe_refuses_samples_that_are_no_pairs(pairs):
    with pytest.raises(WdsgenError, match="not all in groups of two"):
        recipes.preference_pairs(pairs, 2, size=16)


def test_the_dpo_recipe_refuses_a_parted_pair_before_the_first_step(preferences):
    parted = wdsgen.Dataset(table_of(preferences).root.url, where=lambda s: s.key != "7")
    with pytest.raises(WdsgenError, match="keep both samples of a pair"):
        recipes.preference_pairs(parted, 2, size=16)


def test_sets_whose_further_images_differ_in_format_and_metadata_mix_and_merge(tmp_path):
    sources = {"png": picture(1, 24, 16), "jpg": Image.open(io.BytesIO(encoded(picture(2, 24, 16), "JPEG")))}

    def one(suffix, **fields):
        data = encoded(picture(2, 24, 16), "JPEG") if suffix == "jpg" else sources[suffix]
        sample = {"__key__": suffix, "png": picture(0, 24, 16), f"source.{suffix}": data} | fields
        return write(tmp_path / f"{suffix}{len(fields)}", [sample], images={"source": "aligned"})

    png, _ = one("png"), one("jpg")
    wdsgen.merge([tmp_path / "png0", tmp_path / "jpg0"], tmp_path / "merged", workers=1)
    for data in (tmp_path / "merged", wdsgen.Mixture([one("jpg", json={"a": 1}), png])):
        found = rows(recipes.edit_pairs(data, 1, aspect=[(24, 16)], threads=0))
        assert sorted(row["__key__"] for row in found) == ["jpg", "png"]
        assert all(psnr(row["source"], pixels(sources[row["__key__"]])) > 45 for row in found)


def test_the_edit_recipe_drops_all_further_images_together(pairs):
    for row in rows(recipes.edit_pairs(pairs, 2, aspect=[(24, 16)], image_dropout=0.5)):
        further = [key for key in row if key.startswith(("source", "style"))]
        assert all(bool(row[key].any()) != bool(row["dropped"]) for key in further)
        assert row["caption"]
