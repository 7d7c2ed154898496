"""Input that would hang a conversion, or fill the memory, is refused at once."""

import os

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from braceexpand import braceexpand

from tests.sources.text_layouts import images, read, write
from wdsgen import WdsgenError
from wdsgen.storage import patterns


@pytest.mark.parametrize(
    ("pipe", "src"),
    [("b.jpg", ""), ("a.txt", ""), ("a.txt", "*.jpg"), ("p.txt", "p.txt"), ("pipe", "list.csv")],
)
def test_a_pipe_that_would_be_read_is_refused(tmp_path, pipe, src):
    write(tmp_path, images("a.jpg") | {"list.csv": "image_path,caption\npipe,a"})
    os.mkfifo(tmp_path / pipe)
    with pytest.raises(WdsgenError, match=f"{pipe} is a pipe"):
        read(tmp_path / src)


def test_a_link_to_a_pipe_is_refused_and_an_unrelated_pipe_is_not(tmp_path):
    os.mkfifo(write(tmp_path, images("a.jpg")) / "log")
    assert list(read(tmp_path).samples) == ["a.jpg"]
    (tmp_path / "b.jpg").symlink_to("log")
    with pytest.raises(WdsgenError, match=r"b\.jpg is a pipe"):
        read(tmp_path)


@pytest.mark.parametrize("braces", ["{0..999999999999}", "{0..9999}-{0..9999}", "{x," + "{a,b}" * 50 + "}"])
def test_braces_that_stand_for_too_many_names_are_refused(tmp_path, braces):
    with pytest.raises(WdsgenError, match="more than 1,000,000 names"):
        patterns.expand(f"{tmp_path}/{braces}.tar")


@pytest.mark.parametrize("braces", ["{a/{0..9},b/{09..00}}", "{0..100..7}{a..e}", "{-3..3},{x}{,y}"])
def test_the_limit_on_braces_is_their_true_count(tmp_path, monkeypatch, braces):
    count = len(list(braceexpand(braces)))
    monkeypatch.setattr(patterns, "_MOST_NAMES", count)
    assert len(patterns.expand(f"{tmp_path}/{braces}")) == count
    monkeypatch.setattr(patterns, "_MOST_NAMES", count - 1)
    with pytest.raises(WdsgenError, match="stands for more than"):
        patterns.expand(f"{tmp_path}/{braces}")


@pytest.mark.parametrize(
    ("rows", "side", "message"),
    [(10**9, 32, "--max-array-size"), (10**7, 1, "claims 10,000,000 rows"), (1, 10**6, "--max-array-size")],
)
def test_a_tiny_tensor_file_cannot_claim_a_huge_content(tmp_path, rows, side, message):
    one = torch.ones(1)
    shapes = {"latents": (4, side, side), "text_embeddings": (2, 4), "text_mask": (2,)}
    torch.save({key: one.expand(rows, *shape) for key, shape in shapes.items()}, tmp_path / "0.pt")
    with pytest.raises(WdsgenError, match=message):
        read(tmp_path / "0.pt")


def test_a_tiny_parquet_file_cannot_claim_millions_of_rows(tmp_path):
    pq.write_table(pa.table({"image": pa.nulls(2_000_000)}), tmp_path / "0.parquet")
    with pytest.raises(WdsgenError, match="claims 2,000,000 rows"):
        read(tmp_path / "0.parquet")
