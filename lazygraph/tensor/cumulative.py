"""Running sums and products, and the differences that undo a sum."""

from __future__ import annotations

import math
import operator
from typing import Any, NamedTuple

from .. import lang
from ..ir import dtypes, integers
from ..ir.scalar import Math, identity
from ..lang import functions, values
from . import creation, elementwise, manipulation, padding, reductions, shapes
from .core import writing
from .custom import custom_gradient
from .kernel import kernel
from .tensor import Tensor

_SHORT = 256  # elements: rows with fewer share a task
_CHUNK = 1 << 14  # elements of a task, when there are too few rows to share among the workers
_WIDE = 16  # with this many rows side by side in memory, each lane takes one by itself


class _Blocks(NamedTuple):
    rows: int  # of a task
    chunk: int  # the positions of those rows that it covers
    step: int  # how many of them it takes at once


@kernel(pure=True)
def accumulate(out: Any, x: Any, op: Math, blocks: _Blocks, earlier: Any = None) -> None:
    """Scan the last axis. `earlier` has the running total at the end of each chunk."""
    *outer, height, size = x.shape
    rows = [*(lang.task(count) for count in outer), lang.tile(height, blocks.rows)]
    chunk = lang.task(integers.ceil_div(size, blocks.chunk))
    wide = dtypes.accumulator(x.dtype)
    so_far = lang.carry(1 if op is Math.MUL else -0.0, rows[-1], dtype=wide)  # -0.0 + x is x
    if earlier is not None:
        so_far.set(lang.where(chunk > 0, earlier.load(*rows, chunk - 1, mask=chunk > 0), so_far))
    stop = lang.minimum((chunk + 1) * blocks.chunk, size)
    for at in lang.tiles(chunk * blocks.chunk, stop, block=blocks.step):
        totals = values.apply(op, so_far, functions.scan(op, x[(*rows, at)], at))
        out[(*rows, at)] = totals
        so_far.set(lang.take(totals, at, at.start + blocks.step - 1))


def products_before(x: Tensor, axis: int) -> Tensor:
    """The running product that leaves out each position's own element."""
    return _shifted(_scanned(Math.MUL, x, axis), axis, -1, 1)


def _shifted(x: Tensor, axis: int, by: int, fill: int) -> Tensor:
    """Each position has what `x` has so many further on."""
    widths = [(max(-by, 0), max(by, 0)) if at == axis else (0, 0) for at in range(x.ndim)]
    key = slice(max(by, 0), max(by, 0) + x.shape[axis])
    return padding.pad(x, widths, constant_values=fill)[manipulation.along(axis, key)]


def _gradient(g: Tensor, out: Tensor, op: Math, x: Tensor, axis: int) -> tuple[Any, ...]:
    if op is Math.ADD:
        return None, manipulation.flip(_scanned(op, manipulation.flip(g, axis), axis), axis), None
    # `g[i] += x[i + 1] * g[i + 1]`, by doubling. With no division it is right at zeros.
    factor = _shifted(x, axis, 1, 0)
    for step in range((integers.greatest(x._view.shape[axis]) - 1).bit_length()):
        g = (g + factor * _shifted(g, axis, 1 << step, 0)).contiguous()
        factor = (factor * _shifted(factor, axis, 1 << step, 0)).contiguous()
    return None, g * _shifted(out, axis, -1, 1), None


@custom_gradient(_gradient)
def _scanned(op: Math, x: Tensor, axis: int) -> Tensor:
    out, tiles = creation.empty_like(x), x.device.target.tiles
    if 0 in map(integers.greatest, x._view.shape):
        return out

    def as_rows(tensor: Tensor) -> Tensor:
        return manipulation.moveaxis(tensor[None], axis + 1, -1)

    *outer, height, size = map(integers.greatest, as_rows(x)._view.shape)
    if axis < x.ndim - 1 and height >= _WIDE:
        share = integers.round_up(integers.ceil_div(height, tiles.tasks), 2 * _WIDE)
        together = min(height, share, tiles.map // 32)
        step = max(tiles.scan // together, 1)
    else:
        together, step = max(min(height, _SHORT // size), 1), tiles.scan
    chunk, earlier = _CHUNK // together, None
    if size <= 2 * chunk or math.prod(outer) * integers.ceil_div(height, together) >= tiles.tasks:
        chunk = size
    else:
        count = x.shape[axis] // chunk  # the last, short chunk comes before no other
        chunks = x[manipulation.along(axis, slice(count * chunk))]
        chunks = chunks.reshape(*x.shape[:axis], count, chunk, *x.shape[axis + 1 :])
        total = reductions.sum if op is Math.ADD else reductions.prod
        earlier = as_rows(_scanned(op, total(chunks, axis + 1, dtypes.accumulator(x.dtype)), axis))
    accumulate(as_rows(out), as_rows(x), op, _Blocks(together, chunk, min(step, size)), earlier)
    return out


def _cumulative(name: str, op: Math, x: Any, axis: int | None, dtype: Any, initial: bool) -> Tensor:
    x = creation.as_tensor(x)
    if axis is None and x.ndim > 1:
        raise ValueError(f"{name}: a tensor of shape {x.shape} needs an axis")
    x = x if x.ndim else x[None]
    at, dtype = shapes.as_axis(name, axis or 0, x.ndim), reductions.total_type(x, dtype)
    result = _scanned(op, x.astype(dtype, copy=False), at)
    widths = [(int(initial and other == at), 0) for other in range(x.ndim)]
    return padding.pad(result, widths, constant_values=identity(op, dtype)) if initial else result


def cumulative_sum(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    return _cumulative("cumulative_sum", Math.ADD, x, axis, dtype, include_initial)


def cumulative_prod(
    x: Any, /, axis: int | None = None, dtype: Any = None, *, include_initial: bool = False
) -> Tensor:
    return _cumulative("cumulative_prod", Math.MUL, x, axis, dtype, include_initial)


def _flat(x: Any) -> Tensor:
    """A view if it may be one, which no strides make of run-time sizes."""
    x = creation.as_tensor(x)
    return x.reshape(-1) if all(isinstance(size, int) for size in x.shape) else x.flatten()


def cumsum(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    """NumPy's older name, which flattens if there is no axis."""
    return cumulative_sum(_flat(x) if axis is None else x, axis, dtype)


def cumprod(x: Any, /, axis: int | None = None, dtype: Any = None) -> Tensor:
    return cumulative_prod(_flat(x) if axis is None else x, axis, dtype)


def diff(x: Any, /, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Tensor:
    x = creation.as_tensor(x)
    at, shape = shapes.as_axis("diff", axis, x.ndim), x._view.shape
    if operator.index(n) < 0:
        raise ValueError(f"diff: the order cannot be negative, got {n}")

    def part(given: Any) -> Tensor:
        dtype = elementwise.result_type(x, given) if elementwise.is_scalar(given) else None
        tensor = creation.asarray(given, dtype, x.device)
        return tensor if tensor.ndim else writing.fitted(tensor, tensor, edge)

    edge = (*shape[:at], 1, *shape[at + 1 :])
    parts = [part(given) for given in (prepend, x, append) if given is not None]
    x = manipulation.concat(parts, at) if n and len(parts) > 1 else x.copy()
    difference = elementwise.not_equal if x.dtype == dtypes.bool_ else elementwise.subtract
    steps = min(n, integers.greatest(x._view.shape[at]))  # after which the axis is empty
    for _ in range(shapes.few("diff", steps, "differences")):
        x = difference(*(x[manipulation.along(at, key)] for key in (slice(1, None), slice(-1))))
    return x
