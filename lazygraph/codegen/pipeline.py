"""Copy a loop's matrix operands into local memory a few trips ahead of their use."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from ..ir import integers
from ..ir.integers import Int
from ..lang.program import Assign, Cell, Current, Load, Loop, Program, Value, at_start, walk
from .barriers import Barriers
from .emitter import Totals
from .multiply import start_product
from .products import Method, Product, Stage
from .sweeps import Point, Sweeper

MODE = 2
_MOST_COPIES = 4
_SPARE_BYTES = 8 << 10  # of local memory, for reductions to exchange in


class Pipeline:
    def __init__(self, sweeper: Sweeper, barriers: Barriers, program: Program, loop: Loop) -> None:
        self.sweeper, self.barriers, self.loop = sweeper, barriers, loop
        stages = [s for s in loop.body if isinstance(s, Stage) and self._is_plain_copy(s, program)]
        self.copies = self._most_copies(stages)
        self.stages = stages if self.copies > 1 else []
        self.homes = {stage: sweeper.allocate(stage, self.copies) for stage in self.stages}
        products = [product for product in loop.body if isinstance(product, Product)]
        self._cover = next((p for p in products if p.method is Method.WARPGROUP), None)
        # Products that only add to their cells run on into the next trip, and keep a copy busy.
        cells = {product: self._accumulator(product) for product in products}
        can_lag = self.copies > 2 and all(cells.values())
        self.lagging = {product: cell for product, cell in cells.items() if cell and can_lag}
        self._running: list[Totals] = []
        self._ahead = self.copies - 1 - (bool(self.lagging) and MODE < 2)
        if self.lagging and MODE == 1:
            self._cover = None

    def _most_copies(self, stages: list[Stage]) -> int:
        sweeper, whole = self.sweeper, self.sweeper.target.local_bytes

        def nbytes(tiles: Iterable[Value | Cell]) -> int:
            return sum(sweeper.arrange(tile).size * tile.dtype.itemsize for tile in tiles)

        each, others = nbytes(stages), nbytes(sweeper.layouts.shared - set(stages))
        used = max(others, sweeper.emitter.scratch) + _SPARE_BYTES
        # Half of local memory if that will do, so that a second group can hide this one's barriers.
        is_shared = not sweeper.layouts.is_alone and whole // 2 - used >= 2 * each
        return min(_MOST_COPIES, ((whole // 2 if is_shared else whole) - used) // max(each, 1))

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
        is_streamed = {product.left, product.right} <= set(self.stages)
        is_private = readers == {product, *writers} and tiles.isdisjoint(layouts.shared)
        return writers[0] if is_sum and is_streamed and is_private else None

    def _is_plain_copy(self, stage: Stage, program: Program) -> bool:
        load, layouts = stage.operand, self.sweeper.layouts
        if stage not in layouts.shared or not isinstance(load, Load) or load in layouts.sweeps:
            return False
        minor, size = stage.axes[-1], stage.dtype.itemsize
        return (
            layouts.of_sweep[stage][minor].run * size == load.parameter.alignment == 16
            and integers.stride(load.address, minor) == 1
            and integers.divisor(at_start(load.address - minor.expr) + minor.start) * size % 16 == 0
            and load.parameter.number not in program.written
            and load.mask is None
            and all(value in self.sweeper.homes for value in load.inputs())
        )

    def fill(self) -> None:
        """Before the loop."""
        if self.stages:
            self.barriers.before(writes=[home.array for home in self.homes.values()])
            for trip in range(self._ahead):
                self._issue(trip)

    def advance(self, trip: Int) -> None:
        """At the top of each trip. The barrier also frees the copy that the last trip read."""
        if self.stages:
            self.sweeper.group.await_copies(self._ahead - 1)
            self.barriers.now()
            self.during(None)
            for stage, home in self.homes.items():
                self.sweeper.homes[stage] = replace(home, base=trip % self.copies * home.size)

    def during(self, product: Product | None) -> None:
        """The next copies start while a product runs by itself, or else at the top of the trip."""
        if self.stages and product is self._cover:
            self._issue(self.loop.counter.expr + self._ahead)

    def accumulate(self, product: Product) -> None:
        """Start a lagging product, and wait for the last trip's."""
        held = self.sweeper.homes[self.lagging[product].cell]
        self._running.append(start_product(self.sweeper, product, held))
        if MODE < 2:
            self.during(product)
        self.sweeper.group.await_products(len(self.lagging))
        if MODE == 2 and product is list(self.lagging)[-1]:
            self.sweeper.group.barrier()
            self.during(self._cover)

    def drain(self) -> None:
        """After the loop. The copies past its end write zeros, which must land before any reuse."""
        if self.stages:
            self.sweeper.group.await_copies(0)
        if self._running:
            self.sweeper.group.await_products(0, *self._running)

    def _issue(self, trip: Int) -> None:
        sweeper, counter = self.sweeper, self.loop.counter
        # A mask and not a branch, so that the copies can be issued among the products.
        exists = sweeper.index(counter.stop - trip) > 0
        for stage, home in self.homes.items():
            assert isinstance(stage.operand, Load)
            copy = replace(home, base=trip % self.copies * home.size)
            with sweeper.sweep(sweeper.layouts.of_sweep[stage], Point(trips={counter: trip})) as at:
                valid = sweeper.validity(stage.axes, at, exists)
                source = sweeper.global_access(stage.operand, at, valid)
                sweeper.group.copy_async(sweeper.tile_access(stage, at, copy), source)
        sweeper.group.commit_copies()
