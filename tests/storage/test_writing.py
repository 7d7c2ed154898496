"""Converting and writing to a bucket, from remote sources, and the commands that take a URL."""

import io
import json
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import wdsgen
from tests.servers import Drop, Refuse
from tests.storage.helpers import (
    BUCKETS,
    EVERY,
    bad_network,
    contents,
    first,
    is_change,
    is_for_shard,
    members,
    noise,
    on,
    tars,
    write_latents,
)
from wdsgen import WdsgenError
from wdsgen.cli.main import main
from wdsgen.storage.location import Location

SMALL = {"shard_size": "100KB", "workers": 1}
MANIFEST = ".wdsgen/manifest.json"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("source"), torch.Generator().manual_seed(0)
    for number in range(3):
        content = {
            "latents": torch.randn(20, 4, 16, 16, generator=generator).half(),
            "text_embeddings": torch.randn(20, 8, 16, generator=generator).half(),
            "text_mask": torch.ones(20, 8, dtype=torch.bool),
        }
        torch.save(content, folder / f"{number}.pt")
    return folder


@pytest.fixture(scope="module")
def converted(source, tmp_path_factory):
    """The files of a conversion from disk to disk."""
    dest = tmp_path_factory.mktemp("converted")
    wdsgen.convert(source, dest, **SMALL)
    assert len(tars(contents(dest))) > 2
    return contents(dest)


def is_upload(request):
    return request.method == "PUT" and is_for_shard(request) and "/.wdsgen/" in request.path


def unordered(files):
    """A remote .pt file is not cut up as a local one is, so its samples fall into other shards."""
    return sorted(members(map(io.BytesIO, tars(files).values())))


def but_manifest(files):
    return {
        name: data
        for name, data in files.items()
        if name != MANIFEST and "wids" not in name and "/versions/" not in name
    }


@on(*BUCKETS)
def test_a_conversion_to_a_bucket_gives_the_files_of_a_local_one(remote, source, converted):
    wdsgen.convert(source, f"{remote.url}/set", storage_options=remote.options, **SMALL)
    assert remote.contents().keys() == converted.keys()
    assert but_manifest(remote.contents()) == but_manifest(converted)


@on("s3")
def test_worker_processes_write_to_a_bucket_through_a_bad_network(remote, source, converted):
    remote.proxy.faults = bad_network(Refuse(503), Drop(), Refuse(500))
    wdsgen.convert(source, f"{remote.url}/set", storage_options=remote.options, **SMALL | {"workers": 2})
    assert but_manifest(remote.contents()) == but_manifest(converted)


@on(*BUCKETS)
def test_a_conversion_cut_off_at_any_write_never_looks_finished_and_resumes(remote, source, converted):
    url, options = f"{remote.url}/set", remote.options | {"read_retries": 0}
    uploads = []
    # Each run gets one more write than the last, so the cut falls on claims, shards, receipts and the index.
    for allowed in range(40):
        remote.proxy.requests.clear()

        def cut(request, allowed=allowed):
            if sum(map(is_change, remote.proxy.requests)) > allowed:
                return Refuse(403)
            return uploads.append(request.path) if is_upload(request) else None

        remote.proxy.faults = cut
        try:
            report = wdsgen.convert(source, url, storage_options=options, **SMALL)
            break
        except WdsgenError as error:
            assert url in str(error)
        remote.proxy.faults, files = None, remote.contents()
        assert {item for item in tars(files).items() if item[0].startswith("train")} <= converted.items()
        if ".wdsgen/versions/000001.json" in files:
            assert not wdsgen.verify(url, storage_options=options).problems
        else:
            with pytest.raises(WdsgenError, match="unfinished"):
                wdsgen.Dataset(url, storage_options=options)
    assert allowed > 4 and report.reused == report.shards
    assert len(uploads) < 2 * report.shards
    assert but_manifest(remote.contents()) == but_manifest(converted)


@on(*BUCKETS)
def test_a_writer_to_a_bucket_gives_the_files_of_a_local_one(remote, latents):
    write_latents(f"{remote.url}/set", storage_options=remote.options)
    assert remote.contents() == contents(latents)


@on(*BUCKETS)
def test_an_abandoned_writer_leaves_no_part_of_a_shard_and_no_set(remote, latents):
    url = f"{remote.url}/set"
    with pytest.raises(KeyboardInterrupt), wdsgen.Writer(url, storage_options=remote.options) as writer:
        writer.write({"cls": 1})
        raise KeyboardInterrupt
    assert not tars(remote.contents())
    with pytest.raises(WdsgenError, match="unfinished"):
        wdsgen.Dataset(url, storage_options=remote.options)
    write_latents(url, storage_options=remote.options)
    assert remote.contents() == contents(latents)


@on(*BUCKETS)
def test_other_data_in_a_bucket_is_untouched(remote, source):
    remote.put("set/notes.txt", b"mine")
    remote.put("se/train.txt", b"mine")
    with pytest.raises(WdsgenError, match=r"holds other data, such as notes\.txt"):
        wdsgen.convert(source, f"{remote.url}/set", storage_options=remote.options, overwrite=True, **SMALL)
    for _ in range(2):  # its name starts both of the others
        write_latents(f"{remote.url}/s", 10, storage_options=remote.options, overwrite=True)
    assert (remote.contents(), remote.contents("se")) == ({"notes.txt": b"mine"}, {"train.txt": b"mine"})


@on(*BUCKETS)
def test_a_file_that_goes_up_in_parts_arrives_whole(remote):
    # Just over the size at which each library cuts a file up.
    data = noise(1 << 20) * (6 if remote.scheme == "gs" else 33)
    remote.proxy.faults = first(Refuse(500), when=lambda request: "partNumber=2" in request.query)
    Location(f"{remote.url}/set/big", remote.options).write(data)
    # For S3: the start, three parts, the failed one alone again, and the end.
    assert sum(map(is_change, remote.proxy.requests)) == {"s3": 6, "gs": 2}[remote.scheme]
    assert remote.contents() == {"big": data}


@on(*EVERY)
def test_a_remote_source_converts_as_a_local_one_does(remote, source, converted, tmp_path):
    url = remote.upload(source, "source")
    spoil = bad_network()
    # gcsfs waits a second or more before it tries a listing again.
    remote.proxy.faults = lambda request: spoil(request) if "Range" in request.headers else None
    wdsgen.convert(url, tmp_path / "set", storage_options=remote.options, **SMALL)
    assert unordered(contents(tmp_path / "set")) == unordered(converted)


@on("s3")
def test_a_zip_of_photographs_on_the_web_converts_to_a_bucket_without_its_secrets(remote, http, tmp_path):
    (tmp_path / "www").mkdir()
    with zipfile.ZipFile(tmp_path / "www" / "photos.zip", "w") as archive:
        for number in range(6):
            file = io.BytesIO()
            Image.fromarray(np.full((16, 24, 3), 40 * number, np.uint8)).save(file, "PNG")
            archive.writestr(f"{number}.png", file.getvalue())
            archive.writestr(f"{number}.txt", f"grey {number}")
    src = f"zip://::{http.url.replace('://', '://me:hunter2@')}/photos.zip?signature=hunter2"
    url = f"{remote.url}/set"
    report = wdsgen.convert(src, url, storage_options=remote.options, image_format="png", workers=1)
    dataset = wdsgen.Dataset(url, storage_options=remote.options)
    found = {sample["caption"]: sample["image"].unique().tolist() for sample in dataset}
    assert found == {f"grey {number}": [40 * number] for number in range(6)}
    written = b"".join(remote.contents().values()) + repr((report, dataset, dataset.origin(0))).encode()
    for secret in ("hunter2", remote.options["key"], remote.options["secret"]):
        assert secret.encode() not in written


@on("s3", "gcs")
def test_one_conversion_reads_one_kind_of_store_and_writes_to_another(remote, source, converted, s3, gcs):
    other = s3 if remote.scheme == "gs" else gcs
    options = {remote.scheme: remote.options, other.store.scheme: other.store.options}
    dest = remote.url.replace(remote.proxy.url, other.url)
    wdsgen.convert(remote.upload(source, "source"), dest, storage_options=options, **SMALL)
    root = Location(dest, options)
    written = {entry.name: (root / entry.name).read() for entry in root.files()}
    assert unordered(written) == unordered(converted)


@on(*EVERY)
def test_verify_by_url_passes_a_sound_set_and_names_a_damaged_shard(remote, latents):
    url = remote.upload(latents)
    remote.proxy.faults = bad_network()
    verdict = wdsgen.verify(url, storage_options=remote.options)
    assert (verdict.samples, verdict.problems) == (240, [])
    data = bytearray(contents(latents)["train/000001.tar"])
    data[2000] ^= 1
    remote.put("set/train/000001.tar", bytes(data))
    [problem] = wdsgen.verify(url, storage_options=remote.options).problems
    assert problem.startswith(f"{url}/train/000001.tar")


@on(*EVERY)
def test_remote_tars_are_indexed_in_place_or_elsewhere(remote, latents, tmp_path):
    url = remote.upload(latents / "train", "tars")
    index_url = tmp_path / "index" if remote.scheme == "http" else None
    wdsgen.index(url, index_url=index_url, storage_options=remote.options)
    ours, theirs = wdsgen.Dataset(latents), wdsgen.Dataset(index_url or url, storage_options=remote.options)
    assert len(theirs) == 240
    assert all(torch.equal(ours[i]["latents"], theirs[i]["latents"]) for i in (0, 100, 239))
    assert tars(remote.contents("tars")) == contents(latents / "train")


@on("s3")
def test_the_command_line_takes_storage_options_and_prints_no_secret(remote, source, capfd):
    flags = [word for pair in remote.options.items() for word in ("--storage-option", "=".join(pair))]
    url = f"{remote.url}/set"

    def run(*words):
        assert main([*words, *flags]) == 0
        out, err = capfd.readouterr()
        assert remote.options["secret"] not in out + err
        return out

    wdsgen.convert(source, url, storage_options=remote.options, **SMALL)
    assert json.loads(run("verify", url, "--json"))["samples"] == 60
    assert url in run("inspect", url)
