"""Growing a tensor past its edges."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import integers
from ..ir.integers import Int
from ..ir.symbol import unwrap, wrap
from . import creation, manipulation, shapes
from .core import writing
from .tensor import Tensor


def _mirrored(position: Any, period: Any, turn: Any) -> Any:
    """Up from zero, and then down again as `turn - position`, in each period."""
    position = position % period
    return position.clip(None, turn - position)


# From positions on an endless axis to the elements that they repeat, given the axis's size.
_SOURCES: dict[str, Callable[[Any, Any], Any]] = {
    "edge": lambda at, size: at.clip(0, size - 1),
    "reflect": lambda at, size: _mirrored(at, 2 * size - 2, 2 * size - 2),
    "symmetric": lambda at, size: _mirrored(at, 2 * size, 2 * size - 1),
    "wrap": lambda at, size: at % size,
}


def _beyond(x: Tensor, axis: int, start: Int, count: Int, mode: str) -> Tensor:
    """A part of the endless axis. If it is evenly spaced in `x`, a view spares it a gather."""
    size, source = x._view.shape[axis], _SOURCES[mode]
    if isinstance(size, int) and isinstance(count, int) and 0 < count < size:
        first, second = source(np.array([start, start + 1]), size).tolist()
        run = x[manipulation.along(axis, slice(first, None, second - first or size))]
        shape = (*x.shape[:axis], count, *x.shape[axis + 1 :])
        return manipulation.broadcast_to(run[manipulation.along(axis, slice(count))], shape)
    positions = creation.arange(start, start + count, device=x.device)
    return x[manipulation.along(axis, source(positions, wrap(size)))]


def _pairs(name: str, given: Any, rank: int) -> list[list[Any]]:
    """An option for before and for after each axis."""
    try:
        return np.broadcast_to(np.asarray(given, object), (rank, 2)).tolist()
    except ValueError:
        raise ValueError(
            f"pad: {name} must be a number, a pair, or a pair for each of {rank} axes, got {given}"
        ) from None


def pad(x: Any, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0) -> Tensor:
    """NumPy's pad, in the modes constant, edge, reflect, symmetric and wrap."""
    x = creation.as_tensor(x)
    if mode != "constant" and mode not in _SOURCES:
        raise ValueError(f"pad: mode must be constant, {', '.join(_SOURCES)}, got {mode!r}")
    values = _pairs("constant_values", constant_values, x.ndim)
    for axis, given in enumerate(_pairs("pad_width", pad_width, x.ndim)):
        widths = tuple(shapes.as_shape("pad", [width])[0] for width in given)
        shape = x._view.shape
        if widths == (0, 0):
            continue
        if mode == "constant":
            before, after = (
                writing.fitted(value, x, (*shape[:axis], width, *shape[axis + 1 :]))
                for width, value in zip(widths, values[axis])
            )
        else:
            size = shape[axis]
            shapes.require(size - 1, f"pad: mode {mode} needs an element", ValueError)
            before = _beyond(x, axis, -widths[0], widths[0], mode)
            after = _beyond(x, axis, size, widths[1], mode)
        x = manipulation.concat([before, x, after], axis)
    return x.copy()


def tile(x: Any, repetitions: Any, /) -> Tensor:
    x, counts = creation.as_tensor(x), shapes.as_shape("tile", repetitions)
    rank = max(x.ndim, len(counts))
    sizes, counts = ((1,) * (rank - len(given)) + given for given in (x._view.shape, counts))
    spread = x.reshape([n for size in sizes for n in (1, size)])
    spread = manipulation.broadcast_to(spread, [n for pair in zip(counts, sizes) for n in pair])
    return manipulation.reshape(spread, [a * b for a, b in zip(counts, sizes)], copy=True)


def roll(x: Any, /, shift: Any, axis: Any = None) -> Tensor:
    x = creation.as_tensor(x)
    if axis is None:
        return manipulation.reshape(roll(x.flatten(), shift, 0), x.shape, copy=True)
    for amount, at in np.broadcast(np.asarray(shift, object), axis):
        at = shapes.as_axis("roll", at, x.ndim)
        size, amount = x._view.shape[at], unwrap(amount)
        if isinstance(size, int) and isinstance(amount, int):
            x = manipulation.concat(manipulation.split(x, [-amount % max(size, 1)], at)[::-1], at)
        else:
            positions = creation.arange(-amount, size - amount, device=x.device)
            x = x[manipulation.along(at, positions % wrap(integers.maximum(size, 1)))]
    return x.copy()
