"""Every kind of source, and telling which one a listing is."""

from wdsgen.runtime.arguments import one_of
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.base import Source
from wdsgen.sources.listing import Listing

_NAMES = (
    ("wdsgen_set", "WdsgenSet"),
    ("noise_scores", "NoiseScores"),
    ("captions_csv", "CaptionsCsv"),
    ("hdf5", "Hdf5"),
    ("parquet", "Parquet"),
    ("webdataset", "Webdataset"),
    ("latent_shards", "LatentShards"),
    ("folder", "Folder"),
    ("prompts", "Prompts"),
)


def _present() -> dict[str, type[Source]]:  # TEMPORARY: plain imports once every source exists
    import importlib

    found = {}
    for module, name in _NAMES:
        try:
            source = getattr(importlib.import_module(f"wdsgen.sources.{module}"), name)
            found[source.kind] = source
        except Exception as error:
            if f"wdsgen.sources.{module}'" not in str(error):
                print(f"{module}: {error!r}")
    return found


KINDS = _present()
"""The most telling layouts first: the first that recognises a listing takes it."""


def source_for(listing: Listing, kind: str | None) -> type[Source]:
    if kind is not None:
        return KINDS[one_of("--from", kind, KINDS)]
    if found := next((source for source in KINDS.values() if source.recognises(listing)), None):
        return found
    layouts = "".join(f"\n  {source.kind}: {source.looks_for}" for source in KINDS.values())
    example = f", such as {listing.files[0].name}," if listing.files else ""
    raise WdsgenError(
        f"The {len(listing.files):,} files in {listing.root}{example} are in no known layout. "
        f"Check the path, name the layout with --from, or use wdsgen.Writer. Looked for:{layouts}"
    )
