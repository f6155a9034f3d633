"""Order steps by what they read and write.

Needs: steps in a legal order. Leaves: a graph over their numbers, whose edges carry `kinds`.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from ..ir.region import Region
from .steps import Steps

if TYPE_CHECKING:
    import networkx as nx

_MAX_LIVE = 64  # accesses of one slot to compare a write with; beyond that it follows them all


def add_edge(graph: nx.DiGraph[int], first: int, second: int, kind: str) -> None:
    if first != second:
        graph.add_edge(first, second)
        graph.edges[first, second].setdefault("kinds", set()).add(kind)


def find_dependencies(made: Steps) -> nx.DiGraph[int]:
    import networkx as nx

    graph: nx.DiGraph[int] = nx.DiGraph()
    reads: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    writes: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    for number, step in enumerate(made.steps):
        graph.add_node(number)
        for earlier in step.after:
            add_edge(graph, earlier, number, "AFTER")
        for slot, region, is_write in sorted(step.accesses, key=lambda access: access.writes):
            if is_write and len(reads[slot]) + len(writes[slot]) > _MAX_LIVE:
                region = Region.whole(made.slots[slot].nbytes)
            hazards = [(reads, "WAR"), (writes, "WAW")] if is_write else [(writes, "RAW")]
            for live, kind in hazards:
                for earlier, other in live[slot]:
                    if other.overlaps(region):
                        add_edge(graph, earlier, number, kind)
                if is_write:  # whatever conflicts with a covered access will follow this write
                    live[slot] = [entry for entry in live[slot] if not region.covers(entry[1])]
            (writes if is_write else reads)[slot].append((number, region))
    return graph
