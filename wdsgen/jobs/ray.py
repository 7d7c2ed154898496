"""The pool of a Ray cluster: an actor for each core, or for each GPU, and a lost one's task done again."""

import heapq
import logging
import math
import os
import pickle
import socket
import time
import traceback
from collections import Counter, deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from wdsgen import __version__
from wdsgen.runtime.errors import StorageError, WdsgenError, cause_of, warn
from wdsgen.runtime.gpus import NO_GPU
from wdsgen.runtime.worker import Notify, WorkerDied
from wdsgen.storage.urls import redact

try:
    import ray
    from ray.exceptions import RayError, RayTaskError
except ModuleNotFoundError:
    raise WdsgenError(
        "--ray needs Ray. Install wdsgen with its `ray` extra, here and on every node."
    ) from None

_ATTEMPTS = 3
_POLL_SECONDS = 0.25
_PATIENCE_SECONDS = 60


@contextmanager
def ray_pool(
    address: str, function: Any, tasks: int, workers: int | None, runs_models: bool, gpus: int | None = None
) -> Iterator["_Actors"]:
    if gpus and not runs_models:
        raise WdsgenError("--ray-gpus is for encode and add, since no model runs here. Leave it out.")
    with _connected(address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        room, needs = share_out(nodes, runs_models, gpus)
        if runs_models and gpus is None and "num_gpus" not in needs:
            warn(
                "The Ray cluster has no GPU now, so this runs on CPUs. Give --ray-gpus N to wait for GPUs, "
                "which an autoscaling cluster then starts, or --ray-gpus 0 if CPUs are meant."
            )
        count = max(min(workers or room, gpus or tasks, tasks), 1)
        pool = _Actors(function, count, needs, needs["num_cpus"] or cores_for_each_gpu(nodes))
        try:
            yield pool
        finally:
            pool.close()


def share_out(
    nodes: list[dict[str, float]], runs_models: bool, gpus: int | None = None
) -> tuple[int, dict[str, int]]:
    """How many actors nodes with these resources can hold, and what each asks for.

    So many `gpus` are asked for even if no node has one, since an autoscaler starts what actors wait for.
    """
    gpus = sum(int(node.get("GPU", 0)) for node in nodes) if gpus is None else gpus
    if runs_models and gpus:
        return gpus, {"num_gpus": 1, "num_cpus": 0}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1]
    # Models use all the cores they are given, so a copy for each core would only take memory.
    each = min(cores, default=1) if runs_models else 1
    return sum(count // each for count in cores), {"num_cpus": each}


def cores_for_each_gpu(nodes: list[dict[str, float]]) -> int:
    """On the node that has the fewest. They are used without being reserved, so that no GPU stays idle."""
    shares = [int(node.get("CPU", 0) // node["GPU"]) for node in nodes if node.get("GPU")]
    return max(min(shares, default=1), 1)


@contextmanager
def _connected(address: str) -> Iterator[None]:
    if ray.is_initialized():  # the caller's connection is used, and left open
        yield
        return
    try:
        if address not in ("auto", "local"):
            # Ray itself would try a wrong address for many minutes.
            parts = urlsplit(address if "://" in address else f"//{address}")
            if not parts.hostname or not parts.port:
                raise ValueError("it is not HOST:PORT")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:
        ray.shutdown()
        raise WdsgenError(
            f"The Ray cluster at {redact(address)} cannot be joined: {redact(cause_of(error), url=address)}. "
            "On one of its nodes, give auto or the HOST:PORT that `ray start --head` printed."
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


class _Actor:
    """Values travel as pickles: Ray would lend arrays its own memory, which ends with the connection."""

    def load(self, function: bytes, version: str) -> None:
        if version != __version__:
            raise ImportError(f"it has wdsgen {__version__}, not {version}")
        if not ray.get_gpu_ids():  # newer versions of Ray leave all of a node's GPUs visible then
            os.environ.update(NO_GPU)
        self._function = pickle.loads(function)
        self._notes: deque[Any] = deque(maxlen=1)  # a note of progress outdates the one before

    def run(self, task: bytes) -> bytes:
        try:
            return pickle.dumps(self._function(pickle.loads(task), self._notes.append))
        except StorageError as error:
            advice = "Every node must see SRC and DEST at the same paths or URLs."
            return pickle.dumps(
                type(error)(f"On the Ray node {ray.util.get_node_ip_address()}: {error} {advice}")
            )
        except WdsgenError as error:
            return pickle.dumps(error)
        except Exception:
            return pickle.dumps(RuntimeError(f"In a Ray worker:\n{traceback.format_exc()}"))
        finally:
            self._notes.clear()

    def notes(self) -> list[Any]:
        return list(self._notes)


class _Actors:
    def __init__(self, function: Any, count: int, needs: dict[str, int], cores: int) -> None:
        self.cores, self.shared_cores = cores, 0
        try:
            self._function = ray.put(ray.cloudpickle.dumps(function))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise WdsgenError(
                f"The work cannot be sent to Ray: {cause_of(error)}. Give models that can be pickled."
            ) from None
        # The second thread answers for notes while the first runs a task.
        self._kind = ray.remote(max_concurrency=2, **needs)(_Actor)
        self._needs, self._count = needs, count
        self._spares = _ATTEMPTS * count
        """How many more actors may be lost before one answers."""
        self._idle: list[Any] = []
        self._calls: dict[Any, tuple[Any, int | None]] = {}
        """For each call in flight, its actor and its task's number: None asks whether the actor is up."""
        self._asking: dict[Any, Any] = {}
        """For each actor, a call for its notes that is in flight."""
        self._patience, self._next_ask = time.monotonic() + _PATIENCE_SECONDS, 0.0
        for _ in range(count):
            self._start_actor()

    def map(self, tasks: Sequence[Any], notify: Notify = lambda note: None) -> Generator[Any, None, None]:
        waiting, end = list(range(len(tasks))), len(tasks)
        results: dict[int, Any] = {}
        losses: Counter[int] = Counter()
        for wanted in range(len(tasks)):
            while wanted not in results:
                # Only an actor that is up gets a task: the cluster may never have room for the others.
                while self._idle and waiting and waiting[0] < end:
                    actor, number = self._idle.pop(), heapq.heappop(waiting)
                    self._calls[actor.run.remote(pickle.dumps(tasks[number]))] = actor, number
                self._watch(notify)
                for number, result in self._finished():
                    losses[number] += isinstance(result, WorkerDied)
                    if isinstance(result, WorkerDied) and losses[number] < _ATTEMPTS:
                        heapq.heappush(waiting, number)
                        continue
                    results[number] = result
                    if isinstance(result, Exception):
                        end = min(end, number)  # earlier tasks may finish, and their work is kept
            if isinstance(result := results.pop(wanted), Exception):
                raise result
            yield result

    def close(self) -> None:
        for actor in [*self._idle, *(actor for actor, _ in self._calls.values())]:
            ray.kill(actor)

    def _start_actor(self) -> None:
        actor = self._kind.remote()
        self._calls[actor.load.remote(self._function, __version__)] = actor, None

    def _watch(self, notify: Notify) -> None:
        """Pass on the busy actors' notes, without waiting for any of them."""
        busy = [actor for actor, number in self._calls.values() if number is not None]
        if busy:
            self._patience = time.monotonic() + _PATIENCE_SECONDS
        elif time.monotonic() > self._patience:
            self._patience = math.inf
            warn(
                f"Waiting for the Ray cluster to have room for a worker with {self._needs}. See `ray status`."
            )
        if time.monotonic() < self._next_ask:
            return
        self._next_ask = time.monotonic() + _POLL_SECONDS
        for actor in busy:
            if (call := self._asking.get(actor)) and not ray.wait([call], timeout=0)[0]:
                continue
            if call:
                with suppress(RayError):  # the task's own call tells of a loss
                    for note in ray.get(call):
                        notify(note)
            self._asking[actor] = actor.notes.remote()

    def _finished(self) -> Iterator[tuple[int, Any]]:
        """After a short wait, the task that has ended if one has, with its result or its error."""
        for call in ray.wait(list(self._calls), timeout=_POLL_SECONDS)[0]:
            actor, number = self._calls.pop(call)
            self._asking.pop(actor, None)
            try:
                answer = ray.get(call)
            except RayError as error:
                loss = self._replace(actor, error)
                if number is not None:
                    yield number, loss
            else:
                self._idle.append(actor)
                self._spares = _ATTEMPTS * self._count
                if number is not None:
                    yield number, pickle.loads(answer)

    def _replace(self, actor: Any, error: Exception) -> WorkerDied:
        ray.kill(actor)
        if isinstance(error, RayTaskError) or getattr(error, "actor_init_failed", False):
            raise WdsgenError(
                f"A Ray worker cannot start: {str(error).strip().splitlines()[-1].rstrip('.')}. "
                f"Install wdsgen {__version__} on every node, with the packages that it has here."
            ) from None
        loss = WorkerDied(
            f"Ray's workers keep ending, perhaps for lack of memory ({cause_of(error)}). "
            "Run the command again to go on, with fewer --workers if it recurs."
        )
        self._spares -= 1
        if self._spares < 0:
            raise loss from None
        # Idle actors may have gone with the same node, and must not use up a task's attempts.
        self._calls |= {other.notes.remote(): (other, None) for other in self._idle}
        self._idle.clear()
        self._start_actor()
        return loss
