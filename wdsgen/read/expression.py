"""`--where`: a condition given as text. It has Python's syntax, and is interpreted here, never by Python."""

import ast
import math
import operator
from collections.abc import Callable
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np

from wdsgen.codecs.metadata import ROUNDED_FROM
from wdsgen.read.columns import Columns, TextColumn, Where
from wdsgen.runtime.errors import WdsgenError

_EXAMPLE = """such as: aesthetic < 4 and width >= 512, or: "cat" in caption"""
_LONGEST = 100_000

_COMPARISONS = {
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_ARITHMETIC = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_LOGIC = {
    ast.And: np.logical_and,
    ast.BitAnd: np.logical_and,
    ast.Or: np.logical_or,
    ast.BitOr: np.logical_or,
}
_NUMBER, _TEXT, _TRUTH = "a number", "text", "true or false"


def _each(function: Callable[..., Any], kind: type) -> Callable[..., np.ndarray]:
    return np.vectorize(function, otypes=[kind])


def _is_missing(numbers: np.ndarray) -> np.ndarray:
    """Like `np.isnan`, which refuses an array of Python's numbers."""
    return np.asarray(numbers != numbers, bool)


def _least(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where((first < second) | _is_missing(first), first, second)


def _greatest(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.where((first > second) | _is_missing(first), first, second)


def _lower(texts: np.ndarray) -> np.ndarray:
    return np.asarray(_each(str.lower, object)(texts), object).view(TextColumn)


def _calculate(operation: Callable[[Any, Any], Any], left: np.ndarray, right: np.ndarray) -> Any:
    """Arithmetic in which a division by zero raises no error, also among Python's numbers."""

    def exactly(first: float, second: float) -> float:
        try:
            return operation(first, second)
        except ZeroDivisionError:
            return operation(np.float64(first), second).item()
        except OverflowError:
            return math.nan

    if left.dtype == object or right.dtype == object:
        return _each(exactly, object)(left, right)
    return operation(left, right)


_CONTAINS = _each(operator.contains, bool)
_FUNCTIONS: dict[str, tuple[Callable[..., Any], tuple[str, ...]]] = {
    "abs": (np.abs, (_NUMBER,)),
    "min": (_least, (_NUMBER, _NUMBER)),
    "max": (_greatest, (_NUMBER, _NUMBER)),
    "missing": (_is_missing, (_NUMBER,)),
    "len": (_each(len, int), (_TEXT,)),
    "lower": (_lower, (_TEXT,)),
    "contains": (_CONTAINS, (_TEXT, _TEXT)),
    "startswith": (_each(str.startswith, bool), (_TEXT, _TEXT)),
    "endswith": (_each(str.endswith, bool), (_TEXT, _TEXT)),
}
"""Each function, with the kinds of its arguments. `caption.lower()` is `lower(caption)`."""


def parse_where(text: str) -> Where:
    """Turn a condition into a function of the index's columns, as `Dataset(where=...)` takes."""
    try:
        tree = ast.parse(text.strip() if len(text) <= _LONGEST else "", mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        hint = " Equality is written ==." if "=" in text and "==" not in text else ""
        raise WdsgenError(
            f"--where {text!r:.200} cannot be read. Write a condition, {_EXAMPLE}.{hint}"
        ) from None

    def where(columns: Columns) -> np.ndarray:
        try:
            with np.errstate(all="ignore"):
                mask = _Interpreter(columns).typed(tree, _TRUTH)
        except RecursionError:
            raise WdsgenError(
                f"--where {text!r:.200} is nested too deeply. Use `in [...]` for a list."
            ) from None
        except WdsgenError as error:
            raise WdsgenError(f"--where {text!r:.200}: {error}") from None
        if not mask.ndim:
            raise WdsgenError(f"--where {text!r:.200} names no column. Write a condition, {_EXAMPLE}.")
        return mask

    return where


def _kind(value: np.ndarray) -> str:
    if value.dtype == bool:
        return _TRUTH
    return _TEXT if isinstance(value, TextColumn) and value.dtype == object else _NUMBER


class _Interpreter:
    """Evaluates a syntax tree. Each value is an array: a column, or a constant with no dimension."""

    def __init__(self, columns: Columns) -> None:
        self._columns = columns

    def typed(self, node: ast.expr, kind: str) -> np.ndarray:
        value = self._value(node)
        if _kind(value) != kind:
            cure = "Join comparisons with `and` and `or`" if kind == _TRUTH else "Quote text, and not numbers"
            raise WdsgenError(f"{ast.unparse(node):.100} is {_kind(value)}, where {kind} is needed. {cure}.")
        return value

    def _value(self, node: ast.expr) -> np.ndarray:
        value = self._evaluate(node)
        if isinstance(value, str) or (isinstance(value, TextColumn) and value.dtype == object):
            return np.asarray(value, object).view(TextColumn)
        value = np.asarray(value)
        # Beside a float, numpy would round a large whole number. Python's own numbers compare exactly.
        if value.dtype.kind in "iu" and ((value >= ROUNDED_FROM) | (value <= -ROUNDED_FROM)).any():
            return value.astype(object)
        return value

    def _evaluate(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(int(number)) if number >= 2**64:
                raise WdsgenError("a whole number must fit in 64 bits.")
            case ast.Constant(bool() | int() | float() | str() as value):
                return value
            case ast.Name(name) | ast.Attribute(ast.Name("s"), name):
                return self._columns[name]
            case ast.Subscript(ast.Name("s"), ast.Constant(str(name))):
                return self._columns[name]
            case ast.BoolOp(op, values):
                return reduce(_LOGIC[type(op)], (self.typed(one, _TRUTH) for one in values))
            case ast.BinOp(left, op, right) if type(op) in _LOGIC:
                return _LOGIC[type(op)](self.typed(left, _TRUTH), self.typed(right, _TRUTH))
            case ast.BinOp(left, op, right) if type(op) in _ARITHMETIC:
                return _calculate(
                    _ARITHMETIC[type(op)], self.typed(left, _NUMBER), self.typed(right, _NUMBER)
                )
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return ~self.typed(operand, _TRUTH)
            case ast.UnaryOp(ast.USub(), operand):
                return -self.typed(operand, _NUMBER)
            case ast.Compare(first, ops, others):
                pairs = zip(ops, pairwise([first, *others]), strict=True)
                return reduce(np.logical_and, (self._compare(op, *pair) for op, pair in pairs))
            case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
                return self._call(name, arguments)
            case ast.Call(ast.Attribute(first, name), arguments, []) if name in _FUNCTIONS:
                return self._call(name, [first, *arguments])
        raise WdsgenError(
            f"{ast.unparse(node):.100} is not allowed. A condition has columns, numbers, quoted text, "
            f"arithmetic, comparisons, in, and, or, not, and the functions {', '.join(_FUNCTIONS)}."
        )

    def _compare(self, op: ast.cmpop, left: ast.expr, right: ast.expr) -> np.ndarray:
        if type(op) in _COMPARISONS:
            value = self._value(left)
            return np.asarray(_COMPARISONS[type(op)](value, self.typed(right, _kind(value))), bool)
        if not isinstance(op, ast.In | ast.NotIn):
            raise WdsgenError("`is` is not allowed. Use ==, or missing(NAME) for samples without a score.")
        if isinstance(right, ast.List | ast.Tuple | ast.Set):
            value = self._value(left)
            choices = [self.typed(one, _kind(value)) for one in right.elts]
            if any(choice.ndim for choice in choices):
                raise WdsgenError("a list after `in` takes numbers or quoted text, and no columns.")
            found = _each({choice.item() for choice in choices}.__contains__, bool)(value)
        else:
            found = _CONTAINS(self.typed(right, _TEXT), self.typed(left, _TEXT))
        return found if isinstance(op, ast.In) else ~found

    def _call(self, name: str, arguments: list[ast.expr]) -> Any:
        function, kinds = _FUNCTIONS[name]
        if len(arguments) != len(kinds):
            raise WdsgenError(f"{name} takes {' and '.join(kinds)}.")
        return function(*map(self.typed, arguments, kinds))
