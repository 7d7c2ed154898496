"""The old version is whole until the new one commits, and is then freed."""

import pytest
from PIL import Image

import wdsgen
from tests.format.sets import contents, copy_of_format_1, hidden_data, visible_tars, write
from tests.sets import files, stored, visible

OPTIONS = {"workers": 1, "shard_size": "8KB", "shuffle": False}


def pictures(folder, count, word):
    folder.mkdir()
    for i in range(count):
        Image.effect_noise((48, 48), 64).save(folder / f"{i:02d}.jpg")
        (folder / f"{i:02d}.txt").write_text(f"{word} {i}")
    return folder


def captions(root):
    assert not wdsgen.verify(root).problems
    return [sample["caption"] for sample in wdsgen.Dataset(root)]


def test_a_failed_overwrite_leaves_the_old_set_and_a_rerun_resumes_and_frees_it(tmp_path):
    root, source = tmp_path / "set", pictures(tmp_path / "new", 16, "new")
    wdsgen.convert(pictures(tmp_path / "old", 30, "old"), root, **OPTIONS)
    before, good = files(root), (source / "15.jpg").read_bytes()
    (source / "15.jpg").write_bytes(bytes(len(good)))
    with pytest.raises(wdsgen.WdsgenError, match=r"15\.jpg"):
        wdsgen.convert(source, root, overwrite=True, **OPTIONS)
    assert before.items() <= files(root).items() and visible(root).keys() <= before.keys()
    assert captions(root) == [f"old {i}" for i in range(30)]

    (source / "15.jpg").write_bytes(good)
    report = wdsgen.convert(source, root, overwrite=True, **OPTIONS)
    assert 0 < report.reused < report.shards
    assert captions(root) == [f"new {i}" for i in range(16)]
    assert visible_tars(root) == [f"train/{number:06d}.tar" for number in range(report.shards)]
    wdsgen.convert(source, tmp_path / "fresh", **OPTIONS)
    assert visible(root) == visible(tmp_path / "fresh") and stored(root) == stored(tmp_path / "fresh")


@pytest.mark.parametrize("is_format_1", [False, True])
def test_an_overwrite_frees_every_split_and_version_and_counts_from_0_again(tmp_path, is_format_1):
    root = tmp_path / "set"
    if is_format_1:
        copy_of_format_1(root)
    else:
        for numbers, options in [(range(5), {}), ([5], {"append": True}), ([6], {"split": "val"})]:
            write(root, numbers, **options)
    for numbers in ([7, 8, 9], [7, 8, 9], [1]):
        write(root, numbers, overwrite=True)
        fresh = write(tmp_path / "fresh" / str(wdsgen.Dataset(root).version), numbers)
        assert contents(root) == {"train": numbers}
        assert visible(root) == visible(fresh) and stored(root) == stored(fresh)
        assert hidden_data(root) == hidden_data(fresh)
