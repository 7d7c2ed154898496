"""`--clips`: cutting each of a source's videos into several samples."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.facts import ROUNDING, Scan
from wdsgen.codecs.video.films import Films
from wdsgen.codecs.video.spans import SPAN, read_span, span_origin
from wdsgen.jobs.samples import LazySample, unusable
from wdsgen.runtime.errors import StorageError, WdsgenError
from wdsgen.sources.spans import edges_of, film_in, span_sample, video_member, with_control_films
from wdsgen.write.sample import Sample

SCENES = "scenes"
_SHORTEST_SCENE = 0.25
"""In seconds."""
_LONGEST_KEY = 60


@dataclass
class Cutter:
    """Cuts at shot changes, and leaves out black and frozen stretches."""

    clips: str | float
    """`SCENES` for a clip of each shot, or the length in seconds of the clips that each shot is cut into."""
    limits: Limits
    replaces_latents: bool = False
    """Whether a VAE runs on the clips."""
    _films: Films = field(default_factory=partial(Films, 4))

    def __call__(self, samples: Iterable[LazySample]) -> Iterator[LazySample]:
        """It loads each sample, since only that tells how many clips it gives."""
        for lazy in samples:
            try:
                yield from self._cut(lazy.origin, lazy.load())
            except StorageError:
                raise
            except WdsgenError as error:
                yield LazySample(lazy.origin, unusable(error))

    def _cut(self, origin: str, sample: Sample) -> Iterator[LazySample]:
        if not (member := video_member(sample.fields)):
            yield LazySample(origin, partial(replace, sample))
            return
        if "latents.npy" in sample.fields and not self.replaces_latents:
            raise WdsgenError(
                "it has latents of its whole video, which would not fit its clips. Cut it first"
            )
        film = film_in(sample, member, self._films)
        _, scan, shots = film.examined(self.limits)
        whole, edges = range(scan.facts.frames), edges_of(scan)
        if len(whole) == 1:
            yield LazySample(origin, partial(replace, sample))
            return
        if member == SPAN:
            facts = read_span(sample.fields[SPAN])[1]
            first = int(np.searchsorted(scan.times, facts.first_time - ROUNDING))
            whole = range(first, first + facts.frames)

        sample = with_control_films(sample, self._films)
        notes = list(sample.notes)
        notes += ["black stretches left out"] * len(_within(shots.black, whole))
        notes += ["frozen stretches left out"] * len(_within(shots.frozen, whole))
        in_stretches = sum(map(len, _within([*shots.usable, *shots.black, *shots.frozen], whole)))
        if in_stretches < len(whole):
            notes.append("videos with dissolves left out")
        clips = [
            one for shot in _within(shots.usable, whole) for one in self._clips(scan, edges, shot, notes)
        ]
        if not clips:
            left_out = Sample({}, notes=[*notes, "videos without a clip"], is_left_out=True)
            yield LazySample(origin, partial(replace, left_out))
        if len(clips) > 1 and sample.fields.get("caption.txt"):
            notes.append("videos whose clips all got the video's caption")
        for number, frames in enumerate(clips):
            start, end = (f"{edges[edge]:.3f}" for edge in (frames.start, frames.stop))
            key = sample.key and f"{sample.key[-_LONGEST_KEY:].lstrip('/')}-{frames.start}"
            part = replace(sample, key=key, notes=[] if number else notes)
            yield LazySample(
                span_origin(origin, start, end), partial(span_sample, part, film, frames, self.limits)
            )

    def _clips(self, scan: Scan, edges: np.ndarray, shot: range, notes: list[str]) -> list[range]:
        if isinstance(self.clips, str):
            is_long_enough = (
                len(shot) > 1 and edges[shot.stop] - edges[shot.start] >= _SHORTEST_SCENE - ROUNDING
            )
            parts = [shot] if is_long_enough else []
        else:
            parts = list(_even_parts(edges, shot, self.clips, 0.5 / scan.facts.fps))
        if not parts:
            notes.append("shots too short for a clip left out")
        return parts


def _even_parts(edges: np.ndarray, shot: range, seconds: float, slack: float) -> Iterator[range]:
    """Parts whose length is within `slack` of `seconds`. What is left at the shot's end is in none."""
    first = shot.start
    while (stop := max(int(np.searchsorted(edges, edges[first] + seconds - slack)), first + 1)) <= shot.stop:
        yield range(first, stop)
        first = stop


def _within(stretches: Iterable[range], whole: range) -> list[range]:
    cut = (range(max(one.start, whole.start), min(one.stop, whole.stop)) for one in stretches)
    return [one for one in cut if one]
