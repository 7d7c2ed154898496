"""The example trainers, on two CPU processes: killed in mid-run, then resumed to their end.

Those for Accelerate and transformers are slow to start, and share the launch in tests/integrations.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import torch

import wdsgen
from examples.model import TinyDenoiser, loss
from tests.integrations.examples import OPTIONS, STEPS, unbroken, write_uneven
from tests.stages.helpers import randn

pytestmark = pytest.mark.filterwarnings("ignore::wdsgen.WdsgenWarning")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_uneven(tmp_path_factory.mktemp("uneven"))


@contextmanager
def job(trainer, data, output, epochs):
    """The lines that its ranks log, and a function that kills them all."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]
    command = [
        sys.executable,
        *(torchrun if trainer != "lightning" else []),
        "-m",
        f"examples.train_{trainer}",
    ]
    command += [data, output, *OPTIONS, f"--epochs={epochs}"]
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1],
    }
    variables |= {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    root = Path(__file__).parents[1]
    with psutil.Popen(
        command, cwd=root, env=os.environ | variables, stdout=subprocess.PIPE, text=True
    ) as process:

        def lines():
            yield from (json.loads(line) for line in process.stdout if line.startswith("{"))
            assert process.wait() in (0, -signal.SIGKILL)

        def kill():
            for member in [process, *process.children(recursive=True)] if process.is_running() else ():
                with suppress(psutil.NoSuchProcess):
                    member.kill()

        try:
            yield lines(), kill
        finally:
            kill()


def position(line):
    return line["epoch"] * STEPS + line["step"]


@pytest.mark.parametrize("trainer", ["torchrun", "lightning"])
@pytest.mark.slow
def test_a_killed_trainer_resumes_with_the_batches_and_losses_of_an_unbroken_run(
    trainer, data, tmp_path, monkeypatch
):
    before = []
    with job(trainer, data, tmp_path, epochs=1000) as (lines, kill):
        while not before or position(before[-1]) < STEPS + 5:
            before.append(next(lines))
        kill()
        before += lines  # it runs ahead of this reader
    epochs = max(line["epoch"] for line in before) + 2
    with job(trainer, data, tmp_path, epochs) as (lines, _):
        after = sorted(lines, key=lambda line: (position(line), line["rank"]))

    expected = unbroken(data, epochs, monkeypatch)
    assert before == [expected[2 * position(line) + line["rank"]] for line in before]
    assert max(map(position, before)) - 4 <= position(after[0]) <= max(map(position, before)) + 1
    assert after == expected[2 * position(after[0]) :]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("saving", [{"every_n_train_steps": 1}, {}], ids=["every step", "every epoch"])
def test_lightning_resumes_from_any_checkpoint_and_validates_in_full(data, tmp_path, saving):
    import lightning

    class Recorder(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.trained, self.validated = torch.nn.Parameter(torch.ones(())), [], []

        def training_step(self, batch):
            self.trained.append((self.current_epoch, batch["__epoch__"], batch["__step__"], batch["__key__"]))
            return self.weight.square()

        def validation_step(self, batch):
            self.validated += [] if self.trainer.sanity_checking else [batch["__step__"]]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    def fit(checkpoint, *callbacks):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        quiet |= {"accelerator": "cpu", "enable_checkpointing": bool(callbacks)}
        train, val = (wdsgen.recipes.latent_text_to_image(data, 16, shuffle=on) for on in (True, False))
        trainer = lightning.Trainer(max_epochs=3, callbacks=list(callbacks), **quiet)
        trainer.fit(module := Recorder(), train, val, ckpt_path=checkpoint)
        return module

    whole = fit(
        None, lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)
    )
    assert [step[:3] for step in whole.trained] == [(e, e, step) for e in range(3) for step in range(4)]
    assert whole.validated == [0, 1, 2, 3] * 3
    for step in range(1, 12) if saving else (4, 8):
        assert fit(tmp_path / f"step={step}.ckpt").trained == whole.trained[step:]


def test_the_loss_ignores_padded_samples_and_tokens():
    batch = {"latents": randn(0, 2, 4, 3, 3), "text": randn(1, 2, 3, 16), "__epoch__": 0, "__step__": 0}
    batch |= {"mask": torch.tensor([[True, True, False]] * 2), "valid": torch.tensor([True, False])}
    model = TinyDenoiser()
    before = loss(model, batch)
    batch["latents"][1] += 1
    batch["text"][0, 2] += 1
    assert loss(model, batch) == before
    batch["text"][0, 1] += 1
    assert loss(model, batch) != before
