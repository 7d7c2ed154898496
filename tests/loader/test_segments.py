"""A run that resumes with other settings or data gets exactly what it has not seen."""

import json
import pickle
import random
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import wdsgen
from tests.test_format_2 import CHANGED, FROZEN
from wdsgen import Dataset, Loader, Mixture, WdsgenError, bucket_batch, decode
from wdsgen.plan import lanes

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
each = pytest.mark.parametrize


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(lanes, "_BLOCK_BYTES", 12_000)  # so that small sets have blocks


def write(url, numbers, shapes=3, group=1, **options):
    with wdsgen.Writer(url, **options) as writer:
        for i in numbers:
            latents = np.full((1, 2, 2 + 2 * (i // group * 7 % 11 % shapes)), i, np.float32)
            grouped = {"__group__": i // group} if group > 1 else {}
            writer.write({"__key__": f"{url}{i}", "latents.npy": latents, "caption.txt": "old"} | grouped)
    return {f"{url}{i}" for i in numbers}


def keys(batches):
    return [key for one in batches for key, valid in zip(one["__key__"], one["valid"], strict=True) if valid]


def load(source, size=4, **options):
    stage = size if callable(size) else bucket_batch(size)
    return Loader(source, stage, decode(), threads=0, **options)


def saved(loader):
    return json.loads(json.dumps(loader.state_dict()))


def resumed(state, *arguments, **options):
    loader = load(*arguments, **options)
    loader.load_state_dict(state)
    return loader


def run(source, stage, world_size, state, steps=None, **options):
    """The keys that all ranks get in so many steps, or in the rest of epoch 0, and then their state."""
    got, states = [], []
    for rank in range(world_size):
        loader = load(source, stage, rank=rank, world_size=world_size, **options)
        if state:
            loader.load_state_dict(state)
        left = 0 if loader.epoch else len(loader) - loader.step
        batches = list(islice(loader, left if steps is None else min(steps, left)))
        assert [one["__step__"] for one in batches] == list(range(len(loader) - left, len(loader)))[:steps]
        got.append(keys(batches))
        states.append(saved(loader))
    assert all(one == states[0] for one in states)
    return [key for own in got for key in own], states[0]


def any_stage(kind, draw):
    if kind == "packs":
        return wdsgen.pack_batch(draw.randint(4, 12))
    if kind == "groups":
        return wdsgen.group_by_prompt(draw.randint(1, 3))
    return bucket_batch(draw.randint(1, 7), tail=kind)


@each("seed", range(32))
def test_random_changes_and_resumes_agree_with_a_list_of_what_was_seen(seed):
    draw = random.Random(seed)
    kind, shuffle = ["pad", "short", "packs", "groups"][seed % 4], draw.choice([True, True, "full", False])
    group = 3 if kind == "groups" else 1
    stored = {url: write(url, range(3 * draw.randint(40, 90)), group=group) for url in "abc"}
    names = ["a"] if seed % 8 < 4 else ["a", "b"]
    visible = {url: set(own) for url, own in stored.items()}
    pins, seen, state, count = {}, [], None, 300
    for turn in range(6):
        sets = [Dataset(url, version=pins.get(url)) for url in names]
        source = sets[0] if len(sets) == 1 else Mixture(sets)
        steps = None if turn == 5 else draw.randint(0, 3)
        got, state = run(source, any_stage(kind, draw), draw.randint(1, 6), state, steps, shuffle=shuffle)
        assert set(got) <= set().union(*(visible[url] for url in names))
        seen += got
        assert len(json.dumps(state)) < 5000
        if turn == 5 or state["step"] >= state.get("length", 10**6) or (steps and not got):
            break
        change, url = draw.choice(["remove", "append", "compact", "sets", "edit", "none"]), draw.choice(names)
        pins = {}
        if change == "remove":
            gone = {
                f"{url}{int(key[1:]) // group * group + i}"
                for key in draw.sample(sorted(stored[url]), 9)
                for i in range(group)
            }
            wdsgen.remove(url, keys=sorted(gone))
            stored[url] -= gone
            visible[url] -= gone
        elif change == "append":
            stored[url] |= write(url, range(count, count := count + 30), group=group, append=True)
        elif change == "compact":
            wdsgen.compact(url, shard_size=draw.choice(["50KB", "1MB"]), workers=1)
        elif change == "edit":
            wdsgen.edit(url, {min(stored[url]): {"caption": f"new {turn}"}})
        elif change == "sets" and seed % 8 >= 2:
            before, names = (
                names,
                [url, *draw.sample([one for one in "abc" if one != url], draw.randint(0, 2))],
            )
            draw.shuffle(names)
            visible |= {one: set(stored[one]) for one in names if one not in before}
        if change != "sets" and draw.random() < 0.6:
            pins, visible[url] = {url: Dataset(url).version}, set(stored[url])
    assert len(seen) == len(set(seen))
    if turn == 5:
        assert set(seen) >= set().union(*(visible[url] for url in names))


def test_a_state_from_within_a_later_segment_resumes_in_the_same_order_on_any_ranks():
    everything = write("a", range(200))
    first, state = run("a", 4, 2, None, 5)
    second, later = run("a", 6, 2, state, 4)
    whole = resumed(state, "a", 12)
    expected = keys(whole)
    assert keys(resumed(later, "a", 12)) == expected[len(second) :]
    assert saved(resumed(later, "a", 12)) == later
    assert keys(pickle.loads(pickle.dumps(resumed(later, "a", 12)))) == expected[len(second) :]
    assert sorted(first + expected) == sorted(everything)
    fresh = load("a", 12)
    fresh.set_epoch(1)
    assert (saved(whole), keys(whole)) == (saved(fresh), keys(fresh))


def test_resuming_again_and_again_does_not_grow_the_state():
    write("a", range(100))
    _, state = run("a", 4, 1, None, 3)
    sizes = [len(json.dumps(state := run("a", size, 1, state, 0)[1])) for size in (2, 3, 5, 6, 7)]
    assert max(sizes) < min(sizes) + 10


def test_a_finished_epoch_stays_finished_and_seek_leaves_a_resumed_one():
    everything = write("a", range(50), shapes=1)
    loader = load("a", bucket_batch(8, tail="drop"))
    list(islice(loader, 6))
    assert resumed(saved(loader), "a", bucket_batch(1, tail="drop")).epoch == 1
    loader = resumed(run("a", 8, 1, None, 3)[1], "a", 5)
    assert (loader.step, len(loader)) == (4, 10)
    loader.set_epoch(0)
    assert len(keys(loader.compose())) == 26
    loader.seek(0)
    assert set(keys(loader)) == everything


def test_a_state_that_is_loaded_before_the_world_is_known_is_planned_for_that_world(monkeypatch):
    everything = write("a", range(90))
    seen, state = run("a", 4, 1, None, 3)
    loaders = [resumed(state, "a", 2) for _ in range(3)]
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, loader in enumerate(loaders):
        monkeypatch.setenv("RANK", str(rank))
        seen += keys(loader)
    assert sorted(seen) == sorted(everything)


@each("name", ["buckets", "packs"])
def test_a_released_state_resumes_with_another_batch_size(name):
    state = json.loads((FROZEN / "states.json").read_text())[name]["state"]
    same, other = (
        (2, 3) if name == "buckets" else (wdsgen.pack_batch(12, patch=1), wdsgen.pack_batch(30, patch=1))
    )
    rest = [
        key for rank in (0, 1) for key in keys(resumed(state, CHANGED, same, seed=7, rank=rank, world_size=2))
    ]
    assert sorted(keys(resumed(state, CHANGED, other, seed=7))) == sorted(rest)


def test_repeats_are_each_seen_once_across_a_removal():
    write("a", range(40))
    wdsgen.edit("a", {f"a{i}": {"repeats": 3} for i in range(10)})
    seen, state = run("a", 4, 1, None, 7)
    wdsgen.remove("a", keys=["a39"])
    seen += run("a", 3, 2, state)[0]
    assert Counter(key for key in seen if key != "a39") == {f"a{i}": 3 if i < 10 else 1 for i in range(39)}


def test_a_prompt_stays_seen_when_the_first_sample_of_its_group_is_removed():
    write("a", range(60), group=3)
    stage = wdsgen.k_repeat(2, 2, tail="short")
    seen, state = run("a", stage, 1, None, 8)
    wdsgen.remove("a", keys=[f"a{i}" for i in range(0, 60, 3)])
    seen += run("a", stage, 2, state)[0]
    assert Counter(int(key[1:]) // 3 for key in seen) == dict.fromkeys(range(20), 2)


def test_the_version_that_is_named_is_read_and_otherwise_the_saved_one_less_removals():
    old = write("a", range(40))
    seen, state = run("a", 4, 1, None, 3)
    rest = keys(resumed(state, "a"))
    new = write("a", range(40, 50), append=True)
    wdsgen.remove("a", keys=[seen[0], rest[0]])
    assert keys(resumed(state, Dataset("a", version=1))) == rest
    assert sorted(keys(resumed(state, Dataset("a", version=3)))) == sorted({*rest[1:], *new})
    loader = resumed(state, "a")
    assert sorted(keys(loader)) == sorted(rest[1:])
    assert set(keys(resumed(saved(loader), "a"))) == set(keys(loader)) == old - {seen[0], rest[0]}
    wdsgen.revert("a", 1)
    assert set(keys(resumed(saved(loader), "a"))) == old


def test_samples_that_an_update_wrote_anew_are_neither_new_nor_removed():
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "p{i}", "n": 0}}\n' for i in range(30)))
    wdsgen.convert("prompts.jsonl", "a", workers=1)
    seen, state = run("a", 4, 1, None, 3)
    Path("prompts.jsonl").write_text("".join(f'{{"prompt": "p{i}", "n": {i % 2}}}\n' for i in range(30)))
    assert wdsgen.update("a", workers=1).changes["replaced"] == 15
    for source in "a", Dataset("a", version=2):
        assert (
            len(set(seen + run(source, 3, 2, state)[0])) == 30 == len(seen) + len(run(source, 3, 2, state)[0])
        )


def by_set(found):
    return Counter(key[0] for key in found)


@each("shapes", [1, 3])
def test_each_set_goes_on_from_where_it_was_at_the_new_weights(shapes):
    write("a", range(400), shapes), write("b", range(400), shapes)
    loader = load(Mixture(["a", "b"], weights=[1, 1], samples=300), 5)
    seen = keys(loader) + (begun := keys(islice(loader, 20)))
    rest = keys(resumed(saved(loader), Mixture(["a", "b"], weights=[3, 1], samples=300), 8))
    assert len(begun + rest) == 300
    assert by_set(rest)["a"] == pytest.approx(0.75 * len(rest), abs=1)
    assert len(set(seen + rest)) == 600


def test_a_set_is_repeated_only_once_it_is_used_up_and_can_be_taken_out():
    a, b, _ = write("a", range(100)), write("b", range(100)), write("c", range(100), shapes=5)
    seen, state = run(Mixture(["c", "a", "b"], weights=[1, 1, 1], samples=300), 4, 2, None, 12)
    rest, _ = run(Mixture(["a", "b"], weights=[9, 1], samples=300), 5, 1, state)
    times = Counter(seen + rest)
    assert (len(seen + rest), by_set(rest).keys()) == (300, {"a", "b"})
    assert {times[key] for key in a} == {2, 3} and {times[key] for key in b} == {0, 1}


def test_a_partial_mixture_keeps_its_rest_under_another_batch_size_and_a_removal():
    write("a", range(200)), write("b", range(30))
    mixture = Mixture(["a", "b"], repeats=[0.3, 2.5])
    _, state = run(mixture, 4, 1, None, 9)
    rest = keys(resumed(state, mixture))
    wdsgen.remove("a", keys=[gone := next(key for key in rest if key[0] == "a")])
    assert sorted(run(Mixture(["a", "b"], repeats=[0.3, 2.5]), 3, 2, state)[0]) == sorted(
        key for key in rest if key != gone
    )


def test_another_where_in_a_mixture_is_refused_and_not_taken_for_a_new_set():
    write("a", range(40)), write("b", range(40))
    _, state = run(Mixture(["a", "b"]), 4, 1, None, 3)
    with pytest.raises(WdsgenError, match="same `where`"):
        resumed(state, Mixture(["a", Dataset("b", where="latent_width > 2")]))


SCHEDULE = {0: [1, 0], 7: [1, 1], 30: [0, 1]}


@each("shapes", [1, 3])
def test_weights_follow_a_schedule_over_the_steps_of_a_run(shapes):
    write("a", range(100), shapes), write("b", range(100), shapes)
    mixture = Mixture(["a", "b"], weights=SCHEDULE, samples=80)
    loader, steps, states = load(mixture), [], []
    for _ in range(2):
        for batch in loader:
            steps.append(keys([batch]))
            states.append(saved(loader))
    assert len(steps) == 2 * len(loader)
    parts = [
        by_set(key for step in steps[start:stop] for key in step)
        for start, stop in ((0, 7), (7, 30), (30, None))
    ]
    assert (parts[0].keys(), parts[2].keys()) == ({"a"}, {"b"})
    assert parts[1]["a"] == pytest.approx(parts[1]["b"], rel=0.25)
    first = [key for step in steps[: len(loader)] for key in step]
    assert len(first) == len(set(first))
    for done in 3, 7, 12, len(loader), 29, 33:
        again = resumed(states[done - 1], mixture)
        assert [keys([batch]) for _ in range(again.epoch, 2) for batch in again] == steps[done:]

    larger = resumed(states[3], mixture, 8).repeat()
    later = [by_set(keys([batch])) for batch in islice(larger, 30)]
    assert sum(later[:3], Counter()).keys() == {"a"} and sum(later[26:], Counter()).keys() == {"b"}
    assert sum(later[3:6], Counter())["b"] and sum(later[23:26], Counter())["a"]


def test_following_takes_the_newest_complete_version_at_each_epoch():
    def text(captions):
        return np.ones((len(captions), 2, 4), np.float32)

    expected = write("a", range(12))
    wdsgen.encode("a", text_encoder=text)
    loader = load("a", follow=True)
    begun = keys(islice(loader, 1))
    added = write("a", range(12, 20), append=True)  # whose text is pending
    assert set(begun + keys(loader)) == set(keys(loader)) == expected
    wdsgen.remove("a", keys=["a3"])
    assert set(keys(load("a", follow=True))) == set(keys(loader)) == expected - {"a3"}
    state = saved(loader)
    wdsgen.update("a", text_encoder=text)
    assert set(keys(loader)) == set(keys(resumed(state, "a", follow=True))) == (expected | added) - {"a3"}
    assert loader.epoch == 4


def test_following_is_refused_where_it_cannot_be_done():
    write("a", range(12))
    with pytest.raises(WdsgenError, match="names one"):
        load(Dataset("a", version=1), follow=True)
    with pytest.raises(WdsgenError, match=r"torch\.distributed"):
        next(iter(load("a", follow=True, rank=0, world_size=2)))


JOB = """
import json, os, sys, warnings
import torch.distributed as dist
from tests.loader.test_segments import keys, load, write

os.chdir(sys.argv[1])
rank = int(not os.fork())
dist.init_process_group("gloo", init_method=f"file://{sys.argv[1]}/meeting", rank=rank, world_size=2)
loader, epochs = load("a", 2, follow=True), []
for epoch in range(3):
    if rank == epoch % 2:  # it starts its epoch, and commits before the other rank starts
        epochs.append(keys(loader))
        write("a", range(20 + 10 * epoch, 30 + 10 * epoch), append=True)
    dist.barrier()
    if rank != epoch % 2:
        epochs.append(keys(loader))
    dist.barrier()
os.write(1, json.dumps(epochs).encode() + b"\\n")
dist.destroy_process_group()
os._exit(0 if rank else os.wait()[1] != 0)
"""


def test_ranks_follow_to_one_version_though_a_commit_lands_between_their_starts(tmp_path, monkeypatch):
    write("a", range(20))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    command = [sys.executable, "-W", "ignore", "-c", JOB, str(tmp_path)]
    job = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, timeout=300)
    assert job.returncode == 0, job.stderr
    ranks = [json.loads(line) for line in job.stdout.splitlines() if line.startswith("[[")]
    for epoch, (own, others) in enumerate(zip(*ranks, strict=True)):
        assert sorted(own + others) == sorted(f"a{i}" for i in range(20 + 10 * epoch))


@each("is_sorted", [True, False])
def test_a_set_in_class_order_gives_mixed_batches_and_its_released_states_keep_their_order(
    is_sorted, monkeypatch
):
    monkeypatch.setattr(lanes, "_BLOCK_BYTES", 100_000)
    with wdsgen.Writer("a") as writer:
        for i in range(2048):
            writer.write({"cls": i // 64 if is_sorted else i * i % 29})

    def classes(loader):
        return np.mean(
            [len({int(one) for batch in islice(loader, 8) for one in batch["cls"]}) for _ in range(9)]
        )

    state = saved(load("a"))
    assert ("small_blocks" in state) == is_sorted
    if is_sorted:
        uniform = classes(load("a", shuffle="full"))
        assert classes(load("a")) > 0.9 * uniform
        del state["small_blocks"]
        assert classes(resumed(state, "a")) < 0.5 * uniform
