"""The instructions of a tile program.

A value is a tile: one element for each combination of positions along its axes. An instruction
refers to its inputs directly, and is compared by identity. Passes copy and print instructions field
by field, so a new kind needs no case of its own there.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.integers import Int, Variable
from ..ir.scalar import Math
from .axes import Axes, Axis, Counter, values_in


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

    @property
    def twin(self) -> Axis | None:
        """The axis that stands in for `along`, if this is only the operand under another name."""
        span = self.along.start, self.along.extent
        alike = (axis for axis in self.axes if (axis.start, axis.extent) == span)
        return next((axis for axis in alike if self.position == axis.expr), None)

    @property
    def flipped(self) -> int:
        """The bits in which each position differs from the one it takes, if those never vary."""
        bits = integers.substitute(self.position, {self.along: 0}.get)
        if not isinstance(bits, int) or not 0 <= bits < self.along.extent:
            return 0
        is_flip = self.position == integers.exclusive_or(self.along.expr, bits)
        return bits if is_flip and self.along.start == 0 else 0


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

    @property
    def dtype(self) -> DType:
        return self.value.dtype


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


def constant(value: dtypes.Number, dtype: DType) -> Constant:
    return Constant((), dtype, dtypes.to_bits(value, dtype))


def walk(
    body: list[Instruction], within: tuple[Block, ...] = ()
) -> Iterator[tuple[Instruction, tuple[Block, ...]]]:
    """Every instruction in order, with the blocks around it."""
    for instruction in body:
        yield instruction, within
        if isinstance(instruction, Block):
            yield from walk(instruction.body, (*within, instruction))


def flatten(body: list[Instruction]) -> Iterator[Instruction]:
    """Every instruction in order, those inside blocks included."""
    return (instruction for instruction, _ in walk(body))
