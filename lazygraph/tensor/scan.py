"""`scan`: a recurrence in plain tensor code, as one capture that is replayed at each position."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.symbol import LIMIT, variable
from ..runtime.device import Device
from ..settings import settings
from . import creation, shapes
from .core.storage import tracing
from .jit import jit
from .tensor import Tensor
from .tracing import trees
from .tracing.untraced import untraced

Step = Callable[[Any, Any], tuple[Any, Any]]

# A variable's bounds are part of a kernel, so scans up to this length share theirs.
_USUAL_LENGTH = 1 << 16


def scan(
    step: Step, carry: Any, xs: Any = None, length: int | None = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Run `carry, y = step(carry, x)` along the first axis of `xs`, as `jax.lax.scan` does.

    Gives the last carry and the stacked `y`s. All three may be nested containers of tensors.
    """
    device = next((x.device for x in _flatten((carry, xs))[1] if isinstance(x, Tensor)), None)
    inputs = _Tree("xs", xs, device)
    loop = _Loop(step, _Tree("carry", carry, device), inputs, _length(inputs, length), device)
    positions = range(loop.length)[:: -1 if reverse else 1]
    if not positions:
        loop.allocate(loop.call(loop.carry.map(Tensor.copy), inputs.map(_blank_row))[1])
    elif loop.is_unrolled:
        if tracing.is_active:  # the graph then holds every step
            shapes.few("scan", loop.length, "traced steps")
        for position in positions:
            loop.advance(position)
    else:
        advance, at = jit(loop.advance), variable("step", 0, max(loop.length, _USUAL_LENGTH) - 1)
        for position in positions:
            advance(at.bind(position))
    return loop.carry.map(Tensor.copy), loop.outputs.map(Tensor.copy)


def _flatten(tree: Any) -> tuple[trees.Structure, list[Any]]:
    kinds = (Tensor, np.ndarray, np.generic, int, float)
    return trees.flatten(tree, lambda value: isinstance(value, kinds))


class _Tree:
    """A container's tensors by their paths, so that the order of a dict's keys does not matter."""

    def __init__(self, name: str, tree: Any, device: Device | None) -> None:
        self.structure, leaves = _flatten(tree)
        tensors = (
            x if isinstance(x, Tensor) else creation.asarray(x, None, device) for x in leaves
        )
        self.leaves = dict(zip(trees.paths(self.structure, name), tensors))

    def map(self, function: Callable[[Tensor], Tensor]) -> Any:
        return trees.unflatten(self.structure, map(function, self.leaves.values()))

    def replace(self, function: Callable[[Tensor], Tensor]) -> None:
        self.leaves = {path: function(x) for path, x in self.leaves.items()}

    def types(self) -> dict[str, str]:
        return {path: f"{x.dtype}{list(x.shape)}" for path, x in self.leaves.items()}


def _length(inputs: _Tree, length: int | None) -> int:
    lengths = {} if length is None else {"length": operator.index(length)}
    for path, x in inputs.leaves.items():
        if not x.ndim:
            raise ValueError(f"scan: {path} has no axis to scan along")
        lengths[path] = operator.index(x.shape[0])
    if len(set(lengths.values())) != 1 or min(lengths.values()) < 0:
        raise ValueError(f"scan: expected one length, from xs or length, got {lengths or 'none'}")
    return shapes.few("scan", min(lengths.values()), "steps", LIMIT)


def _blank_row(x: Tensor) -> Tensor:
    return creation.zeros(x.shape[1:], x.dtype, x.device)


class _Loop:
    """The state of a scan, which each step updates in place."""

    def __init__(
        self, step: Step, carry: _Tree, inputs: _Tree, length: int, device: Device | None
    ) -> None:
        self.step, self.carry, self.inputs = step, carry, inputs
        self.length, self.device = length, device
        self.is_unrolled = tracing.is_active or not settings.replay
        self.outputs = _Tree("y", None, device)
        # In memory, every position is read by the same kernel; and the caller's tensors are safe.
        carry.replace(Tensor.contiguous)
        inputs.replace(Tensor.contiguous)

    def call(self, carry: Any, x: Any) -> tuple[_Tree, _Tree]:
        result = self.step(carry, x)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise TypeError("scan: the step must return a pair, (carry, y); y may be None")
        new = _Tree("carry", result[0], self.device)
        if new.types() != self.carry.types():
            raise TypeError(
                "scan: the step must keep the carry's structure, shapes and dtypes; "
                f"it took {self.carry.types()} and returned {new.types()}"
            )
        return new, _Tree("y", result[1], self.device)

    def allocate(self, y: _Tree) -> None:
        self.outputs.structure = y.structure
        for path, row in y.leaves.items():
            stacked = creation.empty((self.length, *row.shape), row.dtype, row.device)
            self.outputs.leaves[path] = stacked

    def advance(self, at: Any) -> None:
        new, y = self.call(self.carry.map(lambda x: x), self.inputs.map(lambda x: x[at]))
        if self.is_unrolled and not self.outputs.leaves:
            self.allocate(y)
        elif not self.outputs.leaves:
            with untraced():  # so that they are state which replays write, and not results
                self.allocate(y)
        for path, row in y.leaves.items():
            self.outputs.leaves[path][at] = row
        # One carry may be a view of another, so all are taken before any is written. Unrolled
        # steps must not fuse with each other, or no two kernels would be alike.
        new.replace(Tensor.contiguous if self.is_unrolled else Tensor.copy)
        for path, value in new.leaves.items():
            self.carry.leaves[path].assign(value)
