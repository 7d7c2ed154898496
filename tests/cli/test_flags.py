from collections.abc import Sequence
from dataclasses import dataclass, fields

import pytest
import typer
from typer.testing import CliRunner

from wdsgen import WdsgenError
from wdsgen.cli import flags
from wdsgen.cli.app import command
from wdsgen.conversion.settings import Settings
from wdsgen.encoding.options import EncodeOptions
from wdsgen.runtime.options import option
from wdsgen.sources.kinds import KINDS


@dataclass
class First:
    count: int = option(3, "Of [bold] things.")
    shared: Sequence[str] = option((), "One meaning.")
    eager: bool = option(True, "On unless told.")


@dataclass
class Second:
    shared: Sequence[str] | None = option(None, "Another meaning.")
    share: float | None = option(None, "A number.")
    anything: object = option(None, "Text.")


def invoke(*arguments):
    received = {}

    @flags.with_options({"--from first": fields(First), "--from second": fields(Second)})
    def work(**options):
        received.update(flags.given(options))

    app = typer.Typer(rich_markup_mode="rich")
    app.command()(work)
    return received, CliRunner().invoke(app, arguments, env={"COLUMNS": "200"})


def test_only_the_flags_that_were_given_are_passed_on_and_have_their_types():
    assert invoke()[0] == {}
    line = "--count 0 --shared a --shared b --no-eager --share 0.5 --anything 7"
    expected = {"count": 0, "shared": ["a", "b"], "eager": False, "share": 0.5, "anything": "7"}
    assert invoke(*line.split())[0] == expected


def test_help_gives_defaults_and_each_meaning_of_a_shared_flag():
    text = invoke("--help")[1].output
    for part in ("Of [bold] things. Default: 3.", "first, second", "first: One meaning.", "second: Another"):
        assert part in text


def test_sources_cannot_share_a_flag_with_two_types():
    @dataclass
    class Third:
        count: str = option("", "Text.")

    with pytest.raises(TypeError, match="--count"):
        flags.with_options({"first": fields(First), "third": fields(Third)})(lambda **options: None)


def test_every_option_of_every_source_is_a_flag():
    commands = command().commands
    common = {
        item.name for one in (Settings, *(kind.Options for kind in KINDS.values())) for item in fields(one)
    }
    assert common <= {parameter.name for parameter in commands["convert"].params}
    common |= {item.name for item in fields(EncodeOptions)}
    assert common <= {parameter.name for parameter in commands["encode"].params}


def test_every_command_takes_storage_options_and_json():
    for one in command().commands.values():
        assert {"--storage-option", "--json"} <= {name for parameter in one.params for name in parameter.opts}


def test_storage_options_take_json_and_nest():
    pairs = ["anon=true", "a.url=http://x/?p=q", "a.b.tries=3", 'key="0123"', 'h={"X.Y": "z"}', "empty="]
    assert flags.storage_options([*pairs, "secret=12345678"]) == {
        "secret": "12345678",
        "anon": True,
        "a": {"url": "http://x/?p=q", "b": {"tries": 3}},
        "key": "0123",
        "h": {"X.Y": "z"},
        "empty": "",
    }


@pytest.mark.parametrize(
    "pairs", [["hunter2hunter2"], ["=hunter2"], ["a..b=hunter2"], ["a=hunter2", "a.b=1"]]
)
def test_a_malformed_storage_option_is_refused_without_being_shown(pairs):
    with pytest.raises(WdsgenError, match="--storage-option") as caught:
        flags.storage_options(pairs)
    assert "hunter2" not in str(caught.value)
