"""Tile programs: what every kernel is before a back end sees it.

A program is a grid of independent tasks. A task runs a block of instructions, in which a value is a
tile: one element for each combination of positions along its *axes*. Axes have identity, so tiles
combine by axis and not by dimension number, and an axis knows where its valid positions end.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.integers import Int, Ranged, Variable
from ..ir.region import Region
from ..ir.scalar import Math


class Counter(Ranged):
    """The number of a task, or of a trip round a loop."""


class Axis(Ranged):
    """`extent` positions from `start`, of which those before `stop` are valid."""

    def __init__(self, start: Int, stop: Int, extent: int) -> None:
        super().__init__(start, stop)
        self.extent = extent
        self.greatest = min(self.greatest, integers.greatest(start) + extent - 1)

    @property
    def ceilings(self) -> list[Int]:
        return [self.stop - 1, self.start + (self.extent - 1)]


class Computed(Ranged):
    """An integer tile that is used as an index."""

    def __init__(self, value: Value, start: Int, stop: Int) -> None:
        super().__init__(start, stop)
        self.value = value


Axes = tuple[Axis, ...]


def union(groups: Iterable[Iterable[Axis]]) -> Axes:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def volume(axes: Axes) -> int:
    return math.prod(axis.extent for axis in axes)


def axes_of(index: Int) -> Axes:
    return union(
        atom.value.axes if isinstance(atom, Computed) else [atom]
        for atom in integers.leaves(index)
        if isinstance(atom, Axis | Computed)
    )


def at_start(index: Int) -> Int:
    """An index with each axis taken apart, into where it starts and a fresh axis from zero."""
    parts = {axis: axis.start + Axis(0, axis.extent, axis.extent).expr for axis in axes_of(index)}
    return integers.substitute(index, parts.get)


def is_contiguous(address: Int, axis: Axis, run: int) -> bool:
    """Whether each run of so many positions, from the start of an axis on, is one in memory."""
    runs, lane = Variable("run", 0, (axis.extent - 1) // run), Variable("lane", 0, run - 1)
    moved = integers.substitute(address, {axis: axis.start + runs.expr * run + lane.expr}.get)
    return integers.stride(moved, lane) == 1


def values_in(index: Int) -> Iterator[Value]:
    return (atom.value for atom in integers.leaves(index) if isinstance(atom, Computed))


@dataclass(eq=False)
class Parameter:
    """A pointer among the kernel's arguments."""

    number: int
    alignment: int  # in bytes


@dataclass(eq=False)
class Scratch(Parameter):
    """Memory of one worker's own, which is addressed like a parameter but is not an argument."""

    nbytes: int


@dataclass(eq=False)
class Cell:
    """A tile that can be assigned to, and so carried round a loop."""

    dtype: DType
    axes: Axes


@dataclass(eq=False)
class Instruction:
    axes: Axes

    def _fields(self, kind: type) -> Iterator[Any]:
        for held in vars(self).values():
            for item in held if isinstance(held, tuple) else [held]:
                if isinstance(item, kind):
                    yield item

    def indices(self) -> Iterator[Int]:
        """The integer expressions that this instruction evaluates, its axes' ends included."""
        yield from self._fields(integers.Expr)
        for axis in self._fields(Axis):
            yield from (axis.start, axis.stop)

    def inputs(self) -> list[Value]:
        return [*self._fields(Value), *(v for index in self.indices() for v in values_in(index))]


@dataclass(eq=False)
class Value(Instruction):
    dtype: DType


@dataclass(eq=False)
class Constant(Value):
    bits: int


@dataclass(eq=False)
class Argument(Value):
    """A scalar whose bits are among the kernel's arguments."""

    variable: Variable


@dataclass(eq=False)
class Position(Value):
    index: Int


@dataclass(eq=False)
class Holds(Value):
    """Whether `index >= 0`."""

    index: Int


@dataclass(eq=False)
class Load(Value):
    """Zero where the mask is false. The address counts elements of this value's dtype."""

    parameter: Parameter
    address: Int
    mask: Value | None


@dataclass(eq=False)
class Current(Value):
    """What a cell holds at this point."""

    cell: Cell


@dataclass(eq=False)
class Apply(Value):
    op: Math
    operands: tuple[Value, ...]


@dataclass(eq=False)
class Reduce(Value):
    op: Math
    operand: Value
    over: Axes


@dataclass(eq=False)
class Take(Value):
    """The operand at another position along one of its axes. Zero where that is not valid."""

    operand: Value
    along: Axis
    position: Int


@dataclass(eq=False)
class Dot(Value):
    """`initial + sum(left * right)` over `depth`. The axes are left's other one, then right's."""

    left: Value
    right: Value
    initial: Value
    depth: Axis


@dataclass(eq=False)
class Translate(Value):
    """A word with each of its bytes, which is below 16, replaced by that entry of a table."""

    word: Value
    table: tuple[int, ...]


@dataclass(eq=False)
class Quads(Value):
    """The sum of the products of two words' bytes."""

    signed: Value
    unsigned: Value


@dataclass(eq=False)
class ByteDot(Dot):
    """A product of words, each four signed bytes on the left or unsigned ones on the right.

    A step of `depth` is a group of `quads`. It adds their integer product, times both scales. The
    integer starts from `sums` or, if there is a `minimum`, the step adds `sums * minimum` too.
    """

    quads: Axis
    period: int  # the steps after which the right operand's arrangement of bits repeats
    bits: int  # that the right operand's bytes have
    left_scale: Value
    right_scale: Value
    sums: Value
    minimum: Value | None
    stream: Value  # a load that keeps pace with those of the right operand, to prefetch from


@dataclass(eq=False)
class Store(Instruction):
    parameter: Parameter
    address: Int
    mask: Value | None
    value: Value


@dataclass(eq=False)
class Assign(Instruction):
    cell: Cell
    value: Value


@dataclass(eq=False)
class Check(Instruction):
    """Set the error word unless the condition holds at every valid position."""

    condition: Value
    refusal: str | None = None  # of a bad value, not a bad index, in a kernel that checks no index


@dataclass(eq=False)
class Block(Instruction):
    body: list[Instruction]


@dataclass(eq=False)
class Loop(Block):
    counter: Counter

    def indices(self) -> Iterator[Int]:
        return iter([self.counter.stop])


@dataclass(eq=False)
class Once(Block):
    """First in a program, if anywhere: a worker runs it before any of its tasks."""


@dataclass(eq=False)
class When(Block):
    condition: Value


def walk(
    body: list[Instruction], within: tuple[Block, ...] = ()
) -> Iterator[tuple[Instruction, tuple[Block, ...]]]:
    """Every instruction in order, with the blocks around it."""
    for instruction in body:
        yield instruction, within
        if isinstance(instruction, Block):
            yield from walk(instruction.body, (*within, instruction))


@dataclass(eq=False)
class Program:
    """Its argument record is an address for each parameter, then a word for each variable.

    Programs are equal when they print alike.
    """

    name: str
    parameters: list[Parameter]
    grid: list[Counter]  # the last one varies fastest
    body: list[Instruction]
    text: str = field(default="", repr=False)
    variables: list[Variable] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __repr__(self) -> str:
        return self.name

    @property
    def scalars(self) -> tuple[Int, ...]:
        """What each variable is, in the call that was traced."""
        return tuple(variable.expr for variable in self.variables)

    @cached_property
    def tasks(self) -> Int:
        return integers.product(integers.maximum(counter.stop, 0) for counter in self.grid)

    @cached_property
    def accesses(self) -> list[tuple[int, Region, bool]]:
        """Each distinct load and store: the parameter's number, the region, and if it writes."""
        found: dict[tuple[int, Region, bool], None] = {}
        for access, _ in walk(self.body):
            if isinstance(access, Load | Store) and not isinstance(access.parameter, Scratch):
                dtype = access.dtype if isinstance(access, Load) else access.value.dtype
                region = Region.at(access.address, dtype.itemsize)
                found[access.parameter.number, region, isinstance(access, Store)] = None
        return list(found)

    @cached_property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted({number for number, _, writes in self.accesses if writes}))

    @cached_property
    def can_fail(self) -> bool:
        return any(isinstance(instruction, Check) for instruction, _ in walk(self.body))


class NativeArgument(NamedTuple):
    """A word of the record: an integer, or so many bytes on from a parameter's address."""

    parameter: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class Native(Program):
    """Hand-written source for one kind of device. It has no instructions to infer anything from.

    It has a variable for each argument, and a last one for its count of tasks.
    """

    source: str
    arguments: tuple[NativeArgument, ...]
    words: tuple[Int, ...]
    declared: list[tuple[int, Region, bool]]
    threads: int
    scratch: int  # bytes

    @property
    def scalars(self) -> tuple[Int, ...]:
        return self.words

    @cached_property
    def tasks(self) -> Int:
        return self.variables[-1].expr

    @cached_property
    def accesses(self) -> list[tuple[int, Region, bool]]:
        return self.declared


def constant(value: dtypes.Number, dtype: DType) -> Constant:
    return Constant((), dtype, dtypes.to_bits(value, dtype))
