"""Walk a tile program and emit it: the part that is the same for a lone thread and for a group.

Needs: a program with its sweeps and layouts. Leaves: its code, in the emitter.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext

from ...ir import integers
from ...ir.scalar import Math
from ...lang.instructions import Assign, Cell, Check, Instruction, Store, Value, When
from ...lang.program import Program
from ...lang.work import grows_with
from ..emitter import Register
from ..passes.placement import tile_of
from ..passes.products import Stage
from .homes import Home
from .points import Point
from .reduce import across_lanes
from .sweeper import Sweeper


class Lowering(ABC):
    def __init__(self, program: Program, sweeper: Sweeper) -> None:
        self.program, self.sweeper, self.emitter = program, sweeper, sweeper.emitter
        self.layouts, self.sweeps = sweeper.layouts, sweeper.layouts.sweeps
        self.allocated: dict[Value | Cell, Home] = {}

    @abstractmethod
    def once(self, body: list[Instruction]) -> None:
        """Emit what a worker runs before its tasks."""

    @abstractmethod
    def emit(self, root: Instruction) -> None:
        """Emit a sweep or a block."""

    def nested(self, repeats: bool) -> AbstractContextManager[None]:
        """Around the body of a loop or a condition."""
        return nullcontext()

    def run(self) -> None:
        prologue, body = self.program.parts
        if prologue:
            self.once(prologue)
        tasks = self.emitter.tasks(self.sweeper.index(self.program.tasks))
        with tasks as number, self.nested(repeats=True):
            self.locate_task(number)
            self.block(body)

    def locate_task(self, number: Register) -> None:
        """Take a task's number apart, into the counters of the grid."""
        sweeper, program = self.sweeper, self.program
        task = sweeper.name(number, integers.greatest(program.tasks))
        for counter in reversed(program.grid):
            size = integers.maximum(counter.stop, 1)
            # The longest tasks go first, so that the workers finish together.
            at = size - 1 - task % size if grows_with(program, counter) else task % size
            sweeper.registers[counter] = sweeper.index(at)
            task = task // size

    def block(self, body: list[Instruction]) -> None:
        """Emit the sweeps, but for any whose tile a pipeline has copied in already."""
        for root in body:
            if root in self.sweeps and root not in self.sweeper.homes:
                self.emit(root)

    def when(self, root: When) -> None:
        condition = self.sweeper.value(root.condition, Point())
        with self.emitter.when(condition), self.nested(repeats=False):
            self.block(root.body)

    def home(self, tile: Value | Cell) -> Home:
        """A cell keeps the same one through all its assignments."""
        if tile not in self.allocated:
            self.allocated[tile] = self.sweeper.memory.allocate(tile)
        return self.allocated[tile]

    def fill(self, root: Value | Assign, point: Point, home: Home) -> None:
        place = self.sweeper.tile_access(tile_of(root), point, home)
        self.sweeper.store(place, self.element(root, point))

    def element(self, root: Value | Assign, point: Point) -> Register:
        sweeper = self.sweeper
        if isinstance(root, Assign):
            return sweeper.value(root.value, point)
        if not isinstance(root, Stage):
            return sweeper.compute(root, point)
        element = sweeper.value(root.operand, point)
        # Fragments span whole multiples of 16, so what lies past the depth's end must add nothing.
        valid = sweeper.validity((root.depth,), point) if sweeper.target.mma else None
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
