"""Functions of real numbers that are composed of others, and so need no rule in any back end.

Each formula avoids cancellation, and overflows only where its result does.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType
from ..ir.scalar import Math
from . import creation, elementwise, shapes
from .custom import custom_gradient
from .tensor import Tensor

_FAR = 2.0**28  # beyond this, x * x + 1 is x * x even in float64


def _real(function: Callable[..., Tensor], widens: bool = True) -> Callable[..., Tensor]:
    """Take any operands, promoted to one real type. Half types are rounded once, at the end."""

    @functools.wraps(function)
    def promoted(*given: Any) -> Tensor:
        name, device = function.__name__, elementwise.common_device(function.__name__, given)
        operands = [elementwise.prepare(operand, device) for operand in given]
        shapes.broadcast(name, *(x._view.shape for x in operands if isinstance(x, Tensor)))
        dtype = elementwise.result_type(*operands, 0.0)
        wide = dtypes.accumulator(dtype) if widens else dtype
        tensors = [creation.asarray(x, dtype, device).astype(wide, copy=False) for x in operands]
        return function(*tensors).astype(dtype, copy=False)

    return promoted


def _signed(dtype: DType) -> DType:
    return np.dtype(f"i{dtype.itemsize}")


def signbit(x: Any, /) -> Tensor:
    x = creation.as_tensor(x)
    return (elementwise.bitcast(x, _signed(x.dtype)) if x.dtype in dtypes.FLOATS else x) < 0


@_real
def copysign(x1: Tensor, x2: Tensor, /) -> Tensor:
    return elementwise.where(signbit(x1) ^ signbit(x2), -x1, x1)


@functools.partial(_real, widens=False)
@custom_gradient(lambda g, *_: (g, None))
def nextafter(x1: Tensor, x2: Tensor, /) -> Tensor:
    where, signed = elementwise.where, _signed(x1.dtype)
    bits = elementwise.bitcast(where(x1 == 0, copysign(x1, x2), x1), signed)
    grows = (x1 == 0) | ((x1 < x2) == (x1 > 0))  # in magnitude, which is what the bits count
    moved = elementwise.bitcast(where(grows, bits + 1, bits - 1), x1.dtype)
    return where((x1 < x2) | (x1 > x2), moved, where(x1 == x2, x2, math.nan))


@_real
def hypot(x1: Tensor, x2: Tensor, /) -> Tensor:
    # Scaling by a power of two is exact, and keeps the squares in range.
    where, size = elementwise.where, elementwise.maximum(abs(x1), abs(x2))
    large = 2.0 ** (np.finfo(size.dtype).maxexp * 3 // 8)
    one = creation.ones((), size.dtype, size.device)
    scale = where(size > large, large**-2, where(size < 1 / large, large**2, one))
    length = elementwise.sqrt((x1 * scale) ** 2 + (x2 * scale) ** 2) / scale
    return where(elementwise.isinf(x1) | elementwise.isinf(x2), math.inf, length)


@_real
def logaddexp(x1: Tensor, x2: Tensor, /) -> Tensor:
    high, low = elementwise.where(x1 > x2, x1, x2), elementwise.where(x1 > x2, x2, x1)
    gap = elementwise.where((x1 == x2) & elementwise.isinf(x1), 0, low - high)
    return high + elementwise.log1p(elementwise.exp(gap))


@_real
def tan(x: Tensor, /) -> Tensor:
    return elementwise.sin(x) / elementwise.cos(x)


@_real
def atan(x: Tensor, /) -> Tensor:
    return elementwise.atan2(x, 1)


@_real
def asin(x: Tensor, /) -> Tensor:
    return elementwise.atan2(x, elementwise.sqrt((1 - x) * (1 + x)))


@_real
def acos(x: Tensor, /) -> Tensor:
    return elementwise.atan2(elementwise.sqrt((1 - x) * (1 + x)), x)


@_real
def sinh(x: Tensor, /) -> Tensor:
    # As `2 * sinh(x / 2) * cosh(x / 2)`.
    up, down = elementwise.expm1(x * 0.5), elementwise.expm1(x * -0.5)
    return elementwise.where(abs(x) < 1 / _FAR, x, (up - down) * ((up + down) * 0.5 + 1))


@_real
def cosh(x: Tensor, /) -> Tensor:
    up, down = elementwise.exp(x * 0.5), elementwise.exp(x * -0.5)
    return up * (up * 0.5) + down * (down * 0.5)


def _inverse_hyperbolic(x: Tensor, excess: Callable[[Tensor], Tensor]) -> Tensor:
    """`log(1 + excess(x))`, which far out is `log(2 * x)`."""
    near = elementwise.log1p(excess(elementwise.where(x > _FAR, 2, x)))
    return elementwise.where(x > _FAR, elementwise.log(x) + math.log(2), near)


@_real
def asinh(x: Tensor, /) -> Tensor:
    size = _inverse_hyperbolic(copysign(x, 1), lambda a: a + a * a / (1 + (1 + a * a) ** 0.5))
    return copysign(size, x)


@_real
def acosh(x: Tensor, /) -> Tensor:
    return _inverse_hyperbolic(x, lambda a: a - 1 + (a - 1) ** 0.5 * (a + 1) ** 0.5)


@_real
def atanh(x: Tensor, /) -> Tensor:
    return (elementwise.log1p(x) - elementwise.log1p(-x)) * 0.5


def round(x: Any, /, decimals: int = 0) -> Tensor:
    """Halves go to the even neighbour."""
    x, decimals = creation.as_tensor(x), operator.index(decimals)
    if decimals == 0 or (decimals > 0 and x.dtype not in dtypes.FLOATS):
        return elementwise.apply(Math.ROUND, x)
    if x.dtype in dtypes.FLOATS:
        wide, unit = x.astype(dtypes.accumulator(x.dtype)), float(f"1e{abs(decimals)}")
        rounded = round(wide * unit) / unit if decimals > 0 else round(wide / unit) * unit
        return rounded.astype(x.dtype, copy=False)
    if -decimals >= len(str(int(dtypes.limits(x.dtype)[1]))):
        return creation.zeros_like(x)
    unit = 10**-decimals
    whole, rest = divmod(x, unit)
    return (whole + (rest + (whole & 1) > unit // 2)) * unit
