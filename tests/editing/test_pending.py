"""A computed value is never delivered with an input that it was not made from."""

import shutil

import numpy as np
import pytest
import torch

import wdsgen
from tests.editing import sources
from tests.editing.sets import column
from tests.editing.sources import Item, embed, png, pooled, spelled
from tests.sets import write
from wdsgen import Dataset, Loader, WdsgenError, WdsgenWarning, bucket_batch, decode
from wdsgen.runtime.errors import ConflictError

pytestmark = pytest.mark.filterwarnings("ignore:Pending:wdsgen.WdsgenWarning")


@pytest.fixture
def src(tmp_path):
    sources.write(
        sources.folder, tmp_path / "src", [Item(str(i), 10 * i, f"a, b, {i}") for i in range(1, 10)]
    )
    return tmp_path / "src"


@pytest.fixture
def root(src, tmp_path):
    wdsgen.encode(src, tmp_path / "set", vae=pooled, text_encoder=embed, size=16, image_format="png")
    return tmp_path / "set"


def key_of(root, origin):
    return next(row["key"] for row in wdsgen.ls(root) if row["origin"] == origin)


def pairs(root, *stages, epochs=1):
    loader = Loader(root, bucket_batch(3, tail="short"), decode(), *stages, threads=0)
    batches = [batch for _ in range(epochs) for batch in loader]
    return {
        (one, spelled(text))
        for batch in batches
        for one, text in zip(batch["caption"], batch["text"], strict=True)
    }


def test_every_reader_refuses_old_text_and_the_others_work(root):
    key = key_of(root, "1.png")
    with pytest.warns(WdsgenWarning, match=r"text for 1 sample.*wdsgen update"):
        wdsgen.edit(root, {key: {"caption": "a dog"}})
    for _ in range(2):
        data = Dataset(root)
        assert data.pending["text"] == 1 == wdsgen.inspect(root)["pending"]["text"]
        readers = [
            lambda: Loader(root, bucket_batch(1), decode()),
            lambda: Loader(root, bucket_batch(1)),
            lambda: list(wdsgen.read_shards()(data)),  # noqa: B023
            lambda: data[key],  # noqa: B023
            lambda: data.urls,  # noqa: B023
        ]
        for read in readers:
            with pytest.raises(WdsgenError, match=r"pending.*wdsgen update"):
                read()
        assert len(list(Loader(root, bucket_batch(1), decode(fields=["latents", "caption"])))) == 9
        assert not Dataset(root, where=f"key != {key!r}").pending
        wdsgen.compact(root)


def test_an_edit_that_is_undone_or_changes_nothing_leaves_nothing_pending(root):
    key = key_of(root, "1.png")
    assert not wdsgen.edit(root, {key: {"caption": "a, b, 1"}}).pending
    assert wdsgen.edit(root, {key: {"caption": "a dog"}}).pending
    assert not wdsgen.edit(root, {key: {"caption": "a, b, 1"}}).pending


def test_an_update_runs_the_encoder_on_that_caption_alone_even_without_its_source(src, tmp_path):
    seen = []

    def watched(captions):
        seen.extend(captions)
        return embed(captions)

    root = tmp_path / "set"
    wdsgen.encode(src, root, vae=pooled, text_encoder=watched, size=16, flip=True, caption_variants=2)
    wdsgen.edit(
        root, {key_of(root, "1.png"): {"caption": "x, y, z"}, key_of(root, "2.png"): {"caption": "one"}}
    )
    shutil.rmtree(src)
    seen.clear()
    with pytest.warns(WdsgenWarning, match="source"):
        with pytest.raises(WdsgenError, match="text_encoder=function"):
            wdsgen.update(root)
        with pytest.raises(WdsgenError, match="not the one"):
            wdsgen.update(root, text_encoder=lambda captions: embed(captions) * 2)
        assert wdsgen.update(root, text_encoder=watched).version == 3
    assert sorted(seen) == ["one", "x, y, z", "x, z, y"]
    drawn = pairs(root, wdsgen.pick_caption(), epochs=20)
    assert all(caption == text for caption, text in drawn)
    assert {"one", "x, y, z", "x, z, y"} <= dict(drawn).keys() and not {"a, b, 1", "a, 2, b"} & dict(
        drawn
    ).keys()


def test_a_score_made_from_pending_text_is_pending_and_follows_it(root):
    def first(batch):
        return {"initial": batch["text"][:, 0, 0]}

    wdsgen.add(root, first, fields=["text"])
    key = key_of(root, "1.png")
    assert wdsgen.edit(root, {key: {"caption": "z"}}).pending["initial"] == 1
    assert key not in column(root, "initial")
    with pytest.raises(WdsgenError, match=r"initial of 1 sample.*pending"):
        Loader(root, bucket_batch(1), decode(fields=["latents"]), wdsgen.normalize_scores("initial"))
    assert wdsgen.update(root, text_encoder=embed).pending == {"initial": 1}
    assert not wdsgen.update(root, first=first).pending
    assert column(root, "initial")[key] == ord("z")


def test_a_function_with_other_code_makes_its_values_anew_but_no_hand_value(root):
    wdsgen.add(root, lambda batch: {"n": [1] * len(batch["caption"])}, fields=["caption"])
    wdsgen.edit(root, {key_of(root, "1.png"): {"n": 7}})
    wdsgen.update(root, n=lambda batch: {"n": [2] * len(batch["caption"])})
    assert sorted(column(root, "n").values()) == [2] * 8 + [7]
    with pytest.raises(WdsgenError, match=r"cannot use m.*: n"):
        wdsgen.update(root, m=len)


def test_a_sample_that_comes_later_is_pending_if_it_passes_the_functions_condition(src, tmp_path):
    def one(batch):
        return {"one": [1] * len(batch["caption"])}

    root = tmp_path / "set"
    wdsgen.convert(src, root)
    wdsgen.add(root, one, fields=["caption"], where='"a" in caption')
    sources.folder(src, [Item("x", 1, "a"), Item("y", 2, "b")])
    assert wdsgen.update(root).pending == {"one": 1}
    wdsgen.update(root, one=one)
    assert len(column(root, "one")) == 10


def test_cached_text_from_an_unknown_model_is_pending_once_its_caption_is_replaced(tmp_path):
    text = {"text.npy": np.ones((2, 4), np.float32)}
    write(
        tmp_path, [{"__key__": "a", "caption.txt": "a", **text}, {"__key__": "b", "caption.txt": "", **text}]
    )
    assert wdsgen.edit(tmp_path, {"a": {"caption": "x"}, "b": {"caption": "x"}}).pending == {"text": 1}
    with pytest.raises(WdsgenError, match="does not know the model"):
        Dataset(tmp_path)["a"]
    assert not wdsgen.edit(tmp_path, {"a": {"text": np.zeros((2, 4), np.float32)}}).pending
    assert wdsgen.edit(tmp_path, {"a": {"caption": "y"}}).pending == {"text": 1}


def test_a_pending_value_stays_so_in_a_set_made_from_this_one_and_can_be_computed_there(root, tmp_path):
    wdsgen.edit(root, {key_of(root, "1.png"): {"caption": "a dog"}})
    assert wdsgen.merge([root], tmp_path / "copy").pending["text"] == 1
    wdsgen.update(tmp_path / "copy", text_encoder=embed)
    assert ("a dog", "a dog") in pairs(tmp_path / "copy")


def test_a_hand_caption_stays_ahead_of_the_text_of_a_set_that_is_the_source(root, src, tmp_path):
    copy = tmp_path / "copy"
    wdsgen.convert(root, copy)
    wdsgen.edit(copy, {key_of(copy, "1.png"): {"caption": "a dog"}})
    wdsgen.edit(root, {key_of(root, "1.png"): {"stars": 3}})
    assert wdsgen.convert(root, copy, update=True).pending["text"] == 1
    wdsgen.update(copy, text_encoder=embed)
    wdsgen.edit(root, {key_of(root, "1.png"): {"stars": 4}})
    wdsgen.update(copy, text_encoder=embed)
    assert ("a dog", "a dog") in pairs(copy) and list(column(copy, "stars").values()) == [4]


def test_a_new_picture_by_hand_takes_the_old_ones_scores_and_latents_away(src, tmp_path):
    root = tmp_path / "set"
    wdsgen.convert(src, root, image_format="png")
    wdsgen.encode(root, vae=pooled, size=16)
    key = key_of(root, "1.png")
    wdsgen.edit(root, {key: {"stars": 5}})
    assert wdsgen.edit(root, {key: {"image": png(200)}}).pending["latents"] == 1
    assert not column(root, "stars")
    (src / "1.txt").write_text("changed in the source")
    wdsgen.update(root, vae=pooled)
    assert torch.allclose(Dataset(root)[key]["latents"], torch.tensor(200.0), atol=0.01)


@pytest.mark.parametrize("rival", ["edit", "remove", "move"])
def test_a_change_beside_an_update_is_not_lost(root, src, rival):
    key = key_of(root, "1.png")
    (src / "1.txt").write_text("from the source")
    changes = {
        "edit": lambda: wdsgen.edit(root, {key: {"stars": 1}}),
        "remove": lambda: wdsgen.remove(root, keys=[key]),
        "move": lambda: wdsgen.edit(root, {key: {"split": "val"}}),
    }
    left = [changes[rival]]
    with pytest.raises(ConflictError):
        wdsgen.update(root, text_encoder=embed, progress=lambda *_: left and left.pop()())
    wdsgen.update(root, text_encoder=embed)
    assert (
        (key in Dataset(root))
        == (rival == "edit")
        == (key in column(root, "stars") if rival == "edit" else False)
    )


def test_values_made_while_their_input_changes_are_not_committed(root):
    key = key_of(root, "1.png")

    def edits(batch):
        wdsgen.edit(root, {key: {"caption": "a dog"}})
        return {"letters": list(map(len, batch["caption"]))}

    with pytest.raises(ConflictError, match="caption"):
        wdsgen.add(root, edits, fields=["caption"])


def test_a_hand_caption_is_rewritten_once(src, tmp_path):
    wdsgen.encode(src, root := tmp_path / "set", text_encoder=embed, replace={"cat": "red cat"})
    wdsgen.edit(root, {key_of(root, "1.png"): {"caption": "a cat"}})
    for shade in (1, 2):
        wdsgen.update(root, text_encoder=embed)
        assert ("a red cat", "a red cat") in pairs(root)
        (src / "1.png").write_bytes(png(shade))
