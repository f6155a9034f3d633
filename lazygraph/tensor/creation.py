"""Making tensors: from host data, from numbers, and from other tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.symbol import Symbol, unwrap
from ..ir.uop import Op, Ramp, UOp
from ..ir.view import View
from ..runtime.device import Device
from ..runtime.devices import get_device
from . import shapes
from .evaluate import lock
from .tensor import Tensor


def asarray(data: Any, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor of the data as it is now. Python floats become float32, and ints int64."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(data, Tensor):
        result = data if dtype is None else data.astype(dtype, copy=False)
        result = result if device is None else result.to_device(device)
        if copy is False and result is not data:
            raise ValueError(
                "asarray: another dtype or device needs a copy, and copy=False forbids it"
            )
        return result.copy() if copy and result is data else result
    if copy is False:
        raise ValueError("asarray: host data is always copied, and copy=False forbids it")
    if isinstance(data, Symbol):
        return arange(data, data + 1, dtype=dtype, device=device).reshape(())

    array = np.asarray(data, dtype)
    if dtype is None and array.dtype == np.float64 and not _has_float64_array(data):
        with np.errstate(over="ignore"):
            array = array.astype(np.float32)
    if array.dtype.newbyteorder("=") not in dtypes.ALL:
        raise TypeError(f"asarray: expected bools, integers or real numbers, got {array.dtype}")
    array = array.astype(array.dtype.newbyteorder("="), copy=False)
    cpu, shape = get_device("cpu"), shapes.checked("asarray", array.shape)
    device = get_device(device)
    home = device if device.name == "cpu" else cpu
    with lock:
        leaf = UOp(Op.BUFFER, (), None, shape, array.dtype, home)
        leaf.buffer = home.allocate(array.nbytes)
        home.upload(leaf.buffer, array)
        return Tensor._of(leaf).to_device(device)


def _has_float64_array(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return any(_has_float64_array(item) for item in data if not isinstance(item, float | int))
    return not isinstance(data, float | int | np.generic)


def as_tensor(data: Any, like: Tensor | None = None) -> Tensor:
    """A tensor as it is, or host data on the device of another."""
    return (
        data
        if isinstance(data, Tensor)
        else asarray(data, device=like.device if like is not None else None)
    )


def scalar(value: Any, dtype: DType, device: Device) -> UOp:
    if isinstance(value, Symbol):
        return asarray(value, dtype, device)._value()
    return UOp.shared(Op.CONST, (), dtypes.to_bits(value, dtype), (), dtype, device)


def duplicate(x: Tensor, op: Op) -> Tensor:
    with lock:
        return empty_like(x) if 0 in x._view.shape else Tensor._of(x._value().derive(op))


def to_device(x: Tensor, device: Any) -> Tensor:
    device = get_device(device)
    if device is x.device:
        return x
    with lock:
        return Tensor._computed(Op.TRANSFER, (x._value(),), None, x._view.shape, x.dtype, device)


def empty(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Memory with whatever it held before, for a kernel to fill."""
    dtype, shape = (
        dtypes.as_dtype(float if dtype is None else dtype),
        shapes.as_shape("empty", shape),
    )
    return Tensor._of(UOp(Op.EMPTY, (), None, shape, dtype, get_device(device)))


def full(shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    shape, device = shapes.as_shape("full", shape), get_device(device)
    fill_value = fill_value.item() if isinstance(fill_value, np.generic) else fill_value
    if not isinstance(fill_value, bool | int | float):
        value = asarray(fill_value, dtype, device)
        return empty(shape, value.dtype, device).assign(value)
    dtype = dtypes.promote(type(fill_value)) if dtype is None else dtypes.as_dtype(dtype)
    source = scalar(fill_value, dtype, device)
    return Tensor._computed(
        Op.VIEW, (source,), View.of(()).broadcast(shape), shape, dtype, device
    ).copy()


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 0.0, dtype, device)


def ones(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shape, 1.0, dtype, device)


def _like(x: Tensor, dtype: Any, device: Any) -> tuple[Any, Any]:
    return x.dtype if dtype is None else dtype, x.device if device is None else device


def empty_like(x: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return empty(x.shape, *_like(x, dtype, device))


def full_like(x: Tensor, fill_value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(x.shape, fill_value, *_like(x, dtype, device))


def zeros_like(x: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 0, dtype, device)


def ones_like(x: Tensor, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 1, dtype, device)


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ValueError("arange: the step cannot be zero")
    if any(isinstance(bound, float | np.floating) for bound in (start, stop, step)):
        count = max(math.ceil((stop - start) / step), 0)
        dtype = dtypes.as_dtype(float if dtype is None else dtype)
        return asarray(start + step * np.arange(count, dtype=np.float64), dtype, device)
    start, stop, step = unwrap(start), unwrap(stop), int(step)
    span = stop - start if step > 0 else start - stop
    shape = shapes.checked("arange", (integers.maximum(integers.ceil_div(span, abs(step)), 0),))
    dtype = dtypes.as_dtype(int if dtype is None else dtype)
    return Tensor._computed(Op.ARANGE, (), Ramp(start, step), shape, dtype, get_device(device))


def eye(
    n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    columns = arange(n_rows if n_cols is None else n_cols, device=device)
    return (arange(k, n_rows + k, device=device)[:, None] == columns).astype(
        float if dtype is None else dtype
    )
