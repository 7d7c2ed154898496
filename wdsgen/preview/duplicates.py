"""The card that shows a duplicate on a contact sheet."""

import numpy as np
from PIL import Image

from wdsgen.codecs.image.crops import View, fit_image
from wdsgen.codecs.video.controls import clip_key, holds_video
from wdsgen.editing.dupes.groups import Duplicate
from wdsgen.editing.dupes.signatures import files_of, frames_at, keys_to_read
from wdsgen.preview.cards import Card, strip
from wdsgen.read.table import Table

_LONGEST_SIDE = 512


def duplicate_card(sample: Duplicate, role: str, table: Table) -> Card:
    """The sample's pictures, or four frames of its video, with its `role` in its group of copies."""
    [(_, files)] = files_of(table, np.array([sample.row]), keys_to_read(table, "image"))
    views: dict[str, Image.Image] = {}
    spans, sizes = {}, []
    for key, data in files:
        name = clip_key(key) if holds_video(key) else key
        if name in views:  # the files of a preference pair come with the winner's first
            name = f"loser's {name}"
        if holds_video(key):
            facts, frames = frames_at(data, (0, 0.33, 0.67, 1), _LONGEST_SIDE)
            views[name], spans[name] = strip(frames), len(frames)
            sizes.append(facts.size)
        else:
            views[name] = Image.fromarray(fit_image(data, None, View(), False).pixels.transpose(1, 2, 0))
            sizes.append(views[name].size)
            views[name].thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    width, height = sizes[0]
    notes = [f"{role}, in {sample.split}, {width}×{height}"]
    return Card(views, None, notes, sample.origin, dropped=False, padding=False, spans=spans)
