"""`merge`, and `convert` on several sets."""

from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.editing.sets import column, keys, make
from tests.pictures import scene
from tests.sets import plain, write
from wdsgen import Dataset, WdsgenError, WdsgenWarning, merge

SHARED = {"latent_scale": 0.13, "latent_shift": [1, 2], "null": torch.ones(2, 4)}


def grouped(root, prefix, classes):
    samples = [
        {
            "__key__": f"{prefix}{i}",
            "__group__": i // 2,
            "cls": i % 2,
            "text.npy": np.full((3, 4), i, np.float32),
        }
        for i in range(4)
    ]
    return write(root, samples, classes=classes, **SHARED)


@pytest.mark.parametrize("how", ["merge", "convert", "parent"])
def test_all_that_the_sets_know_is_kept_and_their_groups_stay_apart(tmp_path, how):
    a, b = grouped(tmp_path / "in/a", "a", ["cat", "dog"]), grouped(tmp_path / "in/b", "b", ["owl", "cat"])
    wdsgen.add(b, lambda batch: {"score": batch["text"][:, 0, 0]})
    wdsgen.remove(b, keys=["b3"])
    (merge if how == "merge" else wdsgen.convert)(
        tmp_path / "in" if how == "parent" else [a, b], tmp_path / "out"
    )
    out = Dataset(tmp_path / "out")
    assert (out.latent_scale, out.latent_shift, plain(out.null["text"])) == (
        0.13,
        [1, 2],
        plain(torch.ones(2, 4)),
    )
    names = {one["__key__"]: out.classes[one["cls"]] for one in out}
    assert names == {
        "a0": "cat",
        "a1": "dog",
        "a2": "cat",
        "a3": "dog",
        "b0": "owl",
        "b1": "cat",
        "b2": "owl",
    }
    assert sorted(Counter(one["group"] for one in out).values()) == [1, 2, 2, 2]
    assert out.origin("b2") == "sample 2" and column(tmp_path / "out", "score") == {"b0": 0, "b1": 1, "b2": 2}


def test_sets_on_different_storages_merge_split_by_split(tmp_path):
    a = make(make(tmp_path / "a", range(3)), [9], split="val")
    b = make(f"memory://{tmp_path.name}", range(3, 6))
    assert merge([b, a], tmp_path / "out", shuffle=False, workers=1).samples == {"train": 6, "val": 1}
    assert [one["__key__"] for one in Dataset(tmp_path / "out")] == [f"k00{i}" for i in (3, 4, 5, 0, 1, 2)]


def test_sets_of_other_models_are_refused(tmp_path):
    def first(images):
        return images[:, :, ::8, ::8]

    def second(images):
        return -images[:, :, ::8, ::8]

    for name, vae in (("a", first), ("b", second)):
        write(tmp_path / f"{name}-in", [{"__key__": name, "png": scene(16, 16)}])
        wdsgen.encode(tmp_path / f"{name}-in", tmp_path / name, vae=vae, size=16)
    with pytest.raises(WdsgenError, match=r"the vae is .*first in one and .*second in the other"):
        merge([tmp_path / "a", tmp_path / "b"], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "numbers", "message"),
    [
        ({"latent_scale": 2}, [5], "latent_scale is 1.0 in one and 2.0"),
        ({"latent_scale": 1}, [1], "both have the key 'k001'"),
    ],
)
def test_sets_that_do_not_fit_are_refused(tmp_path, options, numbers, message):
    a, b = make(tmp_path / "a", range(3), latent_scale=1), make(tmp_path / "b", numbers, **options)
    with pytest.raises(WdsgenError, match=message):
        merge([a, b], tmp_path / "out")
    with pytest.raises(WdsgenError, match="lies within DEST"):
        merge([a, b], b, overwrite=True)
    assert len(keys(b)) == 1


def labelled(root, labels, classes):
    write(root, [{"__key__": f"{root.name}{label}", "cls": label} for label in labels], classes=classes)
    return root


@pytest.mark.parametrize("order", [1, -1])
def test_a_class_without_a_name_does_not_get_the_name_of_another_sets_class(tmp_path, order):
    sets = [labelled(tmp_path / "a", [0, 1], ["cat", "dog"]), labelled(tmp_path / "b", [0], None)]
    with pytest.raises(WdsgenError, match="no name for its class 0, which would become another set's 'cat'"):
        merge(sets[::order], tmp_path / "out", workers=1)


def test_two_classes_with_one_name_stay_apart(tmp_path):
    names = ["crane", "dog", "crane"]
    sets = [labelled(tmp_path / "a", [0, 1], names), labelled(tmp_path / "b", [2], names)]
    merge(sets, tmp_path / "out", workers=1)
    assert column(tmp_path / "out", "cls") == {"a0": 0, "a1": 1, "b2": 2}
    with pytest.raises(WdsgenError, match="two classes named 'crane'"):
        merge([sets[0], labelled(tmp_path / "c", [0], ["cat"])], tmp_path / "other", workers=1)


@pytest.mark.parametrize("name", ["sample 1.png", "sample 1, row 2.png", "sample 1/a.png"])
def test_files_that_are_named_like_a_writers_samples_merge_like_any_others(tmp_path, name):
    for number in range(2):
        file = tmp_path / f"source{number}" / name
        file.parent.mkdir(parents=True)
        Image.new("RGB", (8, 8), (90 * number, 0, 0)).save(file)
        file.with_suffix(".txt").write_text("red")
        wdsgen.convert(tmp_path / f"source{number}", tmp_path / f"set{number}", workers=1)
    with pytest.warns(WdsgenWarning, match="suffix -set2"):
        report = merge([tmp_path / "set0", tmp_path / "set1"], tmp_path / "out", workers=1)
    assert report.samples == {"train": 2}


def test_a_chosen_key_in_both_sets_is_refused_behind_automatic_keys(tmp_path):
    for number in range(2):
        write(tmp_path / str(number), [{"cls": number}, {"__key__": "chosen", "cls": number}])
    with pytest.raises(WdsgenError, match="both have the key 'chosen'"):
        merge([tmp_path / "0", tmp_path / "1"], tmp_path / "out", workers=1)
