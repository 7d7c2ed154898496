"""The commands as a script uses them: flags as text go in, and JSON comes out."""

import json
import os

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

from tests.every_field import picture, write_every_field
from wdsgen import Dataset
from wdsgen.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")

REPORT = {"kind", "dest", "samples", "shards", "size", "skipped", "counts", "reused", "seconds"}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    return write_every_field(tmp_path_factory.mktemp("every-field") / "set")


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for i in range(8):
        (folder := tmp_path / "photos" / "ab"[i % 2]).mkdir(parents=True, exist_ok=True)
        (folder / f"{i}.png").write_bytes(picture(i, (32, 16)))
        (folder / f"{i}.txt").write_text("A cat")
    return "photos"


@pytest.fixture
def run(capsys):
    def run(line):
        status = main([*line.split(), "--json", "--storage-option", "auto_mkdir=true"])
        out, err = capsys.readouterr()
        assert status == 0, err
        return json.loads(out)

    return run


def test_each_command_prints_its_documented_json(photos, url, run):
    limits = "--max-pixels 1000 --max-array-size 1MB --on-error skip --workers 1 --overwrite"
    report = run(
        f"convert photos set --from folder --shard-size 1MB --seed 1 --no-shuffle --split train=1 {limits} "
        "--image-format jpg --max-side 16 --encoding utf-8 --max-line-size 1MB --extensions png --labels"
    )
    assert report.keys() >= REPORT and report["samples"] == {"train": 8}
    assert Dataset("set").fields["image"].name == "jpg" and Dataset("set")[0]["image"].shape == (3, 8, 16)
    report = run(f"index set/train --index-url index --split val {limits}")
    assert report.keys() >= REPORT and len(Dataset(report["dest"], "val")) == 8
    assert run("verify set").items() >= {"shards": 1, "samples": 8, "problems": []}.items()

    facts = run(f"inspect {url} --split train --batch-size 2 --world-size 2 --tail drop")
    about = {"url": str(url), "classes": ["a", "b"], "latent_scale": 2, "latent_shift": 1}
    assert facts.items() >= about.items() and facts["null"] == {"text": [1, 4], "mask": [1], "cls": []}
    assert "wdsgen.Loader(" in facts["python"] and facts["provenance"]["command"] == "Writer"
    split, summary = facts["splits"]["train"], facts["summary"]
    assert (split["samples"], split["shards"]) == (8, len(urls := Dataset(url).urls))
    assert split["size"] == sum(map(os.path.getsize, urls)) and split["scores"] == Dataset(url).stats
    assert (
        split["fields"]["text"].items() >= {"name": "text.npy", "dtype": "float32", "shape": [2, 4]}.items()
    )
    assert split["buckets"][0].items() >= {"width": 4, "height": 2, "samples": 8}.items()
    assert summary.keys() >= {"steps", "world_size", "buckets", "unit", "outliers"} and summary["steps"] == 2
    assert summary["buckets"][0].keys() >= {"name", "samples", "batch_size", "steps", "padded", "dropped"}
    facts = run("inspect set --batch-size 2 --aspect-buckets 8x4,4x8")
    assert facts["provenance"].keys() >= {"command", "wdsgen", "source", "options", "skipped", "counts"}

    flags = "--split train --batch-size 2 --batches 2 --step 1 --size 8 --dropout 0.5 --seed 1"
    drawn = run(f"preview set -o a.png {flags}")
    assert [(one["step"], len(one["keys"])) for one in drawn["batches"]] == [(1, 2), (2, 2)]
    assert Image.open(drawn["output"]).format == "PNG"
    assert run("preview set --output b.jpg --aspect-buckets 8x4,4x8 --tail short")["output"].endswith("b.jpg")


def test_encode_runs_a_saved_vae_and_rewrites_captions(photos, run):
    diffusers = pytest.importorskip("diffusers")
    diffusers.AutoencoderKL(block_out_channels=[4], norm_num_groups=2).save_pretrained("vae")
    flags = (
        "--size 8 --batch-size 2 --model-dtype float32 --lower --replace cat=dog --keep-images --workers 1"
    )
    assert run(f"encode photos set --vae vae {flags}").keys() >= REPORT
    sample = Dataset("set")[0]
    assert (sample["caption"], sample["latents"].shape, sample["image"].shape) == (
        "a dog",
        (4, 8, 8),
        (3, 8, 8),
    )


def test_the_flags_of_each_source_reach_its_reader(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    for name in ("noises/embeds", "noises/noise", "tables", "h5"):
        (tmp_path / name).mkdir(parents=True)

    def converted(source, flags):
        return Dataset(run(f"convert {source} sets/{source} --workers 1 --no-shuffle {flags}")["dest"])

    (tmp_path / "p.jsonl").write_text('{"words": "a cat"}\n')
    assert converted("p.jsonl", "--prompt-key words")[0]["caption"] == "a cat"

    shard = {"latents": torch.ones(2, 1, 2, 2), "text_embeddings": torch.ones(2, 3, 4)}
    torch.save(shard | {"text_mask": torch.ones(2, 3, dtype=torch.bool)}, "0.pt")
    torch.save(torch.ones(1, 4), "null.pt")
    latents = converted("0.pt", "--max-text-tokens 3 --null null.pt --dtype bfloat16")
    assert latents[0]["latents"].dtype == torch.bfloat16 and latents.null["text"].shape == (1, 4)

    for i in range(4):
        torch.save({"e": torch.ones(1, 3, 4), "m": torch.ones(1, 3)}, f"noises/embeds/p{i:04d}.pt")
        torch.save(torch.ones(1, 1, 2, 2), f"noises/noise/p{i:04d}_s00.pt")
    rows = [json.dumps({"prompt_id": i, "sample_idx": 0, "prompt": "a", "hpsv2": i}) for i in range(4)]
    (tmp_path / "noises/metadata.jsonl").write_text("\n".join(rows))
    flags = (
        "--embedding-key e --mask-key m --text-length 2 --max-prompts 3 --split-seed 1 --split-ratios 1,0,0"
    )
    scores = converted("noises", flags)
    assert (len(scores), scores[0]["text"].shape) == (3, (2, 4))

    for i in range(2):
        pq.write_table(
            pa.table({"pixels": [picture(i)], "words": ["a cat"], "sort": ["b"]}), f"tables/{i}.parquet"
        )
    (tmp_path / "names").write_text("a\nb\n")
    flags = (
        "--image-column pixels --caption-columns words --label-column sort --label-map names --max-files 1"
    )
    [sample] = converted("tables", flags)
    assert (sample["caption"], sample["cls"]) == ("a cat", 1)

    with h5py.File("h5/images.h5", "w") as images, h5py.File("h5/vae.h5", "w") as latents:
        labels = json.dumps({"labels": [["0.png", 1]]}).encode()
        images["0.png"] = np.frombuffer(picture(0), np.uint8)
        latents["0.npy"] = np.ones((2, 1, 2), np.float32)
        images["dataset.json"] = np.frombuffer(labels, np.uint8)
        latents["dataset.json"] = np.frombuffer(labels.replace(b".png", b".npy"), np.uint8)
    (tmp_path / "h5/images_h5.json").write_text('["0.png"]')
    (tmp_path / "h5/vae_h5.json").write_text('["0.npy"]')
    cached = converted("h5", "--latents vae --moments --latent-scale 0.5 --latent-shift 2")
    assert (cached.latent_scale, cached.latent_shift, cached[0]["latents_std"].shape) == (0.5, 2, (1, 1, 2))
