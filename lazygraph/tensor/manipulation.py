"""Functions that rearrange elements. Wherever NumPy gives a view, so do they."""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from ..ir import dtypes, integers
from ..ir.integers import Expr, Int
from ..ir.scalar import common_type
from ..ir.symbol import wrap
from ..ir.uop import Op
from ..ir.view import Shape, View, capacity
from . import creation, elementwise, shapes
from .core import host
from .core.evaluate import lock
from .tensor import Tensor

_MAX_FUSED_PARTS = 4  # a fused concat tests every part at every element


def _factors(sizes: Iterable[Int]) -> tuple[int, Counter[Int]]:
    """A product of sizes as a whole number times some run-time sizes: `2 * n` is 2 times `n`."""
    whole, run_time = 1, Counter[Int]()
    for size in sizes:
        if isinstance(size, int):
            whole *= size
        else:
            multiple = math.gcd(size.constant, *size.terms.values())
            whole *= multiple
            run_time[size // multiple] += 1
    return whole, run_time


def _missing_size(old: Shape, sizes: list[Int]) -> Int | None:
    """The size that -1 stands for. Run-time sizes must cancel, since nothing divides by them."""
    whole, run_time = _factors(old)
    given, cancelled = _factors(size for size in sizes if size != -1)
    total = integers.product((run_time - cancelled).elements()) * whole
    return total // given if cancelled <= run_time and given and total % given == 0 else None


def reshape(x: Any, /, shape: Any, copy: bool | None = None) -> Tensor:
    x = creation.as_tensor(x)
    old, sizes = x._view.shape, list(shapes.as_sizes("reshape", shape))
    if sizes.count(-1) == 1:
        if (missing := _missing_size(old, sizes)) is not None:
            sizes[sizes.index(-1)] = missing
        elif Expr in map(type, (*old, *sizes)):
            raise ValueError(
                f"reshape: making {old} into {shape}, no size fits -1 for every run-time size"
            )
    surplus = integers.product(sizes) - integers.product(old)
    for margin in (*sizes, surplus, -surplus):
        shapes.require(margin, f"reshape: cannot make shape {old} into {shape}", ValueError)
    new = shapes.checked("reshape", tuple(sizes))
    if not copy and (view := x._view.reshape(new)):
        return x._with(view)
    if copy is False:
        raise ValueError(f"reshape: making this view into {shape} needs a copy, and copy is False")
    if view := View.of(old).reshape(new):
        return x.copy()._with(view)
    if not copy:  # NumPy might give a view, and a write to a copy would be lost
        raise ValueError(
            f"reshape: no strides make {old} into {shape} for every run-time size; "
            "use flatten or copy=True"
        )
    return _regathered(x, new)


def _regathered(x: Tensor, shape: Shape) -> Tensor:
    """A reshaped copy by a gather, which works for any run-time sizes. Rows move as wholes."""
    (outer, inner), (new_outer, new_inner) = _fixed_tail(x._view.shape), _fixed_tail(shape)
    run = math.gcd(inner, new_inner)
    rows = x.copy().reshape(*outer, inner // run, run)
    position = creation.zeros((), int, x.device)
    for size in (*new_outer, new_inner // run):
        position = position[..., None] * wrap(size) + creation.arange(size, device=x.device)
    index = []
    for size in reversed(rows.shape[:-1]):
        index.append(position % size)
        position = position // size
    return rows[tuple(reversed(index))].reshape(shape)


def _fixed_tail(shape: Shape) -> tuple[Shape, int]:
    """The sizes up to the last run-time one, and the product of the rest."""
    cut = max((at for at, size in enumerate(shape, 1) if isinstance(size, Expr)), default=0)
    return shape[:cut], capacity(shape[cut:])


def flatten(x: Any) -> Tensor:
    return reshape(x, -1, copy=True)


def permute_dims(x: Any, /, axes: Sequence[int] | None = None) -> Tensor:
    x = creation.as_tensor(x)
    order = shapes.as_axes("permute_dims", range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if len(order) != x.ndim:
        raise ValueError(f"permute_dims: expected an order of all {x.ndim} axes, got {axes}")
    return x._with(x._view.permute(order))


def swapaxes(x: Any, first: int, second: int, /) -> Tensor:
    x = creation.as_tensor(x)
    order = list(range(x.ndim))
    first, second = (shapes.as_axis("swapaxes", axis, x.ndim) for axis in (first, second))
    order[first], order[second] = second, first
    return permute_dims(x, order)


def _matrices(name: str, x: Any) -> Tensor:
    x = creation.as_tensor(x)
    if x.ndim < 2:
        raise ValueError(f"{name}: expected a matrix or a stack of them, got shape {x.shape}")
    return x


def matrix_transpose(x: Any, /) -> Tensor:
    return swapaxes(_matrices("matrix_transpose", x), -1, -2)


def moveaxis(x: Any, source: Any, destination: Any, /) -> Tensor:
    x = creation.as_tensor(x)
    sources = shapes.as_axes("moveaxis", source, x.ndim)
    destinations = shapes.as_axes("moveaxis", destination, x.ndim)
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: {source} and {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources)):
        order.insert(to, axis)
    return permute_dims(x, order)


def expand_dims(x: Any, /, axis: Any = 0) -> Tensor:
    x = creation.as_tensor(x)
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    axes = shapes.as_axes("expand_dims", axis, rank)
    return x[(*(None if at in axes else slice(None) for at in range(rank)), ...)]


def squeeze(x: Any, /, axis: Any = None) -> Tensor:
    x = creation.as_tensor(x)
    shape = x._view.shape
    ones = [at for at, size in enumerate(shape) if size == 1]
    axes = shapes.as_axes("squeeze", ones if axis is None else axis, x.ndim)
    if any(shape[at] != 1 for at in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} does not have size 1")
    return x._with(x._view.permute([at for at in range(x.ndim) if at not in axes]))


def broadcast_to(x: Any, /, shape: Any, *, name: str = "broadcast_to") -> Tensor:
    x = creation.as_tensor(x)
    shape, old = shapes.as_shape(name, shape), x._view.shape
    if len(old) > len(shape) or any(a not in (1, b) for a, b in zip(old[::-1], shape[::-1])):
        raise ValueError(f"{name}: shape {old} does not broadcast to {shape}")
    return x._with(x._view.broadcast(shape))


def on_one_device(name: str, arrays: Sequence[Any]) -> list[Tensor]:
    """As tensors. Beside float64, a Python float keeps all its digits."""
    arrays = shapes.listed(name, arrays, "tensors")
    device = elementwise.common_device(name, arrays)
    is_double = any(
        isinstance(x, Tensor | np.ndarray) and x.dtype == dtypes.float64 for x in arrays
    )
    return [creation.asarray(unrounded(x) if is_double else x, device=device) for x in arrays]


def unrounded(x: Any) -> Any:
    """Python floats, alone or in lists, as an array that has all their digits."""
    return np.asarray(x) if _is_numbers(x) else x


def _is_numbers(x: Any) -> bool:
    return all(map(_is_numbers, x)) if isinstance(x, list | tuple) else isinstance(x, int | float)


def broadcast_shapes(*given: Any) -> tuple[int, ...]:
    found = (shapes.as_shape("broadcast_shapes", shape) for shape in given)
    return tuple(map(wrap, shapes.broadcast("broadcast_shapes", *found)))


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    vectors = map(flatten, on_one_device("meshgrid", arrays))
    grids = broadcast_arrays(
        *(x[(..., *[None] * (len(arrays) - at))] for at, x in enumerate(vectors, 1))
    )
    swaps = indexing == "xy" and len(arrays) > 1
    return tuple((swapaxes(grid, 0, 1) if swaps else grid).copy() for grid in grids)


def broadcast_arrays(*arrays: Any) -> tuple[Tensor, ...]:
    tensors = on_one_device("broadcast_arrays", arrays)
    shape = shapes.broadcast("broadcast_arrays", *(x._view.shape for x in tensors))
    return tuple(broadcast_to(x, shape) for x in tensors)


def flip(x: Any, /, axis: Any = None) -> Tensor:
    x = creation.as_tensor(x)
    axes = shapes.as_axes("flip", axis, x.ndim)
    return x[(*(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim)), ...)]


def reinterpret(x: Tensor, dtype: Any) -> Tensor:
    """`x.view(dtype)`. If the item sizes differ, the last axis grows or shrinks to match."""
    dtype, (shape, strides, offset) = dtypes.as_dtype(dtype), x._view
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return x._with(x._view, dtype)
    if not shape or (strides[-1] != 1 and shape[-1] != 1) or x._packing is not None:
        raise ValueError(f"view: to go from {x.dtype} to {dtype} the last axis must be contiguous")
    if any(amount * old % new != 0 for amount in (shape[-1], offset, *strides[:-1])):
        raise ValueError(f"view: these rows of {shape[-1]} {x.dtype} are not whole {dtype}")
    sizes = shapes.checked("view", (*shape[:-1], shape[-1] * old // new))
    steps = (*(step * old // new for step in strides[:-1]), 1)
    return x._with(View.strided(sizes, steps, offset * old // new), dtype)


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key, ...)


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    if not len(arrays):
        raise ValueError("concat: expected at least one tensor")
    parts = on_one_device("concat", arrays)
    device = parts[0].device
    if axis is None:
        parts = list(map(flatten, parts))
    at = shapes.as_axis("concat", axis or 0, parts[0].ndim)
    outer = {x._view.shape[:at] + x._view.shape[at + 1 :] for x in parts}
    if len(outer) > 1 or any(x.ndim != parts[0].ndim for x in parts):
        found = " and ".join(map(str, dict.fromkeys(x._view.shape for x in parts)))
        raise ValueError(f"concat: shapes {found} differ off axis {axis}")
    dtype, others = common_type("concat", *{x.dtype for x in parts}), outer.pop()
    parts = [x.astype(dtype, copy=False) for x in parts if x._view.shape[at] != 0]
    ends = list(accumulate((x._view.shape[at] for x in parts), initial=0))
    shape = shapes.checked("concat", (*others[:at], ends[-1], *others[at:]))
    if len(parts) <= _MAX_FUSED_PARTS:
        with lock:
            src = tuple(x._value() for x in parts)
            return Tensor._computed(Op.CONCAT, src, at, shape, dtype, device)
    result = creation.empty(shape, dtype, device)  # which each part is written into by itself
    for (start, stop), part in zip(pairwise(ends), parts):
        result[along(at, slice(wrap(start), wrap(stop)))] = part
    return result


def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    parts = on_one_device("stack", arrays)
    found = list(dict.fromkeys(x._view.shape for x in parts))
    if len(found) != 1:
        raise ValueError(f"stack: expected tensors of one shape, got shapes {found}")
    axis = shapes.as_axis("stack", axis, parts[0].ndim + 1)
    return concat([expand_dims(x, axis) for x in parts], axis)


def unstack(x: Any, /, axis: int = 0) -> tuple[Tensor, ...]:
    x = creation.as_tensor(x)
    axis = shapes.as_axis("unstack", axis, x.ndim)
    count = shapes.few("unstack", x.shape[axis], "parts")
    return tuple(x[along(axis, at)] for at in range(count))


def split(x: Any, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    x = creation.as_tensor(x)
    axis = shapes.as_axis("split", axis, x.ndim)
    size, cuts = x.shape[axis], indices_or_sections
    if not np.iterable(cuts):
        sections = shapes.few("split", operator.index(cuts), "sections")
        if sections < 1 or size % sections:
            raise ValueError(f"split: {size} does not divide into {sections} equal sections")
        cuts = [size // sections * n for n in range(1, sections)]
    ends = [0, *shapes.listed("split", cuts, "cuts"), size]
    return [x[along(axis, slice(start, stop))] for start, stop in pairwise(ends)]


def repeat(x: Any, repeats: Any, /, axis: int | None = None) -> Tensor:
    """A count for each element is read on the host, since the result's shape depends on them."""
    x = flatten(x) if axis is None else creation.as_tensor(x)
    at, shape = shapes.as_axis("repeat", axis or 0, x.ndim), x.shape
    if isinstance(repeats, Tensor) or np.iterable(repeats):
        counts = np.atleast_1d(host.for_shape("repeat", repeats))
        if counts.shape not in ((1,), (shape[at],)) or (counts < 0).any():
            raise ValueError(f"repeat: expected one count or {shape[at]}, none negative: {counts}")
        sources = np.repeat(np.arange(int(shape[at])), counts.astype(int, casting="same_kind"))
        return x[along(at, sources)]
    wider = (*shape[: at + 1], repeats, *shape[at + 1 :])
    spread = broadcast_to(expand_dims(x, at + 1), wider, name="repeat")
    return reshape(spread, (*shape[:at], shape[at] * repeats, *shape[at + 1 :]), copy=True)


def _diagonals(x: Tensor) -> Tensor:
    """Which diagonal each element of a matrix is on, counting up from the main one."""
    rows, columns = (creation.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


def tril(x: Any, /, k: int = 0) -> Tensor:
    x = _matrices("tril", x)
    return elementwise.where(_diagonals(x) <= k, x, False)


def triu(x: Any, /, k: int = 0) -> Tensor:
    x = _matrices("triu", x)
    return elementwise.where(_diagonals(x) >= k, x, False)
