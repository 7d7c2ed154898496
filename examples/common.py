"""The command line and the log that the trainers share."""

import argparse
import json
import sys
from pathlib import Path


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="a set with latents, text and a null")
    parser.add_argument("output", type=Path, help="a folder for checkpoints; a run resumes from the last one")
    parser.add_argument("--batch-size", type=int, default=4, help="for each rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--save-every", type=int, default=10, help="steps between checkpoints")
    arguments = parser.parse_args()
    arguments.output.mkdir(parents=True, exist_ok=True)
    return arguments


def log(rank, batch, loss):
    line = {"rank": rank, "epoch": batch["__epoch__"], "step": batch["__step__"], "loss": loss.item()}
    # One write, so that the ranks' lines do not interleave.
    sys.stdout.write(json.dumps(line | {"keys": batch["__key__"]}) + "\n")
    sys.stdout.flush()
