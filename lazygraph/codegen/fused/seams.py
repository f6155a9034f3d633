"""Find where the parts of a concatenated row meet, so that each can have a loop of its own.

One loop over the whole row would test every part's mask at every vector.
"""

from __future__ import annotations

from ...ir import integers
from ...lang.target import Target
from .division import Block
from .formula import Choose, Formula

# Each piece repeats the code of all that is computed from it, which must be worth compiling.
_MOST_PIECES = 4
_LEAST_ELEMENTS = 1 << 16


def find_seams(formula: Formula, row: Block, target: Target) -> list[int]:
    """The ends of the pieces, from 0 to the row's length; none if it is better left whole."""
    variable, size, extent = row
    elements = integers.greatest(integers.product(size for _, size in formula.domain))
    is_long = size == extent >= 2 * target.panel and elements >= _LEAST_ELEMENTS
    if target.threads > 1 or formula.encoding or not is_long:
        return []
    found = {0, extent}
    for test in (term.index for term in formula.terms if isinstance(term, Choose)):
        if integers.terms(test) == {variable: -1}:
            found.add(integers.constant(test) + 1)
        elif integers.terms(test) == {variable: 1}:  # the row is read backwards
            found.add(-integers.constant(test))
    seams = sorted(at for at in found if 0 <= at <= extent)
    return seams if 1 < len(seams) - 1 <= _MOST_PIECES else []
