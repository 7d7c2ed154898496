"""Reading a function's code: a stable text for it, and the variables and attributes that it uses."""

import ast
import dis
import linecache
import warnings
from collections.abc import Iterator
from functools import lru_cache
from types import CodeType
from typing import Any, NamedTuple

_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_FAST")
_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD")


class Use(NamedTuple):
    """An expression such as `self.counts["seen"]`: a variable, and the attributes and keys that follow it."""

    variable: str
    is_global: bool
    steps: tuple[Any, ...]
    """Attribute names and constant keys. `...` stands for a key that is computed."""
    is_assigned: bool


@lru_cache(maxsize=1024)
def code_text(code: CodeType) -> str:
    """What a function does, whatever its name, place, comments and layout.

    It is the function's source where that is at hand, because bytecode differs between Python versions.
    """
    node = _source_node(code)
    if isinstance(node, ast.Lambda):
        return ast.unparse(node)
    if isinstance(node, ast.FunctionDef):
        body = node.body[1:] if ast.get_docstring(node) else node.body
        parameters = [one.arg for one in ast.walk(node.args) if isinstance(one, ast.arg)]
        return "\n".join([" ".join(parameters), *map(ast.unparse, body)])
    return ascii([(one.opname, _argument(one.argval)) for one in dis.get_instructions(code)])


@lru_cache(maxsize=1024)
def uses(code: CodeType) -> list[Use]:
    """What a function reads and assigns, also within its inner functions and comprehensions."""
    found = []
    instructions = [one for one in dis.get_instructions(code) if one.opname != "EXTENDED_ARG"]
    for place, instruction in enumerate(instructions):
        name = instruction.argval
        is_global = instruction.opname.endswith(("_GLOBAL", "_NAME"))
        if instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            if name not in code.co_cellvars:
                found.append(Use(name, is_global, (), True))
        elif any(load in instruction.opname for load in _VARIABLE_LOADS):
            if isinstance(name, tuple):  # Python 3.13 joins two instructions, and keeps the first's position
                name, instruction = name[-1], instructions[place + 1]
            found.append(Use(name, is_global, *_steps(instructions, place + 1, instruction)))
    for inner in _inner_codes(code):
        found += [use for use in uses(inner) if use.is_global or use.variable in inner.co_freevars]
    return found


def _steps(
    instructions: list[dis.Instruction], start: int, variable: dis.Instruction
) -> tuple[tuple[Any, ...], bool]:
    """The steps after a variable, and whether the last is assigned to.

    The instructions of `a.b[c].d` all begin at the same column of the source, and those of `c` do not.
    """
    steps: list[Any] = []
    between: list[dis.Instruction] = []
    is_augmented = False
    for instruction in instructions[start : start + 64]:
        name = instruction.opname
        is_attribute = name in _ATTRIBUTE_STEPS
        if _start(instruction) != _start(variable) and (between or not is_attribute):
            between.append(instruction)
            continue
        if name.startswith(("CALL", "PRECALL")):
            break
        if is_augmented and name in ("STORE_ATTR", "STORE_SUBSCR"):
            return tuple(steps), True
        if name == "COPY":  # `a.b += 1` copies `a`, loads `b`, and stores to it later
            is_augmented = True
            continue
        if is_attribute or name == "STORE_ATTR":
            steps.append(instruction.argval)
        elif name.endswith("_SUBSCR") or instruction.argrepr == "[]":
            is_constant = len(between) == 1 and between[0].opname in ("LOAD_CONST", "LOAD_SMALL_INT")
            steps.append(between[0].argval if is_constant else ...)
        if name in ("STORE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR"):
            return tuple(steps), True
        between = []
    return tuple(steps), False


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset


def _argument(value: Any) -> Any:
    if isinstance(value, CodeType):
        return code_text(value)
    if isinstance(value, frozenset):
        return sorted(map(ascii, value))
    return value


def _inner_codes(code: CodeType) -> Iterator[CodeType]:
    return (constant for constant in code.co_consts if isinstance(constant, CodeType))


def _source_node(code: CodeType) -> ast.AST | None:
    """The function's syntax tree. None if it has no source, or if its file has been edited since."""
    linecache.checkcache(code.co_filename)
    nodes, codes = _parsed("".join(linecache.getlines(code.co_filename)))
    if code not in codes:
        return None
    found = []
    for node in nodes:
        first_line = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
        if first_line == code.co_firstlineno and getattr(node, "name", "<lambda>") == code.co_name:
            found.append(node)
    return found[0] if len(found) == 1 else None


@lru_cache(maxsize=8)
def _parsed(source: str) -> tuple[list[ast.FunctionDef | ast.Lambda], list[CodeType]]:
    """A file's functions as syntax trees, and all the code that it compiles to. Nothing is run."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(source)
            codes = [compile(tree, "", "exec", dont_inherit=True)]
    except (SyntaxError, ValueError):
        return [], []
    for code in codes:
        codes.extend(_inner_codes(code))
    return [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.Lambda)], codes
