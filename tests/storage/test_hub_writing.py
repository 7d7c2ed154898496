"""Writing to a stand-in for the Hugging Face Hub, and the card that goes with a set."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

import wdsgen
from tests.servers import Hub, Refuse
from tests.servers.proxy import Lose
from tests.storage.helpers import first
from wdsgen import WdsgenError, WdsgenWarning
from wdsgen.storage.hub import backend, waiting
from wdsgen.storage.hub.urls import split_repository
from wdsgen.storage.location import Location

constants = pytest.importorskip("huggingface_hub.constants")
yaml = pytest.importorskip("yaml")

pytestmark = pytest.mark.filterwarnings("ignore:Use .content=:DeprecationWarning")  # in the library

SMALL = {"shard_size": "12KB", "workers": 1}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_XET", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository" / ".gitattributes").write_text("\n")
    with Hub(tmp_path / "repository") as server:
        yield server


@pytest.fixture
def photos(tmp_path):
    folder, random = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    for number in range(24):
        Image.fromarray(random.integers(0, 255, (32, 32, 3), np.uint8)).save(folder / f"{number}.png")
        (folder / f"{number}.txt").write_text(f"picture {number}")
    return folder


def is_commit(request):
    return "/commit/" in request.path


def tars(folder):
    return {one.relative_to(folder): one.read_bytes() for one in folder.glob("[!.]*/*.tar")}


def write(hub, folder="", split="train", captions=("a", "b"), **options):
    with wdsgen.Writer(f"{hub.url}/{folder}", split=split, storage_options=hub.options, **options) as writer:
        for caption in captions:
            writer.write({"__key__": caption, "caption.txt": caption})


def card(hub):
    _, front, text = (hub.folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front), text


@pytest.mark.parametrize("workers", [1, 2])
def test_a_conversion_takes_five_commits_and_gives_the_tars_that_it_does_on_disk(
    hub, photos, tmp_path, workers
):
    wdsgen.convert(photos, hub.url, storage_options=hub.options, **SMALL | {"workers": workers})
    assert wdsgen.convert(photos, tmp_path / "set", **SMALL).shards > 5
    assert tars(hub.folder) == tars(tmp_path / "set") and len(hub.commits) == 5
    assert not [
        name for name in hub.files() if name.startswith(".wdsgen/") and name.endswith((".tar", ".receipt"))
    ]


@pytest.mark.filterwarnings("ignore:The git history")
def test_each_change_takes_a_few_commits_and_does_what_it_does_on_disk(hub, photos, tmp_path):
    local = tmp_path / "set"
    wdsgen.convert(photos, local, **SMALL)
    wdsgen.convert(photos, hub.url, storage_options=hub.options, **SMALL)
    keys = [row["key"] for row in wdsgen.ls(local)]
    (photos / "0.txt").write_text("another caption")
    (table := tmp_path / "scores.csv").write_text("key,rating\n" + "".join(f"{key},1\n" for key in keys))
    changes = [
        lambda url, **options: wdsgen.convert(photos, url, update=True, **SMALL, **options),
        lambda url, **options: wdsgen.add(url, table, **options),
        lambda url, **options: wdsgen.remove(url, keys=keys[:9], **options),
        lambda url, **options: wdsgen.remove(url, keys=keys[9:14], erase=True, **options),
        lambda url, **options: wdsgen.compact(url, workers=1, **options),
        lambda url, **options: wdsgen.revert(url, 2, **options),
        lambda url, **options: wdsgen.compact(url, prune=True, workers=1, **options),
        lambda url, **options: wdsgen.convert(
            photos, url, overwrite=True, shard_size="20KB", workers=1, **options
        ),
    ]
    for change in changes:
        before = len(hub.commits)
        assert change(hub.url, storage_options=hub.options).samples == change(local).samples
        assert len(hub.commits) - before <= 5 and tars(hub.folder) == tars(local)
        wdsgen.verify(hub.folder)


def test_limits_on_a_commit_and_on_memory_are_kept(hub, photos, tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "MOST_FILES", 7)
    monkeypatch.setattr(waiting, "MOST_BYTES", 20_000)
    monkeypatch.setattr(backend, "SMALL", 12_000)
    wdsgen.convert(photos, hub.url, storage_options=hub.options, **SMALL)
    wdsgen.convert(photos, tmp_path / "set", **SMALL)
    assert max(hub.commits) == 7 and tars(hub.folder) == tars(tmp_path / "set")


def test_a_run_that_is_cut_off_goes_on_from_its_last_commit(hub, photos, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(WdsgenError, match="write access"):
        patch.setattr(waiting, "MOST_FILES", 4)
        hub.front.faults = lambda request: (
            Refuse(403) if len(hub.commits) == 3 and is_commit(request) else None
        )
        wdsgen.convert(photos, hub.url, storage_options=hub.options, **SMALL)
    hub.front.faults = None
    assert wdsgen.convert(photos, hub.url, storage_options=hub.options, **SMALL).reused == 4
    assert len(wdsgen.Dataset(hub.folder)) == 24


@pytest.mark.parametrize("fault", [Lose(), Refuse(409), Refuse(412)])
def test_every_commit_survives_a_fault(hub, waits, fault):
    write(hub)
    seen = []
    hub.front.faults = lambda one: (
        fault if is_commit(one) and not seen.append(one) and len(seen) % 2 else None
    )
    for caption in "cd":
        write(hub, captions=[caption], overwrite=True)
    assert wdsgen.Dataset(hub.folder).version == 3 and [one["key"] for one in wdsgen.ls(hub.folder)] == ["d"]
    assert len(tars(hub.folder)) == 1 and waits
    wdsgen.verify(hub.folder)


def test_the_limit_on_commits_is_waited_out(hub, waits):
    words = {"error": "You have exceeded the rate limit. You can retry this action in 3 minutes."}
    hub.front.faults = first(Refuse(429, body=json.dumps(words).encode()), when=is_commit)
    with pytest.warns(WdsgenWarning, match="too many commits"):
        write(hub)
    assert len(waits) == 1 and 180 <= waits[0] < 190


def test_a_rival_that_commits_just_before_us_keeps_its_version(hub, waits):
    def rival(request):
        if is_commit(request) and not hub.commits:
            (hub.folder / "version").write_bytes(b"theirs")
            hub.commits.append(1)

    hub.front.faults = rival
    assert not Location(f"{hub.url}/version", hub.options).write_if_absent(b"ours")
    assert hub.files()["version"] == b"theirs"


def test_a_missing_repository_is_named_to_a_reader_and_created_private_for_a_writer(hub):
    (hub.folder / ".gitattributes").unlink()
    hub.folder.rmdir()
    with pytest.raises(WdsgenError, match=r"no such repository.*HF_TOKEN"):
        wdsgen.Dataset(hub.url, storage_options=hub.options)
    assert hub.created is None
    with pytest.warns(WdsgenWarning, match="created as a private one"):
        write(hub)
    assert hub.created["visibility"] == "private" and len(wdsgen.Dataset(hub.folder)) == 2
    with pytest.raises(WdsgenError, match="no such revision"):
        wdsgen.Dataset(f"{hub.url}@other", storage_options=hub.options)


def test_an_erasure_names_the_history_and_its_cure(hub):
    write(hub)
    with pytest.warns(WdsgenWarning, match="git history"):
        report = wdsgen.remove(hub.url, keys=["a"], erase=True, storage_options=hub.options)
    assert "super_squash_history" in report.notes[-1]


def test_load_dataset_opens_each_set_by_the_card(hub, tmp_path):
    pytest.importorskip("datasets")
    folder = "sets/[b]: <i>_x_"
    write(hub)
    write(hub, split="held-out", captions="c")
    write(hub, folder, split="all", captions="de")
    assert "<i>" not in card(hub)[1] and "[b]" not in card(hub)[1]
    program = (
        "import datasets, json, sys; path = sys.argv[1]\n"
        "names = None, datasets.get_dataset_config_names(path)[1]\n"
        "sets = [datasets.load_dataset(path, name) for name in names]\n"
        "print(json.dumps([{name: list(rows['caption.txt']) for name, rows in one.items()} for one in sets]))"
    )
    env = os.environ | {
        "HF_HUB_OFFLINE": "1",
        "HF_ENDPOINT": hub.front.url,
        "HF_HOME": str(tmp_path / "home"),
    }
    printed = subprocess.check_output(
        [sys.executable, "-c", program, hub.folder], env=env | {"USE_TORCH": "0"}
    )
    assert json.loads(printed) == [{"train": ["a", "b"], "held_out": ["c"]}, {"all_": ["d", "e"]}]


def test_the_card_stays_current_and_keeps_what_the_user_adds(hub):
    readme = hub.folder / "README.md"
    readme.write_text("---\nlicense: mit\n---\n")
    write(hub)
    readme.write_text(readme.read_text() + "\nMy own words.\n")
    wdsgen.remove(hub.url, keys=["a"], storage_options=hub.options)
    assert "| train | 1 |" in card(hub)[1] and "removed samples" in card(hub)[1]
    wdsgen.compact(hub.url, workers=1, storage_options=hub.options)
    metadata, text = card(hub)
    assert "removed samples" not in text and text.endswith("My own words.\n") and metadata["license"] == "mit"


@pytest.mark.parametrize("own", ["# Mine\n", "---\ntags: [cats]\n---\n", "---\n[\n---\n", None])
def test_a_card_that_the_user_wrote_or_changed_is_left_alone(hub, own):
    write(hub)
    readme = hub.folder / "README.md"
    readme.write_text(own := own or readme.read_text().replace("Contents", "Cats"))
    with pytest.warns(WdsgenWarning, match="wdsgen compact"):
        wdsgen.remove(hub.url, keys=["a"], storage_options=hub.options)
    assert readme.read_text() == own


@pytest.mark.parametrize("top", ["datasets/a/b", "a/b", "datasets/a/b@v1", "datasets/a/b@refs/pr/3"])
def test_a_url_is_split_as_the_library_does(top):
    from huggingface_hub import parse_hf_uri

    for url in (f"hf://{top}", f"hf://{top}/x@y/z"):
        assert split_repository(url) == (f"hf://{top}", parse_hf_uri(url).path_in_repo)


def test_writers_that_append_at_once_all_keep_their_samples(hub):
    def append(caption):
        options = hub.options | {"read_timeout": 20 + ord(caption)}  # a backend of its own, as in a process
        with wdsgen.Writer(hub.url, append=True, storage_options=options) as writer:
            writer.write({"__key__": caption, "caption.txt": caption})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(append, "abc"))
    assert sorted(one["key"] for one in wdsgen.ls(hub.folder)) == ["a", "b", "c"]
    assert len(tars(hub.folder)) == 3 and "| train | 3 |" in card(hub)[1]


def test_ranks_see_each_others_files(hub):
    for rank, caption in enumerate("ab"):
        options = hub.options | {"read_timeout": 20 + rank}
        with wdsgen.Writer(hub.url, rank=rank, world_size=2, storage_options=options) as writer:
            writer.write({"__key__": caption, "caption.txt": caption})
    assert [one["key"] for one in wdsgen.ls(hub.folder)] == ["a", "b"] and len(hub.commits) == 5 + 2 * 2
