"""Branch-free float32 functions, good to a few units in the last place, for vector code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import float32, int32
from ..ir.scalar import Math
from .emitter import Register

_LN2_HIGH = 0.693359375  # so few bits that its product with an exponent is exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_TO_INTEGER = 1.5 * 2**23  # adding this leaves the nearest integer in the low bits


def copy_sign(magnitude: Register, sign: Register) -> Register:
    word, top = dtypes.unsigned(sign.dtype.itemsize), 1 << (8 * sign.dtype.itemsize - 1)
    return ((magnitude.view(word) & (top - 1)) | (sign.view(word) & top)).view(sign.dtype)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Lowest power first."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _power_of_two(exponent: Register) -> Register:
    return ((exponent + 127) << 23).view(float32)


def _exponential(rest: Register, shifted: Register, base: float) -> Register:
    """`base ** rest`, times two to the integer in the low bits of `shifted`."""
    mantissa = _polynomial(rest, [math.log(base) ** n / math.factorial(n) for n in range(8)])
    exponent = shifted.view(int32) - dtypes.to_bits(_TO_INTEGER, float32)
    half = exponent >> 1  # two factors, so that overflow and gradual underflow come out right
    return mantissa * _power_of_two(half) * _power_of_two(exponent - half)


def exp(x: Register) -> Register:
    vanishes = x < -104.0
    x = vanishes.select(0.0, (x > 89.0).select(89.0, x))
    shifted = x.fma(1 / math.log(2), _TO_INTEGER)
    twos = shifted - _TO_INTEGER
    rest = twos.fma(-_LN2_LOW, twos.fma(-_LN2_HIGH, x))
    return vanishes.select(0.0, _exponential(rest, shifted, math.e))


def exp2(x: Register) -> Register:
    vanishes = x < -150.0
    x = vanishes.select(0.0, (x > 129.0).select(129.0, x))
    shifted = x + _TO_INTEGER
    return vanishes.select(0.0, _exponential(x - (shifted - _TO_INTEGER), shifted, 2))


def expm1(x: Register) -> Register:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (x.call(Math.ABS) < 0.5).select(series, exp(x) - 1.0)


def tanh(x: Register) -> Register:
    size = x.call(Math.ABS)
    grown = expm1((size > 10.0).select(10.0, size) * 2.0)
    return copy_sign(grown / (grown + 2.0), x)


def log(x: Register) -> Register:
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).view(int32)
    exponent = (bits - dtypes.to_bits(math.sqrt(0.5), float32)) >> 23
    mantissa = (bits - (exponent << 23)).view(float32)  # from sqrt(1/2) to sqrt(2)
    twos = tiny.select(exponent - 23, exponent).to(float32)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    series = ratio * _polynomial(ratio * ratio, [2 / n for n in (1, 3, 5, 7, 9)])
    result = twos.fma(_LN2_HIGH, twos.fma(_LN2_LOW, series))
    unusual = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, unusual)


def log1p(x: Register) -> Register:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))
    return ((rounded == 1.0) | (x == math.inf)).select(x, corrected)


@cache
def _erfc_tail() -> list[float]:
    """`erfc(x) * exp(x * x)` for x from 1 to 4, as a polynomial in 1 / x."""
    scaled = np.vectorize(lambda t: math.erfc(1 / t) * math.exp(1 / t**2))
    fit = np.polynomial.Chebyshev.interpolate(scaled, 8, [0.25, 1])
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def erf(x: Register) -> Register:
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(11)
    ]
    size = x.call(Math.ABS)
    far = (size > 4.0).select(4.0, size)
    tail = 1.0 - exp(0.0 - far * far) * _polynomial(1.0 / far, _erfc_tail())
    return (size < 1.0).select(x * _polynomial(x * x, taylor), copy_sign(tail, x))


FUNCTIONS: dict[Math, Callable[[Register], Register]] = {
    Math(function.__name__): function for function in (exp, exp2, expm1, tanh, log, log1p, erf)
}
