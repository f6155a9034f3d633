"""Gradients that are stated rather than derived.

The function runs as usual, and its results are copied. A `Rule` on those copies then tells `grad`
to go straight to the function's inputs, and not through the nodes that the function made.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

from ..ir.uop import Op, UOp, forget_shared, next_serial
from .tensor import Tensor
from .tracing import trees
from .tracing.containers import is_module, join, split
from .tracing.recording import Rule, derivative_order, recording
from .tracing.standins import standing_in, tensor_of

P = ParamSpec("P")
R = TypeVar("R")


def stop_gradient(tree: R) -> R:
    """Copies of the tensors, which `grad` takes for constants."""
    if trees.leaves_of(tree, is_module):
        raise TypeError("stop_gradient: expected tensors, got a module; stop what it returns")
    structure, leaves = split(tree)
    with recording() as record:
        copies = [tensor.copy() for tensor in leaves]
        for copy in copies:
            record.add(Rule("stop_gradient", (copy._value(),)))
    return join(structure, copies)


def custom_gradient(gradient: Callable[..., Any]) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """A decorator that gives a function its gradient.

    `gradient(cotangent, result, *args, **kwargs)` returns a tuple with a gradient, or None for
    zero, for each positional argument in turn. `cotangent` has the result's structure. A function
    that writes an argument returns it, and `gradient` sees the argument as it was before.
    """

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not derivative_order():
                return function(*args, **kwargs)
            bound = inspect.signature(function).bind(*args, **kwargs)
            return _record(function, gradient, (bound.args, bound.kwargs))

        return call

    return decorate


def _record(function: Callable[..., R], gradient: Callable[..., Any], arguments: Any) -> R:
    name = getattr(function, "__name__", type(function).__name__)
    structure, given = split(arguments)
    inputs = tuple(tensor._value() for tensor in given)
    with recording(lambda _: []) as record:  # nothing in it is differentiated
        forget_shared()  # so that every older node which the function uses is one that it names
        start = next_serial()
        layout, values, writes, passed = _call(name, function, structure, given)
        # Older nodes that it used but was not passed get no gradient, so `grad` must refuse them.
        hidden = tuple(node for node in record.frontier(start, values) if node not in passed)
        outputs = tuple(value.derive(Op.COPY) for value in values)
        record.add(Rule(name, outputs, inputs, hidden, _flat(name, gradient, layout, structure)))

    results = layout.restore([Tensor._of(output) for output in outputs])
    for write in writes:
        if write.result is None:
            write.argument.assign(tensor_of(write.value))
        else:  # from the copy that has the rule, so that later reads of the argument have it too
            results[write.result] = write.argument.assign(results[write.result])
    return join(layout.structure, results)


class _Layout(NamedTuple):
    """How to get the function's results from a rule's outputs.

    Those have their axes in memory's order, so that copying a transposed result moves nothing.
    """

    structure: trees.Structure
    orders: list[list[int]]  # of each result's axes, from the longest stride down

    def restore(self, tensors: list[Tensor]) -> list[Tensor]:
        inverses = (sorted(range(len(order)), key=order.__getitem__) for order in self.orders)
        return [tensor.transpose(order) for tensor, order in zip(tensors, inverses)]


class _Write(NamedTuple):
    argument: Tensor
    value: UOp
    result: int | None  # its position among the results, if the function returned it


class _Called(NamedTuple):
    layout: _Layout
    values: list[UOp]  # of the results
    writes: list[_Write]
    passed: set[UOp]  # the states that it reached through its arguments alone


def _call(
    name: str, function: Callable[..., Any], structure: trees.Structure, given: list[Tensor]
) -> _Called:
    """Run the function on stand-ins for its arguments.

    They die as this returns. While one shares an argument's state, writing that would make a copy.
    """
    swapped = {x: tensor_of(x._value()) for x in given if x._packing is None}
    with standing_in(name, list(swapped), list(swapped.values())) as outcome:
        args, kwargs = join(structure, [swapped.get(x, x) for x in given])
        returned, results = split(function(*args, **kwargs))
    places = {tensor._value(): at for at, tensor in enumerate(results)}
    orders = [sorted(range(x.ndim), key=lambda at: -abs(x._view.strides[at])) for x in results]
    return _Called(
        _Layout(returned, orders),
        [tensor.transpose(order)._value() for tensor, order in zip(results, orders)],
        [_Write(tensor, value, places.get(value)) for tensor, value in outcome.writes],
        {x._storage.use().state for x in given if x not in outcome.named},
    )


def _flat(
    name: str, gradient: Callable[..., Any], layout: _Layout, structure: trees.Structure
) -> Callable[..., list[Tensor | None]]:
    """A user's rule, as a function of lists of tensors."""

    def flat(cotangents: Any, outputs: Any, inputs: Any, wanted: Any) -> list[Tensor | None]:
        args, kwargs = join(structure, inputs)
        leading = (join(layout.structure, layout.restore(x)) for x in (cotangents, outputs))
        parts = gradient(*leading, *args, **kwargs)
        parts = parts if isinstance(parts, tuple) else (parts,)
        found = [x for argument, part in zip(args, parts) for x in _matched(name, argument, part)]
        if any(wanted[len(found) :]):
            raise TypeError(
                f"{name}: its gradient covers {min(len(parts), len(args))} of the positional "
                "arguments, and another argument is differentiated"
            )
        return found

    return flat


def _matched(name: str, argument: Any, part: Any) -> list[Tensor | None]:
    """A gradient for each of an argument's tensors."""
    tensors = split(argument)[1]
    if part is None or not tensors:
        return [None] * len(tensors)
    part = {key: part[key] for key in argument} if isinstance(argument, dict) else part
    found = trees.leaves_of(part, lambda value: value is None or isinstance(value, Tensor))
    shapes = [tensor.shape for tensor in tensors]
    got = [shape if x is None else x.shape for x, shape in zip(found, shapes)]
    if len(found) != len(tensors) or got != shapes:
        raise ValueError(f"{name}: expected gradients of shapes {shapes}, got {got}")
    return found
