"""Loop nests over layouts, and the value of any tile at a point of one."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import reduce

from ...ir import dtypes, integers
from ...ir.dtypes import DType
from ...ir.integers import Atom, Int, ceil_div
from ...ir.scalar import Math
from ...lang.axes import Axes, Axis, axes_of
from ...lang.instructions import (
    Apply,
    Argument,
    Cell,
    Constant,
    Current,
    Holds,
    Load,
    Position,
    Quads,
    Scratch,
    Store,
    Take,
    Translate,
    Value,
)
from ...lang.program import Program
from .. import arithmetic
from ..emitter import Access, Emitter, Register, Space, machine_type
from ..group_emitter import GroupEmitter
from ..passes.interior import Interior
from ..passes.layout import Layouts
from ..passes.prefetch import DISTANCE, fastest_counter, uncached
from ..passes.spread import Layout, Spread, held
from .homes import Home
from .indices import Indexer
from .memory import TileMemory
from .points import Coordinate, Point

_UNROLL = 256  # a thread that holds more elements of a tile than this keeps them in memory


class Sweeper(Indexer):
    def __init__(self, program: Program, layouts: Layouts, emitter: Emitter) -> None:
        super().__init__(emitter)
        self.layouts, self.target = layouts, layouts.target
        self.memory = TileMemory(layouts, emitter)
        self.pointers = {p: emitter.pointer(p.number) for p in program.parameters}
        words = enumerate(program.variables, len(program.parameters))
        self.registers |= {variable: emitter.argument(word) for word, variable in words}
        self.homes: dict[Value | Cell, Home] = {}  # of the kept tiles that have been computed
        self.interior = Interior()  # what is known of the trip that is being lowered
        self.streams: dict[Load, int] = {}  # that this loop nest fetches so many bytes ahead
        self.uncached = uncached(program, layouts.sweeps) if layouts.threads == 1 else set()
        counter = fastest_counter(program)
        self.next_task: dict[Atom, Int] = {counter: counter.expr + 1} if counter else {}
        self.thread: Int = 0
        if isinstance(emitter, GroupEmitter):
            self.thread = self.name(emitter.thread(), layouts.threads)

    @property
    def group(self) -> GroupEmitter:
        assert isinstance(self.emitter, GroupEmitter)
        return self.emitter

    # Loops

    @contextmanager
    def loop(self, count: Int, unroll: bool = False) -> Iterator[Int]:
        if count == 1:
            yield 0
            return
        with self.emitter.loop(self.index(count), unroll) as trip:
            yield self.name(trip, integers.greatest(count))

    def pin(self, value: Int) -> Int:
        """A nonnegative integer, worked out here and not in the loops that use it."""
        if isinstance(value, int):
            return value
        return self.name(self.emitter.pinned(self.index(value)), integers.greatest(value) + 1)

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
        is_held = not alone and held(nest or layout) <= _UNROLL
        with ExitStack() as loops:
            for axis, spread in layout.items():
                runs = ceil_div(self.valid_count(axis, point), spread.run)
                is_one_vector = spread.repeats == 1 < spread.run  # which its mask can cut short
                count = runs if alone and not is_one_vector else spread.repeats
                # In a loop, a short row's vectors would all pay for the last one's mask.
                is_short = spread.run > 1 and spread.coverage < 2 * self.target.panel
                unroll = is_held or (alone and is_short and isinstance(count, int))
                repeat = loops.enter_context(self.loop(count, unroll))
                point = self.step(point, axis, spread, repeat, valid=alone and spread.run == 1)
            yield point

    def step(
        self, point: Point, axis: Axis, spread: Spread, repeat: Int, valid: bool = False
    ) -> Point:
        offset = spread.offset(self.thread, repeat)
        return point.moved(axis, offset, repeat * spread.run, spread.run, valid)

    def validity(self, axes: Axes, point: Point, *others: Register | None) -> Register | None:
        """The mask of a point on these axes, and with these tests. None means no mask."""
        margins = point.margins(axes, self.interior.whole)
        return _all_of([*(self.holds(margin, point) for margin in margins), *others])

    # Memory

    def global_access(self, access: Load | Store, point: Point, *tests: Register | None) -> Access:
        axes = axes_of(access.address) if isinstance(access, Load) else access.axes
        own = None if access.mask is None else self.value(access.mask, point)
        mask = self.validity(axes, point, own, *tests)
        parameter = access.parameter
        if isinstance(parameter, Scratch) and parameter not in self.pointers:
            self.pointers[parameter] = self.emitter.allocate(
                Space.COMMON, dtypes.uint8, parameter.nbytes
            )
        array, alignment = self.pointers[parameter], parameter.alignment
        address = point.resolve(access.address)
        place = self.access(array, access.dtype, address, point, alignment, mask)
        is_wide = point.width > self.target.vector
        return replace(
            place,
            is_often_unused=is_wide and own is not None,  # as of a part of a concatenation
            is_often_whole=is_wide and bool(self.uncached),  # masks halve a stream's rate
            is_uncached=access in self.uncached,
        )

    def prefetch(
        self, access: Load | Store, point: Point, ahead: int = 0, is_soon: bool = True
    ) -> None:
        """It cannot fault, and so needs no mask."""
        if access in self.uncached:
            return
        array, address = self.pointers[access.parameter], point.resolve(access.address)
        self.emitter.prefetch(self.access(array, access.dtype, address, point), ahead, is_soon)

    def load(self, access: Access, dtype: DType) -> Register:
        loaded = self.emitter.load(access)
        return loaded != 0 if dtype == dtypes.bool_ else loaded

    def store(self, access: Access, value: Register) -> None:
        self.emitter.store(access, self.emitter.splat(value.to(access.dtype), access.width))

    def tile_access(self, tile: Value | Cell, point: Point, home: Home | None = None) -> Access:
        home = home or self.homes[tile]
        return self.access(home.array, tile.dtype, home.address(point), point)

    # Tiles

    def value(self, value: Value | Cell, point: Point) -> Register:
        """An element of a tile: read from its home if it is kept, and else computed here."""
        if value not in point.known:
            if isinstance(value, Cell) or value in self.homes:
                point.known[value] = self.read(value, point)
            else:
                point.known[value] = self.compute(value, point)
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
                if (ahead := self.streams.get(value)) and point.width >= self.target.vector:
                    self.prefetch(value, point, ahead, is_soon=ahead <= 8 * DISTANCE)
                return self.load(self.global_access(value, point), value.dtype)
            case Current():
                return point.known.get(value.cell) or self.read(value.cell, point)  # if turned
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
        own = point.at[take.twin or along] if home.by_register else Coordinate(offset)
        there = Coordinate(offset, own.register + offset - own.offset)
        source = Point(point.at | {along: there}, point.lane, point.trips)
        margins = [offset, along.extent - 1 - offset]
        # What lies before a position that matters is valid.
        if along not in point.at or integers.greatest(offset - point.at[along].offset) > 0:
            margins += source.margins((along,))
        mask = _all_of(self.holds(margin, point) for margin in dict.fromkeys(margins))
        if self.layouts.threads == 1 and (lanes := _source_lanes(point, along, offset)):
            taken = self.emitter.permute(self.read(take.operand, point), None, lanes)
            return taken if mask is None else mask.select(taken, 0)
        if home.by_register and take.flipped:
            taken = self._flipped(take, point)
            return taken if mask is None else mask.select(taken, 0)
        access = self.access(home.array, take.dtype, home.address(source), point, mask=mask)
        return self.load(access, take.dtype)

    def _flipped(self, take: Take, point: Point) -> Register:
        """A position's bits are those of its thread and of its register, so flip these."""
        own, spread = point.at[take.along], self.layouts.of_tile[take.operand][take.along]
        partner, bits = spread.holder(take.flipped)
        there = replace(own, register=integers.exclusive_or(own.register, bits))
        held = self.read(take.operand, replace(point, at=point.at | {take.along: there}))
        return self.group.shuffle(held, partner) if partner else held


def _source_lanes(point: Point, along: Axis, offset: Int) -> list[int] | None:
    """Of the point's own vector, if it holds all that is taken from these offsets on an axis."""
    if along not in point.at or integers.stride(point.at[along].offset, point.lane) != 1:
        return None
    within = offset - point.at[along].offset + point.lane.expr
    if set(integers.leaves(within)) != {point.lane}:
        return None
    lanes = [integers.evaluate(within, {point.lane: lane}) for lane in range(point.width)]
    is_held = point.width >= along.extent or all(0 <= lane < point.width for lane in lanes)
    return [lane % point.width for lane in lanes] if is_held else None


def _all_of(tests: Iterable[Register | None]) -> Register | None:
    """None stands for true."""
    needed = [test for test in tests if test is not None]
    return reduce(operator.and_, needed) if needed else None
