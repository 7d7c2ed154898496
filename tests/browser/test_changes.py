"""The page's changes, read back through the library."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from webdataset import TarWriter

import wdsgen
from tests.browser.served import record, write_photos
from tests.example_sets import build_sets_of_pairs_and_clips
from tests.pictures import encoded, scene
from tests.servers.stores import s3_server
from tests.sets import plain, stacked, write
from wdsgen.browser import changes, words

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

RECORDS = [record(i) for i in range(40)]
KEY, CAPTION = RECORDS[4]["key"], RECORDS[4]["caption"]


def captions(root, split="train", **options):
    return {sample["__key__"]: sample["caption"] for sample in wdsgen.Dataset(root, split, **options)}


def letters(batch):
    return {"letters": [len(text) for text in batch["caption"]]}


def test_a_saved_caption_is_an_edit_and_leaves_what_was_computed_from_it_pending(photos, serve):
    wdsgen.add(photos, letters, fields=["caption"])
    client, typed = serve(photos), '<b>"é"</b>\n=1+1 \U0001f408'
    assert client.save(KEY, [CAPTION], [typed]) == {"before": 2, "version": 3, "keys": [KEY]}
    assert wdsgen.history(photos)[-1]["command"] == "edit"
    assert {one["key"]: one["caption"] for one in wdsgen.ls(photos)} == {
        one["key"]: one["caption"] for one in RECORDS
    } | {KEY: typed}
    assert client.sample(KEY)["pending"] == ["letters"] and client.keys(filters={"pending": ["yes"]}) == [KEY]
    assert f"wdsgen update {photos}" in client.ask("pending", version=3)["note"]
    wdsgen.update(photos, letters=letters)
    assert client.ask("pending", version=4)["note"] is None and not client.keys(filters={"pending": ["yes"]})
    assert client.save(KEY, [CAPTION], [typed])["version"] == 4  # as after a lost answer


def test_a_caption_that_has_changed_is_a_conflict_and_a_change_to_others_is_none(photos, serve):
    client = serve(photos)
    number = client.sample(KEY)["number"]
    wdsgen.remove(photos, keys=[RECORDS[0]["key"]])
    wdsgen.edit(photos, {KEY: {"caption": "theirs"}})
    assert client.save(KEY, [CAPTION], ["mine"], 409)["captions"] == ["theirs"]
    client.ask("save", split="train", key=KEY, likely=number, earlier=["theirs"], typed=["mine"])
    assert captions(photos) == {one["key"]: one["caption"] for one in RECORDS[1:]} | {KEY: "mine"}
    wdsgen.edit(photos, {KEY: {"split": "val"}})
    assert "moved to another split" in client.save(KEY, ["mine"], ["again"], 404)["error"]


@pytest.mark.parametrize(
    ("other", "status", "kept"), [(KEY, 409, "theirs"), (RECORDS[9]["key"], 200, "mine")]
)
def test_an_edit_between_the_check_and_the_commit_is_not_overwritten(
    photos, serve, monkeypatch, other, status, kept
):
    edit_rows, rivals = changes.edit_rows, [other]

    def after_a_rival(*arguments):
        if rivals:
            wdsgen.edit(photos, {rivals.pop(): {"caption": "theirs"}})
        return edit_rows(*arguments)

    monkeypatch.setattr(changes, "edit_rows", after_a_rival)
    serve(photos).save(KEY, [CAPTION], ["mine"], status)
    assert (captions(photos)[KEY], captions(photos)[other]) == (kept, "theirs")


def test_saves_from_several_tabs_at_once_all_land(photos, serve):
    client = serve(photos)
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda one: client.save(one["key"], [one["caption"]], [one["key"]]), RECORDS[:12]))
    assert [key for key, caption in captions(photos).items() if key == caption] == [
        one["key"] for one in RECORDS[:12]
    ]


def test_a_caption_can_be_emptied_and_a_set_without_captions_can_get_one(photos, serve, tmp_path):
    serve(photos).save(KEY, [CAPTION], [" "])
    assert captions(photos)[KEY] == ""
    bare = write(tmp_path / "bare", [{"__key__": key, "png": scene(8, 8)} for key in "ab"])
    client = serve(bare)
    client.save("b", client.sample("b")["captions"], ["first"])
    client.apply(client.selection(), kind="add_words", text="TOK", at_start=True)
    assert captions(bare) == {"a": "TOK", "b": "TOK, first"}


def test_every_caption_of_a_list_is_edited(tmp_path, serve):
    samples = [
        {"__key__": "a", "caption.txt": "a cat", "json": {"captions": ["a cat", "the cat"], "id": 2**60 + 1}}
    ]
    samples += [
        {"__key__": "b", "caption.txt": "one cat", "json": {}},
        {"__key__": "c", "caption.txt": "dog", "json": {"captions": ["dog", "no cat"]}},
    ]
    client = serve(root := write(tmp_path / "set", samples))
    client.save("a", ["a cat", "the cat"], ["a cat", "that cat"])
    assert (
        client.apply(client.selection(), kind="replace_words", text="cat", replacement="fox")["changed"] == 3
    )
    assert [(one["caption"], one["meta"]) for one in wdsgen.Dataset(root)] == [
        ("a fox", {"captions": ["a fox", "that fox"], "id": 2**60 + 1}),
        ("one fox", {}),
        ("dog", {"captions": ["dog", "no fox"]}),
    ]


@pytest.mark.parametrize(
    ("rewrite", "before", "after"),
    [
        (words.adding("TOK", "words", True), "a cat", "TOK, a cat"),
        (words.adding("TOK", "words", False), "A cat. ", "A cat. TOK"),
        (words.adding("TOK", "words", False), "a tok cat", "a tok cat"),
        (words.adding("red", "tags", False), "red hair,", "red hair, red"),
        (words.replacing("cat", "words", r"\1 $&"), "Cat, catalog, cat", r"\1 $&, catalog, \1 $&"),
        (
            words.replacing("a.b (c)", "tags", "x"),
            "a.b (c),  a.b (c) , aXb (c), a.b (c) d",
            "x,  x , aXb (c), a.b (c) d",
        ),
        (words.replacing("猫", "anywhere", "犬"), "黒猫が", "黒犬が"),
        (words.removing("red", "words"), "red, a red red cat, red, redder, is red.", "a cat, redder, is."),
        (words.removing("red", "words"), "a, red red hat, red", "a, hat"),
        (words.removing("red", "words"), "a (red cat),red,b\nred c", "a (cat),b\nc"),
        (words.removing("red", "tags"), "red, red hair, red, red, b, red", "red hair, b"),
        (words.removing("red", "words"), " odd  ,spaces,, ", " odd  ,spaces,, "),
        (words.removing("猫", "anywhere"), "黒猫が", "黒が"),
    ],
)
def test_words_are_literal_and_leave_a_tidy_caption(rewrite, before, after):
    assert rewrite(before) == after


def test_removing_a_tag_equals_filtering_the_list_of_tags():
    draw = random.Random(0)
    for _ in range(300):
        tags = draw.choices(["x", "x y", "y", "y x", "xx"], k=draw.randint(1, 6))
        assert words.removing("x", "tags")(", ".join(tags)) == ", ".join(tag for tag in tags if tag != "x")


def test_a_preview_counts_and_shows_what_is_then_done_and_changes_nothing(photos, serve):
    client = serve(photos)
    selection, action = (
        client.selection(search="cat"),
        {"kind": "replace_words", "text": "red", "replacement": "pink"},
    )
    plan = client.ask("preview", selection=selection, action=action)
    changed = {
        one["key"]: one["caption"].replace("red", "pink") for one in RECORDS if "red cat" in one["caption"]
    }
    assert (plan["changed"], plan["unchanged"], len(wdsgen.history(photos))) == (
        len(changed),
        20 - len(changed),
        1,
    )
    assert [one["after"][0] for one in plan["examples"]] == list(changed.values())
    client.apply(selection, **action)
    assert captions(photos) == {one["key"]: one["caption"] for one in RECORDS} | changed


def test_places_in_a_sorted_view_are_moved_repeated_and_removed(photos, serve):
    client, keys = serve(photos), sorted((one["key"] for one in RECORDS), reverse=True)

    def at(*places):
        return client.selection(places, sort="key", descending=True)

    assert client.apply(at([0, 3], [2, 4]), kind="repeats", repeats=3)["changed"] == 4
    assert {one["key"] for one in wdsgen.ls(photos, where="repeats == 3")} == set(keys[:4])
    assert client.apply(at([0, 5]), kind="repeats", repeats=3)["unchanged"] == 4
    client.apply(at([1, 2], [38, 40]), kind="move", split="val")
    assert set(captions(photos, "val")) == {keys[1], *keys[38:]}
    client.apply(at([0, 2]), kind="remove")
    assert set(captions(photos)) == set(keys[3:38])
    assert [one["command"] for one in wdsgen.history(photos)[1:]] == ["edit", "edit", "edit", "remove"]


def test_a_selection_means_the_samples_that_were_listed_however_the_set_has_changed(photos, serve):
    client = serve(photos)
    selection = client.selection([[10, 14]])
    wdsgen.remove(photos, keys=[one["key"] for one in RECORDS[:11]])
    wdsgen.compact(photos, shard_size="20KB", workers=1)
    stale = client.ask("preview", selection=selection, action={"kind": "remove"})
    assert (stale["changed"], stale["gone"]) == (3, 1)
    wdsgen.edit(photos, {RECORDS[30]["key"]: {"caption": "new"}})
    client.ask("apply", 409, selection=selection, action={"kind": "remove"}, base=stale["base"])
    client.apply(selection, kind="remove")
    assert set(captions(photos)) == {one["key"] for one in RECORDS[14:]}


def test_the_count_includes_the_rest_of_a_group(tmp_path, serve):
    root = write(
        tmp_path / "set", [{"__key__": str(i), "__group__": i // 3, "caption.txt": "a"} for i in range(9)]
    )
    client = serve(root)
    plan = client.apply(client.selection([[4, 5]]), kind="move", split="val")
    assert (plan["changed"], plan["along"], set(captions(root, "val"))) == (3, 2, set("345"))


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        ({"kind": "remove"}, "every sample"),
        ({"kind": "move", "split": "../x"}, "split"),
        ({"kind": "repeats", "repeats": 1.5}, "whole number"),
        ({"kind": "remove_words", "text": " "}, "Type the words"),
        ({"kind": "erase"}, "kind"),
    ],
)
def test_an_action_that_cannot_be_done_is_refused_in_its_preview(photos, serve, action, cause):
    client = serve(photos)
    assert cause in client.ask("preview", 400, selection=client.selection(), action=action)["error"]


def test_undo_never_takes_back_a_change_that_the_page_has_not_seen(photos, serve):
    client = serve(photos)
    client.save(KEY, [CAPTION], ["mine"])
    wdsgen.edit(photos, {RECORDS[0]["key"]: {"caption": "theirs"}})
    client.ask("restore", 409, version=1, base=2)
    client.ask("restore", version=1, base=3)
    assert captions(photos) == captions(photos, version=1)
    assert [one["words"] for one in client.ask("history", limit=2)] == [
        "revert to version 1",
        "edit caption: 1 changed",
    ]


def test_an_erased_sample_is_gone_from_every_version_at_once(photos, serve):
    client = serve(photos)
    assert KEY in client.keys(version=1) and client.sample(KEY, version=1)
    selection = client.selection([[10, 11]])
    wdsgen.remove(photos, keys=[KEY], erase=True)
    client.ask(
        "preview", 409, selection=selection, action={"kind": "remove"}
    )  # its place is now a neighbour's
    assert client.keys(version=1) == [one["key"] for one in RECORDS if one["key"] != KEY]
    client.ask("sample", 404, split="train", key=KEY, version=1)


def test_duplicates_are_those_of_dupes_and_their_copies_can_be_removed(tmp_path, serve):
    root = write_photos(tmp_path / "set", 43)
    copy = {
        "jpg": encoded(scene(300, 200, seed=8).resize((150, 100)), "JPEG"),
        "caption.txt": "a",
        "cls": 0,
        "json": {},
    }
    write(root, [copy | {"__key__": "held"}], split="val")
    client, expected = serve(root), wdsgen.dupes(root)["groups"]
    assert not client.ask("duplicates", version=2)["is_started"]
    found = search_duplicates(client)
    assert [[(one["key"], one["role"]) for one in group["tiles"]] for group in found["groups"]] == [
        [(one["key"], one["match"]) for one in group["samples"]] for group in expected
    ]
    assert (found["total"], found["leaks"]) == (4, 1)
    client.apply({"view": client.view(), "copies": "leaks"}, kind="remove")
    assert set(captions(root, version=2)) - set(captions(root)) == {record(8)["key"]}


def test_a_set_on_s3_is_changed_like_a_local_one(serve):
    with s3_server() as store:
        url, options = f"{store.url}/photos", {"storage_options": store.options}
        client = serve(write_photos(url, 8, **options), **options)
        client.save(KEY, [CAPTION], ["mine"])
        client.apply(client.selection([[0, 2]]), kind="move", split="val")
        assert captions(url, **options) == {one["key"]: one["caption"] for one in RECORDS[2:8]} | {
            KEY: "mine"
        }
        assert store.options["secret"] not in str(client.ask("about"))


def test_another_tools_tars_are_shown_and_changed_without_being_touched(tmp_path, serve):
    with TarWriter(str(tmp_path / "0.tar")) as writer:
        for i in range(3):
            caption = {"txt": "theirs"} if i else {}
            writer.write(
                {"__key__": f"a b/é{i}", "jpg": encoded(scene(20, 10, i), "JPEG", orientation=6), **caption}
            )
    wdsgen.index(tmp_path)
    before, client = (tmp_path / "0.tar").read_bytes(), serve(tmp_path)
    assert [tile["caption"] for tile in client.tiles()] == ["", "theirs", "theirs"]
    assert client.picture(client.sample("a b/é1")).size == (10, 20)
    client.save("a b/é0", [""], ["new"])
    client.apply(client.selection([[2, 3]]), kind="add_words", text="tag")
    assert list(captions(tmp_path).values()) == ["new", "theirs", "theirs, tag"]
    move = {"selection": client.selection([[0, 1]]), "action": {"kind": "move", "split": "val"}}
    assert "another tool's tars" in client.ask("apply", 400, base=3, **move)["error"]
    assert (tmp_path / "0.tar").read_bytes() == before


def search_duplicates(client):
    version = client.ask("about")["version"]
    while "groups" not in (found := client.ask("duplicates", version=version, starts=True)):
        assert not found["error"]
        time.sleep(0.02)
    return found


def test_removing_the_copies_leaves_one_of_each_picture_whichever_have_gone(tmp_path, serve):
    pictures = {"a0": 0, "a1": 0, "b0": 1, "b1": 1, "b2": 1}
    samples = [
        {"__key__": key, "png": scene(32, 32, seed), "caption.txt": key} for key, seed in pictures.items()
    ]
    client = serve(root := write(tmp_path / "set", samples))
    assert search_duplicates(client)["copies"] == 3
    selection = {"view": client.view(), "copies": "all"}
    wdsgen.remove(root, keys=["a0", "b0"])
    [group] = client.ask("duplicates", version=2)["groups"]
    assert [(one["key"], one["role"]) for one in group["tiles"]] == [("b1", "keep"), ("b2", "exact")]
    client.apply(selection, kind="remove")
    assert set(captions(root)) == {"a1", "b1"}
    wdsgen.compact(root, prune=True, workers=1)
    assert not client.ask("duplicates", version=4)["is_started"]


def test_a_pair_gets_its_caption_words_and_repeats_as_a_whole(tmp_path, serve):
    build_sets_of_pairs_and_clips(tmp_path, tmp_path / "sources")
    client = serve(root := tmp_path / "preferences")
    tile = client.tiles()[0]
    assert len(client.save(tile["key"], [tile["caption"]], ["new"])["keys"]) == 2
    for action in ({"kind": "add_words", "text": "TOK2"}, {"kind": "repeats", "repeats": 3}):
        plan = client.apply(client.selection([[1, 2]]), **action)
        assert (plan["changed"], plan["along"], plan["unchanged"]) == (2, 1, 0)
    for size in (1, 5, 10):
        batches = list(wdsgen.recipes.preference_pairs(root, size, size=16))
        assert all(batch["caption"][:size] == batch["caption"][size:] for batch in batches)
        assert [text for batch in batches for text in batch["caption"]].count("new, TOK2") == 6


def test_a_stacked_group_moves_after_an_edit_and_keeps_its_values(tmp_path, serve):
    records = [one | {"caption.txt": f"prompt {i}"} for i, one in enumerate(stacked(5))]
    root = write(write(tmp_path / "set", records[:4]), [records[4] | {"__key__": "held"}], split="val")
    client, before = serve(root), {one["__key__"]: plain(one) for one in wdsgen.Dataset(root)}
    keys = list(before)
    client.save(keys[1], ["prompt 0"], ["new"])
    client.apply(client.selection([[0, 1], [3, 4]]), kind="move", split="val")
    val = wdsgen.Dataset(root, "val", where=lambda s: s.group < 14)
    moved = wdsgen.ls(root, split="val", columns=["caption", "hpsv2"])[3:]
    assert [(one["key"], one["caption"]) for one in moved] == list(
        zip(keys[:6], ["new"] * 3 + ["prompt 1"] * 3, strict=True)
    )
    assert all(
        plain(val[key])[name] == before[key][name]
        for key in keys[3:6]
        for name in ("latents", "meta", "group")
    )
    wdsgen.edit(root, {keys[7]: {"caption": "its own"}})
    with pytest.raises(wdsgen.WdsgenError, match="Move them to a new split"):
        wdsgen.edit(root, {keys[6]: {"split": "val"}})
    wdsgen.edit(root, {keys[6]: {"split": "test"}})
    wdsgen.edit(root, {keys[0]: {"split": "test"}})
    listed = [one["caption"] for one in wdsgen.ls(root, split="test")]
    assert listed == ["prompt 2", "its own", "prompt 2", "new", "new", "new"]
    assert not wdsgen.verify(root).problems
