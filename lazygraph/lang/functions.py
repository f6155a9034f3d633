"""Functions of tiles."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import KernelError
from ..ir import dtypes
from ..ir.scalar import Math, common_type
from . import instructions
from .axes import union
from .values import Index, Tile, apply, as_axis, as_index, as_value, axes_in, emit, kind_of

exp, exp2, expm1, log, log1p, sqrt, sin, cos, tanh, erf = (
    partial(apply, Math(name))
    for name in ["exp", "exp2", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf"]
)
fast_exp2 = partial(apply, Math.FAST_EXP2)
floor, ceil, maximum, minimum, where, fma = (
    partial(apply, Math(name)) for name in ["floor", "ceil", "maximum", "minimum", "where", "fma"]
)
abs, log2 = partial(apply, Math.ABS), partial(apply, Math.LOG2)


def rsqrt(tile: Any) -> Tile:
    return 1 / sqrt(tile)


def sigmoid(tile: Any) -> Tile:
    return 1 / (1 + exp(-tile))


def reduce(op: Math, tile: Any, *axes: Index) -> Tile:
    """Combine the valid positions along some axes, or along all. Half types use float32."""
    value = as_value(tile)
    over = union([map(as_axis, axes)]) or value.axes
    value = as_value(Tile(value), dtypes.accumulator(value.dtype))
    kept = tuple(axis for axis in value.axes if axis not in over)
    return emit(instructions.Reduce(kept, value.dtype, op, value, over))


def _summable(tile: Any) -> Tile:
    """As in NumPy, bools and integers are summed in 64 bits."""
    given = Tile(as_value(tile))
    return given if given.dtype in dtypes.FLOATS | {dtypes.uint64} else given.astype(int)


def sum(tile: Any, *axes: Index) -> Tile:
    return reduce(Math.ADD, _summable(tile), *axes)


max: Callable[..., Tile] = partial(reduce, Math.MAX)
min: Callable[..., Tile] = partial(reduce, Math.MIN)


def take(tile: Any, axis: Index, position: Any) -> Tile:
    """What a tile is where `axis` equals `position`. Zero if that is not one of its positions.

    The result has the tile's other axes, and those of `position`.
    """
    value, along = as_value(tile), as_axis(axis)
    if along not in value.axes:
        raise KernelError("take: the tile does not have this axis")
    axes = union(axes_in(position) if own is along else [own] for own in value.axes)
    return emit(instructions.Take(axes, value.dtype, value, along, as_index(position)))


def scan(op: Math, tile: Any, axis: Index) -> Tile:
    """Each round doubles how many positions, up to its own, an element has combined."""
    along, value = as_axis(axis), as_value(tile)
    if along not in value.axes:  # it is the same all along
        value = as_value(where(axis >= axis.start, tile, tile), value.dtype)
    total = Tile(value).astype(dtypes.accumulator(value.dtype))
    for step in range((along.extent - 1).bit_length()):
        earlier = axis - (1 << step)
        combined = apply(op, take(total, axis, earlier), total)
        total = where(earlier >= axis.start, combined, total)
    return total


def cumsum(tile: Any, axis: Index) -> Tile:
    """The sum of the tile's positions along an axis, up to and including each."""
    return scan(Math.ADD, _summable(tile), axis)


cummax: Callable[[Any, Index], Tile] = partial(scan, Math.MAX)
cummin: Callable[[Any, Index], Tile] = partial(scan, Math.MIN)


def dot(left: Tile, right: Tile, initial: Any = 0) -> Tile:
    """`initial` plus the matrix product of two tiles, over the one axis that they share.

    The products have the operands' precision and are summed in float32 at least.
    """
    common = common_type("dot", kind_of(left), kind_of(right))
    a, b = as_value(left, common), as_value(right, common)
    shared = [axis for axis in a.axes if axis in b.axes]
    if (len(a.axes), len(b.axes), len(shared)) != (2, 2, 1):
        raise KernelError(
            "dot: expected two tiles of two axes each, with one in common; "
            f"they have {len(a.axes)} and {len(b.axes)}, with {len(shared)} in common"
        )
    axes = tuple(axis for axis in a.axes + b.axes if axis is not shared[0])
    start = as_value(initial, dtypes.accumulator(common))
    if not set(start.axes) <= set(axes):
        raise KernelError("dot: the initial value has an axis that the product lacks")
    return emit(instructions.Dot(axes, start.dtype, a, b, start, shared[0]))
