"""Trace a function, and replay the plan that it made.

Tracing is ordinary lazy execution on evaluated inputs, so a call that cannot be captured has still
done just what the function does. Storages are numbered: the arguments', then the captured ones,
which the function reaches in any other way, then those of new results.
"""

from __future__ import annotations

import gc
import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from ...errors import TraceError
from ...ir import integers
from ...ir.integers import Int, Variable
from ...ir.symbol import Symbol
from ...ir.uop import Op, UOp, ancestors, forget_shared
from ...runtime.executable import Executable
from ..core.evaluate import Evaluation, evaluate
from ..core.storage import Argument, Storage, Trace, captured_moves, tracing
from ..tensor import Tensor
from ..tracing import trees
from .arguments import Arguments, Outline, fill, flatten, unflatten
from .watching import Switches

_value_of = operator.attrgetter("value")


@dataclass
class _Traced:
    """A call that has been recorded in the lazy graph, and has not run yet."""

    trace: Trace
    variables: list[Variable]  # what the function saw in place of its arguments' variables
    inputs: list[Storage]
    structure: Hashable  # of the result
    results: list[Outline | Int]
    outputs: list[Storage]
    escaped: bool  # something other than the result holds a tensor of the trace


def capture(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Capture | None]:
    """Call the function. Gives its result and, unless a tensor escaped, a way to call it again."""
    traced = _trace(function, arguments)
    initial = traced.trace.initial
    changed = [storage for storage in traced.inputs if storage.state is not initial[storage][0]]
    _upload_constants(traced.trace, [storage.state for storage in traced.outputs + changed])
    for storage in traced.outputs:  # a result is new on every call, even if it is a constant
        if storage.state.op is Op.BUFFER:
            storage.move_to(storage.state.derive(Op.COPY))

    evaluation = Evaluation(storage.state for storage in traced.outputs + changed)
    executable = evaluation.compile()
    made = None if traced.escaped else Capture(traced, arguments, evaluation, executable)
    evaluation.run(executable)
    storages, rename = traced.inputs + traced.outputs, _renamer(traced.variables, arguments)
    leaves = (fill(result, storages, rename) for result in traced.results)
    return trees.unflatten(traced.structure, leaves), made


def _trace(function: Callable[..., Any], arguments: Arguments) -> _Traced:
    trace = Trace()
    for storage in arguments.storages:
        trace.enter(storage)
    variables = [replace(old, traced=True) for old in arguments.variables]
    stand_ins = [Argument(storage, trace) for storage in arguments.storages]
    renamed = arguments.variables.values()
    rename = partial(_substituted, {new: x.expr for new, x in zip(renamed, variables)})
    structure, leaves = _call(
        function,
        trace,
        arguments.structure,
        [fill(x, stand_ins, rename) for x in arguments.outlines],
    )

    inputs = list(dict.fromkeys([*arguments.storages, *trace.captured]))
    numbers = {storage: at for at, storage in enumerate(inputs)}
    results = [_outline(leaf, numbers) for leaf in leaves]
    # Let go of everything that the function made. What stays alive has escaped.
    new = [(weakref.ref(output), output.state) for output in list(numbers)[len(inputs) :]]
    watched: list[Callable[[], Any]] = [*map(weakref.ref, trace.born), *map(weakref.ref, stand_ins)]
    del leaves, numbers, stand_ins
    if any(reference() for reference in watched):
        gc.collect()
    escaped = any(reference() for reference in watched)
    outputs = [reference() or Storage(state) for reference, state in new]
    return _Traced(trace, variables, inputs, structure, results, outputs, escaped)


def _call(
    function: Callable[..., Any], trace: Trace, structure: Hashable, leaves: list[Any]
) -> tuple[Hashable, list[Tensor | Symbol]]:
    """Run the function under a trace, and flatten what it returns."""
    args, kwargs = unflatten(structure, leaves)
    found: list[Tensor | Symbol] = []
    # A node shared with older code could be evaluated for its sake, and so become a constant.
    forget_shared()
    tracing.trace = trace
    try:
        returned = trees.flatten(
            function(*args, **kwargs), lambda value: isinstance(value, Tensor | Symbol), found
        )
        for leaf in found:
            if isinstance(leaf, Tensor):
                leaf._storage.use()
    finally:
        tracing.trace = None
    now, held = flatten(args, kwargs)
    if now != structure or not all(map(operator.is_, held, leaves)):
        raise TraceError(
            "jit: the function changed a list, dict or dataclass among its arguments, which a "
            "replay cannot repeat; write the tensor in place with assign, or return the new one"
        )
    return returned, found


def _outline(leaf: Tensor | Symbol, numbers: dict[Storage, int]) -> Outline | Int:
    if isinstance(leaf, Symbol):
        return leaf.expr
    number = numbers.setdefault(leaf._storage.use(), len(numbers))
    return Outline(number, leaf._view, leaf.dtype, leaf.device, leaf._packing)


def _upload_constants(trace: Trace, roots: list[UOp]) -> None:
    """Host data that the function sends to a device, and only reads, goes once for all replays."""
    inputs, nodes = {state for state, _ in trace.initial.values()}, ancestors(roots)
    written = {node.src[0] for node in nodes if node.op is Op.AFTER}
    uploads = (node for node in nodes if node.op is Op.TRANSFER and node.src[0].op is Op.BUFFER)
    evaluate([node for node in uploads if node.src[0] not in inputs and node not in written])


def _substituted(changes: Mapping[Any, Int], value: Int) -> Int:
    return value if isinstance(value, int) else integers.substitute(value, changes.get)


def _renamer(traced: Iterable[Variable], arguments: Arguments) -> Callable[[Int], Int]:
    """From a trace's variables to a call's."""
    return partial(_substituted, dict(zip(traced, arguments.integers())))


class _Values(dict[Variable, Any]):
    """A call's values. A variable that was bound inside the function keeps its own."""

    def __missing__(self, variable: Variable) -> Any:
        return variable.value


class Capture:
    def __init__(
        self, traced: _Traced, arguments: Arguments, evaluation: Evaluation, executable: Executable
    ) -> None:
        trace, inputs, count = traced.trace, traced.inputs, len(arguments.storages)
        self._executable, self._captured = executable, inputs[count:]
        # An argument that the function also reached by another name must be the same one next time.
        self._reached = set(trace.captured)
        self._aliases = [s if s in self._reached else None for s in arguments.storages]
        written = [at for at, s in enumerate(inputs) if s.version != trace.initial[s][1]]
        self._writes = bool(written)
        self._written_arguments = [at for at in written if at < count]
        self._written_captured = [inputs[at] for at in written if at >= count]

        number = {trace.initial[storage][0]: at for at, storage in enumerate(inputs)}
        given = [(slot, number[node]) for slot, node in evaluation.given.items() if node in number]
        self._argument_slots = [(slot, at) for slot, at in given if at < count]
        self._captured_slots = [(slot, inputs[at]) for slot, at in given if at >= count]
        # Data that the function itself made, by `asarray`, is an input that never changes.
        self._constants = [(s, x.buffer) for s, x in evaluation.given.items() if x not in number]
        self._frame, self._moves = executable.frame(()), -1

        self._traced, self._variables = traced.variables, dict(evaluation.variables)
        self._margins, self._checks = trace.margins, trace.checks
        self._switches = Switches(trace.switches.values()) if trace.switches else None
        self._structure, self._results = traced.structure, traced.results
        made = {evaluation.kept[slot]: at for at, slot in enumerate(executable.fresh)}
        states = [storage.state for storage in traced.outputs]
        self._outputs = [(made[state], state.shape, state.dtype) for state in states]
        # Most results have no run-time size or offset, and need no substitution.
        numbers = [size for state in states for size in state.shape]
        for x in traced.results:
            numbers += [*x.view.shape, x.view.offset] if isinstance(x, Outline) else [x]
        self._is_static = all(isinstance(value, int) for value in numbers)

    def accepts(self, arguments: Arguments) -> bool:
        for storage, alias in zip(arguments.storages, self._aliases):
            if (storage if storage in self._reached else None) is not alias:
                return False
        return self._switches is None or self._switches.match()

    def replay(self, arguments: Arguments) -> Any:
        """Every call comes this way, so it has plain loops: a comprehension costs a call."""
        storages = arguments.storages
        values = self._values(arguments) if self._traced or self._variables else {}
        for storage in storages:
            if storage.state.op is not Op.BUFFER:
                evaluate([storage.state for storage in storages])
        if self._writes:
            self._claim(storages)
        if self._moves != captured_moves.count:
            self._rebind()
        given = []
        for slot, at in self._argument_slots:
            given.append((slot, storages[at].state.buffer))
        buffers = self._executable.run(given, values, self._frame)
        if self._switches is not None:
            self._switches.leave()

        rename = None if self._is_static else _renamer(self._traced, arguments)
        storages = storages + self._captured
        states: dict[int, UOp] = {}  # two results may have been merged into one node
        for at, shape, dtype in self._outputs:
            if at not in states:
                sizes = tuple(map(rename, shape)) if rename else shape
                states[at] = state = UOp(Op.BUFFER, (), None, sizes, dtype, buffers[at].device)
                state.buffer = buffers[at]
            storages.append(Storage(states[at]))
        if self._structure is trees.LEAF:
            return fill(self._results[0], storages, rename)
        leaves = [fill(result, storages, rename) for result in self._results]
        return trees.unflatten(self._structure, iter(leaves))

    def _claim(self, arguments: list[Storage]) -> None:
        """Make ready all that the replay overwrites."""
        for storage in self._written_captured + [arguments[at] for at in self._written_arguments]:
            state = storage.state
            if state.users or state.holders > 1:
                storage.claim()
            storage.version += 1

    def _values(self, arguments: Arguments) -> dict[Variable, int]:
        """The plan's run-time integers, once they have passed the checks that the trace made."""
        values = _Values(zip(self._traced, map(_value_of, arguments.variables)))
        for margin, message in self._margins.items():
            if integers.evaluate(margin, values) < 0:
                raise IndexError(message)
        for check in self._checks:
            check(values)
        return {new: values[old] for old, new in self._variables.items()}

    def _rebind(self) -> None:
        """Some captured storage has been written outside a replay. Find the buffers again."""
        evaluate([storage.state for storage in self._captured])
        buffers = [(slot, storage.state.buffer) for slot, storage in self._captured_slots]
        self._frame = self._executable.frame(buffers + self._constants)
        self._moves = captured_moves.count
