"""Host memory that the CPU uses where it lies."""

from __future__ import annotations

import weakref

import numpy as np

from ..schedule.freelist import FreeList, padded
from .device import Buffer, Device, Slab
from .status import Status

shared: weakref.WeakSet[Status] = weakref.WeakSet()  # no run on these is left unfinished


def lent(buffer: Buffer) -> Buffer:
    """Note that the host may touch it unannounced from now on."""
    shared.add(buffer.status)
    return buffer


def host_buffer(device: Device, array: np.ndarray) -> Buffer:
    """The array is a slab of its own, which the device never allocates from."""
    slab = Slab(array.reshape(-1).view(np.uint8), array.ctypes.data, FreeList(padded(array.nbytes)))
    slab.free.take(slab.free.size)
    return lent(Buffer(device, slab, 0, array.nbytes))


class _Owner:
    """The base of an array, which keeps the buffer's memory from being reused."""

    def __init__(self, buffer: Buffer) -> None:
        self.buffer = buffer
        memory = buffer.slab.memory[buffer.offset :][: buffer.nbytes]
        self.__array_interface__ = memory.__array_interface__


def host_array(buffer: Buffer) -> np.ndarray:
    """The bytes of a CPU's buffer, where they lie."""
    buffer.device.synchronize()
    return np.asarray(_Owner(buffer))
