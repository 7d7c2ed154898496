"""--images and --references: each target gets its own partners, or an error."""

import json
import os
import shlex
import zipfile

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.sources.text_layouts import images, jsonl, picture, read, skipped, stored, write
from wdsgen import WdsgenError
from wdsgen.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

TARGETS = images("target/a.jpg", "target/b.jpg") | {"target/a.txt": "a", "target/b.txt": "b"}
A, B, C = (picture(number, "PNG") for number in (11, 12, 13))
WIDE = picture(14, size=(40, 8))
PAIRS = TARGETS | {"control/a.png": A, "control/b.png": B}


def further(samples):
    """By origin, a sample's further images by their names in the tar."""
    return {
        origin: {name: data for name, data in sample.items() if "@" in name}
        for origin, sample in samples.items()
    }


def test_each_target_is_stored_with_the_very_bytes_of_its_partner(convert):
    report, dest = convert(PAIRS | {"control/spare.png": C}, images={"source": "control/"})
    assert further(stored(dest)) == {
        "target/a.jpg": {"source@aligned.png": A},
        "target/b.jpg": {"source@aligned.png": B},
    }
    assert report.counts == {"further images without a target": 1}
    assert "taken as aligned" in " ".join(report.notes) and wdsgen.Dataset(dest).classes is None


@pytest.mark.parametrize(
    ("src", "place"),
    [
        ("data", "control"),
        ("data", "data/control/"),
        ("data", "{here}/data/control"),
        ("data/target", "../control"),
        ("data/target", "data/control"),
        ("data/target", "control/"),
        ("data/target/*.jpg", "data/control"),
        ("data/target", "memory://partners/control"),
        ("data.zip", "control"),
    ],
)
def test_the_folder_is_found_from_src_from_here_or_at_a_url(tmp_path, monkeypatch, src, place):
    monkeypatch.chdir(tmp_path)
    write("data", PAIRS)
    with zipfile.ZipFile("data.zip", "w") as archive:
        for name, content in PAIRS.items():
            archive.writestr(f"wrapper/{name}", content)
    fsspec.filesystem("memory").pipe({"/partners/control/a.png": A, "/partners/control/b.png": B})
    found = read(src, images=[f"source={place.format(here=tmp_path)}"])
    assert [(one["caption.txt"], one["source@aligned.png"]) for one in found.samples.values()] == [
        ("a", A),
        ("b", B),
    ]
    assert not found.warnings


@pytest.mark.parametrize(
    ("target", "control"),
    [("{}/target", "{}/control"), ("images/{}", "control/{}"), ("{}", "control/{}")],
)
def test_equal_stems_in_other_folders_are_kept_apart(reading, target, control):
    files = images(*(f"{target.format(split)}/1.jpg" for split in ("train", "val")))
    files |= {f"{control.format('train')}/1.png": A, f"{control.format('val')}/1.PNG": B}
    found = reading(files, images={"source": "control"})
    assert {one["split"]: one["source@aligned.png"] for one in found.samples.values()} == {
        "train": A,
        "val": B,
    }


def test_a_flat_folder_is_not_shared_out_among_classes_with_the_same_stems(convert):
    with pytest.raises(WdsgenError, match="No picture in control/ has the name and relative path"):
        convert(images("cat/1.jpg", "dog/1.jpg") | {"control/1.png": A}, images={"source": "control"})


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_files_are_references_in_the_order_of_their_numbers(convert, first):
    many = {f"refs/a_{first + i}.png": picture(20 + i, "PNG") for i in range(11)}
    report, dest = convert(TARGETS | many | {"refs/b.png": B}, images={"ref": "refs"})
    names = ["ref", *(f"ref_{number}" for number in range(2, 12))]
    assert further(stored(dest)) == {
        "target/a.jpg": {
            f"{name}@reference.png": data for name, data in zip(names, many.values(), strict=True)
        },
        "target/b.jpg": {"ref@reference.png": B},
    }
    assert "as a sample can have several" in " ".join(report.notes)


def test_a_name_that_is_given_several_folders_takes_them_in_order(reading):
    files = TARGETS | {"c1/a.png": A, "c1/b.png": B, "c2/a.png": C}
    found = reading(files, images={"control": ["c1", "c2"]})
    assert further(found.samples) == {
        "target/a.jpg": {"control@reference.png": A, "control_2@reference.png": C},
        "target/b.jpg": {"control@reference.png": B},
    }
    assert found.counts == {"samples with no control in c2/": 1}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({}, "it has no source in c1/"),
        ({"c2/b.png": B}, "it has no source in c1/, though c2/ has one"),
        ({"c1/b.png": B, "c1/b.jpg": B}, "both c1/b.jpg and c1/b.png match it"),
        ({"c1/b.png": B, "c1/b_0.png": B}, "both c1/b.png and c1/b_0.png"),
        ({"c1/b_0.png": B, "c1/b_2.png": B}, "c1/b_2.png, and no number 1"),
        ({"c1/b_1.png": B}, "c1/b_1.png, and no number 0"),
        ({"c1/b.png": B[:-30]}, "source: .*(cut|damaged|truncated)"),
        ({"c1/b.mp4": b"x"}, "its source has a video, which must be aligned"),
    ],
)
def test_a_missing_or_doubtful_partner_costs_its_own_sample_and_shifts_no_other(convert, files, cause):
    files, options = TARGETS | {"c1/a_0.png": A, "c2/a.png": C} | files, {"source": ["c1", "c2"]}
    with pytest.raises(WdsgenError, match=f"target/b.jpg: .*{cause}"):
        convert(files, images=options)
    dest = convert({}, images=options, on_error="skip")[1]
    assert further(stored(dest)) == {"target/a.jpg": {"source@reference.png": A, "source_2@reference.png": C}}


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (images("t/a.jpg", "t/a.webp", "c/a.png"), "it and t/a.webp match the same picture"),
        (images("t/a.jpg", "t/a_1.jpg", "c/a_0.png", "c/a_1.png"), "c/a_1.png may be its next picture, or"),
    ],
)
def test_a_partner_that_two_targets_could_have_is_refused(convert, files, cause):
    with pytest.raises(WdsgenError, match=f"t/a.jpg: {cause}"):
        convert(files, images={"source": "c"}, shuffle=False)


def test_stems_that_end_in_a_number_match_as_they_are(reading):
    files = images("t/a.jpg", "t/a_1.jpg") | {"c/a.png": A, "c/a_1.png": B}
    assert reading(files, images={"c": "c"}).column("c@aligned.png") == {"t/a.jpg": A, "t/a_1.jpg": B}


def test_proportions_tell_references_from_one_misfit_among_aligned_pairs(convert, reading):
    found = reading(TARGETS | {"refs/a.jpg": WIDE, "refs/b.jpg": WIDE}, images={"ref": "refs"})
    assert set(found.column("ref@reference.jpg").values()) == {WIDE} and "in proportions" in found.notes
    files = PAIRS | {"target/c.jpg": picture(), "control/c.jpg": WIDE}
    with pytest.raises(WdsgenError, match=r"target/c.jpg: source is 40×8.*--references"):
        convert(files, images={"source": "control"})
    dest = convert({}, references={"source": "control"}, overwrite=True)[1]
    assert stored(dest)["target/a.jpg"]["source@reference.png"] == A


@pytest.mark.parametrize("src", ["", "target"])
def test_a_changed_partner_is_seen_by_a_rerun_and_by_an_update(convert, tmp_path, src):
    options = {"src": src, "images": {"source": "control"}}
    convert(PAIRS, **options)
    assert convert({}, **options)[0].version == 1
    write(tmp_path / "set-source", {"control/b.png": C})
    os.utime(tmp_path / "set-source/control/b.png", (1, 1))
    with pytest.raises(WdsgenError, match="--update"):
        convert({}, **options)
    report, dest = convert({}, update=True, **options)
    assert report.changes == {"added": 0, "replaced": 1, "removed": 0, "unchanged": 1}
    wdsgen.compact(dest, workers=1)
    assert sorted(one["source@aligned.png"] for one in stored(dest).values()) == sorted([A, C])


def test_an_update_follows_a_field_that_turns_into_references_and_gains_more(convert):
    options = {"images": {"source": "control"}, "update": True}
    convert(TARGETS | {"control/a_0.png": A, "control/b_0.png": B}, **options)
    convert({"control/a_1.png": C}, **options)
    report, dest = convert({"control/b_1.png": A, "control/b_2.png": C}, **options)
    assert report.changes["unchanged"] == 1
    wdsgen.compact(dest, workers=1)
    found = {origin: list(one.values()) for origin, one in further(stored(dest)).items()}
    assert {origin: sorted(own) for origin, own in found.items()} == {
        "target/a.jpg": sorted([A, C]),
        "target/b.jpg": sorted([A, B, C]),
    }


@pytest.mark.parametrize(
    "files",
    [
        PAIRS,
        images("control/a.jpg", "control/b.jpg", "target/a.jpg", "target/b.jpg"),
        images("before/a.jpg", "before/b.jpg", "after/a.jpg", "after/b.jpg"),
        TARGETS | images("control_1/a.jpg", "control_1/b.jpg", "control_2/a.jpg", "control_2/b.jpg"),
        TARGETS | images("sketches/a.jpg", "sketches/b.jpg"),
    ],
)
def test_without_a_flag_a_warning_gives_the_command_that_makes_pairs(reading, tmp_path, files):
    command = reading(files).warnings.partition("run: wdsgen ")[2].splitlines()[0]
    assert main([*shlex.split(command.replace("DEST", str(tmp_path / "set"))), "--workers=1"]) == 0
    pairs = further(stored(tmp_path / "set"))
    assert len(pairs) == 2 and all(pairs.values())
    assert all(name.startswith(("target/", "after/")) for name in pairs)


def test_class_folders_with_the_same_stems_draw_no_warning(reading):
    assert not reading(images("cat/1.jpg", "cat/2.jpg", "dog/1.jpg", "dog/2.jpg")).warnings


LISTED = images("a.jpg", "b.jpg") | {"in/0.png": A, "in/1.png": B, "in/2.png": C}
ALIGNED = {"a.jpg": {"x@aligned.png": A}, "b.jpg": {"x@aligned.png": B}}
SEVERAL = {"a.jpg": {"x@reference.png": A, "x_2@reference.png": C}, "b.jpg": {"x@reference.png": B}}
ROWS = {
    "ControlNet": (
        "conditioning_image",
        [
            {"image": "a.jpg", "conditioning_image": "in/0.png", "text": "a"},
            {"image": "b.jpg", "conditioning_image": "in/1.png", "text": "b"},
        ],
        ALIGNED,
    ),
    "ControlNet's own": (
        "source",
        [
            {"source": "in/0.png", "target": "a.jpg", "prompt": "a"},
            {"source": "in/1.png", "target": "b.jpg", "prompt": "b"},
        ],
        ALIGNED,
    ),
    "InstructPix2Pix": (
        "input_image",
        [
            {"input_image": "in/0.png", "edited_image": "a.jpg", "edit_prompt": "a"},
            {"input_image": "in/1.png", "edited_image": "b.jpg", "edit_prompt": "b"},
        ],
        ALIGNED,
    ),
    "MagicBrush": (
        "source_img",
        [
            {"source_img": "in/0.png", "target_img": "a.jpg", "instruction": "a"},
            {"source_img": "in/1.png", "target_img": "b.jpg", "instruction": "b"},
        ],
        ALIGNED,
    ),
    "a list": (
        "refs",
        [
            {"file_name": "a.jpg", "refs_file_names": ["in/0.png", "in/2.png"], "text": "a"},
            {"file_name": "b.jpg", "refs_file_names": ["in/1.png"], "text": "b"},
        ],
        SEVERAL,
    ),
    "musubi": (
        "control_path",
        [
            {
                "image_path": "a.jpg",
                "control_path_1": "in/2.png",
                "control_path_0": "in/0.png",
                "caption": "a",
            },
            {"image_path": "b.jpg", "control_path": "in/1.png", "caption": "b"},
        ],
        SEVERAL,
    ),
}


@pytest.mark.parametrize("layout", ROWS)
def test_a_tables_column_gives_the_partners(reading, layout):
    column, rows, expected = ROWS[layout]
    found = reading(LISTED | {"metadata.jsonl": jsonl(rows)}, images={"x": column})
    assert further(found.samples) == expected and found.column("caption.txt") == {"a.jpg": "a", "b.jpg": "b"}
    assert "in/0.png" not in found.warnings and "--images" not in found.warnings
    flags = reading({}).warnings.partition("their targets, add ")[2].partition(" to the command")[0]
    advised = reading({}, images=shlex.split(flags)[1::2])
    assert [list(one.values()) for one in further(advised.samples).values()] == [
        list(one.values()) for one in expected.values()
    ]


def test_a_column_of_controls_draws_one_warning_though_their_folder_tells_too(reading):
    rows = [{"target": f"target/{name}.jpg", "source": f"source/{name}.jpg", "prompt": name} for name in "ab"]
    files = images(*(row[side] for row in rows for side in ("source", "target")))
    warnings = reading(files | {"prompt.json": jsonl(rows)}).warnings
    assert warnings.count("--images") == 1 and "--side-images" not in warnings


@pytest.mark.parametrize("table", ["metadata.csv", "captions.csv"])
def test_a_list_in_a_csv_is_read_and_a_bad_cell_costs_its_row(convert, table):
    lines = ["image_path,caption,refs", "a.jpg,a,\"['in/0.png', 'in/2.png']\"", "b.jpg,b,in/1.png"]
    lines += ["c.jpg,c,", "d.jpg,d,in/9.png", "e.jpg,e,\"['', 'in/0.png']\""]
    files = LISTED | images("c.jpg", "d.jpg", "e.jpg") | {table: "\n".join(lines)}
    dest = convert(files, images={"x": "refs"}, on_error="skip")[1]
    assert further(stored(dest)) == SEVERAL
    assert skipped(dest) == {
        "c.jpg": "it has no x in refs",
        "d.jpg": "its refs is 'in/9.png', and there is no such image",
        "e.jpg": "item 1 of its refs is empty, and a later one is not",
    }


@pytest.mark.parametrize("layout", ROWS)
def test_a_parquet_column_gives_the_partners(reading, tmp_path, layout):
    def embedded(value):
        if isinstance(value, list):
            return list(map(embedded, value))
        return {"bytes": LISTED[value], "path": None} if value in LISTED else value

    column, rows, expected = ROWS[layout]
    columns = {key: [embedded(row.get(key)) for row in rows] for row in rows for key in row}
    pq.write_table(pa.table(columns), tmp_path / "train.parquet")
    found = read(tmp_path / "train.parquet", images={"x": column})
    assert list(further(found.samples).values()) == list(expected.values()) and not found.warnings
    assert [(one["jpg"], one["caption.txt"]) for one in found.samples.values()] == [
        (LISTED["a.jpg"], "a"),
        (LISTED["b.jpg"], "b"),
    ]
    assert column in read(tmp_path / "train.parquet").warnings.partition("--images")[2]


def test_a_parquet_row_with_a_gap_is_unusable(convert, tmp_path):
    table = pa.table({"image": [A, A, A], "text": list("abc"), "c_0": [B, None, None], "c_1": [C, C, None]})
    pq.write_table(table, write(tmp_path / "set-source", {"README.md": ""}) / "0.parquet")
    dest = convert({}, images={"c": "c"}, on_error="skip")[1]
    assert list(further(stored(dest)).values()) == [{"c@reference.png": B, "c_2@reference.png": C}]
    assert list(skipped(dest).values()) == ["it has c_1, and no number 0 before it", "it has no c in c"]


@pytest.mark.parametrize("src", ["", "dataset.toml"])
def test_kohyas_conditioning_data_dir_is_stored(reading, src):
    toml = "[[datasets]]\n[[datasets.subsets]]\nimage_dir = 'target'\nconditioning_data_dir = 'control'"
    found = reading(PAIRS | {"dataset.toml": toml}, src)
    assert found.column("conditioning_image@aligned.png") == {"target/a.jpg": A, "target/b.jpg": B}
    assert found.kind == "kohya" and not found.warnings


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"images": ["control/"]}, "takes NAME=FOLDER or NAME=COLUMN"),
        ({"images": {"mask": "control"}}, "batch key of something else"),
        ({"images": {"source": "nowhere"}}, "'nowhere' names no folder"),
        ({"images": {"source": "{src}"}}, "holds the targets themselves"),
        ({"images": {"x": "control"}, "references": {"x": "control"}}, "Both --images and --references"),
        ({"images": {"x_2": "control"}, "references": {"x": "control"}}, "also the batch key of one of x's"),
    ],
)
def test_a_wrong_option_stops_even_a_run_that_skips(convert, tmp_path, options, message):
    options = json.loads(json.dumps(options).replace("{src}", str(tmp_path / "set-source")))
    with pytest.raises(WdsgenError, match=message):
        convert(PAIRS, on_error="skip", **options)
