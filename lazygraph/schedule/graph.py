"""A frozen copy of the part of the lazy graph that is about to run.

It names no buffer and no variable's value, so it is both the scheduler's input and the key under
which the result is cached. Nodes are in program order and refer to each other by number.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from enum import IntEnum
from typing import Any, NamedTuple

from ..ir import integers
from ..ir.dtypes import DType
from ..ir.integers import Atom, Int, Variable
from ..ir.uop import EFFECTS, Op, UOp, targets
from ..ir.view import Shape


class Role(IntEnum):
    INNER = 0
    HELD = 1  # something outside the graph can still reach it
    OUTPUT = 2


class Node(NamedTuple):
    op: Op
    src: tuple[int, ...]
    arg: Any
    shape: Shape
    dtype: DType
    device: Any
    role: Role


Graph = tuple[Node, ...]


class Renamer(dict[Variable, Variable]):
    """Numbers variables as it meets them, and forgets their names and values."""

    def __call__(self, value: Int) -> Int:
        return value if isinstance(value, int) else integers.substitute(value, self._rename)

    def _rename(self, atom: Atom) -> Int | None:
        if not isinstance(atom, Variable):
            return None
        return self.setdefault(atom, Variable(f"v{len(self)}", atom.least, atom.greatest)).expr


def freeze(uops: Sequence[UOp], outputs: Set[UOp]) -> tuple[Graph, Renamer]:
    number = {uop: at for at, uop in enumerate(uops)}
    inside = {uop.reference for uop in uops}
    rename, nodes = Renamer(), []
    for uop in uops:
        held = uop.op is not Op.BUFFER and (uop.holders > 0 or not uop.users <= inside)
        role = Role.OUTPUT if uop in outputs else Role.HELD if held else Role.INNER
        arg = uop.arg.map(rename) if uop.op in _WITH_INTEGERS else uop.arg
        src = tuple([number[source] for source in uop.src])
        nodes.append(
            Node(uop.op, src, arg, tuple(map(rename, uop.shape)), uop.dtype, uop.device, role)
        )
    return tuple(nodes), rename


_WITH_INTEGERS = frozenset({Op.VIEW, Op.STORE, Op.ARANGE, Op.CALL})


def replacements(graph: Graph) -> dict[int, int]:
    """For each state that an effect in the graph replaces, that effect."""
    return {
        state: number
        for number, node in enumerate(graph)
        if node.op in EFFECTS
        for state in targets(node.op, node.src, node.arg)
    }
