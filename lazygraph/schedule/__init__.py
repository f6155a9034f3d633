"""From a frozen graph to kernels, their order and their memory.

`schedule` lists the passes. `fuse` draws on `traits` and `uses`, and `steps` on `formulas`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ..settings import settings
from .arrange import arrange
from .dependencies import Edges, find_dependencies
from .fuse import fuse
from .graph import Graph
from .inline import inline_producers
from .memory import plan_memory
from .phases import find_phases
from .steps import Slot, Step, make_steps
from .verify import verify


@dataclass
class Schedule:
    graph: Graph
    steps: list[Step]
    slots: list[Slot]
    slot_of: dict[int, int]
    edges: Edges
    arenas: dict[Any, int]  # bytes, for each device

    @property
    def peak_bytes(self) -> int:
        """What a run allocates."""
        return sum(self.arenas.values()) + sum(slot.nbytes for slot in self.slots if slot.is_fresh)


def schedule(graph: Graph) -> Schedule:
    fusion = fuse(graph)
    fusion.layouts = arrange(graph, fusion)
    made = make_steps(graph, fusion)
    inline_producers(made)
    edges, phases = find_phases(made, find_dependencies(made))
    arenas = plan_memory(made, edges, phases, reuse=settings.planner)
    if settings.verify:
        verify(graph, made, edges)
    return Schedule(graph, made.steps, made.slots, made.slot_of, edges, arenas)
