"""NumPy's older products, and its functions of diagonals."""

from __future__ import annotations

from typing import Any

from ..ir import dtypes
from . import creation, einsum, elementwise, linalg, manipulation, padding, reductions, shapes
from .tensor import Tensor


def dot(x1: Any, x2: Any, /) -> Tensor:
    """Sums over the last axis of `x1`, and the only or the second last one of `x2`."""
    a, b = manipulation.on_one_device("dot", (x1, x2))
    if not (a.ndim and b.ndim):
        return a * b
    return linalg.matmul(a, b) if b.ndim <= 2 else einsum.tensordot(a, b, ([-1], [-2]))


def inner(x1: Any, x2: Any, /) -> Tensor:
    a, b = manipulation.on_one_device("inner", (x1, x2))
    return einsum.tensordot(a, b, ([-1], [-1])) if a.ndim and b.ndim else a * b


def vdot(x1: Any, x2: Any, /) -> Tensor:
    return dot(*map(manipulation.flatten, manipulation.on_one_device("vdot", (x1, x2))))


def cross(x1: Any, x2: Any, /, *, axis: int = -1) -> Tensor:
    given = manipulation.on_one_device("cross", (x1, x2))
    a, b = (manipulation.moveaxis(x, shapes.as_axis("cross", axis, x.ndim), -1) for x in given)
    if (a.shape[-1], b.shape[-1]) != (3, 3):
        raise ValueError(f"cross: expected vectors of 3, got {a.shape[-1]} and {b.shape[-1]}")
    parts = [a[..., i] * b[..., j] - a[..., j] * b[..., i] for i, j in ((1, 2), (2, 0), (0, 1))]
    return manipulation.stack(parts, axis)


def identity(n: int, dtype: Any = None, *, device: Any = None) -> Tensor:
    return creation.eye(n, dtype=dtype, device=device)


def diag(x: Any, /, k: int = 0) -> Tensor:
    """A matrix's diagonal, or a matrix with a vector on its diagonal."""
    x = creation.as_tensor(x)
    if x.ndim not in (1, 2):
        raise ValueError(f"diag: expected a vector or a matrix, got shape {x.shape}")
    if x.ndim == 2:
        return einsum.diagonal(x, k)
    chosen = creation.eye(x.shape[0] + abs(k), k=k, dtype=dtypes.bool_, device=x.device)
    return elementwise.where(chosen, padding.pad(x, (max(k, 0), max(-k, 0))), False)


def trace(x: Any, /, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Tensor:
    return reductions.sum(einsum.diagonal(x, offset, axis1, axis2), -1, dtype)


def fill_diagonal(x: Tensor, value: Any, /) -> None:
    """In place. `value` is a number, or one for each element of a matrix's diagonal."""
    if not isinstance(x, Tensor):
        raise TypeError(f"fill_diagonal: expected a tensor to write, got {type(x).__name__}")
    if x.ndim != 2:
        raise ValueError(f"fill_diagonal: expected a matrix, got shape {x.shape}")
    einsum.diagonal(x).assign(value)
