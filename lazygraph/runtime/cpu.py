"""The CPU: memory on huge pages, kernels from LLVM, and a pool of native threads."""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import numpy as np

from ..codegen.emitter import Code
from ..codegen.llvm.emitter import ENTRY, LLVMEmitter
from ..codegen.llvm.machine import Machine, link
from ..ir.integers import round_up
from ..schedule.freelist import FreeList
from ..settings import settings
from .cache import on_disk
from .device import Buffer, Device, Kernel, Slab, rows
from .pool_code import FIELD_WORDS, FIELDS, pool_source

_SLAB_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20


def default_threads() -> int:
    """As many as the affinity mask and the cgroup's quota allow."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    with suppress(OSError, ValueError):  # no cgroup, or a quota of "max"
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cores = min(cores, math.ceil(quota / period))
    return cores


def _compiled(machine: Machine, source: str) -> bytes:
    return on_disk(f"{llvmlite.__version__} {machine} {source}", lambda: machine.compile(source))


class _Pool:
    def __init__(self, threads: int) -> None:
        machine = Machine.host()
        library = link(_compiled(machine, pool_source(machine.triple)), "run", "serve")
        self.run = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(library["run"])
        self.state = np.zeros((len(FIELDS), FIELD_WORDS), np.int64)
        self.address, self.threads = self.state.ctypes.data, threads
        self.scratch = np.empty(0, np.uint8)
        self.state[FIELDS.index("threads"), 0] = threads
        # The workers outlive the interpreter's shutdown, and so must their code and their state.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((library, self.state)))

        def pointer(address: int) -> ctypes.c_void_p:
            return ctypes.c_void_p(address)

        libc = ctypes.CDLL(None)
        libc.pthread_mutex_init(pointer(self.state[FIELDS.index("mutex")].ctypes.data), None)
        libc.pthread_cond_init(pointer(self.state[FIELDS.index("condition")].ctypes.data), None)
        for _ in range(threads - 1):
            handle = ctypes.byref(ctypes.c_void_p())
            if code := libc.pthread_create(
                handle, None, pointer(library["serve"]), pointer(self.address)
            ):
                raise OSError(code, f"cannot start {threads} threads: {os.strerror(code)}")
        self.scratch_bytes = -1

    def reserve(self, nbytes: int) -> None:
        if nbytes > self.scratch_bytes:
            self.scratch_bytes = round_up(nbytes, mmap.PAGESIZE)
            self.scratch = np.zeros(self.scratch_bytes * self.threads + mmap.PAGESIZE, np.uint8)
            self.state[FIELDS.index("scratch"), 0] = round_up(
                self.scratch.ctypes.data, mmap.PAGESIZE
            )
            self.state[FIELDS.index("scratch_bytes"), 0] = self.scratch_bytes


@cache
def _pool(threads: int) -> _Pool:
    return _Pool(threads or default_threads())


os.register_at_fork(after_in_child=_pool.cache_clear)


class CPU(Device):
    def __init__(self, machine: Machine | None = None) -> None:
        super().__init__()
        self.machine = machine or Machine.host()
        self.name, self.description, self.target = "cpu", self.machine.cpu, self.machine.target
        self.memory = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self._scratch = 0  # the most that any kernel needs

    def emitter(self) -> LLVMEmitter:
        return LLVMEmitter(self.machine)

    def load(self, code: Code) -> Kernel:
        library = link(_compiled(self.machine, code.source), ENTRY)
        self._scratch = max(self._scratch, code.scratch)
        return Kernel(code, library, library[ENTRY])

    def new_slab(self, nbytes: int) -> Slab | None:
        size = round_up(max(nbytes, _SLAB_BYTES), _HUGE_PAGE)
        try:
            mapping = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError:
            return None
        with suppress(AttributeError, OSError):  # not every system has huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(mapping, np.uint8)
        memory = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
        return Slab(memory, memory.ctypes.data, FreeList(size))

    def upload(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        self.download(buffer, offset, data.nbytes).view(data.dtype).reshape(data.shape)[...] = data

    def download(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        return buffer.slab.memory[buffer.offset + offset :][:nbytes]

    def run(self, kernels: Sequence[Kernel], table: np.ndarray, checked: bool) -> list[int]:
        pool = _pool(settings.threads)
        pool.reserve(self._scratch)
        errors: Any = np.zeros(len(kernels), np.int32) if checked else None
        share = len(kernels) > 1 or table[1] > 1
        pool.run(
            pool.address,
            table.ctypes.data,
            len(kernels),
            errors.ctypes.data if checked else 0,
            int(share),
        )
        return errors.nonzero()[0].tolist() if checked else []

    def time(self, kernels: Sequence[Kernel], table: np.ndarray) -> tuple[list[int], list[float]]:
        pool = _pool(settings.threads)
        pool.reserve(self._scratch)
        errors, seconds = np.zeros(len(kernels), np.int32), []
        for number, (at, _) in enumerate(rows(table.tolist())):
            arguments = pool.address, table[at:].ctypes.data, 1, errors[number:].ctypes.data, 1
            began = time.perf_counter()
            pool.run(*arguments)
            seconds.append(time.perf_counter() - began)
        return errors.nonzero()[0].tolist(), seconds

    def synchronize(self) -> None:
        """A run is over when it returns."""
