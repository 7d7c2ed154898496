"""Telling splits from the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from wdsgen.inputs.vocabulary import IMAGE_FOLDERS, SPLITS

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[^\W\d_]+")
_FILLERS = IMAGE_FOLDERS | {"set", "data", "dataset", "split", "files", "of", "part", "shard"}
_NOT_TELLING = _FILLERS | SPLITS.keys()
_CLASS_NAMES = ("valid", "dev", "eval", "evaluation")
"""Alone among other folders, these are more likely a class than a split. So is "train", the vehicle."""


class FolderSplit(NamedTuple):
    split: str
    depth: int
    """Which part of the folder's path names the split, from 0."""


def words_of(name: str) -> list[str]:
    """The lower-case words of a name, without its digits: ["seg", "train"] for SegTrain_2017."""
    return [word.lower() for word in _WORD.findall(name)]


def split_in(name: str) -> str | None:
    """The split that the words of this name stand for, if any."""
    return _split_among(words_of(name))


def _split_among(words: list[str]) -> str | None:
    found = {SPLITS[word] for word in words if word in SPLITS}
    if {"train", "test"} <= found:  # train_test_split
        return None
    return next((split for split in ("train", "test", "val") if split in found), None)  # train_val, test-dev


def _telling_words(names: Collection[str]) -> dict[str, list[str]]:
    """Each name's words, less a split's word that all share, as training-train-0 and training-val-0 do."""
    words = {name: words_of(name) for name in names}
    for shared in SPLITS if len(words) > 1 else ():
        if all(shared in own and sum(word in SPLITS for word in own) > 1 for own in words.values()):
            for own in words.values():
                own.remove(shared)
    return words


def sibling_splits(names: Collection[str]) -> dict[str, str]:
    """Which of the names in one folder stand for splits.

    A split's word counts alone or with fillers, as in train2017 and test_images. With other words it counts
    only if the names tell several splits apart: seg_train does beside seg_test, and test_tube does not
    among a thousand classes.
    """
    words = _telling_words(names)
    found = {name: split for name in names if (split := _split_among(words[name]))}
    if len(found) == len(names) and len(set(found.values())) > 1:
        return found
    rests = {name: tuple(word for word in words[name] if word not in _NOT_TELLING) for name in found}
    by_rest = defaultdict(set)
    for name, rest in rests.items():
        by_rest[rest].add(found[name])
    return {name: found[name] for name, rest in rests.items() if not rest or len(by_rest[rest]) > 1}


def folder_splits(folders: Iterable[str], *, may_be_classes: bool) -> dict[str, FolderSplit]:
    """The split of each folder that lies in one, at whatever depth: val/cat and cat/val both do."""
    return _splits_below([folder.split("/") for folder in set(folders) if folder], 0, may_be_classes)


def _splits_below(paths: list[list[str]], depth: int, may_be_classes: bool) -> dict[str, FolderSplit]:
    children = defaultdict(list)
    for path in paths:
        if len(path) > depth:
            children[path[depth]].append(path)
    named = sibling_splits(children)
    are_several = len(set(named.values())) > 1
    found: dict[str, FolderSplit] = {}
    for name, inside in children.items():
        split = named.get(name)
        deeper = {} if split and are_several else _splits_below(inside, depth + 1, may_be_classes)
        if split and not are_several:
            holds_files = any(len(path) == depth + 1 for path in inside)
            is_class = may_be_classes and holds_files and len(children) > len(named)
            wraps_splits = len({inner.split for inner in deeper.values()}) > 1  # training_data/val
            if wraps_splits or (is_class and (split == "train" or name.lower() in _CLASS_NAMES)):
                split = None
        found |= {"/".join(path): FolderSplit(split, depth) for path in inside} if split else deeper
    return found


def splits_of(names: Iterable[str]) -> dict[str, str | None]:
    """Each file's split: by a folder, as in val/0.tar, or else by its name, as in val-00000-of-00002.parquet.

    Files that all say the same are one set, and no split of it.
    """
    parts = {name: name.rpartition("/") for name in names}
    by_folder = folder_splits((folder for folder, _, _ in parts.values()), may_be_classes=False)
    splits = {
        name: by_folder[part[0]].split if part[0] in by_folder else None for name, part in parts.items()
    }
    folders_differ = len(set(splits.values())) > 1
    rest = [name for name in parts if not (folders_differ and splits[name])]
    stems = {name: re.sub(r"(\.[a-z]\w*)?\.\w+$", _unless_split, parts[name][2]) for name in rest}
    by_stem = sibling_splits(set(stems.values()))
    splits |= {name: by_stem.get(stem) for name, stem in stems.items()}
    return splits if len(set(splits.values())) > 1 else dict.fromkeys(parts)


def _unless_split(suffixes: re.Match[str]) -> str:
    """Drops .tar.gz, and keeps the .val of data.val.tar."""
    return suffixes[1] if suffixes[1] and split_in(suffixes[1]) else ""
