"""What fusion needs to know of each node that follows from its sources alone.

Needs: a graph, and the nodes that must have a buffer. Leaves: a record for each node.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from ..ir.scalar import COSTLY
from ..ir.uop import EFFECTS, Op
from ..ir.view import capacity
from .graph import Graph, Node

FREE = frozenset({Op.VIEW, Op.COPY, Op.CONST, Op.ARANGE, Op.DECODE})  # fused wherever that is legal


class Traits(NamedTuple):
    epoch: int  # the last write that it depends on
    expiry: float  # the first write that changes what it would read, were it inlined
    cost: float  # the simple operations that would recompute it; infinite if any is not simple
    level: int  # the most products and custom kernels on a path to it
    maps_products: bool  # it is an elementwise function of products, or of given data
    maps_totals: bool  # it is a reduction, or has an element for each of one that it could take in


def find_traits(graph: Graph, stored: set[int], replaced: dict[int, int]) -> list[Traits]:
    """`replaced` has the write that replaces each state."""
    found: list[Traits] = []
    for number, node in enumerate(graph):
        sources = [found[source] for source in node.src]
        epoch = number if node.op in EFFECTS else max((s.epoch for s in sources), default=-1)
        inlined = () if number in stored else node.src
        # A product that would be read too late takes a buffer itself, and spares its users one.
        inherited = (found[s] for s in inlined if s in stored or graph[s].op is not Op.MATMUL)
        expiry = min((s.expiry for s in inherited if s.expiry > epoch), default=math.inf)
        # The operands of an outer product are far smaller than it is, and can take buffers instead.
        paid = () if is_outer(graph, node) else sources
        cost = 0 if number in stored else _cost(node) + sum(s.cost for s in paid)
        level = max((s.level for s in sources), default=0) + (node.op in (Op.MATMUL, Op.CALL))
        is_map = node.op in (Op.MATH, Op.VIEW) and all(s.maps_products for s in sources)
        maps_products = is_map or node.op is Op.MATMUL or not sources
        totals = (graph[s] for s in node.src if found[s].maps_totals and s not in stored)
        maps_totals = node.op is Op.REDUCE or (
            node.op in (Op.MATH, Op.VIEW, Op.COPY)
            and any(capacity(total.shape) == capacity(node.shape) for total in totals)
        )
        expiry = replaced.get(number, expiry)
        found.append(Traits(epoch, expiry, cost, level, maps_products, maps_totals))
    return found


def is_outer(graph: Graph, node: Node) -> bool:
    operands = (graph[source] for source in node.src)
    return node.op is Op.MATH and all(x.op is Op.VIEW and x.arg.is_broadcast for x in operands)


def _cost(node: Node) -> float:
    if node.op in FREE:
        return 0
    return 1 if node.op is Op.MATH and node.arg not in COSTLY else math.inf
