"""What every device has: buffers carved out of a few slabs, and compiled kernels."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..codegen.emitter import Code, Emitter
from ..codegen.lower import lower
from ..errors import KernelError
from ..lang.program import Native, Program
from ..lang.target import Target
from ..schedule.freelist import FreeList, padded
from ..settings import settings
from .cache import Recent
from .interrupts import Uninterrupted
from .status import Status
from .table import Failures

_SMALL_BYTES = 4 << 20
_SPARE_BYTES = 1 << 30  # of empty slabs that are kept, since fresh memory is slow to touch


@dataclass(eq=False)
class Slab:
    """One large allocation from the system or the driver."""

    memory: Any
    address: int
    free: FreeList


class Buffer:
    __slots__ = ("address", "device", "nbytes", "offset", "slab", "status")

    def __init__(self, device: Device, slab: Slab, offset: int, nbytes: int) -> None:
        self.device, self.slab, self.offset, self.nbytes = device, slab, offset, nbytes
        self.address = slab.address + offset
        self.status = Status()

    def __del__(self) -> None:
        # This can run in the middle of an allocation, so it only leaves a note for the next one.
        self.device.released.append((self.slab, self.offset, self.nbytes))


@dataclass
class Kernel:
    program: Program
    code: Code
    handle: Any  # what keeps it loaded
    entry: int = 0  # its function's address, on a CPU


class Device(ABC):
    name: str
    description: str
    target: Target
    memory: int  # bytes
    compile_errors: tuple[type[Exception], ...]
    is_asynchronous = False  # `run` returns before the work is over

    def __init__(self) -> None:
        self.slabs: list[Slab] = []
        self.released: deque[tuple[Slab, int, int]] = deque()  # each with an offset and a size
        self._kernels: Recent[Kernel] = Recent(1024)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        """By name. Its attributes hold the memory of every tensor in the process."""
        from .devices import get_device

        return get_device, (self.name,)

    def __deepcopy__(self, memo: Any) -> Device:
        return self

    def allocate(self, nbytes: int) -> Buffer:
        """Work runs in the order it was queued, so memory can be reused as soon as it is freed."""
        # A loop asks for what it has just freed, and next to a small buffer the free list is slow.
        if self.released and nbytes <= _SMALL_BYTES and not settings.poison:
            slab, offset, size = note = self.released.pop()
            if size == nbytes and slab in self.slabs:
                return Buffer(self, slab, offset, nbytes)
            self.released.append(note)
        with Uninterrupted():  # Ctrl-C would leave a free list torn
            return self._carve(nbytes)

    def _carve(self, nbytes: int) -> Buffer:
        while self.released:
            slab, offset, size = self.released.pop()
            slab.free.give(offset, padded(size))
            if not slab.free.used:
                self.drop_empty_slabs(_SPARE_BYTES)
        for slab in self.slabs:
            if (start := slab.free.take(padded(nbytes))) is not None:
                break
        else:
            slab = self._add_slab(nbytes)
            start = slab.free.take(padded(nbytes))
        buffer = Buffer(self, slab, start or 0, nbytes)
        if settings.poison:
            self.upload(buffer, np.full(nbytes, 0xFF, np.uint8))
        return buffer

    def _add_slab(self, nbytes: int) -> Slab:
        self.drop_empty_slabs(0)
        used = sum(slab.free.used for slab in self.slabs)
        slab = self.new_slab(padded(nbytes)) if used + nbytes <= self.memory else None
        if slab is None:
            raise MemoryError(
                f"cannot allocate {nbytes:,} bytes on {self}, "
                f"which has {self.memory:,} with {used:,} in use"
            )
        self.slabs.append(slab)
        return slab

    def drop_empty_slabs(self, spare: int) -> None:
        """All but `spare` bytes of them."""
        for slab in [slab for slab in self.slabs if not slab.free.used]:
            spare -= slab.free.size
            if spare < 0:
                self.slabs.remove(slab)

    def kernel(self, program: Program) -> Kernel:
        return self._kernels.get(program, lambda: self._compile(program))

    def _compile(self, program: Program) -> Kernel:
        # Only in hand-written source is a compiler's complaint the user's to mend.
        complaints = self.compile_errors if isinstance(program, Native) else ()
        try:
            return self.load(program, self.lower(program))
        except complaints as error:
            raise KernelError(f"{program}: it does not compile on {self}: {error}") from None

    def lower(self, program: Program) -> Code:
        code = self.wrap(program) if isinstance(program, Native) else self.generate(program)
        if settings.debug >= 2:
            print(program.text, code.source, sep="\n")
        return code

    def generate(self, program: Program) -> Code:
        return lower(program, self.target, self.emitter())

    @abstractmethod
    def emitter(self) -> Emitter: ...

    @abstractmethod
    def wrap(self, program: Native) -> Code:
        """Hand-written source, with the entry point that every kernel has."""

    @abstractmethod
    def load(self, program: Program, code: Code) -> Kernel: ...

    @abstractmethod
    def new_slab(self, nbytes: int) -> Slab | None:
        """One of at least this size, or None if there is no room."""

    @abstractmethod
    def upload(self, buffer: Buffer, data: np.ndarray, offset: int = 0) -> None:
        """The caller may change `data` as soon as this returns."""

    @abstractmethod
    def download(self, buffer: Buffer, offset: int, nbytes: int) -> np.ndarray:
        """Bytes that stay as they are only until the device next runs something."""

    def expect_download(self, buffer: Buffer) -> None:
        """A hint, so that the download need not wait for work that is queued from now on."""
        return

    @abstractmethod
    def run(self, kernels: Sequence[Kernel], table: np.ndarray, can_fail: bool) -> Failures:
        """Run a table, a row for each kernel."""

    @abstractmethod
    def time(self, kernels: Sequence[Kernel], table: np.ndarray) -> tuple[Failures, list[float]]:
        """Like `run`, and also give each row's seconds."""

    @abstractmethod
    def synchronize(self) -> None: ...
