"""Train with the Trainer of transformers.

torchrun --nproc-per-node 2 -m examples.train_transformers SET OUTPUT
"""

import torch
from transformers import TrainingArguments

import wdsgen
from examples.common import log, parse_arguments
from examples.model import TinyDenoiser, loss
from wdsgen.integrations.transformers import Trainer


class DenoisingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        value = loss(model, inputs)
        log(self.args.process_index, inputs, value)
        return (value, {}) if return_outputs else value


def main():
    arguments = parse_arguments(__doc__)
    settings = TrainingArguments(
        arguments.output,
        num_train_epochs=arguments.epochs,
        save_steps=arguments.save_every,
        use_cpu=not torch.cuda.is_available(),
        remove_unused_columns=False,  # the loss takes the whole batch
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_strategy="no",
        ddp_find_unused_parameters=False,
        report_to="none",
    )
    dataset = wdsgen.Dataset(arguments.data)
    loader = wdsgen.recipes.latent_text_to_image(dataset, arguments.batch_size)
    torch.manual_seed(0)
    trainer = DenoisingTrainer(TinyDenoiser.for_dataset(dataset), settings, train_dataset=loader)

    # The Trainer writes this file last, so a checkpoint that a kill cut short is passed over.
    whole = [file.parent for file in arguments.output.glob("*/trainer_state.json") if file.stat().st_size]
    last = max(whole, key=lambda folder: int(folder.name.rpartition("-")[2]), default=None)
    trainer.train(resume_from_checkpoint=last and str(last))


if __name__ == "__main__":
    main()
