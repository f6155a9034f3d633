"""Element types, which are NumPy's own, and the rule that combines them."""

from __future__ import annotations

import math
from functools import cache, lru_cache
from typing import Any

import ml_dtypes
import numpy as np

DType = np.dtype[Any]
Number = bool | int | float

bool_: DType = np.dtype("bool")
int8: DType = np.dtype("int8")
int16: DType = np.dtype("int16")
int32: DType = np.dtype("int32")
int64: DType = np.dtype("int64")
uint8: DType = np.dtype("uint8")
uint16: DType = np.dtype("uint16")
uint32: DType = np.dtype("uint32")
uint64: DType = np.dtype("uint64")
float16: DType = np.dtype("float16")
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype("float32")
float64: DType = np.dtype("float64")

SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGERS = SIGNED | UNSIGNED
HALVES = frozenset({float16, bfloat16})
FLOATS = HALVES | {float32, float64}
ALL = INTEGERS | FLOATS | {bool_}

_OF_PYTHON: dict[Any, DType] = {bool: bool_, int: int64, float: float32}


def as_dtype(spec: Any) -> DType:
    """The dtype that a user means by a dtype, a NumPy type, a Python type or a name."""
    if spec is None:  # which NumPy would take for float64
        raise TypeError("expected a dtype, got None")
    if isinstance(spec, int):
        raise TypeError(f"expected a dtype, got {spec}; give a shape as one tuple, such as (2, 3)")
    dtype = np.dtype(spec) if spec is not float else float32
    if dtype not in ALL:
        raise TypeError(f"dtype {dtype} is not supported: use bool, an integer or a real type")
    return dtype


def as_python(value: Any) -> Any:
    """NumPy's scalars count as Python's. Anything else comes back as it is."""
    return value.item() if isinstance(value, np.generic) else value


@cache
def promote(*kinds: DType | type) -> DType:
    """NumPy's common type, except that float64 appears only if given.

    A Python type stands for a Python scalar, which adapts to the arrays around it.
    """
    arrays = {kind for kind in kinds if not isinstance(kind, type)}
    scalars = [_OF_PYTHON[kind] for kind in (float, int, bool) if any(k is kind for k in kinds)]
    if not arrays:
        return scalars[0]
    if bfloat16 in arrays:
        small = arrays <= {bfloat16, bool_, int8, uint8}
        return bfloat16 if small else promote(float32, *(arrays - {bfloat16}))
    common = np.result_type(*arrays)
    if common not in FLOATS and float32 in scalars:
        return float32
    if common == bool_ and int64 in scalars:
        return int64
    if common == float64 and float64 not in arrays:
        if not arrays & FLOATS and float32 not in scalars:
            raise TypeError("no integer type holds both uint64 and a signed type: cast one of them")
        return float32
    return common


def accumulator(dtype: DType) -> DType:
    """The type in which arithmetic on `dtype` is carried out."""
    return float32 if dtype in HALVES else dtype


def unsigned(itemsize: int) -> DType:
    return np.dtype(f"u{itemsize}")


def limits(dtype: DType) -> tuple[Any, Any]:
    """The least and the greatest value."""
    if dtype in FLOATS:
        return -np.inf, np.inf
    return (False, True) if dtype == bool_ else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def as_array(data: Any, dtype: DType | None) -> np.ndarray:
    """`np.asarray`, but rounding only once to bfloat16, as ml_dtypes before 0.7 does not."""
    if dtype != bfloat16 or (given := np.asarray(data)).dtype in (bfloat16, float32):
        return np.asarray(data, dtype)
    wide = np.asarray(data, np.longdouble if given.dtype in (int64, uint64) else float64)
    last_place = np.maximum(np.frexp(wide)[1], -125) - 8
    return np.asarray(np.ldexp(np.rint(np.ldexp(wide, -last_place)), last_place), float32).astype(
        dtype
    )


def to_bits(value: Number, dtype: DType) -> int:
    """A value's bit pattern. Constants are kept so, to tell -0.0 from 0.0 and match NaN to NaN."""
    if value == 0 and math.copysign(1, value) < 0:  # the cache would take it for 0.0
        return _bits.__wrapped__(value, dtype)
    return _bits(value, dtype)


@lru_cache(maxsize=1024, typed=True)
def _bits(value: Number, dtype: DType) -> int:
    with np.errstate(over="ignore"):
        return int.from_bytes(as_array(value, dtype).tobytes(), "little")


def from_bits(bits: int, dtype: DType) -> Any:
    return np.array(bits, unsigned(dtype.itemsize)).view(dtype).item()
