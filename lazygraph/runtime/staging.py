"""Small copies between the host and an OpenCL device, which the host does not wait for.

Drivers copy in the background only to and from pinned memory, so these go through a ring of pinned
slots. Taking a slot waits for its last copy, which also bounds how far the host runs ahead.

The shortest writes are the exception. From ordinary memory, NVIDIA's driver puts one between two
kernels in 2 µs, where a pinned one takes 9.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import pyopencl as cl

from .status import Later

T = TypeVar("T")
SLOT_BYTES = 256 << 10
_SLOTS = 64
_INLINE_BYTES = 32 << 10


class _Copy(Later[T]):
    def __init__(self, event: Any, staged: np.ndarray, unpack: Callable[[np.ndarray], T]) -> None:
        self._event, self._staged, self._unpack = event, staged, unpack
        self._results: list[T] = []

    @property
    def is_ready(self) -> bool:
        return self._event.command_execution_status <= cl.command_execution_status.COMPLETE

    def result(self) -> T:
        if not self._results:
            self._event.wait()
            self._results.append(self._unpack(self._staged))
        return self._results[0]


class Staging:
    def __init__(self, queue: Any) -> None:
        size, access = _SLOTS * SLOT_BYTES, cl.map_flags.READ | cl.map_flags.WRITE
        pinned = cl.Buffer(queue.context, cl.mem_flags.ALLOC_HOST_PTR, size)
        self._slots, _ = cl.enqueue_map_buffer(queue, pinned, access, 0, (_SLOTS, SLOT_BYTES), "u1")
        self._copies: dict[int, _Copy[Any]] = {}  # the last in each slot
        self._slot = 0

    def _take(self, nbytes: int, pinned: bool = True) -> np.ndarray:
        self._slot = (self._slot + 1) % _SLOTS
        if self._slot in self._copies:
            self._copies[self._slot].result()
        fits = pinned and nbytes <= SLOT_BYTES
        return self._slots[self._slot, :nbytes] if fits else np.empty(nbytes, np.uint8)

    def write(self, queue: Any, memory: Any, offset: int, data: np.ndarray) -> None:
        staged = self._take(data.nbytes, pinned=data.nbytes > _INLINE_BYTES)
        staged.view(data.dtype).reshape(data.shape)[...] = data
        event = cl.enqueue_copy(queue, memory, staged, dst_offset=offset, is_blocking=False)
        self._copies[self._slot] = _Copy(event, staged, len)

    def read(
        self, queue: Any, memory: Any, offset: int, nbytes: int, unpack: Callable[[np.ndarray], T]
    ) -> Later[T]:
        """`unpack` gets the bytes, and must not keep them."""
        staged = self._take(nbytes)
        event = cl.enqueue_copy(queue, staged, memory, src_offset=offset, is_blocking=False)
        self._copies[self._slot] = copy = _Copy(event, staged, unpack)
        return copy
