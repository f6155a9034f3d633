"""In-place writes to a view."""

from __future__ import annotations

from typing import Any

import numpy as np

from ...ir import dtypes
from ...ir.dtypes import DType
from ...ir.uop import Op, UOp
from ...ir.view import Shape, View
from .. import creation, elementwise, manipulation
from ..tensor import Tensor
from .evaluate import lock
from .storage import Storage, apply_effect, tracing


def writable(name: str, target: Tensor) -> Storage:
    if target._packing is not None:
        raise ValueError(f"{name}: a packed weight cannot be written; pack a new one")
    if target._view.is_broadcast and 0 not in target._view.shape:
        raise ValueError(
            f"{name}: a broadcast view cannot be written, as its elements share memory"
        )
    storage = target._storage.use()
    if tracing.recording is not None:
        tracing.recording.check_write(name, storage)
    return storage


def fitted(value: Any, target: Tensor, shape: Shape) -> Tensor:
    """A value as NumPy's assignment casts and broadcasts it."""
    if isinstance(value, bool | int | float | np.generic):
        return creation.full(shape, value, target.dtype, target.device)
    if not isinstance(value, Tensor):
        value = creation.asarray(value, target.dtype, target.device)
    elementwise.common_device("assign", (target, value))
    while value.ndim > len(shape) and value._view.shape[0] == 1:
        value = value.squeeze(0)
    return manipulation.broadcast_to(value.astype(target.dtype, copy=False), shape, name="assign")


def assign(target: Tensor, value: Any) -> Tensor:
    with lock:
        storage, view = writable("assign", target), target._view
        source = fitted(value, target, view.shape)._value()
        if 0 in view.shape or source is target._value():
            return target
        old = storage.state
        is_whole = view == View.of(old.shape) and old.dtype == target.dtype
        if is_whole and old.op not in (Op.BUFFER, Op.AFTER):  # there is nothing in memory to write
            storage.move_to(source.derive(Op.COPY))
            storage.version += 1
            return target

        def store() -> UOp:
            return UOp(Op.STORE, (storage.state, source), view, (), old.dtype, old.device)

        apply_effect([storage], store)
        return target


def update(target: Tensor, result: Tensor, name: str) -> Tensor:
    """Finish `target += ...` and its like."""
    if result._view.shape != target._view.shape:
        raise ValueError(
            f"{name}: a result of shape {result.shape} does not fit in place in {target.shape}"
        )
    check_kind(name, result.dtype, target)
    return assign(target, result)


def check_kind(name: str, result: DType, target: Tensor) -> None:
    """NumPy stores a result in place only in a dtype of the same kind or a higher one."""
    for kind in (dtypes.FLOATS, dtypes.SIGNED, dtypes.UNSIGNED):
        if target.dtype in kind:
            return
        if result in kind:
            raise TypeError(
                f"{name}: a {result} result cannot be stored in place in {target.dtype}"
            )
