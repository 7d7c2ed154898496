"""The Trainer of transformers, for Loaders."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from wdsgen.loader.frameworks.dataloader import DataLoader
from wdsgen.loader.loader import Loader
from wdsgen.runtime.errors import WdsgenError, warn

__all__ = ["Trainer"]

_STATE_NAME = "wdsgen_loader.json"


class Trainer(transformers.Trainer):
    """Takes a `Loader`, or its `as_dataloader()`, wherever `transformers.Trainer` takes a dataset.

    The Loader decides the batches, so the arguments for batch sizes and workers do not apply to it. To use
    another subclass too, put this class first: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    _loss_is_next = False

    def get_train_dataloader(self) -> Any:
        loader = _loader_of(self.train_dataset)
        return self._prepared(loader) if loader else super().get_train_dataloader()

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        dataset = self.eval_dataset if eval_dataset is None else eval_dataset
        loader = _loader_of(self.eval_dataset[dataset] if isinstance(dataset, str) else dataset)
        return self._for_evaluation(loader) if loader else super().get_eval_dataloader(eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        loader = _loader_of(test_dataset)
        return self._for_evaluation(loader) if loader else super().get_test_dataloader(test_dataset)

    def evaluation_loop(self, dataloader: Any, *arguments: Any, **keywords: Any) -> Any:
        if not isinstance(dataloader, DataLoader):
            return super().evaluation_loop(dataloader, *arguments, **keywords)

        def gather(data: Any) -> Any:
            if self._loss_is_next:
                # The Trainer repeats the loss by its own batch size. It must count once for each sample.
                data, self._loss_is_next = (
                    data[:1].repeat(len(dataloader.dataset.indexed_loader.valid())),
                    False,
                )
            return self.accelerator.gather_for_metrics(data, self.args.eval_use_gather_object)

        self.gather_function = gather  # the loop restores the stock function when it ends
        return super().evaluation_loop(dataloader, *arguments, **keywords)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        results = super().prediction_step(model, self._for_the_model(inputs), *arguments, **keywords)
        self._loss_is_next = results[0] is not None
        return results

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        return super().training_step(model, self._for_the_model(inputs), *arguments, **keywords)

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        if loader := _loader_of(self.train_dataset):
            if (checkpoint := keywords.get("resume_from_checkpoint")) and not self.args.ignore_data_skip:
                _restore(loader, Path(checkpoint) / _STATE_NAME)
            loader.seek(0)  # the Trainer goes to the step, by set_epoch and skip_first_batches
        return super()._inner_training_loop(*arguments, **keywords)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        if (loader := _loader_of(self.train_dataset)) and self.args.should_save:
            # Written first, so that no checkpoint is finished or uploaded without it.
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / _STATE_NAME).write_text(json.dumps(loader.state_dict()))
        super()._save_checkpoint(model, trial, *arguments, **keywords)

    def _prepared(self, loader: Loader) -> Any:
        stock = transformers.DataCollatorWithPadding, transformers.DefaultDataCollator
        collator = self.data_collator
        if collator is not transformers.default_data_collator and not isinstance(collator, stock):
            raise WdsgenError(
                "A Loader makes its batches itself, so data_collator would never be called. Leave it out, "
                "and change batches with loader.compose(wds.map(function))."
            )
        if self.args.remove_unused_columns and any(bucket.padded for bucket in loader.summary().buckets):
            self._set_signature_columns_if_needed()
            if "valid" not in self._signature_columns:
                warn(
                    "The model's forward has no argument `valid`, so the repeats that fill a bucket's last "
                    'batch count in its loss. Add one, or give the batching stage tail="short".'
                )
        return self.accelerator.prepare(loader.as_dataloader(self.accelerator))

    def _for_evaluation(self, loader: Loader) -> Any:
        """A dataloader at the start of epoch 0, so that all evaluations can be compared."""
        if loader.repetitions < 0:
            raise WdsgenError("An evaluation would never end on a Loader that repeats. Leave repeat() out.")
        if loader is _loader_of(self.train_dataset):
            loader = loader.compose()  # a copy, so that evaluating does not move the training
        loader.seek(0)
        return self._prepared(loader)

    def _for_the_model(self, batch: Any) -> Any:
        """Keep only the keys that the model's `forward` names, if `remove_unused_columns` is on."""
        if not (self.args.remove_unused_columns and isinstance(batch, Mapping) and "__key__" in batch):
            return batch
        self._set_signature_columns_if_needed()
        return {key: value for key, value in batch.items() if key in self._signature_columns}


def _loader_of(dataset: Any) -> Loader | None:
    loader = dataset.loader if isinstance(dataset, DataLoader) else dataset
    return loader if isinstance(loader, Loader) else None


def _restore(loader: Loader, path: Path) -> None:
    """Go back to the saved version of the set, and refuse another order of batches."""
    if not path.exists():
        warn(f"{path} is missing, so it cannot be checked that the run goes on with the same batches.")
        return
    try:
        loader.load_state_dict(json.loads(path.read_text()))
    except (WdsgenError, ValueError) as error:
        raise WdsgenError(
            f"{path}: {error} With the Trainer, ignore_data_skip=True starts the epoch afresh on this Loader."
        ) from error
