"""Choose what a task works out before it waits for the kernels that come before it.

Needs: layouts, and the *settled* parameters, which those kernels do not write. Leaves: tiles that
depend on nothing else. Each is kept in registers, in the layout of the sweeps that use it, so no
result changes by a bit.

In a product of a vector and a matrix, this is loading the weights and unpacking them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ...ir import integers
from ...lang.instructions import (
    Apply,
    Argument,
    Block,
    Constant,
    Dot,
    Holds,
    Instruction,
    Load,
    Loop,
    Once,
    Position,
    Reduce,
    Store,
    Translate,
    Value,
    flatten,
    walk,
)
from ...lang.program import Program
from .layout import Layouts
from .spread import Layout, held, project

_REGISTERS = 72  # of each thread's, that the loads may fill
_PURE = Apply | Argument | Holds | Position | Translate


class Hoisted(NamedTuple):
    value: Value
    layout: Layout
    is_result: bool  # it is used after the wait, and not only by other hoisted tiles


def hoist(program: Program, layouts: Layouts, settled: Collection[int]) -> list[Hoisted]:
    """In an order that has all the loads in flight together."""
    if integers.least(program.tasks) < 1:
        return []  # a team with no task of its own borrows the last one's addresses
    if any(isinstance(root, Dot) for root in layouts.sweeps):
        return []  # it needs the registers, and its pipeline loads ahead anyway
    # The candidates are the early values that a late instruction uses. Each needs its loads kept.
    stages, layout_of = _stages(program, layouts, settled), _sole_layouts(layouts)
    late = (each for each in flatten(program.body) if each not in stages)
    wanted = {value: None for each in late for value in _operands(each, layouts) if value in stages}

    results: set[Value] = set()
    kept: set[Value] = set()
    for value in wanted:
        needed = {v for v in _below(value) if isinstance(v, Load) or v in layouts.sweeps} | {value}
        loads = [each for each in kept | needed if isinstance(each, Load)]
        is_possible = needed <= layout_of.keys() and not needed.isdisjoint(loads)
        if is_possible and sum(held(layout_of[load]) for load in loads) <= _REGISTERS:
            results.add(value)
            kept |= needed
    order = sorted((value for value in stages if value in kept), key=stages.__getitem__)
    return [Hoisted(value, layout_of[value], value in results) for value in order]


def _stages(program: Program, layouts: Layouts, settled: Collection[int]) -> dict[Value, int]:
    """The values that can be had early, each with how many loads it awaits in a row."""
    stages: dict[Value, int] = {}
    readable = {parameter for parameter in program.parameters if parameter.number in settled}
    for each, within in walk(program.body):
        if isinstance(each, Store):
            readable.discard(each.parameter)
        elif isinstance(each, _PURE) or (isinstance(each, Load) and each.parameter in readable):
            inputs = [value for value in each.inputs() if not isinstance(value, Constant)]
            is_free = all(map(_runs_once, within)) and each not in layouts.shared
            if is_free and all(value in stages for value in inputs):
                stages[each] = max((stages[v] + isinstance(v, Load) for v in inputs), default=0)
    return stages


def _runs_once(block: Block) -> bool:
    return isinstance(block, Once) or (isinstance(block, Loop) and block.counter.stop == 1)


def _operands(instruction: Instruction, layouts: Layouts) -> Iterator[Value]:
    """Those that may be kept for it. A sum of products must still get the factors, to fuse them."""
    for value in instruction.inputs():
        is_term = isinstance(instruction, Reduce) and isinstance(value, Apply)
        yield from value.inputs() if is_term and value not in layouts.sweeps else [value]


def _below(top: Instruction, stops: Collection[Instruction] = ()) -> set[Value]:
    """All the values that something is computed from, itself included, down to any of `stops`."""
    found, pending = {top} if isinstance(top, Value) else set(), top.inputs()
    while pending:
        if (value := pending.pop()) not in found and value not in stops:
            found.add(value)
            pending += value.inputs()
    return found


def _sole_layouts(layouts: Layouts) -> dict[Value, Layout]:
    """Of each value on whose layout all the sweeps that compute it agree."""
    found: dict[Value, list[Layout]] = defaultdict(list)
    for root, layout in layouts.of_sweep.items():
        for value in _below(root, layouts.sweeps):
            found[value].append(project(layout, value.axes))
    return {value: each[0] for value, each in found.items() if each.count(each[0]) == len(each)}
