"""The requests that the page makes. Pictures and clips are GET, and all else is JSON by POST."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import Body, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from fastapi.staticfiles import StaticFiles

from wdsgen.browser import cards, changes
from wdsgen.browser.clips import playable_part
from wdsgen.browser.crops import USUAL_BUCKETS, is_encoded
from wdsgen.browser.duplicates import Duplicates
from wdsgen.browser.models import Models
from wdsgen.browser.opened import BrowsedSet
from wdsgen.browser.order import sortable
from wdsgen.browser.pictures import Painter, stored_video
from wdsgen.browser.view import View, first_listed, histograms, listed
from wdsgen.format.manifest import producers_of
from wdsgen.inspecting.loading import usual_split
from wdsgen.inspecting.versions import change_in_words, versions_of
from wdsgen.jobs.samples import skipped_in
from wdsgen.read.pending import Pending
from wdsgen.runtime.errors import ConflictError, DeniedError, MissingError, WdsgenError, cause_of

_STATUSES = {ConflictError: 409, DeniedError: 403, MissingError: 404, WdsgenError: 400}
_SKIPPED_AT_ONCE = 200

Text = Annotated[str, Body(embed=True)]
Texts = Annotated[list[str], Body(embed=True, max_length=10_000)]
Flag = Annotated[bool, Body(embed=True)]
Number = Annotated[int, Body(embed=True, ge=0, lt=2**53)]
AnyNumber = Annotated[int | None, Body(embed=True, ge=0, lt=2**53)]
Place = Annotated[int, Query(ge=0, lt=2**53)]


class _Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        """As ASCII, because a file's name or a sample's metadata need not be valid Unicode."""
        return json.dumps(content, allow_nan=False).encode()


@dataclass
class Selection:
    """Samples as a version listed them: places in a view, one sample, or the copies that a search found."""

    view: View
    places: list[tuple[int, int]] = field(default_factory=list)
    """Each is a start and a stop."""
    number: int | None = None
    copies: Literal["all", "leaks"] | None = None


def make_app(browsed: BrowsedSet, models: Models) -> FastAPI:
    # The environment could otherwise have requests, with the token and captions, sent to a collector.
    telemetry: Any = dict.fromkeys(("tracing", "metrics", "logs", "auto_configure"), False)
    app = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=telemetry)
    duplicates = Duplicates(browsed)
    _add_errors(app)
    _add_set(app, browsed, models, duplicates)
    _add_samples(app, browsed, models)
    _add_changes(app, browsed, duplicates)
    app.mount("/", StaticFiles(directory=Path(__file__).with_name("page"), html=True))
    return app


def _add_errors(app: FastAPI) -> None:
    def handler(status: int, describe: Callable[[Any], dict[str, Any]]) -> Callable[[Request, Any], Response]:
        return lambda request, error: _Json(describe(error), status)

    def invalid(error: RequestValidationError) -> dict[str, Any]:
        first = error.errors()[0]
        return {"error": f"{first['loc'][-1]}: {first['msg']}."}

    for kind, status in _STATUSES.items():
        app.add_exception_handler(kind, handler(status, lambda error: {"error": str(error)}))
    app.add_exception_handler(
        changes.CaptionConflict, handler(409, lambda error: {"error": str(error), "captions": error.captions})
    )
    app.add_exception_handler(
        UnicodeEncodeError, handler(400, lambda error: {"error": "The text is not valid Unicode."})
    )
    app.add_exception_handler(RequestValidationError, handler(400, invalid))
    app.add_exception_handler(
        Exception, handler(500, lambda error: {"error": f"{cause_of(error)}. The terminal has the details."})
    )


def _add_set(app: FastAPI, browsed: BrowsedSet, models: Models, duplicates: Duplicates) -> None:
    @app.post("/api/about")
    def about(split: Text = "", version: AnyNumber = None) -> Response:
        newest, generation = browsed.newest(), browsed.generation
        manifest = newest if version is None else browsed.manifest(version)
        if split not in manifest.splits:
            split = usual_split(manifest)
        samples = browsed.samples(split, manifest.version)
        return _Json(
            {
                "name": browsed.root.name,
                "url": str(browsed.root),
                "id": f"{browsed.id:016x}",
                "read_only": browsed.read_only,
                "version": manifest.version,
                "generation": generation,
                "newest": newest.version,
                "oldest": newest.oldest,
                "split": split,
                "splits": {name: one.samples for name, one in manifest.splits.items()},
                "skipped": manifest.provenance.get("skipped") or 0,
                "columns": sortable(samples),
                "has_captions": samples.has_captions,
                "has_pictures": bool(samples.picture_keys),
                "latents": samples.latents_key,
                "usual_buckets": None if is_encoded(samples) or not samples.picture_keys else USUAL_BUCKETS,
                "has_vae": models.has_vae,
                "has_text_model": models.has_text_model,
            }
        )

    @app.post("/api/newest")
    def newest() -> Response:
        return _Json({"version": browsed.newest().version, "generation": browsed.generation})

    @app.post("/api/pending")
    def pending(version: Number) -> Response:
        manifest = browsed.manifest(version)
        splits = [
            browsed.samples(split, version) for split in manifest.splits if producers_of(manifest, split)
        ]
        count = sum(int(one.is_pending().sum()) for one in splits)
        return _Json(
            {"samples": count, "note": Pending([one.table for one in splits]).note if count else None}
        )

    @app.post("/api/history")
    def versions(limit: Number) -> Response:
        return _Json(
            [one | {"words": change_in_words(one)} for one in versions_of(browsed.root, limit)[::-1]]
        )

    @app.post("/api/skipped")
    def skipped(version: Number, first: Number = 0) -> Response:
        found = skipped_in(browsed.root, browsed.manifest(version))
        shown = [
            {"origin": one.origin, "cause": one.cause} for one in found[first : first + _SKIPPED_AT_ONCE]
        ]
        return _Json({"total": len(found), "page_size": _SKIPPED_AT_ONCE, "samples": shown})

    @app.post("/api/duplicates")
    def groups(
        version: Number, starts: Flag = False, only_leaks: Flag = False, first: Number = 0
    ) -> Response:
        return _Json(duplicates.page(version, starts, only_leaks, first))


def _add_samples(app: FastAPI, browsed: BrowsedSet, models: Models) -> None:
    painter = Painter(models)

    @app.post("/api/tiles")
    def tiles(view: View, first: Number, count: Annotated[int, Body(ge=0, le=500)]) -> Response:
        browsed.require_generation(view.generation)
        samples = browsed.samples(view.split, view.version)
        numbers = listed(samples, view)
        own = numbers[first : first + count].tolist()
        return _Json({"total": len(numbers), "tiles": cards.tiles(samples, own, view.sort) if own else []})

    @app.post("/api/place")
    def place(view: View, keys: Texts) -> Response:
        return _Json(first_listed(browsed.samples(view.split, view.version), view, keys))

    @app.post("/api/histograms")
    def bars(view: View, of_tags: Flag = False) -> Response:
        return _Json(histograms(browsed.samples(view.split, view.version), view, of_tags))

    @app.post("/api/sample")
    def sample(
        split: Text, key: Text, likely: AnyNumber = None, version: AnyNumber = None, buckets: Text = ""
    ) -> Response:
        samples = browsed.samples(split, version)
        return _Json(cards.details(samples, samples.find(key, likely), buckets))

    @app.post("/api/cut")
    def cut(caption: Text) -> Response:
        return _Json({"kept": models.cut(caption)})

    @app.get("/api/picture")
    def picture(
        split: str,
        version: Place,
        number: Place,
        side: Annotated[int, Query(ge=16, le=4096)],
        field: str | None = None,
        buckets: str | None = None,
        decodes: bool = False,
        moves: bool = False,
    ) -> Response:
        samples = browsed.samples(split, version)
        if field is None:
            drawn = painter.target(samples, number, side, buckets)
        else:
            drawn = painter.field(samples, number, field, side, decodes, moves)
        return Response(drawn.data, media_type=drawn.media_type)

    @app.get("/api/clip")
    def clip(split: str, version: Place, number: Place, field: str, part: Place = 0) -> Response:
        video = stored_video(browsed.samples(split, version), number, field)
        return Response(playable_part(video, part), media_type="video/webm")


def _add_changes(app: FastAPI, browsed: BrowsedSet, duplicates: Duplicates) -> None:
    def selected(selection: Selection) -> changes.Selected:
        view = selection.view
        browsed.require_generation(view.generation)
        if selection.copies:
            return duplicates.copies(view.version, selection.copies == "leaks")
        samples = browsed.samples(view.split, view.version)
        if selection.number is not None:
            return {samples: np.array([min(max(selection.number, -1), len(samples))])}
        numbers = listed(samples, view)
        is_selected = np.zeros(len(numbers), bool)
        for start, stop in selection.places:
            is_selected[max(start, 0) : max(stop, 0)] = True
        return {samples: numbers[is_selected]}

    @app.post("/api/save")
    def save(split: Text, key: Text, earlier: Texts, typed: Texts, likely: AnyNumber = None) -> Response:
        made, keys = changes.save_captions(browsed, split, key, likely, earlier, typed)
        return _Json(made._asdict() | {"keys": keys})

    @app.post("/api/preview")
    def preview(selection: Selection, action: changes.Action) -> Response:
        return _Json(asdict(changes.preview(browsed, selected(selection), action)))

    @app.post("/api/apply")
    def apply(selection: Selection, action: changes.Action, base: Number) -> Response:
        return _Json(changes.apply(browsed, selected(selection), action, base)._asdict())

    @app.post("/api/restore")
    def restore(version: Number, base: Number) -> Response:
        return _Json(changes.restore(browsed, version, base)._asdict())
