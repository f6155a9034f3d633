"""Lay out each temporary that derives from a transposed product as the product itself lies.

Needs: a fusion. Leaves: a view of the buffer for each temporary that is not in C order.

A product is computed and stored a vector of columns at a time, and so is a sum down columns, which
counts as one here. A convolution's columns are its channels, so between two convolutions the values
stay channels-last, whatever shape they are given.
"""

from __future__ import annotations

from ..ir.integers import is_linear
from ..ir.uop import Op
from ..ir.view import Shape, View, counters
from .fuse import Fusion
from .graph import Graph

_KEEP_AXES = frozenset({Op.MATH, Op.COPY, Op.CONCAT, Op.REDUCE})
_READ_BY_INDEX = _KEEP_AXES | {Op.VIEW, Op.MATMUL, Op.CONTIGUOUS, Op.STORE}


def arrange(graph: Graph, fusion: Fusion) -> dict[int, View]:
    columns: dict[int, int] = {}  # the axis that a product's columns have become, in each node
    layouts: dict[int, View] = {}
    for number, node in enumerate(graph):
        axis = _column_axis(graph, number, columns)
        if axis is None or node.shape[axis] == 1:
            continue
        columns[number] = axis
        if number in fusion.stored and View.of(node.shape).strides[axis] != 1:
            if number in fusion.kept or not all(isinstance(size, int) for size in node.shape):
                del columns[number]
            else:
                layouts[number] = _with_innermost(node.shape, axis)
    for number, node in enumerate(graph if layouts else ()):
        for source in node.src:
            if source in layouts and not _reads_well(graph, number, source, layouts[source]):
                del layouts[source]
    return layouts


def _column_axis(graph: Graph, number: int, columns: dict[int, int]) -> int | None:
    node = graph[number]
    if node.op is Op.MATMUL:
        return len(node.shape) - 1
    source = next((source for source in node.src if source in columns), None)
    if source is None and node.op is Op.REDUCE:
        later = range(node.arg.axis + 1, len(node.shape))
        return max((axis for axis in later if node.shape[axis] != 1), default=None)
    if source is None or node.op not in (*_KEEP_AXES, Op.VIEW):
        return None
    if node.op is not Op.VIEW:
        return columns[source]
    step = View.of(graph[source].shape).strides[columns[source]]
    return node.arg.strides.index(step) if step in node.arg.strides else None


def _with_innermost(shape: Shape, axis: int) -> View:
    order = [*range(axis), *range(axis + 1, len(shape)), axis]
    moved = View.of(tuple(shape[at] for at in order))
    return moved.permute([order.index(at) for at in range(len(shape))])


def _reads_well(graph: Graph, reader: int, source: int, layout: View) -> bool:
    """Writes, custom kernels and copies between devices take C order; a reshape may gather."""
    node = graph[reader]
    if node.op is Op.VIEW:
        address = layout.locate(node.arg.address(counters(node.shape)))
        return node.dtype == graph[source].dtype and is_linear(address)
    return node.op in _READ_BY_INDEX and not (node.op is Op.STORE and source == node.src[0])
