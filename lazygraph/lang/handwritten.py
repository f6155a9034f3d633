"""Kernels whose body is OpenCL C or LLVM IR, and whose accesses are therefore declared."""

from __future__ import annotations

import operator
from collections.abc import Collection, Sequence
from typing import Any

from ..errors import KernelError
from ..ir import integers
from ..ir.integers import Int, Variable
from ..ir.region import Region
from ..ir.symbol import LIMIT
from ..ir.view import View
from .builder import builder
from .program import Footprint, Native, NativeArgument
from .values import Reference, as_index, kind_of


def native(
    *arguments: Any,
    reads: Collection[Reference] = (),
    writes: Collection[Reference],
    tasks: Any = 1,
    opencl: str | None = None,
    llvm: str | None = None,
    threads: int = 1,
    scratch: int = 0,
) -> None:
    """Make the whole kernel a call of `body(task, *arguments)`, for each task, in parallel.

    A reference is passed as a pointer to its first element, and an integer in 64 bits. If `scratch`
    is not zero, a pointer to that many bytes comes last. On OpenCL, `threads` share each task.
    """
    building = builder()
    name, is_cpu = building.program.name, building.target.threads == 1
    source, keyword = (llvm, "llvm") if is_cpu else (opencl, "opencl")
    if source is None:
        raise KernelError(f"{name}: it has no source for this device; give lang.native {keyword}=")
    if operator.index(threads) < 1 or operator.index(scratch) < 0:
        raise KernelError(f"{name}: threads must be positive, and scratch must not be negative")
    if building.native is not None:
        raise KernelError(f"{name}: a kernel can call lang.native only once")
    accesses = _accesses(name, [x for x in arguments if isinstance(x, Reference)], reads, writes)
    passed, words = zip(*(_passed(name, argument) for argument in arguments))
    program = building.native = Native(
        name,
        building.program.parameters,
        grid=[],
        body=[],
        variables=[Variable(f"word{at}", -LIMIT, LIMIT) for at in range(len(words) + 1)],
        source=source,
        arguments=passed,
        words=(*words, _integer(name, tasks)),
        declared=accesses,
        threads=1 if is_cpu else threads,
        scratch=scratch,
    )
    outline = (len(program.parameters), passed, accesses, program.threads, scratch)
    program.text = f"native {name}{outline}\n{source}"


def _accesses(
    name: str, given: Sequence[Reference], reads: Collection[Any], writes: Collection[Any]
) -> list[Footprint]:
    if isinstance(reads, Reference) or isinstance(writes, Reference) or not writes:
        raise KernelError(f"{name}: reads and writes are lists of tensors, and one must be written")
    if {*map(id, reads), *map(id, writes)} != set(map(id, given)):
        raise KernelError(f"{name}: reads and writes must together name just the tensors passed")
    return [
        Footprint(x._parameter.number, Region.of(x._view, x.dtype.itemsize), is_written)
        for is_written, group in ((False, reads), (True, writes))
        for x in group
    ]


def _passed(name: str, argument: Any) -> tuple[NativeArgument, Int]:
    if not isinstance(argument, Reference):
        return NativeArgument(None), _integer(name, argument)
    shape, strides, offset = argument._view
    is_dense = strides == View.of(shape).strides and all(isinstance(n, int) for n in shape[1:])
    if not is_dense and 0 not in shape:
        raise KernelError(
            f"{name}: {argument._name} must be C-contiguous, with only its first size a run-time "
            "value; pass a copy"
        )
    return NativeArgument(argument._parameter.number), offset * argument.dtype.itemsize


def _integer(name: str, value: Any) -> Int:
    if kind_of(value) is int:
        index = as_index(value)
        if all(isinstance(atom, Variable) for atom in integers.leaves(index)):
            return index
    raise KernelError(f"{name}: lang.native takes tensors, and integers that are known at launch")
