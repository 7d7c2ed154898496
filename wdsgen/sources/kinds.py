"""Every kind of source, and telling which one a listing is."""

from wdsgen.runtime.arguments import check_choice, counted
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import Source
from wdsgen.sources.captions_csv import CaptionsCsv
from wdsgen.sources.folder import Folder
from wdsgen.sources.hdf5 import Hdf5
from wdsgen.sources.latent_shards import LatentShards
from wdsgen.sources.listing import Listing
from wdsgen.sources.noise_scores import NoiseScores
from wdsgen.sources.parquet import Parquet
from wdsgen.sources.prompts import Prompts
from wdsgen.sources.wdsgen_set import WdsgenSet
from wdsgen.sources.webdataset import Webdataset

KINDS: dict[str, type[Source]] = {
    source.kind: source
    for source in (
        WdsgenSet,
        NoiseScores,
        CaptionsCsv,
        Hdf5,
        Parquet,
        Webdataset,
        LatentShards,
        Folder,
        Prompts,
    )
}
"""The most telling layouts first: the first that recognises a listing takes it."""


def source_for(listing: Listing, kind: str | None) -> type[Source]:
    if kind is not None:
        return KINDS[check_choice("--from", kind, KINDS)]
    if found := next((source for source in KINDS.values() if source.recognises(listing)), None):
        return found
    layouts = "".join(f"\n  {source.kind}: {source.looks_for}" for source in KINDS.values())
    example = f", such as {listing.files[0].name}" if listing.files else ""
    raise WdsgenError(
        f"{listing.root} is in no known layout: it has {counted(len(listing.files), 'file')}{example}. "
        f"Check the path, name the layout with --from, or use wdsgen.Writer. Looked for:{layouts}"
    )
