"""What a back end supplies: machine instructions on short vectors, and nothing about tiles."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.integers import round_up
from ..ir.quantization import EACH_BYTE
from ..ir.scalar import COMPARISONS, Math, Operators

ALIGNMENT = 1024  # of large arrays in scratch memory, as swizzling needs


def machine_type(dtype: DType) -> DType:
    """Half floats travel as their bits; arithmetic on them is done in float32."""
    return dtypes.uint16 if dtype in dtypes.HALVES else dtype


def stored_type(dtype: DType) -> DType:
    """The type of an element in memory, where a boolean takes a byte."""
    return dtypes.uint8 if dtype == dtypes.bool_ else machine_type(dtype)


class Register(Operators):
    """`width` lanes of a machine type. Its operators are the machine's, not NumPy's: integer `/`
    and `%` truncate, and dividing by zero or shifting too far is undefined."""

    __slots__ = ("code", "dtype", "emitter", "width")

    def __init__(self, emitter: Emitter, code: Any, dtype: DType, width: int) -> None:
        self.emitter, self.code, self.dtype, self.width = emitter, code, dtype, width

    def _apply(self, op: Math, *operands: Any) -> Register:
        return self.emitter.apply(op, *operands)

    def to(self, dtype: DType) -> Register:
        return self if dtype == self.dtype else self.emitter.convert(self, dtype)

    def view(self, dtype: DType) -> Register:
        return self if dtype == self.dtype else self.emitter.bitcast(self, dtype)

    def select(self, yes: Any, no: Any) -> Register:
        return self.emitter.apply(Math.WHERE, self, yes, no)

    def fma(self, factor: Any, addend: Any) -> Register:
        return self.emitter.apply(Math.FMA, self, factor, addend)

    def call(self, op: Math) -> Register:
        return self.emitter.apply(op, self)

    def folded(self, combine: Callable[[Register, Register], Register]) -> Register:
        """One lane from all of them, by combining halves."""
        value = self
        while half := value.width // 2:
            value = combine(*(self.emitter.part(value, first, half) for first in (0, half)))
        return value


class Space(Enum):
    GLOBAL = auto()
    LOCAL = auto()  # shared by the threads of a task
    COMMON = auto()  # and by any other teams of threads that run their tasks beside them
    PRIVATE = auto()


@dataclass(frozen=True, eq=False)
class Array:
    name: str
    space: Space


@dataclass(frozen=True)
class Access:
    """Lane `i` is element `base + step * i` of an array, or `base + step[i]`."""

    array: Array
    dtype: DType
    width: int
    base: Register
    step: int | Register = 1
    alignment: int = 1  # of lane 0, in bytes
    mask: Register | None = None
    is_often_unused: bool = False  # a hint: the mask may well be false in every lane
    is_often_whole: bool = False  # a hint: it is worth asking whether it is true in every lane
    is_uncached: bool = False  # a hint: no cache would hold what it stores until that is read


@dataclass(frozen=True)
class Code:
    """A lowered kernel."""

    source: str
    threads: int
    scratch: int  # bytes
    common: int = 0  # bytes of scratch that all the teams of a work-group share
    is_divisible: bool = False  # it would also run on a part of a work-group, as a team
    awaits: bool = False  # it waits for the kernels ahead of it itself


class Emitter(ABC):
    index_type: DType  # of indices small enough for any type

    def __init__(self) -> None:
        self.scratch = 0

    def reserve(self, nbytes: int) -> int:
        """The offset of a fresh part of the kernel's scratch, aligned about as its size is."""
        offset = round_up(self.scratch, ALIGNMENT if nbytes >= ALIGNMENT else 128)
        self.scratch = offset + round_up(nbytes, 128)
        return offset

    def constant(self, value: dtypes.Number, dtype: DType) -> Register:
        if dtype in dtypes.INTEGERS:
            return self.literal(int(value) % (1 << 8 * dtype.itemsize), dtype)
        return self.literal(dtypes.to_bits(value, dtype), dtype)

    def apply(self, op: Math, *operands: Any, exact: bool = False) -> Register:
        """Scalars broadcast, and Python numbers adapt. `exact` promises no integer overflow."""
        typed = operands[1:] if op is Math.WHERE else operands
        dtype = next(operand.dtype for operand in typed if isinstance(operand, Register))
        registers = [x if isinstance(x, Register) else self.constant(x, dtype) for x in operands]
        width = max(register.width for register in registers)
        result = dtypes.bool_ if op in COMPARISONS else dtype
        code = self.primitive(op, [self.splat(x, width) for x in registers], result, exact)
        return Register(self, code, result, width)

    # Values

    @abstractmethod
    def literal(self, bits: int, dtype: DType) -> Register: ...

    @abstractmethod
    def lanes(self, width: int, dtype: DType) -> Register:
        """0, 1, 2, ..."""

    @abstractmethod
    def splat(self, value: Register, width: int) -> Register:
        """A scalar in every lane. A vector of this width comes back as it is."""

    @abstractmethod
    def part(self, value: Register, first: int, width: int) -> Register: ...

    @abstractmethod
    def primitive(self, op: Math, operands: list[Register], result: DType, exact: bool) -> Any: ...

    @abstractmethod
    def has(self, op: Math, dtype: DType) -> bool:
        """Whether the back end has its own transcendental function, or CAST for a half type."""

    @abstractmethod
    def convert(self, value: Register, dtype: DType) -> Register: ...

    @abstractmethod
    def bitcast(self, value: Register, dtype: DType) -> Register: ...

    @abstractmethod
    def widen_half(self, bits: Register, dtype: DType) -> Register: ...

    @abstractmethod
    def narrow_half(self, value: Register, dtype: DType) -> Register: ...

    def keep_order(self) -> None:
        """The compiler must not move a load or a prefetch across this point."""
        return

    def pinned(self, value: Register) -> Register:
        """A value that the compiler must work out here and keep, rather than where it is used."""
        return value

    def permute(self, a: Register, b: Register | None, lanes: list[int]) -> Register:
        """These lanes of the two, counted from `a`'s first. Only a lone thread is asked for it."""
        raise NotImplementedError

    def scale(self, value: Register, twos: Register) -> Register:
        """Multiply by two to a whole power, which is a float too, within twice a float's range."""
        info, exponent = np.finfo(value.dtype), twos.to(dtypes.int32)
        half = exponent >> 1  # two factors, so that overflow and gradual underflow come out right
        for part in (half, exponent - half):
            field = (part + (info.maxexp - 1)).to(dtypes.unsigned(value.dtype.itemsize))
            value = value * (field << info.nmant).view(value.dtype)
        return value

    def dot_pairs(self, total: Register, left: Register, right: Register) -> Register:
        """Add the products of both bfloat16 halves of each word."""
        high = [(word & 0xFFFF0000).view(dtypes.float32) for word in (left, right)]
        low = [(word << 16).view(dtypes.float32) for word in (left, right)]
        return low[0].fma(low[1], high[0].fma(high[1], total))

    def dot_quads(
        self, total: Register, signed: Register, unsigned: Register, bits: int
    ) -> Register:
        """Add the products of all four bytes of each word. The unsigned ones have only `bits`."""
        for shift in (0, 8, 16, 24):
            factor = signed.view(dtypes.int32) << (24 - shift) >> 24
            total = total + factor * ((unsigned >> shift) & 255).view(dtypes.int32)
        return total

    def translate(self, word: Register, table: tuple[int, ...]) -> Register:
        """Replace each byte, which is below 16, by that entry. Each bit halves the choices."""
        choices = [self.constant(entry * EACH_BYTE, word.dtype) for entry in table]
        for bit in range(4):
            odd = ((word >> bit) & EACH_BYTE) * 255
            choices = [a ^ ((a ^ b) & odd) for a, b in zip(choices[::2], choices[1::2])]
        return choices[0]

    # Memory

    @abstractmethod
    def pointer(self, word: int) -> Array:
        """The array whose address is this word of the argument record."""

    @abstractmethod
    def argument(self, word: int) -> Register: ...

    @abstractmethod
    def allocate(self, space: Space, dtype: DType, count: int) -> Array: ...

    @abstractmethod
    def load(self, access: Access) -> Register: ...

    @abstractmethod
    def store(self, access: Access, value: Register) -> None: ...

    @abstractmethod
    def prefetch(self, access: Access, ahead: int, is_soon: bool = True) -> None:
        """Start to fetch what lies this many bytes on: to the first cache, if it is needed soon."""

    @abstractmethod
    def variable(self, initial: Register) -> Any:
        """A mutable register, for `get` and `set`."""

    @abstractmethod
    def get(self, variable: Any) -> Register: ...

    @abstractmethod
    def set(self, variable: Any, value: Register) -> None: ...

    # Control

    @abstractmethod
    def tasks(self, count: Register) -> AbstractContextManager[Register]:
        """The loop over the tasks that fall to this worker."""

    def first_time(self) -> AbstractContextManager[None]:
        """A block that a worker may skip when it is back for more tasks, as local memory lasts."""
        return nullcontext()

    @abstractmethod
    def loop(self, count: Register, unroll: bool = False) -> AbstractContextManager[Register]: ...

    @abstractmethod
    def when(self, condition: Register) -> AbstractContextManager[None]: ...

    @abstractmethod
    def fail(self) -> None:
        """Set the error word."""

    @abstractmethod
    def finish(self, name: str, threads: int) -> Code: ...
