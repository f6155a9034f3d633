"""Tile programs as text. Names depend only on structure, so the text also identifies a program."""

from __future__ import annotations

from collections import Counter as Tally
from typing import Any

from ..ir import dtypes, integers
from ..ir.integers import Expr, Ranged, Variable
from ..ir.scalar import Math
from .axes import Axis, Computed, Counter
from .instructions import Block, Cell, Constant, Parameter, Scratch, Value, walk
from .program import Program

_PREFIXES = {Variable: "n", Counter: "i", Axis: "a", Computed: "x", Cell: "cell", Value: "%"}


class _Printer:
    def __init__(self) -> None:
        self.names: dict[Any, str] = {}
        self.counts: Tally[str] = Tally()
        self.declarations: list[str] = []

    def show(self, item: Any) -> str:
        if isinstance(item, Expr):
            return integers.show(item, self.show)
        if isinstance(item, tuple):
            return f"[{', '.join(map(self.show, item))}]"
        if isinstance(item, Math):
            return item.value
        if isinstance(item, Scratch):  # numbered from -1 downwards
            return f"scratch{~item.number}({item.nbytes})"
        if isinstance(item, Parameter):
            return f"p{item.number}"
        if isinstance(item, Constant):
            value = dtypes.from_bits(item.bits, item.dtype)
            return f"{item.dtype}({value if value == value else hex(item.bits)})"
        prefix = next((text for kind, text in _PREFIXES.items() if isinstance(item, kind)), None)
        if prefix is None:
            return str(item)
        if item not in self.names:
            self.names[item] = f"{prefix}{self.counts[prefix]}"
            self.counts[prefix] += 1
            self.declare(item)
        return self.names[item]

    def declare(self, item: Any) -> None:
        if isinstance(item, Variable):
            meaning = f"in {item.least}..{item.greatest + 1}"
        elif isinstance(item, Ranged):
            meaning = f"in {self.show(item.start)}..{self.show(item.stop)}"
            meaning += f", {item.extent} at a time" if isinstance(item, Axis) else ""
            meaning += f", from {self.show(item.value)}" if isinstance(item, Computed) else ""
        else:
            return
        self.declarations.append(f"  where {self.names[item]} {meaning}")


def describe(program: Program) -> tuple[str, list[Variable]]:
    """The program's text, and its free variables in the order that the text numbers them."""
    printer = _Printer()
    pointers = ", ".join(f"p{p.number} align {p.alignment}" for p in program.parameters)
    lines = [f"kernel {program.name}({pointers}) for tasks {printer.show(tuple(program.grid))}"]
    for instruction, within in walk(program.body):
        fields = (v for k, v in vars(instruction).items() if k not in ("axes", "dtype", "body"))
        arguments = ", ".join(printer.show(item) for item in fields if item is not None)
        line = f"{type(instruction).__name__.lower()} {arguments}"
        if isinstance(instruction, Value):
            kind = f"{instruction.dtype}{printer.show(instruction.axes)}"
            line = f"{printer.show(instruction)}: {kind} = {line}"
        elif instruction.axes:  # its other fields may not name them all, as in `out[i // 64] = 1`
            line += f" over {printer.show(instruction.axes)}"
        lines.append("  " * (len(within) + 1) + line + ":" * isinstance(instruction, Block))
    variables = [item for item in printer.names if isinstance(item, Variable)]
    return "\n".join(lines + printer.declarations), variables
