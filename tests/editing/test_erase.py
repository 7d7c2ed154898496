"""`remove(erase=True)`: nothing of a sample stays in storage, and all else does."""

import shlex
import shutil
import tarfile
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import webdataset as wds

import wdsgen
from tests.editing import sources
from tests.editing.erasing import KEY, SECRETS, VALUES, every_version, holders, make, sample, without
from tests.editing.sets import by_webdataset, keys
from tests.servers.stores import s3_server
from tests.sets import files, members, stacked, visible, write
from tests.videos import numbered_video
from wdsgen.runtime.errors import ConflictError
from wdsgen.storage.location import Location

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


def doubled(batch):
    return {"copy": batch["latents"].clone()}


def erased_well(root, gone, secrets=SECRETS, **choice):
    before = every_version(root)
    assert holders(root, secrets)
    report = wdsgen.remove(root, erase=True, **choice)
    assert not holders(root, secrets)
    last, after = report.version - 1, every_version(root)
    assert without(after, last=last) == without(before, *gone)
    newest = {name[1:]: one for name, one in after.items() if name[0] == report.version}
    assert newest == {name[1:]: one for name, one in without(before, *gone).items() if name[0] == last}
    return report


def test_only_the_tar_that_held_it_changes_and_other_readers_see_the_rest(tmp_path):
    root = make(tmp_path / "set")
    before, others = visible(root), [key for key in keys(root) if key != KEY]
    everything = files(root)
    dry = wdsgen.remove(root, keys=[KEY], erase=True, dry_run=True)
    assert files(root) == everything
    report = erased_well(root, [KEY], keys=[KEY])
    assert dry.changes == report.changes == {"removed": 1, "erased": 1}
    assert [name for name, data in visible(root).items() if data != before[name]] == holders(before)
    assert len(before) > 3
    assert sorted(one["__key__"] for one in by_webdataset(root)) == others
    assert len(list(wds.WebDataset(wdsgen.Dataset(root).urls, shardshuffle=False))) == 23
    again = wdsgen.remove(root, keys=[KEY], erase=True)
    assert (again.version, again.counts) == (report.version, {"erased already": 1})
    with pytest.raises(wdsgen.WdsgenError, match="no key of its 1, such as 'typo'"):
        wdsgen.remove(root, keys=["typo"], erase=True)
    with pytest.raises(wdsgen.WdsgenError, match="every sample"):
        wdsgen.remove(root, where="position >= 0", erase=True)


def test_wids_and_datasets_read_on_though_a_whole_tar_is_erased(tmp_path):
    wids, datasets = pytest.importorskip("wids"), pytest.importorskip("datasets")
    root = make(tmp_path / "set")
    first = {name.partition(".")[0] for name in members(root / "train/000000.tar")}
    wdsgen.remove(root, keys=[*first, KEY, "k023"], erase=True)
    listed = wids.ShardListDataset(
        str(root / ".wdsgen/train.wids.json"), localname=lambda url: url, transformations=[]
    )
    assert sorted(listed[i]["__key__"] for i in range(len(listed))) == keys(root)
    table = datasets.load_dataset("webdataset", data_dir=str(root), split="train", streaming=True)
    assert sorted(one["__key__"] for one in table) == keys(root)
    write(root, [sample(30)], append=True)
    assert sorted(one["__key__"] for one in by_webdataset(root)) == keys(root)
    assert every_version(root)


@pytest.mark.parametrize(
    "choice", [{"keys": [KEY]}, {"where": "caption == 'secret 2'"}], ids=["key", "where"]
)
@pytest.mark.parametrize("is_removed", [False, True])
def test_every_earlier_row_goes_through_edits_moves_and_compactions(tmp_path, choice, is_removed):
    root = make(tmp_path / "set", 12)
    wdsgen.edit(root, {KEY: {"caption": "secret 1"}, "k001": {"caption": "a bird"}})
    wdsgen.add(root, doubled, fields=["latents"], where=f"key != 'k002' or key == '{KEY}'")
    wdsgen.compact(root, workers=1)
    wdsgen.edit(root, {KEY: {"split": "val"}, "k004": {"split": "val"}})
    wdsgen.edit(root, {KEY: {"caption": "secret 2"}})
    wdsgen.remove(root, keys=[KEY if is_removed else "k005"])
    (root / ".wdsgen/data/killed").mkdir()
    tar = next(name for name in holders(root) if name.endswith(".tar"))
    shutil.copy(root / tar, root / ".wdsgen/data/killed/a.partial")
    report = erased_well(root, [KEY], **choice)
    assert report.changes == {"removed": int(not is_removed), "erased": 1}
    wdsgen.revert(root, 1)
    assert len(keys(root)) == len(by_webdataset(root)) == 11
    erased_well(root, ["k001"], [b"k001", b"a bird"], keys=["k001"])
    wdsgen.compact(root, prune=True, workers=1)
    assert len(keys(root)) == 10
    assert not wdsgen.verify(root).problems


def test_where_is_not_asked_about_values_that_were_corrected_and_other_splits_keep_their_key(tmp_path):
    root = make(tmp_path / "set", 6)
    write(root, [sample(1)], split="val")
    wdsgen.edit(root, {"k002": {"caption": "a wolf", "split": "val"}})
    assert wdsgen.remove(root, where="caption == 'a dog 2'", erase=True).changes["erased"] == 0
    with pytest.raises(wdsgen.WdsgenError, match="Pass --split"):
        wdsgen.remove(root, keys=["k001"], erase=True)
    wdsgen.remove(root, keys=["val:k001"], erase=True)
    assert "k001" in keys(root, version=2)
    assert keys(root, "val", version=2) == []


def test_a_stacked_record_loses_one_row_and_then_the_rest(tmp_path):
    records = stacked(3)
    records[1]["latents.npy"][1].flat[:8] = VALUES / 8
    records[1]["json"][1]["by"] = "secret author"
    root = write(tmp_path / "set", records)
    rows, opened = keys(root)[3:6], wdsgen.Dataset(root)
    opened[rows[0]]
    erased_well(root, rows[1:2], [b"secret", records[1]["latents.npy"][1].tobytes()], keys=rows[1:2])
    assert [one["__key__"] for one in opened] == keys(root)
    tars = [str(path) for path in (root / "train").glob("*.tar")]
    pipeline = wds.DataPipeline(
        wds.SimpleShardList(tars), wdsgen.read_shards(), wdsgen.bucket_batch(1), wdsgen.decode()
    )
    assert sorted(key for batch in pipeline for key in batch["__key__"]) == keys(root)
    erased_well(root, rows, [records[1]["text.npy"].tobytes(), rows[0][:-3].encode() + b"."], keys=rows[::2])


@pytest.mark.parametrize("kind", [sources.folder, sources.table, sources.parquet, sources.webdataset])
def test_no_update_brings_it_back(tmp_path, kind):
    items = [sources.Item(f"n{i}", 20 * i, f"cat {i}") for i in range(6)] + [
        sources.Item("secret", 200, "secret")
    ]
    src, root = tmp_path / "src", tmp_path / "set"
    sources.write(kind, src, items)
    wdsgen.convert(src, root, workers=1)
    items[6].caption = "secret 2"
    sources.write(kind, src, items)
    wdsgen.update(root)
    wdsgen.remove(root, where="caption == 'secret 2'")
    report = wdsgen.remove(root, where="caption == 'secret 2'", erase=True)
    assert report.changes["erased"] == 1
    wdsgen.revert(root, 1)
    if kind in (sources.folder, sources.webdataset):
        items[6].shade = 201  # so that only its name is left to know it by
    sources.write(kind, src, [items[6], *items[:6], sources.Item("new", 250, "new")])
    wdsgen.update(root, restore_removed=True)
    assert len(keys(root)) == 7
    assert not holders(root, [b"secret", sources.png(200), sources.png(201)])


def test_a_pair_goes_together_and_another_sample_of_the_picture_is_named(tmp_path):
    src = tmp_path / "src"
    src.mkdir()
    columns = {
        "jpg_0": [sources.png(shade) for shade in (10, 30, 50)],
        "jpg_1": [sources.png(shade) for shade in (20, 40, 20)],
        "label_0": [1.0, 1.0, 0.0],
        "caption": [f"prompt {i}" for i in range(3)],
    }
    pq.write_table(pa.table(columns), src / "train.parquet")
    wdsgen.convert(src, root := tmp_path / "set", workers=1)
    pair = keys(root, where="caption == 'prompt 0'")
    report = erased_well(root, pair, [b"prompt 0"], keys=pair[:1])
    assert report.changes["erased"] == 2
    assert "The same picture is still in 1 other sample" in report.notes[0]


def test_a_film_goes_with_its_last_span_and_the_warning_gives_the_command(tmp_path):
    (src := tmp_path / "src").mkdir()
    for number, name in enumerate(["secret", "other"]):
        (src / f"{name}.mp4").write_bytes(numbered_video(48, first=50 * number))
    wdsgen.convert(src, root := tmp_path / "set", clips=1, workers=1)
    first, *rest = keys(root, where="'secret' in origin")
    with pytest.warns(wdsgen.WdsgenWarning, match="frames of erased samples are still in"):
        [note] = wdsgen.remove(root, keys=[first], erase=True).notes
    assert len(files(root / ".wdsgen/videos")) == 4
    report = wdsgen.remove(root, where=shlex.split(note.split("`")[1])[-1], erase=True)
    assert (report.changes["erased"], report.notes, len(files(root / ".wdsgen/videos"))) == (len(rest), [], 2)
    assert not holders(root)
    assert not any(wdsgen.verify(root, version=one).problems for one in (1, 2, 3))


def test_it_leaves_the_list_of_skipped_samples_and_that_of_removed_ones_after_a_prune(tmp_path):
    items = [sources.Item(name, 50 * i, "a cat") for i, name in enumerate(["a", "b", "bad", "secret"])]
    sources.write(sources.folder, src := tmp_path / "src", items)
    for name in ("bad", "secret"):
        (src / f"{name}.png").write_bytes(b"no picture")
    wdsgen.convert(src, root := tmp_path / "set", on_error="skip", workers=1)
    (src / "secret.png").write_bytes(sources.png(1))
    wdsgen.update(root)
    [key] = keys(root, where="'secret' in origin")
    pruned = Path(shutil.copytree(root, tmp_path / "pruned"))
    erased_well(root, [key], keys=[key])
    assert "bad.png" in (root / ".wdsgen/skipped.jsonl").read_text()
    wdsgen.remove(pruned, keys=[key])
    wdsgen.compact(pruned, prune=True, workers=1)
    assert holders(pruned)
    wdsgen.remove(pruned, keys=[key], erase=True)
    wdsgen.update(pruned, source=src)
    assert not holders(pruned)


def test_an_update_does_not_store_an_erased_row_as_a_gap_of_its_record(tmp_path):
    records = stacked(2)
    src, root = write(tmp_path / "src", records), tmp_path / "set"
    wdsgen.convert(src, root, workers=1)
    first, second, third = keys(root, where="group == 10")
    wdsgen.remove(root, keys=[first], erase=True)
    records[0]["text.npy"] += 1
    write(src, records, overwrite=True)
    assert wdsgen.update(root).changes["replaced"] == 2
    assert keys(root, where="group == 10") == [second, third]
    assert not holders(root, [records[0]["latents.npy"][0].tobytes()])
    erased_well(root, [second], [records[0]["latents.npy"][1].tobytes()], keys=[second])


def test_indexed_tars_are_named_and_left_and_a_new_index_lacks_it_too(tmp_path):
    items = [sources.Item(name, 50 * i, f"{name} caption") for i, name in enumerate(["a", "secret", "b"])]
    sources.write(sources.webdataset, root := tmp_path / "tars", items)
    wdsgen.index(root, workers=1)
    tar = (root / "shard.tar").read_bytes()
    with pytest.warns(wdsgen.WdsgenWarning, match="still in .*shard.tar"):
        wdsgen.remove(root, keys=["secret"], erase=True)
    assert "shard.tar" in wdsgen.remove(root, keys=["secret"], erase=True).notes[0]
    assert holders(root) == ["shard.tar"]
    assert {name[2] for name in every_version(root)} == {"a", "b"}
    wdsgen.index(root, workers=1, overwrite=True)
    assert (holders(root), keys(root)) == (["shard.tar"], ["a", "b"])
    assert (root / "shard.tar").read_bytes() == tar


@pytest.mark.parametrize(
    "name", ["first_release/plain", "first_release/stacked", "format_2/changed", "format_2/variants"]
)
def test_sets_of_earlier_formats(tmp_path, name):
    root = Path(shutil.copytree(Path(__file__).parents[1] / name, tmp_path / "set"))
    key = keys(root)[1]
    before = every_version(root)
    report = wdsgen.remove(root, keys=[f"train:{key}"], erase=True)
    left = {name: one for name, one in before.items() if name[1:] != ("train", key)}
    assert without(every_version(root), last=report.version - 1) == left
    for path in (one for one in root.rglob("*.tar") if "val" not in one.parts):
        with tarfile.open(path) as tar:
            assert not any(name.startswith(f"{key}.") for name in tar.getnames())


def test_a_change_that_began_before_is_refused_and_an_append_goes_through(tmp_path):
    root = make(tmp_path / "set", 12)

    def meanwhile(batch):
        if KEY in batch["__key__"]:
            wdsgen.remove(root, keys=[KEY], erase=True)
        return doubled(batch)

    with wdsgen.Writer(root, append=True, shard_size="5kB") as writer:
        for i in range(30, 36):
            writer.write(sample(i))
        with pytest.raises(ConflictError, match="erased samples"):
            wdsgen.add(root, meanwhile, fields=["latents"], batch_size=4)
    assert not holders(root)
    assert len(keys(root)) == 17
    assert every_version(root)


class Killed(BaseException):
    pass


def kill_at(monkeypatch, number):
    """From the storage's change with this number on, none has any effect."""
    calls = count(1)

    def dying(real):
        def change(*arguments, **options):
            if next(calls) >= number:
                raise Killed
            return real(*arguments, **options)

        return change

    for name in ("new_file", "move_to", "remove", "remove_tree", "write_if_absent"):
        monkeypatch.setattr(Location, name, dying(getattr(Location, name)))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_a_kill_at_any_change_loses_nothing_else_and_the_same_call_finishes(
    tmp_path, monkeypatch, is_stacked
):
    if is_stacked:
        records = stacked(2, 2)
        records[1]["json"][0]["by"] = "secret"
        start, where = write(tmp_path / "start", records), "hpsv2 == 1"
    else:
        start, where = make(tmp_path / "start", 8, shard_size="15kB"), "caption == 'secret 1'"
        wdsgen.edit(start, {KEY: {"caption": "secret 1"}})
    [key], last = keys(start, where=where), wdsgen.Dataset(start).version
    others = without(every_version(start), key)
    for number in count(1):
        root = Path(shutil.copytree(start, tmp_path / str(number)))
        with monkeypatch.context() as patch:
            kill_at(patch, number)
            try:
                wdsgen.remove(root, where=where, erase=True)
                break
            except Killed:
                pass
        for version in range(1, wdsgen.Dataset(root).version + 1):
            dataset = wdsgen.Dataset(root, version=version)
            left = [name[2] for name in others if name[0] == 1]
            assert [dataset[one]["__key__"] for one in left] == left
        wdsgen.remove(root, where=where, erase=True)
        assert not holders(root), number
        assert without(every_version(root), last=last) == others
    assert number > 12


def test_in_a_bucket_with_a_kill_a_running_job_and_its_cache(tmp_path, monkeypatch):
    with s3_server("moto") as store:
        url, options = f"{store.url}/set", {"storage_options": store.options}
        make(url, 12, **options)
        wdsgen.Dataset(url, cache_dir=tmp_path / "idle", **options)[KEY]
        wdsgen.compact(url, shard_size="15kB", prune=True, workers=1, **options)
        stages = wdsgen.bucket_batch(3), wdsgen.decode()
        loader = wdsgen.Loader(url, *stages, cache_dir=tmp_path / "busy", **options)
        assert KEY in [key for batch in loader for key in batch["__key__"]]
        assert holders(tmp_path / "idle")
        assert holders(tmp_path / "busy")

        with monkeypatch.context() as patch:
            patch.setattr(Location, "move_to", lambda *_: (_ for _ in ()).throw(Killed))
            with pytest.raises(Killed):
                wdsgen.remove(url, keys=[KEY], erase=True, **options)
        assert len(list(wdsgen.Dataset(url, cache_dir=tmp_path / "between", **options))) == 11
        wdsgen.remove(url, keys=[KEY], erase=True, **options)

        bucket = store.filesystem()
        assert not holders(bucket.cat(bucket.find(url)))
        assert not any(wdsgen.verify(url, version=one, **options).problems for one in (2, 3))
        seen = [key for batch in loader for key in np.array(batch["__key__"])[batch["valid"].numpy()]]
        assert sorted(seen) == keys(url, **options)
        for name in ("idle", "between"):
            wdsgen.Dataset(url, cache_dir=tmp_path / name, **options)
        assert not holders(tmp_path)
