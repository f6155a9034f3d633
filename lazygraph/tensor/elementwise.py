"""Functions that work element by element, with NumPy's broadcasting and promotion."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, overload

import ml_dtypes
import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.scalar import COMPARISONS, Math, common_type, signature
from ..ir.symbol import Symbol, unwrap
from ..ir.uop import Op, UOp
from ..ir.view import Shape, View
from ..runtime.device import Device
from ..runtime.devices import get_device
from . import creation, shapes
from .core.evaluate import lock
from .kernel import checks
from .tensor import Tensor

_SCALARS = (bool, int, float, Symbol)
OPERANDS = (Tensor, *_SCALARS, np.ndarray, np.generic, list, tuple)
_MATH, _POW = Op.MATH, Math.POW  # Python 3.11 takes long to find an enum's member


def is_scalar(value: Any) -> bool:
    return isinstance(value, (*_SCALARS, np.generic))


def common_device(name: str, operands: Any) -> Device:
    devices = list(dict.fromkeys(x.device for x in operands if isinstance(x, Tensor)))
    if len(devices) > 1:
        raise ValueError(
            f"{name}: the tensors are on {devices[0]} and {devices[1]}; move one with to_device"
        )
    return devices[0] if devices else get_device()


def prepare(operand: Any, device: Device) -> Any:
    """A tensor or a scalar."""
    operand = dtypes.as_python(operand)
    if isinstance(operand, (Tensor, *_SCALARS)):
        return operand
    return creation.asarray(operand, device=device)


def _kind(operand: Any) -> DType | type:
    if isinstance(operand, Tensor):
        return operand.dtype
    return bool if isinstance(operand, bool) else float if isinstance(operand, float) else int


def _setting(op: Math, operands: Sequence[Any]) -> tuple[Shape, Device]:
    """The result's shape and device. Mostly the tensors agree on both, which is quick to see."""
    found = set()
    for x in operands:
        if isinstance(x, Tensor):
            found.add((x._view.shape, x.device))
    if len(found) == 1:
        return found.pop()
    device = common_device(op.value, operands)
    given = (x._view.shape for x in operands if isinstance(x, Tensor))
    return shapes.broadcast(op.value, *given), device


def _converted(value: UOp, dtype: DType, shape: Shape) -> UOp:
    if value.dtype != dtype:
        value = UOp.shared(Op.MATH, (value,), Math.CAST, value.shape, dtype, value.device)
    return value.viewed(View.of(value.shape).broadcast(shape), dtype) if value.shape else value


def _record(op: Math, operands: Sequence[Any], inputs: tuple[DType, ...], result: DType) -> Tensor:
    """Most operations come this way, so it has plain loops: a comprehension costs a call."""
    shape, device = _setting(op, operands)
    src = []
    with lock:
        for x, dtype in zip(operands, inputs):
            if isinstance(x, Tensor):
                value = x._value()
                fits = value.dtype is dtype and value.shape == shape
                src.append(value if fits else _converted(value, dtype, shape))
            else:
                try:
                    src.append(creation.scalar(x, dtype, device))
                except OverflowError:
                    raise OverflowError(f"{op.value}: {x} does not fit in {dtype}") from None
        return Tensor._computed(_MATH, tuple(src), op, shape, result, device)


def apply(op: Math, *operands: Any) -> Tensor:
    return apply_to(op, operands)


def apply_to(op: Math, operands: tuple[Any, ...]) -> Tensor:
    """For operators and functions, since a call that spreads a tuple takes far longer."""
    kinds: list[DType | type] = []
    for x in operands:
        if isinstance(x, Tensor):
            kinds.append(x.dtype)
        elif isinstance(x, _SCALARS) and not isinstance(x, np.generic):
            kinds.append(_kind(x))
        else:
            device = common_device(op.value, operands)
            return apply_to(op, tuple(prepare(operand, device) for operand in operands))
    if op in COMPARISONS:
        return _compare(op, *operands)
    if op is _POW:
        return _power(*operands)
    inputs, result = signature(op, *kinds)
    return _record(op, operands, inputs, result)


def _power(base: Any, exponent: Any) -> Tensor:
    inputs, result = signature(Math.POW, _kind(base), _kind(exponent))
    if result in dtypes.INTEGERS:
        exponent = _integer_exponent(exponent)
    if not isinstance(exponent, Tensor | Symbol) and (shortcut := _POWERS.get(exponent)):
        return shortcut(creation.asarray(base, result, common_device("pow", [base])))
    return _record(Math.POW, [base, exponent], inputs, result)


def _integer_exponent(exponent: Any) -> Any:
    refusal = "pow: integers cannot be raised to a negative power"
    if not isinstance(exponent, Tensor):
        shapes.require(unwrap(exponent), refusal, ValueError)
    elif exponent.dtype in dtypes.SIGNED:
        return checks.nonnegative(exponent, refusal)
    return exponent


_POWERS: dict[Any, Callable[[Tensor], Tensor]] = {
    2: lambda x: x * x,
    0.5: lambda x: apply(Math.SQRT, x),
    -1: lambda x: 1 / x,
}


def _compare(op: Math, a: Any, b: Any) -> Tensor:
    """Comparisons give bools, so they need not round or wrap their operands as arithmetic does."""
    a, b = _stand_in(a, b), _stand_in(b, a)
    kinds = [_compared_kind(a, b), _compared_kind(b, a)]
    signed = [x for x, kind in zip((a, b), kinds) if kind in dtypes.SIGNED]
    if signed and dtypes.uint64 in set(kinds):
        # No type holds both. Where the signed one is negative, their floats compare rightly.
        rough, exact = (
            _record(op, [a, b], (dtype, dtype), dtypes.bool_)
            for dtype in (dtypes.float32, dtypes.uint64)
        )
        return where(creation.as_tensor(signed[0], exact) < 0, rough, exact)
    common = common_type(op.value, *kinds)
    if common == dtypes.float32 and (_rounds_to_float32(a, b) or _rounds_to_float32(b, a)):
        common = dtypes.float64
    return _record(op, [a, b], (common, common), dtypes.bool_)


def _compared_kind(operand: Any, other: Any) -> DType | type:
    """A run-time integer adapts to floats, but must not wrap round in a narrow integer."""
    exact = isinstance(operand, Symbol) and _kind(other) not in dtypes.FLOATS
    return dtypes.int64 if exact else _kind(operand)


def _stand_in(operand: Any, other: Any) -> Any:
    """A number that compares with `other`'s integers as `operand` does, and is easier to hold."""
    if isinstance(other, Tensor) and other.dtype not in dtypes.FLOATS:
        least, greatest = dtypes.limits(other.dtype)
        if type(operand) is int and not least <= operand <= greatest:
            return math.inf if operand > 0 else -math.inf
        if isinstance(operand, float) and operand % 1 > 0:
            return math.floor(operand) + 0.5
    return operand


def _rounds_to_float32(operand: Any, other: Any) -> bool:
    """Whether comparing integers as float32 might give another answer than NumPy's float64."""
    if not isinstance(operand, Tensor) or operand.dtype not in dtypes.INTEGERS:
        return False
    if isinstance(other, Tensor):
        return operand.dtype.itemsize >= 4
    return isinstance(other, float) and 2**23 <= math.fabs(other) < math.inf


def astype(x: Any, dtype: Any, *, copy: bool = True, device: Any = None) -> Tensor:
    x, dtype = creation.as_tensor(x), dtypes.as_dtype(dtype)
    x = x if device is None else x.to_device(device)
    if dtype == x.dtype:
        return x.copy() if copy else x
    return _retyped(Math.CAST, x, dtype)


def bitcast(x: Tensor, dtype: DType) -> Tensor:
    """The same bits as another type of that size. Unlike a view, it does not end fusion."""
    return _retyped(Math.BITCAST, x, dtype)


def _retyped(op: Math, x: Tensor, dtype: DType) -> Tensor:
    """With this call, a cast is as far from the user's line as `UOp` takes all math to be."""
    return _record(op, [x], (x.dtype,), dtype)


def result_type(*items: Any) -> DType:
    def kind(item: Any) -> DType | type:
        item = dtypes.as_python(item)
        if isinstance(item, (Tensor, *_SCALARS)):
            return _kind(item)
        return dtypes.as_dtype(item.dtype if isinstance(item, np.ndarray) else item)

    if not items:
        raise ValueError("result_type: expected at least one tensor, dtype or scalar")
    return common_type("result_type", *map(kind, items))


def _unary(op: Math) -> Callable[[Any], Tensor]:
    def function(x: Any, /) -> Tensor:
        return apply_to(op, (x,))

    function.__name__ = function.__qualname__ = op.value
    return function


def _binary(op: Math, swap: bool = False) -> Callable[[Any, Any], Tensor]:
    def function(x1: Any, x2: Any, /) -> Tensor:
        return apply_to(op, (x2, x1) if swap else (x1, x2))

    function.__name__ = function.__qualname__ = (
        op.value.replace("less", "greater") if swap else op.value
    )
    return function


negative, abs, bitwise_invert = map(_unary, (Math.NEG, Math.ABS, Math.NOT))
floor, ceil, trunc = map(_unary, (Math.FLOOR, Math.CEIL, Math.TRUNC))
exp2, log2, log10 = map(_unary, (Math.EXP2, Math.LOG2, Math.LOG10))
exp, expm1, log, log1p = map(_unary, (Math.EXP, Math.EXPM1, Math.LOG, Math.LOG1P))
sqrt, sin, cos, tanh, erf = map(_unary, (Math.SQRT, Math.SIN, Math.COS, Math.TANH, Math.ERF))
add, subtract, multiply, divide = map(_binary, (Math.ADD, Math.SUB, Math.MUL, Math.DIV))
floor_divide, remainder, pow = map(_binary, (Math.FLOORDIV, Math.MOD, Math.POW))
maximum, minimum, equal, not_equal = map(_binary, (Math.MAX, Math.MIN, Math.EQ, Math.NE))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, (Math.AND, Math.OR, Math.XOR))
bitwise_left_shift, bitwise_right_shift = map(_binary, (Math.SHL, Math.SHR))
less, less_equal, atan2 = map(_binary, (Math.LT, Math.LE, Math.ATAN2))
greater, greater_equal = _binary(Math.LT, swap=True), _binary(Math.LE, swap=True)


@overload
def where(condition: Any, /) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Any, x1: Any, x2: Any, /) -> Tensor: ...
def where(condition: Any, x1: Any = None, x2: Any = None, /) -> Any:
    """Given only a condition, it is `nonzero`."""
    if x1 is None and x2 is None:
        return creation.as_tensor(condition).nonzero()
    if x1 is None or x2 is None:
        raise ValueError("where: expected a value for both cases, or for neither")
    return apply(Math.WHERE, condition, x1, x2)


def clip(x: Any, /, min: Any = None, max: Any = None) -> Tensor:
    """An int past the range of `x`'s integer type clips nothing."""
    x = creation.as_tensor(x)
    for op, bound, idle in ((Math.MAX, min, -math.inf), (Math.MIN, max, math.inf)):
        bound = dtypes.as_python(bound)
        if bound is not None and not (type(bound) is int and _stand_in(bound, x) == idle):
            x = apply(op, x, bound)
    return x.copy()


def positive(x: Any, /) -> Tensor:
    return creation.as_tensor(x).copy()


real = conj = positive  # there are no complex dtypes


def imag(x: Any, /) -> Tensor:
    return creation.zeros_like(x)


def square(x: Any, /) -> Tensor:
    x = creation.as_tensor(x)
    return x.astype(dtypes.int8) if x.dtype == dtypes.bool_ else x * x


def reciprocal(x: Any, /) -> Tensor:
    """As in NumPy, integers stay integers."""
    x = creation.as_tensor(x)
    return 1 / x if x.dtype in dtypes.FLOATS else where(abs(x) == 1, x, 0)


def sign(x: Any, /) -> Tensor:
    x = creation.as_tensor(x)
    if x.dtype == dtypes.bool_:
        raise TypeError("sign: not defined for bools")
    return where(isnan(x), x, (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype))


def isnan(x: Any, /) -> Tensor:
    return not_equal(x, x)


def isinf(x: Any, /) -> Tensor:
    return abs(x) == math.inf


def isfinite(x: Any, /) -> Tensor:
    return abs(x) < math.inf


def nan_to_num(x: Any, /, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """By default an infinity becomes the finite number that is nearest to it."""
    x = creation.as_tensor(x)
    if x.dtype not in dtypes.FLOATS:
        return x.copy()
    greatest = float(ml_dtypes.finfo(x.dtype).max)
    high, low = greatest if posinf is None else posinf, -greatest if neginf is None else neginf
    return where(isnan(x), nan, where(x == math.inf, high, where(x == -math.inf, low, x)))


def _truths(name: str, *operands: Any) -> list[Tensor]:
    device = common_device(name, operands)
    return [creation.asarray(x, dtypes.bool_, device) for x in operands]


def logical_not(x: Any, /) -> Tensor:
    return bitwise_invert(*_truths("logical_not", x))


def logical_and(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_and(*_truths("logical_and", x1, x2))


def logical_or(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_or(*_truths("logical_or", x1, x2))


def logical_xor(x1: Any, x2: Any, /) -> Tensor:
    return bitwise_xor(*_truths("logical_xor", x1, x2))
