"""Decide which tiles are kept in memory, and which are recomputed inside their consumers.

Needs: a tile program. Leaves: its *sweeps*, the instructions that each become one loop nest.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field

from ...ir.integers import is_linear, terms
from ...ir.scalar import COSTLY, Math
from ...lang.axes import Axes, Axis, Computed, at_start, union, volume
from ...lang.instructions import (
    Apply,
    Argument,
    Assign,
    Cell,
    Constant,
    Current,
    Dot,
    Holds,
    Instruction,
    Load,
    Loop,
    Parameter,
    Position,
    Reduce,
    Store,
    Take,
    Value,
    flatten,
    walk,
)
from ...lang.program import Program
from .products import Method, Product, Stage

_MAX_DEPTH = 64  # of one expression, since lowering recurses on it


@dataclass
class Sweep:
    """One loop nest. It is named by its *root*, the instruction whose elements it goes through."""

    loops: tuple[Loop, ...]  # around it
    axes: Axes
    kept: list[Value | Cell] = field(default_factory=list)  # the tiles in memory that it reads
    loads: list[Load] = field(default_factory=list)


def place(program: Program) -> dict[Instruction, Sweep]:
    """The sweeps, last first. A value among them is kept in memory."""
    return _Placer(program).run()


def last_uses(program: Program, sweeps: dict[Instruction, Sweep]) -> dict[Instruction, list[Value]]:
    """The kept values that are finished with after each sweep, or after each block."""
    depth: dict[Instruction, int] = {}
    last: dict[Value, Instruction] = {}
    for root, within in walk(program.body):
        depth[root] = len(within)
        for tile in sweeps[root].kept if root in sweeps else ():
            if isinstance(tile, Value):
                last[tile] = (*within, root)[depth[tile]]
    finished = defaultdict(list)
    for tile, user in last.items():
        finished[user].append(tile)
    return finished


def tile_of(root: Value | Assign) -> Value | Cell:
    """What a sweep leaves in memory."""
    return root.cell if isinstance(root, Assign) else root


def taken_from(program: Program) -> dict[Value, list[Take]]:
    """The tiles that are read at other positions than the one being computed."""
    taken: dict[Value, list[Take]] = {}
    for take in flatten(program.body):
        if isinstance(take, Take):
            taken.setdefault(take.operand, []).append(take)
    return taken


class _Placer:
    def __init__(self, program: Program) -> None:
        self.order = order = list(walk(program.body))
        self.position = {instruction: at for at, (instruction, _) in enumerate(order)}
        self.writes: dict[Parameter | Cell, list[int]] = defaultdict(list)  # their positions
        self.free: set[Instruction] = set()  # worked out from indices alone
        self.taken = taken_from(program)
        # A warpgroup's threads hold many rows each, and would load what the rows share for each.
        kinds = {i.method if isinstance(i, Product) else type(i) for i, _ in order}
        self.holds_broadcasts = Method.WARPGROUP in kinds and Loop not in kinds
        for at, (instruction, _) in enumerate(order):
            if isinstance(instruction, Store | Assign):
                self.writes[_resource(instruction)].append(at)
            elif self._is_free(instruction):
                self.free.add(instruction)

        self.sweeps: dict[Instruction, Sweep] = {}

    def run(self) -> dict[Instruction, Sweep]:
        """Goes backwards, so that all the sweeps that need a value are known on reaching it."""
        consumers: dict[Instruction, dict[Instruction, None]] = defaultdict(dict)  # ordered sets
        depths: dict[Instruction, int] = defaultdict(int)
        for instruction, within in reversed(self.order):
            roots = consumers.pop(instruction, {})
            loops = tuple(block for block in within if isinstance(block, Loop))
            if isinstance(instruction, Value) and not roots:
                continue
            is_root = (
                not isinstance(instruction, Value)
                or depths[instruction] >= _MAX_DEPTH
                or self._keeps(instruction, roots, loops)
            )
            if is_root:
                if isinstance(instruction, Value):
                    for root in roots:
                        self.sweeps[root].kept.append(instruction)
                self.sweeps[instruction] = Sweep(loops, _swept_axes(instruction))
                roots, depths[instruction] = {instruction: None}, 0
            for root in roots:  # the sweeps that compute it
                if isinstance(instruction, Load):
                    self.sweeps[root].loads.append(instruction)
                elif isinstance(instruction, Current):
                    self.sweeps[root].kept.append(instruction.cell)
            for source in instruction.inputs():
                consumers[source] |= roots
                depths[source] = max(depths[source], depths[instruction] + 1)
        return self.sweeps

    def _is_free(self, value: Instruction) -> bool:
        if isinstance(value, Apply):
            simple = (isinstance(v, Constant) or v in self.free for v in value.operands)
            return value.op not in COSTLY and all(simple)
        return isinstance(value, Argument | Position | Holds)

    def _keeps(self, value: Value, roots: dict[Instruction, None], loops: tuple[Loop, ...]) -> bool:
        """Whether to keep a value, rather than compute it in each of these sweeps."""
        if value in self.taken:
            return True
        if value in self.free:
            return False
        if isinstance(value, Reduce | Dot | Stage) or not value.axes:
            return True
        if any(len(self.sweeps[root].loops) > len(loops) for root in roots):
            return True  # an inner loop would compute it on every trip
        is_broadcast = any(len(self.sweeps[root].axes) > len(value.axes) for root in roots)
        if isinstance(value, Load) and is_broadcast and self.holds_broadcasts:
            return True
        if isinstance(value, Load | Current):
            return any(self._is_overwritten(value, root) for root in roots)
        if not isinstance(value, Apply):
            return False  # it reads a kept tile, or is a few instructions on words
        if value.op is Math.CAST and not isinstance(value.operands[0], Apply):
            return False
        root, *others = roots
        return bool(others) or volume(self.sweeps[root].axes) > volume(value.axes)

    def _is_overwritten(self, read: Load | Current, root: Instruction) -> bool:
        """Whether memory may change between a read's place in the program and its sweep."""
        writes = self.writes[_resource(read)]
        following = writes[bisect_right(writes, self.position[read]) :]
        if not following or following[0] > self.position[root]:
            return False
        if following[0] < self.position[root]:
            return True
        if isinstance(read, Current):
            return False  # an element of a cell is only ever computed from that same element
        assert isinstance(root, Store)
        same = (read.address, read.dtype) == (root.address, root.dtype)
        return not (same and is_injective(root))


def _swept_axes(root: Instruction) -> Axes:
    return union([root.operand.axes, root.over]) if isinstance(root, Reduce) else root.axes


def _resource(access: Load | Store | Current | Assign) -> Parameter | Cell:
    return access.parameter if isinstance(access, Load | Store) else access.cell


def is_injective(store: Store, loops: tuple[Loop, ...] = ()) -> bool:
    """Whether each position of a store, on each trip of these loops, has an element to itself."""
    address = at_start(store.address)
    counters = [loop.counter for loop in loops]
    moving = [a for a in terms(address) if isinstance(a, Axis) or a in counters]
    if not is_linear(address) or any(isinstance(atom, Computed) for atom in terms(address)):
        return False
    reach = 0
    for step, count in sorted((abs(terms(address)[a]), a.greatest - a.least) for a in moving):
        if count and step <= reach:
            return False
        reach += step * count
    return len(moving) == len(store.axes) + len(counters)
