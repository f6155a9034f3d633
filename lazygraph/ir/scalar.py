"""Elementwise operations and their type rule, shared by tensors, tiles and machine registers."""

from __future__ import annotations

from enum import Enum
from functools import cache
from typing import Any, Self

from . import dtypes
from .dtypes import DType, Number


class Math(Enum):
    """Each means what the NumPy function of that name means."""

    NEG = "negative"
    ABS = "abs"
    NOT = "bitwise_invert"
    FLOOR = "floor"
    CEIL = "ceil"
    TRUNC = "trunc"
    ROUND = "round"
    SQRT = "sqrt"
    EXP = "exp"
    EXP2 = "exp2"
    EXPM1 = "expm1"
    LOG = "log"
    LOG1P = "log1p"
    LOG2 = "log2"
    LOG10 = "log10"
    SIN = "sin"
    COS = "cos"
    TANH = "tanh"
    ERF = "erf"

    ADD = "add"
    SUB = "subtract"
    MUL = "multiply"
    DIV = "divide"
    FLOORDIV = "floor_divide"
    MOD = "remainder"
    POW = "pow"
    ATAN2 = "atan2"
    MAX = "maximum"
    MIN = "minimum"
    AND = "bitwise_and"
    OR = "bitwise_or"
    XOR = "bitwise_xor"
    SHL = "bitwise_left_shift"
    SHR = "bitwise_right_shift"
    LT = "less"
    LE = "less_equal"
    EQ = "equal"
    NE = "not_equal"

    WHERE = "where"
    FMA = "fma"
    FAST_EXP2 = "fast_exp2"  # only in kernels; it may give zero for a subnormal
    CAST = "astype"
    BITCAST = "bitcast"

    __hash__ = object.__hash__  # Enum's own hashes the name, in Python, on every lookup


COMPARISONS = frozenset({Math.LT, Math.LE, Math.EQ, Math.NE})
ROUNDINGS = frozenset({Math.FLOOR, Math.CEIL, Math.TRUNC, Math.ROUND})
BITWISE = frozenset({Math.NOT, Math.AND, Math.OR, Math.XOR, Math.SHL, Math.SHR})
TRANSCENDENTAL = frozenset({
    Math.EXP, Math.EXP2, Math.EXPM1, Math.LOG, Math.LOG1P, Math.LOG2, Math.LOG10,
    Math.SIN, Math.COS, Math.ATAN2, Math.TANH, Math.ERF,
})  # fmt: skip
REAL_VALUED = TRANSCENDENTAL | {Math.FAST_EXP2, Math.SQRT, Math.DIV, Math.FMA}
COSTLY = REAL_VALUED - {Math.FMA} | {Math.FLOORDIV, Math.MOD, Math.POW}


def common_type(name: str, *kinds: DType | type) -> DType:
    """The type that operands promote to, or an error that names their operation."""
    try:
        return dtypes.promote(*kinds)
    except TypeError as error:
        raise TypeError(f"{name}: {error}") from None


@cache
def signature(op: Math, *kinds: DType | type) -> tuple[tuple[DType, ...], DType]:
    """The types that the operands are cast to, and the type of the result."""
    promoted = kinds[1:] if op is Math.WHERE else (*kinds, float) if op in REAL_VALUED else kinds
    common = common_type(op.value, *promoted)
    if op is Math.WHERE:
        return (dtypes.bool_, common, common), common
    if op in BITWISE and common in dtypes.FLOATS:
        raise TypeError(f"{op.value}: expected integers or bools, got {common}")
    if common == dtypes.bool_:
        if op in (Math.NEG, Math.SUB):
            raise TypeError(f"{op.value}: not defined for bools; use ~ or ^")
        if op in (Math.FLOORDIV, Math.MOD, Math.POW, Math.SHL, Math.SHR):
            common = dtypes.int8
    return (common,) * len(kinds), dtypes.bool_ if op in COMPARISONS else common


def identity(op: Math, dtype: DType) -> Number:
    """What a reduction by `op` starts from."""
    least, greatest = dtypes.limits(dtype)
    return {Math.ADD: 0, Math.MUL: 1, Math.MAX: least, Math.MIN: greatest}[op]


def _operator(op: Math, swap: bool = False) -> Any:
    if swap:
        return lambda self, other: self._apply(op, other, self)
    return lambda self, other: self._apply(op, self, other)


def _prefix(op: Math) -> Any:
    return lambda self: self._apply(op, self)


class Operators:
    """Python's operators, for any class that can apply a `Math` operation."""

    __slots__ = ()

    def _apply(self, op: Math, *operands: Any) -> Self:
        raise NotImplementedError

    __neg__, __abs__, __invert__ = _prefix(Math.NEG), _prefix(Math.ABS), _prefix(Math.NOT)
    __add__, __radd__ = _operator(Math.ADD), _operator(Math.ADD, swap=True)
    __sub__, __rsub__ = _operator(Math.SUB), _operator(Math.SUB, swap=True)
    __mul__, __rmul__ = _operator(Math.MUL), _operator(Math.MUL, swap=True)
    __truediv__, __rtruediv__ = _operator(Math.DIV), _operator(Math.DIV, swap=True)
    __floordiv__, __rfloordiv__ = _operator(Math.FLOORDIV), _operator(Math.FLOORDIV, swap=True)
    __mod__, __rmod__ = _operator(Math.MOD), _operator(Math.MOD, swap=True)
    __pow__, __rpow__ = _operator(Math.POW), _operator(Math.POW, swap=True)
    __and__, __rand__ = _operator(Math.AND), _operator(Math.AND, swap=True)
    __or__, __ror__ = _operator(Math.OR), _operator(Math.OR, swap=True)
    __xor__, __rxor__ = _operator(Math.XOR), _operator(Math.XOR, swap=True)
    __lshift__, __rlshift__ = _operator(Math.SHL), _operator(Math.SHL, swap=True)
    __rshift__, __rrshift__ = _operator(Math.SHR), _operator(Math.SHR, swap=True)
    __lt__, __gt__ = _operator(Math.LT), _operator(Math.LT, swap=True)
    __le__, __ge__ = _operator(Math.LE), _operator(Math.LE, swap=True)
    __eq__, __ne__ = _operator(Math.EQ), _operator(Math.NE)
