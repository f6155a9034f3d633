"""One capture of a function: the plan that its first call ran, and how to run that plan again.

Tracing is ordinary lazy execution on evaluated inputs, so a call that cannot be captured has still
done just what the function does.
"""

from __future__ import annotations

import gc
import math
import weakref
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ..errors import TraceError
from ..ir import integers
from ..ir.dtypes import DType
from ..ir.integers import Atom, Int, Variable
from ..ir.region import Region
from ..ir.symbol import Symbol, wrap
from ..ir.uop import Op, UOp
from ..ir.view import Shape, View, capacity
from ..runtime.device import Device
from ..schedule.graph import Renamer
from . import trees
from .evaluate import Evaluation, evaluate
from .storage import Argument, Storage, Trace, tracing
from .tensor import Tensor


def is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor | Symbol | np.ndarray)


class TensorKey(NamedTuple):
    storage: int  # its number among the storages that the arguments name
    view: View
    dtype: DType
    device: Device
    packing: View | None


class Arguments:
    """A call's arguments, split into what a capture bakes in and what it takes at run time."""

    def __init__(self, structure: Hashable, leaves: list[Tensor | Symbol]) -> None:
        self.structure = structure
        self.storages: dict[Storage, int] = {}
        self.variables = Renamer()
        self.leaves = tuple([self._describe(leaf) for leaf in leaves])
        sizes = tuple([capacity(s.state.shape) * s.state.dtype.itemsize for s in self.storages])
        self.key = (structure, self.leaves, sizes)

    def _describe(self, leaf: Tensor | Symbol) -> TensorKey | Int:
        if isinstance(leaf, Symbol):
            return self.variables(leaf.expr)
        storage, view = leaf._storage.use(), leaf._view
        if view != View.of(storage.state.shape) and leaf._packing is None:
            view = self._movable(view, storage.state, leaf.dtype)
        number = self.storages.setdefault(storage, len(self.storages))
        return TensorKey(number, view.map(self.variables), leaf.dtype, leaf.device, leaf._packing)

    def _movable(self, view: View, state: UOp, dtype: DType) -> View:
        """The view with a variable for its offset, so that every slice like it shares a capture."""
        if not isinstance(view.offset, int) or 0 in view.shape:
            return view
        unit = math.gcd(view.offset, max(state.device.target.alignment // dtype.itemsize, 1))
        region = Region.of(view, 1)
        room = capacity(state.shape) * state.dtype.itemsize // dtype.itemsize - region.stop
        at = view.offset // unit
        least, greatest = at - region.start // unit, at + room // unit
        if least >= greatest:
            return view
        return view._replace(
            offset=Variable(f"offset{len(self.variables)}", least, greatest, at).expr * unit
        )


class _Values(dict[Any, Any]):
    """This call's values. A variable that was bound inside the function keeps its own."""

    def __missing__(self, variable: Variable) -> Any:
        return variable.value


def _substituted(value: Int, variables: dict[Any, Variable]) -> Int:
    def swap(atom: Atom) -> Int | None:
        return variables[atom].expr if atom in variables else None

    return value if isinstance(value, int) else integers.substitute(value, swap)


class Capture:
    """Made by calling the function. `result` is that call's; `escaped` says not to replay it."""

    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        trace = Trace()
        for storage in arguments.storages:
            trace.enter(storage)
        self.traced = [replace(old, traced=True) for old in arguments.variables]
        found: list[Any] = []
        self.structure = self._call(function, arguments, trace, found)
        self.captured = [storage for storage in trace.captured if storage not in arguments.storages]
        # An argument that the function also reached by another name must be the same one next time.
        self.aliases = [
            storage if storage in trace.captured else None for storage in arguments.storages
        ]
        self._captured = set(trace.captured)
        self.margins = trace.margins
        inputs = [*arguments.storages, *self.captured]
        self.written = [
            at for at, storage in enumerate(inputs) if storage.state is not trace.initial[storage]
        ]

        numbers = {storage: at for at, storage in enumerate(inputs)}
        self.results = [_describe(leaf, numbers) for leaf in found]
        fresh = [_unshared(storage.state) for storage in list(numbers)[len(inputs) :]]
        references = [weakref.ref(storage) for storage in list(numbers)[len(inputs) :]]
        del found, numbers
        self.escaped = self._has_escaped([weakref.ref(storage) for storage in trace.born])

        outputs = [(reference() or Storage(state)) for reference, state in zip(references, fresh)]
        for storage, state in zip(outputs, fresh):
            storage.move_to(state)
        evaluation = Evaluation([*fresh, *(inputs[at].state for at in self.written)])
        self._record(evaluation, [trace.initial[storage] for storage in inputs], fresh)
        evaluation.run()
        self.result = self._rebuild(inputs + outputs, arguments)

    def _call(
        self, function: Callable[..., Any], arguments: Arguments, trace: Trace, found: list[Any]
    ) -> Hashable:
        """Run the function, and flatten what it returns into `found`."""
        traced = dict(zip(arguments.variables.values(), self.traced))
        stand_ins = [Argument(storage, trace) for storage in arguments.storages]
        self._stand_ins = [weakref.ref(stand_in) for stand_in in stand_ins]
        leaves = [
            Tensor._make(
                stand_ins[leaf.storage], leaf.view.map(lambda n: _substituted(n, traced)), *leaf[2:]
            )
            if isinstance(leaf, TensorKey)
            else wrap(_substituted(leaf, traced))
            for leaf in arguments.leaves
        ]
        args, kwargs = given = trees.unflatten(arguments.structure, iter(leaves))
        tracing.trace = trace
        try:
            returned = function(*args, **kwargs)
            structure = trees.flatten(
                returned, lambda value: isinstance(value, Tensor | Symbol), found
            )
            for leaf in found:
                if isinstance(leaf, Tensor):
                    leaf._storage.use()
        finally:
            tracing.trace = None
        after: list[Any] = []
        if trees.flatten(given, is_leaf, after) != arguments.structure or any(
            a is not b for a, b in zip(after, leaves)
        ):
            raise TraceError(
                "jit: the function changed a list, dict or dataclass among its arguments, which a "
                "replay cannot repeat; write the tensor in place with assign, or return the new one"
            )
        return structure

    def _has_escaped(self, watched: list[Any]) -> bool:
        """Whether something other than the result still holds a tensor of the trace."""
        watched += self._stand_ins
        if any(reference() for reference in watched):
            gc.collect()
        return any(reference() for reference in watched)

    def _record(self, evaluation: Evaluation, initial: list[UOp], fresh: list[UOp]) -> None:
        self.executable = executable = evaluation.executable
        slots, nodes = evaluation.schedule.slots, evaluation.nodes
        number = {state: at for at, state in enumerate(initial)}
        given = [nodes[slots[slot].given or 0] for slot in executable.given]
        # Data that the function itself made, by `asarray`, is an input that never changes.
        self.constants = [Storage(leaf) for leaf in given if leaf not in number]
        number |= {storage.state: at for at, storage in enumerate(self.constants, len(initial))}
        self.given = [number[leaf] for leaf in given]
        made = {nodes[slots[slot].kept or 0]: at for at, slot in enumerate(executable.fresh)}
        self.fresh: list[tuple[int, Shape, DType]] = [
            (made[state], state.shape, state.dtype) for state in fresh
        ]
        self.variables = dict(evaluation.variables)

    def accepts(self, arguments: Arguments) -> bool:
        return all(
            storage is alias if alias is not None else storage not in self._captured
            for storage, alias in zip(arguments.storages, self.aliases)
        )

    def replay(self, arguments: Arguments) -> Any:
        bound = dict(zip(self.traced, arguments.variables))
        current = _Values({new: old.value for new, old in bound.items()})
        for margin, message in self.margins.items():
            if integers.evaluate(margin, current) < 0:
                raise IndexError(message)
        inputs = [*arguments.storages, *self.captured]
        evaluate([storage.state for storage in inputs])
        for at in self.written:
            storage = inputs[at]
            if storage.state.users or storage.state.holders > 1:
                storage.claim()
            storage.version += 1
        sources = inputs + self.constants
        values = {new: current[old] for old, new in self.variables.items()}
        buffers = self.executable.run([sources[at].state.buffer for at in self.given], values)

        states: dict[int, UOp] = {}
        for at, shape, dtype in self.fresh:
            if at not in states:
                sizes = tuple([_substituted(size, bound) for size in shape])
                states[at] = UOp(Op.BUFFER, (), None, sizes, dtype, buffers[at].device)
                states[at].buffer = buffers[at]
            inputs.append(Storage(states[at]))
        return self._rebuild(inputs, arguments)

    def _rebuild(self, storages: list[Storage], arguments: Arguments) -> Any:
        bound = dict(zip(self.traced, arguments.variables))
        leaves = (
            Tensor._make(
                storages[result.storage],
                result.view.map(lambda n: _substituted(n, bound)),
                *result[2:],
            )
            if isinstance(result, TensorKey)
            else wrap(_substituted(result, bound))
            for result in self.results
        )
        return trees.unflatten(self.structure, leaves)


def _describe(leaf: Tensor | Symbol, numbers: dict[Storage, int]) -> TensorKey | Int:
    if isinstance(leaf, Symbol):
        return leaf.expr
    number = numbers.setdefault(leaf._storage.use(), len(numbers))
    return TensorKey(number, leaf._view, leaf.dtype, leaf.device, leaf._packing)


def _unshared(state: UOp) -> UOp:
    """A result must be fresh on every call, even if it is a constant."""
    return state.derive(Op.COPY) if state.op is Op.BUFFER else state
