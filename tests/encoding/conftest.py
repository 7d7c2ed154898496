"""Small models saved to folders, and small inputs."""

import json
import string

import numpy as np
import pytest
import torch
from PIL import Image

SIZES = [(96, 64), (64, 96), (80, 80)]


@pytest.fixture(scope="session")
def pipeline(tmp_path_factory):
    """Laid out like Stable Diffusion XL: a VAE that shrinks 4 times, and two CLIPs of 12 tokens."""
    from diffusers import AutoencoderKL
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection, CLIPTokenizer

    folder = tmp_path_factory.mktemp("pipeline")
    torch.manual_seed(0)
    AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 3,
        up_block_types=["UpDecoderBlock2D"] * 3,
        block_out_channels=[8, 8, 8],
        norm_num_groups=4,
        scaling_factor=0.36,
        shift_factor=0.11,
    ).save_pretrained(folder / "vae")

    letters = string.ascii_lowercase + string.digits
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", "<|endoftext|>"]
    for suffix, kind, order in (("", CLIPTextModel, 1), ("_2", CLIPTextModelWithProjection, -1)):
        vocabulary = {token: i for i, token in enumerate([*tokens[:-2][::order], *tokens[-2:]])}
        files = tmp_path_factory.mktemp("vocabulary")
        (files / "vocab.json").write_text(json.dumps(vocabulary))
        (files / "merges.txt").write_text("#version: 0.2\n")
        CLIPTokenizer.from_pretrained(files, model_max_length=12).save_pretrained(
            folder / f"tokenizer{suffix}"
        )
        config = CLIPTextConfig(
            vocab_size=len(tokens),
            hidden_size=16,
            intermediate_size=16,
            projection_dim=8,
            num_hidden_layers=1,
            num_attention_heads=2,
            max_position_embeddings=12,
            bos_token_id=len(tokens) - 2,
            eos_token_id=len(tokens) - 1,
        )
        kind(config).save_pretrained(folder / f"text_encoder{suffix}")
    return folder


@pytest.fixture(scope="session")
def flux(tmp_path_factory):
    """The folder of a whole tiny FLUX pipeline. Not to be changed."""
    from tests.encoding.pipelines import build

    folder = tmp_path_factory.mktemp("flux")
    build("flux").save_pretrained(folder)
    return folder


def from_hub(name):
    from huggingface_hub import hf_hub_download

    try:
        for file in ("config.json", "model.safetensors"):
            hf_hub_download(name, file)
    except Exception as error:
        pytest.skip(f"{name} cannot be downloaded: the hub is out of reach ({type(error).__name__})")
    return name


@pytest.fixture(scope="session")
def t5():
    return from_hub("google-t5/t5-small")


@pytest.fixture(scope="session")
def dinov2():
    return from_hub("facebook/dinov2-small")


@pytest.fixture
def pictures(tmp_path):
    """Twelve PNGs in three shapes, each with a caption beside it."""
    folder, random = tmp_path / "pictures", np.random.default_rng(0)
    folder.mkdir()
    for i in range(12):
        coarse = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8))
        coarse.resize(SIZES[i % 3], Image.Resampling.BICUBIC).save(folder / f"{i:02d}.png")
        (folder / f"{i:02d}.txt").write_text(f"cat {i}" + " on a long red mat" * (i % 4 == 0))
    return folder
