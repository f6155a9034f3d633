"""A fused graph kernel, as the scalar formula for one element of its result.

Terms refer to earlier terms by number. Formulas name no buffer, so equal ones share their code.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

from ...ir.dtypes import DType
from ...ir.integers import Atom, Int, Variable, leaves
from ...ir.quantization import Encoding
from ...ir.scalar import Math

Domain = tuple[tuple[Variable, Int], ...]  # dimensions, outermost first, each with its size


@dataclass(frozen=True)
class Term:
    dtype: DType
    operands: tuple[int, ...] = ()
    index: Int = 0
    guards: tuple[Int, ...] = ()  # the term matters only where all of these are >= 0

    def indices(self) -> Iterator[Int]:
        yield from (self.index, *self.guards)

    def map(self, function: Callable[[Int], Int]) -> Self:
        return replace(self, index=function(self.index), guards=tuple(map(function, self.guards)))


@dataclass(frozen=True, kw_only=True)
class Read(Term):
    """The element at `index` from a pointer."""

    parameter: int


@dataclass(frozen=True, kw_only=True)
class Decode(Read):
    """The element at `index` of the matrices that a pointer's bytes encode."""

    encoding: Encoding


@dataclass(frozen=True, kw_only=True)
class Literal(Term):
    bits: int | Variable  # a variable, so that kernels which differ only in constants are one


@dataclass(frozen=True)
class Count(Term):
    """The value of `index`."""


@dataclass(frozen=True, kw_only=True)
class Compute(Term):
    op: Math


@dataclass(frozen=True)
class Choose(Term):
    """The first operand where `index >= 0`, else the second."""


@dataclass(frozen=True, kw_only=True)
class Lookup(Term):
    """Gives `variable` the operand's value, as an index into a dimension of size `index`."""

    variable: Variable


@dataclass(frozen=True, kw_only=True)
class Fold(Term):
    """The operand, or the product of two, combined over `variable` in `range(index)`."""

    op: Math
    variable: Variable


class Sides(NamedTuple):
    """Of a product. The dimensions that both operands have, as a batch, are in neither."""

    rows: list[Variable]  # the dimensions that only its left operand has
    columns: list[Variable]


@dataclass(frozen=True)
class Formula:
    """`parameter 0 [address] = terms[result]`, for every point of the domain."""

    name: str
    domain: Domain
    terms: tuple[Term, ...]
    result: int
    address: Int
    alignments: tuple[int, ...]  # of each parameter
    encoding: Encoding | None = None  # that the result is rounded to, along the last dimension

    def indices(self) -> list[Int]:
        return [self.address, *(index for term in self.terms for index in term.indices())]

    def map(self, function: Callable[[Int], Int]) -> Formula:
        terms = tuple(term.map(function) for term in self.terms)
        return replace(self, terms=terms, address=function(self.address))

    @cached_property
    def folds(self) -> dict[int, Fold]:
        return {number: term for number, term in enumerate(self.terms) if isinstance(term, Fold)}

    @cached_property
    def products(self) -> list[Fold]:
        return [fold for fold in self.folds.values() if len(fold.operands) == 2]

    @cached_property
    def sides(self) -> Sides:
        """Of the first product, if there is one."""
        if not self.products:
            return Sides([], [])
        left, right = (self.variables[operand] for operand in self.products[0].operands)
        dimensions = [variable for variable, _ in self.domain]
        return Sides(
            rows=[variable for variable in dimensions if variable in left - right],
            columns=[variable for variable in dimensions if variable in right - left],
        )

    @cached_property
    def lookups(self) -> dict[Atom, int]:
        return {t.variable: number for number, t in enumerate(self.terms) if isinstance(t, Lookup)}

    @cached_property
    def variables(self) -> list[set[Atom]]:
        """Those that each term depends on."""
        found: list[set[Atom]] = []
        for term in self.terms:
            own = {atom for index in term.indices() for atom in leaves(index)}
            inputs = [*term.operands, *(self.lookups[a] for a in own if a in self.lookups)]
            found.append(own.union(*(found[number] for number in inputs)))
        return found

    @cached_property
    def reads(self) -> list[list[Read]]:
        """Those under each term, but not under the folds within it."""
        found: list[list[Read]] = []
        for term in self.terms:
            below = (read for n in term.operands if n not in self.folds for read in found[n])
            found.append([term] if isinstance(term, Read) else list(dict.fromkeys(below)))
        return found
