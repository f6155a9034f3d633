"""Host memory that the CPU uses where it lies."""

from __future__ import annotations

import numpy as np

from ..schedule.freelist import FreeList, padded
from .device import Buffer, Device, Slab


def host_buffer(device: Device, array: np.ndarray) -> Buffer:
    """The array is a slab of its own, which the device never allocates from."""
    slab = Slab(array.reshape(-1).view(np.uint8), array.ctypes.data, FreeList(padded(array.nbytes)))
    slab.free.take(slab.free.size)
    return Buffer(device, slab, 0, array.nbytes)
