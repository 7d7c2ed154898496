import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.sources.text_layouts import SAVINGS, encoded, grey, images, pixels, stored
from wdsgen import WdsgenError
from wdsgen.sources.trainers.kohya import balanced_repeats

FOLDERS = images("img/3_sks dog/a.jpg", "img/3_sks dog/b.jpg", "img/1_red_ball/c.jpg", "reg/1_dog/r.jpg") | {
    "img/3_sks dog/a.txt": "a dog, running\nsecond line\n",
    "img/3_sks dog/a_0024x0016_sdxl.npz": b"x",
}


def toml(*subsets, general="", dataset=""):
    return f"[general]\n{general}\n[[datasets]]\n{dataset}\n" + "".join(
        f"[[datasets.subsets]]\n{subset}\n" for subset in subsets
    )


def repeats(found):
    return {origin: columns["repeats"] for origin, columns in found.column("columns").items()}


def test_folder_names_give_repeats_class_tokens_and_regularisation(reading):
    found = reading(FOLDERS, kind="kohya")
    assert {
        origin: (repeats(found)[origin], one["caption.txt"], bool(one["is_reg.npy"]))
        for origin, one in found.samples.items()
    } == {
        "img/3_sks dog/a.jpg": (3, "a dog, running", False),
        "img/3_sks dog/b.jpg": (3, "sks dog", False),
        "img/1_red_ball/c.jpg": (1, "red_ball", False),
        "reg/1_dog/r.jpg": (7, "dog", True),
    }
    assert found.warnings == ""
    assert repeats(reading({}, kind="kohya", balance_reg=False))["reg/1_dog/r.jpg"] == 1
    assert repeats(reading({}, "img/3_sks dog", kind="kohya")) == {"a.jpg": 3, "b.jpg": 3}


def test_a_batch_says_which_samples_regularise_also_after_cfg_dropout(convert):
    report, dest = convert(FOLDERS, kind="kohya")
    assert len(stored(dest)) == 4 and report.counts["captions taken from class tokens"] == 3
    assert report.counts["captions cut to their first line, as kohya does"] == 1
    keys = {sample["__key__"]: sample["caption"] == "dog" for sample in wdsgen.Dataset(dest)}
    stages = wdsgen.bucket_batch(2), wdsgen.decode(), wdsgen.cfg_dropout(1)
    for batch in wdsgen.Loader(dest, *stages):
        assert batch["is_reg"].tolist() == [keys[key] for key in batch["__key__"]]


def test_without_a_toml_or_the_flag_numbered_folders_stay_classes_with_a_warning(reading):
    found = reading(images("0_cat/1.jpg", "1_dog/1.jpg"))
    assert (found.kind, found.classes) == ("folder", ["0_cat", "1_dog"]) and "--from kohya" in found.warnings


def test_what_kohya_passes_over_is_left_out_with_a_warning(reading):
    found = reading(images("2_dog/a.jpg", "2_dog/5_old/b.jpg", "0_cat/c.jpg", "misc/d.jpg"), kind="kohya")
    assert list(found.samples) == ["2_dog/a.jpg"] and "is_reg.npy" not in found.samples["2_dog/a.jpg"]
    assert all(name in found.warnings for name in ("2_dog/5_old/b.jpg", "0_cat/", "misc/d.jpg"))


def test_reg_dir_names_another_folder(reading):
    files = images("a/1_sks/1.jpg", "prior/1_dog/1.jpg")
    assert list(reading(files, kind="kohya", reg_dir="prior/").column("is_reg.npy").values()) == [False, True]
    with pytest.raises(WdsgenError, match="--reg-dir"):
        reading({}, kind="kohya", reg_dir="other")


@pytest.mark.parametrize("own", [[1], [1, 1, 1], [2, 2, 5, 1], [9, 1]])
def test_regularisation_repeats_are_those_of_handing_them_out_one_by_one(own):
    for wanted in range(1, 25):
        expected, turn = [0] * len(own), 0
        while sum(expected) < wanted:
            expected[turn % len(own)] += own[turn] if turn < len(own) else 1
            turn += 1
        assert balanced_repeats(own, wanted) == expected


def test_surplus_regularisation_images_are_counted_and_can_be_kept(reading):
    found = reading(images("img/1_a/1.jpg", "reg/1_b/1.jpg", "reg/1_b/2.jpg"), kind="kohya")
    assert list(found.samples) == ["img/1_a/1.jpg", "reg/1_b/1.jpg"] and "--no-balance-reg" in found.warnings
    assert found.counts == {"surplus regularisation images left out": 1}
    assert len(reading({}, kind="kohya", balance_reg=False).samples) == 3


CONFIG = toml(
    "image_dir = 'x'\nclass_tokens = 'café'",
    "image_dir = './y/'\nnum_repeats = 5\ncaption_extension = '.tags'\ncaption_prefix = 'sks,'",
    general="num_repeats = 9\ncaption_extension = '.txt'\nshuffle_caption = true",
    dataset="num_repeats = 2",
)
FILES = images("x/a.jpg", "x/b.jpg", "y/c.jpg") | {"x/a.txt": "a", "y/c.txt": "no", "y/c.tags": "c"}


@pytest.mark.parametrize(("src", "saving"), [("", "crlf"), ("set.toml", "bom"), ("", "utf-16")])
def test_the_innermost_setting_of_the_toml_wins(reading, src, saving):
    found = reading(FILES | {"set.toml": SAVINGS[saving](CONFIG), "run.toml": "learning_rate = 1e-4"}, src)
    assert (found.kind, repeats(found)) == ("kohya", {"x/a.jpg": 2, "x/b.jpg": 2, "y/c.jpg": 5})
    assert list(found.column("caption.txt").values()) == ["a", "café", "sks, c"]
    assert "shuffle_caption (see shuffle_tags)" in found.notes and "y/c.txt" in found.notes


@pytest.mark.parametrize("path", ["x", "../x", "src/x", "/workspace/data/x", "D:\\lora\\x\\", "{root}/x"])
def test_image_dir_is_found_from_another_folder_or_machine(reading, tmp_path, path):
    config = toml(f"image_dir = '{path.format(root=tmp_path / 'src')}'")
    assert list(reading(FILES | {"config/set.toml": config}).samples) == ["x/a.jpg", "x/b.jpg"]
    assert list(reading({}, "config/set.toml").samples) == ["../x/a.jpg", "../x/b.jpg"]


def test_a_folder_in_two_datasets_is_stored_once_with_the_sum_of_its_repeats(reading):
    config = toml("image_dir = 'y'\nnum_repeats = 2") + "[[datasets]]\nsubsets = [{image_dir = 'y'}]"
    assert repeats(reading(FILES | {"set.toml": config})) == {"y/c.jpg": 3}


def test_wildcard_lines_are_alternative_captions(reading):
    config = toml("image_dir = 'x'\nenable_wildcard = true\ncaption_suffix = '!'", "image_dir = 'y'")
    found = reading(FILES | {"set.toml": config, "x/a.txt": "one\n\ntwo\n"})
    assert [one["captions"] for one in found.column("json").values()] == [["one !", "two !"], ["!"], ["no"]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("meta.json", '{"a": {"caption": "a dog", "tags": "grass, day"}, "/old/x/b.jpg": {"tags": "solo"}}'),
        (
            "meta.jsonl",
            '{"image_path": "a.jpg", "caption": "a dog", "tags": "grass, day"}\n'
            '{"image_path": "b.jpg", "tags": "solo"}',
        ),
    ],
    ids=["json", "jsonl"],
)
@pytest.mark.parametrize("src", ["", "set.toml"])
def test_a_metadata_file_gives_captions_with_their_tags(reading, name, text, src):
    found = reading(FILES | {name: text, "set.toml": toml(f"image_dir = 'x'\nmetadata_file = '{name}'")}, src)
    assert found.column("caption.txt") == {"x/a.jpg": "a dog, grass, day", "x/b.jpg": "solo"}


def test_validation_split_holds_out_training_images_with_one_repeat(reading):
    config = toml(
        "image_dir = 'x'\nnum_repeats = 4", "image_dir = 'y'\nis_reg = true", dataset="validation_split = 0.5"
    )
    found = reading(FILES | {"set.toml": config})
    assert sorted(
        (one["split"], bool(one["is_reg.npy"]), repeats(found)[origin])
        for origin, one in found.samples.items()
    ) == [
        ("train", False, 4),
        ("train", True, 4),
        ("val", False, 1),
    ]


def test_alpha_becomes_the_loss_mask_and_the_colours_under_it_stay(convert):
    rgba = np.random.default_rng(0).integers(0, 256, (4, 6, 4), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    files = images("x/a.jpg") | {"x/b.png": encoded(Image.fromarray(rgba), "PNG", exif=exif)}
    config = toml("image_dir = 'x'\nalpha_mask = true\nclass_tokens = 'sks'")
    records = stored(convert(files | {"set.toml": config}, image_format="png")[1])
    upright = np.rot90(rgba, -1)
    np.testing.assert_array_equal(pixels(records["x/b.png"]["png"]), upright[..., :3])
    np.testing.assert_array_equal(pixels(records["x/b.png"]["loss_mask.png"]), upright[..., 3])
    assert pixels(records["x/a.jpg"]["loss_mask.png"]).min() == 255


@pytest.mark.parametrize(
    ("subset", "message"),
    [
        ("image_dir = 'gone'", "names 'gone', which is missing.*--from folder"),
        ('image_dir = "C:\\Users"', "not valid TOML.*single quotes"),
        ("image_dir = 'x'\nnum_repeats = '3'", "subset 1: num_repeats must be a whole number"),
        ("image_dir = 'x'\nnum_repeats = 1_000_000_000_000", "repeats must be from 0 to"),
        ("image_dir = 'x'\nnum_repeat = 3", "Rename it to num_repeats"),
        ("is_reg = true", "has no image_dir"),
    ],
)
def test_a_wrong_toml_is_refused_with_its_cure(reading, subset, message):
    with pytest.raises(WdsgenError, match=message):
        reading(FILES | {"set.toml": toml(subset)})


def test_two_tomls_are_refused(reading):
    with pytest.raises(WdsgenError, match=r"a\.toml, b\.toml\. Give one"):
        reading(FILES | {"a.toml": CONFIG, "b.toml": CONFIG})


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [(("y", 2), ("y", 5), 2), (("y", 0), ("y", 5), 5), (("y", 2), ("y/", 5), 5), (("y", 2), ("./y", 5), 7)],
)
def test_a_folder_twice_in_one_dataset_gets_the_repeats_that_kohya_gives(reading, first, second, expected):
    config = toml(*(f"image_dir = '{path}'\nnum_repeats = {count}" for path, count in (first, second)))
    assert repeats(reading(FILES | {"set.toml": config})) == {"y/c.jpg": expected}


def test_the_first_of_one_metadata_file_and_the_last_entry_of_one_image_count(reading):
    tables = {
        "1.json": '{"a.jpg": {"caption": "old"}, "b.jpg": {}}',
        "2.json": '{"a.jpg": {"caption": "new"}}',
    }
    subsets = (
        f"image_dir = 'x'\nmetadata_file = '{n}.json'\nnum_repeats = {r}" for n, r in ("12", "19", "23")
    )
    found = reading(FILES | tables | {"set.toml": toml(*subsets)})
    assert repeats(found) == {"x/a.jpg": 3, "x/b.jpg": 2} and "1.json again" in found.warnings
    assert found.column("caption.txt")["x/a.jpg"] == "new"


MASKED = images("img/a.jpg") | {
    "img/a.txt": "a",
    "m/a.png": encoded(Image.new("RGBA", (10, 30), (200, 9, 9, 0)), "PNG"),
    "set.toml": toml("image_dir = 'img'\nconditioning_data_dir = 'm'"),
}
NAMING = "[data]\ndataset_config = '/workspace/set.toml'\n[loss]\nmasked_loss = true"


@pytest.mark.parametrize(
    ("files", "src", "options"),
    [
        ({"run.toml": NAMING, "other.toml": "dataset_config = 'b.toml'"}, "", {}),
        ({"run.toml": NAMING}, "run.toml", {}),
        ({"run.toml": NAMING}, "set.toml", {}),
        ({"run.toml": "masked_loss = true"}, "", {}),
        ({"runs/1.toml": "dataset_config = 'set.toml'\nmasked_loss = true"}, "", {}),
        ({"run.toml": "masked_loss = false"}, "", {"masked_loss": True}),
    ],
)
def test_masked_loss_stores_the_red_channel_at_the_images_size(convert, files, src, options):
    report, dest = convert(MASKED | files, src=src, **options)
    record = stored(dest)["img/a.jpg"]
    np.testing.assert_array_equal(pixels(record["loss_mask.png"]), np.full((16, 24), 200))
    assert not any("conditioning" in name for name in record)
    assert not any("unread" in note and ("set.toml" in note or "run.toml" in note) for note in report.notes)


def test_masked_loss_of_another_dataset_does_not_apply_and_a_conflict_is_refused(reading):
    found = reading(MASKED | {"1.toml": "dataset_config = 'b.toml'\nmasked_loss = true"})
    assert found.column("loss_mask.png") == {"img/a.jpg": None} and "--masked-loss" in found.notes
    with pytest.raises(WdsgenError, match="differ in masked_loss"):
        reading({"2.toml": NAMING, "3.toml": "dataset_config = 'set.toml'"})


def test_with_masked_loss_an_image_needs_its_mask(convert):
    with pytest.raises(WdsgenError, match=r"img/b\.jpg.*no mask in m/"):
        convert(MASKED | images("img/b.jpg"), masked_loss=True)


@pytest.mark.parametrize(("src", "kind"), [("run.toml", None), ("", "kohya")])
def test_a_training_config_names_the_folders_and_gives_defaults(reading, src, kind):
    config = "train_data_dir = '/x/img'\nreg_data_dir = '/x/prior'\ncaption_extension = '.tags'\nin_json = ''"
    files = images("img/3_sks/a.jpg", "prior/1_dog/a.jpg") | {"img/3_sks/a.tags": "a", "run.toml": config}
    found = reading(files, src, kind=kind)
    assert found.column("caption.txt") == {"img/3_sks/a.jpg": "a", "prior/1_dog/a.jpg": "dog"}
    assert list(found.column("is_reg.npy").values()) == [False, True]


@pytest.mark.parametrize("folder", ["masks/1_sks", "mask-img/1_sks", "weights/1_sks", "img/1_cutouts"])
def test_a_folder_of_masks_is_not_trained_on_under_any_name(reading, folder):
    files = images("img/1_sks/a.jpg", "img/1_sks/b.jpg") | {f"{folder}/{n}.png": grey(255) for n in "ab"}
    assert list(reading(files, kind="kohya").samples) == ["img/1_sks/a.jpg", "img/1_sks/b.jpg"]
    masks = reading({}, kind="kohya", masked_loss=True).column("loss_mask.png")
    assert [np.asarray(mask).min() for mask in masks.values()] == [255, 255]
    found = reading({"set.toml": toml("image_dir = 'img/1_sks'", f"image_dir = '{folder}'")})
    assert len(found.samples) == 2 and f"{folder}/ holds the masks" in found.warnings


def test_a_mask_among_the_images_is_left_out_and_a_photo_of_a_mask_is_not(reading):
    photos = images("1_a/1.jpg", "1_a/2.jpg", "1_a/2_mask.jpg", "1_gas mask/1.jpg")
    found = reading(photos | {"1_a/1_mask.png": grey(255)}, kind="kohya")
    assert set(found.samples) == set(photos) and "1_a/1_mask.png" in found.warnings


@pytest.mark.parametrize(
    ("texts", "extension"),
    [
        ({"a.caption": "", "a.txt": "dog"}, None),
        ({"a.caption": "\ufeff\r\n", "a.txt": "dog"}, None),
        ({"A.TXT": "dog"}, ".txt"),
        ({"a_tags.txt": "dog"}, "_tags.txt"),
    ],
)
def test_a_caption_on_disk_is_found(reading, texts, extension):
    files = images("1_x/a.jpg") | {f"1_x/{name}": text for name, text in texts.items()}
    found = reading(files, kind="kohya", caption_extension=extension)
    assert found.column("caption.txt") == {"1_x/a.jpg": "dog"}
