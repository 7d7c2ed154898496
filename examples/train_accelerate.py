"""Train with Accelerate.

accelerate launch -m examples.train_accelerate SET OUTPUT

On several CPU processes, start it with torchrun.
"""

import torch
from accelerate import Accelerator

import wdsgen
from examples.common import log, parse_arguments
from examples.model import TinyDenoiser, loss


def main():
    arguments = parse_arguments(__doc__)
    accelerator = Accelerator(cpu=not torch.cuda.is_available())

    dataset = wdsgen.Dataset(arguments.data)
    loader = wdsgen.recipes.latent_text_to_image(dataset, arguments.batch_size)
    torch.manual_seed(0)
    model = TinyDenoiser.for_dataset(dataset)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, loader.as_dataloader())

    steps = 0
    if checkpoints := sorted(arguments.output.glob("step-*")):
        accelerator.load_state(checkpoints[-1])
        steps = int(checkpoints[-1].name.removeprefix("step-"))

    for _ in range(loader.epoch, arguments.epochs):
        for batch in dataloader:
            value = loss(model, batch)
            optimizer.zero_grad()
            accelerator.backward(value)
            optimizer.step()
            log(accelerator.process_index, batch, value)
            steps += 1
            if loader.step % arguments.save_every == 0 or loader.step == len(loader):
                save(accelerator, arguments.output / f"step-{steps:09d}")
    accelerator.end_training()


def save(accelerator, folder):
    """Only a whole checkpoint gets its name, so a kill cannot leave a broken one."""
    partial = folder.with_name("partial")
    accelerator.save_state(partial)
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        partial.rename(folder)
    accelerator.wait_for_everyone()


if __name__ == "__main__":
    main()
