"""Which of a user's fields lie over the picture: as `spatial=` says, or else as far as it looks."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from wdsgen.codecs.fields import BYTES, TENSOR, parse_field_name
from wdsgen.codecs.image.size_keys import SIZE_KEYS
from wdsgen.codecs.tensor.codec import PADDED, embedding_keys
from wdsgen.codecs.variants import is_variant
from wdsgen.runtime.errors import WdsgenError

Spatial = Mapping[str, bool]
"""By a field's batch key, whether it lies over the picture."""

_PICTURES = (".jpg", ".jpeg", ".png", ".webp", ".tif", ".tiff", ".bmp")
_VIDEOS = (".mp4", ".webm", ".mov", ".mkv")
_ANSWERS = {"": True, "yes": True, "true": True, "no": False, "false": False}
_MAP_WORDS = re.compile(
    r"(depth|disparity|seg|segmentation|semantic|normal|flow|edge|canny|mask|matte|alpha|saliency|heat|)"
    r"(map)?s?"
)
_OTHER_WORDS = re.compile(
    r"(audio|sound|wave?|waveform|mel|mfcc|spec|spectrogram|b?boxe?|keypoint|landmark|camera|intrinsic|"
    r"extrinsic|matrix|attention)s?"
)
_VECTOR_WORDS = re.compile(r"(emb|embed|embedding|token|hidden|state|feat|feature|clip|t5)s?")
"""With two axes these name a list of vectors. With three they may name a map of features."""
_LARGEST_MATRIX = 4
_SMALLEST_MAP = 8
_SMALLEST_SQUARE = 32
"""Many models give a square map for a picture of any proportions."""


def parse_spatial(given: Any) -> dict[str, bool]:
    """From a mapping, or from names such as "depth" and "camera=no"."""
    if isinstance(given, Mapping):
        answers: list[tuple[Any, Any]] = list(given.items())
    elif isinstance(given, Collection | None):
        texts = [str(one).partition("=") for one in ([given] if isinstance(given, str) else given or ())]
        answers = [(name, _ANSWERS.get(answer.lower())) for name, _, answer in texts]
    else:
        answers = [(given, None)]
    if not all(name and isinstance(name, str) and isinstance(answer, bool) for name, answer in answers):
        raise WdsgenError(
            "spatial says of each field whether it lies over the picture, as in "
            f"{{'depth': True, 'pose': False}} or `--spatial depth --spatial pose=no`, and not {given!r}."
        )
    return dict(sorted((name.removesuffix(".npy"), answer) for name, answer in answers))


def by_key(spatial: Spatial, names: Mapping[str, str]) -> dict[str, bool]:
    """The answers for the fields of these member names. A picture file may be named without its suffix."""
    answers = {}
    for key, name in names.items():
        stem = key.rpartition(".")[0] if parse_field_name(name)[1] is BYTES else key
        if (answer := spatial.get(key, spatial.get(stem))) is None:
            continue
        if answer and not (is_own(name) and not key.endswith(_VIDEOS)):
            raise WdsgenError(
                f"spatial cannot move {key}. It moves your own tensors and picture files. "
                "Store a video as a control video, with `convert --images`"
            )
        answers[key] = answer
    return answers


def require_known(spatial: Spatial, keys: Collection[str]) -> None:
    known = {*keys, *(key.rpartition(".")[0] for key in keys)}
    if absent := [name for name, answer in spatial.items() if answer and name not in known]:
        raise WdsgenError(f"spatial names {absent[0]}, and the samples have only {', '.join(sorted(keys))}.")


def is_own(name: str) -> bool:
    """Whether a member is a tensor, picture or video that means nothing to wdsgen."""
    key, codec = parse_field_name(name)
    if codec is BYTES:
        return key.lower().endswith(_PICTURES + _VIDEOS)
    is_latents = key.removesuffix("_std").rpartition("_")[2] == "latents"
    is_ours = key in ("teacher", *SIZE_KEYS) or (key in PADDED and key != "mask") or embedding_keys([key])
    return codec is TENSOR and not (is_ours or is_latents or is_variant(key))


class Measured(NamedTuple):
    """One field in some samples, beside their pictures."""

    key: str
    shapes: np.ndarray | None
    """int [N, rank], or None for a file."""
    pictures: np.ndarray
    """int [N, 3]: each picture's width and height, and a video's frames. 0 where they are unknown."""

    @property
    def axes(self) -> tuple[int, int]:
        """The axes of the tensor's width and height: [..., H, W], unless only [..., H, W, C] makes sense."""
        if self.shapes is None or self.shapes.shape[1] < 3:
            return -1, -2
        has_few_last = self.shapes[:, -1].max() <= _LARGEST_MATRIX < self.shapes[:, -3].min()
        return (-2, -3) if has_few_last or (self._fits((-2, -3)) and not self._fits((-1, -2))) else (-1, -2)

    @property
    def looks_spatial(self) -> bool:
        if self.shapes is None:
            return not self.key.lower().endswith(_VIDEOS) or bool(_named_like_a_map(self.key, 3))
        if not len(self.shapes) or self.shapes.shape[1] < 2:
            return False
        by_name, sides = _named_like_a_map(self.key, self.shapes.shape[1]), self.shapes[:, self.axes]
        if by_name is not None:
            return by_name and _mostly(sides.min(axis=1) > _LARGEST_MATRIX)
        is_square = (sides[:, 0] == sides[:, 1]) & (sides[:, 0] >= _SMALLEST_SQUARE)
        return self._fits(self.axes) or _mostly(is_square)

    @property
    def stride(self) -> int:
        """n, if every tensor has 1/n of its picture's sides, rounded either way. Otherwise 1."""
        if self.shapes is None or not len(self.shapes) or not self.pictures[:, :2].all():
            return 1
        sides, pictures = self.shapes[:, self.axes], self.pictures[:, :2]
        usual = float(np.median(pictures / np.maximum(sides, 1)))
        nearest = sorted({max(int(usual), 1), int(usual) + 1}, key=lambda stride: abs(stride - usual))
        return next((stride for stride in nearest if (np.abs(pictures / stride - sides) < 1).all()), 1)

    def misses_frames(self, lengths: Collection[int], fps: float | None) -> bool:
        """Whether the tensor has a map for each frame of a video, and such clips leave some frames out."""
        if self.shapes is None:
            return False
        frames = self.pictures[:, 2]
        others = np.delete(self.shapes, self.axes, axis=1)
        has_as_many = (others == frames[:, None]).any(axis=1) & (frames > _LARGEST_MATRIX)
        is_by_frame = has_as_many | ((others > 1).sum(axis=1) > 1)
        is_whole = has_as_many & np.isin(frames, list(lengths)) & (not fps)
        return _mostly(is_by_frame & (frames > 1)) and not (is_whole | (frames <= 1)).all()

    def _fits(self, axes: tuple[int, int]) -> bool:
        """Whether these two sides mostly have the proportions of the picture, but for rounding."""
        assert self.shapes is not None
        sides, pictures = self.shapes[:, axes].astype(np.int64), self.pictures[:, :2].astype(np.int64)
        error = np.abs(sides[:, 0] * pictures[:, 1] - sides[:, 1] * pictures[:, 0])
        is_alike = (error < pictures.max(axis=1)) & (sides.min(axis=1) >= _SMALLEST_MAP)
        is_exact = (error == 0) & (sides.min(axis=1) > _LARGEST_MATRIX) & pictures.all(axis=1)
        return _mostly(is_alike | is_exact)


def is_cut(sizes: np.ndarray, crops: np.ndarray) -> bool:
    """Whether a picture loses a part to its crop's proportions. Both are [N, 2], as width and height."""
    kept = np.rint(sizes[:, ::-1] * (crops / np.maximum(crops[:, ::-1], 1)))
    return bool((kept < sizes).any() or not sizes.all())


def by_frame_fault(key: str) -> str:
    return (
        f"{key} has a map for each frame of its video, and cannot follow a clip of some of them. "
        "Store it as a control video, with `convert --images`"
    )


def _named_like_a_map(key: str, rank: int) -> bool | None:
    """What the last telling word of the name says, so that depth_embedding is no map. None if none tells."""
    for word in reversed(re.findall(r"t5|[a-z]+", key.lower())):
        if _OTHER_WORDS.fullmatch(word) or (rank == 2 and _VECTOR_WORDS.fullmatch(word)):
            return False
        if word != "s" and _MAP_WORDS.fullmatch(word):
            return True
    return None


def _mostly(flags: np.ndarray) -> bool:
    return 2 * int(flags.sum()) > len(flags)
