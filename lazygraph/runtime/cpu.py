"""The CPU: memory on huge pages, kernels from LLVM, and a pool of native threads."""

from __future__ import annotations

import json
import mmap
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple

import numpy as np

from ..codegen.emitter import Code
from ..codegen.llvm import handwritten
from ..codegen.llvm.emitter import LLVMEmitter
from ..codegen.llvm.function import ENTRY
from ..codegen.llvm.machine import Machine
from ..ir.integers import round_up
from ..lang.program import Native, Program
from ..schedule.freelist import FreeList
from ..settings import settings
from . import quotas
from .cache import COMPILER, on_disk
from .device import Buffer, Device, Kernel, Slab
from .native import load_native
from .pool import finish, pool
from .status import Written
from .table import Failures, rows

_SLAB_BYTES = 256 << 20
_HUGE_PAGE = 2 << 20


class CPU(Device):
    compile_errors = (RuntimeError,)

    def __init__(self, machine: Machine | None = None) -> None:
        super().__init__()
        self.machine = machine or Machine.host()
        self.name, self.description, self.target = "cpu", self.machine.cpu, self.machine.target
        self.memory = quotas.memory()
        self._scratch = 0  # the most that any kernel needs

    def emitter(self) -> LLVMEmitter:
        return LLVMEmitter(self.machine)

    def generate(self, program: Program) -> Code:
        """Lowering takes as long as LLVM does, so its result is kept too."""
        key = f"{COMPILER} {self.machine} {self.target} {program.text}"
        anew = super().generate
        return Code(*json.loads(on_disk(key, lambda: json.dumps(astuple(anew(program))).encode())))

    def wrap(self, program: Native) -> Code:
        return handwritten.wrap(program)

    def load(self, program: Program, code: Code) -> Kernel:
        library = load_native(self.machine, code.source, ENTRY)
        self._scratch = max(self._scratch, code.scratch)
        return Kernel(program, code, library, library[ENTRY])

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
        finish()  # the memory may be what an unfinished run has just freed
        self.download(buffer, offset, data.nbytes).view(data.dtype).reshape(data.shape)[...] = data

    def download(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        finish(buffer.status)
        return buffer.slab.memory[buffer.offset + offset :][:nbytes]

    def run(self, kernels: Sequence[Kernel], table: np.ndarray, can_fail: bool) -> Failures:
        errors = np.zeros(len(kernels), np.int32) if can_fail else None
        pool(settings.threads).run(table, len(kernels), errors, self._scratch)
        return [] if errors is None else errors.nonzero()[0].tolist()

    def start(self, kernels: Sequence[Kernel], table: np.ndarray, written: Written) -> Failures:
        """Like `run`, but the workers go on with it after this returns."""
        needs = kernels, [slab.memory for slab in self.slabs]
        return pool(settings.threads).start(table, len(kernels), self._scratch, written, needs)

    def time(self, kernels: Sequence[Kernel], table: np.ndarray) -> tuple[Failures, list[float]]:
        workers, errors, seconds = pool(settings.threads), np.zeros(len(kernels), np.int32), []
        finish()  # or the first row would be charged for it
        for number, (at, _) in enumerate(rows(table.tolist())):
            began = time.perf_counter()
            workers.run(table[at:], 1, errors[number:], self._scratch)
            seconds.append(time.perf_counter() - began)
        return errors.nonzero()[0].tolist(), seconds

    def synchronize(self) -> None:
        finish()
