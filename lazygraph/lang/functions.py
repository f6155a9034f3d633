"""Functions of tiles."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from ..errors import KernelError
from ..ir import dtypes
from ..ir.scalar import Math
from . import program
from .control import as_axis
from .values import Index, Tile, apply, as_value, emit

exp, expm1, log, log1p, sqrt, sin, cos, tanh, erf, floor, ceil, maximum, minimum, where, fma = (
    partial(apply, Math(name))
    for name in [
        "exp", "expm1", "log", "log1p", "sqrt", "sin", "cos", "tanh", "erf", "floor", "ceil",
        "maximum", "minimum", "where", "fma",
    ]
)  # fmt: skip


def reduce(op: Math, tile: Any, *axes: Index) -> Tile:
    """Combine the valid positions along some axes, or along all. Half types use float32."""
    value = as_value(tile)
    over = program.union([map(as_axis, axes)]) or value.axes
    value = as_value(Tile(value), dtypes.accumulator(value.dtype))
    kept = tuple(axis for axis in value.axes if axis not in over)
    return emit(program.Reduce(kept, value.dtype, op, value, over))


def sum(tile: Any, *axes: Index) -> Tile:
    value = as_value(tile)
    counts = value.dtype not in dtypes.FLOATS and value.dtype != dtypes.uint64
    return reduce(Math.ADD, Tile(value).astype(int) if counts else Tile(value), *axes)


max: Callable[..., Tile] = partial(reduce, Math.MAX)
min: Callable[..., Tile] = partial(reduce, Math.MIN)


def dot(left: Tile, right: Tile, initial: Any = 0) -> Tile:
    """`initial` plus the matrix product of two tiles, over the one axis that they share.

    The products have the operands' precision and are summed in float32 at least.
    """
    common = dtypes.promote(left.dtype, right.dtype)
    a, b = as_value(left, common), as_value(right, common)
    shared = [axis for axis in a.axes if axis in b.axes]
    if (len(a.axes), len(b.axes), len(shared)) != (2, 2, 1):
        raise KernelError(
            "dot: expected two tiles of two axes each, with one in common; "
            f"they have {len(a.axes)} and {len(b.axes)}, with {len(shared)} in common"
        )
    axes = tuple(filter(partial(operator.is_not, shared[0]), a.axes + b.axes))
    start = as_value(initial, dtypes.accumulator(common))
    if not set(start.axes) <= set(axes):
        raise KernelError("dot: the initial value has an axis that the product lacks")
    return emit(program.Dot(axes, start.dtype, a, b, start, shared[0]))
