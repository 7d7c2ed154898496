"""How long a training loop that never lets go of the interpreter waits for its data.

A step is a loop in pure Python that takes 50 ms alone and never gives up the interpreter lock by choice. The
result is the share of the time spent in `next(loader)`. After 80 steps of warm-up, rounds of 80 follow with
no pause, across the ends of epochs. A loader can also slow the step itself, so the step's time is given with
and without a loader. `map_batch` is tried with a function in numpy, which releases the lock, and with a
function in Python, which holds it.

Live text is Wan's, with an encoder of T5-small's size on one thread, and shuffled tags. Its step stands for
one on a GPU: it lets go of the lock several times in a millisecond, as torch does, and takes twice as long
as the encoder's mean batch.
"""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import wdsgen
from benchmarks import contenders, training
from benchmarks.pictures import IMAGENET, SIZES, Size
from benchmarks.rows import Row, require
from benchmarks.run import Run
from benchmarks.sets import ImageSet, latent_set
from benchmarks.timing import Check, Median, derived, medians_by_figure, seconds_of
from benchmarks.workloads import LARGE, WORKLOADS, Workload

MAP_SECONDS = 0.02


def measure(run: Run) -> Iterator[Row]:
    parts = {name: partial(_latents, workload) for name, workload in WORKLOADS.items()}
    parts |= {name: partial(_images, size) for name, size in SIZES.items()}
    for part in run.chosen(parts | {"map_batch": _mapped, "encode_text": _live_text}).values():
        yield from part(run)


def _latents(workload: Workload, run: Run) -> Iterator[Row]:
    title = f"{workload.title}, batch {workload.batch_size}"
    yield _train(run, title, latent_set(run, workload), contenders.plain_stages(workload), workload.check)


def _images(size: Size, run: Run) -> Iterator[Row]:
    # Batches that one core can decode within a step, since the loop takes another.
    images, batch_size = ImageSet(run, size), run.size(16, 4) if size == IMAGENET else 4
    title = f"{images.title}, batch {batch_size}"
    yield _train(run, title, images.folder, images.stages(batch_size), images.crops.check)


def _mapped(run: Run) -> Iterator[Row]:
    def check(batch: dict[str, Any]) -> None:
        LARGE.check(batch)
        require("mapped" in batch, "map_batch's function did not run.")

    for kind, function, processes in (
        ("numpy", training.map_in_numpy, None),
        ("pure Python", training.map_in_python, None),
        ("pure Python, with `processes=True`", training.map_in_python, True),
    ):
        alone = partial(function, batch={}, rng=np.random.default_rng(0))
        amount = training.amount_for(MAP_SECONDS, alone)
        stages = [*contenders.plain_stages(LARGE), wdsgen.map_batch(partial(function, amount))]
        title = f"{LARGE.title} and a `map_batch` of {1000 * MAP_SECONDS:.0f} ms in {kind}"
        beside = {"the function alone": _milliseconds(run, partial(alone, amount))}
        yield _train(run, title, latent_set(run, LARGE), stages, check, beside, processes)


def _live_text(run: Run) -> Iterator[Row]:
    import torch

    from benchmarks import text_encoding

    captions, batch_size = text_encoding.mixed_captions(run.size(160, 8)), 4

    def write(folder: Path) -> None:
        with wdsgen.Writer(folder) as writer:
            for caption in captions:
                writer.write({"txt": caption})

    folder, pipeline = run.kept(f"captions-{len(captions)}", write), text_encoding.wan_pipeline()
    stages = [wdsgen.bucket_batch(batch_size), wdsgen.decode(), wdsgen.shuffle_tags(separator=" ")]
    live = wdsgen.encode_text(pipeline, device="cpu")

    def waits(*further: Any) -> tuple[Median, Median]:
        with wdsgen.Loader(folder, *stages, *further) as loader:
            batches = iter(loader.repeat())
            steps = partial(training.train, batches, turns, step=training.launch)
            steps(run.size(4, 1))
            found = medians_by_figure({"wdsgen": partial(steps, run.size(40, 2))}, run.long_effort.rounds)
            batch = next(batches)
        if further:
            with torch.inference_mode():
                options = {"do_classifier_free_guidance": False, "max_sequence_length": 512}
                expected = pipeline.encode_prompt(batch["caption"][:1], **options)[0]
            require(torch.allclose(batch["text"][:1], expected, atol=1e-3), "The text is not the pipeline's.")
        return found["wait"]["wdsgen"], found["step"]["wdsgen"]

    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        alone = wdsgen.Loader(folder, *stages, live, threads=0)
        live.start()
        seconds = seconds_of(lambda: list(alone)) / len(alone)
        turns = round(2 * seconds * 100 / seconds_of(partial(training.launch, 100)))
        (wait, step), (without, bare_step) = waits(live), waits()
    finally:
        torch.set_num_threads(threads)
    figures = {
        "wait": wait,
        "wait without text": without,
        "step": step,
        "step without text": bare_step,
        "the encoder alone": 1000 * seconds,
    }
    added = derived(lambda wait, without, step: 100 * (wait - without) / (wait + step), wait, without, step)
    yield Row(f"Waiting that live text adds, batch {batch_size}", figures, "ms", added, "%", most=5)


def _train(
    run: Run,
    title: str,
    folder: Path,
    stages: list[Any],
    check: Check,
    beside: dict[str, Median] | None = None,
    processes: bool | None = None,
) -> Row:
    """The rounds follow one another with no pause, in which a loader that lags would catch up."""
    turns, warm_up = training.amount_for(training.STEP_SECONDS, training.spin), run.size(80, 1)
    alone = _milliseconds(run, partial(training.spin, turns))
    with wdsgen.Loader(folder, *stages, processes=processes) as loader:
        batches = iter(loader.repeat())
        check(next(batches))
        early = training.train(batches, turns, warm_up)["wait"]
        steps = partial(training.train, batches, turns, run.size(80, 4))
        found = medians_by_figure({"wdsgen": steps}, run.long_effort.rounds)
        check(next(batches))
    wait, step = found["wait"]["wdsgen"], found["step"]["wdsgen"]
    figures = {
        "wait": wait,
        f"wait in the first {warm_up} steps": early,
        "step": step,
        "step with no loader": alone,
    }
    share = derived(lambda wait, step: 100 * wait / (wait + step), wait, step)
    return Row(f"Time waiting for {title}", figures | (beside or {}), "ms", share, "%", most=2)


def _milliseconds(run: Run, work: Callable[[], object]) -> Median:
    return Median.of(1000 * seconds_of(work) for _ in range(run.long_effort.rounds))
