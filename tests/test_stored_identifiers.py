"""Hashes, keys and seeds that users have stored mean the same in every later release.

`format_2_updates/` is frozen: wdsgen 0.2 made its `sets/` from its `sources/`, and its `draws.json`. If a
test here fails, a user's next update would encode the whole set again, or a resumed run would draw otherwise.
"""

import json
import os
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

import pyarrow.parquet as pq
import pytest

import wdsgen
from tests.format_2_updates import models
from wdsgen import Dataset, Loader, bucket_batch, decode
from wdsgen.runtime.stable import stable_form

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

FROZEN = Path(__file__).parent / "format_2_updates"
MODELS = {"vae": models.vae, "text_encoder": models.text_encoder}
CALLS = {
    "classes": ("classes", {"split": "train=0.7,val=0.3", "seed": 3}),
    "captioned": ("captioned", {"max_side": 64, "shuffle": False}),
    "table": ("table", {"images": {"source": "before"}}),
    "paired folders": ("pairs", {"references": ["style=style/"]}),
    "captions-csv": ("csv", {}),
    "coco": ("coco", {}),
    "kohya": ("kohya", {}),
    "hdf5": ("hdf5", {"image_format": "jpg", "latent_scale": 0.5}),
    "parquet": ("parquet", {"images": ["source=before"]}),
    "preferences": ("preferences", {}),
    "fastvideo": ("fastvideo", {}),
    "webdataset": ("tars", {}),
    "latent-shards": ("shards", {"dtype": "float16"}),
    "noise-scores": ("noises", {}),
    "prompts": ("prompts", {"shard_size": 6000}),
    "videos": ("videos", {}),
    "a set": ("set", {}),
    "a stacked set": ("stacked", {}),
    "encoded": ("captioned", {**MODELS, "size": 16, "flip": True, "caption_variants": 2}),
    "encoded kohya": ("kohya", {**MODELS, "aspect_buckets": [(16, 16), (24, 16)]}),
    "encoded pairs": ("table", {**MODELS, "size": 16, "images": {"source": "before"}}),
    "encoded set": ("set", {**MODELS, "size": 16}),
}
each_call = pytest.mark.parametrize("name", CALLS)
MADE_AT = 1_700_000_000


def sources_at(folder, time):
    shutil.copytree(FROZEN / "sources", folder)
    for path in folder.rglob("*"):
        os.utime(path, (time, time))
    return folder


def run(name, sources, dest, **further):
    source, options = CALLS[name]
    call = wdsgen.encode if "vae" in options else wdsgen.convert
    models.calls.clear()
    return call(sources / source, dest, workers=1, **options, **further)


def frozen_set(name, folder):
    return shutil.copytree(FROZEN / "sets" / name.replace(" ", "_"), folder / "set")


def members(root):
    """Of each tar, in order. PNG's compression differs between builds of zlib."""
    found = []
    for path in sorted(root.glob("[a-z]*/*.tar")):
        with tarfile.open(path) as tar:
            own = [(one.name, one.name.endswith(".png") or tar.extractfile(one).read()) for one in tar]
        found.append((path.relative_to(root), own))
    return found


def identifiers(root):
    """Those that format 2 has."""
    tables = map(pq.read_table, root.glob(".wdsgen/data/*/*.catalog.parquet"))
    rows = (row for table in tables for row in table.to_pylist())
    wanted = ("key", "origin", "position", "group", "hash:", "chunk:")
    return {
        row["key"]: {name: row[name] for name in row if name.startswith(wanted) and name != "hash:subject"}
        for row in rows
    }


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return sources_at(tmp_path_factory.mktemp("frozen") / "sources", MADE_AT)


@each_call
def test_a_source_gives_the_bytes_and_the_hashes_that_it_gave(name, sources, tmp_path):
    run(name, sources, tmp_path / "new")
    old = frozen_set(name, tmp_path)
    assert members(tmp_path / "new") == members(old) != []
    assert identifiers(tmp_path / "new") == identifiers(old) != {}


@each_call
@pytest.mark.parametrize("update", [False, True])
def test_the_same_call_again_finds_its_work_done(name, update, sources, tmp_path):
    assert run(name, sources, frozen_set(name, tmp_path), update=update).version == 1
    assert not models.calls


@each_call
def test_an_update_of_files_that_were_only_touched_writes_and_encodes_nothing(name, tmp_path):
    touched = sources_at(tmp_path / "sources", MADE_AT + 60)
    report = run(name, touched, frozen_set(name, tmp_path), update=True)
    assert (report.version, report.changes["unchanged"]) == (1, sum(report.samples.values()))
    assert not models.calls


def test_a_corrected_caption_runs_the_text_encoder_alone(tmp_path):
    changed = sources_at(tmp_path / "sources", MADE_AT)
    (changed / "captioned/1.txt").write_text("another caption")
    report = run("encoded", changed, frozen_set("encoded", tmp_path), update=True)
    assert (report.changes["replaced"], set(models.calls)) == (1, {"text_encoder"})


def test_a_record_keeps_its_text_under_other_names_and_with_a_further_field():
    @stable_form("Span", "start stop")
    class Renamed(NamedTuple):
        first: int
        last: str
        further: int = 0

    assert repr(Renamed(1, "a")) == "Span(start=1, stop='a')"
    assert repr(Renamed(1, "a", 5)) == "Span(start=1, stop='a', 2=5)"


def with_a_draw(batch, generator):
    return batch | {"drawn": [str(generator.integers(1 << 60))]}


def draws():
    """What each stage that draws gives for one seed."""
    encoded, noises, pictures = (FROZEN / "sets" / name for name in ("encoded", "hdf5", "captioned"))
    plain = (bucket_batch(2), decode())
    loaders = {
        "flip": (encoded, "latents", bucket_batch(2), decode(flip=True)),
        "crop": (pictures, "crop_top_left", bucket_batch(2), decode(size=(8, 16), crop="random", flip=True)),
        "pick_caption": (encoded, "caption", *plain, wdsgen.pick_caption()),
        "shuffle_tags": (pictures, "caption", *plain, wdsgen.shuffle_tags(dropout=0.3, seed=2)),
        "cfg_dropout": (encoded, "dropped", *plain, wdsgen.cfg_dropout(0.5)),
        "sample_latents": (noises, "latents", *plain, wdsgen.sample_latents()),
        "map_batch": (encoded, "drawn", *plain, wdsgen.map_batch(with_a_draw)),
    }
    found = {}
    for name, (folder, key, *stages) in loaders.items():
        loader = Loader(Dataset(folder), *stages, seed=5, threads=0)
        values = [batch[key] for _ in range(3) for batch in loader]
        rounded = [one if isinstance(one, list) else one.float().mul(100).round().tolist() for one in values]
        found[name] = {"values": rounded, "state": loader.state_dict()}
    return found


def test_each_stage_draws_what_it_drew_and_saves_the_same_state():
    assert json.loads(json.dumps(draws())) == json.loads((FROZEN / "draws.json").read_text())


@pytest.mark.parametrize(("name", "pending"), [("recaptioned", 1), ("recaptioned and compacted", 4)])
def test_text_that_was_encoded_before_its_caption_was_replaced_is_pending(name, pending, sources, tmp_path):
    root = frozen_set(name, tmp_path)
    assert wdsgen.Dataset(root).pending["text"] == pending
    report = run("encoded kohya", sources, root, update=True)
    assert (report.changes["computed"], report.pending, set(models.calls)) == (pending, {}, {"text_encoder"})
    assert "by hand" in [one["caption"] for one in wdsgen.Dataset(root)]


def test_a_renamed_picture_keeps_its_key_and_its_latents(tmp_path):
    changed, root = sources_at(tmp_path / "sources", MADE_AT), frozen_set("encoded", tmp_path)
    keys = {row["origin"]: row["key"] for row in wdsgen.ls(root)}
    for suffix in ("jpg", "txt"):
        (changed / f"captioned/1.{suffix}").rename(changed / f"captioned/renamed.{suffix}")
    run("encoded", changed, root, update=True)
    assert wdsgen.Dataset(root).origin(keys["1.jpg"]) == "renamed.jpg" and not models.calls
