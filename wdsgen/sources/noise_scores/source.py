"""Initial noises with the scores of their images: one stacked record for each prompt."""

import json
import math
import random
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import CAPTION, ROWS, scores_of
from wdsgen.codecs.tensor import npy
from wdsgen.format.stacked import stack_marker
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.tensors import load_tensors
from wdsgen.inputs.text import ReadOptions, TextFile
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.arguments import check_choice, check_int
from wdsgen.runtime.errors import MissingError, StorageError, WdsgenError
from wdsgen.runtime.options import option
from wdsgen.runtime.stable import stable_form
from wdsgen.runtime.threads import ordered_map
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, Source, Unusable
from wdsgen.sources.noise_scores.embeddings import MODELS, TextModel, finite_array, text_fields
from wdsgen.sources.noise_scores.metadata import merge_metadata, score_fault
from wdsgen.sources.summary import examples, note_unread
from wdsgen.storage.location import Entry
from wdsgen.write.sample import Sample

_METADATA = re.compile(r"metadata[^/]*\.jsonl", re.IGNORECASE)
_TENSORS = re.compile(r"embeds/p(\d+)\.pt|noise/p(\d+)_s(\d+)\.pt")
_REMOTE_THREADS = 16


@stable_form("Group", "id embedding rows")
class Group(NamedTuple):
    id: int
    embedding: Entry
    rows: list[tuple[Entry, str]]
    """Each noise's file, and its metadata as JSON, which takes a fraction of a dict's memory."""


class NoiseScores(Source[Group]):
    kind = "noise-scores"
    looks_for = "metadata*.jsonl beside embeds/p0000.pt and noise/p0000_s00.pt"
    optional = (CAPTION,)
    split_options = ("split_seed", "split_ratios")

    @dataclass(frozen=True)
    class Options:
        model_type: str | None = option(None, f"Sets the text's keys, length and width: {', '.join(MODELS)}.")
        embedding_key: str | None = option(None, "The key of the text embedding, for any other model.")
        mask_key: str | None = option(None, "The key of its attention mask.")
        text_length: int | None = option(None, "Pad or cut the text to this many tokens.")
        max_prompts: int | None = option(None, "Keep only this many prompts, those with the lowest ids.")
        split_seed: int = option(42, "For dealing the prompts to train, val and test.")
        split_ratios: str | Sequence[float] = option("0.8,0.1,0.1", "The shares of train, val and test.")

    def __init__(self, listing: Listing, options: Options, reading: ReadOptions) -> None:
        super().__init__(listing, options, reading)
        for name, least in (("text_length", 1), ("max_prompts", 1), ("split_seed", 0)):
            if getattr(options, name) is not None:
                check_int(name, getattr(options, name), least)
        self._ratios = _ratios(options.split_ratios)
        named = options.model_type
        model = TextModel() if named is None else MODELS[check_choice("model_type", named, MODELS)]
        self._model = model._replace(
            key=options.embedding_key or model.key,
            mask_key=options.mask_key or model.mask_key,
            length=options.text_length or model.length,
        )

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        return any(_TENSORS.fullmatch(entry.name) for entry in listing.files)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[Group] | InputChunk[Unusable]]:
        names = [entry.name for entry in listing.files if _METADATA.fullmatch(entry.name)]
        if not names:
            raise WdsgenError(f"{self.root} has no metadata*.jsonl, which holds the scores. Check the path.")
        files = [(name, TextFile(self.root / name, self.reading)) for name in names]
        metadata = merge_metadata(files, self.counts)
        tensors = {
            tuple(int(number) for number in match.groups() if number): entry
            for entry in listing.files
            if (match := _TENSORS.fullmatch(entry.name))
        }
        self.note(f"The samples are the rows of {examples(names)}, in splits that are dealt by prompt.")
        note_unread(self, listing, {*names, *(entry.name for entry in tensors.values())})
        self.counts["orphan files ignored"] += sum(
            key[0] not in metadata.rows or not metadata.rows[key[0]].keys() >= set(key[1:]) for key in tensors
        )
        ids = sorted(metadata.rows)[: self.options.max_prompts]
        self.counts["prompts past --max-prompts"] += len(metadata.rows) - len(ids)
        splits = self._splits(ids)

        for origin, cause in metadata.faults:
            yield InputChunk(origin, 0, data=Unusable(cause))
        sizes, scores = [], Counter[str]()
        for prompt_id in ids:
            split, embedding, rows = splits[prompt_id], tensors.get((prompt_id,)), []
            for index, (origin, values) in sorted(metadata.rows.pop(prompt_id).items()):
                noise = tensors.get((prompt_id, index))
                if not embedding or not noise:
                    name = f"noise/p{prompt_id:04d}_s{index:02d}" if embedding else f"embeds/p{prompt_id:04d}"
                    yield InputChunk(origin, 0, split=split, data=Unusable(f"there is no {name}.pt"))
                elif fault := score_fault(values):
                    yield InputChunk(origin, 0, split=split, data=Unusable(fault))
                else:
                    rows.append((noise, json.dumps(values)))
                    scores.update(scores_of(values).keys())
            if embedding and rows:
                sizes.append(len(rows))
                size = embedding.size + sum(noise.size for noise, _ in rows) + 7 * MEMBER_OVERHEAD
                group = Group(prompt_id, embedding, rows)
                yield InputChunk(embedding.name, size, len(rows), split=split, data=group)
        self.counts["short groups"] += len(sizes) - sizes.count(max(sizes, default=0))
        self.counts.update({f"rows without {name}": sum(sizes) - count for name, count in scores.items()})
        self.counts["rows without any score"] += 0 if scores else sum(sizes)

    def read(self, chunk: InputChunk[Group]) -> Iterator[LazySample]:
        """Loads at once, since a bad noise must be a sample of its own for the rest of its group to stay."""
        group = chunk.data
        entries = [group.embedding, *(entry for entry, _ in group.rows)]
        threads = 0 if self.root.is_local else _REMOTE_THREADS
        text, *noises = ordered_map(self._load, entries, threads=threads, ahead=_REMOTE_THREADS)
        forms = Counter(_form(noise) for noise in noises if not isinstance(noise, str))
        usual = max(forms, key=forms.__getitem__, default="")
        kept = []
        for (entry, values), noise in zip(group.rows, noises, strict=True):
            if isinstance(text, str):
                yield LazySample(entry.name, unusable(f"its prompt's {group.embedding.name}: {text}"))
            elif isinstance(noise, str):
                yield LazySample(entry.name, unusable(noise))
            elif _form(noise) != usual:
                yield LazySample(
                    entry.name, unusable(f"it is {_form(noise)}, and its prompt's others are {usual}")
                )
            else:
                kept.append((entry.name, noise, json.loads(values)))
        if kept:
            yield LazySample(group.embedding.name, lambda: _record(group.id, text, kept))

    def _splits(self, ids: Sequence[int]) -> dict[int, str]:
        """Published test sets were drawn just so."""
        order = list(ids)
        random.Random(self.options.split_seed).shuffle(order)
        train, val = (int(ratio * len(order)) for ratio in self._ratios[:2])
        rest = [name for name, ratio in zip(("train", "val", "test"), self._ratios, strict=True) if ratio][-1]
        names = ["train"] * train + ["val"] * val + [rest] * (len(order) - train - val)
        return dict(zip(order, names, strict=True))

    def _load(self, entry: Entry) -> Any:
        """An embedding file's fields, a noise, or the reason that the file is unusable."""
        try:
            value = load_tensors(self.root / entry.name, self.reading.limits)
            if entry.name.startswith("embeds/"):
                return text_fields(value, self._model, self.reading.limits)
            if isinstance(value, Mapping):
                raise WdsgenError(f"it holds a dict of {', '.join(map(str, value))}, not one tensor")
            return finite_array("latents", value, "CHW", self.reading.limits)
        except MissingError:
            return "it is gone, or is a link that leads nowhere"
        except StorageError:
            raise
        except WdsgenError as error:
            return str(error)


def _form(array: np.ndarray) -> str:
    return f"{npy.dtype_name(array.dtype)} {list(array.shape)}"


def _record(prompt_id: int, text: Sample, rows: list[tuple[str, np.ndarray, dict[str, Any]]]) -> Sample:
    origins, noises, metas = map(list, zip(*rows, strict=True))
    fields = text.fields | {
        ROWS: stack_marker(len(rows), "latents.npy"),
        "latents.npy": np.stack(noises),
        "json": metas,
        CAPTION: next((meta["prompt"] for meta in metas if meta.get("prompt") is not None), None),
    }
    return Sample(
        fields,
        name=f"p{prompt_id:04d}",
        group=prompt_id,
        row_origins=origins,
        notes=text.notes,
        hash_order="text.npy mask.npy __key__ __group__ *",
    )


def _ratios(given: Any) -> list[Fraction]:
    """Exact, since 0.7 × 90 is a little under 63 in floats."""
    try:
        ratios = [
            Fraction(str(part).strip()) for part in (given.split(",") if isinstance(given, str) else given)
        ]
        if len(ratios) == 2:
            ratios.append(1 - sum(ratios, Fraction()))
        if len(ratios) == 3 and min(ratios) >= 0 and math.isclose(sum(ratios), 1, abs_tol=1e-6):
            return ratios
    except (ValueError, TypeError, ZeroDivisionError):
        pass
    raise WdsgenError(
        f"split_ratios must be three shares that add up to 1, such as 0.8,0.1,0.1, not {given!r}."
    )
