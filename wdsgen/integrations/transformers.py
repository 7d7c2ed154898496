"""The Trainer of transformers, for Loaders."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from wdsgen.integrations.counting import STATE_NAME, CountingTrainer
from wdsgen.integrations.padding import can_cut, with_padding, without_padding
from wdsgen.loader.frameworks.dataloader import DataLoader
from wdsgen.loader.frameworks.indexed import IndexedLoader
from wdsgen.loader.loader import Loader
from wdsgen.runtime.errors import WdsgenError

__all__ = ["Trainer"]


class Trainer(CountingTrainer):
    """Takes a `Loader`, or its `as_dataloader()`, wherever `transformers.Trainer` takes a dataset.

    The Loader decides the batches, so the arguments for batch sizes and workers do not apply to it. To use
    another subclass too, put this class first: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    _loss_is_next = False
    _training: Any = None
    """The dataloader of the Loader that `train` is running on."""
    _evaluated: IndexedLoader | None = None
    _only_padding: tuple[Any, ...] = ()
    """The batches of this update that have no valid sample, for a model that cannot tell."""

    def get_train_dataloader(self) -> Any:
        loader = _loader_of(self.train_dataset)
        if loader is None:
            return super().get_train_dataloader()
        return self._prepared(loader) if self._training is None else self.accelerator.prepare(self._training)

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
        self._evaluated = dataloader.dataset.indexed_loader
        try:
            return super().evaluation_loop(dataloader, *arguments, **keywords)
        finally:
            self._evaluated = None

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        valid = self._evaluated.valid() if self._evaluated and self._hides_valid() else []
        if is_cut := can_cut(inputs, valid):
            inputs = without_padding(inputs, valid)
        results = super().prediction_step(model, self._for_the_model(inputs), *arguments, **keywords)
        self._loss_is_next = results[0] is not None
        return with_padding(results, valid) if is_cut else results

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *arguments: Any, **keywords: Any) -> Any:
        self._only_padding = ()
        if self._training is not None and self._hides_valid():
            epoch_iterator = map(self._valid_part, epoch_iterator)
        return super().get_batch_samples(epoch_iterator, *arguments, **keywords)

    def training_step(self, model: Any, inputs: Any, *arguments: Any, **keywords: Any) -> Any:
        if not any(inputs is batch for batch in self._only_padding):
            return super().training_step(model, self._for_the_model(inputs), *arguments, **keywords)
        # The other ranks wait for this one's gradients, so the step is taken, with a loss of 0.
        compute_loss = self.compute_loss  # type: ignore[has-type]
        self.compute_loss = lambda *given, **named: compute_loss(*given, **named) * 0
        try:
            return super().training_step(model, self._for_the_model(inputs), *arguments, **keywords)
        finally:
            self.compute_loss = compute_loss

    def _inner_training_loop(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            if loader := _loader_of(self.train_dataset):
                self._training = self._prepared(loader)
                self._start_from(
                    self._training.dataset.indexed_loader, keywords.get("resume_from_checkpoint")
                )
            return super()._inner_training_loop(*arguments, **keywords)
        finally:
            self._training = self._counted = None

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        if (loader := _loader_of(self.train_dataset)) and self.args.should_save:
            # Written first, so that no checkpoint is finished or uploaded without it.
            folder = Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_NAME).write_text(
                json.dumps((loader if self._training is None else self._training).state_dict())
            )
        super()._save_checkpoint(model, trial, *arguments, **keywords)

    def _prepared(self, loader: Loader) -> Any:
        stock = transformers.DataCollatorWithPadding, transformers.DefaultDataCollator
        collator = self.data_collator
        if collator is not transformers.default_data_collator and not isinstance(collator, stock):
            raise WdsgenError(
                "A Loader makes its batches itself, so data_collator would never be called. Leave it out, "
                "and change batches with loader.compose(wds.map(function))."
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

    def _hides_valid(self) -> bool:
        """Whether the model is not told which of a batch's rows are padding."""
        self._set_signature_columns_if_needed()
        return bool(self.args.remove_unused_columns and "valid" not in self._signature_columns)

    def _valid_part(self, batch: Any) -> Any:
        """The training batch that was read last, without its padding."""
        valid = self._training.dataset.indexed_loader.valid()
        if valid and not any(valid):
            self._only_padding += (batch,)
        return without_padding(batch, valid) if can_cut(batch, valid) else batch

    def _for_the_model(self, batch: Any) -> Any:
        """Keep only the keys that the model's `forward` names, if `remove_unused_columns` is on."""
        if not (self.args.remove_unused_columns and isinstance(batch, Mapping) and "__key__" in batch):
            return batch
        self._set_signature_columns_if_needed()
        return {key: value for key, value in batch.items() if key in self._signature_columns}


def _loader_of(dataset: Any) -> Loader | None:
    loader = dataset.loader if isinstance(dataset, DataLoader) else dataset
    return loader if isinstance(loader, Loader) else None
