"""Write a formula as a tile program, in the same language that users have.

Needs: a formula and its division among tasks. Leaves: a tile program.
"""

from __future__ import annotations

import operator
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache, reduce
from itertools import pairwise

from ... import lang
from ...ir import integers
from ...ir.dtypes import FLOATS
from ...ir.integers import Atom, Int, Variable
from ...ir.quantization import BLOCK
from ...ir.scalar import identity
from ...ir.view import unravel
from ...lang import functions, instructions, values
from ...lang.axes import Axes, Axis, Computed, axes_of, union
from ...lang.builder import Builder, building
from ...lang.control import as_axis
from ...lang.instructions import Parameter
from ...lang.program import Program
from ...lang.target import Target
from ...lang.values import Carry, Index, Tile
from .decoding import Decoder, Operand
from .division import Blocks
from .formula import Choose, Compute, Count, Decode, Fold, Formula, Literal, Lookup, Read
from .merging import merge_dimensions, split_dimensions
from .rounding import byte_dot, store_rounded
from .schedules import divide
from .unrolling import unroll_short_folds


@lru_cache(maxsize=1024)
def tile_program(formula: Formula, target: Target) -> Program:
    if target.threads == 1:
        formula = split_dimensions(merge_dimensions(unroll_short_folds(formula)), target.panel)
    else:
        formula = merge_dimensions(formula)
    with building(formula.name, target) as builder:
        _Tiler(formula, builder).run()
        return builder.finish()


def element(formula: Formula, inputs: list[Parameter], position: Int) -> Tile:
    """The result at these positions of its buffer, for a formula with no folds."""
    terms = _Terms(formula, dict(enumerate(inputs, 1)))
    index = unravel(position, tuple(size for _, size in formula.domain))
    terms.positions = {variable: at for (variable, _), at in zip(formula.domain, index)}
    return terms.term(formula.result)


class _Terms:
    """The tile of each term, once the formula's variables have positions."""

    def __init__(self, formula: Formula, parameters: dict[int, Parameter]) -> None:
        self.formula, self.parameters = formula, parameters
        self.positions: dict[Atom, Int] = {}
        self.known: dict[int, Tile] = {}
        self.unit: Axes = ()  # the one row of a product of a vector and a matrix

    def index(self, index: Int) -> Int:
        def position(atom: Atom) -> Int | None:
            if atom in self.formula.lookups:
                return values.as_index(self.term(self.formula.lookups[atom]))
            return self.positions.get(atom)

        return integers.substitute(index, position)

    def mask(self, guards: tuple[Int, ...]) -> Tile | None:
        tests = [values.holds(self.index(guard)) for guard in guards]
        return reduce(operator.and_, tests) if tests else None

    def decoded(self, term: Decode) -> Operand:
        columns, parameter = term.encoding.shape[-1], self.parameters[term.parameter]
        row, column = self.index(term.index // columns), self.index(term.index % columns)
        return Operand(Decoder(parameter, term.encoding, row, self.mask(term.guards)), column)

    def term(self, number: int) -> Tile:
        if number not in self.known:
            self.known[number] = self._term(number)
        return self.known[number]

    def _term(self, number: int) -> Tile:
        term = self.formula.terms[number]
        operands = [self.term(operand) for operand in term.operands]
        match term:
            case Decode():
                decoder, column = self.decoded(term)
                return decoder.element(column)
            case Read():
                address, mask = self.index(term.index), self.mask(term.guards)
                axes = self.unit if len(axes_of(address)) == 1 else ()
                return values.load(self.parameters[term.parameter], term.dtype, address, mask, axes)
            case Literal(bits=Variable() as variable):
                return values.emit(instructions.Argument((), term.dtype, variable))
            case Literal(bits=int() as bits):
                return Tile(instructions.Constant((), term.dtype, bits))
            case Count():
                return Index(self.index(term.index)).astype(term.dtype)
            case Choose():
                return lang.where(values.holds(self.index(term.index)), *operands)
            case Compute():
                inputs = tuple(operand.value for operand in operands)
                axes = union(value.axes for value in inputs)
                return values.emit(instructions.Apply(axes, term.dtype, term.op, inputs))
        assert isinstance(term, Lookup)
        return self._checked_index(term, *operands)

    def _checked_index(self, term: Lookup, at: Tile) -> Index:
        """A negative one counts from the end. One out of range is reported, and then reads as 0."""
        size, mask = Index(term.index), self.mask(term.guards)
        at = lang.where(at < 0, at + size, at)
        inside = (at >= 0) & (at < size)
        values.check(inside if mask is None else inside | ~mask)
        safe = lang.where(inside, at, 0).value
        return Index(Computed(safe, 0, term.variable.greatest + 1).expr)


class _Tiler(_Terms):
    def __init__(self, formula: Formula, builder: Builder) -> None:
        super().__init__(formula, dict(enumerate(map(builder.parameter, formula.alignments))))
        self.division = divide(formula, builder.target)
        self.is_alone = builder.target.threads == 1
        if not self.division.has_rows and self.is_alone:
            self.unit = (as_axis(lang.span(1)),)
        self.row: Index | None = None  # the one axis of all the folds and the result, if it can be
        self.alike: dict[Hashable, Tile] = {}  # terms that are the same once they are on that axis

    def _whole_row(self) -> Index | None:
        """If each pass over the row is one tile, then it need be loaded and mapped only once."""
        loops, lengths = self.division.loops, {fold.index for fold in self.formula.folds.values()}
        if len(loops) != 1:
            return None
        ((_, size, block),) = loops
        is_whole = lengths == {size} == {block} and block <= self.division.depth
        return lang.span(size) if is_whole else None

    def _tiles(self, size: Int, block: int) -> Iterable[Index]:
        return lang.tiles(size, block=block) if self.row is None else [self.row]

    def _term(self, number: int) -> Tile:
        term = self.formula.terms[number]
        if self.division.seams and isinstance(term, Choose):  # a piece has only one of the parts
            least, greatest = integers.bounds(self.index(term.index))
            if least >= 0 or greatest < 0:
                return self.term(term.operands[greatest < 0])
        if self.row is None or not isinstance(term, Read | Compute):
            return super()._term(number)
        inputs = tuple(self.term(operand).value for operand in term.operands)
        key = replace(term.map(self.index), operands=()), inputs
        if key not in self.alike:
            tile = super()._term(number)
            # A load is repeated for each use, but what is computed from it stays in registers.
            # So a group's load gets a bitcast, which does nothing else.
            is_held = isinstance(term, Read) and term.dtype in FLOATS and not self.is_alone
            self.alike[key] = tile.bitcast(term.dtype) if is_held else tile
        return self.alike[key]

    def run(self) -> None:
        """Declare the tasks, compute the folds, and then compute and store the result."""
        formula = self.formula
        for variable, size, block in self.division.tasks:
            axis = lang.tile(size, block) if block > 1 else lang.task(size)
            self.positions[variable] = axis.index
        self.row = self._whole_row()
        for variable in dict.fromkeys(fold.variable for fold in formula.folds.values()):
            self._fold({n: fold for n, fold in formula.folds.items() if fold.variable == variable})
        for _ in self._pieces() if self.division.seams else self._loops(self.division.loops):
            result, address = self.term(formula.result), self.index(formula.address)
            if formula.encoding:
                columns = as_axis(Index(self.positions[formula.domain[-1][0]]))
                store_rounded(self.parameters[0], formula.encoding, address, result, columns)
            else:
                values.store(self.parameters[0], address, result.value, None, self.unit)

    def _pieces(self) -> Iterator[None]:
        for start, stop in pairwise(self.division.seams):
            self.known = {}
            self.positions[self.formula.domain[-1][0]] = lang.span(stop - start).index + start
            yield

    def _loops(self, blocks: Blocks) -> Iterator[None]:
        if not blocks:
            yield
            return
        variable, size, block = blocks[0]
        for axis in self._tiles(size, block):
            self.positions[variable] = axis.index
            yield from self._loops(blocks[1:])

    def _fold(self, folds: dict[int, Fold]) -> None:
        """Folds over one variable share a loop, and so the operands that they have in common."""
        first, outside, depth = next(iter(folds.values())), self.known, self.division.depth
        one_trip = isinstance(first.index, int) and first.index <= depth
        carries = {} if one_trip else {n: self._start(n, fold) for n, fold in folds.items()}
        totals = {}
        for axis in self._tiles(first.index, depth):
            self.known, self.positions[first.variable] = dict(outside), axis.index
            in_bytes = {n: self._byte_axes(fold, as_axis(axis)) for n, fold in folds.items()}
            others = {n: fold for n, fold in folds.items() if not in_bytes[n]}
            operands = {n: list(map(self.term, fold.operands)) for n, fold in others.items()}
            for number, fold in folds.items():
                so_far = carries.get(number)
                if axes := in_bytes[number]:
                    left, right = self._decoded_operands(fold)
                    start = 0 if so_far is None else so_far
                    totals[number] = byte_dot(left, right, axes, as_axis(axis), start)
                else:
                    totals[number] = self._combine(fold, operands[number], axis, so_far)
                if carries:
                    carries[number].set(totals[number])
        del self.positions[first.variable]
        self.known = outside | totals | {n: Tile(carry.value) for n, carry in carries.items()}

    def _decoded_operands(self, fold: Fold) -> list[Operand]:
        terms = (self.formula.terms[operand] for operand in fold.operands)
        return [self.decoded(term) for term in terms if isinstance(term, Decode)]

    def _byte_axes(self, fold: Fold, depth: Axis) -> Axes:
        """The rows and the columns, if this multiplies whole blocks of inputs rounded for it."""
        if not self.division.uses_dot or len(operands := self._decoded_operands(fold)) != 2:
            return ()
        (inputs, _), (weights, _) = operands
        rows, columns = axes_of(inputs.row) or self.unit, axes_of(weights.row)
        wanted = weights.encoding.format.inputs(with_sums=self.is_alone)
        starts = [operand.column - depth.expr for operand in operands]
        is_whole = all(integers.divisor(at) % BLOCK == 0 and not axes_of(at) for at in starts)
        # A group takes one row in each task. No axis may serve as two of the three.
        axes = union([rows, columns, [depth]])
        is_matrix = len(rows) == self.is_alone and len(columns) == 1 and len(axes) == len(rows) + 2
        return axes[:-1] if inputs.encoding.format is wanted and is_whole and is_matrix else ()

    def _start(self, number: int, fold: Fold) -> Carry:
        """The running total of a fold that takes several trips."""
        varying = (at for v, at in self.positions.items() if v in self.formula.variables[number])
        axes = union([self.unit, *map(axes_of, varying)])
        start = identity(fold.op, fold.dtype)
        return lang.carry(start, *(Index(axis.expr) for axis in axes), dtype=fold.dtype)

    def _combine(self, fold: Fold, parts: list[Tile], axis: Index, so_far: Tile | None) -> Tile:
        """One trip of a fold: a `dot` if its operands are two matrices, and else a reduction."""
        axes = [part.value.axes for part in parts] if self.division.uses_dot else []
        if list(map(len, axes)) == [2, 2] and len(union(axes)) == 3:
            return lang.dot(parts[0], parts[1], 0 if so_far is None else so_far)
        body = reduce(operator.mul, (part.astype(fold.dtype) for part in parts))
        total = functions.reduce(fold.op, body, axis)
        return total if so_far is None else values.apply(fold.op, so_far, total)
