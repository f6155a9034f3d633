"""The driver: from a tile program to one back end's source."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import reduce

from ..ir import dtypes, integers
from ..ir.scalar import Math
from ..lang.program import (
    Assign,
    Cell,
    Check,
    Dot,
    Instruction,
    Load,
    Loop,
    Once,
    Parameter,
    Program,
    Reduce,
    Store,
    Value,
    When,
    axes_of,
    walk,
)
from ..lang.target import Target
from ..lang.work import grows_with
from .emitter import Code, Emitter, GroupEmitter, Register, Space
from .passes import prefetch
from .passes.interior import Interior, find_interior
from .passes.layout import Layouts
from .passes.placement import is_injective, last_uses, place, shared_nests, taken_from
from .passes.products import Product, Stage, choose_products
from .passes.spread import Layout, project
from .sweeps.barriers import Barriers
from .sweeps.blocks import lower_in_blocks
from .sweeps.multiply import lower_product
from .sweeps.pipeline import Pipeline
from .sweeps.reduce import Total, across_lanes, lower_reduce
from .sweeps.sweeper import Home, Point, Sweeper
from .sweeps.transpose import find_turn, lower_turn


def lower(program: Program, target: Target, emitter: Emitter) -> Code:
    program = choose_products(program, target)
    layouts = Layouts(place(program), taken_from(program), target)
    _Lowering(program, Sweeper(program, layouts, emitter)).run()
    return emitter.finish(program.name, layouts.threads)


class _Lowering:
    def __init__(self, program: Program, sweeper: Sweeper) -> None:
        self.program, self.sweeper, self.emitter = program, sweeper, sweeper.emitter
        self.sweeps = sweeper.layouts.sweeps
        self.barriers = Barriers(self._barrier)
        self.finished = last_uses(program, self.sweeps)
        self.allocated: dict[Value | Cell, Home] = {}
        self.pipelines: list[Pipeline] = []  # of the loops that are open
        self.is_alone = sweeper.layouts.threads == 1
        self.nests = shared_nests(program, self.sweeps) if self.is_alone else {}
        self.contested = self._contested_parameters()

    def _barrier(self) -> None:
        if isinstance(self.emitter, GroupEmitter):
            if self.sweeper.layouts.swizzled:
                self.emitter.release_to_warpgroups()
            self.emitter.barrier()

    def _contested_parameters(self) -> set[Parameter]:
        """Those where two threads of a task may touch one element, and one of them write it."""
        accesses = [i for i, _ in walk(self.program.body) if isinstance(i, Load | Store)]
        return {
            store.parameter
            for store in accesses
            if isinstance(store, Store)
            and (
                any(other.parameter is store.parameter and other is not store for other in accesses)
                or not is_injective(store, self.sweeps[store].loops)
            )
        }

    def run(self) -> None:
        sweeper, count, body = self.sweeper, self.program.tasks, self.program.body
        if body and isinstance(body[0], Once):
            self.once(body[0].body)
            body = body[1:]
        tasks = self.emitter.tasks(sweeper.index(count))
        with tasks as register, self.barriers.block(repeats=True):
            task = sweeper.name(register, integers.greatest(count))
            for counter in reversed(self.program.grid):
                size = integers.maximum(counter.stop, 1)
                # The longest tasks go first, so that the workers finish together.
                at = size - 1 - task % size if grows_with(self.program, counter) else task % size
                sweeper.registers[counter] = sweeper.index(at)
                task = task // size
            self.block(body)

    def once(self, body: list[Instruction]) -> None:
        sweeper = self.sweeper
        if not isinstance(self.emitter, GroupEmitter):
            with self.emitter.first_time():
                self.block(body)
            return
        for part in body:
            assert isinstance(part, Loop)  # over the tasks of another kernel
            trips = self.emitter.among_teams(sweeper.index(part.counter.stop))
            with trips as trip, self.barriers.block(repeats=True):
                sweeper.registers[part.counter] = trip
                self.block(part.body)
            self.barriers.met()

    def block(self, body: list[Instruction]) -> None:
        done: list[Instruction] = []
        for root in body:
            if root not in self.sweeps or root in self.sweeper.homes or root in done:
                continue
            if isinstance(root, Dot) and self.is_alone:
                self.product(root, done := self.nests.get(root, [root])[1:])
            elif root in self.nests:
                self.nest(done := self.nests[root])
            elif isinstance(root, Loop):
                self.loop(root)
            elif isinstance(root, When):
                self.synchronise(root)
                condition = self.sweeper.value(root.condition, Point())
                with self.emitter.when(condition), self.barriers.block(repeats=False):
                    self.block(root.body)
            elif isinstance(root, Product) and any(root in p.lagging for p in self.pipelines):
                self.synchronise(root)
                self.pipelines[-1].accumulate(root)
            else:
                self.sweep(root)
            for tile in self.finished.pop(root, ()):
                if tile in self.allocated:  # and not by a pipeline
                    self.sweeper.release(self.allocated[tile])

    def loop(self, loop: Loop) -> None:
        sweeper = self.sweeper
        self.synchronise(loop)
        pipeline = Pipeline(sweeper, self.barriers, self.program, loop)
        pipeline.fill()
        trips = self.emitter.loop(sweeper.index(loop.counter.stop))
        with trips as trip, self.barriers.block(repeats=True):
            sweeper.registers[loop.counter] = trip
            pipeline.advance(loop.counter.expr)
            if self.is_alone:
                self.fetch_ahead(loop)
            self.pipelines.append(pipeline)
            absorbed = pipeline.lagging.values()
            self.trip(
                loop, [instruction for instruction in loop.body if instruction not in absorbed]
            )
            self.pipelines.pop()
        pipeline.drain()

    def fetch_ahead(self, loop: Loop) -> None:
        later = Point(trips={loop.counter: loop.counter.expr + prefetch.TRIPS})
        for access in prefetch.each_trip(loop):
            order = sorted(
                axes_of(access.address), key=lambda a: integers.stride(access.address, a) == 1
            )
            layout = self.sweeper.layouts.vectorised(tuple(order)) if order else {}
            with self.sweeper.sweep(layout, later) as point:
                self.sweeper.prefetch(access, Point(point.at, point.lane, point.trips))

    def trip(self, loop: Loop, body: list[Instruction]) -> None:
        sweeper, outside = self.sweeper, dict(self.sweeper.homes)
        interior = find_interior(loop, outside)
        if not interior.margins:
            self.block(body)
            return
        is_inside = reduce(
            operator.and_, (sweeper.index(margin) >= 0 for margin in interior.margins)
        )
        for condition, known in ((is_inside, interior), (is_inside ^ True, Interior())):
            sweeper.homes, sweeper.interior = dict(outside), known
            with self.emitter.when(condition), self.barriers.block(repeats=False):
                self.block(body)

    def synchronise(self, root: Instruction, home: Home | None = None) -> None:
        sweep = self.sweeps[root]
        homes = self.sweeper.homes  # where a pipeline may have put some loads as well
        reads = [homes[tile].array for tile in (*sweep.kept, *sweep.loads) if tile in homes]
        writes = [home.array] if home else []
        stores = [root] if isinstance(root, Store) else []
        self.barriers.before(
            [a for a in reads if a.space is Space.LOCAL]
            + [load.parameter for load in sweep.loads if load.parameter in self.contested],
            [a for a in writes if a.space is Space.LOCAL]
            + [store.parameter for store in stores if store.parameter in self.contested],
        )

    def sweep(self, root: Instruction) -> None:
        sweeper, layout = self.sweeper, self.sweeper.layouts.of_sweep[root]
        if isinstance(root, Store) and (turn := find_turn(sweeper, root)):
            lower_turn(sweeper, root, turn, lambda point: sweeper.global_access(root, point))
            return
        if isinstance(root, Store | Check):
            self.synchronise(root)
            with self.owned(layout) as point:
                self.effect(root, point)
            return

        assert isinstance(root, Value | Assign)
        tile = root.cell if isinstance(root, Assign) else root
        home = self.pipelines[-1].place(tile) if self.pipelines else None
        if home is None:
            home = self.allocated[tile] = self.allocated.get(tile) or sweeper.allocate(tile)
        self.synchronise(root, home)
        if isinstance(root, Reduce):
            lower_reduce(sweeper, self.barriers, root, home)
        elif isinstance(root, Product):
            with lower_product(sweeper, root, home):
                for pipeline in self.pipelines[-1:]:
                    pipeline.during(root)
        elif isinstance(root, Stage) and (turn := find_turn(sweeper, root)):
            lower_turn(sweeper, root, turn, lambda point: sweeper.tile_access(root, point, home))
        else:
            updates_shared = isinstance(root, Assign) and home.array.space is Space.LOCAL
            with (self.owned if updates_shared else sweeper.sweep)(layout) as point:
                access = sweeper.tile_access(tile, point, home)
                sweeper.store(access, self.element(root, point))
        sweeper.homes[tile] = home

    def product(self, dot: Dot, epilogue: list[Instruction]) -> None:
        """A lone thread's, with the sweeps that follow each block of it."""

        def finish(point: Point) -> None:
            for root in epilogue:
                if isinstance(root, Store):
                    self.effect(root, point)
                else:
                    assert isinstance(root, Value | Assign)
                    self.keep(root, point, self.element(root, point))

        readers = {root for root, sweep in self.sweeps.items() if dot in sweep.kept}
        if not readers <= set(epilogue):
            self.sweeper.homes[dot] = self.sweeper.allocate(dot)
        accesses = [access for root in epilogue for access in (*self.sweeps[root].loads, root)]
        lower_in_blocks(self.sweeper, dot, finish, prefetch.after_product(dot, accesses))

    def nest(self, roots: list[Instruction]) -> None:
        """Several sweeps of a lone thread in one loop nest, which is that of their reductions."""
        sweeper, folds = self.sweeper, [root for root in roots if isinstance(root, Reduce)]
        layout = sweeper.layouts.of_sweep[folds[0]]
        with sweeper.sweep(project(layout, folds[0].axes)) as outer:
            totals = {fold: Total(sweeper, fold, outer) for fold in folds}
            with sweeper.sweep(project(layout, folds[0].over), outer) as point:
                for root in roots:
                    if isinstance(root, Reduce):
                        totals[root].add(point)
                    else:
                        assert isinstance(root, Value | Assign)
                        self.keep(root, point, self.element(root, point))
            for fold, total in totals.items():
                self.keep(fold, outer, total.result())

    def keep(self, root: Value | Assign, point: Point, element: Register) -> None:
        sweeper, tile = self.sweeper, root.cell if isinstance(root, Assign) else root
        sweeper.homes[tile] = self.allocated[tile] = self.allocated.get(tile) or sweeper.allocate(
            tile
        )
        sweeper.store(sweeper.tile_access(tile, point), element)

    def element(self, root: Value | Assign, point: Point) -> Register:
        if isinstance(root, Assign):
            return self.sweeper.value(root.value, point)
        if not isinstance(root, Stage):
            return self.sweeper.compute(root, point)
        element = self.sweeper.value(root.operand, point)
        # Fragments span whole multiples of 16, so what lies past the depth's end must add nothing.
        valid = self.sweeper.validity((root.depth,), point) if self.sweeper.target.mma else None
        zero = self.emitter.constant(0, element.dtype)
        return element if valid is None else valid.select(element, zero)

    def effect(self, root: Store | Check, point: Point) -> None:
        sweeper = self.sweeper
        if isinstance(root, Store):
            value = sweeper.value(root.value, point)
            sweeper.store(sweeper.global_access(root, point), value)
            return
        failed = sweeper.validity(root.axes, point, sweeper.value(root.condition, point) ^ True)
        assert failed is not None
        with self.emitter.when(across_lanes(Math.OR, failed)):
            self.emitter.fail()

    @contextmanager
    def owned(self, layout: Layout) -> Iterator[Point]:
        """A sweep by only the first of the threads that hold the same elements.

        Otherwise one thread's update in place could start from another's result.
        """
        sweeper = self.sweeper
        digits = [digit for spread in layout.values() for digit in (spread.near, spread.far)]
        spare = sweeper.layouts.threads - 1 - sum((d.size - 1) * d.stride for d in digits)
        with ExitStack() as scope:
            if spare:
                thread = sweeper.index(sweeper.thread, dtype=dtypes.int32)
                scope.enter_context(self.emitter.when((thread & spare) == 0))
            yield scope.enter_context(sweeper.sweep(layout))
