"""Keep a lone thread's copy of a product's operand from one of its tasks to the next.

A worker's tasks are mostly neighbours, which differ only in their rows. So tasks can be short
enough to share out evenly, and yet each panel of the right operand is copied about once.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ...ir.dtypes import int64
from ...ir.integers import Int, leaves
from ...lang.axes import volume
from ...lang.instructions import Instruction, Store, flatten
from ...lang.program import Program
from ..emitter import Access, Space
from ..passes.prefetch import foreseeable
from ..passes.products import Stage, plain_load
from .points import Point
from .sweeper import Sweeper

_LEAST = 2048  # elements; a smaller panel is quickly copied, and may lie on the stack


class Panels:
    """Make it before the loop over tasks."""

    def __init__(self, sweeper: Sweeper, program: Program) -> None:
        self.sweeper, emitter = sweeper, sweeper.emitter
        self.number: Int = 0  # alike for just those tasks that share their panels
        for counter in program.grid:
            if counter not in sweeper.next_task:
                self.number = self.number * counter.stop + counter.expr
        self.held: dict[Instruction, Access] = {}  # the number of each that the scratch has
        for stage in _shared(sweeper, program):
            array = emitter.allocate(Space.COMMON, int64, 1)
            self.held[stage] = sweeper.access(array, int64, 0, Point())
            with emitter.first_time():
                emitter.store(self.held[stage], emitter.constant(-1, int64))

    @contextmanager
    def unless_held(self, root: Instruction) -> Iterator[None]:
        """Around a sweep."""
        if root not in self.held:
            yield
            return
        emitter, number = self.sweeper.emitter, self.sweeper.index(self.number, dtype=int64)
        with emitter.when(emitter.load(self.held[root]) != number):
            yield
            emitter.store(self.held[root], number)


def _shared(sweeper: Sweeper, program: Program) -> Iterator[Stage]:
    """The copies, outside all loops, that do not depend on the counter that varies fastest."""
    sweeps, fastest = sweeper.layouts.sweeps, sweeper.next_task.keys()
    written = {store.parameter for store in flatten(program.body) if isinstance(store, Store)}
    for stage in program.body if fastest else ():
        if not isinstance(stage, Stage) or stage not in sweeps or sweeps[stage].kept:
            continue
        load = plain_load(stage.operand)
        # An index that is loaded may differ from task to task, with no counter in the address.
        if load is None or load.mask or load.parameter in written or not foreseeable([load]):
            continue
        is_same = all(fastest.isdisjoint(leaves(index)) for index in load.indices())
        if is_same and volume(load.axes) >= _LEAST:
            yield stage
