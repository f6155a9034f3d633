"""Finding elements: in a sorted tensor, or where they are true."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .. import lang
from ..ir import dtypes, integers
from . import creation, elementwise, manipulation, reductions
from .core import host
from .kernel import kernel
from .kernel.grids import unravel
from .tensor import Tensor


def nonzero(x: Any, /) -> tuple[Tensor, ...]:
    """Evaluates `x`, since the result's shape depends on its values."""
    x = creation.as_tensor(x)
    if not x.ndim:
        raise ValueError("nonzero: expected at least one dimension, got a scalar")
    found = np.nonzero(host.for_shape("nonzero", x.astype(dtypes.bool_)))
    return tuple(creation.asarray(at, device=x.device) for at in found)


def flatnonzero(x: Any, /) -> Tensor:
    return nonzero(manipulation.flatten(x))[0]


def argwhere(x: Any, /) -> Tensor:
    return manipulation.stack(nonzero(x), 1)


def count_nonzero(x: Any, /, axis: Any = None, keepdims: bool = False) -> Tensor:
    return reductions.sum(elementwise.not_equal(x, False), axis, keepdims=keepdims)


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Tensor:
    """Where each of `x2` would go in the ascending vector `x1`, in which NaN is last."""
    if side not in ("left", "right"):
        raise ValueError(f"searchsorted: side must be 'left' or 'right', got {side!r}")
    ordered, wanted = manipulation.on_one_device("searchsorted", (x1, x2))
    if ordered.ndim != 1:
        raise ValueError(f"searchsorted: expected a vector to search, got shape {ordered.shape}")
    ordered = ordered if sorter is None else ordered[sorter]
    if 0 in ordered._view.shape + wanted._view.shape:
        return creation.zeros_like(wanted, dtypes.int64)
    out = creation.empty_like(wanted, dtypes.int64)
    bisect(out[None], ordered, wanted[None], side == "right")
    return out


def _precedes(a: Any, b: Any) -> Any:
    return (a < b) | ((b != b) & (a == a))


@kernel(pure=True)
def bisect(out: Any, ordered: Any, wanted: Any, passes_equals: bool) -> None:
    """Find each answer's bits, from the highest down."""
    number = lang.tile(math.prod(wanted.shape), 256)
    at = tuple(unravel(number, wanted.shape))
    value, size = wanted[at], ordered.shape[0]
    bits = integers.greatest(ordered._view.shape[0]).bit_length()
    passed, step = lang.carry(0, number), lang.carry(1 << (bits - 1))
    for _ in lang.range(bits):
        probe = lang.minimum(passed + step, size)
        element = ordered.load(probe - 1, mask=probe > 0)
        passes = ~_precedes(value, element) if passes_equals else _precedes(element, value)
        passed.set(lang.where(passes, probe, passed))
        step >>= 1
    out[at] = passed
