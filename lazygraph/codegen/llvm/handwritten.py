"""Give hand-written LLVM IR the entry point that every kernel has."""

from __future__ import annotations

import llvmlite.binding as llvm

from ...errors import KernelError
from ...lang.program import Native
from ..emitter import Code
from .function import ENTRY


def wrap(program: Native) -> Code:
    loads: list[str] = []
    passed = ["i64 %task"]

    def load(kind: str, word: int) -> str:
        name = f"%word{len(loads)}"
        loads.append(f"{name}.at = getelementptr i64, ptr %record, i64 {word}")
        loads.append(f"{name} = load {kind}, ptr {name}.at")
        return f"{kind} {name}"

    for word, (parameter,) in enumerate(program.arguments, len(program.parameters)):
        value = load("i64", word)
        if parameter is not None:
            loads.append(f"%pointer{word} = getelementptr i8, {load('ptr', parameter)}, {value}")
        passed.append(value if parameter is None else f"ptr %pointer{word}")
    passed += ["ptr %scratch"] * bool(program.scratch)
    _check(program, [argument.split()[0] for argument in passed])
    prologue = "\n  ".join(loads)
    source = f"""{program.source}
define void @{ENTRY}(i64 %first, i64 %last, ptr %record, ptr %scratch, ptr %error) nounwind {{
entry:
  {prologue}
  br label %test
test:
  %task = phi i64 [%first, %entry], [%next, %run]
  %more = icmp slt i64 %task, %last
  br i1 %more, label %run, label %done
run:
  call void @body({", ".join(passed)})
  %next = add i64 %task, 1
  br label %test
done:
  ret void
}}
"""
    return Code(source, 1, program.scratch)


def _check(program: Native, types: list[str]) -> None:
    """LLVM would abort on an invalid module, and accept a call with the wrong arguments."""
    module = llvm.parse_assembly(program.source, llvm.create_context())
    module.verify()
    wanted = f"void ({', '.join(types)})"
    bodies = (f for f in module.functions if f.name == "body" and not f.is_declaration)
    if (found := next((str(body.global_value_type) for body in bodies), "none")) != wanted:
        raise KernelError(f"{program.name}: expected a function @body of {wanted}, got {found}")
