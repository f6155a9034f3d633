"""Run-time integers as users hold them.

Inside the compiler an `Expr` compares by structure. A `Symbol` compares by value, as the int that
it stands for would, and refuses when `jit` could not know the answer for every call.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from ..errors import TraceError
from . import integers
from .integers import Expr, Int, Variable

LIMIT = 2**48


@dataclass(frozen=True)
class Unbound:
    """What `variable` returns: a name and its inclusive bounds, waiting for a value."""

    name: str
    least: int
    greatest: int

    def bind(self, value: int) -> Any:
        value = operator.index(value)
        if not self.least <= value <= self.greatest:
            raise ValueError(
                f"bind: {self.name} must be from {self.least} to {self.greatest}, got {value}"
            )
        if self.least == self.greatest:
            return value
        return Symbol(Variable(self.name, self.least, self.greatest, value).expr)


def variable(name: str, least: int, greatest: int) -> Unbound:
    """Declare an integer that may change without recompiling. Both bounds are inclusive."""
    least, greatest = operator.index(least), operator.index(greatest)
    if not -LIMIT <= least <= greatest <= LIMIT:
        raise ValueError(
            f"variable: the bounds of {name} must be in order and within ±2**48, "
            f"got {least} and {greatest}"
        )
    return Unbound(name, least, greatest)


def unwrap(value: Any) -> Int:
    """The `Int` behind whatever a user gave as an integer."""
    if isinstance(value, Symbol):
        return value.expr
    return value if isinstance(value, Expr) else operator.index(value)


def wrap(value: Int) -> Any:
    return value if isinstance(value, int) else Symbol(value)


def is_traced(value: Int) -> bool:
    return any(isinstance(atom, Variable) and atom.traced for atom in integers.leaves(value))


def _by_value(function: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    """An operation whose result is no integer expression, and so needs the value now."""

    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | Real):
            return NotImplemented
        other = int(other) if isinstance(other, Symbol) else other
        return function(other, int(self)) if swap else function(int(self), other)

    return method


def _arithmetic(function: Callable[[Any, Any], Any], swap: bool = False) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | Integral):
            return _by_value(function, swap)(self, other)
        left, right = (unwrap(other), self.expr) if swap else (self.expr, unwrap(other))
        if function in (operator.floordiv, operator.mod) and integers.least(right) < 1:
            raise ValueError(f"a divisor of a run-time integer must be positive, got {right}")
        result = function(left, right)
        if not isinstance(result, int) and not integers.fits_int64(result):
            raise ValueError(f"{result} could be past the limit of ±2**63; narrow its variables")
        return wrap(result)

    return method


def _comparison(function: Callable[[int, int], bool]) -> Any:
    def method(self: Symbol, other: Any) -> Any:
        if not isinstance(other, Symbol | Integral):
            return _by_value(function)(self, other)
        difference = self.expr - unwrap(other)
        low, high = integers.bounds(difference)
        answers = {function(probe, 0) for probe in (low, high, min(max(low, 0), high))}
        return answers.pop() if len(answers) == 1 else function(int(wrap(difference)), 0)

    return method


class Symbol:
    """An expression in bound variables."""

    __slots__ = ("expr",)

    def __init__(self, expr: Expr) -> None:
        self.expr = expr

    def __repr__(self) -> str:
        return repr(self.expr)

    def __index__(self) -> int:
        if is_traced(self.expr):
            raise TraceError(
                f"jit: the value of {self} changes from call to call, so Python code cannot "
                "read or branch on it; use lg.where, or pass it as a plain int"
            )
        return integers.evaluate(self.expr)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __neg__(self) -> Any:
        return wrap(-self.expr)

    def __abs__(self) -> Any:
        return wrap(integers.maximum(self.expr, -self.expr))

    __truediv__, __rtruediv__ = _by_value(operator.truediv), _by_value(operator.truediv, swap=True)
    __pow__, __rpow__ = _by_value(operator.pow), _by_value(operator.pow, swap=True)
    __add__ = __radd__ = _arithmetic(operator.add)
    __mul__ = __rmul__ = _arithmetic(operator.mul)
    __sub__, __rsub__ = _arithmetic(operator.sub), _arithmetic(operator.sub, swap=True)
    __mod__, __rmod__ = _arithmetic(operator.mod), _arithmetic(operator.mod, swap=True)
    __floordiv__ = _arithmetic(operator.floordiv)
    __rfloordiv__ = _arithmetic(operator.floordiv, swap=True)
    __lt__, __le__ = _comparison(operator.lt), _comparison(operator.le)
    __gt__, __ge__ = _comparison(operator.gt), _comparison(operator.ge)
    __eq__, __ne__ = _comparison(operator.eq), _comparison(operator.ne)
