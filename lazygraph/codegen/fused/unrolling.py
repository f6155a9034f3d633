"""Write out a formula's folds term by term, if they are as short as an image's channels.

Needs: a formula. Leaves: one that computes the same, and is a map if its folds were all so short.

A lone thread then fills its vectors with different results. Each fold would have used a few lanes.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ...ir import dtypes, integers
from ...ir.integers import Atom
from ...ir.scalar import identity
from .formula import Compute, Fold, Formula, Literal, Term

_SHORT = range(2, 5)  # elements so far apart are loaded as whole vectors, and shuffled


def unroll_short_folds(formula: Formula) -> Formula:
    lengths = [fold.index for fold in formula.folds.values()]
    are_short = all(isinstance(length, int) and length in _SHORT for length in lengths)
    if not lengths or not are_short or formula.products or formula.lookups:
        return formula
    terms: dict[Term, int] = {}

    def add(term: Term) -> int:
        return terms.setdefault(term, len(terms))

    @cache
    def copy(number: int, *places: tuple[Atom, int]) -> int:
        """A term, at these places in the folds around it."""
        term = formula.terms[number]
        if not isinstance(term, Fold):
            placed = term.map(lambda index: integers.substitute(index, dict(places).get))
            return add(replace(placed, operands=tuple(copy(n, *places) for n in term.operands)))
        (operand,), dtype = term.operands, term.dtype
        total = add(Literal(dtype, bits=dtypes.to_bits(identity(term.op, dtype), dtype)))
        for place in range(integers.greatest(term.index)):
            part = copy(operand, *places, (term.variable, place))
            total = add(Compute(dtype, (total, part), op=term.op))
        return total

    result = copy(formula.result)
    return replace(formula, terms=tuple(terms), result=result)
