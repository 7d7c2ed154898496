"""Lists of prompts, for reinforcement learning."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from wdsgen.codecs.fields import CAPTION
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, LazySample, Sample, Source
from wdsgen.sources.json_rows import json_rows, row_word
from wdsgen.sources.listing import Listing
from wdsgen.sources.paths import SPLITS
from wdsgen.sources.tables import find_column
from wdsgen.sources.text import Row, Span, TextFile
from wdsgen.storage.location import Entry

_JSON = (".json", ".jsonl", ".ndjson")
_SUFFIXES = (".txt", *_JSON)
_NAMED = re.compile(r"([a-z]+)(?:[_-](?:metadata|prompts))?\.(?:txt|jsonl?|ndjson)")


class Prompts(Source):
    kind = "prompts"
    looks_for = "a .txt, .json or .jsonl file of prompts, or a folder with train.txt, test.jsonl or the like"

    @dataclass(frozen=True)
    class Options:
        prompt_key: str = option("prompt", "The key of the prompt in each JSON row.")

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        if listing.is_folder:
            return any(_stem(entry) in (*SPLITS, "prompts") for entry in listing.files)
        return bool(listing.files) and len(listing.ending(*_SUFFIXES)) == len(listing.files)

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk]:
        chosen = self._choose(listing)
        self.counts["other files ignored"] += len(listing.files) - len(chosen)
        self._files = {entry.name: TextFile(self.root / entry.name, self.reading) for entry, _ in chosen}
        self._has_json = any(map(_is_json, self._files))
        is_empty = True
        for entry, split in chosen:
            for chunk in self._cut(entry, split, chunk_size):
                is_empty = False
                yield chunk
        if is_empty and chosen:
            raise WdsgenError(f"{self.root / chosen[0][0].name} has no prompts. Check the path.")

    def read(self, chunk: InputChunk) -> Iterator[LazySample]:
        place = f"{chunk.name}, {row_word(self._files[chunk.name]) if _is_json(chunk.name) else 'line'} "
        for row in self._rows(chunk.name, chunk.data):
            if row.fault or self._prompt(chunk.name, row) is not None:
                yield LazySample(f"{place}{row.number}", partial(self._sample, chunk.name, row))

    def _choose(self, listing: Listing) -> list[tuple[Entry, str | None]]:
        """The files and their splits. A file that is given alone is the train split, whatever its name."""
        if tables := [] if listing.is_folder else listing.ending(".csv", ".tsv", ".parquet", ".xlsx"):
            raise WdsgenError(
                f"{self.root / tables[0].name} is a table. Save its prompts one a line, or as JSON Lines."
            )
        if not listing.is_folder:
            is_alone = len(listing.files) == 1
            return [(entry, None if is_alone else SPLITS.get(_stem(entry))) for entry in listing.files]
        by_split: dict[str, Entry] = {}
        for entry in listing.files:
            split = SPLITS.get(_stem(entry))
            if split and by_split.setdefault(split, entry) != entry:
                raise WdsgenError(
                    f"{self.root} has both {by_split[split].name} and {entry.name} for the {split} split. "
                    "Name the files that you want, in place of the folder."
                )
        if by_split:
            return [(entry, split) for split, entry in by_split.items()]
        named = [entry for entry in listing.files if _stem(entry) == "prompts"]
        return [(entry, None) for entry in named or listing.ending(*_SUFFIXES)]

    def _cut(self, entry: Entry, split: str | None, chunk_size: int) -> Iterator[InputChunk]:
        """By the size of the text, not of its bytes, so that how a file was saved changes no shard."""
        name, stamp = entry.name, f"{entry.size} {entry.stamp}"
        overhead = MEMBER_OVERHEAD * (1 + self._has_json)
        span = Span(self._files[name].start, 0, 1)
        before = samples = size = 0
        lacking: Row | None = None
        for row in self._rows(name):
            if row.fault or self._prompt(name, row) is not None:
                samples += 1
                size += len(row.text.strip()) + overhead
                span = Span(span.start, row.stop, span.first)
            elif _is_json(name) and row.text.strip():
                self.counts["rows without a prompt skipped"] += 1
                lacking = lacking or row
            else:
                self.counts["blank lines skipped"] += 1
            if size >= chunk_size:
                yield InputChunk(name, size, samples, before, stamp, split, span)
                span, before, samples, size = Span(row.stop, 0, row.number + 1), before + samples, 0, 0
        if samples:
            yield InputChunk(name, size, samples, before, stamp, split, span)
        elif lacking and not before:
            keys = ", ".join(map(repr, lacking.value))[:300] if isinstance(lacking.value, dict) else ""
            raise WdsgenError(
                f"{self.root / name}: no row has a prompt under {self.options.prompt_key!r}; "
                f"the first has {keys or 'no keys'}. Name the key with --prompt-key."
            )

    def _rows(self, name: str, span: Span | None = None) -> Iterator[Row]:
        return json_rows(self._files[name], span) if _is_json(name) else self._files[name].lines(span)

    def _prompt(self, name: str, row: Row) -> Any:
        """None where the row has none."""
        prompt = row.value if _is_json(name) else row.text.strip()
        if isinstance(prompt, dict):
            prompt = prompt.get(find_column(prompt, self.options.prompt_key))
        return None if isinstance(prompt, str) and not prompt.strip() else prompt

    def _sample(self, name: str, row: Row) -> Sample:
        if row.fault:
            raise WdsgenError(row.fault)
        prompt = self._prompt(name, row)
        if not isinstance(prompt, str):
            raise WdsgenError(f"the prompt must be text, not {repr(prompt)[:80]}")
        if not self._has_json:
            return {CAPTION: prompt}
        meta = dict(row.value) if isinstance(row.value, dict) else {}
        meta.pop(find_column(meta, self.options.prompt_key), None)
        return {CAPTION: prompt, "json": meta}


def _is_json(name: str) -> bool:
    return name.lower().endswith(_JSON)


def _stem(entry: Entry) -> str:
    """`train` for train.txt and train_metadata.jsonl."""
    match = _NAMED.fullmatch(entry.name.lower())
    return match[1] if match else ""
