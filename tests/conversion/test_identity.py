"""What an update remembers, and how it knows a sample again. tests/editing/test_state_machine.py has more."""

import json
import shutil

import pytest
import torch

import wdsgen
from tests.editing import sources
from tests.editing.sets import column
from tests.editing.sources import Item
from wdsgen import Dataset, WdsgenError, WdsgenWarning

ITEMS = [Item(f"n{i}", 5 * i, f"photo {i}") for i in range(30)]


def splits_of(root):
    return {key: split for split in Dataset(root).splits for key in column(root, "key", split)}


@pytest.mark.parametrize("kind", [sources.table, sources.parquet])
def test_the_captions_of_one_picture_lie_in_one_split(kind, tmp_path):
    items = [Item(one.name, one.shade, f"{one.name} {n}") for n in range(3) for one in ITEMS]
    sources.write(kind, tmp_path / "src", items)
    wdsgen.convert(tmp_path / "src", tmp_path / "set", split="train=0.5,val=0.5")
    train, val = (
        {text.split()[0] for text in column(tmp_path / "set", "caption", one).values()}
        for one in ("train", "val")
    )
    assert train and val and not train & val


def test_other_shares_keep_keys_hand_values_and_removals(tmp_path):
    sources.write(sources.folder, src := tmp_path / "src", ITEMS)
    wdsgen.convert(src, root := tmp_path / "set")
    gone, *others = splits_of(root)
    wdsgen.remove(root, keys=[gone])
    wdsgen.edit(root, {key: {"stars": number} for number, key in enumerate(others)})
    wdsgen.convert(src, root, update=True, split="train=0.5,val=0.5")
    stars = column(root, "stars") | column(root, "stars", "val")
    assert stars == {key: number for number, key in enumerate(others)}
    wdsgen.convert(src, tmp_path / "fresh", split="train=0.5,val=0.5")
    assert splits_of(root) | {gone: splits_of(tmp_path / "fresh")[gone]} == splits_of(tmp_path / "fresh")


def test_the_sources_later_score_wins_and_its_unchanged_one_does_not(tmp_path):
    def rate(*scores):
        rows = [{"prompt": f"p{i}", "hpsv2": score, "note": str(scores)} for i, score in enumerate(scores)]
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        wdsgen.convert(tmp_path / "p.jsonl", tmp_path / "set", update=True)

    rate(1, 2)
    wdsgen.edit(tmp_path / "set", {key: {"hpsv2": 9} for key in splits_of(tmp_path / "set")})
    rate(1, 3)
    assert sorted(column(tmp_path / "set", "hpsv2").values()) == [3, 9]


def test_a_set_on_another_machine_reads_no_source_until_it_is_given_one(tmp_path, monkeypatch):
    sources.write(sources.folder, src := tmp_path / "src", ITEMS[:4])
    wdsgen.convert(src, tmp_path / "made", max_side=8)
    shutil.move(tmp_path / "made", root := tmp_path / "set")
    sources.folder(src, ITEMS[4:5])
    assert wdsgen.update(root).changes["added"] == 1
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "elsewhere"))
    sources.folder(src, ITEMS[5:6])
    with pytest.warns(WdsgenWarning, match="--source"):
        assert wdsgen.update(root).samples == {"train": 5}
    assert wdsgen.update(root, source=src).changes == {
        "added": 1,
        "replaced": 0,
        "removed": 0,
        "unchanged": 5,
    }
    assert wdsgen.update(root).version == 3 and set(column(root, "width").values()) == {8}


def test_convert_does_not_update_the_latents_away(tmp_path):
    sources.write(sources.folder, src := tmp_path / "src", ITEMS[:4])
    wdsgen.encode(src, tmp_path / "set", vae=sources.pooled, size=16)
    with pytest.raises(WdsgenError, match="made by encode"):
        wdsgen.convert(src, tmp_path / "set", update=True)


@pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")
@pytest.mark.parametrize("is_compacted", [False, True])
def test_a_noise_keeps_its_key_and_its_split_as_noises_and_prompts_come_and_go(tmp_path, is_compacted):
    src, root = tmp_path / "src", tmp_path / "set"

    def generate(prompts, noises):
        shutil.rmtree(src, ignore_errors=True)
        for name in ("embeds", "noise"):
            (src / name).mkdir(parents=True)
        rows = [
            {"prompt_id": p, "sample_idx": n, "number": 10 * p + n} for p in range(prompts) for n in noises
        ]
        for row in rows:
            p, n = row["prompt_id"], row["sample_idx"]
            torch.save({"prompt_embeds": torch.zeros(1, 3, 4)}, src / f"embeds/p{p:04}.pt")
            torch.save(torch.full((1, 4, 2, 2), float(row["number"])), src / f"noise/p{p:04}_s{n:02}.pt")
        (src / "metadata.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        wdsgen.convert(src, root, update=True, split_ratios="0.5,0.5,0", workers=1)
        return {
            int(one["latents"].mean()): (one["__key__"], split)
            for split in ("train", "val")
            for one in Dataset(root, split)
        }

    before = generate(4, [1, 2, 3, 4])
    wdsgen.remove(root, where="number == 2")
    wdsgen.edit(root, {before[3][0]: {"stars": 5}})
    if is_compacted:
        wdsgen.compact(root, workers=1)
    after = generate(7, [0, 2, 3, 4])
    assert after.keys() == {10 * p + n for p in range(7) for n in (0, 2, 3, 4)} - {2}
    assert all(after[number] == before[number] for number in after.keys() & before.keys())
    assert not {after[10 * p][0] for p in range(4)} & {key for key, _ in before.values()}
    assert all(after[10 * p][1] == after[10 * p + 3][1] for p in range(7))
    assert column(root, "stars", before[3][1]) == {before[3][0]: 5} and not wdsgen.verify(root).problems


def test_another_model_is_noticed_though_the_source_is_unchanged(tmp_path):
    sources.write(sources.folder, src := tmp_path / "src", ITEMS[1:4])
    wdsgen.encode(src, root := tmp_path / "set", vae=sources.pooled, size=16)
    assert wdsgen.update(root).version == wdsgen.update(root, vae=sources.pooled).version == 1
    wdsgen.update(root, vae=lambda images: -sources.pooled(images))
    assert sorted(map(sources.shade_of, Dataset(root))) == [-15, -10, -5]
