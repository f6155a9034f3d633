"""Functions that rearrange elements. Wherever NumPy gives a view, so do they."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from ..ir import dtypes, integers
from ..ir.integers import Expr, Int
from ..ir.symbol import unwrap, wrap
from ..ir.uop import Op
from ..ir.view import View
from . import creation, elementwise, shapes
from .evaluate import lock
from .tensor import Tensor

_MAX_FUSED_PARTS = 4  # a fused concat tests every part at every element


def _infer(sizes: list[Int], old: tuple[Int, ...]) -> Int | None:
    """The size that -1 stands for."""
    symbolic = [size for size in old if isinstance(size, Expr)]
    for size in sizes:
        if size in symbolic:
            symbolic.remove(size)
        elif isinstance(size, Expr):
            return None
    given, whole = (
        integers.product(n for n in group if isinstance(n, int) and n != -1)
        for group in (sizes, old)
    )
    total = integers.product(symbolic) * whole
    return total // given if given != 0 and total % given == 0 else None


def reshape(x: Tensor, /, shape: Any, copy: bool | None = None) -> Tensor:
    old = x._view.shape
    sizes = list(map(unwrap, shape if isinstance(shape, tuple | list) else [shape]))
    if sizes.count(-1) == 1 and (rest := _infer(sizes, old)) is not None:
        sizes[sizes.index(-1)] = rest
    counts = [integers.evaluate(integers.product(group)) for group in (sizes, old)]
    if counts[0] != counts[1] or any(integers.evaluate(size) < 0 for size in sizes):
        raise ValueError(f"reshape: cannot make shape {old} into {shape}")
    new = shapes.checked("reshape", tuple(sizes))
    if not copy and (view := x._view.reshape(new)):
        return x._with(view)
    if copy is False:
        raise ValueError(
            f"reshape: making this view into {shape} needs a copy, and copy=False forbids it"
        )
    if (view := View.of(old).reshape(new)) is None:
        raise ValueError(
            f"reshape: from {old} to {shape}, a run-time size may be merged only with those after it"
        )
    return x.copy()._with(view)


def permute_dims(x: Tensor, /, axes: Sequence[int] | None = None) -> Tensor:
    order = (
        tuple(reversed(range(x.ndim)))
        if axes is None
        else shapes.as_axes("permute_dims", axes, x.ndim)
    )
    if len(order) != x.ndim:
        raise ValueError(f"permute_dims: expected an order of all {x.ndim} axes, got {axes}")
    return x._with(x._view.permute(order))


def swapaxes(x: Tensor, first: int, second: int, /) -> Tensor:
    order = list(range(x.ndim))
    first, second = (shapes.as_axis("swapaxes", axis, x.ndim) for axis in (first, second))
    order[first], order[second] = second, first
    return permute_dims(x, order)


def matrix_transpose(x: Tensor, /) -> Tensor:
    return x.mT


def moveaxis(x: Tensor, source: Any, destination: Any, /) -> Tensor:
    sources, destinations = (
        shapes.as_axes("moveaxis", axes, x.ndim) for axes in (source, destination)
    )
    if len(sources) != len(destinations):
        raise ValueError(f"moveaxis: {source} and {destination} differ in length")
    order = [axis for axis in range(x.ndim) if axis not in sources]
    for to, axis in sorted(zip(destinations, sources)):
        order.insert(to, axis)
    return permute_dims(x, order)


def expand_dims(x: Tensor, /, axis: Any = 0) -> Tensor:
    rank = x.ndim + (len(axis) if isinstance(axis, tuple | list) else 1)
    axes = shapes.as_axes("expand_dims", axis, rank)
    return x[(*(None if at in axes else slice(None) for at in range(rank)), ...)]


def squeeze(x: Tensor, /, axis: Any = None) -> Tensor:
    shape = x._view.shape
    axes = (
        [at for at, size in enumerate(shape) if size == 1]
        if axis is None
        else shapes.as_axes("squeeze", axis, x.ndim)
    )
    if any(shape[at] != 1 for at in axes):
        raise ValueError(f"squeeze: axis {axis} of shape {shape} does not have size 1")
    return x._with(x._view.permute([at for at in range(x.ndim) if at not in axes]))


def broadcast_to(x: Tensor, /, shape: Any, *, name: str = "broadcast_to") -> Tensor:
    shape, old = shapes.as_shape(name, shape), x._view.shape
    if len(old) > len(shape) or any(
        a not in (1, b) for a, b in zip(reversed(old), reversed(shape))
    ):
        raise ValueError(f"{name}: shape {old} does not broadcast to {shape}")
    return x._with(x._view.broadcast(shape))


def broadcast_arrays(*arrays: Tensor) -> list[Tensor]:
    shape = shapes.broadcast("broadcast_arrays", *(x._view.shape for x in arrays))
    return [broadcast_to(x, shape) for x in arrays]


def flip(x: Tensor, /, axis: Any = None) -> Tensor:
    axes = shapes.as_axes("flip", axis, x.ndim)
    return x[(*(slice(None, None, -1 if at in axes else 1) for at in range(x.ndim)), ...)]


def reinterpret(x: Tensor, dtype: Any) -> Tensor:
    dtype, (shape, strides, offset) = dtypes.as_dtype(dtype), x._view
    old, new = x.dtype.itemsize, dtype.itemsize
    if old == new:
        return x._with(x._view, dtype)
    if not shape or (strides[-1] != 1 and shape[-1] != 1) or x._packing is not None:
        raise ValueError(f"view: to go from {x.dtype} to {dtype} the last axis must be contiguous")
    if any(amount * old % new != 0 for amount in (shape[-1], offset, *strides[:-1])):
        raise ValueError(
            f"view: rows of {shape[-1]} {x.dtype} here do not divide into aligned {dtype}"
        )
    steps = [step * old // new for step in strides[:-1]]
    return x._with(
        View.strided((*shape[:-1], shape[-1] * old // new), (*steps, 1), offset * old // new), dtype
    )


def along(axis: int, key: Any) -> tuple[Any, ...]:
    """An index that applies `key` to one axis."""
    return (*[slice(None)] * axis, key, ...)


def concat(arrays: Sequence[Any], /, axis: int | None = 0) -> Tensor:
    if not len(arrays):
        raise ValueError("concat: expected at least one tensor")
    device = elementwise.common_device("concat", arrays)
    parts = [creation.asarray(x, device=device) for x in arrays]
    parts = [x.reshape(-1) for x in parts] if axis is None else parts
    at = shapes.as_axis("concat", axis or 0, parts[0].ndim)
    outer = {x._view.shape[:at] + x._view.shape[at + 1 :] for x in parts}
    if len(outer) > 1 or any(x.ndim != parts[0].ndim for x in parts):
        found = " and ".join(map(str, dict.fromkeys(x._view.shape for x in parts)))
        raise ValueError(f"concat: shapes {found} differ off axis {axis}")
    dtype, others = dtypes.promote(*{x.dtype for x in parts}), outer.pop()
    parts = [x.astype(dtype, copy=False) for x in parts if x._view.shape[at] != 0]
    ends = list(accumulate((x._view.shape[at] for x in parts), initial=0))
    shape = shapes.checked("concat", (*others[:at], ends[-1], *others[at:]))
    if len(parts) <= _MAX_FUSED_PARTS:
        with lock:
            return Tensor._computed(
                Op.CONCAT, tuple(x._value() for x in parts), at, shape, dtype, device
            )
    result = creation.empty(shape, dtype, device)
    for (start, stop), part in zip(pairwise(ends), parts):
        result[along(at, slice(wrap(start), wrap(stop)))] = part
    return result


def stack(arrays: Sequence[Any], /, axis: int = 0) -> Tensor:
    device = elementwise.common_device("stack", arrays)
    parts = [creation.asarray(x, device=device) for x in arrays]
    if len({x._view.shape for x in parts}) != 1:
        raise ValueError(
            f"stack: expected tensors of one shape, got {[x.shape for x in parts[:8]]}"
        )
    return concat([expand_dims(x, axis) for x in parts], axis)


def unstack(x: Tensor, /, axis: int = 0) -> tuple[Tensor, ...]:
    axis = shapes.as_axis("unstack", axis, x.ndim)
    return tuple(x[along(axis, at)] for at in range(x.shape[axis]))


def split(x: Tensor, indices_or_sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    axis = shapes.as_axis("split", axis, x.ndim)
    size, cuts = x.shape[axis], indices_or_sections
    if isinstance(cuts, int):
        if cuts < 1 or size % cuts:
            raise ValueError(f"split: {size} does not divide into {cuts} equal sections")
        cuts = [size // cuts * n for n in range(1, cuts)]
    return [x[along(axis, slice(start, stop))] for start, stop in pairwise([0, *cuts, size])]


def repeat(x: Tensor, repeats: int, /, axis: int | None = None) -> Tensor:
    x = x.reshape(-1) if axis is None else x
    at, shape = shapes.as_axis("repeat", axis or 0, x.ndim), x.shape
    spread = broadcast_to(
        expand_dims(x, at + 1), (*shape[: at + 1], repeats, *shape[at + 1 :]), name="repeat"
    )
    return reshape(spread, (*shape[:at], shape[at] * repeats, *shape[at + 1 :]), copy=True)


def _diagonals(name: str, x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise ValueError(f"{name}: expected a matrix or a stack of them, got shape {x.shape}")
    rows, columns = (creation.arange(size, device=x.device) for size in x.shape[-2:])
    return columns - rows[:, None]


def tril(x: Tensor, /, k: int = 0) -> Tensor:
    return elementwise.where(_diagonals("tril", x) <= k, x, False)


def triu(x: Tensor, /, k: int = 0) -> Tensor:
    return elementwise.where(_diagonals("triu", x) >= k, x, False)
