"""A ready `Loader` for each kind of trainer. Each uses only public names, so it can be copied and changed.

These arguments mean the same in every recipe that takes them.

Args:
    data: A set's folder or URL, a `Dataset` or a `Mixture`.
    batch_size: Samples for each rank, as in `bucket_batch`.
    size: Pictures are cropped to this side, or to (width, height).
    aspect: The aspect buckets for pictures; by default, `aspect_buckets()`. Latents keep their stored sizes.
    dropout: The probability for `cfg_dropout`. With 0, the set needs no null.
    null: A null to use in place of the set's null.
    model: Embeds the captions during training, as in `encode_text`, unless this model's text is cached. It
        replaces another model's text. To give it options, pass an `encode_text` stage, which always runs.
    spatial: As in `decode`: for fields of your own, whether each lies over the picture.
    options: Keywords for the `Loader`: `seed`, `device`, `storage_options` and so on.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

from wdsgen import (
    Dataset,
    Loader,
    Mixture,
    WdsgenError,
    aspect_buckets,
    bucket_batch,
    cfg_dropout,
    decode,
    encode_text,
    group_by_prompt,
    k_repeat,
    map_batch,
    normalize_scores,
    pack_batch,
    pick_caption,
    rewrite_captions,
    sample_latents,
    tokenize,
)

__all__ = [
    "captioned_images",
    "edit_pairs",
    "images_with_latents",
    "labelled_images",
    "latent_text_to_image",
    "lora",
    "noise_scores",
    "packed_latents",
    "preference_pairs",
    "rl_prompts",
    "video_clips",
]

_Url = str | os.PathLike[str]
_Data = _Url | Dataset | Mixture
_Size = int | tuple[int, int]
_BatchSize = int | Mapping[Any, int] | Callable[[tuple[int, int]], int]
_Spatial = Mapping[str, bool] | Iterable[str] | None
_SIZE_KEYS = ("original_size", "crop_top_left", "target_size")
_NO_PAIRS = (
    "are not all in groups of two. A `where` must keep both samples of a pair, or neither, "
    "and both need the same repeats."
)


class ScoreLoaders(NamedTuple):
    train: Loader
    val: Loader | None
    test: Loader | None
    stats: dict[str, float]


class PromptLoaders(NamedTuple):
    train: Loader | None
    eval: Loader | None


def latent_text_to_image(
    data: _Data,
    batch_size: _BatchSize,
    *,
    dropout: float = 0.1,
    null: Any = None,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of `latents`, sampled and scaled, with `text`, `mask`, and any `pooled` or `teacher`."""
    datasets = _opened(data, options)
    fields = _cached_keys(datasets) if _classes_differ(datasets) else None
    stages = [decode(fields=fields, spatial=spatial), _sampling(datasets), *_dropout(dropout, null)]
    return Loader(data, bucket_batch(batch_size), *stages, *_live_text(model, datasets, options), **options)


def noise_scores(
    url: _Url,
    target: str,
    *,
    prompts_per_batch: int = 12,
    batch_size: int | None = None,
    where: Callable[[Any], Any] | None = None,
    **options: Any,
) -> ScoreLoaders:
    """For a score predictor: batches of `latents` (the noise), `text`, `mask`, `group`, `y` and `raw_y`.

    Args:
        target: The score to predict.
        prompts_per_batch: A batch holds this many whole prompt groups.
        batch_size: If given, a batch holds this many shuffled samples instead.
        where: Selects samples in every split, as for `Dataset`.

    Returns:
        The Loaders `train`, `val` and `test`, and the `stats` for `denormalize`. `val` and `test` are read in
        order with a short last batch, and are None if the set lacks them.
    """

    def dataset(split: str) -> Dataset:
        return Dataset(url, split, where=where, storage_options=options.get("storage_options"))

    def loader(rows: Dataset, tail: str, **order: Any) -> Loader:
        grouped = group_by_prompt(prompts_per_batch, tail=tail)
        batching = grouped if batch_size is None else bucket_batch(batch_size, tail=tail)
        return Loader(rows, batching, decode(), normalize_scores(target), **options | order)

    train = dataset("train")
    val, test = (
        loader(dataset(split), "short", shuffle=False) if split in train.splits else None
        for split in ("val", "test")
    )
    return ScoreLoaders(loader(train, "pad"), val, test, train.stats[target])


def rl_prompts(
    url: _Url,
    batch_size: int,
    k: int,
    *,
    placement: str = "scatter",
    eval_batch_size: int | None = None,
    model: Any = None,
    **options: Any,
) -> PromptLoaders:
    """For group-relative reinforcement learning: batches of `caption`, `meta` and `group`.

    Args:
        k, placement: As in `k_repeat`.
        eval_batch_size: By default, `batch_size`.

    Returns:
        The Loaders `train`, with `k` copies of each prompt, and `eval`, which reads the test split in order,
        divided over the ranks. Either is None if the set lacks its split.
    """
    try:
        splits = Dataset(url, "train", storage_options=options.get("storage_options")).splits
    except WdsgenError:  # there may be no train split; any other fault is raised again here
        splits = Dataset(url, "test", storage_options=options.get("storage_options")).splits
    train = evaluation = None
    first = (
        _opened(url, options | {"split": "train" if "train" in splits else "test"})
        if model is not None
        else []
    )
    stages = [decode(), *_live_text(model, first, options)]
    if "train" in splits:
        train = Loader(url, k_repeat(batch_size, k, placement=placement), *stages, **options)
    if "test" in splits:
        batching = bucket_batch(eval_batch_size or batch_size, tail="short")
        options.update(split="test", shuffle=False)
        evaluation = Loader(url, batching, *stages, **options)
    return PromptLoaders(train, evaluation)


def captioned_images(
    data: _Data,
    batch_size: int,
    tokenizer: Any,
    *,
    size: _Size = 256,
    block_size: int = 16,
    max_tokens: int = 256,
    eos_id: int | None = None,
    any_caption: bool = False,
    dropout: float = 0.0,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of `image`, `caption`, `text_ids` and `text_valid`.

    Args:
        tokenizer, block_size, max_tokens, eos_id: As in `tokenize`.
        any_caption: Draw among an image's captions, where it has several.
    """
    tokens = tokenize(tokenizer, block_size=block_size, max_tokens=max_tokens, eos_id=eos_id)
    fields = _pixel_keys(_opened(data, options), False) if isinstance(data, Mixture) else None
    stages = [bucket_batch(batch_size), decode(size=size, fields=fields, spatial=spatial)]
    if any_caption:
        stages.append(pick_caption())
    return Loader(data, *stages, *_dropout(dropout), tokens, **options)


def labelled_images(
    data: _Data,
    batch_size: int,
    *,
    size: _Size = 256,
    crop: str = "center",
    flip: bool = False,
    dropout: float = 0.0,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of `image` and `cls`. A dropped sample's class is the number of classes.

    Args:
        crop, flip: As in `decode`.
    """
    stages = [
        bucket_batch(batch_size),
        decode(size=size, crop=crop, flip=flip, spatial=spatial),
        *_dropout(dropout),
    ]
    return Loader(data, *stages, **options)


def images_with_latents(
    data: _Data,
    batch_size: _BatchSize,
    *,
    size: _Size | None = None,
    scale: Any = None,
    shift: Any = None,
    dropout: float = 0.0,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of `image`, `cls`, and `latents` that are sampled anew from the cached mean and std.

    Args:
        scale, shift: As in `sample_latents`.
    """
    stages = [
        decode(size=size, spatial=spatial),
        _sampling(_opened(data, options), scale=scale, shift=shift),
        *_dropout(dropout),
    ]
    return Loader(data, bucket_batch(batch_size), *stages, **options)


def lora(
    data: _Data,
    batch_size: _BatchSize,
    *,
    replace: Mapping[str, str] | None = None,
    lower: bool = False,
    aspect: Iterable[Any] | None = None,
    dropout: float = 0.0,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """For fine-tuning: batches of `caption`, any `loss_mask`, and either `image` or `latents`.

    Images are cropped to aspect buckets. A set from `wdsgen encode` gives latents that are sampled anew, with
    any `text`, `mask` and `pooled`. Each epoch draws among its mirrored latents and embedded captions, if it
    has them. A `Mixture` is flipped only if all its sets can be.

    Args:
        replace, lower: As in `rewrite_captions`. For stored embeddings, give them to `encode` instead,
            or give `model` too.
    """
    datasets = _opened(data, options)
    live = _live_text(model, datasets, options, is_rewritten=bool(replace or lower))
    stages = _bucketed(datasets, batch_size, aspect, spatial, bool(live))
    captions = [rewrite_captions(lower=lower, replace=replace), *_dropout(dropout)]
    return Loader(data, *stages, *captions, *live, **options)


def edit_pairs(
    data: _Data,
    batch_size: _BatchSize,
    *,
    aspect: Iterable[Any] | None = None,
    dropout: float = 0.0,
    image_dropout: float = 0.0,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of a target and its further images: `image` and each `NAME`, or `latents` and `NAME_latents`.

    They are cropped or sampled as in `lora`.

    Args:
        dropout: The probability that the instruction is dropped.
        image_dropout: The probability that all further images are dropped, independently of the instruction.
    """
    datasets = _opened(data, options)
    fields = datasets[0].fields
    if "latents" in fields:
        further = [key for key in fields if key.endswith("_latents") and key != "audio_latents"]
    else:
        further = [key for key, field in fields.items() if field.kind in ("aligned", "reference")]
        if any("@" in key for key in further):
            raise WdsgenError(f"{datasets[0]!r} has control videos. Read it with recipes.video_clips.")
    if not further:
        raise WdsgenError(f"{datasets[0]!r} has no further images. Convert it with --images NAME=FOLDER.")
    live = _live_text(model, datasets, options)
    stages = [*_bucketed(datasets, batch_size, aspect, spatial, bool(live)), *_dropout(dropout)]
    if image_dropout:
        stages.append(cfg_dropout(image_dropout, keys=_first_references(further)))
    return Loader(data, *stages, *live, **options)


def preference_pairs(
    data: _Data,
    pairs_per_batch: int,
    *,
    size: _Size = 512,
    dropout: float = 0.0,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """For DPO. A batch has the winners of its pairs first, and then their losers in the same order.

    So `batch["image"].chunk(2)` gives the two halves. A pair shares its random crop, its flip and its
    dropout. A set from `wdsgen encode` gives `latents`.

    Args:
        pairs_per_batch: Pairs for each rank.
    """
    datasets = _opened(data, options)
    if "latents" in datasets[0].fields:
        stages = _cached(datasets, spatial, per="group")
    else:
        stages = [decode(size=size, crop="random", flip=True, spatial=spatial, per="group")]
    if dropout:
        stages.append(cfg_dropout(dropout, per="group"))
    stages += _live_text(model, datasets, options)
    loader = Loader(data, group_by_prompt(pairs_per_batch), *stages, map_batch(_winners_first), **options)
    # A `where` may have kept half of a pair. Refuse that now, and not in the middle of an epoch.
    if not isinstance(data, Mixture) and len(datasets[0]) < 2 * (groups := _items(loader)):
        singly = Loader(datasets[0], bucket_batch(1), decode(fields=[]), rank=0, world_size=1)
        if _items(singly) < 2 * groups:  # unlike the length, this counts repeats
            raise WdsgenError(f"The samples of {datasets[0]!r} {_NO_PAIRS}")
    return loader


def video_clips(
    data: _Data,
    batch_size: int | Mapping[Any, int] | Callable[..., int],
    *,
    frames: int | Iterable[int] | None = None,
    fps: float | None = None,
    audio: int | None = None,
    aspect: Iterable[Any] | None = None,
    dropout: float = 0.0,
    null: Any = None,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Batches of `caption`, and either `video` or, from a set that `wdsgen encode` made, `latents`.

    A clip starts at a random place in its video. A picture is a clip of one frame.

    Args:
        batch_size: Clips for each rank. It may map frames to a size, as in {1: 32, 17: 4}.
        frames, fps: As in `decode`, with 17 frames by default. Leave them out for latents.
        audio: As in `decode`: the sample rate at which batches get `audio` and `has_audio`. It needs `fps`.
    """
    datasets = _opened(data, options)
    clips: dict[str, Any] = {"frames": frames or 17, "fps": fps, "audio": audio, "clip": "random"}
    if "latents" in datasets[0].fields and (frames or fps):
        raise WdsgenError(f"{datasets[0]!r} has latents, whose clips are fixed. Leave out frames and fps.")
    if "latents" in datasets[0].fields and audio is not None:
        raise WdsgenError(
            f"{datasets[0]!r} has latents, whose sound is in audio_latents if their model makes any. "
            "Leave out audio."
        )
    live = _live_text(model, datasets, options)
    stages = _bucketed(datasets, batch_size, aspect, spatial, bool(live), **clips)
    return Loader(data, *stages, *_dropout(dropout, null), *live, **options)


def packed_latents(
    data: _Data,
    tokens: int,
    *,
    patch: int = 2,
    text: bool = False,
    dropout: float = 0.0,
    null: Any = None,
    model: Any = None,
    spatial: _Spatial = None,
    **options: Any,
) -> Loader:
    """Packs of `latents` with their `cu_seqlens`, `grids` and `positions`, and any `text` and `mask`.

    Args:
        tokens, patch, text: As in `pack_batch`.
    """
    datasets = _opened(data, options)
    if "latents" not in datasets[0].fields:
        raise WdsgenError(f"{datasets[0]!r} has no latents to pack. Make them with wdsgen encode.")
    live = _live_text(model, datasets, options)
    stages = [pack_batch(tokens, patch=patch, text=text), *_cached(datasets, spatial, is_live=bool(live))]
    return Loader(data, *stages, *_dropout(dropout, null), *live, **options)


def _opened(data: _Data, options: Mapping[str, Any]) -> list[Dataset]:
    split, storage_options = options.get("split", "train"), options.get("storage_options")
    return [
        one if isinstance(one, Dataset) else Dataset(one, split, storage_options=storage_options)
        for one in (data.datasets if isinstance(data, Mixture) else [data])
    ]


def _bucketed(
    datasets: list[Dataset],
    batch_size: Any,
    aspect: Iterable[Any] | None,
    spatial: _Spatial,
    is_live: bool,
    **clips: Any,
) -> list[Any]:
    """The stages that give latents if the sets have them, and otherwise pixels in aspect buckets."""
    if "latents" not in datasets[0].fields:
        batching = bucket_batch(batch_size, aspect=aspect_buckets() if aspect is None else aspect)
        return [
            batching,
            decode(fields=_pixel_keys(datasets, bool(clips)), spatial=spatial, **clips),
            *_any_caption(datasets, is_live),
        ]
    if aspect is not None:
        raise WdsgenError(
            f"{datasets[0]!r} has latents, whose sizes are fixed. Leave out aspect, or encode again."
        )
    return [bucket_batch(batch_size), *_cached(datasets, spatial, is_live=is_live)]


def _pixel_keys(datasets: list[Dataset], are_clips: bool) -> set[str] | None:
    """The batch keys to decode: None for all or, if the sets differ in `meta` or `cls`, the shared keys."""
    if len({"meta" in one.fields for one in datasets}) == 1 and not _classes_differ(datasets):
        return None
    fields = datasets[0].fields
    targets = {key for key, field in fields.items() if field.kind in ("image", "video")}
    pixels = {"video"} if are_clips else {"image", *_SIZE_KEYS}
    # The clips of control@aligned.mp4 have the batch key `control`.
    keys = [{key.partition("@")[0] if are_clips else key for key in one.fields} for one in datasets]
    shared = set.intersection(*keys)
    return (shared - targets - _unshared(datasets)) | pixels


def _cached(
    datasets: list[Dataset], spatial: _Spatial, per: str = "sample", is_live: bool = False
) -> list[Any]:
    """The stages that decode what `encode` stored, except the pictures, and draw among its variants."""
    flip = all(one.variants["flip"] for one in datasets)
    stages: list[Any] = [
        decode(fields=_cached_keys(datasets), flip=flip, spatial=spatial, per=per),
        _sampling(datasets),
    ]
    if per == "sample":  # the samples of a group must keep the same caption
        stages += _any_caption(datasets, is_live)
    return stages


def _cached_keys(datasets: list[Dataset]) -> set[str]:
    """The batch keys of what `encode` stored, except the pictures."""
    pictures = ("image", "video", "aligned", "reference")
    return {key for key, field in datasets[0].fields.items() if field.kind not in pictures} - _unshared(
        datasets
    )


def _unshared(datasets: list[Dataset]) -> set[str]:
    """The batch keys that no recipe for captions needs, and that the sets cannot share."""
    keys = {key for key in (*_SIZE_KEYS, "meta") if any(key not in one.fields for one in datasets)}
    return keys | {"cls"} if _classes_differ(datasets) else keys


def _classes_differ(datasets: list[Dataset]) -> bool:
    """Whether the sets have captions, and give one class number different names, as their folders may."""
    by_number = zip_longest(*(one.classes or () for one in datasets))
    return "caption" in datasets[0].fields and any(len(set(names) - {None}) > 1 for names in by_number)


def _sampling(datasets: list[Dataset], **scaling: Any) -> sample_latents:
    """Each `NAME_latents` with the channels of `latents` is taken for a further image's."""
    shapes = {key: field.shape or () for key, field in datasets[0].fields.items()}
    target = shapes.get("latents", ())
    alike = [key for key, shape in shapes.items() if len(shape) > 2 and shape[:1] == target[:1]]
    names = [key.removesuffix("_latents") for key in _first_references(alike) if key.endswith("_latents")]
    return sample_latents(images=names, **scaling)


def _any_caption(datasets: list[Dataset], is_live: bool) -> list[pick_caption]:
    """`encode` embeds every caption that a sample's metadata lists, so live text draws among them too."""
    may_list = is_live and all("meta" in one.fields for one in datasets)
    return [pick_caption()] if may_list or any(one.variants["captions"] > 1 for one in datasets) else []


def _live_text(
    model: Any, datasets: list[Dataset], options: Mapping[str, Any], is_rewritten: bool = False
) -> list[encode_text]:
    """An `encode_text` stage, or none if there is no model or the sets' cached text will do."""
    if model is None:
        return []
    if isinstance(model, encode_text):
        return [model]
    stage = encode_text(model, device=options.get("device"))
    return [] if not is_rewritten and all(map(stage.is_cached_in, datasets)) else [stage]


def _first_references(keys: list[str]) -> list[str]:
    """`keys` without a second or later reference, such as style_2, which is dropped with the first."""
    firsts = []
    for key in keys:
        unnumbered = re.sub(r"_\d+(?=_latents$|$)", "", key)
        if unnumbered == key or unnumbered not in keys:
            firsts.append(key)
    return firsts


def _items(loader: Loader) -> int:
    """How many samples or groups an epoch has."""
    return sum(bucket.samples for bucket in loader.summary().buckets)


def _winners_first(batch: dict[str, Any], rng: Any) -> dict[str, Any]:
    """Reorder a batch of adjacent pairs, so that the first sample of each pair is in its first half."""
    groups = batch["group"].tolist()
    members = set(zip(groups, batch["__key__"], strict=True))  # a pair with repeats may come twice
    if groups[::2] != groups[1::2] or 2 * len(set(groups)) != len(members):
        raise WdsgenError(f"The samples {', '.join(batch['__key__'])} {_NO_PAIRS}")
    order = [*range(0, len(groups), 2), *range(1, len(groups), 2)]
    for key, value in batch.items():
        if isinstance(value, list):
            batch[key] = [value[i] for i in order]
        elif not isinstance(value, int):  # __epoch__ and __step__ belong to the whole batch
            batch[key] = value[order]
    return batch


def _dropout(p: float, null: Any = None) -> list[cfg_dropout]:
    """A `cfg_dropout` stage, or none if `p` is 0, so that the set then needs no null."""
    return [cfg_dropout(p, null=null)] if p else []
