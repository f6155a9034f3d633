"""The text of a kernel in LLVM IR, line by line. It runs a range of tasks:

void kernel(i64 first, i64 last, ptr record, ptr scratch, ptr error, i64 fresh)

`fresh` is zero if the worker's last call was for the same row of the table, and left this scratch.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from ...ir import dtypes
from ...ir.dtypes import DType, bool_
from ..emitter import Register

ENTRY = "kernel"
_PARAMETERS = (
    "i64 %first, i64 %last, ptr noalias %record, ptr noalias %scratch, ptr %error, i64 %fresh"
)


def element_type(dtype: DType) -> str:
    if dtype in dtypes.FLOATS:
        return {2: "half", 4: "float", 8: "double"}[dtype.itemsize]
    return "i1" if dtype == bool_ else f"i{8 * dtype.itemsize}"


def type_of(dtype: DType, width: int = 1) -> str:
    return element_type(dtype) if width == 1 else f"<{width} x {element_type(dtype)}>"


def suffix_of(dtype: DType, width: int) -> str:
    """A type as it is spelt in an intrinsic's name."""
    name = f"{'f' if dtype in dtypes.FLOATS else 'i'}{8 * dtype.itemsize}"
    return name if width == 1 else f"v{width}{name}"


def typed(value: Register) -> str:
    return f"{type_of(value.dtype, value.width)} {value.code}"


def integer_vector(values: Iterable[int], element: str = "i32") -> str:
    return f"<{', '.join(f'{element} {value}' for value in values)}>"


class Function:
    def __init__(self) -> None:
        self.needs_fence = False  # before it returns
        self._entry: list[str] = []
        self._body: list[str] = []
        self._declarations: dict[str, None] = {}
        self._numbers = itertools.count()

    def fresh(self, prefix: str) -> str:
        return f"{prefix}{next(self._numbers)}"

    def add(self, instruction: str) -> None:
        self._body.append(f"  {instruction}")

    def assign(self, instruction: str, at_entry: bool = False) -> str:
        """Gives the name of the result. One at the entry can be used anywhere."""
        name = self.fresh("%v")
        (self._entry if at_entry else self._body).append(f"  {name} = {instruction}")
        return name

    def branch(self, targets: str, next_label: str) -> None:
        """End a block, and start another."""
        self._body += [f"  br {targets}", f"{next_label}:"]

    def unrolling(self) -> str:
        """What asks for it, after the branch that closes a loop."""
        name = self.fresh("!")
        self._declarations[f'{name} = distinct !{{{name}, !{{!"llvm.loop.unroll.full"}}}}'] = None
        return f", !llvm.loop {name}"

    def call(self, result: str, function: str, *arguments: str) -> str:
        """The function is declared by the types that its arguments start with."""
        kinds = (x[: x.index(">") + 1] if x[0] == "<" else x.split()[0] for x in arguments)
        self._declarations[f"declare {result} @{function}({', '.join(kinds)})"] = None
        call = f"call {result} @{function}({', '.join(arguments)})"
        if result != "void":
            return self.assign(call)
        self.add(call)
        return ""

    def text(self, name: str) -> str:
        header = f'define void @{ENTRY}({_PARAMETERS}) nounwind "min-legal-vector-width"="512" {{'
        ending = ["  fence seq_cst", "  ret void"] if self.needs_fence else ["  ret void"]
        lines = [f"; {name}", header, *self._entry, *self._body, *ending, "}", *self._declarations]
        return "\n".join(lines)
