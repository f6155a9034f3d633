"""Summaries that take more than one reduction: medians, counts, weighted means and closeness."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from ..ir import dtypes
from . import creation, elementwise, indexing, manipulation, reductions, shapes, sorting
from .core import host
from .tensor import Tensor


def median(x: Any, /, axis: int | None = None, keepdims: bool = False) -> Tensor:
    x = creation.as_tensor(x)
    if axis is None:
        return median(x.flatten(), 0).reshape((1,) * (x.ndim * keepdims))
    axis = shapes.as_axis("median", axis, x.ndim)
    ordered, size = sorting.sort(x, axis), x.shape[axis]
    middle = ordered[manipulation.along(axis, slice((size - 1) // 2, size // 2 + 1))]
    has_nan = reductions.any(elementwise.isnan(x), axis, keepdims)
    return elementwise.where(has_nan, math.nan, reductions.mean(middle, axis, keepdims=keepdims))


def average(x: Any, /, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Tensor:
    """`weights` has the shape of `x`, or is a vector along the one axis."""
    if weights is None:
        return reductions.mean(x, axis, keepdims=keepdims)
    x, weights = manipulation.on_one_device("average", (x, weights))
    if weights.shape != x.shape:
        at = shapes.as_axes("average", axis, x.ndim)
        if len(at) != 1 or weights.shape != (x.shape[at[0]],):
            raise ValueError(
                f"average: weights of shape {weights.shape} fit neither {x.shape} nor axis {axis}"
            )
        weights = weights[(..., *[None] * (x.ndim - 1 - at[0]))]
    dtype = dtypes.promote(x.dtype, weights.dtype, float)
    weights = manipulation.broadcast_to(weights, x.shape).astype(dtypes.accumulator(dtype))
    total = (x * weights).sum(axis, keepdims=keepdims) / weights.sum(axis, keepdims=keepdims)
    return total.astype(dtype, copy=False)


def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Tensor:
    """Evaluates `x`, since the result's size depends on its greatest element."""
    x = creation.as_tensor(x)
    if x.ndim != 1:
        raise ValueError(f"bincount: expected a vector, got shape {x.shape}")
    if x.dtype in dtypes.FLOATS:
        raise TypeError(f"bincount: expected integers, got {x.dtype}")
    seen = host.for_shape("bincount", x)
    if (least := min(seen.min(initial=0), operator.index(minlength))) < 0:
        raise ValueError(f"bincount: elements and minlength cannot be negative, got {least}")
    size = max(int(seen.max()) + 1 if seen.size else 0, minlength)
    if weights is None:
        return indexing.scatter_add(creation.zeros(size, int, x.device), x.astype(int), 1)
    weights = creation.as_tensor(weights, x)
    if weights.shape != x.shape:
        raise ValueError(f"bincount: expected weights of shape {x.shape}, got {weights.shape}")
    totals = creation.zeros(size, dtypes.promote(weights.dtype, dtypes.float32), x.device)
    return indexing.scatter_add(totals, x.astype(int), weights)


def _compared(name: str, *sides: Any) -> list[Tensor]:
    """Python floats are rounded only to meet an array of floats that were rounded too."""
    if not any(isinstance(x, Tensor | np.ndarray) and x.dtype in dtypes.FLOATS for x in sides):
        sides = tuple(map(manipulation.unrounded, sides))
    return manipulation.on_one_device(name, sides)


def isclose(
    x1: Any, x2: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    a, b = _compared("isclose", x1, x2)
    # NumPy compares integers in float64, and float32 would merge those past 2**24.
    a, b = (x if x.dtype in dtypes.FLOATS else x.astype(dtypes.float64) for x in (a, b))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & elementwise.isfinite(b)) | (a == b)
    return close | (elementwise.isnan(a) & elementwise.isnan(b)) if equal_nan else close


def allclose(
    x1: Any, x2: Any, /, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    return isclose(x1, x2, rtol, atol, equal_nan).all()


def array_equal(x1: Any, x2: Any, /) -> Tensor:
    a, b = _compared("array_equal", x1, x2)
    return (a == b).all() if a.shape == b.shape else creation.full((), False, device=a.device)
