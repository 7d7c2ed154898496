"""The models that encoded the frozen sets. Their names and their text are in those sets' hashes."""

import torch

calls = []


def vae(images):
    calls.append("vae")
    return torch.nn.functional.avg_pool2d(images, 8).round()


def text_encoder(captions):
    calls.append("text_encoder")
    return torch.tensor([[[len(caption), 1.0]] for caption in captions])
