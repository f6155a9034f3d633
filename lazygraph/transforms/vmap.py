"""`vmap`: run a function on one blank example, and make its graph again for them all."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from ..errors import TraceError
from ..ir.symbol import wrap
from ..ir.uop import Op, UOp, ancestors
from ..tensor import Tensor, creation, shapes
from ..tensor.manipulation import moveaxis
from ..tensor.tracing import trees
from ..tensor.tracing.containers import is_module, join, split
from ..tensor.tracing.recording import Batch, Recording, Rule, recording
from ..tensor.tracing.standins import Write, standing_in, tensor_of
from .batching import Batcher


def vmap(function: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """A function that gives what a loop over an axis would, in kernels that take all of it at once.

    `in_axes` is an axis or None, or a tuple with an entry for each positional argument. An entry
    may follow its argument's containers. Keyword arguments are mapped along their first axis, and
    the parameters of a mapped module have the axis. `out_axes` does the same for the result.
    """
    if not callable(function):
        raise TypeError(f"vmap: expected a function, got {type(function).__name__}")

    @functools.wraps(function, updated=())
    def mapped(*args: Any, **kwargs: Any) -> Any:
        with recording() as record:
            inputs = _Inputs((args, kwargs), _axes("in_axes", (in_axes, 0), (args, kwargs)))
            traced = _trace(function, inputs, record, out_axes)
            _refuse_escapes(inputs.batch)
            roots = traced.values + [write.value for write in traced.writes]
            batcher = _batched(record, inputs.batch, roots)
            results = [_result(batcher, *pair) for pair in zip(traced.values, traced.axes)]
            for tensor, value in traced.writes:
                tensor.assign(tensor_of(batcher.whole(value)))
        return join(traced.structure, results)

    return mapped


@contextmanager
def shared_by_examples(device: Any) -> Iterator[tuple[Any, Any]]:
    """Gives the example's number, or None, and the count of them over every level of `vmap`.

    The block may write tensors from outside, once, with values that all the examples share.
    """
    with recording() as record:
        number: Any = None
        count: Any = 1
        for batch in record.batches:
            size, own = wrap(batch.size), tensor_of(batch.number).to_device(device)
            number, count = own if number is None else number * size + own, count * size
        batches, record.batches = record.batches, []
        try:
            yield number, count
        finally:
            record.batches = batches


def _is_leaf(value: Any) -> bool:
    return isinstance(value, Tensor | np.ndarray) or is_module(value)


def _axes(name: str, axes: Any, tree: Any) -> list[int | None]:
    """An axis for each leaf of a tree, from a tree that may stop short of the leaves."""
    if not trees.is_container(axes):
        return [axes] * len(trees.leaves_of(tree, _is_leaf))
    if isinstance(axes, dict) and isinstance(tree, dict) and axes.keys() == tree.keys():
        pairs = [(axes[key], part) for key, part in tree.items()]
    elif all(isinstance(x, tuple | list) for x in (axes, tree)) and len(axes) == len(tree):
        pairs = list(zip(axes, tree))
    elif type(axes) is type(tree) and hasattr(tree, "__dataclass_fields__"):
        pairs = [(getattr(axes, key), getattr(tree, key)) for key in tree.__dataclass_fields__]
    else:
        size = f" of {len(tree)}" if isinstance(tree, tuple | list | dict) else ""
        raise ValueError(f"vmap: {name} has {axes} for a {type(tree).__name__}{size}")
    return [axis for pair in pairs for axis in _axes(name, *pair)]


class _Inputs:
    """The arguments of a call, and which of their tensors are mapped."""

    def __init__(self, arguments: Any, axes: list[int | None]) -> None:
        self.structure, self.leaves = trees.flatten(arguments, _is_leaf)
        like = next((leaf for leaf in self.leaves if isinstance(leaf, Tensor)), None)
        # Where each mapped tensor is: a position among the leaves, or a module's parameter.
        self.places: list[int | Tensor] = []
        self.given: list[Tensor] = []  # those tensors, with the mapped axis first
        for at, (leaf, axis) in enumerate(zip(self.leaves, axes)):
            if axis is None:
                continue
            if is_module(leaf):
                self.places += (tensors := [x for _, x in leaf.named_parameters()])
            else:
                self.places.append(at)
                tensors = [creation.as_tensor(leaf, like)]
            self.given += [moveaxis(x, shapes.as_axis("vmap", axis, x.ndim), 0) for x in tensors]
        sizes = list(dict.fromkeys(x._view.shape[0] for x in self.given))
        if len(sizes) != 1:
            raise ValueError(f"vmap: expected mapped axes of one size, got {sizes or 'none'}")
        self.batch = Batch(sizes[0])
        self.batch.number = self.blank(creation.arange(wrap(sizes[0]), device=self.given[0].device))

    def blank(self, tensor: Tensor) -> UOp:
        """A node with no values, which stands for any one example of the tensor."""
        node = UOp(Op.EMPTY, (), None, tensor._view.shape[1:], tensor.dtype, tensor.device)
        self.batch.examples[node] = tensor._value()
        return node


class _Traced(NamedTuple):
    """What the function returned and wrote, for one example."""

    structure: trees.Structure
    values: list[UOp]
    axes: list[int | None]
    writes: list[Write]


def _trace(
    function: Callable[..., Any], inputs: _Inputs, record: Recording, out_axes: Any
) -> _Traced:
    stand_ins = [Tensor._of(inputs.blank(tensor)) for tensor in inputs.given]
    placed = dict(zip(inputs.places, stand_ins))
    args, kwargs = join(inputs.structure, [placed.get(*pair) for pair in enumerate(inputs.leaves)])
    record.batches.append(inputs.batch)
    try:
        with standing_in("vmap", inputs.given, stand_ins) as outcome, _exchanged(placed):
            structure, results = split(result := function(*args, **kwargs))
            values = [tensor._value() for tensor in results]
    finally:
        record.batches.pop()
    axes = _axes("out_axes", out_axes, result)
    if len(axes) != len(values):
        raise TypeError("vmap: the function must return tensors, not NumPy arrays or modules")
    return _Traced(structure, values, axes, outcome.writes)


@contextmanager
def _exchanged(placed: dict[int | Tensor, Tensor]) -> Iterator[None]:
    """A module is passed as itself, so for a while its parameters become their stand-ins."""
    pairs = [(x, stand_in) for x, stand_in in placed.items() if isinstance(x, Tensor)]
    saved = [(x._storage, x._view, x._packing) for x, _ in pairs]
    for x, stand_in in pairs:
        x._storage, x._view, x._packing = stand_in._storage, stand_in._view, None
    try:
        yield
    finally:
        for (x, _), old in zip(pairs, saved):
            x._storage, x._view, x._packing = old


def _refuse_escapes(batch: Batch) -> None:
    """No tensor that outlives the call may be made from a blank, which has no values to give."""
    nodes = ancestors(batch.examples, UOp.live_users)
    if any(node.holders for node in nodes):
        gc.collect()
    if any(node.holders for node in nodes):
        raise TraceError(
            "vmap: the function keeps a tensor that differs from example to example, as in "
            "`self.last = h`; return it instead"
        )


def _batched(record: Recording, batch: Batch, roots: list[UOp]) -> Batcher:
    """Make again each node that depends on a blank. Under `grad`, stated gradients go with them."""
    batcher = Batcher(batch)
    for node in record.since(batch.start, roots):
        rule = record.rules.get(node) if record.levels else None
        nodes = rule.outputs if rule else (node,)
        sources = [source for other in nodes for source in other.src]
        sources += rule.inputs if rule else ()
        if node in batcher.made or batcher.made.keys().isdisjoint(sources):
            continue
        for other in nodes:
            batcher.add(other)
        if rule:
            axes = [0 if x in batcher.made else None for x in rule.inputs]
            gradient = functools.partial(_mapped_gradient, rule, axes)
            record.add(rule.map(lambda x: batcher.made.get(x, x))._replace(gradient=gradient))
    return batcher


def _mapped_gradient(
    rule: Rule,
    axes: list[int | None],
    cotangents: list[Tensor],
    outputs: list[Tensor],
    inputs: list[Tensor],
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """A rule's gradient for the whole batch. An input that all examples share gets their sum."""
    found = vmap(rule.gradient, (0, 0, axes, None))(cotangents, outputs, inputs, wanted)
    return [g.sum(0) if g is not None and axis is None else g for g, axis in zip(found, axes)]


def _result(batcher: Batcher, value: UOp, axis: int | None) -> Tensor:
    if axis is not None:
        at = shapes.as_axis("vmap", axis, len(value.shape) + 1)
        return moveaxis(tensor_of(batcher.whole(value)), 0, at).copy()
    if value in batcher.made:
        raise ValueError("vmap: out_axes is None for a result that differs from example to example")
    return tensor_of(value).copy()
