"""Join two tile programs, so that each worker of the second first runs all of the first."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from ..ir.integers import Variable
from .printer import describe
from .program import Instruction, Loop, Once, Parameter, Program, Scratch
from .rewrite import Rewriter


class _Renamer(Rewriter):
    """Gives a program's parameters and variables their places in the joined one."""

    def __init__(self, names: dict[Any, Any]) -> None:
        super().__init__()
        self.names = names

    def copy(self, item: Any) -> Any:
        return self.names[item] if isinstance(item, Parameter | Variable) else super().copy(item)

    def _atom(self, atom: Any) -> Any:
        return self.names[atom].expr if isinstance(atom, Variable) else super()._atom(atom)


@lru_cache(maxsize=256)
def with_prologue(
    program: Program, parameter: int, prologue: Program, nbytes: int
) -> tuple[Program, list[int]]:
    """What the prologue writes to its parameter 0, the program reads from `parameter`.

    That memory becomes the worker's own. The joined program takes the other parameters of the
    program and then of the prologue. The list gives each of its variables' place among theirs.
    """
    scratch = Scratch(-1, program.parameters[parameter].alignment, nbytes)
    parameters: list[Parameter] = []
    variables: list[Variable] = []
    renamers = []
    for part, passed in ((program, parameter), (prologue, 0)):
        names: dict[Any, Any] = {part.parameters[passed]: scratch}
        for old in part.parameters:
            if old not in names:
                parameters.append(names.setdefault(old, Parameter(len(parameters), old.alignment)))
        for variable in part.variables:
            names[variable] = Variable(f"s{len(variables)}", variable.least, variable.greatest)
            variables.append(names[variable])
        renamers.append(_Renamer(names))

    main, first = renamers
    once: list[Instruction] = first.block(prologue.body)
    for counter in reversed(prologue.grid):
        once = [Loop((), once, first.copy(counter))]
    body = [Once((), once), *main.block(program.body)]
    joined = Program(program.name, parameters, list(map(main.copy, program.grid)), body)
    joined.text, joined.variables = describe(joined)
    return joined, [variables.index(variable) for variable in joined.variables]
