"""`encode` on a real Ray cluster on loopback."""

import pytest
import torch

import wdsgen
from tests.conversion.test_ray import address, bucket, cluster  # noqa: F401
from tests.encoding.direct import assert_close, by_origin
from tests.encoding.variant_sets import captions_of, write_folder, write_rows
from wdsgen.encoding.pretrained import Pretrained


def test_a_pipeline_on_ray_gives_the_values_of_a_local_run(address, pictures, flux, tmp_path, monkeypatch):  # noqa: F811
    options = {"model": flux, "size": 32, "flip": True, "shard_size": "200KB"}
    wdsgen.encode(pictures, tmp_path / "local", **options)
    monkeypatch.setattr(Pretrained, "load", None)  # so this process can load nothing
    assert wdsgen.encode(pictures, tmp_path / "ray", **options, ray=address).shards > 1
    local, remote = by_origin(tmp_path / "local"), by_origin(tmp_path / "ray")
    assert list(local) == list(remote)
    for origin, sample in remote.items():
        for key in ("latents", "text", "pooled"):
            assert_close(sample[key], local[origin][key])
    assert_close(*(wdsgen.Dataset(tmp_path / name).null["text"] for name in ("ray", "local")))


@pytest.mark.filterwarnings("error:The Ray cluster has no GPU")
def test_an_update_on_ray_runs_only_the_model_whose_input_changed(address, bucket, tmp_path):  # noqa: F811
    folder, log = write_folder(tmp_path / "photos"), tmp_path / "calls"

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
