"""A set as the `data.dataloader` of NeMo Automodel's diffusion recipe."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchdata.stateful_dataloader import StatefulDataLoader

from wdsgen import Dataset, Loader, WdsgenError, bucket_batch, recipes
from wdsgen.read.dataset import table_of
from wdsgen.runtime.arguments import check_choice

_FAMILIES = ("FLUX.1", "FLUX.2", "FLUX.2 klein", "Qwen-Image", "Wan")
"""Those whose adapters in NeMo take nothing but what a set stores."""


class _Built(NamedTuple):
    dataloader: "_DataLoader"
    sampler: "_DataLoader"


@dataclass
class NemoLoaderConfig:
    """The `_target_` of `data.dataloader` in a config of NeMo Automodel. The other keys are these fields.

    Args:
        url: The folder or URL of a set that `wdsgen encode --model` made.
        split, where, version, resolution, storage_options: As for `Dataset`.
        dropout: The probability that a sample's text is replaced by the set's null.
        tail: "short" or "drop", as in `bucket_batch`. By default it is "short" if that needs no padding,
            which NeMo's loss would count.
        ignore_masks: Train on a set that has loss masks, although NeMo's loss does not use them.
        options: Further keywords for the `Loader`, such as `cache_dir`.
    """

    url: str
    split: str = "train"
    where: str | None = None
    version: int | None = None
    resolution: int | None = None
    storage_options: dict[str, Any] | None = None
    seed: int = 0
    dropout: float = 0.0
    tail: str | None = None
    ignore_masks: bool = False
    options: dict[str, Any] = field(default_factory=dict)

    def build(self, *, dp_rank: int, dp_world_size: int, batch_size: int) -> _Built:
        """This rank's dataloader, and the sampler on which NeMo sets the epoch."""
        dataset = Dataset(
            self.url,
            self.split,
            where=self.where,
            version=self.version,
            resolution=self.resolution,
            storage_options=self.storage_options,
        )
        self._check(dataset)
        options = dict(self.options)
        options.update(seed=self.seed, rank=dp_rank, world_size=dp_world_size)
        _, *stages = recipes.lora(dataset, batch_size, dropout=self.dropout, **options).pipeline

        def with_tail(tail: str) -> Loader:
            return Loader(dataset, bucket_batch(batch_size, tail=tail), *stages, **options)

        loader = with_tail(check_choice("tail", self.tail or "short", ["short", "drop"]))
        if self.tail is None and any(bucket.padded for bucket in loader.summary().buckets):
            smallest = min(bucket.samples for bucket in loader.summary().buckets)
            if smallest < batch_size * dp_world_size:
                raise WdsgenError(
                    f"{dataset!r} cannot fill every step of {dp_world_size} ranks, and NeMo's loss would "
                    f"count padding. Dropping short steps would lose a whole bucket of {smallest} samples. "
                    "Encode fewer buckets, or set `tail: short` to let an empty rank repeat a sample."
                )
            loader = with_tail("drop")
        dataloader = _DataLoader(loader)
        return _Built(dataloader, dataloader)

    def _check(self, dataset: Dataset) -> None:
        if not {"latents", "text"} <= set(dataset.fields):
            raise WdsgenError(f"{dataset!r} needs latents and text. Make them with `wdsgen encode --model`.")
        for about in table_of(dataset).manifest.models.values():
            if about.get("family", _FAMILIES[0]) not in _FAMILIES:
                raise WdsgenError(
                    f"{dataset!r} was encoded for {about['family']}. For NeMo, encode it for one of: "
                    f"{', '.join(_FAMILIES)}."
                )
        if "loss_mask" in dataset.fields and not self.ignore_masks:
            raise WdsgenError(
                f"{dataset!r} has loss masks, which NeMo's loss does not use. Set `ignore_masks: true` to "
                "train on the whole pictures."
            )
        if self.options.get("on_error") == "skip":
            raise WdsgenError("on_error: skip gives padding, which NeMo's loss would count. Leave it out.")


class _DataLoader(StatefulDataLoader):
    """NeMo's checkpoints save only a dataloader of this base class. The Loader does all its work."""

    def __init__(self, loader: Loader) -> None:
        super().__init__(loader, batch_size=None)
        self._is_restored = self._is_epoch_over = False

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._is_epoch_over:
            yield from map(_renamed, self.dataset)

    def set_epoch(self, epoch: int) -> None:
        # After a checkpoint at an epoch's last step, NeMo enters that epoch again, and expects no batch.
        self._is_epoch_over = self._is_restored and epoch < self.dataset.epoch
        if not self._is_epoch_over:
            self._is_restored = False
            self.dataset.set_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.dataset.state_dict())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.dataset.load_state_dict(state_dict)
        self._is_restored = True


def _renamed(batch: dict[str, Any]) -> dict[str, Any]:
    kind = "video" if batch["latents"].ndim == 5 else "image"
    names = {"latents": f"{kind}_latents", "text": "text_embeddings", "pooled": "pooled_prompt_embeds"}
    return {names.get(key, key): value for key, value in batch.items()} | {"data_type": kind}
