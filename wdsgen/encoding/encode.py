"""`encode`: from pictures and captions to latents, text embeddings and teacher features."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from wdsgen.conversion.convert import Opened, open_source, run_and_note
from wdsgen.conversion.driver import Then
from wdsgen.conversion.remembered import Remembered
from wdsgen.conversion.settings import Settings
from wdsgen.editing.opened import OpenedSet
from wdsgen.editing.options import Choice
from wdsgen.encoding.in_place import InPlace
from wdsgen.encoding.options import IN_PLACE, EncodeOptions
from wdsgen.encoding.pending import Given, PendingWork
from wdsgen.encoding.remembered import MODEL_OPTIONS, note_models, placed_for, with_remembered
from wdsgen.encoding.source import Encoded
from wdsgen.format.draft import Draft
from wdsgen.format.versions import find_manifest
from wdsgen.jobs.report import Progress, Report, with_footage
from wdsgen.jobs.runner import Runner, UnfinishedError
from wdsgen.runtime.arguments import format_bytes
from wdsgen.runtime.errors import WdsgenError
from wdsgen.runtime.options import declared, flag, take, takes
from wdsgen.storage.confined import Confined
from wdsgen.storage.location import Options, Url


@takes([*declared(EncodeOptions), *declared(Settings)], and_others=True)
def encode(
    src: Url | Sequence[Url],
    dest: Url | None = None,
    *,
    kind: str | None = None,
    storage_options: Options = None,
    progress: Progress | None = None,
    **options: Any,
) -> Report:
    """Run models over a set, or anything that `convert` takes. If interrupted, the same call goes on.

    Each model is a hub name, a folder, a loaded model of diffusers or transformers, or your own callable.
    A callable `vae` maps images [B,3,H,W] in -1..1, or clips [B,3,T,H,W], to latents or to (mean, std).
    A `text_encoder` maps a list of captions to text [B,L,D], or to (text, mask, pooled). A `teacher` maps
    images in 0..1 to [B,H·W,F] on the latent grid, or to a map [B,F,h,w].

    Args:
        dest: Without it, `src` is a set, and gets the models' output beside its pictures as a new version.
        options: Those of `convert` and of the source, such as `where` for a set. With update=True, the set
            keeps the options and models that are not given, and a model runs only on new input.
    """
    if dest is None:
        return _encode_in_place(src, storage_options, progress, options)
    remembered = Remembered(Confined(dest, storage_options), bool(options.get("update")))
    given = Given({name: options[name] for name in MODEL_OPTIONS if name in options})
    running = Settings(**{one.name: options[one.name] for one in IN_PLACE if one.name in options})
    then = computing_pending(given, running, progress, only_own_models=True)
    return encode_source(src, remembered, kind, storage_options, progress, options, then)


def encode_source(
    src: Url | Sequence[Url],
    remembered: Remembered,
    kind: str | None,
    storage_options: Options,
    progress: Progress | None,
    options: dict[str, Any],
    then: Then,
) -> Report:
    manifest = remembered.manifest
    if manifest.provenance.get("command") == "encode":
        stored = {
            one.name: remembered.options[one.name]
            for one in declared(EncodeOptions)
            if one.name in remembered.options
        }
        roles = [role for role in manifest.models if stored.get(role) is not None]
        options = with_remembered(options, stored, remembered.root, manifest, roles)
    given = dict(options)
    own = take(EncodeOptions, options)
    source, listing, settings = open_source(src, remembered, kind, storage_options, options)
    settings = placed_for(given, settings)
    report = run_and_note(
        src, remembered, Opened(Encoded(source, own, settings), listing, settings), progress, then
    )
    if report.version:
        note_models(given, find_manifest(remembered.root))
    return report


def computing_pending(
    given: Given, settings: Settings, progress: Progress | None, only_own_models: bool = False
) -> Then:
    """What computes the pending values, once an update has read the source."""

    def then(draft: Draft) -> tuple[int, list[Runner]]:
        opened = OpenedSet.of_draft(draft)
        work = PendingWork(opened, given, settings, progress)
        work.run(only_own_models)
        return work.computed, opened.runners

    return then


def _encode_in_place(
    src: Url | Sequence[Url], storage_options: Options, progress: Progress | None, options: dict[str, Any]
) -> Report:
    places = [src] if isinstance(src, str | os.PathLike) else list(src)
    if len(places) > 1 or not find_manifest(Confined(places[0], storage_options)).version:
        raise WdsgenError("Without a DEST, encode adds to a set, and SRC is not one. Give a DEST.")
    given, choice = dict(options), Choice(options.pop("where", None))
    options.pop("update", None)
    own = take(EncodeOptions, options | {"keep_images": False})
    common = {one.name: options.pop(one.name) for one in IN_PLACE if one.name in options}
    if others := sorted(options.keys() - vars(own).keys()):
        raise WdsgenError(f"{flag(others[0])} is for writing a new set. Leave it out, or give a DEST.")
    opened, settings = OpenedSet(places[0], storage_options), placed_for(given, Settings(**common))
    in_place = InPlace(opened, own, settings)
    try:
        changed = in_place.add(choice, progress)
    except UnfinishedError as unfinished:
        return replace(opened.dry_report("encode", {}), notes=[str(unfinished)])
    if settings.dry_run:
        report = opened.dry_report("encode", {"changed": changed})
        note = f"It would gain about {format_bytes(in_place.estimated_size)}."
        return replace(report, size=report.size + in_place.estimated_size, notes=[note] if changed else [])
    note_models(given, opened.manifest)
    return with_footage(opened.finish("encode", {"changed": changed}), opened.root)
