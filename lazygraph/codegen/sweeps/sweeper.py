"""Loop nests over layouts, and the value of any tile at a point of one."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from ...errors import DeviceError
from ...ir import dtypes, integers
from ...ir.dtypes import DType
from ...ir.integers import Atom, Compound, Int, Variable, ceil_div, leaves, round_up
from ...ir.scalar import Math
from ...lang.program import (
    Apply,
    Argument,
    Axes,
    Axis,
    Cell,
    Computed,
    Constant,
    Current,
    Holds,
    Load,
    Position,
    Program,
    Quads,
    Scratch,
    Store,
    Take,
    Translate,
    Value,
    axes_of,
)
from .. import arithmetic
from ..emitter import Access, Array, Emitter, GroupEmitter, Register, Space, machine_type
from ..passes.interior import Interior
from ..passes.layout import Layouts
from ..passes.prefetch import streams, uncached
from ..passes.spread import PANEL, Layout, Spread, held
from .reuse import Spare

_UNROLL = 256  # a thread that holds more elements of a tile than this keeps them in memory
_MAX_PRIVATE_BYTES = 2 << 20  # of a group: PoCL puts them on a stack, and crashes if they overflow


@dataclass(frozen=True)
class Coordinate:
    offset: Int  # from the start of the axis
    register: Int = 0  # among those that this thread holds
    valid: bool = False  # known to be so


@dataclass
class Point:
    """Where a sweep has got to. It stands for a vector of elements if `lane` has a range."""

    at: dict[Axis, Coordinate] = field(default_factory=dict)
    lane: Variable = field(default=Variable("lane", 0, 0))
    trips: dict[Atom, Int] = field(default_factory=dict)  # loops seen ahead of where they are
    known: dict[Any, Register] = field(default_factory=dict)

    @property
    def width(self) -> int:
        return self.lane.greatest + 1

    def moved(
        self, axis: Axis, offset: Int, register: Int = 0, run: int = 1, valid: bool = False
    ) -> Point:
        lane = Variable("lane", 0, run - 1) if run > 1 else self.lane
        within = lane.expr if run > 1 else 0
        coordinate = Coordinate(offset + within, register + within, valid)
        return Point(self.at | {axis: coordinate}, lane, self.trips)

    def resolve(self, index: Int) -> Int:
        def position(atom: Atom) -> Int | None:
            if isinstance(atom, Axis):
                return self.resolve(atom.start) + self.at[atom].offset
            return self.trips.get(atom)

        return integers.substitute(index, position)

    def margins(self, axes: Axes, whole: Collection[Axis] = ()) -> Iterator[Int]:
        """Expressions that are all nonnegative just where the point is valid on these axes."""
        for axis in axes:
            if axis in whole and not self.trips:
                yield axis.extent - 1 - self.at[axis].offset
            elif not self.at[axis].valid:
                yield self.resolve(axis.stop - 1 - axis.expr)
                if not integers.is_nonnegative(axis.start + axis.extent - axis.stop):
                    yield axis.extent - 1 - self.at[axis].offset


@dataclass
class Home:
    """The memory of a kept tile."""

    array: Array
    strides: dict[Axis, int]
    size: int
    by_register: bool  # it holds only this thread's elements
    base: Int = 0

    def address(self, point: Point) -> Int:
        address = self.base
        for axis, step in self.strides.items():
            at = point.at[axis]
            address += (at.register if self.by_register else at.offset) * step
        return address


@dataclass
class Swizzled(Home):
    """A matrix of halves in panels of columns, where row `i` has its runs of eight permuted by `i`.

    Eight rows of one column then lie in different banks, with no padding.
    """

    panel: int = 0  # elements from the start of one to the next
    run: int = 2  # rows are reordered so that a thread's columns of a product come in such runs

    def address(self, point: Point) -> Int:
        column, row = (point.at[axis].offset for axis in self.strides)
        if self.run > 2:
            held = row // (4 * self.run) * self.run + row % self.run
            row = held // 2 * 8 + row // self.run % 4 * 2 + held % 2
        run = integers.exclusive_or(column % PANEL // 8, row % 8)
        return self.base + column // PANEL * self.panel + row * PANEL + run * 8 + column % 8


@dataclass
class Panelled(Home):
    """A matrix in panels of columns, so that a block of a product reads consecutive addresses."""

    panel: int = 0  # elements from the start of one to the next

    def address(self, point: Point) -> Int:
        (columns, _), (rows, run) = self.strides.items()
        column = point.at[columns].offset
        return column // run * self.panel + point.at[rows].offset * run + column % run


class Sweeper:
    def __init__(self, program: Program, layouts: Layouts, emitter: Emitter) -> None:
        self.emitter, self.layouts, self.target = emitter, layouts, layouts.target
        self.pointers = {p: emitter.pointer(p.number) for p in program.parameters}
        words = enumerate(program.variables, len(program.parameters))
        self.registers: dict[Atom, Register] = {v: emitter.argument(word) for word, v in words}
        self.homes: dict[Value | Cell, Home] = {}
        self.interior = Interior()  # what is known of the trip that is being lowered
        self._streams = streams(layouts.sweeps) if layouts.threads == 1 else {}
        self.uncached = uncached(program, layouts.sweeps) if layouts.threads == 1 else set()
        moving = [counter for counter in program.grid if counter.stop != 1]
        self.next_task: dict[Atom, Int] = {counter: counter.expr + 1 for counter in moving[-1:]}
        self._names = itertools.count()
        self._private_bytes = 0
        self.spare = Spare()
        self.thread: Int = 0
        if isinstance(emitter, GroupEmitter):
            self.thread = self.name(emitter.thread(), layouts.threads)

    @property
    def group(self) -> GroupEmitter:
        assert isinstance(self.emitter, GroupEmitter)
        return self.emitter

    # Loops

    def name(self, register: Register, count: int) -> Int:
        """A variable for a register that holds a number below `count`."""
        variable = Variable(f"#{next(self._names)}", 0, max(count - 1, 0))
        self.registers[variable] = register
        return variable.expr

    @contextmanager
    def loop(self, count: Int, unroll: bool = False) -> Iterator[Int]:
        if count == 1:
            yield 0
            return
        with self.emitter.loop(self.index(count), unroll) as trip:
            yield self.name(trip, integers.greatest(count))

    def valid_count(self, axis: Axis, point: Point) -> Int:
        return integers.minimum(axis.extent, point.resolve(axis.stop - axis.start))

    @contextmanager
    def sweep(
        self, layout: Layout, point: Point | None = None, nest: Layout | None = None
    ) -> Iterator[Point]:
        """Visit this thread's elements. A lone thread stops at the last valid one.

        `nest` is the whole loop nest, if this is only a part of one.
        """
        point = point or Point()
        alone = self.layouts.threads == 1
        unroll = not alone and held(nest or layout) <= _UNROLL
        with ExitStack() as loops:
            for axis, spread in layout.items():
                runs = ceil_div(self.valid_count(axis, point), spread.run)
                count = runs if alone else spread.repeats
                repeat = loops.enter_context(self.loop(count, unroll))
                point = self.step(point, axis, spread, repeat, valid=alone and spread.run == 1)
            yield point

    def step(
        self, point: Point, axis: Axis, spread: Spread, repeat: Int, valid: bool = False
    ) -> Point:
        offset = spread.offset(self.thread, repeat)
        return point.moved(axis, offset, repeat * spread.run, spread.run, valid)

    # Integers

    def index(self, index: Int, point: Point | None = None, dtype: DType | None = None) -> Register:
        """The value of a resolved expression, in 64 bits only if its bounds need them."""
        point = point or Point()
        if dtype is None:
            dtype = self.emitter.index_type if _fits(index) else dtypes.int64
        if (index, dtype) in point.known:
            return point.known[index, dtype]
        exact = not any(isinstance(atom, Computed) for atom in leaves(index))
        parts = []
        for atom, scale in integers.terms(index).items():
            part = self._atom(atom, point, dtype)
            if scale != 1:
                part = self.emitter.apply(Math.MUL, part, scale, exact=exact)
            parts.append(part)
        if integers.constant(index) or not parts:
            parts.append(self.emitter.constant(integers.constant(index), dtype))
        parts.sort(key=lambda part: part.width)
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

    def _varies(self, index: Int, point: Point) -> bool:
        """Whether the lanes of a vector may differ in this resolved expression."""
        offsets = [index, *(point.at[axis].offset for axis in axes_of(index))]
        return any(point.lane in leaves(offset) for offset in offsets)

    def holds(self, margin: Int, point: Point) -> Register | None:
        """Whether a resolved expression is nonnegative. None means that it always is."""
        if integers.least(margin) >= 0:
            return None
        whole = margin // point.width
        if point.lane in leaves(margin) and point.lane not in leaves(whole):
            margin = whole  # the lanes pass or fail together
        narrow = dtypes.int32 if self._varies(margin, point) and _fits(margin) else None
        return self.index(margin, point, narrow) >= 0

    def validity(self, axes: Axes, point: Point, *others: Register | None) -> Register | None:
        margins = point.margins(axes, self.interior.whole)
        return _all_of([*(self.holds(margin, point) for margin in margins), *others])

    # Memory

    def access(
        self, array: Array, dtype: DType, address: Int, point: Point,
        alignment: int = 16, mask: Register | None = None,
    ) -> Access:  # fmt: skip
        dtype = _stored_type(dtype)
        pairs = [(a, n) for a, n in integers.terms(address).items() if self._varies(a.expr, point)]
        varying = integers.linear(pairs, 0)
        base = address - varying
        step: int | Register = integers.terms(varying).get(point.lane, 0)
        if varying != point.lane.expr * step:
            step = self.index(varying, point, dtypes.int32 if _fits(varying) else dtypes.int64)
        width = point.width if pairs or (mask is not None and mask.width > 1) else 1
        alignment = math.gcd(alignment, integers.divisor(base) * dtype.itemsize)
        return Access(array, dtype, width, self.index(base, point), step, alignment, mask)

    def global_access(self, access: Load | Store, point: Point, *tests: Register | None) -> Access:
        dtype = access.dtype if isinstance(access, Load) else access.value.dtype
        axes = axes_of(access.address) if isinstance(access, Load) else access.axes
        own = None if access.mask is None else self.value(access.mask, point)
        mask = self.validity(axes, point, own, *tests)
        parameter = access.parameter
        if isinstance(parameter, Scratch) and parameter not in self.pointers:
            self.pointers[parameter] = self.emitter.allocate(
                Space.COMMON, dtypes.uint8, parameter.nbytes
            )
        array, alignment = self.pointers[parameter], parameter.alignment
        place = self.access(array, dtype, point.resolve(access.address), point, alignment, mask)
        is_part = own is not None and point.width > self.target.vector  # as of a concatenation
        return replace(place, is_often_unused=is_part, is_uncached=access in self.uncached)

    def prefetch(
        self, access: Load | Store, point: Point, ahead: int = 0, is_soon: bool = True
    ) -> None:
        """It cannot fault, and so needs no mask."""
        if access in self.uncached:
            return
        dtype = access.dtype if isinstance(access, Load) else access.value.dtype
        place = self.access(
            self.pointers[access.parameter], dtype, point.resolve(access.address), point
        )
        self.emitter.prefetch(place, ahead, is_soon)

    def load(self, access: Access, dtype: DType) -> Register:
        loaded = self.emitter.load(access)
        return loaded != 0 if dtype == dtypes.bool_ else loaded

    def store(self, access: Access, value: Register) -> None:
        self.emitter.store(access, self.emitter.splat(value.to(access.dtype), access.width))

    def allocate(self, tile: Value | Cell, copies: int = 1, private: bool = False) -> Home:
        space = Space.PRIVATE if private or tile not in self.layouts.shared else Space.LOCAL
        home = self.arrange(tile, space is Space.LOCAL)
        nbytes = home.size * copies * tile.dtype.itemsize
        if space is Space.LOCAL and (array := self.spare.take(nbytes)):
            return replace(home, array=array)
        array = self.array(space, tile.dtype, home.size * copies)
        if space is Space.LOCAL:
            self.spare.sizes[array] = nbytes
        return replace(home, array=array)

    def release(self, home: Home) -> None:
        self.spare.free += [home.array] * (home.array.space is Space.LOCAL)

    def arrange(self, tile: Value | Cell, shared: bool) -> Home:
        """Where a tile's elements would lie, in an array that is yet to be allocated."""
        layout = self.layouts.of_tile[tile]
        by_register, array = self.layouts.threads > 1 and not shared, Array("", Space.PRIVATE)
        if shared and tile in self.layouts.swizzled:
            (rows, columns), padded = layout, self.layouts.padded
            panel = round_up(padded[rows], 8) * PANEL
            size = panel * ceil_div(padded[columns], PANEL)
            run = self.layouts.swizzled[tile]
            return Swizzled(array, {columns: 1, rows: PANEL}, size, False, panel=panel, run=run)
        if run := self.layouts.panelled.get(tile, 0):
            (rows, columns), padded = layout, self.layouts.padded
            panel = padded[rows] * run
            size = panel * ceil_div(padded[columns], run)
            return Panelled(array, {columns: 1, rows: run}, size, False, panel=panel)
        strides, size = {}, 1
        for axis, spread in reversed(layout.items()):
            strides[axis] = size
            size *= spread.repeats * spread.run if by_register else self.layouts.padded[axis]
            if shared and len(strides) == 1 < len(layout):
                size += 16 // tile.dtype.itemsize  # so that a column's elements lie in many banks
        return Home(array, strides, size, by_register)

    def array(self, space: Space, dtype: DType, count: int) -> Array:
        if space is Space.PRIVATE and self.layouts.threads > 1:
            self._private_bytes += count * dtype.itemsize * self.layouts.threads
            if self._private_bytes > _MAX_PRIVATE_BYTES:
                raise DeviceError(
                    f"a kernel keeps more than {_MAX_PRIVATE_BYTES:,} bytes of tiles in one task; "
                    "use smaller tiles"
                )
        return self.emitter.allocate(space, _stored_type(dtype), count)

    def tile_access(self, tile: Value | Cell, point: Point, home: Home | None = None) -> Access:
        home = home or self.homes[tile]
        return self.access(home.array, tile.dtype, home.address(point), point)

    # Tiles

    def value(self, value: Value, point: Point) -> Register:
        if value not in point.known:
            kept = value in self.homes
            result = self.read(value, point) if kept else self.compute(value, point)
            point.known[value] = result
        return point.known[value]

    def read(self, tile: Value | Cell, point: Point) -> Register:
        return self.load(self.tile_access(tile, point), tile.dtype)

    def compute(self, value: Value, point: Point) -> Register:
        match value:
            case Constant():
                return self.emitter.literal(value.bits, machine_type(value.dtype))
            case Argument():
                bits = self.registers[value.variable].to(dtypes.unsigned(value.dtype.itemsize))
                is_bool = value.dtype == dtypes.bool_
                return bits != 0 if is_bool else bits.view(machine_type(value.dtype))
            case Position():
                return self.index(point.resolve(value.index), point).to(value.dtype)
            case Holds():
                index = 0 if value in self.interior.true else point.resolve(value.index)
                test = self.holds(index, point)
                return self.emitter.constant(True, value.dtype) if test is None else test
            case Load():
                if value in self._streams and point.width >= self.target.vector:
                    self.prefetch(value, point, self._streams[value])
                return self.load(self.global_access(value, point), value.dtype)
            case Current():
                return self.read(value.cell, point)
            case Translate():
                return self.emitter.translate(self.value(value.word, point), value.table)
            case Quads():
                a, b = (self.value(word, point) for word in (value.signed, value.unsigned))
                return self.emitter.dot_quads(self.emitter.constant(0, value.dtype), a, b, 8)
            case Take():
                return self._take(value, point)
        assert isinstance(value, Apply)
        operands = [self.value(operand, point) for operand in value.operands]
        is_plain = value.op is Math.FAST_EXP2 and not (
            self.target.mma and value.dtype == dtypes.float32
        )
        return arithmetic.compute(
            Math.EXP2 if is_plain else value.op, operands, value.operands[-1].dtype, value.dtype
        )

    def _take(self, take: Take, point: Point) -> Register:
        home, along = self.homes[take.operand], take.along
        offset = point.resolve(take.position - along.start)
        own = point.at[along] if home.by_register else Coordinate(offset)
        there = Coordinate(offset, own.register + offset - own.offset)
        source = Point(point.at | {along: there}, point.lane, point.trips)
        margins = (offset, along.extent - 1 - offset, *source.margins((along,)))
        mask = _all_of(self.holds(margin, point) for margin in dict.fromkeys(margins))
        access = self.access(home.array, take.dtype, home.address(source), point, mask=mask)
        return self.load(access, take.dtype)


def _all_of(tests: Iterable[Register | None]) -> Register | None:
    """None stands for true."""
    needed = [test for test in tests if test is not None]
    return reduce(operator.and_, needed) if needed else None


def _stored_type(dtype: DType) -> DType:
    return dtypes.uint8 if dtype == dtypes.bool_ else machine_type(dtype)


def _fits(index: Int) -> bool:
    """Whether an expression, and every partial sum within it, fits in 32 bits."""
    reach = abs(integers.constant(index))
    for atom, scale in integers.terms(index).items():
        reach += abs(scale) * max(abs(atom.least), abs(atom.greatest), 1)
        if isinstance(atom, Compound) and not (_fits(atom.left) and _fits(atom.right)):
            return False
    return reach < 2**31
