"""Making the Trainer of transformers count its epochs and steps as its Loader does.

The stock class works both out from `global_step` and one length for all epochs. That is wrong after a resume
with other settings, and when the Loader follows a set that changes.
"""

import json
import math
from pathlib import Path
from typing import Any

import transformers
from transformers.trainer import TRAINER_STATE_NAME

from wdsgen.loader.frameworks.indexed import IndexedLoader
from wdsgen.loader.frameworks.misuse import refuse_unknown_length
from wdsgen.runtime.errors import WdsgenError

STATE_NAME = "wdsgen_loader.json"
_CURE = "With the Trainer, ignore_data_skip=True starts the epoch afresh on this Loader."
_RUNS_EPOCHS_APART = hasattr(transformers.Trainer, "_run_epoch")


class CountingTrainer(transformers.Trainer):
    """The part of wdsgen's `Trainer` that starts and resumes the epochs of a Loader."""

    lr_scheduler: Any
    _counted: IndexedLoader | None = None
    """The training Loader, if it decides the Trainer's counts."""
    _first_step = 0

    def _start_from(self, indexed: IndexedLoader, checkpoint: str | None) -> None:
        """Bring the Loader to the start of the run, or to a checkpoint."""
        loader, saved = indexed.loader, {}
        if checkpoint and (path := Path(checkpoint, TRAINER_STATE_NAME)).exists():
            saved = json.loads(path.read_text())
        self._first_step = saved.get("global_step", 0)
        if checkpoint and not self.args.ignore_data_skip:
            _restore(indexed, Path(checkpoint, STATE_NAME))
        else:
            loader.seek(0)  # which also makes a resumed epoch whole
            loader.seek(int(saved.get("epoch") or 0) * max(loader.repetitions, 0))
        if loader.repetitions < 0:
            indexed.distrust_counts()
            return
        refuse_unknown_length(loader, indexed.follows)
        # For sequence parallelism the Trainer wraps the dataloader, and multiplies its steps.
        if _RUNS_EPOCHS_APART and self.get_sp_size() == 1:
            self._counted = indexed
            indexed.distrust_counts()
        elif indexed.follows or indexed.ignores_counts:
            raise WdsgenError(
                "This Trainer needs all epochs to have one length, so it cannot follow a set, or resume with "
                "other batches or data. Upgrade transformers and use no sequence parallelism, or train by "
                "max_steps on loader.repeat()."
            )
        else:
            loader.seek(0)  # the Trainer goes to the step, by set_epoch and skip_first_batches

    def set_initial_training_values(self, *arguments: Any, **keywords: Any) -> Any:
        values = super().set_initial_training_values(*arguments, **keywords)
        if (indexed := self._counted) is None:
            return values
        epochs, *others, max_steps = values
        if self.args.max_steps <= 0:
            return epochs, *others, self._last_step(indexed, self._first_step)
        later = max_steps - self._first_step - self._updates(indexed.steps_left)
        # An epoch of a set that is followed may shrink to one step. max_steps ends the run in any case.
        shortest = 1 if indexed.follows and later > 0 else self._updates(indexed.whole_length)
        return indexed.next_pass + 1 + math.ceil(later / shortest), *others, max_steps

    def _init_training_state(self, *arguments: Any, **keywords: Any) -> Any:
        counts = super()._init_training_state(*arguments, **keywords)
        return (self._counted.next_pass, 0) if self._counted else counts

    def _run_epoch(self, *arguments: Any, **keywords: Any) -> Any:
        if indexed := self._counted:
            indexed.begin_pass()
            left, accumulated = indexed.steps_left, self.args.gradient_accumulation_steps
            # The Trainer accumulates from multiples of that number, so the rest must seem to start at one.
            done = (len(indexed.loader) - left) // accumulated * accumulated
            keywords["steps_trained_in_current_epoch"], keywords["steps_in_epoch"] = done, done + left
            keywords["num_update_steps_per_epoch"] = self._updates(done + left)
            if indexed.follows and self.args.max_steps <= 0:
                self._end_at(self._last_step(indexed, self.state.global_step))
        return super()._run_epoch(*arguments, **keywords)

    def _updates(self, steps: int) -> int:
        return math.ceil(steps / self.args.gradient_accumulation_steps)

    def _last_step(self, indexed: IndexedLoader, global_step: int) -> int:
        """The `global_step` at which `num_train_epochs` are over, if later epochs are as long as this one."""
        each = self._updates(indexed.whole_length)
        later = math.ceil(self.args.num_train_epochs * each) - (indexed.next_pass + 1) * each
        return global_step + self._updates(indexed.steps_left) + later

    def _end_at(self, max_steps: int) -> None:
        """Move the end of the run, and that of the Trainer's own schedule of learning rates."""
        if max_steps == self.state.max_steps:
            return
        self.state.max_steps = max_steps
        if not self._created_lr_scheduler or self.is_deepspeed_enabled:
            return
        saved, groups = self.lr_scheduler.state_dict(), self.optimizer.param_groups
        rates = [group["lr"] for group in groups]
        self.lr_scheduler = None
        self.callback_handler.lr_scheduler = scheduler = self.create_scheduler(max_steps)
        scheduler.load_state_dict(saved)
        for group, rate in zip(groups, rates, strict=True):  # a new scheduler sets those of step 0
            group["lr"] = rate


def _restore(indexed: IndexedLoader, path: Path) -> None:
    if not path.exists():
        raise WdsgenError(f"{path} is missing, so it is not known which samples the run has seen. {_CURE}")
    try:
        indexed.load_state_dict(json.loads(path.read_text()))
    except (WdsgenError, ValueError) as error:
        raise WdsgenError(f"{path}: {error} {_CURE}") from error
