"""The graph of one example, made again for a whole batch, which lies along a new first axis."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace

from ..ir import dtypes
from ..ir.integers import Int, greatest
from ..ir.region import Region
from ..ir.symbol import wrap
from ..ir.uop import Call, Op, Ramp, UOp, targets
from ..ir.view import Shape, View, capacity
from ..lang.axes import Counter
from ..lang.instructions import Instruction, Load, Store
from ..lang.printer import describe
from ..lang.program import Native, Program
from ..lang.rewrite import Rewriter
from ..tensor import shapes
from ..tensor.manipulation import broadcast_to
from ..tensor.tracing.recording import Batch, readable
from ..tensor.tracing.standins import tensor_of


class Batcher:
    """Maps the nodes of one example to those of the batch, by the rules at the end of this file."""

    def __init__(self, batch: Batch) -> None:
        self.size, self._blanks = batch.size, batch.examples
        self.made = dict(batch.examples)  # for each node that differs from example to example
        self.targets: dict[UOp, UOp] = {}  # for each state that such a node writes

    def add(self, node: UOp) -> None:
        if node.op not in RULES:
            raise NotImplementedError(f"vmap: {node.op.name} has no form for a batch")
        self.made[node] = RULES[node.op](self, node)

    def whole(self, node: UOp) -> UOp:
        """A node's value in every example."""
        if node in self.made:
            return self.made[node]
        return broadcast_to(tensor_of(node), (self.size, *node.shape))._value()

    def either(self, node: UOp) -> UOp:
        """A node for the batch or, if all examples share it, as it is."""
        return self.made.get(node) or readable(node)

    def target(self, state: UOp) -> UOp:
        """A state that is no tensor's, with a part for each example to write."""
        if state in self.targets:
            return self.targets[state]
        if state in self.made and state not in self._blanks:
            self.targets[state] = self.made[state]
        elif state not in self.made and state.op is Op.EMPTY:
            self.targets[state] = self.like(state, ())
        else:  # an argument of `vmap`, or a value that the examples share
            self.targets[state] = self.whole(state).derive(Op.COPY)
        return self.targets[state]

    def like(self, node: UOp, src: tuple[UOp, ...], arg: object = None) -> UOp:
        """The same operation on other sources, with the batch as a first axis."""
        return node.like(src, node.arg if arg is None else arg, (self.size, *node.shape))

    def view(self, view: View, state: UOp, dtype: dtypes.DType) -> View:
        """The same view of each example's part of a state."""
        step, rest = divmod(_nbytes(state), dtype.itemsize)
        if rest:
            raise NotImplementedError(f"vmap: {_nbytes(state)} bytes cannot be viewed as {dtype}")
        return View.strided((self.size, *view.shape), (step, *view.strides), view.offset)


def _nbytes(state: UOp) -> int:
    return capacity(state.shape) * state.dtype.itemsize


def _spread(node: UOp, shape: Shape) -> UOp:
    """A node broadcast to a shape whose first axes are its own."""
    strides = (*View.of(node.shape).strides, *[0] * len(shape))
    return node.viewed(View.strided(shape, strides, 0), node.dtype)


def _plain(batcher: Batcher, node: UOp, arg: object = None) -> UOp:
    return batcher.like(node, tuple(map(batcher.whole, node.src)), arg)


def _reduce(batcher: Batcher, node: UOp) -> UOp:
    return _plain(batcher, node, node.arg._replace(axis=node.arg.axis + 1))


def _view(batcher: Batcher, node: UOp) -> UOp:
    return _plain(batcher, node, batcher.view(node.arg, node.src[0], node.dtype))


def _math(batcher: Batcher, node: UOp) -> UOp:
    def operand(source: UOp) -> UOp:
        if not source.shape and source not in batcher.made:
            return readable(source)
        return _spread(batcher.whole(source), (batcher.size, *node.shape))

    return batcher.like(node, tuple(map(operand, node.src)))


def _gather(batcher: Batcher, node: UOp) -> UOp:
    table, *indices = node.src
    indices = list(map(batcher.whole, indices))
    if table in batcher.made:
        example = UOp(Op.ARANGE, (), Ramp(0, 1), (batcher.size,), dtypes.int64, node.device)
        indices.insert(0, _spread(example, indices[0].shape))
    return batcher.like(node, (batcher.either(table), *indices))


def _encode(batcher: Batcher, node: UOp) -> UOp:
    encoding = replace(node.arg, shape=(greatest(batcher.size), *node.arg.shape))
    return node.like((batcher.whole(node.src[0]),), encoding, (encoding.nbytes,))


def _store(batcher: Batcher, node: UOp) -> UOp:
    state, value = node.src
    view = batcher.view(node.arg, state, value.dtype)
    return node.like((batcher.target(state), batcher.whole(value)), view)


def _order(batcher: Batcher, node: UOp) -> UOp:
    state, *others = node.src
    return batcher.like(node, (batcher.target(state), *(batcher.made.get(x, x) for x in others)))


def _after(batcher: Batcher, node: UOp) -> UOp:
    state, effect = node.src
    return batcher.like(node, (batcher.target(state), batcher.made[effect]))


def _call(batcher: Batcher, node: UOp) -> UOp:
    """A tile program gets one more axis of tasks. Hand-written source runs once an example."""
    call, written = node.arg, dict.fromkeys(targets(node.op, node.src, node.arg))
    # The bytes from one example's part of each argument to the next: none, if they share it.
    steps = [_nbytes(x) if x in written or x in batcher.made else 0 for x in node.src]

    def states() -> tuple[UOp, ...]:
        return tuple(batcher.target(x) if x in written else batcher.either(x) for x in node.src)

    if not isinstance(call.program, Native):
        program = _ForEachExample(batcher.size, steps).of(call.program)
        count = greatest(batcher.size)
        limits = [
            Region(limit.start, (*limit.runs, (step, count))) if step else limit
            for limit, step in zip(call.limits, steps)
        ]
        return node.like(states(), Call(program, call.offsets, program.scalars, tuple(limits)))

    def one(example: int) -> UOp:
        offsets = tuple(at + example * step for at, step in zip(call.offsets, steps))
        limits = tuple(at.shifted(example * step) for at, step in zip(call.limits, steps))
        return node.like(states(), call._replace(offsets=offsets, limits=limits))

    last = shapes.few("vmap", operator.index(wrap(batcher.size)), "hand-written calls") - 1
    for example in range(last):
        effect = one(example)
        batcher.targets |= {x: batcher.target(x).derive(Op.AFTER, effect) for x in written}
    return one(last)


class _ForEachExample(Rewriter):
    """Adds the example to a program's grid, and to each of its addresses."""

    def __init__(self, size: Int, steps: list[int]) -> None:
        """`steps` has the bytes from one example to the next, for each parameter."""
        super().__init__()
        self.example, self.steps = Counter(0, size), steps

    def rewrite(self, instruction: Instruction) -> Instruction:
        if isinstance(instruction, Load | Store):
            step = self.steps[instruction.parameter.number] // instruction.dtype.itemsize
            instruction.address = instruction.address + self.example.expr * step
        return super().rewrite(instruction)

    def of(self, old: Program) -> Program:
        grid = [self.example, *map(self.copy, old.grid)]
        program = Program(old.name, old.parameters, grid, self.block(old.body))
        program.text, program.variables = describe(program)
        return program


RULES: dict[Op, Callable[[Batcher, UOp], UOp]] = {
    Op.VIEW: _view,
    Op.MATH: _math,
    Op.REDUCE: _reduce,
    Op.CONCAT: lambda batcher, node: _plain(batcher, node, node.arg + 1),
    Op.GATHER: _gather,
    Op.ENCODE: _encode,
    Op.DECODE: lambda batcher, node: _plain(batcher, node, batcher.made[node.src[0]].arg),
    Op.STORE: _store,
    Op.CALL: _call,
    Op.ORDER: _order,
    Op.AFTER: _after,
    **dict.fromkeys([Op.MATMUL, Op.COPY, Op.CONTIGUOUS, Op.TRANSFER], _plain),
}
