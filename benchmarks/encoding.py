"""`encode`, from a set on disk to a set on disk, against the same models on batches already in memory.

The models are T5-small, DINOv2-small and Stable Diffusion's VAE at half its width. Their weights are random,
which needs no download and takes the same time. Both sides are given them loaded.
"""

from pathlib import Path

import diffusers
import numpy as np
import tokenizers
import torch
import transformers
from torch.nn.functional import interpolate

import wdsgen
from benchmarks import pictures
from benchmarks.timing import medians, seconds_of

SIDE, TOKENS = 128, 77
CAPTION = "discs of many sizes lie on a grey ground"


def measure(scratch: Path, rounds: int, *, quick: bool = False, only_vae: bool = False) -> dict:
    """Samples a second of "encode" and of "bare", with the number of "samples" and the "device"."""
    count, batch_size = (2, 2) if quick else (64, 16)
    files = pictures.encoded(pictures.IMAGENET, min(count, 8))
    files = [files[number % len(files)] for number in range(count)]
    with wdsgen.Writer(scratch / "photos") as writer:
        # Each has a caption of its own, since encode would embed equal ones only once.
        for number, file in enumerate(files):
            writer.write({"jpg": file, "caption.txt": f"{CAPTION} {number}"})

    vae, t5, tokenizer, dinov2 = _models()
    crops = torch.from_numpy(np.stack([pictures.reference_crop(file, SIDE) for file in files]))
    images = crops.permute(0, 3, 1, 2).contiguous() / 255
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    patches = (interpolate(images, SIDE // 8 * 14, mode="bicubic", antialias=True) - mean) / std
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    tokens = tokenizer([CAPTION] * batch_size, padding="max_length", return_tensors="pt").to(device)
    batches = list(
        zip(*(part.to(device).split(batch_size) for part in (images * 2 - 1, patches)), strict=True)
    )
    for model in (vae, t5, dinov2):
        model.to(device).eval()

    @torch.inference_mode()
    def bare(some: list) -> torch.Tensor:
        for for_vae, for_teacher in some:
            latents = vae.encode(for_vae).latent_dist.mean
            if not only_vae:
                dinov2(for_teacher)
                t5(tokens.input_ids, tokens.attention_mask)
        return latents.cpu()  # waits for a GPU

    def encode() -> None:
        models = {} if only_vae else {"text_encoder": t5, "tokenizer": tokenizer, "teacher": dinov2}
        wdsgen.encode(
            scratch / "photos",
            scratch / "latents",
            vae=vae,
            **models,
            size=SIDE,
            batch_size=batch_size,
            overwrite=True,
        )

    expected = bare(batches[:1])[0]  # also the warm-up
    rates = medians(
        {
            "encode": lambda: count / seconds_of(encode),
            "bare": lambda: count / seconds_of(lambda: bare(batches)),
        },
        rounds,
    )

    dataset = wdsgen.Dataset(scratch / "latents")
    [first] = (number for number in range(count) if dataset.origin(number) == "sample 0")
    torch.testing.assert_close(dataset[first]["latents"], expected, atol=1e-2, rtol=1e-2)
    return rates | {"samples": count, "device": device.type}


def _models() -> tuple:
    torch.manual_seed(0)
    vae = diffusers.AutoencoderKL(
        down_block_types=["DownEncoderBlock2D"] * 4,
        up_block_types=["UpDecoderBlock2D"] * 4,
        block_out_channels=[64, 128, 256, 256],
        layers_per_block=2,
    )
    words = {word: number for number, word in enumerate(["<pad>", *CAPTION.split()])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=splitter, pad_token="<pad>", model_max_length=TOKENS
    )
    t5 = transformers.T5EncoderModel(transformers.T5Config(vocab_size=len(words)))
    small = transformers.Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518, patch_size=14)
    return vae, t5, tokenizer, transformers.Dinov2Model(small)
