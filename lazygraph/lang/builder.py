"""Collects the instructions of the kernel that this thread is tracing."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from ..errors import KernelError
from ..ir import integers, scalar
from .axes import Axis, Counter, volume
from .instructions import Block, Cell, Constant, Instruction, Loop, Parameter, Value, flatten
from .printer import describe
from .program import Native, Program
from .target import Target

MAX_POSITIONS = 1 << 20  # of one tile

T = TypeVar("T", bound=Instruction)
_tracing = threading.local()
_OWN_FILES = (str(Path(__file__).parent) + os.sep, scalar.__file__)


class Builder:
    def __init__(self, name: str, target: Target) -> None:
        self.target = target
        # The name reaches generated source, so it is cut down to an identifier.
        self.program = Program(re.sub(r"\W", "_", name, flags=re.ASCII)[:60], [], [], [])
        self.native: Native | None = None  # what stands in for that program, if anything
        self._bodies = [self.program.body]
        self._scopes: list[set[Any]] = [set()]
        self.lines: dict[Instruction, str] | None = None  # where each was written, if wanted

    def parameter(self, alignment: int) -> Parameter:
        parameters = self.program.parameters
        parameters.append(Parameter(len(parameters), min(alignment, self.target.alignment)))
        return parameters[-1]

    def task(self, count: integers.Int) -> Counter:
        varies = any(isinstance(atom, integers.Ranged) for atom in integers.leaves(count))
        if len(self._bodies) > 1 or varies:
            raise KernelError("tasks must be declared outside loops, with a count known at launch")
        self.program.grid.append(Counter(0, count))
        return self.declare(self.program.grid[-1])

    def declare(self, item: Any) -> Any:
        self._scopes[-1].add(item)
        return item

    def add(self, instruction: T) -> T:
        atoms = [atom for index in instruction.indices() for atom in integers.leaves(index)]
        needs: list[Any] = [v for v in instruction.inputs() if not isinstance(v, Constant)]
        needs += [atom for atom in atoms if isinstance(atom, Counter | Axis)]
        needs += [field for field in vars(instruction).values() if isinstance(field, Cell)]
        if not all(any(need in scope for scope in self._scopes) for need in needs):
            raise KernelError(
                "a tile is used outside the loop or condition that computed it; "
                "keep it in a lang.carry made before that"
            )
        if (positions := volume(instruction.axes)) > MAX_POSITIONS:
            raise KernelError(
                f"a tile of {positions} positions is past the limit of {MAX_POSITIONS}; "
                "split an axis with lang.tile or lang.tiles"
            )
        if self.lines is not None:
            self.lines[instruction] = _kernel_line()
        self._bodies[-1].append(instruction)
        return self.declare(instruction)

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        self.add(block)
        self._bodies.append(block.body)
        self._scopes.append({block.counter} if isinstance(block, Loop) else set())
        yield
        self._bodies.pop()
        self._scopes.pop()

    def finish(self) -> Program:
        if len(self._bodies) > 1:
            raise KernelError("break and return cannot leave a lang loop; use lang.when")
        if self.native is not None:
            if self.program.body or self.program.grid:
                raise KernelError(f"{self.program.name}: lang.native must be the whole kernel")
            return self.native
        _drop_unused(self.program.body)
        self.program.text, self.program.variables = describe(self.program)
        return self.program


def _kernel_line() -> str:
    """The innermost running line that is not the language's own."""
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_OWN_FILES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _drop_unused(body: list[Instruction]) -> None:
    """A load whose value goes nowhere is no access, and must not order the kernel."""
    needed: set[Instruction] = set()
    instructions = list(flatten(body))
    for instruction in reversed(instructions):
        if instruction in needed or not isinstance(instruction, Value):
            needed.update([instruction, *instruction.inputs()])
    for block in [body, *(i.body for i in instructions if isinstance(i, Block))]:
        block[:] = [instruction for instruction in block if instruction in needed]


@contextmanager
def building(name: str, target: Target) -> Iterator[Builder]:
    outer = getattr(_tracing, "builder", None)
    _tracing.builder = Builder(name, target)
    try:
        yield _tracing.builder
    finally:
        _tracing.builder = outer


def builder() -> Builder:
    current: Builder | None = getattr(_tracing, "builder", None)
    if current is None:
        raise KernelError("lazygraph.lang works only inside a function marked @lg.kernel")
    return current
