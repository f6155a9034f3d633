"""Emit a program whose tasks each run on one thread, as on a CPU.

There is nobody to wait for, so the effort goes into the caches: neighbouring sweeps share a loop
nest, transposes go by squares, and what the processor would not foresee is prefetched.
"""

from __future__ import annotations

from ...lang.axes import axes_of, in_memory_order
from ...lang.instructions import Assign, Check, Dot, Instruction, Loop, Reduce, Store, Value, When
from ...lang.program import Program
from ..emitter import Register
from ..passes import prefetch
from ..passes.nests import shared_nests
from ..passes.placement import tile_of
from ..passes.products import Stage
from ..passes.spread import project, vectorised
from .blocks import lower_in_blocks
from .inner_products import are_inner_products, lower_inner_products
from .lowering import Lowering
from .panels import Panels
from .points import Point
from .reduce import reduce_in_thread, start_total
from .sweeper import Sweeper
from .transpose import find_turn, lower_turn


class LoneLowering(Lowering):
    def __init__(self, program: Program, sweeper: Sweeper) -> None:
        super().__init__(program, sweeper)
        self.nests = shared_nests(program, self.sweeps)
        self.streams = prefetch.streams(program, self.sweeps)
        self.panels = Panels(sweeper, program)
        self.followers = {root for nest in self.nests.values() for root in nest[1:]}

    def once(self, body: list[Instruction]) -> None:
        with self.emitter.first_time():
            self.block(body)

    def emit(self, root: Instruction) -> None:
        if root in self.followers:
            return  # it came with the first of its nest
        streams = (self.streams.get(sweep, {}) for sweep in self.nests.get(root, [root]))
        self.sweeper.streams = {load: ahead for each in streams for load, ahead in each.items()}
        if isinstance(root, Dot):
            self._product(root, self.nests.get(root, [])[1:])
        elif root in self.nests:
            self._nest(self.nests[root])
        elif isinstance(root, Loop):
            self._loop(root)
        elif isinstance(root, When):
            self.when(root)
        elif isinstance(root, Store | Check):
            self._effects(root)
        else:
            assert isinstance(root, Value | Assign)
            with self.panels.unless_held(root):
                self._tile(root)

    def _loop(self, loop: Loop) -> None:
        with self.emitter.loop(self.sweeper.index(loop.counter.stop)) as trip:
            self.sweeper.registers[loop.counter] = trip
            self._fetch_ahead(loop)
            self.block(loop.body)

    def _fetch_ahead(self, loop: Loop) -> None:
        later = Point(trips={loop.counter: loop.counter.expr + prefetch.TRIPS})
        for access in prefetch.each_trip(loop):
            order = in_memory_order(axes_of(access.address), access.address)
            layout = vectorised(self.layouts.target, order) if order else {}
            with self.sweeper.sweep(layout, later) as point:
                self.sweeper.prefetch(access, point.afresh())

    def _effects(self, root: Store | Check) -> None:
        sweeper = self.sweeper
        if isinstance(root, Store) and (turn := find_turn(sweeper, root)):
            lower_turn(sweeper, root, turn, lambda point: sweeper.global_access(root, point))
            return
        with sweeper.sweep(self.layouts.of_sweep[root]) as point:
            self.effect(root, point)

    def _tile(self, root: Value | Assign) -> None:
        sweeper, layout, home = self.sweeper, self.layouts.of_sweep[root], self.home(tile_of(root))
        if isinstance(root, Reduce) and are_inner_products(sweeper, root):
            lower_inner_products(sweeper, root, home)
        elif isinstance(root, Reduce):
            with sweeper.sweep(project(layout, root.axes)) as point:
                place = sweeper.tile_access(root, point, home)
                sweeper.store(place, reduce_in_thread(sweeper, root, point))
        elif isinstance(root, Stage) and (turn := find_turn(sweeper, root)):
            lower_turn(sweeper, root, turn, lambda point: sweeper.tile_access(root, point, home))
        else:
            with sweeper.sweep(layout) as point:
                self.fill(root, point, home)
        sweeper.homes[tile_of(root)] = home

    def _product(self, dot: Dot, epilogue: list[Instruction]) -> None:
        """The sweeps of the epilogue follow each block of the product, while that is cached."""

        def finish(point: Point) -> None:
            for root in epilogue:
                self._step(root, point)

        readers = {root for root, sweep in self.sweeps.items() if dot in sweep.kept}
        if not readers <= set(epilogue):
            self.sweeper.homes[dot] = self.home(dot)
        accesses = [access for root in epilogue for access in (*self.sweeps[root].loads, root)]
        lower_in_blocks(self.sweeper, dot, finish, prefetch.after_product(dot, accesses))

    def _nest(self, roots: list[Instruction]) -> None:
        """Several sweeps in one loop nest, which is that of their reductions."""
        sweeper, folds = self.sweeper, [root for root in roots if isinstance(root, Reduce)]
        layout = self.layouts.of_sweep[folds[0]]
        with sweeper.sweep(project(layout, folds[0].axes)) as outer:
            totals = {fold: start_total(sweeper, fold, outer) for fold in folds}
            with sweeper.sweep(project(layout, folds[0].over), outer) as point:
                for root in roots:
                    if isinstance(root, Reduce):
                        totals[root].add(point)
                    else:
                        self._step(root, point)
            for fold, total in totals.items():
                self._keep(fold, outer, total.result())

    def _step(self, root: Instruction, point: Point) -> None:
        """One point of a sweep that shares its loop nest."""
        if isinstance(root, Store):
            self.effect(root, point)
        else:
            assert isinstance(root, Value | Assign)
            self._keep(root, point, self.element(root, point))

    def _keep(self, root: Value | Assign, point: Point, element: Register) -> None:
        sweeper, tile = self.sweeper, tile_of(root)
        sweeper.homes[tile] = self.home(tile)
        sweeper.store(sweeper.tile_access(tile, point), element)
