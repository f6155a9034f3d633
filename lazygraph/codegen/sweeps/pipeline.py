"""Copy what a loop of products loads into local memory, a few trips ahead of its use.

Each copied tile has a ring of slots, of which trip `n` reads number `n % slots`. The loop calls
`fill` before it starts, `advance` at the top of each trip, and `drain` after the last.
"""

from __future__ import annotations

from collections.abc import Iterable

from ...ir.integers import Int
from ...lang.instructions import Cell, Loop, Value
from ..group_emitter import Totals
from ..passes.products import Product
from .barriers import Barriers
from .homes import Home
from .multiply import start_product
from .pipeline_plan import Plan, warpgroup_products
from .points import Point
from .sweeper import Sweeper


class Pipeline:
    def __init__(self, sweeper: Sweeper, barriers: Barriers, loop: Loop, plan: Plan) -> None:
        self.sweeper, self.barriers, self.counter = sweeper, barriers, loop.counter
        self.copies, self.slots, self.lagging = plan.copies, plan.slots, plan.lagging
        for tile, copy in plan.copies.items():
            sweeper.layouts.admit(tile, copy.layout)
        self._rings = {tile: sweeper.memory.allocate(tile, plan.slots) for tile in plan.copies}
        self._doubled: dict[Value | Cell, Home] = {
            tile: sweeper.memory.allocate(tile, 2) for tile in plan.doubled
        }
        self._totals: list[Totals] = []
        # One slot is being read, and one more may be by the last trip's products.
        self._ahead = plan.slots - (2 if plan.lagging else 1)
        # Starting a copy takes time, which products that run by themselves can cover.
        most = len(plan.copies) if self._ahead > 1 else 1
        self._covers = [] if plan.lagging else warpgroup_products(loop)[:most]

    def fill(self) -> None:
        if self.copies:
            sources = [copy.source.parameter for copy in self.copies.values()]
            self.barriers.before(sources, [ring.array for ring in self._rings.values()])
            for trip in range(self._ahead):
                self._issue(trip, self.copies)
                self.sweeper.group.commit_copies()

    def advance(self) -> None:
        """Wait for this trip's copies. The barrier also frees the slot that the last trip read."""
        if not self.copies:
            return
        self.sweeper.group.await_copies(self._ahead - 1)
        self.barriers.now()
        if not self._covers:
            self._issue(self.counter.expr + self._ahead, self.copies)
            self.sweeper.group.commit_copies()
        for tile, ring in self._rings.items():
            self.sweeper.homes[tile] = ring.copy(self.counter.expr % self.slots)

    def during(self, product: Product) -> None:
        """Start the copies that this product covers, if any."""
        if self.copies and product in self._covers:
            share = list(self.copies)[self._covers.index(product) :: len(self._covers)]
            self._issue(self.counter.expr + self._ahead, share)
            if product is self._covers[-1]:
                self.sweeper.group.commit_copies()

    def place(self, tile: Value | Cell) -> Home | None:
        """Where this trip must compute a tile, if it is a lagging product's operand."""
        return self._doubled[tile].copy(self.counter.expr % 2) if tile in self._doubled else None

    def accumulate(self, product: Product) -> None:
        """Start a lagging product, and wait for the last trip's."""
        held = self.sweeper.homes[self.lagging[product].cell]
        self._totals.append(start_product(self.sweeper, product, held))
        self.sweeper.group.await_products(len(self.lagging))

    def drain(self) -> None:
        """The copies past the loop's end write zeros, which must land before any reuse."""
        if self._totals:
            self.sweeper.group.await_products(0, *self._totals)
        if self.copies:
            self.sweeper.group.await_copies(0)
            self.barriers.now()
        for home in (*self._rings.values(), *self._doubled.values()):
            self.sweeper.memory.release(home)

    def _issue(self, trip: Int, tiles: Iterable[Value]) -> None:
        sweeper = self.sweeper
        # A mask and not a branch, so that the copies can be issued among the products.
        exists = sweeper.index(self.counter.stop - trip) > 0
        for tile in tiles:
            (load, layout), slot = self.copies[tile], self._rings[tile].copy(trip % self.slots)
            with sweeper.sweep(layout, Point(trips={self.counter: trip})) as point:
                valid = sweeper.validity(tile.axes, point, exists)
                source = sweeper.global_access(load, point, valid)
                sweeper.group.copy_async(sweeper.tile_access(tile, point, slot), source)
