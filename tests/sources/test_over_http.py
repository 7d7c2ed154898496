import pytest

import wdsgen
from tests.servers.files import http_server
from tests.servers.proxy import Proxy
from tests.sources.binary_layouts import (
    captioned,
    image_bytes,
    make_hdf5,
    make_latent_shards,
    make_parquet,
    stored,
    write_tar,
)

LAYOUTS = {
    "latent-shards": make_latent_shards,
    "parquet": lambda folder: make_parquet(folder, [image_bytes(n, "JPEG") for n in range(6)], 2, 2),
    "hdf5": lambda folder: make_hdf5(folder, [image_bytes(n) for n in range(6)]),
    "webdataset": lambda folder: write_tar(folder / "0.tgz", captioned(range(6)), "w:gz"),
}


@pytest.mark.parametrize("kind", LAYOUTS)
def test_a_served_folder_gives_the_samples_of_a_local_one(tmp_path, kind):
    LAYOUTS[kind](tmp_path / "src")
    wdsgen.convert(tmp_path / "src", tmp_path / "local", workers=1)
    with http_server(tmp_path) as server:
        assert wdsgen.convert(f"{server.url}/src", tmp_path / "served", workers=1).kind == kind
    assert list(stored(tmp_path / "served").items()) == list(stored(tmp_path / "local").items())


def test_hdf5_is_fetched_in_pages_and_not_a_request_for_each_of_its_reads(tmp_path):
    make_hdf5(tmp_path / "src", [image_bytes(0)] * 300, latents=None)
    with http_server(tmp_path) as server, Proxy(server) as proxy:
        report = wdsgen.convert(f"{proxy.url}/src", tmp_path / "set", workers=1, shard_size="1MB")
    assert report.samples == {"train": 300}
    assert len(proxy.requests) < 30
