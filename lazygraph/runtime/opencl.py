"""OpenCL devices. Everything goes through one in-order queue."""

from __future__ import annotations

import os
import struct
import warnings
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ..codegen.emitter import Code
from ..codegen.opencl.emitter import ENTRY, SLAB_SHIFT, SLABS, OpenCLEmitter
from ..codegen.opencl.nvidia import NvidiaEmitter
from ..errors import DeviceError
from ..lang.target import GPU_TILES, HOPPER_TILES, TENSOR_CORE_TILES, Target
from ..schedule.freelist import FreeList
from .cache import on_disk
from .device import HEADER, Buffer, Device, Kernel, Slab, rows

_FIRST_SLAB = 256 << 20
_MAX_GROUPS = 1 << 20
_MAX_UPLOADS = 64  # in flight, each with its own copy of the data
_ASYNC_BYTES = 1 << 20
_pack = struct.Struct("i").pack


def is_gpu(device: Any) -> bool:
    return bool(device.type & cl.device_type.GPU)


def find_devices() -> list[Any]:
    """Best first: GPUs before the rest, then the larger."""
    try:
        platforms = cl.get_platforms()
    except cl.LogicError:  # no driver at all
        return []
    found = [device for platform in platforms for device in platform.get_devices()]
    return sorted(found, key=lambda d: (not is_gpu(d), -d.max_compute_units))


def target_of(device: Any) -> Target:
    nvidia = "cl_nv_device_attribute_query" in device.extensions
    generation = device.compute_capability_major_nv if nvidia else 0
    # Hopper's driver reports 48 KB of local memory, but grants a static array all that there is.
    tiles, local = (
        (HOPPER_TILES, 224 << 10) if generation == 9 else (TENSOR_CORE_TILES, device.local_mem_size)
    )
    return Target(
        tiles if generation >= 8 else GPU_TILES,
        threads=128,
        vector=4,
        block=(8, 1),
        alignment=16,
        local_bytes=local,
        shuffles=generation >= 8,
        mma=generation >= 8,
    )


@dataclass
class _Launcher:
    kernel: Any
    binding: int = -1  # which set of the device's buffers its arguments are


class OpenCL(Device):
    def __init__(self, name: str, device: Any, target: Target | None = None) -> None:
        super().__init__()
        self.name, self.description, self.device = name, device.name.strip(), device
        self.target, self.memory = target or target_of(device), device.global_mem_size
        self.is_gpu = is_gpu(device)
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        self._process = os.getpid()
        self._uploads: deque[Any] = deque(maxlen=_MAX_UPLOADS)  # dropping one waits for it
        self._table = self._errors = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, 8)
        self._binding = 0
        self._bound: list[Slab] = []

    @property
    def queue(self) -> Any:
        if os.getpid() != self._process:
            raise DeviceError(f"{self} was opened before fork(), which OpenCL does not survive")
        return self._queue

    def emitter(self) -> OpenCLEmitter:
        return (NvidiaEmitter if target_of(self.device).mma else OpenCLEmitter)(unrolls=self.is_gpu)

    def load(self, code: Code) -> Kernel:
        device, context = self.device, self.queue.context
        if code.scratch > self.target.local_bytes:
            raise DeviceError(
                f"a kernel needs {code.scratch:,} bytes of local memory and {self} has "
                f"{self.target.local_bytes:,}; use smaller tiles"
            )
        rounds = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds)]

        def build(*source: Any) -> Any:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                return cl.Program(context, *source).build(options, cache_dir=False)

        if self.is_gpu:
            key = f"{device.name} {device.driver_version} {options} {code.source}"
            program = build([device], [on_disk(key, lambda: build(code.source).binaries[0])])
        else:
            program = build(code.source)  # PoCL has a cache, and compiles twice to give a binary
        return Kernel(code, _Launcher(cl.Kernel(program, ENTRY)))

    def new_slab(self, nbytes: int) -> Slab | None:
        """Sizes double, since a kernel has an argument for each slab and there can be only a few."""
        free = set(range(SLABS)) - {slab.address >> SLAB_SHIFT for slab in self.slabs}
        held = sum(slab.free.size for slab in self.slabs)
        limit = min(self.device.max_mem_alloc_size, self.memory - held)
        for size in (min(max(nbytes, held, _FIRST_SLAB), limit), nbytes):
            if free and nbytes <= size <= limit:
                try:
                    memory = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
                    cl.enqueue_copy(
                        self.queue, memory, np.zeros(1)
                    )  # drivers allocate at first use
                except cl.MemoryError:
                    continue
                return Slab(memory, min(free) << SLAB_SHIFT, FreeList(size))
        return None

    def _write(self, memory: Any, data: np.ndarray, offset: int) -> None:
        wait = data.nbytes > _ASYNC_BYTES
        raw = np.array(data, order="C", copy=None if wait else True).reshape(-1).view(np.uint8)
        event = cl.enqueue_copy(self.queue, memory, raw, dst_offset=offset, is_blocking=wait)
        if not wait:
            self._uploads.append(event)

    def upload(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        if data.nbytes:
            self._write(buffer.slab.memory, data, buffer.offset + offset)

    def download(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            cl.enqueue_copy(self.queue, data, buffer.slab.memory, src_offset=buffer.offset + offset)
        return data

    def _launch(
        self, queue: Any, kernels: Sequence[Kernel], table: np.ndarray, checked: bool
    ) -> list[Any]:
        if table.nbytes > self._table.size or self._bound != self.slabs:
            size = max(2 * table.nbytes, self._table.size)
            self._table, self._errors = (
                cl.Buffer(self._context, cl.mem_flags.READ_WRITE, size) for _ in range(2)
            )
            self._bound, self._binding = list(self.slabs), self._binding + 1
        self._write(self._table, table, 0)
        if checked:
            self._write(self._errors, np.zeros(len(kernels), np.int32), 0)
        if queue is not self._queue:
            self.synchronize()
        events, enqueue = [], cl.enqueue_nd_range_kernel
        for number, (kernel, (at, tasks)) in enumerate(zip(kernels, rows(table.tolist()))):
            launcher, threads = kernel.handle, kernel.code.threads
            if launcher.binding != self._binding:
                self._bind(launcher)
            launcher.kernel.set_arg(SLABS + 2, _pack(at + HEADER))
            if checked:
                launcher.kernel.set_arg(SLABS + 3, _pack(number))
            events.append(
                enqueue(
                    queue, launcher.kernel, (min(tasks or 1, _MAX_GROUPS) * threads,), (threads,)
                )
            )
        return events

    def _bind(self, launcher: _Launcher) -> None:
        slabs = {slab.address >> SLAB_SHIFT: slab.memory for slab in self.slabs}
        arguments = [*map(slabs.get, range(SLABS)), self._table, self._errors, _pack(0), _pack(0)]
        for number, argument in enumerate(arguments):
            launcher.kernel.set_arg(number, argument)
        launcher.binding = self._binding

    def _failures(self, count: int) -> list[int]:
        errors = np.empty(count, np.int32)
        cl.enqueue_copy(self.queue, errors, self._errors)
        return errors.nonzero()[0].tolist()

    def run(self, kernels: Sequence[Kernel], table: np.ndarray, checked: bool) -> list[int]:
        self._launch(self.queue, kernels, table, checked)
        return self._failures(len(kernels)) if checked else []

    def time(self, kernels: Sequence[Kernel], table: np.ndarray) -> tuple[list[int], list[float]]:
        timed = cl.CommandQueue(
            self._context, properties=cl.command_queue_properties.PROFILING_ENABLE
        )
        events = self._launch(timed, kernels, table, checked=True)
        timed.finish()
        return self._failures(len(kernels)), [
            (e.profile.end - e.profile.start) * 1e-9 for e in events
        ]

    def synchronize(self) -> None:
        self.queue.finish()
