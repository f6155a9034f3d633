"""Copying a tile program, as the base of passes that change some of its instructions."""

from __future__ import annotations

from typing import Any

from ..ir import integers
from ..ir.integers import Expr
from .axes import Axis, Computed, Counter
from .instructions import Block, Cell, Instruction, Value


class Rewriter:
    def __init__(self) -> None:
        self.copies: dict[Any, Any] = {}
        self.bodies: list[list[Instruction]] = []  # those being filled, outermost first

    def rewrite(self, instruction: Instruction) -> Instruction:
        """Emit what replaces an instruction, whose inputs are copies already."""
        self.bodies[-1].append(instruction)
        return instruction

    def block(self, body: list[Instruction]) -> list[Instruction]:
        self.bodies.append([])
        for old in body:
            fields = {name: self.copy(held) for name, held in vars(old).items()}
            new = self.copies[old] = self.rewrite(type(old)(**fields))
            if isinstance(new, Block):
                new.body = self.block(new.body)
        return self.bodies.pop()

    def copy(self, item: Any) -> Any:
        """The new program's counterpart of an instruction's field."""
        if isinstance(item, tuple):
            return tuple(map(self.copy, item))
        if isinstance(item, Expr):
            return integers.substitute(item, self._atom)
        if isinstance(item, Value):
            return self.copies.get(item, item)
        if not isinstance(item, Axis | Counter | Computed | Cell):
            return item
        if item not in self.copies:
            self.copies[item] = self._fresh(item)
        return self.copies[item]

    def _atom(self, atom: Any) -> integers.Int | None:
        return self.copy(atom).expr if isinstance(atom, integers.Ranged) else None

    def _fresh(self, item: Axis | Counter | Computed | Cell) -> Any:
        if isinstance(item, Cell):
            return Cell(item.dtype, self.copy(item.axes))
        start, stop = self.copy(item.start), self.copy(item.stop)
        if isinstance(item, Axis):
            return Axis(start, stop, item.extent)
        if isinstance(item, Computed):
            return Computed(self.copy(item.value), start, stop)
        return Counter(start, stop)
