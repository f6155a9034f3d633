"""Lower a reduction: along a thread's registers, across lanes, across a warp, across warps.

The order of every step follows from the layout alone, so the bits never depend on timing.
"""

from __future__ import annotations

import math
from functools import partial

from ...ir import dtypes
from ...ir.integers import Int
from ...ir.scalar import Math, identity
from ...lang.instructions import Apply, Quads, Reduce, Value
from .. import arithmetic
from ..emitter import Register, Space
from ..group_emitter import GroupEmitter
from ..passes.spread import WARP, project, thread_bits
from .barriers import Barriers
from .homes import Home
from .points import Point
from .sweeper import Sweeper


def across_lanes(op: Math, value: Register) -> Register:
    return value.folded(partial(_combine, op))


def _combine(op: Math, a: Register, b: Register) -> Register:
    is_extreme = op in (Math.MAX, Math.MIN) and a.dtype == dtypes.float32
    if is_extreme and isinstance(a.emitter, GroupEmitter):
        return a.emitter.extreme(op, a, b)
    return arithmetic.compute(op, [a, b], a.dtype, a.dtype)


def lower_reduce(sweeper: Sweeper, barriers: Barriers, root: Reduce, home: Home) -> None:
    """A group's. Threads hold parts of one result if their numbers differ only in certain bits."""
    layout = sweeper.layouts.of_sweep[root]
    bits = thread_bits(project(layout, root.over))
    shuffled = [bit for bit in bits if sweeper.target.shuffles and bit < WARP]

    def store_partial(place: Home) -> None:
        with sweeper.sweep(project(layout, root.axes), nest=layout) as point:
            access = sweeper.tile_access(root, point, place)
            total = reduce_in_thread(sweeper, root, point)
            for bit in shuffled:
                total = _combine(root.op, total, sweeper.group.shuffle(total, bit))
            sweeper.store(access, total)

    if not (exchanged := bits[len(shuffled) :]):
        store_partial(home)
        return
    # The rest goes through local memory, where each of the peers has a slot.
    peers = 1 << len(exchanged)
    slots = _allocate_slots(sweeper, root, peers)
    rank: Int = sum(sweeper.thread // bit % 2 * (1 << k) for k, bit in enumerate(exchanged))
    barriers.before(writes=[slots.array])
    store_partial(slots.copy(rank))
    barriers.before([slots.array], writes=[home.array] if home.array.space is Space.LOCAL else [])
    _combine_slots(sweeper, root, slots, peers, home)


def _allocate_slots(sweeper: Sweeper, root: Reduce, count: int) -> Home:
    strides, size = {}, 1
    for axis, spread in reversed(project(sweeper.layouts.of_sweep[root], root.axes).items()):
        strides[axis], size = size, size * spread.coverage
    array = sweeper.memory.array(Space.LOCAL, root.dtype, size * count)
    return Home(array, strides, size, by_register=False)


def _combine_slots(sweeper: Sweeper, root: Reduce, slots: Home, count: int, home: Home) -> None:
    """Every peer combines them all, in the same order, and so has the result."""
    emitter, layout = sweeper.emitter, sweeper.layouts.of_sweep[root]
    with sweeper.sweep(project(layout, root.axes), nest=layout) as point:
        total = emitter.variable(sweeper.load(sweeper.tile_access(root, point, slots), root.dtype))
        with sweeper.loop(count - 1, unroll=count <= 8) as peer:
            access = sweeper.tile_access(root, point.afresh(), slots.copy(peer + 1))
            other = sweeper.load(access, root.dtype)
            emitter.set(total, _combine(root.op, emitter.get(total), other))
        sweeper.store(sweeper.tile_access(root, point, home), emitter.get(total))


def factors_of(root: Reduce) -> tuple[Value, ...]:
    """Those of a sum of products, which multiply-adds can compute."""
    if root.op is not Math.ADD or root.dtype not in dtypes.FLOATS:
        return ()
    term = root.operand
    return term.operands if isinstance(term, Apply) and term.op is Math.MUL else ()


class Total:
    """One thread's running result of a reduction, in registers."""

    def __init__(self, sweeper: Sweeper, root: Reduce, outer: Point) -> None:
        self.sweeper, self.root, emitter = sweeper, root, sweeper.emitter
        self.run = math.prod(sweeper.layouts.of_sweep[root][axis].run for axis in root.over)
        start = emitter.constant(identity(root.op, root.dtype), root.dtype)
        self.variable = emitter.variable(emitter.splat(start, self.run * outer.width))

    def add(self, point: Point) -> None:
        sweeper, root = self.sweeper, self.root
        so_far = sweeper.emitter.get(self.variable)
        if root.operand not in sweeper.homes and (factors := factors_of(root)):
            a, b = (sweeper.value(factor, point) for factor in factors)
            updated = a.fma(b, so_far)
        elif isinstance(quads := root.operand, Quads) and quads not in sweeper.homes:
            a, b = (sweeper.value(word, point) for word in (quads.signed, quads.unsigned))
            updated = sweeper.emitter.dot_quads(so_far, a, b, 8)
        else:
            updated = _combine(root.op, so_far, sweeper.value(root.operand, point))
        valid = sweeper.validity(root.over, point)
        if valid is not None:
            updated = valid.select(updated, so_far)
        sweeper.emitter.set(self.variable, updated)

    def result(self) -> Register:
        total = self.sweeper.emitter.get(self.variable)
        return across_lanes(self.root.op, total) if self.run > 1 else total


class _Extreme(Total):
    """A CPU's own maximum of floats is quick, but drops NaN. So NaNs are collected beside it."""

    def __init__(self, sweeper: Sweeper, root: Reduce, outer: Point) -> None:
        super().__init__(sweeper, root, outer)
        self.nans = sweeper.emitter.variable(sweeper.emitter.get(self.variable))

    def _better(self, a: Register, b: Register) -> Register:
        return (a > b if self.root.op is Math.MAX else a < b).select(a, b)

    def add(self, point: Point) -> None:
        sweeper, root, emitter = self.sweeper, self.root, self.sweeper.emitter
        element = sweeper.value(root.operand, point)
        if (valid := sweeper.validity(root.over, point)) is not None:
            element = valid.select(element, identity(root.op, root.dtype))
        emitter.set(self.variable, self._better(element, emitter.get(self.variable)))
        emitter.set(self.nans, (element != element).select(element, emitter.get(self.nans)))

    def result(self) -> Register:
        best, nans = map(self.sweeper.emitter.get, (self.variable, self.nans))
        if self.run == 1:
            return (nans != nans).select(nans, best)
        has_nan = across_lanes(Math.OR, nans != nans)
        return has_nan.select(math.nan, best.folded(self._better))


def start_total(sweeper: Sweeper, root: Reduce, outer: Point) -> Total:
    is_extreme = root.op in (Math.MAX, Math.MIN) and root.dtype in dtypes.FLOATS
    kind = _Extreme if is_extreme and sweeper.layouts.threads == 1 else Total
    return kind(sweeper, root, outer)


def reduce_in_thread(sweeper: Sweeper, root: Reduce, outer: Point) -> Register:
    total, layout = start_total(sweeper, root, outer), sweeper.layouts.of_sweep[root]
    with sweeper.sweep(project(layout, root.over), outer, layout) as point:
        total.add(point)
    return total.result()
