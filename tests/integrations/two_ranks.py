"""Jobs of two processes, on gloo over loopback. The libraries are imported once, and each job is forked.

python -m tests.integrations.two_ranks SET EXAMPLES_SET OUTPUT

A rank writes what it reports to OUTPUT/JOB.RANK, one line of JSON each.
"""

import gc
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import sys
import time
from functools import partial
from pathlib import Path

import accelerate
import lightning  # noqa: F401
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.utils.data import DataLoader, Dataset, IterableDataset

import wdsgen
import wdsgen.integrations.transformers
from examples import train_accelerate, train_transformers
from tests.integrations.examples import OPTIONS
from tests.integrations.runs import STEPS, Mean, hugging_face, lightning_fit, seen
from tests.loader.sets import load

KILLED_AT = [1, 5]
"""The epoch and the step."""


def with_accelerate(folder, output, report, skips=False):
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader, model = load(folder, 2), Mean()
    torch.manual_seed(0)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    model, optimizer, dataloader = accelerator.prepare(model, optimizer, loader.as_dataloader())
    if (output / "state").exists():
        accelerator.load_state(output / "state")
    start, done = loader.epoch, loader.step
    for epoch in range(start, 3):
        active = accelerate.skip_first_batches(dataloader, done) if skips and epoch == start else dataloader
        active.set_epoch(epoch)
        for batch in active:
            with accelerator.accumulate(model):
                report([*seen(batch), accelerator.sync_gradients])
                accelerator.backward(model(batch["latents"], batch["valid"])["loss"])
                optimizer.step()
                optimizer.zero_grad()
            if accelerator.sync_gradients:
                accelerator.save_state(output / "state")
    report(accelerator.unwrap_model(model).weight.item())


def with_trainer(folder, output, report):
    options = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 1}
    options |= {"eval_strategy": "epoch", "eval_dataset": load(folder, 2, seed=1)}
    trainer = hugging_face(output, report, train_dataset=load(folder, 2), num_train_epochs=3, **options)
    trainer.train(resume_from_checkpoint=any(output.glob("checkpoint-*")) or None)
    report(trainer.model.weight.item())


def with_lightning(folder, output, report):
    last = max(output.glob("*.ckpt"), key=lambda path: int(path.stem.partition("=")[2]), default=None)
    lightning_fit(
        load(folder, 2).repeat(), report, output, last, max_steps=3 * STEPS, devices=2, strategy="ddp"
    )


def with_lightning_epochs(folder, output, report):
    last = max(output.glob("*.ckpt"), key=lambda path: int(path.stem.partition("=")[2]), default=None)
    devices = int(os.environ["WORLD_SIZE"])
    lightning_fit(load(folder, 2), report, output, last, max_epochs=3, devices=devices, strategy="ddp")


def example(module, folder, output, report):
    def log(rank, batch, loss):
        report([batch["__epoch__"], batch["__step__"], batch["__key__"], loss.item()])

    module.log, sys.argv = log, ["example", str(folder), str(output), *OPTIONS, "--epochs=3"]
    module.main()


def metrics(folder, output, report):
    accelerator = accelerate.Accelerator(cpu=True)
    for tail in ("pad", "short"):
        found = {"tensors": [], "objects": [], "scalars": [], "tokens": []}
        for batch in accelerator.prepare(load(folder, 2, tail=tail).as_dataloader()):
            values = batch["latents"][:, 0, 0, 0].long()
            nested = accelerator.gather_for_metrics({"rows": (values[:, None],), "sum": values.sum()})
            found["tensors"] += nested["rows"][0][:, 0].tolist()
            found["scalars"].append(len(nested["sum"]))
            found["objects"] += accelerator.gather_for_metrics([str(value) for value in values.tolist()])
            # As in a flat pack. On rank 0 it has as many rows as samples, by chance.
            tokens = torch.full((2 + 3 * accelerator.process_index,), accelerator.process_index)
            found["tokens"].append(accelerator.gather_for_metrics(tokens).tolist())
        report(found)

    def listed(results):
        return {"values": sorted(results.predictions.tolist()), "labels": sorted(results.label_ids.tolist())}

    for tail in ("pad", "short"):
        trainer = hugging_face(output, compute_metrics=listed)
        report(trainer.evaluate(load(folder, 2, tail=tail).as_dataloader()))

    # Each rank's pack has its own number of samples.
    packs = wdsgen.Loader(
        folder, wdsgen.pack_batch(9, patch=1), wdsgen.decode(), wdsgen.map_batch(first_tokens)
    )
    report(hugging_face(output, compute_metrics=listed).evaluate(packs))


def first_tokens(batch, rng):
    return batch | {"latents": batch["latents"][batch["cu_seqlens"][:-1]].view(-1, 1, 1, 1)}


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        for batch in self.loader:
            yield {"latents": batch["latents"][:, :, :, :2], "valid": batch["valid"]}


class Indexed(Dataset):
    def __init__(self, loader):
        self.length, self.batches = len(loader), iter(Wrapper(loader))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return next(self.batches)


def first(items):
    return items[0]


def workarounds(folder, output, report):
    def prepared(dataset):
        config = accelerate.DataLoaderConfiguration(dispatch_batches=False)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=config)
        return accelerator.prepare(DataLoader(dataset, collate_fn=first))

    def trained(dataset):
        options = {"accelerator_config": {"dispatch_batches": False}, "per_device_train_batch_size": 1}
        hugging_face(
            output, stock=True, train_dataset=dataset, data_collator=first, max_steps=2, **options
        ).train()

    for attempt in (
        lambda: list(prepared(load(folder, 2))),
        lambda: list(prepared(Wrapper(load(folder, 2)))),
        lambda: list(prepared(Indexed(load(folder, 2)))),
        lambda: trained(load(folder, 2)),
        lambda: trained(Wrapper(load(folder, 2))),
        lambda: trained(load(folder, 2).as_dataloader()),
    ):
        report(outcome(attempt))
    # A Loader for a world of one gives every batch, which Accelerate may divide.
    whole = prepared(Wrapper(load(folder, 1, world_size=1)))
    report([int(batch["latents"][0, 0, 0, 0]) for batch in whole])


def dispatched(folder, output, report):
    """What the Trainer does by default. Only the first process reads, so only it can say what is wrong."""
    options = {"data_collator": first, "per_device_train_batch_size": 1, "max_steps": 2}
    report(outcome(hugging_face(output, stock=True, train_dataset=Wrapper(load(folder, 2)), **options).train))


def groups(folder, output, report):
    dist.init_process_group("gloo")
    alone = [dist.new_group([rank]) for rank in range(2)]
    meshes = [init_device_mesh("cpu", shape, mesh_dim_names=("dp", "tp")) for shape in ((2, 1), (1, 2))]
    for group in (dist.group.WORLD, meshes[0]["dp"], alone[dist.get_rank()], meshes[1]["dp"]):
        report([seen(batch) for batch in pickle.loads(pickle.dumps(load(folder, 2, group=group)))])
    outside = [DeviceMesh("cpu", [rank]) for rank in range(2)][1 - dist.get_rank()]
    for group in (meshes[0], alone[1 - dist.get_rank()], outside):
        report(outcome(partial(load, folder, 2, group=group)))


def outcome(attempt):
    try:
        attempt()
    except wdsgen.WdsgenError as error:
        return str(error)
    return "no error"


def run(job, folder, output, name, killed_at=None, world_size=2):
    def main(rank):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_PORT=str(port))
        os.environ.update(WORLD_SIZE=str(world_size), LOCAL_WORLD_SIZE=str(world_size))
        with open(output.parent / f"{name}.{rank}", "w", buffering=1) as file:

            def report(value):
                if killed_at and value[:2] == killed_at:
                    if world_size > 1:
                        dist.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
                print(json.dumps(value), file=file)

            job(folder, output, report)
            if dist.is_initialized() and job is not dispatched:
                dist.barrier()  # rank 0 hosts the store, which the other may still need

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=[rank]) for rank in range(world_size)]
    for process in ranks:
        process.start()
    deadline = time.monotonic() + 120
    for process in ranks:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()


if __name__ == "__main__":
    folder, examples_set, root = map(Path, sys.argv[1:])
    os.environ.update(MASTER_ADDR="127.0.0.1")
    os.environ["GLOO_SOCKET_IFNAME"] = socket.if_nameindex()[0][1]
    torch.optim.AdamW([torch.zeros(1)])  # the first optimizer imports much of torch
    gc.freeze()  # or each fork would copy all that memory, when a framework collects garbage
    trainers = {
        "accelerate": with_accelerate,
        "skipping": partial(with_accelerate, skips=True),
        "trainer": with_trainer,
        "lightning": with_lightning,
    }
    for name, job in trainers.items():
        if name in ("accelerate", "trainer"):
            run(job, folder, root / f"{name}-unbroken", f"{name}-unbroken")
        run(job, folder, root / name, f"{name}-killed", KILLED_AT)
        shutil.copytree(root / name, root / f"{name}-moved")
        run(job, folder, root / name, f"{name}-resumed")
    run(with_lightning_epochs, folder, root / "epochs-moved", "epochs-killed", KILLED_AT)
    for name, job in {
        "skipping": trainers["skipping"],
        "trainer": with_trainer,
        "epochs": with_lightning_epochs,
    }.items():
        run(job, folder, root / f"{name}-moved", f"{name}-alone", killed_at=[2, 4], world_size=1)
        run(job, folder, root / f"{name}-moved", f"{name}-back")
    for module in (train_accelerate, train_transformers):
        name, job = module.__name__.rpartition(".")[2], partial(example, module)
        run(job, examples_set, root / name, f"{name}-killed", KILLED_AT)
        run(job, examples_set, root / name, f"{name}-resumed")
    for job in (metrics, workarounds, dispatched, groups):
        run(job, folder, root / job.__name__, job.__name__)
