"""Finding the images and captions of one kohya subset."""

import posixpath
from collections import Counter, defaultdict
from collections.abc import Iterator

from wdsgen.inputs.listing import Listing, is_litter, require_regular
from wdsgen.inputs.paths import Finder, locate, plain_path
from wdsgen.inputs.roles import Role, Roles, role_by_name
from wdsgen.inputs.text import ReadOptions
from wdsgen.runtime.errors import WdsgenError, errors_about
from wdsgen.sources.kohya.config import Subset
from wdsgen.sources.pictures.base import Picture
from wdsgen.sources.pictures.tables import TableRow, read_table, take_captions
from wdsgen.storage.folders import SPECIAL
from wdsgen.storage.location import Entry


class SubsetFiles:
    """Reads the folders and metadata files that subsets name.

    Attributes:
        doubtful: The images that were taken, and are named like masks or control images.
        tables: The metadata files that were read.
        elsewhere: The files of subsets that the listing lacks, as when SRC is only the TOML.
    """

    def __init__(self, listing: Listing, reading: ReadOptions, counts: Counter[str]) -> None:
        self._listing, self._root, self._reading, self._counts = listing, listing.root, reading, counts
        self.finder = Finder(listing)
        self._by_folder = defaultdict(list)
        for file in listing.files if listing.is_folder else ():
            self._by_folder[posixpath.dirname(file.name)].append(file)
        self.doubtful: list[Entry] = []
        self.tables: list[str] = []
        self.elsewhere: list[Entry] = []

    def resolve(self, path: str, config: str) -> str:
        """Where a path in the TOML `config` leads, as a path from the source's root."""
        with errors_about(self._root / config):
            if (name := self.finder.place(path, posixpath.dirname(config))) is not None:
                return name
        raise WdsgenError(
            f"{self._root / config} names {path!r}, which is missing or empty. "
            "Give its path from the TOML's folder, or pass --from folder to do without the TOML."
        )

    def pictures(self, subset: Subset) -> Iterator[Picture | TableRow]:
        """The subset's images with their captions, and the rows of its metadata file that are unusable."""
        if subset.metadata_file:
            yield from self._listed(subset)
            return
        files = self._files_in(subset.image_dir)
        by_name = {plain_path(file.name): file for file in files}
        roles = Roles(files)
        self.doubtful += roles.guessed
        # kohya takes every image in the folder, so only what a trainer marks as no sample is left out.
        for image in (file for file in files if role_by_name(file.name) is Role.IMAGE):
            if extension := subset.caption_extension:
                caption = by_name.get(f"{plain_path(image.name).rpartition('.')[0]}.{extension.lstrip('.')}")
            else:
                found = roles.captions.get(image.name, [])
                caption = min(found, key=lambda file: not file.name.endswith(".caption"), default=None)
            mask = roles.masks.get(image.name)
            yield Picture(
                image, caption=caption, mask=mask if mask and role_by_name(mask.name) is Role.MASK else None
            )

    def _files_in(self, folder: str) -> list[Entry]:
        """The files right in a folder. kohya does not look into its subfolders."""
        if folder not in self._by_folder:
            below = [file for file in locate(self._root, folder).files() if not is_litter(file.name)]
            below = [file._replace(name=posixpath.join(folder, file.name)) for file in below]
            self.elsewhere += below
            self._by_folder[folder] = [file for file in below if posixpath.dirname(file.name) == folder]
            for file in self._by_folder[folder]:
                if file.stamp == SPECIAL and role_by_name(file.name) is not Role.OTHER:
                    require_regular(locate(self._root, file.name))
        return self._by_folder[folder]

    def _listed(self, subset: Subset) -> Iterator[Picture | TableRow]:
        file = locate(self._root, subset.metadata_file)
        table = read_table(file.parent, file.name, self._reading, self._counts)
        self.tables.append(subset.metadata_file)
        files = self._files_in(subset.image_dir)
        by_stem = {one.name.rpartition(".")[0]: one for one in files if role_by_name(one.name) is Role.IMAGE}
        for row in table.rows:
            values = dict(row.values)
            try:
                if row.fault:
                    raise WdsgenError(row.fault)
                image = self.finder.file(row.path, subset.image_dir)
                if not (image := image or by_stem.get(posixpath.join(subset.image_dir, row.path))):
                    raise WdsgenError(f"there is no image {row.path!r}")
                captions, tags = take_captions(values) or [], take_captions(values, ["tags"]) or []
            except WdsgenError as error:
                yield row._replace(fault=str(error))
                continue
            joiner = ", " if subset.caption_separator == "," else subset.caption_separator
            lines = [joiner.join([line, *tags]) for text in captions for line in text.split("\n")]
            yield Picture(image, caption="\n".join(lines) or joiner.join(tags) or None)
