"""Find the trips of a loop that need no masks: those away from an edge or a diagonal.

Needs: a loop. Leaves: what is true throughout such a trip, and the test for one.
"""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass, field

from ...ir import integers
from ...ir.integers import Compound, Int
from ...lang.axes import Axis, axes_of, union, values_in
from ...lang.instructions import Block, Holds, Loop, Reduce
from .products import Method, Product


@dataclass
class Interior:
    whole: set[Axis] = field(default_factory=set)  # all of whose positions are valid
    true: set[Holds] = field(default_factory=set)  # at every position
    margins: list[Int] = field(default_factory=list)  # the trip is one if all are nonnegative


def find_interior(loop: Loop, known: Collection[object]) -> Interior:
    """`known` are the values from outside the loop.

    A second copy of the body is worth its compile time only where masks would hold up a warpgroup.
    """
    found = Interior()
    is_fast = any(isinstance(p, Product) and p.method is Method.WARPGROUP for p in loop.body)
    kinds = {type(instruction) for instruction in loop.body}
    if not is_fast or Reduce not in kinds or any(issubclass(kind, Block) for kind in kinds):
        return found

    def admits(margin: Int | None) -> bool:
        """Add a condition to the test, if it can be worked out at the top of a trip."""
        if margin is None or not all(value in known for value in values_in(margin)):
            return False
        if integers.least(margin) < 0:
            found.margins.append(margin)
        return True

    axes = union(instruction.axes for instruction in loop.body)
    moving = [axis for axis in axes if loop.counter in integers.leaves(axis.start)]
    found.whole = {axis for axis in moving if admits(axis.stop - axis.start - axis.extent)}
    tests = [test for test in loop.body if isinstance(test, Holds) and set(test.axes) & set(moving)]
    found.true = {test for test in tests if admits(_extreme(test.index, least=True))}
    return found


def _extreme(index: Int, least: bool) -> Int | None:
    """A bound on an index over the whole tile, if it grows or shrinks steadily along each axis."""
    bound: Int = integers.constant(index)
    for atom, scale in integers.terms(index).items():
        wants_least = least == (scale > 0)
        part: Int | None = None
        if not axes_of(atom.expr):
            part = atom.expr
        elif isinstance(atom, Axis):
            part = atom.start + (0 if wants_least else atom.extent - 1)
        elif isinstance(atom, Compound) and atom.function is operator.floordiv:
            inner = _extreme(atom.left, wants_least) if isinstance(atom.right, int) else None
            part = None if inner is None else inner // atom.right
        if part is None:
            return None
        bound = bound + part * scale
    return bound
