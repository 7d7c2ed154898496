"""Ray's workers hand each other the parts of a divided file through the destination."""

import wdsgen
from tests.conversion.test_ray import address, bucket, cluster, files  # noqa: F401 (fixtures)
from tests.sources.binary_layouts import captioned, write_tar


def test_divided_tars_give_the_bytes_of_a_local_run_in_a_bucket(address, bucket, tmp_path):  # noqa: F811
    write_tar(tmp_path / "src/0.tar", captioned(range(40)))
    write_tar(tmp_path / "src/1.tgz", captioned(range(40, 80)), "w:gz")
    assert wdsgen.convert(tmp_path / "src", tmp_path / "local", shard_size="50KB", workers=1).shards > 4
    wdsgen.convert(tmp_path / "src", bucket.url, shard_size="50KB", ray=address, **bucket.options)
    assert files(bucket.download()) == files(tmp_path / "local")
