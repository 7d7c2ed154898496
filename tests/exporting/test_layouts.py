"""`folder` and `imagefolder`: what trainers find there, and what `convert` makes of it again."""

import io
import json
import shutil
import tarfile
import tomllib
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.pictures import as_a_camera_stores, encoded, psnr, scene
from tests.servers.files import http_server
from tests.sets import files, plain, write
from wdsgen.cli.main import main
from wdsgen.read.reader import SampleReader

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

TESTS = Path(__file__).parents[1]
LAYOUTS = ("folder", "imagefolder")
KINDS = ("webdataset", "captioned", "videos", "paired_folders", "coco", "a_set", "parquet", "classes")
KINDS += ("captions-csv", "preferences", "kohya", "table")
FROZEN = [f"format_2_updates/sets/{kind}" for kind in KINDS] + ["format_2/edits", "first_release/plain"]


def picture(seed, kind="JPEG", size=(32, 24)):
    return encoded(scene(*size, seed), kind)


def converted(source, contents, **options):
    for name, data in contents.items():
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    wdsgen.convert(source, source.with_name("set"), workers=1, **options)
    return source.with_name("set")


def samples(root):
    """All that an export keeps of a set, in an order that does not depend on keys."""
    found = []
    for split in json.loads((root / ".wdsgen/manifest.json").read_text())["splits"]:
        table = wdsgen.Dataset(root, split)._table
        columns = {name: table.index.column(name) for name in ("repeats", "preferred")}
        for number, raw in enumerate(table.reader.scan()):
            own = {name: one for name, one in raw.items() if name == "is_reg.npy" or ".npy" not in name}
            own = {name: plain(one) for name, one in own.items() if name != "__key__"}
            own |= {name: int(column[number]) for name, column in columns.items() if column is not None}
            if "json" in own:
                own["json"] = json.loads(raw["json"])
            found.append(own | {"split": split, "classes": table.manifest.classes})
    return sorted(found, key=lambda one: repr(sorted(one.items())))


def round_trip(root, folder, to):
    report = wdsgen.export(root, folder / to, to=to)
    wdsgen.convert(folder / to, folder / f"{to}-again", workers=1)
    assert samples(folder / f"{to}-again") == samples(root)
    return report


def loaded(folder, tmp_path, **options):
    return datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"), **options)


@pytest.fixture
def rich(tmp_path):
    """Everything at once, with names that mislead `datasets` and metadata that differs between splits."""
    rows, contents = [], {}
    for i, name in enumerate(
        ["Cat/a.jpg", "cat/A.jpg", "cat/a.png", "test_tube/val_1.jpg", "x.jpg/b.jpg", "x.jpg.jpg"]
    ):
        row = {"file_name": name, "text": f"line {i}\n\nand  é{{b|c}}", "split": "val" if i == 5 else "train"}
        row |= {
            "label": "ab"[i % 2],
            "depth": f"d/{i}.png",
            "style": [f"d/{n}.png" for n in range(1 + i % 2)],
        }
        if i < 3:
            row |= {"mask_path": f"m/{i}.png", "scores": {"nice": i / 2}, "by": "me", "odd": [i, "x"][i % 2]}
        if i in (2, 5):
            row["late"] = i
        if i == 1:
            row["captions"] = ["another", "a third"]
        contents |= {name: picture(i), f"d/{i}.png": picture(10 + i, "PNG")}
        contents[f"m/{i}.png"] = encoded(scene(32, 24, 20 + i).convert("L"), "PNG")
        rows.append(json.dumps(row))
    contents["metadata.jsonl"] = "\n".join(rows)
    return converted(tmp_path / "src", contents, images={"depth": "depth"}, references={"style": "style"})


@pytest.fixture
def captioned(tmp_path):
    contents = {f"{name}.jpg": picture(i) for i, name in enumerate("abcd")}
    return converted(tmp_path / "src", contents | {f"{name}.txt": f"an {name}" for name in "abcd"})


@pytest.mark.parametrize("name", FROZEN)
def test_converting_an_export_of_a_released_set_gives_its_samples(tmp_path, name):
    for to in LAYOUTS:
        round_trip(TESTS / name, tmp_path, to)


@pytest.mark.parametrize("to", LAYOUTS)
def test_converting_an_export_gives_everything_back(rich, tmp_path, to):
    round_trip(rich, tmp_path, to)
    names = list(files(tmp_path / to))
    assert len({name.lower() for name in names}) == len(names)
    folders = {name.rpartition("/")[0] for name in names}
    assert len({name.lower() for name in folders}) == len(folders)


def test_trainers_find_only_training_pictures_with_captions_of_one_line(rich, tmp_path):
    wdsgen.export(rich, out := tmp_path / "out")
    trained = {one["jpg"]: one for one in samples(rich) if one["split"] == "train"}
    pictures = [path for path in (out / "train").rglob("*") if path.suffix in (".jpg", ".png", ".webp")]
    assert sorted(path.read_bytes() for path in pictures) == sorted(trained)
    (dataset,) = tomllib.loads((out / "kohya.toml").read_text())["datasets"]
    seen = []
    for subset in dataset["subsets"]:
        masks = {path.stem: path.read_bytes() for path in Path(subset["conditioning_data_dir"]).iterdir()}
        for path in Path(subset["image_dir"]).glob("*.jpg"):
            seen.append(path)
            sample = trained[path.read_bytes()]
            assert masks.pop(path.stem) == sample["loss_mask.png"]
            control = out / "controls/depth" / path.relative_to(out).with_suffix(".png")
            assert control.read_bytes() == sample["depth@aligned.png"]
            assert (
                path.with_suffix(".txt").read_text()
                == sample["caption.txt"].decode().replace("\n\n", " ") + "\n"
            )
            if subset.get("enable_wildcard"):
                lines = path.with_suffix(subset["caption_extension"]).read_text().splitlines()
                assert lines == ["line 1 and  é{{b|c}}", "another", "a third"]
        assert not masks
    assert sorted(seen) == sorted(pictures)
    assert sum("enable_wildcard" in subset for subset in dataset["subsets"]) == 1


def test_kohyas_folders_come_back_under_their_names(tmp_path):
    contents = {"img/3_sks dog/a.jpg": picture(0), "img/3_sks dog/a.txt": "a", "reg/1_dog/b.jpg": picture(1)}
    root = converted(tmp_path / "src", contents, kind="kohya")
    round_trip(root, tmp_path, "folder")
    assert {"train/3_sks dog/a.jpg", "train/3_sks dog/a.txt", "reg/3_dog/b.jpg"} < files(
        tmp_path / "folder"
    ).keys()
    wdsgen.convert(tmp_path / "folder/kohya.toml", tmp_path / "as-kohya", workers=1)
    assert samples(tmp_path / "as-kohya") == samples(root)


def test_datasets_reads_the_splits_and_columns(rich, tmp_path):
    wdsgen.export(rich, out := tmp_path / "out", to="imagefolder")
    found = loaded(out, tmp_path)
    assert {name: len(split) for name, split in found.items()} == {"train": 5, "validation": 1}
    for row in (*found["train"], *found["validation"]):
        i = int(row["text"][5])
        assert (
            row["text"] == f"line {i}\n\nand  é{{b|c}}"
            and row["label_name"] == "ab"[row["label"]] == "ab"[i % 2]
        )
        assert np.array_equal(row["image"], Image.open(io.BytesIO(picture(i))))
        assert np.array_equal(row["depth"], scene(32, 24, 10 + i))
        assert len(row["style"]) == 1 + i % 2 and len(row["captions"]) == (3 if i == 1 else 1)
        assert (json.loads(row["nice"]), row["by"]) == ((i / 2, "me") if i < 3 else (None, ""))
        assert row["late"] == (i if i in (2, 5) else None)
        assert (np.min(row["loss_mask"]) == 255) == (i >= 3)
    for options in ({"data_dir": str(out / "train")}, {"data_files": {"train": f"{out}/train/**"}}):
        assert loaded("imagefolder", tmp_path, **options).num_rows == {"train": 5}


@pytest.mark.parametrize("to", LAYOUTS)
def test_a_second_export_reads_and_writes_only_what_has_changed(captioned, tmp_path, monkeypatch, to):
    out, read, gather = tmp_path / "out", [], SampleReader.gather
    wdsgen.export(captioned, out, to=to)
    keys = {one["caption"]: one["__key__"] for one in wdsgen.Dataset(captioned)}
    wdsgen.edit(captioned, {keys["an a"]: {"caption": "edited"}})
    wdsgen.remove(captioned, keys=[keys["an b"]])
    monkeypatch.setattr(
        SampleReader,
        "gather",
        lambda self, at, *rest: (read.extend(at.keys.tolist()), gather(self, at, *rest)),
    )
    changes = wdsgen.export(captioned, out, to=to).changes
    assert read == [keys["an a"].encode()]
    assert (changes["written"], changes["deleted"]) == (2, 2 if to == "folder" else 1)
    assert not any(b"an b" in data for data in files(out).values())
    assert list(wdsgen.export(captioned, out, to=to).changes) == ["unchanged"] and len(read) == 1
    (lost := next(out.rglob("c.jpg"))).unlink()
    assert wdsgen.export(captioned, out, to=to).changes["written"] == 1 and lost.read_bytes() == picture(2)
    wdsgen.convert(out, tmp_path / "again", workers=1)
    assert samples(tmp_path / "again") == samples(captioned)


@pytest.mark.parametrize("to", LAYOUTS)
def test_convert_takes_the_changes_that_were_made_to_an_export(captioned, tmp_path, to):
    wdsgen.export(captioned, out := tmp_path / "out", to=to)
    folder = next(out.rglob("a.jpg")).parent
    (folder / "b.jpg").unlink()
    (out / "stray.jpg").write_bytes(picture(5))
    (folder / "e.jpg").write_bytes(picture(4))
    if to == "folder":
        (folder / "a.txt").write_text("edited")
        (folder / "e.txt").write_text("new")
    else:
        table = folder / "metadata.jsonl"
        table.write_text(
            table.read_text().replace("an a", "edited") + '{"file_name": "e.jpg", "text": "new"}'
        )
    with pytest.warns(wdsgen.WdsgenWarning, match="e.jpg"):
        assert "stray.jpg" in str(wdsgen.convert(out, tmp_path / "again", workers=1).notes)
    found = {one["caption.txt"]: one["jpg"] for one in samples(tmp_path / "again")}
    assert found == {b"edited": picture(0), b"an c": picture(2), b"an d": picture(3), b"new": picture(4)}


def test_added_scores_are_exported_unless_they_are_pending(captioned, tmp_path):
    wdsgen.add(
        captioned, lambda batch: {"length": [len(text) for text in batch["caption"]]}, fields=["caption"]
    )
    wdsgen.export(captioned, tmp_path / "out", to="imagefolder")
    assert list(loaded(tmp_path / "out", tmp_path)["train"]["length"]) == [4] * 4
    wdsgen.convert(tmp_path / "out", tmp_path / "again", workers=1)
    assert len(wdsgen.Dataset(tmp_path / "again", where="length == 4")) == 4
    wdsgen.edit(captioned, {wdsgen.Dataset(captioned)[0]["__key__"]: {"caption": "edited"}})
    with pytest.raises(wdsgen.WdsgenError, match=r"length of 1 sample .* pending.*wdsgen update"):
        wdsgen.export(captioned, tmp_path / "refused")
    assert not (tmp_path / "refused").exists()


def test_a_set_of_latents_is_refused_with_the_cure(tmp_path):
    with pytest.raises(wdsgen.WdsgenError, match="--keep-images"):
        wdsgen.export(TESTS / "format_2_updates/sets/encoded", tmp_path)


def test_a_remote_set_gives_the_same_files(rich, tmp_path):
    wdsgen.export(rich, out := tmp_path / "out")
    local = files(out)
    shutil.rmtree(out)
    with http_server(rich) as server:
        wdsgen.export(server.url, out)
    assert files(out) | {".wdsgen-export": b""} == local | {".wdsgen-export": b""}


def test_pictures_in_indexed_tars_become_upright_and_readable(tmp_path):
    shown = scene(32, 24)
    members = {"a.jpg": picture(0, "PNG"), "b.jpg": picture(0, "TIFF")}
    members["c.jpg"] = encoded(as_a_camera_stores(shown, 6), "JPEG", 6, quality=98)
    (tmp_path / "set").mkdir()
    with tarfile.open(tmp_path / "set/0.tar", "w") as tar:
        for name, data in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    wdsgen.index(tmp_path / "set", workers=1)
    wdsgen.export(tmp_path / "set", tmp_path / "out")
    for name in "abc":
        with Image.open(tmp_path / f"out/train/1_images/{name}.png") as image:
            assert image.format == "PNG" and psnr(image, shown) > 25


def test_the_command_selects_and_names_samples_by_their_keys(tmp_path, capsys):
    rows = [{"__key__": f"k{i}", "jpg": picture(i), "json": {"n": i}} for i in range(3)]
    write(tmp_path / "set", rows)
    assert main(["export", f"{tmp_path}/set", f"{tmp_path}/out", "--where", "n > 0"]) == 0
    assert "2 samples" in capsys.readouterr().out
    assert files(tmp_path / "out/train") == {f"1_images/k{i}.jpg": picture(i) for i in (1, 2)}
