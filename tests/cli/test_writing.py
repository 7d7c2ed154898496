import json
import shlex
import shutil
import tarfile
from pathlib import Path

import torch

import wdsgen
from wdsgen.jobs.report import Report


def tars(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*.tar")}


def test_the_command_writes_what_the_function_does(run, sets):
    source = sets / "sources/latents"
    flags = "--shard-size 100KB --no-shuffle --dtype float32 --split train=0.8,val=0.2 --max-text-tokens 8"
    report = run(
        "convert", source, "ours", "--null", source / "null.pt", *flags.split(), "--workers=1", "--json"
    ).json
    options = {"shard_size": 100_000, "shuffle": False, "dtype": torch.float32, "max_text_tokens": 8}
    wdsgen.convert(
        source, "theirs", null=source / "null.pt", split={"train": 0.8, "val": 0.2}, workers=1, **options
    )
    written = tars("ours")
    assert written == tars("theirs")
    assert report["kind"] == "latent-shards" and sum(report["samples"].values()) == 166
    assert (report["shards"], report["size"]) == (len(written), sum(map(len, written.values())))


def test_several_sources_make_one_set(run, sets):
    files = [sets / "sources/latents" / name for name in ("0.pt", "1.pt")]
    assert run("convert", *files, "out", "--workers", "1", "--json").json["samples"] == {"train": 166}


def test_the_summary_ends_with_a_command_that_works(run, sets):
    result = run("convert", sets / "sources/prompts", "my set", "--workers", "1")
    assert "80 samples" in result.out and "train: 64, test: 16" in result.out and "from prompts" in result.out
    assert "100%" in result.err and "100%" not in result.out
    program, *arguments = shlex.split(result.out.splitlines()[-1].removeprefix("Next: "))
    assert program == "wdsgen" and run(*arguments).status == 0


def test_a_flag_of_another_source_is_refused(run, sets):
    result = run("convert", sets / "sources/prompts", "out", "--max-text-tokens", "9")
    assert result.status == 1 and "no option --max-text-tokens" in result.err


def test_a_bad_file_is_named_or_else_counted_and_listed(run, sets):
    shutil.copytree(sets / "sources/photos", "photos")
    Path("photos/7.jpg").write_bytes(b"")
    stopped = run("convert", "photos", "out")
    assert stopped.status == 1 and "7.jpg" in stopped.err and "--on-error skip" in stopped.err
    out = run("convert", "photos", "out", "--on-error", "skip").out
    line = next(line for line in out.splitlines() if "skipped: 1" in line)
    assert json.loads(Path(line.split("listed in ")[1]).read_text())["origin"] == "7.jpg"


def test_encode_gets_its_own_flags_and_those_of_a_conversion(run, monkeypatch):
    calls = []

    def encode(*arguments, progress, **options):
        calls.append((arguments, options))
        return Report("folder", "b", {"train": 1}, 1, 10)

    monkeypatch.setattr(wdsgen, "encode", encode)
    line = "encode a b --from folder --vae v --size 64x32 --no-keep-images --replace A=b --seed 0"
    assert run(*line.split(), "--storage-option", "anon=true").status == 0
    options = {"kind": "folder", "vae": "v", "size": "64x32", "keep_images": False, "replace": ["A=b"]}
    assert calls == [((["a"], "b"), options | {"seed": 0, "storage_options": {"anon": True}})]


def test_index_makes_other_tars_a_set(run, sets):
    Path("tars").mkdir()
    with tarfile.open("tars/0.tar", "w") as tar:
        for name in ("0.jpg", "0.txt", "1.jpg", "1.txt"):
            tar.add(sets / "sources/photos" / name, name)
    before = tars("tars")
    report = run("index", "tars", "--index-url", "index", "--split", "val", "--json").json
    assert report["samples"] == {"val": 2}
    assert tars("tars") == before and not Path("tars/.wdsgen").exists()
    assert "caption" in run("inspect", "index").out
    assert run("preview", "index", "--batch-size", "2").status == 0


def test_verify_names_each_faulty_shard_and_fails(run, sets):
    shutil.copytree(sets / "latents", "set")
    assert "is sound: 166 samples" in run("verify", "set").out
    first, second, *_ = sorted(Path("set/train").iterdir())
    first.unlink()
    second.write_bytes(second.read_bytes()[:-2048])
    result = run("verify", "set")
    assert result.status == 1 and "2 faulty files" in result.out
    assert first.name in result.err and second.name in result.err
    result = run("verify", "set", "--json")
    assert result.status == 1 and len(json.loads(result.out)["problems"]) == 2
