"""Place a kernel graph on a plane with Graphviz, which is given numbers and none of users' text."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import networkx as nx
import pygraphviz

_POINTS = 72  # in an inch, which is Graphviz's unit of size
_HEIGHT = 40
_REACH = 8  # rows that an edge may span and still be drawn when other edges imply it
_MAX_FAN = 6  # of such edges at one kernel
_FEW = 32  # kernels, among which there is room for implied edges that carry no data


@dataclass
class Box:
    x: float  # of its centre
    y: float
    width: float
    height: float


@dataclass
class Curve:
    first: int
    second: int
    points: list[list[float]]  # of a cubic spline


@dataclass
class Drawing:
    width: float
    height: float
    boxes: list[Box]
    curves: list[Curve]


def draw(graph: nx.DiGraph[int], widths: Sequence[int]) -> Drawing:
    edges = _visible_edges(graph)
    # The limits trade a little beauty for time, which otherwise grows fast with the graph.
    dot = pygraphviz.AGraph(
        directed=True,
        ranksep=0.4,
        nodesep=0.25,
        pack=24,
        packmode="array_t8",
        nslimit=4,
        mclimit=0.5,
    )
    dot.node_attr.update(shape="box", label="", fixedsize="true", height=_HEIGHT / _POINTS)
    dot.edge_attr.update(arrowhead="none")
    for number, width in enumerate(widths):
        dot.add_node(number, width=width / _POINTS)
    dot.add_edges_from(edges)
    dot.layout("dot")
    left, bottom, right, top = map(float, dot.graph_attr["bb"].split(","))

    def point(text: str) -> list[float]:
        x, y = map(float, text.split(","))
        return [round(x - left, 1), round(top - y, 1)]

    centres = (point(dot.get_node(number).attr["pos"]) for number in range(len(widths)))
    return Drawing(
        right - left,
        top - bottom,
        [Box(x, y, width, _HEIGHT) for (x, y), width in zip(centres, widths)],
        [Curve(a, b, list(map(point, dot.get_edge(a, b).attr["pos"].split()))) for a, b in edges],
    )


def _visible_edges(graph: nx.DiGraph[int]) -> list[tuple[int, int]]:
    """Those that no others imply, and short ones. Every edge at once would hide the structure."""
    row = {n: depth for depth, nodes in enumerate(nx.topological_generations(graph)) for n in nodes}
    needed = nx.transitive_reduction(graph)

    def is_clear(first: int, second: int) -> bool:
        is_crowded = max(len(graph.succ[first]), len(graph.pred[second])) > _MAX_FAN
        matters = len(graph) <= _FEW or "RAW" in graph.edges[first, second]["kinds"]
        return matters and row[second] - row[first] <= _REACH and not is_crowded

    return [edge for edge in graph.edges if needed.has_edge(*edge) or is_clear(*edge)]
