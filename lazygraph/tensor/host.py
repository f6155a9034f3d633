"""Evaluating tensors, and reading them on the host."""

from __future__ import annotations

import sys
from pathlib import Path

import numpy as np

from ..errors import TraceError
from ..ir import integers
from ..ir.region import Region
from ..ir.symbol import is_traced
from ..ir.uop import Op, UOp, ancestors
from ..schedule.graph import freeze
from .evaluate import evaluate, lock
from .storage import tracing
from .tensor import Tensor

_PACKAGE = str(Path(__file__).parents[1])


def user_line() -> str:
    """The innermost line outside this package that is running."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def realize(*tensors: Tensor) -> None:
    """Evaluate tensors together. Under `jit` this does nothing: the whole function is one plan."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"realize: expected tensors, got {type(tensor).__name__}")
    if tracing.trace is None:
        with lock:
            states = [tensor._storage.use().state for tensor in tensors]
            evaluate(states)
            report_faults(states)


def report_faults(states: list[UOp]) -> None:
    for state in states:
        if fault := state.buffer.fault:
            state.buffer.fault = fault if fault.lasting else None
            raise IndexError(fault.message)


def refuse_if_traced(tensor: Tensor) -> None:
    if (trace := tracing.trace) is None:
        return
    nodes = ancestors([tensor._value()])
    variables = freeze(nodes, set())[1]
    if not set(trace.initial.values()).isdisjoint(nodes) or any(
        is_traced(v.expr) for v in variables
    ):
        raise TraceError(
            f"jit: {user_line()} reads a tensor on the host, but its value changes from call to "
            "call; return it from the function instead"
        )


def download(tensor: Tensor) -> np.ndarray:
    with lock:
        refuse_if_traced(tensor)
        state, size = tensor._storage.use().state, tensor.dtype.itemsize
        view = tensor._view.map(integers.evaluate)
        if 0 in view.shape:
            return np.empty(view.shape, tensor.dtype)  # type: ignore[arg-type]
        region = Region.of(view, size)
        sparse = (
            tensor.device.name != "cpu" and region.stop - region.start > 2 * region.nbytes + 4096
        )
        if tensor._packing is not None or sparse:
            return download(tensor.copy())
        if state.op is not Op.BUFFER:
            evaluate([state])
        report_faults([state])
        data = tensor.device.download(state.buffer, region.start, region.stop - region.start)
        offset, strides = (
            integers.evaluate(view.offset) * size - region.start,
            [step * size for step in view.strides],
        )
        return np.ndarray(view.shape, tensor.dtype, data, offset, strides).copy()  # type: ignore[arg-type]
