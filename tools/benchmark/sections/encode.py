"""`encode` against the bare models."""

from collections.abc import Iterator

from tools.benchmark import encoding
from tools.benchmark.rows import RATE, Row
from tools.benchmark.run import Run


def measure(run: Run) -> Iterator[Row]:
    with run.temporary() as scratch:
        found = encoding.measure(scratch, quick=run.quick)
    work = f"Encoding {found['samples']} captioned images on {found['device'].upper()}"
    figures = {"wdsgen": found["encode"], "bare models": found["bare"]}
    yield Row(work, figures, RATE, 100 * found["share"], "%", least=90)
