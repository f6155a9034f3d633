"""Evaluating tensors, and reading them on the host."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from ...errors import TraceError
from ...ir import dtypes, integers
from ...ir.origin import caller
from ...ir.region import Region
from ...ir.uop import Op, UOp, ancestors
from ...ir.view import View
from ...runtime import faults
from ...schedule.graph import freeze
from ..tensor import Tensor
from .evaluate import evaluate, lock
from .storage import Trace, tracing

_SPARSE_BYTES = 4096  # of gaps that cost less to download than to gather on the device


def realize(*tensors: Tensor) -> None:
    """Evaluate tensors together. Under `jit`, `grad` and `vmap` this does nothing."""
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"realize: expected tensors, got {type(tensor).__name__}")
    if not tracing.is_active:
        with lock:
            states = [tensor._storage.use().state for tensor in tensors]
            evaluate(states)
            report_faults(states)


def report_faults(states: list[UOp]) -> None:
    for state in states:
        faults.report(state.buffer)


def _untraced(tensor: Tensor, trace: Trace) -> Tensor:
    """The value in a graph of its own, so that evaluating it settles nothing of the trace."""
    nodes = ancestors([tensor._value()])
    _, variables = freeze(nodes, set())
    if not trace.inputs.isdisjoint(nodes) or any(variable.traced for variable in variables):
        raise TraceError(
            f"jit: {caller()} reads a tensor on the host, but its value changes from call "
            "to call; return it from the function, or choose with lg.where in place of if"
        )
    clones: dict[UOp, UOp] = {}
    for node in nodes:
        src = tuple(clones[source] for source in node.src)
        clone = UOp(node.op, src, node.arg, node.shape, node.dtype, node.device)
        clones[node] = node if node.op is Op.BUFFER else clone  # a trace never writes its constants
    return Tensor._of(clones[nodes[-1]].derive(Op.COPY))


def download(tensor: Tensor) -> np.ndarray:
    with lock:
        if tracing.recording is not None:
            tracing.recording.check_read(tensor._value())
        if tracing.trace is not None:
            tensor = _untraced(tensor, tracing.trace)
        elif tracing.recording is not None:
            tensor = Tensor._of(tracing.recording.evaluated(tensor._value()))
        view, region = _bound(tensor)
        if 0 in view.shape:
            return np.empty(view.shape, tensor.dtype)
        is_sparse = (
            tensor.device.name != "cpu"
            and region.stop - region.start > 2 * region.nbytes + _SPARSE_BYTES
            and tensor._view != View.of(tensor._view.shape)
        )
        if is_sparse or tensor._packing is not None:
            tensor = tensor.copy()
            view, region = _bound(tensor)
        state = tensor._storage.use().state
        evaluate([state])
        faults.report(state.buffer)
        data = tensor.device.download(state.buffer, region.start, region.stop - region.start)
        return laid_over(tensor, data, region.start).copy()


def laid_over(tensor: Tensor, data: np.ndarray, start: int) -> np.ndarray:
    """The tensor's elements, as a view of its buffer's bytes from `start` on."""
    view, size = _bound(tensor)[0], tensor.dtype.itemsize
    strides = [step * size for step in view.strides]
    return np.ndarray(view.shape, tensor.dtype, data, view.offset * size - start, strides)


def check_constant(name: str, tensor: Tensor) -> None:
    """For what takes a tensor through the host unasked, and would so cut its gradient."""
    record = tracing.recording
    if record and tensor.dtype in dtypes.FLOATS and record.varies(tensor._value()):
        raise TraceError(
            f"grad: {name} at {caller()} takes a differentiated tensor through the host, "
            "where no gradient follows; use lazygraph's functions, such as lg.stack, or say that "
            "it is a constant with lg.stop_gradient or .numpy()"
        )


def for_shape(name: str, data: Any) -> np.ndarray:
    """The values that the shape of an operation's result depends on."""
    try:
        return data.numpy() if isinstance(data, Tensor) else np.asarray(data)
    except TraceError:
        raise TraceError(
            f"{name}: at {caller()} the result's shape depends on the values of a "
            "traced tensor; use lg.where or lg.top_k, or do this outside the traced function"
        ) from None


def _bound(tensor: Tensor) -> tuple[Any, Region]:
    """The tensor's view, with plain ints for its run-time integers, and the bytes that it spans."""
    return _bound_view(tensor._view, tensor.dtype.itemsize)


@lru_cache(maxsize=64)  # a loop reads the same view of each of its results
def _bound_view(view: View, itemsize: int) -> tuple[View, Region]:
    view = view.map(integers.evaluate)
    return view, Region.of(view, itemsize)
