"""Find the sweeps that a lone thread does together, in one loop nest.

Needs: a tile program and its sweeps. Leaves: runs of sweeps over the same axes.

A run ends in a reduction, which then takes its elements from registers, or it starts with a
product, whose elements it takes while they are in the first cache.
"""

from __future__ import annotations

from ...lang.axes import is_contiguous
from ...lang.instructions import (
    Apply,
    Assign,
    Block,
    Dot,
    Instruction,
    Load,
    Reduce,
    Store,
    flatten,
)
from ...lang.program import Program
from .placement import Sweep, taken_from

_MAX_SHARED = 4  # sweeps in one loop nest, whose values must all fit in registers


def shared_nests(
    program: Program, sweeps: dict[Instruction, Sweep]
) -> dict[Instruction, list[Instruction]]:
    """Each run, by its first sweep."""
    taken, nests = set(taken_from(program)), {}
    for body in [program.body, *(b.body for b in flatten(program.body) if isinstance(b, Block))]:
        run: list[Instruction] = []
        for root in filter(sweeps.__contains__, body):
            joins = run and taken.isdisjoint(sweeps[root].kept) and _joins(root, run, sweeps)
            run = [*run, root] if joins else [root]
            if joins and (isinstance(root, Reduce) or isinstance(run[0], Dot)):
                nests[run[0]] = run
    return nests


def _joins(root: Instruction, run: list[Instruction], sweeps: dict[Instruction, Sweep]) -> bool:
    """Whether a sweep may do some of its elements before those of a run have done all of theirs."""
    first, folds = run[0], [other for other in run if isinstance(other, Reduce)]
    if set(sweeps[root].axes) != set(sweeps[first].axes) or isinstance(run[-1], Store):
        return False
    if isinstance(first, Dot):
        if isinstance(root, Store):
            loads = (load for other in run for load in sweeps[other].loads)
            transposes = is_contiguous(root.address, first.axes[0], 2)  # which takes whole squares
            return not transposes and all(load.parameter is not root.parameter for load in loads)
        return isinstance(root, Apply | Assign)
    return (
        all(isinstance(sweep, Apply | Load | Assign | Reduce) for sweep in (first, root))
        and len(run) < _MAX_SHARED
        and not any(fold in sweeps[root].kept for fold in folds)
        and all(fold.over == root.over for fold in folds if isinstance(root, Reduce))
    )
