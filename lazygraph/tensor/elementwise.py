"""Functions that work element by element, with NumPy's broadcasting and promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.scalar import COMPARISONS, Math, signature
from ..ir.symbol import Symbol
from ..ir.uop import Op, UOp
from ..ir.view import Shape, View
from ..runtime.device import Device
from ..runtime.devices import get_device
from . import creation, shapes
from .evaluate import lock
from .tensor import Tensor

_SCALARS = (bool, int, float, Symbol)


def is_operand(value: Any) -> bool:
    return isinstance(value, (Tensor, *_SCALARS, np.ndarray, np.generic, list, tuple))


def common_device(name: str, operands: Any) -> Device:
    devices = list(dict.fromkeys(x.device for x in operands if isinstance(x, Tensor)))
    if len(devices) > 1:
        raise ValueError(
            f"{name}: the tensors are on {devices[0]} and {devices[1]}; move one with to_device"
        )
    return devices[0] if devices else get_device()


def _prepare(operand: Any, device: Device) -> Any:
    if isinstance(operand, np.generic):
        return operand.item()
    return (
        operand
        if isinstance(operand, (Tensor, *_SCALARS))
        else creation.asarray(operand, device=device)
    )


def _kind(operand: Any) -> DType | type:
    if isinstance(operand, Tensor):
        return operand.dtype
    return bool if isinstance(operand, bool) else float if isinstance(operand, float) else int


def _source(operand: Any, dtype: DType, shape: Shape, device: Device) -> UOp:
    if not isinstance(operand, Tensor):
        return creation.scalar(operand, dtype, device)
    value = operand._value()
    if value.dtype != dtype:
        value = UOp.shared(Op.MATH, (value,), Math.CAST, value.shape, dtype, device)
    if value.shape and value.shape != shape:
        value = value.viewed(View.of(value.shape).broadcast(shape), dtype)
    return value


def apply(op: Math, *given: Any) -> Tensor:
    device = common_device(op.value, given)
    operands = [_prepare(operand, device) for operand in given]
    kinds = list(map(_kind, operands))
    inputs, result = signature(op, *kinds)
    if op in COMPARISONS and int in kinds and inputs[0] in dtypes.INTEGERS:
        least, greatest = dtypes.limits(inputs[0])
        if any(
            isinstance(x, Symbol) or (type(x) is int and not least <= x <= greatest)
            for x in operands
        ):
            inputs = (
                dtypes.float64
                if inputs[0].itemsize == 8 and Symbol not in map(type, operands)
                else dtypes.int64,
            ) * 2
    if op is Math.POW and not isinstance(operands[1], Tensor | Symbol):
        if result in dtypes.INTEGERS and operands[1] < 0:
            raise ValueError("pow: integers cannot be raised to a negative power")
        if shortcut := _POWERS.get(operands[1]):
            return shortcut(creation.asarray(operands[0], result, device))
    shape = shapes.broadcast(
        op.value, *[x._view.shape for x in operands if isinstance(x, Tensor)] or [()]
    )
    with lock:
        src = tuple([_source(x, dtype, shape, device) for x, dtype in zip(operands, inputs)])
        return Tensor._computed(Op.MATH, src, op, shape, result, device)


_POWERS: dict[Any, Callable[[Tensor], Tensor]] = {
    2: lambda x: x * x,
    0.5: lambda x: apply(Math.SQRT, x),
    -1: lambda x: 1 / x,
}


def astype(x: Tensor, dtype: Any, *, copy: bool = True) -> Tensor:
    dtype = dtypes.as_dtype(dtype)
    if dtype == x.dtype:
        return x.copy() if copy else x
    with lock:
        return Tensor._computed(Op.MATH, (x._value(),), Math.CAST, x._view.shape, dtype, x.device)


def result_type(*items: Any) -> DType:
    scalars = (Tensor, *_SCALARS)
    return dtypes.promote(
        *(_kind(x) if isinstance(x, scalars) else dtypes.as_dtype(x) for x in items)
    )


def _unary(op: Math) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return apply(op, x)

    function.__name__ = function.__qualname__ = op.value
    return function


def _binary(op: Math, swap: bool = False) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return apply(op, x2, x1) if swap else apply(op, x1, x2)

    function.__name__ = function.__qualname__ = (
        op.value.replace("less", "greater") if swap else op.value
    )
    return function


negative, abs, bitwise_invert = map(_unary, (Math.NEG, Math.ABS, Math.NOT))
floor, ceil, trunc, round = map(_unary, (Math.FLOOR, Math.CEIL, Math.TRUNC, Math.ROUND))
exp, expm1, log, log1p = map(_unary, (Math.EXP, Math.EXPM1, Math.LOG, Math.LOG1P))
sqrt, sin, cos, tanh, erf = map(_unary, (Math.SQRT, Math.SIN, Math.COS, Math.TANH, Math.ERF))
add, subtract, multiply, divide = map(_binary, (Math.ADD, Math.SUB, Math.MUL, Math.DIV))
floor_divide, remainder, pow = map(_binary, (Math.FLOORDIV, Math.MOD, Math.POW))
maximum, minimum, equal, not_equal = map(_binary, (Math.MAX, Math.MIN, Math.EQ, Math.NE))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (Math.AND, Math.OR, Math.XOR))
bitwise_left_shift, bitwise_right_shift = map(_binary, (Math.SHL, Math.SHR))
less, less_equal = map(_binary, (Math.LT, Math.LE))
greater, greater_equal = _binary(Math.LT, swap=True), _binary(Math.LE, swap=True)


def where(condition: Any, x1: Any, x2: Any, /) -> Tensor:
    return apply(Math.WHERE, condition, x1, x2)


def clip(x: Tensor, /, min: Any = None, max: Any = None) -> Tensor:
    raised = x.copy() if min is None else maximum(x, min)
    return raised if max is None else minimum(raised, max)


def square(x: Any, /) -> Tensor:
    return pow(x, 2)


def reciprocal(x: Any, /) -> Tensor:
    return divide(1, x)


def sign(x: Tensor, /) -> Tensor:
    return where(isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def isnan(x: Any, /) -> Tensor:
    return not_equal(x, x)


def isinf(x: Any, /) -> Tensor:
    return abs(x) == math.inf


def isfinite(x: Any, /) -> Tensor:
    return abs(x) < math.inf


def logical_not(x: Any, /) -> Tensor:
    return equal(x, 0)


def logical_and(x1: Any, x2: Any, /) -> Tensor:
    return where(x1, x2 != 0, False)


def logical_or(x1: Any, x2: Any, /) -> Tensor:
    return where(x1, True, x2 != 0)


def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    return not_equal(x1 != 0, x2 != 0)
