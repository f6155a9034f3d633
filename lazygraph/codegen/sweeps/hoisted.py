"""Emit a program that starts on its first task before the kernels ahead of it have finished.

It works out the tiles that `hoisting` chose, and only then waits, and runs its prologue. A team
with no task must be there for both, so it goes through the motions of the last one.
"""

from __future__ import annotations

from ...lang.instructions import Load
from ...lang.program import Program
from ..passes.hoisting import Hoisted
from .barriers import Barriers
from .group import GroupLowering
from .sweeper import Sweeper


class HoistedLowering(GroupLowering):
    def __init__(self, program: Program, sweeper: Sweeper, hoisted: list[Hoisted]) -> None:
        super().__init__(program, sweeper)
        self.hoisted = hoisted

    def run(self) -> None:
        sweeper, (prologue, body) = self.sweeper, self.program.parts
        count, first = sweeper.index(self.program.tasks), sweeper.group.first_task()
        # A team whose first task is past the last still makes one trip.
        tasks = self.emitter.tasks((first < count).select(count, first + 1))
        with tasks as number, self.nested(repeats=True):
            self.locate_task((number < count).select(number, count - 1))
            for hoisted in self.hoisted:
                self._keep(hoisted)
            with self.emitter.when(number == first):
                sweeper.group.await_inputs()
                # This starts and ends with all the teams together, so no barrier reaches out of it.
                outside, self.barriers = self.barriers, Barriers(self.barrier)
                self.once(prologue)
                self.barriers = outside
            with self.emitter.when(number < count), self.nested(repeats=False):
                self.block(body)

    def _keep(self, hoisted: Hoisted) -> None:
        sweeper, (value, layout, is_result) = self.sweeper, hoisted
        self.layouts.of_tile[value] = layout
        home = self.home(value)
        with sweeper.sweep(layout) as point:
            element = self.element(value, point)
            if is_result and not isinstance(value, Load):
                element = self.emitter.pinned(element)
            sweeper.store(sweeper.tile_access(value, point, home), element)
        sweeper.homes[value] = home
