"""What generated programs call: their data, their custom kernels, and the comparison."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from .. import lang
from ..tensor.kernel import kernel
from .orders import difference

__all__ = ["compare", "data", "exchange", "half", "mix", "permutation", "picks", "scan"]


def data(seed: int, rows: int, columns: int) -> np.ndarray:
    """int32, which wraps round exactly, so that a program's every bit is determined."""
    return np.random.default_rng(seed).integers(-99, 100, (rows, columns), np.int32)


def picks(seed: int, count: int) -> np.ndarray:
    """Indices, some of them negative and some repeated."""
    return np.random.default_rng(seed).integers(-count, count, count)


def permutation(seed: int, count: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def half(seed: int, count: int) -> np.ndarray:
    """A mask. It always selects half, since each size of a selection needs kernels of its own."""
    return permutation(seed, count) < count // 2


def _everywhere(x: Any) -> tuple[Any, Any]:
    return lang.task(x.shape[0]), lang.tile(x.shape[1], 256)


@kernel
def mix(out: Any, x: Any) -> None:
    """`out[...] = out * 3 - x.T`."""
    row, columns = _everywhere(out)
    out[row, columns] = out[row, columns] * 3 - x[columns, row]


@kernel
def exchange(a: Any, b: Any) -> None:
    """`a[...], b[...] = b + 1, a - 1`."""
    at = _everywhere(a)
    a[at], b[at] = b[at] + 1, a[at] - 1


@kernel
def scan(out: Any, x: Any) -> None:
    """`out[...] = x.cumsum(0)`: it writes `out` without reading it."""
    columns = lang.tile(x.shape[1], 256)
    total = lang.carry(0, columns, dtype=x.dtype)
    for row in lang.range(x.shape[0]):
        total += x[row, columns]
        out[row, columns] = total


def compare(lazy: Iterable[np.ndarray], eager: Iterable[np.ndarray]) -> None:
    """Arrays are compared only at the end, so one that changes after it was read is caught too."""
    for at, pair in enumerate(zip(list(lazy), list(eager), strict=True)):
        if problem := difference(*pair):
            raise AssertionError(f"read {at} {problem}")
