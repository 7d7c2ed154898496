"""A folder of further images, and which of them goes with which target: by stem and relative path."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import Finder, locate, plain_path
from wdsgen.inputs.roles import Role, role_by_name
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.further.fields import in_order
from wdsgen.storage import urls
from wdsgen.storage.location import Entry, Location

_NUMBERED = re.compile(r"(.+)_(\d{1,4})")
_TARGETS_TRIED = 500
_FOLDERS_TRIED = 16


class PartnerFolder:
    """A folder of further images. `paths` gives each picture the path that must match its target's.

    Attributes:
        shown: What messages call it.
        root: Where the pictures' names start, if that is not SRC.
        used: After `match`, the pictures that some target has.
    """

    def __init__(self, shown: str, paths: Mapping[Entry, str], root: Location | None = None) -> None:
        self.shown, self.root = shown, root
        self.stems = {file: _stem(path) for file, path in paths.items() if _is_picture(file.name)}
        self.used: set[Entry] = set()
        self._keys: dict[str, str] = {}
        self._targets: dict[str, list[str]] = defaultdict(list)
        self._files: dict[str, dict[int | None, list[Entry]]] = defaultdict(dict)
        self._first = 0

    def match(self, targets: Collection[str]) -> None:
        stems = {name: _stem(name) for name in targets}
        # Letter case counts only where it tells files apart.
        is_caseless = all(_has_no_case_twins(some.values()) for some in (stems, self.stems))
        fold = str.casefold if is_caseless else str
        own = {file: fold(stem) for file, stem in self.stems.items()}
        wanted = {*own.values(), *(match[1] for stem in own.values() if (match := _NUMBERED.fullmatch(stem)))}
        key_of = _best_rule(list(map(fold, stems.values())), wanted)
        for name, stem in stems.items():
            self._keys[name] = key_of(fold(stem))
            self._targets[self._keys[name]].append(name)

        numbers = set()
        for file, stem in own.items():
            match = _NUMBERED.fullmatch(stem)
            if stem in self._targets:
                self._files[stem].setdefault(None, []).append(file)
            elif match and match[1] in self._targets:
                self._files[match[1]].setdefault(int(match[2]), []).append(file)
                numbers.add(int(match[2]))
            else:
                continue
            self.used.add(file)
        # For the whole folder, so that a sample whose _0 is missing does not pass for one that counts from 1.
        self._first = 0 if 0 in numbers else 1

    def of(self, target: str) -> list[Entry]:
        """A target's pictures, in order. An ambiguous match is an error."""
        key = self._keys[target]
        found = self._files.get(key, {})
        if found and (others := [name for name in self._targets[key] if name != target]):
            raise WdsgenError(f"it and {others[0]} match the same picture in {self.shown}")
        for files in found.values():
            if len(files) > 1:
                raise WdsgenError(f"both {self.label(files[0])} and {self.label(files[1])} match it")
        numbers = [number for number in found if number is not None]
        if numbers and None in self._files.get(following := f"{key}_{max(numbers) + 1}", {}):
            file, rival = self._files[following][None][0], self._targets[following][0]
            raise WdsgenError(f"{self.label(file)} may be its next picture, or that of {rival}")
        labels = {number: self.label(files[0]) for number, files in found.items()}
        return in_order({number: files[0] for number, files in found.items()}, labels, self._first)

    def label(self, file: Entry) -> str:
        return posixpath.join(self.shown, file.name) if self.root else file.name


def find_folder(listing: Listing, place: str) -> PartnerFolder | None:
    """The folder that an option names.

    It is looked for in SRC, from the working directory or as a URL, by name anywhere in SRC, and beside SRC.
    """
    root, path = listing.root, plain_path(place)
    as_typed = Location(place, root.options)
    if place.startswith(("/", "~")) or "://" in place or "::" in place or path == ".":
        return folder_at(listing, as_typed)
    if found := folder_in(listing.files, path):
        return found
    near = Finder(listing, is_trusted=True).place(path)
    if near == path and (found := folder_at(listing, locate(root, path))):
        return found
    if found := folder_at(listing, as_typed) or folders_named(listing.files, path):
        return found
    return folder_at(listing, locate(root, near)) if near else None


def folder_at(listing: Listing, location: Location) -> PartnerFolder | None:
    if listing.is_folder and listing.root.name_within(location) is not None:
        raise WdsgenError(
            f"{location} holds the targets themselves. Name the folder that holds only the further images."
        )
    if (inner := location.name_within(listing.root)) and (found := folder_in(listing.files, inner)):
        return found
    if not location.children() and not (location.name.lower().endswith(".zip") and location.entry()):
        return None
    other = Listing(location)
    return PartnerFolder(urls.shown(location.url), {file: file.name for file in other.files}, other.root)


def folder_in(files: Iterable[Entry], path: str) -> PartnerFolder | None:
    """The folder at this path among the files of SRC."""
    start = f"{plain_path(path)}/"
    paths = {
        file: name.removeprefix(start) for file in files if (name := plain_path(file.name)).startswith(start)
    }
    return PartnerFolder(start, paths) if paths else None


def folders_named(files: Iterable[Entry], name: str) -> PartnerFolder | None:
    """All folders of this name as one, such as train/control and val/control."""
    parts = {file: f"/{plain_path(file.name)}".partition(f"/{name}/") for file in files}
    paths = {file: f"{above}/{below}"[1:] for file, (above, found, below) in parts.items() if found}
    return PartnerFolder(f"{name}/", paths) if paths else None


def _is_picture(name: str) -> bool:
    """Whether a file can be a further image or a control video."""
    return role_by_name(name) in (Role.IMAGE, Role.VIDEO, Role.CONTROL, Role.MASK)


def _stem(path: str) -> str:
    return posixpath.splitext(plain_path(path))[0]


def _has_no_case_twins(stems: Collection[str]) -> bool:
    return len(set(stems)) == len({stem.casefold() for stem in stems})


def _best_rule(stems: list[str], wanted: set[str]) -> Callable[[str], str]:
    """How a target's path becomes its partner's: as it is, or without the folders that hold the targets.

    One rule serves all, so that a target whose partner is missing cannot find another's.
    """
    tried = stems[:: len(stems) // _TARGETS_TRIED + 1]
    folders = list(dict.fromkeys(tuple(stem.split("/")[:-1]) for stem in tried))
    cuts = {
        (start, folder[start:stop])
        for folder in folders[:: len(folders) // _FOLDERS_TRIED + 1]
        for stop in range(len(folder) + 1)
        for start in range(stop)
    }
    rules: list[Callable[[str], str]] = [str]
    for start, parts in sorted(cuts, key=lambda cut: (len(cut[1]), cut)):
        rule = partial(_without, start, list(parts))
        if 2 * sum(rule(stem) != stem for stem in tried) > len(tried):  # or else it is one class of several
            rules.append(rule)
    if len(set(map(posixpath.basename, stems))) == len(set(stems)):
        rules.append(posixpath.basename)
    return max(rules, key=lambda rule: sum(rule(stem) in wanted for stem in tried))


def _without(start: int, cut: list[str], stem: str) -> str:
    *folders, name = stem.split("/")
    if folders[start : start + len(cut)] == cut:
        del folders[start : start + len(cut)]
    return "/".join([*folders, name])
