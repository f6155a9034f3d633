"""Decide what a loop of products copies into local memory ahead of time, and how far ahead.

Needs: a loop that is about to be emitted, since that is when the free memory is known.
Leaves: a plan for `pipeline`. It changes nothing itself.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...ir.integers import greatest, round_up
from ...lang.axes import is_aligned_run
from ...lang.instructions import (
    Assign,
    Cell,
    Current,
    Load,
    Loop,
    Reduce,
    Scratch,
    Store,
    Value,
    flatten,
    walk,
)
from ...lang.program import Program
from ..emitter import ALIGNMENT
from ..passes.products import Method, Product, Stage
from ..passes.spread import Layout
from .homes import arrange
from .sweeper import Sweeper

_MOST_SLOTS = 4
_EXCHANGE_BYTES = 8 << 10  # of local memory, left for reductions


class Copy(NamedTuple):
    source: Load
    layout: Layout


Copies = dict[Value, Copy]  # by the tile that each fills


@dataclass(frozen=True)
class Plan:
    copies: Copies
    slots: int  # how many trips' worth of each copy local memory holds
    # Products that only add to a cell may run on into the next trip. Each is given its assignment.
    lagging: dict[Product, Assign] = field(default_factory=dict)
    # Those of their operands that the loop computes, which must then take turns in two places.
    doubled: list[Value] = field(default_factory=list)


def plan_pipeline(sweeper: Sweeper, program: Program, loop: Loop) -> Plan:
    planner = _Planner(sweeper, program, loop)
    copies = planner.operands()
    # A warpgroup has few others to take turns with, so it must not wait for any load at all.
    if warpgroup_products(loop) and planner.most_slots(wider := copies | planner.others(copies)):
        copies = wider
    if plan := planner.with_lag(copies):
        return plan
    slots = planner.most_slots(copies)
    return Plan(copies if slots else {}, slots)


def warpgroup_products(loop: Loop) -> list[Product]:
    """Those that run by themselves once started, while their threads do something else."""
    products = (product for product in loop.body if isinstance(product, Product))
    return [product for product in products if product.method is Method.WARPGROUP]


class _Planner:
    def __init__(self, sweeper: Sweeper, program: Program, loop: Loop) -> None:
        self.sweeper, self.layouts, self.loop = sweeper, sweeper.layouts, loop
        outermost = next((*within, loop)[0] for each, within in walk(program.body) if each is loop)
        stores = (store for store in flatten(outermost.body) if isinstance(store, Store))
        self._changing = {store.parameter for store in stores}
        # Multiply-adds take long over a slot, so groups that take turns gain more from the room.
        methods = {product.method for product in loop.body if isinstance(product, Product)}
        takes_turns = greatest(program.tasks) > sweeper.target.processors
        self._wanted = _MOST_SLOTS - (methods == {Method.BLOCKED} and takes_turns)

    def operands(self) -> Copies:
        """The products' operands that go from memory to local memory unchanged."""
        layouts = self.layouts
        copies: Copies = {
            stage: Copy(stage.operand, layouts.of_sweep[stage])
            for stage in self.loop.body
            if isinstance(stage, Stage) and isinstance(stage.operand, Load)
            if stage in layouts.shared and stage.operand not in layouts.sweeps
        }
        return {tile: copy for tile, copy in copies.items() if self._is_possible(copy)}

    def others(self, besides: Copies) -> Copies:
        """The rest of the loop's loads, but for tiles that are kept in registers."""
        copied = {copy.source for copy in besides.values()}
        copies: Copies = {
            load: Copy(load, self.layouts.for_copy(load))
            for load in self.loop.body
            if isinstance(load, Load) and load not in copied
            if not (load.axes and load in self.layouts.sweeps)
        }
        return {tile: copy for tile, copy in copies.items() if self._is_possible(copy)}

    def with_lag(self, copies: Copies) -> Plan | None:
        """A plan in which all the products lag, if they can and there is room."""
        products = [product for product in self.loop.body if isinstance(product, Product)]
        lagging = {
            product: assign for product in products if (assign := self._accumulator(product))
        }
        if len(lagging) < len(products):
            return None
        operands = {operand for product in products for operand in (product.left, product.right)}
        computed = operands - set(copies)
        doubled = [tile for tile in self.loop.body if isinstance(tile, Value) and tile in computed]
        slots = self.most_slots(copies, doubled)
        # A lagging product keeps one slot busy. Computing an operand makes a trip so long that a
        # single copy ahead will do.
        needed = _MOST_SLOTS - 1 if doubled else _MOST_SLOTS
        return Plan(copies, slots, lagging, doubled) if slots >= needed else None

    def most_slots(self, copies: Copies, doubled: Iterable[Value] = ()) -> int:
        """As many as local memory has room for: two or more, or else none."""
        if not copies:
            return 0
        used = self._spoken_for(besides=copies) + sum(map(self._nbytes, doubled))
        sizes = [self._nbytes(tile, copy.layout) for tile, copy in copies.items()]

        def needed(slots: int) -> int:
            return used + self.sweeper.memory.lacking(size * slots for size in sizes)

        # Half of local memory if that will do, so that a second group can hide this one's barriers.
        room = self.sweeper.target.local_bytes
        if needed(2) <= room // 2 and not self.layouts.fills_processor:
            room //= 2
        return next((slots for slots in range(self._wanted, 1, -1) if needed(slots) <= room), 0)

    def _is_possible(self, copy: Copy) -> bool:
        """Whether each thread's runs are aligned words, at addresses that can be known early."""
        load, layout = copy
        nbytes, is_aligned = load.dtype.itemsize, True
        for minor, spread in layout.items():
            if spread.run > 1:
                is_aligned = is_aligned_run(load.address, minor, spread.run)
                nbytes *= spread.run
        return (
            is_aligned
            and 4 <= nbytes <= load.parameter.alignment
            and load.parameter not in self._changing
            and not isinstance(load.parameter, Scratch)
            and load.mask is None
            and all(value in self.sweeper.homes and not value.axes for value in load.inputs())
        )

    def _nbytes(self, tile: Value | Cell, layout: Layout | None = None) -> int:
        layout = self.layouts.of_tile[tile] if layout is None else layout
        return arrange(tile, layout, self.layouts, is_shared=True).size * tile.dtype.itemsize

    def _spoken_for(self, besides: Iterable[Value]) -> int:
        """Bytes of local memory: those in use, and those that the rest of the kernel may take."""
        sweeper, layouts = self.sweeper, self.layouts
        later = map(self._nbytes, layouts.shared.difference(besides, sweeper.homes))
        tiles = sum(round_up(nbytes, ALIGNMENT) for nbytes in (sweeper.emitter.scratch, *later))
        reduces = any(isinstance(root, Reduce) for root in layouts.sweeps)
        return tiles + _EXCHANGE_BYTES * reduces + sweeper.group.emulation_bytes

    def _accumulator(self, product: Product) -> Assign | None:
        """The assignment of `cell = dot(left, right, cell)`, if the loop does no more with it."""
        layouts, initial = self.layouts, product.initial
        if product.method is not Method.WARPGROUP or not isinstance(initial, Current):
            return None
        tiles, inside = {product, initial.cell}, list(flatten(self.loop.body))
        sweeps = {root: layouts.sweeps[root] for root in inside if root in layouts.sweeps}
        readers = {root for root, sweep in sweeps.items() if tiles.intersection(sweep.kept)}
        writers = [root for root in inside if isinstance(root, Assign) and root.cell in tiles]
        is_sum = [root.value for root in writers] == [product] and writers[0] in self.loop.body
        is_streamed = {product.left, product.right} <= layouts.shared
        is_private = readers == {product, *writers} and tiles.isdisjoint(layouts.shared)
        return writers[0] if is_sum and is_streamed and is_private else None
