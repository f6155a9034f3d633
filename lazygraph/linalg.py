"""Of NumPy's `linalg`, the norms that need no decomposition."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import lazygraph as lg

from . import elsewhere
from .ir import dtypes
from .tensor import shapes

__all__ = ["norm"]


def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> lg.Tensor:
    """NumPy's. A matrix's `ord` is None, `"fro"`, ±1 or ±inf."""
    x = lg.asarray(x)
    dtype, axes = lg.result_type(x, 1.0), shapes.as_axes("norm", axis, x.ndim)
    sizes = abs(x.astype(dtypes.accumulator(dtype), copy=False))
    if ord is None or (ord == "fro" and len(axes) == 2):
        result = _along(sizes, 2, axes)
    elif len(axes) == 1 and not isinstance(ord, str):
        result = _along(sizes, ord, axes)
    elif len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        summed, compared = axes if abs(ord) == 1 else axes[::-1]
        result = _along(_along(sizes, 1, summed), ord * math.inf, compared)
    else:
        raise ValueError(
            "norm: expected a number as a vector's ord, or 'fro', ±1 or ±inf as a matrix's; "
            f"got {ord!r} over {len(axes)} axes"
        )
    return (result if keepdims else result.squeeze(axes)).astype(dtype, copy=False)


def _along(sizes: lg.Tensor, order: float, axes: Any) -> lg.Tensor:
    if math.isinf(order):
        return (lg.max if order > 0 else lg.min)(sizes, axes, keepdims=True)
    if order == 0:
        return (sizes != 0).sum(axes, sizes.dtype, keepdims=True)
    if order == 1:
        return sizes.sum(axes, keepdims=True)
    return (sizes**order).sum(axes, keepdims=True) ** (1 / order)


if not TYPE_CHECKING:  # or any name would pass the check

    def __getattr__(name):
        raise elsewhere.missing(__name__, name)
