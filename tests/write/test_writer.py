import errno
import io
import json
import subprocess
import sys
import tarfile

import numpy as np
import pytest
import torch
from PIL import Image

from tests.pictures import encoded, scene
from tests.sets import files, load, members, numbered, stacked, stored, varied, visible, write
from wdsgen import Dataset, WdsgenError, Writer, verify
from wdsgen.write.shard import ShardWriter


def classes(root, split="train"):
    return [sample["cls"] for sample in Dataset(root, split)]


def test_every_kind_of_value_is_stored_in_its_plain_form(tmp_path):
    jpeg, npy = encoded(scene(8, 6), "JPEG"), io.BytesIO()
    np.save(npy, np.arange(6).reshape(2, 3).T.astype(">i2"))
    sample = {
        "latents.npy": torch.ones(2, 3, 3, requires_grad=True),
        "text.npy": np.ones((2, 4), np.float16),
        "mask.npy": torch.tensor([1.0, 0.0]),
        "encoded.npy": npy.getvalue(),
        "weight.npy": 0.5,
        "pooled.pth": torch.ones(2),
        "image.jpeg": jpeg,
        "depth.png": Image.new("L", (2, 2), 9),
        "txt": "猫\n",
        "cls": torch.tensor([7]),
        "json": {"seed": np.int64(3), "box": torch.tensor([1, 2])},
        "audio.wav": b"\0\1",
        "__url__": "not a field",
    }
    found = members(write(tmp_path, [sample]) / "train" / "000000.tar")
    found = {name.removeprefix("000000000."): data for name, data in found.items()}
    arrays = {name: load(found.pop(name)) for name in list(found) if name.endswith(".npy")}
    assert {name: (array.dtype.str, array.tolist()) for name, array in arrays.items()} == {
        "latents.npy": ("<f4", np.ones((2, 3, 3)).tolist()),
        "text.npy": ("<f2", np.ones((2, 4)).tolist()),
        "mask.npy": ("|b1", [True, False]),
        "encoded.npy": ("<i2", [[0, 3], [1, 4], [2, 5]]),
        "weight.npy": ("<f8", 0.5),
        "pooled.npy": ("<f4", [1, 1]),
    }
    assert Image.open(io.BytesIO(found.pop("depth.png"))).getcolors() == [(4, 9)]
    assert json.loads(found.pop("json")) == {"seed": 3, "box": [1, 2]}
    assert found == {"jpg": jpeg, "caption.txt": "猫\n".encode(), "cls": b"7", "audio.wav": b"\0\1"}


def test_a_set_is_plain_ustar_with_the_same_bytes_each_time(tmp_path):
    a, b = (files(write(tmp_path / name, varied(6), shard_size="12kB")) for name in "ab")
    assert a == b
    tars = sorted(name for name in a if not name.startswith(".wdsgen/"))
    assert tars == [f"train/00000{i}.tar" for i in range(3)]
    assert not any(name.startswith(".wdsgen/work") for name in a)
    with tarfile.open(tmp_path / "a" / tars[0]) as archive:
        for info in archive:
            assert (info.type, info.mtime, info.uid, info.pax_headers) == (tarfile.REGTYPE, 0, 0, {})
            assert a[tars[0]][info.offset + 257 : info.offset + 265] == b"ustar\x0000"


def test_bfloat16_is_exact_and_dtype_casts_only_floats(tmp_path):
    sample = {"x.npy": torch.tensor([1, 1e5, 1e-10], dtype=torch.bfloat16), "ids.npy": torch.tensor([70000])}
    for dtype in (None, torch.float32):
        back = Dataset(write(tmp_path / str(dtype), [sample], dtype=dtype))[0]
        assert (back["x"].dtype, back["x"].tolist()) == (dtype or torch.bfloat16, sample["x.npy"].tolist())
        assert (back["ids"].dtype, back["ids"].tolist()) == (torch.int64, [70000])
    with pytest.raises(WdsgenError, match="x has 1 infinite value in float16"):
        write(tmp_path / "half", [sample], dtype="float16")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"latents.npy": np.full((2, 2, 2), np.nan, np.float32)}, "latents has 8 NaN values"),
        ({"latents.npy": np.zeros((3, 2, 2), np.float32)}, r"\[3, 2, 2\] does not match"),
        ({"latents.npy": np.zeros((2, 2, 2))}, "float64 where other samples have float32"),
        ({"latents.npy": np.zeros((2, 99, 99), np.float32)}, "--max-array-size"),
        ({"latents.npy": None}, r"lacks latents\.npy"),
        ({"extra.txt": "x"}, "which the first sample lacks"),
        ({"caption": "x"}, r"captions caption\.txt"),
        ({"rows.npy": np.zeros(1)}, "clashes with the batch key 'rows'"),
        ({"latents.pt": torch.ones(1)}, "would both be 'latents'"),
        ({"pooled": np.zeros(1)}, "suffix gives its type"),
        ({"Upper.txt": "x"}, "only lower-case"),
        ({"json": {"a": object()}}, "JSON has no object"),
        ({"cls": 1.5}, "whole number"),
        ({"text.npy": np.zeros((3, 2)), "mask.npy": np.ones(4)}, "text has 3 tokens"),
        ({"latents_std.npy": np.zeros(1)}, "latents_std has shape"),
        ({"__group__": -1}, "0 or more"),
        *(({"__key__": key}, "must be ASCII") for key in ("a.b", "a b", "é", "", "/a", "a\\b", "a\n")),
        ({"__key__": "a/__MACOSX/b"}, "readers pass over"),
        ({"__key__": "k" * 95}, "longer than a tar's 100 bytes"),
        ({"__key__": "000000000"}, "already taken"),
        ({"rows.json": {"count": 2, "tensor": "latents.npy"}}, r"stacks latents\.npy, unlike"),
    ],
)
def test_a_bad_sample_is_refused_by_number_and_writing_goes_on(tmp_path, change, message):
    first, second = numbered(2)
    with Writer(tmp_path, max_array_size=1000) as writer:
        writer.write(first)
        with pytest.raises(WdsgenError, match=f"^Sample 1 .*{message}"):
            writer.write(second | change)
        writer.write(second)
    assert classes(tmp_path) == [0, 1]


def test_given_and_automatic_keys_never_collide(tmp_path):
    with Writer(tmp_path) as writer:
        for key in (None, "cats/1", "000000001", "000000004"):
            writer.write({"__key__": key, "cls": 0})
        for key in ("cats/1", "000000000", None):
            with pytest.raises(WdsgenError, match="already taken"):
                writer.write({"__key__": key, "cls": 0})
    keys = [sample["__key__"] for sample in Dataset(tmp_path)]
    assert keys == ["000000000", "cats/1", "000000001", "000000004"]


def test_a_missing_caption_is_empty_and_a_missing_mask_white_and_both_are_counted(tmp_path):
    with Writer(tmp_path) as writer:
        writer.write({"png": scene(6, 4), "txt": None, "loss_mask.png": None})
        writer.write({"png": scene(6, 4), "txt": "a cat", "loss_mask.png": Image.new("L", (6, 4))})
        writer.write({"png": scene(6, 4)})
    assert writer.counts == {"missing captions": 2, "missing loss masks": 2, "images encoded": 3}
    found = [(sample["caption"], sample["loss_mask"].mean()) for sample in Dataset(tmp_path)]
    assert found == [("", 1), ("a cat", 0), ("", 1)]
    assert len(members(tmp_path / "train" / "000000.tar")) == 9


def test_a_missing_tensor_is_never_filled_in_even_if_it_is_a_loss_mask(tmp_path):
    with pytest.raises(WdsgenError, match=r"lacks loss_mask\.npy"):
        write(tmp_path, [{"cls": 0, "loss_mask.npy": np.ones(2)}, {"cls": 1}])


def test_a_group_never_crosses_a_shard_and_cannot_be_reopened(tmp_path):
    with Writer(tmp_path, shard_size=1) as writer:
        for group in (5, 5, 5, "a cat", "a cat", 0):
            writer.write({"__group__": group, "cls": 0})
        with pytest.raises(WdsgenError, match="written together"):
            writer.write({"__group__": 5, "cls": 0})
    shards = [members(url) for url in Dataset(tmp_path).urls]
    groups = [[int(data) for name, data in shard.items() if name.endswith("group.id")] for shard in shards]
    assert groups == [[5, 5, 5], [Dataset(tmp_path)[3]["group"]] * 2, [0]]


def test_a_stacked_record_is_one_group_even_if_none_is_named(tmp_path):
    write(tmp_path, [sample | {"__group__": None} for sample in stacked(2)])
    groups = [sample["group"] for sample in Dataset(tmp_path)]
    assert groups == [groups[0]] * 3 + [groups[3]] * 3
    assert groups[0] != groups[3]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rows.json": {"count": 4, "tensor": "latents.npy"}}, "counts 4 rows"),
        ({"rows.json": [1]}, "reserved for stacked records"),
        ({"json": [{}]}, "an item for each"),
    ],
)
def test_a_stacked_record_must_agree_with_its_marker(tmp_path, change, message):
    with pytest.raises(WdsgenError, match=message):
        write(tmp_path, [stacked(1)[0] | change])


def test_a_second_writer_adds_a_split_and_must_agree_on_what_splits_share(tmp_path):
    write(tmp_path, numbered(2), classes=["a", "b"], null=torch.ones(1, 2, 4), latent_scale=0.5)
    before = files(tmp_path)
    for options, message in [
        ({"split": "train"}, "already has a train split"),
        ({"split": "../val"}, "split's name"),
        ({"classes": ["b", "a"]}, "other classes"),
        ({"latent_scale": 1}, "other latent_scale"),
        ({"latent_shift": "big"}, "latent_shift must be a number"),
        ({"null": torch.zeros(2, 4)}, "another null"),
    ]:
        with pytest.raises(WdsgenError, match=message):
            Writer(tmp_path, **{"split": "val"} | options)
    assert files(tmp_path) == before

    write(tmp_path, numbered(1, 2), split="val", null=torch.ones(2, 4), latent_shift=torch.ones(1, 2, 1, 1))
    val = Dataset(tmp_path, "val")
    assert (classes(tmp_path), classes(tmp_path, "val")) == ([0, 1], [2])
    assert (val.splits, val.classes) == (["train", "val"], ["a", "b"])
    assert (val.latent_scale, val.latent_shift) == (0.5, [1, 1])


def test_writers_of_two_splits_can_be_open_together_also_to_overwrite(tmp_path):
    for start in (0, 10, 20):
        options = {"shard_size": 1, "overwrite": start > 0}
        with Writer(tmp_path, **options) as train, Writer(tmp_path, split="val", **options) as val:
            for sample in numbered(6, start):
                (val if sample["cls"] % 10 in (2, 4) else train).write(sample)
        assert classes(tmp_path) == [start + i for i in (0, 1, 3, 5)]
        assert classes(tmp_path, "val") == [start + 2, start + 4]
        assert not (tmp_path / ".wdsgen" / "work").exists()


def test_of_two_writers_of_one_split_the_later_to_close_fails_and_spoils_nothing(tmp_path):
    first, second = Writer(tmp_path / "set", shard_size=1), Writer(tmp_path / "set", shard_size=1)
    first.write({"cls": 0})
    second.write({"cls": 1})
    first.write({"cls": 3})
    second.write({"cls": 2})
    second.close()
    with pytest.raises(WdsgenError, match="written by another process first"):
        first.close()
    assert files(tmp_path / "set") == files(write(tmp_path / "alone", [{"cls": 1}, {"cls": 2}], shard_size=1))


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("name", ["notes.txt", "train/000000.tar"])
def test_other_peoples_data_is_untouched(tmp_path, name, overwrite):
    (tmp_path / "train").mkdir()
    (tmp_path / name).write_text("mine")
    with pytest.raises(WdsgenError, match=f"holds other data, such as {name}"):
        write(tmp_path, numbered(1), overwrite=overwrite)
    with pytest.raises(WdsgenError, match="is a file"):
        write(tmp_path / name, numbered(1), overwrite=overwrite)
    assert files(tmp_path) == {name: b"mine"}


def test_overwrite_replaces_the_set_and_nothing_beside_it(tmp_path):
    root = write(tmp_path / "set", numbered(4), shard_size=1, null=torch.ones(1, 2))
    write(root, numbered(1), split="val")
    (root / "test").mkdir()
    others = {"README.md": b"mine", "train/notes.txt": b"mine", "test/000000.tar": b"mine"}
    for name, data in others.items():
        (root / name).write_bytes(data)
    before = files(root)
    for overwrite, message in [(False, "holds other data"), (True, "is in the way")]:
        with pytest.raises(WdsgenError, match=message):
            write(root, numbered(1), split="test", overwrite=overwrite)
    with pytest.raises(WdsgenError, match="No sample was written"):
        write(root, [], overwrite=True)
    assert files(root) == before

    write(root, numbered(2, 7), overwrite=True)
    fresh = write(tmp_path / "fresh", numbered(2, 7))
    assert visible(root) == visible(fresh) | others
    assert stored(root) == sorted([*stored(fresh), *others.values()])


def test_damaged_manifests_allow_overwriting_only_if_they_show_the_tars_to_be_ours(tmp_path):
    manifest = write(tmp_path, numbered(1)) / ".wdsgen" / "manifest.json"
    manifest.write_text(manifest.read_text()[:-9])
    assert classes(write(tmp_path, numbered(1, 5), overwrite=True)) == [5]
    for path in (manifest, *(tmp_path / ".wdsgen/versions").iterdir()):
        path.write_text("")
    with pytest.raises(WdsgenError, match="holds other data"):
        write(tmp_path, numbered(1), overwrite=True)


def test_an_error_in_the_block_leaves_an_unfinished_set_that_a_rerun_replaces(tmp_path):
    with pytest.raises(KeyboardInterrupt), Writer(tmp_path / "set", shard_size=1) as writer:
        for sample in numbered(5):
            writer.write(sample)
        raise KeyboardInterrupt
    for read in (Dataset, verify):
        with pytest.raises(WdsgenError, match="is unfinished"):
            read(tmp_path / "set")
    assert files(write(tmp_path / "set", numbered(2))) == files(write(tmp_path / "fresh", numbered(2)))


def test_a_failed_split_leaves_the_others_readable_and_can_be_written_later(tmp_path):
    write(tmp_path, numbered(2))
    with pytest.raises(WdsgenError, match="Sample 3"):
        write(tmp_path, [*numbered(3), {}], split="val", shard_size=1)
    write(tmp_path, numbered(1), split="test")
    assert Dataset(tmp_path).splits == ["train", "test"]
    write(tmp_path, numbered(1, 9), split="val")
    assert (classes(tmp_path, "val"), list(files(tmp_path / "val"))) == ([9], ["000000.tar"])


def test_a_failed_write_cannot_be_swallowed_into_a_finished_set(tmp_path, monkeypatch):
    def fail(self, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    with pytest.raises(WdsgenError, match="unfinished after an error"), Writer(tmp_path) as writer:
        writer.write({"cls": 0})
        with monkeypatch.context() as patch, pytest.raises(WdsgenError, match=r"train\.0: No space left"):
            patch.setattr(ShardWriter, "_write", fail)
            writer.write({"cls": 1})
    assert not files(tmp_path)


@pytest.mark.parametrize(
    ("null", "message"),
    [
        (torch.ones(2, 5), "5 wide, and the samples' text is 8 wide"),
        (torch.ones(8), r"shape \[L, D\]"),
        (torch.full((2, 8), torch.nan), "16 NaN values"),
        ({"text": torch.ones(2, 8), "mask": torch.ones(3)}, "text has 2 tokens"),
        ({"embedding": torch.ones(2, 8)}, "has none of text"),
    ],
)
def test_a_null_that_cannot_stand_in_for_the_text_is_refused(tmp_path, null, message):
    with pytest.raises(WdsgenError, match=message):
        write(tmp_path, varied(1), null=null)
    assert not files(tmp_path)


def test_a_set_is_written_and_read_by_url(tmp_path):
    url = write(f"memory://{tmp_path}", numbered(3), shard_size=1)
    write(url, numbered(2, 5), overwrite=True)
    assert (classes(url), verify(url).problems) == ([5, 6], [])


def test_a_writer_that_outlives_the_modules_ends_in_silence(tmp_path):
    script = """
import os, sys, wdsgen
from wdsgen.storage import scratch
with wdsgen.Writer(sys.argv[1]) as writer:
    writer.write({"cls": 1})
os.kept = scratch, writer
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("failing", [None, 0, 2])
def test_a_shard_that_is_finished_on_a_thread_keeps_its_place_and_its_errors(tmp_path, monkeypatch, failing):
    expected = files(write(tmp_path / "plain", numbered(3), shard_size=1))
    finish, numbers = ShardWriter.finish, iter(range(3))

    def finish_or_fail(self):
        if next(numbers) == failing:
            self.abandon(OSError(errno.ENOSPC, "No space left on device"))
        return finish(self)

    monkeypatch.setattr("wdsgen.write.writer._WORTH_A_THREAD", 0)
    monkeypatch.setattr(ShardWriter, "finish", finish_or_fail)
    if failing is None:
        assert files(write(tmp_path / "set", numbered(3), shard_size=1)) == expected
        return
    with pytest.raises(WdsgenError, match="No space left"):
        write(tmp_path / "set", numbered(3), shard_size=1, append=True)
    assert not files(tmp_path / "set")


@pytest.mark.parametrize("names", [3, 300])
def test_the_index_does_not_depend_on_how_many_rows_wait_as_objects(tmp_path, monkeypatch, names):
    def index_with(rows):
        monkeypatch.setattr("wdsgen.write.shard._LOOSE_ROWS", rows)
        with Writer(root := tmp_path / str(rows)) as writer:
            for i in range(20):
                meta = {f"n{j}": j for j in range(i * names // 20)}
                sample = {"latents.npy": np.ones((4, 2, 2 + i % 3)), "caption.txt": "a", "json": meta}
                writer.write(sample | ({"caption@c1.txt": "b"} if i > 12 else {}))
        assert not verify(root).problems
        return {path.name for path in root.rglob("*") if path.suffix in (".parquet", ".bin")}

    assert index_with(1) == index_with(5) == index_with(1000)  # the files are named for their content
