"""Turn each kernel's root into a step: a tile program, its arguments, and what it really touches.

Needs: a fusion. Leaves: steps in a legal order, and the buffers that they name, here called slots.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..codegen.fused.formula import Formula, Read
from ..codegen.fused.tiling import tile_program
from ..ir.dtypes import DType
from ..ir.integers import Int
from ..ir.region import Region
from ..ir.uop import EFFECTS, Op
from ..ir.view import capacity
from ..lang.program import Program
from .formulas import ALIGNMENT, FormulaWriter, Fused, Pointer
from .fuse import Fusion
from .graph import Graph
from .uses import domain_of


@dataclass
class Slot:
    device: Any
    nbytes: int
    given: int | None = None  # the BUFFER node that it is before the run
    is_blank: bool = False  # it starts with no contents, for writes to fill
    kept: int | None = None  # the node that it is after the run
    offset: int | None = None  # in its device's arena, where the planner may put a temporary

    @property
    def is_fresh(self) -> bool:
        """Whether it is a result that the run allocates."""
        return self.given is None and self.kept is not None

    @property
    def is_temporary(self) -> bool:
        return self.given is None and self.kept is None


class Access(NamedTuple):
    slot: int
    region: Region
    writes: bool


@dataclass
class Step:
    node: int
    program: Program | None  # None for a copy between devices, from pointer 1 to pointer 0
    pointers: list[Pointer]
    scalars: list[Int]  # one for each of the program's variables
    states: set[int]  # the nodes that it reads from memory
    limits: tuple[Region, ...] = ()  # of a custom kernel: what each pointer may reach
    formula: Formula | None = None  # if it computes a whole value, that others may recompute
    accesses: list[Access] = field(default_factory=list)
    after: set[int] = field(default_factory=set)  # the steps that an explicit AFTER puts first

    @property
    def is_custom(self) -> bool:
        return bool(self.limits)

    @property
    def result(self) -> int:
        """The slot that it writes, unless it is a custom kernel."""
        return self.pointers[0].slot

    @property
    def written(self) -> set[int]:
        return {access.slot for access in self.accesses if access.writes}

    def overwrites(self, slot: Slot) -> bool:
        """Whether it surely leaves nothing of its result. A region is only what it may touch."""
        is_sure = not self.is_custom and all(isinstance(value, int) for value in self.scalars)
        return is_sure and sum(x.region.nbytes for x in self.accesses if x.writes) == slot.nbytes

    @property
    def name(self) -> str:
        return self.program.name if self.program else "transfer"


@dataclass
class Steps:
    steps: list[Step]
    slots: list[Slot]
    slot_of: dict[int, int]  # for each node that has a buffer

    def keep(self, numbers: list[int]) -> dict[int, int]:
        """Keep these steps, in this order. Gives their new numbers."""
        place = {old: new for new, old in enumerate(numbers)}
        self.steps = [self.steps[old] for old in numbers]
        for step in self.steps:
            step.after = {place[old] for old in step.after}
        return place


def make_steps(graph: Graph, fusion: Fusion) -> Steps:
    made = _with_slots(graph, fusion)
    _add_steps(graph, fusion, made)
    return made


def _with_slots(graph: Graph, fusion: Fusion) -> Steps:
    """Each stored value gets a slot, which the states that follow it share."""
    made = Steps([], [], {})
    for number in sorted(fusion.stored):
        node = graph[number]
        if node.op is Op.AFTER:
            made.slot_of[number] = made.slot_of[node.src[0]]
        elif node.op not in EFFECTS:
            made.slot_of[number] = len(made.slots)
            given = number if node.op is Op.BUFFER else None
            nbytes = capacity(node.shape) * node.dtype.itemsize
            made.slots.append(Slot(node.device, nbytes, given, node.op is Op.EMPTY))
        if number in fusion.kept and number in made.slot_of:
            made.slots[made.slot_of[number]].kept = number
    return made


def _add_steps(graph: Graph, fusion: Fusion, made: Steps) -> None:
    done_by: dict[int, set[int]] = {}  # the steps that finish a node
    waits: dict[int, set[int]] = {}  # the same, for states that an ORDER has made
    for number in fusion.order:
        node, first = graph[number], len(made.steps)
        for step in _steps_of(graph, fusion, made, number):
            step.accesses = accesses_of(step, made)
            states = step.states | set(node.src[:1] if node.op is Op.STORE else ())
            step.after = set().union(*(waits.get(state, ()) for state in states))
            made.steps.append(step)
        done_by[number] = set(range(first, len(made.steps)))
        if node.op is Op.ORDER:
            awaited = (done_by[source] for source in node.src[1:])
            done_by[number] = set().union(*awaited, waits.get(node.src[0], ()))
        elif node.op is Op.AFTER:
            done_by[number] = done_by[node.src[1]]
            if graph[node.src[1]].op is Op.ORDER:
                waits[number] = done_by[number]


def accesses_of(step: Step, made: Steps) -> list[Access]:
    if step.program is None:
        whole = Region.whole(made.slots[step.result].nbytes)
        return [Access(slot, whole, at == 0) for at, (slot, _) in enumerate(step.pointers)]
    accesses = []
    for parameter, region, writes in step.program.accesses:
        # An address can range far beyond what its masks and checks let through.
        slot, offset = step.pointers[parameter]
        region = region.shifted(offset)
        region = region.within(step.limits[parameter]) if step.limits else region
        accesses.append(Access(slot, region.within(Region.whole(made.slots[slot].nbytes)), writes))
    return accesses


def _steps_of(graph: Graph, fusion: Fusion, made: Steps, number: int) -> list[Step]:
    node, slot = graph[number], made.slot_of.__getitem__
    if node.op in (Op.BUFFER, Op.EMPTY, Op.AFTER, Op.ORDER):
        return []
    if node.op is Op.TRANSFER:
        pointers = [Pointer(slot(number)), Pointer(slot(node.src[0]))]
        return [Step(number, None, pointers, [], set(node.src))]
    if node.op is Op.CALL:
        program, offsets, scalars, limits = node.arg
        pointers = [Pointer(slot(source), offset) for source, offset in zip(node.src, offsets)]
        return [Step(number, program, pointers, list(scalars), set(node.src), limits)]

    def step(fused: Fused) -> Step:
        program = tile_program(fused.formula, node.device.target)
        scalars: list[Int] = [fused.constants.get(v, v.expr) for v in program.variables]
        formula = None if node.op in (Op.STORE, Op.CONTIGUOUS) else fused.formula
        return Step(number, program, fused.pointers, scalars, fused.states, formula=formula)

    fused = FormulaWriter(graph, fusion, slot, number).write()
    if node.op is not Op.STORE or not _reads_what_it_overwrites(fused):
        return [step(fused)]

    # The right-hand side goes to a temporary, so that all of it is read before any is written.
    dtype, temporary = graph[node.src[1]].dtype, len(made.slots)
    made.slots.append(Slot(node.device, capacity(node.arg.shape) * dtype.itemsize))
    first = FormulaWriter(graph, fusion, slot, number).write(into=temporary)
    second = _copy(fused, temporary, domain_of(graph, number).use.position, dtype)
    return [step(first), step(second)]


def _copy(store: Fused, source: int, position: Int, dtype: DType) -> Fused:
    """The same store, of a value that is in the slot `source` already."""
    formula, read = store.formula, Read(dtype, (), position, parameter=1)
    alignments = formula.alignments[0], ALIGNMENT
    copy = Formula("store", formula.domain, (read,), 0, formula.address, alignments)
    return Fused(copy, [store.pointers[0], Pointer(source)])


def _reads_what_it_overwrites(fused: Fused) -> bool:
    """Whether an element could be read after it is written. Reading just before writing is fine."""
    formula, target = fused.formula, fused.pointers[0]
    size = formula.terms[formula.result].dtype.itemsize
    written = Region.at(formula.address, size).shifted(target.offset)
    for read in formula.terms:
        if isinstance(read, Read) and fused.pointers[read.parameter].slot == target.slot:
            source = fused.pointers[read.parameter]
            itself = (source, read.index, read.dtype.itemsize) == (target, formula.address, size)
            region = Region.at(read.index, read.dtype.itemsize).shifted(source.offset)
            if not itself and region.overlaps(written):
                return True
    return False
