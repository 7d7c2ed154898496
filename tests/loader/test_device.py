"""`Loader(device=)`. Without a GPU, its use of streams is checked on a model of one."""

import pickle
from collections import namedtuple
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from types import SimpleNamespace

import pytest
import torch
import webdataset as wds

from tests.loader.sets import load, plain, write_set
from wdsgen import WdsgenError
from wdsgen.loader import device as copying

Pair = namedtuple("Pair", "first second")
STEPS = 6


def gpu(test):
    return pytest.mark.gpu(pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")(test))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Batches of 4 are 256 KB: large enough to lie in the Loader's reused memory."""
    return write_set(tmp_path_factory.mktemp("set"), [12, 10], side=128, text=True, shard_size="1MB")


def corners(batch):
    return plain(batch | {"latents": batch["latents"][:, 0, ::127, ::127]})


def nested(batch):
    return batch | {"lists": [batch["cls"][:1], Pair(batch["cls"], "word")]}


def overwriting(pins):
    """A stage that gives every batch the same tensor, filled with its step."""
    buffer = torch.zeros(1 << 16).pin_memory() if pins else torch.zeros(1 << 16)
    return wds.map(lambda batch: batch | {"reused": buffer.fill_(batch["__step__"])})


def test_every_tensor_goes_to_the_device_and_the_rest_stays(folder):
    loader = pickle.loads(pickle.dumps(load(folder, 4, device="meta"))).compose(wds.map(nested))
    for batch, original in zip(loader, load(folder, 4), strict=True):
        tensors = [batch["latents"], batch["valid"], batch["lists"][0], batch["lists"][1].first]
        assert all(tensor.is_meta for tensor in tensors) and batch["lists"][1].second == "word"
        assert (batch["__key__"], batch["text"].shape) == (original["__key__"], original["text"].shape)
    assert list(map(corners, load(folder, 4, device="cpu"))) == list(map(corners, load(folder, 4)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "cuda"}, "needs a CUDA device, and this process sees none"),
        ({"device": "gpu"}, "device='gpu' cannot be used"),
        ({"device": "xla"}, "device='xla' cannot be used"),
        ({"group": "dp"}, "group must be a process group"),
        ({"group": "dp", "rank": 0}, "either it or them"),
    ],
)
def test_a_device_or_group_that_cannot_be_used_is_refused_at_once(folder, monkeypatch, options, message):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(WdsgenError, match=message):
        load(folder, 4, **options)


class SlowGpu:
    """A GPU that does no copy until something waits for it. Its tensors are CPU tensors that start as -1."""

    def __init__(self, monkeypatch):
        self.copies, self.done, self.recorded, self.pinned = [], 0, [], []
        self.side, self.main = self.Stream(self), self.Stream(self)
        self.current = self.main
        self._to, self._empty_like = torch.Tensor.to, torch.empty_like
        cuda = {"device_count": lambda: 1, "current_device": lambda: 0, "device": lambda _: nullcontext()}
        cuda |= {"Stream": lambda _: self.side, "current_stream": lambda _: self.current, "stream": self.on}
        methods = {
            "to": lambda *arguments, **keywords: self.to(*arguments, **keywords),
            "pin_memory": lambda tensor: self.empty_like(tensor, pin_memory=True).copy_(tensor),
            "is_pinned": lambda tensor: any(tensor is one for one in self.pinned),
            "record_stream": lambda tensor, stream: self.recorded.append((tensor, stream)),
        }
        for owner, values in ((torch.cuda, cuda), (torch.Tensor, methods)):
            for name, value in values.items():
                monkeypatch.setattr(owner, name, value)
        monkeypatch.setattr(torch, "empty_like", self.empty_like)
        monkeypatch.setattr(copying, "_streams", {})

    class Stream:
        def __init__(self, gpu):
            self.gpu = gpu

        def record_event(self):
            count = len(self.gpu.copies) if self is self.gpu.side else 0
            return SimpleNamespace(synchronize=partial(self.gpu.copy_up_to, count))

    def copy_up_to(self, count):
        for target, source in self.copies[self.done : count]:
            target.copy_(source)
        self.done = max(self.done, count)

    @contextmanager
    def on(self, stream):
        self.current = stream
        yield
        self.current = self.main

    def empty_like(self, tensor, pin_memory=False):
        made = self._empty_like(tensor)
        self.pinned += [made] * pin_memory
        return made

    def to(self, tensor, target, non_blocking=False):
        if getattr(target, "type", None) != "cuda":
            return self._to(tensor, target)
        assert non_blocking and tensor.is_pinned() and self.current is self.side, "it would hold up the step"
        self.copies.append((torch.full_like(tensor, -1), tensor))
        return self.copies[-1][0]


@pytest.mark.parametrize("pins", [False, True])
def test_a_batch_is_whole_when_delivered_and_the_next_is_on_its_way(folder, monkeypatch, pins):
    expected, slow = list(map(corners, load(folder, 4))), SlowGpu(monkeypatch)
    loader = load(folder, 4, overwriting(pins), device="cuda")
    for step, batch in enumerate(loader):
        tensors = [value for value in batch.values() if torch.is_tensor(value)]
        assert (batch.pop("reused") == step).all() and corners(batch) == expected[step]
        assert all(any(one is tensor and on is slow.main for one, on in slow.recorded) for tensor in tensors)
        assert len(slow.copies) - slow.done == (len(tensors) if step < STEPS - 1 else 0)
        assert loader.state_dict()["step"] == step + 1


def test_lists_and_expanded_tensors_are_pinned_and_copied(folder, monkeypatch):
    def stage(batch):
        return nested({"cls": batch["cls"], "wide": batch["cls"][:, None].expand(-1, 3)})

    def tensors(batch):
        return [batch["wide"], batch["lists"][0], batch["lists"][1].first]

    expected = list(load(folder, 4, wds.map(stage)))
    SlowGpu(monkeypatch)
    assert all(tensor.is_pinned() for tensor in tensors(copying.pinned(expected[0])))
    for batch, original in zip(load(folder, 4, wds.map(stage), device="cuda"), expected, strict=True):
        assert all(map(torch.equal, tensors(batch), tensors(original)))


def test_the_batch_on_its_way_is_not_lost_to_a_break_a_seek_or_an_error(folder, monkeypatch):
    expected = list(map(corners, load(folder, 4)))
    SlowGpu(monkeypatch)
    loader = load(folder, 4, device="cuda")
    assert list(map(corners, [*islice(loader, 2), *loader])) == expected
    batches = iter(loader)
    next(batches)
    loader.seek(0, 4)
    assert list(map(corners, batches)) == expected[4:]

    failing, found = load(folder, 4, wds.map(lambda b: 1 / (b["__step__"] - 3) and b), device="cuda"), []
    with pytest.raises(ZeroDivisionError):
        found.extend(map(corners, failing))
    assert (found, failing.step) == (expected[:3], 3)


@gpu
def test_pin_memory_pins_the_same_batches(folder):
    for batch, original in zip(load(folder, 4, pin_memory=True), load(folder, 4), strict=True):
        assert all(value.is_pinned() for value in batch.values() if torch.is_tensor(value))
        assert corners(batch) == corners(original)


@gpu
@pytest.mark.parametrize("options", [{"threads": 0}, {"processes": False}, {"processes": True}], ids=str)
def test_a_gpu_gets_the_batches_and_states_of_the_cpu(folder, options):
    last = torch.device("cuda", torch.cuda.device_count() - 1)
    with load(folder, 4, wds.map(nested), device=last, **options).repeat(2) as loader:
        reference = load(folder, 4).repeat(2)
        for batch, original in zip(loader, reference, strict=True):
            assert batch["lists"][1].first.device == last and batch["__key__"] == original["__key__"]
            for key in ("latents", "text", "mask", "valid"):
                assert batch[key].device == last and torch.equal(batch[key].cpu(), original[key])
            assert loader.state_dict() == reference.state_dict()


@gpu
@pytest.mark.parametrize("slow", ["step", "copy"])
@pytest.mark.parametrize("own_stream", [False, True])
def test_neither_stream_overtakes_the_other(folder, slow, own_stream):
    """A slow step shows memory that is used again too soon, and a slow copy a batch that is read too soon."""
    expected = [(b["latents"].double().sum(), b["__step__"]) for b in load(folder, 4).repeat(5)]
    loader, found = load(folder, 4, overwriting(pins=True), device="cuda", processes=True).repeat(5), []
    with loader, torch.cuda.stream(torch.cuda.Stream() if own_stream else None):
        # Nothing in this loop makes the host wait for a step, so it runs far ahead of the GPU.
        for batch in loader:
            with torch.cuda.stream(copying._streams[torch.cuda.current_device()] if slow == "copy" else None):
                torch.cuda._sleep(50_000_000)  # clock cycles
            found.append((batch["latents"].double().sum(), batch["reused"].double().mean()))
    torch.cuda.synchronize()
    assert [(a.item(), b.item()) for a, b in found] == [(a.item(), step) for a, step in expected]
