"""Float32 functions, good to a few units in the last place, for vector code."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import float32, float64, int32
from ..ir.scalar import Math
from .emitter import Register

_QUARTER_HIGH = round(math.pi / 2 * 2**29) / 2**29  # its product with a count of turns is exact
_QUARTER_LOW = math.pi / 2 - _QUARTER_HIGH + math.cos(math.pi / 2)  # with what math.pi leaves out
_TO_INTEGER = {float32: 1.5 * 2**23, float64: 1.5 * 2**52}  # a sum with it has no fraction


def copy_sign(magnitude: Register, sign: Register) -> Register:
    word, top = dtypes.unsigned(sign.dtype.itemsize), 1 << (8 * sign.dtype.itemsize - 1)
    return ((magnitude.view(word) & (top - 1)) | (sign.view(word) & top)).view(sign.dtype)


def _polynomial(x: Register, coefficients: Sequence[float]) -> Register:
    """Lowest power first."""
    total = x.fma(coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = total.fma(x, coefficient)
    return total


def _fitted(function: Callable[[float], float], degree: int, *interval: float) -> list[float]:
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, interval)
    return list(map(float, fit.convert(kind=np.polynomial.Polynomial).coef))


def _log_of_two(base: float) -> tuple[float, float]:
    """In two parts, the first of so few bits that its product with an exponent is exact."""
    high = round(math.log(2, base) * 512) / 512
    return high, math.log(2, base) - high


def _power_series(x: Register, base: float, terms: int) -> Register:
    return _polynomial(x, [math.log(base) ** n / math.factorial(n) for n in range(terms)])


def _nearest(x: Register, factor: float = 1.0) -> Register:
    """The whole number nearest to a product, which must be small."""
    shift = _TO_INTEGER[x.dtype]
    return (x + shift if factor == 1 else x.fma(factor, shift)) - shift


def exp(x: Register) -> Register:
    vanishes = x < -104.0
    x = vanishes.select(0.0, (x > 89.0).select(89.0, x))
    twos, (high, low) = _nearest(x, 1 / math.log(2)), _log_of_two(math.e)
    rest = twos.fma(-low, twos.fma(-high, x))
    return vanishes.select(0.0, x.emitter.scale(_power_series(rest, math.e, 8), twos))


def exp2(x: Register) -> Register:
    vanishes = x < -150.0
    x = vanishes.select(0.0, (x > 129.0).select(129.0, x))
    twos = _nearest(x)
    return vanishes.select(0.0, x.emitter.scale(_power_series(x - twos, 2, 8), twos))


def expm1(x: Register) -> Register:
    series = x * _polynomial(x, [1 / math.factorial(n) for n in range(1, 9)])
    return (x.call(Math.ABS) < 0.5).select(series, exp(x) - 1.0)


def tanh(x: Register) -> Register:
    size = x.call(Math.ABS)
    grown = expm1((size > 10.0).select(10.0, size) * 2.0)
    return copy_sign(grown / (grown + 2.0), x)


def _split(x: Register) -> tuple[Register, Register]:
    """A positive number's mantissa, from sqrt(1/2) to sqrt(2), and its power of two."""
    tiny = x < 2.0**-126
    bits = tiny.select(x * 2.0**23, x).view(int32)
    exponent = (bits - dtypes.to_bits(math.sqrt(0.5), float32)) >> 23
    return (bits - (exponent << 23)).view(float32), tiny.select(exponent - 23, exponent)


def _log_series(mantissa: Register, base: float, terms: int) -> Register:
    ratio, odd = (mantissa - 1.0) / (mantissa + 1.0), range(1, 2 * terms, 2)
    return ratio * _polynomial(ratio * ratio, [2 / n / math.log(base) for n in odd])


def log(x: Register, base: float = math.e) -> Register:
    mantissa, exponent = _split(x)
    twos, series = exponent.to(float32), _log_series(mantissa, base, 5)
    high, low = _log_of_two(base)
    result = twos.fma(high, twos.fma(low, series))
    unusual = (x == 0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, unusual)


def log2(x: Register) -> Register:
    return log(x, 2)


def log10(x: Register) -> Register:
    return log(x, 10)


def log1p(x: Register) -> Register:
    rounded = x + 1.0
    corrected = log(rounded) * (x / (rounded - 1.0))
    return ((rounded == 1.0) | (x == math.inf)).select(x, corrected)


def pow(x: Register, y: Register) -> Register:
    """In float64, since the exponent magnifies any error of the logarithm."""
    size = x.call(Math.ABS)
    mantissa, exponent = _split(size)
    twos = (exponent.to(float64) + _log_series(mantissa.to(float64), 2, 7)) * y.to(float64)
    twos = (twos < -200.0).select(-200.0, (twos > 200.0).select(200.0, twos))
    whole = _nearest(twos)
    power = x.emitter.scale(_power_series(twos - whole, 2, 10).to(float32), whole.to(float32))

    is_edge, limit = (size == 0) | (size == math.inf), (y < 0).select(1.0 / size, size)
    power = ((x != x) | (y != y)).select(x + y, is_edge.select(limit, power))
    power = ((y == 0) | ((size == 1.0) & (y == y)) | (x == 1.0)).select(1.0, power)
    is_fraction, half = y.call(Math.TRUNC) != y, y * 0.5
    signed = (half.call(Math.TRUNC) != half).select(copy_sign(power, x), power)
    return is_fraction.select(((x < 0) & (x > -math.inf)).select(math.nan, power), signed)


@cache
def _erfc_tail() -> list[float]:
    """`erfc(x) * exp(x * x)` for x from 1 to 4, as a polynomial in 1 / x."""
    return _fitted(lambda t: math.erfc(1 / t) * math.exp(1 / t**2), 8, 0.25, 1)


def erf(x: Register) -> Register:
    taylor = [
        2 / math.sqrt(math.pi) * (-1) ** n / math.factorial(n) / (2 * n + 1) for n in range(11)
    ]
    size = x.call(Math.ABS)
    far = (size > 4.0).select(4.0, size)
    tail = 1.0 - exp(0.0 - far * far) * _polynomial(1.0 / far, _erfc_tail())
    return (size < 1.0).select(x * _polynomial(x * x, taylor), copy_sign(tail, x))


def _wave(x: Register, op: Math) -> Register:
    """Whole quarter turns come off in float64. Only the back end can do that for a huge angle."""
    wide = x.to(float64)
    turns = (wide * (2 / math.pi)).call(Math.ROUND)
    rest = (wide - turns * _QUARTER_HIGH - turns * _QUARTER_LOW).to(float32)
    quadrant, square = turns.to(int32) + (op is Math.COS), rest * rest
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    sine = (square * rest).fma(_polynomial(square, terms[3::2]), rest)
    value = ((quadrant & 1) == 0).select((x == 0).select(x, sine), _polynomial(square, terms[::2]))
    result = x.emitter.variable(((quadrant & 2) == 0).select(value, -value))
    is_huge = any_is = x.call(Math.ABS) > 2.0**22
    while (half := any_is.width // 2) > 0:
        any_is = x.emitter.part(any_is, 0, half) | x.emitter.part(any_is, half, half)
    with x.emitter.when(any_is):
        x.emitter.set(result, is_huge.select(x.call(op), x.emitter.get(result)))
    return x.emitter.get(result)


def sin(x: Register) -> Register:
    return _wave(x, Math.SIN)


def cos(x: Register) -> Register:
    return _wave(x, Math.COS)


@cache
def _atan_series() -> list[float]:
    """`(atan(x) - x) / x ** 3` for x from 0 to 1, as a polynomial in x * x."""
    return _fitted(lambda t: (math.atan(t**0.5) - t**0.5) / t**1.5, 8, 0, 1)


def atan2(y: Register, x: Register) -> Register:
    up, across = y.call(Math.ABS), x.call(Math.ABS)
    is_steep = up > across
    ratio = is_steep.select(across, up) / is_steep.select(up, across)
    ratio = (up == across).select((up == 0).select(up, 1.0), ratio)
    angle = (ratio * ratio * ratio).fma(_polynomial(ratio * ratio, _atan_series()), ratio)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return copy_sign((x.view(int32) < 0).select(math.pi - angle, angle), y)


FUNCTIONS: dict[Math, Callable[..., Register]] = {
    Math(function.__name__): function
    for function in (exp, exp2, expm1, tanh, log, log2, log10, log1p, erf, sin, cos, atan2, pow)
}
