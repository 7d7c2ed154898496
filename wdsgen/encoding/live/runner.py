"""Running a text model beside a training loop, without either disturbing the other."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils.data import get_worker_info

from wdsgen.encoding.models.text.embedder import Embedded, Embedder
from wdsgen.format.null import Null, make_null
from wdsgen.runtime.errors import WdsgenError, warn
from wdsgen.runtime.threads import POLL_SECONDS, check_cancelled

Turn = tuple[int, int]
"""A batch's epoch and step."""


class Runner:
    """One copy of a text model, which all copies of a stage share. It embeds one batch at a time.

    Attributes:
        null: The model's null, once it has started.
    """

    def __init__(self, embedder: Embedder) -> None:
        self.embedder = embedder
        self.null: Null = {}
        self._stream: Any = None
        self._has_cut = False
        self._turns, self._process = _Turns(), os.getpid()

    def __reduce__(self) -> tuple[Any, ...]:
        return Runner, (self.embedder,)

    def start(self) -> None:
        """Load the model and run it once, unless that is done.

        Call it in the user's thread: loading draws random numbers, and changes torch's default dtype.
        """
        is_forked = self._process != os.getpid()
        if get_worker_info() or (is_forked and self._stream is not None):
            raise WdsgenError(
                "encode_text runs its model in the training process, and this is a worker or a forked child. "
                "Put it after the DataLoader: wds.DataPipeline(data_loader, encode_text(model))."
            )
        if is_forked:  # one of the parent's threads may have had the turn
            self._turns, self._process = _Turns(), os.getpid()
        if self.null:
            return
        gpu = self._gpu()
        with torch.random.fork_rng([] if gpu is None else [gpu]):
            if gpu is not None:
                self._stream = torch.cuda.Stream(gpu)
                # The user's stream may still be writing the weights of a loaded model.
                self._stream.wait_stream(torch.cuda.current_stream(gpu))
            with self._apart():
                null = self.embedder.null()
        self.null = make_null(null)

    def __call__(self, captions: Sequence[str], turn: Turn) -> dict[str, Embedded]:
        """The embedding of each distinct caption, in the CPU's memory."""
        with self._turns.take(turn), self._apart():
            # A caption's last digits depend on the captions that it is run with. So a remembered embedding
            # would make a resumed run differ.
            found = self.embedder(captions, remembers=False)
            if not self._has_cut and any(one.is_cut for one in found.values()):
                self._has_cut = True
                warn("encode_text cuts the captions that are longer than the text encoder takes.")
        return found

    def _gpu(self) -> int | None:
        """The number of the CUDA device that the model runs on, if any."""
        model = self.embedder.model
        device = model.device
        if isinstance(model.given, torch.nn.Module):
            weights = (weight for weight in model.given.parameters() if weight.is_cuda)
            device = next((weight.device for weight in weights), device)
        if device.type != "cuda":
            return None
        # Each thread has a current device of its own, and the user's thread has the rank's.
        index = torch.cuda.current_device() if device.index is None else device.index
        model.chosen_device = torch.device("cuda", index)
        return index

    @contextmanager
    def _apart(self) -> Iterator[None]:
        """On the model's own stream, and outside any autocast of the calling thread."""
        with ExitStack() as stack:
            for kind in {"cpu", self.embedder.model.device.type}:
                if torch.amp.autocast_mode.is_autocast_available(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            if self._stream is not None:
                stack.enter_context(torch.cuda.device(self._stream.device))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield


class _Turns:
    """A lock that goes to the waiting thread with the earliest batch, which the trainer needs first."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[Turn] = []
        self._is_taken = False

    @contextmanager
    def take(self, turn: Turn) -> Iterator[None]:
        with self._changed:
            self._waiting.append(turn)
            try:
                check_cancelled()
                while self._is_taken or turn > min(self._waiting):
                    self._changed.wait(POLL_SECONDS)
                    check_cancelled()
            finally:
                self._waiting.remove(turn)
            self._is_taken = True
        try:
            yield
        finally:
            with self._changed:
                self._is_taken = False
                self._changed.notify_all()
