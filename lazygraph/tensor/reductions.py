"""Functions that combine the elements along some axes."""

from __future__ import annotations

import builtins
import math
from typing import Any

from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.scalar import Math, identity
from ..ir.symbol import wrap
from ..ir.uop import Op, Reduction
from ..schedule.fuse import MAX_ROW
from . import creation, elementwise, manipulation, shapes
from .core.evaluate import lock
from .tensor import Tensor

_CHUNK = 4096  # a longer reduction than one task should do is split into parts of this size
_LARGE, _PARTS = 1 << 20, 16  # so many elements are worth splitting, into so many parts


def _chunk(x: Tensor, axis: int, size: int) -> int:
    """The length of the parts that an axis is reduced in, or 0 to reduce it whole."""
    sizes, target = list(map(integers.greatest, x._view.shape)), x.device.target
    rows, columns, tiles = math.prod(sizes[:axis]), math.prod(sizes[axis + 1 :]), target.tiles
    is_large = math.prod(sizes) >= _LARGE
    if is_large and columns > 1 and target.threads > 1:
        # A GPU's task takes a band of columns (at least a square), and it needs hundreds of tasks.
        parts = 4 * tiles.tasks // (rows * integers.ceil_div(columns, tiles.band))
        if parts > 1 and size >= 2 * tiles.band:
            return builtins.min(builtins.max(size // parts, tiles.band), _CHUNK)
    if size > MAX_ROW:
        return _CHUNK
    # Reduced whole, these would make few tasks, or tasks that read only short pieces of memory.
    is_narrow = rows < tiles.tasks and 1 < columns < tiles.tasks * tiles.across
    return size // _PARTS if is_narrow and is_large else 0


def _along(op: Math, x: Tensor, axis: int) -> Tensor:
    """Reduce one axis to size 1."""
    shape = x._view.shape
    size, reduced = shape[axis], (*shape[:axis], 1, *shape[axis + 1 :])
    if size == 0:
        return creation.full(reduced, identity(op, x.dtype), x.dtype, x.device)
    if size == 1:
        return x + False if op is Math.ADD else x.copy()  # a sum starts from +0.0
    if isinstance(size, int) and (chunk := _chunk(x, axis, size)):
        whole = size - size % chunk
        body = x[manipulation.along(axis, slice(whole))]
        chunks = body.reshape(*shape[:axis], whole // chunk, chunk, *shape[axis + 1 :])
        total = _along(op, _along(op, chunks, axis + 1).squeeze(axis + 1), axis)
        rest = x[manipulation.along(axis, slice(whole, None))]
        return total if whole == size else elementwise.apply(op, total, _along(op, rest, axis))
    with lock:
        return Tensor._computed(
            Op.REDUCE, (x._value(),), Reduction(op, axis), reduced, x.dtype, x.device
        )


def _reduce(
    name: str, op: Math, x: Tensor, axis: Any, keepdims: bool, dtype: DType | None = None
) -> Tensor:
    dtype, shape = x.dtype if dtype is None else dtype, x._view.shape
    axes = shapes.as_axes(name, axis, x.ndim)
    # Neighbouring axes are reduced as one, unless the inner has a run-time size.
    sizes: list[integers.Int] = []
    reduced: list[int] = []  # the axes to reduce, among `sizes`
    for at, size in enumerate(shape):
        if at in axes and at - 1 in axes and isinstance(size, int):
            sizes[-1] = sizes[-1] * size
        else:
            if at in axes:
                reduced.append(len(sizes))
            sizes.append(size)
    wide = x.astype(dtype, copy=not axes).astype(dtypes.accumulator(dtype), copy=False)
    result = wide.reshape(sizes)
    for at in reversed(reduced):
        result = _along(op, result, at)
    kept = [
        1 if at in axes else size for at, size in enumerate(shape) if keepdims or at not in axes
    ]
    return result.astype(dtype, copy=False).reshape(kept)


def _extreme(name: str, op: Math, x: Any, axis: Any, keepdims: bool) -> Tensor:
    x = creation.as_tensor(x)
    for at in shapes.as_axes(name, axis, x.ndim):
        shapes.require(x._view.shape[at] - 1, f"{name}: the axis is empty", ValueError)
    return _reduce(name, op, x, axis, keepdims)


def total_type(x: Tensor, dtype: Any) -> DType:
    """Of a sum or a product. Unless one is asked for, integers and bools widen to 64 bits."""
    if dtype is not None or x.dtype in dtypes.FLOATS:
        return dtypes.as_dtype(x.dtype if dtype is None else dtype)
    return dtypes.uint64 if x.dtype in dtypes.UNSIGNED else dtypes.int64


def sum(x: Any, /, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = creation.as_tensor(x)
    return _reduce("sum", Math.ADD, x, axis, keepdims, total_type(x, dtype))


def prod(x: Any, /, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    x = creation.as_tensor(x)
    return _reduce("prod", Math.MUL, x, axis, keepdims, total_type(x, dtype))


def max(x: Any, /, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _extreme("max", Math.MAX, x, axis, keepdims)


def min(x: Any, /, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _extreme("min", Math.MIN, x, axis, keepdims)


def any(x: Any, /, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce("any", Math.MAX, elementwise.not_equal(x, False), axis, keepdims)


def all(x: Any, /, axis: Any = None, keepdims: bool = False) -> Tensor:
    return _reduce("all", Math.MIN, elementwise.not_equal(x, False), axis, keepdims)


def _widened(name: str, x: Any, axis: Any) -> tuple[Tensor, DType, Any]:
    """The tensor as it is averaged, the result's type, and how many elements each average has."""
    x = creation.as_tensor(x)
    dtype = dtypes.promote(x.dtype, float)
    count = integers.product(x._view.shape[at] for at in shapes.as_axes(name, axis, x.ndim))
    return x.astype(dtypes.accumulator(dtype), copy=False), dtype, wrap(count)


def mean(x: Any, /, axis: Any = None, dtype: Any = None, keepdims: bool = False) -> Tensor:
    wide, natural, count = _widened("mean", creation.asarray(x, dtype), axis)
    average = sum(wide, axis, keepdims=keepdims) / count
    return average.astype(natural if dtype is None else dtype, copy=False)


def var(
    x: Any, /, axis: Any = None, correction: float = 0, keepdims: bool = False, *, ddof: float = 0
) -> Tensor:
    """`ddof` is NumPy's older name for `correction`."""
    if ddof and correction:
        raise ValueError("var: expected ddof or correction, got both")
    correction = correction or ddof
    wide, dtype, count = _widened("var", x, axis)
    spread = sum((wide - mean(wide, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    freedom = elementwise.maximum(creation.full((), count, wide.dtype, wide.device) - correction, 0)
    return (spread / freedom).astype(dtype, copy=False)


def std(
    x: Any, /, axis: Any = None, correction: float = 0, keepdims: bool = False, *, ddof: float = 0
) -> Tensor:
    wide, dtype, _ = _widened("std", x, axis)
    variance = var(wide, axis, correction, keepdims, ddof=ddof)
    return elementwise.sqrt(variance).astype(dtype, copy=False)


def _first(name: str, op: Math, x: Any, axis: int | None, keepdims: bool) -> Tensor:
    """The position of the first extreme element, or of the first NaN."""
    x = creation.as_tensor(x)
    if axis is None:
        return _first(name, op, x.flatten(), 0, False).reshape((1,) * (x.ndim * keepdims))
    axis = shapes.as_axis(name, axis, x.ndim)
    size = x._view.shape[axis]
    found = (x == _extreme(name, op, x, axis, True)) | (x != x)
    last = integers.greatest(size) - 1
    narrow = dtypes.int32 if last < 2**31 else dtypes.int64
    positions = creation.arange(size, dtype=narrow, device=x.device)
    positions = positions.reshape(size, *[1] * (x.ndim - 1 - axis))
    return min(elementwise.where(found, positions, last), axis, keepdims).astype(int, copy=False)


def argmax(x: Any, /, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _first("argmax", Math.MAX, x, axis, keepdims)


def argmin(x: Any, /, axis: int | None = None, keepdims: bool = False) -> Tensor:
    return _first("argmin", Math.MIN, x, axis, keepdims)
