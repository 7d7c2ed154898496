"""Every call and flag that the last release's manual documents is still accepted, with the same defaults.

documented_interface.json lists them. A default that is no literal is written as `...`.
"""

import inspect
import json
from operator import attrgetter
from pathlib import Path

import pytest

import wdsgen
from wdsgen.cli.app import command

DOCUMENTED = json.loads(Path(__file__).with_name("documented_interface.json").read_text())


def positional(signature):
    return [name for name, one in signature.parameters.items() if one.kind < one.KEYWORD_ONLY]


@pytest.mark.parametrize("name", DOCUMENTED["calls"])
def test_a_documented_call_keeps_its_arguments_and_defaults(name):
    documented = inspect.signature(eval(f"lambda {DOCUMENTED['calls'][name]}: None"))
    current = inspect.signature(attrgetter(name)(wdsgen))
    assert positional(current)[: len(positional(documented))] == positional(documented)
    for old in documented.parameters.values():
        now = current.parameters[old.name]
        assert now.kind == old.kind, old.name
        if old.default is not ... and old.default is not old.empty:
            assert now.default == old.default, old.name
    for added in current.parameters.keys() - documented.parameters.keys():
        new = current.parameters[added]
        assert new.default is not new.empty or new.kind in (new.VAR_POSITIONAL, new.VAR_KEYWORD), added


@pytest.mark.parametrize("name", DOCUMENTED["commands"])
def test_a_documented_flag_exists_and_takes_a_value_if_it_did(name):
    is_switch = {
        flag: parameter.is_flag
        for parameter in command().commands[name].params
        for flag in (*parameter.opts, *parameter.secondary_opts)
        if flag.startswith("-")
    }
    documented = DOCUMENTED["commands"][name]
    expected = dict.fromkeys(documented["switches"].split(), True)
    expected |= dict.fromkeys(documented["with_values"].split(), False)
    assert {flag: is_switch.get(flag) for flag in expected} == expected


def test_the_documented_names_are_exported():
    names = {name.partition(".")[0] for name in DOCUMENTED["calls"]} | {"WdsgenError", "WdsgenWarning"}
    assert names <= set(wdsgen.__all__)
    assert issubclass(wdsgen.WdsgenError, Exception) and issubclass(wdsgen.WdsgenWarning, UserWarning)
