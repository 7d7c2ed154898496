"""`encode` against the bare models, and what its variants add to an epoch's reading.

benchmarks/encoding.py describes the models, which run at 128×128, and benchmarks/text_encoding.py
the captions.

The other rows count the bytes that one epoch of 2,048 samples reads, including the index, from a set with
`--flip` and 4 captions and from the same set without them. On disk they are what the process's read calls
return, and over HTTP what a proxy on loopback passes on. A set with variants is read member by member,
without the tar's headers, so it can take fewer bytes.
"""

from collections.abc import Iterator

from benchmarks import encoding, text_encoding, variants
from benchmarks.rows import RATE, Row
from benchmarks.run import Run
from benchmarks.timing import percent, ratio


def measure(run: Run) -> Iterator[Row]:
    with run.temporary() as scratch:
        found = encoding.measure(scratch, run.long_effort.rounds, quick=run.quick)
    work = f"Encoding {found['samples']} captioned images on {found['device'].upper()}"
    figures = {"wdsgen": found["encode"], "bare models": found["bare"]}
    yield Row(work, figures, RATE, percent(*figures.values()), "%", least=90)

    with run.temporary() as scratch:
        found = encoding.measure(scratch, run.long_effort.rounds, quick=run.quick, only_vae=True)
    figures = {"wdsgen": found["encode"], "the bare VAE": found["bare"]}
    yield Row("Encoding pictures with a VAE alone", figures, RATE, percent(*figures.values()), "%", least=90)

    with run.temporary() as scratch:
        figures = text_encoding.measure(scratch, run.long_effort.rounds, quick=run.quick)
    yield Row("Encoding captions of mixed lengths", figures, RATE, ratio(*figures.values()), least=5)

    for shapes in (variants.SMALL, variants.SD15):
        with run.temporary(needs=run.size(2_000_000_000, 0)) as scratch:
            variants.write_sets(scratch, shapes, run.size(2048, 32))
            for where, read in (
                ("from disk", variants.read_from_disk),
                ("over HTTP", variants.read_over_http),
            ):
                counts = read(scratch)
                figures = {
                    "a flip and 4 captions": counts["variants"] / 1e6,
                    "neither": counts["plain"] / 1e6,
                }
                work = f"An epoch's bytes {where}, {shapes}"
                yield Row(work, figures, "MB", counts["variants"] / counts["plain"], most=1.1)
