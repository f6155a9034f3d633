"""OpenCL devices. Everything goes through one in-order queue."""

from __future__ import annotations

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyopencl as cl

from ..codegen.emitter import Code
from ..codegen.opencl.emitter import OpenCLEmitter
from ..codegen.opencl.nvidia import HIDDEN, NvidiaEmitter, revealed
from ..codegen.opencl.persistent import Persistent
from ..codegen.opencl.portable import PortableEmitter
from ..codegen.opencl.wrappers import ENTRY, SLAB_SHIFT, SLABS, handwritten
from ..errors import DeviceError
from ..lang.program import Native, Program
from ..lang.target import GPU_TILES, HOPPER_TILES, TENSOR_CORE_TILES, RegisterBlock, Target
from ..schedule.freelist import FreeList
from ..settings import settings
from .cache import Recent, on_disk
from .device import Buffer, Device, Kernel, Slab
from .error_words import ErrorWords
from .persistent import chain
from .staging import SLOT_BYTES, Staging
from .table import HEADER, Failures, rows

_FIRST_SLAB = 256 << 20
_MAX_GROUPS = 1 << 20
_PERSIST_AFTER = 3  # runs of a table
_UNKNOWN = -(1 << 63) + 1  # no word of a table
_ASYNC_BYTES = 1 << 20  # the largest upload that the host does not wait for
_EXPECTED_RUNS = 4  # after a result was read, so many more runs send theirs to the host unasked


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
    local = 226 << 10 if generation == 9 else device.local_mem_size
    tiles = HOPPER_TILES if generation == 9 else TENSOR_CORE_TILES
    return Target(
        tiles if generation >= 8 else GPU_TILES,
        threads=128,
        vector=4,
        block=RegisterBlock(8, 1),
        alignment=16,
        byte_rows=8,
        local_bytes=local,
        processors=device.max_compute_units,
        shuffles=generation >= 8,
        mma=generation >= 8,
        warpgroups=generation == 9,
    )


@dataclass
class _Launcher:
    kernel: Any
    groups: int = _MAX_GROUPS
    binding: int = -1  # which set of the device's buffers its arguments are


@dataclass
class _Replay:
    """A list of kernels that may be run again and again."""

    kernels: Sequence[Kernel]
    runs: int = 0
    launcher: _Launcher | None = None  # of one persistent kernel for them all
    appendix: Any = None  # to its table


class OpenCL(Device):
    compile_errors = (cl.RuntimeError,)
    is_asynchronous = True

    def __init__(self, name: str, device: Any, target: Target | None = None) -> None:
        super().__init__()
        self.name, self.description, self.device = name, device.name.strip(), device
        self.target, self.memory = target or target_of(device), device.global_mem_size
        self.is_gpu = is_gpu(device)
        self._context = cl.Context([device])
        self._queue = cl.CommandQueue(self._context)
        self._process = os.getpid()
        self._staging = Staging(self._queue)
        self._table, self._spare = self._words(8), self._words(8)
        self._sent = np.empty(0, np.int64)  # what the table holds
        self._errors = ErrorWords(self._queue, self._staging, 0)
        self._binding = 0
        self._bound: list[Slab] = []
        self._replays: Recent[_Replay] = Recent(256)
        self._persistent: Recent[_Launcher] = Recent(64)
        self._can_persist = target_of(device).tiles is HOPPER_TILES

    @property
    def queue(self) -> Any:
        if os.getpid() != self._process:
            raise DeviceError(f"{self} was opened before fork(), which OpenCL does not survive")
        return self._queue

    def emitter(self) -> OpenCLEmitter:
        return (NvidiaEmitter if target_of(self.device).mma else PortableEmitter)(self.is_gpu)

    def wrap(self, program: Native) -> Code:
        if program.threads > (most := self.device.max_work_group_size):
            raise DeviceError(f"{program} asks for {program.threads} threads and {self} has {most}")
        return handwritten(program)

    def load(self, program: Program, code: Code) -> Kernel:
        if code.scratch > self.target.local_bytes:
            raise DeviceError(
                f"a kernel needs {code.scratch:,} bytes of local memory and {self} has "
                f"{self.target.local_bytes:,}; use smaller tiles"
            )
        launcher = self._build(code.source)
        if program.parts.prologue:
            launcher.groups = 8 * self.device.max_compute_units  # each repeats the prologue
        return Kernel(program, code, launcher)

    def _build(self, source: str) -> _Launcher:
        device, context = self.device, self.queue.context
        rounds = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        options = ["-w", *["-cl-fp32-correctly-rounded-divide-sqrt"] * bool(rounds)]

        def build(*given: Any) -> Any:
            with warnings.catch_warnings(action="ignore", category=cl.CompilerWarning):
                return cl.Program(context, *given).build(options, cache_dir=False)

        if self.is_gpu:
            key = f"{device.name} {device.driver_version} {options} {source}"
            binary = on_disk(key, lambda: build(source).binaries[0])
            program = build([device], [revealed(binary) if HIDDEN in source else binary])
        else:
            program = build(source)  # PoCL has a cache, and compiles twice to give a binary
        return _Launcher(cl.Kernel(program, ENTRY))

    def new_slab(self, nbytes: int) -> Slab | None:
        """Sizes double, since each slab is an argument of every kernel and there can be few."""
        free = set(range(SLABS)) - {slab.address >> SLAB_SHIFT for slab in self.slabs}
        held = sum(slab.free.size for slab in self.slabs)
        limit = min(self.device.max_mem_alloc_size, self.memory - held)
        for size in (min(max(nbytes, held, _FIRST_SLAB), limit), nbytes):
            if free and nbytes <= size <= limit:
                try:
                    memory = cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, size)
                    # Drivers allocate, and so fail, only at first use.
                    cl.enqueue_copy(self.queue, memory, np.zeros(1))
                except cl.MemoryError:
                    continue
                return Slab(memory, min(free) << SLAB_SHIFT, FreeList(size))
        return None

    def _write(self, memory: Any, data: np.ndarray, offset: int) -> None:
        if data.nbytes <= _ASYNC_BYTES:
            self._staging.write(self.queue, memory, offset, data)
        else:
            raw = np.ascontiguousarray(data).reshape(-1).view(np.uint8)
            cl.enqueue_copy(self.queue, memory, raw, dst_offset=offset)

    def upload(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        buffer.status.copy = None
        if data.nbytes:
            self._write(buffer.slab.memory, data, buffer.offset + offset)

    def expect_download(self, buffer: Buffer) -> None:
        if 0 < buffer.nbytes <= SLOT_BYTES:
            self._errors.send()  # which say whether it is spoilt
            place = (buffer.slab.memory, buffer.offset, buffer.nbytes)
            buffer.status.copy = self._staging.read(self.queue, *place, np.copy)
            self.queue.flush()

    def download(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        queue, status = self.queue, buffer.status
        if status.demand:
            status.demand.runs = _EXPECTED_RUNS
        if status.copy:
            return status.copy.result()[offset : offset + nbytes]
        data = np.empty(nbytes, np.uint8)
        if nbytes:
            cl.enqueue_copy(queue, data, buffer.slab.memory, src_offset=buffer.offset + offset)
        return data

    def _send(self, table: np.ndarray) -> None:
        """Only what has changed, since a copy between two kernels holds up the second."""
        if len(table) > len(self._sent) or self._bound != self.slabs:
            self._sent = np.full(max(2 * len(table), len(self._sent)), _UNKNOWN, np.int64)
            self._table = self._words(self._sent.nbytes)
            self._errors.send()
            self._errors = ErrorWords(self.queue, self._staging, len(self._sent))
            self._bound, self._binding = list(self.slabs), self._binding + 1
        stale = self._sent[: len(table)] != table
        if stale[first := stale.argmax()]:
            part = slice(first, len(table) - stale[::-1].argmax())
            self._sent[part] = _UNKNOWN  # should the write be interrupted
            self._write(self._table, table[part], 8 * int(first))
            self._sent[part] = table[part]

    def _launch(
        self, queue: Any, kernels: Sequence[Kernel], table: np.ndarray, first_error: int
    ) -> list[Any]:
        """Arguments stay bound. A launch's global offsets give its record and its error word."""
        events, enqueue = [], cl.enqueue_nd_range_kernel
        for row, (kernel, (at, tasks)) in enumerate(zip(kernels, rows(table.tolist()))):
            launcher, threads = kernel.handle, kernel.code.threads
            if launcher.binding != self._binding:
                self._bind(launcher)
            size = min(tasks or 1, launcher.groups) * threads
            offsets = at + HEADER, first_error + row
            events.append(enqueue(queue, launcher.kernel, (size, 1), (threads, 1), offsets))
        return events

    def _words(self, nbytes: int) -> Any:
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)

    def _bind(self, launcher: _Launcher) -> None:
        slabs = {slab.address >> SLAB_SHIFT: slab.memory for slab in self.slabs}
        arguments = *map(slabs.get, range(SLABS)), self._table, self._errors.memory
        for number, argument in enumerate(arguments):
            launcher.kernel.set_arg(number, argument)
        launcher.binding = self._binding

    def _replay(self, kernels: Sequence[Kernel], table: np.ndarray) -> _Replay:
        """A persistent kernel is slow to build, so it waits until a table has run a few times."""
        replay = self._replays.get(id(kernels), lambda: _Replay(kernels))
        replay.runs += 1
        if replay.runs == _PERSIST_AFTER:
            units = self.device.max_compute_units
            if program := chain(self, kernels, table, units):
                source, replay.appendix = program.source, program.appendix
                replay.launcher = self._persistent.get(source, lambda: self._build(source))
        return replay

    def run(self, kernels: Sequence[Kernel], table: np.ndarray, can_fail: bool) -> Failures:
        replay = self._replay(kernels, table) if self._can_persist and settings.persistent else None
        launcher = replay.launcher if replay else None
        self._send(np.concatenate([table, replay.appendix]) if replay and launcher else table)
        first_error = self._errors.make_room(len(kernels)) if can_fail else 0
        if launcher:
            if launcher.binding != self._binding:
                self._bind(launcher)
            threads = Persistent.threads
            sizes = (self.device.max_compute_units * threads,), (threads,)
            cl.enqueue_nd_range_kernel(self.queue, launcher.kernel, *sizes, (first_error,))
        else:
            self._launch(self.queue, kernels, table, first_error)
        self.queue.flush()
        return self._errors.take(len(kernels)) if can_fail else []

    def time(self, kernels: Sequence[Kernel], table: np.ndarray) -> tuple[Failures, list[float]]:
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        timed = cl.CommandQueue(self.queue.context, properties=profiling)
        self._send(table)
        first_error = self._errors.make_room(len(kernels))
        self.synchronize()
        # An idle GPU takes up to 25 µs to wake, which would count as the first kernel's.
        cl.enqueue_fill_buffer(timed, self._spare, np.zeros(1), 0, 8)
        events = self._launch(timed, kernels, table, first_error)
        timed.finish()
        seconds = [(event.profile.end - event.profile.start) * 1e-9 for event in events]
        return self._errors.take(len(kernels)), seconds

    def synchronize(self) -> None:
        self.queue.finish()
