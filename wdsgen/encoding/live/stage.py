"""The stage that embeds captions during training."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch

from wdsgen.codecs.tensor import npy
from wdsgen.codecs.tensor.codec import repeat_padding
from wdsgen.encoding.live.runner import Runner
from wdsgen.encoding.models.families.names import repositories_named
from wdsgen.encoding.models.files.sections import is_file
from wdsgen.encoding.models.pipeline import INDEX, find_index
from wdsgen.encoding.models.pretrained import is_name
from wdsgen.encoding.models.text.embedder import Embedder
from wdsgen.encoding.options import EncodeOptions
from wdsgen.loader.device import checked_device
from wdsgen.read.collate import DecodeOptions, collate
from wdsgen.read.dataset import Dataset, table_of
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.threads import ordered_map
from wdsgen.stages.base import BatchStage, Context, Inputs
from wdsgen.stages.batching.pack_batch import pack_batch
from wdsgen.stages.captions.cfg_dropout import DROPPED_CAPTIONS, DroppedCaption, cfg_dropout
from wdsgen.stages.decode.casting import cast_batch
from wdsgen.stages.decode.stage import decode
from wdsgen.stages.order import Place

_BATCHES_AHEAD = 2


class encode_text(BatchStage):
    """Embeds each batch's `caption`, and adds `text`, `mask` and any `pooled`, as `encode` caches them.

    Put it after every stage that changes or drops captions. A dropped caption gets the model's null. In a
    Loader it replaces any cached text, which is then not read. The model is loaded at the first batch, and
    runs ahead of the training loop, on a thread of the training process and a CUDA stream of its own.

    Args:
        model: What `encode` takes as `model` or as `text_encoder`: a pipeline or a lone text encoder, by name
            or loaded, or a function of a list of captions. A pipeline's other parts are not loaded.
        device: Where a model that is given by name runs. By default, the current GPU if there is one. A
            loaded model stays where it is. The Loader's `device` says where the embeddings are delivered.
        dtype: The dtype of the embeddings. By default, that of a Loader's `decode`, or else the model's.
        text_encoder: Files or folders that replace the text encoders of a pipeline, as in `encode`.
        text_length, tokenizer, trim_text, model_dtype: As in `encode`.
    """

    stored_name = "encode_text"
    place = Place.ENCODE_TEXT
    requires = ("caption",)
    runs_model = True

    def __init__(
        self,
        model: Any,
        *,
        device: torch.device | str | int | None = None,
        dtype: Any = None,
        text_encoder: Any = None,
        text_length: int | None = None,
        tokenizer: Any = None,
        trim_text: bool = False,
        model_dtype: Any = None,
    ) -> None:
        super().__init__()
        if not (is_name(model) or callable(model)):
            raise WdsgenError(
                f"encode_text takes a hub name, a folder, a loaded model or a function, not {model!r:.80}."
            )
        whole = {"model": model, "only": "text", "text_encoder": text_encoder}
        options = EncodeOptions(
            **(whole if text_encoder is not None or _is_pipeline(model) else {"text_encoder": model}),
            text_length=text_length,
            tokenizer=tokenizer,
            trim_text=bool(trim_text),
            model_dtype=model_dtype,
        )
        self._runner = Runner(Embedder(options, checked_device(device)))
        self._model = self._runner.embedder.model
        self._dtype = None if dtype is None else npy.float_name(dtype)
        repeats = options.model is not None and options.model.family.repeats_padding
        length = options.text_length if repeats else self._model.padded_length
        self._decoding = DecodeOptions(text_length=length, repeats_padding=repeats)
        self.added_bytes = self._model.values() * npy.item_size(self._dtype or "float32")

    def __call__(self, batches: Iterable[Any]) -> Iterator[dict[str, Any]]:
        self.start()

        def embed(batch: Any) -> dict[str, Any]:
            return self.apply_to_tensors(batch, Context(0, np.empty(0)))

        yield from ordered_map(embed, batches, threads=1, ahead=_BATCHES_AHEAD)

    def is_cached_in(self, dataset: Dataset) -> bool:
        """Whether the set has this model's text for all its samples, made with any options."""
        table = table_of(dataset)
        stored = table.manifest.models.get(self._model.option, {}).get("identity")
        is_whole = "text" in dataset.fields and "text" not in dataset.pending
        return bool(stored and is_whole and stored == self._identity)

    @cached_property
    def _identity(self) -> str | None:
        return self._model.identity()

    def among(self, stages: Sequence[Any], tables: Sequence[Table]) -> Self:
        if isinstance(stages[0], pack_batch) and stages[0].counts_text:
            raise WdsgenError(
                "pack_batch(text=True) counts the tokens of cached text, and encode_text makes its text "
                "after the packs are planned. Leave out text=True, or cache the text with `wdsgen encode`."
            )
        decoder = next(stage for stage in stages if isinstance(stage, decode))
        stage = copy.copy(self)
        stage._dtype = self._dtype or decoder.dtype
        length = decoder.options.text_length or self._decoding.text_length
        stage._decoding = replace(self._decoding, text_length=length, patch=stages[0].patch)
        return stage

    def start(self) -> None:
        self._refuse_pictures()
        self._runner.start()

    def _refuse_pictures(self) -> None:
        options = self._model.options
        if options.shows_pictures:
            raise WdsgenError(
                f"The text encoder of {options.model.family.name} looks at a sample's pictures, and "
                "encode_text embeds captions alone. "
                f"Cache the text with `wdsgen encode --model {options.model}`."
            )

    def _refuse_uneven_text(self, samples: int) -> None:
        """Refuse to pad a caption for its neighbour's sake, if the denoiser would attend to that."""
        decoding = self._decoding
        if decoding.repeats_padding and samples > 1 and not (decoding.text_length or decoding.patch):
            raise WdsgenError(
                f"{self._model.options.model.family.name} attends to its text's padding, and encode_text "
                "cannot sort captions into batches by length. Give it a text_length to pad all captions to, "
                "use batches of one sample, or cache the text with `wdsgen encode`."
            )

    def _check(self, inputs: Inputs) -> None:
        super()._check(inputs)
        self._refuse_pictures()
        made = {*self._model.replaces, *self._runner.null, *inputs.embeddings}
        if present := [key for key in inputs.keys if key in made]:
            raise WdsgenError(
                f"encode_text makes the text embeddings, and the batches have {', '.join(present)} already. "
                "Leave that out with decode(fields=...)."
            )

    def _apply(self, batch: Mapping[str, Any], context: Context) -> dict[str, Any]:
        captions = batch["caption"]
        if not isinstance(captions, list | tuple) or not all(isinstance(one, str) for one in captions):
            raise WdsgenError(f"encode_text needs a text for each sample in caption, not {captions!r:.80}.")
        keys = list(map(str, batch.get("__key__", range(len(captions)))))
        dropped = _dropped_captions(batch)
        # A dropped caption is embedded too, so that the batch has the length that cached text would give it.
        texts = [note.caption if note else caption for note, caption in zip(dropped, captions, strict=True)]
        self._refuse_uneven_text(len(texts))
        arrays = self._embed(texts, keys, (int(batch.get("__epoch__", 0)), int(batch.get("__step__", 0))))
        for null in {id(note.null): note.null for note in dropped if note}.values():
            rows = np.array([note is not None and note.null is null for note in dropped])
            whole = null if isinstance(null, str) else self._runner.null | (null or {})
            arrays |= cfg_dropout(1, null=whole).swapped(arrays, rows, context._replace(owned=True))
            if self._decoding.repeats_padding:
                repeat_padding(arrays["text"], arrays["mask"])
        return arrays | ({DROPPED_CAPTIONS: None} if DROPPED_CAPTIONS in batch else {})

    def _embed(self, texts: list[str], keys: list[str], turn: tuple[int, int]) -> dict[str, Any]:
        """The texts' embeddings, padded and cast as `decode` does it for stored ones."""
        found = self._runner(texts, turn)
        samples = []
        for key, text in zip(keys, texts, strict=True):
            for name, array in found[text].arrays.items():
                if fault := npy.non_finite(array):
                    raise WdsgenError(
                        f"Sample {key!r}: the model's {name} has {fault}. Give encode_text a model_dtype "
                        "with more range, such as bfloat16."
                    )
            samples.append(
                {"__key__": key} | {f"{name}.npy": one for name, one in found[text].arrays.items()}
            )
        arrays = collate(samples, self._decoding)
        if self._dtype:
            cast_batch(arrays, self._dtype, keys, np.empty)
        return arrays


def _is_pipeline(model: Any) -> bool:
    if not is_name(model):
        return hasattr(model, "components")
    if is_file(model) or repositories_named(model):
        return True
    try:
        find_index("model", model)
    except WdsgenError:
        if Path(model, INDEX).exists():  # its first text encoder alone would give other text
            raise
        return False
    return True


def _dropped_captions(batch: Mapping[str, Any]) -> list[DroppedCaption | None]:
    """For each sample, what `cfg_dropout` took from it, or None if it has kept its caption."""
    captions, notes = batch["caption"], batch.get(DROPPED_CAPTIONS, ())
    if len(notes) != len(captions):  # a plain pipeline has only the marks
        marks = batch.get("dropped_caption", batch.get("dropped", [False] * len(captions)))
        notes = [DroppedCaption("", None) if is_dropped else None for is_dropped in marks]
    # A user's stage may have written a caption since, and the text is always that of the batch's caption.
    return [note if note and not caption else None for note, caption in zip(notes, captions, strict=True)]
