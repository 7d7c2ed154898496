import csv
import gzip
import io
import json
import unicodedata
from collections import Counter
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.sources.text_layouts import SAVINGS, write
from wdsgen import WdsgenError
from wdsgen.codecs.limits import Limits
from wdsgen.inputs.listing import Listing
from wdsgen.inputs.paths import Finder
from wdsgen.inputs.tables import json_rows as json_module
from wdsgen.inputs.tables.csv_rows import csv_rows
from wdsgen.inputs.tables.json_rows import json_rows
from wdsgen.inputs.text import ReadOptions, Span, TextFile, decode_text, read_lines, read_text
from wdsgen.storage.location import Location

LINES = ["a café", "", "猫 😀 上", "form\x0cfeed \u2028 and \x85 stay"]
TEXT = st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff\x1a"), max_size=12)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXT, inner, max_size=3),
    max_leaves=6,
)


@pytest.fixture
def saved(tmp_path):
    return lambda content: Location(write(tmp_path, {"file": content}) / "file")


@pytest.fixture
def table(saved):
    def read(content):
        rows = csv_rows(TextFile(saved(content), ReadOptions()), ["image_path", "caption"], [], Counter())
        return [(row.number, row.fault) if row.fault else row.value for row in rows]

    return read


@pytest.mark.parametrize("saving", SAVINGS)
def test_text_is_the_same_however_it_was_saved(saved, saving):
    data = SAVINGS[saving]("\n".join(LINES) + "\n")
    assert list(read_lines(saved(data), ReadOptions())) == LINES
    assert (
        read_text(saved(data), ReadOptions()) == decode_text(data, ReadOptions()).strip() == "\n".join(LINES)
    )


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_span_gives_the_lines_that_the_whole_file_gives(saved, saving):
    file = TextFile(saved(SAVINGS[saving]("\n".join(LINES * 2) + "\n")), ReadOptions())
    rows = list(file.lines())
    assert list(file.lines(Span(rows[2].stop, rows[6].stop, 4))) == rows[3:7]


@pytest.mark.parametrize(
    "text", ["ÁÉ", "it\u2019s", "!!??", "한국어 캡션", "\x1b[0m red", "1girl, ^_^, >_<, @_@", "é"]
)
@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("named", [None, "latin-1"])
def test_a_short_caption_is_never_taken_for_another_encoding(text, saved_as, named):
    assert decode_text(text.encode(saved_as), ReadOptions(encoding=named)) == text


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-16", "gbk", "cp1252"])
@pytest.mark.parametrize("start", ["plain\n" * 20_000, "éé\n" * 20_001], ids=["ascii", "accents"])
def test_a_long_file_is_read_whatever_its_start_shows(saved, saved_as, start):
    text = start + "un café à Zürich"
    reading = ReadOptions(encoding=None if saved_as.startswith("utf") else saved_as)
    assert read_text(saved(text.encode(saved_as)), reading) == text


def test_joined_files_lose_the_mark_at_their_seam(saved):
    assert read_text(saved("a\n".encode("utf-8-sig") + "b\n".encode("utf-8-sig")), ReadOptions()) == "a\nb"


def test_a_legacy_encoding_is_named_and_never_guessed(saved):
    file = saved(b"fine\nit\x92s\n")
    with pytest.raises(WdsgenError, match=r"file, line 2: .*UTF-8.*0x92.*--encoding"):
        read_text(file, ReadOptions())
    assert read_text(file, ReadOptions(encoding="cp1252")) == "fine\nit\u2019s"


@pytest.mark.parametrize("saved_as", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_an_encoding_given_for_one_file_does_not_garble_the_others(saved, saved_as):
    assert read_text(saved("café Á".encode(saved_as)), ReadOptions(encoding="cp1252")) == "café Á"


@pytest.mark.parametrize("encoding", ["shift_jis", "gbk", "utf-16-be"])
def test_multibyte_encodings_are_read_when_named(saved, encoding):
    assert read_text(saved("表\n猫".encode(encoding)), ReadOptions(encoding=encoding)) == "表\n猫"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(b"a cat", mtime=0), "is not text"),
        (b"a cat\n" * 200 + bytes(50), "line 201: it has zero bytes"),
        ("a cat".encode("utf-16")[:-1], "is not text, or is cut"),
    ],
)
def test_what_is_not_text_is_refused(saved, data, message):
    with pytest.raises(WdsgenError, match=message):
        read_text(saved(data), ReadOptions())


def test_a_line_past_the_limit_is_refused_with_the_option(saved):
    reading = ReadOptions(Limits(max_line_size=10))
    assert read_text(saved("x" * 10 + "\r\ny"), reading) == "x" * 10 + "\ny"
    with pytest.raises(WdsgenError, match=r"line 2: .* 10 B \(--max-line-size\)"):
        read_text(saved("a\n" + "x" * 11), reading)
    with pytest.raises(WdsgenError, match=r"item 3: .*--max-line-size"):
        list(json_rows(TextFile(saved(json.dumps(["12345", "12345", "x" * 11])), reading)))


@given(
    st.lists(VALUES, max_size=6), st.sampled_from([None, 2]), st.sampled_from(list(SAVINGS)), st.booleans()
)
def test_an_array_streams_to_what_json_loads_gives(tmp_path_factory, values, indent, saving, escaped):
    data = SAVINGS[saving](json.dumps(values, indent=indent, ensure_ascii=escaped))
    file = TextFile(
        Location(write(tmp_path_factory.getbasetemp(), {"a.json": data}) / "a.json"), ReadOptions()
    )
    with mock.patch.object(json_module, "_CHUNK", 3):
        rows = list(json_rows(file))
        assert [row.value for row in rows] == values
        for row, start in zip(rows, [file.start, *(row.stop for row in rows)], strict=False):
            assert list(json_rows(file, Span(start, row.stop, row.number))) == [row]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"a": 1}, {"a": 2}', "is cut"),
        ('[{"a": 1}, {"a": "tw', "item 2: it is not valid JSON"),
        ("[{'a': 1}]", "item 1: it is not valid JSON .*double quotes"),
    ],
)
def test_a_broken_array_is_refused(saved, text, message):
    with pytest.raises(WdsgenError, match=message):
        list(json_rows(TextFile(saved(text), ReadOptions())))


def test_a_broken_json_line_spoils_no_other(saved):
    rows = list(json_rows(TextFile(saved('{"a": 1}\n{"a": \n{"a": 3}'), ReadOptions())))
    assert [row.value for row in rows] == [{"a": 1}, None, {"a": 3}]
    assert [bool(row.fault) for row in rows] == [False, True, False]


@pytest.mark.parametrize(
    "text",
    [
        'image_path,caption\na.jpg,"red, round; ripe"\nb.jpg,NA\n',
        'image_path;caption\na.jpg;"red, round; ripe"\nb.jpg;NA\n',
        "image_path\tcaption\na.jpg\tred, round; ripe\nb.jpg\tNA\n",
        'sep=;\n"image_path";"caption"\n"a.jpg";"red, round; ripe"\n"b.jpg";"NA"\n',
        ' Image Path , CAPTION \na.jpg , "red, round; ripe" \nb.jpg, NA\n',
        'ImagePath,Caption,,\n\n,,,\na.jpg,"red, round; ripe",,\n \nb.jpg,NA,,\n\n',
        'My "set", v2\n\nimage_path,caption\na.jpg,"red, round; ripe"\nimage_path,caption\nb.jpg,NA\n',
        ',caption,image_path\n0,"red, round; ripe",a.jpg\n1,NA,b.jpg\n',
    ],
)
def test_a_table_is_the_same_however_it_was_typed(table, text):
    assert table(text) == [
        {"image_path": "a.jpg", "caption": "red, round; ripe"},
        {"image_path": "b.jpg", "caption": "NA"},
    ]


@given(st.lists(TEXT | st.text('",;\n a', max_size=6), max_size=5), st.sampled_from(",;\t"))
def test_a_table_gives_back_what_the_csv_module_wrote(tmp_path_factory, texts, delimiter):
    buffer = io.StringIO()
    csv.writer(buffer, delimiter=delimiter).writerows([("file", "caption"), *(("a", text) for text in texts)])
    path = write(tmp_path_factory.getbasetemp(), {"a.csv": buffer.getvalue()}) / "a.csv"
    rows = csv_rows(TextFile(Location(path), ReadOptions()), ["file"], [], Counter())
    assert [row.value["caption"] for row in rows] == [text.strip() for text in texts]


def test_a_stray_quote_or_comma_spoils_only_its_own_row(table):
    first, second, third, last = table('image_path,caption\na,"open\nb,fine\nc,red, round\nd,"ok"\n')
    assert first[0] == 2 and "quotes" in first[1]
    assert third[0] == 4 and "3 cells where the header has 2" in third[1]
    assert [second["caption"], last["caption"]] == ["fine", "ok"]


def test_a_cell_may_be_longer_than_the_csv_module_allows(table):
    assert table(f"image_path,caption\na,{'x' * 200_000}\n")[0]["caption"] == "x" * 200_000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Title\nfile;caption\na;b\n", "no header with image_path and caption.*'file', 'caption'"),
        ("", "is empty"),
        ("image_path,caption,Caption\n", "two columns are named caption"),
    ],
)
def test_a_bad_header_is_refused_with_what_it_has(table, text, message):
    with pytest.raises(WdsgenError, match=message):
        table(text)


def test_a_listed_path_is_found_however_it_was_written(tmp_path):
    decomposed = unicodedata.normalize("NFD", "é.jpg")
    write(tmp_path, {f"set/sub/{decomposed}": "", "set/a.JPG": "", "set/.x/b.jpg": "", "c.jpg": ""})
    finder = Finder(Listing(tmp_path / "set"))
    for path in ("sub/é.jpg", "sub\\é.jpg", ".\\sub\\\\É.jpg", f"{tmp_path}/set/sub/é.jpg"):
        assert finder.file(path).name == f"sub/{decomposed}"
    assert finder.file("..\\a.jpg", "sub").name == "a.JPG"
    assert finder.file(".x/b.jpg").name == ".x/b.jpg"
    assert Finder(Listing(tmp_path / "set/a.JPG")).file("../c.jpg").name == "../c.jpg"
    assert not any(finder.file(path) for path in ("sub", "b.jpg", "x" * 300, "a\0", "a.JPG/b"))


def test_a_path_that_fits_two_files_finds_neither(tmp_path):
    write(tmp_path, {"ab.jpg": "", "AB.jpg": ""})
    if len(list(tmp_path.iterdir())) == 1:
        pytest.skip("this file system ignores letter case")
    finder = Finder(Listing(tmp_path))
    assert finder.file("AB.jpg").name == "AB.jpg"
    assert finder.file("Ab.jpg") is None
