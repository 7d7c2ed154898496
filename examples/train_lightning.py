"""Train with Lightning, on every GPU or else on two CPU processes.

python -m examples.train_lightning SET OUTPUT
"""

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import wdsgen
from examples.common import log, parse_arguments
from examples.model import TinyDenoiser, loss


class Denoising(lightning.LightningModule):
    def __init__(self, dataset, batch_size):
        super().__init__()
        self.dataset, self.batch_size = dataset, batch_size
        self.model = TinyDenoiser.for_dataset(dataset)

    def train_dataloader(self):
        # Made here, where the process knows its rank. Lightning saves and restores its state by itself.
        return wdsgen.recipes.latent_text_to_image(self.dataset, self.batch_size, device=self.device)

    def training_step(self, batch):
        value = loss(self.model, batch)
        log(self.global_rank, batch, value)
        return value

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def main():
    arguments = parse_arguments(__doc__)
    torch.manual_seed(0)
    module = Denoising(wdsgen.Dataset(arguments.data), arguments.batch_size)
    saving = ModelCheckpoint(
        arguments.output, "last", every_n_train_steps=arguments.save_every, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cuda" if torch.cuda.is_available() else "cpu",
        devices=torch.cuda.device_count() or 2,
        strategy="ddp",
        max_epochs=arguments.epochs,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    checkpoint = arguments.output / "last.ckpt"
    trainer.fit(module, ckpt_path=checkpoint if checkpoint.exists() else None)
    trainer.save_checkpoint(checkpoint)


if __name__ == "__main__":
    main()
