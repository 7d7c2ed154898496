"""A real Ray cluster on loopback. All its tests are in this file, since starting one takes seconds."""

import os
import shutil
import socket
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.encoding.direct import assert_close, by_origin
from tests.encoding.variant_sets import captions_of, write_folder, write_rows
from tests.servers import s3_server
from tests.sources.binary_layouts import captioned, write_tar
from wdsgen import WdsgenError, WdsgenWarning
from wdsgen.encoding.models.pretrained import Pretrained

# Read when Ray is imported. Without it, Ray swaps 127.0.0.1 for the address that routes to a public server.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
ray = pytest.importorskip("ray")

from ray.cluster_utils import Cluster  # noqa: E402

from wdsgen.jobs.ray import cores_for_each_gpu, ray_pool, share_out  # noqa: E402

NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "object_store_memory": 80_000_000}


@pytest.fixture(scope="module")
def cluster():
    assert not ray._private.ray_constants.ENABLE_RAY_CLUSTER, (
        "Ray was imported before it was kept to loopback"
    )
    # A short path, since those of Ray's sockets may not pass 107 bytes.
    folder = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)
    with folder as home, pytest.MonkeyPatch.context() as patch:
        # Even with the dashboard and usage stats off, that process asks the clouds' metadata services.
        patch.setattr(ray._private.node.Node, "start_api_server", lambda self, **options: None)
        patch.setenv("HOME", home)
        patch.setenv("RAY_TMPDIR", home)
        nodes = Cluster()
        try:
            nodes.add_node(
                **NODE,
                resources={"head": 1},
                include_dashboard=False,
                no_monitor=True,
                _system_config={"health_check_initial_delay_ms": 0, "health_check_period_ms": 300},
            )
            yield nodes
        finally:
            nodes.shutdown()


@pytest.fixture
def address(cluster):
    return cluster.address


class Bucket:
    """A place for one set on an S3 server."""

    def __init__(self, store, folder):
        self.url, self.options = f"{store.url}/{folder.parent.name}", {"storage_options": store.options}
        self._fs, self._folder = store.filesystem(), folder

    def download(self):
        """A new local copy of the set."""
        shutil.rmtree(self._folder, ignore_errors=True)
        self._fs.get(self.url, str(self._folder), recursive=True)
        return self._folder


@pytest.fixture(scope="module")
def store():
    with s3_server() as server:
        yield server


@pytest.fixture
def bucket(store, tmp_path):
    return Bucket(store, tmp_path / "download")


@pytest.fixture
def photos(tmp_path):
    folder, random = tmp_path / "photos", np.random.default_rng(0)
    folder.mkdir()
    for i in range(40):
        Image.fromarray(random.integers(0, 256, (32, 48, 3), np.uint8)).save(folder / f"{i:02d}.jpg")
        (folder / f"{i:02d}.txt").write_text(f"photo {i}")
    return folder


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_convert_gives_the_bytes_of_a_local_run_though_a_node_is_killed(cluster, address, photos, tmp_path):
    local = wdsgen.convert(photos, tmp_path / "local", shard_size="20KB", workers=1)
    assert local.shards > 4
    doomed = cluster.add_node(**NODE)
    with ray.init(address, log_to_driver=False):
        # While this holds the head's core, all the work goes to the node that will die.
        holder = ray.remote(num_cpus=1, resources={"head": 1})(type("Holder", (), {})).remote()
        ray.get(holder.__ray_ready__.remote())

        def progress(done, total):
            if 0 < done < total and doomed in cluster.worker_nodes:
                cluster.remove_node(doomed, allow_graceful=False)
                ray.kill(holder)

        wdsgen.convert(photos, tmp_path / "ray", shard_size="20KB", ray=address, progress=progress)
        assert doomed not in cluster.worker_nodes and not doomed.any_processes_alive()
    assert files(tmp_path / "ray") == files(tmp_path / "local")


def test_an_actor_keeps_its_model_from_unit_to_unit(address, photos, tmp_path):
    calls = []

    def text_encoder(captions):
        calls.append(captions)
        return np.tile([os.getpid(), len(calls)], (len(captions), 77, 384)).astype(np.float32)

    with pytest.warns(WdsgenWarning, match="no GPU now, so this runs on CPUs. Give --ray-gpus"):
        report = wdsgen.encode(
            photos, tmp_path / "set", text_encoder=text_encoder, shard_size="2MB", ray=address
        )
    assert not ray.is_initialized()
    dataset = wdsgen.Dataset(tmp_path / "set")
    processes, counts = zip(*{tuple(dataset[i]["text"][0, :2].tolist()) for i in range(40)}, strict=True)
    assert len(set(counts)) == report.shards > 2
    assert set(processes) == {float(dataset.null["text"][0, 0])} != {os.getpid()}


def test_a_bad_sample_and_storage_that_is_not_shared_are_explained(address, photos, tmp_path):
    with ray.init(address, log_to_driver=False):
        # Each process has a memory file system of its own.
        with pytest.raises(WdsgenError, match="must share that storage"):
            wdsgen.convert(photos, "memory://unshared", ray=address)
        wdsgen.convert(photos, "memory://here", workers=1)
        with pytest.raises(WdsgenError, match=r"On the Ray node 127\.0\.0\.1: .* must see SRC and DEST"):
            wdsgen.convert("memory://here", tmp_path / "set", ray=address)
        (photos / "07.jpg").write_bytes(b"")
        with pytest.raises(WdsgenError, match=r"^07\.jpg: the image is empty"):
            wdsgen.convert(photos, tmp_path / "set", ray=address)


def test_a_worker_sees_no_gpu_unasked_and_a_task_that_kills_every_worker_is_given_up(address, tmp_path):
    def work(task, notify):
        if task == "fatal":
            (tmp_path / str(os.getpid())).touch()
            os._exit(1)
        notify(f"halfway, and sees the GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')!r}")
        while not (tmp_path / "heard").exists():
            time.sleep(0.01)
        return task

    with ray_pool(address, work, 2, None, runs_models=False) as pool:
        results = pool.map(["sound", "fatal"], lambda note: (tmp_path / "heard").write_text(note))
        assert next(results) == "sound"
        with pytest.raises(WdsgenError, match="workers keep ending"):
            next(results)
    assert (tmp_path / "heard").read_text() == "halfway, and sees the GPUs ''"
    assert len(list(tmp_path.glob("[0-9]*"))) == 3


def test_models_get_a_gpu_each_or_else_a_node_each():
    head, large, graphic = {"memory": 1.0}, {"CPU": 32.0}, {"CPU": 16.0, "GPU": 4.0}
    assert share_out([head, large, graphic], runs_models=False) == (48, {"num_cpus": 1})
    assert share_out([head, large, graphic, graphic], runs_models=True) == (8, {"num_gpus": 1, "num_cpus": 0})
    assert share_out([head, large, large], runs_models=True) == (2, {"num_cpus": 32})
    assert share_out([head, large], runs_models=True, gpus=3) == (3, {"num_gpus": 1, "num_cpus": 0})
    assert share_out([head, graphic], runs_models=True, gpus=0) == (1, {"num_cpus": 16})
    assert [cores_for_each_gpu(nodes) for nodes in ([large, graphic], [large], [{"GPU": 2.0}])] == [4, 1, 1]


def test_gpus_are_asked_only_of_a_cluster_and_only_for_models(photos, tmp_path):
    with pytest.raises(WdsgenError, match="Give its address with --ray"):
        wdsgen.encode(photos, tmp_path / "set", text_encoder=len, ray_gpus=1)
    with pytest.raises(WdsgenError, match="--ray-gpus is for encode and add"):
        wdsgen.convert(photos, tmp_path / "set", ray="127.0.0.1:1", ray_gpus=1)


def test_a_wrong_address_is_refused_at_once(photos, tmp_path):
    with socket.socket() as closed:  # bound, so that nothing else can listen there
        closed.bind(("127.0.0.1", 0))
        for wrong, cause in ((f"127.0.0.1:{closed.getsockname()[1]}", "refused"), ("127.0.0.1", "HOST:PORT")):
            with pytest.raises(WdsgenError, match=f"cannot be joined: .*{cause}"):
                wdsgen.convert(photos, tmp_path / "set", ray=wrong)
    assert not (tmp_path / "set").exists()


def test_a_missing_extra_is_named(photos, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.delitem(sys.modules, "wdsgen.jobs.ray")
    with pytest.raises(WdsgenError, match="`ray` extra"):
        wdsgen.convert(photos, tmp_path / "set", ray="127.0.0.1:1")


def test_add_waits_for_the_gpu_that_it_asks_for_and_changes_a_set_in_a_bucket(
    cluster, address, photos, bucket
):
    def measure(batch):
        count = len(batch["image"])
        return {
            "sum": batch["image"].sum((1, 2, 3)),
            "red": batch["image"][:, 0],
            "gpus": [len(ray.get_gpu_ids())] * count,
        }

    wdsgen.convert(photos, bucket.url, workers=1, **bucket.options)
    with ray.init(address, log_to_driver=False), ThreadPoolExecutor(1) as pool:
        adding = pool.submit(
            wdsgen.add, bucket.url, measure, batch_size=4, ray=address, ray_gpus=1, **bucket.options
        )
        # As an autoscaler would. Ray only counts GPUs, so the node needs none.
        while not adding.done() and not any(
            one["State"] != "DEAD" for one in ray._private.state.actors().values()
        ):
            time.sleep(0.05)
        node = cluster.add_node(**NODE, num_gpus=1)
        try:
            adding.result(120)
        finally:
            cluster.remove_node(node, allow_graceful=False)
    dataset = wdsgen.Dataset(bucket.download(), where=lambda s: (s.gpus == 1) & (s.sum > 0))
    assert len(dataset) == 40 and all((one["red"] == one["image"][0]).all() for one in dataset)


def test_divided_tars_give_the_bytes_of_a_local_run_in_a_bucket(address, bucket, tmp_path):
    """Workers hand each other the parts of a divided file through the destination."""
    write_tar(tmp_path / "src/0.tar", captioned(range(40)))
    write_tar(tmp_path / "src/1.tgz", captioned(range(40, 80)), "w:gz")
    assert wdsgen.convert(tmp_path / "src", tmp_path / "local", shard_size="50KB", workers=1).shards > 4
    wdsgen.convert(tmp_path / "src", bucket.url, shard_size="50KB", ray=address, **bucket.options)
    assert files(bucket.download()) == files(tmp_path / "local")


@pytest.mark.slow
def test_a_pipeline_on_ray_gives_the_values_of_a_local_run(address, photos, tmp_path, monkeypatch):
    from tests.encoding.pipelines import build

    build("flux").save_pretrained(tmp_path / "flux")
    for file in photos.glob("[1-3]*"):
        file.unlink()
    options = {"model": tmp_path / "flux", "size": 32, "flip": True, "shard_size": "200KB"}
    wdsgen.encode(photos, tmp_path / "local", **options)
    monkeypatch.setattr(Pretrained, "load", None)  # so this process can load nothing
    assert wdsgen.encode(photos, tmp_path / "ray", **options, ray=address).shards > 1
    local, remote = by_origin(tmp_path / "local"), by_origin(tmp_path / "ray")
    assert list(local) == list(remote)
    for origin, sample in remote.items():
        for key in ("latents", "text", "pooled"):
            assert_close(sample[key], local[origin][key])
    assert_close(*(wdsgen.Dataset(tmp_path / name).null["text"] for name in ("ray", "local")))


@pytest.mark.filterwarnings("error:The Ray cluster has no GPU")
def test_an_update_on_ray_runs_only_the_model_whose_input_changed(address, bucket, tmp_path):
    folder, log = write_folder(tmp_path / "variants"), tmp_path / "calls"

    # Both are local functions, so that they are pickled whole.
    def vae(images):
        with log.open("a") as file:
            print("an image", file=file)
        return torch.nn.functional.avg_pool2d(images, 8)

    def lengths(captions):
        with log.open("a") as file:
            print(*captions, sep="\n", file=file)
        return torch.tensor(list(map(len, captions))).float().view(-1, 1, 1)

    options = {"vae": vae, "text_encoder": lengths, "resolutions": [48, 64], "flip": True, "update": True}
    options |= bucket.options
    wdsgen.encode(folder, bucket.url, **options)
    before = by_origin(bucket.download())["01.png"]
    log.unlink()
    write_rows(folder, lambda i: ["a new caption", captions_of(i)[1]] if i == 1 else captions_of(i))
    assert wdsgen.encode(folder, bucket.url, **options, ray=address, ray_gpus=0).changes["replaced"] == 1
    assert log.read_text() == "a new caption\n"
    after = by_origin(bucket.download())["01.png"]
    assert after["text"].item() == 13 and torch.equal(after["latents"], before["latents"])
