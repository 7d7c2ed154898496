"""Nothing that wdsgen stores or says names a folder above the source."""

import json
import shutil

import pytest
import torch
import wids

import wdsgen
from tests.pictures import scene
from tests.sets import numbered, write
from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, decode
from wdsgen.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

PRIVATE = ("alice", "big client")


@pytest.fixture
def home(tmp_path, monkeypatch):
    folder = tmp_path.joinpath(*PRIVATE)
    for name in ("photos", "control"):
        (folder / name).mkdir(parents=True)
        for number in range(3):
            scene(32, 32, seed=number).save(folder / name / f"{number}.png")
    for number in range(3):
        (folder / f"photos/{number}.txt").write_text(f"photo {number}")
    monkeypatch.chdir(folder)
    return folder


def leaks(text):
    return [name for name in PRIVATE if name in str(text)]


def leaks_in(folder):
    found = {path.name: leaks(path.read_bytes()) for path in folder.rglob("*") if path.is_file()}
    assert found
    return {name: words for name, words in found.items() if words}


@pytest.mark.parametrize("is_absolute", [False, True])
def test_a_set_names_no_folder_above_its_inputs(home, is_absolute):
    start = f"{home}/" if is_absolute else ""
    (home / "control/2.png").unlink()
    (home / "photos/broken.png").write_text("no picture")
    images = {"source": f"{start}control"}
    report = wdsgen.convert(f"{start}photos", f"{start}set", images=images, on_error="skip", workers=1)
    assert (report.samples, report.skipped) == ({"train": 2}, 2)
    (home / "scores.csv").write_text("origin,q\n0.png,1\n")
    wdsgen.add(f"{start}set", f"{start}scores.csv", on="origin")
    wdsgen.convert(f"{start}photos", f"{start}set", images=images, on_error="skip", workers=1, update=True)
    wdsgen.merge([f"{start}set"], f"{start}merged", workers=1)
    shutil.make_archive("photos", "zip", "photos")
    wdsgen.convert(f"{start}photos.zip", f"{start}zipped", on_error="skip", workers=1)
    assert not any(leaks_in(home / name) for name in ("set", "merged", "zipped"))


def test_an_encoded_set_names_no_folder_above_its_model_and_is_updated_without_it(home, monkeypatch):
    diffusers = pytest.importorskip("diffusers")
    vae = diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=4)
    vae.save_pretrained("vae")
    wdsgen.encode("photos", "by-name", vae="vae", size=16)
    wdsgen.encode("photos", "loaded", vae=diffusers.AutoencoderKL.from_pretrained(home / "vae"), size=16)
    assert not leaks_in(home / "by-name") and not leaks_in(home / "loaded")
    monkeypatch.setattr(diffusers.AutoencoderKL, "from_pretrained", None)
    assert wdsgen.encode("photos", "by-name", vae="vae", size=16, update=True).version == 1


def test_an_index_finds_its_tars_by_a_relative_path_and_moves_with_them(home, tmp_path):
    shutil.copytree(write(tmp_path / "written", numbered(4)) / "train", home / "tars")
    wdsgen.index("tars", index_url="indexes/a", workers=1)
    assert not leaks_in(home / "indexes")
    moved = shutil.move(home, tmp_path / "moved")
    assert [sample["cls"] for sample in Dataset(f"{moved}/indexes/a")] == [0, 1, 2, 3]
    assert len(wids.ShardListDataset(f"{moved}/indexes/a/.wdsgen/train.wids.json", transformations=[])) == 4


def test_a_change_to_a_set_of_the_last_release_drops_its_paths(tmp_path, request):
    root = shutil.copytree(request.path.parent / "format_2_updates/sets/captioned", tmp_path / "set")
    assert "/data/sources" in (root / ".wdsgen/manifest.json").read_text()
    wdsgen.remove(root, where='origin == "1.jpg"')
    assert "/data/sources" not in (root / ".wdsgen/manifest.json").read_text()


@pytest.mark.parametrize(
    "command",
    [
        "convert photos set",
        "convert photos/*.png set",
        "convert nothing set",
        "convert control photos",
        "convert photos set --images source=missing",
        "inspect made",
        "inspect photos",
        "history made",
        "verify made",
        "add made missing.csv",
        "index photos",
    ],
)
def test_a_command_shows_paths_as_they_were_typed(home, capsys, command):
    wdsgen.convert("photos", "made", workers=1)
    main([*command.split(), *(["--workers", "1"] if command.startswith("convert") else [])])
    said = "".join(capsys.readouterr())
    assert said and not leaks(said)


def test_a_path_from_the_home_folder_is_shown_so(home, monkeypatch):
    monkeypatch.setenv("HOME", str(home))
    with pytest.raises(WdsgenError, match=r"^~/nothing does not exist"):
        wdsgen.convert("~/nothing", "set")


def test_a_state_names_no_folder(home):
    wdsgen.encode(home / "photos", home / "set", vae=torch.nn.PixelUnshuffle(8), size=16)
    loader = Loader(home / "set", bucket_batch(1), decode())
    next(iter(loader))
    assert not leaks(json.dumps(loader.state_dict()))
