"""What a replay returns: the trace's result, on the buffers that the replay has made."""

from __future__ import annotations

from typing import Any

from ...ir.uop import UOp
from ...runtime.device import Buffer
from ..core.storage import Storage
from ..tensor import Tensor
from ..tracing import trees
from .arguments import Arguments, Outline, fill
from .traced import Traced, renamer


class Results:
    def __init__(self, traced: Traced, arguments: Arguments, places: dict[UOp, int]) -> None:
        """`places` says which of a run's new buffers each node gets."""
        self._structure = traced.structure
        self._leaves: list[Any] = traced.results
        self._variables, self._captured = traced.variables, traced.inputs[len(arguments.storages) :]
        states = [storage.state for storage in traced.outputs]
        self._outputs = [(places[state], state.shape, state.dtype) for state in states]
        # Most results have no run-time size or offset, and then need no substitution.
        numbers = [size for state in states for size in state.shape]
        for x in traced.results:
            numbers += [*x.view.shape, x.view.offset] if isinstance(x, Outline) else [x]
        self._is_static = all(isinstance(value, int) for value in numbers)
        self._is_single = self._is_static and self._structure is trees.LEAF and bool(states)
        self._is_none = self._structure == (type(None), None)

    def of(self, arguments: Arguments, buffers: list[Buffer]) -> Any:
        if self._is_single:  # one new tensor of fixed shape, as most functions return
            (at, shape, held), (_, view, dtype, device, packing) = self._outputs[0], self._leaves[0]
            storage = Storage(UOp.holding(buffers[at], shape, held))
            return Tensor._make(storage, view, dtype, device, packing)
        if self._is_none:
            return None
        rename = None if self._is_static else renamer(self._variables, arguments)
        storages = arguments.storages + self._captured
        states: dict[int, UOp] = {}  # two results may have been merged into one node
        for at, shape, dtype in self._outputs:
            if at not in states:
                sizes = tuple(map(rename, shape)) if rename else shape
                states[at] = UOp.holding(buffers[at], sizes, dtype)
            storages.append(Storage(states[at]))
        leaves = [fill(leaf, storages, rename) for leaf in self._leaves]
        return trees.unflatten(self._structure, iter(leaves))
