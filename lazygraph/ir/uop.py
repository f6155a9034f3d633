"""The lazy graph.

A UOp stands for an immutable value or for an effect. Evaluation never changes what a UOp means, but
it *settles* the node: as in any lazy language, the recipe is dropped and the result is kept.

The states of one buffer form a chain: any value, then `AFTER(state, effect)` for each write.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Iterable
from enum import Enum, auto
from typing import Any, NamedTuple

from .dtypes import DType
from .integers import Int
from .origin import origin
from .region import Region
from .view import Shape, View


class Op(Enum):
    """Each comment gives the sources, and after the semicolon the argument."""

    BUFFER = auto()  # ; data that exists already, in `UOp.buffer`
    EMPTY = auto()  # ; memory that holds nothing yet
    CONST = auto()  # ; the bits of a scalar
    ARANGE = auto()  # ; a Ramp
    VIEW = auto()  # value; a View of it, in units of this node's dtype
    MATH = auto()  # operands of this shape, or scalars; a Math operation
    REDUCE = auto()  # value; a Reduction
    MATMUL = auto()  # two stacks of matrices with the same leading dimensions;
    CONCAT = auto()  # parts; the axis
    GATHER = auto()  # value, then an index tensor for each of its leading dimensions;
    ENCODE = auto()  # float32 value; the Encoding that it is rounded to, as bytes
    DECODE = auto()  # bytes; the Encoding in which they stand for float32 elements
    COPY = auto()  # value; the same elements as a state of their own
    CONTIGUOUS = auto()  # value; a COPY that is never fused away
    TRANSFER = auto()  # value on another device;

    STORE = auto()  # state, value; the View of the state that is written
    CALL = auto()  # a state for each tensor argument; a Call
    ORDER = auto()  # state, then the states that its users must wait for; writes nothing
    AFTER = auto()  # state, effect; the same buffer once that effect has run

    PLACE = auto()  # ; what `Tensor.uop` gives: the tensor, its version and its value then

    __hash__ = object.__hash__


_BUFFER = Op.BUFFER  # Python 3.11 takes long to find an enum's member
EFFECTS = frozenset({Op.STORE, Op.CALL, Op.ORDER})
# How many calls up the user's line is at the least, since looking at a frame takes 0.1 µs. The
# nodes that have none are no work of their own, and most operations make several.
_ORIGIN_DEPTHS = dict.fromkeys(set(Op) - {Op.BUFFER, Op.CONST, Op.VIEW, Op.AFTER, Op.PLACE}, 3)
_ORIGIN_DEPTHS[Op.MATH] = 7


class Ramp(NamedTuple):
    """`start + step * position`."""

    start: Int
    step: int

    def map(self, function: Callable[[Int], Int]) -> Ramp:
        return Ramp(function(self.start), self.step)


class Reduction(NamedTuple):
    op: Any  # Math.ADD, MUL, MAX or MIN
    axis: int

    def __str__(self) -> str:
        return f"{self.op}, axis={self.axis}"


class Call(NamedTuple):
    program: Any  # a tile program, whose parameter `i` points `offsets[i]` bytes into source `i`
    offsets: tuple[int, ...]
    scalars: tuple[Int, ...]
    limits: tuple[Region, ...]  # the arguments' views, which checks keep every access within

    def map(self, function: Callable[[Int], Int]) -> Call:
        return self._replace(scalars=tuple(map(function, self.scalars)))


def targets(op: Op, src: tuple[Any, ...], arg: Any) -> tuple[Any, ...]:
    """The states that an effect replaces: for a kernel, those that it really stores to."""
    return tuple(src[i] for i in arg.program.written) if op is Op.CALL else src[:1]


_interned: dict[tuple[Any, ...], weakref.ref[UOp]] = {}
# Gives a number that tells what is made from now on from what exists already.
next_serial = itertools.count().__next__


def forget_shared() -> None:
    """No node that exists now is found by interning again."""
    _interned.clear()


class UOp:
    """A node of the lazy graph, such as `x.uop`. Printing one shows the graph under it.

    Calling the class makes a node that equals no other. `UOp.shared` interns.
    """

    __slots__ = (
        "__weakref__",
        "_key",
        "arg",
        "buffer",
        "device",
        "dtype",
        "holders",
        "is_replaced",
        "op",
        "origin",
        "recomputed",
        "reference",
        "serial",
        "shape",
        "src",
        "users",
    )

    def __init__(
        self, op: Op, src: tuple[UOp, ...], arg: Any, shape: Shape, dtype: DType, device: Any
    ) -> None:
        self.op, self.src, self.arg = op, src, arg
        self.shape, self.dtype, self.device = shape, dtype, device
        self.serial = next_serial()  # program order, which is also a topological order
        self.origin = origin(depth) if (depth := _ORIGIN_DEPTHS.get(op)) else None
        self.buffer: Any = None
        self.recomputed = False  # it was computed inside some kernel, and would be again
        self.holders = 0  # how many storages have this as their state
        self.users: set[weakref.ref[UOp]] = set()
        self._key: tuple[Any, ...] | None = None
        self.reference = weakref.ref(self)
        for source in src:
            source.users.add(self.reference)
        self.is_replaced = False  # a write will overwrite its buffer
        if op in EFFECTS:
            for state in targets(op, src, arg):
                state.is_replaced = True

    @staticmethod
    def shared(
        op: Op, src: tuple[UOp, ...], arg: Any, shape: Shape, dtype: DType, device: Any
    ) -> UOp:
        key = (op, src, arg, shape, dtype, device)
        if (known := _interned.get(key)) and (node := known()):
            return node
        node = UOp(op, src, arg, shape, dtype, device)
        node._key, _interned[key] = key, node.reference
        return node

    @staticmethod
    def holding(buffer: Any, shape: Shape, dtype: DType) -> UOp:
        """Data that exists already."""
        node = UOp(_BUFFER, (), None, shape, dtype, buffer.device)
        node.buffer = buffer
        return node

    def unshare(self, _table: dict[Any, Any] = _interned) -> None:
        """Never be found by interning again: this node is about to be written or settled."""
        # The table is a default argument because nodes outlive this module's globals at exit.
        if self._key is not None and _table.get(self._key) is self.reference:
            del _table[self._key]
        self._key = None

    def _detach(self) -> None:
        if self._key is not None:
            self.unshare()
        for source in self.src:
            source.users.discard(self.reference)

    __del__ = _detach

    def settle(self, buffer: Any) -> None:
        self._detach()
        self.op, self.src, self.arg, self.buffer = _BUFFER, (), None, buffer
        self.recomputed = False

    def live_users(self) -> list[UOp]:
        return [user for reference in tuple(self.users) if (user := reference())]

    def viewed(self, view: View, dtype: DType) -> UOp:
        if dtype == self.dtype and view == View.of(self.shape):
            return self
        return UOp.shared(Op.VIEW, (self,), view, view.shape, dtype, self.device)

    def derive(self, op: Op, *others: UOp, arg: Any = None) -> UOp:
        """A new node like this one, with this one as its first source."""
        return UOp(op, (self, *others), arg, self.shape, self.dtype, self.device)

    def like(self, src: tuple[UOp, ...], arg: Any, shape: Shape | None = None) -> UOp:
        """A new node that does to other sources what this one does."""
        node = UOp(
            self.op, src, arg, self.shape if shape is None else shape, self.dtype, self.device
        )
        node.origin = self.origin
        return node

    def store(self, value: UOp) -> UOp:
        """A raw write of `value` to this place. It happens when a `Tensor` is made from it."""
        return self.derive(Op.STORE, *_only_uops("store", [value]))

    def after(self, *effects: UOp) -> UOp:
        """This place, once the given stores have happened."""
        return self.derive(Op.AFTER, *_only_uops("after", effects))

    def __repr__(self) -> str:
        """The graph under this node, a line each."""

        def sources(node: UOp) -> tuple[UOp, ...]:
            return (node.arg.value,) if node.op is Op.PLACE else node.src

        nodes = ancestors([self], sources)
        number = {node: f"%{index}" for index, node in enumerate(nodes)}
        lines = []
        for node in nodes:
            parts = [number[source] for source in sources(node)]
            parts += [] if node.arg is None else [str(node.arg)]
            kind = f"{node.dtype}{list(node.shape)}"
            lines.append(f"{number[node]}: {kind} = {node.op.name}({', '.join(parts)})")
        return "\n".join(lines)


def _only_uops(method: str, values: Iterable[Any]) -> Iterable[UOp]:
    for value in values:
        if not isinstance(value, UOp):
            raise TypeError(f"{method}: expected a UOp such as x.uop, got {type(value).__name__}")
    return values


def ancestors(
    roots: Iterable[UOp], sources: Callable[[UOp], Iterable[UOp]] = lambda node: node.src
) -> list[UOp]:
    """The roots and all that they are computed from, in program order."""
    found = set(roots)
    pending = list(found)
    while pending:
        for source in sources(pending.pop()):
            if source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found, key=lambda node: node.serial)
