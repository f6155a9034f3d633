"""The one race that a program's text shows: every task stores to the same place."""

from __future__ import annotations

from ..ir import integers
from ..ir.integers import Atom, Int
from .axes import Axis, Computed
from .instructions import Loop, Store, walk
from .program import Program


def shared_store(program: Program) -> Store | None:
    """A store that several tasks are sure to make to the same elements, if there is one."""
    several = {counter for counter in program.grid if integers.evaluate(counter.stop) > 1}
    if not several:
        return None
    for store, blocks in walk(program.body):
        is_unconditional = all(isinstance(block, Loop) for block in blocks)
        if isinstance(store, Store) and store.mask is None and is_unconditional:
            atoms = _atoms(*store.indices(), *(at for loop in blocks for at in loop.indices()))
            if several - atoms and not any(isinstance(atom, Computed) for atom in atoms):
                return store
    return None


def _atoms(*indices: Int) -> set[Atom]:
    """What some indices depend on, through the ends of their axes too."""
    found = {atom for index in indices for atom in integers.leaves(index)}
    return found.union(*(_atoms(x.start, x.stop) for x in found if isinstance(x, Axis)))
