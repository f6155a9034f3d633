"""Group steps into phases, within which none waits for another.

Needs: steps and their dependencies. Leaves: both, renumbered phase by phase, and each step's phase.
"""

from __future__ import annotations

from .dependencies import Edges
from .steps import Steps

# The earlier a step runs the longer its result is held, so it moves up only this many phases, and
# only into one that has made fewer than this many bytes of temporaries.
_REACH = 4
_ROOM = 8 << 20


def find_phases(made: Steps, edges: Edges) -> tuple[Edges, list[int]]:
    phases = _assign(made, edges)
    order = sorted(range(len(phases)), key=phases.__getitem__)
    place = made.keep(order)
    return [{place[n]: kinds for n, kinds in edges[old].items()} for old in order], sorted(phases)


def _assign(made: Steps, edges: Edges) -> list[int]:
    """The earliest phase that each step may have, within the limits above."""
    phases: list[int] = []
    filled = [0]  # bytes, for each phase so far
    last_write: dict[int, int] = {}  # the writes to a slot stay in program order
    for number, step in enumerate(made.steps):
        written = step.written
        fresh = (made.slots[slot] for slot in written if slot not in last_write)
        nbytes = sum(slot.nbytes for slot in fresh if slot.is_temporary)
        bounds = [phases[earlier] + 1 for earlier in edges[number]]
        bounds += [last_write.get(slot, 0) for slot in written]
        phase = max(0, len(filled) - 1 - _REACH, *bounds)
        while phase < len(filled) - 1 and filled[phase] + nbytes > _ROOM:
            phase += 1
        if phase == len(filled):
            filled.append(0)
        filled[phase] += nbytes
        phases.append(phase)
        last_write |= dict.fromkeys(written, phase)
    return phases
