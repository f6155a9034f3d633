"""Run a function on stand-ins for its arguments, and see what it leaves in the lazy graph.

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
from ...ir.uop import forget_shared
from ..core.storage import Argument, Storage, Trace, tracing
from ..tensor import Tensor
from ..tracing import trees
from .arguments import Arguments, Outline, fill, flatten, unflatten


@dataclass
class Traced:
    """A call that has been recorded in the lazy graph, and has not run yet."""

    trace: Trace
    variables: list[Variable]  # what the function saw in place of its arguments' variables
    inputs: list[Storage]
    structure: Hashable  # of the result
    results: list[Outline | Int]
    outputs: list[Storage]
    escaped: bool  # something other than the result holds a tensor of the trace


def trace_call(function: Callable[..., Any], arguments: Arguments) -> Traced:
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
    return Traced(trace, variables, inputs, structure, results, outputs, escaped)


def _call(
    function: Callable[..., Any], trace: Trace, structure: Hashable, leaves: list[Any]
) -> tuple[Hashable, list[Tensor | Symbol]]:
    """Run the function under a trace, and flatten what it returns."""
    args, kwargs = unflatten(structure, leaves)
    # A node shared with older code could be evaluated for its sake, and so become a constant.
    forget_shared()
    tracing.trace = trace
    try:
        returned, found = trees.flatten(
            function(*args, **kwargs), lambda value: isinstance(value, Tensor | Symbol)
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


def _substituted(changes: Mapping[Any, Int], value: Int) -> Int:
    return value if isinstance(value, int) else integers.substitute(value, changes.get)


def renamer(variables: Iterable[Variable], arguments: Arguments) -> Callable[[Int], Int]:
    """From a trace's variables to a call's."""
    return partial(_substituted, dict(zip(variables, arguments.integers())))
