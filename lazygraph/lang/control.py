"""Tasks, axes, loops and conditions."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..errors import KernelError
from ..ir import dtypes, integers
from ..ir.integers import Int, ceil_div
from . import instructions, rebinding
from .axes import Axis, Counter, union
from .builder import MAX_POSITIONS, builder
from .values import Carry, Index, Tile, as_axis, as_index, as_value, axes_in, kind_of


def _scalar(name: str, operand: Any) -> Int:
    index = as_index(operand)
    if axes_in(operand):
        raise KernelError(f"{name}: a bound must be a single number, not a tile with axes")
    return index


def _extent(name: str, size: Int, block: int) -> int:
    if not 1 <= operator.index(block) <= MAX_POSITIONS:
        raise KernelError(f"{name}: a tile must have 1 to {MAX_POSITIONS} positions, got {block}")
    return max(1, min(operator.index(block), integers.greatest(size)))


def _axis(start: Int, stop: Int, extent: int) -> Index:
    return Index(builder().declare(Axis(start, stop, extent)).expr)


def task(count: Any) -> Index:
    """Run the kernel once for each number below `count`, in parallel. Gives that number."""
    return Index(builder().task(_scalar("task", count)).expr)


def tile(size: Any, block: int) -> Index:
    """Split `range(size)` among parallel tasks, `block` positions each. Gives this task's."""
    size = _scalar("tile", size)
    extent = _extent("tile", size, block)
    count = ceil_div(size, extent)
    return _axis(0 if count == 1 else task(count).index * extent, size, extent)


def span(size: Any) -> Index:
    """All of `range(size)` as one axis."""
    size = _scalar("span", size)
    return _axis(0, size, _extent("span", size, max(1, integers.greatest(size))))


def twin(axis: Index) -> Index:
    """A second axis over the same positions, for tiles that pair each position with the others."""
    first = as_axis(axis)
    return _axis(first.start, first.stop, first.extent)


def _loop(count: Int) -> Iterator[Int]:
    """Trace one trip. The caller of the caller is the kernel's own `for` statement."""
    with rebinding.in_loop(sys._getframe(2)):
        if count == 1:
            yield 0
            return
        loop = instructions.Loop((), [], Counter(0, count))
        with builder().inside(loop):
            yield loop.counter.expr


def _bounds(name: str, start: Any, stop: Any) -> tuple[Int, Int]:
    start, stop = (0, start) if stop is None else (start, stop)
    return _scalar(name, start), _scalar(name, stop)


def range(start: Any, stop: Any = None, step: int = 1) -> Iterator[Index]:
    """A loop inside the kernel, like Python's `range`. The bounds may be run-time values."""
    start, stop = _bounds("range", start, stop)
    if operator.index(step) == 0:
        raise KernelError("range: the step cannot be zero")
    for trip in _loop(ceil_div(stop - start if step > 0 else start - stop, abs(step))):
        yield Index(start + trip * step)


def tiles(start: Any, stop: Any = None, *, block: int) -> Iterator[Index]:
    """A loop over a range, `block` positions at a time. Gives the axis of each trip."""
    start, stop = _bounds("tiles", start, stop)
    extent = _extent("tiles", stop - start, block)
    for trip in _loop(ceil_div(stop - start, extent)):
        yield _axis(start + trip * extent, stop, extent)


@contextmanager
def when(condition: Any) -> Iterator[None]:
    """Run the block only if a single condition holds."""
    value = as_value(condition, dtypes.bool_)
    if value.axes:
        raise KernelError("when: the condition has axes; use lang.where or a mask")
    frame = sys._getframe(2)  # beyond contextlib's
    with rebinding.in_condition(frame), builder().inside(instructions.When((), [], value)):
        yield


def carry(initial: Any, *axes: Index, dtype: Any = None) -> Carry:
    """A tile that loops can update. It has the axes of `initial` and any others given."""
    dtype = dtypes.promote(kind_of(initial)) if dtype is None else dtypes.as_dtype(dtype)
    value = as_value(initial, dtype)
    cell = instructions.Cell(dtype, union([map(as_axis, axes), value.axes]))
    return Carry(builder().declare(cell)).set(Tile(value))
