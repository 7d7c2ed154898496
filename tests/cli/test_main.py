import contextlib
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import wdsgen
from wdsgen.cli import terminal

ROOT = Path(__file__).parents[2]


def python(*arguments, env=None, **options):
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
    return subprocess.Popen([sys.executable, *map(str, arguments)], env=variables, **options)


def test_help_inspect_and_verify_answer_without_torch(sets):
    script = """if True:
        import sys
        from wdsgen.cli.app import command
        from wdsgen.cli.main import main
        lines = [[], *([name, "--help"] for name in command().commands)]
        lines += [[name, sys.argv[1]] for name in ("inspect", "verify")]
        sys.exit(any(map(main, lines)) or "torch" in sys.modules)
    """
    process = python("-c", script, sets / "latents", stdout=subprocess.PIPE, text=True)
    assert "--max-text-tokens" in process.communicate()[0]
    assert process.returncode == 0


def test_version(run):
    assert run("--version") == (0, f"wdsgen {wdsgen.__version__}\n", "")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("convert nothing out", 1, "nothing does not exist"),
        ("convert nothing", 2, "Missing SRC or DEST"),
        ("convert a b --workers many", 2, "--workers"),
        ("convert a b --shard-size big", 1, "256MB"),
        ("convert a b --shardsize 1MB", 2, "--shard-size"),
        ("convrt a b", 2, "wdsgen --help"),
        ("encode a b", 1, "--vae"),
        ("index nothing", 1, "nothing"),
        ("inspect nothing", 1, "is not a wdsgen set"),
        ("inspect nothing --world-size 2", 1, "--batch-size"),
        ("verify nothing", 1, "is not a wdsgen set"),
        ("preview nothing -o sheet.pdf", 1, ".png"),
        ("preview nothing --dropout 2", 2, "--dropout"),
    ],
)
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_bad_input_gets_one_line_and_a_status(run, line, status, message, form):
    result = run(*line.split(), *form)
    assert (result.status, result.out) == (status, "")
    assert result.err.startswith("error: ") and result.err.count("\n") == 1
    assert message in result.err
    assert not os.listdir()


def test_a_warning_is_one_line(run, sets):
    result = run("convert", sets / "sources/prompts/train.jsonl", "out", "--split", "train=0.9999,val=0.0001")
    warnings = [line for line in result.err.splitlines() if not line.startswith("Converting: ")]
    assert result.status == 0
    assert len(warnings) == 1 and warnings[0].startswith("warning: No sample fell to the val split")


def test_names_stay_text(run):
    name = "[bold]x[-bold] :smile: \x1b[2J\u202e" + os.fsdecode(b"\xff")
    Path("prompts.txt").write_text("a cat\n")
    shown = r"[bold]x[-bold] :smile: \x1b[2J\u202e\xff"
    for arguments in (
        ["convert", name, "out"],
        ["verify", "a", name],
        ["convert", "prompts.txt", name],
        ["inspect", name],
        ["verify", name],
    ):
        result = run(*arguments)
        assert shown[:23] in result.out + result.err and "\x1b" not in result.out + result.err
    assert shown in result.out
    assert run("inspect", name, "--json").json["url"].endswith(name)


def test_an_ascii_terminal_gets_ascii(sets, tmp_path):
    (tmp_path / "café").symlink_to(sets / "latents")
    process = python(
        "-m", "wdsgen", "inspect", tmp_path / "café", env={"PYTHONIOENCODING": "ascii"}, stdout=-1
    )
    out = process.communicate()[0].decode("ascii")
    assert process.returncode == 0
    assert "12x8" in out and r"caf\xe9" in out


def test_a_terminal_gets_a_bar_and_the_json_stays_clean(sets):
    ours, theirs = pty.openpty()
    arguments = ("-m", "wdsgen", "verify", sets / "latents", "--json")
    process = python(*arguments, env={"TERM": "xterm"}, stdout=subprocess.PIPE, stderr=theirs)
    os.close(theirs)
    screen = b""
    with open(ours, "rb", 0) as file, contextlib.suppress(OSError):  # a closed terminal reads as an error
        while data := file.read(4096):
            screen += data
    assert process.communicate()[0].startswith(b'{\n  "shards"')
    assert b"Verifying" in screen and b"100%" in screen and b"\x1b[" in screen


def test_a_log_gets_few_lines_however_long_the_work(capsys, monkeypatch):
    second = 0
    monkeypatch.setattr(terminal, "monotonic", lambda: second)
    monkeypatch.setenv("TERM", "dumb")
    with terminal.progress("Working") as progress:
        for second in range(3601):
            progress(second, 3600)
        progress(3600, 3600)
    lines = capsys.readouterr().err.splitlines()
    assert 10 < len(lines) < 20
    assert (lines[0], lines[-1]) == ("Working: 0% after 5.0 s", "Working: 100% after 1 h 0 min")


def test_ctrl_c_says_how_to_go_on_and_that_works(run, sets, monkeypatch):
    def interrupt(done, total):
        if done > total / 2:
            signal.default_int_handler(signal.SIGINT, None)

    arguments = ("convert", sets / "sources/photos", "out", "--shard-size", "40KB", "--workers", "1")
    with monkeypatch.context() as patch:
        patch.setattr(terminal, "_log_lines", lambda doing: interrupt)
        stopped = run(*arguments)
    assert (stopped.status, stopped.out) == (130, "")
    assert stopped.err.startswith("stopped: Run the same command again")
    assert "unfinished" in run("inspect", "out").err
    resumed = run(*arguments)
    assert "96 samples" in resumed.out and "kept from an earlier run" in resumed.out
