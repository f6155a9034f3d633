"""Merge the dimensions of a formula that need not be told apart.

Needs: a formula. Leaves: one that computes the same, in fewer and longer dimensions.
"""

from __future__ import annotations

from dataclasses import replace

from ...ir import integers
from ...ir.integers import Int, Variable, greatest, stride
from .formula import Formula


def merge_dimensions(formula: Formula) -> Formula:
    """Make one dimension of two neighbours that every address steps through evenly.

    A product's rows are merged regardless, since a tile of them costs only a division a row.
    """
    for at in reversed(range(1, len(formula.domain))):
        (outer, rows), (inner, columns) = formula.domain[at - 1 : at + 1]
        if not isinstance(columns, int):
            continue
        indices = [formula.address, *(i for term in formula.terms for i in term.indices())]
        is_even = all(_steps_evenly(index, outer, inner, columns) for index in indices)
        if is_even or {outer, inner} <= set(formula.sides.rows):
            merged = Variable(outer.name, 0, max(greatest(rows) * columns - 1, 0))
            before, after = formula.domain[: at - 1], formula.domain[at + 1 :]
            domain = (*before, (merged, rows * columns), *after)
            formula = replace(_merged(formula, outer, inner, columns, merged.expr), domain=domain)
    return formula


def _steps_evenly(index: Int, outer: Variable, inner: Variable, columns: int) -> bool:
    step = stride(index, inner)
    return step is not None and stride(index, outer) == step * columns


def _merged(formula: Formula, outer: Variable, inner: Variable, columns: int, both: Int) -> Formula:
    def rename(index: Int) -> Int:
        is_even = _steps_evenly(index, outer, inner, columns)
        parts = (0, both) if is_even else (both // columns, both % columns)
        return integers.substitute(index, dict(zip((outer, inner), parts)).get)

    terms = tuple(term.map(rename) for term in formula.terms)
    return replace(formula, terms=terms, address=rename(formula.address))
