"""Repeatable races: one party is held up at each of its file operations in turn, while another runs."""

import builtins
import os
import threading
from contextlib import contextmanager
from itertools import count

import pytest

import wdsgen

_OPERATIONS = [(builtins, "open"), *((os, name) for name in ("replace", "link", "remove", "scandir", "open"))]


@contextmanager
def before_operation(at, other):
    """Run `other` just before the block's file operation number `at`. The list given gets its result."""
    results, numbers, thread = [], count(1), threading.get_ident()

    def held_up(operation):
        def run(*arguments, **keywords):
            if threading.get_ident() == thread and next(numbers) == at:
                results.append(other())
            return operation(*arguments, **keywords)

        return run

    with pytest.MonkeyPatch.context() as patch:
        for module, name in _OPERATIONS:
            patch.setattr(module, name, held_up(getattr(module, name)))
        yield results


def outcome(action):
    """What it returns, or its error."""
    try:
        return action()
    except wdsgen.WdsgenError as error:
        return error


def races(folder, prepare, first, second):
    """For each operation of `first`: a fresh set, on which `second` ran at that point, and both outcomes."""
    for at in count(1):
        dest = folder / str(at)
        prepare(dest)
        with before_operation(at, lambda dest=dest: outcome(lambda: second(dest))) as others:
            own = outcome(lambda dest=dest: first(dest))
        if not others:
            assert at > 5
            return
        yield dest, own, others[0]
