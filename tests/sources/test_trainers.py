"""The configs of musubi-tuner and diffusion-pipe, and what holds for every trainer's config."""

import json

import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.sources.text_layouts import encoded, grey, images, jsonl, picture, pixels, skipped, stored, write
from tests.videos import numbered_video
from wdsgen import WdsgenError

FILES = images("img/a.jpg", "img/b.jpg") | {"img/a.txt": "one\ntwo\n", "img/b.txt": "b"}


def summary(found):
    return {name: (one["caption.txt"], one["columns"]["repeats"]) for name, one in found.samples.items()}


@pytest.mark.parametrize("src", ["", "set.toml", "run.toml"])
def test_musubi_reads_whole_captions_and_only_the_media_that_a_dataset_names(reading, src):
    config = (
        "[general]\ncaption_extension = '.txt'\nnum_repeats = 2\n# [[datasets.subsets]]\n"
        "[[datasets]]\nimage_directory = '/data/img'\n"
        "[[datasets]]\nvideo_directory = 'clips'\nnum_repeats = 3\ntarget_frames = [1, 5]"
    )
    clips = {"clips/v.mp4": numbered_video(5), "clips/v.txt": "v", "clips/v.jpg": picture()}
    configs = {"set.toml": config, "run.toml": "dataset_config = 'set.toml'"}
    found = reading(FILES | images("img/bare.jpg") | clips | configs, src)
    assert found.kind == "musubi"
    assert summary(found) == {"img/a.jpg": ("one\ntwo", 2), "img/b.jpg": ("b", 2), "clips/v.mp4": ("v", 3)}
    assert "img/bare.jpg" in found.warnings and "clips/ has 1 video × 3" in found.notes
    assert "not stored: target_frames" in found.notes and "unread: set.toml" not in found.notes


@pytest.mark.parametrize("src", ["", "set.toml"])
@pytest.mark.parametrize(
    "dataset", ["image_directory = 'img'\ncontrol_directory = 'c'", "image_jsonl_file = 'lists/1.jsonl'"]
)
def test_musubis_controls_are_stored_in_order(reading, dataset, src):
    controls = images("c/a_0.jpg", "c/a_1.jpg", "c/b.jpg")
    rows = [
        {
            "image_path": "img/a.jpg",
            "caption": "a",
            "control_path_1": "c/a_1.jpg",
            "control_path_0": "c/a_0.jpg",
        },
        {"image_path": "/old/img/b.jpg", "caption": "b", "control_path": "/old/c/b.jpg"},
    ]
    found = reading(
        FILES | controls | {"lists/1.jsonl": jsonl(rows), "set.toml": f"[[datasets]]\n{dataset}"}, src
    )
    got = [[data for key, data in one.items() if key.startswith("control")] for one in found.samples.values()]
    assert got == [[controls["c/a_0.jpg"], controls["c/a_1.jpg"]], [controls["c/b.jpg"]]]


def test_musubis_video_list_is_read_and_its_faults_speak_of_videos(convert):
    rows = [{"video_path": "v.mp4", "caption": "v"}, {"video_path": "gone.mp4", "caption": "g"}]
    files = {"v.mp4": numbered_video(5), "v.jsonl": jsonl(rows)}
    _, dest = convert(files | {"set.toml": "[[datasets]]\nvideo_jsonl_file = 'v.jsonl'"}, on_error="skip")
    assert stored(dest)["v.mp4"]["caption.txt"] == b"v"
    assert "there is no video 'gone.mp4'" in skipped(dest)["v.jsonl, line 2"]


@pytest.mark.parametrize("src", ["", "set.toml", "run.toml"])
def test_diffusion_pipe_gives_masks_controls_and_a_prefix(convert, src):
    config = (
        "caption_prefix = 'sks-'\nnum_repeats = 4\n[[directory]]\npath = 'img'\nmask_path = 'img/m'\n"
        "default_mask_file = 'img/all.png'\ncontrol_path = 'c'"
    )
    masks = {"img/m/a.png": encoded(Image.new("RGB", (24, 16), (200, 0, 0)), "PNG"), "img/all.png": grey(50)}
    configs = {"set.toml": config, "run.toml": "dataset = 'set.toml'"}
    report, dest = convert(FILES | masks | images("c/a.jpg", "c/b.jpg") | configs, src=src)
    assert report.kind == "diffusion-pipe"
    assert {
        name: (
            one["caption.txt"],
            np.unique(pixels(one["loss_mask.png"])).tolist(),
            "control@aligned.jpg" in one,
        )
        for name, one in stored(dest).items()
    } == {"img/a.jpg": (b"sks-one\ntwo", [200], True), "img/b.jpg": (b"sks-b", [50], True)}


def test_diffusion_pipe_masks_a_video(convert):
    files = {"v/a.mp4": numbered_video(5), "v/a.txt": "a", "m/a.png": grey(70, (64, 48))}
    _, dest = convert(files | {"set.toml": "[[directory]]\npath = 'v'\nmask_path = 'm'"})
    np.testing.assert_array_equal(pixels(stored(dest)["v/a.mp4"]["loss_mask.png"]), np.full((48, 64), 70))


def test_captions_json_replaces_the_caption_files_and_each_caption_is_drawn(reading):
    config = "[[directory]]\npath = 'img'\nnum_repeats = 3\n"
    found = reading(FILES | {"img/captions.json": json.dumps({"a.jpg": ["x", "y"]}), "set.toml": config})
    assert summary(found) == {"img/a.jpg": ("x", 6)} and "img/b.jpg" in found.warnings
    assert found.column("json") == {"img/a.jpg": {"captions": ["x", "y"]}}
    assert summary(reading({"set.toml": config + "skip_empty_caption = false"}))["img/b.jpg"] == (None, 3)


def test_fractional_repeats_and_evaluation_datasets(reading):
    configs = {
        "set.toml": "[[directory]]\npath = 'img'\nnum_repeats = 2.5",
        "eval.toml": "[[directory]]\npath = 'e'",
        "run.toml": "dataset = 'set.toml'\neval_datasets = [{name = 'e', config = 'eval.toml'}]",
    }
    found = reading(FILES | images("e/c.jpg") | {"e/c.txt": "c"} | configs)
    draws = sorted((one["split"], one["columns"]["repeats"]) for one in found.samples.values())
    assert draws == [("train", 2), ("train", 3), ("val", 1)]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ("[tool]\nname = 'x'", r"set\.toml is not a config of"),
        ("dataset_config = 'gone.toml'", r"set\.toml names 'gone\.toml'"),
        ("[tool", r"set\.toml is not valid TOML"),
        ("[[datasets]]\nimage_directory = 'img'\nnum_repeat = 2", "Rename it to num_repeats"),
        ("[[datasets]]\nimage_directory = 'img'\nmultiple_target = true", "dataset 1 has multiple_target"),
        ("[[directory]]\nnum_repeats = 2", "directory 1 has no path"),
    ],
)
def test_an_unusable_toml_gets_an_error_about_that_toml(reading, config, message):
    with pytest.raises(WdsgenError, match=message):
        reading(FILES | {"set.toml": config}, "set.toml")


KOHYA, MUSUBI, PIPE = "[[datasets]]\n[[datasets.subsets]]\n", "[[datasets]]\n", "[[directory]]\n"
LEAVING = [
    KOHYA + "image_dir = 'OUT'",
    KOHYA + "image_dir = 'img'\nconditioning_data_dir = 'OUT'",
    KOHYA + "image_dir = 'img'\nmetadata_file = 'OUT/list.jsonl'",
    KOHYA + "metadata_file = 'images.jsonl'",
    MUSUBI + "image_directory = 'OUT'",
    MUSUBI + "image_directory = 'img'\ncontrol_directory = 'OUT'",
    MUSUBI + "image_jsonl_file = 'OUT/list.jsonl'",
    MUSUBI + "image_jsonl_file = 'images.jsonl'",
    MUSUBI + "image_jsonl_file = 'controls.jsonl'",
    PIPE + "path = 'OUT'",
    PIPE + "path = 'img'\nmask_path = 'OUT'",
    PIPE + "path = 'img'\ndefault_mask_file = 'OUT/a.jpg'",
    PIPE + "path = 'img'\ncontrol_path = 'OUT'",
]


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
@pytest.mark.parametrize("config", LEAVING)
def test_only_a_config_that_is_named_takes_files_from_outside(tmp_path, config):
    out, src, dest = tmp_path / "alice/other", tmp_path / "alice/work/data", tmp_path / "set"
    listed = [{"image_path": name, "caption": "a"} for name in ("a.jpg", f"{out}/gone.jpg")]
    write(out, {"a.jpg": picture(), "a.txt": "a", "list.jsonl": jsonl(listed)})
    tables = {
        "images.jsonl": jsonl(
            [{"image_path": f"{out}/{name}.jpg", "caption": "a"} for name in ("a", "gone")]
        ),
        "controls.jsonl": jsonl(
            [{"image_path": "img/a.jpg", "caption": "a", "control_path": f"{out}/a.jpg"}]
        ),
    }
    write(src, FILES | tables | {"set.toml": config.replace("OUT", str(out))})
    with pytest.raises(WdsgenError, match="lies outside"):
        wdsgen.convert(src, tmp_path / "refused", workers=1)
    report = wdsgen.convert(src / "set.toml", dest, workers=1, on_error="skip")
    assert stored(dest) and any("outside" in note and str(out) in note for note in report.notes)
    assert not any(b"alice" in path.read_bytes() for path in dest.rglob("*") if path.is_file())


def test_a_training_config_in_a_folder_cannot_name_a_dataset_outside(reading, tmp_path):
    write(tmp_path, images("other/a.jpg") | {"other/a.txt": "a", "eval.toml": PIPE + "path = 'other'"})
    run = "dataset = 'set.toml'\neval_datasets = ['../eval.toml']"
    with pytest.raises(WdsgenError, match="lies outside"):
        reading(FILES | {"set.toml": PIPE + "path = 'img'", "run.toml": run})
    assert reading({}, "run.toml").column("split")["../other/a.jpg"] == "val"
