"""Write out the formula of one fused kernel.

Needs: a graph, the nodes that have buffers, and a root. Leaves: a formula, with what it is run on.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..codegen.fused.formula import (
    Choose,
    Compute,
    Count,
    Decode,
    Fold,
    Formula,
    Literal,
    Lookup,
    Read,
    Term,
)
from ..ir import dtypes, integers
from ..ir.dtypes import DType
from ..ir.integers import Atom, Compound, Int, Variable
from ..ir.scalar import Math
from ..ir.uop import Op
from .fuse import Fusion
from .graph import Graph, Node
from .uses import Part, Use, Within, domain_of, folded, parts, picks, sources

ALIGNMENT = 16  # bytes; the most that a formula says of a pointer, since no load needs more
_NAMED = {Op.MATMUL: "matmul", Op.GATHER: "gather", Op.CONCAT: "concat", Op.ENCODE: "encode"}
_FOLDS = {Math.ADD: "sum", Math.MUL: "prod", Math.MAX: "max", Math.MIN: "min"}


class Pointer(NamedTuple):
    slot: int  # the buffer's number
    offset: int = 0  # in bytes


@dataclass
class Fused:
    formula: Formula
    pointers: list[Pointer]  # the first is to the result
    constants: dict[Variable, int] = field(default_factory=dict)  # which are passed as arguments
    states: set[int] = field(default_factory=set)  # the nodes that it reads from memory


class FormulaWriter:
    def __init__(self, graph: Graph, fusion: Fusion, slot: Callable[[int], int], root: int) -> None:
        self.graph, self.slot, self.root = graph, slot, root
        self.stored, self.layouts = fusion.stored, fusion.layouts
        self.terms: dict[Term, int] = {}
        self.known: dict[tuple[int, Use], int] = {}
        self.variables: dict[Atom, Variable] = {}  # of folds and lookups, numbered as they come
        self.depths: dict[Int, Variable] = {}  # the variable of the products of each depth
        self.pointers: dict[Pointer, int] = {}
        self.constants: dict[Variable, int] = {}
        self.states: set[int] = set()
        self.names: dict[str, None] = {}  # of its operations, of which the last few name the kernel
        self.has_rows = False  # a reduction depends on leading dimensions, which keep their order

    def write(self, into: int | None = None) -> Fused:
        """With `into`, a STORE's value goes to that buffer, and not to its target."""
        node = self.graph[self.root]
        domain, use, address = domain_of(self.graph, self.root)
        address, is_store = self._locate(self.root, address), node.op is Op.STORE
        dtype = self.graph[node.src[1]].dtype if is_store else node.dtype
        if into is None:
            target = self.slot(node.src[0] if is_store else self.root)
            _, address = self._pointer(target, address, dtype)
        else:
            _, address = self._pointer(into, use.position, dtype)
        if is_store:
            result = self.term(node.src[1], use)
            self.names["store"] = None
        else:
            result = self._compute(self.root, use)
        if self.root in self.layouts and not self.has_rows:  # then loop as the result lies
            domain.sort(key=lambda dimension: -(integers.stride(address, dimension[0]) or 0))
        formula = Formula(
            "_".join(list(self.names)[-4:]) or "copy",
            tuple(domain),
            tuple(self.terms),
            result,
            address,
            tuple(math.gcd(pointer.offset, ALIGNMENT) for pointer in self.pointers),
            node.arg if node.op is Op.ENCODE else None,
        )
        return Fused(formula, list(self.pointers), self.constants, self.states)

    def _locate(self, number: int, position: Int) -> Int:
        return self.layouts[number].locate(position) if number in self.layouts else position

    def _pointer(self, slot: int, address: Int, dtype: DType) -> tuple[int, Int]:
        """A constant offset moves into the pointer, so that one kernel serves every slice."""
        offset = max(integers.constant(address), 0)
        key = Pointer(slot, offset * dtype.itemsize)
        return self.pointers.setdefault(key, len(self.pointers)), address - offset

    def _index(self, index: Int) -> Int:
        """An index in the formula's own variables, without the bounds that guards gave it."""

        def resolve(atom: Atom) -> Int | None:
            if atom in self.variables:
                return self.variables[atom].expr
            if isinstance(atom, Compound) and isinstance(atom.function, Within):
                return self._index(atom.left)
            return None

        return integers.substitute(index, resolve)

    def _fresh(self, atom: Atom) -> Variable:
        name = f"k{len(self.terms)}_{len(self.variables)}"
        self.variables[atom] = Variable(name, 0, atom.greatest)
        return self.variables[atom]

    def _add(self, term: Term) -> int:
        return self.terms.setdefault(term.map(self._index), len(self.terms))

    def term(self, number: int, use: Use) -> int:
        if (number, use) not in self.known:
            if number in self.stored:
                self.known[number, use] = self._read(number, use, self.graph[number].dtype)
            else:
                self.known[number, use] = self._compute(number, use)
        return self.known[number, use]

    def _read(self, number: int, use: Use, dtype: DType) -> int:
        self.states.add(number)
        address = self._index(self._locate(number, use.position))
        parameter, address = self._pointer(self.slot(number), address, dtype)
        return self._add(Read(dtype, (), address, use.guards, parameter=parameter))

    def _compute(self, number: int, use: Use) -> int:
        node = self.graph[number]
        result = self._compute_node(number, use)
        self.has_rows |= node.op is Op.REDUCE
        if node.op in _NAMED or node.op is Op.REDUCE:
            self.names[_NAMED.get(node.op) or _FOLDS[node.arg.op]] = None
        elif node.op is Op.MATH and node.arg is not Math.CAST:
            self.names[node.arg.name.lower()] = None
        return result

    def _compute_node(self, number: int, use: Use) -> int:
        graph, node = self.graph, self.graph[number]
        inputs = sources(graph, number, use)
        match node.op:
            case Op.CONST:
                return self._constant(node.arg, node.dtype)
            case Op.ARANGE:
                value = node.arg.start + use.position * node.arg.step
                return self._add(Count(node.dtype, (), value))
            case Op.VIEW if node.dtype != graph[node.src[0]].dtype:
                return self._read(*inputs[0], node.dtype)
            case Op.DECODE:
                return self._decode(node, use)
            case Op.MATH:
                return self._math(node, inputs)
            case Op.REDUCE | Op.MATMUL:
                return self._fold(number, inputs)
            case Op.CONCAT:
                return self._concat(number, use)
            case Op.GATHER:
                return self._gather(number, use, inputs)
        return self.term(*inputs[0])  # it only moves or copies its source

    def _decode(self, node: Node, use: Use) -> int:
        self.states.add(node.src[0])
        parameter, _ = self._pointer(self.slot(node.src[0]), 0, node.dtype)
        return self._add(Decode(node.dtype, (), *use, parameter=parameter, encoding=node.arg))

    def _math(self, node: Node, inputs: list[tuple[int, Use]]) -> int:
        operands, divisor = [self.term(*source) for source in inputs], self.graph[node.src[-1]]
        if node.arg in (Math.FLOORDIV, Math.MOD) and divisor.op is Op.CONST:
            # Unlike other constants it is compiled in, which turns the division into a product.
            operands[1] = self._add(Literal(divisor.dtype, bits=divisor.arg))
        return self._add(Compute(node.dtype, tuple(operands), op=node.arg))

    def _fold(self, number: int, inputs: list[tuple[int, Use]]) -> int:
        node, (counter, size) = self.graph[number], folded(self.graph, number)
        variable, op = self._fresh(counter), node.arg.op if node.op is Op.REDUCE else Math.ADD
        if node.op is Op.MATMUL:  # products of one depth share their loop
            variable = self.variables[counter] = self.depths.setdefault(size, variable)
        factors = tuple(self.term(*source) for source in inputs)
        return self._add(Fold(node.dtype, factors, size, op=op, variable=variable))

    def _concat(self, number: int, use: Use) -> int:
        node = self.graph[number]
        # A use that reaches no part is never needed, so any element will do.
        *earlier, last = parts(self.graph, number, use) or [Part(node.src[0], Use(0), 0)]
        result = self.term(last.source, last.use)
        for part in reversed(earlier):
            choices = self.term(part.source, part.use), result
            result = self._add(Choose(node.dtype, choices, part.test))
        return result

    def _gather(self, number: int, use: Use, inputs: list[tuple[int, Use]]) -> int:
        node, variables = self.graph[number], []
        sizes = self.graph[node.src[0]].shape
        for (_, atom), size, index in zip(picks(self.graph, number, use), sizes, inputs[1:]):
            if atom is None:
                continue
            value = (self.term(*index),)
            variables.append(self._fresh(atom))
            self._add(Lookup(dtypes.int64, value, size, use.guards, variable=variables[-1]))
        result = self.term(*inputs[0])
        # An index is checked where it is used, so one that the table ignores is given a use.
        indices = (index for term in self.terms for index in term.indices())
        used = {atom for index in indices for atom in integers.leaves(index)}
        for variable in variables:
            if variable not in used:
                result = self._add(Choose(node.dtype, (result, result), variable.expr))
        return result

    def _constant(self, bits: int, dtype: DType) -> int:
        variable = Variable(f"c{len(self.constants)}", 0, 0)
        self.constants[variable] = bits - (bits >> 63 << 64)  # a table's words are signed
        return self._add(Literal(dtype, bits=variable))
