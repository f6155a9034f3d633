"""From a device's name to the device, which is opened at first use."""

from __future__ import annotations

import ctypes
import os
import re
from functools import cache
from typing import Any

from ..errors import DeviceError
from ..settings import settings
from .device import Device

_opened: dict[str, Device] = {}
_driver_process = 0  # the one that started the OpenCL drivers, whose threads a fork does not copy


def get_device(name: Any = None) -> Device:
    """The device called "cpu", "opencl" (the best) or "opencl:N". None gives the default."""
    name = settings.device if name is None else name
    if isinstance(name, Device):
        return name
    if not isinstance(name, str):
        raise TypeError(f"a device is named by a string, not by {type(name).__name__}")
    name = _own_opencl(settings.local_rank) if name == "opencl" else name
    # Threads that get here together each open one, and all use the first.
    return _opened.get(name) or _opened.setdefault(name, _open(name))


def opencl_devices() -> list[Any]:
    """Best first, which is how they are numbered."""
    from .opencl import find_devices

    global _driver_process
    _driver_process = _driver_process or os.getpid()
    if _is_forked():
        raise DeviceError("OpenCL was started before fork(), which it does not survive")
    return find_devices()


def _is_forked() -> bool:
    return _driver_process not in (0, os.getpid())


def _drain() -> None:
    """Dropping a copy that is in flight waits for it, and in a forked child it would never end."""
    if not _is_forked():
        for device in list(_opened.values()):
            device.synchronize()


def _abandon() -> None:
    """A child must not call the driver even to release things, as it would when it exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(list(_opened.values())))


os.register_at_fork(before=_drain, after_in_child=_abandon)


@cache
def _own_opencl(local_rank: int) -> str:
    from .opencl import is_gpu

    return f"opencl:{local_rank % max(sum(map(is_gpu, opencl_devices())), 1)}"


def _open(name: str) -> Device:
    if name == "cpu":
        from .cpu import CPU

        return CPU()
    if not re.fullmatch(r"opencl:(0|[1-9][0-9]*)", name):
        raise DeviceError(f"unknown device {name!r}: expected 'cpu', 'opencl' or 'opencl:N'")
    from .opencl import OpenCL

    found, number = opencl_devices(), int(name.partition(":")[2])
    if not found:
        raise DeviceError(
            "no OpenCL device was found: `lazygraph devices` says how to get a driver"
        )
    if number >= len(found):
        raise DeviceError(f"there is no {name}: the last OpenCL device is opencl:{len(found) - 1}")
    return OpenCL("opencl" if name == _own_opencl(settings.local_rank) else name, found[number])


def all_devices() -> tuple[Device, ...]:
    count = 0 if _is_forked() else len(opencl_devices())
    return get_device("cpu"), *(get_device(f"opencl:{n}") for n in range(count))


def best_device() -> Device:
    """A GPU if there is one, else the CPU."""
    from .opencl import is_gpu

    has_gpu = not _is_forked() and any(map(is_gpu, opencl_devices()))
    return get_device("opencl" if has_gpu else "cpu")
