"""Emit a program whose tasks each run on a group of threads, as on a GPU.

Each sweep tells `barriers` what shared memory it touches, and each loop gets a `pipeline`.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import reduce

from ...ir import dtypes
from ...lang.instructions import (
    Assign,
    Check,
    Instruction,
    Load,
    Loop,
    Parameter,
    Reduce,
    Store,
    Value,
    When,
    flatten,
)
from ...lang.program import Program
from ..emitter import Space
from ..passes.interior import Interior, find_interior
from ..passes.placement import is_injective, last_uses, tile_of
from ..passes.products import Product
from ..passes.spread import Layout, thread_bits
from .barriers import Barriers
from .homes import Home
from .lowering import Lowering
from .multiply import lower_product
from .pipeline import Pipeline
from .pipeline_plan import plan_pipeline
from .points import Point
from .reduce import lower_reduce
from .sweeper import Sweeper


class GroupLowering(Lowering):
    def __init__(self, program: Program, sweeper: Sweeper) -> None:
        super().__init__(program, sweeper)
        self.barriers = Barriers(self.barrier)
        self.contested = self._contested_parameters()
        self.finished = last_uses(program, self.sweeps)
        self.pipeline: Pipeline | None = None  # of the innermost loop that is open

    def nested(self, repeats: bool) -> AbstractContextManager[None]:
        return self.barriers.block(repeats)

    def once(self, body: list[Instruction]) -> None:
        sweeper = self.sweeper
        for part in body:
            assert isinstance(part, Loop)  # over the tasks of another kernel
            trips = sweeper.group.among_teams(sweeper.index(part.counter.stop))
            with trips as trip, self.nested(repeats=True):
                sweeper.registers[part.counter] = trip
                self.block(part.body)
            self.barriers.met()

    def emit(self, root: Instruction) -> None:
        if isinstance(root, Loop):
            self._synchronise(root)
            self._loop(root)
        elif isinstance(root, When):
            self._synchronise(root)
            self.when(root)
        elif isinstance(root, Store | Check):
            self._synchronise(root)
            with self._owned(self.layouts.of_sweep[root]) as point:
                self.effect(root, point)
        elif isinstance(root, Product) and self.pipeline and root in self.pipeline.lagging:
            self._synchronise(root)
            self.pipeline.accumulate(root)
        else:
            assert isinstance(root, Value | Assign)
            self._tile(root)
        for tile in self.finished.pop(root, ()):
            if tile in self.allocated:  # a pipeline releases its own
                self.sweeper.memory.release(self.allocated[tile])

    def _loop(self, loop: Loop) -> None:
        sweeper, outer = self.sweeper, self.pipeline
        plan = plan_pipeline(sweeper, self.program, loop)
        pipeline = self.pipeline = Pipeline(sweeper, self.barriers, loop, plan)
        pipeline.fill()
        with self.emitter.loop(sweeper.index(loop.counter.stop)) as trip, self.nested(repeats=True):
            sweeper.registers[loop.counter] = trip
            pipeline.advance()
            # A lagging product adds to its cell in place, which leaves nothing to assign.
            self._trip(loop, [root for root in loop.body if root not in plan.lagging.values()])
        pipeline.drain()
        self.pipeline = outer

    def _trip(self, loop: Loop, body: list[Instruction]) -> None:
        """Emitted twice, if some trips can do without their masks."""
        sweeper, outside = self.sweeper, dict(self.sweeper.homes)
        interior = find_interior(loop, outside)
        if not interior.margins:
            self.block(body)
            return
        tests = (sweeper.index(margin) >= 0 for margin in interior.margins)
        is_inside = reduce(operator.and_, tests)
        for condition, known in ((is_inside, interior), (is_inside ^ True, Interior())):
            sweeper.homes, sweeper.interior = dict(outside), known
            with self.emitter.when(condition), self.nested(repeats=False):
                self.block(body)

    def _tile(self, root: Value | Assign) -> None:
        sweeper, pipeline, tile = self.sweeper, self.pipeline, tile_of(root)
        home = (pipeline.place(tile) if pipeline else None) or self.home(tile)
        self._synchronise(root, home)
        if isinstance(root, Reduce):
            lower_reduce(sweeper, self.barriers, root, home)
        elif isinstance(root, Product):
            with lower_product(sweeper, root, home):
                if pipeline:
                    pipeline.during(root)
        else:
            updates_shared = isinstance(root, Assign) and home.array.space is Space.LOCAL
            sweep = self._owned if updates_shared else sweeper.sweep
            with sweep(self.layouts.of_sweep[root]) as point:
                self.fill(root, point, home)
        sweeper.homes[tile] = home

    @contextmanager
    def _owned(self, layout: Layout) -> Iterator[Point]:
        """A sweep by only the first of the threads that hold the same elements.

        Otherwise one thread's update in place could start from another's result.
        """
        sweeper = self.sweeper
        with ExitStack() as scope:
            if spare_bits := self.layouts.threads - 1 - sum(thread_bits(layout)):
                thread = sweeper.index(sweeper.thread, dtype=dtypes.int32)
                scope.enter_context(self.emitter.when((thread & spare_bits) == 0))
            yield scope.enter_context(sweeper.sweep(layout))

    def _synchronise(self, root: Instruction, home: Home | None = None) -> None:
        """Before a sweep, which writes this home: a barrier, if what it shares needs one."""
        sweep, homes = self.sweeps[root], self.sweeper.homes
        tiles = [*sweep.kept, *sweep.loads]  # a pipeline may have given a load a home too
        read = [homes[tile].array for tile in tiles if tile in homes]
        written = [home.array] if home else []
        stores = [root] if isinstance(root, Store) else []
        self.barriers.before(
            reads=[array for array in read if array.space is Space.LOCAL]
            + [load.parameter for load in sweep.loads if load.parameter in self.contested],
            writes=[array for array in written if array.space is Space.LOCAL]
            + [store.parameter for store in stores if store.parameter in self.contested],
        )

    def barrier(self) -> None:
        if self.layouts.swizzled:
            self.sweeper.group.release_to_warpgroups()
        self.sweeper.group.barrier()

    def _contested_parameters(self) -> set[Parameter]:
        """Those where two threads of a task may touch one element, and one of them write it."""
        accesses = [each for each in flatten(self.program.body) if isinstance(each, Load | Store)]
        uses = Counter(access.parameter for access in accesses)
        return {
            store.parameter
            for store in accesses
            if isinstance(store, Store)
            if uses[store.parameter] > 1 or not is_injective(store, self.sweeps[store].loops)
        }
