import bz2
import gzip
import io
import lzma
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wdsgen import WdsgenError
from wdsgen.codecs.limits import Limits
from wdsgen.format import tar

FORMATS = [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]
payloads = st.one_of(st.binary(max_size=40), st.sampled_from([511, 512, 513, 1024]).map(bytes))
fields = st.dictionaries(st.sampled_from(["jpg", "txt", "latents.npy", "a.b.c"]), payloads, min_size=1)


def pack(members, format=tarfile.PAX_FORMAT, **options):
    """Members are (name, bytes), or a `TarInfo` of something that is no file."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=format, **options) as archive:
        for member in members:
            if isinstance(member, tarfile.TarInfo):
                archive.addfile(member)
                continue
            info = tarfile.TarInfo(member[0])
            info.size, info.mtime = len(member[1]), 1700000000.25  # a fraction takes a PAX record
            archive.addfile(info, io.BytesIO(member[1]))
    return buffer.getvalue()


def special(name, kind):
    info = tarfile.TarInfo(name)
    info.type, info.linkname = kind, "" if kind == tarfile.DIRTYPE else "a.txt"
    return info


def read(data, limits=None):
    stream = tar.decompressed(io.BufferedReader(io.BytesIO(data)))
    return list(tar.read_records(stream, "x.tar", limits or Limits()))


@given(st.from_regex(r"[a-z0-9_./-]{1,100}", fullmatch=True), st.integers(0, 2**32))
def test_our_headers_are_those_of_tarfile(name, size):
    info = tarfile.TarInfo(name)
    info.size = size
    ours = tarfile.TarInfo.frombuf(tar.header(name.encode(), size), "ascii", "strict")
    assert ours.get_info() | {"chksum": 0} == info.get_info() | {"chksum": 0}


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data())
def test_records_hold_what_tarfile_packed_and_say_where_it_lies(format, data):
    longest = 20 if format == tarfile.USTAR_FORMAT else 150
    folders = st.sampled_from(["", "./", "v1.0/", "d" * 90 + "/"])
    keys = st.builds(str.__add__, folders, st.text("ab 1é猫", min_size=1, max_size=longest))
    samples = data.draw(st.dictionaries(keys, fields, max_size=4))
    members = [(f"{key}.{name}", value) for key in samples for name, value in samples[key].items()]
    packed = pack([special("folder", tarfile.DIRTYPE), *members], format)

    records = read(packed)

    assert [(record.key, record.members) for record in records] == list(samples.items())
    with tarfile.open(fileobj=io.BytesIO(packed)) as archive:
        for record in records:
            assert packed[record.offset :].startswith(b"".join(record.raw))
            for name, start in record.starts.items():
                assert record.offset + start == archive.getmember(f"{record.key}.{name}").offset_data


@pytest.mark.parametrize("compress", [gzip.compress, bz2.compress, lzma.compress])
def test_compressed_tars_are_read_and_refused_when_cut(compress):
    packed = compress(pack([("a.txt", b"cat"), ("b.txt", b"dog")]))
    assert [record.members for record in read(packed)] == [{"txt": b"cat"}, {"txt": b"dog"}]
    with pytest.raises(WdsgenError, match=r"x\.tar"):
        read(packed[:-6])


def test_real_tars_are_read_as_tarfile_reads_them(shared_data):
    for name in ("sample.tgz", "compressed.tar"):
        path = shared_data / "tars" / name
        with tarfile.open(path) as archive:
            expected = {info.name: archive.extractfile(info).read() for info in archive if info.isfile()}
        records = read(path.read_bytes())
        assert {f"{r.key}.{field}": data for r in records for field, data in r.members.items()} == expected


def test_clutter_is_passed_over_and_counted_even_inside_a_sample():
    clutter = ["._a.jpg", ".DS_Store", "__MACOSX/a.jpg", "d/.ipynb_checkpoints/a-checkpoint.jpg", "README"]
    members = [("a.JPG", b"1"), *((name, b"junk") for name in clutter), ("a.txt", b"2"), ("._b", b"")]
    packed = pack(members, pax_headers={"comment": "a global header, as git writes"})
    (record,) = read(packed)
    assert (record.key, record.members) == ("a", {"jpg": b"1", "txt": b"2"})
    assert record.ignored == len(clutter) + 1
    assert b"".join(record.raw)[record.starts["txt"]] == ord("2")


@pytest.mark.parametrize("format", FORMATS)
def test_a_cut_anywhere_is_an_error_and_yields_no_partial_sample(format):
    whole = {"jpg": b"x" * 600, "txt": b"cat"}
    packed = pack([(f"{key}.{name}", whole[name]) for key in "ab" for name in whole], format)
    end = packed.rindex(b"cat") + 2 * tar.BLOCK
    for size in [*range(0, end, tar.BLOCK), *range(1, end, 97)]:
        with pytest.raises(WdsgenError, match=r"x\.tar: it is cut"):
            for record in tar.read_records(io.BytesIO(packed[:size]), "x.tar", Limits()):
                assert record.members == whole


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ([("a.jpg", b""), ("a.JPG", b"")], "'a' has jpg twice"),
        ([special("b.txt", tarfile.SYMTYPE)], "'b.txt' is a link.*--dereference"),
        ([special("b.txt", tarfile.LNKTYPE)], "'b.txt' is a link.*--hard-dereference"),
    ],
)
def test_tars_that_would_lose_data_are_refused_with_the_cure(members, message):
    with pytest.raises(WdsgenError, match=message):
        read(pack(members))


def test_members_that_lie_apart_are_an_error_of_their_own_kind():
    with pytest.raises(tar.NotAdjacentError, match=r"x\.tar: .*'a' are not adjacent.*--sort=name"):
        read(pack([("a.jpg", b""), ("b.jpg", b""), ("a.txt", b"")]))


def test_a_zeroed_header_is_not_taken_for_the_end():
    packed = bytearray(pack([("a.txt", b"1"), ("b.txt", b"2")], tarfile.USTAR_FORMAT))
    packed[1024:1536] = bytes(512)
    with pytest.raises(WdsgenError, match="data follows the end mark at byte 1,024"):
        read(bytes(packed))


def test_a_file_that_is_no_tar_is_called_so():
    with pytest.raises(WdsgenError, match="not a tar"):
        read(b"<html>Sign in</html>" * 100)


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_an_absurd_size_is_refused_by_the_limit_or_else_as_a_cut(format):
    info = tarfile.TarInfo("a.npy")
    info.size = 10**13  # too large for octal digits
    packed = info.tobuf(format) + tar.END
    with pytest.raises(WdsgenError, match=r"claims 10\.0 TB.*--max-array-size"):
        read(packed)
    with pytest.raises(WdsgenError, match="cut inside"):
        read(packed, Limits(max_array_size=10**14))
