"""Emit integer expressions, as narrow as their bounds allow: indices, masks and addresses."""

from __future__ import annotations

import itertools
import math
import operator
from abc import ABC, abstractmethod
from functools import reduce

from ...ir import dtypes, integers
from ...ir.dtypes import DType
from ...ir.integers import Atom, Compound, Int, Variable, leaves
from ...ir.scalar import Math
from ...lang.axes import Computed
from ...lang.instructions import Value
from .. import arithmetic
from ..emitter import Access, Array, Emitter, Register, stored_type
from .points import Point


class Indexer(ABC):
    def __init__(self, emitter: Emitter) -> None:
        self.emitter = emitter
        self.registers: dict[Atom, Register] = {}  # that hold the variables and the counters
        self._names = itertools.count()

    @abstractmethod
    def value(self, value: Value, point: Point) -> Register:
        """The element of a tile, which an index may be computed from."""

    def name(self, register: Register, count: int) -> Int:
        """A variable for a register that holds a number below `count`."""
        variable = Variable(f"#{next(self._names)}", 0, max(count - 1, 0))
        self.registers[variable] = register
        return variable.expr

    def index(self, index: Int, point: Point | None = None, dtype: DType | None = None) -> Register:
        """The value of a resolved expression, in 64 bits only if its bounds need them."""
        point = point or Point()
        if dtype is None:
            dtype = self.emitter.index_type if _fits(index) else dtypes.int64
        if (index, dtype) in point.known:
            return point.known[index, dtype]
        # Bounds rule out overflow, but an index that was loaded has not been held to them yet.
        exact = not any(isinstance(atom, Computed) for atom in leaves(index))
        parts = []
        for atom, scale in integers.terms(index).items():
            part = self._atom(atom, point, dtype)
            if scale != 1:
                part = self.emitter.apply(Math.MUL, part, scale, exact=exact)
            parts.append(part)
        if integers.constant(index) or not parts:
            parts.append(self.emitter.constant(integers.constant(index), dtype))
        parts.sort(key=lambda part: part.width)  # add up the scalars before any vector
        total = reduce(lambda a, b: self.emitter.apply(Math.ADD, a, b, exact=exact), parts)
        point.known[index, dtype] = total
        return total

    def _atom(self, atom: Atom, point: Point, dtype: DType) -> Register:
        if atom == point.lane:
            return self.emitter.lanes(point.width, dtype)
        if isinstance(atom, Computed):
            return self.value(atom.value, point).to(dtype)
        if not isinstance(atom, Compound):
            return self.registers[atom].to(dtype)
        a, b = (self.index(operand, point, dtype) for operand in (atom.left, atom.right))
        if atom.function is operator.mul:
            return a * b
        if atom.function is integers.exclusive_or:
            return a ^ b
        if atom.function is integers.minimum:
            return (a < b).select(a, b)
        op = Math.MOD if atom.function is operator.mod else Math.FLOORDIV
        if integers.least(atom.left) < 0 or integers.least(atom.right) < 1:
            return arithmetic.compute(op, [a, b], dtype, dtype)
        a, b = (operand.view(dtypes.unsigned(dtype.itemsize)) for operand in (a, b))
        return (a % b if op is Math.MOD else a / b).view(dtype)

    def holds(self, margin: Int, point: Point) -> Register | None:
        """Whether a resolved expression is nonnegative. None means that it always is."""
        if integers.least(margin) >= 0:
            return None
        whole = margin // point.width
        if point.lane in leaves(margin) and point.lane not in leaves(whole):
            margin = whole  # the lanes pass or fail together
        narrow = dtypes.int32 if point.varies(margin) and _fits(margin) else None
        return self.index(margin, point, narrow) >= 0

    def access(
        self, array: Array, dtype: DType, address: Int, point: Point,
        alignment: int = 16, mask: Register | None = None,
    ) -> Access:  # fmt: skip
        """Split a resolved address into a scalar base and the lanes' steps from it."""
        dtype = stored_type(dtype)
        pairs = [(a, n) for a, n in integers.terms(address).items() if point.varies(a.expr)]
        varying = integers.linear(pairs, 0)
        base = address - varying
        step: int | Register = integers.terms(varying).get(point.lane, 0)
        if varying != point.lane.expr * step:
            step = self.index(varying, point, dtypes.int32 if _fits(varying) else dtypes.int64)
        width = point.width if pairs or (mask is not None and mask.width > 1) else 1
        alignment = math.gcd(alignment, integers.divisor(base) * dtype.itemsize)
        return Access(array, dtype, width, self.index(base, point), step, alignment, mask)


def _fits(index: Int) -> bool:
    """Whether an expression, and every partial sum within it, fits in 32 bits."""
    reach = abs(integers.constant(index))
    for atom, scale in integers.terms(index).items():
        reach += abs(scale) * max(abs(atom.least), abs(atom.greatest), 1)
        if isinstance(atom, Compound) and not (_fits(atom.left) and _fits(atom.right)):
            return False
    return reach < 2**31
