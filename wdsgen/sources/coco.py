"""COCO's caption annotations, with the folders of images beside them."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from wdsgen.codecs.fields import CAPTION
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.media import is_video_name
from wdsgen.inputs.paths import Finder, OutsideSource, plain_path
from wdsgen.inputs.roles import Role
from wdsgen.inputs.splits import split_in
from wdsgen.inputs.text import read_document
from wdsgen.runtime.arguments import counted
from wdsgen.runtime.errors import WdsgenError, cause_of
from wdsgen.sources.pictures.base import Picture, PictureChunk, Pictures, files_used_by, pictures_in
from wdsgen.sources.summary import examples, note_archive, note_outside, note_splits, note_unread
from wdsgen.storage.location import Entry, Location

_MOST_TRIED = 64
_PEEKED_BYTES = 1 << 17
_SIGNS = [
    re.compile(sign) for sign in (rb'"image_id"\s*:', rb'"caption"\s*:', rb'"(images|annotations)"\s*:\s*\[')
]
_SIGNS_BY_NAME = re.compile(rb'"(info|licenses|images|annotations)"\s*:\s*[\[{]')
_OFFICIAL_NAME = re.compile(r"captions_[a-z]+\d{4}\.json")


class Coco(Pictures):
    kind = "coco"
    looks_for = "COCO's caption annotations, such as annotations/captions_train2017.json, and their images"
    optional = (CAPTION,)

    @classmethod
    def recognises(cls, listing: Listing) -> bool:
        is_described = listing.roles.captions or listing.ending("metadata.jsonl", "metadata.csv")
        return not is_described and bool(_annotation_files(listing))

    def chunks(self, listing: Listing, chunk_size: int) -> Iterator[PictureChunk]:
        note_archive(self)
        files = _annotation_files(listing) or ([] if listing.is_folder else listing.ending(".json"))
        has_images = bool(listing.roles.having(Role.IMAGE))
        is_named = not listing.is_folder
        if files and not has_images:
            listing, files = self._around(listing.root, files)
        finder = Finder(listing, is_trusted=is_named)
        chunks, splits = [], {}
        for file in files:
            found, leads_outside = self._from_file(file, finder)
            if pictures_in(found) or leads_outside:
                chunks += found
                splits[file.name] = _split_of(file.name)
            else:
                self.note(
                    f"{file.name} is left out, as none of its images is in {self.root}.", is_warning=True
                )
        if files and not chunks:
            raise WdsgenError(
                f"None of the images that {files[0].name} lists is in {self.root}. "
                "Unpack them there, in a folder such as train2017."
            )
        self.note(f"The samples are the images in {examples(splits)}, each with all its captions.")
        note_splits(self, splits)
        note_outside(self, finder)
        self._warn_if_uncaptioned(pictures_in(chunks), "Give COCO's captions file, not its instances file.")
        if has_images:
            note_unread(
                self,
                listing,
                files_used_by(chunks) | {file.name for file in files},
                suspect=[Role.IMAGE],
                cures={Role.IMAGE: "No captions file lists them; --from folder takes all, without captions."},
                counted_as={Role.IMAGE: "unlisted images ignored"},
            )
        return self._with_unique_names(chunks)

    def _around(self, folder: Location, files: list[Entry]) -> tuple[Listing, list[Entry]]:
        """Where SRC is only the annotations, the images lie beside them or beside their folder."""
        prefix = ""
        if folder.name.lower().startswith("annotation"):
            prefix, self.root = f"{folder.name}/", folder.parent
        renamed = [file._replace(name=prefix + file.name) for file in files]
        return Listing(self.root), renamed

    def _from_file(self, file: Entry, finder: Finder) -> tuple[list[PictureChunk], bool]:
        """The chunks of one annotation file, and whether a path in it was refused for leaving the folder."""
        images, annotations = self._lists(file)
        captions = self._captions_by_id(annotations)
        split, chunks = _split_of(file.name), []
        paths = [
            plain_path(path.strip()) if isinstance(path := one.get("file_name"), str) else ""
            for one in images
        ]
        candidates = _candidates(file.name, paths, finder)
        ids, leads_outside = set(), False
        for number, (image, path, fitting) in enumerate(zip(images, paths, candidates, strict=True), 1):
            origin, image_id = f"{file.name}, image {number}", _id(image.get("id"))
            if image_id in ids and image_id is not None:
                raise WdsgenError(
                    f"{self.root / file.name}: two images have the id {image_id}. Fix the file."
                )
            ids.add(image_id)
            texts = captions.get(image_id, [])
            try:
                # A path that leads out of the listed folder ends like no listed file.
                if path and not finder.ending_like(path):
                    found = finder.file(path, posixpath.dirname(file.name), also_from_root=True)
                    fitting = [found] if found and not is_video_name(found.name) else []
            except OutsideSource as error:
                chunks.append(self._unusable(origin, str(error), split))
                leads_outside = True
                continue
            if fault := _fault(image_id, path, fitting, texts):
                chunks.append(self._unusable(origin, fault, split))
                continue
            texts = [text.strip() for text in texts if text and text.strip()]
            meta = {key: value for key, value in image.items() if key != "file_name"} | {"captions": texts}
            chunks.append(self._chunk(Picture(fitting[0], caption=next(iter(texts), None), meta=meta), split))
        if orphans := sum(len(texts) for image_id, texts in captions.items() if image_id not in ids):
            self.counts["captions of unlisted images ignored"] += orphans
            self.note(
                f"{file.name} has {counted(orphans, 'caption')} of images that it lacks.", is_warning=True
            )
        return chunks, leads_outside

    def _lists(self, file: Entry) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
        """The file's images and its annotations."""
        location = self.root / file.name
        try:
            content = json.loads(read_document(location, file.size, self.reading), strict=False)
        except (ValueError, RecursionError) as error:
            raise WdsgenError(f"{location} is not valid JSON ({cause_of(error)}). Fix the file.") from None
        for key in ("images", "annotations"):
            items = content.get(key) if isinstance(content, dict) else None
            if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
                raise WdsgenError(
                    f"{location} has no list of objects under {key!r}, as COCO's files do. "
                    "Fix it, or name another layout with --from."
                )
        return content["images"], content["annotations"]

    def _captions_by_id(self, annotations: list[dict[str, Any]]) -> dict[str | None, list[Any]]:
        captions = defaultdict(list)
        for annotation in annotations:
            if "caption" in annotation:
                captions[_id(annotation.get("image_id"))].append(annotation["caption"])
        self.counts["annotations without a caption ignored"] += len(annotations) - sum(
            map(len, captions.values())
        )
        return captions


def _annotation_files(listing: Listing) -> list[Entry]:
    """The JSON files that hold captions in COCO's form, told from their two ends: they can be gigabytes."""
    files = [entry for entry in listing.ending(".json") if listing.roles[entry] is Role.TABLE]
    files.sort(key=lambda entry: "caption" not in entry.name.lower())
    found = []
    for entry in files[:_MOST_TRIED]:
        location = listing.root / entry.name
        ends = location.read(0, _PEEKED_BYTES) + location.read(max(entry.size - _PEEKED_BYTES, _PEEKED_BYTES))
        ends = ends.replace(b"\0", b"")  # of UTF-16
        is_official = _OFFICIAL_NAME.fullmatch(location.name) and _SIGNS_BY_NAME.search(ends)
        if is_official or all(sign.search(ends) for sign in _SIGNS):
            found.append(entry)
    return sorted(found)


def _split_of(name: str) -> str | None:
    """The split that the last telling part of a path names."""
    return next(filter(None, map(split_in, reversed(name.split("/")))), None)


def _id(value: Any) -> str | None:
    """Tools write the same id as 7, 7.0 and "7"."""
    if value is None:
        return None
    return str(int(value) if isinstance(value, float) and value.is_integer() else value).strip()


def _candidates(file: str, paths: list[str], finder: Finder) -> list[list[Entry]]:
    """For each listed path, the image files that it may mean.

    A bare name can be in several folders. A folder that names another split than the file's does not count,
    so a missing val/1.jpg is never replaced by train/1.jpg. Of the rest, the nearest to the file count.
    """
    found = [[one for one in finder.ending_like(path) if not is_video_name(one.name)] for path in paths]
    split = _split_of(file)
    folders = {posixpath.dirname(one.name) for fitting in found for one in fitting}
    folders = {folder for folder in folders if not split or _split_of(folder) in (split, None)}
    own, tag = posixpath.dirname(file), posixpath.splitext(posixpath.basename(file))[0].rpartition("_")[2]
    for nearest in (
        {folder for folder in folders if own and f"{folder}/".startswith(f"{own}/")},
        {folder for folder in folders if tag in folder.split("/")},
        {folder for folder in folders if _split_of(folder) == split},
    ):
        folders = folders & nearest or folders
    return [_narrowed(path, fitting, folders) for path, fitting in zip(paths, found, strict=True)]


def _narrowed(path: str, fitting: list[Entry], folders: set[str]) -> list[Entry]:
    """The fitting files in `folders`, unless the path names its folder, as val2014/1.jpg does."""
    if len(fitting) == 1:
        folder = posixpath.basename(posixpath.dirname(fitting[0].name))
        if f"/{folder}/" in f"/{path}" or f"_{folder}_" in path:
            return fitting
    return [one for one in fitting if posixpath.dirname(one.name) in folders]


def _fault(image_id: str | None, path: str, fitting: list[Entry], texts: list[Any]) -> str | None:
    if image_id is None or path in ("", "."):
        return f"it has no {'id' if image_id is None else 'file_name'}"
    if len(fitting) != 1:
        return (
            f"{path!r} could be {examples(one.name for one in fitting)}"
            if fitting
            else f"there is no image {path!r}"
        )
    odd = [text for text in texts if not isinstance(text, str | None)]
    return f"its caption must be text, not {repr(odd[0])[:80]}" if odd else None
