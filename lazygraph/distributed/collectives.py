"""The collectives. Every rank must call the same ones in the same order, on tensors alike.

Their gradients are those of the sum of all the ranks' losses.
"""

from __future__ import annotations

import operator
from typing import Any

import lazygraph as lg

from ..ir import dtypes
from ..tensor import shapes
from .exchange import Kind, barrier, exchange
from .job import rank, size, world


def all_reduce(x: Any, op: str = "sum") -> lg.Tensor:
    """The "sum", "mean", "max" or "min" of every rank's `x`, element by element."""
    x = lg.asarray(x)
    if op in ("max", "min"):  # MPI's own would lose NaNs
        return getattr(_stacked(x), op)(axis=0)
    if op not in ("sum", "mean"):
        raise ValueError(f"all_reduce: op must be sum, mean, max or min, got {op!r}")
    dtype = getattr(x[None], op)(axis=0).dtype
    total = _summed(x.astype(dtypes.accumulator(dtype), copy=False))
    return (total / size() if op == "mean" else total).astype(dtype, copy=False)


def all_gather(x: Any, axis: int = 0) -> lg.Tensor:
    """Every rank's `x`, joined along an axis in the order of the ranks."""
    x = lg.asarray(x)
    axis = shapes.as_axis("all_gather", axis, x.ndim)
    joined = (*x.shape[:axis], size() * x.shape[axis], *x.shape[axis + 1 :])
    parts = _stacked(x)
    if isinstance(joined[axis], int):
        return lg.moveaxis(parts, 0, axis).reshape(joined)
    return lg.concat(list(parts), axis=axis)


def broadcast(x: Any, root: int = 0) -> lg.Tensor:
    """The root's `x`. On other ranks `x` gives only the shape, dtype and device."""
    return _spread(lg.asarray(x), _checked("broadcast", root))


def broadcast_object(value: Any, root: int = 0) -> Any:
    """The root's Python value, by pickling. Like `barrier`, it waits at once."""
    root = _checked("broadcast_object", root)
    barrier()
    return world.bcast(value, root)


def _checked(name: str, root: int) -> int:
    if not 0 <= operator.index(root) < size():
        raise ValueError(f"{name}: root must be a rank from 0 to {size() - 1}, got {root}")
    return operator.index(root)


def _on_host(x: lg.Tensor) -> lg.Tensor:
    """A copy for MPI to overwrite."""
    return lg.asarray(x, device="cpu", copy=True)


def _at_root(g: lg.Tensor, result: lg.Tensor, x: lg.Tensor, root: int) -> tuple[Any, None]:
    return lg.where(rank() == root, all_reduce(g), 0), None


@lg.custom_gradient(_at_root)
def _spread(x: lg.Tensor, root: int) -> lg.Tensor:
    data = _on_host(x) if rank() == root else lg.empty_like(x, device="cpu")
    return exchange(Kind.BROADCAST, data, root).to_device(x.device)


@lg.custom_gradient(lambda g, *_: all_reduce(g))
def _summed(x: lg.Tensor) -> lg.Tensor:
    return exchange(Kind.ALL_REDUCE, _on_host(x)).to_device(x.device)


@lg.custom_gradient(lambda g, *_: all_reduce(g)[rank()])
def _stacked(x: lg.Tensor) -> lg.Tensor:
    parts = lg.empty((size(), *x.shape), x.dtype, "cpu")
    parts[rank(), ...] = x.to_device("cpu")
    return exchange(Kind.ALL_GATHER, parts).to_device(x.device)
