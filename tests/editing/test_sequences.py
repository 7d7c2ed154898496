"""Random sequences of changes, against a plain dict of dicts for each version."""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule
from PIL import Image

import wdsgen
from tests.editing.sets import by_webdataset, column

SOME = st.tuples(st.integers(1, 4), st.integers(0, 3))
"""Chooses the samples whose number leaves this remainder."""


def picture(number):
    return Image.new("RGB", (8, 8), (number, 0, 0))


class Changes(RuleBasedStateMachine):
    """A sample is known by its number, which is the red of its picture. `now` has them as the set should."""

    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.src, self.root = self.folder / "src", self.folder / "set"
        self.src.mkdir()
        self.count, self.source, self.now, self.versions, self.keys = 0, {}, {}, {}, {}
        self.removed, self.converted = set(), {}
        """The source's captions as the set last took them."""
        self.update(4, (1, 0), (1, 0))

    def teardown(self):
        shutil.rmtree(self.folder)

    def new_numbers(self, count):
        self.count += count
        return range(self.count - count, self.count)

    def chosen(self, some, among=None):
        return [n for n in (self.now if among is None else among) if n % some[0] == some[1]]

    @rule(added=st.integers(0, 3), edited=SOME, deleted=SOME)
    def update(self, added, edited, deleted):
        for number in self.chosen(deleted, self.source)[1:]:
            del self.source[number]
            (self.src / f"{number}.png").unlink()
            (self.src / f"{number}.txt").unlink()
        for number in [*self.chosen(edited, self.source), *self.new_numbers(added)]:
            self.source[number] = self.source.get(number, str(number)) + "!"
            picture(number).save(self.src / f"{number}.png")
            (self.src / f"{number}.txt").write_text(self.source[number])
        wdsgen.convert(
            self.src,
            self.root,
            update=True,
            allow_shrink=True,
            image_format="png",
            shard_size="8kB",
            workers=1,
        )
        for number in self.converted.keys() - self.source.keys():
            self.now.pop(number, None)
        for number, caption in self.source.items():
            if number not in self.removed and caption != self.converted.get(number):
                self.now[number] = self.now.get(number, {}) | {"caption": caption}
        self.converted = dict(self.source)

    def written(self, count):
        numbers = self.new_numbers(count)
        return {n: {"caption": f"w{n}"} for n in numbers}, [
            {"png": picture(n), "caption.txt": f"w{n}", "__key__": f"w{n}"} for n in numbers
        ]

    @rule(count=st.integers(1, 3), ranks=st.integers(1, 2))
    def append(self, count, ranks):
        model, samples = self.written(count)
        writers = [
            wdsgen.Writer(self.root, append=True, rank=rank, world_size=ranks) for rank in range(ranks)
        ]
        for i, sample in enumerate(samples):
            writers[i % ranks].write(sample)
        for writer in writers:
            writer.close()
        self.now |= model

    @rule(some=SOME, value=st.integers(0, 9))
    def add_scores(self, some, value):
        if numbers := self.chosen(some):
            rows = (json.dumps({"key": self.keys[n], "score": value + n}) for n in numbers)
            (self.folder / "scores.jsonl").write_text("\n".join(rows))
            wdsgen.add(self.root, self.folder / "scores.jsonl")
            for number in numbers:
                self.now[number]["score"] = value + number

    @rule(some=SOME, name=st.sampled_from(["depth", "caption"]), length=st.integers(2, 3))
    def add_field(self, some, name, length):
        def value(number):
            return [number] * length if name == "depth" else f"{number} x{length}"

        numbers = self.chosen(some)
        wdsgen.add(
            self.root,
            lambda batch: {name: list(map(value, batch["image"][:, 0, 0, 0].tolist()))},
            fields=["image"],
            where=lambda s: np.isin(s.key, [self.keys[n] for n in numbers]),
            batch_size=1,
        )
        for number in numbers:
            self.now[number][name] = value(number)

    @rule(some=SOME, by_compacting=st.booleans())
    def remove(self, some, by_compacting):
        numbers = self.chosen(some)[1:]
        keys = [self.keys[n] for n in numbers]
        if by_compacting:
            wdsgen.compact(self.root, where=f"key not in {keys}", workers=1)
        else:
            wdsgen.remove(self.root, keys=keys)
        self.removed.update(numbers)
        self.now = {n: one for n, one in self.now.items() if n not in numbers}

    @rule(prune=st.booleans())
    def compact(self, prune):
        wdsgen.compact(self.root, prune=prune, workers=1)
        if prune:
            self.versions.clear()
        found = {one["__key__"]: one["caption.txt"].decode() for one in by_webdataset(self.root)}
        assert found == {self.keys[n]: one["caption"] for n, one in self.now.items()}

    @rule(count=st.integers(1, 2))
    def merge(self, count):
        model, samples = self.written(count)
        other, merged = self.folder / f"other{self.count}", self.folder / f"merged{self.count}"
        with wdsgen.Writer(other) as writer:
            for sample in samples:
                writer.write(sample)
        wdsgen.merge([self.root, other], merged, workers=1)
        assert self.read(merged) == self.now | model

    def read(self, root, version=None):
        dataset, found = wdsgen.Dataset(root, version=version), {}
        scores = column(root, "score", version=version) if "score" in dataset.stats else {}
        captions = column(root, "caption", version=version)
        for sample in dataset:
            number, key = int(sample["image"][0, 0, 0]), sample["__key__"]
            assert number not in found and self.keys.setdefault(number, key) == key
            assert captions[key] == sample["caption"]
            found[number] = {"caption": sample["caption"]} | ({"score": scores[key]} if key in scores else {})
            found[number] |= {"depth": sample["depth"].tolist()} if "depth" in sample else {}
        return found

    @invariant()
    def every_version_reads_as_it_did(self):
        newest = wdsgen.Dataset(self.root).version
        assert self.versions.setdefault(newest, copy.deepcopy(self.now)) == self.now
        for version, expected in self.versions.items():
            assert self.read(self.root, version) == expected, version
        assert not wdsgen.verify(self.root).problems
        loader = wdsgen.Loader(
            self.root, wdsgen.bucket_batch(1), wdsgen.decode(fields=["caption"]), threads=0
        )
        assert sorted(one["caption"][0] for one in loader) == sorted(
            one["caption"] for one in self.now.values()
        )

    @invariant()
    def other_readers_see_no_sample_twice(self):
        keys = [one["__key__"] for one in by_webdataset(self.root)] if (self.root / "train").exists() else []
        assert len(set(keys)) == len(keys)


TestChanges = Changes.TestCase
TestChanges.settings = settings(max_examples=8, stateful_step_count=12)
