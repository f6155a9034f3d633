"""Making tensors: from host data, from numbers, and from other tensors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from ..errors import TraceError
from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.symbol import Symbol, unwrap, wrap
from ..ir.uop import Op, Ramp, UOp
from ..ir.view import View
from ..runtime.device import Device
from ..runtime.devices import get_device
from ..runtime.sharing import host_buffer
from . import shapes
from .core.evaluate import lock
from .core.storage import tracing
from .tensor import Tensor


def asarray(data: Any, dtype: Any = None, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor of the data as it is now. Python floats become float32, and ints int64."""
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(data, Tensor):
        result = data if dtype is None else data.astype(dtype, copy=False)
        result = result if device is None else result.to_device(device)
        if copy is False and result is not data:
            raise ValueError("asarray: another dtype or device needs a copy, and copy is False")
        return result.copy() if copy and result is data else result
    if copy is False:
        return _shared(data, dtype, get_device(device))
    if isinstance(data, Symbol):
        return arange(data, data + 1, dtype=dtype, device=device).reshape(())

    array = _host_array(dtypes.as_python(data), dtype)
    cpu, shape = get_device("cpu"), shapes.checked("asarray", array.shape)
    device = get_device(device)
    home = device if device.name == "cpu" else cpu  # going on to a GPU is then a lazy transfer
    with lock:
        leaf = UOp.holding(home.allocate(array.nbytes), shape, array.dtype)
        home.upload(leaf.buffer, array)
        return Tensor._of(leaf).to_device(device)


def can_share(array: Any, device: Device) -> bool:
    plain = isinstance(array, np.ndarray) and array.flags.carray and array.dtype in dtypes.ALL
    return plain and device.name == "cpu"


def _shared(array: Any, dtype: DType | None, device: Device) -> Tensor:
    """A tensor whose storage is the array's own memory."""
    if not can_share(array, device) or (dtype is not None and dtype != array.dtype):
        raise ValueError(
            "asarray: copy=False needs a writable, C-contiguous NumPy array of the dtype wanted, "
            "and the CPU"
        )
    if tracing.trace is not None:
        raise TraceError("asarray: memory cannot be shared under jit; share it before the call")
    shape = shapes.checked("asarray", array.shape)
    return Tensor._of(UOp.holding(host_buffer(device, array), shape, array.dtype))


def _host_array(data: Any, dtype: DType | None) -> np.ndarray:
    with np.errstate(over="ignore"):
        try:
            array = dtypes.as_array(data, dtype)
        except (OverflowError, TypeError, ValueError) as error:
            raise type(error)(f"asarray: {error}") from None
        if dtype is None and array.dtype == np.float64 and not _has_float64_array(data):
            return array.astype(np.float32)
    native = array.dtype.newbyteorder("=")
    if native not in dtypes.ALL:
        raise TypeError(f"asarray: expected bools, integers or real numbers, got {array.dtype}")
    return array.astype(native, copy=False)


def _has_float64_array(data: Any) -> bool:
    """Whether float64 data has it from an array within, and not merely from Python's floats."""
    if isinstance(data, list | tuple):
        return any(_has_float64_array(item) for item in data if not isinstance(item, float | int))
    return not isinstance(data, float | int | np.generic)


def as_tensor(data: Any, like: Tensor | None = None) -> Tensor:
    """A tensor as it is, or host data on the device of another."""
    if isinstance(data, Tensor):
        return data
    return asarray(data, device=None if like is None else like.device)


def scalar(value: Any, dtype: DType, device: Device) -> UOp:
    if isinstance(value, Symbol):
        return asarray(value, dtype, device)._value()
    return UOp.shared(Op.CONST, (), dtypes.to_bits(value, dtype), (), dtype, device)


def duplicate(x: Tensor, op: Op) -> Tensor:
    """`x.copy()` or `x.contiguous()`, as `op` says."""
    with lock:
        return empty_like(x) if 0 in x._view.shape else Tensor._of(x._value().derive(op))


def to_device(x: Tensor, device: Any) -> Tensor:
    device = get_device(device)
    if device is x.device:
        return x
    with lock:
        return Tensor._computed(Op.TRANSFER, (x._value(),), None, x._view.shape, x.dtype, device)


def _or_default(dtype: Any, default: type) -> DType:
    return dtypes.as_dtype(default if dtype is None else dtype)


def empty(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """Memory with whatever it held before, for a kernel to fill."""
    dtype, shape = _or_default(dtype, float), shapes.as_shape("empty", shape)
    return Tensor._of(UOp(Op.EMPTY, (), None, shape, dtype, get_device(device)))


def full(shape: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    shape, fill_value = shapes.as_shape("full", shape), dtypes.as_python(fill_value)
    if not isinstance(fill_value, bool | int | float):
        value = asarray(fill_value, dtype, device)
        return empty(shape, value.dtype, value.device).assign(value)
    dtype, device = _or_default(dtype, type(fill_value)), get_device(device)
    try:
        source = scalar(fill_value, dtype, device)
    except (OverflowError, ValueError) as error:
        raise type(error)(f"full: {fill_value} does not fit in {dtype}") from None
    view = View.of(()).broadcast(shape)
    with lock:
        return Tensor._computed(Op.VIEW, (source,), view, shape, dtype, device).copy()


def zeros(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shapes.as_shape("zeros", shape), 0.0, dtype, device)


def ones(shape: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full(shapes.as_shape("ones", shape), 1.0, dtype, device)


def _like(x: Any, dtype: Any, device: Any) -> tuple[Any, Any, Any]:
    x = as_tensor(x)
    return x.shape, x.dtype if dtype is None else dtype, x.device if device is None else device


def empty_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return empty(*_like(x, dtype, device))


def full_like(x: Any, fill_value: Any, dtype: Any = None, device: Any = None) -> Tensor:
    shape, dtype, device = _like(x, dtype, device)
    return full(shape, fill_value, dtype, device)


def zeros_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 0, dtype, device)


def ones_like(x: Any, dtype: Any = None, device: Any = None) -> Tensor:
    return full_like(x, 1, dtype, device)


def arange(
    start: Any, stop: Any = None, step: Any = 1, dtype: Any = None, device: Any = None
) -> Tensor:
    start, stop = (0, start) if stop is None else (start, stop)
    if step == 0:
        raise ValueError("arange: the step cannot be zero")
    if any(isinstance(bound, float | np.floating) for bound in (start, stop, step)):
        if not math.isfinite(steps := (stop - start) / step):
            raise ValueError(f"arange: there is no counting from {start} to {stop} by {step}")
        count: Any = max(math.ceil(steps), 0)
        shapes.checked("arange", (count,))
        return asarray(start + step * np.arange(count), _or_default(dtype, float), device)
    start, stop, step = unwrap(start), unwrap(stop), int(step)
    span = stop - start if step > 0 else start - stop
    count = integers.ceil_div(span, abs(step))
    # Clamped only if need be, so that `arange(x.shape[0])` has the very size that `x` has.
    clamped = count if integers.evaluate(count) >= 0 else integers.maximum(count, 0)
    shape = shapes.as_shape("arange", [clamped])
    ends = (
        *integers.bounds(start),
        *integers.bounds(start + step * integers.maximum(count - 1, 0)),
    )
    if not -(2**63) <= min(ends) <= max(ends) < 2**64:
        raise OverflowError(f"arange: the numbers from {start} to {stop} do not fit in 64 bits")
    dtype = _or_default(dtype, int)
    with lock:
        return Tensor._computed(Op.ARANGE, (), Ramp(start, step), shape, dtype, get_device(device))


def linspace(
    start: float,
    stop: float,
    num: int = 50,
    endpoint: bool = True,
    dtype: Any = None,
    device: Any = None,
) -> Tensor:
    (count,), dtype = shapes.as_shape("linspace", [num]), _or_default(dtype, float)
    start, stop = float(np.asarray(start)), float(np.asarray(stop))
    with np.errstate(all="ignore"):
        return asarray(np.linspace(start, stop, wrap(count), endpoint, dtype=dtype), device=device)


def index_grids(shape: Any, device: Any) -> list[Tensor]:
    """The position along each axis, in tensors that broadcast to the shape."""
    return [
        arange(size, device=device).reshape(size, *[1] * (len(shape) - 1 - axis))
        for axis, size in enumerate(shape)
    ]


def eye(
    n_rows: int, n_cols: int | None = None, k: int = 0, dtype: Any = None, device: Any = None
) -> Tensor:
    rows, columns = shapes.as_shape("eye", (n_rows, n_rows if n_cols is None else n_cols))
    diagonal = arange(rows, device=device)[:, None] + k == arange(columns, device=device)
    return diagonal.astype(_or_default(dtype, float))
