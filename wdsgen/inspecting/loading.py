"""Choosing stages that suit a set's fields, for `inspect` and `preview`, and printing them as Python."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

import wdsgen
from wdsgen.codecs.optional import may_be_absent
from wdsgen.codecs.variants import FLIP
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.codecs.video.controls import clip_key, is_control
from wdsgen.codecs.video.facts import clip_lengths
from wdsgen.editing.pairs import has_pairs
from wdsgen.encoding.options import parse_buckets
from wdsgen.format import format_1
from wdsgen.format.manifest import Manifest
from wdsgen.format.versions import read_manifest
from wdsgen.read.dataset import Dataset, table_of
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError
from wdsgen.stages.decode.spatial import undeclared
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url
from wdsgen.storage.urls import redact

SIZE = 256
"""The side of the crop, where images need a size and the user gives none."""

_FOLLOW_THE_GRID = ("latents", "latents_std", "teacher")
"""Tensors whose shapes follow the latent grid, and so are equal within a bucket."""
_MAKE_BUCKETS = ("_latents", "_latents_std", "_latent", "null_text", "null_mask")
"""Tensors with these endings are needed for training, so they are loaded even if their shapes vary."""
_USUAL_CLIPS = (17, 9, 5, 4, 3, 2)


class Call(NamedTuple):
    """A stage that can be both built and printed."""

    name: str
    arguments: tuple[Any, ...] = ()
    keywords: tuple[tuple[str, Any], ...] = ()

    def __str__(self) -> str:
        texts = [
            *map(_literal, self.arguments),
            *(f"{key}={_literal(value)}" for key, value in self.keywords),
        ]
        return f"{self.name}({', '.join(texts)})"

    def build(self) -> Any:
        return getattr(wdsgen, self.name)(*self.arguments, **dict(self.keywords))


def call(name: str, *arguments: Any, **keywords: Any) -> Call:
    """A call of the stage `name`. Keywords whose value is None are left out."""
    return Call(name, arguments, tuple((key, value) for key, value in keywords.items() if value is not None))


def usual_split(manifest: Manifest) -> str:
    """Train or, in a set without that, the first split."""
    return "train" if "train" in manifest.splits else next(iter(manifest.splits))


def open_split(
    url: Url,
    split: str | None,
    options: Options,
    version: int | None = None,
    where: Any = None,
    resolution: int | None = None,
) -> Dataset:
    """Open `split`, or by default the usual split."""
    if split is None:
        split = usual_split(read_manifest(Confined(url, options), version))
    return Dataset(url, split, version=version, where=where, resolution=resolution, storage_options=options)


def batching(dataset: Dataset, batch_size: int, aspect_buckets: Any, tail: str | None) -> Call:
    """The batching stage. Without aspect buckets, pairs stay whole and `batch_size` counts pairs."""
    if has_pairs(table_of(dataset)) and not aspect_buckets:
        return call("group_by_prompt", batch_size, tail=tail)
    return call("bucket_batch", batch_size, aspect=parse_buckets(aspect_buckets), tail=tail)


def decoding(
    dataset: Dataset,
    *,
    size: Any = None,
    is_cropped: bool = False,
    frames: Sequence[int] | None = None,
    fps: float | None = None,
) -> list[Call]:
    """`decode` for the fields that can share a batch, and the stages that sample latents and captions."""
    fields = dataset.fields
    table = table_of(dataset)
    # Other tensors of varying shape would split the buckets further, which a set of format 1 cannot do.
    left_out = {key for key, field in fields.items() if None in (field.shape or ())} - {"text", "mask"}
    if "latents" in fields:
        left_out -= set(_FOLLOW_THE_GRID)
    if not format_1.buckets_by_grid_alone(table.manifest.format_version):
        left_out = {key for key in left_out if not key.endswith(_MAKE_BUCKETS)}
    left_out |= {
        key for key in table.split.partial_keys & table.split.added.keys() if table.index.count_missing(key)
    }
    videos = VIDEO_KEYS.intersection(fields)
    if (frames or fps) and not videos:
        raise WdsgenError(f"{table.root} has no video files. Leave out --frames and --fps.")
    if videos and not frames and ("latents" not in fields or fps):
        frames = _usual_clip(table, fps)
    if size is None and not is_cropped and (frames or _needs_a_size(dataset)):
        size = SIZE
    if size or is_cropped or frames or table.schema.uncropped or dataset.variants["flip"]:
        left_out |= undeclared(table)  # only the user knows if these should follow a crop or a flip
    kept = (clip_key(key) if frames else key for key in fields if key not in left_out)
    keys = list(dict.fromkeys(kept)) if left_out else None
    can_flip = "latents" in fields and all(
        key + FLIP in table.schema.member_names for key in _FOLLOW_THE_GRID if key in (keys or fields)
    )
    lengths: int | list[int] | None = None
    if frames:
        lengths = frames[0] if len(frames) == 1 else list(frames)
    per = "group" if can_flip and has_pairs(table) else None
    calls = [call("decode", size=size, fields=keys, frames=lengths, fps=fps, flip=can_flip or None, per=per)]
    is_scaled = dataset.latent_scale is not None or dataset.latent_shift is not None
    if "latents" in fields and ("latents_std" in fields or is_scaled):
        calls.append(call("sample_latents"))
    if dataset.variants["captions"] > 1:
        calls.append(call("pick_caption"))
    return calls


def _usual_clip(table: Table, fps: float | None) -> list[int] | None:
    """A clip length that every video can fill. None if the videos were stored as unchecked bytes."""
    frames, durations = table.index.column("frames"), table.index.column("duration")
    if frames is None or durations is None:
        return None
    is_video = ~np.isnan(frames) & (frames > 1)
    lengths = clip_lengths(frames[is_video], durations[is_video], _USUAL_CLIPS, fps)
    return [max(int(lengths.min(initial=_USUAL_CLIPS[0])), 1)]


def can_drop(dataset: Dataset) -> bool:
    """Whether the set has conditioning, and a null for all of it."""
    try:
        wdsgen.cfg_dropout(0.1).bound([table_of(dataset)], dataset.fields)
    except WdsgenError:
        return False
    return True


def usual_stages(dataset: Dataset) -> list[Call]:
    """The stages that such a set is usually trained with: prompts, prompt groups or single samples."""
    groups = table_of(dataset).index.column("group")
    prompts = len(dataset) if groups is None else len(np.unique(groups))
    complete = [
        name for name, stats in table_of(dataset).index.stats.items() if stats["count"] == len(dataset)
    ]
    scoring = [call("normalize_scores", name) for name in complete[:1]]
    if dataset.fields.keys() <= {"caption", "meta"} and prompts > 1:
        return [call("k_repeat", 8, k=4), call("decode")]
    if prompts < len(dataset):
        return [call("group_by_prompt", min(prompts, 12)), *decoding(dataset), *scoring]
    dropout = [call("cfg_dropout", 0.1)] if can_drop(dataset) and not scoring else []
    return [call("bucket_batch", min(len(dataset), 32)), *decoding(dataset), *dropout, *scoring]


def python_lines(dataset: Dataset, stages: Sequence[Call]) -> str:
    """A short program that loads the set with these stages, and names the keys of its batches."""
    table = table_of(dataset)
    source, keywords = _literal(str(table.root)), []
    if dataset.split != "train":
        keywords.append(f"split={_literal(dataset.split)}")
    if options := table.root.options:
        keywords.append(f"storage_options={redact(repr(options), options)}")
    if table.schema.resolution:
        opening = ", ".join([source, f"resolution={table.schema.resolution}", *keywords])
        source, keywords = f"wdsgen.Dataset({opening})", []
    arguments = [source, *(f"wdsgen.{stage}" for stage in stages), *keywords]
    decode = next(stage for stage in stages if stage.name == "decode")
    left_out = set() if {"size", "frames"} & dict(decode.keywords).keys() else table.schema.uncropped
    keys = [*dict(decode.keywords).get("fields", [key for key in dataset.fields if key not in left_out])]
    is_clips = "frames" in dict(decode.keywords)
    keys = list(dict.fromkeys(clip_key(key) if is_clips else key for key in keys))
    # sample_latents takes the std away, and a batch may have no second reference.
    keys = [key for key in keys if not (key.endswith("latents_std") and key.removesuffix("_std") in keys)]
    clips = {"video", *(clip_key(key) for key in dataset.fields if is_clips and is_control(key))}
    keys = [key for key in keys if key in clips or not may_be_absent(dataset.fields[key], dataset.fields)]
    if stages[-1].name == "normalize_scores":
        keys.append("y")
    used = ", ".join(f"batch[{_literal(key)}]" for key in keys)
    body = "".join(f"    {argument},\n" for argument in arguments)
    return f"import wdsgen\n\nloader = wdsgen.Loader(\n{body})\nfor batch in loader:\n    {used}"


def _needs_a_size(dataset: Dataset) -> bool:
    """Whether images need a crop to share a batch. Beside latents, only if a grid has several image sizes."""
    if table_of(dataset).schema.uncropped:
        return False
    if "latents" not in dataset.fields:
        return bool(dataset.fields.keys() & {"image", "loss_mask"})
    if "image" not in dataset.fields or table_of(dataset).index.latent_grids() is None:
        return False
    table = table_of(dataset)
    grids, sizes = _packed(table.index.latent_grids()), _packed(table.index.image_sizes())
    _, first, grid = np.unique(grids, return_index=True, return_inverse=True)
    return bool((sizes != sizes[first][grid]).any())


def commonest_sizes(table: Table, most: int = 100) -> list[dict[str, int]]:
    """The commonest latent grids or, without latents, image sizes."""
    sizes, counts = np.unique(
        _packed(table.index.latent_grids() or table.index.image_sizes()), return_counts=True
    )
    order = np.argsort(-counts, kind="stable")[:most]
    pairs = zip(sizes[order].tolist(), counts[order].tolist(), strict=True)
    return [{"width": size >> 32, "height": size & 0xFFFFFFFF, "samples": count} for size, count in pairs]


def _packed(sizes: tuple[np.ndarray, np.ndarray] | None) -> np.ndarray:
    """Each sample's width and height, in the high and low 32 bits of a number. An unchecked video has 0."""
    if sizes is None:
        return np.zeros(0, np.int64)
    widths, heights = (np.nan_to_num(side).astype(np.int64) for side in sizes)
    return widths << 32 | heights


def _literal(value: Any) -> str:
    """The value as Python source, with strings in double quotes where possible."""
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    text = repr(value)
    if isinstance(value, wdsgen.aspect_buckets):
        return f"wdsgen.{value.as_call()}"
    return f'"{text[1:-1]}"' if isinstance(value, str) and '"' not in value else text
