"""Saved states and running jobs, when samples are erased."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import wdsgen
from tests import test_first_release, test_format_2
from tests.editing.erasing import KEY, holders, make
from tests.editing.sets import keys
from tests.servers.files import http_server
from tests.sets import stacked, write
from wdsgen.format import catalog, locations, sidefiles
from wdsgen.plan.sketch import choices_for, sketch_of
from wdsgen.read.dataset import table_of

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def loader_of(source, size=4, **options):
    return wdsgen.Loader(source, wdsgen.bucket_batch(size), wdsgen.decode(), **{"threads": 0} | options)


def taken(loader, steps=10**6):
    batches = (batch for _, batch in zip(range(steps), loader, strict=False))
    return [
        key for batch in batches for key, valid in zip(batch["__key__"], batch["valid"], strict=True) if valid
    ]


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("version", [None, 1])
@pytest.mark.parametrize("where", [None, "'cat' in caption", "hpsv2 >= 0", "key != 'secret-key'"])
def test_a_run_goes_on_exactly_through_several_erasures(tmp_path, version, where):
    root, rng = make(tmp_path / "set", 96), np.random.default_rng(0)
    wanted, seen, erased = keys(root, where=where), [], set()
    loader = loader_of(wdsgen.Dataset(root, version=version, where=where))
    for turn in range(4):
        seen += (new := taken(loader, 2))
        assert erased.isdisjoint(new)
        state = saved(loader)
        assert turn or where or "sets" not in state
        if turn == 1:
            wdsgen.compact(root, shard_size="30kB", workers=1)
        if turn == 2 and not version:
            wdsgen.remove(root, keys=[removed := min(set(wanted) - {*seen, *erased})])
            erased.add(removed)
        for chosen in ([new[0], KEY], rng.choice(keys(root), 6).tolist()):
            wdsgen.remove(root, keys=chosen, erase=True)
            erased.update(chosen)
        if turn != 3:  # which loads the state into a Loader that is older than the erasure
            loader = loader_of(wdsgen.Dataset(root, version=version, where=where), 4 - turn)
        loader.load_state_dict(state)
    assert sorted(taken(loader)) == sorted(set(wanted) - set(seen) - erased)
    later = taken(loader, 2)
    state = saved(loader)
    wdsgen.remove(root, keys=later[:1], erase=True)
    loader = loader_of(wdsgen.Dataset(root, version=version, where=where))
    loader.load_state_dict(state)
    assert sorted(later + taken(loader)) == sorted(set(wanted) - erased)


@pytest.mark.parametrize(("count", "has_sketch"), [(5, False), (30, False), (30, True)])
def test_a_state_without_a_sketch_resumes_while_few_are_erased(tmp_path, count, has_sketch):
    root = make(tmp_path / "set", 60)
    loader = loader_of(wdsgen.Dataset(root, where="'cat' in caption"))
    seen, state = taken(loader, 3), saved(loader)
    state = {name: value for name, value in state.items() if has_sketch or name not in ("sets", "counts")}
    wdsgen.remove(root, keys=keys(root)[:count], erase=True)
    loader = loader_of(wdsgen.Dataset(root, where="'cat' in caption"))
    if count > 5 and not has_sketch:
        with pytest.raises(wdsgen.WdsgenError, match=r"too many for the state .* call set_epoch"):
            loader.load_state_dict(state)
        return
    loader.load_state_dict(state)
    assert sorted(taken(loader)) == sorted(set(keys(root, where="'cat' in caption")) - set(seen))


@pytest.mark.parametrize(
    ("release", "name"),
    [
        pytest.param(release, name, id=f"{release.FROZEN.name} {name}")
        for release in (test_first_release, test_format_2)
        for name in release.LOADERS
        # In 0.1, a mixture has another order, and "repeats" drops a tail, which then fills the gap.
        if "blocks" not in name and not (release is test_first_release and name in ("mixture", "repeats"))
    ],
)
def test_a_state_that_a_release_saved_resumes(tmp_path, monkeypatch, release, name):
    state = json.loads((release.FROZEN / "states.json").read_text())[name]["state"]
    copy = Path(shutil.copytree(release.FROZEN, tmp_path / "copy"))
    sets = {
        name: one for name, one in vars(release).items() if getattr(one, "parent", None) == release.FROZEN
    }
    for variable, folder in sets.items():
        monkeypatch.setattr(release, variable, copy / folder.name)

    def rest():
        found = []
        for rank in range(2):
            loader = wdsgen.Loader(*release.LOADERS[name](None), seed=7, rank=rank, world_size=2, threads=0)
            loader.load_state_dict(state)
            found += taken(loader)
        return sorted(found)

    before = rest()
    for folder in sets.values():
        if before[0] in keys(folder):
            wdsgen.remove(copy / folder.name, keys=before[:1], split="train", erase=True)
    assert rest() == [key for key in before if key != before[0]]


def test_a_state_of_many_views_stays_small_and_resumes(tmp_path):
    root = make(tmp_path / "set", 200, shard_size="1MB")
    wheres = [f"{i / 25 - 0.001} <= hpsv2 < {(i + 1) / 25 - 0.001}" for i in range(100)]

    def mixed():
        return loader_of(wdsgen.Mixture([wdsgen.Dataset(root, where=one) for one in wheres]))

    seen, state = taken(loader := mixed(), 10), saved(loader)
    assert len(json.dumps(state)) < 9000
    wdsgen.remove(root, keys=["k010", "k020", "k030", KEY], erase=True)
    (loader := mixed()).load_state_dict(state)
    assert sorted(taken(loader)) == sorted(set(keys(root)) - set(seen))


def test_a_sketch_tells_which_unknown_rows_were_selected():
    rng = np.random.default_rng(0)
    known, unknown = np.split(rng.permutation(5000), [4760])
    chosen = rng.random(240) < 0.5
    [found] = choices_for(sketch_of(np.sort([*known, *unknown[chosen]])), known, unknown, 0)
    assert (found == chosen).all()
    assert not list(choices_for(sketch_of(known[1:]), known, unknown[:100], 10))


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("kind", ["one thread", "threads", "processes", "remote", "skip", "cold index"])
def test_a_running_job_keeps_all_other_samples(tmp_path, monkeypatch, kind, is_stacked):
    root = (
        write(tmp_path / "set", stacked(16), shard_size="20kB") if is_stacked else make(tmp_path / "set", 48)
    )
    options = {
        "threads": {"threads": 2},
        "processes": {"threads": 1, "processes": True},
        "skip": {"on_error": "skip", "max_errors": 0},
    }.get(kind, {})
    if kind == "cold index":
        monkeypatch.setattr(locations, "_CACHED_BYTES", 1)
    everything = keys(root)
    erased = {*everything[1::5], *everything[:9]}
    with (
        http_server(tmp_path) as store,
        loader_of(f"{store.url}/set" if kind == "remote" else root, 2, **options) as loader,
    ):
        steps, seen = len(loader), taken(loader, 1)
        wdsgen.remove(root, keys=erased, erase=True)
        seen += taken(loader)
        assert sorted(key for key in seen if key not in erased) == keys(root)
        batches = list(loader)
        assert (len(batches), sorted(taken(batches)), loader.skipped) == (steps, keys(root), [])
        assert erased.isdisjoint(key for batch in batches for key in batch["__key__"])


def test_a_dataset_that_was_open_refuses_only_the_erased_sample(tmp_path):
    root = make(tmp_path / "set")
    read, unread = wdsgen.Dataset(root), wdsgen.Dataset(root, cache_dir=tmp_path / "cache")
    assert read[KEY]["caption"] == "a secret cat"
    wdsgen.remove(root, keys=[KEY], erase=True)
    for dataset in (read, unread):
        with pytest.raises(KeyError, match="has been erased"):
            dataset[7]
        assert (dataset["k008"]["caption"], bool(dataset.origin(8))) == ("a dog 8", True)
        assert sorted(one["__key__"] for one in dataset) == keys(root)
        assert sorted(one["__key__"] for one in wdsgen.read_shards()(dataset)) == keys(root)


def test_a_set_that_is_made_again_in_the_same_place_has_all_its_samples(tmp_path):
    earlier = wdsgen.Dataset(root := make(tmp_path / "set"))
    wdsgen.remove(root, keys=[KEY], erase=True)
    assert len(list(earlier)) == 23
    shutil.rmtree(root)
    assert len(list(wdsgen.Dataset(make(root)))) == 24


def test_a_catalog_that_is_read_in_parts_is_replaced_under_its_reader(tmp_path, monkeypatch):
    monkeypatch.setattr(catalog, "PARTS", 16)
    monkeypatch.setattr(sidefiles.write_side_file, "__defaults__", (256,))
    root = make(tmp_path / "set", 48)
    reader = table_of(wdsgen.Dataset(root)).catalog
    parts = iter(reader.parts("caption", lambda group: None))
    next(parts)
    wdsgen.remove(root, keys=["k020"], erase=True)
    assert next(parts).to_pylist()[3:6] == ["a cat 19", "", "a cat 21"]
    assert reader.cell("key", 47) == "k047"


def test_the_cache_of_a_plain_pipeline_drops_it(tmp_path):
    root = make(tmp_path / "served" / "set")
    with http_server(root) as store:
        urls = [f"{store.url}/train/{path.name}" for path in (root / "train").iterdir()]
        stage = wdsgen.read_shards(cache_dir=tmp_path / "cache")
        assert len(list(stage(urls))) == 24
        assert holders(tmp_path / "cache")
        wdsgen.remove(root, keys=[KEY], erase=True)
        assert len(list(stage(urls))) == 23
    assert not holders(tmp_path / "cache")
