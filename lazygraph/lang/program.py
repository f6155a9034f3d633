"""Tile programs: what every kernel is before a back end sees it.

A program is a grid of independent tasks, each of which runs the same block of instructions.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ..ir import integers
from ..ir.integers import Int, Variable
from ..ir.region import Region
from .axes import Counter
from .instructions import Check, Instruction, Load, Once, Parameter, Scratch, Store, flatten


class Footprint(NamedTuple):
    """What a load or a store may touch, over all of a program's tasks."""

    parameter: int  # its number
    region: Region
    writes: bool


class Parts(NamedTuple):
    prologue: list[Instruction]  # that a worker runs once
    body: list[Instruction]  # that it runs for each task


@dataclass(eq=False)
class Program:
    """Its argument record is an address for each parameter, then a word for each variable.

    Programs are equal when they print alike.
    """

    name: str
    parameters: list[Parameter]
    grid: list[Counter]  # the last one varies fastest
    body: list[Instruction]
    text: str = field(default="", repr=False)
    variables: list[Variable] = field(default_factory=list)

    def __hash__(self) -> int:
        return hash(self.text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Program) and self.text == other.text

    def __repr__(self) -> str:
        return self.name

    @property
    def scalars(self) -> tuple[Int, ...]:
        """What each variable is, in the call that was traced."""
        return tuple(variable.expr for variable in self.variables)

    @property
    def parts(self) -> Parts:
        match self.body:
            case [Once() as once, *rest]:
                return Parts(once.body, rest)
        return Parts([], self.body)

    @cached_property
    def tasks(self) -> Int:
        return integers.product(integers.maximum(counter.stop, 0) for counter in self.grid)

    @cached_property
    def accesses(self) -> list[Footprint]:
        """One for each distinct load and store of the arguments."""
        found = (
            Footprint(
                access.parameter.number,
                Region.at(access.address, access.dtype.itemsize),
                writes=isinstance(access, Store),
            )
            for access in flatten(self.body)
            if isinstance(access, Load | Store) and not isinstance(access.parameter, Scratch)
        )
        return list(dict.fromkeys(found))

    @cached_property
    def written(self) -> tuple[int, ...]:
        return tuple(sorted({access.parameter for access in self.accesses if access.writes}))

    @cached_property
    def can_fail(self) -> bool:
        return any(isinstance(instruction, Check) for instruction in flatten(self.body))


class NativeArgument(NamedTuple):
    """A word of the record: an integer, or so many bytes on from a parameter's address."""

    parameter: int | None


@dataclass(eq=False, repr=False, kw_only=True)
class Native(Program):
    """Hand-written source for one kind of device. It has no instructions to infer anything from.

    It has a variable for each argument, and a last one for its count of tasks.
    """

    source: str
    arguments: tuple[NativeArgument, ...]
    words: tuple[Int, ...]
    declared: list[Footprint]
    threads: int
    scratch: int  # bytes
    is_collective: bool = False  # it exchanges data with other processes, and faults with the data

    @property
    def scalars(self) -> tuple[Int, ...]:
        return self.words

    @cached_property
    def tasks(self) -> Int:
        return self.variables[-1].expr

    @cached_property
    def accesses(self) -> list[Footprint]:
        return self.declared
