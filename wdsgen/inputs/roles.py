"""What each file in a source is, told from the names alone. The same for a folder, a zip and a tar."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from enum import Enum
from functools import lru_cache

from wdsgen.inputs import vocabulary as names
from wdsgen.inputs.media import is_typescript, media_word
from wdsgen.storage.location import Entry


class Role(Enum):
    """Each value is what a message calls such files."""

    IMAGE = "images"
    CAPTION = "caption files"
    MASK = "masks"
    CONTROL = "control images"
    ANNOTATION = "files that are named after a sample"
    TABLE = "tables"
    TENSORS = "tensor files"
    CACHE = "cache files"
    CONFIG = "trainers' settings"
    ARCHIVE = "archives"
    VIDEO = "videos"
    UNREADABLE_IMAGE = "images in formats that cannot be read"
    OTHER = "other files"

    def called(self, file_names: Iterable[str]) -> str:
        """What a message calls these files, which have this role."""
        if self is Role.CONTROL:
            return f"control {media_word(file_names)}s"
        return self.value


_BY_SUFFIX = {
    suffix: role
    for role, suffixes in {
        Role.IMAGE: names.IMAGE_SUFFIXES,
        Role.CAPTION: names.CAPTION_SUFFIXES,
        Role.TABLE: (*names.JSON_SUFFIXES, *names.CSV_SUFFIXES, *names.PARQUET_SUFFIXES, ".xlsx", ".arrow"),
        Role.TENSORS: (*names.TENSOR_SUFFIXES, ".npy", ".npz", ".ckpt", ".h5", ".hdf5"),
        Role.ARCHIVE: (".tar", ".tgz", ".gz", ".xz", ".bz2", ".zst", ".zip", ".7z", ".rar"),
        Role.CONFIG: (".toml",),
        Role.VIDEO: names.VIDEO_SUFFIXES,
        Role.UNREADABLE_IMAGE: names.UNREADABLE_IMAGE_SUFFIXES,
    }.items()
    for suffix in suffixes
}
_DOCUMENT = re.compile(r"(readme|licen[sc]e|notice|requirements|citation)\b[^/]*$", re.IGNORECASE)
_CACHE_FOLDER = re.compile(r"(^|[/_ -])cached?s?($|[/_ -])", re.IGNORECASE)
_TRAINERS_SIDE_IMAGE = re.compile(r"-(masklabel|condlabel)\.\w+$|(^|/)_(controls|\w+_cache)/", re.IGNORECASE)
"""What OneTrainer and ai-toolkit write. Nobody names a picture so."""
_SIDE_WORDS = names.MASK_WORDS | names.CONTROL_WORDS
_LAST_WORD = re.compile(r"(.*[^/])[._ -]([a-z]+|\d+)")
_MOST_PARALLEL_FOLDERS = 16


def role_by_name(name: str) -> Role:
    """A file's role, going by its name alone."""
    role = _BY_SUFFIX.get(name[name.rfind(".") :].lower(), Role.OTHER)
    if role is Role.IMAGE and (match := _TRAINERS_SIDE_IMAGE.search(name)):
        word = (match[1] or match[3]).lower()
        return Role.MASK if word == "masklabel" else Role.CACHE if word.endswith("cache") else Role.CONTROL
    return role


def _role_of(file: Entry) -> Role:
    role = role_by_name(file.name)
    return Role.OTHER if role is Role.VIDEO and is_typescript(file) else role


class Roles:
    """Sorts files by role, and pairs each image or video with its caption file and its mask.

    Args:
        image_suffixes: Further suffixes that make a file an image.
        side_images: If false, masks and control images are images like any other.
        videos: If false, no file belongs to a video.

    Attributes:
        captions: By the image's name: its caption files, the preferred first.
        masks: By the image's name.
        guessed: The masks and control images that might be samples instead, such as face_mask.jpg.
    """

    def __init__(
        self,
        files: Iterable[Entry],
        image_suffixes: tuple[str, ...] = (),
        side_images: bool = True,
        videos: bool = True,
    ) -> None:
        usual = set(names.IMAGE_SUFFIXES)
        as_images = tuple(set(image_suffixes) - usual if side_images else set(image_suffixes) | usual)
        as_images = tuple(set(as_images).difference(names.VIDEO_SUFFIXES))
        self._roles = {
            file: Role.IMAGE if file.name.lower().endswith(as_images) else _role_of(file) for file in files
        }
        self.captions: dict[str, list[Entry]] = {}
        self.masks: dict[str, Entry] = {}
        self.guessed: list[Entry] = []
        media = (Role.IMAGE, Role.VIDEO) if videos else (Role.IMAGE,)
        self._by_stem: dict[str, list[Entry]] = defaultdict(list)
        for image in self.having(*media):
            self._by_stem[_stem(image.name)].append(image)
        self._subfolders: dict[str, set[str]] = defaultdict(set)
        for folder in {stem.rpartition("/")[0] for stem in self._by_stem}:
            while folder:
                folder, name = posixpath.split(folder.lstrip("/"))
                self._subfolders[folder].add(name)
        if self._by_stem:
            self._pair_captions()
            if side_images:
                self._pair_side_images(media)
            self._find_companions()

    def __getitem__(self, file: Entry) -> Role:
        return self._roles.get(file) or _role_of(file)

    def having(self, *roles: Role) -> list[Entry]:
        return [file for file, role in self._roles.items() if role in roles]

    def _named(self, stem: str) -> list[Entry]:
        """The images with this stem, or else with this whole name, in any letter case."""
        found = self._by_stem.get(stem, [])
        if not found and stem.endswith(names.MEDIA_SUFFIXES):
            found = [one for one in self._by_stem.get(_stem(stem), []) if _loose(one.name) == stem]
        return [image for image in found if self._roles[image] in (Role.IMAGE, Role.VIDEO)]

    def _pair_captions(self) -> None:
        """Find each image's caption files. The order of preference is a.jpg.txt, a.txt, captions/a.txt."""
        ranked = defaultdict(list)
        for text in self.having(Role.CAPTION):
            stem = _stem(text.name)
            images, is_elsewhere = self._named(stem), False
            if not images:
                images, is_elsewhere = self._in_parallel_folder(stem, names.CAPTION_FOLDERS), True
            if not images and _DOCUMENT.match(posixpath.basename(text.name)):
                self._roles[text] = Role.OTHER
            spelling = _spelling(text.name)
            exact = [image for image in images if spelling in (_spelling(image.name), image.name)]
            # Where letter case alone tells two images apart, a text in a third spelling belongs to neither.
            if not exact and len({_spelling(image.name) for image in images}) > 1:
                continue
            for image in exact or images:
                is_by_stem, is_txt = _stem(image.name) == stem, text.name.lower().endswith(".txt")
                ranked[image.name].append((is_elsewhere, is_by_stem, not exact, not is_txt, text))
        self.captions = {name: [item[-1] for item in sorted(found)] for name, found in ranked.items()}

    def _pair_side_images(self, media: tuple[Role, ...]) -> None:
        """An uncaptioned image or video is a mask or a control if its path says so and it has a partner."""
        by_folder = defaultdict(list)
        for image in self.having(Role.MASK, *media):
            if image.name in self.captions:
                continue
            stem = _stem(image.name)
            word, partners = self._partners_by_name(stem)
            if not partners:
                word, partners = self._partners_by_folder(stem)
                by_folder[stem.rpartition("/")[0]].append(image)
            if partners:
                self._make_side_image(image, word, partners)
        # A mask whose picture was deleted is still a mask.
        for folder, images in by_folder.items():
            unpaired = [image for image in images if self._roles[image] in (Role.IMAGE, Role.VIDEO)]
            if (found := _telling_part(folder, _SIDE_WORDS)) and 2 * len(unpaired) <= len(images):
                for image in unpaired:
                    self._make_side_image(image, found[1], [])

    def _make_side_image(self, image: Entry, word: str, partners: list[Entry]) -> None:
        is_certain = self._roles[image] is Role.MASK
        # A loss mask is a picture, so a video of masks is a control.
        is_mask = word in names.MASK_WORDS and self._roles[image] is not Role.VIDEO
        self._roles[image] = Role.MASK if is_mask else Role.CONTROL
        if not is_certain:
            self.guessed.append(image)
        if not is_mask:
            return
        for partner in partners:
            if is_certain or partner.name not in self.masks:
                self.masks[partner.name] = image

    def _partners_by_name(self, stem: str) -> tuple[str, list[Entry]]:
        """For a_mask or a.depth: the telling word, and the images that the file belongs to."""
        match = _LAST_WORD.fullmatch(stem)
        if not match or match[2] not in _SIDE_WORDS:
            return "", []
        return match[2], self._named(match[1]) or self._named(f"{match[1]}.src")  # 0.src.jpg and 0.mask.jpg

    def _partners_by_folder(self, stem: str) -> tuple[str, list[Entry]]:
        """For masks/a or masks/a_mask: the telling word, and the images that the file belongs to."""
        if not (found := _telling_part(stem.rpartition("/")[0], _SIDE_WORDS)):
            return "", []
        match = _LAST_WORD.fullmatch(stem)
        base, word = (match[1], match[2]) if match and match[2] in _SIDE_WORDS else (stem, "")
        partners = self._in_parallel_folder(base, _SIDE_WORDS)
        if not partners and match and found[1] not in names.MASK_WORDS:  # control/a_0 and control/a_1
            partners = self._in_parallel_folder(match[1], _SIDE_WORDS)
        return word or found[1], partners

    def _in_parallel_folder(self, stem: str, words: frozenset[str]) -> list[Entry]:
        """For masks/val/a: val/a or images/val/a. Under any other name, only a captioned image counts.

        Otherwise the classes mask/ and no_mask/, which both have a 1.jpg, would be taken for pairs.
        """
        if not (found := _telling_part(stem.rpartition("/")[0], words)):
            return []
        parts, depth = stem.split("/"), found[0]
        parent = "/".join(parts[:depth])
        others = self._subfolders.get(parent, set())
        others = others if len(others) <= _MOST_PARALLEL_FOLDERS else others & names.IMAGE_FOLDERS
        for other in ["", *sorted(others - {parts[depth]})]:
            is_plain = not other or other in names.IMAGE_FOLDERS
            images = self._named(posixpath.join(parent, other, *parts[depth + 1 :]))
            if images := [image for image in images if is_plain or image.name in self.captions]:
                return images
        return []

    def _find_companions(self) -> None:
        """Caches, and other files that are named after an image. They never decide the layout."""
        stems = {posixpath.basename(stem) for stem in self._by_stem}
        for file in self.having(Role.TENSORS, Role.TABLE, Role.OTHER):
            stem = _stem(file.name)
            if self._roles[file] is not Role.TABLE and _CACHE_FOLDER.search(posixpath.dirname(stem)):
                self._roles[file] = Role.CACHE
            elif self._roles[file] is Role.TENSORS:
                # Trainers add the size and the model to the image's name: a_1024x0768_sdxl.npz
                name = posixpath.basename(stem)
                starts = [name[: match.start()] for match in re.finditer(r"[._]", name)]
                if self._named(stem) or not stems.isdisjoint(starts):
                    self._roles[file] = Role.CACHE
            elif self._named(stem) and not file.name.lower().endswith(names.PARQUET_SUFFIXES):
                self._roles[file] = Role.ANNOTATION


@lru_cache(1024)
def _telling_part(folder: str, words: frozenset[str]) -> tuple[int, str] | None:
    """The last part of a folder's path that is one of these words, as control_2 is, and its depth."""
    parts = [part.strip("_0123456789") for part in folder.split("/")]
    return next(((depth, part) for depth, part in reversed(list(enumerate(parts))) if part in words), None)


def _loose(name: str) -> str:
    # macOS stores é as e and a combining mark.
    return (name if name.isascii() else unicodedata.normalize("NFC", name)).replace("\\", "/").lower()


def _stem(name: str) -> str:
    """A path in lower case, without its suffix and any spaces before the suffix."""
    return _loose(name).rpartition(".")[0].rstrip() if "." in name else _loose(name)


def _spelling(name: str) -> str:
    """A path without its suffix, in its original letter case."""
    return unicodedata.normalize("NFC", name).rpartition(".")[0]
