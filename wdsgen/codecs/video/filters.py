"""Passing frames through a chain of FFmpeg's filters."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any


def filtered(frames: Iterable[Any], *filters: tuple[str, str]) -> Iterator[Any]:
    """Each filter is a name and its arguments. The first describes the frames, and the last is a sink."""
    import av

    graph = av.filter.Graph()
    if hasattr(graph, "threads"):  # since PyAV 18
        graph.threads = 1
    nodes = [graph.add(name, arguments or None) for name, arguments in filters]
    graph.link_nodes(*nodes).configure()
    for frame in chain(frames, [None]):
        nodes[0].push(frame)
        while True:
            try:
                yield nodes[-1].pull()
            except (BlockingIOError, EOFError):
                break
