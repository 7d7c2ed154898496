"""On S3, a lost answer does no harm, and no upload is left open."""

from itertools import count

import pytest

import wdsgen
from tests.servers import Lose, Refuse
from tests.storage.helpers import noise, on, write_latents
from wdsgen.storage import multipart
from wdsgen.storage.location import Location

pytestmark = on("minio")
DATA = noise(1 << 20) * 11


@pytest.fixture(autouse=True)
def smallest_parts(monkeypatch):
    for name in ("PART", "COPIED_PART"):
        monkeypatch.setattr(multipart, name, 5 << 20)


def call(remote, method, **parameters):
    bucket = remote.url.split("/")[2]
    return remote.proxy.store.filesystem().call_s3(method, Bucket=bucket, **parameters)


def open_uploads(remote):
    return call(remote, "list_multipart_uploads").get("Uploads", [])


def at(number, fault):
    numbers = count()
    return lambda request: fault if next(numbers) == number else None


def write_and_move(remote, name):
    file = Location(f"{remote.url}/set/new", remote.options)
    file.write(DATA)
    file.move_to(file.parent / name)
    return file.parent / name


def test_a_large_file_is_written_and_moved_whichever_answer_is_lost(remote):
    write_and_move(remote, "moved").remove()
    requests = len(remote.proxy.requests)
    assert sum("partNumber" in request.query for request in remote.proxy.requests) == 6
    for number in range(requests):
        remote.proxy.faults = at(number, Lose())
        moved = write_and_move(remote, str(number))
        remote.proxy.faults = None
        assert (remote.contents() == {str(number): DATA}, open_uploads(remote)) == (True, []), number
        moved.remove()


def test_a_set_is_written_and_changed_once_whichever_answer_is_lost(remote):
    def change(url):
        write_latents(url, 6, storage_options=remote.options)
        first = wdsgen.ls(url, limit=1, storage_options=remote.options)[0]["key"]
        return wdsgen.remove(url, keys=[first], storage_options=remote.options)

    expected = change(f"{remote.url}/whole")
    changes = sum(request.method not in ("GET", "HEAD") for request in remote.proxy.requests)
    for number in range(changes):
        lose = at(number, Lose())
        remote.proxy.faults = lambda request, lose=lose: (
            (request.method not in ("GET", "HEAD") and lose(request)) or None
        )
        report = change(f"{remote.url}/{number}")
        assert (report.version, report.samples) == (expected.version, {"train": 5})
        assert not wdsgen.verify(f"{remote.url}/{number}", storage_options=remote.options).problems


@pytest.mark.parametrize("is_copy", [False, True])
@pytest.mark.parametrize("step", ["partNumber=2", "complete"])
def test_a_refused_upload_is_aborted(remote, step, is_copy):
    def refuse(request):
        is_step = step in request.query or (
            (step, request.method) == ("complete", "POST") and "uploadId" in request.query
        )
        is_file = request.path.endswith("moved" if is_copy else "new")
        return Refuse(403, body=b"<Error><Code>AccessDenied</Code></Error>") if is_step and is_file else None

    remote.proxy.faults = refuse
    with pytest.raises(wdsgen.WdsgenError):
        write_and_move(remote, "moved")
    assert open_uploads(remote) == []


def test_writing_a_file_again_removes_what_a_killed_run_left_of_it_alone(remote):
    keys = [f"{remote.url.split('/', 3)[3]}/set/{name}" for name in ("new", "newer")]
    uploads = [call(remote, "create_multipart_upload", Key=key)["UploadId"] for key in keys]
    write_and_move(remote, "moved")
    assert [upload["Key"] for upload in open_uploads(remote)] == keys[1:]
    call(remote, "abort_multipart_upload", Key=keys[1], UploadId=uploads[1])
