"""Which elements of its sources one element of a node is made from.

This is all that fusion and formula building know about movement, so they cannot disagree.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ..ir import dtypes, integers
from ..ir.integers import Atom, Compound, Int, Variable, greatest, least, leaves
from ..ir.uop import Op, Ramp
from ..ir.view import Shape, View, capacity, counters, unravel
from .graph import Graph


class Use(NamedTuple):
    position: Int  # in a buffer of the node's shape
    guards: tuple[Int, ...] = ()  # the element is needed only where all of these are >= 0


class Domain(NamedTuple):
    """Of the kernel of a value or of a STORE."""

    loops: list[tuple[Variable, Int]]  # each with its count
    use: Use  # the element that one point of them computes
    address: Int  # where that goes


class FoldLoop(NamedTuple):
    """The loop of a REDUCE or a MATMUL."""

    variable: Variable
    size: Int


class Part(NamedTuple):
    """A source of a CONCAT."""

    source: int
    use: Use
    test: Int  # negative where the element comes from a later part


class Pick(NamedTuple):
    """An index of a GATHER."""

    place: Int
    atom: Atom | None  # that stands for it, if it must be read and checked


@dataclass(frozen=True)
class Within:
    """As a Compound's function: its left operand, which guards keep in `range(size)`."""

    size: int

    def __call__(self, left: Int, right: Int = 0) -> Int:
        return Compound(self, left, right, 0, self.size - 1).expr


@dataclass(frozen=True)
class Element(Within):
    """As a Compound's function: the element at the left operand of an index tensor."""

    node: int


def _finest_shape(graph: Graph, root: int) -> Shape:
    """A root's shape or, if it only maps a flattened tensor, that tensor's, whose rows can fuse."""
    node = graph[root]
    shape, block = node.shape, 1
    if node.op is Op.ENCODE:
        shape, block = graph[node.src[0]].shape, node.arg.format.block
    if node.op in (Op.MATH, Op.COPY, Op.CONTIGUOUS, Op.ENCODE) and len(node.src) == 1:
        view = graph[node.src[0]]
        if view.op is Op.VIEW and view.arg == View.of(shape):
            inner = graph[view.src[0]].shape
            same = integers.product(inner) == integers.product(shape) and len(inner) > len(shape)
            if same and inner[-1] % block == 0 and View.of(inner).reshape(shape) == view.arg:
                return inner
    return shape


def domain_of(graph: Graph, root: int) -> Domain:
    node = graph[root]
    target: View = node.arg if node.op is Op.STORE else View.of(_finest_shape(graph, root))
    index = counters(target.shape)
    loops = [
        (v, size)
        for at, size in zip(index, target.shape)
        for v in leaves(at)
        if isinstance(v, Variable)
    ]
    return Domain(loops, Use(View.of(target.shape).address(index)), target.address(index))


def folded(graph: Graph, number: int) -> FoldLoop:
    node = graph[number]
    size = graph[node.src[0]].shape[node.arg.axis if node.op is Op.REDUCE else -1]
    return FoldLoop(Variable(f"r{number}", 0, greatest(size) - 1), size)


def parts(graph: Graph, number: int, use: Use) -> list[Part]:
    """Those of a CONCAT that a use can reach."""
    node, reached = graph[number], []
    index = unravel(use.position, node.shape)
    at = index[node.arg]
    for source in node.src:
        shape = graph[source].shape
        size = shape[node.arg]
        margins = (at, size - 1 - at)
        if all(greatest(margin) >= 0 for margin in margins):
            guards = tuple(margin for margin in margins if least(margin) < 0)
            index[node.arg] = Within(greatest(size))(at) if guards else at
            inner = _narrowed(View.of(shape).address(index), use.guards + guards)
            reached.append(Part(source, inner, test=size - 1 - at))
        at = at - size
    return reached


def picks(graph: Graph, number: int, use: Use) -> list[Pick]:
    """The indices of a GATHER."""
    node, found = graph[number], []
    shape = graph[node.src[0]].shape
    position = use.position // capacity(shape[len(node.src) - 1 :])
    for size, source in zip(shape, node.src[1:]):
        if (counted := _counted(graph, source, position, size)) is not None:
            found.append(Pick(counted, None))
        else:
            index = Element(greatest(size), source)(position)
            found.append(Pick(index, *integers.terms(index)))
    return found


def _counted(graph: Graph, number: int, position: Int, size: Int) -> Int | None:
    """An element of a view of `arange(size)`, as in `x[arange(len(x)), labels]`."""
    node = graph[number]
    while node.op is Op.VIEW and node.dtype == graph[node.src[0]].dtype:
        node, position = graph[node.src[0]], node.arg.locate(position)
    counts = node.op is Op.ARANGE and node.arg == Ramp(0, 1) and node.dtype == dtypes.int64
    return position if counts and node.shape == (size,) else None


def sources(graph: Graph, number: int, use: Use) -> list[tuple[int, Use]]:
    """The nodes that this element is computed from, each with the element that is wanted."""
    node, position = graph[number], use.position
    match node.op:
        case Op.CONCAT:
            return [(part.source, part.use) for part in parts(graph, number, use)]
        case Op.VIEW:
            positions = [node.arg.locate(position)]
        case Op.REDUCE:
            index = unravel(position, node.shape)
            index[node.arg.axis] = folded(graph, number).variable.expr
            positions = [View.of(graph[node.src[0]].shape).address(index)]
        case Op.MATMUL:
            *batch, row, column = unravel(position, node.shape)
            k = folded(graph, number).variable.expr
            left, right = (View.of(graph[source].shape) for source in node.src)
            positions = [left.address([*batch, row, k]), right.address([*batch, k, column])]
        case Op.GATHER:
            table, count = View.of(graph[node.src[0]].shape), len(node.src) - 1
            inner = capacity(table.shape[count:])
            start = table.address([pick.place for pick in picks(graph, number, use)])
            positions = [start + position % inner, *[position // inner] * count]
        case _:
            return [(source, use if graph[source].shape else Use(0)) for source in node.src]
    return [(source, _narrowed(at, use.guards)) for source, at in zip(node.src, positions)]


def _narrowed(position: Int, guards: tuple[Int, ...]) -> Use:
    """A guard that shares no variable with a position cannot be what keeps it in range."""
    variables = set(leaves(position)) if guards else set()
    return Use(position, tuple(guard for guard in guards if variables.intersection(leaves(guard))))
