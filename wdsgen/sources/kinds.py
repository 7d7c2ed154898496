"""Every kind of source, and recognising the kind of a listing."""

from wdsgen.inputs.listing import Listing
from wdsgen.inputs.roles import Role
from wdsgen.inputs.vocabulary import TAR_SUFFIXES
from wdsgen.runtime.arguments import check_choice, counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import Source
from wdsgen.sources.captions_csv import CaptionsCsv
from wdsgen.sources.coco import Coco
from wdsgen.sources.export.source import Export
from wdsgen.sources.folder.packed import is_packed_folder
from wdsgen.sources.folder.source import Folder
from wdsgen.sources.hdf5.source import Hdf5
from wdsgen.sources.latent_shards import LatentShards
from wdsgen.sources.noise_scores.source import NoiseScores
from wdsgen.sources.parquet.source import Parquet
from wdsgen.sources.prompts import Prompts
from wdsgen.sources.sets.source import WdsgenSet
from wdsgen.sources.summary import examples
from wdsgen.sources.trainers.configs import given_toml
from wdsgen.sources.trainers.diffusion_pipe import DiffusionPipe
from wdsgen.sources.trainers.kohya import Kohya
from wdsgen.sources.trainers.musubi import Musubi
from wdsgen.sources.webdataset.source import Webdataset

KINDS: dict[str, type[Source]] = {
    source.kind: source
    for source in (
        Export,
        WdsgenSet,
        NoiseScores,
        Kohya,
        Musubi,
        DiffusionPipe,
        CaptionsCsv,
        Hdf5,
        Parquet,
        Webdataset,
        LatentShards,
        Coco,
        Folder,
        Prompts,
    )
}
"""The first source that recognises a listing takes it, so the most specific layouts come first."""

_CURES = {
    Role.ARCHIVE: "Unpack them, or give one .zip or .tar as SRC.",
    Role.UNREADABLE_IMAGE: "Export them as PNG or JPEG.",
    Role.MASK: "To take them as pictures, pass --from folder --side-images samples.",
    Role.CONTROL: "To take them as pictures, pass --from folder --side-images samples.",
}
"""What to do about files that look like data, but that no source can read as they are."""


def source_for(listing: Listing, kind: str | None) -> type[Source]:
    """The source that `kind` names, or else the first that recognises the files.

    Where SRC is one tar that holds a packed folder, `listing` is changed to list the files in it.
    """
    named = None if kind is None else KINDS[check_choice("--from", kind, KINDS)]
    is_one_tar = not listing.is_folder and len(listing.ending(*TAR_SUFFIXES)) == len(listing.files) == 1
    if (
        is_one_tar
        and named is not Webdataset
        and not (named in (None, WdsgenSet) and WdsgenSet.recognises(listing))
        and (named or is_packed_folder(listing.root / listing.files[0].name))
    ):
        listing.enter_archive()
    if named:
        return named
    if found := next((source for source in KINDS.values() if source.recognises(listing)), None):
        return found
    if toml := given_toml(listing):
        raise WdsgenError(
            f"{listing.root / toml.name} is not a config of kohya's sd-scripts, musubi-tuner or "
            "diffusion-pipe: it has no [[datasets.subsets]], image_directory, video_directory or "
            "[[directory]], and names no TOML that has. Give the dataset's TOML or its folder as SRC."
        )
    for role, cure in _CURES.items():
        if files := listing.roles.having(role):
            names = examples(file.name for file in files)
            raise WdsgenError(f"{listing.root} is in no known layout. It has {role.value}: {names}. {cure}")
    layouts = "".join(f"\n  {source.kind}: {source.looks_for}" for source in KINDS.values())
    example = f", such as {listing.files[0].name}" if listing.files else ""
    raise WdsgenError(
        f"{listing.root} is in no known layout: it has {counted(len(listing.files), 'file')}{example}. "
        f"Check the path, name the layout with --from, or use wdsgen.Writer. Looked for:{layouts}"
    )
