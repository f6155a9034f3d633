"""Decide which nodes get a buffer. Every other node is computed inside the kernels that use it.

Needs: a graph. Leaves: the kernels' roots in an order that is legal, and which buffers must outlive
the run.

The order comes from the program's own. A kernel's *epoch* is the last write that it depends on. It
can read a state only if that state is replaced after its epoch, and then it is put before the write
that replaces it. A node that would be read too late gets a buffer, so no cycle can form.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import combinations

from ..ir.integers import Atom, Variable, greatest, is_linear, leaves
from ..ir.region import Region
from ..ir.scalar import Math
from ..ir.uop import Op
from ..ir.view import View, capacity, unravel
from .graph import Graph, Node, Role, replacements
from .traits import FREE, find_traits, is_outer
from .uses import Use, domain_of, folded, sources

MAX_ROW = 1 << 15  # the longest reduction, or row around one, that a single task takes on
_MAX_DEPTH = 48  # of nodes in a kernel
_MAX_COPIES = 6  # of one node in a kernel
_MAX_PRODUCTS = 3  # in a kernel
_PANEL = 64  # columns; no packed weight has wider ones
_FEW = 8  # a gather computes the elements that it takes, if its table has this many times more
_CHEAP = 3  # this many simple operations cost less than a trip through memory

# These are no formula's work: they have memory already, or a step of another kind fills it.
_GIVEN = frozenset({Op.BUFFER, Op.EMPTY, Op.AFTER, Op.TRANSFER, Op.CALL, Op.ORDER})
_FOLDS = frozenset({Op.REDUCE, Op.MATMUL})


@dataclass
class Fusion:
    stored: set[int]  # the nodes that have a buffer, and the effects
    order: list[int]  # of those
    kept: set[int]  # those that are needed after the run
    layouts: dict[int, View] = field(default_factory=dict)  # of those that are not in C order


@dataclass
class _Kernel:
    domain: list[tuple[Variable, int]]  # its loops, each with its greatest count
    rows: int | None = None  # how many leading dimensions its reductions depend on
    products: int = 0


@dataclass
class _Demand:
    """What the kernels ask of one node."""

    # Each kernel and use, with the folds around that use.
    uses: dict[tuple[int, Use], frozenset[Atom]] = field(default_factory=dict)
    depth: int = 0  # the most nodes between it and a kernel's root
    is_operand: bool = False  # of a product or a gather, which may read an element many times
    is_factor: bool = False  # of an outer product, whose cost leaves its own out
    sampled: set[tuple[int, Use]] = field(default_factory=set)  # uses by a gather that takes few


def fuse(graph: Graph) -> Fusion:
    return _Fuser(graph).run()


def _always_stored(graph: Graph) -> set[int]:
    """The outputs, the effects, and whatever is only ever met as memory."""
    stored: set[int] = set()
    for number, node in enumerate(graph):
        if node.op in _GIVEN or node.op in (Op.STORE, Op.CONTIGUOUS) or node.role is Role.OUTPUT:
            stored.add(number)
        reinterprets = node.op is Op.VIEW and node.dtype != graph[node.src[0]].dtype
        if node.op in _GIVEN or node.op is Op.DECODE or reinterprets:
            stored.update(node.src)
    return stored


class _Fuser:
    """Goes from the last node to the first, so that it knows every use of a node on reaching it."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.replaced = graph, replacements(graph)
        self.stored = set(self.replaced) | _always_stored(graph)
        self.traits = find_traits(graph, self.stored, self.replaced)
        self.kernels: dict[int, _Kernel] = {}
        self.demands: dict[int, _Demand] = defaultdict(_Demand)

    def run(self) -> Fusion:
        graph = self.graph
        deadlines = list(range(len(graph)))  # the first write that each must precede, or itself
        needed = {number for number, node in enumerate(graph) if node.role is not Role.INNER}
        for number in reversed(range(len(graph))):
            node, demand = graph[number], self.demands.pop(number, _Demand())
            if number not in self.stored and demand.uses and not self._inlines(number, demand):
                self.stored.add(number)
            if number not in self.stored:
                self._pass_down(number, demand)
                if number in needed:  # it may be evaluated later, from its sources
                    needed.update(node.src)
                continue
            for kernel, _ in demand.uses:
                deadlines[kernel] = min(deadlines[kernel], self.replaced.get(number, len(graph)))
            if node.op not in _GIVEN:
                self._start_kernel(number)
        kept = (self.stored & needed) - set(self.replaced)
        return Fusion(self.stored, self._in_order(deadlines), kept)

    def _in_order(self, deadlines: list[int]) -> list[int]:
        for number in reversed(range(len(self.graph))):
            for source in self.graph[number].src:
                deadlines[source] = min(deadlines[source], deadlines[number])
        # A write comes after all that has it as a deadline, even what the program made later.
        return sorted(self.stored, key=lambda n: (deadlines[n], deadlines[n] == n, n))

    def _start_kernel(self, root: int) -> None:
        domain, use, _ = domain_of(self.graph, root)
        self.kernels[root] = _Kernel([(variable, greatest(size)) for variable, size in domain])
        node, demand = self.graph[root], _Demand({(root, use): frozenset()})
        if node.op is Op.STORE:
            wanted = self.demands[node.src[1]]
            wanted.uses |= demand.uses
            return
        if node.op in _FOLDS:
            self._admits_fold(root, root, use)
        self._pass_down(root, demand)

    def _pass_down(self, number: int, demand: _Demand) -> None:
        """A node is computed where it is used, so its sources are wanted there too."""
        graph, node = self.graph, self.graph[number]
        own = {folded(graph, number).variable} if node.op in _FOLDS else set()
        has_factors = is_outer(graph, node) or (demand.is_factor and node.op in FREE)
        for (kernel, use), loops in demand.uses.items():
            for at, (source, inner) in enumerate(sources(self.graph, number, use)):
                wanted = self.demands[source]
                is_dense = (kernel, inner) in wanted.uses and (kernel, inner) not in wanted.sampled
                wanted.uses[kernel, inner] = wanted.uses.get((kernel, inner), loops) | loops | own
                if node.op is not Op.MATMUL:  # or a deep kernel would copy its weights
                    wanted.depth = max(wanted.depth, demand.depth + 1)
                is_table = node.op is Op.GATHER and at == 0
                takes_few = is_table and _takes_few(node, graph[source])
                if not is_dense and (takes_few or (kernel, use) in demand.sampled):
                    wanted.sampled.add((kernel, inner))
                else:
                    wanted.sampled.discard((kernel, inner))
                wanted.is_factor |= has_factors
                wanted.is_operand |= (
                    demand.is_operand or node.op is Op.MATMUL or (is_table and not takes_few)
                )

    def _inlines(self, number: int, demand: _Demand) -> bool:
        """Whether the kernels that use a node compute it themselves."""
        node, traits = self.graph[number], self.traits[number]
        if not node.src:
            return True
        if self._is_read_too_late(number, demand) or demand.depth > _MAX_DEPTH:
            return False
        if node.op in FREE:
            return True
        if demand.is_operand or (demand.sampled and node.op is not Op.MATH):
            return self._is_read_in_place(number, demand)
        if demand.is_factor and len(demand.uses) > _MAX_COPIES:
            return False  # or the copies would multiply along a chain of such products
        # Choosing between parts costs little, and each part then decides for itself.
        is_choice = node.op is Op.CONCAT and len(demand.uses) <= _MAX_COPIES
        return traits.cost <= _CHEAP or is_choice or self._inlines_costly(number, demand)

    def _is_read_too_late(self, number: int, demand: _Demand) -> bool:
        """Whether some kernel must follow a write, other than its own, to what the node reads."""
        expiry = self.traits[number].expiry
        kernels = (kernel for kernel, _ in demand.uses if kernel != expiry)
        return any(expiry <= self.traits[kernel].epoch for kernel in kernels)

    def _inlines_costly(self, number: int, demand: _Demand) -> bool:
        """A costly node is inlined only if that would not repeat it."""
        node, traits = self.graph[number], self.traits[number]
        dense = {key: loops for key, loops in demand.uses.items() if key not in demand.sampled}
        kernels = {kernel for kernel, _ in dense}
        if len(demand.uses) > _MAX_COPIES:
            return False
        if len(kernels) > 1 and not (node.op is Op.MATH and _are_folded_apart(dense)):
            return False
        is_rounded = any(self.graph[kernel].op is Op.ENCODE for kernel in kernels)
        is_epilogue = traits.level and traits.maps_products
        if is_rounded and is_epilogue and node.device.target.threads > 1:
            return False  # a product in tasks as wide as a block would have too few of them
        nested = any(loops & set(leaves(use.position)) for (_, use), loops in demand.uses.items())
        if nested and (traits.maps_totals or node.op is Op.MATMUL):
            return False  # folds do not nest, and here all those below can share one kernel
        if node.op not in _FOLDS:
            return all(self._is_computed_once(*key, loops) for key, loops in dense.items())
        uses = [use for _, use in demand.uses]
        is_once = len(uses) == 1 or (node.op is Op.MATMUL and _are_parts(uses))
        return is_once and self._admits_fold(number, min(kernels), *uses)

    def _is_read_in_place(self, number: int, demand: _Demand) -> bool:
        """Whether an operand is better not copied: it is widened, decoded, or whole matrices."""
        node, source = self.graph[number], self.graph[self.graph[number].src[0]]
        if node.op is Op.GATHER:
            matrix = source.shape[len(node.src) - 1 :]
            picks = [(use.position // capacity(matrix), at) for (_, use), at in demand.uses.items()]
            whole = all(is_linear(pick) and loops.isdisjoint(leaves(pick)) for pick, loops in picks)
            return len(matrix) > 1 and whole
        if node.arg is not Math.CAST:
            return False
        widens = node.dtype.itemsize > source.dtype.itemsize
        while source.op in (Op.VIEW, Op.GATHER):
            source = self.graph[source.src[0]]
        return widens or source.op is Op.DECODE

    def _rows(self, kernel: int, use: Use) -> int | None:
        """The number of leading dimensions that a use depends on, if it skips none of them."""
        variables = set(leaves(use.position))
        present = [variable in variables for variable, _ in self.kernels[kernel].domain]
        return sum(present) if all(present[: sum(present)]) else None

    def _is_computed_once(self, kernel: int, use: Use, loops: frozenset[Atom]) -> bool:
        """Tiles broadcast, so a value for each row is not recomputed for each column."""
        rows, state = self._rows(kernel, use), self.kernels[kernel]
        if loops.isdisjoint(leaves(use.position)):
            return rows is not None
        return rows is not None and rows >= (state.rows or 0)

    def _admits_fold(self, number: int, kernel: int, *uses: Use) -> bool:
        """Whether a kernel can take one more reduction or product. If so, it is counted in."""
        node, state, rows = self.graph[number], self.kernels[kernel], self._rows(kernel, uses[0])
        indices = (at for use in uses for at in unravel(use.position, node.shape))
        if rows is None or any(use.guards for use in uses) or not all(map(is_linear, indices)):
            return False
        if node.op is Op.MATMUL:
            if self.traits[number].level < self.traits[kernel].level:
                return False  # it can run sooner on its own, beside its siblings
            has_room = state.products + len(uses) <= _MAX_PRODUCTS
            admitted = rows == len(state.domain) and state.rows is None and has_room
            state.products += admitted * len(uses)
            return admitted
        columns = math.prod(size for _, size in state.domain[rows:])
        length = greatest(folded(self.graph, number).size)
        too_long = columns > 1 and max(columns, length) > MAX_ROW
        if state.products or state.rows not in (None, rows) or too_long:
            return False
        state.rows = rows
        return True


def _takes_few(gather: Node, table: Node) -> bool:
    return _FEW * capacity(gather.shape) <= capacity(table.shape)


def _are_folded_apart(uses: dict[tuple[int, Use], frozenset[Atom]]) -> bool:
    """Whether reductions take disjoint parts of a value, as a long one's chunks and its rest do."""
    are_folded = all(loops & set(leaves(use.position)) for (_, use), loops in uses.items())
    return are_folded and _are_disjoint(use for _, use in uses)


def _are_parts(uses: list[Use]) -> bool:
    """Whether these are disjoint parts of a value, as a split gives, cut between whole panels."""
    offsets = [use.position - uses[0].position for use in uses]
    if not all(isinstance(offset, int) and offset % _PANEL == 0 for offset in offsets):
        return False
    return _are_disjoint(uses)


def _are_disjoint(uses: Iterable[Use]) -> bool:
    regions = (Region.at(use.position, 1) for use in uses)
    return not any(a.overlaps(b) for a, b in combinations(regions, 2))
