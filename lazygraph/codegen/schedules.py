"""Turn a formula into a tile program, by one of three schedules: map, row reduction, contraction.

Needs: a formula whose folds depend only on a leading part of its domain, the *rows*.
Leaves: a tile program, built with the same language that users have.
"""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, reduce

from .. import lang
from ..ir import dtypes, integers
from ..ir.integers import Atom, Int, Variable, greatest, leaves, stride
from ..ir.scalar import identity
from ..lang import functions, program, values
from ..lang.builder import Builder, building
from ..lang.control import as_axis
from ..lang.program import Program
from ..lang.target import Target
from ..lang.values import Index, Tile
from .formula import Choose, Compute, Count, Fold, Formula, Literal, Lookup, Read

Domain = list[tuple[Variable, Int]]
_COLUMNS = 64  # side by side in a task that reduces across rows


@lru_cache(maxsize=1024)
def tile_program(formula: Formula, target: Target) -> Program:
    with building(formula.name, target) as builder:
        _Tiler(_merge_dimensions(formula), builder).run()
        return builder.finish()


def _merge_dimensions(formula: Formula) -> Formula:
    """Make one dimension of two neighbours that every address steps through evenly."""
    for at in reversed(range(1, len(formula.domain))):
        (outer, rows), (inner, columns) = formula.domain[at - 1 : at + 1]
        indices = [formula.address, *(i for term in formula.terms for i in term.indices())]
        steps = [(stride(index, outer), stride(index, inner)) for index in indices]
        if isinstance(columns, int) and all(b is not None and a == b * columns for a, b in steps):
            merged = Variable(outer.name, 0, max(greatest(rows) * columns - 1, 0))
            renaming: dict[Atom, Int] = {outer: 0, inner: merged.expr}

            def rename(index: Int, renaming: dict[Atom, Int] = renaming) -> Int:
                return integers.substitute(index, renaming.get)

            formula = replace(
                formula,
                domain=(
                    *formula.domain[: at - 1],
                    (merged, rows * columns),
                    *formula.domain[at + 1 :],
                ),
                terms=tuple(term.map(rename) for term in formula.terms),
                address=rename(formula.address),
            )
    return formula


def _blocks(domain: Domain, budget: int) -> dict[Variable, int]:
    """Spend a budget of elements on the dimensions, innermost first."""
    blocks = {}
    for variable, size in reversed(domain):
        blocks[variable] = max(1, min(greatest(size), budget))
        budget = _floor_power_of_two(budget // blocks[variable])
    return blocks


def _floor_power_of_two(value: int) -> int:
    return 1 << max(value.bit_length() - 1, 0)


class _Tiler:
    def __init__(self, formula: Formula, builder: Builder) -> None:
        self.formula, self.target, self.tiles = formula, builder.target, builder.target.tiles
        self.parameters = [builder.parameter(alignment) for alignment in formula.alignments]
        self.positions: dict[Atom, Int] = {}
        self.known: dict[int, Tile] = {}
        self.lookups = {t.variable: n for n, t in enumerate(formula.terms) if isinstance(t, Lookup)}
        self.folds = {n: term for n, term in enumerate(formula.terms) if isinstance(term, Fold)}
        self.reads: list[list[Read]] = []  # under each term, but not under the folds within it
        self.variables: list[set[Atom]] = []  # that each term depends on
        for term in formula.terms:
            own = {atom for index in term.indices() for atom in leaves(index)}
            looked_up = [self.lookups[atom] for atom in own if atom in self.lookups]
            self.variables.append(
                own.union(*(self.variables[n] for n in (*term.operands, *looked_up)))
            )
            below = (r for n in term.operands if n not in self.folds for r in self.reads[n])
            self.reads.append([term] if isinstance(term, Read) else list(dict.fromkeys(below)))
        self.unit: program.Axes = ()  # the row of a matrix-vector product
        self.depth = self.tiles.fold

    def run(self) -> None:
        domain = list(self.formula.domain)
        folded = set().union(*(self.variables[number] for number in self.folds))
        blocks = self._contraction(domain)
        split = len(domain)
        if blocks is None and self.folds:
            split = max((at + 1 for at, (v, _) in enumerate(domain) if v in folded), default=0)
            blocks = self._row_reduction(domain[:split], domain[split:])
        elif blocks is None:
            blocks = _blocks(domain, self.tiles.map)

        # Neighbouring tasks share a block of the right operand, which is usually the larger.
        tasks = domain[:split]
        for variable, size in tasks[::-1] if self.uses_dot else tasks:
            block = blocks.get(variable, 1)
            self.positions[variable] = (
                lang.tile(size, block) if block > 1 else lang.task(size)
            ).index
        for number in self.folds:
            self.term(number)
        for _ in self._loops(domain[split:], _blocks(domain[split:], self.tiles.fold)):
            result = self.term(self.formula.result).value
            address = self.index(self.formula.address)
            values.store(self.parameters[0], address, result, None, self.unit)

    def _loops(self, domain: Domain, blocks: dict[Variable, int]) -> Iterator[None]:
        if not domain:
            yield
            return
        variable, size = domain[0]
        for axis in lang.tiles(size, block=blocks[variable]):
            self.positions[variable] = axis.index
            yield from self._loops(domain[1:], blocks)

    def _contraction(self, domain: Domain) -> dict[Variable, int] | None:
        """Blocks for `dot`, if some product has a matrix on each side or a packed one."""
        self.uses_dot = False
        products = [fold for fold in self.folds.values() if len(fold.operands) == 2]
        if not products:
            return None
        left, right = (self.variables[number] for number in products[0].operands)
        rows = [v for v, _ in domain if v in left and v not in right]
        columns = [v for v, _ in domain if v in right and v not in left]
        packed = any(not integers.is_linear(r.index) for r in self.reads[products[0].operands[1]])
        if not columns or not (rows or (packed and self.target.panel > 1)):
            return None
        self.uses_dot = True
        half = self.formula.terms[products[0].operands[0]].dtype in dtypes.HALVES
        height, width, self.depth = self.tiles.matmul_half if half else self.tiles.matmul
        if not rows:
            self.unit = (as_axis(lang.span(1)),)
        return {columns[-1]: width} | ({rows[-1]: height} if rows else {})

    def _row_reduction(self, rows: Domain, columns: Domain) -> dict[Variable, int]:
        budget = 4 * self.tiles.map
        along = any(
            stride(read.index, fold.variable) in (1, -1)
            and set(leaves(read.index)) > {fold.variable}
            for number, fold in self.folds.items()
            for read in self.reads[number][-1:]
        )
        if rows and not along:
            blocks = _blocks(rows, _COLUMNS)
            self.depth = max(1, budget // _COLUMNS)
            return blocks
        longest = max(greatest(fold.index) for fold in self.folds.values())
        work = max(longest, greatest(integers.product(size for _, size in columns)), 1)
        return _blocks(rows, _floor_power_of_two(budget // min(work, self.tiles.fold)))

    def index(self, index: Int) -> Int:
        def position(atom: Atom) -> Int | None:
            if atom in self.lookups:
                return values.as_index(self.term(self.lookups[atom]))
            return self.positions.get(atom)

        return integers.substitute(index, position)

    def mask(self, guards: tuple[Int, ...]) -> Tile | None:
        tests = [values.holds(self.index(guard)) for guard in guards]
        return reduce(operator.and_, tests) if tests else None

    def term(self, number: int) -> Tile:
        if number not in self.known:
            self.known[number] = self._term(number)
        return self.known[number]

    def _term(self, number: int) -> Tile:
        term = self.formula.terms[number]
        if isinstance(term, Fold):
            return self._fold(term)
        operands = [self.term(operand) for operand in term.operands]
        match term:
            case Read():
                address, mask = self.index(term.index), self.mask(term.guards)
                axes = self.unit if len(program.axes_of(address)) == 1 else ()
                return values.load(self.parameters[term.parameter], term.dtype, address, mask, axes)
            case Literal(bits=Variable() as variable):
                return values.emit(program.Argument((), term.dtype, variable))
            case Literal(bits=int() as bits):
                return Tile(program.Constant((), term.dtype, bits))
            case Count():
                return Index(self.index(term.index)).astype(term.dtype)
            case Choose():
                return lang.where(values.holds(self.index(term.index)), *operands)
            case Compute():
                inputs = tuple(operand.value for operand in operands)
                axes = program.union(value.axes for value in inputs)
                return values.emit(program.Apply(axes, term.dtype, term.op, inputs))
        assert isinstance(term, Lookup)
        at, size, mask = operands[0], Index(term.index), self.mask(term.guards)
        at = lang.where(at < 0, at + size, at)
        inside = (at >= 0) & (at < size)
        values.check(inside if mask is None else inside | ~mask)
        safe = lang.where(inside, at, 0).value
        return Index(program.Computed(safe, 0, term.variable.greatest + 1).expr)

    def _fold(self, fold: Fold) -> Tile:
        outside, number = self.known, self.formula.terms.index(fold)
        axes = program.union(
            program.axes_of(position)
            for variable, position in self.positions.items()
            if variable in self.variables[number] and variable != fold.variable
        )
        start = (
            lang.carry(
                identity(fold.op, fold.dtype),
                *(Index(a.expr) for a in self.unit + axes),
                dtype=fold.dtype,
            )
            if greatest(fold.index) > self.depth or not isinstance(fold.index, int)
            else None
        )
        for depth in lang.tiles(fold.index, block=self.depth):
            self.known, self.positions[fold.variable] = dict(outside), depth.index
            parts = [self.term(operand) for operand in fold.operands]
            if self.uses_dot and _are_matrices(parts):
                total = lang.dot(parts[0], parts[1], 0 if start is None else start)
            else:
                body = reduce(operator.mul, (part.astype(fold.dtype) for part in parts))
                total = functions.reduce(fold.op, body, depth)
                total = total if start is None else values.apply(fold.op, start, total)
            if start is not None:
                start.set(total)
        del self.positions[fold.variable]
        self.known = outside
        return total if start is None else Tile(start.value)


def _are_matrices(parts: list[Tile]) -> bool:
    axes = [part.value.axes for part in parts]
    return [len(group) for group in axes] == [2, 2] and len(program.union(axes)) == 3
