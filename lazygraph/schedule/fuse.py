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
from dataclasses import dataclass, field
from itertools import combinations

from ..ir.integers import Atom, Variable, greatest, is_linear, leaves
from ..ir.region import Region
from ..ir.scalar import COSTLY, Math
from ..ir.uop import EFFECTS, Op
from ..ir.view import View, capacity, unravel
from .graph import Graph, Node, Role, replacements
from .uses import Use, domain_of, folded, sources

MAX_ROW = 1 << 15  # the longest reduction, or row around one, that a single task takes on
_MAX_DEPTH = 48  # of nodes in a kernel
_MAX_COPIES = 6  # of one node in a kernel
_MAX_PRODUCTS = 3  # in a kernel
_PANEL = 64  # columns; no packed weight has wider ones
_FEW = 8  # a gather computes the elements that it takes, if its table has this many times more
_CHEAP = 3  # this many simple operations cost less than a trip through memory

_GIVEN = frozenset({Op.BUFFER, Op.EMPTY, Op.AFTER, Op.TRANSFER, Op.CALL, Op.ORDER})
_FREE = frozenset({Op.VIEW, Op.COPY, Op.CONST, Op.ARANGE, Op.DECODE})


@dataclass
class Fusion:
    stored: set[int]  # the nodes that have a buffer, and the effects
    order: list[int]  # of those
    kept: set[int]  # those that are needed after the run
    layouts: dict[int, View] = field(default_factory=dict)  # of those that are not in C order


@dataclass
class _Kernel:
    domain: list[tuple[Variable, int]]
    rows: int | None = None  # how many leading dimensions its reductions depend on
    products: int = 0


@dataclass
class _Demand:
    """What the kernels ask of one node."""

    # Each kernel and use, with the folds around that use.
    uses: dict[tuple[int, Use], frozenset[Atom]] = field(default_factory=dict)
    depth: int = 0
    is_operand: bool = False  # of a product or a gather, which may read an element many times
    sampled: set[tuple[int, Use]] = field(default_factory=set)  # uses by a gather that takes few


def fuse(graph: Graph) -> Fusion:
    return _Fuser(graph).run()


class _Fuser:
    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.replaced = replacements(graph)
        self.stored = set(self.replaced)
        for number, node in enumerate(graph):
            if (
                node.op in _GIVEN
                or node.op in (Op.STORE, Op.CONTIGUOUS)
                or node.role is Role.OUTPUT
            ):
                self.stored.add(number)
            reinterprets = node.op is Op.VIEW and node.dtype != graph[node.src[0]].dtype
            if node.op in _GIVEN or node.op is Op.DECODE or reinterprets:
                self.stored.update(node.src)

        self.epoch: list[int] = []
        self.expiry: list[float] = []  # the first write that changes what it would read if inlined
        self.cost: list[float] = []
        self.level: list[int] = []  # the most products and custom kernels on a path to it
        self.maps_products: list[bool] = []  # or given data, element by element
        for number, node in enumerate(graph):
            maps = node.op in (Op.MATH, Op.VIEW) and all(self.maps_products[s] for s in node.src)
            self.maps_products.append(maps or node.op is Op.MATMUL or not node.src)
            epoch = (
                number if node.op in EFFECTS else max((self.epoch[s] for s in node.src), default=-1)
            )
            inlined = () if number in self.stored else node.src
            # A product that would be read too late takes a buffer itself, and spares its users one.
            inherited = (s for s in inlined if s in self.stored or graph[s].op is not Op.MATMUL)
            later = (self.expiry[s] for s in inherited if self.expiry[s] > epoch)
            self.epoch.append(epoch)
            level = max((self.level[source] for source in node.src), default=0)
            self.level.append(level + (node.op in (Op.MATMUL, Op.CALL)))
            self.expiry.append(self.replaced.get(number, min(later, default=math.inf)))
            self.cost.append(
                0 if number in self.stored else _cost(node) + sum(self.cost[s] for s in inlined)
            )
        self.kernels: dict[int, _Kernel] = {}
        self.demands: dict[int, _Demand] = defaultdict(_Demand)

    def run(self) -> Fusion:
        graph = self.graph
        deadline = list(range(len(graph)))
        needed = {number for number, node in enumerate(graph) if node.role is not Role.INNER}
        for number in reversed(range(len(graph))):
            node, demand = graph[number], self.demands.pop(number, _Demand())
            if number not in self.stored and demand.uses and not self._inlines(number, demand):
                self.stored.add(number)
            if number not in self.stored:
                self._pass_down(number, demand)
                needed.update(node.src if number in needed else ())
                continue
            for kernel, _ in demand.uses:
                deadline[kernel] = min(deadline[kernel], self.replaced.get(number, len(graph)))
            if node.op not in _GIVEN:
                self._start_kernel(number)

        for number in reversed(range(len(graph))):
            for source in graph[number].src:
                deadline[source] = min(deadline[source], deadline[number])
        # A write comes after all that has it as a deadline, even what the program made later.
        order = sorted(self.stored, key=lambda n: (deadline[n], deadline[n] == n, n))
        return Fusion(self.stored, order, (self.stored & needed) - set(self.replaced))

    def _start_kernel(self, root: int) -> None:
        domain, use, _ = domain_of(self.graph, root)
        self.kernels[root] = _Kernel([(variable, greatest(size)) for variable, size in domain])
        node, demand = self.graph[root], _Demand({(root, use): frozenset()})
        if node.op is Op.STORE:
            wanted = self.demands[node.src[1]]
            wanted.uses |= demand.uses
            return
        if node.op in (Op.REDUCE, Op.MATMUL):
            self._admits_fold(root, root, use)
        self._pass_down(root, demand)

    def _pass_down(self, number: int, demand: _Demand) -> None:
        graph, node = self.graph, self.graph[number]
        own = {folded(self.graph, number)[0]} if node.op in (Op.REDUCE, Op.MATMUL) else set()
        for (kernel, use), loops in demand.uses.items():
            for at, (source, inner) in enumerate(sources(self.graph, number, use)):
                wanted = self.demands[source]
                wanted.uses[kernel, inner] = wanted.uses.get((kernel, inner), loops) | loops | own
                if node.op is not Op.MATMUL:  # or a deep kernel would copy its weights
                    wanted.depth = max(wanted.depth, demand.depth + 1)
                is_table = node.op is Op.GATHER and at == 0
                takes_few = is_table and _FEW * capacity(node.shape) <= capacity(
                    graph[source].shape
                )
                if takes_few or (kernel, use) in demand.sampled:
                    wanted.sampled.add((kernel, inner))
                wanted.is_operand |= (
                    demand.is_operand or node.op is Op.MATMUL or (is_table and not takes_few)
                )

    def _inlines(self, number: int, demand: _Demand) -> bool:
        node, expiry = self.graph[number], self.expiry[number]
        if not node.src:
            return True
        late = any(expiry <= self.epoch[kernel] and expiry != kernel for kernel, _ in demand.uses)
        if late or demand.depth > _MAX_DEPTH:
            return False
        if node.op in _FREE:
            return True
        if demand.is_operand or (demand.sampled and node.op is not Op.MATH):
            return self._is_read_in_place(number, demand)
        # Choosing between parts costs little, and each part then decides for itself.
        is_choice = node.op is Op.CONCAT and len(demand.uses) <= _MAX_COPIES
        if self.cost[number] <= _CHEAP or is_choice:
            return True
        dense = {key: loops for key, loops in demand.uses.items() if key not in demand.sampled}
        kernels = {kernel for kernel, _ in dense}
        if len(kernels) > 1 or len(demand.uses) > _MAX_COPIES:
            return False
        is_rounded = any(self.graph[kernel].op is Op.ENCODE for kernel in kernels)
        is_epilogue = self.level[number] and self.maps_products[number]
        if is_rounded and is_epilogue and node.device.target.threads > 1:
            return False  # a product in tasks as wide as a block would have too few of them
        if node.op in (Op.REDUCE, Op.MATMUL):
            uses = [use for _, use in demand.uses]
            nested = any(
                loops & set(leaves(use.position)) for (_, use), loops in demand.uses.items()
            )
            is_once = len(uses) == 1 or (node.op is Op.MATMUL and _are_parts(uses))
            return is_once and not nested and self._admits_fold(number, min(kernels), *uses)
        return all(self._is_computed_once(*key, loops) for key, loops in dense.items())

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
        node, state, rows = self.graph[number], self.kernels[kernel], self._rows(kernel, uses[0])
        indices = (at for use in uses for at in unravel(use.position, node.shape))
        if rows is None or any(use.guards for use in uses) or not all(map(is_linear, indices)):
            return False
        if node.op is Op.MATMUL:
            if self.level[number] < self.level[kernel]:
                return False  # it can run sooner on its own, beside its siblings
            has_room = state.products + len(uses) <= _MAX_PRODUCTS
            admitted = rows == len(state.domain) and state.rows is None and has_room
            state.products += admitted * len(uses)
            return admitted
        columns = math.prod(size for _, size in state.domain[rows:])
        too_long = columns > 1 and max(columns, greatest(folded(self.graph, number)[1])) > MAX_ROW
        if state.products or state.rows not in (None, rows) or too_long:
            return False
        state.rows = rows
        return True


def _are_parts(uses: list[Use]) -> bool:
    """Whether these are disjoint parts of a value, as a split gives, cut between whole panels."""
    offsets = [use.position - uses[0].position for use in uses]
    if not all(isinstance(offset, int) and offset % _PANEL == 0 for offset in offsets):
        return False
    regions = (Region.at(use.position, 1) for use in uses)
    return not any(a.overlaps(b) for a, b in combinations(regions, 2))


def _cost(node: Node) -> float:
    if node.op in _FREE:
        return 0
    return 1 if node.op is Op.MATH and node.arg not in COSTLY else math.inf
