"""Which of a user's own fields `decode` moves with the picture, and which it refuses until it is told."""

import json
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from wdsgen.codecs.fields import TENSOR, decode_value, parse_field_name
from wdsgen.codecs.spatial.column import Overlay
from wdsgen.codecs.spatial.moving import require_sides
from wdsgen.codecs.spatial.telling import Measured, Spatial, by_frame_fault, by_key, is_cut, is_own
from wdsgen.codecs.variants import FLIP
from wdsgen.codecs.video.codec import VIDEO_KEYS
from wdsgen.read.collate import DecodeOptions
from wdsgen.read.table import Table
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.stages.batching.aspect_buckets import aspect_buckets
from wdsgen.stages.samples import RawSample, member_names, sample_error, sample_facts
from wdsgen.stages.stream.measure import image_size, video_facts

_MEASURED = 1 << 16
"""Of a larger set, this many evenly spread samples tell what a field is."""
_READ = 4
"""How many samples are read to measure videos that the index does not describe."""
_CROP_KEYS = ("original_size", "target_size")


class Survey(NamedTuple):
    """What a set's index, or a batch of raw samples, tells about the user's own decoded fields."""

    fields: list[Measured]
    spatial: Spatial
    """By batch key, what the user has said, to `decode` or earlier to `encode`."""
    mirrored: Collection[str]
    is_cut: bool
    follows_latents: bool


def with_overlays(options: DecodeOptions, surveys: Sequence[Survey], flips: bool) -> DecodeOptions:
    """The options that move each spatial field. One that only looks spatial must not be left behind."""
    overlays: dict[str, Overlay] = {}
    for survey in surveys:
        for field in survey.fields:
            if overlay := _overlay(field, survey, options, flips):
                earlier = overlays.setdefault(field.key, overlay)
                if earlier._replace(stride=overlay.stride) != overlay:
                    raise WdsgenError(
                        f"The sets of the mixture store {field.key} differently, so it cannot be moved in "
                        "one way. Encode them alike, or leave it out of decode's fields."
                    )
                if earlier.stride != overlay.stride:
                    overlays[field.key] = overlay._replace(stride=1)
    if options.keys is not None and any(one.follows_latents for one in overlays.values()):
        options = replace(options, keys=options.keys.union(_CROP_KEYS))
    return replace(options, overlays=tuple(overlays.items()))


def _overlay(field: Measured, survey: Survey, options: DecodeOptions, flips: bool) -> Overlay | None:
    key, is_spatial = field.key, survey.spatial.get(field.key)
    if is_spatial is False or (is_spatial is None and not field.looks_spatial):
        return None
    if is_spatial and field.shapes is not None:
        with errors_about("spatial"):
            require_sides(key, field.shapes.shape[1])
    if (options.frames or survey.follows_latents) and field.misses_frames(options.frames, options.fps):
        raise WdsgenError(f"{by_frame_fault(key)}, or leave it out of decode's fields.")
    if is_spatial:
        is_file, is_mirrored = field.shapes is None, key in survey.mirrored
        return Overlay(field.axes, field.stride, is_file, is_mirrored, survey.follows_latents)
    if survey.is_cut or (flips and key not in survey.mirrored):
        raise WdsgenError(
            f"{key} looks as if it lies over the picture, and would not follow its "
            f"{'crop' if survey.is_cut else 'flip'}. Pass spatial={{{key!r}: True}} to move it with the "
            f"picture, or spatial={{{key!r}: False}} to leave it as it is stored."
        )
    return None


def survey_set(
    table: Table,
    keys: Collection[str],
    spatial: Spatial,
    options: DecodeOptions,
    aspect: aspect_buckets | None,
) -> Survey:
    """`keys` are decoded. The index is read only if one of them could be spatial and may have to move."""
    schema = table.schema
    with errors_about(table):
        said = by_key({**schema.spatial, **spatial}, schema.member_names)
    mirrored = [key for key in schema.fields if key + FLIP in schema.member_names]
    has_pictures = "image" in keys or "video" in keys
    follows_latents = bool(schema.uncropped) and "latents" in keys and not has_pictures
    wanted = [key for key in _own_keys(table) if key in keys and said.get(key) is not False]
    wanted += [key for key in keys if said.get(key) and key not in wanted]
    if not (wanted and len(table)):
        return Survey([], said, mirrored, False, follows_latents)
    if not (has_pictures or "latents" in keys) and (options.size or aspect) and any(map(said.get, wanted)):
        raise _no_picture(next(filter(said.get, wanted)))
    pictures, fields = _measure_set(table, wanted)
    sizes, crops = pictures[:, :2], None
    if follows_latents:
        crops = _latent_grids(table)
    elif has_pictures and aspect:
        crops = np.array(list(aspect))[aspect.assign(*np.maximum(sizes, 1).T)[0]]
    elif has_pictures and options.size:
        crops = np.array([options.size])
    cuts = crops is not None and (len(table) > len(sizes) or is_cut(sizes, crops))
    return Survey(fields, said, mirrored, cuts, follows_latents)


def undeclared(table: Table) -> set[str]:
    """The batch keys that look spatial, and of which the set does not record whether they are."""
    said = by_key(table.schema.spatial, table.schema.member_names)
    keys = [key for key in _own_keys(table) if key not in said]
    return (
        {one.key for one in _measure_set(table, keys)[1] if one.looks_spatial}
        if keys and len(table)
        else set()
    )


def survey_samples(samples: Sequence[RawSample], spatial: Spatial, options: DecodeOptions) -> Survey:
    """For one batch of a plain pipeline."""
    names = {key: name for sample in samples for key, name in member_names(sample).items()}
    texts = {sample_facts(sample).spatial for sample in samples} - {""}
    recorded = {key: answer for text in sorted(texts) for key, answer in json.loads(text).items()}
    with errors_about("decode"):
        said = by_key({**recorded, **spatial}, names)
    keys = {options.batch_key(key) for key, name in names.items() if options.wants_field(name)}
    wanted = [key for key in names if key in keys and is_own(names[key]) and said.get(key) is not False]
    shapes = {key: _shapes(samples, key, names[key]) for key in wanted}
    wanted = [key for key in wanted if key in said or _may_be_a_map(shapes[key])]
    if not wanted:
        return Survey([], said, (), False, False)
    has_pictures, pictures = "image" in keys or "video" in keys, np.array(list(map(_picture, samples)))
    if not (has_pictures or "latents" in keys) and options.size and any(map(said.get, wanted)):
        raise _no_picture(next(filter(said.get, wanted)))
    crops = np.array([options.size]) if has_pictures and options.size else None
    follows_latents = False
    if "latents" in keys and not has_pictures:
        grids = _shapes(samples, "latents", names["latents"])
        grids = np.zeros((len(samples), 2), int) if grids is None or grids.shape[1] < 2 else grids[:, :-3:-1]
        follows_latents = any(sample_facts(sample).is_uncropped for sample in samples)
        if follows_latents:
            crops = grids
            # A model's further outputs have the latents' crop already.
            wanted = [key for key in wanted if key in said or not _has_sides(shapes[key], grids)]
        elif not pictures.any():
            pictures[:, :2] = grids
    fields = [Measured(key, shapes[key], pictures) for key in wanted]
    mirrored = [key for key in wanted if key + FLIP in names]
    return Survey(
        fields, said, mirrored, crops is not None and is_cut(pictures[:, :2], crops), follows_latents
    )


def _no_picture(key: str) -> WdsgenError:
    return WdsgenError(f"{key} follows the crop of its picture, so add image or video to decode's fields.")


def _own_keys(table: Table) -> Iterator[str]:
    """The user's own fields that are files, or tensors with at least two axes."""
    made = {key for about in table.manifest.models.values() for key in about.get("fields", ())}
    for key, field in table.schema.fields.items():
        if is_own(field.name) and key not in made and (field.shape is None or len(field.shape) > 1):
            yield key


def _thinned(table: Table, column: np.ndarray) -> np.ndarray:
    return np.nan_to_num(column[:: -(-len(table) // _MEASURED) or 1]).astype(np.int64)


def _latent_grids(table: Table) -> np.ndarray:
    return np.column_stack([_thinned(table, table.index.dimension("latents", axis)) for axis in (-1, -2)])


def _measure_set(table: Table, keys: Sequence[str]) -> tuple[np.ndarray, list[Measured]]:
    """The pictures' sizes and frames, and these fields. Latents stand in for pictures that were not kept."""
    index, fields = table.index, []
    if VIDEO_KEYS.intersection(table.schema.fields) and index.column("frames") is None:
        samples = table.reader.read_raw(table.rows_of(np.arange(min(len(table), _READ))))
        pictures, names = np.array(list(map(_picture, samples))).reshape(-1, 3), table.schema.member_names
        return pictures, [Measured(key, _shapes(samples, key, names[key]), pictures) for key in keys]
    pictures = np.zeros((len(_thinned(table, np.broadcast_to(0, len(table)))), 3), np.int64)
    if sizes := index.image_sizes():
        pictures[:, :2] = np.column_stack([_thinned(table, side) for side in sizes])
        if (frames := index.column("frames")) is not None:
            pictures[:, 2] = _thinned(table, frames)
    elif "latents" in table.schema.fields:
        pictures[:, :2] = _latent_grids(table)
    for key in keys:
        shape = table.schema.fields[key].shape
        if shape is None:
            fields.append(Measured(key, None, pictures))
            continue
        shapes = np.empty((len(pictures), len(shape)), np.int64)
        for axis, size in enumerate(shape):
            shapes[:, axis] = _thinned(table, index.dimension(key, axis)) if size is None else size
        has_it = shapes.all(axis=1)
        fields.append(Measured(key, shapes[has_it], pictures[has_it]))
    return pictures, fields


def _shapes(samples: Sequence[RawSample], key: str, name: str) -> np.ndarray | None:
    """int [N, rank], or None for a file. Samples that differ in rank give rank 0, and fail when collated."""
    if parse_field_name(name)[1] is not TENSOR:
        return None
    shapes = []
    for sample in samples:
        own = member_names(sample).get(key)
        try:
            shapes.append(decode_value(own, sample[own]).shape if own else ())
        except WdsgenError as error:
            raise sample_error(sample, error) from None
    return np.array(shapes if len(set(map(len, shapes))) == 1 else [()] * len(samples), np.int64)


def _may_be_a_map(shapes: np.ndarray | None) -> bool:
    return shapes is None or shapes.shape[1] > 1


def _has_sides(shapes: np.ndarray | None, sides: np.ndarray) -> bool:
    return shapes is not None and np.array_equal(shapes[:, :-3:-1], sides)


def _picture(sample: RawSample) -> tuple[int, int, int]:
    """The width, height and frames, or zeros. A damaged picture fails when it is decoded."""
    with suppress(WdsgenError):
        video = video_facts(sample)
        return (*video.size, video.frames) if video else (*image_size(sample), 0)
    return 0, 0, 0
