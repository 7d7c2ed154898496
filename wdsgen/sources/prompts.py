"""Lists of prompts, for reinforcement learning."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from typing import Any

from wdsgen.codecs.fields import CAPTION
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import media_word
from wdsgen.inputs.name_lists import are_file_names, path_on
from wdsgen.inputs.splits import splits_of
from wdsgen.inputs.tables.columns import find_column, usual_columns
from wdsgen.inputs.tables.json_rows import json_rows, row_word
from wdsgen.inputs.tables.table_file import names_a_file
from wdsgen.inputs.text import Row, Span, TextFile
from wdsgen.inputs.vocabulary import IMAGE_COLUMNS, JSON_SUFFIXES, SPLITS
from wdsgen.jobs.samples import LazySample
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import option
from wdsgen.sources.base import MEMBER_OVERHEAD, InputChunk, Source
from wdsgen.sources.summary import examples, note_splits, note_unread
from wdsgen.storage.location import Entry
from wdsgen.write.sample import Sample

_SUFFIXES = (".txt", *JSON_SUFFIXES)
_ROWS_LOOKED_AT = 100
_NAMED = re.compile(r"([a-z]+)(?:[_-](?:metadata|prompts))?\.(?:txt|jsonl?|ndjson)")


class Prompts(Source[Span]):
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

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[InputChunk[Span]]:
        chosen = self._choose(listing)
        self._files = {entry.name: TextFile(self.root / entry.name, self.reading) for entry, _ in chosen}
        name_lists = [name for name in self._files if self._has_file_names(name)]
        if name_lists and len(name_lists) == len(chosen):
            raise WdsgenError(
                f"{self.root / name_lists[0]} lists file names, and no prompts. To take those files, give as "
                "SRC their folder, or a .txt file with a path on each line, and leave out --from prompts."
            )
        for name in name_lists:
            del self._files[name]
            self.note(f"{name} lists file names, and is left unread.", is_warning=True)
        chosen = [(entry, split) for entry, split in chosen if entry.name in self._files]
        splits = {entry.name: split for entry, split in chosen}
        self.note(f"The samples are the prompts in {examples(splits)}.")
        note_splits(self, splits)
        note_unread(self, listing, splits.keys())
        self._has_json = any(map(_is_json, self._files))
        is_empty = True
        for entry, split in chosen:
            for chunk in self._cut(entry, split, chunk_size):
                is_empty = False
                yield chunk
        if is_empty and chosen:
            raise WdsgenError(f"{self.root / chosen[0][0].name} has no prompts. Check the path.")

    def read(self, chunk: InputChunk[Span]) -> Iterator[LazySample]:
        place = f"{chunk.name}, {row_word(self._files[chunk.name]) if _is_json(chunk.name) else 'line'} "
        for row in self._rows(chunk.name, chunk.data):
            if (prompt := self._prompt(chunk.name, row)) is not None or row.fault:
                yield LazySample(f"{place}{row.number}", partial(self._sample, row, prompt))

    def _choose(self, listing: Listing) -> list[tuple[Entry, str | None]]:
        """The files and their splits. A file that is given alone is the train split, whatever its name."""
        tables = listing.ending(".csv", ".tsv", ".parquet", ".xlsx")
        if tables and not listing.is_folder:
            raise WdsgenError(
                f"{self.root / tables[0].name} is a table. Save its prompts one a line, or as JSON Lines."
            )
        if not listing.is_folder:
            is_alone = len(listing.files) == 1
            splits = splits_of(listing.by_name)
            return [
                (entry, None if is_alone else SPLITS.get(_stem(entry)) or splits[entry.name])
                for entry in listing.files
            ]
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
        files = named or listing.ending(*_SUFFIXES)
        splits = splits_of(entry.name for entry in files)
        return [(entry, splits[entry.name]) for entry in files]

    def _cut(self, entry: Entry, split: str | None, chunk_size: int) -> Iterator[InputChunk[Span]]:
        """Cut a file into chunks. Sizes count characters, so that how it was saved changes no shard."""
        name, stamp = entry.name, f"{entry.size} {entry.stamp}"
        overhead = 2 * MEMBER_OVERHEAD if self._has_json else MEMBER_OVERHEAD
        span = Span(self._files[name].start, 0, 1)
        before = samples = size = 0
        lacking: Row | None = None
        for row in self._rows(name):
            if row.fault or self._prompt(name, row) is not None:
                if not before and not samples:
                    self._note_listed_images(name, row)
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

    def _has_file_names(self, name: str) -> bool:
        prompts = (self._prompt(name, row) for row in islice(self._rows(name), _ROWS_LOOKED_AT))
        return are_file_names(path_on(prompt) for prompt in prompts if isinstance(prompt, str))

    def _note_listed_images(self, name: str, first: Row) -> None:
        values = first.value if isinstance(first.value, dict) else {}
        paths = [values[key] for key in usual_columns(values, IMAGE_COLUMNS) if names_a_file(values[key])]
        if paths:
            what = media_word(paths)
            self.note(
                f"{name} lists {what}s, such as {paths[0]}, and only its prompts are taken. "
                f"For the {what}s too, put it beside them and pass --from folder.",
                is_warning=True,
            )

    def _rows(self, name: str, span: Span | None = None) -> Iterator[Row]:
        return json_rows(self._files[name], span) if _is_json(name) else self._files[name].lines(span)

    def _prompt(self, name: str, row: Row) -> Any:
        """The row's prompt, or None if it has none."""
        prompt = row.value if _is_json(name) else row.text.strip()
        if isinstance(prompt, dict):
            prompt = prompt.get(find_column(prompt, self.options.prompt_key))
        return None if isinstance(prompt, str) and not prompt.strip() else prompt

    def _sample(self, row: Row, prompt: Any) -> Sample:
        if row.fault:
            raise WdsgenError(row.fault)
        if not isinstance(prompt, str):
            raise WdsgenError(f"the prompt must be text, not {repr(prompt)[:80]}")
        if not self._has_json:
            return Sample({CAPTION: prompt})
        meta = dict(row.value) if isinstance(row.value, dict) else {}
        meta.pop(find_column(meta, self.options.prompt_key), None)
        return Sample({CAPTION: prompt, "json": meta})


@lru_cache(1024)
def _is_json(name: str) -> bool:
    return name.lower().endswith(JSON_SUFFIXES)


def _stem(entry: Entry) -> str:
    """`train` for train.txt and train_metadata.jsonl."""
    match = _NAMED.fullmatch(entry.name.lower())
    return match[1] if match else ""
