"""Make one tile program of a producer and a consumer, so that the result never reaches memory.

The producer either runs first, as a prologue, or is spliced into the consumer's loads. The joined
program takes the consumer's other parameters, and then the producer's inputs.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from ...ir.integers import Variable
from ...lang.axes import Counter
from ...lang.builder import building
from ...lang.instructions import (
    Instruction,
    Load,
    Loop,
    Once,
    Parameter,
    Scratch,
)
from ...lang.printer import describe
from ...lang.program import Program
from ...lang.rewrite import Rewriter
from ...lang.target import Target
from .formula import Formula
from .tiling import element, tile_program


class Joined(NamedTuple):
    program: Program
    places: list[int]  # of each of its variables, among the consumer's and then the producer's


class _Renamer(Rewriter):
    """Gives a program's parameters and variables their places in the joined one."""

    def __init__(self, names: dict[Any, Any]) -> None:
        super().__init__()
        self.names = names

    def copy(self, item: Any) -> Any:
        is_named = isinstance(item, Parameter | Variable) and not isinstance(item, Scratch)
        return self.names[item] if is_named else super().copy(item)

    def _atom(self, atom: Any) -> Any:
        return self.names[atom].expr if isinstance(atom, Variable) else super()._atom(atom)


class _Join:
    """The consumer's variables get new names, so that they cannot clash with the producer's."""

    def __init__(self, consumer: Program, passed: Iterable[int], producer: Program) -> None:
        self.consumer = consumer
        dropped = [consumer.parameters[number] for number in passed]
        own = [old for old in consumer.parameters if old not in dropped]
        kept = own + producer.parameters[1:]
        self.parameters = [Parameter(number, old.alignment) for number, old in enumerate(kept)]
        self.inputs = self.parameters[len(own) :]
        self.variables = [
            Variable(f"s{n}", v.least, v.greatest) for n, v in enumerate(consumer.variables)
        ]
        self.names: dict[Any, Any] = dict(zip(own, self.parameters))
        self.names |= zip(consumer.variables, self.variables)
        self.variables += producer.variables

    def finish(self, rewriter: Rewriter, once: list[Instruction]) -> Joined:
        body = rewriter.block(self.consumer.body)
        if once and isinstance(body[0], Once):
            body[0].body[:0] = once
        elif once:
            body.insert(0, Once((), once))
        grid = list(map(rewriter.copy, self.consumer.grid))
        joined = Program(self.consumer.name, self.parameters, grid, body)
        joined.text, joined.variables = describe(joined)
        return Joined(joined, [self.variables.index(variable) for variable in joined.variables])


@lru_cache(maxsize=256)
def with_prologue(
    consumer: Program, passed: int, formula: Formula, nbytes: int, target: Target
) -> Joined:
    """Each worker first computes the whole result, into memory of its own."""
    if target.threads > 1:
        target = replace(target, tiles=replace(target.tiles, tasks=target.tiles.teams))
    producer = tile_program(formula, target)
    join = _Join(consumer, [passed], producer)
    number = -1 - len(consumer.parts.prologue)  # which no argument has, nor an earlier prologue
    scratch = Scratch(number, consumer.parameters[passed].alignment, nbytes)
    names: dict[Any, Any] = dict(zip(producer.parameters, [scratch, *join.inputs]))
    renamer = _Renamer(names | {variable: variable for variable in producer.variables})
    once = renamer.block(producer.body)
    for counter in reversed(producer.grid or [Counter(0, 1)]):  # its tasks become loops
        once = [Loop((), once, renamer.copy(counter))]
    main = _Renamer(join.names | {consumer.parameters[passed]: scratch})
    return join.finish(main, once)


class _Splicer(_Renamer):
    """Replaces each load of the producer's result by the formula for those elements."""

    def __init__(
        self, join: _Join, starts: dict[Parameter, int], formula: Formula, target: Target
    ) -> None:
        super().__init__(join.names | {parameter: parameter for parameter in starts})
        self.join, self.starts, self.formula, self.target = join, starts, formula, target

    def rewrite(self, instruction: Instruction) -> Instruction:
        if not isinstance(instruction, Load) or instruction.parameter not in self.starts:
            return super().rewrite(instruction)
        start = self.starts[instruction.parameter] // instruction.dtype.itemsize
        with building("", self.target) as builder:
            for outer in self.copies.values():  # the address may use any of them
                builder.declare(outer)
            value = element(self.formula, self.join.inputs, instruction.address + start).value
        self.bodies[-1] += builder.program.body
        return value


@lru_cache(maxsize=256)
def with_producer(
    consumer: Program, passed: tuple[tuple[int, int], ...], formula: Formula, target: Target
) -> Joined:
    """Each load computes its elements. `passed` has each parameter's byte offset in the result."""
    join = _Join(consumer, dict(passed), tile_program(formula, target))
    starts = {consumer.parameters[number]: offset for number, offset in passed}
    return join.finish(_Splicer(join, starts, formula, target), [])
