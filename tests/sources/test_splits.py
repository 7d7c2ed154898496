import pytest

from tests.sources.text_layouts import images
from wdsgen import WdsgenError
from wdsgen.inputs.splits import splits_of


@pytest.mark.parametrize(
    "expected",
    [
        {"Train/0.tar": "train", "data/validation/test-0.tar": "val", "more/0.tar": None},
        {"data/train-00000-of-00001.parquet": "train", "data/test-00000-of-00001.parquet": "test"},
        {"cc3m-train-0000.tar": "train", "cc3m_valid.tar.gz": "val"},
        {"train2017/0.tar": "train", "val2017/0.tar": "val"},
        {"training-0.parquet": "train", "testing-0.parquet": "test", "extra.parquet": None},
        {"c4.train.tar.gz": "train", "c4.eval.tar.gz": "val"},
        {"train_data/train-0.tar": "train", "train_data/val-0.tar": "val"},
        {"my_training_data-train-0.tar": "train", "my_training_data-val-0.tar": "val"},
        {"test_set-train-0.tar": "train", "test_set-test-0.tar": "test"},
        {"train/0.tar": "train", "test-0.tar": "test"},
        {"test-0.tar": None, "test-1.tar": None},
        {"photos.tar": None, "blood_test.tar": None},
        {"train_station_0.tar": None, "test_tube_0.tar": None, "contest1.tar": None},
    ],
)
def test_names_tell_splits_only_where_they_leave_no_doubt(expected):
    assert splits_of(expected) == expected


def places(found):
    """Each image's split and class."""
    return [
        (one["split"], one["cls"] if one["cls"] is None else found.classes[one["cls"]])
        for one in found.samples.values()
    ]


@pytest.mark.parametrize(
    ("train", "held_out", "split"),
    [
        ("training/{}", "testing/{}", "test"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}", "test"),
        ("Training Data/{}", "Validation Data/{}", "val"),
        ("data/TrainSet/images/{}", "data/DevSet/images/{}", "val"),
        ("{}/train", "{}/eval", "val"),
        ("training_data/train/{}", "training_data/holdout/{}", "test"),
        ("images/train2014/{}", "images/val2014/{}", "val"),
        ("trainval/{}", "test-dev/{}", "test"),
    ],
)
def test_split_folders_under_any_name_and_at_any_depth_are_never_classes(reading, train, held_out, split):
    expected = {f"{train.format(name)}/1.jpg": ("train", name) for name in ("cat", "dog")}
    expected[f"{held_out.format('dog')}/1.jpg"] = (split, "dog")
    found = reading(images(*expected))
    assert dict(zip(found.samples, places(found), strict=True)) == expected
    assert found.classes == ["cat", "dog"] and "--no-splits" in found.notes


@pytest.mark.parametrize("names", [("train2017/1.jpg", "val2017/1.jpg"), ("train_1.jpg", "val_1.jpg")])
def test_splits_need_no_class_folders(reading, names):
    assert places(reading(images(*names))) == [("train", None), ("val", None)]


@pytest.mark.parametrize(
    "classes", [("bullet_train", "cat", "train_station"), ("invalid", "valid"), ("contest", "latest")]
)
def test_classes_that_resemble_splits_stay_classes(reading, classes):
    found = reading(images(*(f"{name}/1.jpg" for name in classes)))
    assert places(found) == [("train", name) for name in classes]


def test_a_class_named_train_stays_a_class_within_a_split_and_within_a_class(reading):
    found = reading(images("test/train/1.jpg", "train/bus/1.jpg", "train/train/1.jpg"))
    assert places(found) == [("test", "train"), ("train", "bus"), ("train", "train")]
    found = reading(images("x/animals/cat/1.jpg", "x/vehicles/train/1.jpg"), "x")
    assert places(found) == [("train", "animals"), ("train", "vehicles")]


def test_a_held_out_folder_beside_classes_is_held_out_and_the_warning_gives_the_other_reading(reading):
    found = reading(images("cat/1.jpg", "dog/1.jpg", "test/1.jpg"))
    assert places(found) == [("train", "cat"), ("train", "dog"), ("test", None)]
    assert "--no-splits" in found.warnings
    assert places(reading({}, splits=False))[2] == ("train", "test")


def test_images_outside_the_splits_are_refused(reading):
    with pytest.raises(WdsgenError, match=r"outside the train.*--no-splits"):
        reading(images("seg_train/a/1.jpg", "seg_test/a/1.jpg", "seg_pred/1.jpg"))


@pytest.mark.parametrize("extra", ["blind_test/1.jpg", "lists/test.txt"])
def test_what_may_be_held_out_and_is_trained_on_draws_a_warning(reading, extra):
    found = reading(images("cat/1.jpg", "dog/1.jpg", extra))
    assert extra.removesuffix("/1.jpg") in found.warnings and "held" in found.warnings


@pytest.mark.parametrize("wrapper", ["test_data", "dev"])
def test_a_folder_that_wraps_everything_is_no_split(reading, wrapper):
    found = reading(images(f"{wrapper}/cat/1.jpg", f"{wrapper}/dog/1.jpg"))
    assert places(found) == [("train", "cat"), ("train", "dog")] and wrapper in found.warnings


def test_lists_of_prompts_are_split_by_the_same_names(reading):
    found = reading({"prompts_training.txt": "a", "prompts_eval.txt": "b"}, "*.txt")
    assert {one["caption.txt"]: one["split"] for one in found.samples.values()} == {"a": "train", "b": "val"}
