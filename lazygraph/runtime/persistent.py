"""Turn a chain of short kernels into one persistent kernel and the table that drives it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..codegen.opencl.wrappers import SMALL_SCRATCH, Persistent
from ..ir.integers import greatest
from .device import Kernel, rows

_THREADS = 512  # leaves each thread 128 registers
_MIN_ROWS = 8
_MAX_FUNCTIONS = 96  # the driver's compile time grows faster than their number
_MAX_MEAN_BYTES = 32 << 20  # a kernel that moves more than this takes longer than its launch


@dataclass
class Chain:
    program: Persistent
    starts: np.ndarray  # of the rows
    functions: np.ndarray  # the number of each row's

    def table(self, table: np.ndarray) -> np.ndarray:
        whole = np.zeros(self.program.length, np.int64)
        whole[: len(table)] = table
        whole[self.starts] = self.functions
        return whole


def chain(
    kernels: Sequence[Kernel], table: np.ndarray, local_bytes: int, units: int
) -> Chain | None:
    """None if these kernels are better launched one by one."""
    distinct = {id(kernel): kernel.code for kernel in kernels}
    moved = sum(region.nbytes for kernel in kernels for _, region, _ in kernel.program.accesses)
    threads = {code.threads for code in distinct.values()}
    if len(kernels) < _MIN_ROWS or len(distinct) > _MAX_FUNCTIONS or len(threads) > 1:
        return None
    if not all(code.function for code in distinct.values()):  # some are hand-written
        return None
    if moved > _MAX_MEAN_BYTES * len(kernels):
        return None
    # Few teams have room for much scratch, and many such tasks would queue for them.
    if any(k.code.scratch > SMALL_SCRATCH and greatest(k.program.tasks) > units for k in kernels):
        return None
    starts = [at for at, _ in rows(table.tolist())]
    teams = _THREADS // threads.pop()
    program = Persistent(list(distinct.values()), teams, len(table), local_bytes)
    if not program.large_teams:
        return None
    functions = [list(distinct).index(id(kernel)) for kernel in kernels]
    return Chain(program, np.array(starts), np.array(functions))
