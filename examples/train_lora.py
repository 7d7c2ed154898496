"""Train a LoRA for FLUX.1 or SDXL. Only the denoiser is loaded, since the set holds all that it takes.

wdsgen encode photos/ set/ --model PIPELINE
python -m examples.train_lora set/ PIPELINE OUTPUT
"""

import argparse

import diffusers
import peft
import torch
from torch.nn.functional import pixel_shuffle, pixel_unshuffle

import wdsgen
from examples.common import log


def time_ids(batch):
    """SDXL's size conditioning, [B,6]."""
    return torch.cat([batch["original_size"], batch["crop_top_left"], batch["target_size"]], dim=1)


class Sdxl:
    """Learns to predict the noise."""

    pipeline, part = diffusers.StableDiffusionXLPipeline, "unet"

    def __init__(self, name):
        self.denoiser = diffusers.UNet2DConditionModel.from_pretrained(name, subfolder=self.part)
        self.scheduler = diffusers.DDPMScheduler.from_pretrained(name, subfolder="scheduler")
        if self.scheduler.config.prediction_type != "epsilon":
            raise SystemExit(f"{name} does not predict the noise, and this example trains nothing else.")

    def error(self, batch):
        latents, noise = batch["latents"], torch.randn_like(batch["latents"])
        steps = torch.randint(len(self.scheduler), (len(latents),), device=latents.device)
        noisy = self.scheduler.add_noise(latents, noise, steps)
        added = {"text_embeds": batch["pooled"], "time_ids": time_ids(batch)}
        return self.denoiser(noisy, steps, batch["text"], added_cond_kwargs=added).sample - noise


class Flux:
    """Learns the velocity of a rectified flow, on tokens of 2×2 latent cells."""

    pipeline, part = diffusers.FluxPipeline, "transformer"

    def __init__(self, name):
        dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32
        kind = diffusers.FluxTransformer2DModel
        self.denoiser = kind.from_pretrained(name, subfolder=self.part, torch_dtype=dtype)

    def error(self, batch):
        latents, noise = batch["latents"], torch.randn_like(batch["latents"])
        times = torch.randn(len(latents)).sigmoid().to(latents)
        patches = pixel_unshuffle(latents.lerp(noise, times.view(-1, 1, 1, 1)), 2)
        positions = torch.cartesian_prod(*map(torch.arange, (1, *patches.shape[2:])))
        tokens = self.denoiser(
            hidden_states=patches.flatten(2).mT,
            timestep=times,
            guidance=torch.ones_like(times) if self.denoiser.config.guidance_embeds else None,
            encoder_hidden_states=batch["text"],
            pooled_projections=batch["pooled"],
            img_ids=positions.to(latents.device),
            txt_ids=latents.new_zeros(batch["text"].shape[1], 3),
        ).sample
        return pixel_shuffle(tokens.mT.reshape(patches.shape), 2) - (noise - latents)


def parse_arguments(argv):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", help="a set from wdsgen encode --model PIPELINE")
    parser.add_argument("pipeline", help="a folder or a hub name")
    parser.add_argument("output", help="a folder for the LoRA")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    return parser.parse_args(argv)


def moved(value, denoiser):
    if not torch.is_tensor(value):
        return value
    return value.to(denoiser.device, denoiser.dtype if value.is_floating_point() else None)


def main(argv=None):
    arguments = parse_arguments(argv)
    loader = wdsgen.recipes.lora(arguments.data, arguments.batch_size, dropout=0.1)

    trainers = {trainer.pipeline.__name__: trainer for trainer in (Flux, Sdxl)}
    name = diffusers.DiffusionPipeline.load_config(arguments.pipeline)["_class_name"]
    if name not in trainers:
        raise SystemExit(f"{arguments.pipeline} is a {name}. This example trains {' and '.join(trainers)}.")
    torch.manual_seed(0)
    trainer = trainers[name](arguments.pipeline)
    denoiser = trainer.denoiser.requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    attention = ["to_q", "to_k", "to_v", "to_out.0"]
    denoiser.add_adapter(peft.LoraConfig(r=8, lora_alpha=8, target_modules=attention))
    weights = [weight for weight in denoiser.parameters() if weight.requires_grad]
    for weight in weights:
        weight.data = weight.data.float()  # small updates vanish in 16 bits
    optimizer = torch.optim.AdamW(weights, arguments.learning_rate)

    for _ in range(arguments.epochs):
        for batch in loader:
            batch = {key: moved(value, denoiser) for key, value in batch.items()}
            errors = trainer.error(batch).float().square() * batch.get("loss_mask", 1)
            loss = errors[batch["valid"]].mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log(0, batch, loss)

    layers = {f"{trainer.part}_lora_layers": peft.get_peft_model_state_dict(denoiser)}
    trainer.pipeline.save_lora_weights(arguments.output, **layers)


if __name__ == "__main__":
    main()
