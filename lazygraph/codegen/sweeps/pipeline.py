"""Copy what a loop of products loads into local memory, a few trips ahead of its use."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from dataclasses import replace

from ...ir import integers
from ...ir.integers import Int, round_up
from ...lang.program import (
    Assign,
    Cell,
    Current,
    Load,
    Loop,
    Program,
    Reduce,
    Scratch,
    Store,
    Value,
    at_start,
    walk,
)
from ..emitter import ALIGNMENT, Totals
from ..passes.products import Method, Product, Stage
from ..passes.spread import Layout
from .barriers import Barriers
from .multiply import start_product
from .sweeper import Home, Point, Sweeper

_MOST_COPIES = 4
_EXCHANGE_BYTES = 8 << 10  # of local memory, left for reductions


class Pipeline:
    def __init__(self, sweeper: Sweeper, barriers: Barriers, program: Program, loop: Loop) -> None:
        self.sweeper, self.barriers, self.loop = sweeper, barriers, loop
        around = next((*within, loop) for each, within in walk(program.body) if each is loop)
        self._changing = {s.parameter for s, _ in walk(around[0].body) if isinstance(s, Store)}
        products = [product for product in loop.body if isinstance(product, Product)]
        running = [product for product in products if product.method is Method.WARPGROUP]
        self.loads = self._operands()  # by the tile that each is copied to
        # A warpgroup has few others to take turns with, so it must not wait for any load at all.
        if running and self._most_copies(wider := self.loads | self._others()):
            self.loads = wider

        # Products that only add to their cells run on into the next trip, and keep a copy busy.
        # Operands that the loop computes then take turns in two places, and make a trip long
        # enough for one copy ahead to do.
        cells = {product: self._accumulator(product) for product in products}
        operands = {operand for product in products for operand in (product.left, product.right)}
        computed = [t for t in loop.body if isinstance(t, Value) and t in operands - {*self.loads}]
        copies = self._most_copies(self.loads, again=computed) if all(cells.values()) else 0
        can_lag = copies >= _MOST_COPIES - bool(computed)
        self.lagging = {product: cell for product, cell in cells.items() if cell and can_lag}
        self.copies = copies = copies if can_lag else self._most_copies(self.loads)
        self.loads = self.loads if copies else {}

        sweeper.layouts.shared.update(self.loads)
        self.homes = {tile: sweeper.allocate(tile, copies) for tile in self.loads}
        self._doubled: dict[Value | Cell, Home] = {
            tile: sweeper.allocate(tile, 2) for tile in computed if can_lag
        }
        self._totals: list[Totals] = []
        self._ahead = copies - 1 - bool(self.lagging)
        # Starting a copy takes time, which products that run by themselves can cover.
        covers = [] if self.lagging else running[: len(self.loads) if self._ahead > 1 else 1]
        self._covers: list[Product | None] = [*covers] or [None]

    def _operands(self) -> dict[Value, Load]:
        layouts = self.sweeper.layouts
        return {
            stage: stage.operand
            for stage in self.loop.body
            if isinstance(stage, Stage) and isinstance(stage.operand, Load)
            if stage in layouts.shared and stage.operand not in layouts.sweeps
            if self._can_copy(stage.operand, layouts.of_sweep[stage])
        }

    def _others(self) -> dict[Value, Load]:
        layouts = self.sweeper.layouts
        found: dict[Value, Load] = {}
        for load in (each for each in self.loop.body if isinstance(each, Load)):
            is_in_registers = load.axes and load in layouts.sweeps
            if not is_in_registers and load not in self.loads.values():
                layout = layouts.for_copy(load)
                if self._can_copy(load, layout):
                    layouts.admit(load, layout)
                    found[load] = load
        return found

    def _can_copy(self, load: Load, layout: Layout) -> bool:
        """Whether each thread's runs are aligned words, at addresses that can be known early."""
        nbytes, is_aligned = load.dtype.itemsize, True
        for minor, spread in layout.items():
            if spread.run > 1:
                start = at_start(load.address - minor.expr) + minor.start
                is_aligned = integers.stride(load.address, minor) == 1
                is_aligned &= integers.divisor(start) % spread.run == 0
                nbytes *= spread.run
        return (
            is_aligned
            and 4 <= nbytes <= load.parameter.alignment
            and load.parameter not in self._changing
            and not isinstance(load.parameter, Scratch)
            and load.mask is None
            and all(value in self.sweeper.homes and not value.axes for value in load.inputs())
        )

    def _nbytes(self, tile: Value | Cell) -> int:
        return self.sweeper.arrange(tile, True).size * tile.dtype.itemsize

    def _spoken_for(self, besides: Iterable[Value]) -> int:
        """Bytes of local memory: those in use, and those that the rest of the kernel may take."""
        sweeper, layouts = self.sweeper, self.sweeper.layouts
        later = map(self._nbytes, layouts.shared.difference(besides, sweeper.homes))
        tiles = sum(round_up(nbytes, ALIGNMENT) for nbytes in (sweeper.emitter.scratch, *later))
        reduces = any(isinstance(root, Reduce) for root in layouts.sweeps)
        return tiles + _EXCHANGE_BYTES * reduces + sweeper.group.emulation_bytes

    def _most_copies(self, tiles: Collection[Value], again: Iterable[Value] = ()) -> int:
        """Two or more, or none. Some other tiles may need their room `again`."""
        if not tiles:
            return 0
        sweeper, used = self.sweeper, self._spoken_for(tiles) + sum(map(self._nbytes, again))

        def needed(copies: int) -> int:
            return used + sweeper.spare.lacking(self._nbytes(tile) * copies for tile in tiles)

        # Half of local memory if that will do, so that a second group can hide this one's barriers.
        room = sweeper.target.local_bytes
        room //= 2 if needed(2) <= room // 2 and not sweeper.layouts.fills_processor else 1
        return next((n for n in range(_MOST_COPIES, 1, -1) if needed(n) <= room), 0)

    def _accumulator(self, product: Product) -> Assign | None:
        """The assignment of `cell = dot(left, right, cell)`, if the loop does no more with it."""
        layouts, initial = self.sweeper.layouts, product.initial
        if product.method is not Method.WARPGROUP or not isinstance(initial, Current):
            return None
        tiles, inside = {product, initial.cell}, [root for root, _ in walk(self.loop.body)]
        sweeps = {root: layouts.sweeps[root] for root in inside if root in layouts.sweeps}
        readers = {root for root, sweep in sweeps.items() if tiles.intersection(sweep.kept)}
        writers = [root for root in inside if isinstance(root, Assign) and root.cell in tiles]
        is_sum = [root.value for root in writers] == [product] and writers[0] in self.loop.body
        is_streamed = {product.left, product.right} <= layouts.shared
        is_private = readers == {product, *writers} and tiles.isdisjoint(layouts.shared)
        return writers[0] if is_sum and is_streamed and is_private else None

    def place(self, tile: Value | Cell) -> Home | None:
        """Where this trip must compute a tile, if it is a lagging product's operand."""
        home = self._doubled.get(tile)
        return home and replace(home, base=self.loop.counter.expr % 2 * home.size)

    def fill(self) -> None:
        """Before the loop."""
        if self.loads:
            sources = [load.parameter for load in self.loads.values()]
            self.barriers.before(sources, [home.array for home in self.homes.values()])
            for trip in range(self._ahead):
                self._issue(trip, self.loads)
                self.sweeper.group.commit_copies()

    def advance(self, trip: Int) -> None:
        """At the top of each trip. The barrier also frees the copy that the last trip read."""
        if self.loads:
            self.sweeper.group.await_copies(self._ahead - 1)
            self.barriers.now()
            self.during(None)
            for tile, home in self.homes.items():
                self.sweeper.homes[tile] = replace(home, base=trip % self.copies * home.size)

    def during(self, product: Product | None) -> None:
        """Start the copies that this product covers. None stands for the top of the trip."""
        if self.loads and product in self._covers:
            share = list(self.loads)[self._covers.index(product) :: len(self._covers)]
            self._issue(self.loop.counter.expr + self._ahead, share)
            if product is self._covers[-1]:
                self.sweeper.group.commit_copies()

    def accumulate(self, product: Product) -> None:
        """Start a lagging product, and wait for the last trip's."""
        held = self.sweeper.homes[self.lagging[product].cell]
        self._totals.append(start_product(self.sweeper, product, held))
        self.sweeper.group.await_products(len(self.lagging))

    def drain(self) -> None:
        """After the loop. The copies past its end write zeros, which must land before any reuse."""
        if self._totals:
            self.sweeper.group.await_products(0, *self._totals)
        if self.loads:
            self.sweeper.group.await_copies(0)
            self.barriers.now()
        for home in (*self.homes.values(), *self._doubled.values()):
            self.sweeper.release(home)

    def _issue(self, trip: Int, tiles: Iterable[Value]) -> None:
        sweeper, counter = self.sweeper, self.loop.counter
        # A mask and not a branch, so that the copies can be issued among the products.
        exists = sweeper.index(counter.stop - trip) > 0
        for tile in tiles:
            home = self.homes[tile]
            copy = replace(home, base=trip % self.copies * home.size)
            with sweeper.sweep(sweeper.layouts.of_tile[tile], Point(trips={counter: trip})) as at:
                valid = sweeper.validity(tile.axes, at, exists)
                source = sweeper.global_access(self.loads[tile], at, valid)
                sweeper.group.copy_async(sweeper.tile_access(tile, at, copy), source)
