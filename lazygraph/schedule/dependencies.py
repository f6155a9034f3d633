"""Order steps by what they read and write.

Needs: steps in a legal order. Leaves: the edges into each step, with their kinds.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from ..ir.region import Region
from .steps import Steps

if TYPE_CHECKING:
    import networkx as nx

Edges = list[dict[int, set[str]]]  # for each step, those that it waits for, and why

_MAX_LIVE = 64  # accesses of one slot to compare a write with; beyond that it follows them all


def add_edge(edges: Edges, first: int, second: int, kind: str) -> None:
    if first != second:
        edges[second].setdefault(first, set()).add(kind)


def as_digraph(edges: Edges) -> nx.DiGraph[int]:
    """For searching and showing. Most schedules need neither, and networkx is slow to import."""
    import networkx as nx

    graph: nx.DiGraph[int] = nx.empty_graph(len(edges), nx.DiGraph)
    for later, awaited in enumerate(edges):
        graph.add_edges_from((n, later, {"kinds": set(kinds)}) for n, kinds in awaited.items())
    return graph


def find_dependencies(made: Steps) -> Edges:
    edges: Edges = [{} for _ in made.steps]
    reads: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    writes: dict[int, list[tuple[int, Region]]] = defaultdict(list)
    for number, step in enumerate(made.steps):
        for earlier in step.after:
            add_edge(edges, earlier, number, "AFTER")
        for slot, region, is_write in sorted(step.accesses, key=lambda access: access.writes):
            if is_write and len(reads[slot]) + len(writes[slot]) > _MAX_LIVE:
                region = Region.whole(made.slots[slot].nbytes)
            hazards = [(reads, "WAR"), (writes, "WAW")] if is_write else [(writes, "RAW")]
            for live, kind in hazards:
                for earlier, other in live[slot]:
                    if other.overlaps(region):
                        add_edge(edges, earlier, number, kind)
                if is_write:  # whatever conflicts with a covered access will follow this write
                    live[slot] = [entry for entry in live[slot] if not region.covers(entry[1])]
            (writes if is_write else reads)[slot].append((number, region))
    return edges
