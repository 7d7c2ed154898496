import json

import fsspec
import pytest

import wdsgen
from tests.sources.text_layouts import SAVINGS, captions, jsonl, skipped, stored, tars
from wdsgen import WdsgenError

ROWS = [
    {"prompt": f"a café, № {i}", "tag": None, "include": [{"count": i}, [1, "a", 2.5]], "id": 2**60 + i}
    for i in range(40)
]


def in_order(dest, split="train", size=5):
    loader = wdsgen.Loader(
        dest, wdsgen.bucket_batch(size, tail="short"), wdsgen.decode(), split=split, shuffle=False
    )
    return list(loader)


def test_text_files_become_splits_and_blank_lines_are_counted(convert):
    report, dest = convert({"train.txt": "a cat\n\n  NA \na cat\n", "test.txt": "None", "README.md": "About"})
    assert (report.kind, report.samples) == ("prompts", {"train": 3, "test": 1})
    assert captions(dest) == {
        "train.txt, line 1": "a cat",
        "train.txt, line 3": "NA",
        "train.txt, line 4": "a cat",
    }
    assert captions(dest, "test") == {"test.txt, line 1": "None"}
    assert report.counts == {"blank lines skipped": 1, "other files ignored": 1}


def test_repeated_prompts_each_have_their_own_group(convert):
    [batch] = in_order(convert({"train.txt": "a cat\n" * 5})[1])
    assert len(set(batch["group"].tolist())) == 5


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("train.jsonl", jsonl(ROWS)),
        ("train_metadata.jsonl", jsonl(ROWS)),
        ("train.json", jsonl(ROWS)),
        ("train.json", json.dumps(ROWS)),
        ("train.json", json.dumps(ROWS, indent=2, ensure_ascii=False)),
        ("train.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
    ],
    ids=["jsonl", "metadata", "lines", "array", "indented array", "indented objects"],
)
def test_every_other_key_is_kept_unchanged_and_in_order(convert, name, text):
    report, dest = convert({name: text}, shard_size=20_000)
    [batch] = in_order(dest, size=len(ROWS))
    assert report.shards > 1
    assert [{"prompt": c} | meta for c, meta in zip(batch["caption"], batch["meta"], strict=True)] == ROWS
    assert not any("prompt" in meta for meta in batch["meta"])


@pytest.mark.parametrize("name", ["train.txt", "train.jsonl", "train.json"])
def test_how_a_file_was_saved_changes_no_byte_of_the_shards(convert, name):
    lines = "".join(f"{row['prompt']}\n" for row in ROWS)
    text = {"train.txt": lines, "train.jsonl": jsonl(ROWS), "train.json": json.dumps(ROWS, indent=1)}[name]
    clean = tars(convert({name: text}, shard_size=40_000)[1])
    for saving, save in SAVINGS.items():
        assert tars(convert({name: save(text)}, saving, shard_size=40_000)[1]) == clean, saving


def test_either_split_may_be_absent_and_a_lone_file_is_train(convert):
    assert convert({"test.txt": "a\nb"})[0].samples == {"test": 2}
    assert convert({"test.txt": "a\nb"}, "lone", "test.txt")[0].samples == {"train": 2}


def test_splits_of_text_and_of_json_have_the_same_fields(convert):
    _, dest = convert({"train.txt": "a", "test.jsonl": jsonl([{"Prompt": "b"}, "c"])})
    assert list(stored(dest).values()) == [{"caption.txt": b"a", "json": b"{}"}]
    assert list(stored(dest, "test").values()) == [{"caption.txt": c, "json": b"{}"} for c in (b"b", b"c")]


def test_rows_with_no_prompt_are_skipped_and_counted(convert):
    rows = [
        {"prompt": "a"},
        {"tag": {"prompt": "nested"}},
        {"prompt": None},
        {"prompt": " "},
        {"prompt": "null"},
    ]
    report, dest = convert({"train.jsonl": jsonl(rows) + "\n"})
    assert sorted(captions(dest).values()) == ["a", "null"]
    assert report.counts == {"rows without a prompt skipped": 3, "blank lines skipped": 1}


def test_prompts_under_another_key_are_found_by_the_option_that_the_error_names(convert):
    files = {"train.jsonl": jsonl([{"text": "a cat", "id": 1}])}
    with pytest.raises(WdsgenError, match=r"no row has a prompt.*'text', 'id'.*--prompt-key"):
        convert(files)
    assert list(captions(convert(files, prompt_key="text")[1]).values()) == ["a cat"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"prompt": "cu', "not valid JSON"),
        (b'{"prompt": [1]}', "must be text"),
        (b'"it\x92s"', "--encoding"),
    ],
)
def test_a_bad_row_stops_with_its_line_or_is_skipped_alone(convert, line, cause):
    files = {"train.jsonl": b'{"prompt": "a"}\n' + line + b'\n{"prompt": "c"}\n'}
    with pytest.raises(WdsgenError, match=rf"train.jsonl, line 2: .*{cause}"):
        convert(files)
    report, dest = convert(files, on_error="skip")
    assert sorted(captions(dest).values()) == ["a", "c"]
    assert report.skipped == 1 and list(skipped(dest)) == ["train.jsonl, line 2"]


def test_the_encoding_option_reads_a_legacy_file(convert):
    _, dest = convert({"train.json": b'[{"prompt": "it\x92s"}, {"prompt": "\xe9"}]'}, encoding="cp1252")
    assert captions(dest) == {"train.json, item 1": "it\u2019s", "train.json, item 2": "é"}


@pytest.mark.parametrize(
    ("files", "options", "message"),
    [
        ({"train.txt": "a", "train.jsonl": "{}"}, {}, "both train.jsonl and train.txt"),
        ({"train.txt": "\n\n"}, {}, "train.txt has no prompts"),
        ({"train.txt": "a\n" + "x" * 2000}, {"max_line_size": "1KB"}, "line 2: .*--max-line-size"),
        ({"a.csv": "prompt,tag\na,b"}, {"src": "a.csv", "kind": "prompts"}, "is a table"),
        ({"notes.txt": "to do"}, {}, "no known layout"),
    ],
)
def test_what_cannot_be_taken_as_prompts_is_refused(convert, files, options, message):
    with pytest.raises(WdsgenError, match=message):
        convert(files, **options)


def test_a_remote_file_gives_the_shards_of_a_local_one(convert, tmp_path):
    fsspec.filesystem("memory").pipe("/prompts/train.jsonl", jsonl(ROWS).encode("utf-16"))
    wdsgen.convert("memory://prompts", tmp_path / "remote", workers=1, shard_size=40_000)
    assert tars(tmp_path / "remote") == tars(convert({"train.jsonl": jsonl(ROWS)}, shard_size=40_000)[1])


def test_the_real_prompt_lists_come_back_in_order(shared_data, tmp_path):
    for name in ("ocr", "geneval"):
        wdsgen.convert(shared_data / "prompts" / name, tmp_path / name, workers=1)
    lines = (shared_data / "prompts/ocr/test.txt").read_text().split("\n")
    found = [caption for batch in in_order(tmp_path / "ocr", "test", 500) for caption in batch["caption"]]
    assert len(found) == 1018 and found == [line.strip() for line in lines]
    rows = (shared_data / "prompts/geneval/test_metadata.jsonl").read_text().splitlines()
    assert [
        meta | {"prompt": caption}
        for batch in in_order(tmp_path / "geneval", "test", 500)
        for caption, meta in zip(batch["caption"], batch["meta"], strict=True)
    ] == list(map(json.loads, rows))
