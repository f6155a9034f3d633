"""Run a kernel on NumPy arrays, one task after another, and check every access that it makes.

It shares the tracer with the compiler and nothing else, so it is also an oracle for the back ends.
"""

from __future__ import annotations

import inspect
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from ..errors import KernelError
from ..ir import dtypes, integers
from ..ir.integers import Compound, Int, Variable
from ..ir.scalar import Math, identity
from ..ir.view import View
from . import instructions
from .axes import Axes, Axis, Computed
from .builder import building
from .instructions import Instruction, Value
from .target import CPU_TILES, RegisterBlock, Target
from .values import Reference, as_argument

_TARGET = Target(CPU_TILES, threads=1, vector=1, block=RegisterBlock(1, 1), alignment=1)
_NOBODY, _SEVERAL = -1, -2  # in place of a task's number
_READS, _WRITES = 0, 1
_FUNCTIONS: dict[Math, Callable[..., Any]] = {
    Math.ERF: np.vectorize(math.erf, otypes=[float]),
    Math.ROUND: lambda x: np.rint(x) if x.dtype.kind == "f" else x,
    Math.FAST_EXP2: np.exp2,
    Math.FMA: lambda a, b, c: a.astype(float) * b + c,
}
_ON_ARRAYS: dict[Any, Any] = {integers.minimum: np.minimum, integers.exclusive_or: operator.xor}


def interpret(kernel: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Call a kernel with NumPy arrays for its tensors. It writes them in place.

    An access out of range raises IndexError. A race between tasks, or a read of an element that
    was masked in a `numpy.ma` array and not yet written, raises KernelError. Each names the line.
    """
    function = inspect.unwrap(kernel)
    bound = inspect.signature(function).bind(*args, **kwargs)
    memories: list[_Memory] = []
    lines: dict[Instruction, str] = {}
    with building(function.__name__, _TARGET) as builder:
        builder.lines = lines

        def reference(name: str, array: np.ndarray) -> Reference:
            memories.append(_Memory(name, array))
            dtype = dtypes.as_dtype(array.dtype)
            return Reference(name, builder.parameter(1), View.of(array.shape), dtype)

        for name, value in bound.arguments.items():
            bound.arguments[name] = as_argument(name, value, np.ndarray, reference)
        function(*bound.args, **bound.kwargs)
        traced = builder.finish()
    if builder.native is not None:
        raise KernelError(f"{traced.name}: hand-written source cannot be interpreted")

    written = [memories[number] for number in traced.written]
    for a, b in itertools.combinations(written, 2):
        if np.shares_memory(a.array, b.array):
            raise ValueError(f"{traced.name}: it writes both {a.name} and {b.name}, which overlap")
    counts = [integers.evaluate(counter.stop) for counter in traced.grid]
    with np.errstate(all="ignore"):
        for number, place in enumerate(itertools.product(*map(range, counts))):
            _Task(number, dict(zip(traced.grid, place)), memories, lines).run(traced.body)
    for memory in written:
        memory.write_back()


class _Memory:
    """A flat copy of an argument, and who has touched each element."""

    def __init__(self, name: str, array: np.ndarray) -> None:
        self.name, self.array = name, array
        self.data = np.ma.getdata(array).flatten()
        self.unset = np.ma.getmaskarray(array).flatten()
        # For reads, then for writes: the task, and its line.
        self.tasks = np.full((2, array.size), _NOBODY)
        self.lines = np.empty((2, array.size), object)

    def _element(self, address: int) -> str:
        return f"{self.name}{[int(at) for at in np.unravel_index(address, self.array.shape)]}"

    def touch(self, addresses: np.ndarray, task: int, line: str, writes: bool) -> None:
        verbs = ("reads", "writes")
        for kind in (_WRITES, _READS) if writes else (_WRITES,):
            raced = addresses[~np.isin(self.tasks[kind, addresses], (_NOBODY, task))]
            if raced.size:
                raise KernelError(
                    f"{line}: task {task} {verbs[writes]} {self._element(raced[0])}, which "
                    f"another task {verbs[kind]} at {self.lines[kind, raced[0]]}"
                )
        if not writes and (unset := addresses[self.unset[addresses]]).size:
            raise KernelError(f"{line}: {self._element(unset[0])} is read before it is written")
        tasks, lines = self.tasks[int(writes)], self.lines[int(writes)]
        lines[addresses[tasks[addresses] == _NOBODY]] = line
        tasks[addresses] = np.where(np.isin(tasks[addresses], (_NOBODY, task)), task, _SEVERAL)

    def store(self, addresses: np.ndarray, values: np.ndarray, line: str) -> None:
        self.data[addresses], self.unset[addresses] = values, False
        bits = dtypes.unsigned(values.itemsize)
        if (lost := addresses[self.data[addresses].view(bits) != values.view(bits)]).size:
            raise KernelError(f"{line}: one store gives {self._element(lost[0])} different values")

    def write_back(self) -> None:
        stored = (self.tasks[_WRITES] != _NOBODY).reshape(self.array.shape)
        self.array[stored] = self.data[stored.ravel()]


class _Task:
    """A tile is an array with a dimension for each axis, which holds the valid positions only."""

    def __init__(
        self, number: int, counters: dict[Any, int], memories: list[_Memory],
        lines: dict[Instruction, str],
    ) -> None:  # fmt: skip
        self.number, self.counters, self.memories, self.lines = number, counters, memories, lines
        self.tiles: dict[Value | instructions.Cell, np.ndarray] = {}

    def run(self, body: list[Instruction]) -> None:
        for step in body:
            match step:
                case Value():
                    elements = dtypes.as_array(np.asarray(self.compute(step)), step.dtype)
                    self.tiles[step] = self.spread(elements, step.axes)
                case instructions.Assign():
                    self.tiles[step.cell] = self.tile(step.value, step.axes)
                case instructions.Store():
                    mask, addresses = self.touch(step)
                    values = self.tile(step.value, step.axes)[mask]
                    self.memories[step.parameter.number].store(addresses, values, self.lines[step])
                case instructions.Check() if not self.tile(step.condition, step.axes).all():
                    where = f"{self.lines[step]}: in task {self.number}"
                    raise IndexError(f"{where}, an index is out of range")
                case instructions.When() if self.tile(step.condition, ()):
                    self.run(step.body)
                case instructions.Loop():
                    for trip in range(self.index(step.counter.stop, ())):
                        self.counters[step.counter] = trip
                        self.run(step.body)

    def positions(self, axis: Axis) -> np.ndarray:
        start, stop = self.index(axis.start, ()), self.index(axis.stop, ())
        return np.arange(start, min(stop, start + axis.extent))

    def spread(self, elements: Any, axes: Axes) -> np.ndarray:
        return np.broadcast_to(elements, [len(self.positions(axis)) for axis in axes])

    def tile(self, value: Value, axes: Axes) -> np.ndarray:
        """A value's elements over these axes, which include its own."""
        if isinstance(value, instructions.Constant):
            bits = np.array(value.bits, dtypes.unsigned(value.dtype.itemsize))
            return self.spread(bits.view(value.dtype), axes)
        return self.spread(_arranged(self.tiles[value], value.axes, axes), axes)

    def index(self, index: Int, axes: Axes) -> Any:
        terms = integers.terms(index).items()
        return sum((self.atom(atom, axes) * n for atom, n in terms), integers.constant(index))

    def atom(self, atom: integers.Atom, axes: Axes) -> Any:
        match atom:
            case Axis():
                return _arranged(self.positions(atom), (atom,), axes)
            case Computed():
                return self.tile(atom.value, axes).astype(np.int64)
            case Compound():
                function = _ON_ARRAYS.get(atom.function, atom.function)
                return function(self.index(atom.left, axes), self.index(atom.right, axes))
        return atom.value if isinstance(atom, Variable) else self.counters[atom]

    def touch(
        self, access: instructions.Load | instructions.Store
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which positions take part in an access, and their addresses."""
        axes, memory = access.axes, self.memories[access.parameter.number]
        mask = self.spread(True, axes) if access.mask is None else self.tile(access.mask, axes)
        addresses = self.spread(self.index(access.address, axes), axes)[mask]
        memory.touch(
            addresses, self.number, self.lines[access], isinstance(access, instructions.Store)
        )
        return mask, addresses

    def compute(self, value: Value) -> Any:
        axes = value.axes
        match value:
            case instructions.Position():
                return self.index(value.index, axes)
            case instructions.Holds():
                return self.index(value.index, axes) >= 0
            case instructions.Current():
                return self.tiles[value.cell]
            case instructions.Load():
                mask, addresses = self.touch(value)
                loaded = np.zeros(mask.shape, value.dtype)
                loaded[mask] = self.memories[value.parameter.number].data[addresses]
                return loaded
            case instructions.Reduce():
                elements = self.tile(value.operand, axes + value.over)
                over, start = range(len(axes), elements.ndim), identity(value.op, value.dtype)
                return getattr(np, value.op.value).reduce(elements, tuple(over), initial=start)
            case instructions.Dot():
                left = self.tile(value.left, (axes[0], value.depth)).astype(value.dtype)
                right = self.tile(value.right, (value.depth, axes[1])).astype(value.dtype)
                return self.tile(value.initial, axes) + left @ right
            case instructions.Take():
                return self.take(value)
        assert isinstance(value, instructions.Apply)
        return _apply(value, [self.tile(operand, axes) for operand in value.operands])

    def take(self, take: instructions.Take) -> np.ndarray:
        others = tuple(axis for axis in take.operand.axes if axis is not take.along)
        slices = self.tile(take.operand, (take.along, *others))
        wanted = self.index(take.position, take.axes)
        taken = np.zeros((), take.dtype)
        for position, elements in zip(self.positions(take.along), slices):
            taken = np.where(wanted == position, _arranged(elements, others, take.axes), taken)
        return taken


def _arranged(elements: np.ndarray, own: Axes, axes: Axes) -> np.ndarray:
    """Dimensions in the order of `axes`, of size 1 for those that the elements do not vary on."""
    ordered = np.transpose(elements, [own.index(axis) for axis in axes if axis in own])
    return np.expand_dims(ordered, tuple(at for at, axis in enumerate(axes) if axis not in own))


def _apply(value: instructions.Apply, operands: list[np.ndarray]) -> Any:
    if value.op is Math.CAST:
        return operands[0]
    if value.op is Math.BITCAST:
        return operands[0].view(value.dtype)
    function = _FUNCTIONS.get(value.op) or getattr(np, value.op.value)
    return function(*(x.astype(dtypes.accumulator(x.dtype)) for x in operands))
