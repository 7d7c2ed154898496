import pytest

import wdsgen
from tests.caption_server import MODEL, caption_server, completion, failure
from tests.editing import sources
from tests.editing.sets import column
from tests.editing.sources import Item, png
from wdsgen import Dataset, WdsgenError

pytestmark = pytest.mark.filterwarnings("ignore:Pending:wdsgen.WdsgenWarning")


@pytest.fixture
def root(tmp_path):
    sources.write(
        sources.folder, tmp_path / "src", [Item("a", 10, ""), Item("b", 20, "mine"), Item("c", 30, "")]
    )
    wdsgen.convert(tmp_path / "src", tmp_path / "set")
    return tmp_path / "set"


def captions(root):
    origins, texts = column(root, "origin"), column(root, "caption")
    return [texts[key] for key in sorted(origins, key=origins.get)]


def key_of(root, origin):
    return next(key for key, one in column(root, "origin").items() if one == origin)


@pytest.mark.parametrize(
    ("existing", "second"),
    [("skip", "mine"), ("replace", "colour 20 20 20"), ("append", "mine, colour 20 20 20")],
)
def test_a_second_run_asks_nothing(root, existing, second):
    with caption_server() as server:
        wdsgen.caption(root, endpoint=server.url, model=MODEL, existing=existing)
        asked = len(server.requests)
        assert wdsgen.caption(root, endpoint=server.url, model=MODEL, existing=existing).version == 2
    assert captions(root) == ["colour 10 10 10", second, "colour 30 30 30"] and len(server.requests) == asked


def test_a_changed_picture_gets_a_new_caption_and_a_hand_caption_is_kept(root, tmp_path):
    with caption_server() as server:
        wdsgen.caption(root, endpoint=server.url, model=MODEL, existing="append", trigger="ohwx")
        wdsgen.edit(
            root, {key_of(root, "c.png"): {"caption": "by hand"}, key_of(root, "b.png"): {"image": png(80)}}
        )
        for name in "ac":
            (tmp_path / f"src/{name}.png").write_bytes(png(50 + 10 * (name == "c")))
        asked = len(server.requests)
        assert wdsgen.update(root).pending == {"caption": 2} and len(server.requests) == asked
        with pytest.raises(WdsgenError, match="--endpoint URL"):
            wdsgen.Loader(root, wdsgen.bucket_batch(1), wdsgen.decode())
        wdsgen.update(root, endpoint=server.url)
    assert captions(root) == ["ohwx, colour 50 50 50", "ohwx, mine, colour 80 80 80", "by hand"]
    stored = b"".join(path.read_bytes() for path in (root / ".wdsgen").rglob("*.json"))
    assert server.url.split("/")[2].encode() not in stored


def test_a_cut_answer_is_not_stored_and_stays_pending(root):
    with caption_server(
        lambda request: completion("a gre", "length") if request.number == 0 else None
    ) as server:
        report = wdsgen.caption(root, endpoint=server.url, model=MODEL, concurrency=1)
        assert report.pending == {"caption": 1} and "a gre" not in captions(root)
        wdsgen.update(root, endpoint=server.url)
    assert captions(root) == ["colour 10 10 10", "mine", "colour 30 30 30"] and not Dataset(root).pending


def test_a_stopped_run_goes_on(tmp_path):
    sources.write(sources.folder, tmp_path / "src", [Item(f"{i:02}", 5 * i, "") for i in range(20)])
    wdsgen.convert(tmp_path / "src", root := tmp_path / "set")
    with caption_server(
        lambda request: failure(401, "no credit") if request.number == 17 else None
    ) as server:
        with pytest.raises(WdsgenError):
            wdsgen.caption(root, endpoint=server.url, model=MODEL, concurrency=1)
        asked = len(server.requests)
        wdsgen.caption(root, endpoint=server.url, model=MODEL, concurrency=1)
    assert len(server.requests) - asked == 4
    assert captions(root) == [f"colour {5 * i} {5 * i} {5 * i}" for i in range(20)]


def test_a_hand_caption_stays_one_in_a_merged_set(root, tmp_path):
    wdsgen.edit(root, {key_of(root, "c.png"): {"caption": "by hand"}})
    with caption_server() as server:
        wdsgen.caption(root, endpoint=server.url, model=MODEL, existing="replace")
        merged = tmp_path / "merged"
        assert not wdsgen.merge([root], merged).pending
        wdsgen.caption(merged, endpoint=server.url, model=MODEL, existing="replace", trigger="ohwx")
    assert captions(merged) == ["ohwx, colour 10 10 10", "ohwx, colour 20 20 20", "by hand"]
