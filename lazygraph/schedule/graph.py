"""A frozen copy of the part of the lazy graph that is about to run.

It names no buffer and no variable's value, so it is both the scheduler's input and the key under
which the result is cached. Nodes are in program order and refer to each other by number.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

from ..ir import integers
from ..ir.dtypes import DType
from ..ir.integers import Atom, Expr, Int, Variable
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
        if isinstance(value, int):
            return value
        if len(value.terms) == 1 and not value.constant:  # most are a bare variable
            ((atom, scale),) = value.terms.items()
            if scale == 1 and (renamed := self._rename(atom)) is not None:
                return renamed
        return integers.substitute(value, self._rename)

    def _rename(self, atom: Atom) -> Expr | None:
        if not isinstance(atom, Variable):
            return None
        following, expression = _numbered(len(self), atom.least, atom.greatest)
        given = self.setdefault(atom, following)
        return expression if given is following else given.expr


@lru_cache(maxsize=1024)
def _numbered(number: int, least: int, greatest: int) -> tuple[Variable, Expr]:
    """Shared, so that keys are made of objects that know their hash and match by identity."""
    variable = Variable(f"v{number}", least, greatest)
    return variable, variable.expr


def freeze(uops: Sequence[UOp], outputs: Set[UOp]) -> tuple[Graph, Renamer]:
    place = {uop: at for at, uop in enumerate(uops)}.__getitem__
    inside = {uop.reference for uop in uops}
    rename, nodes = Renamer(), []
    for uop in uops:
        op, arg, shape = uop.op, uop.arg, uop.shape
        held = op is not Op.BUFFER and (uop.holders > 0 or not uop.users <= inside)
        role = Role.OUTPUT if uop in outputs else Role.HELD if held else Role.INNER
        arg = arg.map(rename) if op in _WITH_INTEGERS else arg
        shape = tuple(map(rename, shape)) if Expr in map(type, shape) else shape
        fields = (op, tuple(map(place, uop.src)), arg, shape, uop.dtype, uop.device, role)
        nodes.append(tuple.__new__(Node, fields))  # in half the constructor's time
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
