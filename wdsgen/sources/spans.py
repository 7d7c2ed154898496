"""Samples that are spans of a video file."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from wdsgen.codecs.limits import LARGEST_RECORD, Limits
from wdsgen.codecs.video.codec import VIDEO_KEYS, scanned
from wdsgen.codecs.video.controls import holds_video, is_pages
from wdsgen.codecs.video.facts import ROUNDING, Scan, facts_of_frames, scan_of_frames
from wdsgen.codecs.video.films import Film, Films
from wdsgen.codecs.video.spans import SPAN, Span, describe_span
from wdsgen.inputs.tables.spans import Bounds, moment_of
from wdsgen.runtime.errors import WdsgenError
from wdsgen.sources.control_spans import control_members, control_span
from wdsgen.storage.large import LARGE, AnyBytes, large_file
from wdsgen.storage.location import Location
from wdsgen.write.sample import Sample

_NO_SPANS = "If the table's start and end are not about this file, pass --no-spans"
_OVERRUN = 1.0
"""By how many seconds a span may pass its file's end, since people round."""
_OTHER_MEMBERS = 256 << 20


def video_bytes(location: Location, size: int, limits: Limits) -> AnyBytes:
    """A video file's bytes. A long file stays on disk, so only a limit that the user has lowered holds."""
    if limits.max_array_size < Limits.max_array_size:
        limits.check_size("the video", size)
    if size <= LARGE:
        return location.read()
    location.read(0, 1)  # so that a file that is gone fails here, as its own sample
    return large_file(location, size)


def fits_a_tar(size: int, limits: Limits) -> bool:
    """Whether a video file of this size can be a member. Other readers hold a member in memory."""
    return size <= min(max(limits.max_array_size, Limits.max_array_size), LARGEST_RECORD - _OTHER_MEMBERS)


def _size(videos: Iterable[Any]) -> int:
    return sum(len(video.film if isinstance(video, Span) else video) for video in videos)


def video_member(fields: Mapping[str, Any]) -> str | None:
    return next((name for name, value in fields.items() if name in VIDEO_KEYS and value is not None), None)


def film_in(sample: Sample, member: str, films: Films) -> Film:
    """The film of a sample's video. `films` has those that other samples may share."""
    value = sample.fields[member]
    if isinstance(value, Span | Film):
        return value.film if isinstance(value, Span) else value
    film = Film(value, member.rpartition(".")[2])
    return films.get(film.checksum, lambda: film)


def with_control_films(sample: Sample, films: Films) -> Sample:
    """The sample with each whole control video as a `Film`, so that it is decoded once for all its spans."""
    whole = [name for name in control_members(sample.fields) if not isinstance(sample.fields[name], Span)]
    return replace(sample, fields=sample.fields | {name: film_in(sample, name, films) for name in whole})


def edges_of(scan: Scan) -> np.ndarray:
    """When each frame appears, and then when the last one ends, in seconds from the first."""
    return np.append(scan.times - scan.times[0], scan.facts.duration)


def span_sample(
    sample: Sample, film: Film, frames: range, limits: Limits, *, is_listed: bool = False
) -> Sample:
    """The sample with only these frames of its video, which is `film`, and of its control videos.

    Args:
        sample: It comes from `with_control_films`.
        is_listed: A row names these frames, and so may name a control that has only them.
    """
    _, scan, shots = film.examined(limits)
    facts = facts_of_frames(scan, frames)
    controls = {name: sample.fields[name] for name in control_members(sample.fields)}
    is_whole = len(frames) == scan.facts.frames and fits_a_tar(_size([film, *controls.values()]), limits)
    video: dict[str, Any] = {film.suffix: film} | controls
    if not is_whole:
        video = {SPAN: Span.of(describe_span(f"{film.checksum:016x}", facts), film)}
        for name, control in controls.items():
            given = scanned(sample.fields.get(SPAN, film), limits, [])[1]
            video |= control_span(name, control, given, scan_of_frames(scan, frames), limits, is_listed)
    others = {name: one for name, one in sample.fields.items() if not (holds_video(name) or is_pages(name))}
    start, motion = facts.first_time - scan.facts.first_time, shots.motion[frames.start + 1 : frames.stop]
    columns = {name: value for name, value in sample.columns.items() if name not in _OF_THE_WHOLE}
    columns |= {"start_time": round(start, 6), "end_time": round(start + facts.duration, 6)}
    columns |= {"motion": round(float(motion.mean()), 4) if len(motion) else 0.0}
    columns |= {"file_duration": scan.facts.duration, "hash:file": film.checksum}
    return replace(sample, fields=video | others, columns=columns, notes=list(sample.notes))


_OF_THE_WHOLE = ("width", "height", "frames", "fps", "duration", "clip_duration", "hash:subject")
"""The columns that a sample brings from a set, and that do not hold for a part of its video."""


def listed_span(sample: Sample, bounds: Bounds | None, films: Films, limits: Limits) -> Sample:
    """The part of the sample's video that its row names. A picture, or a row without bounds, stays whole."""
    member = video_member(sample.fields)
    if not member:
        return sample
    size = sum(len(sample.fields[name]) for name in (member, *control_members(sample.fields)))
    if not bounds and fits_a_tar(size, limits):
        return sample
    sample = with_control_films(sample, films)
    film = film_in(sample, member, films)
    scan = film.examined(limits).scan
    frames, notes = range(scan.facts.frames), list[str]()
    if bounds:
        try:
            frames = _frames_within(scan, bounds, notes)
        except WdsgenError as error:
            raise WdsgenError(f"{error}. {_NO_SPANS}") from None
    else:
        notes.append("videos too large for a tar, stored beside the tars")
    return span_sample(
        replace(sample, notes=[*sample.notes, *notes]), film, frames, limits, is_listed=bool(bounds)
    )


def _frames_within(scan: Scan, bounds: Bounds, notes: list[str]) -> range:
    """A span has the frames that appear from its start on, and before its end."""
    facts, edges = scan.facts, edges_of(scan)

    def seconds(cell: str, after: float = 0) -> float:
        value, is_frame = moment_of(cell, bounds.unit, facts.fps)
        if not is_frame:
            return after + value
        number = int(value + np.searchsorted(edges, after - ROUNDING))
        return float(edges[min(number, facts.frames)]) + max(number - facts.frames, 0) / facts.fps

    start = seconds(bounds.start) if bounds.start else 0.0
    end = seconds(bounds.end, start if bounds.is_length else 0) if bounds.end else facts.duration
    named = f"its span, from {start:g} to {end:g} s,"
    is_beyond = end > facts.duration + 1 / facts.fps
    if is_beyond and abs(end - start - facts.duration) <= max(0.05 * facts.duration, 2 / facts.fps):
        notes.append("videos that were already cut to their start and end")
        return range(facts.frames)
    if start >= facts.duration or end > facts.duration + _OVERRUN:
        hint = " Name the columns start_frame and end_frame, or start_ms and end_ms, if they are not seconds"
        raise WdsgenError(f"{named} passes the video's end at {facts.duration:.2f} s.{hint}")
    first, stop = np.searchsorted(edges[:-1], [start - ROUNDING, end - ROUNDING]).tolist()
    if first >= stop:
        raise WdsgenError(f"{named} has no frame")
    if is_beyond:
        notes.append("spans that end just after their video")
    return range(first, stop)
