"""Block formats for weights: what their bytes mean, and where those bytes lie on a device.

An element is `scale * (code - zero) + minimum`. A *block* of a row has one scale and perhaps one
minimum, which each *group* within it may multiply by small integers of its own. The formats are
GGML's, and keep its arrangement of bits; only whole *planes* of bytes are moved.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import NamedTuple

from . import dtypes
from .dtypes import DType
from .integers import Int, round_up

_WIDEST_LOAD = 16  # bytes
BLOCK = 32  # elements; every format's blocks are a multiple
EACH_BYTE = 0x01010101  # a byte times this fills a word with it


class Plane(NamedTuple):
    """Bytes `start` to `start + size` of every block."""

    start: int
    size: int
    unit: int = 1  # this many bytes always stay together
    is_signed: bool = False  # in the file; on a device each byte has 128 added


class Bits(NamedTuple):
    """Some bits of each of a block's integers. `locate` gives their byte, and their shift in it."""

    plane: Plane
    width: int
    locate: Callable[[Int], tuple[Int, Int]]


class Field(NamedTuple):
    """A small integer for each element or group: its parts, lowest first, less `zero`."""

    parts: tuple[Bits, ...]
    zero: int = 0
    is_signed: bool = False  # on the device too


class Factor(NamedTuple):
    """A block's scale or minimum. A uint8 is an exponent, and stands for `2 ** (it - 128)`."""

    start: int
    dtype: DType = dtypes.float16
    field: Field | None = None  # each group's multiple of it
    sign: int = 1

    @property
    def plane(self) -> Plane:
        return Plane(self.start, self.dtype.itemsize, self.dtype.itemsize)


class Sums(NamedTuple):
    """Of each group of inputs: what a product needs to allow for the weights' zero or minimum.

    It is the int32 sum of the codes times `-zero` or, with no zero, the float32 sum of the values.
    """

    plane: Plane
    zero: int | None


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    name: str
    block: int  # elements
    group: int  # elements that share a multiple of the scale
    codes: Field
    scale: Factor
    minimum: Factor | None = None
    table: tuple[int, ...] = ()  # what each code stands for, if not itself
    sums: Sums | None = None

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def planes(self) -> list[Plane]:
        factors = [factor for factor in (self.scale, self.minimum) if factor]
        fields = [self.codes, *(factor.field for factor in factors if factor.field)]
        parts = {bits.plane for field in fields for bits in field.parts}
        parts |= {self.sums.plane} if self.sums else set()
        return sorted(parts | {factor.plane for factor in factors})

    @cached_property
    def nbytes(self) -> int:
        """Of a block."""
        return sum(plane.size for plane in self.planes)

    @property
    def bits(self) -> int:
        """Of the unsigned bytes that are multiplied: codes, or a table's values plus 128."""
        return 8 if self.table else sum(bits.width for bits in self.codes.parts)

    @property
    def zero(self) -> int:
        """The byte that stands for nothing."""
        return 128 if self.table else self.codes.zero

    def inputs(self, with_sums: bool) -> Format:
        """What the other operand is rounded to, for a product of bytes."""
        return _inputs(self.group, None if self.minimum else self.zero) if with_sums else _BYTES


def _bits(plane: Plane, width: int, run: int, skip: int = 0) -> Bits:
    """`run` integers fill the lowest bits of as many bytes, the next `run` the bits above those."""
    layers = 8 // width

    def locate(number: Int) -> tuple[Int, Int]:
        layer = (number + skip) // run
        return layer // layers * run + (number + skip) % run, layer % layers * width

    return Bits(plane, width, locate)


def _field(count: int, zero: int, *parts: tuple[int, int, int], unit: int = 1) -> Field:
    """`count` integers. Each part is the start of a plane, a width and a run."""
    bits = (
        _bits(Plane(start, count * width // 8, unit, is_signed=width == 8), width, run)
        for start, width, run in parts
    )
    return Field(tuple(bits), zero)


_codes = partial(_field, unit=4)  # a processor multiplies four bytes at a time


def _six_bits(half: int) -> Field:
    """The eight scales (0) or minimums (1) of q4_k and q5_k, which share twelve bytes."""
    plane, first = Plane(4, 12), 4 * half
    low = Bits(plane, 4, lambda n: (first + n + n // 4 * (4 - first), n // 4 * first))
    return Field((low, Bits(plane, 2, lambda n: (first + n % 4, 4 + n // 4 * 2))))


_BYTES = Format(
    "int8",
    block=32,
    group=32,
    codes=Field((_bits(Plane(0, 32, 4), 8, 32),), is_signed=True),
    scale=Factor(32, dtypes.float32),
)


@cache
def _inputs(group: int, zero: int | None) -> Format:
    sums = Sums(Plane(36, 32 // group * 4, 4), zero)
    return replace(_BYTES, name=f"int8({group}, {zero})", group=group, sums=sums)


def _formats() -> Iterator[Format]:
    """Each has a name, the sizes of a block and a group, its codes, and then its factors."""
    first, second = Factor(0), Factor(2)
    yield Format("q4_0", 32, 32, _codes(32, 8, (2, 4, 16)), first)
    yield Format("q4_1", 32, 32, _codes(32, 0, (4, 4, 16)), first, second)
    yield Format("q5_0", 32, 32, _codes(32, 16, (6, 4, 16), (2, 1, 1)), first)
    yield Format("q5_1", 32, 32, _codes(32, 0, (8, 4, 16), (4, 1, 1)), first, second)
    yield Format("q8_0", 32, 32, _codes(32, 128, (2, 8, 32)), first)

    low, high = (Field((_bits(Plane(0, 16), 4, 16, skip),)) for skip in (0, 16))
    factors = Factor(80, field=low), Factor(82, field=high, sign=-1)
    yield Format("q2_k", 256, 16, _codes(256, 0, (16, 2, 32)), *factors)
    scale = Factor(108, field=_field(16, 32, (96, 4, 8), (104, 2, 4)))
    yield Format("q3_k", 256, 16, _codes(256, 4, (32, 2, 32), (0, 1, 32)), scale)
    factors = Factor(0, field=_six_bits(0)), Factor(2, field=_six_bits(1), sign=-1)
    yield Format("q4_k", 256, 32, _codes(256, 0, (16, 4, 32)), *factors)
    yield Format("q5_k", 256, 32, _codes(256, 0, (48, 4, 32), (16, 1, 32)), *factors)
    scale = Factor(208, field=_field(16, 128, (192, 8, 16)))
    yield Format("q6_k", 256, 16, _codes(256, 32, (0, 4, 64), (128, 2, 32)), scale)

    table = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
    yield Format("iq4_nl", 32, 32, _codes(32, 0, (2, 4, 16)), first, table=table)
    scale = Factor(0, field=_field(8, 32, (4, 4, 1), (2, 2, 1)))
    yield Format("iq4_xs", 256, 32, _codes(256, 0, (8, 4, 16)), scale, table=table)
    table = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
    yield Format("mxfp4", 32, 32, _codes(32, 0, (1, 4, 16)), Factor(0, dtypes.uint8), table=table)


FORMATS = {format.name: format for format in _formats()}


class Steps(NamedTuple):
    """Where a plane starts, and the bytes from one of each of these to the next."""

    start: int
    panel: int
    block: int
    unit: int
    row: int  # within a panel


@dataclass(frozen=True)
class Encoding:
    """A stack of matrices in a format, as one buffer.

    With panels of several rows, a unit of each row lies side by side, and a block's planes follow
    each other, so that one thread reads one stream of whole vectors. Otherwise each plane is a
    row-major matrix of its own, so that neighbouring threads read neighbouring bytes.
    """

    format: Format
    shape: tuple[int, ...]  # [..., rows, columns]
    panel: int

    @property
    def padded(self) -> tuple[int, ...]:
        """The shape, with whole panels of rows."""
        return (*self.shape[:-2], round_up(self.shape[-2], self.panel), self.shape[-1])

    @property
    def _blocks(self) -> int:
        return round_up(math.prod(self.padded) // self.format.block, _WIDEST_LOAD)

    @property
    def nbytes(self) -> int:
        return self._blocks * self.format.nbytes

    def steps(self, plane: Plane) -> Steps:
        blocks, rows = self.shape[-1] // self.format.block, self.panel
        if rows == 1:
            return Steps(plane.start * self._blocks, blocks * plane.size, plane.size, plane.unit, 0)
        block = self.format.nbytes * rows
        return Steps(plane.start * rows, blocks * block, block, plane.unit * rows, plane.unit)
