"""Sharing the CPU's memory with other array libraries, by way of NumPy's DLPack.

NumPy has no bfloat16, so that travels through it as uint16.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from ..ir import dtypes
from ..runtime.devices import get_device
from ..runtime.sharing import host_array, lent
from . import creation
from .core import host
from .core.evaluate import lock
from .core.storage import tracing
from .tensor import Tensor

_CPU, _OPENCL = (1, 0), 4  # as dlpack.h numbers devices
_UNSIGNED, _BFLOAT = 1, 4  # and types
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # of DLTensor.dtype in each capsule

_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    name = _name(capsule)
    return ctypes.c_uint8.from_address(_pointer(capsule, name) + _TYPE_OFFSETS[name])


def device_of(x: Tensor) -> tuple[int, int]:
    return _CPU if x.device.name == "cpu" else (_OPENCL, int(x.device.name.partition(":")[2] or 0))


def export(x: Tensor, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    if tuple(dl_device or device_of(x)) != _CPU:
        raise BufferError("DLPack: only the CPU's memory is exported; use to_device('cpu') first")
    host.check_constant("DLPack", x)
    can_share = device_of(x) == _CPU and x._packing is None and not tracing.is_active
    if copy is False and not can_share:
        raise BufferError("DLPack: only a plain tensor on the CPU, outside any trace, is shared")
    is_reversed = min(x._view.strides, default=0) < 0  # on which PyTorch ends the process
    shares = can_share and x.size and (copy is False or not is_reversed)
    array = _shared(x) if shares else x.numpy()
    is_bfloat = x.dtype == dtypes.bfloat16
    capsule = (array.view(dtypes.uint16) if is_bfloat else array).__dlpack__(
        stream=stream, max_version=max_version, copy=copy
    )
    if is_bfloat:
        _type_code(capsule).value = _BFLOAT
    return capsule


def _shared(x: Tensor) -> np.ndarray:
    with lock:
        storage = x._storage.use()
        storage.claim()  # what was built before now must not see the consumer's writes
        host.report_faults([storage.state])
        return host.laid_over(x, host_array(lent(storage.state.buffer)), 0)


class _Producer:
    """Another library's array, as NumPy can take it."""

    def __init__(self, array: Any) -> None:
        self.array, self.is_bfloat = array, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.array.__dlpack__(**options)
        if (code := _type_code(capsule)).value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Tensor:
    """A tensor on the same memory if that is writable and C-contiguous, and else a copy."""
    if isinstance(x, Tensor):
        return creation.asarray(x, None, device, copy)
    producer, is_here = _Producer(x), x.__dlpack_device__()[0] == _CPU[0]
    array = np.from_dlpack(producer, device=None if is_here else "cpu", copy=None if copy else copy)
    array = array.view(dtypes.bfloat16) if producer.is_bfloat else array
    device = get_device(device or "cpu")
    if copy is None and creation.can_share(array, device):
        copy = False
    return creation.asarray(array, None, device, copy)
