"""The demo: from a folder of pictures to a few epochs of training. It works in demo-output/."""

import argparse
import contextlib
import shlex
import shutil
import sys
from pathlib import Path

import torch

import wdsgen
from examples.model import TinyDenoiser, loss
from tools.tour.encoders import to_latents, to_text
from tools.tour.pictures import draw_pictures
from wdsgen.cli.main import main as run_command

BUCKETS = [(160, 256), (192, 256), (224, 224), (256, 192), (288, 192), (288, 160)]


def tour(folder, pictures=300, epochs=5):
    """Returns each epoch's mean loss."""
    folder.mkdir(exist_ok=True)
    with contextlib.chdir(folder):
        for name in ("pictures", "shapes", "shapes-encoded"):
            shutil.rmtree(name, ignore_errors=True)

        heading(f"Draw {pictures} captioned pictures in mixed aspect ratios, most with a loss mask")
        draw_pictures(Path("pictures"), pictures)

        heading("Convert them to shards")
        command("convert pictures shapes --shard-size 2MB")

        heading("Add latents and text embeddings. Two small functions stand in for the models")
        print('\n>>> wdsgen.encode("shapes", "shapes-encoded", vae=to_latents, text_encoder=to_text, ...)')
        report = wdsgen.encode(
            "shapes",
            "shapes-encoded",
            vae=to_latents,
            text_encoder=to_text,
            aspect_buckets=BUCKETS,
            dtype="float16",
            trim_text=True,
            keep_images=True,
        )
        print(f"{report.dest}: {report.samples['train']} samples in {report.seconds:.1f} s")

        heading("Look at the result")
        command("verify shapes-encoded")
        command("inspect shapes-encoded --batch-size 16")
        command("preview shapes-encoded -o preview.png --batches 3 --dropout 0.1")

        heading("Train a tiny denoiser")
        losses = train("shapes-encoded", epochs)
    print(f"\nDone. Open {folder / 'preview.png'} to see the batches, or look through the set with:")
    print(shlex.join([shutil.which("wdsgen") or "wdsgen", "browse", str(folder / "shapes-encoded")]))
    return losses


def train(url, epochs):
    torch.manual_seed(0)
    dataset = wdsgen.Dataset(url)
    loader = wdsgen.Loader(
        dataset, wdsgen.bucket_batch(16), wdsgen.decode(fields=["latents", "text"]), wdsgen.cfg_dropout(0.1)
    )
    model = TinyDenoiser.for_dataset(dataset)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    losses = []
    for epoch in range(epochs):
        total = 0.0
        for batch in loader:
            value = loss(model, batch)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            total += value.item()
        losses.append(total / len(loader))
        print(f"epoch {epoch}: {len(loader)} steps, mean loss {losses[-1]:.3f}", flush=True)
    return losses


def heading(text):
    print(f"\n== {text}", flush=True)


def command(line):
    print(f"\n$ wdsgen {line}", flush=True)
    if status := run_command(shlex.split(line)):
        sys.exit(status)


if __name__ == "__main__":
    argparse.ArgumentParser("tools/demo", description=__doc__).parse_args()
    tour(Path("demo-output").resolve())
