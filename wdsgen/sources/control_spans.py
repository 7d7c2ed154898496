"""Cutting a sample's control videos to the span that its target is cut to."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from wdsgen.codecs.image.further import aligned_name
from wdsgen.codecs.limits import Limits
from wdsgen.codecs.video.controls import control_of, is_control, pairing_in, with_pairing
from wdsgen.codecs.video.facts import Scan, scan_of_frames
from wdsgen.codecs.video.films import Film
from wdsgen.codecs.video.pairing import paired
from wdsgen.codecs.video.spans import Span, describe_span
from wdsgen.runtime.errors import WdsgenError


def control_members(fields: Mapping[str, Any]) -> list[str]:
    return [name for name, value in fields.items() if is_control(name) and value is not None]


def control_span(
    member: str, control: Film | Span, target: Scan, part: Scan, limits: Limits, may_be_cut: bool
) -> dict[str, Any]:
    """By its name, the member that goes with `part`, out of one that goes with `target`.

    Args:
        may_be_cut: Whether to accept a control that was made for that part alone.
    """
    name, film = str(control_of(member)), control.film if isinstance(control, Span) else control
    try:
        scan = film.examined(limits).scan
        try:
            pairing = pairing_in(control) if isinstance(control, Span) else paired(target, scan)
        except WdsgenError:
            with suppress(WdsgenError):
                if may_be_cut and paired(part, scan):
                    return {member: control}
            raise
    except WdsgenError as error:
        raise type(error)(f"{name}: {error}") from None
    first, last = part.times[[0, -1]].tolist()
    start, stop = np.searchsorted(scan.times, pairing.moments([first, last]), "right").tolist()
    described = describe_span(f"{film.checksum:016x}", scan_of_frames(scan, range(start - 1, stop)).facts)
    return {aligned_name(name, "span"): Span.of(with_pairing(described, pairing.between(first, last)), film)}
