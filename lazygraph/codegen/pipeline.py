"""Copy a loop's matrix operands into local memory a few trips ahead of their use."""

from __future__ import annotations

from dataclasses import replace

from ..ir import integers
from ..ir.integers import Int
from ..lang.program import Load, Loop, Program, at_start
from .barriers import Barriers
from .products import Method, Product, Stage
from .sweeps import Point, Sweeper

_MOST_COPIES = 4


class Pipeline:
    def __init__(self, sweeper: Sweeper, barriers: Barriers, program: Program, loop: Loop) -> None:
        self.sweeper, self.barriers, self.loop = sweeper, barriers, loop
        stages = [s for s in loop.body if isinstance(s, Stage) and self._is_plain_copy(s, program)]
        nbytes = sum(sweeper.arrange(stage).size * stage.dtype.itemsize for stage in stages)
        products = (product for product in loop.body if isinstance(product, Product))
        self._cover = next((p for p in products if p.method is Method.WARPGROUP), None)
        # Half of local memory if that will do, so that a second group can hide this one's barriers.
        whole, used = sweeper.target.local_bytes, sweeper.emitter.scratch
        is_shared = not sweeper.layouts.is_alone and whole // 2 - used >= 2 * nbytes
        room = whole // 2 if is_shared else whole * 7 // 8
        self.copies = min(_MOST_COPIES, (room - used) // max(nbytes, 1))
        self.stages = stages if self.copies > 1 else []
        self.homes = {stage: sweeper.allocate(stage, self.copies) for stage in self.stages}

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
            for trip in range(self.copies - 1):
                self._issue(trip)

    def advance(self, trip: Int) -> None:
        """At the top of each trip. The barrier also frees the copy that the last trip read."""
        if self.stages:
            self.sweeper.group.await_copies(self.copies - 2)
            self.barriers.now()
            self.during(None)
            for stage, home in self.homes.items():
                self.sweeper.homes[stage] = replace(home, base=trip % self.copies * home.size)

    def during(self, product: Product | None) -> None:
        """The next copies start while a product runs by itself, or else at the top of the trip."""
        if self.stages and product is self._cover:
            self._issue(self.loop.counter.expr + (self.copies - 1))

    def drain(self) -> None:
        """After the loop. The copies past its end write zeros, which must land before any reuse."""
        if self.stages:
            self.sweeper.group.await_copies(0)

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
