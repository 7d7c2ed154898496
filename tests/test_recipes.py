"""From each raw layout to a trainer's batches, by one convert and one call."""

import ast
import io
import json
import statistics
from collections import Counter
from pathlib import Path

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import wdsgen
from tests.stages.helpers import WORDS, picture, pixels, randn, rows, write, write_tokenizer
from wdsgen import recipes

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


@pytest.fixture
def src(tmp_path):
    (tmp_path / "src").mkdir()
    return tmp_path / "src"


def converted(src, **options):
    wdsgen.convert(src, src.with_name("set"), workers=1, **options)
    return src.with_name("set")


def png(image):
    image.save(file := io.BytesIO(), "png")
    return file.getvalue()


def test_latent_text_to_image(src):
    latents, texts = {}, randn(0, 20, 3, 8)
    for first, grid in ((0, (4, 4)), (10, (2, 6))):
        latents |= {i: torch.full((4, *grid), float(i)) for i in range(first, first + 10)}
        shard = {"latents": torch.stack(list(latents.values())[first:]), "text_mask": torch.ones(10, 3)}
        torch.save(shard | {"text_embeddings": texts[first : first + 10]}, src / f"{first}.pt")
    torch.save(null := randn(1, 3, 8), src / "null.pt")

    found = rows(recipes.latent_text_to_image(converted(src, null=src / "null.pt"), 4, dropout=0.5))
    assert sorted(int(row["latents"].max()) for row in found) == list(range(20))
    assert 0 < sum(row["dropped"] for row in found) < 20
    for row in found:
        number = int(row["latents"].max())
        assert torch.equal(row["latents"], latents[number])
        assert torch.equal(row["text"], null if row["dropped"] else texts[number])


def test_noise_scores(src):
    for folder in ("embeds", "noise"):
        (src / folder).mkdir()
    lines = []
    for prompt in range(10):
        torch.save(
            {"prompt_embeds": torch.full((1, 2, 2048), prompt).half()}, src / f"embeds/p{prompt:04d}.pt"
        )
        for i in range(3):
            number = prompt * 3 + i
            torch.save(torch.full((1, 4, 128, 128), number).half(), src / f"noise/p{prompt:04d}_s{i:02d}.pt")
            lines.append(
                {"prompt_id": prompt, "sample_idx": i, "seed": i, "prompt": "a", "hpsv2": number / 10}
            )
    (src / "metadata.jsonl").write_text("\n".join(map(json.dumps, lines)))
    url = converted(src, model_type="sdxl")

    *loaders, stats = recipes.noise_scores(url, "hpsv2", prompts_per_batch=4)
    train, val, test = (list(loader) for loader in loaders)
    assert [[len(batch["y"]) for batch in split] for split in (train, val, test)] == [[12, 12], [3], [3]]
    assert all(len(batch["group"].unique()) == 4 for batch in train)
    scores = [int(row["latents"].max()) / 10 for row in rows(train)]
    assert (stats["mean"], stats["std"]) == pytest.approx(
        (statistics.mean(scores), statistics.pstdev(scores))
    )
    for row in rows(train + val + test):
        number = int(row["latents"].max())
        assert row["group"] == row["text"].max() == number // 3
        assert wdsgen.denormalize(row["y"], stats).item() == pytest.approx(number / 10, abs=1e-6)

    ungrouped = recipes.noise_scores(url, "hpsv2", batch_size=5, where=lambda s: s.hpsv2 >= 0).train
    assert [len(batch["y"]) for batch in ungrouped] == [5] * 5


def test_rl_prompts(src):
    for split, count in (("train", 12), ("test", 5)):
        lines = [json.dumps({"prompt": f"{split} {i}", "tag": [i]}) for i in range(count)]
        (src / f"{split}_metadata.jsonl").write_text("\n".join(lines))
    url = converted(src)
    ranks = [recipes.rl_prompts(url, 4, 4, eval_batch_size=2, rank=rank, world_size=2) for rank in range(2)]

    steps = [rows(batches) for batches in zip(*(rank.train for rank in ranks), strict=True)]
    assert [list(Counter(row["caption"] for row in step).values()) for step in steps] == [[4, 4]] * 6
    assert all(row["caption"] == f"train {row['meta']['tag'][0]}" for step in steps for row in step)
    steps = [rows(batches) for batches in zip(*(rank.eval for rank in ranks), strict=True)]
    assert [row["caption"] for step in steps for row in step] == [f"test {i}" for i in range(5)]


@pytest.mark.parametrize("split", ["train", "test"])
def test_rl_prompts_gives_none_for_an_absent_split(src, split):
    (src / f"{split}.txt").write_text("a cat\n")
    loaders = recipes.rl_prompts(converted(src), 2, 2)
    assert (loaders.train is None, loaders.eval is None) == (split == "test", split == "train")


def test_captioned_images(src, tmp_path):
    images = [picture(i, 12, 8) for i in range(12)]
    columns = {"image": list(map(png, images)), "caption": [[f"{i} cat", f"{i} dog"] for i in range(12)]}
    pq.write_table(pa.table(columns), src / "0.parquet")
    url, tokenizer = converted(src, image_format="png"), write_tokenizer(tmp_path)

    for any_caption, animals in ((False, {"cat"}), (True, {"cat", "dog"})):
        found = rows(
            recipes.captioned_images(url, 4, tokenizer, size=8, block_size=4, any_caption=any_caption)
        )
        assert len(found) == 12
        assert {row["caption"].split()[1] for row in found} == animals
        for row in found:
            words = row["caption"].split()
            assert row["text_ids"].tolist() == [*map(WORDS.index, words), 1, 1]
            assert torch.equal(row["image"], pixels(images[int(words[0])])[:, :, 2:10])


def test_labelled_images(src):
    for label, name in enumerate(["ant", "bee"]):
        (src / name).mkdir()
        for i in range(8):
            Image.new("RGB", (16 + i, 16), (200 * label,) * 3).save(src / name / f"{i}.JPEG", "jpeg")

    found = rows(recipes.labelled_images(converted(src), 4, size=8, flip=True, dropout=0.5))
    assert 0 < sum(row["dropped"] for row in found) < len(found) == 16
    for row in found:
        assert row["image"].shape == (3, 8, 8)
        assert row["cls"] == (2 if row["dropped"] else int(row["image"].max() > 100))


def test_images_with_latents(src):
    images = {f"00000/img{i:08d}.png": np.frombuffer(png(picture(i, 16, 16)), np.uint8) for i in range(6)}
    moments = np.float32([[i, i, 0.01, 0.01] for i in range(6)])[..., None, None] * np.ones(
        (2, 2), np.float32
    )
    latents = {f"00000/img-mean-std-{i:08d}.npy": moments[i] for i in range(6)}
    for name, arrays in (("images", images), ("latents", latents)):
        with h5py.File(src / f"{name}.h5", "w") as file:
            file.update(arrays)
            labels = json.dumps({"labels": [[key, i] for i, key in enumerate(arrays)]})
            file["dataset.json"] = np.frombuffer(labels.encode(), np.uint8)
        (src / f"{name}_h5.json").write_text(json.dumps([*arrays, "dataset.json"]))

    found = rows(recipes.images_with_latents(converted(src), 3, scale=2, shift=1))
    assert sorted(row["cls"] for row in found) == list(range(6))
    for row in found:
        assert torch.equal(row["image"], pixels(picture(int(row["cls"]), 16, 16)))
        assert row["latents"].shape == (2, 2, 2)
        assert 0 < (row["latents"] - (row["cls"] - 1) * 2).abs().max() < 0.1


def test_lora_on_images(src):
    picture(0, 30, 20).save(src / "0.src.jpg")
    picture(1, 20, 20).save(src / "1.src.jpg")
    Image.new("L", (30, 20), 51).save(src / "0.mask.jpg")
    lines = ["image_path,caption,mask_path", "0.src.jpg,TOK in Tokyo,0.mask.jpg", "1.src.jpg,A tok,"]
    (src / "captions.csv").write_text("\n".join(lines))

    found = rows(recipes.lora(converted(src), 1, replace={"TOK": "<s0><s1>"}, lower=True))
    assert {row["caption"]: (row["image"].shape, row["loss_mask"].mean().item()) for row in found} == {
        "<s0><s1> in tokyo": ((3, 512, 768), pytest.approx(0.2, abs=0.01)),
        "a <s0><s1>": ((3, 512, 512), 1),
    }


def test_lora_on_cached_latents_samples_them_anew_and_takes_a_mixture(tmp_path):
    sample = {"latents.npy": torch.ones(4, 2, 3), "latents_std.npy": torch.full((4, 2, 3), 0.01)}
    sample |= {"loss_mask.png": Image.new("L", (24, 16), 51), "caption.txt": "TOK"}
    dataset = write(tmp_path, [sample], latent_scale=0.5)

    found = rows(recipes.lora(wdsgen.Mixture([dataset], repeats=[2]), 2, replace={"TOK": "<s0>"}))
    assert not torch.equal(found[0]["latents"], found[1]["latents"])
    for row in found:
        torch.testing.assert_close(row["latents"], torch.full((4, 2, 3), 0.5), atol=0.03, rtol=0)
        torch.testing.assert_close(row["loss_mask"], torch.full((4, 2, 3), 0.2))
        assert row["caption"] == "<s0>"
    with pytest.raises(wdsgen.WdsgenError, match="Leave out aspect"):
        recipes.lora(dataset, 1, aspect=[512])


def test_lora_refuses_to_rewrite_captions_that_have_embeddings(tmp_path):
    sample = {"latents.npy": torch.ones(4, 2, 3), "text.npy": torch.ones(2, 8), "caption.txt": "TOK"}
    with pytest.raises(wdsgen.WdsgenError, match=r"cached text.*--replace"):
        recipes.lora(write(tmp_path, [sample]), 1, replace={"TOK": "<s0>"})


def test_recipes_can_be_copied_since_they_use_only_public_names():
    nodes = list(ast.walk(ast.parse(Path(recipes.__file__).read_text())))
    imports = [
        node for node in nodes if isinstance(node, ast.ImportFrom) and node.module.startswith("wdsgen")
    ]
    assert [node.module for node in imports] == ["wdsgen"]
    assert {alias.name for alias in imports[0].names} <= set(wdsgen.__all__)
    assert not [node.attr for node in nodes if isinstance(node, ast.Attribute) and node.attr.startswith("_")]
