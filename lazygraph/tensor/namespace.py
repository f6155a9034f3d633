"""What the Array API standard lets a program ask about dtypes and devices."""

from __future__ import annotations

from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ..ir import dtypes
from ..ir.dtypes import DType
from ..runtime.device import Device
from ..runtime.devices import all_devices, get_device
from . import shapes
from .tensor import Tensor

VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")

_KINDS: dict[str, frozenset[DType]] = {
    "bool": frozenset({dtypes.bool_}),
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGERS,
    "real floating": dtypes.FLOATS,
    "complex floating": frozenset(),
    "numeric": dtypes.INTEGERS | dtypes.FLOATS,
}


class FloatInfo(NamedTuple):
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    dtype: DType


class IntegerInfo(NamedTuple):
    bits: int
    max: int
    min: int
    dtype: DType


def _dtype_of(name: str, given: Any, kind: str | None = None) -> DType:
    dtype = dtypes.as_dtype(given.dtype if isinstance(given, Tensor | np.ndarray) else given)
    if kind and dtype not in _KINDS[kind]:
        raise ValueError(f"{name}: expected a dtype that is {kind}, got {dtype}")
    return dtype


def finfo(type: Any, /) -> FloatInfo:
    dtype = _dtype_of("finfo", type, "real floating")
    info = ml_dtypes.finfo(dtype)
    eps, greatest, smallest = float(info.eps), float(info.max), float(info.smallest_normal)
    return FloatInfo(info.bits, eps, greatest, -greatest, smallest, dtype)


def iinfo(type: Any, /) -> IntegerInfo:
    dtype = _dtype_of("iinfo", type, "integral")
    least, greatest = dtypes.limits(dtype)
    return IntegerInfo(8 * dtype.itemsize, greatest, least, dtype)


def can_cast(from_: Any, to: Any, /) -> bool:
    """By NumPy's rule for safe casts."""
    return np.can_cast(_dtype_of("can_cast", from_), dtypes.as_dtype(to))


def isdtype(dtype: Any, kind: Any) -> bool:
    if isinstance(kind, tuple):
        return any([isdtype(dtype, one) for one in kind])  # noqa: C419  (so that all are checked)
    if isinstance(kind, str) and kind not in _KINDS:
        raise ValueError(f"isdtype: a kind must be one of {', '.join(_KINDS)}, got {kind!r}")
    return dtypes.as_dtype(dtype) in (
        _KINDS[kind] if isinstance(kind, str) else {dtypes.as_dtype(kind)}
    )


class NamespaceInfo:
    def capabilities(self) -> dict[str, Any]:
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": shapes.MAX_RANK,
        }

    def default_device(self) -> Device:
        return get_device()

    def devices(self) -> tuple[Device, ...]:
        return all_devices()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        return {"real floating": dtypes.float32, "integral": dtypes.int64, "indexing": dtypes.int64}

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard has no half types, so they are not listed."""
        standard = sorted(dtypes.ALL - dtypes.HALVES, key=lambda dtype: dtype.num)
        return {str(dtype): dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    return NamespaceInfo()
