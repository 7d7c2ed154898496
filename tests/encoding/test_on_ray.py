"""`--model` on a real Ray cluster on loopback."""

import wdsgen
from tests.conversion.test_ray import address, cluster  # noqa: F401
from tests.encoding.direct import assert_close, by_origin
from wdsgen.encoding.pretrained import Pretrained


def test_a_pipeline_on_ray_gives_the_values_of_a_local_run(address, pictures, flux, tmp_path, monkeypatch):  # noqa: F811
    options = {"model": flux, "size": 32, "shard_size": "200KB"}
    wdsgen.encode(pictures, tmp_path / "local", **options)
    monkeypatch.setattr(Pretrained, "load", None)  # so this process can load nothing
    assert wdsgen.encode(pictures, tmp_path / "ray", **options, ray=address).shards > 1
    local, remote = by_origin(tmp_path / "local"), by_origin(tmp_path / "ray")
    assert list(local) == list(remote)
    for origin, sample in remote.items():
        for key in ("latents", "text", "pooled"):
            assert_close(sample[key], local[origin][key])
    assert_close(*(wdsgen.Dataset(tmp_path / name).null["text"] for name in ("ray", "local")))
