"""Run a traced call, and keep its plan to replay on other arguments."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from ...ir import integers
from ...ir.integers import Variable
from ...ir.uop import Op, UOp, ancestors
from ...runtime.executable import Executable
from ..core.evaluate import Evaluation, evaluate
from ..core.storage import Storage, Trace, captured_moves, captured_uses
from ..tracing import trees
from .arguments import Arguments, fill
from .results import Results
from .traced import Traced, renamer, trace_call
from .watching import Switches

_value_of = operator.attrgetter("value")


def capture(function: Callable[..., Any], arguments: Arguments) -> tuple[Any, Capture | None]:
    """Call the function. Gives its result and, unless a tensor escaped, a way to call it again."""
    traced = trace_call(function, arguments)
    initial = traced.trace.initial
    changed = [storage for storage in traced.inputs if storage.state is not initial[storage].state]
    _upload_constants(traced.trace, [storage.state for storage in traced.outputs + changed])
    for storage in traced.outputs:  # a result is new on every call, even if it is a constant
        if storage.state.op is Op.BUFFER:
            storage.move_to(storage.state.derive(Op.COPY))

    evaluation = Evaluation(storage.state for storage in traced.outputs + changed)
    executable = evaluation.compile()
    made = None if traced.escaped else Capture(traced, arguments, evaluation, executable)
    evaluation.run(executable)
    storages, rename = traced.inputs + traced.outputs, renamer(traced.variables, arguments)
    leaves = (fill(result, storages, rename) for result in traced.results)
    return trees.unflatten(traced.structure, leaves), made


def _upload_constants(trace: Trace, roots: list[UOp]) -> None:
    """Host data that the function sends to a device, and only reads, goes once for all replays."""
    inputs, nodes = trace.inputs, ancestors(roots)
    written = {node.src[0] for node in nodes if node.op is Op.AFTER}
    uploads = (node for node in nodes if node.op is Op.TRANSFER and node.src[0].op is Op.BUFFER)
    evaluate([node for node in uploads if node.src[0] not in inputs and node not in written])


def _claim(storage: Storage) -> None:
    """Make ready a storage that a replay overwrites."""
    if storage.state.users or storage.state.holders > 1:
        storage.claim()
    storage.version += 1


class _Values(dict[Variable, Any]):
    """A call's values. A variable that was bound inside the function keeps its own."""

    def __missing__(self, variable: Variable) -> Any:
        return variable.value


class Capture:
    """A compiled plan, and where each replay finds its buffers and its run-time integers."""

    def __init__(
        self, traced: Traced, arguments: Arguments, evaluation: Evaluation, executable: Executable
    ) -> None:
        trace, inputs, count = traced.trace, traced.inputs, len(arguments.storages)
        self._executable, self._captured = executable, inputs[count:]
        # An argument that the function also reached by another name must be the same one next time.
        self._reached = set(trace.captured)
        self._aliases = [s if s in self._reached else None for s in arguments.storages]
        written = [at for at, s in enumerate(inputs) if s.version != trace.initial[s].version]
        self._written_arguments = [at for at in written if at < count]
        self._written_captured = [inputs[at] for at in written if at >= count]

        number = {trace.initial[storage].state: at for at, storage in enumerate(inputs)}
        given = [(slot, number[node]) for slot, node in evaluation.given.items() if node in number]
        self._argument_slots = [(slot, at) for slot, at in given if at < count]
        self._captured_slots = [(slot, inputs[at]) for slot, at in given if at >= count]
        # Data that the function itself made, by `asarray`, is an input that never changes.
        self._constants = [(s, x.buffer) for s, x in evaluation.given.items() if x not in number]
        self._frame, self._moves, self._uses = executable.frame(()), -1, -1

        # Each of the plan's variables comes from an argument, or was bound inside the function.
        self._traced, planned = traced.variables, evaluation.variables
        self._passed = [(planned[old], at) for at, old in enumerate(self._traced) if old in planned]
        self._bound = {new: old.value or 0 for old, new in planned.items()}
        self._margins, self._checks = trace.margins, trace.checks
        self._switches = Switches(trace.switches.values()) if trace.switches else None
        places = {evaluation.kept[slot]: at for at, slot in enumerate(executable.fresh)}
        self._results = Results(traced, arguments, places)

    def accepts(self, arguments: Arguments) -> bool:
        if self._reached:
            for storage, alias in zip(arguments.storages, self._aliases):
                if (storage if storage in self._reached else None) is not alias:
                    return False
        return self._switches is None or self._switches.match()

    def replay(self, arguments: Arguments, waits: bool) -> Any:
        """Every call comes this way, so it has plain loops: a comprehension costs a call."""
        storages = arguments.storages
        values = self._values(arguments) if self._traced or self._bound else {}
        for storage in storages:
            if storage.state.buffer is None:
                evaluate([storage.state for storage in storages])
        for at in self._written_arguments:
            _claim(storages[at])
        if self._uses != captured_uses.count:  # otherwise they are as the last replay left them
            for storage in self._written_captured:
                _claim(storage)
            self._uses = captured_uses.count
        if self._moves != captured_moves.count:
            self._rebind()
        given = []
        for slot, at in self._argument_slots:
            given.append((slot, storages[at].state.buffer))
        if waits:
            buffers = self._executable.run(given, values, self._frame)
        else:
            buffers = self._executable.start(given, values, self._frame)
        if self._switches is not None:
            self._switches.leave()
        return self._results.of(arguments, buffers)

    def _values(self, arguments: Arguments) -> dict[Variable, int]:
        """The plan's run-time integers, once they have passed the checks that the trace made."""
        given = [*map(_value_of, arguments.variables)]
        if self._margins or self._checks:
            self._check(_Values(zip(self._traced, given)))
        values = self._bound.copy()
        for variable, at in self._passed:
            values[variable] = given[at]
        return values

    def _check(self, values: _Values) -> None:
        for margin, message in self._margins.items():
            if integers.evaluate(margin, values) < 0:
                raise IndexError(message)
        for check in self._checks:
            check(values)

    def _rebind(self) -> None:
        """Some captured storage has been written outside a replay. Find the buffers again."""
        evaluate([storage.state for storage in self._captured])
        buffers = [(slot, storage.state.buffer) for slot, storage in self._captured_slots]
        self._frame = self._executable.frame(buffers + self._constants)
        self._moves = captured_moves.count
