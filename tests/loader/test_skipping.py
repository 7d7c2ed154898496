import shutil
import tarfile
import warnings
from pathlib import Path

import fsspec
import pytest

from tests.loader.sets import load, numbers, plain, write_set
from wdsgen import (
    Dataset,
    Loader,
    Mixture,
    WdsgenError,
    WdsgenWarning,
    cfg_dropout,
    decode,
    group_by_prompt,
    pack_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*skipped so far")


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return write_set(tmp_path_factory.mktemp("sound"), [130, 70], shard_size="20KB")


@pytest.fixture
def folder(sound, tmp_path):
    return shutil.copytree(sound, tmp_path / "set")


def latents_in(tar):
    """By the sample's number, where its last byte lies."""
    with tarfile.open(tar) as archive:
        members = [one for one in archive if one.name.endswith("latents.npy")]
    return {int(one.name.partition(".")[0]): one.offset_data + one.size - 1 for one in members}


def damage(folder, *chosen):
    for tar in map(Path, Dataset(folder).urls):
        data = bytearray(tar.read_bytes())
        for number, place in latents_in(tar).items():
            data[place] ^= number in chosen
        tar.write_bytes(data)


def lost(loader):
    return sorted(int(one.key) for one in loader.skipped)


@pytest.mark.parametrize("options", [{"threads": 0}, {}, {"processes": True}, {"is_remote": True}])
def test_damage_and_a_lost_shard_cost_only_their_own_samples(sound, folder, options):
    tar = Dataset(folder).urls[3]
    missing = {5, 6, 150, *latents_in(tar)}
    damage(folder, 5, 6, 150)
    Path(tar).unlink()
    if options.pop("is_remote", False):
        fsspec.filesystem("memory").put(
            str(folder), folder := f"memory://{folder.parent.name}", recursive=True
        )
    with load(folder, 8, cfg_dropout(0.5), on_error="skip", **options) as loader:
        for batch, expected in zip(loader, load(sound, 8, cfg_dropout(0.5)), strict=True):
            assert batch["latents"].shape == expected["latents"].shape
            assert numbers(batch) == [number for number in numbers(expected) if number not in missing]
            assert batch["dropped"].equal(expected["dropped"])
            # What stands in is a whole sample, under its own key.
            keys = [int(key) for key in batch["__key__"]]
            assert [set(one.flatten().tolist()) for one in batch["latents"]] == [{key} for key in keys]
            assert missing.isdisjoint(keys)
    assert lost(loader) == sorted(missing)
    assert "checksum" in next(one.error for one in loader.skipped if int(one.key) == 5)


def test_a_cut_shard_costs_only_its_own_samples(folder):
    tar = Path(Dataset(folder).urls[1])
    inside = latents_in(tar)
    tar.write_bytes(tar.read_bytes()[:9000])
    loader = load(folder, 8, on_error="skip")
    seen = [number for batch in loader for number in numbers(batch)]
    assert sorted(seen + lost(loader)) == list(range(200))
    assert {number for number, end in inside.items() if end >= 9000} <= set(lost(loader)) <= set(inside)


def test_ranks_keep_their_steps_and_a_state_resumes_alike(folder):
    damage(folder, *range(0, 200, 25))
    ranks = [load(folder, 1, on_error="skip", rank=rank, world_size=2) for rank in range(2)]
    epochs = [list(loader) for loader in ranks]
    assert [one["latents"].shape for one in epochs[0]] == [one["latents"].shape for one in epochs[1]]
    seen = sorted(number for epoch in epochs for batch in epoch for number in numbers(batch))
    assert seen == [number for number in range(200) if number % 25]
    ranks[0].seek(0, 40)
    resumed = load(folder, 1, on_error="skip", rank=0, world_size=2)
    resumed.load_state_dict(ranks[0].state_dict())
    assert list(map(plain, resumed)) == list(map(plain, epochs[0][40:]))


def test_it_warns_and_stops_past_its_share_and_by_default_at_once(folder):
    damage(folder, *range(21))
    with pytest.raises(WdsgenError, match="does not match its checksum"):
        list(load(folder, 8))
    with pytest.raises(WdsgenError, match=r"lost 21 of its 200 samples.*max_errors=0\.1"):
        list(load(folder, 8, on_error="skip"))
    loader = load(folder, 8, on_error="skip", max_errors=0.11).repeat(2)
    with pytest.warns(WdsgenWarning, match="skipped so far in epoch 1"):
        list(loader)
    assert [one.epoch for one in loader.skipped] == [0] * 21 + [1] * 21


def test_a_restored_shard_is_read_again(sound, folder):
    tar = Path(Dataset(folder).urls[2])
    tar.unlink()
    loader = load(folder, 8, on_error="skip", threads=0)
    assert sum(len(numbers(batch)) for batch in loader) < 200
    shutil.copy(sound / tar.relative_to(folder), tar)
    with warnings.catch_warnings(action="error"):
        assert sum(len(numbers(batch)) for batch in loader) == 200


def test_a_group_is_skipped_as_a_whole(tmp_path):
    damage(write_set(tmp_path, [60], group_size=2), 7)
    loader = Loader(tmp_path, group_by_prompt(3), decode(), on_error="skip")
    batches = list(loader)
    assert sorted(number for batch in batches for number in numbers(batch)) == [*range(6), *range(8, 60)]
    assert lost(loader) == [6, 7] and {len(batch["valid"]) for batch in batches} == {6}


def test_a_pack_loses_the_sample_and_stays_within_its_budget(folder):
    damage(folder, 3, 44)
    loader = Loader(folder, pack_batch(40, patch=1), decode(), on_error="skip")
    packs = list(loader)
    seen = [int(pack["latents"][start]) for pack in packs for start in pack["cu_seqlens"][:-1][pack["valid"]]]
    assert sorted(seen) == [number for number in range(200) if number not in (3, 44)]
    assert len(packs) == len(loader) and max(len(pack["latents"]) for pack in packs) <= 40


def test_in_a_mixture_a_stand_in_tells_its_own_set(folder, tmp_path):
    damage(folder, *range(10))
    other = write_set(tmp_path / "other", [50], first=1000)
    loader = load(Mixture([folder, other]), 4, on_error="skip")
    for batch in loader:
        assert batch["dataset"].tolist() == (batch["latents"][:, 0, 0, 0] >= 1000).tolist()
    assert lost(loader) == list(range(10))


@pytest.mark.parametrize("options", [{"on_error": "ignore"}, {"max_errors": 5}])
def test_wrong_options_are_named(sound, options):
    with pytest.raises(WdsgenError, match=next(iter(options))):
        load(sound, 8, **options)
