"""Bounded integer algebra, for shapes, offsets and addresses.

An `Int` is a Python int or an `Expr`: a sum of atoms with constant coefficients. Every atom knows
its least and greatest value, which is what lets `//` and `%` simplify away.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

Int: TypeAlias = "int | Expr"


class Atom:
    """An integer that the algebra cannot take apart."""

    least: int
    greatest: int

    @property
    def expr(self) -> Expr:
        return Expr({self: 1}, 0)


@dataclass(frozen=True)
class Variable(Atom):
    """A named integer. Two bindings of one name to different values are different variables."""

    name: str
    least: int
    greatest: int
    value: int | None = None
    traced: bool = False  # an argument of a function that `jit` is capturing

    def __str__(self) -> str:
        return self.name


class Ranged(Atom):
    """An integer in `range(start, stop)`, whose bounds may be expressions themselves."""

    def __init__(self, start: Int, stop: Int) -> None:
        self.start, self.stop = start, stop
        self.least = least(start)
        self.greatest = max(self.least, greatest(stop) - 1)

    @property
    def ceilings(self) -> list[Int]:
        """What it is never above."""
        return [self.stop - 1]


@dataclass(frozen=True)
class Compound(Atom):
    """`function(left, right)`, where that is not linear."""

    function: Callable[[Any, Any], Any]
    left: Int
    right: Int
    least: int = field(compare=False)
    greatest: int = field(compare=False)

    def of(self, left: Int, right: Int) -> Any:
        """The same function of other operands. A divisor is 0 only where nothing is used."""
        divides = self.function in (operator.floordiv, operator.mod)
        return 0 if divides and right == 0 else self.function(left, right)


class Expr:
    """`constant + sum(coefficient * atom)`. Equality is structural."""

    __slots__ = ("_hash", "constant", "greatest", "least", "terms")

    def __init__(self, terms: dict[Atom, int], constant: int) -> None:
        self.terms, self.constant = terms, constant
        self.least = self.greatest = constant
        for atom, scale in terms.items():
            self.least += scale * (atom.least if scale > 0 else atom.greatest)
            self.greatest += scale * (atom.greatest if scale > 0 else atom.least)
        self._hash = 0

    def __hash__(self) -> int:
        self._hash = self._hash or hash((frozenset(self.terms.items()), self.constant))
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Expr)
            and self.constant == other.constant
            and self.terms == other.terms
        )

    def __repr__(self) -> str:
        return show(self)

    def __add__(self, other: Int) -> Int:
        if isinstance(other, int):
            return Expr(self.terms, self.constant + other) if other else self
        merged = dict(self.terms)
        for atom, scale in other.terms.items():
            merged[atom] = merged.get(atom, 0) + scale
        return linear(merged.items(), self.constant + other.constant)

    def __mul__(self, other: Int) -> Int:
        if isinstance(other, int):
            return linear(((a, s * other) for a, s in self.terms.items()), self.constant * other)
        corners = [a * b for a in bounds(self) for b in bounds(other)]
        return Compound(operator.mul, self, other, min(corners), max(corners)).expr

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: int) -> Int:
        return -self + other

    def __floordiv__(self, divisor: Int) -> Int:
        return _quotient(self, divisor)

    def __rfloordiv__(self, dividend: int) -> Int:
        return _quotient(dividend, self)

    def __mod__(self, divisor: Int) -> Int:
        return _remainder(self, divisor)

    def __rmod__(self, dividend: int) -> Int:
        return _remainder(dividend, self)


def linear(pairs: Iterable[tuple[Atom, int]], constant: int) -> Int:
    kept = {atom: scale for atom, scale in pairs if scale}
    return Expr(kept, constant) if kept else constant


def least(value: Int) -> int:
    return value if isinstance(value, int) else value.least


def greatest(value: Int) -> int:
    return value if isinstance(value, int) else value.greatest


def bounds(value: Int) -> tuple[int, int]:
    return least(value), greatest(value)


def fits_int64(value: Int) -> bool:
    """What does not may wrap in a machine, and this algebra knows of no wrapping."""
    return max(map(abs, bounds(value))) < 2**63


def terms(value: Int) -> Mapping[Atom, int]:
    return {} if isinstance(value, int) else value.terms


def constant(value: Int) -> int:
    return value if isinstance(value, int) else value.constant


def divisor(value: Int) -> int:
    """A number known to divide `value`; 0 if `value` is 0."""
    return math.gcd(constant(value), *terms(value).values())


def _split(value: Int, factor: int) -> tuple[Int, Int]:
    """`(whole, rest)` with `value == whole * factor + rest`, and `rest` never negative."""
    pairs = terms(value).items()
    whole = linear(((a, s // factor) for a, s in pairs if s % factor == 0), 0)
    rest = linear(((a, s) for a, s in pairs if s % factor), constant(value))
    carry = least(rest) // factor
    return whole + carry, rest - carry * factor


class _Digits(NamedTuple):
    """`high * factor + low`, where `low` is in `range(factor)`."""

    high: Int
    factor: int
    low: Int


def _digits(value: Int, base: int) -> _Digits | None:
    """A value as two digits, for the greatest factor of `base` that allows it."""
    for factor in sorted({math.gcd(base, s) for s in terms(value).values()} - {1}, reverse=True):
        high, low = _split(value, factor)
        if greatest(low) < factor:
            return _Digits(high, factor, low)
    return None


def _quotient(value: Int, by: Int) -> Int:
    """Floor division. A divisor must be positive wherever the result is used."""
    if isinstance(by, Expr):
        low, high = bounds(value)
        return Compound(operator.floordiv, value, by, min(low, 0), max(high, 0)).expr
    whole, rest = _split(value, by)
    if greatest(rest) < by:
        return whole
    if digits := _digits(rest, by):
        return whole + digits.high // (by // digits.factor)
    return whole + Compound(operator.floordiv, rest, by, 0, greatest(rest) // by).expr


def _remainder(value: Int, by: Int) -> Int:
    if isinstance(by, Expr):
        return Compound(operator.mod, value, by, 0, max(by.greatest - 1, 0)).expr
    _, rest = _split(value, by)
    if greatest(rest) < by:
        return rest
    if digits := _digits(rest, by):
        high, factor, low = digits
        return high % (by // factor) * factor + low
    return Compound(operator.mod, rest, by, 0, by - 1).expr


def ceil_div(value: Any, by: int) -> Any:
    return (value + (by - 1)) // by


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def log2(value: int) -> int:
    """Rounded down, but not below zero."""
    return max(value.bit_length() - 1, 0)


def floor_power_of_two(value: int) -> int:
    return 1 << log2(value)


def ceil_power_of_two(value: int) -> int:
    return floor_power_of_two(2 * value - 1)


def minimum(a: Int, b: Int) -> Int:
    if least(b - a) >= 0:
        return a
    if least(a - b) >= 0:
        return b
    return Compound(minimum, a, b, min(least(a), least(b)), min(greatest(a), greatest(b))).expr


def maximum(a: Int, b: Int) -> Int:
    return -minimum(-a, -b)


def exclusive_or(a: Int, b: Int) -> Int:
    """Of two numbers that are not negative."""
    if isinstance(a, int) and isinstance(b, int):
        return a ^ b
    bits = max(greatest(a), greatest(b)).bit_length()
    return Compound(exclusive_or, a, b, 0, (1 << bits) - 1).expr


def product(values: Iterable[Int]) -> Int:
    result: Int = 1
    for value in values:
        result = result * value
    return result


def substitute(value: Int, replace: Callable[[Any], Int | None]) -> Int:
    """Put `replace(atom)` for each atom. Where it gives None the atom stays, or is looked into."""
    result: Int = constant(value)
    for atom, scale in terms(value).items():
        new = replace(atom)
        if new is None and isinstance(atom, Compound):
            new = atom.of(substitute(atom.left, replace), substitute(atom.right, replace))
        result = result + (atom.expr if new is None else new) * scale
    return result


def leaves(value: Int) -> Iterator[Atom]:
    """The atoms that `value` is finally made of, in a fixed order and perhaps repeated."""
    for atom in terms(value):
        if isinstance(atom, Compound):
            yield from leaves(atom.left)
            yield from leaves(atom.right)
        else:
            yield atom


def is_linear(value: Int) -> bool:
    return not any(isinstance(atom, Compound) for atom in terms(value))


def stride(value: Int, atom: Atom) -> int | None:
    """How much `value` grows with `atom`, or None if that is not constant."""
    compounds = (other for other in terms(value) if isinstance(other, Compound))
    if any(atom in leaves(other.expr) for other in compounds):
        return None
    return terms(value).get(atom, 0)


def period(value: Int, atom: Atom) -> int | None:
    """The `n` of a term `atom % n`: the length of the runs in which `value` may grow evenly."""
    for term in terms(value):
        match term:
            case Compound(operator.mod, left, int(length)) if left == atom.expr:
                return length
    return None


def evaluate(value: Int, values: Mapping[Any, int] | None = None) -> int:
    """The number that `value` is for these values of its variables, or for their bound values."""
    if isinstance(value, int):
        return value
    result = value.constant
    atom: Any
    for atom, scale in value.terms.items():
        if isinstance(atom, Compound):
            result += scale * atom.of(evaluate(atom.left, values), evaluate(atom.right, values))
        else:
            result += scale * (atom.value if values is None else values[atom])
    return result


def is_nonnegative(value: Int) -> bool:
    """Whether `value >= 0` can be proved, following the symbolic ends of ranges."""
    return least(value) >= 0 or any(map(is_nonnegative, _sufficient(value)))


def _sufficient(value: Int) -> Iterator[Int]:
    """Expressions with an atom fewer, each of which is nonnegative only if `value` is."""
    for atom, scale in terms(value).items():
        ends: list[Int] = []  # what the atom may be replaced by, and only lower the value
        match atom:
            case Ranged():
                ends = [atom.start] if scale > 0 else atom.ceilings
            case Compound(function, left, right) if function is minimum and scale < 0:
                ends = [left, right]
            case Compound(operator.floordiv, left, int(right)) if scale == -1:
                # rest - a // b >= 0 exactly when (rest + 1) * b - 1 - a >= 0
                yield (value + atom.expr + 1) * right - 1 - left
        yield from (value + (end - atom.expr) * scale for end in ends)


def show(value: Int, name: Callable[[Any], str] = str) -> str:
    def atom_text(atom: Atom) -> str:
        if not isinstance(atom, Compound):
            return name(atom)
        return f"{atom.function.__name__}({show(atom.left, name)}, {show(atom.right, name)})"

    parts = [atom_text(a) + (f"*{s}" if s != 1 else "") for a, s in terms(value).items()]
    if constant(value) or not parts:
        parts.append(str(constant(value)))
    return " + ".join(parts)
