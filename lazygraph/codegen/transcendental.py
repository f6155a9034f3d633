"""Real functions, good to a few units in the last place, for vector code."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import NamedTuple

import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType, float32, float64, int32, int64
from ..ir.scalar import Math
from .emitter import Register

_QUARTER_TURN = Fraction("1.570796326794896619231321691639751442098584699687552910")
_TINY = 2.0**-60  # its square adds nothing to it
_LOG_OF_TWO = {  # by base
    math.e: Fraction("0.693147180559945309417232121458176568"),
    2: Fraction(1),
    10: Fraction("0.301029995663981195213738894724493027"),
}


class _Format(NamedTuple):
    """A float's fields, and how many terms of each series it needs."""

    word: DType
    fraction: int  # bits
    bias: int
    exp_terms: int
    expm1_terms: int
    log_terms: int
    wave_terms: int
    atan_terms: int


_FORMATS = {
    float32: _Format(int32, 23, 127, 7, 8, 5, 11, 10),
    float64: _Format(int64, 52, 1023, 13, 14, 11, 18, 23),
}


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


def _parts(constant: Fraction, bits: int, count: int) -> list[float]:
    """All but the last have so few bits that their products with a small integer are exact."""
    parts = []
    for place in range(bits, bits * count, bits):
        parts.append(round(constant * 2**place) / 2**place)
        constant -= Fraction(parts[-1])
    return [*parts, float(constant)]


def _log_of_two(base: float, dtype: DType) -> list[float]:
    return _parts(_LOG_OF_TWO[base], _FORMATS[dtype].fraction - 14, 2)


def _unless(is_hard: Register, value: Register, op: Math, *operands: Register) -> Register:
    """The value, except in the rare lanes that are left to the back end's slow function."""
    emitter = value.emitter
    result = emitter.variable(value)
    with emitter.when(is_hard.folded(operator.or_)):
        emitter.set(result, is_hard.select(emitter.apply(op, *operands), value))
    return emitter.get(result)


@cache
def _power_terms(base: float, terms: int) -> list[float]:
    """Taylor's series, with its next term spread over the others as Chebyshev's polynomial says."""
    series = [math.log(base) ** n / math.factorial(n) for n in range(terms + 1)]
    reach = float(_LOG_OF_TWO[base]) / 2
    flattest = np.polynomial.chebyshev.cheb2poly([0] * terms + [1]) / reach ** np.arange(terms + 1)
    return list(map(float, (series - flattest * (series[-1] / flattest[-1]))[:-1]))


def _power_series(x: Register, base: float, terms: int) -> Register:
    """For powers from `sqrt(1/2)` to `sqrt(2)`. An odd count of terms keeps the first exact."""
    return _polynomial(x, _power_terms(base, terms))


def _nearest(x: Register, factor: float = 1.0) -> Register:
    """The whole number nearest to a product, which must be small."""
    shift = 1.5 * 2 ** _FORMATS[x.dtype].fraction  # a sum with it has no fraction
    return (x + shift if factor == 1 else x.fma(factor, shift)) - shift


def _reduced(x: Register, base: float) -> tuple[Register, Register]:
    """A power as a whole power of two, and what is left of the exponent."""
    (high, low), twos = _log_of_two(base, x.dtype), _nearest(x, 1 / math.log(2, base))
    return twos, x - twos if base == 2 else twos.fma(-low, twos.fma(-high, x))


def _in_range(x: Register, base: float) -> Register:
    """A power that is known to be neither far below the least float nor far above the greatest."""
    twos, rest = _reduced(x, base)
    return x.emitter.scale(_power_series(rest, base, _FORMATS[x.dtype].exp_terms), twos)


def exp(x: Register, base: float = math.e) -> Register:
    kind, step = _FORMATS[x.dtype], float(_LOG_OF_TWO[base])
    least, most = (math.floor(n * step) for n in (-kind.bias - kind.fraction, kind.bias + 2))
    vanishes = x < least
    clamped = vanishes.select(0.0, (x > most).select(most, x))
    return vanishes.select(0.0, _in_range(clamped, base))


def exp2(x: Register) -> Register:
    return exp(x, 2)


def _half_of_expm1(x: Register) -> Register:
    """For `x` that is neither far below zero nor past the first overflow."""
    twos, rest = _reduced(x, math.e)
    terms = [1 / math.factorial(n) for n in range(2, _FORMATS[x.dtype].expm1_terms)]
    half = x.emitter.scale(x.emitter.splat(x.emitter.constant(0.5, x.dtype), x.width), twos)
    return half.fma((rest * rest).fma(_polynomial(rest, terms), rest), half - 0.5)


def expm1(x: Register) -> Register:
    most = math.log(np.finfo(x.dtype).max) + 0.1
    within = (x < -40.0).select(-40.0, (x > most).select(most, x))
    return (x.call(Math.ABS) < _TINY).select(x, _half_of_expm1(within) * 2.0)


def tanh(x: Register) -> Register:
    size = x.call(Math.ABS)
    grown = _half_of_expm1((size > 20.0).select(20.0, size) * 2.0)
    return copy_sign(grown / (grown + 1.0), x)


def _split(x: Register) -> tuple[Register, Register]:
    """A positive number's mantissa, from sqrt(1/2) to sqrt(2), and its power of two."""
    word, fraction, bias, *_ = _FORMATS[x.dtype]
    tiny = x < 2.0 ** (1 - bias)
    bits = tiny.select(x * 2.0**fraction, x).view(word)
    exponent = (bits - dtypes.to_bits(math.sqrt(0.5), x.dtype)) >> fraction
    mantissa = (bits - (exponent << fraction)).view(x.dtype)
    return mantissa, tiny.select(exponent - fraction, exponent).to(int32)


def _log_series(mantissa: Register, base: float, terms: int) -> Register:
    """Twice the atanh of a ratio, taken so that rounding the ratio touches only a correction."""
    excess = mantissa - 1.0
    ratio = excess / (mantissa + 1.0)
    tail = _polynomial(ratio * ratio, [2 / n for n in range(3, 2 * terms, 2)])
    natural = ratio.fma(tail.fma(ratio * ratio, -excess), excess)
    return natural if base == math.e else natural * (1 / math.log(base))


def log(x: Register, base: float = math.e) -> Register:
    (mantissa, exponent), (high, low) = _split(x), _log_of_two(base, x.dtype)
    twos, series = exponent.to(x.dtype), _log_series(mantissa, base, _FORMATS[x.dtype].log_terms)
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
    power = x.emitter.scale(_power_series(twos - whole, 2, 7).to(float32), whole.to(float32))

    is_edge, limit = (size == 0) | (size == math.inf), (y < 0).select(1.0 / size, size)
    power = ((x != x) | (y != y)).select(x + y, is_edge.select(limit, power))
    power = ((y == 0) | ((size == 1.0) & (y == y)) | (x == 1.0)).select(1.0, power)
    is_fraction, half = y.call(Math.TRUNC) != y, y * 0.5
    signed = (half.call(Math.TRUNC) != half).select(copy_sign(power, x), power)
    return is_fraction.select(((x < 0) & (x > -math.inf)).select(math.nan, power), signed)


@cache
def _erf_series() -> tuple[list[float], list[float]]:
    """`erf(x) / x - 1` up to 1, in x * x; and `log2(erfc(x))` from there to 4, in x - 1."""
    near = _fitted(lambda t: math.erf(t**0.5) / t**0.5 - 1, 6, 0, 1)
    return near, _fitted(lambda t: math.log2(math.erfc(t + 1)), 8, 0, 3)


def erf(x: Register) -> Register:
    (near, far), size = _erf_series(), x.call(Math.ABS)
    tail = 1.0 - _in_range(_polynomial((size > 4.0).select(4.0, size) - 1.0, far), 2)
    return (size < 1.0).select(x.fma(_polynomial(x * x, near), x), copy_sign(tail, x))


def _wave(x: Register, op: Math) -> Register:
    """Whole quarter turns come off in float64. Only the back end can do that for a huge angle."""
    wide = x.to(float64)
    turns = (wide * (2 / math.pi)).call(Math.ROUND)
    for part in _parts(_QUARTER_TURN, 29, x.dtype.itemsize // 2):
        wide = wide - turns * part
    rest = wide.to(x.dtype)
    quadrant, square = turns.to(int32) + (op is Math.COS), rest * rest
    terms = [(-1) ** (n // 2) / math.factorial(n) for n in range(_FORMATS[x.dtype].wave_terms)]
    sine = (square * rest).fma(_polynomial(square, terms[3::2]), rest)
    value = ((quadrant & 1) == 0).select((x == 0).select(x, sine), _polynomial(square, terms[::2]))
    return _unless(x.call(Math.ABS) > 2.0**22, ((quadrant & 2) == 0).select(value, -value), op, x)


def sin(x: Register) -> Register:
    return _wave(x, Math.SIN)


def cos(x: Register) -> Register:
    return _wave(x, Math.COS)


@cache
def _atan_series(terms: int) -> list[float]:
    """`(atan(x) - x) / x ** 3` for x from 0 to 1, as a polynomial in x * x.

    No fit is good enough for float64, so this sums the known series of Chebyshev's polynomials.
    """
    ratio = Fraction(math.isqrt(2 << 200), 1 << 100) - 1  # sqrt(2) - 1
    series = np.array([Fraction(0)] * (2 * terms))
    series[1::2] = [(-1) ** (n // 2) * 2 * ratio**n / n for n in range(1, 2 * terms, 2)]
    return list(map(float, np.polynomial.chebyshev.cheb2poly(series)[3::2]))


def atan2(y: Register, x: Register) -> Register:
    up, across, kind = y.call(Math.ABS), x.call(Math.ABS), _FORMATS[x.dtype]
    is_steep, series = up > across, _atan_series(kind.atan_terms)
    ratio = is_steep.select(across, up) / is_steep.select(up, across)
    ratio = (up == across).select((up == 0).select(up, 1.0), ratio)
    angle = (ratio * ratio * ratio).fma(_polynomial(ratio * ratio, series), ratio)
    angle = is_steep.select(math.pi / 2 - angle, angle)
    return copy_sign((x.view(kind.word) < 0).select(math.pi - angle, angle), y)


def fmod(a: Register, b: Register) -> Register:
    """C's, but for the sign of a zero. Float64 has room for a quotient's product to be exact."""
    quotient = (a.to(float64) / b.to(float64)).call(Math.TRUNC)
    rest = (a.to(float64) - quotient * b.to(float64)).to(float32)
    is_hard = (quotient.call(Math.ABS) > 2.0**28) | (b.call(Math.ABS) == math.inf)
    return _unless(is_hard & (b != 0), rest, Math.MOD, a, b)


_OF_BOTH = (exp, exp2, expm1, tanh, log, log2, log1p, sin, cos, atan2)
FUNCTIONS: dict[tuple[Math, DType], Callable[..., Register]] = {
    **{(Math(function.__name__), float64): function for function in _OF_BOTH},
    **{(Math(f.__name__), float32): f for f in (*_OF_BOTH, log10, erf, pow)},
    (Math.MOD, float32): fmod,
}
