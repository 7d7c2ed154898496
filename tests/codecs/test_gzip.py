"""Gzipped members, against `gzip.decompress`."""

import gzip

import pytest

from wdsgen import WdsgenError
from wdsgen.codecs import fields
from wdsgen.codecs.limits import Limits

JOINED = gzip.compress(b"a red ") + gzip.compress(b"") + gzip.compress(b"cat on a mat")


@pytest.mark.parametrize("padding", [b"", bytes(100)])
@pytest.mark.parametrize("kept", [1 << 25, 4])
def test_every_stream_is_read(monkeypatch, padding, kept):
    monkeypatch.setattr(fields, "_KEPT_WHILE_MEASURING", kept)
    assert fields.decode_value("txt.gz", JOINED + padding) == gzip.decompress(JOINED).decode()


def test_the_limit_holds_for_the_streams_together():
    with pytest.raises(WdsgenError, match="--max-line-size"):
        fields.decode_value("txt.gz", JOINED, Limits(max_line_size=15))


@pytest.mark.parametrize("data", [b"", JOINED[:-1], JOINED[:-20], JOINED + b"more", JOINED[:-8] + bytes(8)])
def test_cut_or_damaged_data_is_refused(data):
    with pytest.raises(WdsgenError, match=r"txt\.gz cannot be used: its gzip data is cut or damaged"):
        fields.decode_value("txt.gz", data)
