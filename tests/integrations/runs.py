"""Small training runs in each framework, for one process or two. Each reports its batches."""

import torch

from tests.loader.sets import load, numbers

BUCKETS = [13, 6, 1]
SAMPLES = sum(BUCKETS)
STEPS = 7
"""In an epoch, at a global batch of 4. Three of them have padding."""


def seen(batch):
    return [batch["__epoch__"], batch["__step__"], numbers(batch)]


def plain_run(folder, batch_size, epochs, **options):
    """What a loop with no framework gets."""
    loader = load(folder, batch_size, threads=0, **options)
    return [seen(batch) for _ in range(epochs) for batch in loader]


class Mean(torch.nn.Module):
    """Its loss is the mean of the valid samples' numbers, plus noise in training. It predicts the numbers."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, latents, valid, cls=None):
        values = latents[:, 0, 0, 0] * self.weight
        noise = torch.rand(()) * self.weight if self.training else 0
        return {"loss": (values * valid).sum() / valid.sum().clamp(min=1) + noise, "values": values}


def hugging_face(output, report=None, stock=False, **options):
    """A Trainer of `Mean`. Options are its datasets, `compute_metrics` and `data_collator`, or arguments."""
    import transformers

    from wdsgen.integrations.transformers import Trainer

    class Reporting(transformers.Trainer if stock else Trainer):
        def training_step(self, model, inputs, *arguments):
            if report:
                report(seen(inputs))
            return super().training_step(model, inputs, *arguments)

    own = {key: options.pop(key) for key in list(options) if key.endswith(("dataset", "metrics", "collator"))}
    quiet = {"report_to": "none", "disable_tqdm": True, "logging_strategy": "no", "save_strategy": "no"}
    usual = {"use_cpu": True, "label_names": ["cls"], "learning_rate": 0.01, "dataloader_pin_memory": False}
    return Reporting(Mean(), transformers.TrainingArguments(output, **quiet | usual | options), **own)


def lightning_fit(loader, report, output=None, checkpoint=None, saving=None, val=None, **options):
    import lightning

    class Reporting(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            report(seen(batch))
            return self.weight.square()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    saving = {"every_n_train_steps": 1} if saving is None else saving
    saver = output and lightning.pytorch.callbacks.ModelCheckpoint(output, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(
        accelerator="cpu", callbacks=saver or [], enable_checkpointing=bool(saver), **quiet, **options
    )
    trainer.fit(Reporting(), loader, val, ckpt_path=checkpoint)
