"""Merge the dimensions of a formula that need not be told apart, and split those that must.

Needs: a formula. Leaves: one that computes the same, in the longest dimensions that step evenly.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ...ir import integers
from ...ir.integers import Compound, Int, Variable, greatest, stride
from .formula import Formula


def merge_dimensions(formula: Formula) -> Formula:
    """Make one dimension of two neighbours that every address steps through evenly.

    A product's rows are merged regardless, since a tile of them costs only a division a row.
    """
    for at in reversed(range(1, len(formula.domain))):
        (outer, rows), (inner, columns) = formula.domain[at - 1 : at + 1]
        if not isinstance(columns, int):
            continue
        is_even = all(_steps_evenly(index, outer, inner, columns) for index in formula.indices())
        if is_even or {outer, inner} <= set(formula.sides.rows):
            merged = Variable(outer.name, 0, max(greatest(rows) * columns - 1, 0))
            before, after = formula.domain[: at - 1], formula.domain[at + 1 :]
            domain = (*before, (merged, rows * columns), *after)
            formula = replace(_merged(formula, outer, inner, columns, merged.expr), domain=domain)
    return formula


def split_dimensions(formula: Formula, run: int) -> Formula:
    """Make two dimensions of one that an address divides, as after a reshape that moves data.

    Otherwise a lone thread would gather each `run` of lanes that spans several of its parts.
    """
    if formula.encoding or formula.sides.columns:
        return formula
    for at, (variable, size) in enumerate(formula.domain):
        divisors = (n for index in formula.indices() for n in _divisors(index, variable))
        parts = [n for n in divisors if isinstance(size, int) and size % n == 0 and n % run]
        if parts and all(variable in formula.variables[fold] for fold in formula.folds):
            sizes = greatest(size) // max(parts), max(parts)
            outer, inner = (Variable(f"{variable.name}_{n}", 0, sizes[n] - 1) for n in range(2))
            both = {variable: outer.expr * sizes[1] + inner.expr}
            domain = (*formula.domain[:at], *zip((outer, inner), sizes), *formula.domain[at + 1 :])
            split = formula.map(partial(integers.substitute, replace=both.get))
            return split_dimensions(replace(split, domain=domain), run)
    return formula


def _divisors(index: Int, variable: Variable) -> Iterator[int]:
    for term in integers.terms(index):
        match term:
            case Compound(operator.floordiv | operator.mod, left, int(divisor)):
                yield from [divisor] if left == variable.expr else _divisors(left, variable)


def _steps_evenly(index: Int, outer: Variable, inner: Variable, columns: int) -> bool:
    step = stride(index, inner)
    return step is not None and stride(index, outer) == step * columns


def _merged(formula: Formula, outer: Variable, inner: Variable, columns: int, both: Int) -> Formula:
    def rename(index: Int) -> Int:
        is_even = _steps_evenly(index, outer, inner, columns)
        parts = (0, both) if is_even else (both // columns, both % columns)
        return integers.substitute(index, dict(zip((outer, inner), parts)).get)

    return formula.map(rename)
