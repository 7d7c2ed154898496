"""Seeded sequences of every kind of change, on every kind of source, against a plain dict."""

import copy
import random
from dataclasses import dataclass, replace

import pytest
import torch

import wdsgen
from tests.caption_server import MODEL, caption_server, colour_caption
from tests.editing import sources
from tests.editing.sets import column
from tests.editing.sources import Item, embed, pooled, shade_of, spelled

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

NAMED = [sources.folder, sources.kohya, sources.table, sources.coco, sources.webdataset, sources.a_set]
STEPS = 30


def letters(batch):
    return {"letters": [len(text) for text in batch["caption"]]}


@dataclass
class Stored:
    """What the set should have for one sample."""

    given: Item
    """The source's sample as the set last read it."""
    key: str | None = None
    split: str | None = None
    own_caption: str | None = None
    is_by_hand: bool = False
    stars: float | None = None
    embedded: str | None = None
    counted: str | None = None
    """The captions that its text and its number of letters were made from."""
    is_removed: bool = False

    @property
    def caption(self):
        return self.given.caption if self.own_caption is None else self.own_caption


class Machine:
    def __init__(self, kind, mode, folder, seed, server):
        self.kind, self.mode, self.random, self.server = kind, mode, random.Random(seed), server
        self.src, self.root = folder / "src", folder / "set"
        self.has_captions = kind is not sources.latent_shards
        self.has_pictures = self.has_captions and kind is not sources.prompts
        self.is_captioned = self.is_counted = False
        self.numbers, self.items, self.stored, self.versions, self.keys = iter(range(1, 999)), {}, {}, {}, {}
        self.shades = iter(range(5, 256, 5))
        for _ in range(10):
            self.insert()
        self.write_source()
        options = {"split": "train=0.7,val=0.3", "workers": 1} | (
            {"image_format": "png"} if self.has_pictures else {}
        )
        self.models = (
            {"text_encoder": embed} | ({"vae": pooled} if self.has_pictures else {})
            if mode != "convert"
            else {}
        )
        size = {"size": 16} if self.has_pictures else {}
        if mode == "encode":
            wdsgen.encode(self.src, self.root, **options, **self.models, **size)
        else:
            wdsgen.convert(self.src, self.root, **options)
        if mode == "in place":
            wdsgen.encode(self.root, **self.models, **size)
        self.follow_source()

    def write_source(self):
        sources.write(self.kind, self.src, list(self.items.values()))

    def live(self):
        return {number: one for number, one in self.stored.items() if not one.is_removed}

    def any_stored(self):
        return self.random.choice(list(self.live().values()))

    def any_item(self):
        return self.random.choice(list(self.items))

    # Changes to the source

    def insert(self):
        number, items = next(self.numbers), list(self.items.items())
        item = Item(f"n{number}", next(self.shades), f"photo {number}" if self.has_captions else "")
        items.insert(self.random.randint(0, len(items)), (number, item))
        self.items = dict(items)

    def delete(self):
        if len(self.items.keys() & self.live().keys()) > 6:
            del self.items[self.any_item()]

    def rename(self):
        """A sample whose name and picture both change is another sample, so only one changes at a time."""
        number = self.any_item()
        if number not in self.stored or self.stored[number].given.shade == self.items[number].shade:
            self.items[number].name = f"r{next(self.numbers)}"

    def recaption(self):
        if self.has_pictures:
            self.items[self.any_item()].caption = f"source's {next(self.numbers)}"

    def repaint(self):
        number = self.any_item()
        if (
            self.kind in NAMED
            and number in self.live()
            and self.stored[number].given.name == self.items[number].name
        ):
            self.items[number].shade = next(self.shades)

    # Changes to the set

    def update(self):
        self.write_source()
        functions = {"letters": letters} if self.is_counted else {}
        before = wdsgen.Dataset(self.root, self.any_stored().split).version
        report = wdsgen.update(
            self.root, endpoint=self.server.url, allow_shrink=True, **self.models, **functions
        )
        assert report.version <= before + 1 and not report.pending
        self.follow_source()

    def follow_source(self):
        # What a person removed stays known, whether or not the source has it.
        self.stored = {
            number: one for number, one in self.stored.items() if number in self.items or one.is_removed
        }
        for number, item in self.items.items():
            one = self.stored.setdefault(number, Stored(replace(item)))
            if one.is_removed:
                continue
            if item.caption != one.given.caption:
                one.own_caption, one.is_by_hand = None, False
            if item.shade != one.given.shade:
                one.stars = None
            one.given = replace(item)
            if self.is_captioned and not one.is_by_hand:
                one.own_caption = colour_caption((item.shade,) * 3)
            one.embedded = one.counted = one.caption

    def edit_caption(self):
        if self.has_captions:
            one = self.any_stored()
            one.own_caption, one.is_by_hand = f"by hand {next(self.numbers)}", True
            wdsgen.edit(self.root, {one.key: {"caption": one.own_caption}})

    def score(self):
        one = self.any_stored()
        one.stars = float(next(self.numbers))
        wdsgen.edit(self.root, {one.key: {"stars": one.stars}})

    def move(self):
        one = self.any_stored()
        one.split = self.random.choice(["train", "val", "test"])
        wdsgen.edit(self.root, {one.key: {"split": one.split}})

    def remove(self):
        number = self.random.choice(list(self.live()))
        item, one = self.items.get(number), self.stored[number]
        if len(self.live()) > 6 and (item is None or item == one.given):
            one.is_removed = True
            wdsgen.remove(self.root, keys=[one.key])

    def count_letters(self):
        if self.has_captions and not self.is_counted:
            wdsgen.add(self.root, letters, fields=["caption"])
            self.is_counted = True
            for one in self.stored.values():
                one.counted = one.caption

    def caption(self):
        if self.has_pictures and self.mode != "encode" and not self.is_captioned:
            wdsgen.caption(self.root, endpoint=self.server.url, model=MODEL, existing="replace")
            self.is_captioned = True
            for one in self.live().values():
                if not one.is_by_hand:
                    one.own_caption = colour_caption((one.given.shade,) * 3)

    def compact(self):
        wdsgen.compact(self.root, workers=1)

    def revert(self):
        """The source goes back too, so that no sample changes in both its name and its picture."""
        version = self.random.choice(list(self.versions))
        wdsgen.revert(self.root, version)
        self.stored, self.is_captioned, self.is_counted = copy.deepcopy(self.versions[version])
        self.items = {number: replace(one.given) for number, one in self.stored.items()}
        self.keys = {one.key: number for number, one in self.stored.items()}

    def check(self):
        splits = wdsgen.inspect(self.root)["splits"]
        live, seen = self.live(), set()
        for split in splits:
            data = wdsgen.Dataset(self.root, split)
            for row in wdsgen.ls(self.root, split=split):
                number = self.number_of(data, row["key"])
                one = live[number]
                assert number not in seen and self.keys.setdefault(row["key"], number) == number
                seen.add(number)
                one.key, one.split = one.key or row["key"], one.split or split
                assert (one.key, one.split, one.stars) == (row["key"], split, row.get("stars"))
                if self.is_counted:
                    assert row.get("letters") == (len(one.caption) if one.counted == one.caption else None)
                self.check_sample(data, one)
            own = [one for one in live.values() if one.split == split]
            stale = {"text": sum(one.embedded != one.caption for one in own) if self.models else 0}
            stale["letters"] = sum(one.counted != one.caption for one in own) if self.is_counted else 0
            assert {key: data.pending.get(key, 0) for key in stale} == stale
            self.check_loader(data, own, stale["text"])
        assert seen == live.keys()
        self.versions[data.version] = copy.deepcopy((self.stored, self.is_captioned, self.is_counted))

    def number_of(self, data, key):
        if key in self.keys:
            return self.keys[key]
        sample = data[key]
        new = [number for number, one in self.live().items() if one.key is None]
        if shade := shade_of(sample):
            return next(number for number in new if self.stored[number].given.shade == shade)
        return next(number for number in new if self.stored[number].caption == sample["caption"])

    def check_sample(self, data, one):
        if self.models and one.embedded != one.caption:
            assert column(self.root, "caption", one.split)[one.key] == one.caption
            with pytest.raises(wdsgen.WdsgenError, match="wdsgen update"):
                data[one.key]
            return
        sample = data[one.key]
        assert sample.get("caption", "") == one.caption and shade_of(sample) in (None, one.given.shade)
        if self.models:
            assert spelled(sample["text"]) == one.caption
        if "vae" in self.models:
            assert torch.allclose(sample["latents"], torch.tensor(float(one.given.shade)), atol=0.01)

    def check_loader(self, data, own, stale):
        stages = wdsgen.bucket_batch(4, tail="short"), wdsgen.decode()
        if stale:
            with pytest.raises(wdsgen.WdsgenError, match="wdsgen update"):
                next(iter(wdsgen.Loader(data, *stages, threads=0)))
        elif self.models:
            batches = list(wdsgen.Loader(data, *stages, threads=0))
            found = {
                key: spelled(text)
                for batch in batches
                for key, text in zip(batch["__key__"], batch["text"], strict=True)
            }
            assert found == {one.key: one.caption for one in own}


IN_SOURCE = [Machine.insert, Machine.delete, Machine.rename, Machine.recaption, Machine.repaint]
IN_SET = [
    *[Machine.update] * 4,
    *[Machine.edit_caption, Machine.score] * 2,
    *(Machine.move, Machine.remove, Machine.count_letters, Machine.caption, Machine.compact, Machine.revert),
]
CASES = [
    *(
        (kind, mode)
        for kind in (sources.folder, sources.parquet, sources.prompts)
        for mode in ("convert", "encode", "in place")
    ),
    *zip(NAMED[1:], ("convert", "in place", "encode", "in place", "encode"), strict=True),
    (sources.latent_shards, "convert"),
]


def run(kind, mode, folder, seed):
    with caption_server() as server:
        machine = Machine(kind, mode, folder, seed, server)
        machine.check()
        for _ in range(STEPS):
            step = machine.random.choice(IN_SOURCE * 2 + IN_SET)
            print(step.__name__)
            step(machine)
            if step in IN_SET:
                machine.check()
        machine.update()
        machine.check()
    assert not wdsgen.verify(machine.root).problems


@pytest.mark.parametrize(("kind", "mode"), CASES, ids=lambda one: getattr(one, "__name__", one))
def test_a_set_follows_every_change_as_a_plain_dict_does(kind, mode, tmp_path):
    run(kind, mode, tmp_path, seed=CASES.index((kind, mode)))
