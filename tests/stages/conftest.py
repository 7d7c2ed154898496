import pytest

import wdsgen
from tests.stages.helpers import in_a_loader, in_a_plain_pipeline, picture, randn, write, write_tokenizer


@pytest.fixture(params=[in_a_loader, in_a_plain_pipeline], ids=["loader", "plain"])
def run(request):
    """Every promise of a stage holds both ways."""
    return request.param


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return write_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture(scope="session")
def everything(tmp_path_factory) -> wdsgen.Dataset:
    """A set that every stage has work on: 13 groups of 2, in 2 latent grids and 2 image ratios."""
    samples = [
        {
            "__group__": i // 2,
            "latents.npy": randn(i, 2, 2, 2 + (i >= 18)),
            "latents_std.npy": randn(i + 100, 2, 2, 2 + (i >= 18)).abs(),
            "text.npy": randn(i + 200, 1 + i % 3, 4),
            "png": picture(i, *((24, 12) if i % 5 else (12, 20))),
            "loss_mask.png": picture(i + 100, *((24, 12) if i % 5 else (12, 20))).convert("L"),
            "caption.txt": f"A photo of TOK number {i}",
            "cls": i % 3,
            "json": {"hpsv2": i / 10, "captions": [f"A cat {i}", f"A dog {i}", f"TOK {i}"]},
        }
        for i in range(26)
    ]
    return write(tmp_path_factory.mktemp("everything"), samples, null=randn(0, 2, 4), shard_size="40KB")
