"""Writes and additions through index tensors.

Rows that go to one place take effect in their order, as in NumPy, so the bits depend on nothing
else. Either every task walks all the rows, for its own columns, or the rows are sorted by
destination and each destination gets a task.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

from .. import lang
from ..ir import dtypes, integers
from . import creation, elementwise, manipulation, padding, searching, sorting
from .custom import custom_gradient
from .kernel import kernel
from .kernel.grids import unravel
from .tensor import Tensor

_BLOCK = 1024  # elements of one task


class _Groups(NamedTuple):
    """The rows sorted by destination. A task takes `lengths[i]` of them, from `order[i]` on."""

    order: Any
    lengths: Any


def _gradient(
    g: Tensor,
    _: Tensor,
    old: Tensor,
    indices: list[Tensor],
    rows: Tensor,
    add: bool,
    distinct: bool,
) -> tuple[Any, ...]:
    picked, at = g[tuple(indices)], indices[0]
    if not add:  # what was overwritten gets no gradient
        g = scatter(g.copy(), indices, creation.zeros_like(rows), False, distinct)
    if not (add or distinct):  # of the rows that went to one place, only the last counted
        numbers = manipulation.reshape(creation.arange(at.size, device=g.device), at.shape, True)
        last = creation.empty(g.shape[: len(indices)], int, g.device)
        counted = scatter(last, indices, numbers, False, False)[tuple(indices)] == numbers
        picked = elementwise.where(counted[(..., *[None] * (rows.ndim - at.ndim))], picked, 0)
    return g, None, picked, None, None


@custom_gradient(_gradient)
def scatter(
    target: Tensor, indices: list[Tensor], rows: Tensor, add: bool, distinct: bool
) -> Tensor:
    """`target[*indices] = rows`, or add them. The indices have one shape, which `rows` begins with.

    `distinct` promises that no place is picked twice.
    """
    tiles, count = target.device.target.tiles, indices[0]._view.shape
    is_few = integers.greatest(integers.product(count)) <= tiles.ordered_rows
    if distinct or (is_few and not (add and target.dtype in dtypes.HALVES)):
        share = integers.round_up(integers.ceil_div(_width(target, indices), tiles.tasks), 128)
        in_order(target, indices, rows, add, distinct, _BLOCK if distinct else min(share, _BLOCK))
    else:
        by_destination(target, indices, rows, add, _grouped(target, indices, add))
    return target


def _width(target: Any, indices: list[Any]) -> int:
    """The size of a row's last axis. It takes tensors, or a kernel's references."""
    return integers.greatest(target._view.shape[-1]) if target.ndim > len(indices) else 1


def _from_start(target: Any, indices: list[Any]) -> list[Any]:
    """With negative indices counted from the start. It takes tensors, or a kernel's tiles."""
    return [at + (at < 0) * size for at, size in zip(indices, target.shape)]


def _grouped(target: Tensor, indices: list[Tensor], add: bool) -> _Groups:
    place, inside = creation.zeros((), int, target.device), True
    for at, size in zip(_from_start(target, indices), target.shape):
        place, inside = place * size + at, inside & (at >= 0) & (at < size)
    places = integers.greatest(integers.product(target._view.shape[: len(indices)]))
    # Bad indices form a group of their own, so that one of them is tried, and raises.
    place = elementwise.where(inside, place, -1).flatten()
    place = place.astype(dtypes.int32) if places < 2**31 else place  # which sorts in half the time
    order = sorting.argsort(place)
    place = place[order]
    beside = padding.pad(place, 1, constant_values=-2)  # to compare each with its neighbours
    if not add:  # only the last row of a group counts
        return _Groups(order, (place != beside[2:]).astype(int))
    ends = searching.searchsorted(place, place, "right")
    lengths = ends - creation.arange(place.size, device=target.device)
    return _Groups(order, elementwise.where(place != beside[:-2], lengths, 0))


def _columns(shape: tuple[Any, ...], block: int) -> list[Any]:
    return [*map(lang.task, shape[:-1]), *(lang.tile(size, block) for size in shape[-1:])]


def _rows(count: Any, target: Any, indices: list[Any]) -> Any:
    """This task's rows: as many as make a block."""
    width = _width(target, indices)
    return lang.tile(count, _BLOCK // width) if width <= _BLOCK // 2 else lang.task(count)


@kernel(pure=True)
def in_order(
    target: Any, indices: list[Any], rows: Any, add: bool, distinct: bool, block: int
) -> None:
    """A task takes all the rows in turn, for its own columns. Distinct rows need no order."""
    picked = indices[0].shape
    count, columns = math.prod(picked), _columns(rows.shape[len(picked) :], block)
    for number in [_rows(count, target, indices)] if distinct else lang.range(count):
        row = unravel(number, picked)
        place = (*_from_start(target, [at[tuple(row)] for at in indices]), *columns)
        value = rows[(*row, *columns)]
        target[place] = target[place] + value if add else value


@kernel(pure=True)
def by_destination(target: Any, indices: list[Any], rows: Any, add: bool, groups: _Groups) -> None:
    """A task takes some destinations, and for each the rows that go there."""
    picked = indices[0].shape
    first = _rows(math.prod(picked), target, indices)
    columns, length = _columns(rows.shape[len(picked) :], _BLOCK), groups.lengths[first]
    with lang.when(lang.max(length) > 0):
        row = unravel(groups.order[first], picked)
        place = (*_from_start(target, [at[tuple(row)] for at in indices]), *columns)
        if add:
            old = target.load(*place, mask=length > 0)
            value = lang.carry(old, dtype=dtypes.accumulator(old.dtype))
            for step in lang.range(lang.max(length)):
                is_live = step < length
                row = unravel(groups.order.load(first + step, mask=is_live), picked)
                total = value + rows.load(*row, *columns, mask=is_live)
                value.set(lang.where(is_live, total, value))
        else:
            value = rows.load(*row, *columns, mask=length > 0)
        target.store(*place, value=value, mask=length > 0)
