"""Train with DistributedDataParallel.

torchrun --nproc-per-node 2 -m examples.train_torchrun SET OUTPUT
"""

import os

import torch
import torch.distributed as dist

import wdsgen
from examples.common import log, parse_arguments
from examples.model import TinyDenoiser, loss


def main():
    arguments = parse_arguments(__doc__)
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")

    dataset = wdsgen.Dataset(arguments.data)
    loader = wdsgen.recipes.latent_text_to_image(dataset, arguments.batch_size, device=device)
    torch.manual_seed(0)
    model = torch.nn.parallel.DistributedDataParallel(TinyDenoiser.for_dataset(dataset).to(device))
    optimizer = torch.optim.AdamW(model.parameters())

    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    checkpoint = arguments.output / "last.pt"
    if checkpoint.exists():
        for name, state in torch.load(checkpoint, map_location="cpu", weights_only=True).items():
            parts[name].load_state_dict(state)

    for _ in range(loader.epoch, arguments.epochs):
        for batch in loader:
            value = loss(model, batch)
            optimizer.zero_grad()
            value.backward()
            optimizer.step()
            log(dist.get_rank(), batch, value)
            is_due = loader.step % arguments.save_every == 0 or loader.step == len(loader)
            # The loader's state is the same on every rank, so one saves it.
            if is_due and dist.get_rank() == 0:
                partial = checkpoint.with_suffix(".partial")
                torch.save({name: part.state_dict() for name, part in parts.items()}, partial)
                partial.replace(checkpoint)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
