"""`checkpoint`: compute values again for the gradient, rather than keep them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

from ..ir.uop import Op, UOp, next_serial
from ..tensor import Tensor
from ..tensor.tracing.containers import join, split
from ..tensor.tracing.recording import (
    Level,
    Rule,
    copy_graph,
    derivative_order,
    readable,
    recording,
)
from .pullback import pull_back

P = ParamSpec("P")
R = TypeVar("R")


def checkpoint(function: Callable[P, R]) -> Callable[P, R]:
    """The same function, of which `grad` keeps only the inputs.

    Its graph is what runs again, not its Python, so its writes and random draws happen once.
    """

    @functools.wraps(function, updated=())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if not derivative_order():
            return function(*args, **kwargs)
        with recording() as record:
            start = next_serial()
            structure, results = split(function(*args, **kwargs))
            # Only new storages get the rule: a view of an older tensor must stay a view of it.
            new = [x for x in results if x._storage.use().serial >= start]
            storages = list(dict.fromkeys(x._storage.use() for x in new))
            values = [storage.state for storage in storages]
            nodes, inputs = record.since(start, values), tuple(record.frontier(start, values))
            outputs = tuple(value.derive(Op.COPY) for value in values)
            again = functools.partial(_gradient, nodes, inputs, values)
            record.add(Rule("checkpoint", outputs, inputs, (), again))
            for storage, output in zip(storages, outputs):
                storage.move_to(output)
            return join(structure, results)

    return call


def _gradient(
    nodes: list[UOp],
    sources: tuple[UOp, ...],
    values: list[UOp],
    cotangents: list[Tensor],
    outputs: list[Tensor],
    inputs: list[Tensor],
    wanted: Sequence[bool],
) -> list[Any]:
    """Differentiate a copy of the function's `nodes`, which compute `values` from `sources`.

    The copy shares no node with the original and comes later in program order, so it runs during
    the backward pass, and the original's temporaries are free until then.
    """
    with recording() as record:
        start = next_serial()
        given = [tensor._value().derive(Op.COPY) for tensor in inputs]
        kept = {x: readable(x).derive(Op.COPY) for x in nodes if x in record.unrepeatable}
        record.unrepeatable.update(kept.values())
        copies = copy_graph((x for x in nodes if x not in kept), dict(zip(sources, given)) | kept)
        for node in nodes:
            if rule := record.rules.get(node):
                record.add(rule.map(copies.__getitem__))
        roots = [node for node, is_wanted in zip(given, wanted) if is_wanted]
        seeds = [(copies[value], g) for value, g in zip(values, cotangents)]
        found = iter(pull_back(record, Level(start, roots), seeds))
        return [next(found) if is_wanted else None for is_wanted in wanted]
